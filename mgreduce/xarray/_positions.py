"""`idxmin` and `idxmax`."""

from collections.abc import Hashable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._compat.arrays import is_lazy
from mgreduce.xarray._operands import dimensions, is_numeric, plain
from mgreduce.xarray._other_values import is_time
from mgreduce.xarray._results import then

_UNFOUND = -1


def label_of_extreme(
    data: Any,
    name: str,
    dim: Hashable | None,
    skipna: bool | None,
    fill_value: Any,
    keep_attrs: bool | None,
    options: dict[str, Any],
) -> Any:
    """`name` is "argmin" or "argmax". A Dataset loses the variables that have no such label."""
    if dim is None and len(data.dims) != 1:
        raise ValueError(f"Name one dimension as dim. Choose from: {list(data.dims)}.")
    dims = dimensions(dim, dict(data.sizes))
    if len(dims) != 1:
        raise ValueError(f"dim must be one dimension, not {dim!r}")
    if dims[0] not in data.coords:
        raise KeyError(f"Dimension {dims[0]!r} has no coordinate. For positions, use {name}.")
    if not data.sizes[dims[0]]:
        raise ValueError(f"{dims[0]} is empty, and so has no label to give")
    find = partial(_of_array, name, dims[0], skipna, fill_value, keep_attrs, options)
    if isinstance(data, xr.DataArray):
        return find(data)
    keys = [
        key
        for key, array in data.data_vars.items()
        if dims[0] in array.dims and (is_numeric(array) or is_time(array))
    ]
    return data[keys].map(find, keep_attrs=keep_attrs)


def _of_array(
    name: str,
    dim: Hashable,
    skipna: bool | None,
    fill_value: Any,
    keep_attrs: bool | None,
    options: dict[str, Any],
    array: Any,
) -> Any:
    array = array.copy(deep=False, data=plain(array.data))
    labels = xr.DataArray(array[dim].values)
    selects = options.get("where", True) is not True
    skips = skipna or (skipna is None and (array.dtype.kind in "fc" or selects))
    if skips:
        name, options = f"nan{name}", options | {"fill_value": _UNFOUND}
        # One more label, which _UNFOUND picks. xarray finds a dtype that holds it.
        numbers = xr.DataArray(np.append(np.arange(labels.size), _UNFOUND))
        filler = () if fill_value is None else (fill_value,)
        labels = labels[numbers].where(numbers != _UNFOUND, *filler)
    positions = array.mgreduce.stats(name, dim, skipna=False, keep_attrs=keep_attrs, **options)[
        name
    ]
    # Labels such as times and strings can only be on the host.
    look_up = partial(_taken, labels.values)
    meta = np.empty((0,) * positions.ndim, labels.dtype)
    indices = mgreduce.to_host(positions.data)
    found = then(indices, look_up, lambda lazy: lazy.map_blocks(look_up, meta=meta))
    # Versions of xarray differ in the attributes, and in the dtype where no label is missing.
    first_label = {dim: (dim, array[dim].values[:1], array[dim].attrs)}
    sample = xr.DataArray([0.0], first_label, [dim], attrs=array.attrs)
    model: Any = sample.idxmin(skipna=skips, keep_attrs=keep_attrs)
    if fill_value is None and not is_lazy([indices]) and (indices != _UNFOUND).all():
        found = found.astype(model.dtype)
    result = positions.copy(deep=False, data=found).rename(dim)
    result.attrs = model.attrs
    return result


def _taken(labels: np.ndarray, positions: Any) -> np.ndarray:
    """An array, even for one position."""
    return labels[np.ravel(positions)].reshape(np.shape(positions))
