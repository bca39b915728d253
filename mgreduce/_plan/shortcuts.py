"""Marks lazy results with their reduction, so that they can be had without their own graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.array as da

from mgreduce._compat.graphs import ByIdentity, top_layer
from mgreduce._core.request import Array

if TYPE_CHECKING:
    from mgreduce._plan.stages import Reduction


class Shortcut(NamedTuple):
    reduction: Reduction
    number: int  # of the request's results
    on_gpu: bool
    steps: tuple[Callable[[Array], Array], ...] = ()  # that lead from that result to this one
    lazy_steps: tuple[Callable[[da.Array], da.Array], ...] = ()  # the same, for a Dask array

    def derived(self, result: da.Array) -> da.Array:
        for step in self.lazy_steps:
            result = step(result)
        return result

    def result(self, outputs: list[Array]) -> Array:
        request, presentation = self.reduction.request, self.reduction.presentation
        own = request.results[self.number]
        return self.finished(
            presentation._replace(on_gpu=self.on_gpu).result(request, own, outputs)
        )

    def finished(self, value: Array) -> Array:
        for step in self.steps:
            value = step(value)
        return value


class Passes(NamedTuple):
    """A pass and what follows it: `conclude(decide(*values))`, for the values of `survey`.

    `decide` gets them on the host. `conclude` gives the results or the next pass, and takes lazy
    findings too.
    """

    survey: Sequence[Array]
    decide: Callable[..., Any]
    conclude: Callable[[Any], Passes | list[Array]]


class Pending(NamedTuple):
    passes: Passes
    number: int  # of its results
    steps: tuple[Callable[[Array], Array], ...] = ()  # for an array that is lazy or not

    def result(self, results: list[Array]) -> Array:
        return reduce(lambda value, step: step(value), self.steps, results[self.number])


# By the layer that makes the result: an array that is changed in place gets another.
_shortcuts: ByIdentity[Shortcut | Pending] = ByIdentity()


def mark(result: da.Array, shortcut: Shortcut | Pending) -> None:
    _shortcuts[top_layer(result)] = shortcut


def _mark_of(array: object) -> Shortcut | Pending | None:
    return _shortcuts.get(top_layer(array)) if isinstance(array, da.Array) else None


def is_marked(array: object) -> bool:
    return _mark_of(array) is not None


def shortcut_to(array: object) -> Shortcut | None:
    return own if isinstance(own := _mark_of(array), Shortcut) else None


def pending_of(array: object) -> Pending | None:
    return own if isinstance(own := _mark_of(array), Pending) else None


def direct_shortcut_to(array: object) -> Shortcut | None:
    shortcut = shortcut_to(array)
    return shortcut if shortcut and shortcut.reduction.is_resident else None


def follow(
    result: da.Array,
    derived: da.Array,
    step: Callable[[Array], Array],
    lazy_step: Callable[[da.Array], da.Array],
    on_host: bool = False,
) -> da.Array:
    """`derived`, which keeps the route of `result`. `step` makes its value from that one's."""
    if old := shortcut_to(result):
        steps = (*old.steps, step), (*old.lazy_steps, lazy_step)
        mark(derived, Shortcut(old.reduction, old.number, old.on_gpu and not on_host, *steps))
    elif pending := pending_of(result):
        mark(derived, pending._replace(steps=(*pending.steps, lazy_step)))
    return derived
