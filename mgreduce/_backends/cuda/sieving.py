"""Sizes and queues the kernels of sieve.cuh, which find quantiles of long slices in one read.

A *bracket* is two keys of a random sample that should have a wanted rank between them. Either one
block takes a few whole slices, or many blocks share a slice and collect its keys in global memory.
"""

import struct
from collections.abc import Sequence
from copy import copy
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.order import Selection
from mgreduce._backends.cuda.config import (
    MOST_SPLITS,
    THREADS,
    WARP,
    ceil_div,
    power_down,
    power_up,
)
from mgreduce._backends.cuda.launch import LocatedTable, by_layout
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import Gpu, Kernel
from mgreduce._backends.cuda.source import Program, sieve_sources
from mgreduce._backends.cuda.table import build_table
from mgreduce._backends.cuda.tiles import VECTOR_BYTES
from mgreduce._backends.cuda.variants import config_for_slices
from mgreduce._backends.layout import RawLayout
from mgreduce._core.request import Shape

# How many standard deviations of a rank in the sample a bracket reaches each way. Where blocks
# share a slice, a miss costs several reads, and comes once in a million calls. Within one block a
# miss costs little, and on an H100 the narrower brackets are a quarter faster.
_DEVIATIONS, _DEVIATIONS_IN_BLOCK = 5.0, 3.5
_BRACKET_BYTES, _RECORD_WORDS, _ROUND_BITS = 192, 29 + 4096, 11  # as in sieve.cuh
_ROUND_KEYS = 16 * THREADS  # that a block loads at once
_MOST_BRACKETS = 8  # in one read. Each takes registers, and instructions for every key
_MOST_SCRATCH_SHARE = 1 / 8  # of the input
# Three such blocks leave an H100's processor enough cache for its loads: 420 µs against 650.
_USUAL_BLOCK_BYTES = 64 << 10
_STAGED_BYTES = 48 << 10  # of keys, which one of many blocks collects before it writes them out
_MOST_STAGED_BRACKETS = 96  # More would leave each too little room for its keys.
_SAMPLE_SHARE = 15 / 16  # of a bracket's room. A sample's size varies a little


class Slices(NamedTuple):
    lengths: Sequence[int]  # one for each box of the output
    total: int
    columns: int  # how many lie side by side in memory


