"""Builds the lazy graph: fold groups of chunks, merge their partials as a tree, finalize."""

import hashlib
import operator
from collections.abc import Sequence
from functools import partial
from itertools import chain, count
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from toolz import partition_all

from mgreduce._backends.moving import is_on_gpu, using_gpu
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.arrays import empty_meta
from mgreduce._compat.graphs import (
    Chunked,
    DeferredLayer,
    TaskLayer,
    for_each_chunk,
    graph_over,
    meta_of,
    prefix_without_alias,
    with_layer,
)
from mgreduce._core.request import Array, Request, Result
from mgreduce._execute import folds as tasks
from mgreduce._plan.batches import group_chunks
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.schedule import Group, OutputChunk, Schedule, make_schedule
from mgreduce._plan.shortcuts import Shortcut, mark
from mgreduce._plan.sources import Input, MadeInFolds, Resident, Uncomputed, pick
from mgreduce._plan.stages import Reduction


def marked_results(reduction: Reduction) -> list[da.Array]:
    results = Graph(reduction).results()
    # Only this graph would honour annotations, or wait for an earlier pass.
    if not (dask.get_annotations() or reduction.awaited):
        for number, result in enumerate(results):
            mark(result, Shortcut(reduction, number, is_on_gpu(meta_of(result))))
    return results


def meta_for(request: Request, result: Result, ndim: int, device: DeviceChoice) -> Array:
    dtype = request.outputs[result.outputs[0]].dtype
    with using_gpu(device.home):
        return empty_meta(ndim, dtype, device.results_on_gpu, bool(result.masks))


class Folded(NamedTuple):
    """A layer with the value of each of a schedule's folds, at the index of its first chunk."""

    name: str
    schedule: Schedule
    graph: HighLevelGraph


