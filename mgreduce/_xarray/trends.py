"""`polyfit` of degree 1, for the accessor and under `accelerate`."""

from collections.abc import Callable, Hashable
from functools import partial
from math import nan
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._accelerate.takeover import Declined, require_plain
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._frontends.dask import in_chunks
from mgreduce._xarray.groupby_objects import variables_of
from mgreduce._xarray.operands import aligned, from_nullable, keeps_nan, lined_up
from mgreduce._xarray.other_values import is_time
from mgreduce._xarray.results import placed_like

_DEGREE = "degree"
_KEYWORDS = ("where", "device", "reproducible", "split_every")

# A function `line(x, y, axis)` that returns the slope and the intercept. x lies along that axis.
Line = Callable[[Any, xr.Variable, int], tuple[Any, Any]]


def polyfit(
    data: Any, dim: Hashable, deg: int = 1, skipna: bool | None = None, **options: Any
) -> xr.Dataset:
    """The least-squares line along the coordinate `dim`, as xarray's `polyfit` gives it.

    Dates count in nanoseconds from 1970, as `xarray.polyval` expects. A slice with values at fewer
    than two labels gives NaN. `options`, such as `where`, go to `mgreduce.linregress`. It has no
    `w`, `full` or `cov`.

    >>> fit = xr.DataArray([1.0, 3, 5], {"t": [0, 1, 2]}).mgreduce.polyfit("t")
    >>> fit.polyfit_coefficients.values
    array([2., 1.])
    """
    if deg != 1:
        raise ValueError(f"polyfit fits straight lines only, so deg must be 1, not {deg!r}")
    if unknown := [keyword for keyword in options if keyword not in _KEYWORDS]:
        choices = ", ".join(_KEYWORDS)
        raise TypeError(f"polyfit takes no keyword {unknown[0]!r}. Choose from: skipna, {choices}.")
    if isinstance(data, xr.DataArray) and data.dtype.kind not in "biufc":
        raise TypeError(f"Values of dtype {data.dtype} have no polyfit")
    data, _, options = aligned(data, None, options)
    return _fitted(data, _as_numbers(data, dim), partial(_line, skipna, options))


def _as_numbers(data: Any, dim: Hashable) -> xr.Variable:
    """The labels of the coordinate `dim` as float64."""
    if dim not in data.coords and dim not in data.dims:
        raise KeyError(f"There is no coordinate {dim!r}. Choose from: {list(data.coords)}.")
    labels = xr.DataArray(data[dim].variable.to_base_variable()).as_numpy()
    if labels.ndim != 1 or not (labels.dtype.kind in "biuf" or is_time(labels)):
        raise TypeError(
            f"polyfit needs numbers or times along one dimension, and {dim} holds {labels.dtype} "
            f"values along {labels.dims}"
        )
    if is_time(labels):  # The polynomial 1·x + 0 gives the numbers that xarray takes for them.
        labels = xr.polyval(labels, xr.DataArray([1.0, 0.0], {_DEGREE: [1, 0]}))
    return labels.variable.astype(np.float64)


def _line(skipna: Any, options: Any, x: Any, y: xr.Variable, axis: int) -> tuple[Any, Any]:
    function = mgreduce.linregress if keeps_nan(skipna) else mgreduce.nanlinregress
    with allowing_empty_slices():
        fit = function(x, from_nullable(y.data), axis, **lined_up(options, xr.DataArray(y)))
    return fit["slope"], fit["intercept"]


def _fitted(data: Any, x: xr.Variable, line: Line) -> xr.Dataset:
    [dim], degree, variables = x.dims, _DEGREE, {}
    while degree in data.dims:
        degree = f"_{degree}"
    for name, y in variables_of(data).items():
        if dim not in y.dims or y.dtype.kind not in "biufc":
            continue
        slope, intercept = line(x.set_dims(y.dims).values, y, y.get_axis_num(dim))
        # Unlike a stack, this is an elementwise step, which the plan runs too.
        is_slope = placed_like(slope, np.array([True, False]).reshape(2, *[1] * slope.ndim))
        key = f"{name}_polyfit_coefficients" if isinstance(name, str) else "polyfit_coefficients"
        dims = [degree, *(other for other in y.dims if other != dim)]
        variables[key] = xr.Variable(dims, np.where(is_slope, slope, intercept))
    kept = {name for variable in variables.values() for name in variable.dims}
    labels = {name: coord for name, coord in data.coords.variables.items() if name in kept}
    attrs = data.attrs.copy() if isinstance(data, xr.Dataset) else None
    return xr.Dataset(variables, labels | {degree: [1, 0]}, attrs)


def polyfit_takeover(self: Any, dim: Any, deg: Any, skipna: Any) -> Any:
    if not isinstance(deg, int | np.integer) or deg != 1:
        raise Declined("the degree is not 1")
    try:
        x = _as_numbers(self, dim)
    except (KeyError, TypeError, ValueError):
        raise Declined("the labels are not numbers or times along one dimension") from None
    if not (np.isfinite(x.values).all() and len(np.unique(x.values)) > 1):
        raise Declined("a label is missing, or all are equal")
    variables = [y for y in variables_of(self).values() if x.dims[0] in y.dims]
    if all(y.chunks is None for y in variables):
        return NotImplemented
    require_plain(*(y.data for y in variables if type(y.data) is not np.ndarray))
    if any(y.dtype.kind not in "biuf" or not y.size for y in variables):
        raise Declined("a variable is empty, or doesn't hold real numbers")
    result = _fitted(self, x, partial(_line_of_least_norm, skipna))
    for fit, y in zip(variables_of(result).values(), variables, strict=True):
        if y.chunks is not None:
            chunks = (2,), *(y.chunksizes[name] for name in fit.dims[1:])
            fit.data = in_chunks(fit.data, chunks)
    return result


def _line_of_least_norm(skipna: Any, x: Any, y: xr.Variable, axis: int) -> tuple[Any, Any]:
    """Fits a line as xarray does, even to a slice whose values all lie at a single label.

    Many lines fit those. `lstsq` picks the least coefficients, with the columns x and 1 normalized.
    """
    slope, intercept = _line(skipna, {}, x, y, axis)
    if y.dtype.kind != "f" or keeps_nan(skipna):
        return slope, intercept
    with allowing_empty_slices():
        label = mgreduce.nanmax(np.where(np.isnan(y.data), nan, placed_like(y.data, x)), axis)
        level = mgreduce.nanmean(y.data, axis, dtype=np.float64)
    of_slope, of_intercept = label / np.sum(x**2), 1 / x.size
    factor = level / (label * of_slope + of_intercept)
    is_single = np.isnan(slope) & np.isfinite(level)
    return (
        np.where(is_single, factor * of_slope, slope),
        np.where(is_single, factor * of_intercept, intercept),
    )
