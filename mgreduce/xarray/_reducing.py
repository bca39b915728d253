"""Statistics of xarray's objects: the methods, their keywords, and what NaN means to them."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._statistics.table import STATISTICS, check_takes_weights, look_up, selects
from mgreduce.xarray._operands import (
    aligned,
    dimensions,
    is_nullable,
    is_numeric,
    lined_up,
    plain,
    repeated_for,
    sizes_with,
)

# `mgreduce.stats`, or the like of it: it takes the data, names, axes and keywords.
Reducer = Callable[..., dict[str, Any]]

_MOMENT_KEYWORDS = ("ddof", "correction", "bias", "fisher")
OWN_KEYWORDS = (*_MOMENT_KEYWORDS, "min_count", "fill_value")


class Call(NamedTuple):
    """A method's arguments. `weights` and `where` are aligned with the data."""

    names: Sequence[str]
    dims: Sequence[Hashable]
    skipna: bool | None
    weights: Any
    keep_attrs: bool | None
    options: dict[str, Any]


class Statistics(ABC):
    """Has a method for each statistic."""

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
        """
        names = [names] if isinstance(names, str) else list(names)
        results = self._call(names, dim, skipna, weights, keep_attrs, options)
        return results if isinstance(self._data, xr.Dataset) else xr.Dataset(results)

    def _call(
        self,
        names: Sequence[str],
        dim: Any,
        skipna: bool | None,
        weights: Any,
        keep_attrs: bool | None,
        options: dict[str, Any],
    ) -> dict[str, Any]:
        if weights is not None:
            check_takes_weights(names)
        data, weights, options = aligned(self._data, weights, options)
        dims = dimensions(self._chosen(dim), sizes_with(data, weights))
        return self._reduce(data, Call(names, dims, skipna, weights, keep_attrs, options))

    def _chosen(self, dim: Any) -> Any:
        return dim

    @abstractmethod
    def _reduce(self, data: Any, call: Call) -> dict[str, Any]:
        """By statistic, objects of the same type as `data`."""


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
    method.__doc__ = f"{look_up(name).summary}, over the named dimensions."
    return method


for _name in (*STATISTICS, "median"):
    if not _name.startswith("nan"):
        setattr(Statistics, _name, _method(_name))


def over_dimensions(data: Any, call: Call) -> dict[str, Any]:
    if isinstance(data, xr.DataArray):
        return reduce_array(data, call, array_over_dimensions)
    dims = set(call.dims)
    frame = data.drop_vars([key for key, own in data.variables.items() if dims & set(own.dims)])
    # With no variables to reduce, this only treats the attributes as xarray would.
    frame.attrs = xr.Dataset(attrs=data.attrs).reduce(np.sum, keep_attrs=call.keep_attrs).attrs
    reduced = {
        key: over_dimensions(array, call)
        for key, array in data.data_vars.items()
        if is_numeric(array)
    }
    return {
        name: frame.assign({key: own[name] for key, own in reduced.items()}) for name in call.names
    }


def reduce_array(
    array: Any, call: Call, reduce: Callable[[Any, Call], dict[str, Any]]
) -> dict[str, Any]:
    """`reduce(array, call)`, where `reduce` can count on the array to have every dimension."""
    if call.weights is None or set(call.weights.dims) <= set(array.dims):
        return reduce(array, call)
    found, options = {}, call.options
    # Repeating the data along the weights' own dimensions would multiply a count.
    if unweighted := [name for name in call.names if not _takes("weights", name)]:
        own = {k: v for k, v in options.items() if k not in _MOMENT_KEYWORDS}
        found = reduce(array, call._replace(names=unweighted, weights=None, options=own))
        options = {k: v for k, v in options.items() if k != "fill_value"}
    rest = [name for name in call.names if name not in unweighted]
    found |= reduce(repeated_for(array, call.weights), call._replace(names=rest, options=options))
    return {name: found[name] for name in call.names}


def array_over_dimensions(array: Any, call: Call) -> dict[str, Any]:
    dims = [name for name in call.dims if name in array.dims]
    # xarray puts the dimensions back itself.
    labels = {"keep_attrs": call.keep_attrs, "keepdims": call.options.get("keepdims", False)}
    call = call._replace(options=call.options | {"keepdims": False})
    return {
        name: array.reduce(lambda *_, own=own, **__: own, dims, **labels)
        for name, own in values_of(array, call, mgreduce.stats).items()
    }


def values_of(array: Any, call: Call, reducer: Reducer) -> dict[str, Any]:
    """By statistic, the bare arrays that `reducer` gives."""
    names, options = call.names, call.options
    weights = None if call.weights is None else lined_up(call.weights, array)
    if isinstance(options.get("where"), xr.DataArray):
        options = options | {"where": lined_up(options["where"], array)}
    dims = [name for name in call.dims if name in array.dims]
    # xarray leaves NaN as it is in an array that has none of the dimensions.
    untouched = array.ndim > 0 and not dims and weights is None
    data, axes = plain(array.data), array.get_axis_num(dims)
    skips = call.skipna is not False and data.dtype.kind in "fc" and not untouched
    if untouched and options.get("min_count"):
        options = options | {"min_count": 0}
    with allowing_empty_slices():
        values = _compute(reducer, data, names, axes, skips, weights, options)
    if untouched and "where" not in options:  # integers stay integers
        values |= dict.fromkeys(filter(selects, names), data)
    if is_nullable(array) and (truths := [n for n in names if n in ("any", "count_nonzero")]):
        # NaN is true, and a missing value is not.
        values |= _stats(reducer, np.nan_to_num(data), truths, axes, options)
    return values


@contextmanager
def allowing_empty_slices() -> Iterator[None]:
    """To xarray, a slice with no values is ordinary."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Mean of empty|All-NaN|Degrees of", RuntimeWarning)
        yield


def _takes(keyword: str, name: str) -> bool:
    return ("ddof" if keyword == "correction" else keyword) in look_up(name).keywords


def _compute(
    reducer: Reducer,
    data: Any,
    names: Sequence[str],
    axes: tuple[int, ...],
    skips: bool,
    weights: Any,
    options: dict[str, Any],
) -> dict[str, Any]:
    forms = {name: _forms(name, skips) for name in names}
    needed = [form for parts in forms.values() for form in parts]
    for keyword in options.keys() & set(OWN_KEYWORDS):
        if not any(_takes(keyword, form) for name in names for form in _forms(name, True)):
            raise ValueError(f"{keyword} was given, but none of {', '.join(names)} takes it")
    found = _stats(reducer, data, needed, axes, options | {"weights": weights})
    return {
        name: found[parts[0]] if len(parts) == 1 else found[parts[0]] - found[parts[1]]
        for name, parts in forms.items()
    }


def _forms(name: str, skips: bool) -> list[str]:
    """The statistic to compute, or two to subtract."""
    if skips and name == "ptp":
        return ["nanmax", "nanmin"]
    name = "mean" if name == "average" else name
    name, nan_form = look_up(name).name, f"nan{name}"
    return [nan_form if skips and (nan_form in STATISTICS or selects(nan_form)) else name]


def _stats(
    reducer: Reducer,
    data: Any,
    names: Sequence[str],
    axes: tuple[int, ...],
    options: dict[str, Any],
) -> dict[str, Any]:
    taken = {
        keyword: value
        for keyword, value in options.items()
        if keyword not in (*OWN_KEYWORDS, "weights") or any(_takes(keyword, n) for n in names)
    }
    return reducer(data, names, axes, **taken)
