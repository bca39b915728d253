"""Cuts pieces into parts that the GPU can decode at once, and lists their stored chunks."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

from mgreduce._backends import reading
from mgreduce._backends.cuda import staging
from mgreduce._backends.cuda.pipelines import UnsupportedChunkError, pipeline_of
from mgreduce._backends.reading import aligned
from mgreduce._core.request import Piece
from mgreduce._core.stored import Stored, Unwritten
from mgreduce._core.trees import Script
from mgreduce._core.unread import Unread

# nvCOMP 6 asks for 3.06 bytes of scratch per decoded byte of Zstandard, and 7 KiB per stream.
_SCRATCH_A_BYTE, _LEAST_SCRATCH = 3.25, 256 << 10


class ChunkLoad(NamedTuple):
    """Chunks that one thread reads together: as many as fit a slot, or a larger one alone."""

    chunks: list[Stored]
    stored_bytes: int
    work_bytes: int  # for the steps between the stored bytes and the values


class ListedArray(NamedTuple):
    """An array that the GPU decodes, with the list of its stored chunks."""

    stored: Unread
    script: Script | None  # from the stored numbers to the values
    loads: list[ChunkLoad]
    scratch_bytes: int


class Part(NamedTuple):
    piece: Piece
    listed: dict[
        int, ListedArray
    ]  # by the numbers of the piece's arrays. The others are only copied
    value_bytes: int
    gpu_bytes: int  # all the GPU memory that decoding it takes


def is_for_gpu(array: Any) -> bool:
    """Whether an array lies in a file that the GPU is to decode."""
    return isinstance(array, Unread) and array.source.decoder == "gpu"


def parts_of(piece: Piece, value_bytes: int, gpu_bytes: int) -> Iterator[Part]:
    """Cuts a piece into parts of at most these sizes, unless a single stored chunk needs more."""
    shape = piece.arrays[0].shape
    lead = next((a for a in piece.arrays if is_for_gpu(a) and a.shape == shape), piece.arrays[0])
    element_bytes = sum(reading.layout(array)[0].itemsize for array in piece.arrays)
    boxes = reading.boxes_of(lead, max(value_bytes // element_bytes, 1), in_place=False)
    waiting = [reading.part_of(piece, box) for box in reversed(boxes)]
    while waiting:
        piece = waiting.pop()
        by_number = {n: _listed(array) for n, array in enumerate(piece.arrays) if is_for_gpu(array)}
        if unlisted := [piece.arrays[n] for n, listed in by_number.items() if listed is None]:
            waiting += _cut(piece, *_edges_of_files(unlisted[0]))
            continue
        part = _part(piece, {n: listed for n, listed in by_number.items() if listed})
        if part.gpu_bytes > gpu_bytes and (edge := _middle_edge(part)):
            waiting += _cut(piece, *edge)
        else:
            yield part


def _listed(array: Unread) -> ListedArray | None:
    """Lists an array's stored chunks in loads. Returns None if its source can't list them."""
    source, script = array.source.packed(array.box) or (array.source, None)
    if (chunks := source.chunks_in(array.box)) is None:
        return None
    loads, first, stored, work, scratch = [], 0, 0, 0, 0
    for number, chunk in enumerate(chunks):
        length = aligned(source.dtype.itemsize if isinstance(chunk, Unwritten) else chunk.length)
        if stored and stored + length > staging.SLOT_BYTES:
            loads.append(ChunkLoad(chunks[first:number], stored, work))
            first, stored, work = number, 0, 0
        stored += length
        if not isinstance(chunk, Unwritten):
            try:
                pipeline = pipeline_of(chunk.encoding)
            except UnsupportedChunkError as error:
                raise error.naming(chunk.file.path) from None
            work += pipeline.work_bytes(length)
            scratch += pipeline.may_be_zstd and pipeline.size + pipeline.padding
    loads.append(ChunkLoad(chunks[first:], stored, work))
    scratch = scratch and int(scratch * _SCRATCH_A_BYTE) + _LEAST_SCRATCH
    return ListedArray(Unread(source, array.box), script, loads, aligned(scratch))


def _part(piece: Piece, listed: dict[int, ListedArray]) -> Part:
    arrays = [listed[n].stored if n in listed else a for n, a in enumerate(piece.arrays)]
    values = sum(aligned(array.nbytes) for array in arrays)
    more = sum(array.scratch_bytes for array in listed.values())
    more += sum(n.stored_bytes + n.work_bytes for array in listed.values() for n in array.loads)
    return Part(piece, listed, values, values + more)


def _cut(piece: Piece, axis: int, edges: Sequence[int]) -> Sequence[Piece]:
    """The parts between the edges, with the last one first."""
    shape = piece.arrays[0].shape
    boxes = [_box(shape, axis, slice(*ends)) for ends in pairwise([0, *edges, shape[axis]])]
    return [reading.part_of(piece, box) for box in reversed(boxes)]


def _box(shape: Sequence[int], axis: int, cut: slice) -> tuple[slice, ...]:
    return tuple([cut if a == axis else slice(0, length) for a, length in enumerate(shape)])


def _middle_edge(part: Part) -> tuple[int, list[int]] | None:
    """An axis, and where two chunks meet near its middle, or None if there is only one chunk.

    A part may need halving because a thin view still decodes the whole of each chunk that it meets.
    """
    for listed in part.listed.values():
        places = [chunk.place for load in listed.loads for chunk in load.chunks]
        for axis, cuts in enumerate(zip(*places, strict=True)):
            if len(starts := sorted({cut.start for cut in cuts})) > 1:
                return axis, [starts[len(starts) // 2]]
    return None


def _edges_of_files(array: Unread) -> tuple[int, list[int]]:
    """An axis and where to cut it, between joined files whose values are scaled differently."""

    def is_unlisted(axis: int, start: int, stop: int) -> bool:
        if stop > array.shape[axis]:
            return True
        return _listed(array.part(_box(array.shape, axis, slice(start, stop)))) is None

    for axis, length in enumerate(array.shape):
        if length > 1 and not is_unlisted(axis, 0, 1):
            edges = [0]
            while (start := edges[-1]) < length:
                # A probe costs as much as the files that it spans, so probes start short.
                ends_before, reach = partial(is_unlisted, axis, start), 1
                while not ends_before(start + 2 * reach):
                    reach *= 2
                stops = range(start + reach + 1, start + 2 * reach)
                edges.append(start + reach + bisect_left(stops, True, key=ends_before))
            return axis, edges[1:-1]
    raise ValueError(
        "The GPU cannot decode some of this array's files or pages, which only their format's own "
        'library can read. Pass decode="cpu".'
    )
