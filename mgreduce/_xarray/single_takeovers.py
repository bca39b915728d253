"""xarray's statistics of one array under `accelerate`, where Dask's own steps would cost too much.

Most take the place of a method of `Variable` or of a function below it, so that xarray itself
labels the result. Where they return `NotImplemented`, Dask's reductions are still taken over.
"""

from functools import lru_cache
from math import prod
from numbers import Integral
from typing import Any

import dask.array as da
import xarray as xr

from mgreduce._accelerate.quantiles import dtype_in_dask, selected_chunks
from mgreduce._accelerate.reductions import axes_of, reduced
from mgreduce._accelerate.takeover import Declined, require_plain
from mgreduce._accumulators.order import METHODS
from mgreduce._compat.graphs import usual_chunk_bytes
from mgreduce._frontends.dask import in_chunks, reduced_chunks
from mgreduce._xarray.operands import dimensions, keeps_nan
from mgreduce._xarray.positions import label_finder
from mgreduce._xarray.quantiles import as_shares, quantiles_of_array
from mgreduce._xarray.results import ANY_AND_ALL
from mgreduce._xarray.windows import Coarsened

# What each of xarray's statistics of windows or groups takes, beside dim and keep_attrs.
KEYWORDS_OF: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("count", *ANY_AND_ALL), ()),
    **dict.fromkeys(("mean", "min", "max", "median"), ("skipna",)),
    **dict.fromkeys(("sum", "prod"), ("skipna", "min_count")),
    **dict.fromkeys(("var", "std"), ("skipna", "ddof")),
}


def is_plain(array: Any, kinds: str = "biufc") -> bool:
    try:
        require_plain(array)
    except Declined:
        return False
    return array.dtype.kind in kinds


def nansum(a: Any, axis: Any, dtype: Any, min_count: Any) -> Any:
    if not (is_plain(a, "fc") and dtype is None and isinstance(min_count or 0, Integral)):
        return NotImplemented
    return reduced("nansum", a, axes_of(axis, a.ndim), min_count=max(min_count or 0, 0))


def count(data: Any, axis: Any) -> Any:
    return reduced("count", data, axes_of(axis, data.ndim)) if is_plain(data) else NotImplemented


def quantile(self: Any, q: Any, dim: Any, method: Any, keep_attrs: Any, skipna: Any) -> Any:
    try:
        shares, dims = as_shares(q), dimensions(dim, dict(self.sizes))
    except (TypeError, ValueError):
        return NotImplemented
    is_known = isinstance(method, str) and method in METHODS and dim is not ...
    if not (is_known and is_plain(self.data, "iuf") and shares.size and dims):
        return NotImplemented
    chunks = selected_chunks(self.data, axes_of(self.get_axis_num(dims), self.ndim))
    result = quantiles_of_array(self, shares, dims, skipna, {"method": method})
    # Versions of xarray differ in the attributes that they keep.
    attrs = (
        self.attrs and xr.Variable("x", [0], self.attrs).quantile(0, keep_attrs=keep_attrs).attrs
    )
    return xr.Variable(result.dims, in_chunks(result.data, (*zip(shares.shape), *chunks)), attrs)


def label_of_extreme(extreme: str, self: Any, dim: Any, skipna: Any, keep_attrs: Any) -> Any:
    dim = self.dims[0] if dim is None and self.ndim == 1 else dim
    is_labelled = isinstance(dim, str) and dim in self.dims and dim in self.xindexes
    if not (is_labelled and self[dim].dtype.kind in "iufmM" and is_plain(self.data, "iuf")):
        return NotImplemented
    labels = label_finder(extreme)(self, dim, skipna=skipna, keep_attrs=keep_attrs)
    chunks = reduced_chunks(self.chunks, [self.get_axis_num(dim)], False)
    return labels.copy(deep=False, data=in_chunks(labels.data, chunks))


def coarsen(
    self: Any, windows: Any, func: Any, boundary: Any, side: Any, keep_attrs: Any, kwargs: Any
) -> Any:
    if not (windows := {name: size for name, size in windows.items() if name in self.dims}):
        return NotImplemented
    require_plain(self.data)
    is_of_xarray = getattr(func, "__module__", None) == "xarray.core.duck_array_ops"
    name = func.__name__.removeprefix("array_") if is_of_xarray else ""
    if name not in KEYWORDS_OF or kwargs.keys() - KEYWORDS_OF[name]:
        raise Declined("its function, or a keyword of that, is unknown")
    try:
        coarsened = Coarsened(xr.DataArray(self), windows, boundary, side, "mean")
        rules = [(dim, n, _along(dim, boundary), _along(dim, side)) for dim, n in windows.items()]
    except (KeyError, TypeError, ValueError):
        raise Declined("the windows don't fit the array") from None
    if any(self.sizes[dim] < size and rule == "trim" for dim, size, rule, _ in rules):
        raise Declined("no window is whole")
    is_padded = any(self.sizes[dim] % size and rule == "pad" for dim, size, rule, _ in rules)
    if is_padded and (self.dtype == bool or name == "any"):
        raise Declined("xarray pads with NaN, which is true")
    if "min_count" in kwargs and (self.dtype.kind not in "fc" or keeps_nan(kwargs.get("skipna"))):
        raise Declined("xarray heeds min_count only where it skips NaN")
    if not 0 <= kwargs.get("ddof", 0) < prod(windows.values()):
        raise Declined("ddof leaves no degree of freedom")
    if self.dtype.kind == "c" and name == "median":
        raise Declined("the values are complex")
    parts, axes = _as_reshaped(self.dims, self.chunks, self.dtype, (*rules,), usual_chunk_bytes())
    result = getattr(coarsened, name)(keep_attrs=keep_attrs, **kwargs)
    if name == "median":
        skips = parts.dtype.kind == "f" if kwargs.get("skipna") is None else kwargs["skipna"]
        dtype = dtype_in_dask("nanmedian" if skips else name, parts.dtype, 0.5, 0, "linear", False)
        values = in_chunks(result.data.astype(dtype), selected_chunks(parts, axes))
    else:
        values = in_chunks(result.data, reduced_chunks(parts.chunks, axes, False))
    return xr.Variable(self.dims, values, result.attrs, self.encoding)


def _along(dim: Any, choice: Any) -> Any:
    return choice if isinstance(choice, str) else choice[dim]


@lru_cache(maxsize=64)
def _as_reshaped(dims: Any, chunks: Any, dtype: Any, rules: Any, chunk_bytes: int) -> Any:
    """Asks Dask for the windows' chunks, which depend on its version and on `chunk_bytes`."""
    model = xr.Variable(dims, da.empty(tuple(map(sum, chunks)), dtype=dtype, chunks=chunks))
    windows, boundaries, sides = ({rule[0]: rule[n] for rule in rules} for n in (1, 2, 3))
    return model.coarsen_reshape(windows, boundaries, sides)
