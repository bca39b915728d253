"""Turns a grouping of chunks into output chunks and the folds that feed them. Builds no task."""

import hashlib
from collections.abc import Sequence
from itertools import pairwise
from math import isnan, prod
from typing import NamedTuple

import dask
import numpy as np

from mgreduce._core.request import Request, Shape
from mgreduce._pipeline.tasks import UNKNOWN

Chunks = tuple[tuple[float, ...], ...]

# A wide tree has few tasks, and a narrow one keeps few partials alive.
_WIDE_FAN_IN, _NARROW_FAN_IN = 32, 2
_MERGE_BYTES = 16 << 20


class Grouping(NamedTuple):
    owners: np.ndarray  # for each chunk, a number that those to be folded together share
    merges_outputs: bool = True


class Group(NamedTuple):
    """The chunks of one fold task. Each array has a row for each of them."""

    indices: np.ndarray
    starts: np.ndarray  # in the whole array
    extents: np.ndarray


class OutputChunk(NamedTuple):
    place: Shape  # among the output chunks, on the kept axes
    shape: Shape
    corner: Shape  # its start on every axis, which is 0 on reduced ones
    groups: list[Group]


class Schedule(NamedTuple):
    kept_chunks: Chunks
    outputs: list[OutputChunk]
    fan_in: int
    digest: str  # of which chunks each fold takes


def usual_chunk_bytes() -> int:
    return dask.utils.parse_bytes(dask.config.get("array.chunk-size"))


def make_schedule(
    request: Request,
    chunks: Chunks,
    grouping: Grouping,
    split_every: int | None,
    output_bytes: int | None = None,
) -> Schedule:
    """Output chunks grow until their states fill `output_bytes`, by default Dask's usual size."""
    sizes = [np.array([UNKNOWN if isnan(n) else n for n in axis], np.int64) for axis in chunks]
    spans = [np.where(n == UNKNOWN, request.index_spacing, n) for n in sizes]
    offsets = [np.cumsum(n) - n for n in spans]
    owners = grouping.owners.ravel()
    indices = np.indices(grouping.owners.shape).reshape(request.ndim, len(owners)).T
    merging = owners if grouping.merges_outputs else None
    cuts = _output_cuts(request, sizes, indices, merging, output_bytes or usual_chunk_bytes())

    cells = np.zeros(len(owners), np.int64)
    for axis, own in cuts.items():
        cells = cells * (len(own) - 1) + np.searchsorted(own, indices[:, axis], "right") - 1
    order = np.lexsort((owners, cells))
    indices, owners, cells = indices[order], owners[order], cells[order]
    starts, extents = np.empty_like(indices), np.empty_like(indices)
    for axis in range(request.ndim):
        starts[:, axis] = offsets[axis][indices[:, axis]]
        extents[:, axis] = sizes[axis][indices[:, axis]]

    kept_chunks = tuple(
        tuple(sum(chunks[axis][a:b]) for a, b in pairwise(own)) for axis, own in cuts.items()
    )
    outputs = []
    for index in np.ndindex(*map(len, kept_chunks)):
        lengths = [own[i] for own, i in zip(kept_chunks, index, strict=True)]
        corner = [0] * request.ndim
        for (axis, own), i in zip(cuts.items(), index, strict=True):
            corner[axis] = int(offsets[axis][own[i]])
        shape = tuple(UNKNOWN if isnan(n) else int(n) for n in lengths)
        outputs.append(OutputChunk(index, shape, tuple(corner), []))
    changes = np.flatnonzero(np.diff(owners) | np.diff(cells)) + 1
    for a, b in pairwise([0, *changes.tolist(), len(owners)]):
        outputs[cells[a]].groups.append(Group(indices[a:b], starts[a:b], extents[a:b]))

    partial_bytes = max(abs(prod(output.shape)) for output in outputs) * request.state.itemsize
    fan_in = min(max(_MERGE_BYTES // max(partial_bytes, 1), _NARROW_FAN_IN), _WIDE_FAN_IN)
    digest = hashlib.blake2b(repr(cuts).encode(), digest_size=16)
    digest.update(np.concatenate([indices.ravel(), extents.ravel(), changes]).tobytes())
    return Schedule(kept_chunks, outputs, split_every or fan_in, digest.hexdigest())


def _output_cuts(
    request: Request,
    sizes: Sequence[np.ndarray],
    indices: np.ndarray,
    owners: np.ndarray | None,
    most: int,
) -> dict[int, list[int]]:
    """For each kept axis, the chunk numbers at which output chunks start, and then the end.

    Output chunks grow up to `most` bytes, since cutting a result apart takes more tasks
    than folding saves. They end wherever that separates owners, who then need no partials.
    """
    cuts = {axis: list(range(len(sizes[axis]) + 1)) for axis in request.kept_axes}
    if owners is None or any(UNKNOWN in sizes[axis] for axis in cuts):
        return cuts
    longest = {axis: max(int(sizes[axis].max()), 1) for axis in cuts}
    for axis in reversed(request.kept_axes):
        others = prod(longest.values()) // longest[axis]
        room = most // (request.state.itemsize * others)
        crossed = _crossed(indices[:, axis], owners, len(sizes[axis]))
        cuts[axis], length = [0], 0
        for number, size in enumerate(sizes[axis].tolist()):
            if number and (length + size > room or not crossed[number]):
                cuts[axis].append(number)
                length = 0
            length += size
            longest[axis] = max(longest[axis], length)
        cuts[axis].append(len(sizes[axis]))
    return cuts


def _crossed(numbers: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """For each chunk number, whether some owner has chunks both before it and from it on."""
    first, last = np.full(owners.max() + 1, count), np.full(owners.max() + 1, -1)
    np.minimum.at(first, owners, numbers)
    np.maximum.at(last, owners, numbers)
    reach = np.full(count + 1, -1)
    np.maximum.at(reach, first, last)
    return np.append(False, np.maximum.accumulate(reach)[:-2] >= np.arange(1, count))
