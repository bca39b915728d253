"""Truncated chunk files that Zarr would read as wrong numbers, with no error."""

import math
import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mgreduce._files.chunking import overlaps
from mgreduce._files.errors import UnreadableFileError

BLOSC_HEADER = struct.Struct("<12xI")
BLOSC_NAMES = ("blosc", "numcodecs.blosc")
# In a shard's index, the offset of an inner chunk that was never written.
ABSENT = 2**64 - 1


def check_chunk_files(folder: Path, array: Any, slices: tuple[slice, ...]) -> None:
    metadata = array.metadata.to_dict()
    for cell, _, _ in overlaps(slices, array.shards or array.chunks):
        path = folder / array.metadata.encode_chunk_key(cell)
        if not path.exists():  # It holds only the fill value.
            continue
        with path.open("rb", buffering=0) as file:
            require_size(path, least_size(file, metadata), os.fstat(file.fileno()).st_size)


def require_size(path: Path | str, needed: int, held: int) -> None:
    if held < needed:
        raise UnreadableFileError(
            f"{path} is truncated: it takes at least {needed:,} bytes, and holds {held:,}"
        )


def least_size(file: BinaryIO, metadata: dict[str, Any]) -> int:
    """The bytes that a chunk's or shard's file must hold, as far as its own start tells."""
    last = metadata["codecs"][-1] if "codecs" in metadata else metadata["compressor"] or {}
    name = last.get("name", last.get("id"))
    if name in BLOSC_NAMES:
        # Blosc trusts the length in its header, and reads past the end of its input.
        header = file.read(BLOSC_HEADER.size).ljust(BLOSC_HEADER.size, b"\0")
        return max(BLOSC_HEADER.size, *BLOSC_HEADER.unpack(header))
    # An index at the end is lost with the end, which its checksum shows.
    if name == "sharding_indexed" and last["configuration"]["index_location"] == "start":
        return _end_of_last_chunk(file, metadata["chunk_grid"], last["configuration"])
    # Zarr takes an empty shard for one that was never written.
    return 1


def _end_of_last_chunk(file: BinaryIO, grid: dict[str, Any], sharding: dict[str, Any]) -> int:
    """Reads the index at the start of a shard."""
    # The array's own `shards` is None if a codec, such as a transpose, comes before the sharding.
    count = math.prod(grid["configuration"]["chunk_shape"]) // math.prod(sharding["chunk_shape"])
    index, codec = file.read(16 * count), sharding["index_codecs"][0]
    if len(index) < 16 * count or codec["name"] != "bytes":
        return 16 * count
    big = codec["configuration"]["endian"] == "big"
    spans = np.frombuffer(index, ">u8" if big else "<u8").reshape(count, 2)
    return int(spans[spans[:, 0] != ABSENT].sum(axis=1).max(initial=1))
