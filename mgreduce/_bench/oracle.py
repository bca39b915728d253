"""Checks results: against closed forms, or against pairwise steps on the array's own device."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from mgreduce._bench.machine import module_of

Axes = tuple[int, ...] | None

FOUR_STATISTICS = ("min", "max", "mean", "std")
FIVE_QUANTILES = "five quantiles"
QUANTILES: dict[str, Any] = {"median": 0.5, FIVE_QUANTILES: (0.05, 0.25, 0.5, 0.75, 0.95)}
ONE_ULP = float(np.finfo(np.float32).eps)
PEER_TOLERANCE = 1e-3  # The peers accumulate in float32.
# Random floats lie within ± this, so that float16 sums of a billion stay finite and checkable.
FLOAT_AMPLITUDE = 2.0**-8

# The promised accuracy of float64 accumulation, as a share of the sum of magnitudes.
ACCUMULATION_ERROR = 1e-14
# The promised accuracy of moments: for results narrower than float64, float64, and 64-bit integers.
_NARROW_MOMENT_ERROR, _MOMENT_ERROR, _LONG_MOMENT_ERROR = 1e-8, 1e-13, 1e-11
# What each factor may add to a product's error, in the value under test and the oracle together.
_FACTOR_ERROR = 2.0**-50
# For each statistic that NumPy lacks, a NumPy function whose result has the same dtype.
_DTYPE_AS = {"rms": "var", "skew": "var", "kurtosis": "var", "count": "argmax"}


class WrongValueError(Exception):
    """A result disagrees with the oracle."""


class _Matrix:
    """The array widened, with a row for each reduced position and a column for each result."""

    def __init__(self, array: Any, axes: Axes, skips_nan: bool = False) -> None:
        reduced = range(array.ndim) if axes is None else axes
        kept = [axis for axis in range(array.ndim) if axis not in reduced]
        self.xp, self.dtype = module_of(array), array.dtype
        self.result_shape = tuple(array.shape[axis] for axis in kept)
        self.length = math.prod(array.shape[axis] for axis in reduced)
        self.values = _widen(array.transpose([*reduced, *kept])).reshape(self.length, -1)
        self.is_exact = array.dtype.kind in "biu"
        self.valid = self.values == self.values if skips_nan and not self.is_exact else None

    def fold(self, combine: str, values: Any) -> Any:
        """Reduces the rows pairwise, with the ufunc of that name.

        The libraries' own sums add long runs in order, which is less accurate than the value
        under test, and CuPy's take seconds to compile for each dtype.
        """
        ufunc = getattr(self.xp, combine)
        while (length := len(values)) > 1:
            half = length // 2
            folded = ufunc(values[:half], values[half : 2 * half])
            if length % 2:
                folded[:1] = ufunc(folded[:1], values[-1:])
            values = folded
        return values.reshape(-1)

    def total(self, values: Any, combine: str = "add", identity: float = 0.0) -> Any:
        counted = values if self.valid is None else self.xp.where(self.valid, values, identity)
        return self.fold(combine, counted)

    def count(self, flags: Any) -> Any:
        return self.fold("add", flags.astype(np.float64))

    def mean(self, values: Any) -> Any:
        count = self.length if self.valid is None else self.count(self.valid)
        floats = values if values.dtype.kind in "fc" else values.astype(np.float64)
        return self.total(floats) / count

    def mean_square(self, values: Any) -> Any:
        if values.dtype.kind == "c":
            return self.mean_square(values.real) + self.mean_square(values.imag)
        return self.mean(self.xp.square(values.astype(np.float64, copy=False)))

    @cached_property
    def deviations(self) -> Any:
        # Close values differ exactly from the least of them, and not from their rounded mean.
        shifted = self.values - self.extreme("min")
        if self.is_exact:
            shifted = shifted.view(np.uint64).astype(np.float64)
        shifted -= self.mean(shifted)
        return shifted

    def standard_moment(self, power: int) -> Any:
        powers = self.deviations * self.deviations
        powers *= self.deviations if power == 3 else powers
        return self.mean(powers) / self.mean_square(self.deviations) ** (power / 2)

    def extreme(self, end: str) -> Any:
        """The "min" or the "max". Complex numbers go by their real parts first."""
        if self.dtype.kind != "c":
            return self.fold(f"{end}imum" if self.valid is None else f"f{end}", self.values)
        real = self.fold(f"f{end}", self.values.real)
        tied = self.xp.where(self.values.real == real, self.values.imag, np.nan)
        return real + 1j * self.fold(f"f{end}", tied)

    def first(self, end: str) -> Any:
        rows = self.xp.arange(self.length, dtype=np.float64)[:, None]
        positions = self.xp.where(self.values == self.extreme(end), rows, float(self.length))
        return self.fold("minimum", positions)

    def peak_to_peak(self) -> Any:
        difference = self.extreme("max") - self.extreme("min")
        return _widen(difference.astype(self.dtype)) if self.is_exact else difference

    def errors(self, name: str) -> tuple[float, Any]:
        """The relative and the absolute error that a statistic may have before it is rounded."""
        if self.is_exact:
            each_term = ACCUMULATION_ERROR * 256.0**self.dtype.itemsize
            moment = _LONG_MOMENT_ERROR if self.dtype.itemsize == 8 else _MOMENT_ERROR
        else:
            each_term = ACCUMULATION_ERROR * FLOAT_AMPLITUDE
            moment = _MOMENT_ERROR if np.finfo(self.dtype).bits == 64 else _NARROW_MOMENT_ERROR
        if name in ("skew", "kurtosis", "corr"):
            return 0.0, moment * (1 if name == "corr" else self.standard_moment(4))
        if name in ("sum", "mean", "average"):
            return 0.0, each_term * (self.length if name == "sum" else 1)
        return {"prod": _FACTOR_ERROR * self.length, "ptp": 0.0}.get(name, moment), 0.0


_ORACLES: dict[str, Callable[[_Matrix], Any]] = {
    "sum": lambda s: s.total(s.values),
    "prod": lambda s: s.total(s.values, "multiply", 1.0),
    "mean": lambda s: s.mean(s.values),
    "average": lambda s: s.mean(s.values),
    "var": lambda s: s.mean_square(s.deviations),
    "std": lambda s: s.xp.sqrt(s.mean_square(s.deviations)),
    "rms": lambda s: s.xp.sqrt(s.mean_square(s.values)),
    "skew": lambda s: s.standard_moment(3),
    "kurtosis": lambda s: s.standard_moment(4) - 3,
    "min": lambda s: s.extreme("min"),
    "max": lambda s: s.extreme("max"),
    "ptp": _Matrix.peak_to_peak,
    "argmin": lambda s: s.first("min"),
    "argmax": lambda s: s.first("max"),
    "any": lambda s: s.count(s.values != 0) > 0,
    "all": lambda s: s.count(s.values == 0) == 0,
    "count": lambda s: s.count(s.values == s.values),
    "count_nonzero": lambda s: s.count(s.values != 0),
}


def can_check(name: str) -> bool:
    """Whether the benchmarks can check this statistic. They time no other."""
    return name.removeprefix("nan") in _ORACLES


def check_statistic(name: str, result: Any, array: Any, axes: Axes) -> None:
    """Raises `WrongValueError` unless `result` is that statistic of `array`, from `build_array`.

    The data may hold NaN only if the statistic skips it. For "corr", `array` is a pair.
    """
    plain_name = name.removeprefix("nan")
    if plain_name in QUANTILES:
        return _check_quantiles(QUANTILES[plain_name], result, array, axes)
    if name == "corr":
        a, b = (_Matrix(values, axes) for values in array)
        variances = a.mean_square(a.deviations) * b.mean_square(b.deviations)
        expected = (a.mean(a.deviations * b.deviations) / variances**0.5).reshape(a.result_shape)
        return check_rounded(name, result, expected, a.dtype, *a.errors(name))
    slices, dtype = _Matrix(array, axes, name != plain_name), result_dtype(plain_name, array.dtype)
    with np.errstate(all="ignore"):  # A constant has no skewness, and a slice of NaN no mean.
        errors = slices.errors(plain_name)
        expected = _ORACLES[plain_name](slices).reshape(slices.result_shape)
        del slices  # It holds many times the array's bytes.
        return check_rounded(plain_name, result, expected, dtype, *errors)


def result_dtype(name: str, dtype: np.dtype) -> np.dtype:
    return getattr(np, _DTYPE_AS.get(name, name))(np.ones((1, 1), dtype), axis=0).dtype


def check_rounded(
    name: str, result: Any, expected: Any, dtype: np.dtype, relative: float, absolute: Any
) -> None:
    """Checks a statistic that may have these errors before it is rounded to `dtype`."""
    if dtype.kind not in "fc" or name in ("min", "max"):
        return _check_values(result, expected, dtype, 0, 0)
    # One epsilon is promised. Beyond a sum, the result's own rounding comes on top.
    relative += float(np.finfo(dtype).eps) * (1 if name == "sum" else 2)
    absolute += float(np.finfo(dtype).smallest_subnormal)
    return _check_values(result, expected, dtype, relative, absolute)


def _check_quantiles(q: Any, result: Any, array: Any, axes: Axes) -> None:
    """Checks quantiles over all axes or one, by a full sort. Floats must be of about unit size."""
    xp, sample, parts = module_of(array), np.ones(1, array.dtype), []
    ordered = xp.sort(array.reshape(-1) if axes is None else xp.moveaxis(array, axes[0], -1))
    for rank in (np.ravel(q) * (ordered.shape[-1] - 1)).tolist():
        neighbours = math.floor(rank), math.ceil(rank)
        low, high = (ordered[..., index].astype(np.float64).reshape(-1) for index in neighbours)
        parts.append(low + (high - low) * (rank % 1))
    expected = xp.concatenate(parts).reshape(np.shape(q) + ordered.shape[:-1])
    relative = float(np.finfo(np.median(sample).dtype).eps)
    _check_values(result, expected, np.quantile(sample, q).dtype, relative, ACCUMULATION_ERROR)


def check_close(result: Any, exact: Any, tolerance: float = ONE_ULP) -> None:
    """Raises `WrongValueError` unless a host array, or each in a dict, is near `exact`.

    It must be float32, unless `exact` counts something.
    """
    if not isinstance(exact, dict):
        dtype = exact.dtype if exact.dtype.kind == "i" else np.dtype(np.float32)
        return _check_values(result, np.asarray(exact), dtype, tolerance, 0)
    for name, value in exact.items():
        try:
            check_close(result[name], value, tolerance)
        except WrongValueError as error:
            raise WrongValueError(f"{name}: {error}") from None


def check_parts(parts: list[Any], exact: list[Any], tolerance: float) -> None:
    """Checks host arrays of any dtype. The `tolerance` is a share of each one's largest value."""
    for part, wide in zip(map(np.asarray, parts), map(np.asarray, exact), strict=True):
        _check_values(part, wide, part.dtype, ONE_ULP, tolerance * np.nanmax(abs(wide)))


