"""An array whose values follow one another inside a gzip stream.

A stream can only be decompressed forwards. Each process keeps copies of the decompressor at
intervals, so reading every chunk, in any order, costs it about two passes at most.
"""

import gzip
import math
import threading
import zlib
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np

from mgreduce._core.unread import Box, box_shape
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.contiguous import ContiguousSource, UnchunkedSource
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

GZIP_MAGIC = b"\x1f\x8b\x08"
GZIP_WINDOW = 16 + zlib.MAX_WBITS
HEAD_BYTES = 1024
# Deflate's best case: 258 bytes from 2 bits.
MAX_EXPANSION = 1032
INPUT_BYTES = 2**16
STEP_BYTES = 2**20
# A checkpoint takes about 100 kB.
MAX_CHECKPOINTS = 256
MAX_FILES_INDEXED = 8


def read_head(path: Path) -> tuple[bytes, bool]:
    """A file's first bytes, from inside its gzip stream if it is one, and whether it is."""
    with path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head.startswith(GZIP_MAGIC):
        return head, False
    try:
        with gzip.open(path) as unpacked:
            return unpacked.read(HEAD_BYTES), True
    except (EOFError, zlib.error, gzip.BadGzipFile):
        # Raw binary can begin with the same three bytes, so this is not yet an error.
        return b"", True


def open_unchunked(
    stamp: Stamp,
    gzipped: bool,
    offset: int,
    shape: tuple[int, ...],
    dtype: np.dtype,
    order: Literal["C", "F"],
) -> StoredArray:
    return (GzipSource if gzipped else ContiguousSource)(stamp, offset, shape, dtype, order)


@dataclass(frozen=True)
class GzipSource(UnchunkedSource):
    def __post_init__(self) -> None:
        if self._end > self.stamp.size * MAX_EXPANSION:
            raise UnreadableFileError(
                f"{self.stamp.path} is truncated: its header claims {self._end:,} bytes, more "
                f"than {self.stamp.size:,} bytes of gzip can hold"
            )

    def read(self, slices: Box) -> np.ndarray:
        slices = self._slowest_first(slices)
        box = np.empty(box_shape(slices), self.dtype)
        if box.size:
            index = _index_of(self.stamp, max(STEP_BYTES, self._end // MAX_CHECKPOINTS))
            # One thread at a time, or each would decompress the same stretch to get past it.
            with self.stamp.reading("gzip"), index.lock, self.stamp.path.open("rb") as file:
                stream = _Stream(file, index)
                self._fill(box, stream, self.offset, self._slowest_first(self.shape), slices)
                if stream.position == self._end:
                    stream.verify_rest()
        return box.T if self.order == "F" else box

    def _fill(
        self,
        out: np.ndarray,
        stream: "_Stream",
        start: int,
        shape: tuple[int, ...],
        slices: Box,
    ) -> None:
        """Copy part of a C-ordered array that begins at byte `start`, a few rows at a time."""
        row_bytes = math.prod(shape[1:]) * self.dtype.itemsize
        rows_a_step = max(1, STEP_BYTES // row_bytes)
        for row in range(0, len(out), rows_a_step):
            position = start + (slices[0].start + row) * row_bytes
            if row_bytes > STEP_BYTES:
                self._fill(out[row], stream, position, shape[1:], slices[1:])
            else:
                part = out[row : row + rows_a_step]
                rows = np.frombuffer(
                    stream.read(position, len(part) * row_bytes), self.stored_dtype
                )
                part[...] = rows.reshape(len(part), *shape[1:])[:, *slices[1:]]

    @property
    def _end(self) -> int:
        return self.offset + math.prod(self.shape) * self.dtype.itemsize


class _Checkpoint(NamedTuple):
    file_position: int
    decompressor: Any


class _Index:
    """Checkpoint n resumes a stream at decompressed byte ``n * spacing``."""

    def __init__(self, spacing: int) -> None:
        self.spacing = spacing
        self.checkpoints = [_Checkpoint(0, zlib.decompressobj(GZIP_WINDOW))]
        self.lock = threading.Lock()


@lru_cache(maxsize=MAX_FILES_INDEXED)
def _index_of(stamp: Stamp, spacing: int) -> _Index:
    return _Index(spacing)


class _Stream:
    """Reads at rising positions, using and extending an index."""

    def __init__(self, file: BinaryIO, index: _Index) -> None:
        self._file, self._index = file, index
        self._resume(0)

    def read(self, position: int, count: int) -> bytes:
        nearest = min(position // self._index.spacing, len(self._index.checkpoints) - 1)
        if nearest * self._index.spacing > self.position:
            self._resume(nearest)
        while self.position < position:
            self._advance(position - self.position)
        parts = []
        while self.position < position + count:
            parts.append(self._advance(position + count - self.position))
        return b"".join(parts)

    def verify_rest(self) -> None:
        """Decompresses to the stream's end, since zlib compares the checksum only there."""
        while not self._decompressor.eof:
            self._decompress(STEP_BYTES)

    def _resume(self, number: int) -> None:
        checkpoint = self._index.checkpoints[number]
        self._file.seek(checkpoint.file_position)
        self._decompressor, self._input = checkpoint.decompressor.copy(), b""
        self.position = number * self._index.spacing

    def _advance(self, most: int) -> bytes:
        checkpoints = self._index.checkpoints
        next_checkpoint = len(checkpoints) * self._index.spacing
        data = self._decompress(min(most, STEP_BYTES, next_checkpoint - self.position))
        self.position += len(data)
        if self.position == next_checkpoint:
            consumed = self._file.tell() - len(self._input)
            checkpoints.append(_Checkpoint(consumed, self._decompressor.copy()))
        return data

    def _decompress(self, most: int) -> bytes:
        if self._decompressor.eof:  # bgzip writes several streams in a row.
            self._decompressor = zlib.decompressobj(GZIP_WINDOW)
        given = self._input or self._file.read(INPUT_BYTES)
        data = self._decompressor.decompress(given, most)
        if not given and not data:
            raise EOFError("the data ends early")
        ended = self._decompressor.eof
        self._input = (
            self._decompressor.unused_data if ended else self._decompressor.unconsumed_tail
        )
        return data
