"""Checks any statistic of float data without NaN, by pairwise steps on the array's own device."""

import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mgreduce._bench.arrays import FLOAT_AMPLITUDE
from mgreduce._bench.oracle import (
    ACCUMULATION_ERROR,
    Axes,
    check_form,
    check_values,
    fold_pairwise,
    reduced_axes,
)


class _Slices:
    """The array in float64, with a row for each reduced position and a column for each result."""

    def __init__(self, array: Any, axes: Axes, xp: ModuleType) -> None:
        reduced = reduced_axes(array, axes)
        kept = [axis for axis in range(array.ndim) if axis not in reduced]
        self.xp = xp
        self.length = math.prod(array.shape[axis] for axis in reduced)
        in_order = array.transpose([*reduced, *kept]).astype(np.float64, order="C")
        self.values = in_order.reshape(self.length, -1)

    def fold(self, combine: str, values: Any = None) -> Any:
        values = self.values if values is None else values
        return fold_pairwise(values[None], getattr(self.xp, combine))

    def mean(self, values: Any = None) -> Any:
        return self.fold("add", values) / self.length

    def mean_square(self, about: Any = 0.0) -> Any:
        deviations = self.values - about
        return self.mean(deviations * deviations)

    def count(self, flags: Any) -> Any:
        return self.fold("add", flags.astype(np.float64))

    def first(self, combine: str) -> Any:
        rows = self.xp.arange(self.length, dtype=np.float64)[:, None]
        found = self.xp.where(self.values == self.fold(combine), rows, float(self.length))
        return self.fold("minimum", found)


class _Oracle(NamedTuple):
    expected: Callable[[_Slices], Any]
    dtype: type | None = None  # None is the array's.
    rounded: bool = False


_ORACLES = {
    "sum": _Oracle(lambda s: s.fold("add"), rounded=True),
    "prod": _Oracle(lambda s: s.fold("multiply"), rounded=True),
    "mean": _Oracle(_Slices.mean, rounded=True),
    "average": _Oracle(_Slices.mean, rounded=True),
    "var": _Oracle(lambda s: s.mean_square(s.mean()), rounded=True),
    "std": _Oracle(lambda s: s.xp.sqrt(s.mean_square(s.mean())), rounded=True),
    "rms": _Oracle(lambda s: s.xp.sqrt(s.mean_square()), rounded=True),
    "min": _Oracle(lambda s: s.fold("minimum")),
    "max": _Oracle(lambda s: s.fold("maximum")),
    "ptp": _Oracle(lambda s: s.fold("maximum") - s.fold("minimum"), rounded=True),
    "argmin": _Oracle(lambda s: s.first("minimum"), np.intp),
    "argmax": _Oracle(lambda s: s.first("maximum"), np.intp),
    "any": _Oracle(lambda s: s.count(s.values != 0) > 0, np.bool_),
    "all": _Oracle(lambda s: s.count(s.values == 0) == 0, np.bool_),
    "count": _Oracle(lambda s: s.count(s.values == s.values), np.intp),
    "count_nonzero": _Oracle(lambda s: s.count(s.values != 0), np.intp),
}


def check_statistic(name: str, result: Any, array: Any, axes: Axes, xp: ModuleType) -> None:
    """Raise `WrongValueError` unless `result` is that statistic of `array`, from `build_array`."""
    plain_name = name.removeprefix("nan")
    oracle = _ORACLES[plain_name]
    check_form(result, array, axes, np.dtype(oracle.dtype or array.dtype))
    slices = _Slices(array, axes, xp)
    relative = absolute = 0.0
    if oracle.rounded:
        # One epsilon is promised, and the result's own rounding comes on top.
        relative = 2 * float(np.finfo(array.dtype).eps)
        terms = slices.length if plain_name == "sum" else 1
        absolute = ACCUMULATION_ERROR * FLOAT_AMPLITUDE * terms
    check_values(result, oracle.expected(slices), xp, relative, absolute)
