"""Prepares and queues the launches that reduce a table of chunks into a sink."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.layout import View, simplify
from mgreduce._backends.cuda.plan import choose_plan, choose_splits
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.source import Program, kernel_source
from mgreduce._backends.cuda.table import build_table
from mgreduce._core.request import Array, Shape


class Writes(IntEnum):
    """As in sink.cuh."""

    RESULTS = 0
    PARTIAL = 1
    MERGED_PARTIAL = 2


class Sink(NamedTuple):
    addresses: Sequence[int]  # one for each output, or a partial's alone
    writes: Writes


class Geometry:
    """The plan and the table for some chunks, whose sink is `outputs` dense elements."""

    def __init__(
        self, program: Program, chunks: Sequence[tuple[View, Shape]], outputs: int, processors: int
    ) -> None:
        views: dict[View, int] = {}
        kinds = np.array([views.setdefault(view, len(views)) for view, _ in chunks])
        origins = np.array([origin for _, origin in chunks], np.int64)
        self.layouts = simplify([*views], (0,) if program.stored is None else program.request.axes)
        first_kinds = kinds[np.unique(origins[:, -1], return_index=True)[1]]
        self.plan = choose_plan(self.layouts, len(first_kinds), program.sizes, processors)
        self.table = build_table(self.plan, self.layouts, kinds, origins)
        self.has_gaps = sum(self.layouts[kind].outputs for kind in first_kinds) < outputs
        self._elements = int(np.array([layout.size for layout in self.layouts])[kinds].sum())
        self._program, self._outputs = program, outputs

    def splits(self, resident_blocks: int) -> int:
        if self._program.stored is None:
            return 1
        sizes = self._program.sizes
        return choose_splits(
            self.table.blocks,
            self.table.steps,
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
        geometry = Geometry(program, chunks, outputs, gpu.processors)
        plan, table = geometry.plan, geometry.table

        self._gpu, self._request, self._outputs = gpu, request, outputs
        self._kernel = gpu.kernel(kernel_source(program, plan.variant, table=not single))
        self._block, self._shared_bytes = plan.block, plan.shared_bytes(program.sizes.state)
        resident = self._kernel.blocks_per_processor(prod(plan.block), self._shared_bytes)
        self.splits = geometry.splits(resident * gpu.processors)
        self.grid = (table.blocks, self.splits, 1)
        self._has_gaps = geometry.has_gaps

        split_places = table.split(self.splits, plan.lanes)
        words = np.concatenate([table.chunks.ravel(), split_places.ravel()])
        if not single:
            self._table = gpu.upload(words)
            address = gpu.address(self._table)
            words = np.array([address, address + table.chunks.nbytes, len(split_places)], np.int64)
        movable = len(chunks[0][1]) if single else 0
        self._shifts = words[:movable].tolist()
        self._fixed = np.append(words[movable:], plan.pitch.bit_length() - 1).tobytes()
        self._fixed += program.numbers
        self._pack = struct.Struct(f"={len(request.outputs) + 2 + movable}q").pack
        self._formulas = b"".join(output.formula.parameters for output in request.outputs)
        self._padding = [0] * (len(request.outputs) - 1)

    def run(self, sink: Sink, origin: Sequence[int] = ()) -> None:
        """`origin` holds the start of each stream of a single chunk."""
        if self.splits == 1:
            self._queue(sink, origin)
            return
        partials = self.run_to_partials(origin)
        state_bytes = self._request.state.itemsize
        strides = ((self._outputs * state_bytes, state_bytes), (0, 0), (0, 1))
        view = View((self.splits, self._outputs), strides, (0,))
        merge = single_launch(self._gpu, Program(self._request, None), view, self._outputs)
        merge.run(sink, (self._gpu.address(partials), 0, 0))

    def run_to_partials(self, origin: Sequence[int] = ()) -> Array:
        """One launch, which leaves a partial for each split."""
        allocate = self._gpu.zeros if self._has_gaps else self._gpu.empty
        partials = allocate((self.splits, self._outputs, self._request.state_words), np.uint64)
        self._queue(Sink([self._gpu.address(partials)], Writes.PARTIAL), origin)
        return partials

    def _queue(self, sink: Sink, origin: Sequence[int]) -> None:
        addresses, writes = sink
        if writes:
            addresses = [*addresses, *self._padding]
        starts = map(int.__add__, origin, self._shifts)
        movable = self._pack(*addresses, writes, self._outputs, *starts)
        arguments = self._formulas + movable + self._fixed
        self._kernel.launch(self.grid, self._block, self._shared_bytes, arguments)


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
    return Launch(gpu, program, chunks, outputs), ()
