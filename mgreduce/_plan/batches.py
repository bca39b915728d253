"""Decides which chunks one task should fold. Except for quantiles, any grouping is right."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import dask
import numpy as np
from dask.system import CPU_COUNT

from mgreduce._compat import workers
from mgreduce._compat.graphs import Chunked
from mgreduce._core.request import Request
from mgreduce._plan.schedule import Grouping, usual_chunk_bytes
from mgreduce._plan.sources import (
    NOWHERE,
    InFile,
    InProcess,
    Input,
    MadeInFolds,
    Resident,
    Uncomputed,
)
from mgreduce._plan.stages import Reduction
from mgreduce._plan.strips import is_shared, places_of, strips_of

# Even a full worker has room for this much, so it isn't asked.
_ALWAYS_FITS = 16 << 20
# Of a worker's room. The rest is for partials, and for chunks on their way in.
_UNSPILLED_SHARE, _SPILLED_SHARE = 0.75, 0.4
# Less than this is not worth a task, and more holds up progress and the sharing of work.
_LEAST_TASK_BYTES, _MOST_FILE_TASK_BYTES = 4 << 20, 1 << 30
_TASKS_PER_THREAD = 4
# In Dask's usual chunks. A task holds all that it makes, and a GPU needs more to be worth one.
_HOST_BATCH, _GPU_BATCH = 0.25, 2
# A chunk may be slow to make, and workers that join later need tasks to take.
_MOST_BATCHED_CHUNKS = 16
# Chunks no larger than their partials wait for each other, and then need fewer of those.
_THIN_GROUP = 4
# In Dask's usual chunks, the partials of a task that serves several reductions.
_PARTIAL_CHUNKS = 2


def group_chunks(reduction: Reduction) -> Grouping:
    owners, merges = _group_parts(reduction)
    if reduction.request.selects:
        places = places_of(reduction.request, reduction.first.numblocks, reduction.cohorts)
        owners = np.where(is_shared(places, owners), owners.max() + 1 + places, owners)
    return Grouping(owners, merges)


def has_scattered_strips(reduction: Reduction) -> bool:
    """Whether a fold of whole slices would have to collect more than a strip."""
    request, whole = reduction.request, reduction.called[0]
    if all(isinstance(each.source, InFile | InProcess) for each in reduction.large):
        return False
    if not strips_of(request, whole.chunks, whole.dtype.itemsize):
        return False
    for source in reduction.residents:
        source.locate_unless_known()
    return reduction.remembered(_shares_places)


def _shares_places(reduction: Reduction) -> bool:
    places = places_of(reduction.request, reduction.first.numblocks, reduction.cohorts)
    return bool(is_shared(places, _group_parts(reduction).owners).any())


def _group_parts(reduction: Reduction) -> Grouping:
    """Where cohorts cut a chunk, its parts follow it, or the neighbour that they complete."""
    owners, merges = _group_whole_chunks(reduction._replace(first=reduction.called[0]))
    for own in reduction.cohorts:
        if own.axis is not None:
            owners = owners.take(own.homes if reduction.is_resident else own.leaders, own.axis)
    return Grouping(owners, merges)


def _group_whole_chunks(reduction: Reduction) -> Grouping:
    request, first, source = reduction.request, reduction.first, reduction.inputs[0].source
    large = reduction.large
    sizes = np.zeros(first.numblocks)
    for each in reduction.inputs:
        if each.cut and isinstance(each.source, Resident):  # a task holds the whole chunk
            sizes += each.spread(chunk_elements(each.array), first.chunks) * _itemsize(each)
        elif any(each is own for own in large):
            sizes += chunk_elements(first) * _itemsize(each)
    kinds = {type(each.source) for each in large}

    if MadeInFolds in kinds:
        return _batches(reduction, sizes)
    if isinstance(source, InFile) and Uncomputed not in kinds:
        return Grouping(_blocks(request, sizes, _file_task_bytes(sizes)))
    if kinds <= {Resident, InProcess}:
        if isinstance(source, Resident):
            return _by_worker(request, source, reduction.holders(large), sizes)
        if workers.current_client() is None:
            share = max(sizes.sum() / _local_threads(), _LEAST_TASK_BYTES)
            return Grouping(_blocks(request, sizes, share))
    element_bytes = sum(map(_itemsize, large))
    return Grouping(_lazy_blocks(request, first, element_bytes), merges_outputs=False)


def _itemsize(each: Input) -> int:
    return each.array.dtype.itemsize


def chunk_elements(array: Chunked) -> np.ndarray:
    """For each chunk. One of unknown size counts as large as Dask's usual chunk."""
    lengths = [np.array(axis, float) for axis in array.chunks]
    elements = reduce(np.multiply.outer, lengths, np.ones(()))
    return np.nan_to_num(elements, nan=usual_chunk_bytes() / max(array.dtype.itemsize, 1))


