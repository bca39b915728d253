"""Arrays that lie in files, which a fold task can read for itself."""

from typing import Any, Protocol

import dask.array as da
import numpy as np
from dask.base import tokenize


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype: ...

    def read(self, slices: tuple[slice, ...]) -> np.ndarray: ...


def from_source(source: Readable, chunks: Any) -> da.Array:
    """A lazy array whose graph is one Blockwise layer, with a read for each chunk."""
    return da.from_array(
        source,
        chunks,
        name=f"read-volume-{tokenize(source, chunks)}",
        getitem=_read_chunk,
        meta=np.empty((0,) * len(source.shape), source.dtype),
        # As a task of its own, the source would draw every read towards the worker that has it.
        inline_array=True,
    )


def _read_chunk(source: Readable, slices: tuple[slice, ...]) -> np.ndarray:
    return source.read(slices)
