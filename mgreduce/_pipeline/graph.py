"""Builds the lazy graph: fold groups of chunks, merge their partials as a tree, finalize."""

import hashlib
import operator
from collections.abc import Sequence
from itertools import count
from typing import Any

import dask.array as da
from dask.array.utils import meta_from_array
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef
from toolz import partition_all

from mgreduce._backends.cuda import runtime
from mgreduce._backends.dispatch import Device
from mgreduce._core.request import Request
from mgreduce._pipeline import tasks
from mgreduce._pipeline.schedule import Group, OutputChunk, Schedule, make_schedule


def reduce(
    request: Request,
    arrays: Sequence[da.Array],
    keepdims: bool,
    split_every: int | None,
    device: Device,
) -> list[da.Array]:
    """`arrays` have the first one's chunks, except on axes of length 1, which broadcast."""
    schedule = make_schedule(request, arrays[0].chunks, split_every)
    presentation = tasks.Presentation(runtime.is_device_array(arrays[0]._meta), keepdims)
    builder = _Builder(request, arrays, schedule, presentation, device)
    for output in schedule.outputs:
        builder.add(output)
    graph = HighLevelGraph.from_collections(builder.name, builder.layer, dependencies=arrays)

    chunks = list(schedule.kept_chunks)
    for axis in request.axes if keepdims else ():
        chunks.insert(axis, (1,))
    results = []
    for number, wanted in enumerate(request.outputs):
        name, own_graph = builder.name, graph
        if len(request.outputs) > 1:
            name = f"{request.label}-pick-{number}-{builder.token}"
            picks = {}
            for key in builder.final_keys:
                picks[name, *key[1:]] = Task(
                    (name, *key[1:]), operator.getitem, TaskRef(key), number
                )
            own_graph = HighLevelGraph(
                {**graph.layers, name: picks}, {**graph.dependencies, name: {builder.name}}
            )
        meta = meta_from_array(arrays[0]._meta, ndim=len(chunks), dtype=wanted.dtype)
        results.append(da.Array(own_graph, name, tuple(chunks), meta=meta))
    return results


class _Builder:
    def __init__(
        self,
        request: Request,
        arrays: Sequence[da.Array],
        schedule: Schedule,
        presentation: tasks.Presentation,
        device: Device,
    ) -> None:
        self._request, self._presentation, self._device = request, presentation, device
        self._fan_in = schedule.fan_in
        self._inputs = [(array.name, [n > 1 for n in array.numblocks]) for array in arrays]
        self.token = _token(schedule, request, self._inputs, presentation, device)
        self.name = f"{request.label}-{self.token}"
        self.layer: dict[Any, Task] = {}
        self.final_keys: list[tuple[Any, ...]] = []
        self._numbers = count()

    def add(self, output: OutputChunk) -> None:
        index = list(output.index)
        for axis in self._request.axes if self._presentation.keepdims else ():
            index.insert(axis, 0)
        final = (self.name, *index)
        self.final_keys.append(final)
        if len(output.groups) == 1:
            self._fold(final, output, output.groups[0], self._presentation)
            return
        partials = [self._fold(self._key("fold"), output, group) for group in output.groups]
        while len(partials) > self._fan_in:
            partials = [self._merge(batch) for batch in partition_all(self._fan_in, partials)]
        self._task(final, tasks.finalize_partials, self._request, self._presentation, *partials)

    def _fold(
        self,
        key: Any,
        output: OutputChunk,
        group: Group,
        presentation: tasks.Presentation | None = None,
    ) -> TaskRef:
        chunks = [
            TaskRef((name, *map(operator.mul, index, is_cut)))
            for index in group.indices.tolist()
            for name, is_cut in self._inputs
        ]
        fold = tasks.Fold(
            self._request, group.origins, group.extents, output.shape, self._device, presentation
        )
        return self._task(key, tasks.fold_chunks, fold, *chunks)

    def _merge(self, partials: Sequence[TaskRef]) -> TaskRef:
        if len(partials) == 1:
            return partials[0]
        return self._task(self._key("merge"), tasks.merge_partials, self._request, *partials)

    def _key(self, step: str) -> tuple[str, int]:
        return f"{self._request.label}-{step}-{self.token}", next(self._numbers)

    def _task(self, key: Any, *call: Any) -> TaskRef:
        self.layer[key] = Task(key, *call)
        return TaskRef(key)


def _token(schedule: Schedule, *settings: object) -> str:
    """The scheduler reuses a live key, so the token covers every task's exact inputs."""
    digest = hashlib.blake2b(repr((settings, schedule.fan_in)).encode(), digest_size=16)
    for output in schedule.outputs:
        digest.update(repr((output.index, output.shape)).encode())
        for group in output.groups:
            digest.update(repr(group.indices.shape).encode() + group.indices.tobytes())
    return digest.hexdigest()
