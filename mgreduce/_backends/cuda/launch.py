"""Prepares and queues the launches that reduce a table of chunks into a sink."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.layout import Layout, View, simplify
from mgreduce._backends.cuda.plan import MOST_SHARED_BYTES, Plan, choose_plan, choose_splits
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.scatter import LOCKS, Tally, finder_of, plan_scatter
from mgreduce._backends.cuda.source import Program, kernel_source
from mgreduce._backends.cuda.table import Table, build_table
from mgreduce._core.request import Array, Shape


class Writes(IntEnum):
    """As in sink.cuh."""

    RESULTS = 0
    PARTIAL = 1
    MERGED_PARTIAL = 2


class Sink(NamedTuple):
    addresses: Sequence[int]  # one for each output, or a partial's alone
    writes: Writes


def by_layout(
    chunks: Sequence[tuple[View, Shape]], axes: tuple[int, ...]
) -> tuple[Sequence[Layout], np.ndarray, np.ndarray, np.ndarray]:
    """The layouts, each chunk's number among them, its origin, and each place's first number."""
    views: dict[View, int] = {}
    kinds = np.array([views.setdefault(view, len(views)) for view, _ in chunks])
    origins = np.array([origin for _, origin in chunks], np.int64)
    first_kinds = kinds[np.unique(origins[:, -1], return_index=True)[1]]
    return simplify([*views], axes), kinds, origins, first_kinds


class Geometry:
    """The plan and the table for some chunks, whose sink is `outputs` dense elements."""

    def __init__(
        self,
        program: Program,
        chunks: Sequence[tuple[View, Shape]],
        outputs: int,
        processors: int,
        shared_bytes: int = MOST_SHARED_BYTES,
    ) -> None:
        self.layouts, kinds, origins, first_kinds = by_layout(chunks, program.reduced_axes)
        facts = self.layouts, len(first_kinds), program.sizes, processors
        self.tally: Tally | None = None
        covered = sum(self.layouts[kind].outputs for kind in first_kinds)
        self._elements = int(np.array([layout.size for layout in self.layouts])[kinds].sum())
        if labels := program.stored and program.request.labels:
            self.plan, self.tally = plan_scatter(
                *facts, program.request, self._elements // covered, shared_bytes
            )
            covered *= labels.size
        else:
            self.plan = choose_plan(*facts)
        self.table = build_table(self.plan, self.layouts, kinds, origins)
        self.has_gaps = covered < outputs
        self._program, self._outputs = program, outputs

    @property
    def shared_bytes(self) -> int:
        state = self._program.sizes.state
        return self.tally.shared_bytes if self.tally else self.plan.shared_bytes(state)

    def partials(self, splits: int) -> int:
        """How many the splits write between them."""
        read = self._elements * sum(self._program.sizes.operands)
        return self.tally.partials(splits, read, self._outputs) if self.tally else splits

    def splits(self, resident_blocks: int) -> int:
        if self._program.stored is None:
            return 1
        sizes, table = self._program.sizes, self.table
        if self.tally:
            return self.tally.splits(self.plan, table.blocks, table.steps, resident_blocks)
        return choose_splits(
            table.blocks,
            table.steps,
            resident_blocks,
            self._elements * sizes.operands[0],
            self._outputs,
            sizes.state,
        )


class Launch:
    """One kernel launch, less its sink's addresses."""

    def __init__(
        self, gpu: Gpu, program: Program, chunks: Sequence[tuple[View, Shape]], outputs: int
    ) -> None:
        request, single = program.request, len(chunks) == 1
        geometry = Geometry(program, chunks, outputs, gpu.processors, gpu.shared_bytes)
        plan, table, tally = geometry.plan, geometry.table, geometry.tally

        self._gpu, self._request, self._outputs = gpu, request, outputs
        self._kernel = gpu.kernel(kernel_source(program, plan.variant, not single, tally))
        self._block, self._shared_bytes = plan.block, geometry.shared_bytes
        resident = self._kernel.blocks_per_processor(prod(plan.block), self._shared_bytes)
        self.splits = geometry.splits(resident * gpu.processors)
        self.grid = (table.blocks, self.splits, 1)
        self._partials = geometry.partials(self.splits)
        self._has_gaps = geometry.has_gaps or bool(tally and tally.adds_to_partials(self.splits))
        movable = len(chunks[0][1])
        held, self._shifts, words = located_table(gpu, plan, table, self.splits, movable)
        self._held = [held]  # what the arguments hold the addresses of
        self._fixed, self._finder_table, self._last = words + program.numbers, b"", b""
        if tally:
            self._prepare_labels(tally, program.group_stride)
        self._pack = struct.Struct(f"={len(request.outputs) + 2 + movable}q").pack
        self._formulas = b"".join(output.formula.parameters for output in request.outputs)
        self._padding = [0] * (len(request.outputs) - 1)

    def _prepare_labels(self, tally: Tally, stride: int) -> None:
        finder, gpu = finder_of(tally.labels), self._gpu
        if finder.table is not None:
            self._finder_table = struct.pack("=q", self._address_of(gpu.upload(finder.table)))
        locks = self._address_of(_locks(gpu)) if tally.hashed else 0
        self._last = finder.parameters + tally.parameters(stride, self._partials, locks)
        gpu.synchronize()  # a later run may be on another stream

    def _address_of(self, array: Array) -> int:
        self._held.append(array)
        return self._gpu.address(array)

    def run(self, sink: Sink, origin: Sequence[int], prefixes: int = 0) -> None:
        """`origin` holds the start of each stream. A partial in the sink must be set already.

        `prefixes` is the address of those for digits, if the request doesn't hold them.
        """
        if self._partials == 1 and not (self._has_gaps and sink.writes == Writes.RESULTS):
            self._queue(sink, origin, prefixes)
            return
        partials = self.run_to_partials(origin, prefixes)
        state_bytes = self._request.state.itemsize
        strides = ((self._outputs * state_bytes, state_bytes), (0, 0), (0, 1))
        view = View((self._partials, self._outputs), strides, (0,))
        merge = single_launch(self._gpu, Program(self._request, None), view, self._outputs)
        merge.run(sink, (self._gpu.address(partials), 0, 0))

    def run_to_partials(self, origin: Sequence[int], prefixes: int = 0) -> Array:
        """One launch, which leaves partials that have yet to be merged."""
        allocate = self._gpu.zeros if self._has_gaps else self._gpu.empty
        partials = allocate((self._partials, self._outputs, self._request.state_words), np.uint64)
        self._queue(Sink([self._gpu.address(partials)], Writes.PARTIAL), origin, prefixes)
        return partials

    def _queue(self, sink: Sink, origin: Sequence[int], prefixes: int) -> None:
        addresses, writes = sink
        if writes:
            addresses = [*addresses, *self._padding]
        starts = map(int.__add__, origin, self._shifts)
        movable = self._pack(*addresses, writes, self._outputs, *starts)
        table = (
            struct.pack("=q", prefixes) if prefixes and self._finder_table else self._finder_table
        )
        arguments = self._formulas + movable + self._fixed + table + self._last
        self._kernel.launch(self.grid, self._block, self._shared_bytes, arguments)


