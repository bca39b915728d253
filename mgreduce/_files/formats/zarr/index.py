"""Where the chunks of a Zarr folder lie, and their codecs.

The Python here holds the GIL that all threads need, so files are named by strings, not by Paths.
"""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np

from mgreduce._backends.reading import dense_strides
from mgreduce._core.stored import Chunk, Codec, Encoding, File, Stored, Unwritten, read_stored
from mgreduce._core.unread import Box, moved
from mgreduce._files.chunking import Shape, first_byte, overlaps
from mgreduce._files.codecs import CHECKSUM_BYTES, decoded, has_known_sizes
from mgreduce._files.formats.zarr.damage import ABSENT, require_no_broken_link, require_size

# These codecs need no settings to decode.
SELF_DESCRIBING = ("blosc", "gzip", "lz4", "zlib", "zstd", "fletcher32")
USUAL_INDEX = [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}]


@dataclass(frozen=True, eq=False)
class ZarrIndex:
    folder: str
    array: Any
    chunk_shape: Shape
    shard_shape: Shape | None
    index_location: str | None  # where a shard keeps its own index: "start" or "end"
    encoding: Encoding
    strides: Shape

    @classmethod
    def of(cls, folder: str, array: Any) -> Self | None:
        """The index of one of Zarr's arrays, or None if only Zarr itself can decode it."""
        metadata, location = array.metadata.to_dict(), None
        dtype, outer_first = array.dtype, list(range(array.ndim))
        if dtype.kind not in "biufc" or metadata.get("storage_transformers"):
            return None
        if metadata["zarr_format"] == 2:
            steps = filter(None, [*(metadata["filters"] or ()), metadata["compressor"]])
            codecs = [_codec(step["id"], step) for step in steps]
            outer_first = outer_first[:: -1 if metadata["order"] == "F" else 1]
        else:
            first, *rest = metadata["codecs"]
            if first["name"] == "sharding_indexed" and not rest:
                sharding = first["configuration"]
                if [*sharding["index_codecs"]] != USUAL_INDEX:
                    return None
                (first, *rest), location = sharding["codecs"], sharding["index_location"]
            if first["name"] == "transpose":
                outer_first, (first, *rest) = first["configuration"]["order"], rest
            if first["name"] != "bytes":
                return None
            dtype = dtype.newbyteorder(first.get("configuration", {}).get("endian") or "little")
            codecs = [_codec(step["name"], step.get("configuration", {})) for step in rest]
        known = tuple(filter(None, reversed(codecs)))
        if len(known) < len(codecs) or not has_known_sizes(known):
            return None
        encoding = Encoding(known, math.prod(array.chunks) * dtype.itemsize, dtype)
        strides = dense_strides(array.chunks, dtype.itemsize, outer_first[::-1])
        return cls(folder, array, array.chunks, array.shards, location, encoding, strides)

    def chunks_in(self, box: Box) -> Iterator[Stored]:
        fill = 0 if self.array.fill_value is None else self.array.fill_value
        for cell, within, place in overlaps(box, self.shard_shape or self.chunk_shape):
            path = f"{self.folder}/{self.array.metadata.encode_chunk_key(cell)}"
            try:
                status = os.stat(path)  # noqa: PTH116
            except FileNotFoundError:
                require_no_broken_link(path)
                yield Unwritten(fill, place)
                continue
            file = File(path, status.st_size, status.st_mtime_ns)
            if not self.shard_shape:
                yield self._chunk(file, 0, file.size, within, place)
                continue
            spans = _spans_in_shard(self, file, status.st_ino, status.st_ctime_ns)
            for inner, inside, outside in overlaps(within, self.chunk_shape):
                offset, length = spans[inner].tolist()
                at = moved(outside, place)
                if offset == ABSENT:
                    yield Unwritten(fill, at)
                else:
                    yield self._chunk(file, offset, length, inside, at)

    def _chunk(self, file: File, offset: int, length: int, inside: Box, place: Box) -> Chunk:
        codecs, nbytes = self.encoding[:2]
        require_size(file.path, offset + length, file.size)
        require_size(file.path, 1 if codecs else nbytes, length)
        if not codecs and length > nbytes:
            raise ValueError(f"{file.path.rpartition('/')[2]} is larger than a chunk")
        start = first_byte(inside, self.strides)
        return Chunk(file, offset, length, self.encoding, start, self.strides, place)


def _codec(name: str, settings: dict[str, Any]) -> Codec | None:
    if name == "crc32c" and "id" not in settings:  # numcodecs' version may put it first.
        return Codec(name)
    if (name := name.removeprefix("numcodecs.")) == "shuffle" and settings.get("elementsize"):
        return Codec(name, settings["elementsize"])
    return Codec(name) if name in SELF_DESCRIBING else None


@lru_cache(maxsize=64)  # A shard may be read in hundreds of parts.
def _spans_in_shard(index: ZarrIndex, file: File, *version: int) -> np.ndarray:
    """The offset and length of each chunk. `version` tells a rewritten shard from the old one."""
    grid = [n // step for n, step in zip(index.shard_shape or (), index.chunk_shape, strict=True)]
    encoding = Encoding((Codec("crc32c"),), 16 * math.prod(grid), np.dtype("<u8"))
    require_size(file.path, size := encoding.nbytes + CHECKSUM_BYTES, file.size)
    offset = 0 if index.index_location == "start" else file.size - size
    chunk, data = Chunk(file, offset, size, encoding, 0, (), ()), np.empty(size, np.uint8)
    read_stored([chunk], [data])
    return decoded(chunk, data).view(encoding.dtype).reshape(*grid, 2)
