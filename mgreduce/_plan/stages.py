"""The stages that a plan is made of, and how one refers to the results of another.

A *sweep* is one read through files or lazy chunks, which all the stages of that sweep share.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import dask.array as da


class Depth(NamedTuple):
    """How much must happen before a stage can run. It is the same in every plan."""

    level: int = 0  # the length of the longest chain of stages that leads to it
    sweep: int = 0  # how many sweeps must end before its own starts
    absent: frozenset[str] = frozenset()  # tokens of the files and lazy arrays that the chain reads
    has_passes: bool = False  # whether a pass of the chain waits for what another has found
    reads_again: frozenset[str] = frozenset()  # the inputs that an earlier sweep has read too
    slab_axes: frozenset[int] = frozenset()  # the axes that earlier stages reduce in its sweep

    @classmethod
    def after(cls, stages: Iterable[Stage]) -> Depth:
        """The depth of a stage that reads only the results of these stages."""
        if not (depths := [stage.depth for stage in stages]):
            return cls()
        levels, sweeps, absent, passes, *_ = zip(*depths, strict=True)
        return cls(max(levels) + 1, max(sweeps), frozenset().union(*absent), any(passes))


@dataclass(frozen=True, repr=False)
class Stage:
    """One step of a plan. Stages that give the same results are equal."""

    results: tuple[str, ...]  # their names, which are tokens of all that they depend on
    depth: Depth = field(compare=False)

    @property
    def needs(self) -> list[Produced]:
        """The results of earlier stages that it reads."""
        raise NotImplementedError

    @property
    def kind(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        needs = ", ".join(need.name for need in self.needs)
        return f"{', '.join(self.results)} = {self.kind}({needs})"


class Produced(NamedTuple):
    """A result of a stage. A rewrite may give the stage's work to another, but the name stays."""

    name: str
    stage: Stage
    on_gpu: bool  # where its reader expects it
    is_fetched: bool = False  # whether `to_host` brings it from a GPU, and so gives no scalar


@dataclass(frozen=True, eq=False, repr=False)
class Decide(Stage):
    """A small function of whole results, such as a histogram's edges from the data's extremes."""

    function: Callable[..., Any]  # takes their values
    in_graph: Callable[..., da.Array]  # the same function, for Dask arrays
    arguments: tuple[da.Array, ...]
    sources: tuple[Produced | None, ...]  # for each argument. None if Dask has to compute it

    @property
    def needs(self) -> list[Produced]:
        return [source for source in self.sources if source]
