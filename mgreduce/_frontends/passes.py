"""The driver of a job in which one pass over the data decides what the next one computes.

Eager passes simply follow each other. A lazy job's graph holds them all, and what a pass finds
travels in it as the one chunk of a 0-d array. Its own `.compute()` takes one pass at a time
instead, so that each can go by the direct route.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import dask
import dask.array as da
import numpy as np

from mgreduce._backends import moving
from mgreduce._compat.arrays import empty_meta, is_lazy
from mgreduce._compat.graphs import meta_of
from mgreduce._core.request import Array
from mgreduce._plan.shortcuts import Passes, Pending, follow, mark

Findings = Any  # any object, or a lazy one
_ANY_OBJECT = np.empty((), object)


def run(first: Passes) -> list[Array]:
    """The results, which are lazy if the first survey is."""
    step: Passes | list[Array] = first
    while isinstance(step, Passes):
        if is_lazy(first.survey):
            whole = [own.rechunk(-1) if isinstance(own, da.Array) else own for own in step.survey]
            step = step.conclude(_lazily(partial(_on_host, step.decide), whole, (), _ANY_OBJECT))
        else:
            step = after(step, step.survey)
    return _marked(step, first) if is_lazy(first.survey) else step


def after(step: Passes, values: Iterable[Any]) -> Passes | list[Array]:
    """What follows once the survey has these values."""
    return step.conclude(_on_host(step.decide, *values))


def as_it_is_now(array: Array) -> Array:
    """A Dask array may be changed in place before a later pass."""
    return copy.copy(array) if isinstance(array, da.Array) else array


def _on_host(decide: Callable[..., Any], *values: Array) -> Any:
    return decide(*[np.ma.getdata(moving.to_host(own))[()] for own in values])


def _marked(results: list[da.Array], passes: Passes) -> list[da.Array]:
    if not dask.get_annotations():  # which only the whole graph would honour
        for number, result in enumerate(results):
            mark(result, Pending(passes, number))
    return results


def _lazily(
    function: Callable[..., Any], inputs: Sequence[Any], shape: tuple[float, ...], meta: Array
) -> da.Array:
    """One task, on inputs of one chunk each."""
    pairs: list[Any] = []
    for number, own in enumerate(inputs):
        lazy = isinstance(own, da.Array)
        pairs += own, tuple((number, axis) for axis in range(own.ndim)) if lazy else None
    axes = dict(enumerate(shape))
    return da.blockwise(function, tuple(axes), *pairs, new_axes=axes, concatenate=True, meta=meta)


def part_of(found: Findings, pick: Callable[[Any], Any]) -> Findings:
    return _lazily(pick, [found], (), _ANY_OBJECT) if isinstance(found, da.Array) else pick(found)


def arrays_in(found: Findings, forms: Sequence[tuple[tuple[int, ...], Array]]) -> list[Array]:
    """A list of arrays that a pass has found, given each one's shape and meta."""
    if not isinstance(found, da.Array):
        return found
    return [_lazily(itemgetter(number), [found], *form) for number, form in enumerate(forms)]


def vector_beside(values: Findings, model: Array, length: float, dtype: np.dtype) -> Array:
    """A host array that a pass has found, as the kind of array that `model` is."""
    if not isinstance(model, da.Array):
        return moving.beside(values, model) if moving.is_on_gpu(model) else values.copy()
    on_gpu = moving.is_on_gpu(meta_of(model))
    place, meta = moving.to_gpu if on_gpu else np.array, empty_meta(1, dtype, on_gpu)
    if isinstance(values, da.Array):
        return _lazily(place, [values], (length,), meta)
    known = _lazily(partial(place, values), [], (len(values),), meta)
    return _marked([known], Passes((), tuple, lambda _: [place(values)]))[0]


def finished(
    result: Array, step: Callable[..., Array], found: Findings, length: float, dtype: np.dtype
) -> Array:
    """`step(found, result)`, which may change the last axis. That is in one chunk."""
    if not isinstance(result, da.Array):
        return step(found, result)
    axes = tuple(range(result.ndim))

    def lazily(result: da.Array) -> da.Array:
        given = (step, axes, found, ()) if isinstance(found, da.Array) else (known, axes)
        meta = empty_meta(result.ndim, dtype, moving.is_on_gpu(meta_of(result)))
        changed = {axes[-1]: length}
        return da.blockwise(
            *given, result, axes, adjust_chunks=changed, align_arrays=False, meta=meta
        )

    known = partial(step, found)
    return follow(result, lazily(result), known, lazily)
