"""Quantiles, labelled as xarray labels them."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._api.quantiles import interpolated_by_weight
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._frontends.decisions import applied
from mgreduce._xarray.operands import (
    aligned,
    along_axes_of,
    dimensions,
    from_nullable,
    is_numeric,
    keeps_nan,
    lined_up,
    on_shared_labels,
    repeated_for,
)
from mgreduce._xarray.other_values import by_way_of_numbers, has_statistic, is_time, skips_missing
from mgreduce._xarray.results import labelled

QUANTILE = "quantile"


def as_shares(q: Any) -> np.ndarray:
    shares = np.asarray(q, np.float64)
    if shares.ndim > 1 or not ((shares >= 0) & (shares <= 1)).all():
        raise ValueError(f"q must be a number or a sequence of them, from 0 to 1, not {q!r}")
    return shares


def quantile(
    data: Any,
    q: Any,
    dim: Any = None,
    *,
    method: str = "linear",
    skipna: bool | None = None,
    keep_attrs: bool | None = None,
    numeric_only: bool = False,
    **options: Any,
) -> Any:
    """The quantiles `q` over the named dimensions, as in xarray, for any chunking.

    Linear quantiles of numbers are float64, though those of groups of float32 have its precision. A
    method that picks a value, such as "lower", keeps the dtype. If a group may be empty, booleans
    and integers of up to 16 bits then become float32, and other integers float64. A Dataset leaves
    out text that has a reduced dimension. `options` go to `mgreduce.quantile`.

    >>> xr.DataArray([1.0, 4, 1, 8], dims="t").mgreduce.quantile([0.5, 1]).values
    array([2.5, 8. ])
    """
    if "keepdims" in options:
        raise TypeError("quantile takes no keepdims, as in xarray")
    data, _, options = aligned(data, None, options | {"method": method})
    shares, dims = as_shares(q), dimensions(dim, dict(data.sizes))
    # With no variables to reduce, this only treats coordinates and attributes as xarray would.
    frame = data.coords.to_dataset().assign_attrs(data.attrs)
    frame = frame.quantile(shares, set(dims) & set(frame.dims), keep_attrs=keep_attrs)
    if isinstance(data, xr.DataArray):
        result = quantiles_of_array(data, shares, dims, skipna, options)
        return labelled(result.data, result.dims, frame, data.name, frame.attrs)
    for key, array in data.data_vars.items():
        if takes_quantile(array, dims) and (is_numeric(array) or not numeric_only):
            shared = set(dims) & set(array.dims)
            result = quantile(array, q, shared, skipna=skipna, keep_attrs=keep_attrs, **options)
            frame[key] = result.variable
        elif set(dims).isdisjoint(array.dims):
            frame[key] = array.variable
    return frame


def takes_quantile(array: Any, dims: Sequence[Hashable]) -> bool:
    """Whether xarray takes a quantile of this variable of a Dataset. It does so of scalars too."""
    has_dims = not set(dims).isdisjoint(array.dims)
    return (has_dims or not array.ndim) and (is_numeric(array) or has_statistic(array, "p50"))


def quantiles_of_array(
    array: Any, shares: np.ndarray, dims: Sequence[Hashable], skipna: bool | None, options: Any
) -> xr.Variable:
    if not is_numeric(array) and has_statistic(array, "p50"):
        return _of_other_values(array, shares, dims, skipna, options)
    data, options = from_nullable(array.data), lined_up(options, array)
    skips = not keeps_nan(skipna) and data.dtype.kind == "f"
    function = mgreduce.nanquantile if skips else mgreduce.quantile
    with allowing_empty_slices():
        values = function(data, shares, array.get_axis_num(dims), **options)
    kept = [name for name in array.dims if name not in dims]
    return xr.Variable([QUANTILE] * shares.ndim + kept, values)


@taking_dask_array
def weighted_quantiles(array: Any, shares: np.ndarray, weights: Any, dim: Any, skipna: Any) -> Any:
    """Returns xarray's weighted quantiles, over the dimensions in `dim` that an operand has."""
    array, weights = on_shared_labels(array, weights)
    asked = array.dims if dim is None or dim is ... else dim
    full = repeated_for(array, weights)
    dims = [name for name in asked if name in full.dims]
    shape = (*[size for name, size in full.sizes.items() if name not in dims], shares.size)
    # These are xarray's own steps, on values that take no memory, so that the labels are the same.
    blanks = [a.copy(deep=False, data=np.broadcast_to(False, a.shape)) for a in (array, weights)]
    frame = xr.apply_ufunc(
        lambda *_: np.broadcast_to(False, shape),
        *xr.broadcast(*blanks),
        input_core_dims=[dims, dims],
        output_core_dims=[[QUANTILE]],
    )
    frame = frame.transpose(QUANTILE, ...).assign_coords({QUANTILE: shares.ravel()})
    if shares.size == 1:
        frame, shares = frame.squeeze(QUANTILE), shares.reshape(())
    values, axes = from_nullable(full.data), full.get_axis_num(dims)
    weight_values = along_axes_of(full, weights)
    result = interpolated_by_weight(values, shares, axes, weight_values, not keeps_nan(skipna))
    return frame.copy(deep=False, data=result).squeeze()


def _of_other_values(
    array: Any, shares: np.ndarray, dims: Sequence[Hashable], skipna: bool | None, options: Any
) -> xr.Variable:
    if array.chunks is None and "where" not in options:
        return array.variable.quantile(shares, dims, options["method"], skipna=skipna)
    skips = skips_missing(array, QUANTILE) if skipna is None else skipna
    reduce = partial(quantiles_of_array, shares=shares, dims=dims, skipna=skips, options=options)
    return by_way_of_numbers(array, reduce) if is_time(array) else reduce(array.astype(float))


def join_quantiles(arrays: Sequence[Any], shares: np.ndarray, axis: int) -> xr.Variable:
    """Joins the quantiles along a new axis, unless `shares` is a scalar."""
    first, parts = arrays[0].variable, [array.data for array in arrays]
    if not shares.ndim:
        return first
    dims, stack = (*first.dims[:axis], QUANTILE, *first.dims[axis:]), partial(_stacked, axis)
    return xr.Variable(dims, applied(stack, stack, *parts), first.attrs)


def _stacked(axis: int, *arrays: Any) -> Any:
    return np.stack(arrays, axis)
