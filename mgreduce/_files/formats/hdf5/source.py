"""Reads boxes of an HDF5 dataset."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from mgreduce._core.stored import Encoding, Stored
from mgreduce._core.unread import Box, Grid
from mgreduce._files.chunking import join_for_decoding
from mgreduce._files.codecs import can_decode, read_chunks
from mgreduce._files.errors import blamed_on
from mgreduce._files.formats.hdf5.index import index_of, value_past_the_end
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

# Below this, a Python loop over the chunks costs more than h5py's lock does.
MIN_CHUNK_BYTES = 2**15


@dataclass(frozen=True)
class Hdf5Source(StoredArray):
    stamp: Stamp
    dataset: str | bytes
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_chunks: tuple[int, ...] | None
    # HDF5's codes for its filters. A virtual dataset has those of its sources.
    filters: tuple[int, ...]
    # How its chunks are encoded, or None if only HDF5 can read them.
    encoding: Encoding | None
    # The files that a virtual dataset draws on.
    linked: tuple[Stamp, ...]

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored = self.stored_chunks or (1,) * len(self.shape)
        return join_for_decoding(self, stored, max_bytes)

    def grid(self, box: Box) -> Grid | None:
        """The stored chunks, unless h5py reads them: under its lock, parts would gain nothing."""
        avoids_h5py = self.decoder == "gpu" or self._suits_threads
        return Grid.of(self.stored_chunks) if self.stored_chunks and avoids_h5py else None

    @property
    def _suits_threads(self) -> bool:
        encoding = self.encoding
        return encoding is not None and encoding.nbytes >= MIN_CHUNK_BYTES and can_decode(encoding)

    def chunks_in(self, box: Box) -> list[Stored] | None:
        with blamed_on(self.stamp.path, "HDF5"):
            self.stamp.require_unchanged()
            index = self.encoding and index_of(self.stamp, self.dataset, self.encoding, self.shape)
        return index.chunks_in(box) if index else None

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        if self._suits_threads:
            # After any failure, h5py reads the box below, and gives its values or the error.
            with suppress(Exception):
                if (parts := self.chunks_in(slices)) is not None:
                    return read_chunks(parts, out)
        h5py = import_for(self.stamp.path, "h5py")
        if any(c >= h5py.h5z.FILTER_RESERVED and c != h5py.h5z.FILTER_LZF for c in self.filters):
            import_for(self.stamp.path, "hdf5plugin")
        # h5py holds a lock of its own around every call.
        with self.stamp.reading("HDF5"), h5py.File(self.stamp.path, "r") as file:
            for stamp in self.linked:
                stamp.require_unchanged()
            dataset = file[self.dataset]
            written = np.asarray(dataset[slices])
            if written.shape != out.shape:
                out[...] = value_past_the_end(dataset)
            out[tuple(map(slice, written.shape))] = written
