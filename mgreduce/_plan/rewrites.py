"""Joins lazy reductions of the same sources and axes, so that they share a launch."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from math import isnan, prod
from typing import Any

import dask.array as da

from mgreduce._core.expression import needed
from mgreduce._core.fusion import joined
from mgreduce._execute.graph import marked_results
from mgreduce._frontends.dask import reduction_of
from mgreduce._plan.shortcuts import Shortcut, shortcut_to
from mgreduce._plan.sources import MOST_ABSENT, Absent
from mgreduce._plan.stages import Reduction

# A thread keeps a state in its registers, which hold 1,020 bytes.
_MOST_STATE_BYTES = 512


def sharing_launches(arrays: Iterable[Any]) -> dict[str, da.Array]:
    """By name, equal results in place of those that can share."""
    wanted: dict[int, dict[str, Shortcut]] = defaultdict(dict)
    reductions = {}
    for array in arrays:
        if shortcut := shortcut_to(array):
            wanted[id(shortcut.reduction)][array.name] = shortcut
            reductions[id(shortcut.reduction)] = shortcut.reduction
    replacements = {}
    for family in _families(list(reductions.values())) if len(reductions) > 1 else ():
        for together in _launches(family):
            results = marked_results(_joined(together))
            for reduction in together:
                for name, shortcut in wanted[id(reduction)].items():
                    replacements[name] = shortcut.derived(results[shortcut.number])
                results = results[len(reduction.request.results) :]
    return replacements


def _families(reductions: Sequence[Reduction]) -> Iterable[list[Reduction]]:
    """Those that are linked by large sources, directly or through others."""
    parents: dict[Hashable, Hashable] = {}

    def root(item: Hashable) -> Hashable:
        while (parent := parents.setdefault(item, item)) != item:
            parents[item], item = parents[parent], parents[parent]
        return item

    for number, reduction in enumerate(reductions):
        request, first = reduction.request, reduction.first
        if isnan(prod(first.shape)) or request.selects:
            continue
        kind = first.chunks, request.axes, request.reproducible, _grouped_by(reduction)
        settings = reduction.presentation, reduction.device, reduction.split_every
        for each in reduction.large:
            source = kind, settings, each.array.key, each.view
            parents[root(source)] = root(number)
    families = defaultdict(list)
    for number, reduction in enumerate(reductions):
        families[root(number)].append(reduction)
    return families.values()


def _grouped_by(reduction: Reduction) -> Hashable:
    request = reduction.called_request
    if (label := request.terms[0].label) is None:
        return request.groups
    load = request.nodes[needed(request.nodes, [label])[0]]
    return request.groups, reduction.called[request.parts[load.detail].array].key


def _launches(family: Sequence[Reduction]) -> Iterator[list[Reduction]]:
    launches: list[list[Reduction]] = [[]]
    for own in family:
        if not _fit_together([*launches[-1], own]):
            launches.append([])
        launches[-1].append(own)
    return (together for together in launches if len(together) > 1)


def _fit_together(reductions: Sequence[Reduction]) -> bool:
    large = [each for reduction in reductions for each in reduction.large]
    absent = {each.array.key for each in large if isinstance(each.source, Absent)}
    state_bytes = sum(reduction.request.state.itemsize for reduction in reductions)
    return state_bytes <= _MOST_STATE_BYTES and len(absent) <= MOST_ABSENT


def _joined(reductions: Sequence[Reduction]) -> Reduction:
    called = {array.key: array for reduction in reductions for array in reduction.called}
    numbers = {key: number for number, key in enumerate(called)}
    request = joined(
        tuple([reduction.called_request for reduction in reductions]),
        tuple([tuple([numbers[array.key] for array in each.called]) for each in reductions]),
    )
    first = reductions[0]
    settings = first.presentation, first.device, first.split_every
    return reduction_of(request, tuple(called.values()), *settings)
