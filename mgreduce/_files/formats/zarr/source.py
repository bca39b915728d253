"""Reads boxes of a Zarr array."""

import uuid
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from mgreduce._core.stored import Stored
from mgreduce._core.unread import Box, Grid
from mgreduce._files.chunking import join_chunks_or_shards
from mgreduce._files.codecs import read_chunks
from mgreduce._files.errors import blamed_on
from mgreduce._files.formats.zarr.fetched import Folder, Store, open_fetched
from mgreduce._files.formats.zarr.index import ZarrIndex
from mgreduce._files.source import StoredArray


@dataclass(frozen=True)
class ZarrSource(StoredArray):
    store: Store
    path: str
    # The JSON that was checked for pickle codecs. The file is never read again, as it may change.
    metadata: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_chunks: tuple[int, ...]
    shards: tuple[int, ...] | None
    # A remote store has no stamp to give each opening its own keys.
    opening: uuid.UUID = field(default_factory=uuid.uuid4)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        return join_chunks_or_shards(self, self.stored_chunks, self.shards, max_bytes)

    def grid(self, box: Box) -> Grid | None:
        if not isinstance(self.store, Folder):
            # So that a slice with steps fetches none of the files that it passes over.
            return Grid.of(self.shards or self.stored_chunks)
        return Grid.of(self.stored_chunks) if _index_of(self.store, self.metadata) else None

    def chunks_in(self, box: Box) -> list[Stored] | None:
        if not isinstance(self.store, Folder):
            return None
        with blamed_on(str(self.store), "Zarr"):
            self.store.metadata_file.require_unchanged()
            index = _index_of(self.store, self.metadata)
            return list(index.chunks_in(box)) if index else None

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        with blamed_on(str(self.store), "Zarr"):
            # Zarr's own reads all pass through one event loop a process, which copies every chunk.
            if (parts := self.chunks_in(slices)) is not None:
                return read_chunks(parts, out)
            array = open_fetched(self.store, self.path, self.metadata)
            try:
                out[...] = array[slices]
            finally:
                array.store.fs.finish()


@lru_cache(maxsize=256)
def _index_of(folder: Folder, metadata: str) -> ZarrIndex | None:
    """Cached, since opening an array can take longer than decoding a chunk."""
    return ZarrIndex.of(str(folder), open_fetched(folder, "", metadata))
