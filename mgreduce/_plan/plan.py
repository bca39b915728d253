"""A plan: all the stages behind some lazy results, in an order in which they can run."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from toolz import concat, groupby

from mgreduce._compat.graphs import Chunked
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.sources import Uncomputed, results_under
from mgreduce._plan.stages import Decide, Produced, Stage


@dataclass(frozen=True)
class Plan:
    stages: tuple[Stage, ...]  # by level, so that each comes after those that it reads
    wanted: tuple[Produced, ...]
    # Results that a step of Dask's own reads. Their stages must run as their Dask layers say.
    pinned: frozenset[str] = frozenset()
    # Stages that fold the same parts of the same files in the same tasks, by their first results.
    together: tuple[tuple[str, ...], ...] = ()

    @classmethod
    def of(cls, wanted: Sequence[Produced], others: Iterable[Chunked] = ()) -> Self:
        """The plan for `wanted`, where Dask is to compute the arrays `others` at the same time."""
        stages: dict[Stage, None] = {}
        seen: set[str] = set()
        pinned = [*concat(results_under(array, seen) for array in others)]
        waiting = [result.stage for result in (*pinned, *wanted[::-1])]
        while waiting:
            if (stage := waiting.pop()) not in stages:
                stages[stage] = None
                hidden = [*concat(results_under(array, seen) for array in left_to_dask(stage))]
                pinned += hidden
                waiting += [result.stage for result in (*stage.needs, *hidden)]
        ordered = sorted(stages, key=lambda stage: stage.depth.level)
        names = frozenset(concat(result.stage.results for result in pinned))
        return cls(tuple(ordered), tuple(wanted), names)

    def is_pinned(self, stage: Stage) -> bool:
        return stage.results[0] in self.pinned

    @property
    def rewritable(self) -> list[KernelStage]:
        return [s for s in self.stages if isinstance(s, KernelStage) and not self.is_pinned(s)]

    def with_stages(self, new: Iterable[Stage]) -> Self:
        """The plan in which each new stage takes the place of those whose results it gives."""
        makers = by_result(new)
        stages = dict.fromkeys(makers.get(stage.results[0], stage) for stage in self.stages)
        return replace(self, stages=tuple(stages))

    def only(self, stages: Iterable[Stage]) -> Self:
        """The part of the plan that has these stages."""
        ordered = tuple(sorted(stages, key=lambda stage: stage.depth.level))
        names = set(concat(stage.results for stage in ordered))
        wanted = tuple(result for result in self.wanted if result.name in names)
        return replace(self, stages=ordered, wanted=wanted)

    def chains(self) -> list[list[Stage]]:
        """Splits the stages into *chains*: sets of which none reads a result of another."""
        links = [[*stage.results, *(need.name for need in stage.needs)] for stage in self.stages]
        return [[self.stages[number] for number in numbers] for numbers in linked(links)]

    def __str__(self) -> str:
        return "\n".join(map(repr, self.stages))


def by_result(stages: Iterable[Stage]) -> dict[str, Stage]:
    """Maps the name of each result to the stage that makes it."""
    return {name: stage for stage in stages for name in stage.results}


def left_to_dask(stage: Stage) -> Iterator[Chunked]:
    """The arrays that a stage reads and that no stage makes, so that Dask has to compute them."""
    if isinstance(stage, Decide):
        pairs = zip(stage.arguments, stage.sources, strict=True)
        yield from (Chunked.of(argument) for argument, source in pairs if source is None)
    elif isinstance(stage, KernelStage):
        yield from (a.array for a in stage.inputs if isinstance(a.source, Uncomputed))


def linked(items: Sequence[Iterable[Hashable]]) -> list[list[int]]:
    """Groups the items' numbers into connected components, where a common member connects two."""
    if len(items) == 1:
        return [[0]]
    parents = list(range(len(items)))

    def root(number: int) -> int:
        while parents[number] != number:
            parents[number] = parents[parents[number]]
            number = parents[number]
        return number

    first_with: dict[Hashable, int] = {}
    for number, members in enumerate(items):
        for member in members:
            parents[root(number)] = root(first_with.setdefault(member, number))
    return list(groupby(root, range(len(items))).values())
