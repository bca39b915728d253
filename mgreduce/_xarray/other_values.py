"""Statistics of dates, durations and text, which mgreduce's kernels don't take."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from mgreduce._api.table import selects, share_of
from mgreduce._xarray.results import ANY_AND_ALL

if TYPE_CHECKING:
    from mgreduce._xarray.reducing import Arguments

    Reduce = Callable[[Any, Arguments], dict[str, Any]]
    ByXarray = Callable[[xr.Variable, str, Arguments], Any]

_ALONE = "__alone__"
_OF_XARRAY = ("sum", "prod", "mean", "min", "max", "count", *ANY_AND_ALL)
_REFUSALS = (KeyError, TypeError, ValueError)


def is_time(array: Any) -> bool:
    """Whether a DataArray holds durations, or dates of any calendar."""
    return array.dtype.kind in "mMO" and hasattr(array, "dt")


def has_pandas_dtype(array: Any) -> bool:
    """Whether the array has a dtype of pandas, such as a categorical. It then has one dimension."""
    return not isinstance(array.dtype, np.dtype)


def statistics_of_other_values(
    array: Any, call: Arguments, reduce: Reduce, by_xarray: ByXarray
) -> dict[str, Any]:
    """Computes, by name, those of the call's statistics that xarray defines for such values.

    `reduce` gives the statistics of a DataArray of numbers. `by_xarray` has xarray compute one, and
    raises NotImplementedError for groups or windows that xarray can't make.
    """
    results = count_any_all(array, call, reduce)
    for name in call.names:
        single = call.only(name)
        if name not in results and _suits_xarray(array, name, single):
            with suppress(NotImplementedError, *_REFUSALS), xr.set_options(use_flox=False):
                results[name] = by_xarray(array.variable, name, single)
        if "arg" in name and is_time(array):
            results |= reduce(_as_numbers(array, _origin(array)), single)
        elif name not in results and has_statistic(array, name):
            results[name] = _without_xarray(array, name, single, reduce)
    return results


def _suits_xarray(array: Any, name: str, call: Arguments) -> bool:
    if call.weights is not None or "where" in call.options or not _is_in_xarray(name):
        return False
    if array.chunks is None:
        return True
    # A lazy result would fail only when it is computed. Dask can't sum durations, or do
    # arithmetic on dates of other calendars.
    method = _xarrays_name(name)
    works = method in ("min", "max") or (method != "sum" and array.dtype.kind != "O")
    return works and has_statistic(array, name)


def count_any_all(array: Any, call: Arguments, reduce: Reduce) -> dict[str, Any]:
    """Computes `count`, `any` and `all`, where the call names them."""
    if has_pandas_dtype(array):
        return {}
    truths = [name for name in call.names if name in ANY_AND_ALL]
    results = reduce(array.astype(bool), call.only(*truths)) if truths else {}
    if "count" in call.names:
        present = array.copy(data=array.notnull().data)
        results["count"] = reduce(present, call.only("count_nonzero"))["count_nonzero"]
    return results


def _without_xarray(array: Any, name: str, call: Arguments, reduce: Reduce) -> Any:
    """Reduces times as float64, where xarray can't take the weights, `where`, groups or windows."""
    if not is_time(array):
        raise TypeError(
            f"{array.name or 'The data'} holds {array.dtype} values. Only xarray finds their "
            f"{name}, and it can't with this where, these groups or these windows. In a Dataset, "
            "leave the variable out with drop_vars."
        )
    if call.skipna is None:
        call = call._replace(skipna=skips_missing(array, _xarrays_name(name)))
    return by_way_of_numbers(array, lambda numbers: reduce(numbers, call)[name])


def skips_missing(times: Any, name: str) -> bool:
    """Whether xarray skips missing times by default: NaT in a mean, and NaN among objects."""
    return name == "mean" or times.dtype.kind == "O"


def by_way_of_numbers(times: Any, statistic: Callable[[Any], Any]) -> Any:
    """Applies a statistic of numbers to a DataArray of times, and gives its result as times."""
    origin = _origin(times)
    numbers = statistic(_as_numbers(times, origin))
    return numbers.copy(data=_as_times(xr.Variable(numbers.dims, numbers.data), origin).data)


def has_statistic(array: Any, name: str) -> bool:
    """Whether xarray has that statistic for the array's dtype. It tries it on one value."""
    if has_pandas_dtype(array) or not _is_in_xarray(name):
        return False
    if array.dtype.kind == "O":
        sample = array.variable[(slice(1),) * array.ndim].values.ravel()
    else:
        sample = np.zeros(1, array.dtype)
    try:
        _call_xarray(as_dataset(xr.Variable("sample", sample)), name)
    except _REFUSALS:
        return False
    return True


def _is_in_xarray(name: str) -> bool:
    return _xarrays_name(name) in _OF_XARRAY or selects(name)


def _xarrays_name(name: str) -> str:
    return "mean" if name == "average" else name.removeprefix("nan")


def as_dataset(variable: xr.Variable | xr.DataArray) -> xr.Dataset:
    """Wraps a variable in a Dataset, where xarray leaves out what a statistic doesn't suit."""
    return xr.Dataset({_ALONE: variable})


def xarray_statistic(parts: Any, name: str, call: Arguments, *dim: Any) -> xr.DataArray:
    """Has xarray compute one statistic of `as_dataset(variable)`, or of its groups or windows."""
    keywords: dict[str, Any] = {"keep_attrs": call.keep_attrs}
    if name not in ("count", *ANY_AND_ALL) and (name.startswith("nan") or call.skipna is not None):
        keywords["skipna"] = name.startswith("nan") or call.skipna
    keywords |= {key: call.options[key] for key in ("min_count", "method") if key in call.options}
    return _call_xarray(parts, name, *dim, **keywords)


def _call_xarray(parts: Any, name: str, *dim: Any, **keywords: Any) -> xr.DataArray:
    method = _xarrays_name(name)
    if selects(name) and method != "median":
        result = parts.quantile(share_of(name), *dim, **keywords)
        return result[_ALONE].drop_vars("quantile")
    return getattr(parts, method)(*dim, **keywords)[_ALONE]


def _origin(array: Any) -> xr.Variable:
    """Returns a time near the array's, so that offsets from it lose little in float64."""
    if array.dtype.kind == "m":
        return xr.Variable((), np.zeros((), array.dtype))
    if array.dtype.kind == "M":
        return array.variable.fillna(np.array("2000", array.dtype)).min()
    return array.variable.min()


def _tick(origin: xr.Variable) -> np.timedelta64:
    unit: Any = "us" if origin.dtype.kind == "O" else np.datetime_data(origin.dtype)
    return np.timedelta64(1, unit)


def _as_numbers(array: Any, origin: xr.Variable) -> Any:
    tick = _tick(origin)
    # The added axis keeps NumPy from turning a scalar into a Python object.
    offsets = (array.data[None] - origin.data).astype(tick.dtype)
    return array.copy(data=(offsets / tick)[0])


def _as_times(numbers: xr.Variable, origin: xr.Variable) -> xr.Variable:
    if origin.dtype.kind != "O":
        return numbers.copy(data=origin.data + np.rint(numbers.data) * _tick(origin))
    return xr.apply_ufunc(
        lambda date, count: date + timedelta(microseconds=count) if count == count else np.nan,
        origin,
        numbers,
        vectorize=True,
        dask="parallelized",
        output_dtypes=[object],
    )
