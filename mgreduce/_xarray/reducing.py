"""Statistics of xarray's objects: the methods, their keywords, and what NaN means to them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from math import nan
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from toolz import concat

from mgreduce._api.by_name import reduce_named
from mgreduce._api.quantiles import result_dtype
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._api.table import STATISTICS, check_takes_weights, is_share, look_up, selects
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._xarray.operands import (
    aligned,
    dim_or_axis,
    dimensions,
    from_nullable,
    is_nullable,
    is_numeric,
    keeps_nan,
    lined_up,
    repeated_for,
    sizes_with,
)
from mgreduce._xarray.other_values import (
    as_dataset,
    count_any_all,
    statistics_of_other_values,
    xarray_statistic,
)
from mgreduce._xarray.results import is_extreme, promote, with_room_for_nan

# A function like `mgreduce.stats`, which takes the data, names, axes and keywords.
Reducer = Callable[..., dict[str, Any]]

# Each of these keywords goes only to the statistics that take it.
STATISTIC_KEYWORDS = ("ddof", "correction", "bias", "fisher", "min_count", "fill_value", "dtype")
# For these statistics, xarray leaves a variable as it is if it has no reduced dimension.
_KEEPING_A_LONE_VALUE = ("sum", "prod", "mean", "average", "min", "max")


class Arguments(NamedTuple):
    """A method's arguments. `weights` and `where` are aligned with the data."""

    names: Sequence[str]
    dims: Sequence[Hashable]
    skipna: bool | None
    weights: Any
    keep_attrs: bool | None
    options: dict[str, Any]

    def only(self, *names: str) -> "Arguments":
        """The arguments for just these statistics, without the keywords that none of them takes."""
        forms = [form for name in names for form in _forms(name, skips=True)]
        weights = self.weights if any(_takes("weights", form) for form in forms) else None
        return self._replace(names=names, weights=weights, options=_taken_by(self.options, forms))

    def without_where(self) -> "Arguments":
        return self._replace(options={k: v for k, v in self.options.items() if k != "where"})


