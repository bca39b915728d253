"""`histogram`, with the bins as a dimension."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._api.array_keywords import as_where
from mgreduce._compat.arrays import as_array, is_lazy
from mgreduce._xarray.operands import (
    aligned,
    coordinates_without,
    dimensions,
    is_numeric,
    lined_up,
    plain,
    repeated_for,
    sizes_with,
)
from mgreduce._xarray.results import labelled


def histogram(
    data: Any,
    bins: Any = 10,
    range: Any = None,
    *,
    dim: Any = None,
    weights: Any = None,
    density: bool = False,
    **options: Any,
) -> Any:
    """Counts over the named dimensions, along a new one, `<name>_bin`. NaN is left out.

    The bins' centres are its coordinate, beside `<name>_bin_lower` and `<name>_bin_upper`.
    For Dask data with neither edges nor `range`, those three are lazy, and so have no index.
    In a Dataset, each variable of numbers that has one of the dimensions gets separate bins.
    """
    if "keepdims" in options:
        raise TypeError("histogram takes no keepdims. Use expand_dims on the result.")
    data, weights, options = aligned(data, weights, options)
    dims = dimensions(dim, sizes_with(data, weights))
    count = partial(
        _of_array, bins, range, dims, options | {"weights": weights, "density": density}
    )
    if isinstance(data, xr.DataArray):
        return count(data)
    arrays = [array for array in data.data_vars.values() if set(array.dims) & set(dims)]
    return xr.Dataset({array.name: count(array) for array in arrays if is_numeric(array)})


def _of_array(bins: Any, ends: Any, dims: Sequence[Hashable], options: Any, array: Any) -> Any:
    prefix, suffix = ("", "") if array.name is None else (f"{array.name}_", f"_{array.name}")
    if (along := f"{prefix}bin") in array.dims and along not in dims:
        raise ValueError(f"The bins would be named {along!r}, as a dimension is. Rename the data.")
    array = repeated_for(array, options["weights"])
    options = lined_up(options, array)
    values, dims = plain(array.data), [name for name in dims if name in array.dims]
    needs_range = ends is None and not np.ndim(bins)
    if isinstance(bins, str) and is_lazy([values, *options.values()]):
        raise ValueError(
            f"With the rule {bins!r}, the number of bins of lazy data isn't known yet, and xarray "
            "needs it. Pass the number of bins, or their edges."
        )
    if needs_range and values.dtype.kind == "f":
        options = options | {"where": _without_nan(values, options.get("where", True))}
    counts, edges = mgreduce.histogram(values, bins, ends, axis=array.get_axis_num(dims), **options)
    waits = needs_range or (not np.ndim(bins) and is_lazy([as_array(end) for end in ends]))
    if is_lazy([edges]) and not waits:
        edges = mgreduce.histogram(np.empty(0, values.dtype), bins, ends, device="cpu")[1]
    coordinates = coordinates_without(array, dims).assign_coords(
        _bin_coordinates(along, mgreduce.to_host(edges), array.attrs)
    )
    kept = [name for name in array.dims if name not in dims]
    return labelled(counts, [*kept, along], coordinates, f"histogram{suffix}", None)


def _without_nan(values: Any, where: Any) -> Any:
    numbers = ~np.isnan(mgreduce.lazy(values))
    if where is True:
        return numbers
    where = as_where(where, values.shape)
    if is_lazy([where]) and not is_lazy([values]):
        return where & ~np.isnan(values)
    return numbers & where


def _bin_coordinates(name: str, edges: Any, attrs: dict[Any, Any]) -> xr.Coordinates:
    parts = {
        name: edges[:-1] / 2 + edges[1:] / 2,  # whose sum could overflow
        f"{name}_lower": edges[:-1],
        f"{name}_upper": edges[1:],
    }
    variables = {key: xr.Variable(name, part, attrs) for key, part in parts.items()}
    # An index would compute them.
    return xr.Coordinates(variables, indexes={} if is_lazy([edges]) else None)
