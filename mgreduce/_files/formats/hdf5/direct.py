"""Plain and deflated HDF5 chunks, decoded outside the lock that h5py holds for every read."""

import math
import operator
import zlib
from typing import Any

import numpy as np

from mgreduce._core.unread import Box
from mgreduce._files.chunking import overlaps

DEFLATE, SHUFFLE = 1, 2
PIPELINES = ((), (DEFLATE,), (SHUFFLE, DEFLATE))
# Below this, a Python loop over the chunks costs more than the lock does.
MIN_CHUNK_BYTES = 2**16


def suits_direct_read(dataset: Any, filters: tuple[int, ...]) -> bool:
    chunk_bytes = math.prod(dataset.chunks or [0]) * dataset.dtype.itemsize
    return filters in PIPELINES and chunk_bytes >= MIN_CHUNK_BYTES


def read_direct(dataset: Any, filters: tuple[int, ...], slices: Box, out: np.ndarray) -> None:
    dtype, chunk_shape = dataset.dtype, dataset.chunks
    for cell, inside, outside in overlaps(slices, chunk_shape):
        corner, target = tuple(map(operator.mul, cell, chunk_shape)), out[outside]
        in_place = (target.shape, target.dtype, target.flags["C"]) == (chunk_shape, dtype, True)
        chunk = target if in_place else np.empty(chunk_shape, dtype)
        if not _decode(dataset.id, corner, filters, chunk.ravel().view(np.uint8), dtype.itemsize):
            # HDF5 knows what to deliver, or what is wrong.
            whole = tuple(slice(a, a + n) for a, n in zip(corner, chunk_shape, strict=True))
            target[...] = dataset[whole][inside]
        elif not in_place:
            target[...] = chunk[inside]


def _decode(
    dataset_id: Any, corner: tuple[int, ...], filters: tuple[int, ...], out: np.ndarray, width: int
) -> bool:
    """Decodes a chunk into `out`. Returns False if it is unwritten, unfiltered or damaged."""
    try:
        # Without a buffer, h5py allocates a random size if no chunk was ever written.
        room = np.empty(len(out) + len(out) // 8, np.uint8) if filters else out
        skipped_filters, data = dataset_id.read_direct_chunk(corner, out=room)
        if DEFLATE in filters:
            inflater = zlib.decompressobj()
            data = inflater.decompress(data, len(out) + 1)
            if not inflater.eof:
                return False
    except (OSError, RuntimeError, ValueError, zlib.error):
        return False
    if skipped_filters or len(data) != len(out):
        return False
    if filters:
        planes = np.frombuffer(data, np.uint8).reshape(width if SHUFFLE in filters else 1, -1)
        for place, plane in enumerate(planes):
            out[place :: len(planes)] = plane
    return True
