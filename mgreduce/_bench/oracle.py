"""Checks results: against closed forms, or against pairwise steps on the array's own device."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from mgreduce._bench.arrays import FLOAT_AMPLITUDE
from mgreduce._bench.machine import module_of

Axes = tuple[int, ...] | None

FOUR_STATISTICS = ("min", "max", "mean", "std")
ONE_ULP = float(np.finfo(np.float32).eps)
PEER_TOLERANCE = 1e-3  # The peers accumulate in float32.

# The promised accuracy of float64 accumulation, as a share of the sum of magnitudes.
_ACCUMULATION_ERROR = 1e-14
# The same for moments: for a narrower result than float64, for float64, and for 64-bit integers.
_NARROW_MOMENT_ERROR, _MOMENT_ERROR, _LONG_MOMENT_ERROR = 1e-8, 1e-13, 1e-11
# What each factor may add to a product's error, in the value under test and the oracle together.
_FACTOR_ERROR = 2.0**-50


class WrongValueError(Exception):
    """A result disagrees with the oracle."""


class _Slices:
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
        """Reduce the rows pairwise, with the ufunc of that name.

        The libraries' own sums add long runs in order, which is less accurate than the value
        under test, and CuPy's take seconds to compile for each dtype.
        """
        ufunc = getattr(self.xp, combine)
        while (length := len(values)) > 1:
            half = length // 2
            folded = ufunc(values[:half], values[half : 2 * half])
            if length % 2:
                first = folded[:1]
                ufunc(first, values[-1:], out=first)
            values = folded
        return values.reshape(-1)

    def total(self, values: Any, combine: str = "add", identity: float = 0.0) -> Any:
        kept = values if self.valid is None else self.xp.where(self.valid, values, identity)
        return self.fold(combine, kept)

    def count(self, flags: Any) -> Any:
        return self.fold("add", flags.astype(np.float64))

    def mean(self, values: Any) -> Any:
        return self.total(values) / (self.length if self.valid is None else self.count(self.valid))

    def floats(self) -> Any:
        return self.values.astype(np.float64) if self.is_exact else self.values

    def mean_square(self, values: Any) -> Any:
        if values.dtype.kind == "c":
            return self.mean_square(values.real) + self.mean_square(values.imag)
        return self.mean(values * values)

    @cached_property
    def deviations(self) -> Any:
        # Close values differ exactly from the least of them, and not from their rounded mean.
        shifted = self.values - self.extreme("min")
        if self.is_exact:
            shifted = shifted.view(np.uint64).astype(np.float64)
        shifted -= self.mean(shifted)
        return shifted

    @cached_property
    def variance(self) -> Any:
        return self.mean_square(self.deviations)

    def standard_moment(self, power: int) -> Any:
        powers = self.deviations * self.deviations
        powers *= self.deviations if power == 3 else powers
        return self.mean(powers) / self.variance ** (power / 2)

    def extreme(self, end: str) -> Any:
        """The "min" or the "max". Complex numbers go by their real parts first."""
        if self.dtype.kind != "c":
            return self.fold(f"{end}imum" if self.valid is None else f"f{end}", self.values)
        real = self.fold(f"f{end}", self.values.real)
        tied = self.xp.where(self.values.real == real, self.values.imag, np.nan)
        return real + 1j * self.fold(f"f{end}", tied)

    def first(self, end: str) -> Any:
        rows = self.xp.arange(self.length, dtype=np.float64)[:, None]
        found = self.xp.where(self.values == self.extreme(end), rows, float(self.length))
        return self.fold("minimum", found)

    def peak_to_peak(self) -> Any:
        difference = self.extreme("max") - self.extreme("min")
        return _widen(difference.astype(self.dtype)) if self.is_exact else difference

    @property
    def cancellation(self) -> float:
        """The error that each term may leave in a sum."""
        amplitude = 256.0**self.dtype.itemsize if self.is_exact else FLOAT_AMPLITUDE
        return _ACCUMULATION_ERROR * amplitude

    @property
    def moment_error(self) -> float:
        if self.is_exact:
            return _LONG_MOMENT_ERROR if self.dtype.itemsize == 8 else _MOMENT_ERROR
        return _MOMENT_ERROR if np.finfo(self.dtype).bits == 64 else _NARROW_MOMENT_ERROR


class _Oracle(NamedTuple):
    expected: Callable[[_Slices], Any]
    dtype_of: str  # The NumPy function whose result has the same dtype.
    # The relative and the absolute error of a float before it is rounded. None if it is exact.
    errors: Callable[[_Slices], tuple[float, Any]] | None = None


def _of_moment(slices: _Slices) -> tuple[float, float]:
    return slices.moment_error, 0.0


def _of_standard_moment(slices: _Slices) -> tuple[float, Any]:
    return 0.0, slices.moment_error * slices.standard_moment(4)


_MEAN = _Oracle(lambda s: s.mean(s.floats()), "mean", lambda s: (0.0, s.cancellation))
_ORACLES = {
    "sum": _Oracle(lambda s: s.total(s.values), "sum", lambda s: (0.0, s.cancellation * s.length)),
    "prod": _Oracle(
        lambda s: s.total(s.values, "multiply", 1.0),
        "prod",
        lambda s: (_FACTOR_ERROR * s.length, 0.0),
    ),
    "mean": _MEAN,
    "average": _MEAN,
    "var": _Oracle(lambda s: s.variance, "var", _of_moment),
    "std": _Oracle(lambda s: s.xp.sqrt(s.variance), "var", _of_moment),
    "rms": _Oracle(lambda s: s.xp.sqrt(s.mean_square(s.floats())), "var", _of_moment),
    "skew": _Oracle(lambda s: s.standard_moment(3), "var", _of_standard_moment),
    "kurtosis": _Oracle(lambda s: s.standard_moment(4) - 3, "var", _of_standard_moment),
    "min": _Oracle(lambda s: s.extreme("min"), "min"),
    "max": _Oracle(lambda s: s.extreme("max"), "max"),
    "ptp": _Oracle(_Slices.peak_to_peak, "ptp", lambda _: (0.0, 0.0)),
    "argmin": _Oracle(lambda s: s.first("min"), "argmin"),
    "argmax": _Oracle(lambda s: s.first("max"), "argmax"),
    "any": _Oracle(lambda s: s.count(s.values != 0) > 0, "any"),
    "all": _Oracle(lambda s: s.count(s.values == 0) == 0, "all"),
    "count": _Oracle(lambda s: s.count(s.values == s.values), "argmax"),
    "count_nonzero": _Oracle(lambda s: s.count(s.values != 0), "argmax"),
}


def plain_axis(axes: Axes) -> int | Axes:
    """One axis as a number, since the peers' argmax takes no tuple."""
    return axes[0] if axes and len(axes) == 1 else axes


