"""C-ordered arrays in an open file, with only a few megabytes of them in memory."""

import math
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO

import numpy as np

from mgreduce._files.writers.layout import Blocks, Box, OutputLayout

SLAB_LENGTH = 2**16
WINDOW_BYTES = MAX_BYTES_IN_MEMORY = 2**22
# Copying this much costs about as much as one more write.
BYTES_WORTH_A_WRITE = 2**15


@dataclass(frozen=True)
class FlatArray:
    """A C-ordered array in a file. It uses no memory map, which would crash on a full disk."""

    file: IO[bytes]
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype

    def put(self, box: Box, block: np.ndarray) -> None:
        steps = [math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        start = sum(part.start * step for part, step in zip(box, steps, strict=True))
        if block.size:
            self._scatter(start, steps, block)

    def read(self, start: int, stop: int) -> np.ndarray:
        """Values by their position in C order. Those not yet written are 0."""
        size = (stop - start) * self.dtype.itemsize
        self.file.seek(self.offset + start * self.dtype.itemsize)
        return np.frombuffer(bytearray(self.file.read(size).ljust(size, b"\0")), self.dtype)

    def slabs(self) -> Iterator[np.ndarray]:
        size = math.prod(self.shape)
        for start in range(0, size, SLAB_LENGTH):
            yield self.read(start, min(start + SLAB_LENGTH, size))

    def split(self, shape: tuple[int, ...]) -> list["FlatArray"]:
        """The array as consecutive arrays of this shape."""
        size = math.prod(shape)
        offsets = (at * self.dtype.itemsize for at in range(0, math.prod(self.shape), size))
        return [replace(self, offset=self.offset + offset, shape=shape) for offset in offsets]

    def _scatter(self, start: int, steps: list[int], block: np.ndarray) -> None:
        span = 1 + sum((n - 1) * step for n, step in zip(block.shape, steps, strict=True))
        span_bytes = span * self.dtype.itemsize
        if span == block.size:
            self._write(start, block)
        elif span_bytes <= min(WINDOW_BYTES, self._count_runs(block) * BYTES_WORTH_A_WRITE):
            window = self.read(start, start + span)
            strides = [step * self.dtype.itemsize for step in steps]
            np.ndarray(block.shape, self.dtype, window, strides=strides)[...] = block
            self._write(start, window)
        else:
            axis = next(axis for axis, length in enumerate(block.shape) if length > 1)
            first, second = np.array_split(block, 2, axis)
            self._scatter(start, steps, first)
            self._scatter(start + first.shape[axis] * steps[axis], steps, second)

    def _count_runs(self, block: np.ndarray) -> int:
        last_cut = max(axis for axis, n in enumerate(block.shape) if n != self.shape[axis])
        return math.prod(block.shape[:last_cut])

    def _write(self, start: int, values: np.ndarray) -> None:
        self.file.seek(self.offset + start * self.dtype.itemsize)
        self.file.write(np.ascontiguousarray(values, self.dtype).reshape(-1).view(np.uint8).data)


@dataclass(frozen=True)
class Spool:
    """Holds the results for a format that must be written from start to end."""

    arrays: dict[str, FlatArray]

    def put(self, box: Box, blocks: Blocks) -> None:
        for name, block in blocks.items():
            self.arrays[name].put(box, block)


@contextmanager
def open_spool(layouts: Sequence[OutputLayout], folder: Path | None) -> Iterator[Spool]:
    """A large result goes to a nameless file in `folder`, by default the temporary one."""
    with tempfile.SpooledTemporaryFile(dir=str(folder) if folder else None) as file:
        if sum(layout.nbytes for layout in layouts) > MAX_BYTES_IN_MEMORY:
            file.rollover()
        arrays, offset = {}, 0
        for layout in layouts:
            for variable in layout.variables:
                arrays[variable.name] = FlatArray(file, offset, layout.shape, variable.dtype)
                offset += layout.size * variable.dtype.itemsize
        yield Spool(arrays)
