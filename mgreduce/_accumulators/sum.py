"""Sums. The twins are in sum.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._accumulators.compensated import corrected, rounding_error, tree_sum
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.request import Accumulator, Fields, Slab


def valid_or_zero(slab: Slab) -> np.ndarray:
    if slab.valid is None:
        return slab.values
    return np.where(slab.valid, slab.values, slab.values.dtype.type(0))


@dataclass(frozen=True)
class IntegerSum(Accumulator):
    header = "sum.cuh"
    cuda_type = "IntegerSum"
    state = np.dtype([("total", np.uint64)])

    def reduce(self, slab: Slab) -> Fields:
        wide = np.int64 if slab.values.dtype.kind == "i" else np.uint64
        return (valid_or_zero(slab).sum(axis=0, dtype=wide).view(np.uint64),)

    def merge(self, left: Fields, right: Fields) -> Fields:
        return (left[0] + right[0],)

    def value(self, state: Fields) -> np.ndarray:
        return state[0]


@dataclass(frozen=True)
class WideSum(Accumulator):
    wide: np.dtype
    header = "sum.cuh"

    @property
    def cuda_type(self) -> str:
        return f"WideSum<{cuda_type(self.wide)}>"

    @property
    def state(self) -> np.dtype:
        return np.dtype([("total", self.wide)])

    def reduce(self, slab: Slab) -> Fields:
        return (valid_or_zero(slab).sum(axis=0, dtype=self.wide),)

    def merge(self, left: Fields, right: Fields) -> Fields:
        return (left[0] + right[0],)

    def value(self, state: Fields) -> np.ndarray:
        return state[0]


@dataclass(frozen=True)
class CompensatedSum(Accumulator):
    wide: np.dtype
    header = "sum.cuh"

    @property
    def cuda_type(self) -> str:
        return f"CompensatedSum<{cuda_type(self.wide)}>"

    @property
    def state(self) -> np.dtype:
        return np.dtype([("total", self.wide), ("error", self.wide)])

    def reduce(self, slab: Slab) -> Fields:
        total = tree_sum(valid_or_zero(slab).astype(self.wide, copy=False))
        return total, np.zeros_like(total)

    def merge(self, left: Fields, right: Fields) -> Fields:
        total = left[0] + right[0]
        return total, left[1] + rounding_error(left[0], right[0], total) + right[1]

    def value(self, state: Fields) -> np.ndarray:
        return corrected(*state)
