"""Builds one stage's tasks: fold batches of chunks, merge their partials as a tree, finalize."""

import hashlib
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from toolz import partition_all

from mgreduce._backends.moving import using_gpu
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.arrays import empty_meta
from mgreduce._compat.graphs import (
    ArrayForm,
    DeferredLayer,
    TaskLayer,
    for_each_chunk,
    graph_over,
    prefix_without_alias,
    with_layer,
)
from mgreduce._core.request import Array, Request, Result, Shape
from mgreduce._core.views import Along
from mgreduce._execute import tasks
from mgreduce._execute.folds import Fold, cut_out, fold_for
from mgreduce._plan.batches import batch_chunks, blocks_for_all
from mgreduce._plan.halos import Halo, halos_of, partly_read_rows, within_chunk
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.scans import has_totals, inner_rows, line_of, scan_schedule
from mgreduce._plan.schedule import Batch, Batching, OutputChunk, Schedule, make_schedule
from mgreduce._plan.seams import seams_in
from mgreduce._plan.sources import (
    NOWHERE,
    Input,
    MadeInFolds,
    Resident,
    Uncomputed,
    holders_of,
    pick,
)

# With no limit on their bytes, output chunks end only where batches do. So a batch that several
# stages share feeds just one output chunk of each.
_NO_LIMIT = 1 << 62


def meta_for(request: Request, result: Result, ndim: int, device: DeviceChoice) -> Array:
    dtype = request.outputs[result.outputs[0]].dtype
    with using_gpu(device.home):
        return empty_meta(ndim, dtype, device.results_on_gpu, bool(result.masks))


class FoldLayer(NamedTuple):
    """A graph layer with a task for each fold of a schedule, keyed by the fold's first chunk."""

    name: str
    schedule: Schedule
    graph: HighLevelGraph


class StageTasks:
    """Gives a stage's results their names and chunks now, and their tasks when Dask looks."""

    def __init__(self, stage: KernelStage, folded: FoldLayer | None = None) -> None:
        self.stage, self._request = stage, stage.request
        # Chunks are located now. When tasks are made, Dask holds a lock that its loop may wait for.
        for source in stage.residents:
            source.locate_unless_known()
        self.schedule = folded.schedule if folded else _usual_schedule(stage)
        self._token = _token_of(stage, self.schedule, folded and folded.name)
        self._name = f"{self._request.label}-{self._token}"
        self._shared_folds = folded
        self._forms: dict[str, ArrayForm] = {}  # of the results, for a repeated call

    @cached_property
    def _folded(self) -> FoldLayer | None:
        return self._shared_folds or _folds_of_single_chunks(self.stage, self.schedule, self._token)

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
        """One array for several results of one chunk each. `tasks.bundled` gives its value."""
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
        inputs = self.stage.from_dask
        arrays = [a.array for a in inputs if not isinstance(a.source, Resident | MadeInFolds)]
        arrays += [awaited.array] if (awaited := self.stage.called.awaited) else []
        return graph_over(arrays, self._name, layer)

    @property
    def task_count(self) -> int:
        in_layer = sum(isinstance(task, Task) for task in self._layer().values())
        return in_layer + (self.stage.parted.npartitions if self._folded else 0)

    def homes(self) -> dict[Any, str]:
        """For each chunk of a persisted expression, the worker that holds what it is made from."""
        stage = self.stage
        if not (stage.called.is_persisted and isinstance(stage.lead, Resident)):
            return {}
        [holders] = holders_of(stage.inputs[:1], stage.parted.chunks)
        homes = {}
        for output in self.schedule.outputs:
            indices, _, extents = output.batches[0]
            largest = indices[extents.prod(axis=1).argmax()]
            homes[self._final_key(output)] = str(holders[tuple(largest)])
        return {key: home for key, home in homes.items() if home != NOWHERE}

    def _layer(self) -> dict[Any, Any]:
        folded = self._folded.name if self._folded else None
        tree_class = _ScanTasks if self._request.scan else _MergeTree
        tree = tree_class(self.stage, self.schedule.fan_in, self._token, folded)
        for output in self.schedule.outputs:
            tree.add(self._final_key(output), output)
        layer: dict[Any, Any] = tree.tasks
        for input_ in self.stage.inputs:
            layer |= input_.source.shared if isinstance(input_.source, MadeInFolds) else {}
        if futures := [f for source in self.stage.residents for f in source.futures.flat]:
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
        if (form := self._forms.get(name)) and not dask.config.get("array_plugins", ()):
            return form.over(graph)
        chunks = self._with_reduced_axes(self.schedule.output_chunks, (1,))
        chunks = (*zip(result.leading), *chunks, *zip(result.trailing))
        meta = meta_for(self._request, result, len(chunks), self.stage.called.device)
        self._forms[name] = ArrayForm(array := da.Array(graph, name, chunks, meta=meta))
        return array

    def _with_reduced_axes(self, per_output_axis: Sequence[Any], filler: Any) -> tuple[Any, ...]:
        items = list(per_output_axis)
        for axis in self._request.dropped_axes if self.stage.called.presentation.keepdims else ():
            items.insert(axis, filler)
        return tuple(items)


