"""Rearranges a worker's steps, so that a scan's chunks are made just before they are read.

Each chunk is dropped after its last reader, and made again if a later level of the plan reads it.
So a worker holds only a few at a time, however many there are.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from toolz import concat

from mgreduce._execute.direct.messages import Action, Dropping, HeldKey, WorkerStep


class Temporary(NamedTuple):
    """An array that a worker drops as soon as it can."""

    nbytes: int
    rank: tuple[int, ...] = ()  # a scan's chunks are best made in this order
    is_remade: bool = False  # whether it is dropped and made again after a level or a relay


class Deferring:
    """Collects one worker's steps in order, and inserts the deferred actions that they need."""

    def __init__(
        self, makers: Mapping[HeldKey, Action], temporaries: Mapping[HeldKey, Temporary]
    ) -> None:
        """`makers` has the deferred actions, by what they make. No step holds them yet."""
        self._makers, self._temporaries = makers, temporaries
        self._steps: list[WorkerStep] = []
        self._present: set[HeldKey] = set()
        self._level = 0

    def add(self, level: int, step: WorkerStep) -> None:
        if level != self._level:
            self._level = level
            self._forget(self._present)
        if before := [*self._making(step.readers)]:
            self._steps.append(WorkerStep(before))
            self._forget(set(concat(action.makes for action in before)).difference(step.readers))
        ordered = sorted(step.actions, key=lambda order: rank_of(order, self._temporaries))
        actions = [*concat([*self._making(order.needs), order] for order in ordered)]
        if actions or step.relaying or not self._steps:
            self._steps.append(step._replace(actions=actions))

    def steps(self) -> list[WorkerStep]:
        """The steps, with each temporary dropped after its last use."""
        steps, needed_later = [], set[HeldKey]()

        def dropping(used: Iterable[HeldKey]) -> list[Action]:
            last = [key for key in {*used} - needed_later if key in self._temporaries]
            return [Dropping(last)] if last else []

        for step in reversed(self._steps):
            actions: list[Action] = []
            for action in reversed(step.actions):
                actions += [*dropping([*action.makes, *action.needs]), action]
                needed_later.difference_update(action.makes)
                needed_later.update(action.needs)
            actions += dropping(step.readers)
            needed_later.update(step.readers)
            steps.append(step._replace(actions=actions[::-1]))
        return steps[::-1]

    def _making(self, keys: Iterable[HeldKey]) -> Iterator[Action]:
        """Yields the actions that make the missing ones of these arrays, each after its inputs."""
        waiting = [*keys][::-1]  # A chain of carries is too long for recursion.
        while waiting:
            if not self._is_missing(waiting[-1]):
                waiting.pop()
                continue
            action = self._makers[waiting[-1]]
            if missing := [*filter(self._is_missing, action.needs)]:
                waiting += missing[::-1]
            else:
                self._present.update(action.makes)
                yield action

    def _is_missing(self, key: HeldKey) -> bool:
        return key in self._makers and key not in self._present

    def _forget(self, keys: Iterable[HeldKey]) -> None:
        self._present -= {key for key in keys if self._temporaries[key].is_remade}


def rank_of(action: Action, temporaries: Mapping[HeldKey, Temporary]) -> tuple[int, ...]:
    """A sort key for an action: the rank of the last scan chunk that it reads."""
    return max((temporaries[key].rank for key in action.needs if key in temporaries), default=())


def peak_bytes(steps: Sequence[WorkerStep], temporaries: Mapping[HeldKey, Temporary]) -> int:
    """The most bytes that a worker holds in temporaries. Its peers' count from the start."""
    actions = [*concat(step.actions for step in steps)]
    held = set(concat(a.needs for a in actions)).difference(concat(a.makes for a in actions))
    peak = size = sum(temporaries[key].nbytes for key in held & temporaries.keys())
    for action in actions:
        if isinstance(action, Dropping):
            size -= sum(temporaries[key].nbytes for key in action.keys)
            held.difference_update(action.keys)
        for key in action.makes:
            if key in temporaries and key not in held:
                held.add(key)
                peak = max(peak, size := size + temporaries[key].nbytes)
    return peak
