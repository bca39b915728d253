"""Sums of the second to fourth powers of deviations from the mean.

The twin is in higher_moments.cuh.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.compensated import increased, merged, value_of
from mgreduce._accumulators.deviations import (
    Blend,
    centred,
    sum_of_products,
    usable_variance,
    weights_and_total,
)
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Accumulator, Fields, Slab


def _unit(squares: Fields) -> np.ndarray | float:
    """The factor by which the sums of cubes and fourth powers are held.

    For float64 it is a power of two near 1 / squares, or they would overflow long before the
    squares.
    """
    if len(squares) == 1:
        return 1.0
    exponent = np.clip((squares[0].view(np.int64) >> 52 & 0x7FF) - 1023, -1022, 1022)
    return ((1023 - exponent) << 52).view(np.float64)


class _PowerSums(NamedTuple):
    squares: Fields
    cubes: Fields
    fourths: Fields

    def with_squares(self, squares: Fields) -> "_PowerSums":
        factor = _unit(squares) / _unit(self.squares)
        return _PowerSums(squares, *(tuple(part * factor for part in sums) for sums in self[1:]))

    def recentred(self, weight: np.ndarray, distance: np.ndarray) -> "_PowerSums":
        """The same sums, measured from `distance` below the mean, by the binomial theorem."""
        spread = weight * distance * distance
        squares, cubes, fourths = self.with_squares(increased(self.squares, spread))
        unit = _unit(squares)
        old, added = self.squares[0] * unit, spread * unit
        return _PowerSums(
            squares,
            increased(cubes, distance * (3 * old + added)),
            increased(fourths, distance * (4 * cubes[0] + distance * (6 * old + added))),
        )

    def per_square(self, powers: Fields) -> np.ndarray:
        return value_of(powers) / (value_of(self.squares) * _unit(self.squares))


@dataclass(frozen=True)
class HigherMoments(Accumulator):
    precise: bool
    header = "higher_moments.cuh"

    @property
    def state(self) -> np.dtype:
        parts = ["", "_error"][: 1 + self.precise]
        sums = [name + part for name in _PowerSums._fields for part in parts]
        return np.dtype([(name, "f8") for name in ["weight", "pivot", "offset", *sums]])

    def reduce(self, slab: Slab) -> Fields:
        weights, total = weights_and_total(slab)
        gaps, *mean = centred(slab.values, slab.valid, weights, total)
        # Weighing first keeps a huge value of weight 0 from overflowing.
        weighed = gaps if weights is None else gaps * weights
        squares = sum_of_products(weighed, gaps, self.precise)
        powers = np.multiply(weighed, gaps, out=scratch_like(gaps, np.float64, "powers"))
        if self.precise:
            powers *= _unit(squares)
        cubes = sum_of_products(powers, gaps, self.precise)
        powers *= gaps
        return total, *mean, *squares, *cubes, *sum_of_products(powers, gaps, self.precise)

    def merge(self, left: Fields, right: Fields) -> Fields:
        blend = Blend(left[0], right[0])
        gap, *mean = blend.means(left[1:3], right[1:3], self.precise)
        step, swap = gap * blend.light_share, blend.right_is_heavier
        left_sums = self._sums(left).recentred(left[0], np.where(swap, gap - step, -step))
        right_sums = self._sums(right).recentred(right[0], np.where(swap, -step, gap - step))
        squares = merged(left_sums.squares, right_sums.squares)
        rescaled = left_sums.with_squares(squares)[1:], right_sums.with_squares(squares)[1:]
        cubes, fourths = map(merged, *rescaled)
        return blend.weight, *mean, *squares, *cubes, *fourths

    def skewness(self, state: Fields) -> np.ndarray:
        sums = self._sums(state)
        variance = usable_variance(value_of(sums.squares), state[0])
        return sums.per_square(sums.cubes) / np.sqrt(variance)

    def value(self, state: Fields) -> np.ndarray:
        """Pearson's kurtosis, which is 3 for a normal distribution."""
        sums = self._sums(state)
        return sums.per_square(sums.fourths) / usable_variance(value_of(sums.squares), state[0])

    def _sums(self, state: Fields) -> _PowerSums:
        width = 1 + self.precise
        return _PowerSums(*(state[start : start + width] for start in range(3, len(state), width)))
