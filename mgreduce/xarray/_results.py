"""Small steps on results. Where they can, they leave a lazy one its direct route."""

from collections.abc import Callable, Hashable, Sequence
from operator import methodcaller
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from mgreduce._backends import moving
from mgreduce._compat.graphs import meta_of
from mgreduce._frontends.decisions import applied

Step = Callable[[Any], Any]
TRUTHS = ("any", "all")


def is_extreme(name: str) -> bool:
    return name.removeprefix("nan") in ("min", "max", "ptp")


def then(result: Any, step: Step, lazy_step: Step | None = None) -> Any:
    """`step(result)`, for a step that no kernel has. A Dask array goes to any `lazy_step`."""
    return applied(step, lazy_step or step, result)


def with_room_for_nan(dtype: np.dtype) -> np.dtype:
    """As xarray promotes, but that its truth values become objects, which no GPU holds."""
    if dtype.kind in "fc":
        return dtype
    return np.dtype(np.float32 if dtype.itemsize <= 2 else np.float64)


def promoted(found: dict[str, Any], filled: Sequence[str], dtype: np.dtype) -> dict[str, Any]:
    """The statistics of data of that `dtype`, where those in `filled` may hold NaN.

    mgreduce widens their integers and truth values to float64, and xarray only as far as it must.
    """
    for name in filled:
        if name in TRUTHS or is_extreme(name):
            wanted = with_room_for_nan(np.dtype(bool) if name in TRUTHS else dtype)
            if found[name].dtype != wanted:
                found = found | {name: then(found[name], methodcaller("astype", wanted))}
    return found


def nan_unless(array: Any, flags: xr.Variable) -> Any:
    """`flags` are on the host, wherever the array is."""
    if flags.values.all():
        return array
    values = array.data.astype(with_room_for_nan(array.dtype))
    model = meta_of(values) if isinstance(values, da.Array) else values
    kept = moving.beside(np.array(flags.set_dims(array.dims).values), model)
    return array.copy(deep=False, data=np.where(kept, values, values.dtype.type(np.nan)))


def labelled(
    values: Any, dims: Sequence[Hashable], coordinates: xr.Dataset, name: Hashable, attrs: Any
) -> xr.DataArray:
    array = xr.DataArray(values, coordinates.coords, dims, attrs=attrs)
    array.name = name  # in place of None, xarray would take a Dask array's own
    return array
