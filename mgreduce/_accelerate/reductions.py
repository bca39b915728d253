"""dask.array's reductions along axes, as `accelerate` takes them over."""

from collections.abc import Sequence
from functools import partial
from math import prod
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np
from dask.array import reductions
from dask.array.core import handle_out
from numpy.lib.array_utils import normalize_axis_tuple

from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._api.submit import reduce_one
from mgreduce._frontends.dask import in_chunks

_WITH_NAN_FORMS = ("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax")
_LACKING = "mgreduce has no such reduction"


def takeovers() -> list[Takeover]:
    names = [*_WITH_NAN_FORMS, *(f"nan{name}" for name in _WITH_NAN_FORMS), "any", "all"]
    lacking = ("cumsum", "cumprod", "nancumsum", "nancumprod", "topk", "argtopk", "moment")
    general = ("reduction", "arg_reduction", "cumreduction")
    return [
        *(Takeover(reductions, name, name, partial(_reduced, name)) for name in names),
        *(Takeover.never(reductions, name, name, _LACKING) for name in lacking),
        *(Takeover.never(reductions, name, name, "its functions are unknown") for name in general),
    ]


def axes_of(axis: Any, ndim: int) -> tuple[int, ...]:
    """The axes that Dask reduces. Declines what it would refuse, or treat in its own way."""
    if axis is None:
        return tuple(range(ndim))
    numbers = axis if type(axis) is tuple else (axis,)
    if not all(isinstance(number, Integral) and not isinstance(number, bool) for number in numbers):
        raise Declined("axis is neither an integer nor a tuple of them")
    try:
        return normalize_axis_tuple(numbers, ndim)
    except ValueError:
        raise Declined("an axis is repeated or out of range") from None


def reduced_chunks(a: da.Array, axes: Sequence[int], keepdims: bool) -> tuple[Any, ...]:
    """The chunks that Dask's tree of tasks gives its result."""
    pairs = enumerate(a.chunks)
    return tuple((1,) if n in axes else sizes for n, sizes in pairs if keepdims or n not in axes)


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
    if "arg" in name and (type(axis) is tuple or not a.ndim):
        raise Declined("Dask gives no index along these axes")
    if not (split_every is None or isinstance(split_every, Integral | dict)):
        raise Declined("split_every is neither an integer nor a dict")
    if not (isinstance(ddof, Real) and float(ddof) < prod(a.shape[n] for n in axes)):
        raise Declined("ddof leaves no degree of freedom")
    if dtype is not None:
        _require_same_meaning(name, a.dtype, dtype)
    # split_every shapes Dask's tree of tasks, and a fold has few of those.
    given = axis, bool(keepdims), None, None, True, "auto", False
    result = reduce_one(name, a, *given, dtype=dtype, ddof=ddof)  # type: ignore[arg-type]
    return handle_out(out, in_chunks(result, reduced_chunks(a, axes, keepdims)))


def _require_same_meaning(name: str, values: np.dtype, dtype: Any) -> None:
    """Declines a `dtype` with which Dask truncates on the way, or drops imaginary parts."""
    try:
        kind = np.dtype(dtype).kind
    except TypeError:
        raise Declined(f"{dtype!r} is no dtype") from None
    exact = "iu" if name.endswith(("sum", "prod")) and values.kind in "biu" else ""
    real = "f" if values.kind != "c" else ""
    if kind not in f"{exact}{real}c" or np.dtype(dtype).char in "gG":
        raise Declined(f"it casts {values} to {np.dtype(dtype)} on the way")
