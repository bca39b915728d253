"""Arrays that lie in files, which a fold task can read for itself."""

from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize

from mgreduce._core.unread import Box, Readable

_SOURCE = "mgreduce_source"


def from_source(source: Readable, chunks: Any) -> da.Array:
    """A lazy array whose graph is one Blockwise layer, with a read for each chunk."""
    array = da.from_array(
        source,
        chunks,
        name=f"read-volume-{tokenize(source, chunks)}",
        getitem=_read_chunk,
        meta=np.empty((0,) * len(source.shape), source.dtype),
        # As a task of its own, the source would draw every read towards the worker that has it.
        inline_array=True,
    )
    setattr(array.dask.layers[array.name], _SOURCE, source)
    return array


def source_of(array: da.Array) -> Readable | None:
    """The file behind an array that `from_source` made, unless its reads carry annotations."""
    layer = array.dask.layers.get(array.name)
    return None if layer is None or layer.annotations else getattr(layer, _SOURCE, None)


def _read_chunk(source: Readable, slices: Box) -> np.ndarray:
    return source.read(slices)
