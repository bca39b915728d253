"""Medians, quantiles and percentiles, which are exact for any chunking."""

from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._accumulators.order import checked_method, with_shares
from mgreduce._api.array_keywords import along_axes
from mgreduce._api.axes import Axis, SplitEvery, fan_in, hashable_axis
from mgreduce._api.compute import to_host
from mgreduce._api.out import checked_out, deliver
from mgreduce._api.routes import selected_later
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.signatures import with_signature_of
from mgreduce._api.submit import (
    FIRST_INPUT,
    allowing_empty_slices,
    execute,
    further_operands,
    prepare,
)
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import as_array, is_lazy, known_shape
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.dtypes import supported
from mgreduce._core.expression import Nodes
from mgreduce._core.request import Array, OperandRef, Request
from mgreduce._frontends.decisions import decided, plain_values

_UNWEIGHTED_MEDIAN = (
    'A median takes no weights. Call quantile(a, 0.5, method="inverted_cdf", weights=weights).'
)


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
    """The exact median over the given axes, for any chunking. It is NaN if any value is.

    It takes the inputs of `quantile`, but no weights.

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
    weights: Any = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The exact quantiles `q`, from 0 to 1, by any of NumPy's methods and for any chunking.

    The axes of `q` come first, and all its values share the reads. A Dask array as `q` makes the
    result lazy. Ranks are worked out in float64, whatever the dtype of `q`. Booleans interpolate as
    uint8 does, complex numbers are refused, and so are chunks of mixed dtypes on a GPU. A slice
    with a NaN gives NaN. An empty one gives NaN and a warning, or a `ValueError` if the result is
    an integer. `overwrite_input` is accepted, but the input is never changed.

    As in NumPy, `weights` needs the method "inverted_cdf", which gives the least value at which the
    weights so far reach the share `q` of their sum. They must not be negative, and each slice's sum
    must be finite and above zero. They are added in float64. Equal values may come in any order,
    which can change the result where `q` falls on a step, unless you give ``reproducible=True``.

    >>> mgreduce.quantile([1, 2, 3, 10], [0, 0.5, 0.9])
    array([1. , 2.5, 7.9])
    """
    return _select("quantile", **locals())


@with_signature_of(quantile)
def nanquantile(arguments: dict[str, Any]) -> Any:
    """The exact quantiles `q`, from 0 to 1, skipping NaN. The rest is as in `quantile`.

    >>> mgreduce.nanquantile([1, np.nan, 2, 8], 0.75, method="lower")
    np.float64(2.0)
    """
    return _select("nanquantile", **arguments)


@with_signature_of(quantile)
def percentile(arguments: dict[str, Any]) -> Any:
    """The exact percentiles `q`, from 0 to 100. The rest is as in `quantile`.

    >>> mgreduce.percentile([1, 2, 3, 10], 50)
    np.float64(2.5)
    """
    return _select("percentile", **arguments)


