"""Selects quantiles on a GPU: from slices that a block holds, by a sample, or else by digits."""

import struct
from collections import Counter
from collections.abc import Sequence
from copy import copy
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.narrowing import counting, passes_of
from mgreduce._accumulators.order import Quantile, Selection, in_order_of_outputs, needs_sorting
from mgreduce._backends.cuda import backend
from mgreduce._backends.cuda.backend import Kind, Placed
from mgreduce._backends.cuda.config import THREADS, WARP, ceil_div, power_down
from mgreduce._backends.cuda.launch import KernelSink, LocatedTable, Writes, by_layout, prepare
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.sieving import SieveLaunches, Sieving, Slices
from mgreduce._backends.cuda.sorting import Sorter
from mgreduce._backends.cuda.source import Program, narrow_source, select_source
from mgreduce._backends.cuda.table import build_table
from mgreduce._backends.cuda.variants import config_for_slices
from mgreduce._backends.layout import RawLayout, largest_of, memory_order, simplify
from mgreduce._backends.selection import outputs_of_nothing
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.unfolding import unfolded

_Rows = Sequence[tuple[RawLayout, Shape]]
_SUMMARY_BYTES = {4: 24, 8: 32}  # as in select.cuh, by the bytes of a key
# Three such blocks fit on an H100's processor, so that one loads while another searches.
_USUAL_BLOCK_BYTES = 72 << 10
_LANE_BYTES = 128  # of keys that a lane sorts in its registers
# On an H100, sieving beats holding from this length on, if it loads `_WIDER` times the columns.
_LEAST_SIEVED_LENGTH, _WIDER = 3600, 2.5


class Holding(NamedTuple):
    """How a block holds its slices in shared memory."""

    shortest: int  # in keys
    vectors: int  # of 16 bytes, for the longest
    slice_bytes: int
    sorted_keys: int  # how many a sorting network takes, or 0 for a search

    @classmethod
    def of(cls, selection: Selection, lengths: Sequence[int]) -> "Holding":
        key_bytes, longest = selection.key_bytes, max(*lengths, 1)
        levels = max((longest - 1).bit_length(), 2)
        padded = 1 << levels
        # In instructions a key, fitted to times on an H100.
        sorting, search = levels * (levels + 1) / 2 * padded / longest, 24 + 1500 / longest
        sorts = sorting <= search * len(selection.q) and padded * key_bytes <= WARP * _LANE_BYTES
        vectors = ceil_div((padded if sorts else longest) * key_bytes, 16)
        # An odd number of vectors apart, neighbouring slices lie in different banks.
        slice_bytes = 16 * (vectors | 1) + _SUMMARY_BYTES[key_bytes]
        return cls(min(lengths), vectors, slice_bytes, padded * sorts)


