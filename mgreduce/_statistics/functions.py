"""One public function for each row of the table. Rows with the same keywords share a signature."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from mgreduce._backends.cuda import runtime
from mgreduce._backends.dispatch import Device, reduce_whole
from mgreduce._core.request import Request, Shape
from mgreduce._pipeline.arrays import as_array
from mgreduce._statistics.arguments import Axis, SplitEvery, hashable_axis
from mgreduce._statistics.call import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._statistics.compose import Job, compose
from mgreduce._statistics.keywords import docstring
from mgreduce._statistics.options import (
    Options,
    as_ddof,
    as_dtype,
    as_fill_value,
    as_initial,
    as_min_count,
)
from mgreduce._statistics.out import checked_out, deliver
from mgreduce._statistics.table import STATISTICS


def _reduce(
    name: str,
    a: Any,
    axis: Axis,
    options: Options,
    further: dict[str, Any],
    keepdims: bool,
    split_every: SplitEvery,
    out: Any,
    device: Device,
) -> Any:
    plain = not (further or keepdims) and out is split_every is None and device == "auto"
    if plain and runtime.is_device_array(a):
        # The usual call on a small array, where every microsecond of Python shows.
        request = _plain_request(name, a.dtype, a.shape, hashable_axis(axis), options)
        if request is not None:
            return reduce_whole(request, [a], device)[0]
    a = as_array(a)
    if out is not None:
        out = checked_out(out, any(isinstance(x, da.Array) for x in (a, *further.values())))
        if not isinstance(out, da.Array):
            options = options._replace(out=as_dtype(out.dtype))
    request, arrays = prepare(name, (name,), FIRST_INPUT, [a], axis, options, further)
    results = execute(request, arrays, keepdims, split_every, device, options.fill_value)
    if out is not None:
        results[0] = deliver(results[0], out)
    return tuple(results) if options.returned else results[0]


@lru_cache(maxsize=1024)
def _plain_request(
    name: str, dtype: np.dtype, shape: Shape, axis: Axis, options: Options
) -> Request | None:
    """The request for a GPU array, if its one output is the result with nothing to report."""
    job = Job(name, (name,), FIRST_INPUT, ((dtype, False),), (), shape, None, axis, options, False)
    request, troubles = compose(job)
    return None if troubles or len(request.outputs) > 1 else request


def _total(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        initial: Any = None,
        min_count: int | None = None,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        options = Options(
            as_dtype(dtype),
            initial=as_initial(initial),
            min_count=as_min_count(min_count),
            reproducible=bool(reproducible),
        )
        further = further_operands(where)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


def _mean(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        weights: Any = None,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        options = Options(as_dtype(dtype), reproducible=bool(reproducible))
        further = further_operands(where, weights)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


def _average(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        weights: Any = None,
        returned: bool = False,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        options = Options(returned=bool(returned), reproducible=bool(reproducible))
        further = further_operands(where, weights)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


def _variance(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        dtype: DTypeLike | None = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        weights: Any = None,
        ddof: float = 0,
        correction: float | None = None,
        mean: Any = None,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        ddof = as_ddof(ddof, correction)
        options = Options(as_dtype(dtype), ddof=ddof, reproducible=bool(reproducible))
        further = further_operands(where, weights, mean)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


def _extremum(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        initial: Any = None,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        if where is not True and initial is None:
            raise ValueError(
                f"reduction operation '{name}' does not have an identity, so to use a where mask "
                "one has to specify 'initial'"
            )
        options = Options(initial=as_initial(initial), reproducible=bool(reproducible))
        further = further_operands(where)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


def _filled(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        fill_value: int | None = None,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        options = Options(fill_value=as_fill_value(fill_value), reproducible=bool(reproducible))
        further = further_operands(where)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


def _plain(name: str) -> Callable[..., Any]:
    def function(
        a: Any,
        axis: Axis = None,
        *,
        keepdims: bool = False,
        split_every: SplitEvery = None,
        out: Any = None,
        where: Any = True,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        options, further = Options(reproducible=bool(reproducible)), further_operands(where)
        return _reduce(name, a, axis, options, further, keepdims, split_every, out, device)

    return function


_SIGNATURES: dict[tuple[str, ...], Callable[[str], Callable[..., Any]]] = {
    ("dtype", "initial", "min_count"): _total,
    ("dtype", "weights"): _mean,
    ("weights", "returned"): _average,
    ("dtype", "weights", "ddof", "correction", "mean"): _variance,
    ("initial",): _extremum,
    ("fill_value",): _filled,
    (): _plain,
}


def public(name: str) -> Callable[..., Any]:
    """The function, named so that pickle finds it in the package."""
    function = _SIGNATURES[STATISTICS[name].keywords](name)
    function.__name__ = function.__qualname__ = name
    function.__module__, function.__doc__ = "mgreduce", docstring(STATISTICS[name])
    return function
