"""Reads boxes of a Zarr array."""

import uuid
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np

from mgreduce._core.unread import Box, Grid
from mgreduce._files.chunking import join_chunks_or_shards
from mgreduce._files.errors import blamed_on
from mgreduce._files.formats.zarr.direct import SimpleEncoding
from mgreduce._files.formats.zarr.fetched import Folder, Store, open_fetched
from mgreduce._files.source import StoredArray


@dataclass(frozen=True)
class ZarrSource(StoredArray):
    store: Store
    path: str
    # In JSON, as it was checked for pickle codecs. It is never read again.
    metadata: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    # A remote store has no stamp to give each opening its own keys.
    opening: uuid.UUID = field(default_factory=uuid.uuid4)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored = self.stored_chunks, self.shards
        return join_chunks_or_shards(self.shape, *stored, self.dtype.itemsize, max_bytes)

    def grid(self, box: Box) -> Grid | None:
        corner = (0,) * len(self.shape)
        if not isinstance(self.store, Folder):
            # So that a slice with steps fetches none of the files that it passes over.
            return Grid(self.shards or self.stored_chunks, corner)
        return _simple_encoding(self.store, self.metadata) and Grid(self.stored_chunks, corner)

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        with blamed_on(str(self.store), "Zarr"):
            if isinstance(self.store, Folder):
                self.store.metadata_file.require_unchanged()
                if encoding := _simple_encoding(self.store, self.metadata):
                    return encoding.read_into(slices, out)
            array = open_fetched(self.store, self.path, self.metadata)
            try:
                out[...] = array[slices]
            finally:
                array.store.fs.finish()


@lru_cache(maxsize=256)
def _simple_encoding(folder: Folder, metadata: str) -> SimpleEncoding | None:
    """Cached, since opening an array can take longer than decoding a chunk."""
    return SimpleEncoding.of(Path(str(folder)), open_fetched(folder, "", metadata))
