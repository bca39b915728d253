"""Decides which chunks one task folds: its *batch*. Where partials merge, any choice is right."""

from collections.abc import Sequence
from math import prod

import numpy as np

from mgreduce._compat import workers
from mgreduce._compat.graphs import usual_chunk_bytes
from mgreduce._core.request import Request
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.schedule import Batching
from mgreduce._plan.sources import (
    NOWHERE,
    InFile,
    InProcess,
    MadeInFolds,
    Resident,
    Uncomputed,
    holders_of,
)
from mgreduce._plan.stages import Produced
from mgreduce._plan.strips import are_too_shallow, is_shared
from mgreduce._plan.task_sizes import (
    decoding_task_bytes,
    file_task_bytes,
    in_process_task_bytes,
    is_for_cluster,
)

# Even a full worker has room for this many bytes, so nobody asks it about less.
ALWAYS_FITS = 16 << 20
# The share of a worker's free memory that its tasks' chunks may take, without and with spilling.
# The rest is for partials, and for chunks on their way in.
_UNSPILLED_SHARE, _SPILLED_SHARE = 0.75, 0.4
# Chunks that are no larger than their partials are folded this many at a time, for fewer partials.
_THIN_BATCH = 4
# The limit on the partials of a task that serves several reductions, in Dask's usual chunks.
_PARTIAL_CHUNKS = 2


def batch_chunks(stage: KernelStage) -> Batching:
    if stage.parted.npartitions == 1:
        return Batching(np.zeros(stage.parted.numblocks, np.int64), merges_outputs=False)
    if stage.called.is_persisted:
        grid = stage.whole.numblocks
        owners = _owners_of_parts(stage, np.arange(prod(grid)).reshape(grid))
        return Batching(owners, False, stage.seamed)
    owners, merges_outputs, _ = _batch_parts(stage)
    if stage.request.selects:
        places = stage.places
        owners = np.where(is_shared(places, owners), owners.max() + 1 + places, owners)
    return Batching(owners, merges_outputs, stage.seamed)


def has_scattered_slices(stage: KernelStage) -> bool:
    """Whether the chunks of some slice lie on several workers, or are made by several tasks."""
    if all(isinstance(input_.source, InFile | InProcess) for input_ in stage.large):
        return False
    for source in stage.residents:
        source.locate_unless_known()
    return stage.remembered(
        lambda: bool(is_shared(stage.places, _batch_parts(stage).owners).any()), "scattered slices"
    )


def _batch_parts(stage: KernelStage) -> Batching:
    if stage.has_strips and stage.request.merges:
        return _whole_strips(stage)
    owners, merges_outputs, _ = _batch_whole_chunks(stage)
    return Batching(_owners_of_parts(stage, owners), merges_outputs)


def _owners_of_parts(stage: KernelStage, owners: np.ndarray) -> np.ndarray:
    """Gives each part of a cut chunk the owner of that chunk, or of the neighbour it completes."""
    is_resident = isinstance(stage.lead, Resident)
    for cut in (*stage.cohorts, *stage.seamed):
        if cut.axis is not None:
            owners = owners.take(cut.homes if is_resident else cut.leaders, cut.axis)
    return owners


def _whole_strips(stage: KernelStage) -> Batching:
    request, grid = stage.request, stage.parted.numblocks
    sizes = stage.parted.chunk_elements * stage.element_bytes
    depth = prod(grid[axis] for axis in request.axes)
    strips = max(int(_task_bytes(stage, sizes) / (depth * sizes.max())), 1)
    return Batching(_block_numbers(grid, (*request.kept_axes, *request.axes), strips * depth))


def _task_bytes(stage: KernelStage, sizes: np.ndarray, few: bool = False) -> float:
    """How many bytes of a file one task should read, given the chunks' `sizes`."""
    if stage.called.decodes_on_gpu and stage.request.merges:  # other tasks hold all that they read
        return decoding_task_bytes(sizes.sum())
    return file_task_bytes(sizes.sum(), few)


def _reduction(stage: KernelStage) -> Request:
    """The request by whose axes batches grow. For a scan, it is a reduction along its axis."""
    return stage.request.for_totals if stage.request.scan else stage.request


def _batch_whole_chunks(stage: KernelStage) -> Batching:
    request, whole, lead, large = _reduction(stage), stage.whole, stage.lead, stage.large
    sizes = np.zeros(whole.numblocks)
    for input_ in stage.inputs:
        itemsize = input_.array.dtype.itemsize
        if input_.cut and isinstance(input_.source, Resident):  # a task holds the whole chunk
            sizes += input_.spread(input_.array.chunk_elements, whole.chunks) * itemsize
        elif any(input_ is other for other in large):
            sizes += whole.chunk_elements * itemsize
    kinds = {type(input_.source) for input_ in large}
    holders = holders_of(large, whole.chunks)
    if made := [(a, a.source.batches) for a in large if isinstance(a.source, MadeInFolds)]:
        return Batching(split_by([a.spread(grid, whole.chunks) for a, grid in made] + holders))
    if isinstance(lead, InFile) and kinds.isdisjoint([Uncomputed, Produced]):
        # Shallow chunks that strips can't help have large partials, so fewer tasks are better.
        is_shallow = are_too_shallow(request, whole, stage.element_bytes)
        return Batching(_blocks(request, sizes, _task_bytes(stage, sizes, few=is_shallow)))
    if kinds <= {Resident, InProcess}:
        if isinstance(lead, Resident):
            return _by_worker(request, lead, holders, sizes)
        if not is_for_cluster():
            return Batching(_blocks(request, sizes, in_process_task_bytes(sizes.sum())))
    return Batching(_lazy_batches(stage), merges_outputs=False)


