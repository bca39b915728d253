"""dask.array's medians, quantiles and percentiles, as `accelerate` takes them over."""

from collections.abc import Sequence
from functools import lru_cache, partial
from numbers import Real
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import handle_out, normalize_chunks

from mgreduce._accelerate.flattening import unflattened
from mgreduce._accelerate.reductions import axes_of
from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._accumulators.order import METHODS
from mgreduce._api import quantiles
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._compat.routines import DASK_USES_NUMBAGG
from mgreduce._core.dtypes import is_narrow
from mgreduce._frontends.dask import in_chunks, reduced_chunks


def takeovers() -> list[Takeover]:
    rows: dict[str, Any] = {"median": _selected, "quantile": _selected, "percentile": _percentile}
    rows |= {f"nan{name}": function for name, function in rows.items()}
    return [Takeover(da, name, name, partial(function, name)) for name, function in rows.items()]


def _percentile(name: str, a: Any, q: Any, kwargs: dict[str, Any], method: Any = "linear") -> Any:
    require_plain(a)
    if name == "percentile" and a.ndim < 2:
        raise Declined("Dask's percentile of a 1-d array is approximate")
    if unknown := kwargs.keys() - {"axis", "keepdims", "out", "method"}:
        raise Declined(f"it was given {min(unknown)}")
    return _selected(name, a, q=q, **{"method": method} | kwargs)


def _selected(
    name: str,
    a: Any,
    axis: Any = None,
    keepdims: Any = False,
    out: Any = None,
    q: Any = 0.5,
    method: Any = "linear",
    weights: Any = None,
) -> da.Array:
    require_plain(a)
    axes, is_median, is_percent = axes_of(axis, a.ndim), "median" in name, "percentile" in name
    spans_chunks = any(a.numblocks[number] > 1 for number in axes)
    if not axes or a.dtype.kind == "c" or (axis is None and (is_median or spans_chunks)):
        raise Declined("it takes real values, and an axis to select along")
    is_q_lazy = isinstance(q, da.Array) and not is_percent
    shares = _lazy_shares(q) if is_q_lazy else _shares(q, 100 if is_percent else 1)
    if not (isinstance(method, str) and method in METHODS):
        raise Declined(f"{method!r} is no method")
    if method != "linear" and (is_narrow(shares.dtype) or (is_percent and is_narrow(a.dtype))):
        raise Declined("Dask rounds the ranks to less than float64, and may pick other values")
    sample = type(q)(0) if type(q) in (int, float) else shares.dtype.type(0)
    dtype = dtype_in_dask(name, a.dtype, sample, shares.ndim, method, bool(keepdims))
    given = {} if is_median else {"q": shares, "method": method}
    if weights is not None:
        given["weights"] = _weights(weights, [a.shape[number] for number in axes], method)
    [values] = [a] if keepdims or weights is not None else unflattened(a)
    along = axes if values is a else None
    with allowing_empty_slices():
        result = getattr(quantiles, name)(values, axis=along, keepdims=bool(keepdims), **given)
    chunks = (*zip(shares.shape), *selected_chunks(a, axes, keepdims))
    return handle_out(out, in_chunks(result.astype(dtype), chunks))


def selected_chunks(a: da.Array, axes: Sequence[int], keepdims: bool = False) -> tuple[Any, ...]:
    """The chunks of Dask's median, for which it first brings each slice into one chunk."""
    chunks = a.chunks
    if any(a.numblocks[number] > 1 for number in axes):
        wanted = tuple(-1 if number in axes else "auto" for number in range(a.ndim))
        chunks = normalize_chunks(wanted, a.shape, dtype=a.dtype, previous_chunks=chunks)
    return reduced_chunks(chunks, axes, keepdims)


def _weights(weights: Any, lengths: Sequence[int], method: str) -> Any:
    """Checks the weights. Dask gives every chunk all of them, so only 1-d ones are sure to fit."""
    if isinstance(weights, da.Array):
        require_plain(weights)
    elif type(weights) in (list, tuple) and all(isinstance(item, Real) for item in weights):
        weights = np.asarray(weights)
    elif type(weights) is not np.ndarray:
        raise Declined("weights is not an array")
    is_real = weights.dtype.kind in "biuf" and weights.dtype.char != "g"
    if not (is_real and method == "inverted_cdf" and [weights.size] == [*weights.shape] == lengths):
        raise Declined("weights takes inverted_cdf, and a real number for each step of one axis")
    return weights


def _lazy_shares(q: da.Array) -> da.Array:
    require_plain(q)
    if q.dtype.kind != "f" or not q.size or q.ndim > 1 or q.npartitions > 1:
        raise Declined("a lazy q is not one chunk of floats, with at most one axis")
    return q


def _shares(q: Any, whole: int) -> np.ndarray:
    items = q if type(q) in (list, tuple) else [q]
    if not (type(q) is np.ndarray or all(isinstance(item, Real) for item in items)):
        raise Declined("q is neither numbers nor a NumPy array")
    shares = np.asarray(q)
    if shares.dtype.kind not in "iuf" or not shares.size or shares.ndim > 1:
        raise Declined("q is neither a real number nor a 1-d array of them")
    if not ((shares >= 0) & (shares <= whole)).all():
        raise Declined("q is out of range")
    return shares


@lru_cache(maxsize=256, typed=True)
def dtype_in_dask(
    name: str, dtype: np.dtype, q: Any, q_ndim: int, method: str, keepdims: bool
) -> np.dtype:
    """Asks Dask for the dtype, on one element. It avoids numbagg, which compiles for seconds."""
    if DASK_USES_NUMBAGG and name == "nanmedian" and dtype.kind != "b" and not keepdims:
        return np.dtype(np.float64)
    keepdims = keepdims or not is_narrow(dtype)  # Dask then asks NumPy, whose answer is the same.
    given = {} if "median" in name else {"q": np.full(1, q) if q_ndim else q, "method": method}
    one = da.ones((1, 1), dtype=dtype)
    try:
        return getattr(da, name)(one, axis=0, keepdims=keepdims, **given).dtype
    except (TypeError, ValueError):
        raise Declined(f"Dask has no {name} of {dtype}") from None
