"""Takes rows of a lazy table, in the chunks of the array that they will be combined with.

Dask's own `table[indices]` gives chunks as short as the table's, and then cuts the data to match.
"""

import uuid
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from mgreduce._backends import moving
from mgreduce._compat.graphs import ByIdentity, Chunked, DeferredLayer, meta_of
from mgreduce._core.request import Array
from mgreduce._core.views import Lookup

# For each layer that takes rows by 1-d indices: the table's name, and those indices.
lookup_layers: ByIdentity[tuple[str, Lookup]] = ByIdentity()


def in_one_chunk(array: Array) -> da.Array:
    """Like `from_array`, which would give a CuPy array a task that no plan can see through."""
    name = f"array-{uuid.uuid4().hex}"
    graph = {(name, *[0] * array.ndim): array.copy()}  # since the caller may change it later
    return da.Array(graph, name, tuple((n,) for n in array.shape), meta=array)


def take_rows(table: da.Array, indices: np.ndarray, axis: int, chunks: Any) -> da.Array:
    """`table.take(indices, axis)` in these `chunks`, for indices that aren't negative."""
    indices, end = indices.astype(np.int64, order="C"), axis + indices.ndim
    shape = (*table.shape[:axis], *indices.shape, *table.shape[axis + 1 :])
    chunks = da.core.normalize_chunks(chunks, shape, dtype=table.dtype)
    cut = table.rechunk((*chunks[:axis], table.chunks[axis], *chunks[end:]))
    name = f"lookup-{tokenize(Chunked.of(cut).key, indices, axis, chunks)}"
    layer = DeferredLayer(partial(_tasks, name, Chunked.of(cut), indices, axis, chunks[axis:end]))
    if indices.ndim == 1:
        lookup_layers[layer] = table.name, Lookup(axis, indices.tobytes())
    graph = HighLevelGraph.from_collections(name, layer, [cut])
    return da.Array(graph, name, chunks, meta=meta_of(table))


def _tasks(name: str, table: Chunked, indices: np.ndarray, axis: int, chunks: Any) -> dict:
    """Each task reads only those of the table's chunks that hold its rows."""
    lengths, tasks = np.array(table.chunks[axis]), {}
    grid = [range(count) for count in table.numblocks]
    places = np.ndindex(*map(len, chunks))
    for place, box in zip(places, da.core.slices_from_chunks(chunks), strict=True):
        blocks = np.searchsorted(lengths.cumsum(), indices[box], "right")
        needed = np.unique(blocks) if blocks.size else np.zeros(1, int)
        skipped = lengths.copy()
        skipped[needed] = 0
        rows = indices[box] - skipped.cumsum()[blocks]
        for before, after in product(product(*grid[:axis]), product(*grid[axis + 1 :])):
            key = (name, *before, *place, *after)
            parts = [TaskRef((table.name, *before, block, *after)) for block in needed.tolist()]
            tasks[key] = Task(key, _take, rows, axis, *parts)
    return tasks


def _take(rows: np.ndarray, axis: int, first: Array, *others: Array) -> Array:
    if others:
        first = np.concatenate([first, *(moving.beside(part, first) for part in others)], axis)
    return moving.take(first, rows, axis)
