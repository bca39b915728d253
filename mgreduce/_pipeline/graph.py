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

from mgreduce._backends.cuda import runtime
from mgreduce._backends.dispatch import Device
from mgreduce._core.request import Array, Request, Result
from mgreduce._pipeline import stored, tasks
from mgreduce._pipeline.grouping import group_chunks
from mgreduce._pipeline.layer import TaskLayer
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.schedule import Group, OutputChunk, make_schedule
from mgreduce._pipeline.workers import home_gpu


class Graph:
    """`arrays` have the first one's chunks, except on axes of length 1, which broadcast."""

    def __init__(
        self,
        request: Request,
        arrays: Sequence[da.Array],
        keepdims: bool,
        split_every: int | None,
        device: Device,
    ) -> None:
        self.grouping = group_chunks(request, arrays)
        self.schedule = make_schedule(request, arrays[0].chunks, self.grouping, split_every)
        self._request, self._device = request, device
        self._presentation = Presentation(runtime.is_device_array(arrays[0]._meta), keepdims)
        self._home = home_gpu(arrays[0]._meta, device)
        self._sources = tuple(map(stored.source_of, arrays))
        if not self._sources[0]:
            self._sources = (None,) * len(arrays)
        self._needed = [a for a, source in zip(arrays, self._sources, strict=True) if not source]
        self._stretched = tuple(
            tuple(
                own == 1 != whole for own, whole in zip(array.shape, arrays[0].shape, strict=True)
            )
            for array in arrays
        )
        self._token = self._hash([array.name for array in arrays])
        self._name = f"{request.label}-{self._token}"
        self._numbers = count()
        self.tasks: dict[Any, Task] = {}
        self._final_keys = [self._add(output) for output in self.schedule.outputs]

    def results(self) -> list[da.Array]:
        request = self._request
        # Tasks hold futures themselves, which spares Dask sending and optimizing a layer of them.
        lazy: list[Any] = [a for a in self._needed if a.name not in self.grouping.futures]
        layer: dict[Any, Any] = dict(self.tasks)
        if futures := [*chain.from_iterable(own.flat for own in self.grouping.futures.values())]:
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
        layers: dict[str, Any] = {**graph.layers, name: TaskLayer(picks)}
        needs = {**graph.dependencies, name: {self._name}}
        return self._array(HighLevelGraph(layers, needs), name, result)

    def _array(self, graph: HighLevelGraph, name: str, result: Result) -> da.Array:
        chunks = self._with_reduced_axes(self.schedule.kept_chunks, (1,))
        chunks += tuple((length,) for length in result.trailing)
        dtype = self._request.outputs[result.outputs[0]].dtype
        if result.masks:
            # Dask would turn a 0-d meta that isn't masked into a plain one.
            meta: Array = np.ma.masked_all((0,) * len(chunks), dtype)
        elif self._presentation.on_gpu:
            with runtime.on_gpu(self._home):
                meta = runtime.empty_meta(len(chunks), dtype)
        else:
            meta = np.empty((0,) * len(chunks), dtype)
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
            final, tasks.finalize_partials, self._request, self._presentation, self._home, *partials
        )
        return final

    def _fold(
        self, key: Any, output: OutputChunk, group: Group, presentation: Presentation | None = None
    ) -> TaskRef:
        columns = [self._chunks(array, group.indices) for array in self._needed]
        chunks = chain.from_iterable(zip(*columns, strict=True))
        fold = tasks.Fold(
            self._request,
            tuple(s and tasks.source_for(s, group.starts, group.extents) for s in self._sources),
            self._stretched,
            group.starts,
            group.extents,
            output.corner,
            output.shape,
            self._device,
            self._home,
            self.grouping.kind == "resident",
            presentation,
        )
        return self._task(key, tasks.fold_chunks, fold, *chunks)

    def _chunks(self, array: da.Array, indices: np.ndarray) -> list[TaskRef]:
        indices = indices % np.array(array.numblocks, int)
        if (futures := self.grouping.futures.get(array.name)) is not None:
            return futures[tuple(indices.T)].tolist()
        return [TaskRef((array.name, *index)) for index in indices.tolist()]

    def _merge(self, partials: Sequence[TaskRef]) -> TaskRef:
        if len(partials) == 1:
            return partials[0]
        return self._task(self._key("merge"), tasks.merge_partials, self._request, *partials)

    def _key(self, step: str) -> tuple[str, int]:
        return f"{self._request.label}-{step}-{self._token}", next(self._numbers)

    def _task(self, key: Any, *call: Any) -> TaskRef:
        self.tasks[key] = Task(key, *call)
        return TaskRef(key)

    def _hash(self, names: Sequence[str]) -> str:
        """The scheduler reuses a live key, so the token covers every task's exact inputs."""
        settings = self._request, self._presentation, self._device, self._home, self.schedule.fan_in
        inputs = names, self.grouping.kind, len(self._needed)
        digest = hashlib.blake2b(repr((settings, inputs)).encode(), digest_size=16)
        for output in self.schedule.outputs:
            digest.update(repr((output.place, output.shape)).encode())
            for group in output.groups:
                digest.update(repr(group.indices.shape).encode())
                digest.update(group.indices.tobytes() + group.extents.tobytes())
        return digest.hexdigest()
