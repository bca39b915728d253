"""What every format's reader provides, and how that becomes a Dask array."""

from pathlib import Path
from typing import Any, Protocol

import dask.array as da

from mgreduce._compat.files import from_file
from mgreduce._core.unread import Readable
from mgreduce._files.chunking import check_stored_chunks, choose_chunks


class StoredArray(Readable, Protocol):
    """An array in a file. It travels in the graph, so it holds no data and no open handle."""

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        """The shape of a chunk that is cheap to read."""

    def __dask_tokenize__(self) -> object:
        """A value that changes whenever the array's content may have."""


def to_dask_array(
    source: StoredArray, chunks: Any, path: Path | str, stored_chunks: tuple[int, ...] | None
) -> da.Array:
    if stored_chunks:
        check_stored_chunks(path, source.shape, source.dtype, stored_chunks)
    chosen = choose_chunks(path, source.shape, source.dtype, chunks, source.natural_chunk_shape)
    return from_file(source, chosen)
