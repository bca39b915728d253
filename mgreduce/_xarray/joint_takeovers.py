"""xarray's statistics of several arrays under `accelerate`: `weighted`, `dot`, `cov` and `corr`.

xarray builds most of these from simpler steps, which are taken over too. So where our result might
differ, a function returns `NotImplemented`, and the report tells what became of the steps.
"""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import xarray as xr
from toolz import merge_with

from mgreduce._accelerate.takeover import Declined
from mgreduce._accelerate.weighted_sums import einsum_cuts_chunks
from mgreduce._compat.arrays import is_lazy
from mgreduce._compat.graphs import input_of_map, usual_chunk_bytes
from mgreduce._frontends.dask import in_chunks
from mgreduce._xarray import pairs
from mgreduce._xarray.operands import checked_weights, dimensions, on_shared_labels, sizes_with
from mgreduce._xarray.quantiles import QUANTILE, as_shares, weighted_quantiles
from mgreduce._xarray.results import with_room_for_nan
from mgreduce._xarray.single_takeovers import is_plain
from mgreduce._xarray.weighted import are_never_negative, weighted_statistic

_USUAL_OPTIONS = {
    "arithmetic_broadcast": True,
    "arithmetic_compat": "minimal",
    "arithmetic_join": "inner",
}


def weighted(name: str, self: Any, da: Any, dim: Any, skipna: Any = None) -> Any:
    """Takes the place of the method that `Weighted` calls for each variable."""
    weights = self.weights
    # xarray checks lazy weights for NaN in tasks, which would keep them from the direct route.
    if weights.chunks and (unchecked := input_of_map(weights.data, "_weight_check")) is not None:
        weights = weights.copy(deep=False, data=unchecked)
    if not (joint := _joint([da, weights], dim)) or weights.dtype.kind == "c":
        return NotImplemented
    (array, weights), dims, chunks = joint
    if weights.chunks:
        weights = checked_weights(weights)
    return _in_chunks(weighted_statistic(array, name, weights, dims, skipna), chunks)


def weighted_quantile(self: Any, da: Any, q: Any, dim: Any, skipna: Any) -> Any:
    if da.chunks is None and self.weights.chunks is None:
        return NotImplemented
    try:
        array, weights = xr.unify_chunks(*on_shared_labels(da, self.weights))
        sizes, shares = sizes_with(array, weights), as_shares(q)
        dims = dimensions(array.dims if dim is None or dim is ... else dim, sizes)
    except (TypeError, ValueError):
        raise Declined("its q, its dimensions or its labels are not valid") from None
    lazy = [operand for operand in (array, weights) if operand.chunks is not None]
    chunks = {name: (size,) for name, size in sizes.items()} | {QUANTILE: (shares.size,)}
    for operand in lazy:
        chunks |= operand.variable.chunksizes
    is_real = all(a.dtype.kind in "biuf" and a.dtype.char != "g" for a in (array, weights))
    if not (is_real and all(is_plain(operand.data) for operand in lazy)):
        raise Declined("it takes plain arrays of real numbers")
    if not (shares.size and dims) or 0 in sizes.values() or len(set(dims)) < len(dims):
        raise Declined("it has nothing to select")
    if any(len(chunks[name]) > 1 for name in dims):
        raise Declined("xarray refuses a reduced dimension of several chunks")
    return _in_chunks(weighted_quantiles(array, shares, weights, dims, skipna), chunks)


def dot(arrays: Sequence[Any], dim: Any) -> Any:
    if len(arrays) != 2 or not all(isinstance(array, xr.DataArray) for array in arrays):
        return NotImplemented
    # The second array weighs the first. Other forms are left to the takeover of einsum.
    shared = [name for name in arrays[0].dims if name in arrays[1].dims]
    dim = shared if dim is None else dim
    if len(shared) < arrays[1].ndim or not (joint := _joint(arrays, dim)):
        return NotImplemented
    (first, second), dims, chunks = joint
    dtype = np.result_type(first.dtype, second.dtype)
    if dtype.kind in "biu" and dtype.itemsize < 8:  # xarray's products would wrap around
        return NotImplemented
    return _in_chunks(weighted_statistic(first, "sum", second, dims, False), chunks)


