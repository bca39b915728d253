"""Cuts a scan into output chunks, each of which one fold computes.

A window's fold also reads a *halo*: the values of neighbouring chunks that its windows reach. A
cumulative fold starts from a *carry*: the state of all earlier values along the axis.
"""

import hashlib
from collections.abc import Sequence
from itertools import pairwise, product
from math import prod
from typing import TypeVar

import numpy as np

from mgreduce._compat.graphs import usual_chunk_bytes
from mgreduce._core.request import Request, Shape
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.schedule import Batch, OutputChunk, Schedule

# On the host a larger output chunk saves no time, and its temporaries grow with it.
_HOST_OUTPUT_BYTES = 16 << 20
# An output chunk should be this many times as large as its halos, or as its carry.
_LEAST_OUTPUT_PER_OVERHEAD = 4
_Item = TypeVar("_Item")


def output_bytes(request: Request) -> int:
    """The bytes of output for each element."""
    return sum(output.dtype.itemsize for output in request.outputs)


def scan_schedule(stage: KernelStage, owners: np.ndarray, on_gpu: bool) -> Schedule:
    """Joins neighbouring chunks into output chunks, and lists the parts that each fold reads.

    `owners` has a number for each part, such as its worker. Chunks with different owners are joined
    only if the window is longer than they are.
    """
    request, chunks, parts = stage.request, stage.whole.chunks, stage.parted.chunks
    assert request.scan is not None
    homes = [np.arange(len(lengths)) for lengths in chunks]  # the chunk that each part lies in
    for cut in stage.seamed:
        assert cut.axis is not None
        homes[cut.axis] = np.array(cut.homes)
        by_length = np.lexsort((cut.parts, cut.homes))  # a chunk's owner is its longest part's
        owners = owners.take(by_length[np.cumsum(np.bincount(cut.homes)) - 1], cut.axis)
    cuts = _output_cuts(stage, owners, on_gpu)

    reads, edges = [], []
    for axis, lengths in enumerate(parts):
        part_edges, firsts = np.cumsum((0, *lengths)), homes[axis].searchsorted(cuts[axis]).tolist()
        behind, ahead = stage.halo if axis == request.scan.axis else (0, 0)
        reads.append([_parts_read(part_edges, *pair, behind, ahead) for pair in pairwise(firsts)])
        edges.append(part_edges[firsts].tolist())
    output_chunks = tuple(tuple(np.diff(axis).tolist()) for axis in edges)
    outputs = []
    for place in product(*(range(len(axis)) for axis in reads)):
        shape, start = _at(output_chunks, place), _at(edges, place)
        batch = Batch(*map(_combinations, zip(*_at(reads, place), strict=True)))
        outputs.append(OutputChunk(place, shape, start, start, [batch]))
    digest = hashlib.blake2b(repr((cuts, parts)).encode(), digest_size=16).hexdigest()
    return Schedule(output_chunks, outputs, 2, digest)


def line_of(output: OutputChunk, axis: int) -> Shape:
    """A key that output chunks share if they follow each other along the axis."""
    return output.place[:axis] + output.place[axis + 1 :]


def has_totals(stage: KernelStage, output: OutputChunk) -> bool:
    """Whether a later output chunk needs a carry from this one."""
    scan, shape = stage.request.scan, stage.whole.shape
    if scan is None or scan.window:
        return False
    return output.start[scan.axis] + output.shape[scan.axis] < shape[scan.axis]


def inner_rows(request: Request, output: OutputChunk, batch: Batch) -> np.ndarray:
    """For each row of the batch, whether it lies in the output chunk, and not in a halo."""
    if not (request.scan and request.scan.window):
        return np.ones(len(batch.starts), bool)
    axis = request.scan.axis
    places = batch.starts[:, axis] - output.start[axis]
    return (batch.extents[:, axis] == 0) | ((places >= 0) & (places < output.shape[axis]))


def _output_cuts(stage: KernelStage, owners: np.ndarray, on_gpu: bool) -> list[list[int]]:
    """For each axis, the chunks at which output chunks start, followed by the chunks' count."""
    request, chunks = stage.request, stage.whole.chunks
    assert request.scan is not None
    along, itemsize, usual = request.scan.axis, output_bytes(request), usual_chunk_bytes()
    most = usual if on_gpu else min(usual, _HOST_OUTPUT_BYTES)
    # The size of the halos or of the carry, in results along the axis.
    overhead = sum(stage.halo) if request.scan.window else request.state.itemsize / itemsize
    cuts, longest = [[0] for _ in chunks], [max(*lengths, 1) for lengths in chunks]
    for axis in along, *[other for other in reversed(range(len(chunks))) if other != along]:
        step_bytes = itemsize * prod(longest) // longest[axis]
        least, room = 1, most / step_bytes
        if axis == along:  # Shorter than its halos, a chunk would mostly redo others' work.
            least = max(sum(stage.halo), 1)
            room = max(room, min(usual / step_bytes, _LEAST_OUTPUT_PER_OVERHEAD * overhead))
        others = tuple([other for other in range(len(chunks)) if other != axis])
        new_owner, length = [False, *np.diff(owners, axis=axis).any(others).tolist()], 0
        for number, size in enumerate(chunks[axis]):
            if size and length >= least and (length + size > room or new_owner[number]):
                cuts[axis].append(number)
                length = 0
            length += size
            longest[axis] = max(longest[axis], length)
        cuts[axis].append(len(chunks[axis]))
    return cuts


def _parts_read(edges: np.ndarray, first: int, stop: int, behind: int, ahead: int) -> Batch:
    """Along one axis, the parts from `first` to `stop`, and their neighbours within reach."""
    low, high = max(edges[first] - behind, 0), min(edges[stop] + ahead, edges[-1])
    reached = edges.searchsorted(low, "right") - 1, edges.searchsorted(high)
    indices = np.arange(min(first, reached[0]), max(stop, reached[1]))
    starts = np.maximum(edges[indices], low)
    extents = np.minimum(edges[indices + 1], high) - starts
    is_read = (extents > 0) | ((first <= indices) & (indices < stop))
    return Batch(indices[is_read], starts[is_read], extents[is_read])


def _at(per_axis: Sequence[Sequence[_Item]], place: Shape) -> tuple[_Item, ...]:
    return tuple([items[index] for items, index in zip(per_axis, place, strict=True)])


def _combinations(per_axis: Sequence[np.ndarray]) -> np.ndarray:
    """A row for each way to take one value from every axis, in C order."""
    return np.array([*product(*[values.tolist() for values in per_axis])], np.int64)
