"""Picks a launch's lanes and splits, by a pure model of its time.

A *meeting* is the merge of all splits by the last one to finish, in the same launch.
Times are in bytes that the GPU could have read meanwhile: 3 million are a microsecond on an H100.
"""

from collections.abc import Sequence
from math import ceil, hypot
from typing import NamedTuple

from mgreduce._backends.cuda.config import MOST_SPLITS, THREADS, Config, Sizes, ceil_div
from mgreduce._backends.layout import Layout

# Any kernel reads so few elements sooner than Python can queue the next.
SMALL_ELEMENTS = 1 << 20
MOST_BLOCK_PARTIALS = 1024  # of one output, which the host adds up in 0.15 ms
SCRATCH_SHARE = 0.01  # of the input, as promised

# These were fitted to 7,000 timings of 500 cases on an H100, each with several lanes and splits.
# The model's pick then took 1.1% longer than the best that was tried.
_INSTRUCTIONS_PER_BYTE = 20
_LOAD_WAIT, _INSTRUCTION_WAIT = 1.4e6, 6000  # of a thread that has its processor to itself
_THREAD_INSTRUCTIONS, _PATCH_INSTRUCTIONS = 175, 16
_VALUE_INSTRUCTIONS = 1.4  # and twice that for a narrow type, which is unpacked
_ADD_INSTRUCTIONS, _MERGE_INSTRUCTIONS = 0.05, 2.7  # for each byte of the state
# Bytes lost wherever the reading of neighbouring threads jumps, and wherever that of all does.
_JUMP_IN_WARP, _JUMP_IN_GRID = 7, 1e4
_UNEVEN_END = 0.03  # of a wave
_MEETING, _MEETING_STEP, _MEETING_STEP_PER_BYTE = 3e6, 2e5, 1.1e4
_SECOND_LAUNCH = 2e7  # 6 µs, with the merge that it makes


class Workload(NamedTuple):
    """A launch's work, in terms of its largest chunk."""

    layout: Layout
    sizes: Sizes
    places: int = 1  # boxes of the output
    chunks: float = 1  # for each place

    @property
    def slice_length(self) -> int:
        return round(self.layout.size // self.layout.outputs * self.chunks)

    @property
    def is_small(self) -> bool:
        return self.slice_length * self.layout.outputs * self.places <= SMALL_ELEMENTS


def cheapest(
    configs: Sequence[Config],
    work: Workload,
    processors: int,
    blocks_each: int,
    may_split: bool = True,
) -> tuple[Config, int]:
    """Returns the quickest config, and into how many ranges to split its reduced axes."""
    choices = [
        (config, splits)
        for config in configs
        for splits in (split_choices(config, work, processors * blocks_each) if may_split else [1])
    ]
    return min(choices, key=lambda way: launch_time(way[0], work, way[1], processors, blocks_each))


def split_choices(config: Config, work: Workload, resident_blocks: int) -> list[int]:
    layout, sizes, places, chunks = work
    steps, blocks = ceil(config.steps(layout) * chunks), places * config.blocks(layout)
    most = min(steps, int(work.slice_length * sizes.operands[0] * SCRATCH_SHARE / sizes.state))
    if layout.outputs * places == 1:
        most = min(most, MOST_BLOCK_PARTIALS)
    least = least_splits(config, sizes, steps)
    # A second wave would find none of the first one's neighbours in the cache any more.
    filling = [n * resident_blocks // blocks for n in ((1,) if sizes.is_stencil else (1, 2, 4, 8))]
    return sorted({min(max(min(count, most), least), MOST_SPLITS) for count in (1, 2, 3, *filling)})


def least_splits(config: Config, sizes: Sizes, steps: int) -> int:
    """The fewest splits with which no thread meets more values than a subtotal takes."""
    if not sizes.subtotal_length:
        return 1
    return ceil_div(steps, sizes.subtotal_length // config.variant.values_per_state) or 1


def splits_can_meet(config: Config, sizes: Sizes, splits: int) -> bool:
    """Whether the last split to finish merges them all sooner than a second launch would."""
    return splits > 1 and _meeting_time(config, sizes, splits) < _SECOND_LAUNCH


def launch_time(
    config: Config, work: Workload, splits: int, processors: int, blocks_each: int
) -> float:
    steps = max(ceil(config.steps(work.layout) * work.chunks / splits), 1)
    instructions, resident = _instructions(config, work.sizes, steps), processors * blocks_each
    moved = _block_bytes(config, work, splits, resident)
    waits = steps * _LOAD_WAIT + instructions * _INSTRUCTION_WAIT

    def wave(blocks: int) -> float:
        """Reading, computing and waiting overlap, but not wholly."""
        threads = ceil_div(blocks, processors) * processors * THREADS
        return hypot(blocks * moved, threads * instructions / _INSTRUCTIONS_PER_BYTE, waits)

    waves, rest = divmod(work.places * config.blocks(work.layout) * splits, resident)
    first = wave(resident if waves else rest)
    merging = min(_meeting_time(config, work.sizes, splits), _SECOND_LAUNCH) if splits > 1 else 0
    return first * (waves + _UNEVEN_END) + (rest and wave(rest)) + merging


def _meeting_time(config: Config, sizes: Sizes, splits: int) -> float:
    step = _MEETING_STEP + _MEETING_STEP_PER_BYTE * config.variant.states * sizes.state
    return _MEETING + step * ceil_div(splits, config.lanes)


def _instructions(config: Config, sizes: Sizes, steps: int) -> float:
    """An estimate of the instructions that one thread runs in `steps` patches."""
    variant, merge = config.variant, sizes.state * _MERGE_INSTRUCTIONS
    value = (_VALUE_INSTRUCTIONS + sizes.state * _ADD_INSTRUCTIONS) * (1 + sizes.is_narrow)
    batch = variant.values_per_state * value + merge * sizes.merges_each_batch
    per_state = steps * batch + merge * (1 + (config.lanes - 1).bit_length())
    return _THREAD_INSTRUCTIONS + steps * _PATCH_INSTRUCTIONS + variant.states * per_state


def _block_bytes(config: Config, work: Workload, splits: int, resident_blocks: int) -> float:
    """What a block reads and writes, and what it loses where reading jumps."""
    variant, (layout, sizes, _, chunks) = config.variant, work
    blocks, tile = config.blocks(layout), variant.tile.elements * sizes.operands[0]
    lines_stack = not layout.across or config.breadth >= config.kept_patches(layout)[0]
    threads = config.breadth * config.lanes if lines_stack else config.breadth
    waste = _JUMP_IN_WARP / (threads * tile)
    at_once = resident_blocks * config.teams * variant.outs
    if variant.across and at_once * variant.tile.width < layout.inner.extent:
        waste += _JUMP_IN_GRID / (at_once * tile)
    read = layout.size * chunks * sum(variant.tile.loaded(sizes.operands)) / (blocks * splits)
    return read * (1 + waste) + (splits > 1) * config.teams * variant.states * sizes.state
