"""Builds the lazy graph: fold groups of chunks, merge their partials as a tree, finalize."""

import hashlib
import operator
from collections.abc import Sequence
from functools import partial
from itertools import chain, count
from typing import Any

import dask.array as da
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from toolz import partition_all

from mgreduce._backends.moving import using_gpu
from mgreduce._core.request import Result
from mgreduce._pipeline import tasks
from mgreduce._pipeline.arrays import empty_meta
from mgreduce._pipeline.dask_internals import DeferredLayer, with_layer
from mgreduce._pipeline.grouping import group_chunks
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.reduction import Reduction
from mgreduce._pipeline.schedule import Group, OutputChunk, Schedule, make_schedule
from mgreduce._pipeline.sources import Input, Resident, pick


class Graph:
    """Names the results and chunks them at once. Their tasks are made when Dask looks at them."""

    def __init__(self, reduction: Reduction) -> None:
        self._reduction, self._request = reduction, reduction.request
        # Not when the tasks are made: Dask holds a lock then, which its event loop may wait for.
        for source in reduction.residents:
            source.locate_unless_known()
        self.schedule = reduction.remembered(_schedule, reduction.split_every)
        self._token = _token(reduction, self.schedule)
        self._name = f"{self._request.label}-{self._token}"

    def results(self) -> list[da.Array]:
        reduction, results = self._reduction, self._request.results
        # Tasks hold futures themselves, which spares Dask sending and optimizing a layer of them.
        lazy: list[Any] = [a for a, own in reduction.from_dask if not isinstance(own, Resident)]
        graph = HighLevelGraph.from_collections(self._name, DeferredLayer(self._layer), lazy)
        if len(results) == 1 and not results[0].trailing:
            return [self._array(graph, self._name, results[0])]
        arrays = []
        for number, result in enumerate(results):
            name = f"{self._request.label}-pick-{number}-{self._token}"
            picks = DeferredLayer(partial(self._picks, name, number))
            arrays.append(self._array(with_layer(graph, name, picks, self._name), name, result))
        return arrays

    def tasks(self) -> dict[Any, Task]:
        tree = _Tree(self._reduction, self.schedule.fan_in, self._token)
        for output in self.schedule.outputs:
            tree.add(self._final_key(output), output)
        return tree.tasks

    def _layer(self) -> dict[Any, Any]:
        layer: dict[Any, Any] = self.tasks()
        if futures := [f for source in self._reduction.residents for f in source.futures.flat]:
            layer[f"inputs-{self._token}"] = futures  # for futures_of to find. Culling drops it
        return layer

    def _picks(self, name: str, number: int) -> dict[Any, Task]:
        results, picks = self._request.results, {}
        index = number if len(results) > 1 else ...
        for final in map(self._final_key, self.schedule.outputs):
            key = (name, *final[1:], *[0] * len(results[number].trailing))
            picks[key] = Task(key, operator.getitem, TaskRef(final), index)
        return picks

    def _final_key(self, output: OutputChunk) -> tuple[Any, ...]:
        return self._name, *self._with_reduced_axes(output.place, 0)

    def _array(self, graph: HighLevelGraph, name: str, result: Result) -> da.Array:
        chunks = self._with_reduced_axes(self.schedule.kept_chunks, (1,))
        chunks += tuple((length,) for length in result.trailing)
        dtype, device = self._request.outputs[result.outputs[0]].dtype, self._reduction.device
        with using_gpu(device.home):
            meta = empty_meta(len(chunks), dtype, device.results_on_gpu, bool(result.masks))
        return da.Array(graph, name, chunks, meta=meta)

    def _with_reduced_axes(self, per_kept_axis: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        items = list(per_kept_axis)
        for axis in self._request.axes if self._reduction.presentation.keepdims else ():
            items.insert(axis, filler)
        return tuple(items)


class _Tree:
    def __init__(self, reduction: Reduction, fan_in: int, token: str) -> None:
        self._reduction, self._request, self._fan_in = reduction, reduction.request, fan_in
        self._token, self._numbers = token, count()
        self._inputs = reduction.from_dask
        self.tasks: dict[Any, Task] = {}

    def add(self, final: Any, output: OutputChunk) -> None:
        presentation, device = self._reduction.presentation, self._reduction.device
        if len(output.groups) == 1:
            self._fold(final, output, output.groups[0], presentation)
            return
        partials = [self._fold(self._key("fold"), output, group) for group in output.groups]
        while len(partials) > self._fan_in:
            partials = [self._merge(batch) for batch in partition_all(self._fan_in, partials)]
        self._task(final, tasks.finalize_partials, self._request, presentation, device, *partials)

    def _fold(
        self, key: Any, output: OutputChunk, group: Group, presentation: Presentation | None = None
    ) -> TaskRef:
        columns = [self._chunks(each, group.indices) for each in self._inputs]
        chunks = chain.from_iterable(zip(*columns, strict=True))
        fold = self._reduction.fold(output, group)
        return self._task(key, tasks.fold_chunks, fold, presentation, *chunks)

    def _chunks(self, each: Input, indices: np.ndarray) -> list[TaskRef]:
        if isinstance(each.source, Resident):
            return pick(each.source.futures, indices)
        indices = indices % np.array(each.array.numblocks, int)
        return [TaskRef((each.array.name, *index)) for index in indices.tolist()]

    def _merge(self, partials: Sequence[TaskRef]) -> TaskRef:
        if len(partials) == 1:
            return partials[0]
        return self._task(self._key("merge"), tasks.merge_partials, self._request, *partials)

    def _key(self, step: str) -> tuple[str, int]:
        return f"{self._request.label}-{step}-{self._token}", next(self._numbers)

    def _task(self, key: Any, *call: Any) -> TaskRef:
        self.tasks[key] = Task(key, *call)
        return TaskRef(key)


def _schedule(reduction: Reduction) -> Schedule:
    request, grouping = reduction.request, group_chunks(reduction.request, reduction.inputs)
    return make_schedule(request, reduction.first.chunks, grouping, reduction.split_every)


def _token(reduction: Reduction, schedule: Schedule) -> str:
    """The scheduler reuses a live key, so the token covers every task's exact inputs."""
    inputs = [(array.name, type(source).__name__) for array, source in reduction.inputs]
    settings = reduction.request.token, reduction.presentation, reduction.device, schedule.fan_in
    text = repr((settings, inputs, schedule.digest))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
