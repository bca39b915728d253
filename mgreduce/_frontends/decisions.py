"""Runs small functions on results: at once if they are computed, and as a Decide stage if lazy.

One pass over the data can thus decide what the next computes, as a histogram's range does. Such a
function's value, which may be any object, is a *finding*.
"""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from mgreduce._backends import moving
from mgreduce._compat.arrays import is_lazy
from mgreduce._compat.graphs import Chunked, meta_of
from mgreduce._core.request import Array
from mgreduce._frontends.dask import result_behind
from mgreduce._plan.sources import mark
from mgreduce._plan.stages import Decide, Depth, Produced

# A lazy finding travels in a graph as the one chunk of a 0-d array.
_ANY_OBJECT = np.empty((), object)


def applied(
    function: Callable[..., Any], in_graph: Callable[..., da.Array], *arguments: Any
) -> Any:
    """Calls `function(*arguments)`. For Dask arrays, `in_graph` builds the same result lazily."""
    return lazily(function, in_graph, *arguments) if is_lazy(arguments) else function(*arguments)


def lazily(
    function: Callable[..., Any], in_graph: Callable[..., da.Array], *arguments: da.Array
) -> da.Array:
    """Returns `in_graph(*arguments)`, marked so that a plan can call `function` instead."""
    array = in_graph(*arguments)
    if any(array.name == argument.name for argument in arguments):  # the step changes nothing
        return array
    sources = tuple(map(result_behind, arguments))
    name, depth = Chunked.of(array).token, Depth.after(s.stage for s in sources if s)
    # Copies, since the caller may change a Dask array in place.
    stage = Decide((name,), depth, function, in_graph, tuple(map(copy.copy, arguments)), sources)
    mark(array, Produced(name, stage, moving.is_on_gpu(meta_of(array))))
    return array


def decided(
    function: Callable[..., Any],
    *arguments: Any,
    shape: tuple[float, ...] = (),
    meta: Array = _ANY_OBJECT,
) -> Any:
    """Calls `function` on whole arrays and earlier findings: at once, or in one task if lazy.

    If the function returns an array, and not a finding, pass that array's `shape` and `meta`.
    """
    return applied(function, partial(in_one_task, function, shape, meta), *arguments)


def in_one_task(
    function: Callable[..., Any], shape: Sequence[float], meta: Array, *arguments: da.Array
) -> da.Array:
    pairs: list[Any] = []
    for number, argument in enumerate(arguments):
        # Dask can't rechunk unknown sizes, so the task itself joins those chunks.
        whole = argument if np.isnan(argument.size) else argument.rechunk(-1)
        pairs += whole, tuple((number, axis) for axis in range(argument.ndim))
    axes = {(-1, axis): length for axis, length in enumerate(shape)}  # Dask sorts all the indices
    keys = [Chunked.of(argument).key for argument in arguments]
    # Dask's own name would hash `meta`, and one with no axes holds an element of unset memory.
    name = f"decide-{tokenize(function, shape, meta.dtype, str(type(meta)), keys)}"
    settings: dict[str, Any] = {"new_axes": axes, "concatenate": True, "meta": meta, "name": name}
    return da.blockwise(function, tuple(axes), *pairs, **settings)


def plain_values(function: Callable[..., Any], *values: Any) -> Any:
    """Calls a function with arrays on the host and without masks, and with 0-d ones as scalars."""
    arrays = [moving.to_host(value) for value in values]
    return function(*[np.ma.getdata(a)[()] if isinstance(a, np.ndarray) else a for a in arrays])