def _by_worker(
    request: Request, own: Resident, each_holders: Sequence[np.ndarray], sizes: np.ndarray
) -> Grouping:
    holders, *others = each_holders
    apart = np.asarray(holders == NOWHERE)
    for other in others:
        apart |= other != holders
    held = {str(at): (holders == at) & ~apart for at in np.unique(holders[~apart])}
    crowded = [address for address, its in held.items() if sizes[its].sum() > _ALWAYS_FITS]
    facts = workers.facts(own.client, crowded)

    owners = np.full(sizes.shape, -1)
    by_place = (*request.kept_axes, *request.axes)
    for address, its in held.items():
        its = its.transpose(by_place)
        own_sizes = sizes.transpose(by_place)[its]
        run = len(own_sizes)
        if worker := facts.get(address):
            room = worker.device_room if own.on_gpu else worker.host_room
            if own_sizes.sum() > room * _UNSPILLED_SHARE:
                run = max(int(room * _SPILLED_SHARE / worker.threads / own_sizes.max()), 1)
        owners.transpose(by_place)[its] = owners.max() + 1 + np.arange(len(own_sizes)) // run
    owners[apart] = owners.max() + 1 + np.arange(apart.sum())
    return Grouping(owners, not apart.any())


def _local_threads() -> int:
    return dask.config.get("num_workers", None) or CPU_COUNT


def _cluster_threads() -> int:
    client = workers.current_client()
    return sum(client.nthreads().values()) if client and workers.can_ask(client) else 0


def known_threads() -> int:
    """0 with no worker yet, or with the user's own pool."""
    if workers.current_client():
        return _cluster_threads()
    return 0 if dask.config.get("pool", None) else _local_threads()


def _share(sizes: np.ndarray, threads: int) -> float:
    """The bytes of a task, if each thread is to have a few."""
    return sizes.sum() / (_TASKS_PER_THREAD * threads)


def _file_task_bytes(sizes: np.ndarray) -> float:
    on_cluster = workers.current_client() and workers.scheduling_client()
    share = _share(sizes, (on_cluster and _cluster_threads()) or _local_threads())
    return min(max(share, _LEAST_TASK_BYTES), _MOST_FILE_TASK_BYTES)


def blocks_for_all(reductions: Sequence[Reduction]) -> Grouping:
    """One for reductions of the same chunks in files, along any axes. Their partials stay small."""
    first, each = reductions[0].first, sum(map(_itemsize, reductions[0].large))
    sizes, axes = chunk_elements(first) * each, range(len(first.shape))
    count = max(int(_file_task_bytes(sizes) / max(sizes.max(), 1)), 1)
    longest = np.array([*map(max, first.chunks)])

    def partial_bytes(spans: Sequence[int]) -> int:
        extents = np.minimum(longest * spans, first.shape).tolist()
        requests = (own.request for own in reductions)
        return sum(prod(own.output_shape(extents)) * own.state.itemsize for own in requests)

    # Grows along the axis that adds the least to the partials, which makes a block near a cube.
    spans = [1] * len(axes)
    room = max(_PARTIAL_CHUNKS * usual_chunk_bytes(), partial_bytes(spans))
    while True:
        larger = [
            [*spans[:a], min(2 * spans[a], first.numblocks[a]), *spans[a + 1 :]] for a in axes
        ]
        fit = [s for s in larger if prod(spans) < prod(s) <= count and partial_bytes(s) <= room]
        if not fit:
            return Grouping(_numbered(first.numblocks, spans))
        spans = min(fit[::-1], key=lambda own: partial_bytes(own) / prod(own))


def batch_bytes(sizes: np.ndarray, on_gpu: bool, threads: int) -> float:
    room = usual_chunk_bytes() * (_GPU_BATCH if on_gpu else _HOST_BATCH)
    return min(_share(sizes, threads), room, _MOST_BATCHED_CHUNKS * sizes.max())


def _batches(reduction: Reduction, sizes: np.ndarray) -> Grouping:
    """A task's chunks come from one worker's, which then need not travel."""
    made = [source for source in reduction.sources if isinstance(source, MadeInFolds)]
    sizes = sizes + sum(source.bytes_read for source in made)
    task_bytes = batch_bytes(sizes, reduction.first.on_gpu, made[0].threads)
    columns = [_blocks(reduction.request, sizes, task_bytes)]
    for holders in *reduction.holders(reduction.large), *(source.holders for source in made):
        columns.append(np.unique(holders, return_inverse=True)[1])
    rows = np.stack([column.ravel() for column in columns], 1)
    return Grouping(np.unique(rows, axis=0, return_inverse=True)[1].reshape(sizes.shape))


def _lazy_blocks(request: Request, array: Chunked, element_bytes: int) -> np.ndarray:
    """A chunk a task, which Dask fuses with the task that makes it, unless chunks are thin."""
    depth = prod(max(array.chunks[axis]) for axis in request.axes)
    thin = depth * element_bytes <= request.state.itemsize
    return _block_numbers(array.numblocks, request.axes, _THIN_GROUP if thin else 1)


def _blocks(request: Request, sizes: np.ndarray, task_bytes: float) -> np.ndarray:
    count = max(int(task_bytes / max(sizes.max(), 1)), 1)
    return _block_numbers(sizes.shape, (*request.kept_axes, *request.axes), count)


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
