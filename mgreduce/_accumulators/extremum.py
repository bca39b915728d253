"""Minima, maxima and where they lie. The twins are in extremum.cuh.

A state is a tuple of unsigned keys. States compare as tuples do, and the highest wins.
"""

from dataclasses import dataclass

import numpy as np

from mgreduce._core.keys import key_dtype, keys_of, values_of
from mgreduce._core.scratch import scratch_like
from mgreduce._core.twins import Accumulator, Fields, IndexGrid, Slab

# NumPy's argmax copies columns into rows. Beyond this size, three passes in place are quicker.
_MOST_TO_TRANSPOSE = 1 << 13


@dataclass(frozen=True)
class _Ranked(Accumulator):
    dtype: np.dtype
    largest: bool
    header = "extremum.cuh"
    is_idempotent = True

    @property
    def state(self) -> np.dtype:
        return np.dtype([("", np.uint64)] * (1 + (self.dtype.kind == "c") + self.needs_index))

    def merge(self, left: Fields, right: Fields) -> Fields:
        take = right[-1] > left[-1]
        for old, new in zip(left[-2::-1], right[-2::-1], strict=True):
            take = (new > old) | ((new == old) & take)
        return tuple(np.where(take, new, old) for old, new in zip(left, right, strict=True))

    def running(self, states: Fields) -> Fields | None:
        return (np.maximum.accumulate(states[0]),) if len(states) == 1 else None

    @property
    def _numpy_is_quick(self) -> bool:
        return self.dtype.kind != "c" and self.dtype != np.float16

    def _keys(self, values: np.ndarray) -> Fields:
        if values.dtype.kind != "c":
            return (keys_of(values, self.largest),)
        values = np.where(np.isnan(values), values.dtype.type(complex(np.nan, np.nan)), values)
        return keys_of(values.real + 0, self.largest), keys_of(values.imag, self.largest)

    def _best(self, slab: Slab) -> tuple[np.ndarray, np.ndarray]:
        """Returns each column's extreme (a zero has either sign), and the values searched."""
        values, valid = slab.values, slab.valid
        if valid is not None and self.dtype.kind == "f":
            # If only NaN is left out, nothing need be copied. The comparison proves that it is, and
            # catches fmax forgetting all that came before a signalling NaN.
            best = _by_column(np.fmax if self.largest else np.fmin, values)
            beaten = scratch_like(values, bool, "flags")
            (np.less_equal if self.largest else np.greater_equal)(values, best, out=beaten)
            if not np.not_equal(beaten, valid, out=beaten).any():
                return best, values
        if valid is not None:
            values = np.where(valid, values, _worst(self.dtype, self.largest))
        return _by_column(np.maximum if self.largest else np.minimum, values), values


@dataclass(frozen=True)
class Extremum(_Ranked):
    def reduce(self, slab: Slab) -> Fields:
        if not self._numpy_is_quick:
            return _highest(self._keys(slab.values), slab.valid)[0]
        best, values = self._best(slab)
        if self.dtype.kind == "f" and np.count_nonzero(best) < len(best):
            # NumPy returns either zero, and only their bits tell them apart.
            winner = np.array(0.0 if self.largest else -0.0, self.dtype)
            bits = key_dtype(self.dtype)
            is_there = (values.view(bits) == winner.view(bits)).any(axis=0)
            best = np.where(best == 0, np.where(is_there, winner, -winner), best)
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
        zero = self.dtype.type(0)  # adding it turns -0 into +0
        if not self._numpy_is_quick:
            keys, winners = _highest(self._keys(values + zero), valid)
            return *keys, _first_index(winners, indices)
        as_it_lies = _has_long_columns(values) or values.size <= _MOST_TO_TRANSPOSE
        if valid is None and as_it_lies and _are_rising(indices):
            rows = values.argmax(axis=0) if self.largest else values.argmin(axis=0)
            best, first = values[rows, np.arange(len(rows))], _index_keys(indices, rows)
        else:
            best = self._best(slab)[0]
            winners = np.equal(values, best, out=scratch_like(values, bool, "flags"))
            if np.count_nonzero(best != best):
                winners |= values != values
            if valid is not None:
                winners &= valid
            first = _first_index(winners, indices)
        return keys_of(best + zero, self.largest).astype(np.uint64) * (first != 0), first

    def value(self, state: Fields) -> np.ndarray:
        return (~state[-1]).view(np.int64)


@dataclass(frozen=True)
class Reach(Accumulator):
    """One more than the highest index of an element that counts."""

    header = "extremum.cuh"
    needs_index = is_idempotent = True

    @property
    def state(self) -> np.dtype:
        return np.dtype([("", np.int64)])

    def reduce(self, slab: Slab) -> Fields:
        ends = np.asarray(slab.indices).reshape(len(slab.values), -1) + 1
        ends = np.broadcast_to(ends if slab.valid is None else ends * slab.valid, slab.values.shape)
        return (ends.max(axis=0).astype(np.int64),)

    def merge(self, left: Fields, right: Fields) -> Fields:
        return (np.maximum(left[0], right[0]),)

    def value(self, state: Fields) -> np.ndarray:
        return state[0]


def _has_long_columns(values: np.ndarray) -> bool:
    """Whether memory runs down the columns."""
    return values.shape[1] == 1 or abs(values.strides[0]) < abs(values.strides[1])


def _by_column(pick: np.ufunc, values: np.ndarray) -> np.ndarray:
    if values.shape[1] > 1 and values.flags.f_contiguous:  # a third of reduce's cost per column
        return pick.reduceat(values.ravel("F"), np.arange(0, values.size, len(values)))
    return pick.reduce(values, 0)


def _are_rising(indices: np.ndarray | IndexGrid) -> bool:
    if isinstance(indices, IndexGrid):
        return indices.rises
    return indices.ndim == 2 or not (indices[1:] < indices[:-1]).any()


def _index_keys(indices: np.ndarray | IndexGrid, rows: np.ndarray) -> np.ndarray:
    """The keys of the indices at `rows`, one for each column. The lowest index ranks highest."""
    if isinstance(indices, IndexGrid) or indices.ndim == 1:
        return ~indices[rows].astype(np.uint64)
    return ~indices[rows, np.arange(len(rows))].astype(np.uint64)


def _first_index(winners: np.ndarray, indices: np.ndarray | IndexGrid) -> np.ndarray:
    """The key of each column's first winner, or 0 if it has none."""
    if not _are_rising(indices):
        return (~np.asarray(indices).astype(np.uint64)[:, None] * winners).max(axis=0)
    if _has_long_columns(winners):
        rows = winners.argmax(axis=0)
        return _index_keys(indices, rows) * winners[rows, np.arange(len(rows))]
    depth = len(winners)
    countdown = np.arange(depth, 0, -1, dtype=np.min_scalar_type(depth))[:, None]
    left = np.multiply(winners, countdown, out=scratch_like(winners, countdown.dtype)).max(axis=0)
    return _index_keys(indices, depth - np.maximum(left, 1).astype(np.intp)) * (left != 0)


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