class Sieving(NamedTuple):
    """The sizes of samples and brackets."""

    slices: int  # of a block
    stride: float  # so many elements give one key of the sample
    deviations: float
    room: int  # the keys that a block holds for each bracket
    capacity: int = 0  # the keys per bracket in global memory, or 0 if a block has whole slices

    @classmethod
    def of(
        cls, selection: Selection, data: Slices, processors: int, shared_bytes: int
    ) -> "Sieving | None":
        """Returns None if the brackets would take too much memory, or too many reads."""
        whole, split = cls.in_one_block(selection, data, shared_bytes), cls.split(selection, data)
        if not whole or data.total * len(selection.q) < whole.slices * processors:
            return split
        is_single, key_bytes = len(selection.q) == 1, selection.key_bytes
        if whole.slices * (whole.room * key_bytes + _BRACKET_BYTES) <= _USUAL_BLOCK_BYTES:
            return whole if is_single else split or whole
        # A larger block's one read takes about as long as three passes over digits.
        return split or (whole if is_single and selection.dtype.itemsize >= 4 else None)

    @classmethod
    def in_one_block(
        cls, selection: Selection, data: Slices, shared_bytes: int
    ) -> "Sieving | None":
        length, room, deviations = max(*data.lengths, 1), 256, _DEVIATIONS_IN_BLOCK
        while _most_inside(length, room * _SAMPLE_SHARE, deviations) > room:
            room += room // 256 * 4
        slice_bytes = room * selection.key_bytes + _BRACKET_BYTES
        widest = min(power_up(data.columns), WARP // 2)
        least = min(VECTOR_BYTES // selection.key_bytes, widest)
        # A block reads once for each q. With more of them than this, counting digits is faster.
        if least * slice_bytes > shared_bytes or len(selection.q) > selection.dtype.itemsize + 1:
            return None
        fitting = min(_USUAL_BLOCK_BYTES, shared_bytes) // slice_bytes
        slices = max(power_down(min(fitting, widest)), least)
        return cls(slices, length / (room * _SAMPLE_SHARE), deviations, room)

    @classmethod
    def split(cls, selection: Selection, data: Slices) -> "Sieving | None":
        """The sizes for slices that many blocks share. A sample is about half a bracket's size."""
        length, count, key_bytes = max(*data.lengths, 1), len(selection.q), selection.key_bytes
        sample = 2 * length ** (2 / 3)
        capacity = max(_most_inside(length, sample, _DEVIATIONS), ceil(sample / _SAMPLE_SHARE))
        scratch = count * (capacity * key_bytes + 8 * _RECORD_WORDS) / selection.dtype.itemsize
        if count > _MOST_BRACKETS or scratch > _MOST_SCRATCH_SHARE * length:
            return None
        slices = min(power_up(data.columns), WARP, power_down(_MOST_STAGED_BRACKETS // count))
        room = (_STAGED_BYTES // (slices * count) - _BRACKET_BYTES) // 16 * 16 // key_bytes
        return cls(slices, length / sample, _DEVIATIONS, room, capacity)

    def launches(self, selection: Selection) -> int:
        return 2 + 2 * _rounds(selection) if self.capacity else 1


def _most_inside(length: int, sample: float, deviations: float) -> int:
    """How many keys a bracket holds, whatever their values, unless the sample misleads."""
    gaps = deviations * (sqrt(sample) + 2 * deviations / 3) + 1
    # An overflow always costs several reads, so it gets the wider margin.
    return ceil((gaps + _DEVIATIONS * sqrt(gaps)) * length / sample)


def _rounds(selection: Selection) -> int:
    return ceil_div(8 * selection.dtype.itemsize, _ROUND_BITS)


class SieveLaunches:
    """The launches that sieve a table of chunks, which together hold whole slices."""

    def __init__(
        self,
        gpu: Gpu,
        program: Program,
        rows: Sequence[tuple[RawLayout, Shape]],
        sieving: Sieving,
        outputs: int,
    ) -> None:
        slices, stride, deviations, room, capacity = sieving
        layouts, kinds, origins, firsts = by_layout(rows, program)
        self.has_gaps = sum(layouts[kind].outputs for kind in firsts) < outputs
        selection = Selection.of(program.request)
        count, key_bytes, rounds = len(selection.q), selection.key_bytes, _rounds(selection)
        brackets = count if capacity else 1

        # Each bracket of each of a thread's columns has counts in its registers.
        limits = max(4 // brackets, 1), 32 if slices >= 8 else 16
        full = config_for_slices(layouts, program.sizes, slices, *limits)
        full = full._replace(variant=full.variant._replace(takes_turns=True))
        single = full._replace(variant=full.variant._replace(depth=1), pitch=1)
        tiles, table = (build_table(config, layouts, kinds, origins) for config in (single, full))
        self._tables = [LocatedTable(gpu, single, tiles, 1), LocatedTable(gpu, full, table, 1)]
        stride /= full.variant.reduced_width
        self._gpu, self._rest = gpu, program.numbers + struct.pack("=d", stride)
        self._settings = struct.pack("=3qd", capacity, slices, room, deviations)
        self._records = table.blocks * slices * count if capacity else 0
        self._key_bytes = self._records * capacity * key_bytes

        sources = sieve_sources(program, full.variant, len(rows) > 1, count if capacity else 0)
        kernels, blocks = [*map(gpu.kernel, sources)], table.blocks
        held = slices * (room * key_bytes + _BRACKET_BYTES)
        # Each launch has a kernel, a grid, shared bytes, the tables that it reads, and its flags.
        self._launches: list[tuple[Kernel, Shape, int, slice, bytes]] = []
        self._block = full.block
        if not capacity:
            kernels[0].blocks_per_processor(THREADS, held)
            self._launches.append((kernels[0], (blocks * count, 1, 1), held, slice(2), b""))
            return
        resident = kernels[1].blocks_per_processor(THREADS, held * count) * gpu.processors
        narrowing = max(min(2 * gpu.processors // self._records, capacity // _ROUND_KEYS), 1)
        # Blocks come in whole waves, and so many that their keys mostly fit in shared memory.
        waves = ceil_div(ceil_div(capacity, room) * blocks, resident)
        for is_whole, steps in enumerate([ceil(tiles.steps / stride), table.steps]):
            filling = (waves if is_whole else 1) * resident // blocks
            splits = min(max(filling, 1), steps, MOST_SPLITS)
            shared, read = held * (count if is_whole else 1), slice(is_whole, is_whole + 1)
            self._launches.append((kernels[is_whole], (blocks, splits, 1), shared, read, b""))
            for number in range(rounds):
                flags = struct.pack("=3q", is_whole, number == 0, number == rounds - 1)
                grid = self._records, narrowing, 1
                self._launches.append((kernels[2], grid, 8 << _ROUND_BITS, slice(1, 2), flags))

    def moved(self, relocation: Relocation) -> "SieveLaunches":
        steps = copy(self)
        steps._tables = [table.moved(relocation) for table in self._tables]
        return steps

    def run(self, quantiles: bytes, moves: Sequence[int]) -> None:
        gpu, scratch = self._gpu, bytes(16)
        if self._records:
            records = gpu.zeros((self._records * _RECORD_WORDS,), np.uint64)
            keys = gpu.empty((self._key_bytes,), np.uint8)
            scratch = struct.pack("=2q", gpu.address(records), gpu.address(keys))
        common = quantiles + scratch + self._settings
        readers = [table.arguments(moves) + self._rest for table in self._tables]
        for kernel, grid, shared_bytes, read, flags in self._launches:
            arguments = b"".join([common, *readers[read], flags])
            kernel.launch(grid, self._block, shared_bytes, arguments)
