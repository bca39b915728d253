"""Where a file keeps a box of values, and how it encodes them. Each device has its own decoder."""

import os
from collections.abc import Iterable, Iterator
from io import FileIO
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np

Box = tuple[slice, ...]  # each with a start, a stop and no step
Decoder = Literal["cpu", "gpu"]

# Linux and macOS fill no more buffers than this in one call.
_MOST_BUFFERS = 1024


class Codec(NamedTuple):
    """One step of an encoding. The names, and what the bytes hold:

    zlib, gzip: Deflate in that wrapper, which ends with a checksum of the decoded bytes.
    zstd, blosc, lzma, lzw, packbits: a stream of that format. Blosc is version 1.
    lz4: the decoded size in 4 little-endian bytes, and one block, as numcodecs writes.
    hdf5-lz4: the blocks of HDF5's filter 32004, after its header.
    bitshuffle, bitshuffle-lz4, bitshuffle-zstd: the blocks of HDF5's filter 32008.
    shuffle: the first bytes of all elements, then their second ones, and so on.
    crc32c, fletcher32: the bytes, and then their checksum in 4 more.
    differences, float-differences: rows after TIFF's predictor 2 or 3.
    """

    name: str
    width: int = 0  # for shuffles and differences: the bytes of an element
    run: int = 0  # the elements in a row of differences, or in a block of bitshuffle (0: default)
    lag: int = 0  # for differences: the elements in a pixel
    # Only for the CPU: several streams in one chunk, each as its offset, length and decoded size.
    streams: tuple[tuple[int, int, int], ...] = ()


class Encoding(NamedTuple):
    codecs: tuple[Codec, ...]  # in the order in which they are undone
    nbytes: int  # once decoded
    dtype: np.dtype  # with the byte order of the decoded values
    # A value that may be data or missing, and the error to raise on finding it.
    suspect: tuple[float, str] | None = None
    padding: int = 0  # the further bytes that an intact stream may give, as a TIFF's last strip may


class File(NamedTuple):
    """A file as it was when its chunks were listed."""

    path: str
    size: int
    modified_ns: int


class Chunk(NamedTuple):
    """Bytes that decode together, and the part of a box that they hold.

    That part is ``np.ndarray(box_shape(place), encoding.dtype, decoded, start, strides)``.
    """

    file: File
    offset: int
    length: int
    encoding: Encoding
    start: int
    strides: tuple[int, ...]
    place: Box  # from the corner of the box


class Unwritten(NamedTuple):
    """A part of a box for which the file has no bytes."""

    value: Any
    place: Box


Stored = Chunk | Unwritten


def stacked_at(parts: Iterable[Stored], at: int) -> Iterator[Stored]:
    """Gives the parts of a box a new first axis, on which they lie at index `at`."""
    for part in parts:
        part = part._replace(place=(slice(at, at + 1), *part.place))
        yield part._replace(strides=(0, *part.strides)) if isinstance(part, Chunk) else part


def read_stored(chunks: Iterable[Chunk], targets: Iterable[np.ndarray]) -> None:
    """Reads each chunk's bytes into its target, of that length. Raises if a file has changed."""
    for file, group in groupby(zip(chunks, targets, strict=True), lambda pair: pair[0].file):
        # A thread waits for the GIL after each system call, and so this makes as few as it can.
        descriptor = os.open(file.path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
        try:
            pairs = list(group)
            if not _has_read_whole(file, descriptor, pairs):
                _read_ranges(file, descriptor, pairs)
        finally:
            os.close(descriptor)


def _has_read_whole(file: File, descriptor: int, pairs: list[tuple[Chunk, np.ndarray]]) -> bool:
    """Tries to read a file that is one chunk. Asking for a byte more shows if its size changed."""
    chunk, target = pairs[0]
    is_whole = len(pairs) == 1 and chunk.length == file.size
    return is_whole and _read(descriptor, [target.data, memoryview(bytearray(1))], 0) == file.size


def _read_ranges(file: File, descriptor: int, pairs: list[tuple[Chunk, np.ndarray]]) -> None:
    """Reads chunks of one file. Neighbours share a system call."""
    start, end, buffers = 0, 0, list[memoryview]()
    for chunk, target in pairs:
        if chunk.offset != end or len(buffers) == _MOST_BUFFERS:
            _fill(file, descriptor, start, buffers)
            start, buffers = chunk.offset, []
        buffers.append(target.data)
        end = chunk.offset + chunk.length
    _fill(file, descriptor, start, buffers)
    status = os.fstat(descriptor)
    if (status.st_size, status.st_mtime_ns) != (file.size, file.modified_ns):
        raise OSError(f"{file.path} has changed while it was being read: open it again")


def _read(descriptor: int, buffers: list[memoryview], offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, buffers, offset)
    file = FileIO(descriptor, closefd=False)  # Windows
    file.seek(offset)
    return file.readinto(buffers[0]) or 0


def _fill(file: File, descriptor: int, offset: int, buffers: list[memoryview]) -> None:
    """Fills the buffers. A read may stop early on Lustre or FUSE, and anywhere at 2 GiB."""
    while buffers:
        if not (count := _read(descriptor, buffers, offset)):
            raise OSError(f"{file.path} is truncated: it ends within a chunk")
        offset += count
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        if count:
            buffers[0] = buffers[0][count:]
