"""What a client knows of its cluster between direct calls: whom it can reach, and who may doze."""

import asyncio
import time
from collections.abc import Collection
from contextlib import suppress
from math import inf
from weakref import WeakKeyDictionary

from distributed import Client, Scheduler, fire_and_forget

from mgreduce._execute.direct.messages import REDUCE, ask
from mgreduce._execute.direct.service import install
from mgreduce._plan.place import Obstacle

# A worker that has just answered through the scheduler answers us as soon, if we can reach it.
_GREETING_SECONDS = 0.5
_RETRY_SECONDS = 30.0
_SIGNS_OF_LIFE_PER_TIMEOUT = 8


class Contacts:
    """One client's contacts. Only its event loop may use them, and they don't keep it alive."""

    def __init__(self) -> None:
        # Each gives the worker's identity once it has answered us, or None if it can't be reached.
        self._greetings: dict[str, asyncio.Future[str | None]] = {}
        self._retry_at: dict[str, float] = {}
        self._patient, self._refusal = True, ""
        self._idle_timeout: float | None = None
        self._last_sign_of_life = -inf
        # A named call holds a connection to each of its workers, and there are only so many.
        self.holding = asyncio.Lock()
        self.releases: set[asyncio.Future[None]] = set()  # the event loop doesn't hold its tasks

    async def identities(self, client: Client, addresses: Collection[str]) -> dict[str, str]:
        """The identity of the worker at each address. Raises `Obstacle` if one doesn't answer."""
        greetings = self._greetings
        if new := [at for at in addresses if at not in greetings or self._is_due(at)]:
            installed = await self._install(client, new)
            for address in installed.keys() - greetings.keys():
                greeting = self._greet(client, address, installed[address])
                greetings[address] = asyncio.ensure_future(greeting)
        while self._patient and (late := await self._still_pending(addresses)):
            began = time.monotonic()
            await self._install(client, late)
            was_busy = time.monotonic() - began > _GREETING_SECONDS
            # Greetings go on after this, so that a worker that was only slow is used next time.
            self._patient = was_busy or not await self._still_pending(late)
        identities = {}
        for address in addresses:
            done = greetings.get(address)
            if not (done and done.done() and (identity := done.result())):
                raise Obstacle(f"the client can't reach {address} directly")
            identities[address] = identity
        return identities

    def forget(self, address: str) -> None:
        self._greetings.pop(address, None)
        self._retry_at.pop(address, None)

    async def keep_awake(self, client: Client) -> None:
        """A scheduler with an `idle_timeout` shuts the cluster down when it sees no tasks."""
        if self._idle_timeout is None:
            self._idle_timeout = 60.0  # if the scheduler won't say
            with suppress(Exception):
                self._idle_timeout = await client.run_on_scheduler(_idle_timeout)
        now = time.monotonic()
        if now - self._last_sign_of_life > self._idle_timeout / _SIGNS_OF_LIFE_PER_TIMEOUT:
            self._last_sign_of_life = now
            fire_and_forget(client.submit(mgreduce_is_at_work, pure=False))

    async def _install(self, client: Client, addresses: list[str]) -> dict[str, str]:
        if not self._refusal:
            try:
                return await client.run(install, workers=addresses, on_error="ignore")
            except ValueError as error:  # from blocked_handlers
                self._refusal = f"the scheduler refuses to call the workers: {error}"
        raise Obstacle(self._refusal)

    def _is_due(self, address: str) -> bool:
        if due := time.monotonic() > self._retry_at.get(address, inf):
            self.forget(address)
        return due

    async def _still_pending(self, addresses: Collection[str]) -> list[str]:
        """The addresses whose greetings are still unanswered after a short wait."""
        pending = {
            at: greeting
            for at in addresses
            if (greeting := self._greetings.get(at)) and not greeting.done()
        }
        if pending:
            await asyncio.wait(pending.values(), timeout=_GREETING_SECONDS)
        return [address for address, greeting in pending.items() if not greeting.done()]

    async def _greet(self, client: Client, address: str, identity: str) -> str | None:
        """Through a tunnel, the same address may be quite another server."""
        with suppress(Exception):
            comm = await client.rpc.connect(address)
            try:
                if not (await ask(comm, REDUCE, identity, address, "", [], False)).stranger:
                    return identity
            finally:
                client.rpc.reuse(address, comm)
        self._retry_at[address] = time.monotonic() + _RETRY_SECONDS
        return None


_contacts: WeakKeyDictionary[Client, Contacts] = WeakKeyDictionary()


def contacts_of(client: Client) -> Contacts:
    return _contacts.get(client) or _contacts.setdefault(client, Contacts())


def _idle_timeout(dask_scheduler: Scheduler) -> float:
    return dask_scheduler.idle_timeout or inf


def mgreduce_is_at_work() -> None:
    """The dashboard shows this name."""