def _folds_of_single_chunks(stage: KernelStage, schedule: Schedule, token: str) -> FoldLayer | None:
    """A layer of one fold a chunk, which Dask fuses with what makes the chunks, or None."""
    if not any(isinstance(input_.source, Uncomputed) for input_ in stage.large):
        return None
    if stage.request.index_spacing:  # other tasks measure the chunks, unseen by Dask's join
        return None
    if stage.request.scan:  # several tasks read each chunk
        return None
    if stage.called.awaited or stage.parted.numblocks != stage.whole.numblocks:
        return None
    if sum(len(output.batches) for output in schedule.outputs) < stage.parted.npartitions:
        return None
    arrays: list[Any] = [(a.array, _matching_axes(a, stage)) for a in stage.from_dask]
    if any(axes is None or array.layer is None for array, axes in arrays):
        return None
    label = stage.request.label
    name = f"{label}-fold-{token}"
    if len(schedule.outputs[0].batches) == 1:
        name = f"{label}-{token}-fold"  # which Dask joins with the result's key, as one name
    elif prefix := prefix_without_alias([array for array, _ in arrays]):
        name = f"{prefix}-{token}-{label}-fold"
    calls = {at: partial(tasks.fold_chunks, fold, how) for at, fold, how in _folds(stage, schedule)}
    return FoldLayer(name, schedule, for_each_chunk(name, calls, stage.parted.numblocks, arrays))


def _folds(stage: KernelStage, schedule: Schedule) -> Iterator[tuple[Shape, Fold, Any]]:
    """Yields each fold's first chunk, the fold, and the presentation if it needs no merge."""
    for output in schedule.outputs:
        presentation = stage.called.presentation if len(output.batches) == 1 else None
        for batch in output.batches:
            yield tuple(batch.indices[0].tolist()), fold_for(stage, output, batch), presentation


def _labelled(stage: KernelStage, fold: Fold) -> Fold | Task:
    """A fold as a task's argument. If an earlier pass finds its labels, Dask first puts them in."""
    awaited = stage.called.awaited
    return Task(None, fold.with_labels, TaskRef((awaited.array.name,))) if awaited else fold


def _matching_axes(input_: Input, stage: KernelStage) -> Sequence[int] | None:
    """The stage's axis for each of the input's, or None if their chunks don't correspond."""
    chunks = stage.parted.chunks
    if input_.cut is None:
        return range(len(chunks))
    axes: list[int | None] = []
    for along, lengths in zip(input_.cut.view, input_.array.chunks, strict=True):
        if len(lengths) == 1:  # an axis of one chunk matches any spare one
            axes.append(None)
            continue
        # In place of an empty chunk, a cut takes the next one.
        axis = along.axis
        if axis is None or along != Along(axis) or lengths != chunks[axis] or 0 in lengths:
            return None
        axes.append(axis)
    spare = (axis for axis in range(len(chunks)) if axis not in axes)
    return [next(spare) if a is None else a for a in axes] if len(axes) <= len(chunks) else None


