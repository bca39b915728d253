"""Results for each element along dimensions: `rolling`, `cumulative` and running totals."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._api.rolling_axes import Span, rolling_along
from mgreduce._api.scalar_keywords import as_count
from mgreduce._xarray.operands import aligned, dimensions, is_numeric, keeps_nan, lined_up, plain
from mgreduce._xarray.parts import check_keywords, keeping_attrs
from mgreduce._xarray.reducing import Arguments, Statistics, values_of
from mgreduce._xarray.results import placed_like

# xarray's windows skip NaN in these, whatever `skipna` says. Only `min_periods` lets it show.
_ALWAYS_SKIPPING = ("sum", "prod", "mean", "min", "max", "argmin", "argmax", "count")


class Rolled(Statistics):
    """mgreduce's statistics of the window at each element. They take no `dim`."""

    def __init__(
        self, data: Any, windows: Mapping[Hashable, int], min_periods: int | None, center: Any
    ) -> None:
        super().__init__(data)
        self._least = None if min_periods is None else as_count("min_periods", min_periods, least=1)
        self._spans = {
            name: _span(name, windows[name], center)
            for name in dimensions(list(windows), dict(data.sizes))
        }

    def __repr__(self) -> str:
        lengths = ", ".join(f"{name}: {span.length}" for name, span in self._spans.items())
        return f"<mgreduce rolling windows ({lengths}) of a {type(self._data).__name__}>"

    def _chosen(self, dim: Any) -> Any:
        if dim is not None:
            raise TypeError(f"The statistics of windows take no dim, and were given {dim!r}")
        return list(self._spans)

    def _reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        check_keywords(call, unsuited=("min_count", "fill_value", "split_every"))
        for name in self._spans:
            if data.sizes[name] != self._data.sizes[name]:
                raise ValueError(f"weights lacks some labels of {name}, which would shift windows")
        call = keeping_attrs(call)
        rolled = partial(with_rolled, data, call.dims, call.keep_attrs)
        return {name: rolled(name, partial(self._of, call.only(name))) for name in call.names}

    def _of(self, call: Arguments, array: Any) -> Any:
        """The values of the call's one statistic, for a DataArray."""
        [name] = call.names
        spans = {dim: span for dim, span in self._spans.items() if dim in array.dims}
        if not is_numeric(array):
            return self._by_xarray(array, spans, call)
        size = prod(span.length for span in spans.values())
        least = self._least or size
        if keeps_nan(call.skipna) and name not in _ALWAYS_SKIPPING:
            least = max(least, size)  # xarray pads a window with NaN, beyond the array's ends
        else:
            call = call._replace(skipna=True)
        along = dict(zip(array.get_axis_num(list(spans)), spans.values(), strict=True))
        return values_of(array, call, partial(_stats, along, least))[name]

    def _by_xarray(self, array: Any, spans: Mapping[Hashable, Span], call: Arguments) -> Any:
        [name] = call.names
        lengths = {dim: span.length for dim, span in spans.items()}
        windows = array.rolling(lengths, self._least, {dim: spans[dim].center for dim in spans})
        if call.weights is not None or "where" in call.options or not hasattr(windows, name):
            raise TypeError(
                f"{array.name or 'The data'} holds {array.dtype} values, which have only xarray's "
                "rolling statistics, with no weights or where"
            )
        return getattr(windows, name)().data


def _span(name: Hashable, length: Any, center: Any) -> Span:
    if isinstance(length, bool | np.bool_):
        raise TypeError(f"The window's length along {name} must be an integer, not {length!r}")
    is_centred = center.get(name, False) if isinstance(center, Mapping) else center
    return Span(as_count(f"The window's length along {name}", length, least=1), bool(is_centred))


