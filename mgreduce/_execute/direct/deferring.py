"""Rearranges a worker's steps, so that a scan's chunks are made just before they are read.

Each is dropped after its last reader, and made again if a later level reads it. So a worker holds
only a few at a time, however many there are.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from toolz import concat

from mgreduce._execute.direct.messages import Action, Dropping, Key, Step


class Temporary(NamedTuple):
    """An array that a worker drops as soon as it can."""

    nbytes: int
    rank: tuple[int, ...] = ()  # a scan's chunks are best made in this order
    is_remade: bool = False  # rather than held from one level, or from a relay, to the next


class Deferring:
    """Takes one worker's steps in turn."""

    def __init__(self, makers: Mapping[Key, Action], temporaries: Mapping[Key, Temporary]) -> None:
        """`makers` has the actions that are in no step, since they wait for a reader."""
        self._makers, self._temporaries = makers, temporaries
        self._steps: list[Step] = []
        self._present: set[Key] = set()
        self._level = 0

    def add(self, level: int, step: Step) -> None:
        if level != self._level:
            self._level = level
            self._forget(self._present)
        if before := [*self._making(step.readers)]:
            self._steps.append(Step(before))
            self._forget(set(concat(action.makes for action in before)).difference(step.readers))
        ordered = sorted(step.orders, key=lambda order: rank_of(order, self._temporaries))
        actions = [*concat([*self._making(order.needs), order] for order in ordered)]
        if actions or step.relaying or not self._steps:
            self._steps.append(step._replace(orders=actions))

    def steps(self) -> list[Step]:
        """The steps, with each temporary dropped after its last use."""
        steps, needed_later = [], set[Key]()

        def dropping(used: Iterable[Key]) -> list[Action]:
            last = [key for key in {*used} - needed_later if key in self._temporaries]
            return [Dropping(last)] if last else []

        for step in reversed(self._steps):
            actions: list[Action] = []
            for action in reversed(step.orders):
                actions += [*dropping([*action.makes, *action.needs]), action]
                needed_later.difference_update(action.makes)
                needed_later.update(action.needs)
            actions += dropping(step.readers)
            needed_later.update(step.readers)
            steps.append(step._replace(orders=actions[::-1]))
        return steps[::-1]

    def _making(self, keys: Iterable[Key]) -> Iterator[Action]:
        """The actions that make whatever is missing of these arrays, and of all that they need."""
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

    def _is_missing(self, key: Key) -> bool:
        return key in self._makers and key not in self._present

    def _forget(self, keys: Iterable[Key]) -> None:
        self._present -= {key for key in keys if self._temporaries[key].is_remade}


def rank_of(action: Action, temporaries: Mapping[Key, Temporary]) -> tuple[int, ...]:
    """Sorts actions by the last of the scans' chunks that they read."""
    return max((temporaries[key].rank for key in action.needs if key in temporaries), default=())


def peak_bytes(steps: Sequence[Step], temporaries: Mapping[Key, Temporary]) -> int:
    """The most that a worker holds in temporaries. Those from its peers count from the start."""
    actions = [*concat(step.orders for step in steps)]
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
