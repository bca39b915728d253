"""Results for each element along dimensions: `rolling`, `cumulative` and running totals."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from math import prod
from typing import Any

import numpy as np
import xarray as xr
from numpy.typing import DTypeLike

import mgreduce
from mgreduce._api.rolling_axes import Side, rolling_along
from mgreduce._api.scalar_keywords import as_count
from mgreduce._api.scans import as_window_length
from mgreduce._backends.dispatch import Device
from mgreduce._xarray.operands import (
    aligned,
    dimensions,
    from_nullable,
    is_numeric,
    keeps_nan,
    lined_up,
)
from mgreduce._xarray.parts import check_keywords, keeping_attrs
from mgreduce._xarray.reducing import Arguments, Statistics, bare_stats
from mgreduce._xarray.results import placed_like

# xarray's windows skip NaN in these statistics, whatever `skipna` says.
_ALWAYS_SKIPPING = ("sum", "prod", "mean", "min", "max", "argmin", "argmax", "count")


class Rolled(Statistics):
    """Windows from `rolling` or `cumulative`, with the accessor's statistics but the median.

    The statistics take no `dim`, and each takes a pass of its own. They skip NaN, and `min_periods`
    says how many values must be left. As in xarray, ``skipna=False`` has no effect on a sum, a
    product, a mean, an extreme or its index, and an index counts from the window's first value.
    Lazy results keep the data's chunks. Windows along one dimension take `weights` and `where`.
    Those along several have only `sum`, `mean`, `min`, `max`, `ptp` and `count`.

    >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.rolling(t=3).argmax().values
    array([nan, nan,  1.,  2.])
    """

    def __init__(
        self, data: Any, windows: Mapping[Hashable, int], min_periods: int | None, center: Any
    ) -> None:
        super().__init__(data)
        self._min_periods = min_periods
        if min_periods is not None:
            self._min_periods = as_count("min_periods", min_periods, least=1)
        self._sides = {
            name: _side(name, windows[name], center)
            for name in dimensions(list(windows), dict(data.sizes))
        }

    def __repr__(self) -> str:
        lengths = ", ".join(f"{name}: {side.length}" for name, side in self._sides.items())
        return f"<mgreduce rolling windows ({lengths}) of a {type(self._data).__name__}>"

    def _dim_or_default(self, dim: Any) -> Any:
        if dim is not None:
            raise TypeError(f"The statistics of windows take no dim, and were given {dim!r}")
        return list(self._sides)

    def _reduce(self, data: Any, call: Arguments) -> dict[str, Any]:
        check_keywords(call, unsuited=("min_count", "fill_value", "split_every"))
        for name in self._sides:
            if data.sizes[name] != self._data.sizes[name]:
                raise ValueError(f"weights lacks some labels of {name}, which would shift windows")
        call = keeping_attrs(call)
        rolled = partial(labelled_windows, data, call.dims, call.keep_attrs)
        return {name: rolled(name, partial(self._values, call.only(name))) for name in call.names}

    def _values(self, call: Arguments, array: Any) -> Any:
        """The values of the call's one statistic, for a DataArray."""
        [name] = call.names
        sides = {dim: side for dim, side in self._sides.items() if dim in array.dims}
        if not is_numeric(array):
            return self._by_xarray(array, sides, call)
        size = prod(side.length for side in sides.values())
        min_count = self._min_periods or size
        if keeps_nan(call.skipna) and name not in _ALWAYS_SKIPPING:
            min_count = max(min_count, size)  # Beyond the array's ends, xarray pads with NaN.
        else:
            call = call._replace(skipna=True)
        along = dict(zip(array.get_axis_num(list(sides)), sides.values(), strict=True))
        return bare_stats(array, call, partial(_rolling_stats, along, min_count))[name]

    def _by_xarray(self, array: Any, sides: Mapping[Hashable, Side], call: Arguments) -> Any:
        [name] = call.names
        lengths = {dim: side.length for dim, side in sides.items()}
        centres = {dim: side.center for dim, side in sides.items()}
        windows = array.rolling(lengths, self._min_periods, centres)
        if call.weights is not None or "where" in call.options or not hasattr(windows, name):
            raise TypeError(
                f"{array.name or 'The data'} holds {array.dtype} values, which have only xarray's "
                "rolling statistics, with no weights or where"
            )
        keywords: dict[str, Any] = {}
        if call.skipna is not None and name != "count":
            keywords["skipna"] = call.skipna
        if ddof := call.options.get("ddof") or call.options.get("correction"):
            keywords["ddof"] = ddof
        return getattr(windows, name)(**keywords).data


