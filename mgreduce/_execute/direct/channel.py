"""A channel: one of Dask's connections, with a blocking `send` and `receive`.

A message is a pickle, and then the raw bytes of its large arrays. One thread uses a channel at a
time. A broken connection raises `OSError`. After any failure the channel can only be closed.
"""

import asyncio
import os
import pickle
import selectors
import socket
import ssl
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from distributed.comm import Comm, CommClosedError
from distributed.protocol import to_serialize

from mgreduce._backends import moving
from mgreduce._compat.comms import over_ucx, take_socket
from mgreduce._core.request import Array, Shape

# How often a blocked thread checks whether it should give up waiting.
WATCH_SECONDS = 0.1
_LENGTH_BYTES, _BUFFER_BYTES = 8, 128 << 10
_SPIN_SECONDS = 1e-3
_let_others_run = getattr(os, "sched_yield", int)
_EVENTS = selectors.EVENT_READ, selectors.EVENT_WRITE
# Unlike epoll, poll needs no system call to set up, and no descriptor of its own.
Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


class PackedMessage(NamedTuple):
    """A message that is ready to go down any number of channels."""

    pickled: bytes
    bulk: Sequence[Array]


def pack(message: Any, arrays: Iterable[Array] = ()) -> PackedMessage:
    """Pickles a message. Arrays on a GPU must be complete, and the channel must carry them."""
    headers, bulk = [], []
    for array in arrays:
        if is_bulk := moving.is_bulk(array):
            bulk.append(array)
        headers.append((array.shape, array.dtype.str, None if is_bulk else array.tobytes()))
    return PackedMessage(pickle.dumps((message, headers)), bulk)


def ready_soon(selector: selectors.BaseSelector, seconds: float | None) -> list[Any]:
    """As `selector.select`, but it polls for a moment before it sleeps.

    A core that has slept is slow for a while, which added a quarter to a short call on an H100.
    """
    end = time.perf_counter() + _SPIN_SECONDS
    while not (events := selector.select(0)) and time.perf_counter() < end:
        _let_others_run()
    return events or selector.select(seconds)


class Channel(ABC):
    carries_gpu_arrays = False
    spins = True  # Whether it waits with `ready_soon`.

    def __init__(self, comm: Comm, signal: socket.socket, on_closed: Callable[[], Any]) -> None:
        """Call this on the event loop. `signal` turns readable when something has arrived.

        `on_closed` is called on that loop once the channel is closed.
        """
        # It is called while the channel is blocked, and raises to give up. None waits for good.
        self.watch: Callable[[], None] | None = None
        self.comm, self._on_closed, self._loop = comm, on_closed, asyncio.get_running_loop()
        self._descriptor, self.is_open = signal.fileno(), True
        self._selectors = {event: Selector() for event in _EVENTS}
        for event, selector in self._selectors.items():
            selector.register(self._descriptor, event)
        self._headers: deque[tuple[Shape, str, bytes | None]] = deque()

    def send(self, message: Any, arrays: Iterable[Array] = ()) -> None:
        self.write(pack(message, arrays))

    def receive(self) -> Any:
        """Returns the next message. Take all its arrays, with `array`, before receiving another."""
        message, headers = pickle.loads(self._read_pickled())
        self._headers.extend(headers)
        return message

    def array(self, on_gpu: bool = False, into: Array = None) -> Array:
        """Returns the message's next array. With `on_gpu`, a large one lands on the GPU.

        With `into`, a dense array of the same shape, the values go straight into that.
        """
        shape, dtype, content = self._headers.popleft()
        if content is None:
            return self._read_bulk(shape, np.dtype(dtype), on_gpu, into)
        array = np.ndarray(shape, dtype, bytearray(content))
        return array if into is None else _assigned(into, array)

    def arrays(self, on_gpu: bool = False) -> list[Array]:
        """All that are left of the message's arrays."""
        return [self.array(on_gpu) for _ in range(len(self._headers))]

    def fileno(self) -> int:
        """A descriptor that turns readable when a message begins, or the other end hangs up."""
        return self._descriptor

    def has_read_ahead(self) -> bool:
        """Whether some of the next message is here already, in which case `fileno` won't tell."""
        return False

    def has_ended(self) -> bool:
        """Whether either end has hung up. Ask only while no message is due."""
        return self.comm.closed() or bool(self._selectors[selectors.EVENT_READ].select(0))

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            with suppress(RuntimeError):  # the event loop has gone, and the connection with it
                self._loop.call_soon_threadsafe(self._abort)

    @abstractmethod
    def write(self, packed: PackedMessage) -> None: ...

    @abstractmethod
    def _read_pickled(self) -> Any: ...

    @abstractmethod
    def _read_bulk(self, shape: Shape, dtype: np.dtype, on_gpu: bool, into: Array) -> Array: ...

    def _abort(self) -> None:
        self.comm.abort()
        self._on_closed()

    def _wait(self, event: int = selectors.EVENT_READ) -> None:
        selector, seconds = self._selectors[event], WATCH_SECONDS if self.watch else None
        is_ready = ready_soon(selector, seconds) if self.spins else selector.select(seconds)
        if self.watch and not is_ready:
            self.watch()