def way_to_select(
    selection: Selection, slices: Slices, processors: int, shared_bytes: int
) -> Holding | Sieving | None:
    """Chooses between holding whole slices and sieving them. None means counting digits."""
    holding = Holding.of(selection, slices.lengths)
    is_held = holding.slice_bytes <= shared_bytes
    if is_held and max(slices.lengths) < _LEAST_SIEVED_LENGTH:
        return holding
    sieving = Sieving.of(selection, slices, processors, shared_bytes)
    if not is_held:
        return sieving if selection.dtype.itemsize > 1 else None  # a byte is one digit
    # A block that holds few columns uses little of each sector that it loads.
    held = power_down(_USUAL_BLOCK_BYTES // holding.slice_bytes)
    return sieving if sieving and sieving.slices >= _WIDER * held * len(selection.q) else holding


class Selector:
    """The launches for pieces that hold whole slices between them. It keeps no array alive."""

    def __init__(self, gpu: Gpu, request: Request, pieces: Sequence[Placed], shape: Shape) -> None:
        self._gpu, self._request, self._shape = gpu, request, shape
        self._selection = selection = Selection.of(request)
        self._has_flags = not all(isinstance(o.formula, Quantile) for o in request.outputs)
        self._steps: _HoldingLaunch | SieveLaunches | _DigitLaunches | None = None
        self._sorter = Sorter(gpu, request, pieces, shape) if needs_sorting(request) else None
        if self._sorter:
            return
        skips_nan = selection.skips_nan.astype("i8").view("f8")
        wanted = np.stack([selection.q, selection.offsets, selection.empty, skips_nan], 1)
        self._wanted, method = gpu.upload(wanted), selection.method
        settings = gpu.address(self._wanted), len(selection.q), method.rule
        self._settings = struct.pack("=4q2d", prod(shape), *settings, method.fewer, method.back)
        if request.groups:
            request, pieces = unfolded(request), [*backend.unfolded_pieces(request, pieces)]
        if tables := backend.tabulate(request, pieces, shape):
            program, rows = _only_table(tables)
            rows, slices = with_places_among_keys(request, rows)
            way = way_to_select(selection, slices, gpu.processors, gpu.shared_bytes)
            if isinstance(way, Holding):
                self._steps = _HoldingLaunch(gpu, program, rows, way, prod(shape))
            elif way:
                self._steps = SieveLaunches(gpu, program, rows, way, prod(shape))
            else:
                self._steps = _DigitLaunches(gpu, request, pieces, shape)
        gpu.synchronize()  # a later run may be on another stream than the uploads

    def moved(self, relocation: Relocation) -> "Selector":
        selector = copy(self)
        selector._steps = self._steps and self._steps.moved(relocation)
        selector._sorter = self._sorter and self._sorter.moved(relocation)
        return selector

    def results(self, shifts: Sequence[int] = ()) -> list[Array]:
        """Runs the launches. `shifts` has the bytes to add to each array's address."""
        if self._sorter:
            return self._sorter.results()
        gpu, request, shape = self._gpu, self._request, self._shape
        count = len(self._selection.q)
        if self._steps is None or self._steps.has_gaps:
            quantiles, empties = map(gpu.upload, outputs_of_nothing(request, shape))
        else:
            quantiles = gpu.empty((count, *shape), self._selection.result)
            empties = gpu.empty((2, *shape), bool) if self._has_flags else None
        if self._steps:
            targets = gpu.address(quantiles), 0 if empties is None else gpu.address(empties)
            moves = [shifts[part.array] if shifts else 0 for part in request.parts]
            self._steps.run(struct.pack("=2q", *targets) + self._settings, [*moves, 0, 0])
        return in_order_of_outputs(request, quantiles, empties)


def select_whole(gpu: Gpu, request: Request, arrays: Sequence[Array]) -> list[Array]:
    if needs_sorting(request):
        whole = backend.placed(gpu, [Piece(tuple(arrays), (0,) * request.ndim)])
        return Sorter(gpu, request, whole, request.output_shape(arrays[0].shape)).results()
    addresses, kinds = backend.addresses_and_kinds(gpu, arrays)
    return _for_whole(gpu, request, *kinds).results([at & -16 for at in addresses])


@lru_cache(maxsize=256)
def _for_whole(gpu: Gpu, request: Request, *kinds: Kind) -> Selector:
    return Selector(gpu, request, [(kinds, (0,) * request.ndim)], request.output_shape(kinds[0][1]))


def _only_table(tables: Sequence[tuple[Program, _Rows]]) -> tuple[Program, _Rows]:
    if len(tables) > 1:
        raise TypeError(
            f"Chunks have the dtypes {tables[0][0].stored} and {tables[1][0].stored}, and a GPU "
            "selects from one at a time. Convert them to one dtype with .astype()."
        )
    return tables[0]


def with_places_among_keys(request: Request, rows: _Rows) -> tuple[_Rows, Slices]:
    """Makes each element's index its place among its slice's keys. Also describes the slices."""
    lengths: Counter[int] = Counter()
    raws: dict[RawLayout, tuple[RawLayout, int]] = {}
    placed = []
    for raw, (*addresses, _, place) in rows:
        if raw not in raws:
            strides, length = [0] * request.ndim, 1
            for axis in memory_order(raw.shape, raw.strides[0]):
                if axis in request.axes:
                    strides[axis], length = length, length * raw.shape[axis]
            streams = *raw.strides[:-2], tuple(strides), raw.strides[-1]
            raws[raw] = raw._replace(strides=streams), length
        placed.append((raws[raw][0], (*addresses, lengths[place], place)))
        lengths[place] += raws[raw][1]
    layout = largest_of(simplify([*raws], request.axes))
    columns = layout.inner.extent if layout.across else 1
    return placed, Slices([*lengths.values()], layout.outputs * len(lengths), columns)


class _HoldingLaunch:
    def __init__(self, gpu: Gpu, program: Program, rows: _Rows, holding: Holding, outputs: int):
        layouts, kinds, origins, firsts = by_layout(rows, program)
        self.has_gaps = sum(layouts[kind].outputs for kind in firsts) < outputs

        room = min(_USUAL_BLOCK_BYTES, gpu.shared_bytes) // holding.slice_bytes
        slices = power_down(min(room, THREADS, 2 * max(layout.outputs for layout in layouts) - 1))
        config = config_for_slices(layouts, program.sizes, slices)
        table = build_table(config, layouts, kinds, origins)
        lanes = min(THREADS // slices, WARP, power_down(holding.vectors // 4))
        if holding.sorted_keys:
            lanes = ceil_div(16 * holding.vectors, _LANE_BYTES)
        ranking = lanes, holding.sorted_keys // lanes
        self._kernel = gpu.kernel(select_source(program, config.variant, len(rows) > 1, *ranking))
        self._size = (table.blocks, 1, 1), config.block, slices * holding.slice_bytes
        self._kernel.blocks_per_processor(THREADS, self._size[2])
        self._table = LocatedTable(gpu, config, table, 1)
        lengths = holding.shortest, holding.vectors, holding.vectors | 1
        self._rest = program.numbers + struct.pack("=3q", *lengths)

    def moved(self, relocation: Relocation) -> "_HoldingLaunch":
        steps = copy(self)
        steps._table = self._table.moved(relocation)
        return steps

    def run(self, quantiles: bytes, moves: Sequence[int]) -> None:
        self._kernel.launch(*self._size, quantiles + self._table.arguments(moves) + self._rest)


class _DigitLaunches:
    has_gaps = False

    def __init__(self, gpu: Gpu, request: Request, pieces: Sequence[Placed], shape: Shape) -> None:
        selection = Selection.of(request)
        self._gpu, self._slices, self._targets = gpu, prod(shape), 2 * len(selection.q)
        self._narrow, self._passes = gpu.kernel(narrow_source(request)), []
        for digits in passes_of(selection):
            tables = backend.tabulate(counting(request, digits), pieces, (*shape, digits.size))
            self._passes.append(
                (digits, *prepare(gpu, *_only_table(tables), self._slices * digits.size))
            )

    def moved(self, relocation: Relocation) -> "_DigitLaunches":
        steps = copy(self)
        steps._passes = [
            (digits, *launch.moved(origin, relocation)) for digits, launch, origin in self._passes
        ]
        return steps

    def run(self, quantiles: bytes, moves: Sequence[int]) -> None:
        gpu, slices = self._gpu, self._slices
        records = gpu.empty((slices * (3 * self._targets + 2),), np.uint64)
        for digits, launch, origin in self._passes:
            counts = gpu.zeros((slices, digits.size), np.uint64)
            addresses = gpu.address(records), gpu.address(counts)
            starts = [*map(int.__add__, origin, moves)]
            launch.run(KernelSink(addresses[1:], Writes.PARTIAL), starts, addresses[0])
            step = struct.pack("=3q", digits.width, digits.number == 0, digits.shift == 0)
            arguments = struct.pack("=2q", *addresses) + quantiles + step
            self._narrow.launch(
                (slices, 1, 1), (min(WARP * self._targets, THREADS), 1, 1), 0, arguments
            )
