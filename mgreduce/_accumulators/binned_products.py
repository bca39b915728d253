"""Reproducible moments from one read. binned_products.cuh explains the method.

Every step here fixes the bits of users' results for good.
"""

from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.binned import BITS, MOST_ELEMENTS, BinnedSum
from mgreduce._core.twins import Accumulator, Fields, Finished, Slab

# The exponents of the lowest units for one float64, and for a product of three. Both are multiples
# of BITS, so that the bins of products of sums line up.
BASE_OF_ONE, BASE_OF_THREE = -1078, -3234
# An exact product has up to 16 parts, each of which adds digits of its own to the limbs.
MOST_PRODUCTS = MOST_ELEMENTS // 16
_EXPONENT_OF_ZERO, _NAN_FLAGS = -(1 << 13), 3


class _Expansion(NamedTuple):
    parts: list[np.ndarray]
    exponent: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray) -> "_Expansion":
        rounded = values.astype(np.float64, copy=False)
        exponent, parts = np.maximum(np.frexp(rounded)[1], -1021), [rounded]
        if values.dtype.kind in "iu" and values.itemsize == 8:
            low = np.fmod(values, 2048)
            parts = [(values - low).astype(np.float64), low.astype(np.float64)]
        parts = [np.ldexp(part, -exponent) for part in parts]
        return cls(parts, np.where(rounded == 0, _EXPONENT_OF_ZERO, exponent))

    def times(self, other: "_Expansion") -> "_Expansion":
        pairs = product(self.parts, other.parts)
        parts = [part for a, b in pairs for part in _exact_product(a, b)]
        return _Expansion(parts, self.exponent + other.exponent)


def _exact_product(a: np.ndarray, b: np.ndarray) -> Fields:
    """The rounded product and what it lost, by Dekker's method, since NumPy has no fma."""
    (a_high, a_low), (b_high, b_low), rounded = _halves(a), _halves(b), a * b
    return rounded, a_high * b_high - rounded + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(values: np.ndarray) -> Fields:
    grown = values * (2.0**27 + 1)
    high = grown - (grown - values)
    return high, values - high


@dataclass(frozen=True)
class BinnedProducts(Accumulator):
    sum: BinnedSum
    paired: bool
    header = "binned_products.cuh"

    @property
    def state(self) -> np.dtype:
        return self.sum.state

    def reduce(self, slab: Slab) -> Fields:
        given = slab.values, slab.partners if self.paired else None, slab.weights
        factors = [factor for factor in given if factor is not None]
        if slab.valid is not None:
            factors = [np.where(slab.valid, factor, 0) for factor in factors]
        is_finite = np.all([np.isfinite(factor).all(axis=0) for factor in factors], axis=0)
        if not is_finite.all():
            factors = [np.where(is_finite, factor, 0) for factor in factors]
        exact, *others = map(_Expansion.of, factors)
        for other in others:
            exact = exact.times(other)
        lowest = self.sum.lowest_for(exact.exponent.max(axis=0))
        shift = np.maximum(exact.exponent - self.sum.top_exponent(lowest), -400)
        scale = np.ldexp(1.0, shift)
        limbs = np.sum([self.sum.digit_sums(part * scale) for part in exact.parts], axis=0)
        return *limbs, lowest, np.where(is_finite, 0, _NAN_FLAGS).astype(np.uint32)

    def merge(self, left: Fields, right: Fields) -> Fields:
        return self.sum.merge(left, right)

    def value(self, state: Fields) -> np.ndarray:
        return self.sum.value(state)


class _Sum(NamedTuple):
    """Finished binned sums, as numbers to calculate with."""

    form: BinnedSum
    fields: Fields

    @classmethod
    def of(cls, state: Finished, limbs: int = 0) -> "_Sum":
        """Wraps a finished sum, or turns a count into a sum with so many `limbs`."""
        accumulator, fields = state
        if isinstance(accumulator, BinnedProducts):
            accumulator = accumulator.sum
        if isinstance(accumulator, BinnedSum):
            return cls(accumulator, fields)
        zeros = [np.zeros_like(fields[0])] * (limbs + 1)
        return cls(BinnedSum(limbs, -BITS * (limbs - 1)), (fields[0], *zeros))

    def times(self, other: "_Sum") -> "_Sum":
        left, right = self.form.digits(self.fields), other.form.digits(other.fields)
        form = BinnedSum(len(left) + len(right) - 1, 2 * BASE_OF_THREE)
        limbs = [np.zeros_like(left[0]) for _ in range(form.limbs)]
        for (i, a), (j, b) in product(enumerate(left), enumerate(right)):
            limbs[i + j] += a * b
        offset = (self.form.base + other.form.base - form.base) // BITS
        lowest = self.fields[-2] + other.fields[-2] + offset
        return _Sum(form, (*limbs, lowest, self.fields[-1] | other.fields[-1]))

    def in_top_units(self) -> np.ndarray:
        return self.form.in_top_units(self.fields)

    def over(self, below: "_Sum") -> np.ndarray:
        divisor = below.in_top_units()
        upper, lower = (side.form.top_exponent(side.fields[-2]) for side in (self, below))
        exponent = np.clip(upper - lower, -2044, 2044)
        first, second = np.ldexp(1.0, exponent >> 1), np.ldexp(1.0, exponent - (exponent >> 1))
        return self.in_top_units() / np.where(divisor == 0, 1, divisor) * first * second


def mean_of(total: Finished, x: Finished) -> np.ndarray:
    summed = _Sum.of(x)
    return summed.over(_Sum.of(total, summed.form.limbs))


def centred_products(total: Finished, x: Finished, y: Finished, xy: Finished) -> np.ndarray:
    """The sum of products of deviations from the means: (total * xy - x * y) / total."""
    limbs = _Sum.of(x).form.limbs
    weight = _Sum.of(total, limbs)
    (form, about_zero), (_, of_means) = weight.times(_Sum.of(xy)), _Sum.of(x).times(_Sum.of(y))
    negated = [-limb for limb in form.raised(of_means, np.maximum(about_zero[-2], of_means[-2]))]
    of_means = *negated, np.maximum(about_zero[-2], of_means[-2]), of_means[-1]
    difference = _Sum(form, form.merge(about_zero, of_means))
    centred = difference.over(weight)
    if isinstance(total.accumulator, BinnedSum):
        # Light weights lose digits, and so leave a constant with a difference up to this large.
        noise = abs(form.in_top_units(of_means)) * 2.0 ** (46 - BITS * (limbs - 1))
        centred = np.where(abs(difference.in_top_units()) <= noise, 0, centred)
    return np.where(difference.fields[-1], np.nan, centred)
