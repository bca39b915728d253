"""Quantiles: which order statistics each needs, and how it lies between them.

They have no small state that merges, so a back end selects them from whole slices, or from the
counts of digits. The twin is in order.cuh.
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.dtypes import with_canonical_nan
from mgreduce._core.keys import values_of
from mgreduce._core.request import Array, Request, Shape
from mgreduce._core.twins import Accumulator, Formula, has_no_state


class Rule(IntEnum):
    """What to take where the position lies between two ranks. As in order.cuh."""

    BETWEEN, LOWER, HIGHER, NEAREST, MIDPOINT, AVERAGED, CLOSEST = range(7)


class Method(NamedTuple):
    """The position is (n - fewer) × q + (alpha + q × slope) - back, rounded in NumPy's order."""

    rule: Rule
    fewer: float = 1
    alpha: float = 0
    slope: float = 0
    back: float = 0


def _plotting(alpha: float, beta: float) -> Method:
    return Method(Rule.BETWEEN, 0, alpha, 1 - alpha - beta, 1)


METHODS = {
    "inverted_cdf": Method(Rule.HIGHER, 0, back=1),
    "averaged_inverted_cdf": Method(Rule.AVERAGED, 0, back=1),
    "closest_observation": Method(Rule.CLOSEST, 0, -1, back=0.5),
    "interpolated_inverted_cdf": _plotting(0, 1),
    "hazen": _plotting(0.5, 0.5),
    "weibull": _plotting(0, 0),
    "linear": Method(Rule.BETWEEN),
    "median_unbiased": _plotting(1 / 3, 1 / 3),
    "normal_unbiased": _plotting(3 / 8, 3 / 8),
    "lower": Method(Rule.LOWER),
    "higher": Method(Rule.HIGHER),
    "midpoint": Method(Rule.MIDPOINT),
    "nearest": Method(Rule.NEAREST),
}


def checked_method(name: Any) -> str:
    if not isinstance(name, str) or name not in METHODS:
        choices = ", ".join(map(repr, METHODS))
        raise ValueError(f"{name!r} is not a valid method. Use one of: {choices}")
    return name


@dataclass(frozen=True)
class Ordered(Accumulator):
    """Marks a term that needs the keys of whole slices. Its state only counts them."""

    dtype: np.dtype  # of the values
    skips_nan: bool
    header, cuda_type, selects = "order.cuh", "void", True
    state = np.dtype([("count", np.int64)])
    reduce = merge = value = has_no_state  # type: ignore[assignment]


@dataclass(frozen=True)
class Quantile(Formula):
    q: tuple[float, ...]  # one, unless there are leading axes
    method: str
    empty: str = "nan"  # for a slice with no member. As text, so that it equals itself
    leading: Shape = ()
    apply = has_no_state


@lru_cache(maxsize=256)
def with_shares(request: Request, shares: tuple[float, ...], shape: Shape) -> Request:
    """Turns a request for one quantile into one for an array of them, which has this shape."""
    outputs = [
        output._replace(formula=replace(output.formula, q=shares, leading=shape))
        if isinstance(output.formula, Quantile)
        else output
        for output in request.outputs
    ]
    [result] = request.results
    return replace(request, outputs=tuple(outputs), results=(result._replace(leading=shape),))


def needs_sorting(request: Request) -> bool:
    """Whether a request's quantiles are by label or weighted, which the kernels can't select."""
    return request.labels is not None or request.terms[0].weight is not None


