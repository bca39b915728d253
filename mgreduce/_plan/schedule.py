"""Turns batches of chunks into a *schedule*: the output chunks, and the folds that feed them."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import isnan, prod
from typing import NamedTuple

import numpy as np

from mgreduce._compat.graphs import usual_chunk_bytes
from mgreduce._core.groups import UNKNOWN
from mgreduce._core.request import Request, Shape
from mgreduce._plan.cohorts import AxisParts, Chunks

# A wide tree has few tasks, and a narrow one keeps few partials alive.
_WIDE_FAN_IN, _NARROW_FAN_IN = 32, 2
_MERGE_BYTES = 16 << 20


class Batching(NamedTuple):
    owners: np.ndarray  # each chunk's batch number
    merges_outputs: bool = True  # whether an output chunk may span several of the data's chunks
    seamed: Sequence[AxisParts] = ()  # on these axes, the parts of a chunk share an output chunk


class Batch(NamedTuple):
    """The chunks of one fold task. Each array has a row for each of them."""

    indices: np.ndarray
    starts: np.ndarray  # in the whole array
    extents: np.ndarray


class OutputChunk(NamedTuple):
    place: Shape  # among the output chunks
    shape: Shape
    start: Shape  # in the output
    corner: Shape  # its start on each of the data's axes, which is 0 on reduced ones
    batches: list[Batch]


class Schedule(NamedTuple):
    output_chunks: Chunks
    outputs: list[OutputChunk]
    fan_in: int
    digest: str  # of which chunks each fold takes


class _AxisBlocks(NamedTuple):
    lengths: Sequence[float]  # of the blocks that output chunks are made of
    blocks: np.ndarray  # for each of the data's chunks, the block that it feeds


def make_schedule(
    request: Request,
    chunks: Chunks,
    batching: Batching,
    split_every: int | None,
    output_bytes: int | None = None,
    cohorts: Sequence[AxisParts] = (),
) -> Schedule:
    """Output chunks grow to `output_bytes` of states, by default Dask's usual chunk size."""
    sizes = [np.array([UNKNOWN if isnan(n) else n for n in axis], np.int64) for axis in chunks]
    spans = [np.where(n == UNKNOWN, request.index_spacing, n) for n in sizes]
    offsets = [np.cumsum(n) - n for n in spans]
    owners = batching.owners.ravel()
    indices = np.indices(batching.owners.shape).reshape(request.ndim, len(owners)).T
    merging = owners if batching.merges_outputs else None
    axes = _output_axes(request, chunks, cohorts, batching.seamed, indices)
    cuts = _output_cuts(axes, merging, output_bytes or usual_chunk_bytes(), request)

    cells = np.zeros(len(owners), np.int64)
    for (_, blocks), edges in zip(axes, cuts, strict=True):
        cells = cells * (len(edges) - 1) + np.searchsorted(edges, blocks, "right") - 1
    order = np.lexsort((owners, cells))
    indices, owners, cells = indices[order], owners[order], cells[order]
    starts, extents = np.empty_like(indices), np.empty_like(indices)
    for axis in range(request.ndim):
        starts[:, axis] = offsets[axis][indices[:, axis]]
        extents[:, axis] = sizes[axis][indices[:, axis]]

    output_chunks = tuple(
        tuple(sum(lengths[a:b]) for a, b in pairwise(edges))
        for (lengths, _), edges in zip(axes, cuts, strict=True)
    )
    declared = [[UNKNOWN if isnan(n) else int(n) for n in axis] for axis in output_chunks]
    firsts = [
        list(accumulate((request.index_spacing if n == UNKNOWN else n for n in axis), initial=0))
        for axis in declared
    ]
    outputs = []
    for index in np.ndindex(*map(len, declared)):
        shape = tuple([axis[i] for axis, i in zip(declared, index, strict=True)])
        start = tuple([axis[i] for axis, i in zip(firsts, index, strict=True)])
        by_axis = dict(zip(request.output_axes, start, strict=True))
        corner = tuple([by_axis.get(axis, 0) for axis in range(request.ndim)])
        outputs.append(OutputChunk(index, shape, start, corner, []))
    changes = np.flatnonzero(np.diff(owners) | np.diff(cells)) + 1
    for a, b in pairwise([0, *changes.tolist(), len(owners)]):
        outputs[cells[a]].batches.append(Batch(indices[a:b], starts[a:b], extents[a:b]))

    lacks_partials = batching.merges_outputs and not request.merges
    if lacks_partials and any(len(output.batches) > 1 for output in outputs):
        apart = batching._replace(merges_outputs=False)  # there are no partials to merge
        return make_schedule(request, chunks, apart, split_every, output_bytes, cohorts)

    partial_bytes = max(abs(prod(output.shape)) for output in outputs) * request.state.itemsize
    fan_in = min(max(_MERGE_BYTES // max(partial_bytes, 1), _NARROW_FAN_IN), _WIDE_FAN_IN)
    digest = hashlib.blake2b(repr(cuts).encode(), digest_size=16)
    digest.update(np.concatenate([indices.ravel(), extents.ravel(), changes]).tobytes())
    return Schedule(output_chunks, outputs, split_every or fan_in, digest.hexdigest())


def _output_axes(
    request: Request,
    chunks: Chunks,
    cohorts: Sequence[AxisParts],
    seamed: Sequence[AxisParts],
    indices: np.ndarray,
) -> list[_AxisBlocks]:
    of_groups, axes = iter(cohorts), []
    homes = {cut.axis: np.array(cut.homes) for cut in seamed}
    for axis in request.output_axes:
        if isinstance(axis, int) and axis in homes:
            lengths = np.bincount(homes[axis], chunks[axis]).astype(np.int64).tolist()
            axes.append(_AxisBlocks(lengths, homes[axis][indices[:, axis]]))
        elif isinstance(axis, int):
            axes.append(_AxisBlocks(chunks[axis], indices[:, axis]))
        elif (cut := next(of_groups)).axis is None:
            axes.append(_AxisBlocks(cut.lengths, np.zeros(len(indices), np.int64)))
        else:
            axes.append(_AxisBlocks(cut.lengths, np.array(cut.numbers)[indices[:, cut.axis]]))
    return axes


def _output_cuts(
    axes: Sequence[_AxisBlocks], owners: np.ndarray | None, most: int, request: Request
) -> list[list[int]]:
    """For each axis, the blocks at which output chunks start, followed by the blocks' count.

    Output chunks grow up to `most` bytes, since cutting a result apart takes more tasks than
    folding saves. They also end wherever that separates owners, who then need no partials.
    """
    cuts = [list(range(len(lengths) + 1)) for lengths, _ in axes]
    if owners is None or any(isnan(sum(lengths)) for lengths, _ in axes):
        return cuts
    longest = [max(*lengths, 1) for lengths, _ in axes]
    for axis, (lengths, blocks) in reversed(list(enumerate(axes))):
        room = most // (request.state.itemsize * (prod(longest) // longest[axis]))
        crossed = _crossed(blocks, owners, len(lengths))
        cuts[axis], length = [0], 0.0
        for number, size in enumerate(lengths):
            if number and (length + size > room or not crossed[number]):
                cuts[axis].append(number)
                length = 0
            length += size
            longest[axis] = max(longest[axis], length)
        cuts[axis].append(len(lengths))
    return cuts


def _crossed(numbers: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """For each block, whether some owner has chunks both before it and from it on."""
    first, last = np.full(owners.max() + 1, count), np.full(owners.max() + 1, -1)
    np.minimum.at(first, owners, numbers)
    np.maximum.at(last, owners, numbers)
    reach = np.full(count + 1, -1)
    np.maximum.at(reach, first, last)
    return np.append(False, np.maximum.accumulate(reach)[:-2] >= np.arange(1, count))
