"""Streams host data and files to a GPU through a ring of pinned buffers.

Threads read and decode into the buffers ahead, a stream of its own copies them, and the current
stream consumes them, all at the same time.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from operator import add
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends import reading
from mgreduce._backends.cuda.backend import Span, new_targets
from mgreduce._backends.cuda.runtime import Gpu, Slot
from mgreduce._backends.cuda.splitting import add_to
from mgreduce._backends.slabs import boxes
from mgreduce._backends.threads import most_threads
from mgreduce._core.request import Array, Consumer, Piece, Shape
from mgreduce._core.unread import Unread

# At half this size, Python's work on each part costs a quarter of the speed.
SLOT_BYTES = 16 << 20
# Slots beyond one for each thread, since they are sent in order and not as they fill.
_EXTRA_FILLING = 4
# A thread copies 2 to 4 GB/s, and PCIe 5 carries 55.
_MOST_FILLING = 28
# Zstandard takes a tenth less time on 15 of 16 cores than on all.
_CORES_FOR_ONE_SPARE = 16
# Further slots in the ring, so that a slot has long been free by the time that it is reused.
_SPARE_SLOTS = 3
# How far to read ahead in pieces that can't be decoded in parts, and so wait in ordinary memory.
_MOST_BYTES_AHEAD = 512 << 20


class Pace(NamedTuple):
    """How many threads a task reads with, and how it tells the next task to start."""

    threads: int
    near_the_end: Callable[[], None] = lambda: None  # called before each of a fold's last parts


_pace: ContextVar[Pace | None] = ContextVar("pace", default=None)


@contextmanager
def paced(pace: Pace) -> Iterator[None]:
    token = _pace.set(pace)
    try:
        yield
    finally:
        _pace.reset(token)


def current_pace() -> Pace:
    return _pace.get() or Pace(most_threads())


class Segment(NamedTuple):
    """Bytes that pass through one slot: a thread fills them, and the GPU consumes them."""

    size: int
    fill: Callable[[np.ndarray], object]  # gets the pinned bytes
    consume: Callable[[int], None]  # gets their address on the device


class _Filling(NamedTuple):
    slot: Slot
    segments: list[tuple[int, Segment]]  # with their offsets
    jobs: list[Future[object]]


class _Ring:
    """The reusable slots of one GPU. One caller fills slots while earlier callers finish."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._count = gpu, 0
        self._free: deque[Slot] = deque()
        self._filling_lock, self._freed = threading.Lock(), threading.Condition()

    def stream(self, segments: Iterable[Segment], threads: int) -> None:
        filling: deque[_Filling] = deque()
        most = min(threads + _EXTRA_FILLING, _MOST_FILLING)
        fillers, may_grow = _fillers(threads), True
        try:
            with self._filling_lock:
                for load in _slot_loads(segments):
                    if may_grow and self._count < most + _SPARE_SLOTS:
                        # A long call brings the ring to its size, whatever the file's.
                        may_grow = (not filling and len(self._free) >= _SPARE_SLOTS) or self._grow()
                    # The limit counts all slots: by waiting only for its own, this caller would
                    # miss those that an earlier one frees.
                    while filling and len(filling) >= min(most, self._count):
                        self._send(filling)
                    filling.append(entry := _Filling(self._take(), load, []))
                    if (size := _end_of(load)) > len(entry.slot.host):  # a single huge record
                        filling[-1] = entry = entry._replace(slot=self._gpu.slot(size))
                    slot, _, jobs = entry
                    jobs.extend(fillers.submit(s.fill, slot.host[at:]) for at, s in load)
                    while filling and all(job.done() for job in filling[0].jobs):
                        self._send(filling)
            while filling:
                self._send(filling)
        finally:
            self._abandon(filling)

    def _abandon(self, filling: deque[_Filling]) -> None:
        """Stops the fillers after an error, so that none writes to a slot of the next call."""
        try:
            wait([job for entry in filling for job in entry.jobs if not job.cancel()])
        except BaseException:  # a second Ctrl-C
            self._count -= len(filling)
            raise
        for entry in filling:
            self._give_back(entry.slot)

    def _grow(self) -> bool:
        """Adds a slot. Returns False if memory is short, since a shorter ring is only slower."""
        try:
            self._free.appendleft(self._gpu.slot(SLOT_BYTES))
        except MemoryError:
            if self._count:
                return False
            raise
        self._count += 1
        return True

    def _take(self) -> Slot:
        with self._freed:
            self._freed.wait_for(lambda: self._free)
        self._free[0].wait()  # before it is taken, so that Ctrl-C loses no slot
        return self._free.popleft()

    def _give_back(self, slot: Slot) -> None:
        with self._freed:
            self._free.append(slot)
            self._freed.notify()

    def _send(self, filling: deque[_Filling]) -> None:
        slot, load, jobs = filling[0]
        for job in jobs:
            job.result()
        try:
            slot.send(_end_of(load))
            for offset, segment in load:
                segment.consume(slot.address + offset)
        finally:
            slot.release()
        self._give_back(filling.popleft().slot)


_ring = cache(_Ring)


