"""A client's side of the direct route: the caller's thread sends to every worker, then collects.

One such round trip is a *turn*. Nothing here times out, since a busy worker looks like a frozen
one: only the scheduler decides that a worker is gone.
"""

import asyncio
import selectors
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import suppress
from functools import partial
from typing import Any, Self

from distributed import Client
from distributed.core import clean_exception

from mgreduce._execute.direct.channel import (
    WATCH_SECONDS,
    Channel,
    PackedMessage,
    Selector,
    SocketChannel,
    ready_soon,
)
from mgreduce._execute.direct.contacts import contacts_of
from mgreduce._execute.direct.messages import RELEASE, Reply
from mgreduce._plan.place import Obstacle

_ROLL_CALL_SECONDS = 0.25


class StalePlacement(Obstacle):
    """An obstacle that may pass once the chunks are located again, since they may have moved."""


class Conversation:
    """One call's turns with the workers, over channels that no other call uses meanwhile."""

    def __init__(self, client: Client) -> None:
        self._client, self._contacts = client, contacts_of(client)
        self._channels: dict[str, Channel] = {}
        self._holding: set[str] = set()  # the workers that haven't been told that the call ends
        self._is_in_turn = False
        self._roll_call: Future[Any] | None = None  # asks the scheduler which workers it has
        self._next_roll_call = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        """Ends the call, so that workers free its arrays. It hangs up on an interrupted turn."""
        for address, channel in self._channels.items():
            with suppress(OSError, Obstacle):
                if not self._is_in_turn:
                    if address in self._holding:
                        channel.send(RELEASE)
                    channel.watch = None
                    self._contacts.give_back(address, channel)
                    continue
            channel.watch = None
            channel.close()
        if error and issubclass(error, Exception):
            self._require_open()

    @property
    def uses_sockets(self) -> bool:
        """Whether every channel has left the event loop."""
        return all(isinstance(channel, SocketChannel) for channel in self._channels.values())

    def take_turn(
        self,
        messages: Mapping[str, PackedMessage],
        is_last: bool,
        pickled: Callable[[str, str], bytes],
        take_in: Callable[[str, Reply, Channel], None],
    ) -> None:
        """Sends each worker its message. Raises `Obstacle`, or a worker's own error.

        `pickled(address, token)` gives a program or a job that a worker lacks. `take_in` is called
        for each reply, and takes its arrays from the channel.
        """
        channels, watch = self._channels, self._watch
        try:
            self._contacts.take(self._client, messages.keys(), channels)
            self._is_in_turn = True
            self._next_roll_call = time.monotonic() + _ROLL_CALL_SECONDS
            for address, message in messages.items():
                channels[address].watch = watch
                channels[address].write(message)
            self._contacts.keep_awake(self._client)
            waiting = set(messages)
            for address in self._arrivals(waiting):
                reply = _checked(Reply(*channels[address].receive()))
                if reply.lacking:
                    channels[address].send([pickled(address, token) for token in reply.lacking])
                take_in(address, reply, channels[address])
                if reply.folded is not None:
                    waiting.remove(address)
        except OSError as error:
            raise StalePlacement(f"a connection failed: {error}") from None
        self._is_in_turn = False
        (self._holding.difference_update if is_last else self._holding.update)(messages)

    def _arrivals(self, waiting: set[str]) -> Iterator[str]:
        """Yields the address of each reply as it begins to arrive, until nobody is `waiting`."""
        selector, channels = Selector(), self._channels
        for address in waiting if len(waiting) > 1 else ():
            selector.register(channels[address].fileno(), selectors.EVENT_READ, address)
        select = partial(ready_soon, selector) if self.uses_sockets else selector.select
        while len(waiting) > 1:
            if not (events := select(WATCH_SECONDS)):
                self._watch()
            for key, _ in events:
                yield key.data
                while key.data in waiting and channels[key.data].has_read_ahead():
                    yield key.data
                if key.data not in waiting:
                    selector.unregister(key.fd)
        while waiting:
            yield next(iter(waiting))

    def _watch(self) -> None:
        """Gives the call up once one of its workers has left the cluster."""
        client, answer = self._client, self._roll_call
        self._require_open()
        self._contacts.keep_awake(client)
        if answer and answer.done():
            self._roll_call, self._next_roll_call = None, time.monotonic() + _ROLL_CALL_SECONDS
            has_failed = answer.cancelled() or answer.exception()
            if has_failed or not answer.result().keys() >= self._channels.keys():
                raise StalePlacement("a worker has left the cluster")
        elif not answer and time.monotonic() > self._next_roll_call:
            loop: Any = client.loop
            self._roll_call = asyncio.run_coroutine_threadsafe(
                _cluster_workers(client), loop.asyncio_loop
            )

    def _require_open(self) -> None:
        if self._client.status in ("closing", "closed"):
            raise CancelledError("The client was closed during the call.") from None


async def _cluster_workers(client: Any) -> Mapping[str, int]:
    return await client.scheduler.ncores()


def _checked(reply: Reply) -> Reply:
    if reply.obstacle:
        raise StalePlacement(reply.obstacle)
    if reply.error:
        _, error, traceback = clean_exception(**reply.error)
        assert error is not None
        raise error.with_traceback(traceback)
    return reply
