"""Where an input's chunks are: in this process, on workers, in a file, or yet to be computed."""

import time
from itertools import count
from math import inf
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import Client, Future

from mgreduce._backends.moving import is_on_gpu
from mgreduce._core.unread import Readable
from mgreduce._pipeline.dask_internals import (
    ByIdentity,
    existing_chunks,
    file_of,
    meta_of,
    snapshot,
)
from mgreduce._pipeline.workers import can_ask

NOWHERE = ""
_versions = count()
# A graph that is built on old holders moves chunks, and asking costs as much as a direct call.
_TRUST_SECONDS = 5.0


class InProcess(NamedTuple):
    chunks: np.ndarray  # of objects, in the shape of the grid
    nbytes: int


class InFile(NamedTuple):
    file: Readable


class Uncomputed(NamedTuple):
    pass


class Resident:
    """Chunks that are futures, and where they were last seen."""

    def __init__(self, futures: np.ndarray, declared_on_gpu: bool) -> None:
        self.futures, self._declared_on_gpu = futures, declared_on_gpu
        self.client: Client = futures.flat[0].client
        self.holders = np.full(futures.shape, NOWHERE)  # for each chunk, a worker's address
        self.version = next(_versions)
        self._known_until = -inf
        self.memory: dict[Any, Any] = {}  # of plans that follow from the holders

    def locate(self) -> bool:
        """Asks the scheduler where the chunks are now. True if any has moved."""
        return can_ask(self.client) and self.client.sync(self._locate)

    def locate_unless_known(self) -> None:
        if time.monotonic() > self._known_until:
            self.locate()

    def confirm(self) -> None:
        """The holders have just been found to be right."""
        self._known_until = time.monotonic() + _TRUST_SECONDS

    @property
    def on_gpu(self) -> bool:
        # A client without a GPU declares NumPy chunks wherever they are, but futures know better.
        kind = self.futures.flat[0].type
        return self._declared_on_gpu or getattr(kind, "__module__", "").startswith("cupy")

    async def _locate(self) -> bool:
        holders, self._known_until = await self._ask(), -inf
        if NOWHERE not in holders:
            self.confirm()
        if (holders == self.holders).all():
            return False
        self.holders = holders
        self.version, self.memory = next(_versions), {}
        return True

    async def _ask(self) -> np.ndarray:
        scheduler: Any = self.client.scheduler
        if len(workers := await scheduler.ncores()) == 1:
            return np.full(self.futures.shape, *workers)
        keys = [future.key for future in self.futures.flat]
        copies = await scheduler.who_has(keys=keys)
        choices = [sorted(copies.get(key, ())) or [NOWHERE] for key in keys]
        # Replicas share the work out in contiguous runs.
        holders = [own[i * len(own) // len(keys)] for i, own in enumerate(choices)]
        return np.array(holders).reshape(self.futures.shape)


Source = InProcess | Resident | InFile | Uncomputed


class Input(NamedTuple):
    array: da.Array
    source: Source


# Reading a graph costs Python for each chunk, which a repeat must not.
_residents: ByIdentity[tuple[tuple[Any, ...], Resident]] = ByIdentity()


def as_input(array: da.Array) -> Input:
    """As it is now: a Dask array can be changed in place."""
    array = snapshot(array)
    form, known = (array.name, array.chunks), _residents.get(array.dask)
    source = known[1] if known and known[0] == form else _source_of(array)
    if isinstance(source, Resident):
        if not can_ask(source.client):
            return Input(array, Uncomputed())
        _residents[array.dask] = form, source
    return Input(array, source)


def _source_of(array: da.Array) -> Source:
    if file := file_of(array):
        return InFile(file)
    if (chunks := existing_chunks(array)) is None:
        return Uncomputed()
    grid = np.fromiter(chunks, object).reshape(array.numblocks)
    futures = sum(isinstance(chunk, Future) for chunk in chunks)
    if not futures:
        return InProcess(grid, sum(chunk.nbytes for chunk in chunks))
    if futures == len(chunks) and chunks[0].client:
        return Resident(grid, is_on_gpu(meta_of(array)))
    return Uncomputed()


def pick(grid: np.ndarray, indices: np.ndarray) -> list[Any]:
    """The objects at each row of `indices`. An axis of one chunk broadcasts."""
    if not grid.ndim:
        return [grid.item()] * len(indices)
    return grid[tuple((indices % grid.shape).T)].tolist()