def close_ended(idle: Mapping[str, list[Channel]]) -> None:
    """Drops the idle channels whose other end has gone. Other threads may take some meanwhile."""
    for channels in list(idle.values()):
        with suppress(IndexError):
            for _ in range(len(channels)):
                if (channel := channels.pop(0)).has_ended():
                    channel.close()
                else:
                    channels.append(channel)


class SocketChannel(Channel):
    """Reads and writes the connection's socket in the caller's thread, with no event loop."""

    def __init__(self, comm: Comm, on_closed: Callable[[], Any]) -> None:
        self._socket = sock = take_socket(comm)
        super().__init__(comm, sock, on_closed)
        # Once Dask has shut a TLS socket down, its `send` would write plain text. `write` raises.
        is_tls = isinstance(sock, ssl.SSLSocket)
        self._send: Callable[[Any], int] = sock.write if is_tls else sock.send  # type: ignore[attr-defined]
        self._recv: Callable[[Any], int] = (
            (lambda view: sock.read(len(view), view)) if is_tls else sock.recv_into  # type: ignore[attr-defined]
        )
        self._buffer = memoryview(bytearray(_BUFFER_BYTES))
        self._ahead = self._buffer[:0]

    def write(self, packed: PackedMessage) -> None:
        self._send_all(memoryview(len(packed.pickled).to_bytes(_LENGTH_BYTES) + packed.pickled))
        for array in packed.bulk:
            self._send_all(_bytes_of(array))

    def has_read_ahead(self) -> bool:
        sock = self._socket
        return bool(self._ahead) or (isinstance(sock, ssl.SSLSocket) and sock.pending() > 0)

    def close(self) -> None:
        if self.is_open:
            # This ends it for forked children too. TLS's own shutdown would only end encryption.
            with suppress(OSError):
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        super().close()

    def _read_pickled(self) -> Any:
        return self._read(int.from_bytes(self._read(_LENGTH_BYTES)))

    def _read_bulk(self, shape: Shape, dtype: np.dtype, on_gpu: bool, into: Array) -> Array:
        into = moving.empty(shape, dtype, on_gpu) if into is None else into
        if moving.is_on_gpu(into):
            moving.fill_from_host(into, lambda host: self._fill(_bytes_of(host)))
        else:
            self._fill(_bytes_of(into))
        return into

    def _send_all(self, view: memoryview) -> None:
        while view:
            view = view[self._transfer(self._send, view, selectors.EVENT_WRITE) :]

    def _read(self, size: int) -> memoryview:
        """Reads `size` bytes, valid until the next read. A small message takes one `recv`."""
        if not self._ahead:
            self._ahead = self._buffer[: self._transfer(self._recv, self._buffer)]
        if len(self._ahead) < size:
            self._fill(data := memoryview(bytearray(size)))
        else:
            data, self._ahead = self._ahead[:size], self._ahead[size:]
        return data

    def _fill(self, view: memoryview) -> None:
        done = min(len(view), len(self._ahead))
        view[:done], self._ahead = self._ahead[:done], self._ahead[done:]
        while done < len(view):
            done += self._transfer(self._recv, view[done:])

    def _transfer(
        self, move: Callable[[Any], int], data: Any, event: int = selectors.EVENT_READ
    ) -> int:
        """Calls `move(data)` until it sends or receives something, and returns how many bytes."""
        while True:
            try:
                if count := move(data):
                    return count
                raise CommClosedError(f"{self.comm.peer_address} has hung up")
            except BlockingIOError:
                awaited = event
            except ssl.SSLWantReadError:
                awaited = selectors.EVENT_READ
            except ssl.SSLWantWriteError:
                awaited = selectors.EVENT_WRITE
            except ValueError:  # from a TLS socket that was shut down
                raise CommClosedError(f"{self.comm.peer_address} was disconnected") from None
            self._wait(awaited)


