"""Finds the bin that each value falls in. The twin is in bins.cuh."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

NO_GROUP = -1
# A guess that errs by less than half a bin is settled by one comparison with the nearest edge.
_MOST_ERROR = 0.25
# The kernel rounds a guess by adding 1.5 × 2²³ to it.
_MOST_EVEN_BINS = 1 << 21


def compared_as(values: np.dtype, edges: np.dtype) -> np.dtype:
    """The cheapest dtype in which values compare with edges just as they do in NumPy."""
    if np.can_cast(values, np.float32):
        return np.dtype(np.float32)
    common = np.result_type(values, edges)
    return common if common.kind in "iu" and values.itemsize == 8 else np.dtype(np.float64)


@dataclass(frozen=True)
class Bins:
    dtype: np.dtype  # of the values
    # The least value of each bin, then the greatest of the last bin, as bytes so that it hashes.
    content: bytes

    @classmethod
    def between(cls, edges: np.ndarray, dtype: np.dtype) -> Bins:
        """The bins between `edges`. Each holds its lower edge, and the last its upper edge too."""
        with np.errstate(over="ignore"):
            limits = edges.astype(dtype)
            if dtype.kind == "f":  # a wider edge may lie between two values
                low, high, lows, highs = limits[:-1], limits[-1:], edges[:-1], edges[-1:]
                np.nextafter(low, dtype.type(np.inf), out=low, where=low < lows)
                np.nextafter(high, dtype.type(-np.inf), out=high, where=high > highs)
        return cls(dtype, limits.tobytes())

    def __reduce__(self) -> tuple[type, tuple[np.dtype, bytes]]:
        return Bins, (self.dtype, self.content)

    @property
    def limits(self) -> np.ndarray:
        return np.frombuffer(self.content, self.dtype)

    @property
    def count(self) -> int:
        return len(self.content) // self.dtype.itemsize - 1

    @cached_property
    def scale(self) -> np.floating | None:
        """The factor with which (value - low) × scale guesses the bin, or None for uneven bins.

        That guess never falls as the value rises, so its error at the edges bounds it everywhere.
        """
        if self.dtype.kind != "f" or self.count > _MOST_EVEN_BINS:
            return None
        limits = self.limits
        with np.errstate(all="ignore"):
            scale = self.dtype.type(self.count) / (limits[-1] - limits[0])
            errors = (limits - limits[0]) * scale - np.arange(len(limits), dtype=self.dtype)
        return scale if np.abs(errors).max() <= _MOST_ERROR else None

    @cached_property
    def beginnings(self) -> np.ndarray:
        """The least float in each bin, and then the least float above the last bin."""
        with np.errstate(over="ignore"):
            return np.append(self.limits[:-1], np.nextafter(self.limits[-1], np.inf))

    def locate(self, values: np.ndarray) -> np.ndarray:
        limits = self.limits
        outside = ~((values >= limits[0]) & (values <= limits[-1]))
        if self.scale is None:
            numbers = np.searchsorted(limits[1:-1], values, "right")
        else:
            guess = values - limits[0]
            guess *= self.scale
            numbers = np.rint(guess, out=guess).astype(np.intp)
            numbers -= values < self.beginnings.take(numbers, mode="clip")
        np.copyto(numbers, NO_GROUP, where=outside)
        return numbers

    def tally(self, values: np.ndarray) -> np.ndarray:
        """How many values fall in each bin. Sorting is far quicker than a search for each."""
        ordered = np.sort(values)
        end = ordered.searchsorted(self.limits[-1], "right")
        return np.diff(ordered.searchsorted(self.limits[:-1]), append=end).clip(min=0)


def locate_jointly(joint: Sequence[Bins], coordinates: Sequence[np.ndarray]) -> np.ndarray:
    """The flat index of each point's cell, or `NO_GROUP` if a coordinate is outside its bins."""
    cells = joint[0].locate(coordinates[0])
    for bins, values in zip(joint[1:], coordinates[1:], strict=True):
        numbers = bins.locate(values)
        cells = np.where((cells | numbers) < 0, NO_GROUP, cells * bins.count + numbers)
    return cells
