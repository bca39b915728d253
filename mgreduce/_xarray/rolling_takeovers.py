"""xarray's `rolling` and `cumulative` under `accelerate`.

xarray's `cumsum` and `cumprod` call Dask's, which `_accelerate/scans.py` takes over.
"""

from collections.abc import Hashable
from functools import lru_cache, partial
from math import prod
from numbers import Integral
from typing import Any

import dask
import dask.array as da
import numpy as np
import xarray as xr

from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._compat.arrays import is_lazy
from mgreduce._frontends.dask import in_chunks
from mgreduce._xarray.operands import keeps_nan
from mgreduce._xarray.scans import Rolled, labelled_windows

# For these statistics, xarray cuts each chunk into about as many pieces as a window has values.
_THAT_CUT_CHUNKS = ("var", "std", "argmin", "argmax")
_STATISTICS = ("sum", "prod", "mean", "min", "max", "count", *_THAT_CUT_CHUNKS)
# Merely listing more pieces than this takes seconds, so then the result keeps the data's chunks.
_MOST_CUT_CHUNKS = 10_000


def takeovers(rolling: type) -> list[Takeover]:
    """The takeovers for the class that a DataArray's or a Dataset's `rolling` returns."""
    reasons = {
        "median": "a median can't be updated value by value",
        "reduce": "its function is unknown",
        "construct": "mgreduce never makes the windows",
    }
    return [
        *(Takeover(rolling, n, f"rolling.{n}", partial(_rolled, n)) for n in _STATISTICS),
        *(Takeover.never(rolling, n, f"rolling.{n}", why) for n, why in reasons.items()),
    ]


def _rolled(name: str, self: Any, keep_attrs: Any, kwargs: Any = None) -> Any:
    data, keywords = self.obj, kwargs or {}
    is_dataset = isinstance(data, xr.Dataset)
    parts = self.rollings if is_dataset else {data.name: self}
    if not is_lazy(part.obj.data for part in parts.values()):
        return NotImplemented
    arrays = data.data_vars.values() if is_dataset else [data]
    if name == "count" and any(set(self.dim) - set(array.dims) for array in arrays):
        raise Declined("xarray masks a count by dimensions that the variable lacks")
    if keep_attrs is None:
        keep_attrs = xr.get_options()["keep_attrs"] is not False

    def values_for(array: Any) -> Any:
        part = parts[array.name]
        if part.obj.chunks is None:
            return getattr(part, name)(**keywords).data
        return _lazy_values(part, name, keywords)

    return labelled_windows(data, self.dim, keep_attrs, name, values_for)


def _lazy_values(rolling: Any, name: str, keywords: dict[str, Any]) -> da.Array:
    array, min_periods = rolling.obj, rolling.min_periods
    require_plain(array.data)
    if array.dtype.kind == "c":
        raise Declined("the values are complex")
    if not all(isinstance(number, Integral) for number in (*rolling.window, min_periods)):
        raise Declined("a window or min_periods is no integer")
    windows = dict(zip(rolling.dim, rolling.window, strict=True))
    centres = dict(zip(rolling.dim, map(bool, rolling.center), strict=True))
    uses_bottleneck = xr.get_options()["use_bottleneck"]
    _require_same_meaning(name, keywords, uses_bottleneck)
    if len(windows) > 1 and name in ("prod", *_THAT_CUT_CHUNKS):
        raise Declined("it can't be found one dimension at a time")
    if min_periods > prod(windows.values()):
        raise Declined("min_periods is more than a window holds")

    chunks, model_of = array.chunks, partial(_xarrays_result, name, array.dims, array.dtype)
    pieces = array.data.npartitions * prod(windows.values()) if name in _THAT_CUT_CHUNKS else 0
    if pieces > _MOST_CUT_CHUNKS:  # One element is enough to tell the dtype.
        model = model_of(((1,),) * array.ndim, tuple((dim, 1, False) for dim in windows), False)
    else:
        sides = tuple((dim, windows[dim], centres[dim]) for dim in windows)
        model = model_of(chunks, sides, uses_bottleneck)
        chunks = model.chunks
    result = getattr(Rolled(array, windows, min_periods, centres), name)(**keywords).data
    # xarray moves the chunks' edges along the window's dimensions, and subdivides the chunks along
    # the others. Subdividing is a separate, last step, so that a later reduction can undo it.
    pairs = zip(array.dims, result.chunks, chunks, strict=True)
    moved = tuple(new if dim in windows else old for dim, old, new in pairs)
    return in_chunks(in_chunks(result.astype(model.dtype), moved), chunks)


def _require_same_meaning(name: str, keywords: dict[str, Any], uses_bottleneck: bool) -> None:
    allowed = {"skipna": (None, True, False), "ddof": (0, 1) if name in ("var", "std") else ()}
    for keyword, value in keywords.items():
        if not (isinstance(value, Integral | None) and value in allowed.get(keyword, ())):
            raise Declined(f"it was given {keyword}={value!r}")
    has_keywords = keywords.get("ddof") or keeps_nan(keywords.get("skipna"))
    if has_keywords and not _heeds_keywords(uses_bottleneck):
        raise Declined("with Bottleneck, xarray ignores ddof and skipna")
    if "arg" in name and not _finds_first_extreme(uses_bottleneck):
        raise Declined("this xarray, or Bottleneck, numbers a window's values in another way")


# The functions below try xarray out, since its answers change with its version and with Bottleneck.
# They take `uses_bottleneck` only as a key for their caches.


@lru_cache
def _heeds_keywords(uses_bottleneck: bool) -> bool:
    return _try_xarray([0.0, 2.0], "var", ddof=1)[1] == 2


@lru_cache
def _finds_first_extreme(uses_bottleneck: bool) -> bool:
    return _try_xarray([1.0, 1.0, 2.0], "argmax") == [0, 0, 1]


@np.errstate(all="ignore")
def _try_xarray(values: list[float], name: str, **keywords: Any) -> list[float]:
    """Has xarray compute a statistic of windows of two, unseen by any cluster or progress bar."""
    windows = xr.DataArray(da.asarray(values), dims="x").rolling(x=2, min_periods=1)
    lazy = getattr(windows, name)(**keywords).data
    return lazy.compute(scheduler=dask.get, callbacks=()).tolist()


@lru_cache(maxsize=64)
def _xarrays_result(
    name: str,
    dims: tuple[Hashable, ...],
    dtype: np.dtype,
    chunks: tuple[tuple[int, ...], ...],
    sides: tuple[tuple[Hashable, int, bool], ...],
    uses_bottleneck: bool,
) -> da.Array:
    """xarray's own result for such an array, which tells the dtype and the chunks."""
    model = xr.DataArray(da.empty(tuple(map(sum, chunks)), dtype=dtype, chunks=chunks), dims=dims)
    windows = {dim: length for dim, length, _ in sides}
    centres = {dim: center for dim, _, center in sides}
    try:
        return getattr(model.rolling(windows, 1, centres), name)().data
    except (TypeError, ValueError):
        raise Declined("xarray refuses these windows or values") from None
