"""Reads boxes of a Zarr array in a local folder."""

import hashlib
import math
import os
import uuid
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.chunking import join_for_decoding, split_shard
from mgreduce._files.errors import blamed_on
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp
from mgreduce._files.zarr_damage import check_chunk_files
from mgreduce._files.zarr_direct import SimpleEncoding

MAX_FILES_IN_TOKEN = 20_000


@dataclass(frozen=True)
class ZarrSource:
    metadata: Stamp
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_chunks: tuple[int, ...]
    shards: tuple[int, ...] | None

    def __dask_tokenize__(self) -> object:
        return repr(self), self._chunk_versions

    @cached_property
    def _chunk_versions(self) -> str:
        """A digest of each file's size and time. With too many to list quickly, a new value."""
        digest, count = hashlib.sha256(), 0
        for folder, subfolders, names in os.walk(self.metadata.path.parent, followlinks=True):
            subfolders.sort()
            if (count := count + 1 + len(names)) > MAX_FILES_IN_TOKEN:
                return uuid.uuid4().hex
            with blamed_on(Path(folder), "Zarr"):
                digest.update(repr([Stamp.of(Path(folder, n)) for n in sorted(names)]).encode())
        return digest.hexdigest()

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        itemsize = self.dtype.itemsize
        if self.shards and math.prod(map(min, self.shards, self.shape)) * itemsize > max_bytes:
            return split_shard(self.shards, self.stored_chunks, itemsize, max_bytes)
        stored = self.shards or self.stored_chunks
        return join_for_decoding(self.shape, stored, itemsize, max_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        folder = self.metadata.path.parent
        with blamed_on(folder, "Zarr"):
            # This also keeps out a pickle codec added since the metadata was checked.
            self.metadata.require_unchanged()
            array = open_array(self.metadata.path)
            check_chunk_files(folder, array, slices)
            if encoding := SimpleEncoding.of(array):
                return encoding.read(folder, array, slices)
            return np.asarray(array[slices], self.dtype)


def open_array(metadata_file: Path) -> Any:
    folder = metadata_file.parent
    zarr = import_for(folder, "zarr")
    store = zarr.storage.LocalStore(folder, read_only=True)
    return zarr.open_array(store, mode="r", zarr_format=2 if metadata_file.name == ".zarray" else 3)