def _check_values(result: Any, wide: Any, dtype: np.dtype, relative: float, absolute: Any) -> None:
    """Compares a result with the exact values `wide`. With no `relative`, they must be equal."""
    if (result.shape, result.dtype) != (wide.shape, dtype):
        raise WrongValueError(f"got {result.dtype} {result.shape}, expected {dtype} {wide.shape}")
    xp = module_of(wide)
    actual, expected = _widen(xp.asarray(result)), wide.reshape(-1)
    close = actual == expected
    if relative:
        close |= abs(actual - expected) <= abs(expected) * relative + absolute
    if dtype.kind in "fc":  # A constant has no skewness, and an empty group no maximum.
        close |= xp.isnan(actual) & xp.isnan(expected)
    if dtype.kind == "f":
        largest = float(np.finfo(dtype).max) * (1 - relative)
        close |= (actual == np.inf) & (expected > largest)
        close |= (actual == -np.inf) & (expected < -largest)
    close = close if xp is np else close.get()
    if not close.all():
        first = int(close.argmin())
        raise WrongValueError(
            f"{close.size - np.count_nonzero(close)} of {close.size} values are wrong; "
            f"number {first} is {actual[first].item()!r}, expected {expected[first].item()!r}"
        )


def _widen(array: Any) -> Any:
    """The values flat, in C order, in the widest dtype of their kind."""
    wide = {"c": np.complex128, "f": np.float64, "u": np.uint64}.get(array.dtype.kind, np.int64)
    # In two steps, CuPy compiles a cast for each dtype, and not for each dtype and layout.
    return array.ravel().astype(wide, copy=False)
