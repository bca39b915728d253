"""dask.array's reductions into bins and windows, as `accelerate` takes them over."""

from inspect import unwrap
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._accelerate.flattening import unflattened
from mgreduce._accelerate.reductions import declared_as
from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._api.by_group import coarsen
from mgreduce._api.compute import to_host
from mgreduce._api.histograms import count_integers, histogram
from mgreduce._api.joint_histograms import histogramdd
from mgreduce._backends.moving import is_on_gpu
from mgreduce._compat.arrays import as_array, is_lazy
from mgreduce._compat.routines import aligned_coarsen_chunks
from mgreduce._frontends.dask import in_chunks

_WITH_NAN_FORMS = ("sum", "prod", "mean", "var", "std", "min", "max", "median")
_OF_WINDOWS = (*_WITH_NAN_FORMS, *(f"nan{name}" for name in _WITH_NAN_FORMS), "any", "all")


def takeovers() -> list[Takeover]:
    rows: dict[str, Any] = {"histogram": _histogram, "bincount": _bincount, "coarsen": _coarsen}
    rows |= {"histogram2d": _histogram2d, "histogramdd": _histogramdd}
    return [Takeover(da, name, name, function) for name, function in rows.items()]


def _require_dtypes(a: Any, kinds: str, weights: Any, addable: str) -> None:
    require_plain(a, *([] if weights is None else [weights]))
    if a.dtype.kind not in kinds:
        raise Declined(f"the values are of type {a.dtype}")
    if weights is not None and (weights.chunks != a.chunks or weights.dtype.kind not in addable):
        raise Declined("the weights have other chunks, or a dtype that can't be added up")


def _histogram(a: Any, bins: Any, range: Any, weights: Any, density: Any) -> tuple[Any, Any]:
    _require_dtypes(a, "biuf", weights, "iufc")
    is_count = isinstance(bins, Integral)
    if (is_count or range is not None) and not (_is_vector(range) and len(range) == 2):
        raise Declined("range is not two real numbers")
    if not is_count and not _is_vector(bins):
        raise Declined("bins is neither a number nor a 1-d array of edges")
    is_known = is_count and not is_lazy(range)
    if is_count or not is_lazy([as_array(bins)]):
        given = bins if is_count else to_host(bins)
        if not _are_valid(a.dtype, given, range if is_known else None):
            raise Declined("NumPy finds no bins there")
    a, weights = unflattened(a, weights)
    counts, edges = histogram(a, bins, range, weights=weights, density=bool(density))
    if is_count:
        edges = np.linspace(range[0], range[1], bins + 1) if is_known else to_host(edges)
        return counts, edges if is_known else edges.astype(float)
    return counts, bins if isinstance(bins, np.ndarray) else da.asarray(bins)


def _histogram2d(x: Any, y: Any, bins: Any, range: Any, weights: Any, density: Any) -> Any:
    counts, edges = _histogramdd((x, y), bins, range, weights, density)
    return counts, *edges


def _histogramdd(sample: Any, bins: Any, range: Any, weights: Any, density: Any) -> Any:
    columns = _columns(sample)
    for column in columns:
        _require_dtypes(column, "biuf", weights, "biuf")
        if column.ndim != 1 or column.chunks != columns[0].chunks:
            raise Declined("the coordinates aren't 1-d arrays with the same chunks")
    edges = _joint_edges(len(columns), bins, range)
    *columns, flat = unflattened(*columns, weights)
    counts, _ = histogramdd(columns, edges, weights=flat, density=bool(density))
    if density:
        return counts, edges
    # Dask adds up the chunks' counts as it would add up the weights.
    counts = counts if weights is None else counts.astype(np.zeros(1, weights.dtype).sum().dtype)
    return counts, [*map(da.asarray, edges)]


def _columns(sample: Any) -> list[Any]:
    if type(sample) in (list, tuple) and sample:
        return list(sample)
    require_plain(sample)
    if sample.ndim != 2 or sample.numblocks[1] > 1:
        raise Declined("the sample isn't a table in chunks of whole rows")
    return list(sample.T)


