"""`dot`, `vdot` and `norm`, by the names of dimensions."""

from typing import Any

import numpy as np
import xarray as xr

import mgreduce
from mgreduce._xarray.operands import (
    aligned,
    along_axes_of,
    dimensions,
    from_nullable,
    is_numeric,
    joint_frame,
    keeps_nan,
    lined_up,
    on_shared_labels,
)
from mgreduce._xarray.reducing import Arguments, over_variables, relabelled


def dot(data: Any, other: Any, dim: Any = None, **options: Any) -> Any:
    """The sum of products over `dim`, by default the shared dimensions, as in `xarray.dot`.

    A stack of up to 16 masks costs one read. Integers and booleans widen as in a sum. `options` go
    to `mgreduce.tensordot`.

    >>> x = xr.DataArray([1.0, 4, 1, 8], dims="t")
    >>> x.mgreduce.dot(x).item()
    82.0
    """
    return _sum_of_products(data, other, dim, False, **options)


def vdot(data: Any, other: Any, dim: Any = None, **options: Any) -> Any:
    """The sum of the products of `other` and the complex conjugate of these values, over `dim`.

    >>> x = xr.DataArray([1j, 2], dims="t")
    >>> x.mgreduce.vdot(x).item()
    (5+0j)
    """
    return _sum_of_products(data, other, dim, True, **options)


def _sum_of_products(
    a: Any, b: Any, dim: Any, conjugates: bool, dtype: Any = None, **options: Any
) -> Any:
    if not isinstance(b, xr.DataArray):
        raise TypeError(f"other must be a DataArray, not {type(b).__name__}")
    if unknown := options.keys() - {"device", "reproducible", "split_every"}:
        raise TypeError(f"dot and vdot take no keyword {min(unknown)!r}")
    a, b = on_shared_labels(a, b)
    frame, shared = joint_frame([a, b]), [name for name in a.dims if name in b.dims]
    dims = dimensions(shared if dim is None else dim, dict(frame.sizes))
    first, second = from_nullable(a.data), from_nullable(b.data)
    if dtype is None:  # Integers widen as in a sum, which is what xarray gives on Dask.
        dtype = np.zeros(0, np.result_type(first.dtype, second.dtype)).sum().dtype
    if set(dims) == set(shared):
        axes = a.get_axis_num(dims), b.get_axis_num(dims)
        first = _conjugated(first) if conjugates else first
        values = mgreduce.tensordot(first, second, axes, dtype=dtype, **options)
    else:
        first, second = along_axes_of(frame, a), along_axes_of(frame, b)
        first = first if conjugates else _conjugated(first)
        values = mgreduce.vdot(first, second, frame.get_axis_num(dims), dtype=dtype, **options)
    result = frame.reduce(lambda *_, **__: values, dims, keep_attrs=True)
    # xarray's `dot` puts the dimensions of each coordinate in the order of the result's.
    return result.transpose(...)


def _conjugated(values: Any) -> Any:
    return mgreduce.lazy(values).conj() if values.dtype.kind == "c" else values


def norm(
    data: Any,
    dim: Any = None,
    *,
    ord: float = 2,
    skipna: bool | None = None,
    keep_attrs: bool | None = None,
    **options: Any,
) -> Any:
    """The vector norm over `dim`, by default skipping NaN. `options` go to `mgreduce.norm`.

    >>> xr.DataArray([3.0, np.nan, 4], dims="t").mgreduce.norm().item()
    5.0
    """
    data, _, options = aligned(data, None, options | {"ord": ord})
    call = Arguments(["norm"], dimensions(dim, dict(data.sizes)), skipna, None, keep_attrs, options)
    if isinstance(data, xr.DataArray) and not is_numeric(data):
        raise TypeError(f"Values of dtype {data.dtype} have no norm")
    return over_variables(data, call, _norm_of_array)["norm"]


def _norm_of_array(array: Any, call: Arguments) -> dict[str, Any]:
    dims = [name for name in call.dims if name in array.dims]
    if not is_numeric(array):
        return {} if dims else {"norm": array}
    values, options = from_nullable(array.data), lined_up(call.options | {"keepdims": False}, array)
    if values.dtype.kind in "fc" and not keeps_nan(call.skipna) and (dims or not array.ndim):
        is_present = ~np.isnan(mgreduce.lazy(values))
        options["where"] = is_present & options["where"] if "where" in options else is_present
    norms = mgreduce.norm(values, array.get_axis_num(dims), **options)
    return {"norm": relabelled(norms, array, call)}