class Graph:
    """Names the results and chunks them at once. Their tasks are made when Dask looks at them."""

    def __init__(self, reduction: Reduction, folded: Folded | None = None) -> None:
        self._reduction, self._request = reduction, reduction.request
        # Not when the tasks are made: Dask holds a lock then, which its event loop may wait for.
        for source in reduction.residents:
            source.locate_unless_known()
        self.schedule = (
            folded.schedule if folded else reduction.remembered(_schedule, reduction.split_every)
        )
        self._token = token_of(reduction, self.schedule, folded and folded.name)
        self._name = f"{self._request.label}-{self._token}"
        self._folded = folded or _Chunkwise.of(reduction, self.schedule, self._token)

    def results(self) -> list[da.Array]:
        results, graph = self._request.results, self._graph()
        if len(results) == 1 and not (results[0].trailing or results[0].leading):
            return [self._array(graph, self._name, results[0])]
        picked = []
        for number, result in enumerate(results):
            name = f"{self._request.label}-pick-{number}-{self._token}"
            picks = DeferredLayer(partial(self._picks, name, number))
            picked.append(self._array(with_layer(graph, name, picks, self._name), name, result))
        return picked

    def bundle(self, wanted: Sequence[tuple[int, bool]]) -> da.Array:
        """Of several results with one chunk. Its value is as `tasks.bundled` gives it."""
        [output] = self.schedule.outputs
        name = f"{self._request.label}-bundle-{tokenize(self._token, wanted)}"
        task = Task((name,), partial(tasks.bundled, wanted), TaskRef(self._final_key(output)))
        graph = with_layer(self._graph(), name, TaskLayer({task.key: task}), self._name)
        return da.Array(graph, name, (), meta=np.empty((), object))

    def _graph(self) -> HighLevelGraph:
        layer = DeferredLayer(self._layer)
        if self._folded:
            return with_layer(self._folded.graph, self._name, layer, self._folded.name)
        # Tasks hold futures themselves, which spares Dask optimizing a layer of them.
        inputs = self._reduction.from_dask
        arrays = [a.array for a in inputs if not isinstance(a.source, Resident | MadeInFolds)]
        arrays += filter(None, [self._reduction.awaited])
        return graph_over(arrays, self._name, layer)

    @property
    def task_count(self) -> int:
        own = sum(isinstance(task, Task) for task in self._tasks().values())
        return own + (self._reduction.first.npartitions if self._folded else 0)

    def _tasks(self) -> dict[Any, Any]:
        folded = self._folded.name if self._folded else None
        tree = _Tree(self._reduction, self.schedule.fan_in, self._token, folded)
        for output in self.schedule.outputs:
            tree.add(self._final_key(output), output)
        return tree.tasks

    def _layer(self) -> dict[Any, Any]:
        layer = self._tasks()
        for own in self._reduction.sources:
            layer |= own.shared if isinstance(own, MadeInFolds) else {}
        if futures := [f for source in self._reduction.residents for f in source.futures.flat]:
            layer[f"inputs-{self._token}"] = futures  # for futures_of to find. Culling drops it
        return layer

    def _picks(self, name: str, number: int) -> dict[Any, Task]:
        results, picks = self._request.results, {}
        index = number if len(results) > 1 else ...
        *_, trailing, leading = results[number]
        for final in map(self._final_key, self.schedule.outputs):
            key = (name, *[0] * len(leading), *final[1:], *[0] * len(trailing))
            picks[key] = Task(key, operator.getitem, TaskRef(final), index)
        return picks

    def _final_key(self, output: OutputChunk) -> tuple[Any, ...]:
        return self._name, *self._with_reduced_axes(output.place, 0)

    def _array(self, graph: HighLevelGraph, name: str, result: Result) -> da.Array:
        chunks = self._with_reduced_axes(self.schedule.output_chunks, (1,))
        chunks = (*zip(result.leading), *chunks, *zip(result.trailing))
        meta = meta_for(self._request, result, len(chunks), self._reduction.device)
        return da.Array(graph, name, chunks, meta=meta)

    def _with_reduced_axes(self, per_output_axis: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        items = list(per_output_axis)
        for axis in self._request.dropped_axes if self._reduction.presentation.keepdims else ():
            items.insert(axis, filler)
        return tuple(items)


class _Chunkwise(NamedTuple):
    """Folds of one chunk each, in a layer that Dask joins with those that make the chunks."""

    name: str
    reduction: Reduction
    schedule: Schedule
    arrays: list[tuple[Chunked, Sequence[int]]]

    @classmethod
    def of(cls, reduction: Reduction, schedule: Schedule, token: str) -> Self | None:
        if not any(isinstance(each.source, Uncomputed) for each in reduction.large):
            return None
        if reduction.request.index_spacing:  # other tasks measure the chunks, unseen by Dask's join
            return None
        if reduction.awaited or reduction.first.numblocks != reduction.called[0].numblocks:
            return None
        if sum(len(output.groups) for output in schedule.outputs) < reduction.first.npartitions:
            return None
        arrays: list[Any] = [(a.array, _axes_in_step(a, reduction)) for a in reduction.from_dask]
        if any(axes is None or array.layer is None for array, axes in arrays):
            return None
        label = reduction.request.label
        name = f"{label}-fold-{token}"
        if len(schedule.outputs[0].groups) == 1:
            name = f"{label}-{token}-fold"  # which Dask joins with the result's key, as one name
        elif prefix := prefix_without_alias([array for array, _ in arrays]):
            name = f"{prefix}-{token}-{label}-fold"
        return cls(name, reduction, schedule, arrays)

    @property
    def graph(self) -> HighLevelGraph:
        reduction, folds = self.reduction, {}
        for output in self.schedule.outputs:
            presentation = reduction.presentation if len(output.groups) == 1 else None
            for group in output.groups:
                fold = partial(tasks.fold_chunks, reduction.fold(output, group), presentation)
                folds[tuple(group.indices[0].tolist())] = fold
        return for_each_chunk(self.name, folds, reduction.first.numblocks, self.arrays)


def _axes_in_step(each: Input, reduction: Reduction) -> Sequence[int] | None:
    """For each axis of the input, one of the reduction's. An axis of one chunk takes any."""
    chunks = reduction.first.chunks
    if each.cut is None:
        return range(len(chunks))
    axes: list[int | None] = []
    for (axis, start, step), own in zip(each.cut.view, each.array.chunks, strict=True):
        if len(own) == 1:
            axes.append(None)
            continue
        # In place of an empty chunk, a cut takes the next one.
        if axis is None or (start, step, own) != (0, 1, chunks[axis]) or 0 in own:
            return None
        axes.append(axis)
    spare = (axis for axis in range(len(chunks)) if axis not in axes)
    return [next(spare) if a is None else a for a in axes] if len(axes) <= len(chunks) else None


class _Tree:
    def __init__(self, reduction: Reduction, fan_in: int, token: str, folded: str | None) -> None:
        """`folded` names a layer that has done the folds already."""
        self._reduction, self._fan_in = reduction, fan_in
        self._request = reduction.request.for_partials
        self._token, self._numbers, self._folded = token, count(), folded
        self._inputs = reduction.from_dask
        self.tasks: dict[Any, Task | Alias] = {}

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
        if self._folded:
            folded = (self._folded, *group.indices[0].tolist())
            if presentation:
                self.tasks[key] = Alias(key, folded)
            return TaskRef(folded)
        columns = [self._chunks(each, group) for each in self._inputs]
        chunks = chain.from_iterable(zip(*columns, strict=True))
        fold = self._reduction.fold(output, group)
        if awaited := self._reduction.awaited:
            labels = TaskRef((awaited.name,))
            return self._task(key, tasks.fold_once_known, labels, fold, presentation, *chunks)
        return self._task(key, tasks.fold_chunks, fold, presentation, *chunks)

    def _chunks(self, each: Input, group: Group) -> list[TaskRef]:
        places = each.places(group.indices, group.starts)
        if isinstance(each.source, Resident):
            return pick(each.source.futures, places)
        if isinstance(each.source, MadeInFolds):
            return pick(each.source.tasks, places)
        return [TaskRef((each.array.name, *place)) for place in places.tolist()]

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
    request, grouping = reduction.request, group_chunks(reduction)
    chunks, cohorts = reduction.first.chunks, reduction.cohorts
    return make_schedule(request, chunks, grouping, reduction.split_every, cohorts=cohorts)


def token_of(reduction: Reduction, schedule: Schedule, folded: str | None = None) -> str:
    """The scheduler reuses a live key, so the token covers every task's exact inputs."""
    inputs = [
        (each.array.token, type(each.source).__name__, each.shape, each.view)
        for each in reduction.inputs
    ]
    called = [array.token for array in filter(None, [*reduction.called, reduction.awaited])]
    settings = reduction.request.token, reduction.presentation, reduction.device, schedule.fan_in
    text = repr((settings, inputs, called, schedule.digest, folded))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
