"""Builds the lazy graph: fold groups of chunks, merge their partials as a tree, finalize."""

import hashlib
import operator
from collections.abc import Sequence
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
from mgreduce._pipeline.dask_internals import TaskLayer, with_layer
from mgreduce._pipeline.grouping import group_chunks
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.reduction import Reduction
from mgreduce._pipeline.schedule import Group, OutputChunk, make_schedule
from mgreduce._pipeline.sources import Input, Resident, pick


class Graph:
    def __init__(self, reduction: Reduction) -> None:
        request, inputs, self._presentation, self._device, split_every = reduction
        self._reduction, self._request = reduction, request
        grouping = group_chunks(request, inputs)
        self.schedule = make_schedule(request, reduction.first.chunks, grouping, split_every)
        self._needed = [each for each in inputs if not reduction.reads_for_itself(each)]
        self._token = self._hash()
        self._name = f"{request.label}-{self._token}"
        self._numbers = count()
        self.tasks: dict[Any, Task] = {}
        self._final_keys = [self._add(output) for output in self.schedule.outputs]

    def results(self) -> list[da.Array]:
        request = self._request
        # Tasks hold futures themselves, which spares Dask sending and optimizing a layer of them.
        lazy: list[Any] = [a for a, source in self._needed if not isinstance(source, Resident)]
        layer: dict[Any, Any] = dict(self.tasks)
        resident = [
            source.futures.flat for _, source in self._needed if isinstance(source, Resident)
        ]
        if futures := [*chain.from_iterable(resident)]:
            layer[f"inputs-{self._token}"] = futures  # for futures_of to find. Culling drops it
        graph = HighLevelGraph.from_collections(self._name, TaskLayer(layer), dependencies=lazy)
        if len(request.results) == 1 and not request.results[0].trailing:
            return [self._array(graph, self._name, request.results[0])]
        return [self._pick(graph, number) for number in range(len(request.results))]

    def _pick(self, graph: HighLevelGraph, number: int) -> da.Array:
        result = self._request.results[number]
        name = f"{self._request.label}-pick-{number}-{self._token}"
        index = number if len(self._request.results) > 1 else ...
        picks = {}
        for final in self._final_keys:
            key = (name, *final[1:], *[0] * len(result.trailing))
            picks[key] = Task(key, operator.getitem, TaskRef(final), index)
        return self._array(with_layer(graph, name, TaskLayer(picks), self._name), name, result)

    def _array(self, graph: HighLevelGraph, name: str, result: Result) -> da.Array:
        chunks = self._with_reduced_axes(self.schedule.kept_chunks, (1,))
        chunks += tuple((length,) for length in result.trailing)
        dtype = self._request.outputs[result.outputs[0]].dtype
        with using_gpu(self._device.home):
            meta = empty_meta(len(chunks), dtype, self._presentation.on_gpu, bool(result.masks))
        return da.Array(graph, name, chunks, meta=meta)

    def _with_reduced_axes(self, per_kept_axis: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        items = list(per_kept_axis)
        for axis in self._request.axes if self._presentation.keepdims else ():
            items.insert(axis, filler)
        return tuple(items)

    def _add(self, output: OutputChunk) -> tuple[Any, ...]:
        final = (self._name, *self._with_reduced_axes(output.place, 0))
        if len(output.groups) == 1:
            self._fold(final, output, output.groups[0], self._presentation)
            return final
        partials = [self._fold(self._key("fold"), output, group) for group in output.groups]
        while len(partials) > (fan_in := self.schedule.fan_in):
            partials = [self._merge(batch) for batch in partition_all(fan_in, partials)]
        self._task(
            final,
            tasks.finalize_partials,
            self._request,
            self._presentation,
            self._device,
            *partials,
        )
        return final

    def _fold(
        self, key: Any, output: OutputChunk, group: Group, presentation: Presentation | None = None
    ) -> TaskRef:
        columns = [self._chunks(each, group.indices) for each in self._needed]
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

    def _hash(self) -> str:
        """The scheduler reuses a live key, so the token covers every task's exact inputs."""
        settings = self._request, self._presentation, self._device, self.schedule.fan_in
        inputs = [(array.name, type(source).__name__) for array, source in self._reduction.inputs]
        digest = hashlib.blake2b(repr((settings, inputs)).encode(), digest_size=16)
        for output in self.schedule.outputs:
            digest.update(repr((output.place, output.shape)).encode())
            for group in output.groups:
                digest.update(repr(group.indices.shape).encode())
                digest.update(group.indices.tobytes() + group.extents.tobytes())
        return digest.hexdigest()