class LoopChannel(Channel):
    """Leaves the connection on its event loop, for UCX and all else that has no known socket."""

    spins = False  # Polling would keep the GIL from the event loop.

    def __init__(self, comm: Comm, on_closed: Callable[[], Any], carries_gpu_arrays: bool) -> None:
        self._bell, self._ringer = socket.socketpair()  # a byte for each message that has arrived
        self._bell.setblocking(False)
        self._ringer.setblocking(False)
        super().__init__(comm, self._bell, on_closed)
        self.carries_gpu_arrays = carries_gpu_arrays
        self._arrived: deque[Any] = deque()  # each pickle, and then its large arrays as bytes
        self._leaving: asyncio.Queue[PackedMessage] = asyncio.Queue()
        self._pumps = [*map(asyncio.ensure_future, (self._pump_in(), self._pump_out()))]
        for pump in self._pumps:
            pump.add_done_callback(self._stop)

    def write(self, packed: PackedMessage) -> None:
        try:
            self._loop.call_soon_threadsafe(self._leaving.put_nowait, packed)
        except RuntimeError as error:
            raise CommClosedError("the event loop has stopped") from error

    def _read_pickled(self) -> Any:
        while True:
            with suppress(BlockingIOError):
                if not self._bell.recv(1):
                    raise CommClosedError(f"{self.comm.peer_address} has hung up")
                return self._arrived.popleft()
            self._wait()

    def _read_bulk(self, shape: Shape, dtype: np.dtype, on_gpu: bool, into: Array) -> Array:
        array = self._arrived.popleft().view(dtype).reshape(shape)
        if into is not None:
            return _assigned(into, array)
        return moving.to_gpu(array) if on_gpu else array

    async def _pump_in(self) -> None:
        while True:
            await self._take_in(*await self.comm.read())
            await self._loop.sock_sendall(self._ringer, b"\0")

    async def _take_in(self, pickled: bytes, *bulk: Any) -> None:
        """A number among `bulk` is the size of an array that follows, from GPU to GPU."""
        self._arrived.append(pickled)
        for array in bulk:
            if isinstance(array, int):
                # UCX knows no streams, and queued work may still use what the pool hands out.
                array = moving.finished(moving.empty((array,), np.dtype(np.uint8), on_gpu=True))
                await over_ucx(self.comm, "recv", array)
            self._arrived.append(array)

    async def _pump_out(self) -> None:
        while True:
            await self._pass_on(*await self._leaving.get())

    async def _pass_on(self, pickled: bytes, bulk: Sequence[Array]) -> None:
        parts = [
            int(array.nbytes)
            if moving.is_on_gpu(array)
            else to_serialize(np.asarray(_bytes_of(array)))
            for array in bulk
        ]
        await self.comm.write([pickled, *parts], on_error="raise")
        for array in filter(moving.is_on_gpu, bulk):
            await over_ucx(self.comm, "send", array)

    def _stop(self, ended: asyncio.Future[None] | None = None) -> None:
        """Ends both pumps, and closes the bell, which the receiving thread sees as a hang-up."""
        if ended and not ended.cancelled():
            ended.exception()
        while self._pumps:
            self._pumps.pop().cancel()
        self._ringer.close()

    def _abort(self) -> None:
        self._stop()
        self._bell.close()
        self._arrived.clear()
        super()._abort()


def _bytes_of(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _assigned(target: Array, values: Array) -> Array:
    moving.assign(target, values)
    return target
