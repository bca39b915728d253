"""NumPy's rules for the number of bins, as functions of a few statistics of the values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mgreduce._api.counting import COUNT_BYTES, Range, as_bin_count
from mgreduce._cluster.memory import require_room_for
from mgreduce._core.errors import report

# Stone's candidates are held as edges, then joined and sorted, then as limits and as counts.
_COPIES_OF_AN_EDGE = 6


class Survey(NamedTuple):
    """What the first pass over the data has found of the values that lie within the range."""

    dtype: np.dtype
    ends: Range | None  # the caller's `range`
    low: Any  # the least value
    high: Any
    size: int

    @property
    def spread(self) -> Any:
        if not self.size:
            return 0
        return int(self.high) - int(self.low) if self.dtype.kind in "iu" else self.high - self.low

    def edges(self, bins: int) -> np.ndarray:
        extremes = np.array([self.low, self.high] if self.size else [], self.dtype)
        return np.histogram_bin_edges(extremes, bins, self.ends)

    def edges_by_rule(self, rule: str, *statistics: Any) -> np.ndarray:
        first, last = self.edges(1)
        if not (width := self.spread and WIDTHS[rule](self, *statistics)):
            return self.edges(1)
        length = last - first
        if self.ends:  # NumPy widens an empty range to 1.
            length = np.subtract(self.ends[1], self.ends[0], dtype=float) or np.float64(1)
        least = 1 if self.dtype.kind in "iu" else 0
        return self.edges(as_bin_count(int(np.ceil(length / max(width, least)))))


def _sqrt(values: Survey) -> Any:
    return values.spread / np.sqrt(values.size)


def _sturges(values: Survey) -> Any:
    return values.spread / (np.log2(values.size) + 1.0)


def _rice(values: Survey) -> Any:
    return values.spread / (2.0 * values.size ** (1.0 / 3))


def _scott(values: Survey, std: Any) -> Any:
    return (24.0 * np.pi**0.5 / values.size) ** (1.0 / 3) * std


def _doane(values: Survey, skew: Any) -> Any:
    if (n := values.size) <= 2 or np.isnan(skew):
        return 0
    error = np.sqrt(6.0 * (n - 2) / ((n + 1.0) * (n + 3)))  # of a normal sample's skewness
    return values.spread / (1.0 + np.log2(n) + np.log2(1.0 + abs(skew) / error))


def _freedman_diaconis(values: Survey, quartiles: np.ndarray) -> Any:
    return 2.0 * (quartiles[1] - quartiles[0]) * values.size ** (-1.0 / 3)


def _auto(values: Survey, quartiles: np.ndarray) -> Any:
    return min(max(_freedman_diaconis(values, quartiles), _sqrt(values) / 2), _sturges(values))


def _stone(values: Survey, counts: np.ndarray) -> Any:
    """The width with the least cross-validated error. `counts` lie between `edges_for_stone`."""
    candidates, n = _candidates(values), values.size
    finest, below = np.unique(np.concatenate(candidates)), np.append(0, counts.cumsum())
    errors = []
    for bins, edges in enumerate(candidates, 1):
        shares = np.diff(below[finest.searchsorted(edges)]) / n
        errors.append((2 - (n + 1) * shares.dot(shares)) / (values.spread / bins))
    if (best := int(np.argmin(errors)) + 1) == len(candidates):
        report(RuntimeWarning, "The number of bins estimated may be suboptimal.")
    return values.spread / best


def edges_for_stone(values: Survey) -> np.ndarray:
    """The edges of all the histograms that Stone's rule compares, so that one pass counts them."""
    return np.unique(np.concatenate(_candidates(values))) if values.spread else values.edges(1)


def _candidates(values: Survey) -> list[np.ndarray]:
    most = max(100, int(np.sqrt(values.size)))
    require_room_for(most**2 // 2, _COPIES_OF_AN_EDGE * COUNT_BYTES)
    return [values.edges(bins) for bins in range(1, most + 1)]


# The width of a bin, for values that aren't all the same.
WIDTHS: dict[str, Callable[..., Any]] = {
    "auto": _auto,
    "doane": _doane,
    "fd": _freedman_diaconis,
    "rice": _rice,
    "scott": _scott,
    "sqrt": _sqrt,
    "stone": _stone,
    "sturges": _sturges,
}
