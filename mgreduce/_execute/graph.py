"""The graph executor: turns a plan into Dask arrays. It can run any plan, on any scheduler."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

import dask.array as da
from toolz import concat, groupby, merge, unique

from mgreduce._backends.moving import is_on_gpu
from mgreduce._compat.arrays import lazily_on_host
from mgreduce._compat.graphs import Chunked, made_again, meta_of, rechunked
from mgreduce._execute.stage_tasks import StageTasks, in_the_same_tasks
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.plan import Plan, by_result
from mgreduce._plan.rewrites import make_in_folds, postpone_scans, share_reads
from mgreduce._plan.sources import Absent, Input, Uncomputed, mark, result_layers
from mgreduce._plan.stages import Decide, Produced, Stage


class LazyResults:
    """A new stage's results as plain Dask arrays, whose graphs work wherever Dask computes them."""

    def __init__(self, stage: KernelStage) -> None:
        self.stage, self._tasks = stage, _standalone_tasks(stage)

    def arrays(self) -> list[da.Array]:
        """Returns new arrays at each call, since the caller may change them in place."""
        results = self._tasks.results()
        if not self.stage.results:
            self.stage = replace(self.stage, results=tuple([result.name for result in results]))
        for result in results:
            mark(result, Produced(result.name, self.stage, is_on_gpu(meta_of(result))))
        return results


def _standalone_tasks(stage: KernelStage) -> StageTasks:
    if stage.depth.reads_again:
        [stage] = _reading_again([stage], _earlier_results([stage], ()))
    return StageTasks(stage)


class Graph:
    """Dask arrays for the results of a plan whose stages a rewrite has changed.

    The other results keep the arrays that they came with.
    """

    def __init__(self, plan: Plan, may_make_chunks: bool) -> None:
        """Pass `may_make_chunks` only if Dask computes nothing else: see `make_in_folds`."""
        references = concat([plan.wanted, *(stage.needs for stage in plan.stages)])
        self._unchanged = {id(result.stage) for result in references}
        plan = share_reads(postpone_scans(plan))
        self.plan = plan = make_in_folds(plan) if may_make_chunks else plan
        self._arrays: dict[str, da.Array] = {}
        self._tasks: dict[Stage, StageTasks] = {}
        for _, stages in sorted(groupby(lambda stage: stage.depth.sweep, plan.stages).items()):
            self._add_sweep([stage for stage in stages if not plan.is_pinned(stage)])

    def array_for(self, result: Produced, original: da.Array) -> da.Array:
        if (array := self._arrays.get(result.name)) is None:
            return original
        return lazily_on_host(array) if is_on_gpu(meta_of(array)) and not result.on_gpu else array

    def tasks_of(self, stage: KernelStage) -> StageTasks:
        return self._tasks.get(stage) or _standalone_tasks(stage)

    def homes(self) -> dict[Any, str]:
        return merge(tasks.homes() for tasks in self._tasks.values())

    def compute(
        self, wanted: Sequence[tuple[Produced, da.Array]], compute: Callable[..., Sequence[Any]]
    ) -> Sequence[Any]:
        """Returns the wanted results' values. `compute` is the Dask function that runs them."""
        makers = by_result(self.plan.stages)
        stage, *others = {makers[result.name] for result, _ in wanted}
        names = {result.name for result, _ in wanted}
        if not others and len(names) > 1 and isinstance(stage, KernelStage):
            tasks = self.tasks_of(stage)
            if len(tasks.schedule.outputs) == 1 and not self.plan.is_pinned(stage):
                # Dask ends each array with two tasks of its own, which take 5 ms on a cluster.
                numbers = [(stage.results.index(r.name), r.on_gpu) for r, _ in wanted]
                [values] = compute(tasks.bundle(numbers))
                return [values[number].copy() for number in range(len(wanted))]
        for result, array in wanted:  # An array may have been rechunked, to match Dask's result.
            stage = makers[result.name]
            is_recut = array.name != result.name and result.name not in self._arrays
            if is_recut and isinstance(stage, KernelStage) and not self.plan.is_pinned(stage):
                self._add(stage, self.tasks_of(stage))
        return compute(*[self.array_for(result, array) for result, array in wanted])

    def _add_sweep(self, stages: list[Stage]) -> None:
        kernels = [stage for stage in stages if isinstance(stage, KernelStage)]
        names = set(concat(stage.results for stage in stages))
        earlier = [self._input(input_, None) for input_ in _earlier_results(kernels, names)]
        again = dict(zip(kernels, _reading_again(kernels, earlier), strict=True))
        for stage in stages:
            if isinstance(stage, Decide):
                self._add_decision(stage)
            elif isinstance(stage, KernelStage) and stage.results[0] not in self._arrays:
                family = next((f for f in self.plan.together if stage.results[0] in f), None)
                if family:
                    members = [self._rewired(s) for s in kernels if s.results[0] in family]
                    for member, tasks in zip(members, in_the_same_tasks(members), strict=True):
                        self._add(member, tasks)
                elif self._has_changed(again[stage]):
                    self._add(stage, StageTasks(self._rewired(again[stage])))

    def _has_changed(self, stage: KernelStage) -> bool:
        reads_new = any(need.name in self._arrays for need in stage.needs)
        return reads_new or stage.request.maps or id(stage) not in self._unchanged

    def _add(self, stage: Stage, tasks: StageTasks) -> None:
        self._arrays.update(zip(stage.results, tasks.results(), strict=True))
        self._tasks[stage] = tasks

    def _add_decision(self, stage: Decide) -> None:
        if any(need.name in self._arrays for need in stage.needs):
            pairs = zip(stage.sources, stage.arguments, strict=True)
            arguments = [self.array_for(made, array) if made else array for made, array in pairs]
            self._arrays[stage.results[0]] = stage.in_graph(*arguments)

    def _rewired(self, stage: KernelStage) -> KernelStage:
        """The stage with its inputs replaced by the rewritten arrays of earlier results."""
        awaited = stage.called.awaited and self._input(stage.called.awaited, None)
        inputs = tuple([self._input(input_, stage) for input_ in stage.inputs])
        return replace(stage, inputs=inputs, called=stage.called._replace(awaited=awaited))

    def _input(self, input_: Input, reader: KernelStage | None) -> Input:
        if input_.result not in self._arrays:
            return input_
        array = Chunked.of(self._arrays[input_.result])
        if reader is None:
            return input_._replace(array=array)
        unrechunked = input_.reading(array, reader.parted.chunks)
        return unrechunked or input_._replace(array=rechunked(array, input_.array.chunks))


