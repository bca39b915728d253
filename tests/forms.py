"""The forms in which an array reaches mgreduce. Each takes its own path through the pipeline."""

import dask
import dask.array as da
import numpy as np

import mgreduce


def eager(backend, values, chunks=None):
    return backend.put(values)


def in_memory(backend, values, chunks):
    """Chunks that exist already fold together, in one launch."""
    return backend.chunked(values, chunks)


def lazy(backend, values, chunks):
    """Chunks that are still to be computed fold one by one, and merge as a tree."""
    return delayed(backend.chunked(values, chunks))


def delayed(array):
    return array.map_blocks(_unchanged, meta=array._meta)


def _unchanged(chunk):
    return chunk


def without_sizes(array, axes=(0,)):
    """As after boolean indexing, which the emulated arrays can't do."""
    chunks = [
        (np.nan,) * len(sizes) if n in axes else sizes for n, sizes in enumerate(array.chunks)
    ]
    return da.Array(array.dask, array.name, tuple(chunks), meta=array._meta)


def device_of(backend):
    """Sends arrays that can only lie on the host, such as masked ones, to the back end."""
    return "cpu" if backend.name == "cpu" else "gpu"


def computed(results):
    """Any results, computed together and on the host."""
    return dask.compute(mgreduce.to_host(results), scheduler="sync", optimize_graph=False)[0]


def counting(values, chunks):
    """A lazy array, and a list that gains an item whenever one of its chunks is computed."""
    calls = []

    def note(chunk, block_id=None):
        calls.append(block_id)
        return chunk

    array = da.from_array(values, chunks)
    return array.map_blocks(note, meta=array._meta, name=f"counting-{id(calls)}"), calls
