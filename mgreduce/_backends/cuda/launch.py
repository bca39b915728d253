"""Prepares and queues the launches that reduce a table of chunks into a sink."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from copy import copy
from enum import IntEnum
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda import sizing
from mgreduce._backends.cuda.config import MOST_SHARED_BYTES, MOST_SPLITS, THREADS, Config
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import TICKETS, Gpu
from mgreduce._backends.cuda.scatter import LOCKS, Tally, configure_scatter
from mgreduce._backends.cuda.sizing import Workload, cheapest, least_splits, splits_can_meet
from mgreduce._backends.cuda.source import Program, kernel_source
from mgreduce._backends.cuda.table import Table, build_table
from mgreduce._backends.cuda.variants import (
    config_for_map,
    config_in_place,
    configs_for,
    general_configs,
    in_place_shared_bytes,
)
from mgreduce._backends.layout import Layout, RawLayout, largest_of, simplify
from mgreduce._backends.templates import expression_bytes, packed
from mgreduce._core.request import Array, Output, Request, Shape
from mgreduce._core.twins import ValueOf

_COUNTS = (Output(ValueOf(), (0,), np.dtype(np.int64)),)


class Writes(IntEnum):
    """What a launch leaves in its sink, as in sink.cuh."""

    RESULTS = 0
    PARTIAL = 1
    MERGED_PARTIAL = 2


class KernelSink(NamedTuple):
    addresses: Sequence[int]  # one for each output, or a partial's alone
    writes: Writes


class Ending(NamedTuple):
    """What a launch leaves to be done."""

    partials: int
    has_gaps: bool  # whether it may skip some outputs, so that its partials must be zeroed
    splits_meet: bool  # whether its last split merges the partials
    partial_is_result: bool

    def takes_a_merge(self, writes: Writes) -> bool:
        """Whether a second launch has to merge or finalize the partials."""
        needs_finalizing = self.has_gaps and writes == Writes.RESULTS
        return needs_finalizing or (self.partials > 1 and not self.splits_meet)

    def writes_partial_as(self, writes: Writes) -> bool:
        """Whether its one partial can stand for the results, which saves that second launch."""
        return self.partial_is_result and writes == Writes.RESULTS


def by_layout(
    chunks: Sequence[tuple[RawLayout, Shape]], program: Program
) -> tuple[Sequence[Layout], np.ndarray, np.ndarray, np.ndarray]:
    """Returns the layouts, each chunk's layout number and origin, and each place's layout number.

    A place is a box of the output. Its layout is that of the first chunk that feeds it.
    """
    raws: dict[RawLayout, int] = {}
    kinds = np.array([raws.setdefault(raw, len(raws)) for raw, _ in chunks])
    origins = np.array([origin for _, origin in chunks], np.int64)
    first_kinds = kinds[np.unique(origins[:, -1], return_index=True)[1]]
    return simplify([*raws], program.reduced_axes, program.leader), kinds, origins, first_kinds


class Geometry:
    """Chooses a kernel and a launch size for chunks that feed `outputs` dense elements."""

    def __init__(
        self,
        program: Program,
        chunks: Sequence[tuple[RawLayout, Shape]],
        outputs: int,
        processors: int,
        shared_bytes: int = MOST_SHARED_BYTES,
    ) -> None:
        layouts, self._kinds, self._origins, first_kinds = by_layout(chunks, program)
        self._program, self._outputs, self._processors = program, outputs, processors
        self._is_single, sizes = len(chunks) == 1, program.sizes
        covered = sum(layouts[kind].outputs for kind in first_kinds)
        self._elements = int(np.array([layout.size for layout in layouts])[self._kinds].sum())
        largest = largest_of(layouts)
        each_place = self._elements * largest.outputs / (covered * max(largest.size, 1))
        work = Workload(largest, sizes, len(first_kinds), each_place)

        self.tally: Tally | None = None
        if labels := program.stored and program.request.labels:
            facts = work, processors, program.request, shared_bytes
            self.layouts, config, self.tally = configure_scatter(layouts, *facts)
            self._configs, covered = [config], covered * labels.size
        elif program.request.maps:
            self.layouts, config = config_for_map(layouts, sizes, work.is_small)
            self._configs, covered = [config], outputs  # other launches write the rest
        elif in_place := self._config_in_place(layouts):
            self.layouts, self._configs = layouts, [in_place]
        elif work.is_small:
            self.layouts, self._configs = general_configs(layouts, sizes)
        else:
            self.layouts, self._configs = configs_for(layouts, sizes, program.is_whole)
        self._work = work._replace(layout=largest_of(self.layouts))
        self._has_gaps = covered < outputs
        self.subtotals = bool(sizes.subtotal_length) and not self.tally

    def _config_in_place(self, layouts: Sequence[Layout]) -> Config | None:
        """Here the states count towards the size of the work, since they outweigh the values."""
        program = self._program
        is_small = self._outputs * program.request.state_words <= sizing.SMALL_ELEMENTS
        if is_small or not program.is_in_place:
            return None
        return config_in_place(layouts, program.sizes)

    def source(self) -> str:
        variant, is_table = self._configs[0].variant, not self._is_single
        return kernel_source(self._program, variant, is_table, self.tally, self.subtotals)

    def shared_bytes(self, config: Config) -> int:
        state_bytes = self._work.sizes.state
        if self._program.is_in_place and config.variant.adds_once:
            return in_place_shared_bytes(state_bytes)
        return self.tally.shared_bytes if self.tally else config.shared_bytes(state_bytes)

    def sized(self, blocks_per_processor: Callable[[int, int], int]) -> tuple[Config, Table, int]:
        """Returns the config, table and splits. The function takes threads and shared bytes."""
        config, work, processors = self._configs[-1], self._work, self._processors
        blocks_each = blocks_per_processor(THREADS, self.shared_bytes(config))
        if self.tally:
            table = build_table(config, self.layouts, self._kinds, self._origins)
            splits = self.tally.splits(config, table.blocks, table.steps, processors * blocks_each)
            return config, table, splits
        may_split = self._program.stored is not None
        config, splits = cheapest(self._configs, work, processors, blocks_each, may_split)
        table = build_table(config, self.layouts, self._kinds, self._origins)
        if self.subtotals:
            # The workload is an average, and the table knows the longest slices.
            needed = least_splits(config, work.sizes, table.steps)
            self.subtotals = needed <= MOST_SPLITS
            splits = max(splits, min(needed, MOST_SPLITS))
        return config, table, splits

    def ending(self, config: Config, table: Table, splits: int) -> Ending:
        tally, sizes = self.tally, self._work.sizes
        has_gaps = self._has_gaps or bool(tally and tally.adds_to_partials(splits))
        meet = not tally and table.blocks <= TICKETS and splits_can_meet(config, sizes, splits)
        read = self._elements * sum(self._configs[0].variant.tile.loaded(sizes.operands))
        partials = tally.partials(splits, read, self._outputs) if tally else splits
        # Where blocks add their counts to one partial, its bytes are those of an int64 result.
        is_one_count = bool(tally and tally.only_counts) and partials == 1
        is_result = is_one_count and self._program.request.outputs == _COUNTS
        return Ending(partials, has_gaps, meet, is_result)


class Launch:
    """One kernel launch, with all its arguments but the addresses that it writes to."""

    def __init__(
        self, gpu: Gpu, program: Program, chunks: Sequence[tuple[RawLayout, Shape]], outputs: int
    ) -> None:
        self._gpu, self._request, self._outputs = gpu, (request := program.request), outputs
        geometry = Geometry(program, chunks, outputs, gpu.processors, gpu.shared_bytes)
        config, table, splits = geometry.sized(gpu.kernel(geometry.source()).blocks_per_processor)
        self._kernel, tally = gpu.kernel(geometry.source()), geometry.tally
        self.grid, self._block = (table.blocks, splits, 1), config.block
        self._shared_bytes = geometry.shared_bytes(config)
        self._ending = geometry.ending(config, table, splits)
        self._no_meeting, self._meeting_words = b"" if tally else bytes(16), 0
        if self._ending.splits_meet:
            states = table.blocks * splits * config.teams * config.variant.states
            self._meeting_words = states * request.state_words
        movable = len(chunks[0][1])
        self._table = LocatedTable(gpu, config, table, splits)
        self._held: list[Array] = []  # what the arguments hold the addresses of
        self._numbers, self._finder_table, self._last = program.numbers, b"", b""
        if tally:
            self._prepare_labels(tally, program.group_stride)
        self._pack = struct.Struct(f"={len(request.outputs) + 2 + movable}q").pack
        self._formulas = b"".join(output.formula.parameters for output in request.outputs)
        self._padding = [0] * (len(request.outputs) - 1)

    def moved(self, origin: Shape, relocation: Relocation) -> tuple[Launch, Shape]:
        """The launch and the origin that read the operands at their new addresses."""
        if self._table.is_single:
            return self, relocation.of_streams(origin)
        launch = copy(self)
        launch._table = self._table.moved(relocation)
        return launch, origin

    def renumbered(self, request: Request) -> Launch:
        """The launch for a request that differs only in its numbers."""
        launch = copy(self)
        launch._numbers = expression_bytes(request)
        return launch

    def _prepare_labels(self, tally: Tally, stride: int) -> None:
        finder, gpu = tally.finder, self._gpu
        if finder.table is not None:
            self._finder_table = struct.pack("=q", self._address_of(gpu.upload(finder.table)))
        locks = self._address_of(_locks(gpu)) if tally.hashed else 0
        self._last = finder.parameters + tally.parameters(stride, self._ending.partials, locks)
        gpu.synchronize()  # a later run may be on another stream

    def _address_of(self, array: Array) -> int:
        self._held.append(array)
        return self._gpu.address(array)

    def run(self, sink: KernelSink, origin: Sequence[int], prefixes: int = 0) -> None:
        """`origin` holds the start of each stream. A partial in the sink must be set already.

        In a quantile pass, `prefixes` is the address of the known leading bits, unless the request
        holds them.
        """
        if not self._ending.takes_a_merge(sink.writes):
            if not self._meeting_words:
                return self._queue(sink, origin, prefixes)
            states = self._gpu.empty((self._meeting_words,), np.uint64)
            meeting = struct.pack("=2q", self._gpu.address(states), self._gpu.tickets())
            return self._queue(sink, origin, prefixes, meeting)
        if self._ending.writes_partial_as(sink.writes):
            self._gpu.clear(sink.addresses[0], 8 * self._outputs)
            return self._queue(KernelSink(sink.addresses, Writes.PARTIAL), origin, prefixes)
        partials = self._run_to_partials(origin, prefixes)
        state_bytes = self._request.state.itemsize
        strides = ((self._outputs * state_bytes, state_bytes), (0, 0), (0, 1))
        raw = RawLayout((len(partials), self._outputs), strides, (0,))
        merge = single_launch(self._gpu, Program(self._request, None), raw, self._outputs)
        merge.run(sink, (self._gpu.address(partials), 0, 0))

    def _run_to_partials(self, origin: Sequence[int], prefixes: int = 0) -> Array:
        """One launch, which leaves partials that have yet to be merged."""
        count, has_gaps, *_ = self._ending
        allocate = self._gpu.zeros if has_gaps else self._gpu.empty
        partials = allocate((count, self._outputs, self._request.state_words), np.uint64)
        self._queue(KernelSink([self._gpu.address(partials)], Writes.PARTIAL), origin, prefixes)
        return partials

    def _queue(
        self, sink: KernelSink, origin: Sequence[int], prefixes: int, meeting: bytes = b""
    ) -> None:
        addresses, writes = sink
        if writes:
            addresses = [*addresses, *self._padding]
        starts = map(int.__add__, origin, self._table.starts)
        movable = self._pack(*addresses, writes, self._outputs, *starts)
        table = packed([prefixes]) if prefixes and self._finder_table else self._finder_table
        first = meeting or self._no_meeting
        fixed = self._table.words + self._numbers
        arguments = first + self._formulas + movable + fixed + table + self._last
        self._kernel.launch(self.grid, self._block, self._shared_bytes, arguments)


class LocatedTable:
    """A table as a kernel's arguments: `starts` for each stream, and then `words`.

    One chunk lies in the arguments themselves. Several lie on the GPU, and count from `starts`.
    """

    def __init__(self, gpu: Gpu, config: Config, table: Table, splits: int) -> None:
        self._gpu, self._chunks, self._places = gpu, table.chunks, table.split(splits, config.lanes)
        self._pitch_bits, self.is_single = config.pitch.bit_length() - 1, len(table.chunks) == 1
        streams = len(config.variant.tile.accesses) + 2
        if self.is_single:
            self.starts: Shape = tuple(table.chunks[0, :streams].tolist())
            rest = [table.chunks[0, streams:], self._places[0], [self._pitch_bits]]
            self.words = np.concatenate(rest).tobytes()
        else:
            self.starts = (0,) * streams
            self._upload()

    def arguments(self, moves: Sequence[int]) -> bytes:
        """The table's bytes, with each stream's start moved on by its entry in `moves`."""
        return struct.pack(f"={len(moves)}q", *map(int.__add__, moves, self.starts)) + self.words

    def _upload(self) -> None:
        chunks, places = self._chunks, self._places
        self._held = self._gpu.upload(np.concatenate([chunks.ravel(), places.ravel()]))
        at = self._gpu.address(self._held)
        self.words = struct.pack("=4q", at, at + chunks.nbytes, len(places), self._pitch_bits)

    def moved(self, relocation: Relocation) -> LocatedTable:
        """A new table, which shares this one's memory if all chunks of each operand move alike."""
        table, bases = copy(self), self.starts[:-2]
        if self.is_single:
            table.starts = relocation.of_streams(self.starts)
            return table
        shifts = relocation.shifts_of(self._chunks[:, : len(bases)] + bases)
        if (shifts == shifts[0]).all():
            table.starts = (*(shifts[0] + bases).tolist(), 0, 0)
        else:
            table._chunks = self._chunks.copy()
            table._chunks[:, : len(bases)] += shifts
            table._upload()
        return table


@cache
def _locks(gpu: Gpu) -> Array:
    """The locks for hashed groups. Every launch leaves them free, so all can share them."""
    return gpu.zeros((LOCKS,), np.uint32)


@lru_cache(maxsize=4096)
def single_launch(gpu: Gpu, program: Program, raw: RawLayout, outputs: int) -> Launch:
    return Launch(gpu, program, [(raw, (0,) * len(raw.strides))], outputs)


def prepare(
    gpu: Gpu, program: Program, chunks: Sequence[tuple[RawLayout, Shape]], outputs: int
) -> tuple[Launch, Shape]:
    """Returns the launch for chunks given as (layout, origin), and the origin to run it with."""
    if len(chunks) == 1:
        raw, origin = chunks[0]
        return single_launch(gpu, program, raw, outputs), origin
    return Launch(gpu, program, chunks, outputs), (0,) * len(chunks[0][1])
