"""Chooses how wide a load can be, from alignment and contiguity."""

from collections.abc import Sequence
from math import gcd, inf
from typing import Literal, NamedTuple

from mgreduce._backends.cuda.layout import Layout

Access = Literal["vector", "run", "strided", "repeated"]
Edges = Literal["none", "tail", "both"]

VECTOR_BYTES = 16
# Below this, a line has too few aligned tiles to pay for its loose ends.
PEEL_FROM_TILES = {1: 4, 2: 8, 4: 24, 8: 128}
# Four elements at fixed offsets share one address calculation.
RUN_WIDTH = 4
RUN_FROM_EXTENT = {1: 4, 2: 4, 4: 32}


class Tile(NamedTuple):
    width: int
    edges: Edges
    accesses: tuple[Access, ...]  # for each operand
    alignments: tuple[int, ...]  # of each operand's elements


def choose_tile(layouts: Sequence[Layout], sizes: Sequence[int], most: int) -> Tile:
    """The tile for operands with these item sizes, at `most` elements wide."""
    operands = range(len(sizes))
    starts = [_line_alignment(layouts, k) for k in operands]
    steps = [{lay.inner.strides[k] for lay in layouts if lay.inner.extent > 1} for k in operands]
    alignments = tuple(gcd(starts[k], sizes[k], *steps[k]) for k in operands)
    contiguous = [steps[k] == {sizes[k]} and alignments[k] == sizes[k] for k in operands]

    def tile(width: int, edges: Edges = "none") -> Tile:
        def access(k: int) -> Access:
            if width == 1 or not contiguous[k]:
                return "repeated" if width > 1 and steps[k] == {0} else "strided"
            if edges == "both":
                return "vector" if _in_phase(layouts, sizes, k) else "run"
            whole = all(lay.inner.extent % width == 0 for lay in layouts)
            return "vector" if whole and starts[k] % (width * sizes[k]) == 0 else "run"

        return Tile(width, edges, tuple(map(access, operands)), alignments)

    if not contiguous[0]:
        return tile(1)
    size = sizes[0]
    full = min(most, VECTOR_BYTES // max(sizes[k] for k in operands if contiguous[k]))
    extents = [layout.inner.extent for layout in layouts]
    aligned = gcd(full, starts[0] // size, *extents)
    across = layouts[0].across

    if aligned == full:
        return tile(full)
    if not across and max(extents) >= full * PEEL_FROM_TILES[size]:
        return tile(full, "both")
    barely_aligned = aligned == 1 or aligned * size < 4
    if across and barely_aligned and min(extents) >= RUN_FROM_EXTENT.get(size, inf):
        return tile(min(RUN_WIDTH, full))
    return tile(aligned)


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
