"""Formulas turn finished states into results. Their C++ versions are in formulas.cuh.

Numbers that may be NaN or -0 are held as bytes, so that equal formulas compare equal.
"""

import struct
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from toolz import partition

from mgreduce._accumulators.binned import BinnedSum, ComplexBinnedSum
from mgreduce._accumulators.binned_products import centred_products, mean_of
from mgreduce._accumulators.comoments import CoMoments
from mgreduce._accumulators.deviations import usable_variance
from mgreduce._accumulators.higher_moments import HigherMoments
from mgreduce._core.dtypes import complex_of, convert, cuda_type, widest
from mgreduce._core.twins import Accumulator, Finished, Formula, Slab

# As in formulas.cuh. Where a sum of squares overflows, values below HUGE add nothing to it. Where
# it is below TINY, some squares may have lost bits, and none overflows if multiplied by SCALE².
SCALE, HUGE, TINY = 2.0**600, 2.0**400, 2.0**-900
LINE_PARTS = "slope", "intercept", "rvalue", "stderr"


@dataclass(frozen=True)
class Seeded(Formula):
    """A state's value, after merging it with `seed`, the state of one initial value."""

    accumulator: Accumulator
    seed: bytes

    @classmethod
    def by(cls, accumulator: Accumulator, initial: np.ndarray) -> Self:
        with np.errstate(all="ignore"):
            fields = accumulator.reduce(Slab(initial.reshape(1, 1)))
        return cls(accumulator, b"".join(field.tobytes() for field in fields))

    @property
    def cuda_type(self) -> str:
        return f"Seeded<{self.accumulator.cuda_type}>"

    @property
    def parameters(self) -> bytes:
        return self.seed

    def apply(self, *states: Finished) -> np.ndarray:
        seed = np.frombuffer(self.seed, self.accumulator.state)
        fields = tuple(seed[name] for name in seed.dtype.names or ())
        return self.accumulator.value(self.accumulator.merge(states[0].fields, fields))


@dataclass(frozen=True)
class Filled(Formula):
    """Gives `fill` where the first state counts below `least`, or else `inner` of the others."""

    least: int
    dtype: np.dtype  # of 8 or 16 bytes
    fill: bytes
    inner: Formula
    narrow: np.dtype  # what the inner value is rounded or wrapped to first

    @classmethod
    def below(
        cls, least: int, fill: np.ndarray, inner: Formula, narrow: np.dtype | None = None
    ) -> Self:
        return cls(
            least, fill.dtype, fill.tobytes(), inner, fill.dtype if narrow is None else narrow
        )

    @property
    def cuda_type(self) -> str:
        return f"Filled<{cuda_type(self.dtype)}, {self.inner.cuda_type}, {cuda_type(self.narrow)}>"

    @property
    def parameters(self) -> bytes:
        return struct.pack("=q", self.least) + self.fill + self.inner.parameters

    def apply(self, *states: Finished) -> np.ndarray:
        values = convert(convert(self.inner.apply(*states[1:]), self.narrow), self.dtype)
        fill = np.frombuffer(self.fill, self.dtype)
        return np.where(states[0].value() < self.least, fill, values)


@dataclass(frozen=True)
class Ratio(Formula):
    def apply(self, *states: Finished) -> np.ndarray:
        above, below = (_widen(state.value()) for state in states)
        if above.dtype.kind != "c":
            return above / np.where(below == 0, np.nan, below)
        # These are the kernels' steps. NumPy's own complex division rounds differently.
        size = np.maximum(abs(below.real), abs(below.imag))
        real, imag = below.real / size, -below.imag / size
        divisor = (real * real + imag * imag) * size
        parts = above.real * real - above.imag * imag, above.real * imag + above.imag * real
        return complex_of(*(part / divisor for part in parts))


@dataclass(frozen=True)
class BinnedMean(Formula):
    def apply(self, *states: Finished) -> np.ndarray:
        (accumulator, fields), counted = states
        assert isinstance(accumulator, BinnedSum | ComplexBinnedSum)
        return accumulator.over(fields, counted.value())


@dataclass(frozen=True)
class Variance(Formula):
    ddof: float
    nan_without_freedom: bool  # as in np.nanvar, where np.var divides by zero

    @property
    def parameters(self) -> bytes:
        return struct.pack("=2d", self.ddof, self._fallback)

    @property
    def _fallback(self) -> float:
        return np.nan if self.nan_without_freedom else 0.0

    def apply(self, *states: Finished) -> np.ndarray:
        # A lone state is one of moments, whose first field is the total weight.
        total = states[1].value() if len(states) > 1 else states[0].fields[0]
        return self.divide(states[0].value(), total)

    def divide(self, squares: np.ndarray, total: np.ndarray) -> np.ndarray:
        return squares / np.where(total <= self.ddof, self._fallback, total - self.ddof)


@dataclass(frozen=True)
class BinnedVariance(Variance):
    """Takes the total, and the sums of x, y and x * y for each part of a complex number."""

    def apply(self, *states: Finished) -> np.ndarray:
        total, *sums = states
        parts = [centred_products(total, *three) for three in partition(3, sums)]
        return self.divide(reduce(np.add, parts), total.value())


