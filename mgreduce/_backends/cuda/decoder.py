"""The GPU's decoder: folds pieces of files whose stored bytes travel to the GPU as they are.

nvCOMP's speed follows the number of chunks that it has at once. So parts join into batches, and
each batch decodes on a stream of its own while the next ones are read. The host waits for a batch's
checks before the current stream folds it.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np

from mgreduce._backends import reading
from mgreduce._backends.cuda import runtime, staging, steps
from mgreduce._backends.cuda.backend import Span
from mgreduce._backends.cuda.frames import BEFORE_ALL, ChunkSteps, DamagedChunkError, Steps
from mgreduce._backends.cuda.parts import ChunkLoad, Part, is_for_gpu, parts_of
from mgreduce._backends.cuda.pipelines import UnsupportedChunkError
from mgreduce._backends.cuda.runtime import Gpu, SideStream
from mgreduce._backends.cuda.staging import Receiver, Segment
from mgreduce._backends.reading import aligned
from mgreduce._core.errors import GpuUnavailableError, UnreadableFileError
from mgreduce._core.fusion import unpacking
from mgreduce._core.request import Array, Consumer, Piece, map_request
from mgreduce._core.stored import Chunk, Stored, Unwritten, read_stored
from mgreduce._core.unread import Unread

# The decoded bytes of a batch. A chunk of 4 MiB decodes in 50 to 400 ms, time to read gigabytes.
BATCH_BYTES = 768 << 20
# CUDA has eight queues by default, and a stream that shares one waits for the other's batch.
_MOST_BATCHES = 6
_SHARE_OF_FREE_MEMORY = 0.25
_LEAST_BATCHES = 3  # that must fit in that share: one each to read, decode and fold


def require_gpu() -> Gpu:
    """The current GPU. If there is none, the error suggests `decode` and not `device`."""
    try:
        return runtime.current_gpu()
    except GpuUnavailableError as error:
        raise GpuUnavailableError(str(error).replace('device="cpu"', 'decode="cpu"')) from None


def read(chunk: Unread, threads: int = 1) -> np.ndarray:
    """The values on the host, from the decoder that their file was opened with."""
    if not is_for_gpu(chunk):
        return reading.on_threads(chunk, threads)
    [piece] = decoded(gpu := require_gpu(), [Piece((chunk,), ())])
    return gpu.download(piece.arrays[0])


def fold(gpu: Gpu, consumers: Sequence[Consumer], pieces: Sequence[Piece]) -> list[Array]:
    """Like `staging.fold`, but it decodes on the GPU any file that was opened for that."""
    if not any(is_for_gpu(array) for piece in pieces for array in piece.arrays):
        return staging.fold(gpu, consumers, pieces)
    receivers = [Receiver.of(gpu, consumer) for consumer in consumers]
    _feed(gpu, [(piece, receivers) for piece in pieces])
    return [array for receiver in receivers for array in receiver.targets]


def decoded(gpu: Gpu, pieces: Sequence[Piece]) -> list[Piece]:
    """Returns the pieces, with each array that the GPU decodes replaced by its values there."""
    jobs = []

    def values_of(array: Unread) -> Array:
        origin = (0,) * len(array.shape)
        copying = Consumer(map_request(array.source.dtype, len(origin)), array.shape, origin)
        receiver = Receiver.of(gpu, copying)
        jobs.append((Piece((array,), origin), [receiver]))
        return receiver.targets[0]

    pieces = [
        Piece(tuple([values_of(a) if is_for_gpu(a) else a for a in arrays]), origin)
        for arrays, origin in pieces
    ]
    if jobs:
        _feed(gpu, jobs)
    return pieces


def _feed(gpu: Gpu, jobs: Sequence[tuple[Piece, Sequence[Receiver]]]) -> None:
    """Reads and decodes each job's piece, and adds it to that job's receivers."""
    budget, pace, started = _budget(gpu), staging.current_pace(), deque[_Batch]()
    batches = _batches(gpu, jobs, budget.allowed() // _LEAST_BATCHES)
    waiting = next(batches, None)

    def fold_oldest() -> None:
        started[0].fold()
        budget.release(started.popleft())

    def segments() -> Iterator[Segment]:
        """Yields batch after batch. It stops if memory is short: waiting would block the ring."""
        nonlocal waiting
        while True:
            yield from started[-1].segments(pace.threads)
            while started and started[0].is_decoded():
                fold_oldest()
            if not (waiting := next(batches, None)):
                return pace.near_the_end()
            if not budget.admit(waiting, started, may_wait=False):
                return

    try:
        while waiting:
            while not budget.admit(waiting, started, may_wait=not started):
                fold_oldest()
            staging.send(gpu, segments())
        while started:
            pace.near_the_end()
            fold_oldest()
    finally:
        # Each release waits for its batch. A second Ctrl-C there mustn't keep the others taken.
        with ExitStack() as releases:
            for batch in started:
                releases.callback(budget.release, batch)


def _batches(
    gpu: Gpu, jobs: Iterable[tuple[Piece, Sequence[Receiver]]], room: int
) -> Iterator[_Batch]:
    batch = _Batch(gpu)
    for piece, receivers in jobs:
        for part in parts_of(piece, BATCH_BYTES, room):
            if batch.parts and batch.size + part.gpu_bytes > room:
                yield batch
                batch = _Batch(gpu)
            batch.add(part, receivers)
            if batch.value_bytes >= BATCH_BYTES:
                yield batch
                batch = _Batch(gpu)
    if batch.parts:
        yield batch


class _Budget:
    """The memory and streams that all the tasks on one GPU decode with.

    It looks at the free memory anew for each batch, so processes that share a GPU leave room too.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._taken, self._changed = gpu, 0, threading.Condition()
        self._streams = [gpu.side_stream() for _ in range(_MOST_BATCHES)]

    def allowed(self) -> int:
        with self._changed:
            return int((self._gpu.free_memory() + self._taken) * _SHARE_OF_FREE_MEMORY)

    def admit(self, batch: _Batch, started: deque[_Batch], may_wait: bool) -> bool:
        """Gives the batch its memory and a stream, and appends it to `started`.

        Returns False if either is lacking and it may not wait for another batch's release.
        """
        # With a few sizes only, CuPy's pool can hand the same memory out again.
        size = batch.size + -batch.size % (1 << max(batch.size.bit_length() - 4, 0))
        with self._changed:
            while not self._streams or self._taken + size > (allowed := self.allowed()):
                if not self._taken:
                    raise MemoryError(
                        f"Decoding a stored chunk takes {size:,} bytes of the GPU's memory, and a "
                        f'quarter of what is free is {allowed:,}. Pass decode="cpu".'
                    )
                if not may_wait:
                    return False
                self._changed.wait()
            batch.memory, batch.stream = self._gpu.empty((size,), np.uint8), self._streams.pop()
            self._taken += size
            started.append(batch)
        return True

    def release(self, batch: _Batch) -> None:
        size = batch.memory.size
        try:
            batch.stream.wait()  # After an error, it may still be writing to that memory.
            del batch.memory
        finally:
            with self._changed:
                self._taken -= size
                self._streams.append(batch.stream)
                self._changed.notify_all()


