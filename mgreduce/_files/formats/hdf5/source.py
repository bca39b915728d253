"""Reads boxes of an HDF5 dataset."""

from dataclasses import dataclass

import numpy as np

from mgreduce._core.unread import Box
from mgreduce._files.chunking import join_for_decoding
from mgreduce._files.formats import cf
from mgreduce._files.formats.hdf5.direct import read_direct
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp


@dataclass(frozen=True)
class Hdf5Source(StoredArray):
    stamp: Stamp
    dataset: str | bytes
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_chunks: tuple[int, ...] | None
    # For a virtual dataset, those of its sources.
    filters: tuple[int, ...]
    direct: bool
    # The files that a virtual dataset draws on.
    linked: tuple[Stamp, ...]

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored = self.stored_chunks or (1,) * len(self.shape)
        return join_for_decoding(self.shape, stored, self.dtype.itemsize, max_bytes)

    @property
    def grain(self) -> tuple[int, ...] | None:
        """Other reads take turns, so parts would gain nothing."""
        return self.stored_chunks if self.direct else None

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        h5py = import_for(self.stamp.path, "h5py")
        if any(c >= h5py.h5z.FILTER_RESERVED and c != h5py.h5z.FILTER_LZF for c in self.filters):
            import_for(self.stamp.path, "hdf5plugin")
        # h5py holds a lock of its own around every call.
        with self.stamp.reading("HDF5"), h5py.File(self.stamp.path, "r") as file:
            for stamp in self.linked:
                stamp.require_unchanged()
            dataset = file[self.dataset]
            if self.direct:
                return read_direct(dataset, self.filters, slices, out)
            written = np.asarray(dataset[slices])
            if written.shape != out.shape:
                # A NetCDF variable can end before its unlimited dimension does.
                # HDF5's own fill value is 0 if the variable was written without filling.
                default = cf.DEFAULT_FILLS.get(self.dtype.str[1:], dataset.fillvalue)
                out[...] = np.array(dataset.attrs.get("_FillValue", default), self.dtype).flat[0]
            out[tuple(map(slice, written.shape))] = written