@dataclass(frozen=True)
class _Wrapper(Formula):
    inner: Formula

    @property
    def cuda_type(self) -> str:
        return f"{type(self).__name__}<{self.inner.cuda_type}>"

    @property
    def parameters(self) -> bytes:
        return self.inner.parameters


@dataclass(frozen=True)
class BinnedCoMoments(_Wrapper):
    """Gives a formula the `CoMoments` of a pair, from its reproducible sums."""

    def apply(self, *states: Finished) -> np.ndarray:
        total, x, y, xx, yy, xy = states
        weight = total.value().astype(np.float64)
        means = mean_of(total, x), np.zeros_like(weight), mean_of(total, y), np.zeros_like(weight)
        sums = [centred_products(total, *three) for three in ((x, x, xx), (y, y, yy), (x, y, xy))]
        return self.inner.apply(Finished(CoMoments(precise=False), (weight, *means, *sums)))


@dataclass(frozen=True)
class Correlation(Formula):
    def apply(self, *states: Finished) -> np.ndarray:
        [(accumulator, fields)] = states
        assert isinstance(accumulator, CoMoments)
        return accumulator.correlation(fields)


@dataclass(frozen=True)
class Line(Formula):
    """One of `LINE_PARTS`, for the least-squares line of a pair's second values on its first."""

    part: int

    @property
    def cuda_type(self) -> str:
        return f"Line<{self.part}>"

    def apply(self, *states: Finished) -> np.ndarray:
        [(moments, fields)] = states
        assert isinstance(moments, CoMoments)
        weight, x_pivot, x_offset, y_pivot, y_offset = fields[:5]
        (xx, yy), xy = moments.squares(fields), moments.value(fields)
        covariance, x_variance = xy / weight, usable_variance(xx, weight)
        slope = covariance / x_variance
        match LINE_PARTS[self.part]:
            case "slope":
                return slope
            case "intercept":
                return (y_pivot - slope * x_pivot) + (y_offset - slope * x_offset)
            case "rvalue":
                return moments.correlation(fields)
        y_variance = np.where((yy == 0) & (xy == 0), 0, usable_variance(yy, weight))
        unexplained = np.maximum(y_variance - slope * covariance, 0)
        freedom = np.where(weight > 2, weight - 2, np.nan)
        return np.sqrt(unexplained) / np.sqrt(x_variance) / np.sqrt(freedom)


@dataclass(frozen=True)
class Skewness(Formula):
    bias: bool

    @property
    def parameters(self) -> bytes:
        return struct.pack("=q", self.bias)

    def apply(self, *states: Finished) -> np.ndarray:
        [(accumulator, fields)] = states
        assert isinstance(accumulator, HigherMoments)
        n, biased = fields[0], accumulator.skewness(fields)
        if self.bias:
            return biased
        return np.where(n <= 2, biased, biased * (np.sqrt(n * (n - 1)) / (n - 2)))


@dataclass(frozen=True)
class Kurtosis(Formula):
    bias: bool
    fisher: bool

    @property
    def parameters(self) -> bytes:
        return struct.pack("=2q", self.bias, self.fisher)

    def apply(self, *states: Finished) -> np.ndarray:
        n, excess = states[0].fields[0], states[0].value() - 3
        if not self.bias:
            unbiased = ((n + 1) * excess + 6) / (n - 2) * ((n - 1) / (n - 3))
            excess = np.where(n <= 3, excess, unbiased)
        return excess if self.fisher else excess + 3


@dataclass(frozen=True)
class Root(_Wrapper):
    def apply(self, *states: Finished) -> np.ndarray:
        return np.sqrt(self.inner.apply(*states))


@dataclass(frozen=True)
class ScaledRoot(Formula):
    """The root of a sum of squares, from three sums: unscaled, scaled down and scaled up."""

    def apply(self, *states: Finished) -> np.ndarray:
        plain, shrunk, grown = (state.value() for state in states)
        roots = np.sqrt(shrunk) * SCALE, np.sqrt(grown) / SCALE
        return np.select([plain == np.inf, plain < TINY], roots, np.sqrt(plain))


@dataclass(frozen=True)
class PowerNorm(Formula):
    """A norm, from the sum of (magnitude / extreme magnitude) ** order, and from that extreme."""

    order: float

    @property
    def parameters(self) -> bytes:
        return struct.pack("=d", self.order)

    def apply(self, *states: Finished) -> np.ndarray:
        powers, extreme = (state.value() for state in states)
        root, is_ordinary = powers ** (1 / self.order), (extreme > 0) & (extreme < np.inf)
        return np.select([powers == 0, is_ordinary], [root, extreme * root], extreme)


@dataclass(frozen=True)
class Difference(Formula):
    def apply(self, *states: Finished) -> np.ndarray:
        high, low = (state.value() for state in states)
        return _widen(high) - _widen(low) if high.dtype.kind in "fc" else high - low


@dataclass(frozen=True)
class Between(Formula):
    """Whether a state's value is real and lies from `low` to `high`."""

    low: float
    high: float

    @property
    def parameters(self) -> bytes:
        return struct.pack("=2d", self.low, self.high)

    def apply(self, *states: Finished) -> np.ndarray:
        z = _widen(states[0].value())
        return (z.imag == 0) & (self.low <= z.real) & (z.real <= self.high)


def _widen(values: np.ndarray) -> np.ndarray:
    return values.astype(widest(values.dtype), copy=False)