_budget = cache(_Budget)


class _Batch:
    """Parts that decode together. `memory` holds their bytes at each step, then the scratch."""

    memory: Array
    stream: SideStream

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.size, self.value_bytes = gpu, 0, 0
        self.parts: list[tuple[Part, Sequence[Receiver], list[Span]]] = []
        self._chunks: list[Stored] = []
        self._steps: list[Steps] = []  # of each load
        self._outcome: Callable[[], steps.Failure | None] | None = None

    def add(self, part: Part, receivers: Sequence[Receiver]) -> None:
        self.parts.append((part, receivers, []))
        self.size += part.gpu_bytes
        self.value_bytes += part.value_bytes

    def segments(self, threads: int) -> Iterator[Segment]:
        """Segments that copy the stored bytes and any other arrays, then start the decoding."""
        gpu = self._gpu
        at = gpu.address(self.memory)
        end = at + self.memory.size
        array: Any
        for part, _, spans in self.parts:
            for number, array in enumerate(part.piece.arrays):
                if listed := part.listed.get(number):
                    array = listed.stored
                    dtype, order = array.source.dtype, reading.layout(array)[1]
                else:
                    array = read(array, threads) if isinstance(array, Unread) else array
                    dtype, order = reading.layout(array)
                strides = reading.dense_strides(array.shape, dtype.itemsize, order)
                spans.append(span := Span(at, array.shape, strides, dtype))
                at += aligned(array.nbytes)
                if not listed:
                    yield from staging.copies(gpu, array, order, span.address)
                for load in listed.loads if listed else ():
                    yield from self._segments_of(load, at, span)
                    at += load.stored_bytes + load.work_bytes
        yield _afterwards(partial(self._start, (at, end - at)))

    def _segments_of(self, load: ChunkLoad, address: int, span: Span) -> Iterator[Segment]:
        plan = partial(self._plan, load, len(self._chunks), address, span)
        self._chunks += load.chunks
        chunk, size, most = load.chunks[0], load.stored_bytes, staging.SLOT_BYTES
        if size <= most:
            copy = partial(self._gpu.copy, address, size=size)
            yield Segment(size, lambda pinned: plan(_read(load.chunks, span.dtype, pinned)), copy)
            return
        assert isinstance(chunk, Chunk)
        # This chunk passes through several slots, so its headers are looked up in the file.
        for at in range(0, chunk.length, most):
            cut = chunk._replace(offset=chunk.offset + at, length=min(most, chunk.length - at))
            copy = partial(self._gpu.copy, address + at, size=cut.length)
            yield Segment(cut.length, partial(_read, [cut], span.dtype), copy)
        where = chunk.offset, chunk.length
        yield _afterwards(lambda: plan([np.memmap(chunk.file.path, np.uint8, "r", *where).data]))

    def _plan(
        self, load: ChunkLoad, first: int, address: int, span: Span, stored: list[Any]
    ) -> None:
        """Lists the steps from a load's stored bytes, which go to `address`, to the values."""
        planner = ChunkSteps(address, address + load.stored_bytes, span)
        for number, (chunk, data) in enumerate(zip(load.chunks, stored, strict=True), first):
            try:
                planner.add_chunk(number, chunk, data)
            except DamagedChunkError as error:
                raise self._error(steps.Failure(number, str(error))) from None
            except UnsupportedChunkError as error:
                assert isinstance(chunk, Chunk)
                raise error.naming(chunk.file.path) from None
        self._steps.append(planner.steps)

    def _start(self, scratch: tuple[int, int]) -> None:
        checks: Steps = defaultdict(list)  # of the stored bytes, which must pass before nvCOMP runs
        rest: Steps = defaultdict(list)
        for of_load in self._steps:
            for key, rows in of_load.items():
                (checks if key[0] == BEFORE_ALL else rest)[key] += rows
        queue = partial(steps.queue, self._gpu, scratch=scratch, stream=self.stream.handle)
        with self.stream.entered():
            if checks and (failure := queue(checks)()):
                raise self._error(failure)
            self._outcome = queue(rest)

    def is_decoded(self) -> bool:
        return self._outcome is not None and self.stream.is_idle()

    def fold(self) -> None:
        assert self._outcome is not None
        if failure := self._outcome():
            raise self._error(failure)
        for part, receivers, spans in self.parts:
            for consumer, targets in receivers:
                request = consumer.request
                for number, listed in part.listed.items():
                    if listed.script:
                        request = unpacking(request, number, listed.script)
                receiver = Receiver(consumer._replace(request=request), targets)
                receiver.add(self._gpu, spans, part.piece.origin)

    def _error(self, failure: steps.Failure) -> UnreadableFileError:
        chunk = self._chunks[failure.chunk]
        assert isinstance(chunk, Chunk)
        if failure.trouble is None:
            assert chunk.encoding.suspect is not None
            return UnreadableFileError(chunk.encoding.suspect[1])
        return UnreadableFileError(
            f"{chunk.file.path} is truncated or damaged: its chunk of {chunk.length:,} bytes at "
            f"byte {chunk.offset:,} {failure.trouble}"
        )


def _afterwards(action: Callable[[], None]) -> Segment:
    """A segment with no bytes, for an action that must follow all the segments before it."""
    return Segment(0, lambda pinned: None, lambda address: action())


def _read(chunks: Sequence[Stored], dtype: np.dtype, pinned: np.ndarray) -> list[memoryview]:
    """Reads the chunks into `pinned`, one after another. An unwritten one gives its fill value."""
    targets, at = [], 0
    for chunk in chunks:
        if isinstance(chunk, Unwritten):
            targets.append(pinned[at : at + dtype.itemsize])
            targets[-1].view(dtype)[0] = chunk.value
        else:
            targets.append(pinned[at : at + chunk.length])
        at += aligned(len(targets[-1]))
    pairs = zip(chunks, targets, strict=True)
    written = [(chunk, target) for chunk, target in pairs if isinstance(chunk, Chunk)]
    try:
        read_stored([chunk for chunk, _ in written], [target for _, target in written])
    except OSError as error:
        raise UnreadableFileError(str(error)) from None
    return [target.data for target in targets]
