"""Stored numbers turned into the values that they stand for."""

import math
import warnings
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mgreduce._files.contiguous import ContiguousSource
from mgreduce._files.source import StoredArray

UNLIMITED = (-math.inf, math.inf)
# Few enough values that their mask stays in the cache.
SEARCH_LENGTH = 2**18


@dataclass(frozen=True)
class DecodedSource:
    """``stored * scale + offset``, and NaN where the stored value is one of `missing`."""

    stored: StoredArray
    dtype: np.dtype
    scale: float = 1
    offset: float = 0
    missing: tuple[float, ...] = ()
    # Whether the integers stand for unsigned ones or signed ones, if their dtype is wrong.
    unsigned: bool | None = None
    # Values outside these limits, before scaling, become NaN too.
    valid: tuple[float, float] = UNLIMITED
    # A stored value that stays, and the warning to give on meeting it.
    suspect: tuple[float, str] | None = None

    def __dask_tokenize__(self) -> object:
        decoding = (self.dtype, self.scale, self.offset, self.missing, self.unsigned, self.valid)
        return self.stored.__dask_tokenize__(), repr(decoding)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored_bytes = max_bytes * self.stored.dtype.itemsize // self.dtype.itemsize
        return self.stored.natural_chunk_shape(stored_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        return self._decode(self.stored.read(slices), self.dtype)

    def _decode(self, stored: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """In place, if `stored` already has the dtype."""
        if self.suspect and _holds(stored, self.suspect[0]):
            warnings.warn(self.suspect[1], stacklevel=1)
        masks = [stored == value for value in self.missing if _holds(stored, value)]
        if self.unsigned is not None:
            stored = stored.view(f"{'u' if self.unsigned else 'i'}{stored.itemsize}")
        if self.valid != UNLIMITED:
            masks += [stored < self.valid[0], stored > self.valid[1]]
        values = stored.astype(dtype, copy=False)
        # Before scaling, which a fill value near the largest float would overflow.
        for mask in masks:
            np.copyto(values, np.nan, where=mask)
        if self.scale != 1:
            values *= self.scale
        if self.offset != 0:
            values += self.offset
        return values


@dataclass(frozen=True)
class DecodedRun(DecodedSource):
    """A plain run that keeps its dtype, so it can still be read straight into a buffer."""

    stored: ContiguousSource

    @property
    def stored_dtype(self) -> np.dtype:
        return self.stored.stored_dtype

    @property
    def order(self) -> Literal["C", "F"]:
        return self.stored.order

    def read_into(self, slices: tuple[slice, ...], out: np.ndarray) -> None:
        self.stored.read_into(slices, out)
        self._decode(out, out.dtype)


def _holds(stored: np.ndarray, value: float) -> bool:
    """Most chunks hold no fill, and a search costs far less than a whole mask."""
    flat, wanted = stored.ravel("K"), np.array(value, stored.dtype)
    if not stored.dtype.isnative and value:  # Bits need no swapping, but zero has two forms.
        flat, wanted = flat.view(f"u{flat.itemsize}"), wanted.view(f"u{flat.itemsize}")
    starts = range(0, flat.size, SEARCH_LENGTH)
    return any((flat[start : start + SEARCH_LENGTH] == wanted).any() for start in starts)
