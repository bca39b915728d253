"""`idxmin` and `idxmax`."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._compat.arrays import is_lazy
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.bins import NO_GROUP
from mgreduce._frontends.decisions import applied
from mgreduce._xarray.operands import dimensions, is_numeric, with_numpy_dtype
from mgreduce._xarray.other_values import is_time
from mgreduce._xarray.reducing import Arguments, OverDimensions, Statistics

_UNFOUND = NO_GROUP  # the position of a slice with no value, as `stats_by` gives an empty group


def label_finder(extreme: str) -> Callable[..., Any]:
    """Makes `idxmin` or `idxmax`, for the `extreme` "min" or "max"."""

    def find(
        data: Any,
        dim: Hashable | None = None,
        *,
        skipna: bool | None = None,
        fill_value: Any = None,
        keep_attrs: bool | None = None,
        **options: Any,
    ) -> Any:
        keywords = {"fill_value": fill_value, "keep_attrs": keep_attrs, **options}
        return labels_of_extremes(f"arg{extreme}", data, dim, OverDimensions, skipna, **keywords)

    find.__name__ = f"idx{extreme}"
    find.__doc__ = f"""The label of the first {extreme}imum along `dim`, on the host.

    A slice with no value gives `fill_value`, or else NaN or NaT, and so lazy labels always have a
    dtype that holds those. A Dataset gives its variables of numbers or times that have `dim`.

    >>> xr.DataArray([np.nan, 4, 4], {{"t": [0.5, 1.5, 2.5]}}).mgreduce.idx{extreme}("t").item()
    1.5
    """
    return find


@taking_dask_array
def labels_of_extremes(
    name: str,
    data: Any,
    dim: Any,
    statistics_of: Callable[[Any], Statistics],
    skipna: bool | None,
    *,
    fill_value: Any = None,
    keep_attrs: bool | None = None,
    **options: Any,
) -> Any:
    """The labels at the positions that the method `name` of `statistics_of(array)` finds."""
    dim = _labelled_dimension(data, dim, name)
    call = Arguments([name], [dim], skipna, None, keep_attrs, options)
    of_array = partial(_of_array, statistics_of, call, fill_value)
    if isinstance(data, xr.DataArray):
        return of_array(data)
    arrays = [array for array in data.data_vars.values() if dim in array.dims]
    keys = [array.name for array in arrays if is_numeric(array) or is_time(array)]
    return data[keys].map(of_array, keep_attrs=keep_attrs)


def _labelled_dimension(data: Any, dim: Any, name: str) -> Hashable:
    if len(dims := dimensions(dim, dict(data.sizes))) != 1:
        raise ValueError(f"Name one dimension as dim, not {dim!r}. Choose from: {list(data.dims)}.")
    if dims[0] not in data.coords:
        raise KeyError(f"Dimension {dims[0]!r} has no coordinate. For positions, use {name}.")
    if not data.sizes[dims[0]]:
        raise ValueError(f"{dims[0]} is empty, and so has no label to give")
    return dims[0]


def _of_array(
    statistics_of: Callable[[Any], Statistics], call: Arguments, fill_value: Any, array: Any
) -> Any:
    [name], [dim], skipna, _, keep_attrs, options = call
    array = with_numpy_dtype(array)
    labels = xr.DataArray(array[dim].values)
    has_where = options.get("where", True) is not True
    skips = skipna or (skipna is None and (array.dtype.kind in "fc" or has_where))
    if skips:
        name, options = f"nan{name}", options | {"fill_value": _UNFOUND}
    statistics = statistics_of(array)
    if skips or statistics._has_empty_parts([dim], has_where):
        # One more label, which _UNFOUND picks. xarray finds a dtype that holds it.
        numbers = xr.DataArray(np.append(np.arange(labels.size), _UNFOUND))
        filler = () if fill_value is None else (fill_value,)
        labels = labels[numbers].where(numbers != _UNFOUND, *filler)
    positions = statistics._call([name], dim, False, None, None, options)[name]
    # Labels such as times and strings can only be on the host.
    look_up = partial(_labels_at, labels.values)
    meta = np.empty((0,) * positions.ndim, labels.dtype)
    indices = mgreduce.to_host(positions.data)
    picked = applied(look_up, lambda lazy: lazy.map_blocks(look_up, meta=meta), indices)
    # Versions of xarray differ in the attributes, and in the dtype where no label is missing.
    first_label = {dim: (dim, array[dim].values[:1], array[dim].attrs, array[dim].encoding)}
    sample = xr.DataArray([0.0], first_label, [dim], attrs=array.attrs)
    model: Any = sample.idxmin(skipna=skips, keep_attrs=keep_attrs)
    if fill_value is None and not is_lazy([indices]) and (indices != _UNFOUND).all():
        picked = picked.astype(model.dtype)
    result = positions.copy(deep=False, data=picked).rename(dim)
    result.attrs, result.encoding = model.attrs, {} if skips else model.encoding
    return result


def _labels_at(labels: np.ndarray, positions: Any) -> np.ndarray:
    """`labels[positions]`, but as an array even for one position."""
    return labels[np.ravel(positions)].reshape(np.shape(positions))
