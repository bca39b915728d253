"""Lets reductions that can't share a launch, such as those along other axes, read a file once."""

import operator
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from math import prod
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from mgreduce._compat.graphs import TaskLayer, with_layer
from mgreduce._core.views import compact_shape
from mgreduce._execute import folds as tasks
from mgreduce._execute.graph import Folded, Graph, token_of
from mgreduce._plan.batches import blocks_for_all, chunk_elements
from mgreduce._plan.schedule import make_schedule
from mgreduce._plan.shortcuts import Shortcut, shortcut_to
from mgreduce._plan.sources import InFile, Uncomputed
from mgreduce._plan.stages import Reduction

# So that output chunks end only where blocks do, and a block feeds one of each reduction's.
_NO_LIMIT = 1 << 62


def sharing_reads(arrays: Iterable[Any]) -> dict[str, da.Array]:
    """By name, equal results in place of those that would read what others do."""
    wanted: dict[int, dict[str, Shortcut]] = defaultdict(dict)
    alike: dict[Hashable, dict[int, Reduction]] = defaultdict(dict)
    for array in arrays:
        if (own := shortcut_to(array)) and _reads_for_itself(own.reduction):
            wanted[id(own.reduction)][array.name] = own
            alike[_form(own.reduction)][id(own.reduction)] = own.reduction
    if len(wanted) < 2:
        return {}
    families = [[*own.values()] for own in alike.values()]
    read_again, replacements = _read_again([family[0] for family in families]), {}
    for family in families:
        if any(each.array.name in read_again for each in family[0].large):
            graphs = [Graph(_from_dask(own)) for own in family]
        elif len(family) > 1:
            graphs = _in_the_same_tasks(family)
        else:
            continue
        for reduction, graph in zip(family, graphs, strict=True):
            results = graph.results()
            for name, shortcut in wanted[id(reduction)].items():
                replacements[name] = shortcut.derived(results[shortcut.number])
    return replacements


def _reads_for_itself(reduction: Reduction) -> bool:
    """Quantiles would rather read again than hold their strips."""
    in_file = isinstance(reduction.inputs[0].source, InFile)
    return in_file and not reduction.request.selects and prod(reduction.first.shape) > 0


def _form(reduction: Reduction) -> Hashable:
    """Equal for those that one task can feed."""
    if reduction.from_dask or reduction.request.unfolds:
        return id(reduction)
    inputs = [(each.array.key, each.shape, each.view) for each in reduction.inputs]
    return reduction.first.chunks, reduction.device, *inputs


def _read_again(readers: Sequence[Reduction]) -> set[str]:
    """The files of which these would read more than Dask does, which reads whole chunks once."""
    asked: Counter[str] = Counter()
    chunks: dict[str, set[int]] = defaultdict(set)
    files = {}
    for own in readers:
        for each in own.large:
            if isinstance(each.source, InFile):
                shape = compact_shape(each.cut.view, each.shape) if each.cut else each.shape
                asked[each.array.name] += prod(shape)
                numbers = np.arange(each.array.npartitions).reshape(each.array.numblocks)
                chunks[each.array.name].update(
                    each.spread(numbers, own.first.chunks).ravel().tolist()
                )
                files[each.array.name] = each.array
    return {
        name
        for name, array in files.items()
        if asked[name] > chunk_elements(array).ravel()[[*chunks[name]]].sum()
    }


def _from_dask(reduction: Reduction) -> Reduction:
    inputs = [
        each._replace(source=Uncomputed()) if isinstance(each.source, InFile) else each
        for each in reduction.inputs
    ]
    return reduction._replace(inputs=tuple(inputs))


def _in_the_same_tasks(family: Sequence[Reduction]) -> list[Graph]:
    grouping = blocks_for_all(family)
    schedules = [
        make_schedule(
            own.request, own.first.chunks, grouping, own.split_every, _NO_LIMIT, own.cohorts
        )
        for own in family
    ]
    token = tokenize([*map(token_of, family, schedules)])
    name, layers = f"folds-{token}", dict[str, dict[Any, Task]]()
    folds: dict[tuple[int, ...], list[Any]] = defaultdict(list)
    for number, (reduction, schedule) in enumerate(zip(family, schedules, strict=True)):
        picks = layers[picked := f"fold-{number}-{token}"] = {}
        for output in schedule.outputs:
            presentation = reduction.presentation if len(output.groups) == 1 else None
            for group in output.groups:
                index = tuple(group.indices[0].tolist())
                folds[index].append((reduction.fold(output, group), presentation))
                key = picked, *index
                picks[key] = Task(key, operator.getitem, TaskRef((name, *index)), number)
    shared = [Task((name, *i), partial(tasks.fold_together, own)) for i, own in folds.items()]
    graph = HighLevelGraph({name: TaskLayer({task.key: task for task in shared})}, {name: set()})
    return [
        Graph(own, Folded(picked, schedule, with_layer(graph, picked, TaskLayer(picks), name)))
        for own, schedule, (picked, picks) in zip(family, schedules, layers.items(), strict=True)
    ]
