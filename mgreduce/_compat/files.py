"""A file as a Dask array, whose slices read no more than they need."""

from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import getter
from dask.base import tokenize
from dask.blockwise import Blockwise, BlockwiseDep, blockwise
from dask.highlevelgraph import HighLevelGraph
from dask.layers import ArraySliceDep

from mgreduce._backends.cuda.decoder import read
from mgreduce._compat.graphs import Chunked, layers_under
from mgreduce._compat.workers import threads_for_reading
from mgreduce._core.unread import Readable, Unread

_FILE = "mgreduce_file"


@dataclass(frozen=True)
class _Indexable:
    """An unread chunk that reads only what is indexed. Dask fuses slices into its `getter`."""

    chunk: Unread

    def __getitem__(self, index: tuple[Any, ...]) -> np.ndarray:
        shape, threads = self.chunk.shape, threads_for_reading()
        if not all(item is None or isinstance(item, slice | Integral) for item in index):
            return read(self.chunk, threads)[index]
        cuts, rest = [], list[Any]()
        for item in index:
            if item is not None:
                cuts.append(item if isinstance(item, slice) else slice(item, item + 1 or None))
            rest.append(None if item is None else slice(None) if isinstance(item, slice) else 0)
        cuts += [slice(None)] * (len(shape) - len(cuts))
        return read(self.chunk.sliced(cuts), threads)[(*rest, ...)]


class _UnreadChunks(BlockwiseDep):
    """Puts the source in each task. As a task of its own, it would draw all reads to a worker."""

    produces_tasks = False

    def __init__(self, source: Readable, chunks: Any) -> None:
        # Not a base class: Dask names those by their chunks alone, and would mix up two files.
        self.boxes = ArraySliceDep(chunks)
        self.numblocks = self.boxes.numblocks
        self.source, self.token = source, tokenize(source, chunks)

    def __dask_tokenize__(self) -> str:
        return self.token

    def __getitem__(self, index: tuple[int, ...]) -> _Indexable:
        box = self.boxes[index]
        return _Indexable(Unread(self.source.narrowed(box), box))


def from_file(source: Readable, chunks: Any) -> da.Array:
    """A lazy array whose graph is one Blockwise layer, with a read for each chunk."""
    chunks = da.core.normalize_chunks(chunks, source.shape, dtype=source.dtype)
    unread = _UnreadChunks(source, chunks)
    name, axes = f"read-volume-{unread.token}", tuple(range(len(source.shape)))
    # As in from_array: the scheduler holds back a data producer until there is room for its result.
    arguments = unread, axes, (slice(None),) * len(axes), None
    layer = blockwise(getter, name, axes, *arguments, numblocks={}, _data_producer=True)
    setattr(layer, _FILE, source)
    meta = np.empty((0,) * len(axes), source.dtype)
    return da.Array(HighLevelGraph.from_collections(name, layer), name, chunks, meta=meta)


def file_of(array: Chunked) -> Readable | None:
    """The file behind an array that `from_file` made, unless its reads carry annotations."""
    layer = array.layer
    return None if layer is None or layer.annotations else getattr(layer, _FILE, None)


def files_under(array: Chunked) -> Iterator[Chunked]:
    """The files that Dask's tasks read to make an array. Each is described as one chunk."""
    for layer in layers_under(array, set()):
        if isinstance(layer, Blockwise) and (file := getattr(layer, _FILE, None)):
            shape, name = file.shape, layer.output
            yield array._replace(name=name, chunks=tuple(zip(shape)), dtype=file.dtype, shape=shape)