def located_table(
    gpu: Gpu, plan: Plan, table: Table, splits: int, streams: int
) -> tuple[Array, list[int], bytes]:
    """What must stay on the GPU, and the arguments: each stream's start, and the words after."""
    places, held = table.split(splits, plan.lanes), None
    words = np.concatenate([table.chunks.ravel(), places.ravel()])
    if len(table.chunks) > 1:
        address = gpu.address(held := gpu.upload(words))
        words = np.array(
            [*[0] * streams, address, address + table.chunks.nbytes, len(places)], "i8"
        )
    rest = np.append(words[streams:], plan.pitch.bit_length() - 1)
    return held, words[:streams].tolist(), rest.tobytes()


@cache
def _locks(gpu: Gpu) -> Array:
    """Every launch leaves them free, so all can share them."""
    return gpu.zeros((LOCKS,), np.uint32)


@lru_cache(maxsize=4096)
def single_launch(gpu: Gpu, program: Program, view: View, outputs: int) -> Launch:
    return Launch(gpu, program, [(view, (0,) * len(view.strides))], outputs)


def prepare(
    gpu: Gpu, program: Program, chunks: Sequence[tuple[View, Shape]], outputs: int
) -> tuple[Launch, Shape]:
    """The launch for chunks given as (view, origin), and the origin to run it with."""
    if len(chunks) == 1:
        view, origin = chunks[0]
        return single_launch(gpu, program, view, outputs), origin
    return Launch(gpu, program, chunks, outputs), (0,) * len(chunks[0][1])