def _joint_edges(count: int, bins: Any, ranges: Any) -> list[np.ndarray]:
    """Returns each coordinate's edges. Dask takes all numbers with ranges, or else all edges."""
    bins = [bins] * count if type(bins) is int else bins
    if not (type(bins) in (list, tuple) and len(bins) == count):
        raise Declined("bins has no entry for each coordinate")
    are_numbers = all(type(b) is int and b > 0 for b in bins)
    if are_numbers or ranges is not None:
        is_listed = type(ranges) in (list, tuple, np.ndarray) and np.iterable(ranges)
        if not (is_listed and len(ranges) == count and all(map(_is_interval, ranges))):
            raise Declined("range is not two rising numbers for each coordinate")
    if are_numbers:
        bins = [np.linspace(low, high, n + 1) for n, (low, high) in zip(bins, ranges, strict=True)]
    if not all(_is_host_vector(b) and _are_valid(np.dtype(float), b, None) for b in bins):
        raise Declined("bins is neither all numbers nor all edges in host memory")
    return [*map(np.asarray, bins)]


def _is_interval(ends: Any) -> bool:
    return _is_host_vector(ends) and len(ends) == 2 and -np.inf < ends[0] < ends[1] < np.inf


def _is_host_vector(row: Any) -> bool:
    """Whether it is a sequence of two or more real numbers in host memory."""
    return _is_vector(row) and (type(row) is np.ndarray or all(isinstance(x, Real) for x in row))


def _is_vector(given: Any) -> bool:
    """Whether it is a sequence of two or more real numbers, which may be lazy."""
    if type(given) in (list, tuple, range):
        return len(given) > 1 and all(isinstance(x, Real) or _is_real(x, 0) for x in given)
    return _is_real(given, 1) and given.size > 1


def _is_real(array: Any, ndim: int) -> bool:
    is_array = type(array) in (da.Array, np.ndarray) or is_on_gpu(array)
    return is_array and array.ndim == ndim and array.dtype.kind in "iuf"


def _are_valid(dtype: np.dtype, bins: Any, ends: Any) -> bool:
    """Whether NumPy takes these bins. Dask raises only when it computes, and we would at once."""
    values = np.empty(0, np.uint8 if dtype.kind == "b" else dtype)
    try:
        return not np.isnan(np.histogram_bin_edges(values, bins, ends)).any()
    except (TypeError, ValueError):
        return False


def _bincount(x: Any, weights: Any, minlength: Any, split_every: Any) -> da.Array:
    _require_dtypes(x, "biu", weights, "biuf")
    if x.ndim != 1 or not (isinstance(minlength, Integral) and int(minlength) >= 0):
        raise Declined("it takes one dimension, and a minlength of 0 or more")
    x, weights = unflattened(x, weights)
    counts = count_integers(x, weights, int(minlength))
    # Dask declares that length, even though larger values make the result longer.
    return declared_as(counts, ((minlength,),), counts.dtype) if minlength else counts


def _coarsen(reduction: Any, x: Any, axes: Any, trim_excess: Any) -> da.Array:
    require_plain(x)
    function = {np.amin: np.min, np.amax: np.max}.get(reduction, unwrap(reduction))
    known = (n for n in _OF_WINDOWS if function in (unwrap(getattr(np, n)), unwrap(getattr(da, n))))
    name = next(known, None)
    if name is None or ("median" in name and x.dtype.kind == "c"):
        raise Declined("its function is unknown")
    if not (type(axes) is dict and axes and axes.keys() <= set(range(x.ndim))):
        raise Declined("axes is no dict of the array's axes")
    chunks = list(x.chunks)
    for axis, length in axes.items():
        fits = isinstance(length, Integral) and 0 < int(length) <= x.shape[axis]
        if not fits or (x.shape[axis] % length and not trim_excess):
            raise Declined("the windows don't fit the array")
        sizes = aligned_coarsen_chunks(x.chunks[axis], length)
        chunks[axis] = tuple(int(size // length) for size in sizes)
    result = coarsen(x, axes, name, boundary="trim")
    return in_chunks(result, tuple(tuple(filter(None, sizes)) for sizes in chunks))
