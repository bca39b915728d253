"""Sums of products of two arrays' deviations from their means. The twin is in comoments.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import increased, merged, value_of
from mgreduce._accumulators.deviations import (
    Blend,
    centred,
    sum_of_products,
    usable_variance,
    weights_and_total,
)
from mgreduce._core.twins import Accumulator, Fields, Slab


@dataclass(frozen=True)
class CoMoments(Accumulator):
    precise: bool
    header = "comoments.cuh"

    @property
    def state(self) -> np.dtype:
        parts = ["", "_error"][: 1 + self.precise]
        sums = [name + part for name in ("xx", "yy", "xy") for part in parts]
        names = ["weight", "x_pivot", "x_offset", "y_pivot", "y_offset", *sums]
        return np.dtype([(name, "f8") for name in names])

    def reduce(self, slab: Slab) -> Fields:
        assert slab.partners is not None
        weights, total = weights_and_total(slab)
        x, *x_mean = centred(slab.values, slab.valid, weights, total)
        y, *y_mean = centred(slab.partners, slab.valid, weights, total, "partners")
        # Weighing first keeps a huge value of weight 0 from overflowing.
        weighed_x, weighed_y = (x, y) if weights is None else (x * weights, y * weights)
        xx = sum_of_products(weighed_x, x, self.precise)
        yy = sum_of_products(weighed_y, y, self.precise)
        return total, *x_mean, *y_mean, *xx, *yy, *sum_of_products(weighed_x, y, self.precise)

    def merge(self, left: Fields, right: Fields) -> Fields:
        blend = Blend(left[0], right[0])
        x_gap, *x_mean = blend.means(left[1:3], right[1:3], self.precise)
        y_gap, *y_mean = blend.means(left[3:5], right[3:5], self.precise)
        gaps = (x_gap, x_gap), (y_gap, y_gap), (x_gap, y_gap)
        xx, yy, xy = (
            increased(merged(left_sum, right_sum), first * blend.gap_weight * second)
            for left_sum, right_sum, (first, second) in zip(
                self._sums(left), self._sums(right), gaps, strict=True
            )
        )
        return blend.weight, *x_mean, *y_mean, *xx, *yy, *xy

    def value(self, state: Fields) -> np.ndarray:
        # Infinite data may leave either sign in the sum, and always shows in a mean.
        finite = np.isfinite(state[2]) & np.isfinite(state[4])
        return np.where(finite, value_of(self._sums(state)[2]), np.nan)

    def correlation(self, state: Fields) -> np.ndarray:
        """The root of the product of both slopes, so that an array with itself gives exactly 1."""
        covariance = self.value(state) / state[0]
        y_slope, x_slope = (
            covariance / usable_variance(squares, state[0]) for squares in self.squares(state)
        )
        return np.copysign(np.sqrt(np.minimum(y_slope * x_slope, 1)), covariance)

    def squares(self, state: Fields) -> list[np.ndarray]:
        """The sum of squared deviations of each of the two arrays."""
        return [value_of(running) for running in self._sums(state)[:2]]

    def _sums(self, state: Fields) -> list[Fields]:
        width = 1 + self.precise
        return [state[start : start + width] for start in range(5, len(state), width)]
