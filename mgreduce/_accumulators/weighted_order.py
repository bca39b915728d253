"""Weighted quantiles of sorted rows. The host finds them for both back ends, in one order."""

from typing import Any

import numpy as np

from mgreduce._accumulators.order import Rule, Selection
from mgreduce._core.keys import values_of


@np.errstate(all="ignore")
def weighted_quantiles(
    selection: Selection, keys: np.ndarray, weights: np.ndarray, counts: np.ndarray, nans: Any
) -> np.ndarray:
    """The quantiles of each row of keys. Its first `counts` are values, and `nans` NaN follow.

    Other elements have no weight. `weights` is overwritten.
    """
    interpolates = selection.method.rule == Rule.BETWEEN
    if not interpolates and (weights < 0).any():
        raise ValueError("Weights must be non-negative.")
    if selection.skips_nan.all() and nans.any():
        weights[np.arange(keys.shape[1]) >= counts[:, None]] = 0
    if interpolates:
        quantiles = _averaged(values_of(keys, selection.dtype), weights, selection.q)
        return selection.finished(quantiles, counts, nans)
    shares = weights.cumsum(axis=1, out=weights)
    totals = shares[:, -1:].copy()
    if (~((totals > 0) & (totals < np.inf)) & (counts[:, None] > 0)).any():
        raise ValueError("Weights included NaN, inf or were all zero.")
    shares /= totals
    # For q = 0 this passes over the lowest values, if they have no weight.
    wanted = np.maximum(selection.q, np.finfo(float).smallest_subnormal)
    chosen = np.take_along_axis(keys, _first_to_reach(shares, wanted), axis=1)
    return selection.values(chosen, chosen, counts, nans)


def _averaged(values: np.ndarray, weights: np.ndarray, q: np.ndarray) -> np.ndarray:
    """xarray's definition: the mean over a window of the weight, one effective sample wide."""
    # Equal weights become exactly 1, and no square overflows.
    weights /= np.copysign(abs(weights).max(axis=1), weights.sum(axis=1))[:, None]
    edges = np.zeros((len(weights), weights.shape[1] + 1))
    np.cumsum(weights, axis=1, out=edges[:, 1:])
    total = edges[:, -1:]
    width = (weights * weights).sum(axis=1, keepdims=True) / total
    starts = np.minimum((total - width) * q, total - width)
    stops = np.minimum(starts + width, total)
    firsts = _first_to_reach(edges[:, 1:], np.nextafter(starts, np.inf))
    lasts = _first_to_reach(edges[:, 1:], stops)
    # xarray allows negative weights, with which any value may have a share of any window.
    is_signed = (weights < 0).any(axis=1)
    firsts[is_signed], lasts[is_signed] = 0, weights.shape[1] - 1
    quantiles, rows = np.empty(starts.shape), np.arange(len(weights))[:, None]
    for number, most in enumerate((lasts - firsts).max(axis=0).clip(min=0) + 1):
        places = np.minimum(firsts[:, number, None] + np.arange(most + 1), weights.shape[1])
        shares = np.diff(edges[rows, places].clip(starts[:, number, None], stops[:, number, None]))
        inside = values[rows, np.minimum(places[:, :-1], weights.shape[1] - 1)]
        whole = np.where(width > total, width, shares.sum(axis=1, keepdims=True))
        quantiles[:, number] = np.where(shares == 0, 0, shares / whole * inside).sum(axis=1)
    return np.where(np.isfinite(width), quantiles, np.nan)


def _first_to_reach(rising: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """`searchsorted` in each row at once. It gives the last place if none is high enough."""
    rows, last = np.arange(len(rising))[:, None], rising.shape[1] - 1
    places = np.zeros((len(rising), wanted.shape[-1]), np.intp)
    for bit in reversed(range(last.bit_length())):
        further = np.minimum(places + (1 << bit), last)
        places = np.where(rising[rows, further - 1] < wanted, further, places)
    return places
