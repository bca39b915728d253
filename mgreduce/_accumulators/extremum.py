"""Minima, maxima and where they lie. The twins are in extremum.cuh.

A state is a tuple of unsigned keys. States compare as tuples do, and the highest wins.
"""

from dataclasses import dataclass

import numpy as np

from mgreduce._core.dtypes import cuda_type
from mgreduce._core.keys import keys_of, values_of
from mgreduce._core.twins import Accumulator, Fields, Slab


@dataclass(frozen=True)
class _Ranked(Accumulator):
    dtype: np.dtype
    largest: bool
    header = "extremum.cuh"

    @property
    def cuda_type(self) -> str:
        return f"{type(self).__name__}<{cuda_type(self.dtype)}, {int(self.largest)}>"

    @property
    def state(self) -> np.dtype:
        return np.dtype([("", np.uint64)] * (1 + (self.dtype.kind == "c") + self.needs_index))

    def merge(self, left: Fields, right: Fields) -> Fields:
        take = right[-1] > left[-1]
        for old, new in zip(left[-2::-1], right[-2::-1], strict=True):
            take = (new > old) | ((new == old) & take)
        return tuple(np.where(take, new, old) for old, new in zip(left, right, strict=True))

    @property
    def _numpy_is_quick(self) -> bool:
        return self.dtype.kind != "c" and self.dtype != np.float16

    def _keys(self, values: np.ndarray) -> Fields:
        if values.dtype.kind != "c":
            return (keys_of(values, self.largest),)
        values = np.where(np.isnan(values), values.dtype.type(complex(np.nan, np.nan)), values)
        return keys_of(values.real + 0, self.largest), keys_of(values.imag, self.largest)


@dataclass(frozen=True)
class Extremum(_Ranked):
    def reduce(self, slab: Slab) -> Fields:
        if not self._numpy_is_quick:
            return _highest(self._keys(slab.values), slab.valid)[0]
        values = slab.values
        if slab.valid is not None:
            values = np.where(slab.valid, values, _worst(self.dtype, self.largest))
        pick = np.max if self.largest else np.min
        best = pick(values, axis=0)
        if self.dtype.kind == "f" and not best.all():
            # NumPy returns either zero. As integers, the floats with a sign bit are negative.
            signs = pick(values.view(f"i{values.itemsize}"), axis=0)
            best = np.where(best == 0, np.copysign(best, signs, dtype=best.dtype), best)
        rank = keys_of(best, self.largest).astype(np.uint64)
        return (rank if slab.valid is None else rank * slab.valid.any(axis=0),)

    def value(self, state: Fields) -> np.ndarray:
        if self.dtype.kind != "c":
            return values_of(state[0], self.dtype, self.largest)
        parts = [values_of(key, np.finfo(self.dtype).dtype, self.largest) for key in state]
        return np.stack(parts, axis=-1).view(self.dtype)[..., 0]


@dataclass(frozen=True)
class ArgExtremum(_Ranked):
    needs_index = True

    def reduce(self, slab: Slab) -> Fields:
        values, valid, indices = slab.values, slab.valid, slab.indices
        assert indices is not None
        if indices.ndim == 1 and (indices[1:] < indices[:-1]).any():
            order = indices.argsort()
            values, indices = values[order], indices[order]
            valid = None if valid is None else valid[order]
        indices = np.broadcast_to(indices.reshape(len(values), -1), values.shape)
        columns = np.arange(values.shape[1])
        zero = self.dtype.type(0)  # adding it turns -0 into +0
        if valid is None and self._numpy_is_quick:
            rows = values.argmax(axis=0) if self.largest else values.argmin(axis=0)
            keys = self._keys(values[rows, columns] + zero)
            return keys[0].astype(np.uint64), ~indices[rows, columns].astype(np.uint64)
        keys, winners = _highest(self._keys(values + zero), valid)
        first = indices[winners.argmax(axis=0), columns]
        return *keys, ~first.astype(np.uint64) * winners.any(axis=0)

    def value(self, state: Fields) -> np.ndarray:
        return (~state[-1]).view(np.int64)


def _highest(keys: Fields, valid: np.ndarray | None) -> tuple[Fields, np.ndarray]:
    """Each column's highest valid keys, and which elements have them."""
    highest = []
    for key in keys:
        best = (key if valid is None else key * valid).max(axis=0)
        valid = key == best if valid is None else (key == best) & valid
        highest.append(best.astype(np.uint64))
    assert valid is not None
    return tuple(highest), valid


def _worst(dtype: np.dtype, largest: bool) -> np.generic:
    if dtype.kind == "f":
        return dtype.type(-np.inf if largest else np.inf)
    return values_of(np.zeros(1, np.uint64), dtype, largest)[0]
