"""Stored numbers turned into the values that they stand for."""

from dataclasses import dataclass

import numpy as np

from mgreduce._files.source import Source


@dataclass(frozen=True)
class DecodedSource:
    """``stored * scale + offset``, and NaN where the stored value is one of `missing`."""

    stored: Source
    dtype: np.dtype
    scale: float = 1
    offset: float = 0
    missing: tuple[float, ...] = ()
    # The signed integers in the file stand for unsigned ones.
    unsigned: bool = False

    def __dask_tokenize__(self) -> object:
        decoding = (self.dtype, self.scale, self.offset, self.missing, self.unsigned)
        return self.stored.__dask_tokenize__(), repr(decoding)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored_bytes = max_bytes * self.stored.dtype.itemsize // self.dtype.itemsize
        return self.stored.natural_chunk_shape(stored_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        stored = self.stored.read(slices)
        masks = [stored == value for value in self.missing]
        if self.unsigned:
            stored = stored.view(f"u{stored.itemsize}")
        values = stored.astype(self.dtype, copy=False)
        # Before scaling, which a fill value near the largest float would overflow.
        for mask in masks:
            np.copyto(values, np.nan, where=mask)
        if self.scale != 1:
            values *= self.scale
        if self.offset != 0:
            values += self.offset
        return values
