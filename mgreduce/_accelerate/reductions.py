"""dask.array's reductions along axes, as `accelerate` takes them over."""

from dataclasses import replace
from functools import partial
from math import prod
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np
from dask.array import reductions
from dask.array.core import handle_out
from numpy.lib.array_utils import normalize_axis_tuple

from mgreduce._accelerate.flattening import unflattened
from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._api.scalar_keywords import options_of
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._compat.graphs import meta_of
from mgreduce._frontends.dask import in_chunks, reduced_chunks

_WITH_NAN_FORMS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax")


def takeovers() -> list[Takeover]:
    names = [*_WITH_NAN_FORMS, *(f"nan{name}" for name in _WITH_NAN_FORMS), "any", "all"]
    lacking = ("topk", "argtopk", "unique", "cov", "corrcoef")
    general = ("reduction", "arg_reduction", "cumreduction")
    return [
        *(Takeover(reductions, name, name, partial(_reduced, name)) for name in names),
        Takeover(reductions, "moment", "moment", _moment),
        *(Takeover.never(da, name, name) for name in lacking),
        *(Takeover.never(reductions, name, name, "its functions are unknown") for name in general),
    ]


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that Dask reduces. Declines what it would refuse, or treat in its own way."""
    if axis is None:
        return tuple(range(ndim))
    numbers = axis if type(axis) in (tuple, list) else (axis,)
    if not all(isinstance(number, Integral) and not isinstance(number, bool) for number in numbers):
        raise Declined("axis is neither an integer nor a tuple of them")
    try:
        return normalize_axis_tuple(numbers, ndim)
    except ValueError:
        raise Declined("an axis is repeated or out of range") from None


def reduced(
    name: str, a: da.Array, axis: Any, keepdims: Any = False, weights: Any = None, **keywords: Any
) -> da.Array:
    """Returns our statistic in Dask's chunks. As in Dask, a slice of NaNs gives no warning."""
    if a.ndim == 1 and axes_of(axis, 1) and not keepdims:
        axis, (a, weights) = None, unflattened(a, weights)
    options = options_of(**keywords)._replace(empty=None if "arg" in name else ())
    further = further_operands(True, weights)
    request, arrays = prepare(name, (name,), FIRST_INPUT, [a], axis, options, further)
    if name.startswith("nanarg"):  # Our own text advises a keyword that Dask doesn't have.
        alarms = [alarm._replace(message="All NaN slice encountered") for alarm in request.alarms]
        request = replace(request, alarms=tuple(alarms))
    [result] = execute(request, arrays, keepdims, None, "auto")
    return in_chunks(result, reduced_chunks(a.chunks, axes_of(axis, a.ndim), keepdims))


def _reduced(
    name: str,
    a: Any,
    axis: Any,
    keepdims: bool,
    split_every: Any,
    out: Any,
    dtype: Any = None,
    ddof: Any = 0,
) -> da.Array:
    require_plain(a)
    axes = axes_of(axis, a.ndim)
    if "arg" in name and (type(axis) in (tuple, list) or not a.ndim):
        raise Declined("Dask gives no index along these axes")
    if not (split_every is None or isinstance(split_every, Integral | dict)):
        raise Declined("split_every is neither an integer nor a dict")
    if not (isinstance(ddof, Real) and float(ddof) < prod(a.shape[n] for n in axes)):
        raise Declined("ddof leaves no degree of freedom")
    require_same_meaning(name, a.dtype, dtype)
    # split_every is dropped: it shapes Dask's tree of tasks, and our graph has few tasks.
    result = reduced(name, a, axis, keepdims, dtype=dtype, ddof=ddof)
    if name.removeprefix("nan") in ("min", "max") and not a.dtype.isnative:
        result = declared_as(result, result.chunks, a.dtype)
    return handle_out(out, result)


def declared_as(result: da.Array, chunks: Any, dtype: np.dtype) -> da.Array:
    """Relabels a result with the chunks or byte order that Dask declares, but doesn't compute."""
    return da.Array(result.dask, result.name, chunks, dtype, meta_of(result))


def _moment(
    a: Any, order: Any, axis: Any, dtype: Any, keepdims: bool, ddof: Any, split_every: Any, out: Any
) -> da.Array:
    variance = _reduced("var", a, axis, keepdims, split_every, None, dtype, ddof)
    if not isinstance(order, Integral) or int(order) not in (2, 3, 4):
        raise Declined("the order isn't 2, 3 or 4")
    if int(order) == 2:
        return handle_out(out, variance)
    if a.dtype.kind == "c" or ddof:
        raise Declined("higher moments take real values, and no ddof")
    a, name = a.astype(float), "skew" if int(order) == 3 else "kurtosis"
    scale = reduced("std", a, axis, keepdims) ** order
    moment = da.where(scale == 0, 0, reduced(name, a, axis, keepdims, fisher=False) * scale)
    return handle_out(out, moment.astype(variance.dtype))


def require_same_meaning(name: str, values: np.dtype, dtype: Any) -> None:
    """Declines complex products, and a `dtype` that truncates or drops imaginary parts."""
    if name.endswith("prod") and values.kind == "c":
        raise Declined("Dask's complex products turn into NaN where they overflow")
    if dtype is None:
        return
    try:
        wanted = np.dtype(dtype)
    except TypeError:
        raise Declined(f"{dtype!r} is no dtype") from None
    exact = "iu" if name.endswith(("sum", "prod")) and values.kind in "biu" else ""
    real = "f" if values.kind != "c" else ""
    if wanted.kind not in f"{exact}{real}c" or wanted.char in "gG" or not wanted.isnative:
        raise Declined(f"it casts {values} to {wanted} on the way")
