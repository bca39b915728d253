"""`histogram`, with the bins as a dimension."""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr
from toolz import concat, merge

import mgreduce
from mgreduce._api.array_keywords import as_where
from mgreduce._api.joint_histograms import for_a_pair, per_coordinate
from mgreduce._compat.arrays import is_lazy
from mgreduce._xarray.operands import (
    aligned,
    along_axes_of,
    coordinates_without,
    dimensions,
    is_numeric,
    joint_frame,
    lined_up,
    repeated_for,
    sizes_with,
)
from mgreduce._xarray.results import labelled


def histogram(
    data: Any,
    bins: Any = 10,
    range: Any = None,
    *,
    against: Any = (),
    dim: Any = None,
    weights: Any = None,
    density: bool = False,
    **options: Any,
) -> Any:
    """Counts over the named dimensions, as `histogram_<name>` along `<name>_bin`, without NaN.

    The bins' centres are that coordinate, beside `<name>_bin_lower` and `<name>_bin_upper`. For
    Dask data with neither edges nor `range`, those three are lazy and have no index, and NumPy's
    rules for bins are refused. The edges and the range may be lazy, but not the number of bins. In
    a Dataset, each variable of numbers that has one of the dimensions gets its own bins.

    `against` is a DataArray or a list of them, and makes it a joint histogram over the labels that
    they share, with a dimension for each. `bins` and `range` are then those of `histogram2d` for
    one further array, and of `histogramdd` for more.

    >>> xr.DataArray([1.0, 4, 1, 8], dims="t", name="x").mgreduce.histogram(2, (0, 10)).values
    array([3, 1])
    """
    if "keepdims" in options:
        raise TypeError("histogram takes no keepdims. Use expand_dims on the result.")
    others = list(against) if isinstance(against, list | tuple) else [against]
    if not all(isinstance(other, xr.DataArray) for other in others):
        raise TypeError("against must be a DataArray or a list of them, so that dimensions pair up")
    data, weights, options = aligned(data, weights, options)
    options |= {"weights": weights, "density": density}
    if others:
        roles = [role for role, value in options.items() if isinstance(value, xr.DataArray)]
        operands = [options[role] for role in roles]
        data, *rest = xr.align(data, *others, *operands, join="inner", copy=False)
        options |= dict(zip(roles, rest[len(others) :], strict=True))
        others, bins = rest[: len(others)], for_a_pair(bins) if len(others) == 1 else bins
    dims = dimensions(dim, merge(sizes_with(data, weights), *(other.sizes for other in others)))
    count = partial(_of_array, bins, range, dims, others, options)
    if isinstance(data, xr.DataArray):
        return count(data)
    arrays = [array for array in data.data_vars.values() if set(array.dims) & set(dims)]
    return xr.Dataset({array.name: count(array) for array in arrays if is_numeric(array)})


def _of_array(
    bins: Any, ends: Any, dims: Sequence[Hashable], others: Sequence[Any], options: Any, array: Any
) -> Any:
    arrays = [repeated_for(array, options["weights"]), *others]
    frame = joint_frame(arrays) if others else arrays[0]
    names = ["bin" if a.name is None else f"{a.name}_bin" for a in arrays]
    dims = [name for name in dims if name in frame.dims]
    kept = [name for name in frame.dims if name not in dims]
    if taken := [name for n, name in enumerate(names) if name in (*kept, *names[:n])]:
        raise ValueError(
            f"The bins would be named {taken[0]!r}, as a dimension is. Rename the data."
        )
    options, values = lined_up(options, frame), [along_axes_of(frame, a) for a in arrays]
    if isinstance(bins, str) and is_lazy([*values, *options.values()]):
        raise ValueError(
            f"With the rule {bins!r}, the number of bins of lazy data isn't known yet, and xarray "
            "needs it. Pass the number of bins, or their edges."
        )
    if others:
        all_bins, ranges = per_coordinate(bins, ends, len(arrays))
    else:  # A rule such as "auto" needs a range, just as a number of bins does.
        all_bins, ranges = per_coordinate([1 if isinstance(bins, str) else bins], [ends], 1)
    for sample in values if None in ranges else ():
        if sample.dtype.kind == "f":
            options = options | {"where": _without_nan(sample, options.get("where", True), frame)}
    counts, edges = _counted(values, bins, ends, axis=frame.get_axis_num(dims), **options)
    need_computing = None in ranges or is_lazy([*all_bins, *concat(filter(None, ranges))])
    if is_lazy(edges) and not need_computing:
        edges = _counted([np.empty(0, v.dtype) for v in values], bins, ends, device="cpu")[1]
    coordinates = coordinates_without(frame, dims)
    for name, its_edges, source in zip(names, edges, arrays, strict=True):
        bounds = _bin_coordinates(name, mgreduce.to_host(its_edges), source.attrs)
        coordinates = coordinates.assign_coords(bounds)
    title = "_".join(["histogram", *(str(a.name) for a in arrays if a.name is not None)])
    return labelled(counts, [*kept, *names], coordinates, title, None)


def _counted(values: Sequence[Any], bins: Any, ends: Any, **options: Any) -> tuple[Any, Any]:
    if len(values) > 1:
        return mgreduce.histogramdd(values, bins, ends, **options)
    counts, edges = mgreduce.histogram(values[0], bins, ends, **options)
    return counts, [edges]


def _without_nan(values: Any, where: Any, frame: Any) -> Any:
    numbers = ~np.isnan(mgreduce.lazy(values))
    if where is True:
        return numbers
    where = as_where(where, frame.shape)
    if is_lazy([where]) and not is_lazy([values]):
        return where & ~np.isnan(values)
    return numbers & where


def _bin_coordinates(name: str, edges: Any, attrs: dict[Any, Any]) -> xr.Coordinates:
    parts = {
        name: edges[:-1] / 2 + edges[1:] / 2,  # halved first, or the sum could overflow
        f"{name}_lower": edges[:-1],
        f"{name}_upper": edges[1:],
    }
    variables = {key: xr.Variable(name, part, attrs) for key, part in parts.items()}
    # Making an index would compute lazy edges.
    return xr.Coordinates(variables, indexes={} if is_lazy([edges]) else None)
