"""Streams host data to a GPU through a ring of pinned buffers.

Threads fill the buffers ahead, a stream of its own copies them, and the current stream consumes
them, all at the same time.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import cache, partial
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np
from dask.system import CPU_COUNT

from mgreduce._backends.cuda.backend import Span
from mgreduce._backends.cuda.layout import memory_order
from mgreduce._backends.cuda.runtime import Gpu, Slot
from mgreduce._backends.cuda.splitting import add_to_partial
from mgreduce._backends.slabs import boxes
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.unread import Box, Streamable, Unread, box_shape

# At half this size, Python's work on each segment costs a quarter of the speed.
SLOT_BYTES = 16 << 20
_SLOTS = 15
# The other slots are in flight, so that a slot has long been free when its turn comes again.
_FILLING_SLOTS = 12
# A thread fills about 4 GB/s, and PCIe 5 carries 55.
_FILLING_THREADS = 12
_DECODING_THREADS = 4
_ALIGNMENT = 256


class _Segment(NamedTuple):
    size: int
    fill: Callable[[np.ndarray], None]  # gets the pinned bytes
    consume: Callable[[int], None]  # gets their address on the device


class _Ring:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._slots: dict[int, Slot] = {}
        self._lock = threading.Lock()
        self._fillers = ThreadPoolExecutor(min(_FILLING_THREADS, CPU_COUNT), "mgreduce-stage")

    def stream(self, segments: Iterable[_Segment]) -> None:
        filling: deque[tuple[_Segment, Slot, Future[None]]] = deque()
        with self._lock:
            try:
                for number, segment in enumerate(segments):
                    slot = self._free_slot(number % _SLOTS, segment.size)
                    filling.append((segment, slot, self._fillers.submit(segment.fill, slot.host)))
                    while filling and (len(filling) >= _FILLING_SLOTS or filling[0][2].done()):
                        self._send(*filling[0])
                        filling.popleft()
                while filling:
                    self._send(*filling[0])
                    filling.popleft()
            finally:
                # After an error, no thread may still write to a slot that the next call takes.
                wait([filled for _, _, filled in filling])

    def _free_slot(self, number: int, size: int) -> Slot:
        if slot := self._slots.get(number):
            slot.wait()
        if not slot or len(slot.host) < size:
            slot = self._slots[number] = self._gpu.slot(max(size, SLOT_BYTES))
        return slot

    @staticmethod
    def _send(segment: _Segment, slot: Slot, filled: Future[None]) -> None:
        filled.result()
        try:
            slot.send(segment.size)
            segment.consume(slot.address)
        finally:
            slot.release()


_ring = cache(_Ring)


def fold(gpu: Gpu, request: Request, pieces: Sequence[Piece], shape: Shape) -> Array:
    """The partial of pieces whose arrays are on the host or in files."""
    total = gpu.zeros((*shape, request.state_words), np.uint64)

    def consume(spans: Sequence[Span], origin: Shape, address: int) -> None:
        moved = tuple([span._replace(address=address + span.address) for span in spans])
        add_to_partial(gpu, request, [(moved, origin)], total)

    def segments() -> Iterator[_Segment]:
        for arrays, origin in _decoded(pieces):
            for box, spans, size, fill in _cut(arrays):
                start = tuple([at + cut.start for at, cut in zip(origin, box, strict=True)])
                yield _Segment(size, fill, partial(consume, spans, start))

    _ring(gpu).stream(segments())
    return total


def upload(gpu: Gpu, host: np.ndarray) -> Array:
    """A copy on the GPU, with numbers in the native byte order, which alone CuPy computes with."""
    if host.dtype.names is None:
        host = host.astype(host.dtype.newbyteorder("="), copy=False)
        if host.nbytes < SLOT_BYTES:
            return gpu.upload(host)
    if host.flags.f_contiguous and not host.flags.c_contiguous:
        return upload(gpu, host.T).T
    copy = gpu.empty(host.shape, host.dtype)

    def segments() -> Iterator[_Segment]:
        target = gpu.address(copy)
        for _, [span], _, fill in _cut([host], range(host.ndim)[::-1]):
            size = prod(span.shape) * host.itemsize
            yield _Segment(size, fill, partial(gpu.copy, target, size=size))
            target += size

    _ring(gpu).stream(segments())
    return copy


def _decoded(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """The pieces in order, with a few of those that need a file's library read ahead."""

    def needs_decoding(array: Any) -> bool:
        return isinstance(array, Unread) and not isinstance(array.source, Streamable)

    def decode(piece: Piece) -> Piece:
        arrays = [a.read() if needs_decoding(a) else a for a in piece.arrays]
        return Piece(tuple(arrays), piece.origin)

    if not any(map(needs_decoding, pieces[0].arrays)):
        yield from pieces
        return
    with ThreadPoolExecutor(_DECODING_THREADS, "mgreduce-read") as readers:
        ahead: deque[Future[Piece]] = deque()
        for piece in pieces:
            ahead.append(readers.submit(decode, piece))
            if len(ahead) >= _DECODING_THREADS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def _cut(
    arrays: Sequence[Any], order: Sequence[int] | None = None
) -> Iterator[tuple[Box, list[Span], int, Callable[[np.ndarray], None]]]:
    """Boxes that fit a slot, each with its arrays' places there, its size and how to fill it."""
    shape = arrays[0].shape
    order = _inner_first(arrays[0]) if order is None else order
    dtypes = [_file(a).stored_dtype if isinstance(a, Unread) else a.dtype for a in arrays]
    room = (SLOT_BYTES - _ALIGNMENT * (len(arrays) - 1)) // sum(d.itemsize for d in dtypes)
    for box in boxes(shape, order, room):
        spans, copies, size = [], [], 0
        for array, dtype in zip(arrays, dtypes, strict=True):
            own = tuple(
                [cut if n > 1 else slice(0, 1) for cut, n in zip(box, array.shape, strict=True)]
            )
            extents = box_shape(own)
            strides, stride = [0] * len(shape), dtype.itemsize
            for axis in _inner_first(array) if isinstance(array, Unread) else order:
                strides[axis], stride = stride, stride * extents[axis]
            offset = size + -size % _ALIGNMENT
            spans.append(Span(offset, extents, tuple(strides), dtype))
            copies.append((array, own))
            size = offset + stride
        yield box, spans, size, partial(_fill, spans, copies)


def _file(chunk: Unread) -> Streamable:
    return cast(Streamable, chunk.source)  # any other has been decoded


def _inner_first(array: Any) -> Sequence[int]:
    if isinstance(array, Unread):
        return range(len(array.box))[:: 1 if _file(array).order == "F" else -1]
    return memory_order(array.shape, array.strides)


def _fill(spans: Sequence[Span], copies: Sequence[tuple[Any, Box]], pinned: np.ndarray) -> None:
    for span, (array, box) in zip(spans, copies, strict=True):
        target = np.ndarray(span.shape, span.dtype, pinned, span.address, span.strides)
        if isinstance(array, Unread):
            _file(array).read_into(array.within(box), target)
        else:
            # NumPy would copy records a field at a time.
            plain = np.dtype((np.void, span.dtype.itemsize)) if span.dtype.names else span.dtype
            np.copyto(target.view(plain), array[(*box, ...)].view(plain))