class Statistics(ABC):
    """The base of the accessor, groups and windows, which gives them a method per statistic."""

    def __init__(self, data: Any) -> None:
        self._data = data

    def stats(
        self,
        names: str | Iterable[str],
        dim: Any = None,
        *,
        skipna: bool | None = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        """Several statistics from one read: a Dataset of them, or for a Dataset, a dict of those.

        Names may be percentiles, such as "p95". `options` go to `mgreduce.stats`.

        >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.stats(["min", "p50"])["p50"].item()
        2.5
        """
        names = [names] if isinstance(names, str) else list(names)
        results = self._call(names, dim, skipna, weights, keep_attrs, options)
        return results if isinstance(self._data, xr.Dataset) else xr.Dataset(results)

    def _call(self, *arguments: Any) -> dict[str, Any]:
        # Our attributes go as an argument, so that `taking_dask_array` converts their arrays too.
        return copy.copy(self)._statistics(vars(self), *arguments)

    @taking_dask_array
    def _statistics(
        self,
        attributes: dict[str, Any],
        names: Sequence[str],
        dim: Any,
        skipna: bool | None,
        weights: Any,
        keep_attrs: bool | None,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        vars(self).update(attributes)
        dim = dim_or_axis(self._data, dim, options.pop("axis", None))
        if weights is not None:
            check_takes_weights(names)
        for keyword in options.keys() & set(STATISTIC_KEYWORDS):
            if not any(_takes(keyword, form) for name in names for form in _forms(name, True)):
                raise ValueError(f"{keyword} was given, but none of {', '.join(names)} takes it")
        data, weights, options = aligned(self._data, weights, options)
        dims = dimensions(self._dim_or_default(dim), sizes_with(data, weights))
        results = self._reduce(data, Arguments(names, dims, skipna, weights, keep_attrs, options))
        if lacking := [name for name in names if name not in results]:
            raise TypeError(f"Values of dtype {data.dtype} have no {lacking[0]}")
        return results

    def _dim_or_default(self, dim: Any) -> Any:
        return dim

    def _has_empty_parts(self, dims: Sequence[Hashable], has_where: bool) -> bool:
        """Whether a group over `dims` may have no values, from the start or after `where`."""
        return False

    @abstractmethod
    def _reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        """Returns each statistic by name, as an object of the same type as `data`."""


def _method(name: str) -> Callable[..., Any]:
    def method(
        self: Statistics,
        dim: Any = None,
        *,
        skipna: bool | None = None,
        weights: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        return self._call([name], dim, skipna, weights, keep_attrs, options)[name]

    method.__name__ = name
    method.__doc__ = f"""`mgreduce.{name}` over `dim`, with the keywords of xarray's reductions.

    >>> found = xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.{name}("t")
    >>> found.item() == mgreduce.{name}([1.0, 4, 1, 8]).item()
    True
    """
    return method


for _name in (*STATISTICS, "median"):
    if not _name.startswith("nan"):
        setattr(Statistics, _name, _method(_name))


class OverDimensions(Statistics):
    """The statistics of whole dimensions."""

    def _reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        return over_dimensions(data, call)


def over_dimensions(data: Any, call: Arguments) -> dict[str, Any]:
    return over_variables(data, call, _of_any_values)


def over_variables(
    data: Any, call: Arguments, reduce: Callable[[Any, Arguments], dict[str, Any]]
) -> dict[str, Any]:
    """Applies `reduce`, which gives a DataArray's statistics by name, to each variable."""
    if isinstance(data, xr.DataArray):
        return reduce(data, call)
    frame = data.drop_dims([name for name in call.dims if name in data.dims])
    frame = frame.drop_vars(frame.data_vars)
    # With no variables to reduce, this only treats the attributes as xarray would.
    frame.attrs = xr.Dataset(attrs=data.attrs).reduce(np.sum, keep_attrs=call.keep_attrs).attrs
    reduced = {key: reduce(array, call) for key, array in data.data_vars.items()}
    return {name: dataset_of(frame, reduced, name) for name in call.names}


def dataset_of(frame: xr.Dataset, reduced: dict[Hashable, dict[str, Any]], name: str) -> xr.Dataset:
    """Makes a Dataset of one statistic. `reduced` holds each variable's statistics, by name."""
    return frame.assign({key: stats[name] for key, stats in reduced.items() if name in stats})


def _of_any_values(array: Any, call: Arguments) -> dict[str, Any]:
    reduce = partial(reduce_array, reduce=array_over_dimensions)
    if is_numeric(array):
        return reduce(array, call)
    dims = [name for name in call.dims if name in array.dims]
    if not dims:
        return dict.fromkeys(call.names, array) | count_any_all(array, call.without_where(), reduce)

    def by_xarray(variable: xr.Variable, name: str, call: Arguments) -> Any:
        result = xarray_statistic(as_dataset(variable), name, call, dims)
        return relabelled(result.data, array, call)

    return statistics_of_other_values(array, call, reduce, by_xarray)


def reduce_array(
    array: Any, call: Arguments, reduce: Callable[[Any, Arguments], dict[str, Any]]
) -> dict[str, Any]:
    """Calls `reduce(array, call)`, after broadcasting the array to the weights' dimensions."""
    if call.weights is None or set(call.weights.dims) <= set(array.dims):
        return reduce(array, call)
    weighted = [name for name in call.names if _takes("weights", name)]
    results = reduce(repeated_for(array, call.weights), call.only(*weighted))
    # Repeating the data along the dimensions that only the weights have would multiply a count.
    if unweighted := [name for name in call.names if name not in weighted]:
        results |= reduce(array, call.only(*unweighted))
    return {name: results[name] for name in call.names}


def array_over_dimensions(array: Any, call: Arguments) -> dict[str, Any]:
    # xarray puts the dimensions back itself.
    bare = bare_stats(array, call._replace(options=call.options | {"keepdims": False}), _of_slices)
    return {name: relabelled(values, array, call) for name, values in bare.items()}


def relabelled(values: Any, array: Any, call: Arguments) -> Any:
    """Gives `values`, a statistic of `array`, the labels and attributes that xarray would."""
    dims = [name for name in call.dims if name in array.dims]
    keepdims = call.options.get("keepdims", False)
    return array.reduce(
        lambda *_, **__: values, dims, keep_attrs=call.keep_attrs, keepdims=keepdims
    )


def _of_slices(
    data: Any, names: Sequence[str], axes: tuple[int, ...], **options: Any
) -> dict[str, Any]:
    """`mgreduce.stats`, but the extreme of a slice that `where` empties is NaN, as in xarray."""
    if "where" not in options or not (extremes := list(filter(is_extreme, names))):
        return reduce_named(data, names, axes, **options)
    # An index can't be NaN, so an empty slice stays an error for argmin and argmax.
    of_index = [name for name in names if "arg" in name]
    indices = reduce_named(data, of_index, axes, **_taken_by(options, of_index)) if of_index else {}
    others = [name for name in names if name not in of_index]
    options = _taken_by(options, others) | {"empty": dict.fromkeys(extremes, nan)}
    return indices | promote(reduce_named(data, others, axes, **options), extremes, data.dtype)


def bare_stats(array: Any, call: Arguments, reducer: Reducer) -> dict[str, Any]:
    """Calls `reducer` on the values of a DataArray, and returns its bare arrays by statistic."""
    names, options = call.names, lined_up(call.options | {"weights": call.weights}, array)
    dims = [name for name in call.dims if name in array.dims]
    # xarray leaves NaN as it is in an array that has none of the dimensions.
    untouched = array.ndim > 0 and not dims and call.weights is None
    data, axes = from_nullable(array.data), array.get_axis_num(dims)
    skips = not keeps_nan(call.skipna) and data.dtype.kind in "fc" and not untouched
    if untouched and options.get("min_count"):
        options = options | {"min_count": 0}
    if "method" in options and all(map(is_share, names)):
        # Some methods pick one of the values, and keep its dtype.
        dtype = result_dtype("quantile", data.dtype, np.dtype(float), False, options["method"])
        options = options | {"dtype": with_room_for_nan(dtype) if "where" in options else dtype}
    forms = {name: _forms(name, skips) for name in names}
    needed = [*concat(forms.values())]
    with allowing_empty_slices():  # xarray doesn't warn of them.
        raw = reducer(data, needed, axes, **_taken_by(options, needed))
    values = {
        name: raw[parts[0]] if len(parts) == 1 else raw[parts[0]] - raw[parts[1]]
        for name, parts in forms.items()
    }
    if untouched and "where" not in options:  # integers stay integers
        same = [n for n in names if selects(n) or n.removeprefix("nan") in _KEEPING_A_LONE_VALUE]
        values |= dict.fromkeys(same, data)
    if is_nullable(array) and (truths := [n for n in names if n in ("any", "count_nonzero")]):
        # NaN is true, and a missing value is not.
        values |= reducer(np.nan_to_num(data), truths, axes, **_taken_by(options, truths))
    return values


def _takes(keyword: str, name: str) -> bool:
    return ("ddof" if keyword == "correction" else keyword) in look_up(name).keywords


def _forms(name: str, skips: bool) -> list[str]:
    """Names the statistic of ours that computes `name`, or the two whose difference does."""
    if skips and name == "ptp":
        return ["nanmax", "nanmin"]
    name = "mean" if name == "average" else name
    name, nan_form = look_up(name).name, f"nan{name}"
    return [nan_form if skips and (nan_form in STATISTICS or selects(nan_form)) else name]


def _taken_by(options: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The keywords, without those that none of these statistics takes."""
    return {
        keyword: value
        for keyword, value in options.items()
        if keyword not in (*STATISTIC_KEYWORDS, "weights") or any(_takes(keyword, n) for n in names)
    }
