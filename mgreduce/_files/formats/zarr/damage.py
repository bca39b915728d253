"""Truncated or misnamed chunk files that Zarr would read as wrong numbers, with no error."""

import math
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mgreduce._files.errors import UnreadableFileError

BLOSC_HEADER = struct.Struct("<12xI")
BLOSC_NAMES = ("blosc", "numcodecs.blosc")
# In a shard's index, the offset of an inner chunk that was never written.
ABSENT = 2**64 - 1


def require_stated_separator(array: Any, names: Iterable[str]) -> None:
    """Raise ValueError if a Zarr 2 array's chunks lie where Zarr won't look, and so read as fill.

    `names` are relative to the array's folder, with a "/" after the name of any subfolder.
    """
    if array.metadata.zarr_format != 2 or array.ndim < 2:
        return
    other = "/" if array.metadata.dimension_separator == "." else "."
    if any(re.fullmatch(rf"\d+[{other}][\d{other}]*", name) for name in names):
        raise ValueError(
            "its chunks are named with another separator than its metadata gives: "
            f'set "dimension_separator": "{other}" in its .zarray'
        )


def require_no_broken_link(path: Path | str) -> None:
    """Raises if a chunk that was not found is a link. Such a chunk was once written."""
    if os.path.islink(path):  # noqa: PTH114
        raise UnreadableFileError(
            f"{path} is a link to a file that is missing: restore it, or fetch it with "
            "git annex get or datalad get"
        )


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
        return blosc_size(file.read(BLOSC_HEADER.size))
    # An index at the end is lost with the end, which its checksum shows.
    if name == "sharding_indexed" and last["configuration"]["index_location"] == "start":
        return _end_of_last_chunk(file, metadata["chunk_grid"], last["configuration"])
    # Zarr takes an empty shard for one that was never written.
    return 1


def blosc_size(start: bytes) -> int:
    """The length that a Blosc stream claims. Blosc trusts it, and would read past the end."""
    return max(BLOSC_HEADER.size, *BLOSC_HEADER.unpack(start.ljust(BLOSC_HEADER.size, b"\0")))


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
