"""Chooses which elements lie side by side in lanes, and writes the `LoopNest` of walk.h.

A *unit* is some neighbouring outputs, its `columns`. It is read in rows along one reduced axis,
the `depth`. Where columns are too few to fill vectors, a row takes several steps of that axis at
once, its `ways`. So a unit has `ways` × `columns` lanes, and a long row is one column in many ways.

A core reads several distant places up to twice as fast as one. So a long depth is *spread*: the
rows of a batch come from far apart. Shorter rows are *dealt*: units from a few distant *places*
take turns.

The times below are of one core of an EPYC with AVX-512.
"""

from collections.abc import Hashable, Sequence
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.layout import Dimension, Layout, RawLayout, byte_range, simplify
from mgreduce._core.request import Shape

SEGMENT, LEAST_WIDTH, MOST_WIDTH = 256, 16, 64  # as in input.h and lanes.h
# Shorter rows are quicker copied side by side: float32 sums of 24 take 12 ms so, and 24 in ways.
_LEAST_ROWS = 3
# Rows that can afford the merges get more lanes: copying costs a call for each row, and each row
# of a batch becomes a stream for the prefetcher. An argmax takes 17 ms with 64, and 11 with 256.
_LONG_ROW_LANES, _LONG_ROW_BATCHES = SEGMENT, 16
# Rows this far apart compete for one set of the cache. Deep batches of two such operands then take
# 60 ms where shallow ones take 31.
_CACHE_WAY_BYTES = 4 << 10
# A float32 sum of rows takes 25 ms with 2 KiB, 15 with 4, 13 with 8, 10 with 16 and 12 with 32.
_AHEAD_BYTES = 16 << 10
# Wide rows are streams of their own, and the L1 cache can't hold a batch of them.
_WIDE_ROW_BYTES, _AHEAD_IN_A_PLACE = 4 << 10, 1 << 10
# The prefetcher takes a page or two to get going, so a place must go on for this long.
_LEAST_PLACE_BYTES = 8 << 10
# On Zen 3, float32 sums of rows of 500 take 19 ms from 1 place, 13 from 4 and 17 from 16.
# Rows of a few vectors wait for arithmetic instead, and gain more from sharing their tiles.
_PLACES, _LEAST_DEALT_BYTES = 4, 512


class Room(NamedTuple):
    """What a library was compiled for."""

    width: int  # the lanes that it takes at once
    capacity: int  # the lanes that it has states for
    deep: int  # the rows in a whole batch
    may_repeat: bool = False  # whether batches may overlap
    may_reorder: bool = False  # whether the depth may be spread, and units dealt


class LaneSpacing(IntEnum):
    """How an operand's lanes lie in memory, as in input.h."""

    ADJACENT = 0
    REPEATED = 1
    SCATTERED = 2


class Lanes(NamedTuple):
    inner: tuple[Dimension, ...]  # the kept axes of a unit
    outer: tuple[Dimension, ...]  # the loops over units
    last_columns: int  # of the last unit along the first of those
    depth: int  # which reduced axis
    ways: int
    is_spread: bool = False
    whole_turns: int = 0  # if units are dealt, how many of them the last place has

    @property
    def columns(self) -> int:
        return prod(axis.extent for axis in self.inner)


class LoopNest(NamedTuple):
    address: int  # of the struct
    shifts: Shape  # from each stream's first element to the walk's
    units: Hashable  # equal for plans whose lanes feed the same outputs
    held: tuple[np.ndarray, ...]


