"""Makes small lazy chunks several to a task, and folds them in the same batches.

A fold makes its chunks itself if no other fold reads them. Otherwise a task makes a *bundle* of
chunks, from which each fold picks its own.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import inf
from operator import getitem
from typing import Any

import numpy as np
from dask.base import tokenize
from dask.task_spec import List, Task, TaskRef
from toolz import concat, groupby

from mgreduce._compat.graphs import Chunked, makers_of
from mgreduce._compat.workers import current_client, scheduling_client
from mgreduce._plan.batches import blocks_of, split_by
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.sources import NOWHERE, Absent, InProcess, Input, MadeInFolds, Uncomputed
from mgreduce._plan.task_sizes import is_for_cluster, known_threads, making_task_bytes


def inputs_to_make(stage: KernelStage) -> list[Input]:
    """The inputs with a Dask task for each chunk, including chunks that go to a cluster."""
    is_sent = not stage.residents and is_for_cluster()
    sent = [input_ for input_ in stage.large if is_sent and isinstance(input_.source, InProcess)]
    if not (sent or any(isinstance(input_.source, Uncomputed) for input_ in stage.inputs)):
        return []
    return sent + [input_ for input_ in stage.from_dask if isinstance(input_.source, Absent)]


def made_in_folds(stages: Sequence[KernelStage]) -> list[KernelStage]:
    """Rewrites stages to make their lazy chunks in batches. Returns none if that can't be done.

    The stages must be all that read those chunks, in order of level. The chunks must be small, and
    each must come from a task of its own.
    """
    uses = [(stage, input_) for stage in stages for input_ in inputs_to_make(stage)]
    # Several of a scan's tasks read each chunk.
    is_inline = (len(stages) == 1 and not stages[0].request.scan) and all(
        not input_.cut and input_.array.chunks == stage.parted.chunks for stage, input_ in uses
    )
    if not (is_inline or all(_may_be_bundled(*use) for use in uses)):
        return []
    arrays = {input_.array.key: input_.array for _, input_ in uses}
    if any(np.isnan(array.shape).any() for array in arrays.values()):
        return []
    # Arrays that go into the same bundles are held equally long.
    last_level = {input_.array.key: stage.depth.level for stage, input_ in uses}
    families = groupby(lambda array: (array.chunks, last_level[array.key]), arrays.values())
    threads = known_threads() if scheduling_client() is current_client() else 0
    if not (threads and any(_are_small(family, threads) for family in families.values())):
        return []
    if not (split_graph := makers_of([*arrays.values()])):
        return []
    makers, shared = dict(zip(arrays, split_graph[0], strict=True)), split_graph[1]
    made: dict[Any, MadeInFolds] = {}
    for family in families.values():
        tasks = [makers[array.key] for array in family]
        if (batches := _batches(family, tasks, shared, stages[0], threads)) is None:
            return []
        tasks = [[Task(None, _detached, task) for task in of_array] for of_array in tasks]
        name = "" if is_inline else f"chunks-{tokenize([a.key for a in family], batches)}"
        if name:
            tasks, bundles = _bundled(name, tasks, batches)
            shared |= bundles
        for array, of_array in zip(family, tasks, strict=True):
            grid = np.fromiter(of_array, object).reshape(batches.shape)
            made[array.key] = MadeInFolds(grid, batches, shared, name)
    sources = {id(input_): made[input_.array.key] for _, input_ in uses}

    def renewed(input_: Input) -> Input:
        return input_._replace(source=sources.get(id(input_), input_.source))

    return [replace(stage, inputs=tuple(map(renewed, stage.inputs))) for stage in stages]


def _may_be_bundled(stage: KernelStage, input_: Input) -> bool:
    """Whether bundles suit an input: they wait for no sweep, and make even unread chunks."""
    if stage.has_strips or (stage.depth.sweep and stage.depth.reads_again):
        return False
    return not input_.cut or len(input_.blocks_met(stage.parted.chunks)) == input_.array.npartitions


def _chunk_bytes(family: Sequence[Chunked]) -> np.ndarray:
    return family[0].chunk_elements * sum(array.dtype.itemsize for array in family)


def _are_small(family: Sequence[Chunked], threads: int) -> bool:
    sizes = _chunk_bytes(family)
    return 0 < 2 * sizes.max() <= making_task_bytes(sizes, family[0].on_gpu, threads)


def _batches(
    family: Sequence[Chunked],
    makers: Sequence[Sequence[Any]],
    shared: dict[Any, Any],
    reader: KernelStage,
    threads: int,
) -> np.ndarray | None:
    """Numbers each chunk's batch, so that all the resident chunks of a batch share a worker.

    Returns None if some of those chunks are missing.
    """
    reads = [[task.dependencies.difference(shared) for task in tasks] for tasks in makers]
    keys = list(set(concat(concat(reads))))
    copies: dict[Any, list[str]] = {}
    nbytes: dict[Any, int] = {}
    if keys and (client := current_client()):
        scheduler: Any = client.scheduler
        copies = client.sync(scheduler.who_has, keys=keys)
        if all(copies.values()):
            nbytes = client.nbytes(keys, summary=False)
    if len(nbytes) < len(keys):
        return None
    sizes, holders = _chunk_bytes(family), []
    for needs in reads if keys else ():
        largest = (max(read, key=nbytes.__getitem__, default=None) for read in needs)
        holders.append(np.array([min(copies.get(key, [NOWHERE])) for key in largest]))
        sizes += np.reshape([sum(map(nbytes.__getitem__, read)) for read in needs], sizes.shape)
    request = reader.request
    axes = (*request.kept_axes, *request.axes) if request.ndim == sizes.ndim else range(sizes.ndim)
    blocks = blocks_of(sizes, axes, making_task_bytes(sizes, family[0].on_gpu, threads))
    return split_by([blocks, *holders])


def _bundled(
    name: str, makers: Sequence[Sequence[Task]], batches: np.ndarray
) -> tuple[list[list[Task]], dict[Any, Task]]:
    """Returns each array's tasks that pick its chunks out of the bundles, and the bundles."""
    contents: list[list[Task]] = [[] for _ in range(batches.max() + 1)]
    picks: list[list[Task]] = [[] for _ in makers]
    for tasks, of_array in zip(makers, picks, strict=True):
        for task, number in zip(tasks, batches.ravel().tolist(), strict=True):
            of_array.append(Task(None, getitem, TaskRef((name, number)), len(contents[number])))
            contents[number].append(task)
    return picks, {(name, n): Task((name, n), list, List(*c)) for n, c in enumerate(contents)}


def _detached(chunk: Any) -> Any:
    """Copies a small view, such as `load(name)[0]`, which would keep its whole array alive."""
    base = getattr(chunk, "base", None)
    is_small_part = base is not None and getattr(base, "nbytes", inf) > 2 * chunk.nbytes
    return chunk.copy() if is_small_part else chunk
