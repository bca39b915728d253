"""Where an input's chunks are: in this process, on workers, in a file, or yet to be computed."""

from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import Client, Future

from mgreduce._backends.moving import is_on_gpu
from mgreduce._core.unread import Readable
from mgreduce._pipeline.dask_internals import existing_chunks, file_of, meta_of
from mgreduce._pipeline.workers import can_ask

NOWHERE = ""


class InProcess(NamedTuple):
    chunks: np.ndarray  # of objects, in the shape of the grid


class InFile(NamedTuple):
    file: Readable


class Uncomputed(NamedTuple):
    pass


class Resident:
    """Chunks that are futures."""

    def __init__(self, futures: np.ndarray, declared_on_gpu: bool) -> None:
        self.futures, self._declared_on_gpu = futures, declared_on_gpu
        self.client: Client = futures.flat[0].client
        self.holders = self._ask()  # for each chunk, a worker's address, or NOWHERE

    @property
    def on_gpu(self) -> bool:
        # A client without a GPU declares NumPy chunks wherever they are, but futures know better.
        kind = self.futures.flat[0].type
        return self._declared_on_gpu or getattr(kind, "__module__", "").startswith("cupy")

    def _ask(self) -> np.ndarray:
        client, count = self.client, self.futures.size
        if len(workers := client.nthreads()) == 1:
            return np.full(self.futures.shape, *workers)
        keys = [future.key for future in self.futures.flat]
        copies = client.sync(client.scheduler.who_has, keys=keys)
        choices = [sorted(copies.get(key, ())) or [NOWHERE] for key in keys]
        # Replicas share the work out in contiguous runs.
        holders = [own[i * len(own) // count] for i, own in enumerate(choices)]
        return np.array(holders).reshape(self.futures.shape)


Source = InProcess | Resident | InFile | Uncomputed


class Input(NamedTuple):
    array: da.Array
    source: Source


def as_input(array: da.Array) -> Input:
    return Input(array, _source_of(array))


def _source_of(array: da.Array) -> Source:
    if file := file_of(array):
        return InFile(file)
    if (chunks := existing_chunks(array)) is None:
        return Uncomputed()
    grid: Any = np.fromiter(chunks, object).reshape(array.numblocks)
    futures = sum(isinstance(chunk, Future) for chunk in chunks)
    if not futures:
        return InProcess(grid)
    if futures == len(chunks) and can_ask(chunks[0].client):
        return Resident(grid, is_on_gpu(meta_of(array)))
    return Uncomputed()


def pick(grid: np.ndarray, indices: np.ndarray) -> list[Any]:
    """The objects at each row of `indices`. An axis of one chunk broadcasts."""
    if not grid.ndim:
        return [grid.item()] * len(indices)
    return grid[tuple((indices % grid.shape).T)].tolist()