class _MergeTree:
    def __init__(self, stage: KernelStage, fan_in: int, token: str, folded: str | None) -> None:
        """`folded` names a layer that has done the folds already."""
        self._stage, self._fan_in = stage, fan_in
        self._request = stage.request.for_partials
        self._token, self._numbers, self._folded = token, count(), folded
        self._holders = holders_of(stage.inputs[:1], stage.parted.chunks)
        self._has_halos, self._halos = _has_halos(stage), dict[tuple[int, Halo], TaskRef]()
        self.tasks: dict[Any, Task | Alias] = {}

    def add(self, final: Any, output: OutputChunk) -> None:
        presentation, device = self._stage.called.presentation, self._stage.called.device
        if len(output.batches) == 1:
            self._fold(final, output, output.batches[0], presentation)
            return
        partials = [self._fold(self._key("fold"), output, batch) for batch in output.batches]
        while len(partials) > self._fan_in:
            partials = [self._merge(group) for group in partition_all(self._fan_in, partials)]
        self._task(final, tasks.finalize_partials, self._request, presentation, device, *partials)

    def _fold(
        self, key: Any, output: OutputChunk, batch: Batch, presentation: Presentation | None = None
    ) -> TaskRef:
        if self._folded:
            folded = (self._folded, *batch.indices[0].tolist())
            if presentation:
                self.tasks[key] = Alias(key, folded)
            return TaskRef(folded)
        fold, chunks = self._arguments(output, batch)
        function = tasks.map_chunk if self._stage.called.is_persisted else tasks.fold_chunks
        return self._task(key, function, _labelled(self._stage, fold), presentation, *chunks)

    def _arguments(self, output: OutputChunk, batch: Batch) -> tuple[Fold, list[TaskRef]]:
        """The fold of a batch, and its chunks. A task of its own cuts out each halo."""
        stage, trimmed, columns = self._stage, {}, []
        for number, input_ in enumerate(stage.inputs):
            if not stage.is_read_by_folds(input_):
                columns.append(column := _chunks(input_, input_.places(*batch[:2])))
                if self._has_halos and (rows := self._rows_to_trim(input_, output, batch)).any():
                    trimmed[number] = rows
                    halos = halos_of(input_, batch, rows)
                    for row, halo in zip(*rows.nonzero(), halos, strict=True):
                        column[row] = self._halo(number, halo, column[row])
        chunks = [*chain.from_iterable(zip(*columns, strict=True))]
        return fold_for(stage, output, batch, trimmed), chunks

    def _rows_to_trim(self, input_: Input, output: OutputChunk, batch: Batch) -> np.ndarray:
        """Flags the rows whose whole chunks would travel, or stay in memory, for a thin halo.

        Dask drops one copy of a chunk that has travelled, and that may be the original.
        """
        is_inside = inner_rows(self._stage.request, output, batch)
        if not (isinstance(input_.source, Resident) and self._holders):
            return ~is_inside & partly_read_rows(input_, batch)
        largest = np.where(is_inside, batch.extents.prod(axis=1), -1).argmax()
        home = self._holders[0][tuple(batch.indices[largest])]
        is_remote = np.array(pick(input_.source.holders, input_.places(*batch[:2]))) != home
        return is_remote & partly_read_rows(input_, batch)

    def _halo(self, number: int, halo: Halo, chunk: TaskRef) -> TaskRef:
        if (number, halo) not in self._halos:
            # Named by what it holds, since chunks may move between two graphs of the same token.
            key = f"{self._request.label}-halo-{self._token}", number, *chain(*halo)
            box = within_chunk(self._stage.inputs[number], halo)
            self._halos[number, halo] = self._task(key, cut_out, chunk, *box)
        return self._halos[number, halo]

    def _merge(self, partials: Sequence[TaskRef]) -> TaskRef:
        if len(partials) == 1:
            return partials[0]
        return self._task(self._key("merge"), tasks.merge_partials, self._request, *partials)

    def _key(self, step: str) -> tuple[str, int]:
        return f"{self._request.label}-{step}-{self._token}", next(self._numbers)

    def _task(self, key: Any, *call: Any) -> TaskRef:
        self.tasks[key] = Task(key, *call)
        return TaskRef(key)


