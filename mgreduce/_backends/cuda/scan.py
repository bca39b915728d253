"""Plans and launches the scans of arrays that are on a GPU. The kernel is in scan.cuh.

A *line* is the elements along the scan's axis, and a *stretch* is the part of it that one team of
threads takes. A line of several stretches, or a long window, takes three steps: the totals of its
parts, a scan of those totals by this same plan, and the scan itself, which reads that as a table.
"""

from collections.abc import Sequence
from functools import lru_cache
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.backend import Kind, addresses_and_kinds, reading_of
from mgreduce._backends.cuda.config import (
    MOST_SHARED_BYTES,
    WARP,
    ScanVariant,
    ceil_div,
    power_down,
    power_up,
)
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.source import Program, scan_source
from mgreduce._backends.layout import Dimension, RawLayout, memory_order, simplify
from mgreduce._backends.reading import dense_strides
from mgreduce._backends.scans import Stretch
from mgreduce._backends.templates import packed, without_plain_counts
from mgreduce._core.request import Array, Request, Shape

# A window reads each value up to four times, so a larger expression is written out first.
_MOST_OPERANDS, _MOST_NODES = 4, 16
_THREADS = 128
# A lane holds a state for each of its elements, in registers.
_DEEPEST, _HELD_BYTES = 16, 256
# Fewer neighbouring lines than this, or fewer lanes along a line, use too little of a cache line.
_LEAST_COLUMNS, _LEAST_LANES = 16, 8
# A window of up to so many blocks is added up anew for each. A longer one takes a table.
_MOST_BLOCKS, _LONGEST_SHORT_WINDOW = 4, 48
# For each processor: the threads that keep memory busy, and those that leave no long tail.
_ENOUGH_THREADS, _PLENTY_OF_THREADS = 256, 32768


class _LineLayout(NamedTuple):
    """What one scan reads and writes. Strides are the operands', the carry's and the output's."""

    program: Program
    alignments: Shape
    along: Dimension
    kept: tuple[Dimension, ...]  # from the innermost outwards
    are_rows: bool  # whether a team's lanes, and not neighbouring teams, read side by side

    @property
    def total(self) -> int:
        return prod(axis.extent for axis in self.kept)


class _ScanLaunch:
    """One launch, with all its arguments but the addresses."""

    def __init__(
        self, gpu: Gpu, lines: _LineLayout, variant: ScanVariant, numbers: Shape, table: Shape
    ) -> None:
        """`numbers` has scan.cuh's window, start, length and stretch. `table` has two strides."""
        program, (*_, length, stretch) = lines.program, numbers
        *steps, _, output = lines.along.strides
        variant = variant._replace(is_dense=(*steps, output) == (*program.sizes.operands, 1))
        request, stretches = program.request, ceil_div(length, stretch)
        self._kernel = gpu.kernel(scan_source(program, lines.alignments, len(lines.kept), variant))
        team_bytes, threads = 8 * variant.team_words(program.sizes), _THREADS
        while threads > WARP and threads // variant.lanes * team_bytes > MOST_SHARED_BYTES:
            threads //= 2
        blocks = ceil_div(lines.total * stretches * variant.lanes, threads)
        self._geometry = (blocks, 1, 1), (threads, 1, 1), threads // variant.lanes * team_bytes

        per_line, per_item = table
        words = [*steps, 0, per_item, output]
        for extent, (*strides, output) in lines.kept:
            words += extent, *strides, per_line, output
            per_line *= extent
        words += lines.total, lines.along.extent, *numbers, stretches
        formulas = b"".join(output.formula.parameters for output in request.outputs)
        self._fixed = packed(words) + program.numbers + formulas * variant.writes_results

    def run(self, origin: Sequence[int], table: int, first_index: int, target: Shape) -> None:
        arguments = packed((*origin, table, 0, first_index)) + self._fixed + packed(target)
        self._kernel.launch(*self._geometry, arguments)


