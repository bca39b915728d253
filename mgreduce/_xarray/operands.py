"""Lines data, `weights` and `where` up by name, and takes their arrays out."""

from collections.abc import Hashable, Iterable
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

import mgreduce
from mgreduce._compat.graphs import meta_of

_NAN_WEIGHTS = "weights cannot contain missing values. Replace them, with weights.fillna(0)."


def aligned(data: Any, weights: Any, options: dict[str, Any]) -> tuple[Any, Any, dict[str, Any]]:
    """Cuts the data, the weights and any `where` down to the labels that the first two share."""
    whole = data
    options = {k: v for k, v in options.items() if k != "where" or v is not True}
    if weights is not None:
        data, weights = xr.align(data, checked_weights(weights), join="inner", copy=False)
    if isinstance(where := options.get("where"), xr.DataArray):
        xr.align(whole, where, join="exact", copy=False)
        options = options | {"where": xr.align(data, where, join="left", copy=False)[1]}
    return data, weights, options


def sizes_with(data: Any, weights: Any) -> dict[Hashable, int]:
    return {**data.sizes, **({} if weights is None else weights.sizes)}


def repeated_for(array: Any, weights: Any) -> Any:
    """Broadcasts the array along the dimensions that only the weights have."""
    if weights is None or set(weights.dims) <= set(array.dims):
        return array
    return xr.broadcast(array.copy(deep=False, data=plain(array.data)), weights)[0]


def coordinates_without(data: Any, dims: Iterable[Hashable]) -> xr.Dataset:
    coordinates = data.coords.to_dataset()
    return coordinates.drop_dims([name for name in dims if name in coordinates.dims])


def is_numeric(array: Any) -> bool:
    return array.dtype.kind in "biufc"


def dimensions(dim: Any, sizes: dict[Hashable, int]) -> list[Hashable]:
    if dim is None or dim is ...:
        return list(sizes)
    dims = [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)
    if unknown := [name for name in dims if name not in sizes]:
        raise ValueError(f"Dimensions {unknown} not found. Choose from: {list(sizes)}.")
    return dims


def checked_weights(weights: Any) -> Any:
    if not isinstance(weights, xr.DataArray):
        raise ValueError("weights must be a DataArray, so that its dimensions have names")
    values = plain(weights.data)
    if isinstance(values, da.Array):
        return weights.copy(data=values.map_blocks(_without_nan, meta=meta_of(values)))
    return weights.copy(data=_without_nan(values))


def _without_nan(weights: Any) -> Any:
    if mgreduce.count(weights) < weights.size:
        raise ValueError(_NAN_WEIGHTS)
    return weights


def is_nullable(data: Any) -> bool:
    return hasattr(data.dtype, "numpy_dtype")


def plain(data: Any) -> Any:
    """pandas' nullable numbers as NumPy's, with NaN for a missing value."""
    if not is_nullable(data):
        return data
    if not data.isna().any():
        return data.to_numpy(data.dtype.numpy_dtype)
    floats = data.dtype.numpy_dtype if data.dtype.kind == "f" else np.float64
    return data.to_numpy(floats, na_value=np.nan)


def along_axes_of(array: Any, operand: Any) -> Any:
    """The values of the DataArray `operand`, with an axis for each dimension of `array`."""
    if extra := [name for name in operand.dims if name not in array.dims]:
        raise ValueError(f"where has dimensions {extra}, which {array.name or 'the data'} lacks")
    return operand.variable.copy(data=plain(operand.data)).set_dims(array.dims).data


def lined_up(options: dict[str, Any], array: Any) -> dict[str, Any]:
    """The keywords, with a `where` or `weights` that is a DataArray along the axes of `array`."""
    named = [role for role in ("where", "weights") if isinstance(options.get(role), xr.DataArray)]
    return options | {role: along_axes_of(array, options[role]) for role in named}
