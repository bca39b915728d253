"""xarray's `weighted(...).quantile` under `accelerate`."""

from typing import Any

import xarray as xr

from mgreduce._accelerate.takeover import Declined
from mgreduce._frontends.dask import in_chunks
from mgreduce._xarray.operands import dimensions, on_shared_labels, sizes_with
from mgreduce._xarray.quantiles import QUANTILE, as_shares, weighted_quantiles
from mgreduce._xarray.single_takeovers import is_plain


def quantile(self: Any, da: Any, q: Any, dim: Any, skipna: Any) -> Any:
    """Takes the place of the method that `Weighted` calls for each variable."""
    if da.chunks is None and self.weights.chunks is None:
        return NotImplemented
    try:
        array, weights = xr.unify_chunks(*on_shared_labels(da, self.weights))
        sizes, shares = sizes_with(array, weights), as_shares(q)
        dims = dimensions(array.dims if dim is None or dim is ... else dim, sizes)
    except (TypeError, ValueError):
        raise Declined("its q, its dimensions or its labels are not valid") from None
    lazy = [each for each in (array, weights) if each.chunks is not None]
    chunks = {name: (size,) for name, size in sizes.items()} | {QUANTILE: (shares.size,)}
    for each in lazy:
        chunks |= each.variable.chunksizes
    is_real = all(each.dtype.kind in "biuf" and each.dtype.char != "g" for each in (array, weights))
    if not (is_real and all(is_plain(each.data) for each in lazy)):
        raise Declined("it takes plain arrays of real numbers")
    if not (shares.size and dims) or 0 in sizes.values() or len(set(dims)) < len(dims):
        raise Declined("it has nothing to select")
    if any(len(chunks[name]) > 1 for name in dims):
        raise Declined("xarray refuses a reduced dimension of several chunks")
    found = weighted_quantiles(array, shares, weights, dims, skipna)
    found.data = in_chunks(found.data, tuple(chunks[name] for name in found.dims))
    return found