class _Scan:
    """The launches that give `length` states or results, of which the first ends at `start`."""

    def __init__(
        self,
        gpu: Gpu,
        lines: _LineLayout,
        window: int,
        start: int,
        length: int,
        writes_results: bool,
    ) -> None:
        """A `window` of 0 holds all the elements so far."""
        self._gpu, self._lines = gpu, lines
        variant = _variant(lines, window, length)._replace(writes_results=writes_results)
        stretch, depth = _stretch(variant, lines.total, length, gpu.processors), variant.depth
        self._totals: tuple[_ScanLaunch, _Scan] | None = None
        self._counts, table = (0, 0), (0, 0)
        if variant.gives == "long_windows":
            # Totals begin a block before the first that a window takes, and end with the last.
            blocks, between = ceil_div(length, depth), window // depth - 1
            skipped = min(between, ceil_div(start, depth))
            before = variant._replace(gives="lane_totals", block=0, reach=0)
            totals = before, start - skipped * depth, (skipped + blocks) * depth, stretch
            table = self._add_totals(*totals, between, skipped - 1, blocks)
        elif not window and stretch < length:
            before = variant._replace(gives="stretch_totals")
            stretches = ceil_div(length, stretch)
            table = self._add_totals(before, start, length, stretch, 0, -1, stretches)
        self._last = _ScanLaunch(gpu, lines, variant, (window, start, length, stretch), table)

    def _add_totals(
        self, variant: ScanVariant, start: int, length: int, stretch: int, *of_totals: int
    ) -> tuple[int, int]:
        """Plans the table, and returns its strides in bytes. `of_totals` says how to scan them."""
        lines, (window, first, wanted) = self._lines, of_totals
        count = ceil_div(length, variant.depth if window else stretch)
        size, self._counts = lines.program.request.state.itemsize, (count, wanted)

        def strides(items: int) -> tuple[int, int]:
            return (items, 1) if lines.are_rows else (1, lines.total)

        (per_line, per_total), (to_line, to_item) = strides(count), strides(wanted)
        kept, stride = [], per_line
        for axis in lines.kept:
            kept.append(_with_output(axis, stride))
            stride *= axis.extent
        summing = lines._replace(along=_with_output(lines.along, per_total), kept=tuple(kept))
        totals = _LineLayout(
            Program(lines.program.request, None),
            (8,),
            Dimension(count, (per_total * size, 0, to_item)),
            (Dimension(lines.total, (per_line * size, 0, to_line)),),
            lines.are_rows,
        )
        variant = variant._replace(writes_results=False)
        self._totals = (
            _ScanLaunch(self._gpu, summing, variant, (0, start, length, stretch), (0, 0)),
            _Scan(self._gpu, totals, window, first, wanted, writes_results=False),
        )
        return to_line * size, to_item * size

    def run(self, origin: Sequence[int], first_index: int, target: Shape) -> None:
        """`origin` has each operand's address, and the carry's or 0."""
        if not self._totals:
            return self._last.run(origin, 0, first_index, target)
        gpu, words = self._gpu, self._lines.total * self._lines.program.request.state_words
        totals, table = [gpu.empty((count, words), np.uint64) for count in self._counts]
        summing, scanning = self._totals
        summing.run(origin, 0, first_index, (gpu.address(totals),))
        scanning.run((gpu.address(totals), 0), 0, (gpu.address(table),))
        self._last.run(origin, gpu.address(table), first_index, target)


def _with_output(axis: Dimension, stride: int) -> Dimension:
    return axis._replace(strides=(*axis.strides[:-1], stride))


