"""What every format's reader provides, and how that becomes a Dask array."""

from pathlib import Path
from typing import Any, Protocol

import dask.array as da
import numpy as np

from mgreduce._files.chunking import check_stored_chunks, choose_chunks
from mgreduce._pipeline.stored import from_source


class Source(Protocol):
    """An array in a file. It travels in the graph, so it holds no data and no open handle."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        """The dtype that `read` delivers."""

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        """The shape of a chunk that is cheap to read."""

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        """Open the file and read a box: one slice an axis, with a start, a stop and no step."""

    def __dask_tokenize__(self) -> object:
        """A value that changes whenever the array's content may have."""


def to_dask_array(
    source: Source, chunks: Any, path: Path, stored_chunks: tuple[int, ...] | None
) -> da.Array:
    if stored_chunks:
        check_stored_chunks(path, source.shape, source.dtype, stored_chunks)
    chosen = choose_chunks(path, source.shape, source.dtype, chunks, source.natural_chunk_shape)
    return from_source(source, chosen)


def box_shape(slices: tuple[slice, ...]) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in slices)


def native(dtype: np.dtype) -> np.dtype:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
