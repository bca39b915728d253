"""A launch's configuration: the kernel's variant, and the shape of its blocks."""

from math import prod
from typing import NamedTuple

from mgreduce._backends.cuda.tiles import WORD_BYTES, Tile
from mgreduce._backends.layout import Layout

THREADS = 256  # of a block
WARP = 32
MOST_SHARED_BYTES = 48 << 10  # what any GPU gives a block unasked
MOST_SPLITS = 65535  # CUDA's limit on a grid's second dimension
UNKNOWN_ORDER = -1


class Sizes(NamedTuple):
    """The bytes of one element of each operand, state and result, and facts about the states."""

    operands: tuple[int, ...]
    state: int
    result: int
    widest_tile: int = 0  # in elements, if there is a limit
    subtotal_length: int = 0  # how many values the accumulators' subtotals take, if they have any
    is_indexed: bool = False
    is_delicate: bool = False  # whether moments round, and their results have few bits to spare
    is_stencil: bool = False  # whether operands are shifted views of one array

    @property
    def is_narrow(self) -> bool:
        """Whether several of the first operand's elements fill a register."""
        return self.operands[0] < WORD_BYTES

    @property
    def is_heavy(self) -> bool:
        """Whether states hold moments, whose merge divides."""
        return self.state >= 32

    @property
    def merges_each_batch(self) -> bool:
        return self.is_heavy and not self.subtotal_length


class Variant(NamedTuple):
    """All that a kernel is specialised on, beside types. Only short lengths are part of it."""

    shuffles: bool  # whether lanes are neighbouring threads
    across: bool  # whether a tile's elements go to neighbouring outputs
    tile: Tile
    outs: int  # a patch's tiles along the innermost kept axis
    depth: int  # and along the reduced axis `depth_axis`
    depth_axis: int
    kept_rank: int
    reduced_rank: int
    order: int = UNKNOWN_ORDER  # as in loader.cuh
    adds_once: bool = False  # whether a slice is exactly one patch
    pitch: int = 0  # that of every config, if the kernel has it compiled in
    takes_turns: bool = False  # whether each split reads a part of every chunk

    @property
    def kept_width(self) -> int:
        return self.tile.width if self.across else 1

    @property
    def reduced_width(self) -> int:
        return 1 if self.across else self.tile.width

    @property
    def states(self) -> int:
        return self.outs * (self.tile.width if self.across else self.tile.members)

    @property
    def values_per_state(self) -> int:
        return self.depth * (self.tile.members if self.across else self.tile.width)


class Config(NamedTuple):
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
        if self.variant.shuffles:
            slots = THREADS // WARP if self.lanes > WARP else 0
        else:
            slots = THREADS // 2 if self.lanes > 1 else 0
        return slots * self.variant.states * state_bytes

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
        if not variant.across:
            counts[0] = tiles_in_line(variant.tile, layout)
        groups = ceil_div(counts[variant.depth_axis], self.pitch * variant.depth)
        counts[variant.depth_axis] = groups * self.pitch
        return counts

    def blocks(self, layout: Layout) -> int:
        return ceil_div(prod(self.kept_patches(layout)), self.teams)

    def steps(self, layout: Layout) -> int:
        """How many patches a thread takes if nothing is split."""
        return ceil_div(prod(self.reduced_patches(layout)), self.lanes)


class ScanVariant(NamedTuple):
    """All that a scan's kernel is specialised on, beside types. scan.cuh explains the fields."""

    gives: str
    lanes: int
    depth: int
    block: int = 0
    reach: int = 0
    writes_results: bool = True
    is_dense: bool = False  # whether a line's elements and outputs lie side by side

    def team_words(self, sizes: Sizes) -> int:
        """The shared memory in which a team sorts its elements out, and then its outputs."""
        beyond = self.reach if self.gives == "short_windows" else self.reach - self.block
        items = (self.depth + ceil_div(beyond, self.lanes)) * self.lanes
        element = len(sizes.operands) * max(sizes.operands)
        size = max(element, sizes.result if self.writes_results else sizes.state)
        return 2 * ceil_div((items + items // self.depth) * size, 16) if self.lanes > 1 else 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_up(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def power_down(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def tiles_in_line(tile: Tile, layout: Layout) -> int:
    """How many tiles cover a line of the innermost reduced axis, wherever it starts."""
    extent, overhang = layout.reduced[0].extent, tile.width - 1 if tile.edges == "both" else 0
    return extent and ceil_div(extent + overhang, tile.width)
