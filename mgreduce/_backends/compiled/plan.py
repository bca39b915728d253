"""Chooses which elements lie side by side in lanes, and writes the structs of lanes.h.

A *unit* is some neighbouring outputs, its `columns`. It is read in rows along one reduced axis,
the `depth`. Where columns are too few to fill vectors, a row takes several steps of that axis at
once, its `ways`. So a unit has `ways` × `columns` lanes, and a long row is one column in many ways.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.layout import Dimension, Layout, View, simplify
from mgreduce._core.request import Shape

VECTOR_BYTES, SEGMENT = 64, 256  # as in lanes.h
LEAST_ROWS = 2
LONG_ROWS = 64
MOST_WAYS = 1024


class Spacing(IntEnum):
    """As in lanes.h."""

    ADJACENT = 0
    REPEATED = 1
    SCATTERED = 2


class Lanes(NamedTuple):
    inner: tuple[Dimension, ...]  # the kept axes of a unit
    outer: tuple[Dimension, ...]  # the loops over units
    last_columns: int  # of the last unit along the first of those
    depth: int  # which reduced axis
    ways: int

    @property
    def columns(self) -> int:
        return prod(axis.extent for axis in self.inner)


class Plan(NamedTuple):
    address: int  # of the struct
    shifts: Shape  # from each stream's first element to the walk's
    held: tuple[np.ndarray, ...]


def choose_lanes(layout: Layout, width: int, capacity: int) -> Lanes:
    """For vectors of `width` lanes, and room for `capacity` states."""
    kept, reduced = layout.kept, layout.reduced
    longest = max(range(len(reduced)), key=lambda axis: reduced[axis].extent)
    if not layout.across and reduced[0].extent >= LEAST_ROWS * width:
        return _in_ways(layout, 0, 0, width, capacity)
    few = min(capacity // width, 4 * width)
    if layout.across and kept[0].extent <= few and reduced[0].extent >= 8 * width:
        return _in_ways(layout, 1, 0, width, capacity)
    if layout.outputs < min(width, few) and reduced[longest].extent >= width:
        return _in_ways(layout, len(kept), longest, width, capacity)

    # Lanes that have to be copied are taken a segment at a time, which stays in the cache.
    is_wide = layout.across and kept[0].extent >= width
    room, whole = capacity if is_wide else SEGMENT, 0
    while not is_wide and whole + 1 < len(kept) and 2 * kept[whole].extent <= room:
        room //= kept[whole].extent
        whole += 1
    extent, strides = kept[whole]
    step = min(extent, room)
    stretches = Dimension(-(-extent // step), tuple([step * stride for stride in strides]))
    last = prod(axis.extent for axis in kept[:whole]) * ((extent - 1) % step + 1)
    inner = (*kept[:whole], Dimension(step, strides))
    return Lanes(inner, (stretches, *kept[whole + 1 :]), last, 0, 1)


def _in_ways(layout: Layout, inner: int, depth: int, width: int, capacity: int) -> Lanes:
    columns, ways = prod(axis.extent for axis in layout.kept[:inner]), 1
    while columns * ways % width:
        ways *= 2
    extent = layout.reduced[depth].extent
    while 2 * ways * columns <= min(capacity, MOST_WAYS) and 2 * ways * LONG_ROWS <= extent:
        ways *= 2
    once = Dimension(1, (0,) * len(layout.shifts))
    return Lanes(layout.kept[:inner], layout.kept[inner:] or (once,), columns, depth, ways)


def width_of(stored: Sequence[np.dtype]) -> int:
    """As in lanes.h."""
    return max(VECTOR_BYTES // min(dtype.itemsize for dtype in stored), 8)


@lru_cache(maxsize=256)
def plan_walk(view: View, axes: Shape, stored: tuple[np.dtype, ...], capacity: int) -> Plan:
    [layout] = simplify([view], axes)
    lanes = choose_lanes(layout, width_of(stored), capacity)
    reduced, shifts = list(layout.reduced), layout.shifts
    extent, strides = reduced.pop(lanes.depth)
    if strides[-2] < 0:  # a batch's indices must rise
        shifts = tuple([at + (extent - 1) * s for at, s in zip(shifts, strides, strict=True)])
        strides = tuple([-stride for stride in strides])

    offsets = _offsets([*lanes.inner, Dimension(lanes.ways, strides)])
    words = [lanes.columns, lanes.last_columns, lanes.ways, extent, *strides]
    for stream, own in enumerate(offsets):
        dtype = stored[stream] if stream < len(stored) else np.dtype(np.uint8)
        count = lanes.columns * (1 if stream == len(offsets) - 1 else lanes.ways)
        reach = sum(
            max((n - 1) * s, 0) for n, s in zip(view.shape, view.strides[stream], strict=True)
        )
        end = reach + dtype.itemsize - shifts[stream]
        words += own.ctypes.data, _spacing(own[:count], dtype.itemsize), not dtype.isnative, end
    words += len(lanes.outer), len(reduced)
    for axis in (*lanes.outer, *reduced):
        words += axis.extent, *axis.strides
    struct = np.array(words, np.int64)
    return Plan(struct.ctypes.data, shifts, (struct, offsets))


def _offsets(axes: Sequence[Dimension]) -> np.ndarray:
    """Of each stream's lanes, with a vector's worth of padding."""
    extents = [axis.extent for axis in axes[::-1]]
    steps = np.indices(extents).reshape(len(axes), -1)
    offsets = np.array([axis.strides for axis in axes[::-1]], np.int64).T @ steps
    return np.pad(offsets, ((0, 0), (0, VECTOR_BYTES)))


def _spacing(offsets: np.ndarray, size: int) -> Spacing:
    if (np.diff(offsets) == size).all():
        return Spacing.ADJACENT
    return Spacing.SCATTERED if offsets.any() else Spacing.REPEATED
