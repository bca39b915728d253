"""What every format's reader provides, and how that becomes a Dask array."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, is_dataclass, replace
from pathlib import Path
from typing import Any, Self

import dask.array as da

from mgreduce._compat.files import from_file
from mgreduce._core.stored import Decoder
from mgreduce._core.unread import Readable
from mgreduce._files.chunking import check_stored_chunks, choose_chunks
from mgreduce._files.errors import printable
from mgreduce._files.keyword_spelling import spelled


@dataclass(frozen=True, eq=False)
class StoredArray(Readable, ABC):
    """An array in a file. It travels in the graph, so it holds no data and no open handle."""

    decoder: Decoder = field(default="cpu", kw_only=True)

    @abstractmethod
    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        """The shape of a chunk that is cheap to read."""

    def decoded_by(self, decoder: Decoder) -> Self:
        return replace(self, decoder=decoder)

    def undecoded(self) -> "StoredArray":
        """The array with no scale, fill value, valid range or mask."""
        return self

    def __dask_tokenize__(self) -> object:
        """Its repr, whose stamp differs from that of any other opening of the file."""
        return repr(self)


def to_dask_array(
    source: StoredArray,
    chunks: Any,
    path: Path | str,
    stored_chunks: tuple[int, ...] | None,
    decode: Decoder = "cpu",
) -> da.Array:
    if stored_chunks:
        check_stored_chunks(path, source.shape, source.dtype, stored_chunks)
    if decode not in ("cpu", "gpu"):
        raise ValueError(f'decode must be "cpu" or "gpu", not {decode!r}')
    if decode == "gpu":
        source = _for_the_gpu(source, path)
    chosen = choose_chunks(path, source.shape, source.dtype, chunks, source.natural_chunk_shape)
    return from_file(source, chosen)


def _for_the_gpu(source: StoredArray, path: Path | str) -> StoredArray:
    """The source with the GPU as its decoder. Raises ValueError if a GPU can't decode it.

    Only the first value's chunk is checked, since listing all chunks can take long.
    """
    if source.is_streamable or 0 in source.shape:
        return source
    source, corner = source.decoded_by("gpu"), (slice(0, 1),) * len(source.shape)
    packed = source.packed(corner)
    if (packed.stored if packed else source).chunks_in(corner) is None:
        raise ValueError(
            f"{printable(path)} cannot be decoded on a GPU, which takes local Zarr folders, HDF5, "
            "NetCDF 4 and TIFF files with one common compressor, after any shuffle. A TIFF must "
            "have no mask, alpha or scale. An HDF5 file must not be open for writing, have edge "
            "chunks of uncompressed size, or grow only along a later axis with libver='latest'. "
            f"To read it, set {spelled('decode')} to cpu"
        )
    return source


def files_behind(part: object) -> Iterator[Path]:
    """Every path in a source's fields, including those of its stamps and inner sources."""
    if isinstance(part, dict):
        yield from files_behind(tuple(part.values()))
    elif isinstance(part, Path):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from files_behind(inner)
