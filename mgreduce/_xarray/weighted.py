"""Weighted statistics, as xarray's `weighted` defines them."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._api.by_name import reduce_named
from mgreduce._compat.arrays import is_lazy
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.dtypes import widest
from mgreduce._xarray.operands import (
    along_axes_of,
    checked_weights,
    coordinates_without,
    dimensions,
    from_nullable,
    is_numeric,
    joint_frame,
    keeps_nan,
    on_shared_labels,
    repeated_for,
    sizes_with,
)
from mgreduce._xarray.other_values import as_dataset
from mgreduce._xarray.quantiles import as_shares, weighted_quantiles


class Weighted:
    """Data from `weighted`, with xarray's weighted statistics, in xarray's dtypes.

    Weights may be negative. So `var` and `std` read the data twice if the weights are lazy or one
    is negative, and `sum_of_squares` always does.

    >>> x = xr.DataArray([1.0, 4, 1, 8], dims="t")
    >>> x.mgreduce.weighted(x).sum_of_weights().item()
    14.0
    """

    def __init__(self, data: Any, weights: Any) -> None:
        self._data, self._weights = data, checked_weights(weights)

    def __repr__(self) -> str:
        return f"<mgreduce weights along {self._weights.dims} of a {type(self._data).__name__}>"

    def quantile(
        self, q: Any, *, dim: Any = None, keep_attrs: bool | None = None, skipna: bool = True
    ) -> Any:
        """Weighted quantiles by xarray's definition, which is not NumPy's, for any chunking.

        It averages the values over a window of the weight, as wide as one of Kish's effective
        samples, so equal weights give the linear method. An infinity counts only within its window,
        where xarray gives NaN.

        >>> x = xr.DataArray([1.0, 4, 1, 8], dims="t")
        >>> x.mgreduce.weighted(xr.ones_like(x)).quantile(0.5).item()
        2.5
        """
        is_all = dim is None or dim is ...  # Dimensions that only weights have are then kept.
        dims = dimensions(self._data.dims if is_all else dim, sizes_with(self._data, self._weights))
        arguments = as_shares(q), self._weights, None if is_all else dims, skipna
        return self._mapped(weighted_quantiles, arguments, dims, keep_attrs)

    def _mapped(
        self, function: Any, arguments: Any, dims: list[Hashable], keep_attrs: bool | None
    ) -> Any:
        """Calls `function(variable, *arguments)` for each numeric variable."""
        data = self._data
        result: Any
        if isinstance(data, xr.DataArray):
            [result] = as_dataset(data).map(function, keep_attrs, arguments).values()
            result = result.rename(data.name)
        else:
            numeric = data[[key for key, array in data.items() if is_numeric(array)]]
            result = numeric.map(function, keep_attrs, arguments)
            # Some coordinates belong to no variable.
            others = coordinates_without(data, dims).drop_vars(result.coords, errors="ignore")
            result = result.assign_coords(others.coords)
        return result.drop_attrs() if keep_attrs is False else result


def _method(name: str) -> Callable[..., Any]:
    def method(
        self: Weighted,
        dim: Any = None,
        *,
        skipna: bool | None = None,
        keep_attrs: bool | None = None,
    ) -> Any:
        dims = dimensions(dim, sizes_with(self._data, self._weights))
        arguments = name, self._weights, dims, skipna
        return self._mapped(weighted_statistic, arguments, dims, keep_attrs)

    method.__name__ = name
    method.__doc__ = f"""As xarray's `weighted(...).{name}`, over the named dimensions.

    >>> x = xr.DataArray([1.0, 3, 4], dims="t")
    >>> x.mgreduce.weighted(x).{name}().item() == x.weighted(x).{name}().item()
    True
    """
    return method


for _name in "sum", "mean", "var", "std", "sum_of_weights", "sum_of_squares":
    setattr(Weighted, _name, _method(_name))


@taking_dask_array
def weighted_statistic(
    array: Any, name: str, weights: Any, dims: list[Hashable], skipna: bool | None
) -> Any:
    """Returns a weighted statistic of a DataArray, over the `dims` that it or `weights` has."""
    array, weights = on_shared_labels(array, weights)
    frame = joint_frame([array, weights])
    dims = [dim for dim in dims if dim in frame.dims]
    values = from_nullable(repeated_for(array, weights).data)
    if skipna and values.dtype.kind in "biu" and name in ("sum", "mean"):
        values = values.astype(np.float64)  # xarray fills in 0.0 for NaN, even in integers.
    axes, skips = frame.get_axis_num(dims), not keeps_nan(skipna)
    reduced = _of_values(name, values, along_axes_of(frame, weights), axes, skips)
    result = frame.reduce(lambda *_, **__: reduced, dims, keep_attrs=True)
    # xarray's `dot` puts the dimensions of each coordinate in the order of the result's.
    return result.transpose(...) if result.ndim > 1 else result


def _of_values(name: str, values: Any, weights: Any, axes: tuple[int, ...], skips: bool) -> Any:
    def statistic(name: str, operand: Any, **keywords: Any) -> Any:
        name = f"nan{name}" if skips and operand.dtype.kind in "fc" else name
        # With `empty`, a slice that has no weight gives NaN and no warning, as in xarray.
        return reduce_named(operand, name, axes, weights=weights, empty={}, **keywords)[name]

    def sum_of_weights(dtype: np.dtype) -> Any:
        total = statistic("sum", values == values, dtype=dtype)
        return np.where(total == 0, dtype.type(np.nan), total)

    of_weights = weights.dtype if weights.dtype.kind in "fc" else np.dtype(np.float64)
    dtype = np.result_type(values.dtype, of_weights)
    if name == "sum_of_weights":
        return sum_of_weights(of_weights)
    if name in ("sum", "mean"):
        return statistic(name, values, dtype=dtype if name == "mean" else None)
    real = np.finfo(dtype).dtype
    if name != "sum_of_squares" and are_never_negative(weights):
        return statistic(name, values, dtype=real)
    # Moments can't be merged where weights may cancel, so the mean takes a read of its own.
    mean = statistic("mean", values, dtype=widest(dtype), keepdims=True)
    squares = statistic("sum", abs(values - mean) ** 2)
    if name != "sum_of_squares":
        squares = squares / sum_of_weights(widest(of_weights))
    return (np.sqrt(squares) if name == "std" else squares).astype(real)


def are_never_negative(weights: Any) -> bool:
    """Whether no weight is negative, as far as can be known without computing lazy ones."""
    kind = weights.dtype.kind
    return kind in "bu" or (kind in "if" and not is_lazy([weights]) and mgreduce.all(weights >= 0))
