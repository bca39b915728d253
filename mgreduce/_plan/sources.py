"""Where an input's chunks come from: this process, workers, a file, Dask's tasks or a stage."""

import time
from collections.abc import Hashable, Iterator, Sequence
from itertools import count
from math import inf, prod
from typing import Any, NamedTuple, Self

import dask
import dask.array as da
import numpy as np
from distributed import Client, Future

from mgreduce._compat import workers
from mgreduce._compat.files import file_of
from mgreduce._compat.graphs import (
    ByIdentity,
    Chunked,
    existing_chunks,
    is_layered_array,
    layers_under,
    top_layer,
)
from mgreduce._core.recent import Recent
from mgreduce._core.unread import Readable
from mgreduce._core.views import Lookup, View, broadcasting
from mgreduce._plan.stages import Produced

NOWHERE = ""
_versions = count()
# How long the chunks' places are trusted. A graph built on stale ones moves chunks, but asking the
# scheduler costs as much as a direct call.
_TRUST_SECONDS = 5.0


class InProcess(NamedTuple):
    chunks: np.ndarray  # of objects, in the shape of the grid
    nbytes: int


class InFile(NamedTuple):
    file: Readable


class Uncomputed(NamedTuple):
    """Chunks that Dask's own tasks have yet to make."""


class MadeInFolds(NamedTuple):
    """Lazy chunks that a fold makes, or picks out of a bundle. See `making.py`."""

    tasks: np.ndarray  # in the shape of the grid
    batches: np.ndarray  # likewise, with one number for the chunks that are made together
    shared: dict[Any, Any]  # the part of the graph that the tasks need
    bundles: str  # the name of the tasks that make the chunks, unless the folds do


