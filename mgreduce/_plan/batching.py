"""Computes the results of one reduction with fewer tasks, where nothing else is computed beside it.

A task then makes and folds several small chunks. A result's own graph can't do that: what is
computed beside it may read the same chunks, and they would then be made twice.
"""

from collections.abc import Callable, Iterable, Sequence
from math import inf
from typing import Any

import dask.array as da
import numpy as np
from dask.task_spec import Task
from distributed import Client
from toolz import concat

from mgreduce._compat.graphs import makers_of
from mgreduce._compat.workers import current_client, scheduling_client
from mgreduce._execute.graph import Graph
from mgreduce._plan.batches import batch_bytes, chunk_elements, known_threads
from mgreduce._plan.shortcuts import shortcut_to
from mgreduce._plan.sources import NOWHERE, Absent, MadeInFolds, Uncomputed
from mgreduce._plan.stages import Reduction


def with_fewer_tasks(
    things: Sequence[Any], compute: Callable[..., Sequence[Any]], may_batch: bool
) -> Sequence[Any]:
    """The values of `compute(*things)`."""
    shortcuts = [*filter(None, map(shortcut_to, things))]
    if len(shortcuts) < len(things) or len({id(own.reduction) for own in shortcuts}) != 1:
        return compute(*things)
    in_batches = batched(shortcuts[0].reduction) if may_batch else None
    is_several = len({own.number for own in shortcuts}) > 1
    if not (in_batches or is_several):
        return compute(*things)
    graph = Graph(in_batches or shortcuts[0].reduction)
    if is_several and len(graph.schedule.outputs) == 1:
        # Dask ends each array with two tasks of its own, which take 5 ms on a cluster.
        [values] = compute(graph.bundle([(own.number, own.on_gpu) for own in shortcuts]))
        return [own.finished(values[n].copy()) for n, own in enumerate(shortcuts)]
    if not in_batches:  # Their own graphs are the same.
        return compute(*things)
    results: list[da.Array] = graph.results()
    return compute(*[own.derived(results[own.number]) for own in shortcuts])


def batched(reduction: Reduction) -> Reduction | None:
    """None unless its chunks are small, and each comes from a task of its own."""
    first, client = reduction.first, current_client()
    absent = [each for each in reduction.from_dask if isinstance(each.source, Absent)]
    if not any(isinstance(each.source, Uncomputed) for each in absent):
        return None
    if any(each.cut or each.array.chunks != first.chunks for each in absent):
        return None
    if np.isnan(first.shape).any() or scheduling_client() is not client:
        return None
    sizes = chunk_elements(first) * sum(each.array.dtype.itemsize for each in reduction.large)
    threads = known_threads()
    if not (threads and 0 < 2 * sizes.max() <= batch_bytes(sizes, first.on_gpu, threads)):
        return None
    if not (found := makers_of([each.array for each in absent])):
        return None
    if not (sources := _sources(*found, first.numblocks, client, threads)):
        return None
    made = {each.array.key: source for each, source in zip(absent, sources, strict=True)}
    inputs = [a._replace(source=made.get(a.array.key, a.source)) for a in reduction.inputs]
    return reduction._replace(inputs=tuple(inputs))


def _sources(
    makers: Sequence[Sequence[Task]],
    shared: dict[Any, Any],
    grid: tuple[int, ...],
    client: Client | None,
    threads: int,
) -> list[MadeInFolds] | None:
    reads = [[task.dependencies.difference(shared) for task in own] for own in makers]
    keys = list(set(concat(concat(reads))))
    copies: dict[Any, list[str]] = {}
    nbytes: dict[Any, int] = {}
    if keys and client:
        scheduler: Any = client.scheduler
        copies = client.sync(scheduler.who_has, keys=keys)
        if all(copies.values()):
            nbytes = client.nbytes(keys, summary=False)
    if len(nbytes) < len(keys):
        return None

    def holder(read: Iterable[Any]) -> str:
        return min(copies.get(max(read, key=nbytes.__getitem__, default=None), [NOWHERE]))

    return [
        MadeInFolds(
            np.fromiter((Task(None, _detached, task) for task in tasks), object).reshape(grid),
            np.reshape([*map(holder, own)], grid),
            np.reshape([sum(map(nbytes.__getitem__, read)) for read in own], grid),
            shared,
            threads,
        )
        for tasks, own in zip(makers, reads, strict=True)
    ]


def _detached(chunk: Any) -> Any:
    """A view, as in `load(name)[0]`, would keep all of its array while the batch is made."""
    base = getattr(chunk, "base", None)
    is_small_part = base is not None and getattr(base, "nbytes", inf) > 2 * chunk.nbytes
    return chunk.copy() if is_small_part else chunk
