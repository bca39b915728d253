"""Medians, quantiles and percentiles, which are exact for any chunking."""

from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from toolz import concat

from mgreduce._accumulators.order import checked_method
from mgreduce._api.axes import Axis, SplitEvery
from mgreduce._api.compute import to_host
from mgreduce._api.out import checked_out, deliver
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.signatures import with_signature_of
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._api.table import NO_WEIGHTS
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import as_array, is_lazy
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.dtypes import supported
from mgreduce._core.request import Request, Result, Shape


def median(
    a: Any,
    axis: Axis = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    overwrite_input: bool = False,
    where: Any = True,
    weights: None = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The median over the given axes. It is NaN if any value is.

    >>> mgreduce.median([[1, 9, 2], [4, 8, 6]], axis=1)
    array([2., 6.])
    """
    return _select("median", **locals())


@with_signature_of(median)
def nanmedian(arguments: dict[str, Any]) -> Any:
    """The median over the given axes, skipping NaN.

    >>> mgreduce.nanmedian([1, np.nan, 4])
    np.float64(2.5)
    """
    return _select("nanmedian", **arguments)


def quantile(
    a: Any,
    q: Any,
    axis: Axis = None,
    *,
    method: str = "linear",
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    overwrite_input: bool = False,
    where: Any = True,
    weights: None = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The quantiles `q`, from 0 to 1, by any of NumPy's methods. The axes of `q` come first.

    >>> mgreduce.quantile([1, 2, 3, 10], [0, 0.5, 0.9])
    array([1. , 2.5, 7.9])
    """
    return _select("quantile", **locals())


@with_signature_of(quantile)
def nanquantile(arguments: dict[str, Any]) -> Any:
    """`quantile`, skipping NaN.

    >>> mgreduce.nanquantile([1, np.nan, 2, 8], 0.75, method="lower")
    np.float64(2.0)
    """
    return _select("nanquantile", **arguments)


@with_signature_of(quantile)
def percentile(arguments: dict[str, Any]) -> Any:
    """`quantile`, with `q` from 0 to 100.

    >>> mgreduce.percentile([1, 2, 3, 10], 50)
    np.float64(2.5)
    """
    return _select("percentile", **arguments)


@with_signature_of(quantile)
def nanpercentile(arguments: dict[str, Any]) -> Any:
    """`percentile`, skipping NaN.

    >>> mgreduce.nanpercentile([1, np.nan, 3], [25, 100])
    array([1.5, 3. ])
    """
    return _select("nanpercentile", **arguments)


@taking_dask_array
def _select(
    name: str,
    a: Any,
    axis: Axis,
    keepdims: bool,
    split_every: SplitEvery,
    out: Any,
    overwrite_input: bool,  # NumPy's permission to reorder the input, which is never needed here
    where: Any,
    weights: Any,
    device: Device,
    reproducible: bool,
    q: Any = 0.5,
    method: str = "linear",
) -> Any:
    if weights is not None:
        raise ValueError(NO_WEIGHTS)
    checked_method(method)
    a, further = as_array(a), further_operands(where, beside=a)
    out = None if out is None else checked_out(out, is_lazy([a, *further.values()]))
    whole = 100 if name.endswith("percentile") else 1
    given = _as_q(q, whole)
    dtype = _result_dtype(
        name.removeprefix("nan"), supported(a.dtype), given.dtype, type(q) in (int, float), method
    )
    shares = tuple((given.astype(float).ravel() / whole).tolist()) or (0,)
    options = Options(dtype, reproducible=bool(reproducible), q=shares, method=method)
    statistic = "nanquantile" if name.startswith("nan") else "quantile"
    request, arrays = prepare(name, (statistic,), FIRST_INPUT, [a], axis, options, further)
    request = _as_one_result(request, given.shape if given.size else (1,))
    [result] = execute(request, arrays, keepdims, split_every, device)
    if not given.size:
        result = result[:0].reshape(given.shape + result.shape[1:])
    return result if out is None else deliver(result, out)


def _as_q(q: Any, whole: int) -> np.ndarray:
    if is_lazy([q := as_array(q)]):
        raise TypeError("q must be at hand, and not a Dask array. Compute it first.")
    given = np.asarray(to_host(q))
    if given.dtype.kind not in "biuf":
        raise TypeError(f"q must be real numbers, not {given.dtype}")
    if not (inside := (given >= 0) & (given <= whole)).all():
        noun = "Quantiles" if whole == 1 else "Percentiles"
        raise ValueError(f"{noun} must be in the range [0, {whole}], and {given[~inside][0]} isn't")
    return given


@lru_cache(maxsize=256)
def _result_dtype(
    name: str, dtype: np.dtype, q: np.dtype, is_weak: bool, method: str
) -> np.dtype | None:
    """Asks NumPy for the result's dtype. A Python number as q is weak, and widens nothing."""
    if dtype.kind == "c":
        return None  # which the recipe refuses
    values = np.ones(1, np.uint8 if dtype.kind == "b" else dtype)
    if name == "median":
        return np.median(values).dtype
    sample: Any = np.zeros(1, np.uint8 if q.kind == "b" else q)
    sample = sample.item() if is_weak else sample
    found = np.asarray(getattr(np, name)(values, sample, method=method)).dtype
    return dtype if dtype.kind == "b" and found == values.dtype else found


@lru_cache(maxsize=256)
def _as_one_result(request: Request, shape: Shape) -> Request:
    outputs = tuple(concat(result.outputs for result in request.results))
    masks = tuple(concat(result.masks for result in request.results))
    return replace(request, results=(Result(outputs, masks, leading=shape),))
