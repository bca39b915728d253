"""Decides which chunks fold together, and into which output chunk. Builds no task."""

from collections.abc import Sequence
from itertools import product
from math import isnan, prod
from typing import NamedTuple

import numpy as np

from mgreduce._core.request import Request, Shape
from mgreduce._pipeline.tasks import UNKNOWN

Chunks = tuple[tuple[float, ...], ...]

# A wide tree has few tasks, and a narrow one keeps few partials alive.
_WIDE_FAN_IN, _NARROW_FAN_IN = 32, 3
_MERGE_BYTES = 16 << 20


class Group(NamedTuple):
    """The chunks of one fold task. Each array has a row for each of them."""

    indices: np.ndarray
    origins: np.ndarray
    extents: np.ndarray


class OutputChunk(NamedTuple):
    index: Shape  # on the kept axes
    shape: Shape
    groups: list[Group]


class Schedule(NamedTuple):
    kept_chunks: Chunks
    outputs: list[OutputChunk]
    fan_in: int


def make_schedule(request: Request, chunks: Chunks, split_every: int | None) -> Schedule:
    sizes = [np.array([UNKNOWN if isnan(n) else n for n in axis], np.int64) for axis in chunks]
    counts = [len(axis) for axis in chunks]
    outputs = []
    for place in product(*map(range, request.kept(counts))):
        ranges: list[Sequence[int]] = [range(count) for count in counts]
        for axis, index in zip(request.kept_axes, place, strict=True):
            ranges[axis] = [index]
        groups = []
        for chunk in product(*ranges):
            extent = [sizes[a][i] for a, i in enumerate(chunk)]
            origin = [sizes[a][:i].sum() * (a in request.axes) for a, i in enumerate(chunk)]
            groups.append(Group(*(np.array([row], np.int64) for row in (chunk, origin, extent))))
        shape = tuple(request.kept(groups[0].extents[0].tolist()))
        outputs.append(OutputChunk(place, shape, groups))
    partial_bytes = max(abs(prod(output.shape)) for output in outputs) * request.state.itemsize
    fan_in = min(max(_MERGE_BYTES // max(partial_bytes, 1), _NARROW_FAN_IN), _WIDE_FAN_IN)
    return Schedule(request.kept(chunks), outputs, split_every or fan_in)
