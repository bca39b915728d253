"""Lets a fold make its own lazy chunks, so that one task makes and folds several small ones."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
from dask.task_spec import Task
from distributed import Client
from toolz import concat

from mgreduce._compat.graphs import makers_of
from mgreduce._compat.workers import current_client, scheduling_client
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.sources import NOWHERE, Absent, MadeInFolds, Uncomputed
from mgreduce._plan.task_sizes import known_threads, making_task_bytes


def made_in_folds(stage: KernelStage) -> KernelStage:
    """The stage as it is, unless its chunks are small and each comes from a task of its own."""
    parted, client = stage.parted, current_client()
    absent = [each for each in stage.from_dask if isinstance(each.source, Absent)]
    if not any(isinstance(each.source, Uncomputed) for each in absent):
        return stage
    if any(each.cut or each.array.chunks != parted.chunks for each in absent):
        return stage
    if np.isnan(parted.shape).any() or scheduling_client() is not client:
        return stage
    sizes = parted.chunk_elements * stage.element_bytes
    threads = known_threads()
    if not (threads and 0 < 2 * sizes.max() <= making_task_bytes(sizes, parted.on_gpu, threads)):
        return stage
    if not (found := makers_of([each.array for each in absent])):
        return stage
    if not (sources := _sources(*found, parted.numblocks, client, threads)):
        return stage
    made = {each.array.key: source for each, source in zip(absent, sources, strict=True)}
    inputs = [each._replace(source=made.get(each.array.key, each.source)) for each in stage.inputs]
    return replace(stage, inputs=tuple(inputs))


def _sources(
    makers: Sequence[Sequence[Task]],
    shared: dict[Any, Any],
    grid: tuple[int, ...],
    client: Client | None,
    threads: int,
) -> list[MadeInFolds] | None:
    reads = [[task.dependencies.difference(shared) for task in tasks] for tasks in makers]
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
            np.reshape([*map(holder, needs)], grid),
            np.reshape([sum(map(nbytes.__getitem__, read)) for read in needs], grid),
            shared,
            threads,
        )
        for tasks, needs in zip(makers, reads, strict=True)
    ]


def _detached(chunk: Any) -> Any:
    """A view, as in `load(name)[0]`, would keep all of its array while the batch is made."""
    base = getattr(chunk, "base", None)
    is_small_part = base is not None and getattr(base, "nbytes", inf) > 2 * chunk.nbytes
    return chunk.copy() if is_small_part else chunk