def _earlier_results(stages: Sequence[KernelStage], excluded: Iterable[str]) -> list[Input]:
    inputs = concat((*stage.inputs, stage.called.awaited) for stage in stages)
    results = {input_.result: input_ for input_ in inputs if input_ and _is_worth_awaiting(input_)}
    return [results[name] for name in sorted(results.keys() - set(excluded))]


def _is_worth_awaiting(input_: Input) -> bool:
    """Whether to wait for this result. A scan's is as large as the chunks that waiting spares."""
    return isinstance(input_.source, Produced) and input_.source.stage.kind != "Scan"


def _reading_again(stages: Sequence[KernelStage], earlier: Sequence[Input]) -> list[KernelStage]:
    """Gives the stages of a sweep new tasks for the lazy chunks that an earlier sweep has read.

    Sharing the earlier sweep's tasks would keep all its chunks in memory. The new tasks wait for
    the `earlier` results.
    """

    def is_again(stage: KernelStage, input_: Input) -> bool:
        from_dask = isinstance(input_.source, Absent) and not stage.is_read_by_folds(input_)
        return from_dask and input_.array.token in stage.depth.reads_again

    wanted = (a.array for s in stages if s.depth.reads_again for a in s.inputs if is_again(s, a))
    if not (earlier and (arrays := list(unique(wanted, lambda array: array.key)))):
        return list(stages)
    shared = set(concat(map(result_layers, arrays)))
    copies = made_again(arrays, [input_.array for input_ in earlier], shared)
    made = {array.key: copy for array, copy in zip(arrays, copies, strict=True)}

    def renewed(stage: KernelStage) -> KernelStage:
        if not any(is_again(stage, input_) for input_ in stage.inputs):
            return stage
        inputs = [
            a._replace(array=made[a.array.key], source=Uncomputed()) if is_again(stage, a) else a
            for a in stage.inputs
        ]
        return replace(stage, inputs=tuple(inputs))

    return [*map(renewed, stages)]
