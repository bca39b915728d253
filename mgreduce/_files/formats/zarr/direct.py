"""Zarr chunks with one common compressor or none, decoded on the calling thread.

Zarr's own reads all pass through one event loop a process, which copies every chunk. The Python
here holds the GIL that all threads need, so chunks' files are named by strings, and not by Paths.
"""

import math
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mgreduce._core.scratch import scratch_bytes
from mgreduce._core.unread import Box
from mgreduce._files.chunking import overlaps
from mgreduce._files.formats.zarr.damage import ABSENT, BLOSC_HEADER, blosc_size, require_size
from mgreduce._files.libraries import import_for

# Their streams describe themselves, so decoding needs no settings.
COMPRESSORS = ("blosc", "gzip", "lz4", "zlib", "zstd")
# These decode into a buffer, but don't say how much of it they have filled.
IN_PLACE = ("blosc", "lz4", "zstd")
# So its last byte is set to this first. Few arrays end in it, and they are only decoded twice.
UNWRITTEN = 0xA7
LITTLE_ENDIAN = {"name": "bytes", "configuration": {"endian": "little"}}
CHECKSUM_BYTES = 4
# Files are read in one system call, since a thread waits for the GIL after each. One gives 2 GiB.
MOST_CHUNK_BYTES = 2**30


class SimpleEncoding(NamedTuple):
    folder: Path
    array: Any
    chunk_shape: tuple[int, ...]
    file_shape: tuple[int, ...]  # A shard's, or a chunk's.
    codec: Any
    dtype: np.dtype
    order: Literal["C", "F"]
    index_location: str | None  # In each shard.

    @classmethod
    def of(cls, folder: Path, array: Any) -> Self | None:
        metadata, location = array.metadata.to_dict(), None
        numcodecs = import_for(folder, "numcodecs")
        if array.dtype.kind not in "biufc" or array.filters or metadata.get("storage_transformers"):
            return None
        if math.prod(array.chunks) * array.dtype.itemsize > MOST_CHUNK_BYTES:
            return None
        if metadata["zarr_format"] == 2:
            names = [metadata["compressor"]["id"]] if metadata["compressor"] else []
            dtype, order = array.dtype, metadata["order"]
        else:
            serializer, *compressors = metadata["codecs"]
            if serializer["name"] == "sharding_indexed" and not compressors:
                sharding = serializer["configuration"]
                usual = [*sharding["index_codecs"]] == [LITTLE_ENDIAN, {"name": "crc32c"}]
                if not (usual and hasattr(numcodecs, "CRC32C")):
                    return None
                serializer, *compressors = sharding["codecs"]
                location = sharding["index_location"]
            if serializer["name"] != "bytes":
                return None
            names = [compressor["name"] for compressor in compressors]
            endian = serializer.get("configuration", {}).get("endian") or "little"
            dtype, order = array.dtype.newbyteorder(endian), "C"
        if len(names) > 1 or not set(names) <= set(COMPRESSORS):
            return None
        codec = numcodecs.get_codec({"id": names[0]}) if names else None
        shapes = array.chunks, array.shards or array.chunks
        return cls(folder, array, *shapes, codec, dtype, order, location)

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        for cell, inside, outside in overlaps(slices, self.file_shape):
            path = f"{self.folder}/{self.array.metadata.encode_chunk_key(cell)}"
            target = out[outside or ...]
            try:
                self._read_file(path, inside, target, buffering=0)
            except FileNotFoundError:
                target[...] = 0 if self.array.fill_value is None else self.array.fill_value
            except Exception:
                # On Lustre or FUSE a read may stop early, as if damaged. A buffer reads on.
                self._read_file(path, inside, target, buffering=-1)

    def _read_file(self, path: str, slices: Box, out: np.ndarray, buffering: int) -> None:
        with open(path, "rb", buffering) as file:  # noqa: PTH123
            if self.index_location:
                self._read_shard(path, file, slices, out)
            else:
                self._decode(path, file, None, slices, out)

    def _read_shard(self, path: str, file: Any, slices: Box, out: np.ndarray) -> None:
        grid = [n // step for n, step in zip(self.file_shape, self.chunk_shape, strict=True)]
        size = 16 * math.prod(grid) + CHECKSUM_BYTES
        require_size(path, size, held := file.seek(0, 2))
        file.seek(0 if self.index_location == "start" else held - size)
        checked = import_for(path, "numcodecs").CRC32C(location="end").decode(file.read(size))
        index = np.frombuffer(checked, "<u8").reshape(*grid, 2)
        for cell, inside, outside in overlaps(slices, self.chunk_shape):
            start, length = index[cell].tolist()
            if start == ABSENT:
                out[outside] = self.array.fill_value
            else:
                require_size(path, start + length, held)
                file.seek(start)
                self._decode(path, file, length, inside, out[outside or ...])

    def _decode(
        self, path: str, file: Any, length: int | None, inside: Box, out: np.ndarray
    ) -> None:
        """Decodes the chunk at the file's position. With no length, it ends with the file."""
        is_whole = (out.shape, out.dtype) == (self.chunk_shape, self.dtype)
        room = out.ravel(self.order).view(np.uint8) if is_whole and out.flags[self.order] else None
        if self.codec is None and room is not None and length in (None, len(room)):
            require_size(path, len(room), file.readinto(room.data))
            if length is None and file.read(1):
                raise ValueError(f"{Path(path).name} is larger than a chunk")
            return
        data = self._rest_of(file) if length is None else file.read(length)
        name = self.codec and self.codec.codec_id
        if name == "blosc":
            require_size(path, blosc_size(bytes(data[: BLOSC_HEADER.size])), len(data))
        require_size(path, 1, len(data))
        if name in IN_PLACE and room is not None:
            room[-1] = UNWRITTEN
            self.codec.decode(data, room)
            if room[-1] != UNWRITTEN:
                return
        values = np.frombuffer(self.codec.decode(data) if self.codec else data, self.dtype)
        out[...] = values.reshape(self.chunk_shape, order=self.order)[inside]

    def _rest_of(self, file: Any) -> bytes | np.ndarray:
        plain = math.prod(self.chunk_shape) * self.dtype.itemsize
        room = scratch_bytes(plain + plain // 8, "encoded")
        held = file.readinto(room)
        return room[:held] if held < len(room) else room.tobytes() + file.read()
