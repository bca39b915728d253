"""Means, and deviations from them, that keep their digits when the data lies far from zero.

The twin is in deviations.cuh. A mean is two fields, a pivot and an offset.
"""

import numpy as np

from mgreduce._accumulators.compensated import rounding_error, tree_sum
from mgreduce._accumulators.sum import count_valid, valid_or_zero
from mgreduce._core.dtypes import widest
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Fields, Slab


def weights_and_total(slab: Slab) -> tuple[np.ndarray | None, np.ndarray]:
    """Returns any weights, zeroed where values don't count, and each column's total weight."""
    if slab.weights is None:
        return None, count_valid(slab).astype(float)
    weights = valid_or_zero(slab.weights, slab.valid)
    return weights, tree_sum(weights)


def centred(
    values: np.ndarray,
    valid: np.ndarray | None,
    weights: np.ndarray | None,
    total: np.ndarray,
    slot: str = "first",
) -> Fields:
    """Returns deviations from the column means (0 where not valid), then the means' two fields."""
    priority = valid if weights is None else weights
    if valid is not None and weights is not None:
        priority = np.where(valid, weights, -1)  # a skipped value may be NaN, so it ranks below 0
    rows = 0 if priority is None else priority.argmax(axis=0)
    deviations, pivot, low = _measured(values, values[rows, np.arange(len(total))], slot)
    skipped = None if valid is None else ~valid
    if skipped is not None:
        np.copyto(deviations, 0, where=skipped)
    moment = tree_sum(deviations if weights is None else deviations * weights)
    shift = moment / np.where(total == 0, 1, total)
    deviations -= shift
    if skipped is not None:
        np.copyto(deviations, 0, where=skipped)
    return deviations, pivot, low + shift


def _measured(values: np.ndarray, centre: np.ndarray, slot: str) -> Fields:
    """Returns `values - centre` in float64, then `centre` as a high and a low part."""
    deviations = scratch_like(values, widest(values.dtype), slot)
    if values.dtype.kind not in "iu" or values.itemsize < 8:
        deviations[...] = values
        pivot = centre.astype(deviations.dtype)
        deviations -= pivot
        return deviations, pivot, np.zeros_like(pivot)
    high, low = (centre >> 11 << 11).astype(float), (centre & 0x7FF).astype(float)
    np.subtract(values >> 11 << 11, high, out=deviations)
    deviations += (values & 0x7FF) - low
    # The low part joins the mean's offset, which keeps more digits the smaller it is.
    pivot = high + low
    return deviations, pivot, low - (pivot - high)


def sum_of_products(x: np.ndarray, y: np.ndarray, precise: bool) -> Fields:
    """Column sums of `x` × `y`, as a running sum that is compensated if `precise`."""
    if not precise:
        return (np.einsum("ij,ij->j", x, y),)
    total = tree_sum(np.multiply(x, y, out=scratch_like(x, np.float64, "products")))
    return total, np.zeros_like(total)


def usable_variance(squares: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """The variance, or NaN for a constant and where the squares may have over- or underflowed."""
    variance = squares / weight
    return np.where((variance >= 2.0**-1000) & (variance <= 2.0**1000), variance, np.nan)


class Blend:
    """The weights with which Chan's formula merges two means. It starts from the heavier one."""

    def __init__(self, left: np.ndarray, right: np.ndarray) -> None:
        light = np.minimum(left, right)
        self._one_sided = light == 0
        self.right_is_heavier = left < right
        self.weight = left + right
        self.light_share = np.where(self._one_sided, 0, light / self.weight)
        # How much a product of gaps between the means adds to a sum of products.
        self.gap_weight = np.maximum(left, right) * self.light_share

    def means(self, left: Fields, right: Fields, precise: bool) -> Fields:
        """Returns the gap from the heavier mean to the lighter, then their joint mean's fields."""
        swap = self.right_is_heavier
        gap = (right[0] - left[0]) + (right[1] - left[1])
        gap = np.where(self._one_sided, 0, np.where(swap, -gap, gap))
        pivot = np.where(swap, right[0], left[0])
        offset = np.where(swap, right[1], left[1]) + gap * self.light_share
        if not precise:
            return gap, pivot, offset
        mean = pivot + offset
        return gap, mean, rounding_error(pivot, offset, mean)