def of_pair(name: str, da_a: Any, da_b: Any, dim: Any, weights: Any, ddof: Any = 0) -> Any:
    given = [da_a, da_b] if weights is None else [da_a, da_b, weights]
    if not (joint := _joint(given, dim, is_einsum=weights is not None)) or ddof not in (0, 1):
        return NotImplemented
    if any(array.dtype.kind not in "iuf" for array in given):
        return NotImplemented
    _, dims, chunks = joint
    # Of two coordinates with one name, xarray keeps the second if the first is reduced away.
    spans = [{key: coord.dims for key, coord in array.coords.variables.items()} for array in given]
    rivals = [choices for choices in merge_with(set, spans).values() if len(choices) > 1]
    if any(dim in dims for choices in rivals for span in choices for dim in span):
        return NotImplemented
    floats = [with_room_for_nan(array.dtype) for array in (da_a, da_b)]
    if weights is not None:
        has_other_dims = not set(weights.dims) <= {*da_a.dims, *da_b.dims}
        if has_other_dims or not are_never_negative(weights.data):
            return NotImplemented
        floats.append(weights.dtype if weights.dtype.kind == "f" else np.dtype(np.float64))
    # xarray multiplies a covariance by a ratio of counts, which is a float64.
    dtype = np.dtype(np.float64) if name == "cov" else np.result_type(*floats)
    a, b = (
        array if array.dtype == wanted else array.astype(wanted)
        for array, wanted in ((da_a, dtype), (da_b, floats[1]))
    )
    options = {"ddof": ddof} if name == "cov" else {}
    result = getattr(pairs, name)(a, b, dims, weights=weights, **options)
    unreduced = {key for key, span in spans[-1].items() if set(dims).isdisjoint(span)}
    if name == "cov" and weights is not None and not unreduced <= result.coords.keys():
        return NotImplemented  # xarray's ratio brings back a coordinate that the weights contradict
    return _in_chunks(result if weights is None else result.transpose(...), chunks)


def _joint(
    arrays: Sequence[Any], dim: Any, is_einsum: bool = True
) -> tuple[Sequence[Any], list[Hashable], dict[Hashable, Any]] | None:
    """Returns the aligned arrays, the reduced dimensions and Dask's chunks, or None if unusual."""
    options = xr.get_options()
    is_usual = all(options.get(key, usual) == usual for key, usual in _USUAL_OPTIONS.items())
    is_labelled = all(isinstance(array, xr.DataArray) for array in arrays)
    if not (is_usual and is_labelled and all(_is_supported(array.data) for array in arrays)):
        return None
    if not is_lazy(array.data for array in arrays):  # Only their coordinates are lazy.
        return None
    try:
        arrays = on_shared_labels(*arrays)
        sizes = {name: size for array in arrays for name, size in array.sizes.items()}
        dims = dimensions(dim, sizes)
    except (TypeError, ValueError):
        return None
    if not dims or 0 in sizes.values() or len(set(dims)) < len(dims):
        return None
    if is_einsum and _einsum_cuts(arrays, dims):  # Dask checks before unifying.
        return None
    cuts = {(k, v) for array in arrays for k, v in array.variable.chunksizes.items()}
    if len(dict(cuts)) < len(cuts):  # Some dimension is cut in two ways.
        arrays = xr.unify_chunks(*arrays)
    chunks = {name: (size,) for name, size in sizes.items()}
    for array in arrays:
        chunks |= array.variable.chunksizes
    return None if is_einsum and _einsum_cuts(arrays, dims) else (arrays, dims, chunks)


def _is_supported(values: Any) -> bool:
    """Whether it is a plain Dask array, or a NumPy array that Dask would take as one chunk."""
    if type(values) is not np.ndarray:
        return is_plain(values)
    is_numeric = values.dtype.kind in "biufc" and values.dtype.char not in "gG"
    return is_numeric and values.nbytes <= usual_chunk_bytes()


def _einsum_cuts(arrays: Sequence[Any], dims: Sequence[Hashable]) -> bool:
    shapes = [getattr(array.data, "chunksize", array.shape) for array in arrays]
    indices = [array.dims for array in arrays]
    return einsum_cuts_chunks(shapes, indices, set().union(*indices).difference(dims))


def _in_chunks(result: Any, chunks: dict[Hashable, Any]) -> Any:
    result.data = in_chunks(result.data, tuple(chunks[name] for name in result.dims))
    return result
