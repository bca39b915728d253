"""The sum of squared deviations from the mean. The twin is in moments.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import increased, merged, tree_sum, value_of
from mgreduce._accumulators.deviations import Blend, centred, weights_and_total
from mgreduce._accumulators.sum import count_valid, squared_magnitude, valid_or_zero, widened
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Accumulator, Fields, Slab

# One pass errs by a rounding a row, times what a distant centre cancels. A double has 29 bits to
# spare for that, and a nearer centre is needed where this many would go.
_MOST_ERROR_GROWTH = 2.0**26


@dataclass(frozen=True)
class Moments(Accumulator):
    wide: np.dtype
    precise: bool
    header = "moments.cuh"
    leaves_memo = True

    @property
    def state(self) -> np.dtype:
        mean = [("weight", "f8"), ("pivot", self.wide), ("offset", self.wide)]
        return np.dtype([*mean, ("squares", "f8"), ("error", "f8")][: 4 + self.precise])

    def reduce(self, slab: Slab) -> Fields:
        quick = None
        if slab.weights is None and slab.values.dtype.kind in "biu" and slab.values.itemsize <= 2:
            quick = _of_small_integers(slab)
        elif slab.weights is None and slab.values.dtype.char in "ef" and not self.precise:
            quick = _of_narrow_floats(slab)
        fields = quick or self._in_two_passes(slab)
        return (*fields, np.zeros_like(fields[0])) if self.precise else fields

    def _in_two_passes(self, slab: Slab) -> Fields:
        weights, total = weights_and_total(slab)
        deviations, *mean = centred(slab.values, slab.valid, weights, total)
        if weights is not None:
            # Weighing first keeps a huge value of weight 0 from overflowing.
            spread = (deviations * weights * deviations.conj()).real
        elif self.wide.kind == "f":
            spread = np.square(deviations, out=deviations)
        else:
            spread = squared_magnitude(deviations)
        squares = tree_sum(spread)
        if np.isnan(squares).any():
            all_finite = np.isfinite(valid_or_zero(slab.values, slab.valid)).all(axis=0)
            squares = np.where(all_finite, _infinite_if_nan(squares), np.nan)
        return total, *mean, squares

    def merge(self, left: Fields, right: Fields) -> Fields:
        blend = Blend(left[0], right[0])
        gap, *mean = blend.means(left[1:3], right[1:3], self.precise)
        spread = _infinite_if_nan(squared_magnitude(gap) * blend.gap_weight)
        return blend.weight, *mean, *merged(left[3:], increased(right[3:], spread))

    def value(self, state: Fields) -> np.ndarray:
        return value_of(state[3:])


def _infinite_if_nan(squares: np.ndarray) -> np.ndarray:
    """Turns NaN into infinity: where the mean of finite values overflows, so do the squares."""
    return np.fmin(squares, np.inf)


def _of_small_integers(slab: Slab) -> Fields:
    """The state for integers of up to 16 bits, whose sums and sums of squares are exact."""
    (wide, moment), total = widened(slab), count_valid(slab).astype(float)
    pivot = np.rint(moment / np.maximum(total, 1))
    rest = moment - pivot * total
    about_pivot = np.einsum("ij,ij->j", wide, wide) - pivot * (moment + rest)
    shift = rest / np.maximum(total, 1)
    return total, pivot, shift, about_pivot - rest * shift


def _of_narrow_floats(slab: Slab) -> Fields:
    (wide, moment), total = widened(slab), count_valid(slab).astype(float)
    mean = moment / np.maximum(total, 1)
    about_zero = np.einsum("ij,ij->j", wide, wide)
    squares = about_zero - moment * mean
    if not (about_zero * len(wide) > squares * _MOST_ERROR_GROWTH).any():
        return total, mean, np.zeros_like(mean), squares
    # The mean of a constant slab is exact, so that its deviations are 0.
    deviations = np.subtract(wide, mean, out=scratch_like(wide, np.float64))
    if slab.valid is not None:
        deviations *= slab.valid
    return total, mean, np.zeros_like(mean), np.einsum("ij,ij->j", deviations, deviations)