@with_signature_of(quantile)
def nanpercentile(arguments: dict[str, Any]) -> Any:
    """The exact percentiles `q`, from 0 to 100, skipping NaN. The rest is as in `quantile`.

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
    checked_method(method)
    if weights is not None and name.endswith("median"):
        raise ValueError(_UNWEIGHTED_MEDIAN)
    if weights is not None and method != "inverted_cdf":
        raise ValueError(f"Only method 'inverted_cdf' supports weights. Got: {method}.")
    further, a = further_operands(where, weights, beside=a), as_array(a)
    scale, is_weak = 100 if name.endswith("percentile") else 1, type(q) in (int, float)
    q = _as_q(q)
    out = None if out is None else checked_out(out, is_lazy([a, q, *further.values()]))
    dtype = result_dtype(name.removeprefix("nan"), supported(a.dtype), q.dtype, is_weak, method)
    is_awaited = isinstance(q, da.Array) and q.size > 0
    shares = (0.0,) * q.size if isinstance(q, da.Array) else _shares(scale, q)
    options = Options(dtype, reproducible=bool(reproducible), method=method)
    template, arrays = _prepared(name, a, axis, options, further)
    request = with_shares(template, shares or (0.0,), q.shape if q.size else (1,))
    if is_awaited:
        real_request = decided(partial(plain_values, partial(_with_q, template, scale)), q)
        merged = fan_in(split_every, request.axes, request.ndim)
        result = selected_later(request, real_request, arrays, bool(keepdims), merged, device)
    else:
        [result] = execute(request, arrays, keepdims, split_every, device)
    if not q.size:
        result = result[:0].reshape(q.shape + result.shape[1:])
    return result if out is None else deliver(result, out)


@taking_dask_array
def interpolated_by_weight(a: Any, q: np.ndarray, axis: Axis, weights: Any, skips_nan: bool) -> Any:
    """xarray's weighted quantiles, in float64. With equal weights they are NumPy's linear ones.

    They use Kish's effective sample size. A slice with no weight gives NaN.
    """
    name, options = "nan" * skips_nan + "quantile", Options(np.dtype(float))
    if not q.size:
        raise ValueError("q is empty. Ask for at least one quantile.")
    with allowing_empty_slices():
        request, arrays = _prepared(name, as_array(a), axis, options, {"weights": weights})
    return execute(with_shares(request, _shares(1, q), q.shape), arrays, False, None, "auto")[0]


def _prepared(
    name: str, a: Array, axis: Axis, options: Options, further: dict[str, Any]
) -> tuple[Request, list[Array]]:
    statistic = "nanquantile" if name.startswith("nan") else "quantile"
    if is_weighted := "weights" in further:
        weights = along_axes("weights", further.pop("weights"), known_shape(a), hashable_axis(axis))
        if supported(weights.dtype, "weights of dtype").kind == "c":
            raise TypeError("A quantile's weights must be real, not complex")
        # As the partner, the weights become an operand whose mask leaves elements out.
        further["partner"] = weights
    request, arrays = prepare(name, (statistic,), FIRST_INPUT, [a], axis, options, further)
    return _weighed_by(request, len(arrays) - 1) if is_weighted else request, arrays


@lru_cache(maxsize=256)
def _weighed_by(request: Request, array: int) -> Request:
    """The request with its input number `array` as the weight of every term."""
    nodes, operand = Nodes(), request.parts.index(OperandRef(array))
    moved = nodes.include(request.nodes, request.roots)
    weight = nodes.cast(nodes.load(operand, request.operands[operand]), np.dtype(np.float64))
    terms = tuple([term.renumbered(moved)._replace(weight=weight) for term in request.terms])
    return replace(request, nodes=tuple(nodes.items), terms=terms)


def _as_q(q: Any) -> Array:
    q = as_array(q)
    if not isinstance(q, da.Array):
        q = np.asarray(to_host(q))
    elif None in known_shape(q):
        raise ValueError("q has chunks of unknown size. Call compute_chunk_sizes().")
    if q.dtype.kind not in "biuf":
        raise TypeError(f"q must be real numbers, not {q.dtype}")
    return q


def _shares(scale: int, q: Any) -> tuple[float, ...]:
    q = np.ravel(q)
    if not (inside := (q >= 0) & (q <= scale)).all():
        noun = "Quantiles" if scale == 1 else "Percentiles"
        raise ValueError(f"{noun} must be in the range [0, {scale}], and {q[~inside][0]} isn't")
    return tuple((q.astype(float) / scale).tolist())


def _with_q(request: Request, scale: int, q: Any) -> Request:
    return with_shares(request, _shares(scale, q), np.shape(q))


@lru_cache(maxsize=256)
def result_dtype(name: str, dtype: np.dtype, q: np.dtype, is_weak: bool, method: str) -> np.dtype:
    """Asks NumPy for the result's dtype. A Python number as q is weak, and widens nothing."""
    if dtype.kind == "c":
        return dtype  # which the recipe refuses
    values = np.ones(1, np.uint8 if dtype.kind == "b" else dtype)
    if name == "median":
        return np.median(values).dtype
    sample: Any = np.zeros(1, np.uint8 if q.kind == "b" else q)
    sample = sample.item() if is_weak else sample
    result = np.asarray(getattr(np, name)(values, sample, method=method)).dtype
    return dtype if dtype.kind == "b" and result == values.dtype else result