@cache
def _fillers(cores: int) -> ThreadPoolExecutor:
    """The threads that fill slots. They leave the sender a core, or all would wait for the GIL."""
    return ThreadPoolExecutor(cores - cores // _CORES_FOR_ONE_SPARE, "mgreduce-stage")


def _slot_loads(segments: Iterable[Segment]) -> Iterator[list[tuple[int, Segment]]]:
    load: list[tuple[int, Segment]] = []
    for segment in segments:
        offset = reading.aligned(_end_of(load)) if load else 0
        if load and offset + segment.size > SLOT_BYTES:
            yield load
            load, offset = [], 0
        load.append((offset, segment))
    if load:
        yield load


def _end_of(load: Sequence[tuple[int, Segment]]) -> int:
    return load[-1][0] + load[-1][1].size


def send(gpu: Gpu, segments: Iterable[Segment]) -> None:
    _ring(gpu).stream(segments, current_pace().threads)


class Receiver(NamedTuple):
    """A consumer, with its partial or its map's outputs."""

    consumer: Consumer
    targets: Sequence[Array]

    @classmethod
    def of(cls, gpu: Gpu, consumer: Consumer) -> Receiver:
        return cls(consumer, new_targets(gpu, consumer.request, consumer.shape))

    def add(self, gpu: Gpu, spans: Sequence[Any], origin: Shape) -> None:
        request, _, shift = self.consumer
        add_to(gpu, request, [(spans, tuple(map(add, origin, shift)))], self.targets)


def fold(gpu: Gpu, consumers: Sequence[Consumer], pieces: Sequence[Piece]) -> list[Array]:
    """Streams pieces from the host or files, and returns each consumer's partial or map outputs."""
    receivers = [Receiver.of(gpu, consumer) for consumer in consumers]
    pace = current_pace()
    total_bytes = sum(piece.arrays[0].nbytes for piece in pieces)
    share = total_bytes // pace.threads

    def consume(spans: Sequence[Span], origin: Shape, address: int) -> None:
        moved = tuple([(address + span.address, *span[1:]) for span in spans])
        for receiver in receivers:
            receiver.add(gpu, moved, origin)

    def segments() -> Iterator[Segment]:
        bytes_left = total_bytes
        for piece in _ready_to_cut(pieces, pace.threads):
            first, room = piece.arrays[0], min(_room(piece), max(share, reading.PART_BYTES))
            order = reading.layout(first)[1]
            element_bytes = sum(reading.layout(array)[0].itemsize for array in piece.arrays)
            for box in reading.boxes_of(first, room // element_bytes):
                arrays, origin = reading.part_of(piece, box)
                spans, size = _places(arrays, order)
                bytes_left -= arrays[0].nbytes
                # The next task needs some 5 ms to start, in which the threads would run dry.
                if bytes_left <= pace.threads * SLOT_BYTES:
                    pace.near_the_end()
                yield Segment(size, partial(_fill, spans, arrays), partial(consume, spans, origin))

    send(gpu, segments())
    return [array for receiver in receivers for array in receiver.targets]


def upload(gpu: Gpu, host: np.ndarray) -> Array:
    """A copy on the GPU, with numbers in the native byte order, which alone CuPy computes with."""
    if host.dtype.names is None:
        host = host.astype(host.dtype.newbyteorder("="), copy=False)
        if host.nbytes < SLOT_BYTES:
            return gpu.upload(host)
    if host.flags.f_contiguous and not host.flags.c_contiguous:
        return upload(gpu, host.T).T
    copy = gpu.empty(host.shape, host.dtype)
    send(gpu, copies(gpu, host, range(host.ndim)[::-1], gpu.address(copy)))
    return copy


def copies(gpu: Gpu, host: np.ndarray, order: Sequence[int], target: int) -> Iterator[Segment]:
    """Segments that leave a dense copy at `target`. `order` starts with its innermost axis."""
    for box in boxes(host.shape, order, SLOT_BYTES // host.itemsize):
        spans, size = _places(part := [host[box or ...]], order)
        yield Segment(size, partial(_fill, spans, part), partial(gpu.copy, target, size=size))
        target += size


def _room(piece: Piece) -> int:
    """The bytes of a slot that a piece may fill, less what aligning its arrays may take."""
    return SLOT_BYTES - reading.aligned(1) * (len(piece.arrays) - 1)


def _ready_to_cut(pieces: Sequence[Piece], threads: int) -> Iterator[Piece]:
    """Yields the pieces in order, reading ahead the arrays that can't be decoded in parts."""
    uncut = [reading.uncut(piece, _room(piece)) for piece in pieces]
    if not any(uncut):
        yield from pieces
        return
    sizes = (sum(p.arrays[n].nbytes for n in whole) for p, whole in zip(pieces, uncut, strict=True))
    most = max(min(threads, _MOST_BYTES_AHEAD // max(*sizes, 1)), 2)
    with ThreadPoolExecutor(min(most, threads), "mgreduce-read") as readers:
        ahead: deque[Future[Piece]] = deque()
        for piece, numbers in zip(pieces, uncut, strict=True):
            ahead.append(readers.submit(reading.with_read, piece, numbers))
            if len(ahead) >= most:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _places(arrays: Sequence[Any], order: Sequence[int]) -> tuple[list[Span], int]:
    """Where the arrays lie in a segment, and its size. Those in memory are copied in `order`."""
    spans, size = [], 0
    for array in arrays:
        dtype, axes = reading.layout(array) if isinstance(array, Unread) else (array.dtype, order)
        strides = reading.dense_strides(array.shape, dtype.itemsize, axes)
        spans.append(Span(reading.aligned(size), array.shape, strides, dtype))
        size = spans[-1].address + array.nbytes
    return spans, size


def _fill(spans: Sequence[Span], arrays: Sequence[Any], pinned: np.ndarray) -> None:
    for span, array in zip(spans, arrays, strict=True):
        target = np.ndarray(span.shape, span.dtype, pinned, span.address, span.strides)
        if isinstance(array, Unread):
            array.source.read_into(array.box, target)
        else:
            # NumPy would copy records a field at a time.
            plain = np.dtype((np.void, span.dtype.itemsize)) if span.dtype.names else span.dtype
            np.copyto(target.view(plain), array.view(plain))