def check_statistic(name: str, result: Any, array: Any, axes: Axes) -> None:
    """Raise `WrongValueError` unless `result` is that statistic of `array`, from `build_array`.

    The data may hold NaN only if the statistic skips it.
    """
    plain_name = name.removeprefix("nan")
    oracle, slices = _ORACLES[plain_name], _Slices(array, axes, skips_nan=name != plain_name)
    dtype = getattr(np, oracle.dtype_of)(np.ones(1, array.dtype)).dtype
    _check_form(result, slices.result_shape, dtype)
    relative = absolute = 0.0
    with np.errstate(all="ignore"):  # A constant has no skewness, and a slice of NaN no mean.
        if oracle.errors and dtype.kind in "fc":
            (relative, absolute), precision = oracle.errors(slices), np.finfo(dtype)
            # One epsilon is promised. Beyond a sum, the result's own rounding comes on top.
            relative += float(precision.eps) * (1 if plain_name == "sum" else 2)
            absolute += float(precision.smallest_subnormal)
        expected = oracle.expected(slices)
        del slices  # It holds many times the array's bytes.
        _check_values(result, expected, relative, absolute)


def check_correlation(result: Any, pair: list[Any], axes: Axes) -> None:
    a, b = (_Slices(array, axes) for array in pair)
    _check_form(result, a.result_shape, pair[0].dtype)
    expected = a.mean(a.deviations * b.deviations) / a.xp.sqrt(a.variance * b.variance)
    _check_values(result, expected, 2 * float(np.finfo(result.dtype).eps), a.moment_error)


def check_quantiles(q: Any, result: Any, array: Any, axes: Axes) -> None:
    """Checks quantiles over all axes or one, by a full sort. Floats must be of about unit size."""
    xp = module_of(array)
    ordered = xp.sort(array.reshape(-1) if axes is None else xp.moveaxis(array, axes[0], -1))
    sample, parts = np.ones(1, array.dtype), []
    _check_form(result, np.shape(q) + ordered.shape[:-1], np.quantile(sample, q).dtype)
    for rank in (np.ravel(q) * (ordered.shape[-1] - 1)).tolist():
        neighbours = math.floor(rank), math.ceil(rank)
        low, high = (ordered[..., index].astype(np.float64).reshape(-1) for index in neighbours)
        parts.append(low + (high - low) * (rank % 1))
    relative = float(np.finfo(np.median(sample).dtype).eps)
    _check_values(result, xp.concatenate(parts), relative, _ACCUMULATION_ERROR)


def check_groups(result: Any, expected: dict[str, Any], array: Any) -> None:
    """Checks statistics by group of `array` against wide `expected` values, both given by name."""
    for name, wide in expected.items():
        dtype = getattr(np, _ORACLES[name].dtype_of)(np.ones(1, array.dtype)).dtype
        _check_form(result[name], wide.shape, dtype)
        relative = absolute = 0.0
        if _ORACLES[name].errors and dtype.kind == "f":
            relative = 2 * float(np.finfo(dtype).eps)
            terms = array.size / wide.size if name == "sum" else 1
            absolute = _ACCUMULATION_ERROR * FLOAT_AMPLITUDE * terms
        _check_values(result[name], wide.reshape(-1), relative, absolute)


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


def _check_values(result: Any, expected: Any, relative: float, absolute: Any) -> None:
    """`expected` is flat and wide. With no `relative` tolerance, the values must be equal."""
    xp = module_of(expected)
    actual = _widen(xp.asarray(result))
    close = actual == expected
    if relative:
        close |= abs(actual - expected) <= abs(expected) * relative + absolute
    if actual.dtype.kind in "fc":  # A constant has no skewness, and an empty group no maximum.
        close |= xp.isnan(actual) & xp.isnan(expected)
    if actual.dtype.kind == "f":
        largest = float(np.finfo(result.dtype).max) * (1 - relative)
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
