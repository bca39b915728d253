"""Minima, maxima and where they lie. The twins are in extremum.cuh."""

from dataclasses import dataclass

import numpy as np

from mgreduce._core.dtypes import cuda_type
from mgreduce._core.request import Accumulator, Fields, Slab


def rank(values: np.ndarray, largest: bool) -> np.ndarray:
    bits = values.view(f"u{values.itemsize}")
    every = np.iinfo(bits.dtype).max
    sign = bits.dtype.type(every // 2 + 1)
    if values.dtype.kind == "f":
        bits = bits ^ np.where(bits >= sign, every, sign)
    elif values.dtype.kind == "i":
        bits = bits ^ sign
    elif values.dtype.kind == "b":
        bits = values.astype(np.uint8)
    ranks = bits if largest else ~bits
    return np.where(np.isnan(values), every, ranks) if values.dtype.kind == "f" else ranks


@dataclass(frozen=True)
class ArgExtremum(Accumulator):
    dtype: np.dtype
    largest: bool
    header = "extremum.cuh"
    needs_index = True
    state = np.dtype([("rank", np.uint64), ("earliness", np.uint64)])

    @property
    def cuda_type(self) -> str:
        return f"ArgExtremum<{cuda_type(self.dtype)}, {int(self.largest)}>"

    def reduce(self, slab: Slab) -> Fields:
        assert slab.indices is not None
        ranks = rank(slab.values + self.dtype.type(0), self.largest)
        if slab.valid is not None:
            ranks = ranks * slab.valid
        best = ranks.max(axis=0)
        winners = ranks == best if slab.valid is None else (ranks == best) & slab.valid
        earliness = winners * ~slab.indices.astype(np.uint64)[:, None]
        return best.astype(np.uint64), earliness.max(axis=0)

    def merge(self, left: Fields, right: Fields) -> Fields:
        take = (right[0] > left[0]) | ((right[0] == left[0]) & (right[1] > left[1]))
        return tuple(np.where(take, new, old) for old, new in zip(left, right, strict=True))

    def value(self, state: Fields) -> np.ndarray:
        return (~state[1]).view(np.int64)