def _by_worker(
    request: Request, source: Resident, holders_by_input: Sequence[np.ndarray], sizes: np.ndarray
) -> Batching:
    holders, *others = holders_by_input
    apart = np.asarray(holders == NOWHERE)
    for other in others:
        apart |= other != holders
    held = {str(at): (holders == at) & ~apart for at in np.unique(holders[~apart])}
    crowded = [address for address, is_here in held.items() if sizes[is_here].sum() > ALWAYS_FITS]
    facts = workers.facts(source.client, crowded)

    owners = np.full(sizes.shape, -1)
    by_place = (*request.kept_axes, *request.axes)
    for address, is_here in held.items():
        is_here = is_here.transpose(by_place)
        held_sizes = sizes.transpose(by_place)[is_here]
        run = len(held_sizes)
        if worker := facts.get(address):
            room = worker.device_room if source.on_gpu else worker.host_room
            if held_sizes.sum() > room * _UNSPILLED_SHARE:
                run = max(int(room * _SPILLED_SHARE / worker.threads / held_sizes.max()), 1)
        owners.transpose(by_place)[is_here] = owners.max() + 1 + np.arange(len(held_sizes)) // run
    owners[apart] = owners.max() + 1 + np.arange(apart.sum())
    return Batching(owners, not apart.any())


def blocks_for_all(stages: Sequence[KernelStage]) -> Batching:
    """Batches for several reductions of the same files along any axes, with small partials."""
    first, itemsize = stages[0].parted, stages[0].element_bytes
    sizes, axes = first.chunk_elements * itemsize, range(len(first.shape))
    count = max(int(_task_bytes(stages[0], sizes) / max(sizes.max(), 1)), 1)
    longest = np.array([*map(max, first.chunks)])

    def partial_bytes(spans: Sequence[int]) -> int:
        extents = np.minimum(longest * spans, first.shape).tolist()
        return sum(prod(s.request.output_shape(extents)) * s.request.state.itemsize for s in stages)

    # Grows along the axis that adds the least to the partials, which makes a block near a cube.
    spans = [1] * len(axes)
    room = max(_PARTIAL_CHUNKS * usual_chunk_bytes(), partial_bytes(spans))
    while True:
        larger = [
            [*spans[:a], min(2 * spans[a], first.numblocks[a]), *spans[a + 1 :]] for a in axes
        ]
        fit = [s for s in larger if prod(spans) < prod(s) <= count and partial_bytes(s) <= room]
        if not fit:
            return Batching(_numbered(first.numblocks, spans))
        spans = min(fit[::-1], key=lambda block: partial_bytes(block) / prod(block))


def split_by(grids: Sequence[np.ndarray]) -> np.ndarray:
    """Numbers the chunks from 0, so that those which are equal in every grid share a number."""
    numbers = np.zeros(grids[0].size, np.int64)
    for grid in grids:
        values, codes = np.unique(grid.ravel(), return_inverse=True)
        numbers = np.unique(numbers * len(values) + codes, return_inverse=True)[1]
    return numbers.reshape(grids[0].shape)


def _lazy_batches(stage: KernelStage) -> np.ndarray:
    """Gives each lazy chunk a fold that Dask can fuse with its maker, unless chunks are thin."""
    request, array = _reduction(stage), stage.whole
    depth = prod(max(array.chunks[axis]) for axis in request.axes)
    thin = depth * stage.element_bytes <= request.state.itemsize
    return _block_numbers(array.numblocks, request.axes, _THIN_BATCH if thin else 1)


def _blocks(request: Request, sizes: np.ndarray, task_bytes: float) -> np.ndarray:
    return blocks_of(sizes, (*request.kept_axes, *request.axes), task_bytes)


def blocks_of(sizes: np.ndarray, axes: Sequence[int], task_bytes: float) -> np.ndarray:
    return _block_numbers(sizes.shape, axes, max(int(task_bytes / max(sizes.max(), 1)), 1))


def _block_numbers(grid: tuple[int, ...], axes: Sequence[int], count: int) -> np.ndarray:
    """Numbers boxes of at most `count` chunks, which fill the last of `axes` first."""
    spans = [1] * len(grid)
    for axis in reversed(axes):
        boxes = -(-grid[axis] // count)
        spans[axis] = -(-grid[axis] // boxes)
        count //= spans[axis]
    return _numbered(grid, spans)


def _numbered(grid: tuple[int, ...], spans: Sequence[int]) -> np.ndarray:
    numbers = np.zeros((), np.int64)
    for length, span in zip(grid, spans, strict=True):
        numbers = np.add.outer(numbers * length, np.arange(length) // span)
    return numbers