def _stats(
    spans: dict[int, Span], least: int, data: Any, names: Sequence[str], axes: Any, **options: Any
) -> dict[str, Any]:
    found = {name: rolling_along(data, name, spans, least, **options) for name in names}
    for name in names:
        if "arg" in name:  # xarray counts from the window's start, and mgreduce from the axis's.
            [(axis, span)] = spans.items()
            starts = np.maximum(np.arange(data.shape[axis], dtype=float) - span.behind, 0)
            starts = starts.reshape(-1, *[1] * (data.ndim - 1 - axis))
            found[name] = found[name] - placed_like(found[name], starts)
    return found


def with_rolled(
    data: Any,
    dims: Sequence[Hashable],
    keep_attrs: Any,
    name: str,
    values_for: Callable[[Any], Any],
) -> Any:
    """The DataArray or Dataset, with a statistic in place of each variable along `dims`."""

    def variable(array: Any) -> xr.Variable:
        attrs = array.attrs if keep_attrs else None
        if set(dims).isdisjoint(array.dims):
            return xr.Variable(array.dims, array.variable.copy().data, attrs, array.encoding)
        return xr.Variable(array.dims, values_for(array), attrs)

    if isinstance(data, xr.Dataset):
        variables = {key: variable(array) for key, array in data.data_vars.items()}
        return xr.Dataset(variables, data.coords, data.attrs if keep_attrs else None)
    rolled = variable(data)
    result = data.copy(deep=False, data=rolled.data)
    result.attrs, result.encoding = rolled.attrs, {}
    # For a count alone, xarray drops the coordinates' attributes too.
    return result.drop_attrs() if name == "count" and not keep_attrs else result


def running(name: str) -> Callable[..., Any]:
    """Returns `cumsum` or `cumprod` as xarray has it, for a DataArray or a Dataset."""

    def total(
        data: Any,
        dim: Any = None,
        *,
        skipna: bool | None = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        def along(values: Any, axis: int, **keywords: Any) -> Any:
            if is_numeric(values):
                function = getattr(mgreduce, name if keeps_nan(skipna) else f"nan{name}")
                return function(values, axis, **keywords)
            if "where" in keywords:
                raise TypeError(f"{values.dtype} values have only xarray's {name}, with no where")
            alone = xr.DataArray(values)
            return getattr(alone, name)(alone.dims[axis], skipna=skipna).data

        return _along_each(data, dim, keep_attrs, along, options)

    total.__name__ = name
    total.__doc__ = f"As xarray's `{name}`. Further keywords go to `mgreduce.{name}`."
    return total


def run_lengths(data: Any, dim: Hashable, *, keep_attrs: bool = False, **options: Any) -> Any:
    """How many values in a row have been true along `dim`, up to and including each."""
    if len(dimensions(dim, dict(data.sizes))) != 1:
        raise ValueError(f"Runs lie along one dimension, and not along {dim!r}")
    return _along_each(data, dim, keep_attrs, mgreduce.run_lengths, options)


def _along_each(
    data: Any, dim: Any, keep_attrs: Any, scan: Callable[..., Any], options: dict[str, Any]
) -> Any:
    """Applies `scan(values, axis, **options)` along each of the dimensions in turn."""
    dims = dimensions(dim, dict(data.sizes))
    data, _, options = aligned(data, None, options)
    # A value that `where` leaves out still has a total, which the next dimension must take in.
    later = {keyword: value for keyword, value in options.items() if keyword != "where"}

    def scanned(array: Any) -> Any:
        values = array.data
        axes = array.get_axis_num([name for name in dims if name in array.dims])
        for number, axis in enumerate(axes):
            values = scan(plain(values), axis, **(later if number else lined_up(options, array)))
        return values

    # A reduction that changes no value has the variables and attributes that xarray would give.
    labelled = partial(data.reduce, lambda values, **_: values, dims, keep_attrs=keep_attrs)
    if isinstance(data, xr.DataArray):
        return labelled().copy(deep=False, data=scanned(data))
    result = labelled(numeric_only=True).assign_coords(data.coords)
    return result.copy(deep=False, data={key: scanned(data[key]) for key in result.data_vars})
