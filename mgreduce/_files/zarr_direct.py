"""Zarr chunks with one common compressor or none, decoded on the calling thread.

Zarr's own reads all pass through one event loop a process, which copies every chunk.
"""

from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._core.unread import box_shape
from mgreduce._files.chunking import overlaps
from mgreduce._files.libraries import import_for

# Their streams describe themselves, so decoding needs no settings.
COMPRESSORS = ("blosc", "gzip", "lz4", "zlib", "zstd")


class SimpleEncoding(NamedTuple):
    compressor: str | None
    dtype: np.dtype
    order: Literal["C", "F"]

    @classmethod
    def of(cls, array: Any) -> Self | None:
        metadata = array.metadata.to_dict()
        if array.dtype.kind not in "biufc" or array.filters or metadata.get("storage_transformers"):
            return None
        if metadata["zarr_format"] == 2:
            names = [metadata["compressor"]["id"]] if metadata["compressor"] else []
            dtype, order = array.dtype, metadata["order"]
        else:
            serializer, *compressors = metadata["codecs"]
            if serializer["name"] != "bytes":
                return None
            names = [compressor["name"] for compressor in compressors]
            endian = serializer.get("configuration", {}).get("endian") or "little"
            dtype, order = array.dtype.newbyteorder(endian), "C"
        if len(names) > 1 or not set(names) <= set(COMPRESSORS):
            return None
        return cls(names[0] if names else None, dtype, order)

    def read(self, folder: Path, array: Any, slices: tuple[slice, ...]) -> np.ndarray:
        codec = self.compressor and import_for(folder, "numcodecs").get_codec(
            {"id": self.compressor}
        )
        chunk_shape = array.chunks
        box = np.empty(box_shape(slices), native(self.dtype))
        for cell, inside, outside in overlaps(slices, chunk_shape):
            try:
                data = (folder / array.metadata.encode_chunk_key(cell)).read_bytes()
            except FileNotFoundError:
                box[outside] = 0 if array.fill_value is None else array.fill_value
                continue
            values = np.frombuffer(codec.decode(data) if codec else data, self.dtype)
            box[outside] = values.reshape(chunk_shape, order=self.order)[inside]
        return box
