"""Pure functions from a layout and a device to a kernel and its launch size."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from mgreduce._backends.cuda.layout import Layout
from mgreduce._backends.cuda.tiles import Tile, choose_tile

THREADS = 256
WARP = 32
MOST_BLOCK_PARTIALS = 1024  # of one output, which the host may have to add up
MOST_SPLITS = 4096
MOST_Z_THREADS = 64
SCRATCH_SHARE = 0.01
MOST_SHARED_BYTES = 48 << 10
LINE_BYTES = 128  # of the L1 cache
# Several rounds of short blocks end more evenly than one of long ones: 2 to 6% on an H100.
WAVES = 4
STATE_BYTES_PER_THREAD = 192
# A lane must read this many times its state to pay for shuffling it.
READ_PER_STATE_BYTE = 8
ROW_LOAD_BYTES = 64
COLUMN_LOAD_BYTES = 128
MOST_LOADS = 16
BUSY_THREADS_PER_SM = 1024


class Sizes(NamedTuple):
    """Bytes for one element."""

    operands: tuple[int, ...]
    state: int
    result: int
    widest_tile: int = 16  # in elements


class Variant(NamedTuple):
    """All that a kernel is specialised on, beside types. It holds no length."""

    shuffles: bool  # whether lanes are neighbouring threads
    across: bool
    tile: Tile
    outs: int
    depth: int
    depth_axis: int
    kept_rank: int
    reduced_rank: int

    @property
    def kept_width(self) -> int:
        return self.tile.width if self.across else 1

    @property
    def reduced_width(self) -> int:
        return 1 if self.across else self.tile.width


class Plan(NamedTuple):
    variant: Variant
    pitch: int  # tiles between a thread's loads on the depth axis, a power of two
    lanes: int  # threads that share an output
    breadth: int  # neighbouring threads with different outputs
    stacks: int  # how many groups of breadth by lanes threads a block holds

    @property
    def teams(self) -> int:
        return self.breadth * self.stacks

    @property
    def block(self) -> tuple[int, int, int]:
        if self.variant.shuffles:
            return self.lanes, self.stacks, 1
        return self.breadth, self.lanes, self.stacks

    def shared_bytes(self, state_bytes: int) -> int:
        variant = self.variant
        if variant.shuffles:
            slots = self.lanes // WARP if self.lanes > WARP else 0
        else:
            slots = self.lanes // 2
        return slots * self.teams * variant.outs * variant.kept_width * state_bytes

    def kept_patches(self, layout: Layout) -> list[int]:
        """How many threads' patches cover each kept axis."""
        tiles = ceil_div(layout.kept[0].extent, self.variant.kept_width)
        inner = ceil_div(tiles, self.variant.outs)
        if self.variant.outs > 1 and inner >= 16 * WARP:
            inner = ceil_div(inner, WARP) * WARP  # keeps every one of a warp's loads aligned
        return [inner, *(axis.extent for axis in layout.kept[1:])]

    def reduced_patches(self, layout: Layout) -> list[int]:
        """How many patches cover each reduced axis."""
        variant = self.variant
        counts = [axis.extent for axis in layout.reduced]
        counts[0] = counts[0] and max(counts[0] // variant.reduced_width, 1)
        groups = ceil_div(counts[variant.depth_axis], self.pitch * variant.depth)
        counts[variant.depth_axis] = groups * self.pitch
        return counts


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _power_up(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_down(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def choose_plan(layouts: Sequence[Layout], copies: int, sizes: Sizes, processors: int) -> Plan:
    """Plans for `copies` times the outputs of the largest layout."""
    layout = max(layouts, key=lambda each: each.size)
    # Large states make lanes dear to merge, and leave room for fewer threads anyway.
    busy = processors * BUSY_THREADS_PER_SM // copies // (2 if sizes.state >= 32 else 1)
    planner = _plan_columns if layout.across else _plan_rows
    plan = planner(layouts, layout, sizes, busy)
    while plan.shared_bytes(sizes.state) > MOST_SHARED_BYTES:
        plan = plan._replace(lanes=plan.lanes // 2)
    return plan


def choose_splits(
    blocks: int, steps: int, resident_blocks: int, input_bytes: int, outputs: int, state_bytes: int
) -> int:
    """Into how many ranges to cut the reduced axes, so that the whole GPU has work.

    A block that is not split takes `steps` patches a thread, and each split writes a partial.
    """
    affordable = int(input_bytes * SCRATCH_SHARE) // (outputs * state_bytes)
    most = min(steps // 2, affordable, MOST_BLOCK_PARTIALS if outputs == 1 else MOST_SPLITS)
    splits = min(resident_blocks // blocks, most)
    for waves in range(2, WAVES + 1):
        # Further waves gain little, so their partials must cost less still.
        if (more := waves * resident_blocks // blocks) <= min(most, steps // 8, affordable // 4):
            splits = more
    # A second launch takes longer than a few more steps.
    return splits if splits > 1 and steps > 4 else 1


def least_blocks(variant: Variant, sizes: Sizes) -> int | None:
    """How many blocks must fit a processor, where the compiler's own choice is slow."""
    held = variant.outs * variant.kept_width * sizes.state
    if variant.across and len(sizes.operands) <= 4 and 128 <= held <= STATE_BYTES_PER_THREAD:
        return 2  # it would take so many registers that only one fits
    if variant.reduced_width == 16 and len(sizes.operands) == 1 and held <= 16:
        return 4  # it would save registers by keeping fewer loads in flight
    return None


def _loads(tile: Tile, sizes: Sizes, budget: int) -> int:
    """How many tiles a thread keeps in flight. An element loaded alone fills a register."""
    held = sum(
        tile.width * size if access == "vector" else tile.width * max(size, 4)
        for size, access in zip(sizes.operands, tile.accesses, strict=True)
        if access != "repeated"  # counting its one element would halve the loads: up to 15% slower
    )
    return min(power_down(budget // held), MOST_LOADS)


def _deepest_axis(extents: Sequence[int], depth: int, first: int) -> int:
    """The innermost axis from `first` on that fills a patch, or else the longest of all."""
    for axis in range(first, len(extents)):
        if extents[axis] >= 0.75 * depth * ceil_div(extents[axis], depth) > 0:
            return axis
    return max(range(len(extents)), key=extents.__getitem__)


def _most_states(sizes: Sizes) -> int:
    return power_down(STATE_BYTES_PER_THREAD // sizes.state)


def _lanes_idle(lanes: int, depth: int, extents: Sequence[int], tile: Tile, sizes: Sizes) -> bool:
    """Whether so many lanes would spend much of their time on missing tiles or on shuffles."""
    # Fewer lanes would split cache lines, which pays only where arithmetic is the limit.
    if lanes <= (4 if sizes.operands[0] < 4 or sizes.state > 32 else 8):
        return False
    slots = ceil_div(extents[0], lanes * depth) * lanes * depth
    read = prod(extents) * tile.width * sum(sizes.operands) // lanes
    return extents[0] < 0.8 * slots or read < READ_PER_STATE_BYTE * sizes.state


def _plan_rows(layouts: Sequence[Layout], layout: Layout, sizes: Sizes, busy: int) -> Plan:
    tile = choose_tile(layouts, sizes.operands, sizes.widest_tile)
    loads = _loads(tile, sizes, ROW_LOAD_BYTES)
    extents = [axis.extent for axis in layout.reduced]
    line = extents[0] = max(extents[0] // tile.width, 1)
    long_line = line > 8 * loads or tile.edges != "none"
    depth_axis = 0 if long_line else _deepest_axis(extents, loads, first=1)

    depth = loads
    if depth_axis == 0 and not long_line and line > 8:
        # More lanes a row, so that their loads share cache lines.
        depth = min(loads, 4 if tile.width * sizes.operands[0] > 4 else 8)
    elif depth_axis and tile.width * sum(sizes.operands) == 1 and extents[depth_axis] >= 8 * loads:
        depth = 2 * loads  # single bytes need that many in flight
    elif not long_line:
        depth = min(loads, max(_power_up(extents[depth_axis]), 2))
    outs = min(max(loads // depth, 1), _most_states(sizes), 4)

    if depth_axis == 0:
        lanes = pitch = min(_power_up(ceil_div(line, depth)), WARP)
        while lanes < THREADS and line >= 4 * lanes * depth:
            lanes = pitch = 2 * lanes
        while _lanes_idle(lanes, depth, extents, tile, sizes):
            lanes = pitch = lanes // 2
    else:
        lanes, pitch = line if line < WARP else min(power_down(line), THREADS), 1

    variant = Variant(True, False, tile, outs, depth, depth_axis, len(layout.kept), len(extents))
    plan = Plan(variant, pitch, lanes, 1, 1)
    patches, positions = prod(plan.kept_patches(layout)), prod(plan.reduced_patches(layout))
    # Short lines share sectors with their neighbours', which one block should read together.
    line_bytes = max(layout.inner.extent, 1) * sizes.operands[0]
    neighbours = max(min(layout.kept[0].extent, LINE_BYTES // line_bytes), 1)
    # With few outputs, more lanes fill the block. Splits then fill the GPU.
    while 2 * lanes <= min(THREADS // neighbours, positions) and (
        patches * lanes < THREADS or (patches * lanes * 32 < busy and positions >= 4 * lanes)
    ):
        lanes *= 2
    if depth_axis:
        spread = min(lanes // line, extents[depth_axis] // depth)
        pitch = power_down(spread) if layout.kept[0].extent == 1 else 1

    shuffles = lanes == _power_up(lanes)
    stacks = THREADS // lanes if shuffles else min(THREADS // lanes, MOST_Z_THREADS)
    return Plan(variant._replace(shuffles=shuffles), pitch, lanes, 1, stacks)


def _plan_columns(layouts: Sequence[Layout], layout: Layout, sizes: Sizes, busy: int) -> Plan:
    extents = [axis.extent for axis in layout.reduced]
    most = min(_most_states(sizes), sizes.widest_tile)
    if prod(extents) * sizes.operands[0] < 16 * sizes.result:
        # Writing counts too: one store a tile fills whole sectors.
        widest = 1 if layout.inner.strides[-1] < 0 else max(16 // sizes.result, 1)
        most = min(most, widest)
    tile = choose_tile(layouts, sizes.operands, most)
    loads = _loads(tile, sizes, COLUMN_LOAD_BYTES)
    line = ceil_div(layout.inner.extent, tile.width)

    depth_axis = _deepest_axis(extents, min(loads, 8), first=0)
    depth = min(loads, max(_power_up(extents[depth_axis]), 2))
    outs, room = 1, _most_states(sizes) // tile.width
    if tile.width == 16:
        depth = min(depth, 4)  # sixteen states leave few registers for loads
    underfed = depth < loads or (line >= 4 * WARP and tile.width * sizes.operands[0] < 8)
    if room > 1 and underfed and (tile.width == 1 or tile.accesses[0] == "vector"):
        depth = min(depth, 8)
        outs = min(4 if tile.width == 1 else min(max(loads // depth, 1), 2), room, _power_up(line))
        outs = max(outs // power_down(len(sizes.operands)), 1)

    variant = Variant(False, True, tile, outs, depth, depth_axis, len(layout.kept), len(extents))
    plan = Plan(variant, 1, 1, THREADS, 1)
    kept = plan.kept_patches(layout)
    patches, positions = prod(kept), prod(plan.reduced_patches(layout))
    # Whether the next line in memory feeds the same outputs, so that lanes read side by side.
    lines_stack = len(kept) == 1 or layout.reduced[0].strides[0] < layout.kept[1].strides[0]
    breadth = kept[0] if kept[0] < 2 * WARP and lines_stack else WARP
    line_bytes = layout.inner.extent * sizes.operands[0] if lines_stack else LINE_BYTES

    lanes, most_lanes = 1, min(THREADS // breadth, positions)
    while 2 * lanes <= min(most_lanes, positions // 2) and (
        lanes * line_bytes < LINE_BYTES or patches * lanes < busy
    ):
        lanes *= 2
    if lanes == 1:
        return plan
    if patches * lanes < THREADS:
        lanes = most_lanes
    pitch = power_down(min(lanes, extents[0] // depth)) if depth_axis == 0 else 1
    stacks = min(THREADS // (breadth * lanes), MOST_Z_THREADS)
    return Plan(variant, pitch, lanes, breadth, stacks)


def plan_for_slices(layouts: Sequence[Layout], sizes: Sizes, slices: int) -> Plan:
    """For blocks that each take so many outputs, a power of two."""
    layout = max(layouts, key=lambda each: each.size)
    most = min(slices, layout.inner.extent, 4) if layout.across else 16
    tile = choose_tile(layouts, sizes.operands, power_down(most))
    teams = slices // tile.width if layout.across else slices
    lanes, extents = THREADS // teams, [axis.extent for axis in layout.reduced]
    extents[0] = extents[0] if layout.across else max(extents[0] // tile.width, 1)
    # Each of a patch's elements becomes a key in a register.
    loads = min(_loads(tile, sizes, COLUMN_LOAD_BYTES), 32 // tile.width)
    depth_axis = 0 if tile.edges != "none" else max(range(len(extents)), key=extents.__getitem__)
    depth = min(loads, _power_up(ceil_div(extents[depth_axis], lanes)))
    ranks = len(layout.kept), len(extents)
    variant = Variant(not layout.across, layout.across, tile, 1, depth, depth_axis, *ranks)
    pitch = 1 if depth_axis else min(lanes, _power_up(ceil_div(extents[0], depth)))
    if layout.across:
        return Plan(variant, pitch, lanes, teams, 1)
    return Plan(variant, pitch, lanes, 1, teams)
