"""Arrays that lie in files, which a fold task can read for itself."""

from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.blockwise import BlockwiseDep, blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep

from mgreduce._core.unread import Readable, Unread, narrowed

_SOURCE = "mgreduce_source"


class _Chunks(BlockwiseDep):
    """Each task holds its source. As a task itself, it would draw every read to one worker."""

    produces_tasks = False

    def __init__(self, source: Readable, chunks: Any) -> None:
        # Not a base class: Dask names those by their chunks alone, and would mix up two files.
        self.boxes = ArraySliceDep(chunks)
        self.numblocks = self.boxes.numblocks
        self.source, self.token = source, tokenize(source, chunks)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __getitem__(self, index: tuple[int, ...]) -> Unread:
        box = self.boxes[index]
        return Unread(narrowed(self.source, box), box)


def from_source(source: Readable, chunks: Any) -> da.Array:
    """A lazy array whose graph is one Blockwise layer, with a read for each chunk."""
    chunks = da.core.normalize_chunks(chunks, source.shape, dtype=source.dtype)
    unread = _Chunks(source, chunks)
    name, axes = f"read-volume-{unread.token}", tuple(range(len(source.shape)))
    # As in from_array: the scheduler holds back a data producer until there is room for its result.
    layer = blockwise(Unread.read, name, axes, unread, axes, numblocks={}, _data_producer=True)
    setattr(layer, _SOURCE, source)
    meta = np.empty((0,) * len(axes), source.dtype)
    return da.Array(HighLevelGraph.from_collections(name, layer), name, chunks, meta=meta)


def source_of(array: da.Array) -> Readable | None:
    """The file behind an array that `from_source` made, unless its reads carry annotations."""
    layer = array.dask.layers.get(array.name)
    return None if layer is None or layer.annotations else getattr(layer, _SOURCE, None)
