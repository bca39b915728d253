"""Gives results the dtypes, the NaN and the labels that xarray gives them."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from mgreduce._backends import moving
from mgreduce._compat.arrays import is_lazy
from mgreduce._compat.graphs import meta_of
from mgreduce._compat.table_rows import in_one_chunk

ANY_AND_ALL = ("any", "all")


def is_extreme(name: str) -> bool:
    return name.removeprefix("nan") in ("min", "max", "ptp")


def with_room_for_nan(dtype: np.dtype) -> np.dtype:
    """The dtype that xarray promotes to, but booleans become float32, as no GPU holds objects."""
    if dtype.kind in "fc":
        return dtype
    return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)


def promote(results: dict[str, Any], filled: Sequence[str], dtype: np.dtype) -> dict[str, Any]:
    """Casts the statistics named in `filled` to the dtypes that xarray gives for this `dtype`.

    To make room for NaN, mgreduce widens to float64, and xarray only as far as it must.
    """
    for name in filled:
        if name in ANY_AND_ALL or is_extreme(name):
            wanted = with_room_for_nan(np.dtype(bool) if name in ANY_AND_ALL else dtype)
            if results[name].dtype != wanted:
                results = results | {name: results[name].astype(wanted)}
    return results


def nan_unless(array: Any, flags: xr.Variable) -> Any:
    """Puts NaN where `flags` are false. The flags are on the host, wherever the array is."""
    if flags.values.all():
        return array
    values = array.data.astype(with_room_for_nan(array.dtype))
    kept = placed_like(values, np.array(flags.set_dims(array.dims).values))
    return array.copy(deep=False, data=np.where(kept, values, values.dtype.type(np.nan)))


def placed_like(model: Any, values: np.ndarray) -> Any:
    """Moves a NumPy array to the device of `model`, and makes it lazy if `model` is."""
    values = moving.beside(values, meta_of(model))
    return in_one_chunk(values) if is_lazy([model]) else values


def labelled(
    values: Any, dims: Sequence[Hashable], coordinates: xr.Dataset, name: Hashable, attrs: Any
) -> xr.DataArray:
    array = xr.DataArray(values, coordinates.coords, dims, attrs=attrs)
    array.name = name  # in place of None, xarray would take the name of a Dask array
    return array
