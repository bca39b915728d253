"""Rewrites a plan into one that gives the same results with fewer launches, reads or tasks."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from math import isnan, prod
from typing import Any

import numpy as np
from toolz import concat, groupby, unique

from mgreduce._compat.graphs import layer_names
from mgreduce._core.expression import needed
from mgreduce._core.fusion import joined
from mgreduce._core.trees import Script, merged
from mgreduce._core.views import compact_shape
from mgreduce._plan.kernel_stages import KernelStage, is_better_read_again, read_by_dask
from mgreduce._plan.making import inputs_to_make, made_in_folds
from mgreduce._plan.plan import Plan, by_result, left_to_dask, linked
from mgreduce._plan.sources import MOST_ABSENT, Absent, InFile, Input, fitness_to_lead
from mgreduce._plan.stages import Stage

# A thread keeps a state in its registers, which hold 1,020 bytes.
_MOST_STATE_BYTES = 512


def share_launches(plan: Plan) -> Plan:
    """Joins the reductions of a level that have the same axes and a source in common."""
    stages = [stage for stage in plan.rewritable if _may_join(stage)]
    if len(stages) < 2:
        return plan
    families = linked([[*_sources_to_share(stage)] for stage in stages])
    launches = concat(_launches([stages[number] for number in family]) for family in families)
    return plan.with_stages(_joined(launch) for launch in launches if len(launch) > 1)


def _may_join(stage: KernelStage) -> bool:
    is_sized = not isnan(prod(stage.whole.shape))
    return is_sized and stage.request.merges and stage.called.awaited is None


def _sources_to_share(stage: KernelStage) -> Iterator[Hashable]:
    called, request = stage.called, stage.called.request
    groups: Hashable = request.groups
    for label in request.terms[0].label_nodes:
        load = request.nodes[needed(request.nodes, [label])[0]]
        groups = groups, called.arrays[request.parts[load.detail].array].key
    work = stage.whole.chunks, request.axes, request.reproducible, groups
    settings = called.presentation, called.device, called.split_every
    for input_ in called.large:
        yield stage.depth.level, stage.depth.sweep, work, settings, input_.array.key, input_.view


def _launches(family: Sequence[KernelStage]) -> list[list[KernelStage]]:
    launches: list[list[KernelStage]] = [[]]
    for stage in family:
        if not _fit_together([*launches[-1], stage]):
            launches.append([])
        launches[-1].append(stage)
    return launches


def _fit_together(stages: Sequence[KernelStage]) -> bool:
    large = concat(stage.large for stage in stages)
    absent = {input_.array.key for input_ in large if isinstance(input_.source, Absent)}
    state_bytes = sum(stage.request.state.itemsize for stage in stages)
    return state_bytes <= _MOST_STATE_BYTES and len(absent) <= MOST_ABSENT


def _joined(stages: Sequence[KernelStage]) -> KernelStage:
    stages = sorted(stages, key=lambda stage: fitness_to_lead(stage.called.inputs[0]), reverse=True)
    calls = [stage.called for stage in stages]
    inputs = [*unique(concat(call.inputs for call in calls), lambda input_: input_.key)]
    leaves = {input_.key: number for number, input_ in enumerate(inputs)}
    script = merged(
        [call.script or Script.reading(_dtypes(call.inputs)) for call in calls],
        [[leaves[input_.key] for input_ in call.inputs] for call in calls],
        _dtypes(inputs),
    )
    # An array that several were called with becomes one root, so that its masks are read once.
    roots = dict(zip(script.roots, concat(call.arrays for call in calls), strict=True))
    numbers = (list(roots).index(root) for root in script.roots)
    request = joined(
        tuple([call.request for call in calls]),
        tuple([tuple([next(numbers) for _ in call.arrays]) for call in calls]),
    )
    script = script._replace(roots=tuple(roots))
    is_plain = script == Script.reading(script.dtypes) and not any(input_.cut for input_ in inputs)
    called = calls[0]._replace(
        request=request,
        arrays=(calls[0].arrays[0], *list(roots.values())[1:]),
        script=None if is_plain else script,
        inputs=tuple(inputs),
    )
    stage = KernelStage.of(called, tuple(concat(stage.results for stage in stages)))
    # Later stages were planned for the depth that these stages had, so that must stay.
    again = frozenset(concat(stage.depth.reads_again for stage in stages))
    depth = stage.depth._replace(sweep=stages[0].depth.sweep, reads_again=again)
    return replace(stage, depth=depth)


def _dtypes(inputs: Sequence[Input]) -> tuple[np.dtype, ...]:
    return tuple([input_.array.dtype for input_ in inputs])


def postpone_scans(plan: Plan) -> Plan:
    """Gives a scan a later read if its reader must wait for a reduction of the same source.

    In `cumsum(x) < sum(x) / 2`, all of the scan's result would otherwise wait in memory.
    """
    scans = [stage for stage in plan.rewritable if stage.request.scan and not stage.needs]
    for scan in () if plan.pinned else scans:
        absent = [input_ for input_ in scan.called.large if isinstance(input_.source, Absent)]
        again = frozenset(input_.array.token for input_ in absent if is_better_read_again(input_))
        if not again or any(input_.cut for input_ in absent):
            continue
        makers, followers, awaited = by_result(plan.stages), set[Stage]([scan]), []
        for stage in plan.stages:
            if not followers.isdisjoint(needed := {makers[need.name] for need in stage.needs}):
                followers.add(stage)
                others = (other for other in needed - followers if other.kind != "Scan")
                awaited += [other.depth.sweep for other in others if again & other.depth.absent]
        if awaited:
            inputs = tuple(map(read_by_dask, scan.inputs))  # Only Dask's own reads can wait.
            later = replace(scan, inputs=inputs, depth=scan.depth._replace(reads_again=again))
            plan, sweep = plan.with_stages([later]), max(awaited) + 1
            plan = plan.with_stages(
                replace(stage, depth=stage.depth._replace(sweep=max(stage.depth.sweep, sweep)))
                for stage in plan.stages
                if stage in followers
            )
    return plan


def share_reads(plan: Plan) -> Plan:
    """Lets the stages of a sweep that couldn't share a launch still read each file once.

    Stages that read the same parts, along any axes, fold them in the same tasks. For the others,
    Dask reads each chunk and hands it to all.
    """
    readers = [stage for stage in plan.rewritable if _reads_files(stage)]
    for stages in groupby(lambda stage: stage.depth.sweep, readers).values():
        if len(stages) > 1:
            plan = _share_sweep(plan, stages)
    return plan


def _reads_files(stage: KernelStage) -> bool:
    in_file = any(isinstance(input_.source, InFile) for input_ in stage.called.inputs)
    return in_file and prod(stage.whole.shape) > 0


def _share_sweep(plan: Plan, stages: Sequence[KernelStage]) -> Plan:
    results = set(concat(stage.results for stage in stages))
    fed = [stage for stage in stages if any(need.name in results for need in stage.needs)]
    feeding = {need.name for stage in fed for need in stage.needs}
    # Quantiles would rather read again than hold their strips, unless they feed a later stage.
    stages = [s for s in stages if not s.request.selects or s in fed or feeding & {*s.results}]
    families = list(groupby(_what_folds_read, map(_without_strips, stages)).values())
    by_dask = _read_too_often([family[0] for family in families])
    for family in families:
        if any(input_.array.name in by_dask for input_ in family[0].called.large):
            plan = plan.with_stages(
                replace(stage, inputs=tuple(map(read_by_dask, stage.inputs))) for stage in family
            )
        elif len(family) > 1:
            firsts = tuple([stage.results[0] for stage in family])
            plan = plan.with_stages(family)
            plan = replace(plan, together=(*plan.together, firsts))
    return plan


def _what_folds_read(stage: KernelStage) -> Hashable:
    """A key that is equal for the stages that one task can feed."""
    if stage.from_dask or stage.request.unfolds or not stage.request.merges:
        return stage
    return stage.whole.chunks, stage.called.device, *[input_.key for input_ in stage.called.inputs]


def _read_too_often(readers: Sequence[KernelStage]) -> set[str]:
    """The files of which these stages would read more than Dask, which reads each chunk once."""
    asked: Counter[str] = Counter()
    chunks: dict[str, set[int]] = defaultdict(set)
    files = {}
    for stage in readers:
        for input_ in stage.called.large:
            if isinstance(input_.source, InFile):
                shape = compact_shape(input_.view, input_.shape) if input_.view else input_.shape
                asked[input_.array.name] += prod(shape)
                chunks[input_.array.name].update(input_.blocks_met(stage.parted.chunks).tolist())
                files[input_.array.name] = input_.array
    return {
        name
        for name, array in files.items()
        if asked[name] > array.chunk_elements.ravel()[[*chunks[name]]].sum()
    }


def _without_strips(stage: KernelStage) -> KernelStage:
    if not stage.has_strips:
        return stage
    whole_chunks = KernelStage.of(stage.called, stage.results, may_cut_strips=False)
    return replace(whole_chunks, depth=stage.depth)


def make_in_folds(plan: Plan) -> Plan:
    """Makes small lazy chunks several to a task, if all their readers can be rewritten.

    Use it only if Dask computes nothing beside the plan, which might read the same chunks and so
    have them made twice. For that reason a result's own graph never does this.
    """
    readers, links, rewritable = list[Any](), [], set(plan.rewritable)
    for stage in plan.stages:
        arrays, again = [*left_to_dask(stage)], stage.depth.reads_again
        arrays += [a.array for a in inputs_to_make(stage)] if stage in rewritable else []
        sweep = stage.depth.sweep if all(array.token in again for array in arrays) else 0
        names = concat(map(layer_names, arrays))
        if arrays:
            readers.append(stage)
            links.append([(sweep, name) for name in names])
    families = ([readers[number] for number in family] for family in linked(links))
    made = (made_in_folds(family) for family in families if rewritable.issuperset(family))
    return plan.with_stages(concat(made))
