"""Chunks that line up with a file's own, and the limits on their number."""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

from mgreduce._core.unread import Box, Readable, stacking_axes
from mgreduce._files.errors import UnreadableFileError, printable

# 128 TiB in chunks of Dask's default size, and a quarter of an hour of a scheduler's time.
MAX_CHUNKS = 1_000_000
MAX_STORED_CHUNKS = 100_000_000
# A stored chunk is decoded whole, and a header can claim any size for it.
MAX_STORED_CHUNK_BYTES = 2**32
# Zarr and HDF5 keep kilobytes of bookkeeping for each stored chunk in a read.
MAX_STORED_CHUNKS_A_READ = 4096
# The most bytes in one read, by decoder. The CPU's limit fits one of the buffers that feed a GPU.
# From 32 MiB, glibc gives fresh pages, which halve the speed of decoding. A GPU's decoder needs
# many stored chunks at once, so it has no limit.
READ_BYTES = {"cpu": 16 * 2**20, "gpu": sys.maxsize}

Shape = tuple[int, ...]


def join_stored_chunks(shape: Shape, stored: Shape, itemsize: int, max_bytes: int) -> Shape:
    """As many whole stored chunks as fit, and at least one. Small ones join along the last axes."""
    if 0 in shape or not itemsize:
        return shape
    joined = list(map(min, shape, stored))
    room = max(1, max_bytes // (math.prod(joined) * itemsize))
    if math.prod(stored) > 1:
        room = min(room, MAX_STORED_CHUNKS_A_READ)
    inner_first = range(len(shape))[::-1]
    for axis in dict.fromkeys([*stacking_axes(joined, itemsize, inner_first), *inner_first]):
        count = _ceil_div(shape[axis], stored[axis])
        taken = _ceil_div(count, _ceil_div(count, room))
        joined[axis] = min(shape[axis], taken * stored[axis])
        if taken < count:
            break
        room //= count
    return tuple(joined)


def join_for_decoding(source: Readable, stored: Shape, max_bytes: int) -> Shape:
    """Joins stored chunks as suits the decoder, or further if that would make too many tasks."""
    shape, itemsize = source.shape, source.dtype.itemsize
    wanted = max(READ_BYTES[source.decoder], math.prod(shape) * itemsize // (MAX_CHUNKS // 10))
    return join_stored_chunks(shape, stored, itemsize, min(max_bytes, wanted))


def overlaps(box: Box, stored: Shape) -> Iterator[tuple[Shape, Box, Box]]:
    """Each stored chunk in a box: its place in the grid, and the overlap in it and in the box."""
    along_axes = []
    for part, step in zip(box, stored, strict=True):
        along = []
        for i in range(part.start // step, _ceil_div(part.stop, step)):
            start, stop = max(i * step, part.start), min((i + 1) * step, part.stop)
            inside = slice(start - i * step, stop - i * step)
            along.append((i, inside, slice(start - part.start, stop - part.start)))
        along_axes.append(along)
    for by_axis in itertools.product(*along_axes):
        cell, in_chunk, in_box = zip(*by_axis, strict=True) if by_axis else ((), (), ())
        yield cell, in_chunk, in_box


def first_byte(inside: Box, strides: Shape) -> int:
    """The offset of the box `inside` within a decoded chunk that has these strides."""
    return sum(map(operator.mul, [cut.start for cut in inside], strides))


def join_chunks_or_shards(
    source: Readable, stored: Shape, shard: Shape | None, max_bytes: int
) -> Shape:
    """Whole shards, or chunks that divide a shard evenly, so that no read straddles two."""
    itemsize = source.dtype.itemsize
    if not shard or math.prod(map(min, shard, source.shape)) * itemsize <= max_bytes:
        return join_for_decoding(source, shard or stored, max_bytes)
    wanted = join_stored_chunks(shard, stored, itemsize, max_bytes)
    return tuple(
        next(length for length in range(most, 0, -step) if whole % length == 0)
        for whole, step, most in zip(shard, stored, wanted, strict=True)
    )


def check_stored_chunks(path: Path | str, shape: Shape, dtype: np.dtype, stored: Shape) -> None:
    if (count := math.prod(map(_ceil_div, shape, stored))) > MAX_STORED_CHUNKS:
        raise UnreadableFileError(
            f"{path} claims {count:,} stored chunks, and the limit is {MAX_STORED_CHUNKS:,}"
        )
    if (size := math.prod(stored) * dtype.itemsize) > MAX_STORED_CHUNK_BYTES:
        raise UnreadableFileError(
            f"{path} claims stored chunks of {size:,} bytes each, "
            f"and the limit is {MAX_STORED_CHUNK_BYTES:,}"
        )


def choose_chunks(
    path: Path | str, shape: Shape, dtype: np.dtype, chunks: Any, natural: Callable[[int], Shape]
) -> tuple[Shape, ...]:
    """Dask's chunk tuples for `chunks`. Too many chunks raise before any tuple is built."""
    requests = _request_per_axis(chunks, len(shape))
    if automatic := [request for request in requests if isinstance(request, str)]:
        sizes = [size for size in automatic if size != "auto"]
        max_bytes = parse_bytes(sizes[0] if sizes else dask.config.get("array.chunk-size"))
        if len(automatic) == len(shape):
            requests = list(natural(max_bytes))
        else:
            # Dask sizes the automatic axes around the others, and builds tuples as it does.
            fewest = math.prod(length or 1 for length in shape) * dtype.itemsize // max_bytes
            given = [None if isinstance(request, str) else request for request in requests]
            _check_count(path, shape, max(fewest, math.prod(map(_count_along, shape, given))))
            requests = normalize_chunks(tuple(requests), shape, dtype=dtype)
    _check_count(path, shape, math.prod(map(_count_along, shape, requests)))
    return normalize_chunks(tuple(requests), shape, dtype=dtype)


def _check_count(path: Path | str, shape: Shape, count: int) -> None:
    if count > MAX_CHUNKS:
        raise ValueError(
            f"{printable(path)} has shape {shape}, which makes {count:,} chunks, and the limit "
            f"is {MAX_CHUNKS:,}: ask for larger chunks"
        )


def _request_per_axis(chunks: Any, ndim: int) -> list[Any]:
    if isinstance(chunks, dict):
        if unknown := [axis for axis in chunks if axis not in range(-ndim, ndim)]:
            raise ValueError(f"chunks names axis {unknown[0]!r} of an array with {ndim} axes")
        return [chunks.get(axis, chunks.get(axis - ndim)) for axis in range(ndim)]
    if not isinstance(chunks, tuple | list):
        return [chunks] * ndim
    if ndim == 1 and len(chunks) > 1:
        return [tuple(chunks)]
    if len(chunks) != ndim:
        raise ValueError(f"chunks has {len(chunks)} entries for an array with {ndim} axes")
    return list(chunks)


def _count_along(length: int, request: Any) -> int:
    if isinstance(request, tuple | list):
        return len(request)
    if request is None or request == -1 or length == 0:
        return 1
    if request < 1:
        raise ValueError(f"a chunk's length must be positive or -1, not {request}")
    return _ceil_div(length, int(request))


def _ceil_div(length: int, piece: int) -> int:
    return -(-length // piece)
