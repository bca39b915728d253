"""Aligns the data, `weights` and `where` by dimension and label, and extracts their arrays."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from numpy.lib.array_utils import normalize_axis_tuple

import mgreduce
from mgreduce._api.submit import evaluated
from mgreduce._compat.arrays import is_masked
from mgreduce._compat.graphs import Chunked, meta_of
from mgreduce._frontends.dask import inputs_of
from mgreduce._frontends.decisions import decided
from mgreduce._plan.sources import Absent

# Weights up to this size go by way of the client, and so reach every worker, wherever they lie.
_MOST_SENT_WEIGHTS = 16 << 20
_NAN_WEIGHTS = "`weights` cannot contain missing values. Replace them, with `weights.fillna(0)`."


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


def on_shared_labels(*arrays: Any) -> Sequence[Any]:
    """Aligns DataArrays by an inner join, without xarray's copies of indexes if they agree."""
    seen: dict[Hashable, tuple[int, Any]] = {}
    for array in arrays:
        indexes = dict(array.xindexes)
        for dim, size in array.sizes.items():
            index = indexes.pop(dim, None)
            known_size, known = seen.setdefault(dim, (size, index))
            is_same = index is known or (type(index) is type(known) and index.equals(known))
            if size != known_size or not is_same:
                return xr.align(*arrays, join="inner", copy=False)
        if indexes:  # of levels, or of several dimensions
            return xr.align(*arrays, join="inner", copy=False)
    return arrays


def sizes_with(data: Any, weights: Any) -> dict[Hashable, int]:
    return {**data.sizes, **({} if weights is None else weights.sizes)}


def repeated_for(array: Any, weights: Any) -> Any:
    """Broadcasts the array along the dimensions that only the weights have."""
    if weights is None or set(weights.dims) <= set(array.dims):
        return array
    return xr.broadcast(with_numpy_dtype(array), weights)[0]


def joint_frame(arrays: Sequence[Any], keep_attrs: bool | None = None) -> Any:
    """Returns a frame with the labels that `apply_ufunc` gives a result of these aligned arrays."""
    sizes = {name: size for array in arrays for name, size in array.sizes.items()}
    return xr.apply_ufunc(
        lambda *_: np.broadcast_to(False, tuple(sizes.values())),
        *arrays,
        input_core_dims=[array.dims for array in arrays],  # so that none is transposed
        output_core_dims=[list(sizes)],
        keep_attrs=keep_attrs,
        dask="allowed",
    )


def coordinates_without(data: Any, dims: Iterable[Hashable]) -> xr.Dataset:
    coordinates = data.coords.to_dataset()
    return coordinates.drop_dims([name for name in dims if name in coordinates.dims])


def is_numeric(array: Any) -> bool:
    return array.dtype.kind in "biufc"


def keeps_nan(skipna: Any) -> bool:
    """Whether `skipna` lets NaN through. As in xarray, any false value but None does."""
    return skipna is not None and not skipna


def dimensions(dim: Any, sizes: dict[Hashable, int]) -> list[Hashable]:
    if dim is None or dim is ...:
        return list(sizes)
    dims = [dim] if isinstance(dim, str) or not isinstance(dim, Iterable) else list(dim)
    if unknown := [name for name in dims if name not in sizes]:
        raise ValueError(f"Dimensions {unknown} not found. Choose from: {list(sizes)}.")
    return dims


def dim_or_axis(data: Any, dim: Any, axis: Any) -> Any:
    """Returns `dim`, or the dimensions that `axis` numbers, since xarray's reductions take both."""
    if axis is None:
        return dim
    if dim is not None:
        raise ValueError(f"Pass either dim or axis, and not both dim={dim!r} and axis={axis!r}")
    if isinstance(data, xr.Dataset):
        raise ValueError(f"A Dataset's axes have no numbers. Pass dim, from: {list(data.dims)}.")
    return [data.dims[number] for number in normalize_axis_tuple(axis, data.ndim)]


def checked_weights(weights: Any) -> Any:
    if not isinstance(weights, xr.DataArray):
        raise ValueError("weights must be a DataArray, so that its dimensions have names")
    values = from_nullable(weights.data)
    check = _lazily_without_nan if isinstance(values, da.Array) else _without_nan
    return weights.copy(deep=False, data=check(values))


def _lazily_without_nan(weights: da.Array) -> da.Array:
    """Checks lazy weights for NaN, in a stage if it can: Dask tasks rule out the direct route."""
    inputs, _ = inputs_of([Chunked.of(weights)], exact_only=False)
    is_absent = any(isinstance(operand.source, Absent) for operand in inputs)
    if is_absent or is_masked(weights) or not weights.size > 0:
        return weights.map_blocks(_without_nan, meta=meta_of(weights))
    if weights.nbytes <= _MOST_SENT_WEIGHTS:
        return decided(_without_nan, evaluated(weights), shape=weights.shape, meta=meta_of(weights))
    # The decision is False or an error. Adding it makes the weights wait for it.
    any_nan = mgreduce.any(weights != weights)
    return weights + decided(_raise_if_nan, any_nan, meta=meta_of(any_nan))


def _raise_if_nan(any_nan: Any) -> Any:
    if any_nan:
        raise ValueError(_NAN_WEIGHTS)
    return any_nan


def _without_nan(weights: Any) -> Any:
    if mgreduce.count(weights) < weights.size:
        raise ValueError(_NAN_WEIGHTS)
    return weights


def is_nullable(data: Any) -> bool:
    return hasattr(data.dtype, "numpy_dtype")


def from_nullable(data: Any) -> Any:
    """Converts pandas' nullable numbers to NumPy's, with NaN where missing. Other data stays."""
    if not is_nullable(data):
        return data
    if not data.isna().any():
        return data.to_numpy(data.dtype.numpy_dtype)
    floats = data.dtype.numpy_dtype if data.dtype.kind == "f" else np.float64
    return data.to_numpy(floats, na_value=np.nan)


def with_numpy_dtype(array: Any) -> Any:
    return array.copy(deep=False, data=from_nullable(array.data))


def along_axes_of(array: Any, operand: Any, role: str = "An operand") -> Any:
    """The values of the DataArray `operand`, with an axis for each dimension of `array`."""
    if extra := [name for name in operand.dims if name not in array.dims]:
        raise ValueError(f"{role} has dimensions {extra}, which {array.name or 'the data'} lacks")
    values = from_nullable(operand.data)
    order = operand.get_axis_num([name for name in array.dims if name in operand.dims])
    if order != tuple(range(operand.ndim)):
        values = values.transpose(order)
    index = [slice(None) if name in operand.dims else None for name in array.dims]
    return values[tuple(index)] if None in index else values


def lined_up(options: dict[str, Any], array: Any) -> dict[str, Any]:
    """Replaces a `where` or `weights` that is a DataArray by its values on the axes of `array`."""
    named = [role for role in ("where", "weights") if isinstance(options.get(role), xr.DataArray)]
    return options | {role: along_axes_of(array, options[role], role) for role in named}
