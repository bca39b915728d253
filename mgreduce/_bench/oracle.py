"""Checks results: against closed forms, or against pairwise steps on the array's own device."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from mgreduce._bench.arrays import FLOAT_AMPLITUDE

Axes = tuple[int, ...] | None

FOUR_STATISTICS = ("min", "max", "mean", "std")
ONE_ULP = float(np.finfo(np.float32).eps)
PEER_TOLERANCE = 1e-3  # The peers accumulate in float32.

# The promised accuracy of float64 accumulation, as a share of the sum of magnitudes.
_ACCUMULATION_ERROR = 1e-14
# Skewness and kurtosis have no units, and are promised to 1e-13 of a kurtosis of about 2.
_STANDARD_SCALE = 20.0


class WrongValueError(Exception):
    """A result disagrees with the oracle."""


class _Slices:
    """The array widened, with a row for each reduced position and a column for each result."""

    def __init__(self, array: Any, axes: Axes, xp: ModuleType) -> None:
        reduced = range(array.ndim) if axes is None else axes
        kept = [axis for axis in range(array.ndim) if axis not in reduced]
        self.xp = xp
        self.result_shape = tuple(array.shape[axis] for axis in kept)
        self.length = math.prod(array.shape[axis] for axis in reduced)
        self.values = _widen(array.transpose([*reduced, *kept])).reshape(self.length, -1)

    def fold(self, combine: str, values: Any = None) -> Any:
        """Reduce the rows pairwise, with the ufunc of that name.

        The libraries' own sums add long runs in order, which is less accurate than the value
        under test, and CuPy's take seconds to compile for each dtype.
        """
        ufunc = getattr(self.xp, combine)
        values = self.values if values is None else values
        while (length := len(values)) > 1:
            half = length // 2
            folded = ufunc(values[:half], values[half : 2 * half])
            if length % 2:
                first = folded[:1]
                ufunc(first, values[-1:], out=first)
            values = folded
        return values.reshape(-1)

    def mean(self, values: Any = None) -> Any:
        return self.fold("add", values) / self.length

    def mean_square(self, about: Any = 0.0) -> Any:
        deviations = self.values - about
        return self.mean(deviations * deviations)

    def standard_moment(self, power: int) -> Any:
        mean = self.mean()
        variance = self.mean_square(mean)
        scale = self.xp.where(variance > 0, variance, np.nan) ** (power / 2)
        return self.mean((self.values - mean) ** power) / scale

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
    scale: float = FLOAT_AMPLITUDE  # of the terms that may cancel in it


_ORACLES = {
    "sum": _Oracle(lambda s: s.fold("add"), rounded=True),
    "prod": _Oracle(lambda s: s.fold("multiply"), rounded=True),
    "mean": _Oracle(_Slices.mean, rounded=True),
    "average": _Oracle(_Slices.mean, rounded=True),
    "var": _Oracle(lambda s: s.mean_square(s.mean()), rounded=True),
    "std": _Oracle(lambda s: s.xp.sqrt(s.mean_square(s.mean())), rounded=True),
    "rms": _Oracle(lambda s: s.xp.sqrt(s.mean_square()), rounded=True),
    "skew": _Oracle(lambda s: s.standard_moment(3), rounded=True, scale=_STANDARD_SCALE),
    "kurtosis": _Oracle(lambda s: s.standard_moment(4) - 3, rounded=True, scale=_STANDARD_SCALE),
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


def check_sum(result: Any, array: Any, axes: Axes, xp: ModuleType) -> None:
    """Raise `WrongValueError` unless `result` is the sum of `array`, made by `build_array`."""
    slices = _Slices(array, axes, xp)
    dtype = np.zeros(0, array.dtype).sum().dtype
    _check_form(result, slices.result_shape, dtype)
    relative = absolute = 0.0
    if dtype.kind in "fc":
        precision = np.finfo(dtype)
        relative = float(precision.eps)
        magnitudes = FLOAT_AMPLITUDE * slices.length
        absolute = _ACCUMULATION_ERROR * magnitudes + float(precision.smallest_subnormal)
    _check_values(result, slices.fold("add"), xp, relative, absolute)


def check_statistic(name: str, result: Any, array: Any, axes: Axes, xp: ModuleType) -> None:
    """As `check_sum`, for any statistic of real floats without NaN."""
    plain_name = name.removeprefix("nan")
    oracle, slices = _ORACLES[plain_name], _Slices(array, axes, xp)
    _check_form(result, slices.result_shape, np.dtype(oracle.dtype or array.dtype))
    relative = absolute = 0.0
    if oracle.rounded:
        # One epsilon is promised, and the result's own rounding comes on top.
        relative = 2 * float(np.finfo(array.dtype).eps)
        terms = slices.length if plain_name == "sum" else 1
        absolute = _ACCUMULATION_ERROR * oracle.scale * terms
    _check_values(result, oracle.expected(slices), xp, relative, absolute)


def check_correlation(result: Any, pair: list[Any], axes: Axes, xp: ModuleType) -> None:
    a, b = (_Slices(array, axes, xp) for array in pair)
    _check_form(result, a.result_shape, pair[0].dtype)
    together = a.mean((a.values - a.mean()) * (b.values - b.mean()))
    expected = together / xp.sqrt(a.mean_square(a.mean()) * b.mean_square(b.mean()))
    relative = 2 * float(np.finfo(result.dtype).eps)
    _check_values(result, expected, xp, relative, _ACCUMULATION_ERROR * _STANDARD_SCALE)


def check_quantiles(q: Any, result: Any, array: Any, axes: Axes, xp: ModuleType) -> None:
    """As `check_sum`, against a full sort over all axes or one. Floats are of about unit size."""
    ordered = xp.sort(array.reshape(-1) if axes is None else xp.moveaxis(array, axes[0], -1))
    sample, parts = np.ones(1, array.dtype), []
    _check_form(result, np.shape(q) + ordered.shape[:-1], np.quantile(sample, q).dtype)
    for rank in (np.ravel(q) * (ordered.shape[-1] - 1)).tolist():
        low, high = (
            ordered[..., own(rank)].astype(np.float64).reshape(-1)
            for own in (math.floor, math.ceil)
        )
        parts.append(low + (high - low) * (rank % 1))
    relative = float(np.finfo(np.median(sample).dtype).eps)
    _check_values(result, xp.concatenate(parts), xp, relative, _ACCUMULATION_ERROR)


def by_group(
    names: Sequence[str], values: Any, places: Any, shape: tuple[int, ...], xp: ModuleType
) -> dict[str, Any]:
    """Wide statistics of `shape`, given the flat place in them of each value."""
    wide, places = values.astype(np.float64).reshape(-1), places.reshape(-1)

    def scatter(terms: Any, ufunc: Any = xp.add, start: float = 0.0) -> Any:
        totals = xp.full(math.prod(shape), start, np.float64)
        ufunc.at(totals, places, terms)
        return totals

    count, total = cache(lambda: scatter(1.0)), cache(lambda: scatter(wide))
    forms: dict[str, Callable[[], Any]] = {
        "count": lambda: count().astype(np.int64),
        "sum": total,
        "mean": lambda: total() / count(),
        "std": lambda: xp.sqrt(scatter(xp.square(wide - (total() / count())[places])) / count()),
        "max": lambda: xp.where(count() > 0, scatter(wide, xp.maximum, -np.inf), np.nan),
    }
    with np.errstate(invalid="ignore"):  # An empty group has no mean.
        return {name: forms[name]().reshape(shape) for name in names}


def check_groups(result: Any, expected: dict[str, Any], array: Any, xp: ModuleType) -> None:
    """As `check_statistic`, for the results that `by_group` gives the `expected` values of."""
    for name, wide in expected.items():
        dtype = np.dtype(_ORACLES[name].dtype or np.zeros(0, array.dtype).sum().dtype)
        _check_form(result[name], wide.shape, dtype)
        relative = absolute = 0.0
        if _ORACLES[name].rounded and dtype.kind == "f":
            relative = 2 * float(np.finfo(dtype).eps)
            terms = array.size / wide.size if name == "sum" else 1
            absolute = _ACCUMULATION_ERROR * FLOAT_AMPLITUDE * terms
        _check_values(result[name], wide.reshape(-1), xp, relative, absolute)


def check_close(result: Any, exact: Any, tolerance: float = ONE_ULP) -> None:
    """Raise `WrongValueError` unless a host array, or each in a dict, is near `exact`.

    It must be float32, unless `exact` counts something.
    """
    if isinstance(exact, dict):
        for name, value in exact.items():
            try:
                check_close(result[name], value, tolerance)
            except WrongValueError as error:
                raise WrongValueError(f"{name}: {error}") from None
        return
    _check_form(result, exact.shape, exact.dtype if exact.dtype.kind == "i" else np.dtype("f4"))
    error_size = np.abs(result - exact)
    if not np.all(error_size <= tolerance * exact):
        worst = np.max(error_size / exact)
        raise WrongValueError(f"a value is wrong by up to {worst:.2g} of itself")


def _check_form(result: Any, shape: tuple[int, ...], dtype: np.dtype) -> None:
    if (result.shape, result.dtype) != (shape, dtype):
        raise WrongValueError(f"got {result.dtype} {result.shape}, expected {dtype} {shape}")


def _check_values(
    result: Any, expected: Any, xp: ModuleType, relative: float, absolute: float
) -> None:
    """`expected` is flat and wide. With no tolerance, the values must be equal."""
    actual = _widen(xp.asarray(result))
    if relative or absolute:
        close = abs(actual - expected) <= abs(expected) * relative + absolute
    else:
        close = actual == expected
    if actual.dtype.kind == "f":  # A constant has no skewness, and an empty group no maximum.
        close |= xp.isnan(actual) & xp.isnan(expected)
    close = close if xp is np else close.get()
    if not close.all():
        first = int(close.argmin())
        raise WrongValueError(
            f"{close.size - np.count_nonzero(close)} of {close.size} values are wrong; "
            f"number {first} is {actual[first].item()!r}, expected {expected[first].item()!r}"
        )


def _widen(array: Any) -> Any:
    """A flat copy in C order, with each complex number as two floats."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128, order="C").reshape(-1).view(np.float64)
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, order="C").reshape(-1)