def _variant(lines: _LineLayout, window: int, length: int) -> ScanVariant:
    depth, lanes = min(power_down(_HELD_BYTES // lines.program.request.state.itemsize), _DEEPEST), 1
    depth = max(depth, 2)
    if lines.are_rows:
        lanes = min(max(power_up(length) // depth, _LEAST_LANES), WARP)
        lanes = min(lanes, max(power_up(length) // 2, 1))
    depth = min(depth, max(power_up(length) // lanes, 2))
    variant = _with_window(window, lanes, depth)
    # Lanes pass states to each other through shared memory, where the largest have no room.
    words = variant._replace(writes_results=False).team_words(lines.program.sizes)
    return variant if WARP // lanes * words * 8 <= MOST_SHARED_BYTES else variant._replace(lanes=1)


def _with_window(window: int, lanes: int, depth: int) -> ScanVariant:
    if not window:
        return ScanVariant("running", lanes, depth)
    if window > min(_MOST_BLOCKS * depth, _LONGEST_SHORT_WINDOW):
        return ScanVariant("long_windows", lanes, depth, depth, depth - 1 + window % depth)
    return ScanVariant("short_windows", lanes, depth, min(power_down(window), depth), window - 1)


def _stretch(variant: ScanVariant, lines: int, length: int, processors: int) -> int:
    """How many elements of its line a team takes."""
    tile, threads = variant.lanes * variant.depth, lines * variant.lanes
    tiles = ceil_div(length, tile)
    # Cutting a running scan costs a second read, and cutting one of windows only their overlap.
    if variant.gives == "running" and threads >= _ENOUGH_THREADS * processors:
        return tiles * tile
    parts = ceil_div(_PLENTY_OF_THREADS * processors, threads)
    return ceil_div(tiles, min(parts, ceil_div(tiles, 4))) * tile


def suits_kernel(request: Request) -> bool:
    return len(request.operands) <= _MOST_OPERANDS and len(request.nodes) <= _MOST_NODES


def scan_whole(
    gpu: Gpu, request: Request, arrays: Sequence[Array], stretch: Stretch, carry: Array | None
) -> list[Array]:
    """The outputs for a stretch of arrays that broadcast to the first one's shape."""
    addresses, kinds = addresses_and_kinds(gpu, arrays)
    scan, starts, shape, order = _prepare(gpu, request, stretch.start, stretch.length, *kinds)
    results = [gpu.empty(shape, output.dtype) for output in request.outputs]
    if scan:
        origin = [addresses[array] + offset for array, offset in starts]
        origin.append(0 if carry is None else gpu.address(carry))
        scan.run(origin, stretch.first_index, tuple(map(gpu.address, results)))
    return [result.transpose(order) for result in results] if order else results


@lru_cache(maxsize=1024)
def _prepare(
    gpu: Gpu, request: Request, start: int, length: int, *kinds: Kind
) -> tuple[_Scan | None, Sequence[tuple[int, int]], Shape, Shape | None]:
    """Returns the scan, its operands' starts, its outputs' dense shape, and its transposition."""
    assert request.scan is not None
    axis, window = request.scan.axis, request.scan.window or 0
    stored, starts, shape, strides, phases = reading_of(request, *kinds)
    # Results lie in the input's memory order, so that reads and writes both coalesce.
    inner_first, wanted = memory_order(shape, strides[0]), [*shape]
    wanted[axis], outer_first = length, inner_first[::-1]
    dense = tuple([wanted[number] for number in outer_first])
    order = tuple(map(outer_first.index, range(len(shape))))
    transposition = None if order == tuple(sorted(order)) else order
    if not prod(wanted):
        return None, starts, dense, transposition

    kept_shape = tuple([1 if number == axis else n for number, n in enumerate(shape)])
    carry = [*dense_strides(kept_shape, request.state.itemsize, range(len(shape))[::-1])]
    carry[axis], output = 0, dense_strides(tuple(wanted), 1, inner_first)
    [layout] = simplify([RawLayout(shape, (*strides, tuple(carry), output), phases)], (axis,), -1)
    alignments = [
        gcd(dtype.itemsize, phase, *[step for step, n in zip(steps, shape, strict=True) if n > 1])
        for dtype, phase, steps in zip(stored, phases, strides, strict=True)
    ]
    program = Program(without_plain_counts(request) if window else request, stored)
    are_rows = output[axis] < _LEAST_COLUMNS
    lines = _LineLayout(program, tuple(alignments), layout.reduced[0], layout.kept, are_rows)
    return (
        _Scan(gpu, lines, window, start + request.scan.ahead, length, True),
        starts,
        dense,
        transposition,
    )
