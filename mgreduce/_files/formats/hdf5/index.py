"""Where an HDF5 dataset's chunks lie, so that they are read outside the lock that h5py holds."""

import math
import operator
import threading
from array import array
from collections import OrderedDict
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends.reading import dense_strides
from mgreduce._core.stored import Chunk, Codec, Encoding, File, Stored, Unwritten
from mgreduce._core.unread import Box, box_shape
from mgreduce._files.chunking import Shape, first_byte, overlaps
from mgreduce._files.codecs import has_known_sizes
from mgreduce._files.formats import cf
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp

FILTERS = {1: "zlib", 3: "fletcher32", 32001: "blosc", 32004: "hdf5-lz4", 32015: "zstd"}
SHUFFLE, BITSHUFFLE = 2, 32008
BITSHUFFLES = {0: "bitshuffle", 2: "bitshuffle-lz4", 3: "bitshuffle-zstd"}
# Earlier versions of HDF5 leave the user block out of a chunk's offset.
COUNTS_USER_BLOCK = (1, 14, 5)
# The cache is limited by bytes and not by count, since one read may visit thousands of small files.
_MOST_KEPT_BYTES, _BYTES_AN_INDEX = 256 << 20, 16 << 10


def encoding_of(dataset: Any, dtype: np.dtype) -> Encoding | None:
    """How a dataset's chunks are encoded, or None if it has none or only HDF5 can decode them."""
    if not dataset.chunks:
        return None
    properties, codecs = dataset.id.get_create_plist(), []
    for number in reversed(range(properties.get_nfilters())):
        code, _, settings, _ = properties.get_filter(number)
        if code == SHUFFLE and settings:
            codecs.append(Codec("shuffle", settings[0]))
        elif code == BITSHUFFLE:
            _, _, width, block, compressor = (*settings, 0, 0, 0, 0, 0)[:5]
            codecs.append(Codec(BITSHUFFLES.get(compressor, ""), width, block))
        else:
            codecs.append(Codec(FILTERS.get(code, "")))
    if not (all(codec.name for codec in codecs) and has_known_sizes(codecs)):
        return None
    return Encoding(tuple(codecs), math.prod(dataset.chunks) * dtype.itemsize, dtype)


def value_past_the_end(dataset: Any) -> Any:
    """The value of cells between a NetCDF variable's end and that of its unlimited dimension."""
    # HDF5's own fill value is 0 if the variable was written without filling.
    default = cf.DEFAULT_FILLS.get(dataset.dtype.str[1:], dataset.fillvalue)
    return np.array(dataset.attrs.get("_FillValue", default), dataset.dtype).flat[0]


class Hdf5Index(NamedTuple):
    file: File
    encoding: Encoding
    shape: Shape
    chunk_shape: Shape
    # For each chunk in the grid: its offset, its length or 0, and the mask of its skipped filters.
    table: np.ndarray
    fill: Any
    past_the_end: Any

    def chunks_in(self, box: Box) -> list[Stored]:
        parts: list[Stored] = []
        stored_box, place = list(box), [slice(0, n) for n in box_shape(box)]
        for axis, (cut, length) in enumerate(zip(box, self.shape, strict=True)):
            if cut.stop > length:
                kept = max(length - cut.start, 0)
                place[axis] = slice(kept, cut.stop - cut.start)
                parts.append(Unwritten(self.past_the_end, tuple(place)))
                if not kept:
                    return parts
                stored_box[axis], place[axis] = slice(cut.start, length), slice(0, kept)
        inner_first = range(len(box))[::-1]
        strides = dense_strides(self.chunk_shape, self.encoding.dtype.itemsize, inner_first)
        for cell, inside, outside in overlaps(tuple(stored_box), self.chunk_shape):
            offset, length, skipped = self.table[cell].tolist()
            if not length:
                parts.append(Unwritten(self.fill, outside))
                continue
            encoding = _without_skipped(self.encoding, skipped) if skipped else self.encoding
            start = first_byte(inside, strides)
            parts.append(Chunk(self.file, offset, length, encoding, start, strides, outside))
        return parts


@lru_cache(maxsize=64)
def _without_skipped(encoding: Encoding, skipped: int) -> Encoding:
    kept = [codec for bit, codec in enumerate(encoding.codecs[::-1]) if not skipped >> bit & 1]
    return encoding._replace(codecs=tuple(kept[::-1]))


class _Indexes:
    """A cache of recently used indexes. One thread reads an index while the others wait."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[Stamp, str | bytes], Hdf5Index | None] = OrderedDict()
        self._lock, self._bytes = threading.Lock(), 0

    def find(
        self, stamp: Stamp, name: str | bytes, encoding: Encoding, shape: Shape
    ) -> Hdf5Index | None:
        with self._lock:
            if (key := (stamp, name)) not in self._kept:
                while self._bytes > _MOST_KEPT_BYTES:
                    self._bytes -= _cached_bytes(self._kept.popitem(last=False)[1])
                h5py = import_for(stamp.path, "h5py")
                with stamp.reading("HDF5"), h5py.File(stamp.path, "r") as file:
                    index = _read_index(h5py, stamp.file, file[name], encoding, shape)
                self._kept[key] = index
                self._bytes += _cached_bytes(index)
            self._kept.move_to_end(key)
            return self._kept[key]


index_of = _Indexes().find


def _cached_bytes(index: Hdf5Index | None) -> int:
    return _BYTES_AN_INDEX + (index.table.nbytes if index else 0)


def _read_index(
    h5py: Any, file: File, dataset: Any, encoding: Encoding, shape: Shape
) -> Hdf5Index | None:
    """Lists a dataset's chunks. Returns None where HDF5's own list may be wrong."""
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < COUNTS_USER_BLOCK:
        return None
    steps, numbers = np.array(dataset.chunks), array("q")
    dataset.id.chunk_iter(
        lambda c: numbers.extend((*c.chunk_offset, c.byte_offset, c.size, c.filter_mask))
    )
    corners, rows = np.hsplit(np.array(numbers).reshape(-1, len(steps) + 3), [len(steps)])
    offsets, lengths, skipped = rows.T
    # If only a later axis is unlimited, HDF5's newest format lists 0 for all the axes before it.
    axis = dataset.maxshape.index(None) if dataset.maxshape.count(None) == 1 else 0
    if any(map(operator.gt, dataset.maxshape[:axis], steps)) and not corners[:, :axis].any():
        return None
    # A file may leave the chunks at its edges unfiltered, which h5py has no way to ask.
    is_at_edge = (corners + steps > dataset.shape).any(axis=1)
    if encoding.codecs and (is_at_edge & (lengths == encoding.nbytes) & (skipped == 0)).any():
        return None
    if (corners >= dataset.shape).any() or (lengths > file.size - offsets).any():
        return None
    grid, cells = -(-np.array(dataset.shape) // steps), tuple((corners // steps).T)
    table, fill = np.zeros((*grid, 3), np.int64), None
    table[cells] = rows
    if len(rows) < grid.prod():
        # It depends on the dataset's fill time too, so HDF5 is asked for one unwritten value.
        unwritten = np.setdiff1d(np.arange(len(rows) + 1), np.ravel_multi_index(cells, grid))[0]
        fill = dataset[tuple(np.unravel_index(unwritten, grid) * steps)]
    past_the_end = None if shape == dataset.shape else value_past_the_end(dataset)
    return Hdf5Index(file, encoding, dataset.shape, dataset.chunks, table, fill, past_the_end)