class Resident:
    """Chunks that are futures, and where they were last seen."""

    def __init__(self, futures: np.ndarray, declared_on_gpu: bool) -> None:
        self.futures, self._declared_on_gpu = futures, declared_on_gpu
        self.client: Client = futures.flat[0].client
        self.holders = np.full(futures.shape, NOWHERE)  # for each chunk, a worker's address
        self.version = next(_versions)
        self._known_until, self._has_arrived = -inf, False
        self.memory = Recent[Any]()  # caches the plans that follow from the holders

    def __reduce__(self) -> tuple[Any, ...]:
        return Resident, (self.futures, self._declared_on_gpu)

    def await_chunks(self) -> bool:
        """Waits for chunks that are still being computed. False if one has failed or is lost."""
        if not self._has_arrived:
            # A task that waited would hold a thread that the chunks may need.
            futures, in_task = self.futures.ravel().tolist(), workers.this_worker() is not None
            self._has_arrived = workers.await_futures(
                futures, lambda: not in_task and workers.can_ask(self.client)
            )
            if NOWHERE in self.holders:
                self._known_until = -inf
        # This spot check only spares a futile attempt. The workers check every chunk.
        ends = self.futures.flat[0], self.futures.flat[-1]
        self._has_arrived &= all(future.status == "finished" for future in ends)
        return self._has_arrived

    def locate(self) -> bool:
        """Asks the scheduler where the chunks are now. True if any has moved."""
        return workers.can_ask(self.client) and self.client.sync(self._locate)

    def locate_unless_known(self) -> None:
        if time.monotonic() > self._known_until:
            self.locate()

    def confirm(self) -> None:
        """Notes that the holders have just proved right, and trusts them for a while."""
        self._known_until = time.monotonic() + _TRUST_SECONDS

    @property
    def on_gpu(self) -> bool:
        """Whether the chunks are on GPUs. A client without one always declares NumPy chunks."""
        if self._declared_on_gpu:
            return True
        for future, holder in zip(self.futures.flat, self.holders.flat, strict=True):
            if future.type is not None:
                return getattr(future.type, "__module__", "").startswith("cupy")
            # The type is None where this process can't import it, as it can't without CuPy.
            if future.done() and holder != NOWHERE:
                answers = workers.facts(self.client, [str(holder)])
                return any(worker.is_cuda for worker in answers.values())
        return False

    async def _locate(self) -> bool:
        holders, self._known_until = await self._ask(), -inf
        if NOWHERE not in holders:
            self.confirm()
        if (holders == self.holders).all():
            return False
        self.holders = holders
        self.version, self.memory = next(_versions), Recent()
        return True

    async def _ask(self) -> np.ndarray:
        scheduler: Any = self.client.scheduler
        if len(addresses := await scheduler.ncores()) == 1:
            return np.full(self.futures.shape, *addresses)
        keys = [future.key for future in self.futures.flat]
        copies = await scheduler.who_has(keys=keys)
        choices = [sorted(copies.get(key, ())) or [NOWHERE] for key in keys]
        # Replicas share the work out in contiguous runs.
        holders = [replicas[i * len(replicas) // len(keys)] for i, replicas in enumerate(choices)]
        return np.array(holders).reshape(self.futures.shape)


Source = InProcess | Resident | InFile | Uncomputed | MadeInFolds | Produced
Absent = InFile | Uncomputed  # chunks that are not in memory yet
# The limit on a stage's absent inputs. A fold holds a chunk of each, where Dask's steps hold three.
MOST_ABSENT = 6


class Cut(NamedTuple):
    """A view of a chunked array. Each of a stage's parts reads a strided view of one chunk."""

    view: View
    edges: tuple[np.ndarray, ...]  # of the array's chunks, on each axis
    lookup: Lookup | None = None  # applied before the view, along an axis that is one chunk

    @classmethod
    def of(cls, array: Chunked, view: View, lookup: Lookup | None = None) -> Self:
        return cls(view, tuple([np.cumsum((0, *axis)) for axis in array.chunks]), lookup)

    def blocks(self, starts: Any) -> list[Any]:
        """For each axis of the array, which chunks hold the view's elements at `starts`."""
        blocks = []
        for along, edges in zip(self.view, self.edges, strict=True):
            at = along.start if along.axis is None else along.located(starts[along.axis])[0]
            blocks.append(np.searchsorted(edges[1:-1], at, "right"))
        return blocks


class Input(NamedTuple):
    """An array that a stage reads: where its chunks come from, and how the stage views them."""

    array: Chunked
    source: Source
    shape: tuple[Any, ...]  # on the stage's axes, with 1 where it is broadcast
    cut: Cut | None = None  # without one, its axes and chunks are the stage's
    stop: str = ""  # why the step that makes it isn't fused

    @property
    def view(self) -> View | None:
        return self.cut.view if self.cut else None

    @property
    def lookup(self) -> Lookup | None:
        return self.cut.lookup if self.cut else None

    @property
    def result(self) -> str:
        """The name of the earlier result that this input is, or "" for any other source."""
        return self.source.name if isinstance(self.source, Produced) else ""

    @property
    def key(self) -> Hashable:
        """A key that is equal for inputs that give a stage the same values in the same way."""
        return self.array.key, type(self.source).__name__, self.shape, self.view, self.lookup

    @property
    def form(self) -> Hashable:
        """A key that is equal for inputs that are placed alike, whatever their values."""
        array, source = self.array, self.source
        origin = None if isinstance(source, Resident | InProcess | Produced) else array.token
        kind = type(source).__name__
        return kind, origin, array.chunks, array.dtype, self.shape, self.view, self.lookup

    def blocks_met(self, chunks: Sequence[Sequence[Any]]) -> np.ndarray:
        """The flat numbers of the input's chunks that a stage with these `chunks` reads."""
        numbers = np.arange(self.array.npartitions).reshape(self.array.numblocks)
        return np.unique(self.spread(numbers, chunks) if self.cut else numbers)

    def reading(self, array: Chunked, chunks: Sequence[Sequence[Any]]) -> Self | None:
        """This input on an equal, rechunked array. None if `chunks` straddle that one's chunks."""
        if repr(array.chunks) == repr(self.array.chunks):
            return self._replace(array=array)
        if self.lookup and array.numblocks[self.lookup.axis] > 1:
            return None
        cut = Cut.of(array, self.view or broadcasting(array.shape, self.shape), self.lookup)
        stops = [np.cumsum(axis) for axis in chunks]
        firsts = cut.blocks([stop - axis for stop, axis in zip(stops, chunks, strict=True)])
        lasts = cut.blocks([stop - 1 for stop in stops])
        fits = all(map(np.array_equal, firsts, lasts))
        return self._replace(array=array, cut=cut) if fits else None

    def places(self, indices: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """For each row of a batch, the grid index of the input's chunk that it reads."""
        if self.cut is None:
            return indices % np.array(self.array.numblocks, int)
        places = np.empty((len(starts), len(self.cut.view)), np.int64)
        for axis, blocks in enumerate(self.cut.blocks(starts.T)):
            places[:, axis] = blocks
        return places

    def spread(self, grid: np.ndarray, chunks: Sequence[Sequence[Any]]) -> np.ndarray:
        """Maps `grid`, with an item for each chunk of this input, onto the stage's `chunks`.

        A chunk of the stage that reads several gets the item of the one at its middle.
        """
        if self.cut:
            middles = np.ix_(*(np.cumsum(axis) - np.add(axis, 1) // 2 for axis in chunks))
            grid = grid[(*self.cut.blocks(middles), ...)]
        return np.broadcast_to(grid, tuple(map(len, chunks)))


def fitness_to_lead(input_: Input) -> tuple[bool, ...]:
    """Ranks a stage's inputs. The best comes first, and decides where the work is done."""
    source = input_.source
    return input_.array.on_gpu, isinstance(source, Resident), isinstance(source, InFile)


def holders_of(inputs: Sequence[Input], chunks: Sequence[Sequence[Any]]) -> list[np.ndarray]:
    """For each input that is resident, the worker that holds its part of each of these chunks."""
    return [a.spread(a.source.holders, chunks) for a in inputs if isinstance(a.source, Resident)]


# Reading a graph takes time for each chunk, so a repeated call finds its source here.
_residents: ByIdentity[tuple[tuple[Any, ...], Resident]] = ByIdentity()
# Results are found by the layer that makes them, since an array changed in place gets a new one.
_results: ByIdentity[Produced] = ByIdentity()


def mark(array: da.Array, result: Produced) -> None:
    """Notes that a lazy array is a stage's result, so that a plan can stand in for its graph."""
    if not dask.get_annotations():  # which only the graph would honour
        _results[top_layer(array)] = result


def result_in(array: da.Array) -> Produced | None:
    return _results.get(top_layer(array))


def results_under(array: Chunked, seen: set[str]) -> Iterator[Produced]:
    """The results that an array is made from. It skips the layers in `seen`, and adds to that."""
    return filter(None, map(_results.get, layers_under(array, seen)))


def result_layers(array: Chunked) -> set[str]:
    """The names of the layers in an array's graph that make results."""
    return set(_results.noted_layers(array.graph))


def holds_results(array: object) -> bool:
    """Whether `array` is a Dask array that is a stage's result, or is made from one."""
    if not is_layered_array(array):
        return False
    return any(_results.noted_layers(array.dask))


def source_of(array: Chunked) -> Source:
    if result := _results.get(array.layer):
        is_plain = array.on_gpu or array.kind == "numpy.ndarray"
        has_numbers = array.dtype.kind in "biufc" and prod(array.shape) > 0  # and so not NaN
        return result if is_plain and has_numbers else Uncomputed()
    subject = array.graph if array.layer is None else array.layer
    form, known = (array.name, array.chunks), _residents.get(subject)
    source = known[1] if known and known[0] == form else _source_of(array)
    if isinstance(source, Resident):
        if not workers.can_ask(source.client):
            return Uncomputed()
        _residents[subject] = form, source
    return source


def _source_of(array: Chunked) -> Source:
    if file := file_of(array):
        return InFile(file)
    if (chunks := existing_chunks(array)) is None:
        return Uncomputed()
    grid = np.fromiter(chunks, object).reshape(array.numblocks)
    futures = sum(isinstance(chunk, Future) for chunk in chunks)
    if not futures:
        return InProcess(grid, sum(chunk.nbytes for chunk in chunks))
    if futures == len(chunks) and chunks[0].client:
        return Resident(grid, array.on_gpu)
    return Uncomputed()


def pick(grid: np.ndarray, indices: np.ndarray) -> list[Any]:
    """The objects in `grid` at each row of `indices`."""
    if not grid.ndim:
        return [grid.item()] * len(indices)
    return grid[tuple(indices.T)].tolist()
