"""What every format's reader provides, and how that becomes a Dask array."""

from typing import Any, Protocol

import dask
import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import parse_bytes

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


def to_dask_array(source: Source, chunks: Any) -> da.Array:
    if isinstance(chunks, str) and chunks == "auto":
        chunks = source.natural_chunk_shape(parse_bytes(dask.config.get("array.chunk-size")))
    return from_source(source, normalize_chunks(chunks, source.shape, dtype=source.dtype))
