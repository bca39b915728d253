"""What a client keeps between direct calls: its idle channels, and whom it can't reach."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection
from concurrent.futures import Future, wait
from contextlib import suppress
from math import inf
from weakref import WeakKeyDictionary, WeakSet

from distributed import Client, Scheduler, fire_and_forget
from distributed.comm import CommClosedError

from mgreduce._core.version import exact_version
from mgreduce._execute.direct.channel import Channel, close_ended
from mgreduce._execute.direct.opening import start_opening
from mgreduce._execute.direct.service import install
from mgreduce._plan.place import Obstacle

# A worker that has just answered through the scheduler answers us as soon, if we can reach it.
_GREETING_SECONDS = 0.5
_RETRY_SECONDS = 30.0
_SIGNS_OF_LIFE_PER_TIMEOUT = 8


class Contacts:
    """One client's channels. This doesn't keep the client alive, which closes them when it ends."""

    def __init__(self) -> None:
        self._idle: defaultdict[str, list[Channel]] = defaultdict(list)
        self._all: WeakSet[Channel] = WeakSet()
        # Attempts go on after a call has given up on them, so that a slow worker is used next time.
        self._attempts: dict[str, Future[Channel]] = {}
        self._retry_at: dict[str, float] = {}
        self._opening = threading.Lock()
        self._patient, self._refusal = True, ""
        self._idle_timeout: float | None = None
        self._last_sign_of_life = -inf

    def take(self, client: Client, addresses: Collection[str], into: dict[str, Channel]) -> None:
        """Adds the channels that `into` lacks. Raises `Obstacle`, or `OSError` if a worker left."""
        if self._take_idle(addresses, into):
            with self._opening:
                if lacking := self._take_idle(addresses, into):
                    self._open(client, lacking, into)

    def give_back(self, address: str, channel: Channel) -> None:
        self._idle[address].append(channel)

    def keep_awake(self, client: Client) -> None:
        """Submits an empty task now and then, so that no `idle_timeout` ends the cluster."""
        if self._idle_timeout is None:
            self._idle_timeout = 60.0  # if the scheduler won't say
            with suppress(Exception):
                self._idle_timeout = client.run_on_scheduler(_idle_timeout)
        now = time.monotonic()
        if now - self._last_sign_of_life > self._idle_timeout / _SIGNS_OF_LIFE_PER_TIMEOUT:
            self._last_sign_of_life = now
            fire_and_forget(client.submit(mgreduce_is_at_work, pure=False))

    def _take_idle(self, addresses: Collection[str], into: dict[str, Channel]) -> list[str]:
        """Moves idle channels to `into`, and returns the addresses for which there was none."""
        lacking = []
        for address in addresses:
            try:
                if address not in into:
                    into[address] = self._idle[address].pop()
            except IndexError:
                lacking.append(address)
        return lacking

    def _open(self, client: Client, addresses: list[str], into: dict[str, Channel]) -> None:
        close_ended(self._idle)
        self._make_room(client, len(addresses))
        attempts, now = self._attempts, time.monotonic()
        if new := [a for a in addresses if a not in attempts and now > self._retry_at.get(a, -inf)]:
            for address, identity in self._install(client, new).items():
                attempts[address] = start_opening(client, address, identity)
        while self._patient and (late := self._still_pending(addresses)):
            began = time.monotonic()
            self._install(client, late)
            was_busy = time.monotonic() - began > _GREETING_SECONDS
            self._patient = was_busy or not self._still_pending(late)
        if not self._patient and new:
            self._still_pending(new)
        for address in [at for at in addresses if at in attempts and attempts[at].done()]:
            if (attempt := attempts.pop(address)).cancelled() or attempt.exception():
                self._retry_at[address] = time.monotonic() + _RETRY_SECONDS
            else:
                into[address] = attempt.result()
                self._all.add(into[address])
        if unreached := [address for address in addresses if address not in into]:
            raise Obstacle(f"the client can't reach {unreached[0]} directly")

    def _make_room(self, client: Client, wanted: int) -> None:
        """Closes idle channels, to leave the client half of its `connection_limit`."""

        def is_crowded() -> bool:
            return wanted + sum(channel.is_open for channel in self._all) > client.rpc.limit // 2

        for idle in list(self._idle.values()):
            with suppress(IndexError):
                while is_crowded():
                    idle.pop().close()
        if is_crowded():
            raise Obstacle("the client's connection_limit is too low for so many workers")

    def _install(self, client: Client, addresses: list[str]) -> dict[str, str]:
        """Installs the service, and returns the workers' identities. Raises if versions differ."""
        if not self._refusal:
            # The scheduler would try to call such a worker until its connect timeout.
            if gone := set(addresses).difference(client.nthreads()):
                raise CommClosedError(f"{min(gone)} has left the cluster")
            try:
                answers = client.run(install, workers=addresses, on_error="return")
            except ValueError as error:  # from blocked_handlers
                self._refusal = f"the scheduler refuses to call the workers: {error}"
        if self._refusal:
            raise Obstacle(self._refusal)
        for address, answer in answers.items():
            if isinstance(answer, ImportError | AttributeError):
                raise RuntimeError(_mismatch(address, f"another or none ({answer})"))
            if not isinstance(answer, Exception) and answer[1] != exact_version():
                raise RuntimeError(_mismatch(address, answer[1]))
        return {
            at: answer[0] for at, answer in answers.items() if not isinstance(answer, Exception)
        }

    def _still_pending(self, addresses: Collection[str]) -> list[str]:
        """The addresses whose attempts are still unanswered after a short wait."""
        attempts = {at: self._attempts[at] for at in addresses if at in self._attempts}
        wait(attempts.values(), _GREETING_SECONDS)
        return [address for address, attempt in attempts.items() if not attempt.done()]


def _mismatch(address: str, worker_version: str) -> str:
    return (
        f"The versions of mgreduce differ: the client has {exact_version()}, and the worker at "
        f"{address} has {worker_version}. Install the same one on both, and restart them."
    )


_contacts: WeakKeyDictionary[Client, Contacts] = WeakKeyDictionary()


def contacts_of(client: Client) -> Contacts:
    return _contacts.get(client) or _contacts.setdefault(client, Contacts())


def _idle_timeout(dask_scheduler: Scheduler) -> float:
    return dask_scheduler.idle_timeout or inf


def mgreduce_is_at_work() -> None:
    """An empty task, whose name the dashboard shows."""
