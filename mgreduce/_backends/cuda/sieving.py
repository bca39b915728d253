"""Sizes and queues the kernels of sieve.cuh, which find quantiles of long slices in one read."""

import struct
from collections.abc import Sequence
from copy import copy
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.order import Selection
from mgreduce._backends.cuda.config import MOST_SPLITS, THREADS, ceil_div, power_up
from mgreduce._backends.cuda.launch import LocatedTable, by_layout
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.source import Program, sieve_sources
from mgreduce._backends.cuda.table import build_table
from mgreduce._backends.cuda.variants import config_for_slices
from mgreduce._backends.layout import RawLayout
from mgreduce._core.request import Shape

# A bracket reaches so many standard deviations each way. About one sample in a million misleads.
_DEVIATIONS = 5.0
_BRACKET_BYTES, _RECORD_WORDS, _ROUND_BITS = 112, 29 + 4096, 11  # as in sieve.cuh
_MOST_BRACKETS = 8  # of a slice. Each takes registers, and instructions for every key
_MOST_SCRATCH_SHARE = 1 / 8  # of the input
_STAGED_BYTES = 48 << 10  # of keys, which a block collects before it writes them out
_PATCH_ELEMENTS = 16, 32  # along rows, and across columns
_ROUND_KEYS = 16 * THREADS  # that a block loads at once
_SAMPLE = 2
_BLOCK_DEVIATIONS, _MARGIN, _BLOCK_ROW, _SPLIT_ROW, _SHARE, _CACHED, _BLOCKS, _COLUMNS = 3.5, 4, 32, 128, 15 / 16, 0, 3, 4


class Slices(NamedTuple):
    lengths: Sequence[int]  # one for each box of the output
    total: int
    columns: int  # how many lie side by side in memory


class Sieving(NamedTuple):
    """The sizes of samples and brackets."""

    slices: int  # of a block
    stride: float  # so many elements give one key of the sample
    room: int  # in shared memory, for each bracket
    capacity: int  # in global memory, for each bracket. It is 0 if a block takes whole slices
    key_bytes: int
    rounds: int  # that it takes to find a rank in global memory

    @classmethod
    def of(
        cls, selection: Selection, data: Slices, processors: int, shared_bytes: int
    ) -> "Sieving | None":
        """Returns None if the brackets would take too much memory."""
        itemsize, count, length = selection.dtype.itemsize, len(selection.q), max(*data.lengths, 1)
        key_bytes, widest = max(itemsize, 4), min(power_up(data.columns), _BLOCK_ROW // itemsize, 32)
        room = 256
        while _most_inside(length, room * _SHARE, _BLOCK_DEVIATIONS, _MARGIN) > room:
            room += room // 256 * 4
        slices = widest
        while slices * (room * key_bytes + _BRACKET_BYTES) > shared_bytes:
            slices //= 2
        if slices and widest <= 2 * slices and data.total * count >= slices * processors:
            return cls(slices, length / (room * _SHARE), room, 0, key_bytes, 0)
        sample = ceil(_SAMPLE * length ** (2 / 3))
        capacity = max(_most_inside(length, sample, _DEVIATIONS, _DEVIATIONS), sample * 9 // 8)
        scratch = count * (capacity * key_bytes + 8 * _RECORD_WORDS)
        if count > _MOST_BRACKETS or scratch > _MOST_SCRATCH_SHARE * length * itemsize:
            return None
        widest = min(power_up(data.columns), _SPLIT_ROW // itemsize, 32)
        room = (_STAGED_BYTES // (widest * count) - _BRACKET_BYTES) // 16 * 16 // key_bytes
        rounds = ceil_div(8 * itemsize, _ROUND_BITS)
        return cls(widest, length / sample, room, capacity, key_bytes, rounds)

    @property
    def launches(self) -> int:
        return 2 + 2 * self.rounds if self.capacity else 1


def _most_inside(length: int, sample: float, deviations: float, margin: float) -> int:
    """How many keys a bracket holds, whatever their values, unless the sample misleads."""
    gaps = deviations * (sqrt(sample) + 2 * deviations / 3) + 1
    return ceil((gaps + margin * sqrt(gaps)) * length / sample)


class BySample:
    """The launches for rows of a table that hold whole slices between them."""

    def __init__(
        self,
        gpu: Gpu,
        program: Program,
        rows: Sequence[tuple[RawLayout, Shape]],
        sieving: Sieving,
        outputs: int,
    ) -> None:
        slices, stride, room, capacity, key_bytes, rounds = sieving
        layouts, kinds, origins, firsts = by_layout(rows, program)
        self.has_gaps = sum(layouts[kind].outputs for kind in firsts) < outputs
        count = len(Selection.of(program.request).q)
        brackets = count if capacity else 1

        elements = _PATCH_ELEMENTS[layouts[0].across]
        full = config_for_slices(layouts, program.sizes, slices, max(_COLUMNS // brackets, 1), elements)
        full = full._replace(variant=full.variant._replace(takes_turns=True))
        if _CACHED:
            full = full._replace(variant=full.variant._replace(tile=full.variant.tile._replace(reuses=('cached',))))
        single = full._replace(variant=full.variant._replace(depth=1), pitch=1)
        tiles, table = (build_table(each, layouts, kinds, origins) for each in (single, full))
        self._tables = [LocatedTable(gpu, single, tiles, 1), LocatedTable(gpu, full, table, 1)]
        stride /= full.variant.reduced_width
        self._gpu, self._rest = gpu, program.numbers + struct.pack("=d", stride)
        self._settings = struct.pack("=3qd", capacity, slices, room, _DEVIATIONS if capacity else _BLOCK_DEVIATIONS)
        self._records = table.blocks * slices * count if capacity else 0
        self._key_bytes = self._records * capacity * key_bytes

        sources = sieve_sources(program, full.variant, len(rows) > 1, count if capacity else 0)
        sources = [s.replace('(256, 3)', f'(256, {_BLOCKS})') for s in sources]
        kernels, blocks = [*map(gpu.kernel, sources)], table.blocks
        held = slices * (room * key_bytes + _BRACKET_BYTES)
        resident = kernels[len(kernels) // 2].blocks_per_processor(THREADS, held * brackets)
        resident *= gpu.processors
        self._block = full.block
        # Each launch has a kernel, a grid, shared bytes, the tables that it reads, and its flags.
        self._launches = [(kernels[0], (blocks * count, 1, 1), held, slice(2), b"")]
        if not capacity:
            return
        self._launches.clear()
        narrowing = max(min(2 * gpu.processors // self._records, capacity // _ROUND_KEYS), 1)
        # Blocks come in whole waves, and so many that their keys mostly fit in shared memory.
        waves = ceil_div(ceil_div(capacity, room) * blocks, resident)
        for is_whole, steps in enumerate([ceil(tiles.steps / stride), table.steps]):
            splits = min(max(waves**is_whole * resident // blocks, 1), steps, MOST_SPLITS)
            shared, read = held * brackets**is_whole, slice(is_whole, is_whole + 1)
            self._launches.append((kernels[is_whole], (blocks, splits, 1), shared, read, b""))
            for number in range(rounds):
                flags = struct.pack("=3q", is_whole, number == 0, number == rounds - 1)
                grid = self._records, narrowing, 1
                self._launches.append((kernels[2], grid, 8 << _ROUND_BITS, slice(1, 2), flags))

    def moved(self, relocation: Relocation) -> "BySample":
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
            kernel.launch(
                grid, self._block, shared_bytes, b"".join([common, *readers[read], flags])
            )
