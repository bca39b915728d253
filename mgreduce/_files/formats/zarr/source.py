"""Reads boxes of a Zarr array in a local folder."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._core.unread import Box, Grid, box_shape
from mgreduce._files.chunking import join_chunks_or_shards
from mgreduce._files.errors import blamed_on
from mgreduce._files.formats.zarr.damage import check_chunk_files
from mgreduce._files.formats.zarr.direct import SimpleEncoding
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp


@dataclass(frozen=True)
class ZarrSource:
    metadata: Stamp
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_chunks: tuple[int, ...]
    shards: tuple[int, ...] | None

    def __dask_tokenize__(self) -> object:
        return repr(self)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored = self.stored_chunks, self.shards
        return join_chunks_or_shards(self.shape, *stored, self.dtype.itemsize, max_bytes)

    def grid(self, box: Box) -> Grid | None:
        return self._grid

    @cached_property
    def _grid(self) -> Grid | None:
        with self._opened() as (_, encoding):
            return encoding and Grid(self.stored_chunks, (0,) * len(self.shape))

    def read(self, slices: Box) -> np.ndarray:
        self.read_into(slices, box := np.empty(box_shape(slices), self.dtype))
        return box

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        with self._opened() as (array, encoding):
            # This also keeps out a pickle codec added since the metadata was checked.
            self.metadata.require_unchanged()
            if encoding:
                encoding.read_into(slices, out)
            else:
                check_chunk_files(self.metadata.path.parent, array, slices)
                out[...] = array[slices]

    @contextmanager
    def _opened(self) -> Iterator[tuple[Any, SimpleEncoding | None]]:
        with blamed_on(self.metadata.path.parent, "Zarr"):
            with _turn_to_open(self.metadata):
                opened = _opened_once(self.metadata)
            yield opened


# All threads start together, and each would open the array.
_turn_to_open = lru_cache(maxsize=256)(lambda metadata: threading.Lock())


@lru_cache(maxsize=256)
def _opened_once(metadata: Stamp) -> tuple[Any, SimpleEncoding | None]:
    """Opening takes as long as decoding a megabyte. An array holds no file open."""
    metadata.require_unchanged()
    array = open_array(metadata.path)
    return array, SimpleEncoding.of(metadata.path.parent, array)


def open_array(metadata_file: Path) -> Any:
    folder = metadata_file.parent
    zarr = import_for(folder, "zarr")
    store = zarr.storage.LocalStore(folder, read_only=True)
    return zarr.open_array(store, mode="r", zarr_format=2 if metadata_file.name == ".zarray" else 3)