def choose_lanes(layout: Layout, room: Room) -> Lanes:
    kept, reduced, (width, capacity, deep, *_) = layout.kept, layout.reduced, room
    longest = max(range(len(reduced)), key=lambda axis: reduced[axis].extent)
    if not layout.across and reduced[0].extent >= _LEAST_ROWS * width:
        return _in_ways(layout, 0, 0, room)
    # In up to `width` ways these fit the states. More would waste little as padded vectors.
    few = min(capacity // width, 4 * width)
    if layout.across and kept[0].extent <= few and reduced[0].extent >= deep * width:
        return _in_ways(layout, 1, 0, room)
    if layout.outputs < min(width, few) and reduced[longest].extent >= width:
        return _in_ways(layout, len(kept), longest, room)
    return _in_columns(layout, room)


def _in_ways(layout: Layout, inner: int, depth: int, room: Room) -> Lanes:
    """Lanes that take several steps along reduced axis `depth`, for `inner` kept axes."""
    columns, ways = prod(axis.extent for axis in layout.kept[:inner]), 1
    extent = layout.reduced[depth].extent
    while columns * ways % room.width:
        ways *= 2
    while 2 * ways * columns <= _LONG_ROW_LANES and ways * _LONG_ROW_BATCHES * room.deep <= extent:
        ways *= 2
    once = Dimension(1, (0,) * len(layout.shifts))
    return Lanes(layout.kept[:inner], layout.kept[inner:] or (once,), columns, depth, ways)


def _in_columns(layout: Layout, room: Room) -> Lanes:
    """Lanes that are neighbouring outputs: part of one kept axis, and short ones inside it."""
    kept = layout.kept
    is_wide = layout.across and kept[0].extent >= room.width
    lanes, whole = room.capacity if is_wide else SEGMENT, 0
    while whole + 1 < len(kept) and 2 * kept[whole].extent <= lanes:
        if is_wide and not _goes_on(*kept[whole : whole + 2]):
            break
        lanes //= kept[whole].extent
        whole += 1
    extent, strides = kept[whole]
    step = min(extent, lanes)
    last = prod(axis.extent for axis in kept[:whole]) * ((extent - 1) % step + 1)
    inner = (*kept[:whole], Dimension(step, strides))
    return Lanes(inner, (_in_steps(kept[whole], step), *kept[whole + 1 :]), last, 0, 1)


def _goes_on(inner: Dimension, outer: Dimension) -> bool:
    """Whether `outer` continues `inner` in every operand, even if it doesn't in the output."""
    return outer.strides[:-2] == tuple([inner.extent * stride for stride in inner.strides[:-2]])


def _in_steps(axis: Dimension, step: int) -> Dimension:
    return Dimension(-(-axis.extent // step), tuple([step * stride for stride in axis.strides]))


@lru_cache(maxsize=128)
def loop_nest(raw: RawLayout, axes: Shape, stored: tuple[np.dtype, ...], room: Room) -> LoopNest:
    [layout] = simplify([raw], axes)
    lanes = choose_lanes(layout, room)
    reduced, shifts = list(layout.reduced), layout.shifts
    extent, strides = reduced.pop(lanes.depth)
    if strides[-2] < 0:  # a batch's indices must rise
        shifts = tuple([at + (extent - 1) * s for at, s in zip(shifts, strides, strict=True)])
        strides = tuple([-stride for stride in strides])

    depth, columns = Dimension(extent, strides), lanes.columns
    is_crowded = sum(s != 0 and s % _CACHE_WAY_BYTES == 0 for s in strides[:-2]) > 1
    if room.may_reorder and not lanes.depth and not is_crowded:
        lanes = _from_several_places(lanes, depth, stored, room, may_deal=not reduced)
    offsets = _offsets([*lanes.inner, Dimension(lanes.ways, strides)])
    # Prefetching follows one place, and so leaves out the steps from one to the next.
    rows, is_dealt = 1 if lanes.is_spread else room.deep, lanes.whole_turns > 0
    loops = _in_steps(depth, rows * lanes.ways), *reduced, *lanes.outer[is_dealt:]
    rows = min(rows, -(-extent // lanes.ways))
    reach = _AHEAD_IN_A_PLACE if lanes.is_spread or is_dealt else _AHEAD_BYTES
    words = [columns, lanes.last_columns, lanes.ways, lanes.is_spread, lanes.whole_turns]
    words += is_crowded, *_pace(lanes, depth, stored, room), extent, *strides
    for stream, dtype in enumerate(stored):
        table, size = offsets[stream, : columns * lanes.ways], dtype.itemsize
        ahead = _ahead(loops, stream, len(table) * size, rows, reach)
        words += table.ctypes.data, _spacing(table, size), not dtype.isnative, ahead
        ends = byte_range(raw.shape, raw.strides[stream], size)
        words += [end - shifts[stream] for end in ends]
    for table in offsets[-2:, :columns]:
        words += table.ctypes.data, _spacing(table, 1), 0, 0, 0, 0
    words += len(lanes.outer), len(reduced)
    for axis in (*lanes.outer, *reduced):
        words += axis.extent, *axis.strides
    struct = np.array(words, np.int64)
    outputs = [(axis.extent, axis.strides[-1]) for axis in (*lanes.inner, *lanes.outer)]
    units = lanes.last_columns, lanes.ways, lanes.whole_turns, len(lanes.inner), *outputs
    return LoopNest(struct.ctypes.data, shifts, units, (struct, offsets))


def _from_several_places(
    lanes: Lanes, depth: Dimension, stored: Sequence[np.dtype], room: Room, may_deal: bool
) -> Lanes:
    """Spreads the depth or deals the units, if either gives places that are long enough."""
    step_bytes = max(map(abs, depth.strides[:-2]))
    depth_bytes = depth.extent * step_bytes
    if lanes.ways * step_bytes < _LEAST_PLACE_BYTES <= depth_bytes // room.deep:
        return lanes._replace(is_spread=True)
    line, *others = lanes.outer
    # Rows that must be copied need their many ways, and so aren't dealt.
    in_place = depth.strides[:-2] == tuple([dtype.itemsize for dtype in stored])
    in_place &= all(dtype.isnative for dtype in stored)
    are_rows = may_deal and in_place and lanes.ways > 1 and not lanes.inner
    place_bytes = line.extent // _PLACES * depth_bytes
    if not are_rows or depth_bytes < _LEAST_DEALT_BYTES or place_bytes < _LEAST_PLACE_BYTES:
        return lanes
    turns = -(-line.extent // _PLACES) | 1  # odd, to keep the places out of each other's cache sets
    outer = _in_steps(line, turns), Dimension(turns, line.strides), *others
    return lanes._replace(outer=outer, ways=room.width, whole_turns=(line.extent - 1) % turns + 1)


def _pace(lanes: Lanes, depth: Dimension, stored: Sequence[np.dtype], room: Room) -> Shape:
    """The struct's `may_repeat`, `together` and `stretch`."""
    # Short rows share the cost of finding their tiles, as far as prefetching reaches.
    together = max(_AHEAD_BYTES // (lanes.columns * depth.extent * stored[0].itemsize), 1)
    # Reduced axes inside the depth share its cache lines, so they turn after every batch.
    stretch = room.deep * lanes.ways if lanes.depth else depth.extent
    return room.may_repeat, _PLACES if lanes.whole_turns else together, stretch


def _offsets(axes: Sequence[Dimension]) -> np.ndarray:
    """The offset of each lane in each stream, with a vector's worth of padding."""
    steps = np.indices([axis.extent for axis in axes[::-1]]).reshape(len(axes), -1)
    offsets = np.zeros((len(axes[0].strides), steps.shape[1] + MOST_WIDTH), np.int64)
    offsets[:, :-MOST_WIDTH] = np.array([axis.strides for axis in axes[::-1]]).T @ steps
    return offsets


def _spacing(offsets: np.ndarray, size: int) -> LaneSpacing:
    if (offsets[1:] - offsets[:-1] == size).all():
        return LaneSpacing.ADJACENT
    return LaneSpacing.SCATTERED if offsets.any() else LaneSpacing.REPEATED


def _ahead(loops: Sequence[Dimension], stream: int, row_bytes: int, rows: int, reach: int) -> int:
    """How far to prefetch: to the element that the loops reach some `reach` bytes later."""
    if row_bytes > _WIDE_ROW_BYTES:
        return _AHEAD_IN_A_PLACE
    batch_bytes = rows * row_bytes
    for extent, strides in loops:
        turns = -(-reach // batch_bytes)
        if 2 * turns <= extent and abs(turns * strides[stream]) >= reach // 2:
            return turns * strides[stream]
        batch_bytes *= extent
    return 0
