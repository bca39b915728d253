"""Chooses how wide a load can be, from alignment and contiguity."""

from collections.abc import Sequence
from math import gcd
from typing import Literal, NamedTuple

from mgreduce._backends.layout import Layout

Access = Literal["run", "strided", "repeated"]
Reuse = Literal["streamed", "cached", "shared", "per_slice", "constant"]  # as in loader.cuh
Edges = Literal["none", "tail", "both"]

VECTOR_BYTES, WORD_BYTES = 16, 4
_HELD = "per_slice", "constant"
# The tiles at a row's two ends are half empty on average. By item size, this is how many tiles a
# row needs to repay that: few for narrow types, whose single loads are slow, and most for 8 bytes,
# which gain little from a vector.
PEEL_FROM_TILES = {1: 2, 2: 2, 4: 16, 8: 128}
# A last tile of columns repeats some of its neighbour's, which is then a tenth of the work at most.
RUN_FROM_TILES = 8


class Tile(NamedTuple):
    width: int
    edges: Edges
    accesses: tuple[Access, ...]  # for each operand
    alignments: tuple[int, ...]  # of each operand's runs, or else of its elements
    reuses: tuple[Reuse, ...]
    members: int = 1  # elements in each of the `width` steps

    @property
    def elements(self) -> int:
        return self.width * self.members

    def loaded(self, sizes: Sequence[int]) -> list[int]:
        """The item sizes of the operands that every patch loads. A thread holds the others."""
        return [size for size, reuse in zip(sizes, self.reuses, strict=True) if reuse not in _HELD]

    def register_bytes(self, sizes: Sequence[int]) -> int:
        """The registers that a tile takes. A lone element fills one, an unaligned run one more."""
        total = 0
        ways = zip(sizes, self.accesses, self.alignments, self.reuses, strict=True)
        for size, access, alignment, reuse in ways:
            if reuse in _HELD:
                continue
            if access == "run":
                excess = max(WORD_BYTES - alignment, 0) if alignment < self.elements * size else 0
                total += -(-(self.elements * size + excess) // WORD_BYTES) * WORD_BYTES
            elif access == "strided":
                total += self.elements * max(size, WORD_BYTES)
        # Counting a repeated element too would halve the loads: up to 15% slower on an H100.
        return total or WORD_BYTES

    def held_bytes(self, sizes: Sequence[int]) -> int:
        """The registers taken by the operands that a thread holds through a whole chunk."""
        return sum(
            max(size * (1 if access == "repeated" else self.elements), WORD_BYTES)
            for size, access, reuse in zip(sizes, self.accesses, self.reuses, strict=True)
            if reuse in _HELD
        )


def choose_tile(layouts: Sequence[Layout], sizes: Sequence[int], most: int) -> Tile:
    """The tile for operands with these item sizes. Its width is a power of two, up to `most`."""
    pairs = tile_of(layouts, sizes, 2)
    if most == 1 or pairs.accesses[0] != "run":
        return tile_of(layouts, sizes, 1)
    size, start = sizes[0], _line_alignment(layouts, 0)
    runs = [run for run, access in zip(sizes, pairs.accesses, strict=True) if access == "run"]
    full = min(most, VECTOR_BYTES // max(runs))
    extents = [layout.inner.extent for layout in layouts]
    aligned = gcd(full, start // size, *extents) if start % size == 0 else 1

    if aligned == full:
        return tile_of(layouts, sizes, full)
    if not layouts[0].across:
        room = max(extents) // PEEL_FROM_TILES[size]
        width = min(full, 1 << max(room, 1).bit_length() - 1)
        if start % size == 0 and width > aligned and (width == full or size < WORD_BYTES):
            return tile_of(layouts, sizes, width, "both")
    elif size < WORD_BYTES and aligned * size < 2 * WORD_BYTES:
        return tile_of(layouts, sizes, min(full, 1 << min(extents).bit_length() - 1))
    elif size == WORD_BYTES and min(extents) >= RUN_FROM_TILES * full:
        return tile_of(layouts, sizes, full)  # its loads share one address calculation
    return tile_of(layouts, sizes, aligned)


def tile_of(
    layouts: Sequence[Layout], sizes: Sequence[int], width: int, edges: Edges = "none"
) -> Tile:
    ways = [_way_to_read(layouts, sizes, k, width, edges) for k in range(len(sizes))]
    accesses, alignments = zip(*ways, strict=True)
    reuses = tuple([_reuse(layouts, operand) for operand in range(len(sizes))])
    return Tile(width, edges, accesses, alignments, reuses, layouts[0].members)


def general_tile(layouts: Sequence[Layout], sizes: Sequence[int]) -> Tile:
    """A tile of one element, which is read in the same way however the operands are broadcast."""
    streamed: Reuse = "streamed"
    return tile_of(layouts, sizes, 1)._replace(reuses=(streamed,) * len(sizes))


def _reuse(layouts: Sequence[Layout], operand: int) -> Reuse:
    kept, reduced = set[int](), set[int]()  # the operand's strides
    for layout in layouts:
        kept.update(axis.strides[operand] for axis in layout.kept if axis.extent > 1)
        reduced.update(axis.strides[operand] for axis in layout.reduced if axis.extent > 1)
        if layout.bundle:
            (reduced if layout.across else kept).add(layout.bundle.strides[operand])
    if operand and kept | reduced == {0}:
        return "constant"
    if operand and reduced == {0}:
        return "per_slice"
    return "cached" if 0 in kept | reduced else "streamed"


def _way_to_read(
    layouts: Sequence[Layout], sizes: Sequence[int], operand: int, width: int, edges: Edges
) -> tuple[Access, int]:
    size, members, start = sizes[operand], layouts[0].members, _line_alignment(layouts, operand)
    lines = [layout.inner for layout in layouts if layout.inner.extent > 1]
    steps = {line.strides[operand] for line in lines}
    within = {layout.bundle.strides[operand] for layout in layouts if layout.bundle}
    of_elements = gcd(start, size, *steps, *within)
    if width * members == 1:
        return "strided", of_elements
    if within <= {0} and (width == 1 or steps <= {0}):
        return "repeated", of_elements
    if not (within <= {size} and (width == 1 or steps <= {members * size})):
        return "strided", of_elements
    if edges == "both":
        return "run", width * size if _in_phase(layouts, sizes, operand) else of_elements
    # Where later tiles start. The last of a kept axis steps back to end with it.
    starts = [width * line.strides[operand] for line in lines if line.extent > width]
    if layouts[0].across:
        starts += [(line.extent - width) * line.strides[operand] for line in lines]
    return "run", gcd(start, 1 << (width * members * size - 1).bit_length(), *starts)


def _line_alignment(layouts: Sequence[Layout], operand: int) -> int:
    """What the start of every innermost line is a multiple of, up to 16 bytes."""
    alignment = VECTOR_BYTES
    for layout in layouts:
        kept, reduced = layout.kept, layout.reduced
        outer = kept[1:] + reduced if layout.across else kept + reduced[1:]
        strides = [axis.strides[operand] for axis in outer if axis.extent > 1]
        alignment = gcd(alignment, layout.phases[operand], *strides)
    return alignment


def _in_phase(layouts: Sequence[Layout], sizes: Sequence[int], operand: int) -> bool:
    """Whether the operand is aligned wherever the first one is."""
    return sizes[operand] == sizes[0] and all(
        layout.phases[operand] == layout.phases[0]
        and all(
            (axis.strides[operand] - axis.strides[0]) % VECTOR_BYTES == 0
            for axis in layout.kept + layout.reduced
        )
        for layout in layouts
    )
