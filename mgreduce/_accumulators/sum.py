"""Sums. The twins are in sum.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import corrected, rounding_error, tree_sum
from mgreduce._core.dtypes import widest
from mgreduce._core.keys import key_dtype
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Accumulator, Fields, Slab

# The sum of this many 16-bit values fits 32 bits, in which NumPy adds twice as fast as in 64.
_SHORT_RUN = 1 << 15


def valid_or_zero(values: np.ndarray, valid: np.ndarray | None) -> np.ndarray:
    if valid is None:
        return values
    if values.dtype.kind in "bc":
        return np.where(valid, values, values.dtype.type(0))
    # Unlike np.where, a product of the bits has no branch to mispredict.
    return (values.view(key_dtype(values.dtype)) * valid).view(values.dtype)


def count_valid(slab: Slab) -> np.ndarray:
    depth, breadth = slab.values.shape
    counts = np.empty(breadth, np.int64)
    if slab.valid is None:
        counts.fill(depth)
    elif breadth == 1:
        counts.fill(np.count_nonzero(slab.valid))
    else:
        counts[...] = np.add.reduce(slab.valid, 0, np.min_scalar_type(depth))
    return counts


def squared_magnitude(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "c":
        return values.real * values.real + values.imag * values.imag
    return values * values


def widened(slab: Slab) -> tuple[np.ndarray, np.ndarray]:
    """Real values as float64, with 0 for those that don't count, and their column sums.

    Widening is most of a mean's or a variance's time, so they share it. Don't write to either.
    """
    memo = {} if slab.memo is None else slab.memo
    if memo.get("values") is not slab.values or memo.get("valid") is not slab.valid:
        wide = scratch_like(slab.values, np.float64, "widened")
        wide[...] = valid_or_zero(slab.values, slab.valid)
        memo.update(values=slab.values, valid=slab.valid, wide=(wide, np.einsum("ij->j", wide)))
    return memo["wide"]


def _summands(slab: Slab) -> np.ndarray:
    weighted = slab.values if slab.weights is None else slab.values * slab.weights
    return valid_or_zero(weighted, slab.valid)


def _integer_sums(values: np.ndarray) -> np.ndarray:
    """Column sums as int64, which wrap."""
    if values.itemsize > 2 or values.size < _SHORT_RUN:
        wide = np.uint64 if values.dtype.kind == "u" else np.int64  # which spares 64 bits a cast
        return np.add.reduce(values, 0, wide).view(np.int64)
    runs = (values[start : start + _SHORT_RUN] for start in range(0, len(values), _SHORT_RUN))
    return np.add.reduce([np.add.reduce(run, 0, np.int32) for run in runs], 0, np.int64)


class _PlainSum(Accumulator):
    """An accumulator whose state is one running total."""

    header = "sum.cuh"

    def merge(self, left: Fields, right: Fields) -> Fields:
        return (left[0] + right[0],)

    def running(self, states: Fields) -> Fields:
        return (np.add.accumulate(states[0]),)

    def value(self, state: Fields) -> np.ndarray:
        return state[0]


@dataclass(frozen=True)
class IntegerSum(_PlainSum):
    state = np.dtype([("total", np.uint64)])

    def reduce(self, slab: Slab) -> Fields:
        return (_integer_sums(_summands(slab)).view(np.uint64),)


@dataclass(frozen=True)
class LongSum(Accumulator):
    header = "sum.cuh"
    state = np.dtype([("low", np.uint64), ("high", np.int64)])

    def reduce(self, slab: Slab) -> Fields:
        if slab.values.itemsize < 8:
            # A slab has so few values that their sum is exact in float64 too.
            sums = _integer_sums(_summands(slab)) if slab.memo is None else widened(slab)[1]
            lows = sums.astype(np.int64, copy=False)
            return lows.view(np.uint64), lows >> 63
        values = _summands(slab)
        lows = (values & 0xFFFFFFFF).sum(axis=0, dtype=np.uint64)
        highs = (values >> 32).sum(axis=0, dtype=np.int64)
        return self.merge((lows, np.zeros_like(highs)), ((highs << 32).view("u8"), highs >> 32))

    def merge(self, left: Fields, right: Fields) -> Fields:
        low = left[0] + right[0]
        return low, left[1] + right[1] + (low < right[0])

    def value(self, state: Fields) -> np.ndarray:
        low, high = state
        return (high * 2.0**32 + (low >> 32)) * 2.0**32 + (low & 0xFFFFFFFF)


@dataclass(frozen=True)
class Count(_PlainSum):
    state = np.dtype([("total", np.int64)])

    def reduce(self, slab: Slab) -> Fields:
        return (count_valid(slab),)

    def tally(self, slab: Slab, keys: np.ndarray, count: int) -> Fields:
        return (np.bincount(keys if slab.valid is None else keys[slab.valid], minlength=count),)


@dataclass(frozen=True)
class WideSum(_PlainSum):
    wide: np.dtype

    @property
    def state(self) -> np.dtype:
        return np.dtype([("total", self.wide)])

    def reduce(self, slab: Slab) -> Fields:
        if slab.memo is not None and slab.weights is None and self.wide.kind == "f":
            return (widened(slab)[1],)
        return (np.add.reduce(_summands(slab), 0, self.wide),)

    def tally(self, slab: Slab, keys: np.ndarray, count: int) -> Fields | None:
        return (np.bincount(keys, _summands(slab), count),) if self.wide.kind == "f" else None


@dataclass(frozen=True)
class CompensatedSum(Accumulator):
    wide: np.dtype
    header = "sum.cuh"

    @property
    def state(self) -> np.dtype:
        return np.dtype([("total", self.wide), ("error", self.wide)])

    def reduce(self, slab: Slab) -> Fields:
        total = tree_sum(_summands(slab).astype(self.wide, copy=False))
        return total, np.zeros_like(total)

    def merge(self, left: Fields, right: Fields) -> Fields:
        total = left[0] + right[0]
        return total, left[1] + rounding_error(left[0], right[0], total) + right[1]

    def running(self, states: Fields) -> Fields:
        totals, errors = np.add.accumulate(states[0]), states[1].copy("K")
        errors[1:] += rounding_error(totals[:-1], states[0][1:], totals[1:])
        return totals, np.add.accumulate(errors)

    def value(self, state: Fields) -> np.ndarray:
        return corrected(*state)


@dataclass(frozen=True)
class SumOfSquares(Accumulator):
    sum: Accumulator
    header = "sum.cuh"

    @property
    def state(self) -> np.dtype:
        return self.sum.state

    def reduce(self, slab: Slab) -> Fields:
        wide = scratch_like(slab.values, widest(slab.values.dtype))
        wide[...] = slab.values
        squares = squared_magnitude(wide) if wide.dtype.kind == "c" else np.square(wide, out=wide)
        return self.sum.reduce(slab._replace(values=squares))

    def merge(self, left: Fields, right: Fields) -> Fields:
        return self.sum.merge(left, right)

    def value(self, state: Fields) -> np.ndarray:
        return self.sum.value(state)