class _ScanTasks(_MergeTree):
    """A task for each output chunk, which gets the halos of its windows, or a carry.

    The totals of a cumulative scan are folded side by side. Only their merges wait for each other.
    """

    def __init__(self, stage: KernelStage, fan_in: int, token: str, folded: str | None) -> None:
        super().__init__(stage, fan_in, token, folded)
        self._request = stage.request.for_totals
        self._carries: dict[Shape, TaskRef] = {}  # for the next output chunk of each line

    def add(self, final: Any, output: OutputChunk) -> None:
        stage, [batch], [axis] = self._stage, output.batches, self._request.axes
        (fold, chunks), presentation = self._arguments(output, batch), stage.called.presentation
        if carry := self._carries.get(line := line_of(output, axis)):
            self._task(final, tasks.scan_chunks, fold, presentation, carry, *chunks)
        else:
            self._task(final, tasks.fold_chunks, fold, presentation, *chunks)
        if has_totals(stage, output):
            key = self._key("fold")
            total = self._task(key, tasks.fold_chunks, fold.for_totals(), None, *chunks)
            self._carries[line] = self._merge([carry, total] if carry else [total])


def _has_halos(stage: KernelStage) -> bool:
    return any(stage.halo) or bool(stage.residents and seams_in(stage.whole.chunks, stage.inputs))


def _chunks(input_: Input, places: np.ndarray) -> list[TaskRef]:
    if isinstance(input_.source, Resident):
        return pick(input_.source.futures, places)
    if isinstance(input_.source, MadeInFolds):
        return pick(input_.source.tasks, places)
    return [TaskRef((input_.array.name, *place)) for place in places.tolist()]


def _schedule(stage: KernelStage, batching: Batching, output_bytes: int | None = None) -> Schedule:
    if stage.request.scan:
        on_gpu = stage.whole.on_gpu or any(source.on_gpu for source in stage.residents)
        return scan_schedule(stage, batching.owners, on_gpu)
    chunks, split_every = stage.parted.chunks, stage.called.split_every
    return make_schedule(stage.request, chunks, batching, split_every, output_bytes, stage.cohorts)


def _usual_schedule(stage: KernelStage) -> Schedule:
    split_every = stage.called.split_every
    return stage.remembered(lambda: _schedule(stage, batch_chunks(stage)), "schedule", split_every)


def _token_of(stage: KernelStage, schedule: Schedule, folded: str | None = None) -> str:
    """A token of every task's exact inputs, since the scheduler reuses any key that is live."""
    called = stage.called
    inputs = [
        (input_.array.token, type(input_.source).__name__, input_.shape, input_.view, input_.lookup)
        for input_ in filter(None, (*stage.inputs, called.awaited))
    ]
    bundles = [a.source.bundles for a in stage.inputs if isinstance(a.source, MadeInFolds)]
    request, fan_in = stage.request, schedule.fan_in
    settings: Any = request.token, called.presentation, called.device, fan_in, bundles
    if _has_halos(stage):  # which halos are cut out depends on where the chunks lie
        settings += (tokenize([source.holders for source in stage.residents]),)
    text = repr((settings, inputs, [a.token for a in called.arrays], schedule.digest, folded))
    return hashlib.blake2b(text.encode(), digest_size=16).hexdigest()


def in_the_same_tasks(stages: Sequence[KernelStage]) -> list[StageTasks]:
    """Builds shared tasks for stages that read the same parts of files, so each is read once."""
    blocks = blocks_for_all(stages)
    schedules = [_schedule(stage, blocks, _NO_LIMIT) for stage in stages]
    token = tokenize([*map(_token_of, stages, schedules)])
    name, layers = f"folds-{token}", dict[str, dict[Any, Task]]()
    folds: dict[Any, list[Any]] = defaultdict(list)
    for number, (stage, schedule) in enumerate(zip(stages, schedules, strict=True)):
        picks = layers[picked := f"fold-{number}-{token}"] = {}
        for index, fold, presentation in _folds(stage, schedule):
            folds[name, *index] += _labelled(stage, fold), presentation
            key = picked, *index
            picks[key] = Task(key, operator.getitem, TaskRef((name, *index)), number)
    layer = TaskLayer({key: Task(key, tasks.fold_together, *args) for key, args in folds.items()})
    graph = graph_over([s.called.awaited.array for s in stages if s.called.awaited], name, layer)
    return [
        StageTasks(
            stage, FoldLayer(picked, schedule, with_layer(graph, picked, TaskLayer(picks), name))
        )
        for stage, schedule, (picked, picks) in zip(stages, schedules, layers.items(), strict=True)
    ]
