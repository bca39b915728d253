"""The sum of squared deviations from the mean. The twin is in moments.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import corrected, rounding_error, tree_sum
from mgreduce._accumulators.sum import count_valid, squared_magnitude, valid_or_zero, widened
from mgreduce._core.dtypes import cuda_type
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
    def cuda_type(self) -> str:
        return f"Moments<{cuda_type(self.wide)}, {int(self.precise)}>"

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
        values, valid = slab.values, slab.valid
        weights = None if slab.weights is None else valid_or_zero(slab.weights, valid)
        total = count_valid(slab).astype(float) if weights is None else tree_sum(weights)
        priority = valid if weights is None else weights
        rows = 0 if priority is None else priority.argmax(axis=0)
        deviations, pivot, low = self._deviations(values, values[rows, np.arange(len(total))])
        if valid is not None:
            np.copyto(deviations, 0, where=~valid)

        moment = tree_sum(deviations if weights is None else deviations * weights)
        shift = moment / np.where(total == 0, 1, total)
        deviations -= shift
        if weights is not None:
            # Weighing first keeps a huge value of weight 0 from overflowing.
            spread = (deviations * weights * deviations.conj()).real
        elif self.wide.kind == "f":
            spread = np.square(deviations, out=deviations)
        else:
            spread = squared_magnitude(deviations)
        squares = tree_sum(valid_or_zero(spread, valid))
        return total, pivot, low + shift, squares

    def _deviations(self, values: np.ndarray, centre: np.ndarray) -> Fields:
        """`values` - `centre`, and `centre` as a high and a low part."""
        deviations = scratch_like(values, self.wide)
        if values.dtype.kind not in "iu" or values.itemsize < 8:
            deviations[...] = values
            pivot = centre.astype(self.wide)
            deviations -= pivot
            return deviations, pivot, np.zeros_like(pivot)
        high, low = (centre >> 11 << 11).astype(float), (centre & 0x7FF).astype(float)
        np.subtract(values >> 11 << 11, high, out=deviations)
        deviations += (values & 0x7FF) - low
        # The low part joins the mean's offset, which keeps more digits the smaller it is.
        pivot = high + low
        return deviations, pivot, low - (pivot - high)

    def merge(self, left: Fields, right: Fields) -> Fields:
        swap = left[0] < right[0]
        heavy, pivot, offset = (np.where(swap, right[i], left[i]) for i in range(3))
        light, weight = np.minimum(left[0], right[0]), left[0] + right[0]
        gap = (right[1] - left[1]) + (right[2] - left[2])
        gap = np.where(light == 0, 0, np.where(swap, -gap, gap))
        share = np.where(light == 0, 0, light / weight)
        offset = offset + gap * share
        spread = right[3] + squared_magnitude(gap) * (heavy * share)
        squares = left[3] + spread
        if not self.precise:
            return weight, pivot, offset, squares
        mean = pivot + offset
        error = left[4] + right[4] + rounding_error(left[3], spread, squares)
        return weight, mean, rounding_error(pivot, offset, mean), squares, error

    def value(self, state: Fields) -> np.ndarray:
        return corrected(state[3], state[4]) if self.precise else state[3]


def _of_small_integers(slab: Slab) -> Fields:
    """A slab's sums of 16-bit values and of their squares are exact, about any whole centre."""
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