class Selection(NamedTuple):
    """The quantiles among a request's outputs. Its other outputs say which slices are empty."""

    dtype: np.dtype
    result: np.dtype
    method: Method
    q: np.ndarray
    empty: np.ndarray
    skips_nan: np.ndarray

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, request: Request) -> "Selection":
        rows: list[Any] = [
            (formula, request.terms[terms[0]].accumulator, dtype)
            for formula, terms, dtype in request.outputs
            if isinstance(formula, Quantile)
        ]
        shares, *columns = zip(
            *[(f.q, float(f.empty), a.skips_nan) for f, a, _ in rows], strict=True
        )
        empty, skips_nan = (np.repeat(column, [*map(len, shares)]) for column in columns)
        formula, ordered, result = rows[0]
        q = np.concatenate(shares)
        return cls(ordered.dtype, result, METHODS[formula.method], q, empty, skips_nan)

    @property
    def key_bytes(self) -> int:
        """The size of a key on a GPU."""
        return max(self.dtype.itemsize, 4)

    @property
    def offsets(self) -> np.ndarray:
        return self.method.alpha + self.q * self.method.slope

    def ranks(self, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each slice and q, a rank, and the share of the way from it to the next.

        If all slices have the same count, one row serves them all.
        """
        counts = counts[:1] if (counts == counts[:1]).all() else counts
        rule, fewer, _, _, back = self.method
        last = counts[:, None] - 1.0
        position = (counts[:, None] - float(fewer)) * self.q + self.offsets - back
        rank = np.floor(position)
        share = position - rank
        steps_up = {
            Rule.HIGHER: share > 0,
            Rule.AVERAGED: share > 0,
            Rule.NEAREST: np.rint(position) > rank,
            Rule.CLOSEST: (share > 0) | (rank % 2 == 0),
        }.get(rule, False)
        if rule != Rule.BETWEEN:
            is_halfway = {Rule.MIDPOINT: share > 0, Rule.AVERAGED: share == 0}.get(rule, False)
            rank, share = rank + steps_up, np.where(is_halfway, 0.5, np.zeros_like(share))
        share[(rank < 0) | (rank >= last)] = 0
        return np.minimum(rank, last).clip(min=0).astype(np.int64), share

    @np.errstate(all="ignore")
    def values(
        self, low: np.ndarray, high: np.ndarray, counts: np.ndarray, nans: Any
    ) -> np.ndarray:
        """Interpolates between the keys at `ranks` and the next. `counts` leaves NaN out."""
        a, b = values_of(low, self.dtype), values_of(high, self.dtype)
        share = self.ranks(counts)[1]
        if self.result.kind != "f":
            return np.where(counts[:, None] > 0, a, 0).astype(self.result)
        between = _floats_between if self.dtype.kind == "f" else _integers_between
        quantiles = np.where((share == 0) | (low == high), a, between(a, b, share))
        return self.finished(quantiles, counts, nans)

    @np.errstate(all="ignore")
    def finished(self, quantiles: np.ndarray, counts: np.ndarray, nans: Any) -> np.ndarray:
        """Rounds floats to the result's dtype, and settles slices that are empty or hold NaN."""
        if (has_nan := (nans > 0)[:, None]).any() or not counts.all():
            quantiles = np.where(
                counts[:, None] > 0, quantiles, np.where(has_nan, np.nan, self.empty)
            )
            quantiles[has_nan & ~self.skips_nan] = np.nan
        return with_canonical_nan(quantiles.astype(self.result, copy=False))


def _floats_between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    a, b = low.astype(float, copy=False), high.astype(float, copy=False)
    quantiles = b - a
    quantiles *= np.where(share < 0.5, share, share - 1)
    quantiles += np.where(share < 0.5, a, b)  # from the nearer end
    if (is_halfway := share == 0.5).any():
        np.copyto(quantiles, (a + b) / 2, where=is_halfway)
    is_finite = np.isfinite(quantiles)
    return (
        quantiles
        if is_finite.all()
        else np.where(is_finite, quantiles, a * (1 - share) + b * share)
    )


def _integers_between(low: np.ndarray, high: np.ndarray, share: np.ndarray) -> np.ndarray:
    """Interpolates integers. Only those too large for a double are taken in two 32-bit halves."""
    a, b = (end.astype(f"{end.dtype.kind}8") for end in (low, high))
    whole = _floats_between(a, b, share)
    if low.itemsize < 8:
        return whole
    upper = _floats_between(a >> 32, b >> 32, share)
    halves = upper * 2.0**32 + _floats_between(a & 0xFFFFFFFF, b & 0xFFFFFFFF, share)
    return np.where(np.maximum(abs(a.astype(float)), abs(b.astype(float))) < 2**53, whole, halves)


def in_order_of_outputs(request: Request, quantiles: Array, empties: Array) -> list[Array]:
    """Arranges `quantiles`, which has a row for each q, as the request's outputs.

    `empties` has two rows of flags: for slices with no member, and for those with none but NaN.
    """
    outputs, row = [], 0
    terms: Any = request.terms
    for formula, [term], _ in request.outputs:
        if isinstance(formula, Quantile):
            rows = quantiles[row : (row := row + len(formula.q))]
            outputs.append(rows.reshape(formula.leading + rows.shape[1:]))
        else:
            outputs.append(empties[int(terms[term].accumulator.skips_nan), ...])
    return outputs
