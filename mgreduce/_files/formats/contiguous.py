"""An array whose values follow one another in a file, uncompressed."""

import math
import mmap
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._core.stored import Chunk, Encoding, Stored
from mgreduce._core.unread import Box, Grid, box_shape
from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp


@dataclass(frozen=True)
class UnchunkedSource(StoredArray):
    """An array that starts at byte `offset` of a file, or of the stream that it holds."""

    stamp: Stamp
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype
    order: Literal["C", "F"]

    @property
    def dtype(self) -> np.dtype:
        # CuPy, and much else downstream, knows only the native byte order.
        return native(self.stored_dtype)

    @property
    def read_layout(self) -> tuple[np.dtype, Sequence[int]]:
        dtype = self.stored_dtype if self.is_streamable else self.dtype
        return dtype, self._slowest_first(tuple(range(len(self.shape))))[::-1]

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        """A contiguous chunk: whole fast axes, an even share of the next, and 1 along the rest."""
        shape, element = self._slowest_first(self.shape), (1,) * len(self.shape)
        joined = join_stored_chunks(shape, element, self.dtype.itemsize, max_bytes)
        return self._slowest_first(joined)

    def _slowest_first(self, per_axis: tuple) -> tuple:
        return per_axis[::-1] if self.order == "F" else per_axis


@dataclass(frozen=True)
class ContiguousSource(UnchunkedSource):
    # The bytes between one slice of the first axis and the next. NetCDF 3 keeps other variables'
    # records there.
    gap: int = 0

    def __post_init__(self) -> None:
        needed, held = (
            math.prod(self.shape) * self.dtype.itemsize,
            self.stamp.size - self.offset,
        )
        if self.gap:
            needed += self.gap * (self.shape[0] - 1)
        if needed > held:
            raise UnreadableFileError(
                f"{self.stamp.path} is truncated: an array of shape {self.shape} and dtype "
                f"{self.stored_dtype} takes {needed:,} bytes, and it holds {held:,}"
            )

    @property
    def is_streamable(self) -> bool:
        return True

    def grid(self, box: Box) -> Grid:
        return Grid.of((1,) * len(self.shape))

    def chunks_in(self, box: Box) -> list[Stored]:
        offset, length = self._span(box)
        encoding = Encoding((), length, self.stored_dtype)
        place = tuple([slice(0, n) for n in box_shape(box)])
        return [Chunk(self.stamp.file, offset, length, encoding, 0, self._strides, place)]

    def _span(self, box: Box) -> tuple[int, int]:
        """The offset of a box's first byte, and the length from there to its last."""
        first = sum(map(operator.mul, [part.start for part in box], self._strides))
        last = sum(map(operator.mul, [part.stop - 1 for part in box], self._strides))
        return self.offset + first, last - first + self.stored_dtype.itemsize

    @cached_property
    def _strides(self) -> tuple[int, ...]:
        shape, itemsize = self._slowest_first(self.shape), self.stored_dtype.itemsize
        dense = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
        return self._slowest_first((dense[0] + self.gap, *dense[1:])) if shape else ()

    def read(self, slices: Box) -> np.ndarray:
        stored = np.empty(box_shape(slices), self.stored_dtype, self.order)
        self.read_into(slices, stored)
        return stored.astype(self.dtype, copy=False)

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        if out.nbytes == 0:
            return
        offset, length = self._span(slices)
        is_as_stored = out.dtype == self.stored_dtype and out.flags[self.order]
        # This makes few system calls, since a thread waits for the GIL after each.
        with self.stamp.path.open("rb", buffering=0) as file:
            rest = None
            if is_as_stored and length == out.nbytes:
                file.seek(offset)
                rest = out.ravel(self.order).view(np.uint8).data
                while rest and (count := file.readinto(rest)):
                    rest = rest[count:]
            else:
                # A box of many short runs would take a system call each.
                self.stamp.require_unchanged(file)
                mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
                layout = self.shape, self.stored_dtype, mapped, self.offset, self._strides
                out[...] = np.ndarray(*layout)[slices]
            self.stamp.require_unchanged(file)
        if rest:
            raise UnreadableFileError(f"{self.stamp.path} ended early while it was being read")
