"""Talks to the workers, on the client's event loop and over Dask's own connections.

Nothing here times out, since a busy worker looks like a frozen one. The scheduler decides that.
"""

import asyncio
import pickle
import uuid
from collections.abc import Awaitable, Callable, Collection, Mapping
from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any, Self, TypeVar

from distributed import Client
from distributed.comm import Comm
from distributed.core import clean_exception

from mgreduce._execute.direct.contacts import contacts_of
from mgreduce._execute.direct.messages import REDUCE, Order, Reply, all_or_none, ask, receive
from mgreduce._plan.place import Obstacle, carries_gpu_arrays

_WATCH_SECONDS = 0.25
# The caller has its results by then, and doesn't have to wait for the interpreter.
_RELEASE_SECONDS = 0.002
_T = TypeVar("_T")


class Outdated(Obstacle):
    """The chunks may be elsewhere by now."""


class Conversation:
    """One call's exchanges with the workers. At its end, they drop all that they hold for it."""

    def __init__(self, client: Client) -> None:
        self._client, self._contacts = client, contacts_of(client)
        loop: Any = client.loop
        self._loop: asyncio.AbstractEventLoop = loop.asyncio_loop
        self._name = ""  # which it gets when the workers first have to hold something
        self._comms: dict[str, Comm] = {}
        self._has_turn = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self._name:
            with suppress(RuntimeError):  # the event loop has gone, and the connections with it
                self._loop.call_soon_threadsafe(self._hang_up if error else self._release)

    def exchange(
        self,
        orders: Mapping[str, list[Order]],
        pickled_job: Callable[[str], bytes],
        takes_gpu: bool,
        lasts: bool,
    ) -> dict[str, Reply]:
        """Each worker's reply. Raises `Obstacle`, or a worker's own error.

        With `lasts`, from now on the workers keep what they hold until the conversation ends.
        """
        client = self._client
        self._name = self._name or (uuid.uuid4().hex if lasts else "")
        work = self._exchange(orders, pickled_job, takes_gpu)
        # Client.sync would take four more turns of the event loop.
        watched = _watched(client, {*orders, *self._comms}, work)
        future = asyncio.run_coroutine_threadsafe(watched, self._loop)
        try:
            while True:
                # A closing client stops its event loop, and then nothing would end the wait.
                with suppress(TimeoutError):
                    return future.result(_WATCH_SECONDS)
                if future.done():
                    return future.result()
                _require_open(client)
        except Exception:
            _require_open(client)
            raise
        finally:
            future.cancel()  # after Ctrl-C
            del future  # it holds the error, whose traceback holds this frame

    async def _exchange(
        self,
        orders: Mapping[str, list[Order]],
        pickled_job: Callable[[str], bytes],
        takes_gpu: bool,
    ) -> dict[str, Reply]:
        client, contacts, comms = self._client, self._contacts, self._comms

        async def talk(address: str) -> Reply:
            message = orders[address], takes_gpu and carries_gpu_arrays(address)
            if comm := comms.get(address):
                await comm.write([pickle.dumps(message)])
                reply = await receive(comm)
            else:
                comm = comms[address] = await client.rpc.connect(address)
                reply = await ask(comm, REDUCE, identities[address], address, self._name, *message)
            if reply.unknown:
                await comm.write([pickled_job(token) for token in reply.unknown])
                reply = await receive(comm)
            while reply.more:
                rest = await receive(comm)
                arrays, folded = reply.arrays | rest.arrays, [*reply.folded, *rest.folded]
                reply = rest._replace(arrays=arrays, folded=folded)
            if not self._name:
                client.rpc.reuse(address, comms.pop(address))
            if reply.stranger:
                contacts.forget(address)  # a new worker has taken the address
            return _checked(reply)

        try:
            identities = await contacts.identities(client, orders.keys())
            await contacts.keep_awake(client)
            if self._name and len({*orders, *comms}) > client.rpc.limit // 2:
                raise Obstacle("the client's connection_limit is too low for so many workers")
            if self._name and not self._has_turn:
                self._has_turn = await contacts.holding.acquire()
            return dict(zip(orders, await all_or_none([*map(talk, orders)]), strict=True))
        except BaseException:
            self._hang_up()
            raise

    def _hang_up(self) -> None:
        for address, comm in self._take_comms().items():
            comm.abort()  # which also tells the worker to drop what it holds
            self._client.rpc.reuse(address, comm)

    def _take_comms(self) -> dict[str, Comm]:
        if self._has_turn:
            self._has_turn = False
            self._contacts.holding.release()
        comms = self._comms.copy()
        self._comms.clear()
        return comms

    def _release(self) -> None:
        if comms := self._take_comms():
            releases = self._contacts.releases
            releases.add(releasing := asyncio.ensure_future(_release(self._client, comms)))
            releasing.add_done_callback(releases.discard)


def _require_open(client: Client) -> None:
    if client.status in ("closing", "closed"):
        raise CancelledError("The client was closed during the call.") from None


async def _watched(client: Client, addresses: Collection[str], work: Awaitable[_T]) -> _T:
    """Gives the work up once one of its workers has left the cluster."""

    async def watch() -> None:
        with suppress(OSError, RuntimeError):  # the scheduler has gone
            while client.scheduler and (await client.scheduler.ncores()).keys() >= set(addresses):
                await contacts_of(client).keep_awake(client)
                await asyncio.sleep(_WATCH_SECONDS)
        patience.reschedule(0)

    watchers: list[asyncio.Future[None]] = []
    timer = asyncio.get_running_loop().call_later(
        _WATCH_SECONDS, lambda: watchers.append(asyncio.ensure_future(watch()))
    )
    try:
        async with asyncio.timeout(None) as patience:
            return await work
    except OSError as error:  # which TimeoutError is too
        cause = "a worker has left the cluster" if patience.expired() else str(error)
        raise Outdated(f"a connection failed: {cause}") from None
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()


async def _release(client: Client, comms: Mapping[str, Comm]) -> None:
    await asyncio.sleep(_RELEASE_SECONDS)
    for address, comm in comms.items():
        with suppress(OSError):
            await comm.write("release")
        client.rpc.reuse(address, comm)


def _checked(reply: Reply) -> Reply:
    if reply.obstacle or reply.stranger:
        raise Outdated(reply.obstacle or "a worker has been restarted")
    if reply.error:
        _, error, traceback = clean_exception(**reply.error)
        assert error is not None
        raise error.with_traceback(traceback)
    return reply
