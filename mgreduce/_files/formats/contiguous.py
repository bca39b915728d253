"""An array stored uncompressed in one run of a file."""

import math
import os
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._core.unread import box_shape
from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.stamp import FileVersion


@dataclass(frozen=True)
class ContiguousSource:
    path: Path
    version: FileVersion
    offset: int
    shape: tuple[int, ...]
    stored_dtype: np.dtype
    order: Literal["C", "F"]

    def __post_init__(self) -> None:
        needed = math.prod(self.shape) * self.stored_dtype.itemsize
        held = self.version.size - self.offset
        if needed > held:
            raise UnreadableFileError(
                f"{self.path} is truncated: an array of shape {self.shape} and dtype "
                f"{self.stored_dtype} takes {needed:,} bytes, and it holds {held:,}"
            )

    def __dask_tokenize__(self) -> object:
        return repr(astuple(self))

    @property
    def dtype(self) -> np.dtype:
        # CuPy, and much else downstream, knows only the native byte order.
        return native(self.stored_dtype)

    @property
    def grain(self) -> tuple[int, ...]:
        return (1,) * len(self.shape)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        """Whole fast axes, an even share of the next, and 1 along the rest: a single run."""
        slowest_first = slice(None, None, -1 if self.order == "F" else 1)
        shape = self.shape[slowest_first]
        return join_stored_chunks(shape, self.grain, self.dtype.itemsize, max_bytes)[slowest_first]

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        stored = np.empty(box_shape(slices), self.stored_dtype, self.order)
        self.read_into(slices, stored)
        return stored.astype(self.dtype, copy=False)

    def read_into(self, slices: tuple[slice, ...], out: np.ndarray) -> None:
        if out.nbytes == 0:
            return
        first = self._position([part.start for part in slices])
        last = self._position([part.stop - 1 for part in slices])
        is_as_stored = out.dtype == self.stored_dtype and out.flags[self.order]
        # With few system calls, since a thread waits for the GIL after each.
        with self.path.open("rb", buffering=0) as file:
            rest = None
            if is_as_stored and last - first + 1 == out.size:
                file.seek(self.offset + first * out.itemsize)
                rest = out.ravel(self.order).view(np.uint8).data
                while rest and (held := file.readinto(rest)):
                    rest = rest[held:]
            else:
                # A box of many short runs would take a system call each.
                self._require_unchanged(file)
                layout = self.offset, self.shape, self.order
                out[...] = np.memmap(file, self.stored_dtype, "r", *layout)[slices]
            self._require_unchanged(file)
        if rest:
            raise UnreadableFileError(f"{self.path} ended early while it was being read")

    def _require_unchanged(self, file: BinaryIO) -> None:
        self.version.require_unchanged(self.path, os.fstat(file.fileno()))

    def _position(self, index: list[int]) -> int:
        """How many elements lie before this one in the file."""
        axes, position = range(len(self.shape)), 0
        for axis in reversed(axes) if self.order == "F" else axes:
            position = position * self.shape[axis] + index[axis]
        return position