def _side(name: Hashable, length: Any, center: Any) -> Side:
    is_centred = center.get(name, False) if isinstance(center, Mapping) else center
    return Side(as_window_length(f"The window's length along {name}", length), bool(is_centred))


def _rolling_stats(
    sides: dict[int, Side], min_count: int, data: Any, names: Sequence[str], _: Any, **options: Any
) -> dict[str, Any]:
    """A reducer for `bare_stats`. It ignores the axes that it is given, since `sides` has them."""
    results = {name: rolling_along(data, name, sides, min_count, **options) for name in names}
    for name in names:
        if "arg" in name:  # xarray counts from the window's start, and mgreduce from the axis's.
            [(axis, side)] = sides.items()
            starts = np.maximum(np.arange(data.shape[axis], dtype=float) - side.behind, 0)
            starts = starts.reshape(-1, *[1] * (data.ndim - 1 - axis))
            results[name] = results[name] - placed_like(results[name], starts)
    return results


def labelled_windows(
    data: Any,
    dims: Sequence[Hashable],
    keep_attrs: Any,
    name: str,
    values_for: Callable[[Any], Any],
) -> Any:
    """Copies `data`, with `values_for(variable)` in each variable that has one of `dims`."""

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
    # Only for a count, xarray drops the coordinates' attributes too.
    return result.drop_attrs() if name == "count" and not keep_attrs else result


def running_total(name: str) -> Callable[..., Any]:
    """Returns `cumsum` or `cumprod` as xarray has it, for a DataArray or a Dataset."""

    def total(
        data: Any,
        dim: Any = None,
        *,
        skipna: bool | None = None,
        keep_attrs: bool | None = None,
        dtype: DTypeLike | None = None,
        where: Any = True,
        device: Device = "auto",
        reproducible: bool = False,
    ) -> Any:
        def along(values: Any, axis: int, **keywords: Any) -> Any:
            if is_numeric(values):
                function = getattr(mgreduce, name if keeps_nan(skipna) else f"nan{name}")
                return function(values, axis, **keywords)
            if "where" in keywords:
                raise TypeError(f"{values.dtype} values have only xarray's {name}, with no where")
            array = xr.DataArray(values)
            return getattr(array, name)(array.dims[axis], skipna=skipna).data

        scan = partial(along, dtype=dtype, device=device, reproducible=reproducible)
        return _along_each(data, dim, keep_attrs, where, scan)

    total.__name__ = total.__qualname__ = name
    total.__doc__ = f"""As xarray's `{name}`, with the further keywords of `mgreduce.{name}`.

    >>> xr.DataArray([2.0, np.nan, 2], dims="t").mgreduce.{name}("t").values
    array([2., 2., 4.])
    """
    return total


def run_lengths(
    data: Any,
    dim: Hashable,
    *,
    keep_attrs: bool = False,
    where: Any = True,
    device: Device = "auto",
) -> Any:
    """How many values in a row have been true along `dim`, up to and including each.

    >>> xr.DataArray([True, True, False, True], dims="t").mgreduce.run_lengths("t").values
    array([1, 2, 0, 1])
    """
    if len(dimensions(dim, dict(data.sizes))) != 1:
        raise ValueError(f"Runs lie along one dimension, and not along {dim!r}")
    return _along_each(data, dim, keep_attrs, where, partial(mgreduce.run_lengths, device=device))


def _along_each(data: Any, dim: Any, keep_attrs: Any, where: Any, scan: Callable[..., Any]) -> Any:
    """Applies `scan(values, axis)` along each of the dimensions in turn."""
    dims = dimensions(dim, dict(data.sizes))
    data, _, options = aligned(data, None, {"where": where})

    def scanned(array: Any) -> Any:
        values = array.data
        axes = array.get_axis_num([name for name in dims if name in array.dims])
        for number, axis in enumerate(axes):
            # A value that `where` leaves out still has a total, which the next axis must take in.
            keywords = {} if number else lined_up(options, array)
            values = scan(from_nullable(values), axis, **keywords)
        return values

    # A reduction that changes no value has the variables and attributes that xarray would give.
    labelled = partial(data.reduce, lambda values, **_: values, dims, keep_attrs=keep_attrs)
    if isinstance(data, xr.DataArray):
        return labelled().copy(deep=False, data=scanned(data))
    result = labelled(numeric_only=True).assign_coords(data.coords)
    return result.copy(deep=False, data={key: scanned(data[key]) for key in result.data_vars})
