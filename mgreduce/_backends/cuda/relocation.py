"""Finds the new addresses of operands whose arrays were allocated anew, with the same layout."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends.cuda.tiles import VECTOR_BYTES
from mgreduce._backends.layout import byte_range
from mgreduce._core.request import Shape


class Footprint(NamedTuple):
    """Where an array lies on a GPU. It doesn't keep the array alive."""

    address: int
    shape: Shape
    strides: Shape
    dtype: np.dtype
    gpu: int


class Relocation(NamedTuple):
    """Addresses from `bounds[n - 1]` up to `bounds[n]` move by `shifts[n]` bytes."""

    bounds: np.ndarray
    shifts: np.ndarray

    @classmethod
    def between(cls, old: Sequence[Footprint], new: Sequence[Footprint]) -> Relocation | None:
        """How addresses move from `old` to `new`, or None if layouts or alignments differ."""
        ranges = []
        for before, after in zip(old, new, strict=True):
            shift = after.address - before.address
            if before[1:] != after[1:] or shift % VECTOR_BYTES:
                return None
            if 0 not in before.shape:
                low, high = _byte_range(before.shape, before.strides, before.dtype.itemsize)
                ranges.append((before.address + low, before.address + high, shift))
        bounds: list[int] = []
        shifts = [0]
        for low, high, shift in sorted(ranges):
            if not bounds or low >= bounds[-1]:
                bounds += low, high
                shifts += shift, 0
            elif shift == shifts[-2]:
                bounds[-1] = max(bounds[-1], high)
            else:  # an address within both arrays could belong to either
                return None
        return cls(np.array(bounds, np.int64), np.array(shifts, np.int64))

    def shifts_of(self, addresses: np.ndarray | Sequence[int]) -> np.ndarray:
        return self.shifts[self.bounds.searchsorted(addresses, "right")]

    def of_pieces(self, pieces: Sequence[Any]) -> list[Any]:
        """Moves the address of each array of some `backend.Placed` pieces."""
        old = np.array([[span[0] for span in spans] for spans, _ in pieces])
        return [
            ([(at, *span[1:]) for at, span in zip(new, spans, strict=True)], origin)
            for new, (spans, origin) in zip(
                (old + self.shifts_of(old)).tolist(), pieces, strict=True
            )
        ]

    def of_streams(self, starts: Sequence[int]) -> Shape:
        """Moves each stream's start. The last two count indices and outputs, and so stay."""
        return (*(self.shifts_of(starts[:-2]) + starts[:-2]).tolist(), *starts[-2:])


_byte_range = lru_cache(maxsize=1024)(byte_range)
