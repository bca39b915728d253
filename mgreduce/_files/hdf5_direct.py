"""Plain and deflated HDF5 chunks, decoded outside the lock that h5py holds for every read."""

import math
import zlib
from typing import Any

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._core.unread import box_shape
from mgreduce._files.chunking import overlaps

DEFLATE, SHUFFLE = 1, 2
PIPELINES = ((), (DEFLATE,), (SHUFFLE, DEFLATE))
# Below this, a Python loop over the chunks costs more than the lock does.
MIN_CHUNK_BYTES = 2**16


def suits_direct_read(dataset: Any, filters: tuple[int, ...]) -> bool:
    chunk_bytes = math.prod(dataset.chunks or [0]) * dataset.dtype.itemsize
    return filters in PIPELINES and chunk_bytes >= MIN_CHUNK_BYTES


def read_direct(dataset: Any, filters: tuple[int, ...], slices: tuple[slice, ...]) -> np.ndarray:
    dtype, chunk_shape = dataset.dtype, dataset.chunks
    box = np.empty(box_shape(slices), native(dtype))
    for cell, inside, outside in overlaps(slices, chunk_shape):
        corner = tuple(i * step for i, step in zip(cell, chunk_shape, strict=True))
        chunk = _decode(dataset.id, corner, filters, math.prod(chunk_shape), dtype.itemsize)
        if chunk is None:
            # HDF5 knows what to deliver, or what is wrong.
            whole = tuple(slice(a, a + n) for a, n in zip(corner, chunk_shape, strict=True))
            box[outside] = dataset[whole][inside]
        else:
            box[outside] = chunk.view(dtype).reshape(chunk_shape)[inside]
    return box


def _decode(
    dataset_id: Any, corner: tuple[int, ...], filters: tuple[int, ...], count: int, itemsize: int
) -> np.ndarray | None:
    """A chunk's bytes. None if it was never written, skipped a filter or is damaged."""
    try:
        # Without a buffer, h5py allocates a random size if no chunk was ever written.
        room = np.empty(count * itemsize + count * itemsize // 8, np.uint8)
        skipped_filters, data = dataset_id.read_direct_chunk(corner, out=room)
        if DEFLATE in filters:
            inflater = zlib.decompressobj()
            data = inflater.decompress(data, count * itemsize + 1)
            if not inflater.eof:
                return None
    except (OSError, RuntimeError, ValueError, zlib.error):
        return None
    if skipped_filters or len(data) != count * itemsize:
        return None
    raw = np.frombuffer(data, np.uint8)
    return (
        np.stack(list(raw.reshape(itemsize, count)), axis=1).ravel() if SHUFFLE in filters else raw
    )
