"""Pure functions from layouts to a kernel's variant, and to the shapes that its blocks can have.

Figures are shares of an H100's memory speed.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from math import gcd, prod
from typing import Any

from mgreduce._backends.cuda.config import (
    MOST_SHARED_BYTES,
    THREADS,
    UNKNOWN_ORDER,
    WARP,
    Config,
    Sizes,
    Variant,
    ceil_div,
    power_down,
    power_up,
    tiles_in_line,
)
from mgreduce._backends.cuda.sizing import Workload, cheapest, launch_time
from mgreduce._backends.cuda.tiles import (
    VECTOR_BYTES,
    WORD_BYTES,
    Tile,
    choose_tile,
    general_tile,
    tile_of,
)
from mgreduce._backends.layout import Layout, bundled, largest_of, with_ranks

MOST_Z_THREADS = 64  # CUDA's limit
SECTOR_BYTES = 32  # the least that memory delivers
# How many kept and reduced axes a general variant has. Nine of each hold any dense array of 2^18
# elements.
GENERAL_RANKS = (3, 9)
# Every axis holds a stride for each operand, and older drivers take only 4 KiB of arguments.
MOST_GENERAL_OPERANDS = 8

# Two blocks fit on a processor at 128 registers a thread: 48 for states, 48 for loads, and the rest
# for addresses. Short types' subtotals are smaller than their states, which need no room for loads.
STATE_BYTES_PER_THREAD, SETTLED_BYTES_PER_THREAD = 192, 320
# Columns have more states and so fewer threads, which each need more in flight: 7% over 128 bytes.
ROW_LOAD_BYTES, COLUMN_LOAD_BYTES = 64, 192
# A thread loads less beside the largest states, and where a third block is to fit. Spilling
# registers costs a quarter of the speed.
CROWDED_LOAD_BYTES, THREE_BLOCKS_LOAD_BYTES = 128, 96
STENCIL_LOAD_BYTES = 256  # most come from the caches, and none waits in registers for long
# Where rows share operands: the rows of a thread, and the room for its states and for those values.
SHARING_ROWS, SHARING_STATE_BYTES, SHARED_BYTES = 4, 256, 256
MOST_LOADS, MOST_OUTS = 16, 8  # each takes an address of its own, and time to compile
# Sixteen columns with an index each run at 48%, and eight at 67%.
WIDEST_COLUMNS = 8
# A thread's results fill one store where it reads less than this many times as much. A mean of 90
# bytes, at 11 times, runs at 87% without that limit and at 77% with it.
READ_PER_RESULT = 4
# One thread takes a whole row of the first length, or of the second if sharing it among lanes would
# take masks or heavy merges. Shared, 88 bytes of float16 run at 44%, against 64%.
SHORT_LINE_BYTES = 64, 128
MOST_KEPT_MEMBERS = 8  # more are as wide as a tile of columns
# The least and most bytes of a slice that is one patch. A thread takes several until they fill the
# least, which gains 2% over twice that.
ONLY_PATCH_BYTES = 48, 160
# A thread that merges in place takes states until they fill this. More would crowd its registers.
IN_PLACE_STATE_BYTES = 32
# A map's neighbouring threads take at least so many neighbouring tiles, which fill a cache line.
LEAST_MAP_NEIGHBOURS = 8
USUAL_PROCESSORS, USUAL_BLOCKS_PER_PROCESSOR = 132, 4  # so that a variant doesn't depend on the GPU


def general_configs(layouts: Sequence[Layout], sizes: Sizes) -> tuple[list[Layout], list[Config]]:
    """One variant for nearly any layout, which loads an element at a time."""
    layouts = _with_general_ranks(layouts, sizes)
    layout, rank = largest_of(layouts), len(layouts[0].kept)
    variant = Variant(False, False, general_tile(layouts, sizes.operands), 1, 4, 0, rank, rank)
    breadths = {min(layout.outputs, most) for most in (WARP, 4)} if layout.across else [1]
    configs = (_side_by_side(variant, layout, breadth) for breadth in sorted(breadths))
    return layouts, _fitting(chain(*configs), sizes)


def configs_for(
    layouts: Sequence[Layout], sizes: Sizes, is_whole: bool = False
) -> tuple[Sequence[Layout], list[Config]]:
    """Returns the layouts as the chosen variant sees them, and the configs that it allows."""
    if _can_bundle(layouts, sizes):
        layouts = [*map(bundled, layouts)]
    layout = largest_of(layouts)
    variant = _only_patch(layout, sizes) if is_whole else None
    variant = variant or (_columns if layout.across else _rows)(layouts, layout, sizes)
    takes_turns = sizes.is_stencil and not Workload(layout, sizes).is_small
    variant = variant._replace(order=_order(variant, layouts), takes_turns=takes_turns)
    if variant.adds_once:
        return layouts, [Config(variant, 1, 1, THREADS, 1)]
    if layout.across:
        return layouts, _fitting(_column_configs(variant, layout, sizes), sizes)
    return layouts, _fitting(_row_configs(variant, layout), sizes)


def config_in_place(layouts: Sequence[Layout], sizes: Sizes) -> Config | None:
    """The config of in_place.cuh's kernel, or None if the slices or the states are too large."""
    [layout] = layouts
    variant = _only_patch(layout, sizes._replace(widest_tile=1))
    if not variant or in_place_shared_bytes(sizes.state) > MOST_SHARED_BYTES:
        return None
    outs = min(variant.outs, power_down(IN_PLACE_STATE_BYTES // sizes.state))
    return Config(variant._replace(outs=outs, order=_order(variant, layouts)), 1, 1, THREADS, 1)


def in_place_shared_bytes(state_bytes: int) -> int:
    """Each thread stages one state and its address."""
    return THREADS * (state_bytes + 8)


def config_for_map(
    layouts: Sequence[Layout], sizes: Sizes, is_small: bool
) -> tuple[Sequence[Layout], Config]:
    """Returns a map's layouts as its variant sees them, and its one config."""
    layouts = [layout._replace(across=True) for layout in layouts]
    if is_small:
        layouts = _with_general_ranks(layouts, sizes)
        layout, tile, outs = largest_of(layouts), general_tile(layouts, sizes.operands), 1
    else:
        layout, tile = largest_of(layouts), _map_tile(layouts, sizes)
        loads = power_up(ceil_div(ONLY_PATCH_BYTES[0], tile.register_bytes(sizes.operands)))
        fitting = STATE_BYTES_PER_THREAD // (tile.width * sizes.state)
        tiles = layout.inner.extent // (tile.width * LEAST_MAP_NEIGHBOURS)
        outs = power_down(min(loads, fitting, tiles, MOST_OUTS))
    ranks = len(layout.kept), len(layout.reduced)
    variant = Variant(False, True, tile, outs, 1, 0, *ranks, adds_once=True)
    return layouts, Config(variant, 1, 1, THREADS, 1)


def _map_tile(layouts: Sequence[Layout], sizes: Sizes) -> Tile:
    """A tile of as many elements as fill one vector of the widest operand or result."""
    accesses = tile_of(layouts, sizes.operands, 2).accesses
    runs = [size for size, access in zip(sizes.operands, accesses, strict=True) if access == "run"]
    widest = max([sizes.result, *runs])
    # A store that isn't aligned fills part of each sector, so tiles start where lines do.
    starts = [axis.strides[-1] for layout in layouts for axis in layout.kept[1:]]
    width = max(gcd(VECTOR_BYTES // widest, *starts), WORD_BYTES // widest)
    shortest = min(layout.inner.extent for layout in layouts)
    return tile_of(layouts, sizes.operands, min(width, power_down(shortest)))


def _with_general_ranks(layouts: Sequence[Layout], sizes: Sizes) -> list[Layout]:
    needed = max(len(layouts[0].kept), len(layouts[0].reduced))
    ranks = GENERAL_RANKS[: 1 if len(sizes.operands) > MOST_GENERAL_OPERANDS else None]
    rank = next((rank for rank in ranks if rank >= needed), needed)
    return [with_ranks(layout, rank) for layout in layouts]


def config_for_slices(
    layouts: Sequence[Layout], sizes: Sizes, slices: int, columns: int = 4, elements: int = 32
) -> Config:
    """The config of a kernel for quantiles, whose blocks each take `slices`, a power of two.

    A thread takes at most so many `columns`, and so many `elements` at once.
    """
    layout = largest_of(layouts)
    most = min(slices, layout.inner.extent, columns) if layout.across else VECTOR_BYTES
    tile = choose_tile(layouts, sizes.operands, power_down(most))
    teams = slices // tile.width if layout.across else slices
    lanes, extents = THREADS // teams, [axis.extent for axis in layout.reduced]
    extents[0] = extents[0] if layout.across else max(tiles_in_line(tile, layout), 1)
    # Each of a patch's elements becomes a key in a register.
    loads = min(_loads(tile, sizes, COLUMN_LOAD_BYTES), elements // tile.width)
    depth_axis = 0 if tile.edges != "none" else max(range(len(extents)), key=extents.__getitem__)
    depth = min(loads, power_up(ceil_div(extents[depth_axis], lanes)))
    ranks = len(layout.kept), len(extents)
    variant = Variant(not layout.across, layout.across, tile, 1, depth, depth_axis, *ranks)
    pitch = 1 if depth_axis else min(lanes, power_up(ceil_div(extents[0], depth)))
    if layout.across:
        return Config(variant, pitch, lanes, teams, 1)
    return Config(variant, pitch, lanes, 1, teams)


def least_blocks(variant: Variant, sizes: Sizes) -> int | None:
    """How many blocks must fit a processor, where the compiler's own choice is slow."""
    if sizes.state > SETTLED_BYTES_PER_THREAD:
        return 1  # it would give up, take 32 registers, and spill four times as much
    held = variant.states * sizes.state
    room = SETTLED_BYTES_PER_THREAD - variant.outs * variant.tile.held_bytes(sizes.operands)
    if len(variant.tile.loaded(sizes.operands)) > 4 or held > room:
        return None
    if variant.adds_once:
        return 4 if sizes.is_heavy else None  # divisions wait long: 91% against 48%
    if variant.across and held >= 128 and _has_light_subtotals(sizes):
        return 3  # 93% against 76% with two
    if sizes.merges_each_batch or (variant.states > 1 and held >= 128):
        return 2  # it would take so many registers that only one fits
    if variant.reduced_width == 16 and len(sizes.operands) == 1 and held <= 16:
        return 4  # it would save registers by keeping fewer loads in flight
    return None


def least_scan_blocks(depth: int, state: int) -> int | None:
    """As `least_blocks`, for a scan whose lanes each hold `depth` states of so many bytes."""
    if state > SETTLED_BYTES_PER_THREAD:
        return 1
    return 3 if depth * state <= 128 else None


def _has_light_subtotals(sizes: Sizes) -> bool:
    return sizes.is_narrow and len(sizes.operands) == 1 and not (sizes.is_heavy or sizes.is_indexed)


def _fitting(configs: Iterable[Config], sizes: Sizes) -> list[Config]:
    return [config for config in configs if config.shared_bytes(sizes.state) <= MOST_SHARED_BYTES]


def _most_states(sizes: Sizes) -> int:
    are_short = sizes.subtotal_length and sizes.is_narrow
    room = SETTLED_BYTES_PER_THREAD if are_short else STATE_BYTES_PER_THREAD
    return min(max(room // sizes.state, 1), VECTOR_BYTES)


def _most_values(sizes: Sizes) -> int:
    """The most values in a batch. Moments that round lose the bits that it takes to count them."""
    return 96 if sizes.is_narrow and not sizes.is_delicate else 32


def _loads(tile: Tile, sizes: Sizes, budget: int) -> int:
    """How many tiles a thread keeps in flight."""
    return min(power_down(budget // tile.register_bytes(sizes.operands)), MOST_LOADS)


def _is_short_line(layouts: Sequence[Layout], sizes: Sizes) -> bool:
    """Whether one thread had better load the whole of an innermost line."""
    extent, members = layouts[0].inner.extent, layouts[0].members
    if sizes.widest_tile or extent < 2 or {layout.inner.extent for layout in layouts} != {extent}:
        return False
    if extent * members > _most_values(sizes):
        return False
    tile = tile_of(layouts, sizes.operands, extent)
    is_dear_to_share = sizes.is_heavy or (sizes.is_narrow and tile.alignments[0] < VECTOR_BYTES)
    most = SHORT_LINE_BYTES[is_dear_to_share]
    return tile.register_bytes(sizes.operands) <= most + WORD_BYTES


def _can_bundle(layouts: Sequence[Layout], sizes: Sizes) -> bool:
    layout = largest_of(layouts)
    inner, other = (layout.kept, layout.reduced) if layout.across else (layout.reduced, layout.kept)
    # The axis that follows in memory must be of the other kind.
    if other[0].extent == 1 or (inner[1:] and 0 < inner[1].strides[0] < other[0].strides[0]):
        return False
    if layout.across:
        is_vector = choose_tile(layouts, sizes.operands, VECTOR_BYTES).alignments[0] == VECTOR_BYTES
        if is_vector or layout.inner.extent > min(_most_states(sizes), MOST_KEPT_MEMBERS):
            return False
    return _is_short_line(layouts, sizes)


def _deepest_axis(extents: Sequence[int], depth: int, first: int) -> int:
    """The innermost axis from `first` on that nearly fills a patch, or else the longest of all."""
    filling = (axis for axis in range(first, len(extents)) if extents[axis] >= 0.75 * depth)
    return next(filling, max(range(len(extents)), key=extents.__getitem__))


def _evened(extent: int, most: int) -> int:
    """The least size that covers `extent` in as few parts as `most`. From 8 parts on, `most`."""
    return ceil_div(extent, ceil_div(extent, most)) if 0 < extent < 8 * most else most


def _only_patch(layout: Layout, sizes: Sizes) -> Variant | None:
    """The variant for slices that one thread can hold whole, with no loop or merge, or None."""
    length, depth = layout.size // layout.outputs, layout.reduced[0].extent
    if len(layout.reduced) > 1 or not 0 < length <= _most_values(sizes):
        return None
    least, most = ONLY_PATCH_BYTES
    states = power_down(SETTLED_BYTES_PER_THREAD // sizes.state)
    if layout.across:
        tile = _column_tile([layout], sizes, states)
        while tile.width > 1 and depth * tile.register_bytes(sizes.operands) > most:
            tile = _column_tile([layout], sizes, power_down(tile.width - 1))
    elif _is_short_line([layout], sizes):
        tile, depth = tile_of([layout], sizes.operands, depth), 1
    else:
        return None
    held = depth * tile.register_bytes(sizes.operands)
    # Heavy states take long to settle, and so gain from more loads than others.
    if depth > MOST_LOADS * (1 + sizes.is_heavy) or held > most:
        return None
    variant = Variant(False, layout.across, tile, 1, depth, 0, len(layout.kept), 1, adds_once=True)
    tiles = ceil_div(layout.kept[0].extent, variant.kept_width)
    outs = power_down(
        min(power_up(ceil_div(least, held)), states // variant.states, MOST_OUTS, tiles)
    )
    return variant._replace(outs=outs)


def _column_tile(layouts: Sequence[Layout], sizes: Sizes, most: int = VECTOR_BYTES) -> Tile:
    layout, size = largest_of(layouts), sizes.operands[0]
    most = min(most, power_down(_most_states(sizes)), sizes.widest_tile or most)
    if sizes.state > 8 or layout.bundle:
        most = min(most, WIDEST_COLUMNS)
    if layout.size // layout.outputs * size < READ_PER_RESULT * sizes.result:
        most = min(most, _results_in_a_store(layout, sizes))

    loaded = tile_of(layouts, sizes.operands, 1).loaded(sizes.operands)
    if layout.bundle:
        # Words further apart than two vectors would queue for the L1 cache's banks.
        fitting = power_down(2 * VECTOR_BYTES // (layout.members * sum(loaded)))
        width = min(most, fitting, WIDEST_COLUMNS // size) if sizes.is_narrow else 1
        width = width if tile_of(layouts, sizes.operands, width).accesses[0] == "run" else 1
    else:
        tile = choose_tile(layouts, sizes.operands, most)
        if tile.width == 1 or not sizes.is_narrow or tile.alignments[0] == tile.width * size:
            return tile
        width = min(most, max(VECTOR_BYTES // max(loaded), 1), WIDEST_COLUMNS)
    shortest = min(layout.inner.extent for layout in layouts)
    return tile_of(layouts, sizes.operands, _evened(shortest, width))


def _results_in_a_store(layout: Layout, sizes: Sizes) -> int:
    """How many results a thread should store at once. Part-filled sectors run at 71%, not 94%."""
    if sizes.is_heavy and layout.members * sizes.operands[0] < WORD_BYTES:
        # Arithmetic is the limit here, so loading whole words gains more: 70% against 65%.
        return max(VECTOR_BYTES // sizes.result, WORD_BYTES // sizes.operands[0])
    line, *outer = layout.kept
    starts = [axis.strides[-1] for axis in outer] + [line.extent * (line.strides[-1] < 0)]
    is_aligned = all(start * sizes.result % VECTOR_BYTES == 0 for start in starts)
    store = VECTOR_BYTES if is_aligned or sizes.result > WORD_BYTES else VECTOR_BYTES // 2
    return max(store // sizes.result, 1)


def _columns(layouts: Sequence[Layout], layout: Layout, sizes: Sizes) -> Variant:
    extents, tile = [axis.extent for axis in layout.reduced], _column_tile(layouts, sizes)
    budget = COLUMN_LOAD_BYTES if sizes.state < 56 else CROWDED_LOAD_BYTES
    # A float64 trend holds its times beside large states. Two columns spill: 39% against 54%.
    is_crowded = sizes.state > 64 and sizes.merges_each_batch and "repeated" in tile.accesses
    if is_crowded := is_crowded and sizes.operands[0] == WORD_BYTES and not layout.bundle:
        tile, budget = tile_of(layouts, sizes.operands, 1), COLUMN_LOAD_BYTES
    if tile.width * sizes.state >= 128 and _has_light_subtotals(sizes):
        budget = THREE_BLOCKS_LOAD_BYTES
    loads = min(_loads(tile, sizes, budget), _most_values(sizes) // tile.members)
    depth_axis = _deepest_axis(extents, min(loads, 8), first=0)
    depth, outs = min(loads, max(extents[depth_axis], 1)), 1

    # More outputs make up for a shallow patch, or for loads of less than 8 bytes.
    line = ceil_div(layout.inner.extent, tile.width)
    room = power_down(_most_states(sizes)) // tile.width
    are_loads_thin = line >= 4 * WARP and tile.elements * sizes.operands[0] < 8 and not is_crowded
    if room > 1 and (depth < loads or are_loads_thin):
        depth = min(depth, 8)
        outs = 4 if tile.elements == 1 else min(loads // depth, 2)
        varying = len(sizes.operands) - tile.reuses.count("constant")
        outs = max(min(outs, room, power_up(line)) // power_down(varying), 1)
    depth = _evened(extents[depth_axis], depth)
    return Variant(False, True, tile, outs, depth, depth_axis, len(layout.kept), len(extents))


def _row_tile(layouts: Sequence[Layout], sizes: Sizes) -> Tile:
    members, size = layouts[0].members, sizes.operands[0]
    if members == 1:
        tile = choose_tile(layouts, sizes.operands, sizes.widest_tile or VECTOR_BYTES)
    else:
        # Whole words, so that tiles are aligned wherever their line is.
        width = max(WORD_BYTES // size, power_down(VECTOR_BYTES // (members * size)))
        wide = tile_of(layouts, sizes.operands, width)
        if len(wide.loaded(sizes.operands)) > 2 or wide.accesses[0] != "run":
            width = 1
        is_whole = all(layout.inner.extent % width == 0 for layout in layouts)
        tile = tile_of(layouts, sizes.operands, width, "none" if is_whole else "tail")
    is_poor = tile.edges != "none" or tile.elements * size < 2 * WORD_BYTES
    if is_poor and _is_short_line(layouts, sizes):
        return tile_of(layouts, sizes.operands, layouts[0].inner.extent)
    return tile


def _rows(layouts: Sequence[Layout], layout: Layout, sizes: Sizes) -> Variant:
    tile = _row_tile(layouts, sizes)
    if sizes.is_stencil and (shifted := _shifted_rows(layouts, layout, sizes, tile)):
        return shifted
    if shared := _rows_that_share(layouts, layout, sizes):
        return shared
    # A state that is merged or added to for each batch wants large ones.
    budget = ROW_LOAD_BYTES * (2 if sizes.merges_each_batch or tile.members > 1 else 1)
    deepest = max(_most_values(sizes) // tile.width, 1)
    loads = min(_loads(tile, sizes, budget), deepest)
    extents = [axis.extent for axis in layout.reduced]
    line = extents[0] = max(tiles_in_line(tile, layout), 1)
    # Eight lanes read a whole cache line at once, if a line fills their patches.
    is_long = line > 8 * loads or tile.edges != "none"
    depth_axis = 0 if is_long else _deepest_axis(extents, loads, first=1)
    usual = along = Variant(True, False, tile, 1, loads, 0, len(layout.kept), len(extents))
    if depth_axis:
        depth = _evened(extents[depth_axis], loads)
        outs = min(loads // depth, _most_states(sizes) // tile.members, 4, layout.kept[0].extent)
        shuffles = line >= WARP or line == power_up(line)
        usual = along._replace(
            shuffles=shuffles, outs=power_down(outs), depth=depth, depth_axis=depth_axis
        )
        if not _fitting(_row_configs(usual, layout), sizes):  # it needs a lane for each tile
            return along
    if line >= 8 * WARP * loads:  # at most one step of a warp's eight is partly empty
        return usual

    def time(variant: Variant) -> float:
        work, gpu = Workload(layout, sizes), (USUAL_PROCESSORS, USUAL_BLOCKS_PER_PROCESSOR)
        config, splits = cheapest([*_row_configs(variant, layout)], work, *gpu)
        return launch_time(config, work, splits, *gpu)

    depths = range(max(min(loads * 3 // 4, line), 1), min(loads * 3 // 2, deepest) + 1)
    best = min([along._replace(depth=depth) for depth in depths], key=time)
    # A smaller gain isn't worth another kernel, and across axes it is within the model's error.
    return best if time(best) < (0.9 if depth_axis else 0.97) * time(usual) else usual


def _rows_that_share(layouts: Sequence[Layout], layout: Layout, sizes: Sizes) -> Variant | None:
    """The variant for rows that all meet the same few arrays, as frames meet a stack of masks.

    A thread takes several rows, so that it loads and widens each of those values once for them all.
    """
    is_shared = [
        access == "run" and not any(other.kept[0].strides[operand] for other in layouts)
        for operand, access in enumerate(tile_of(layouts, sizes.operands, 2).accesses)
    ]
    rows, length = layout.kept[0].extent, layout.inner.extent
    if sum(is_shared) < 2 or is_shared[0] or layout.bundle or rows < 2 or length < 8 * WARP:
        return None
    outs = power_down(min(SHARING_ROWS, rows, SHARING_STATE_BYTES // sizes.state))
    # Each of the shared values takes 8 bytes once it is widened.
    widest = power_down(SHARED_BYTES // (8 * sum(is_shared)))
    width = choose_tile(layouts, sizes.operands, widest).width
    width = gcd(width, *(other.inner.extent for other in layouts))
    tile = tile_of(layouts, sizes.operands, width)
    reuses: Any = [
        "shared" if flag else way for flag, way in zip(is_shared, tile.reuses, strict=True)
    ]
    tile = tile._replace(reuses=tuple(reuses))
    depth = min(ROW_LOAD_BYTES // (outs * width * sizes.operands[0]), 1 + (sum(is_shared) <= 4))
    ranks = len(layout.kept), len(layout.reduced)
    return Variant(True, False, tile, outs, max(depth, 1), 0, *ranks)


def _shifted_rows(
    layouts: Sequence[Layout], layout: Layout, sizes: Sizes, vectors: Tile
) -> Variant | None:
    """The variant for a stencil whose views aren't all aligned: single loads, a warp apart."""
    runs = [a for a, how in zip(vectors.alignments, vectors.accesses, strict=True) if how == "run"]
    if sizes.is_narrow or layout.bundle or layout.inner.extent < WARP:
        return None
    if runs and min(runs) == VECTOR_BYTES:
        return None
    tile = tile_of(layouts, sizes.operands, 1)
    tile = tile._replace(accesses=tile_of(layouts, sizes.operands, 2).accesses)
    depth = _evened(ceil_div(layout.inner.extent, WARP), _loads(tile, sizes, STENCIL_LOAD_BYTES))
    ranks = len(layout.kept), len(layout.reduced)
    return Variant(True, False, tile, 1, depth, 0, *ranks, pitch=WARP)


def _row_configs(variant: Variant, layout: Layout) -> Iterator[Config]:
    line, deep = max(tiles_in_line(variant.tile, layout), 1), layout.reduced[variant.depth_axis]
    lanes = min(line if line < WARP else power_down(line), THREADS) if variant.depth_axis else 1
    lanes = WARP if "shared" in variant.tile.reuses else variant.pitch or lanes
    while lanes <= THREADS:
        if variant.pitch:
            pitch = variant.pitch
        elif variant.depth_axis == 0:
            pitch = min(lanes, power_up(ceil_div(line, variant.depth)))
            # Lanes that would find a line's last patches a fifth empty take further lines instead.
            while (
                len(layout.reduced) > 1 and pitch > 8 and -line % (pitch * variant.depth) > line / 4
            ):
                pitch //= 2
        elif layout.kept[0].extent == 1:
            pitch = power_down(min(lanes // line, deep.extent // variant.depth))
        else:
            pitch = 1
        stacks = THREADS // lanes if variant.shuffles else min(THREADS // lanes, MOST_Z_THREADS)
        yield (config := Config(variant, pitch, lanes, 1, stacks))
        # With a warp for each row, a block's warps find what they share in their own cache.
        is_sharing = "shared" in variant.tile.reuses and config.kept_patches(layout)[0] >= stacks
        if config.steps(layout) <= 1 or is_sharing:
            return
        lanes *= 2


def _column_configs(variant: Variant, layout: Layout, sizes: Sizes) -> Iterator[Config]:
    # The kept axes that lie within one step of the first reduced one.
    patches, step = Config(variant, 1, 1, 1, 1).kept_patches(layout), layout.reduced[0].strides[0]
    inner = prod(n for n, axis in zip(patches, layout.kept, strict=True) if axis.strides[0] < step)
    if (inner := max(inner, patches[0])) < 2 * WARP:  # whole lines, so that lanes read side by side
        yield from _side_by_side(variant, layout, inner)
        return
    yield from _side_by_side(variant, layout, WARP)
    breadth = WARP // 2
    while breadth * variant.tile.elements * sizes.operands[0] >= SECTOR_BYTES:
        configs = _side_by_side(variant, layout, breadth)
        yield from (config for config in configs if config.lanes * breadth == THREADS)
        breadth //= 2


def _side_by_side(variant: Variant, layout: Layout, breadth: int) -> Iterator[Config]:
    """Yields the configs whose lanes lie `breadth` threads apart."""
    yield (config := Config(variant, 1, 1, THREADS, 1))
    most = min(THREADS // breadth, config.steps(layout))
    deep = layout.reduced[0].extent // variant.depth if variant.depth_axis == 0 else 1
    for lanes in sorted({1 << bits for bits in range(most.bit_length())} | {most}):
        if lanes > 1 and (stacks := THREADS // (breadth * lanes)) <= MOST_Z_THREADS:
            yield Config(variant, power_down(min(lanes, deep)), lanes, breadth, stacks)


def _order(variant: Variant, layouts: Sequence[Layout]) -> int:
    """The order in which the indices of a patch's values rise, coded as in loader.cuh."""
    orders = set()
    for layout in layouts:
        deep = layout.reduced[variant.depth_axis]
        along = (layout.bundle if variant.across else layout.reduced[0]) or deep
        per_place, per_depth = along.strides[-2], deep.strides[-2]
        if not (per_place or per_depth):
            return UNKNOWN_ORDER
        if along is deep or abs(per_depth) > (along.extent - 1) * abs(per_place):
            depth_first = False
        elif abs(per_place) > (deep.extent - 1) * abs(per_depth):
            depth_first = True
        else:
            return UNKNOWN_ORDER
        orders.add((per_place < 0) + 2 * (per_depth < 0) + 4 * depth_first)
    return orders.pop() if len(orders) == 1 else UNKNOWN_ORDER
