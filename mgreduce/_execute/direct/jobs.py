"""The jobs that a worker keeps between calls. They hold launches, and no chunk or result."""

import pickle
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, repeat
from operator import call, is_, is_not
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker

from mgreduce._backends import moving
from mgreduce._backends.dispatch import Prepared
from mgreduce._compat.arrays import is_masked
from mgreduce._compat.workers import interned_keys, unspilled
from mgreduce._core.recent import Recent
from mgreduce._core.request import Array, Request
from mgreduce._core.trees import Script
from mgreduce._execute.folds import Fold, fold_for
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.place import MOST_KEPT_BYTES, Obstacle, Part, Portion, bytes_in_process
from mgreduce._plan.schedule import Batch
from mgreduce._plan.sources import InProcess, Input, Resident, pick


class Column(NamedTuple):
    """One input's chunk for each row of a fold. Only one of the fields is set."""

    keys: list[Any] | None = None  # in the worker's store
    values: list[Any] | None = None
    operands: list[int] | None = None  # places among the operands that come with an order


class Job(NamedTuple):
    """One fold, as its worker gets it."""

    fold: Fold
    columns: tuple[Column, ...]
    chunk_numbers: bytes  # their places in the grid, as flat int64 indices
    numbers: bytes  # as `numbers_of` gives them
    worth_keeping: bool


def job_for(stage: KernelStage, portion: Portion, part: Part) -> Job:
    indices, starts, _ = part.batch
    columns, operands = [], 0
    for each in stage.inputs:
        if isinstance(source := each.source, Resident):
            futures = pick(source.futures, each.places(indices, starts))
            columns.append(Column(keys=[future.key for future in futures]))
        elif isinstance(source, InProcess):
            columns.append(Column(values=pick(source.chunks, each.places(indices, starts))))
        else:
            blocks, numbers = blocks_read(each, part.batch)
            columns.append(Column(operands=(numbers + operands).tolist()))
            operands += len(blocks)
    grid = np.arange(stage.parted.npartitions, dtype=np.int64).reshape(stage.parted.numblocks)
    return Job(
        fold_for(stage, portion.output, part.batch),
        tuple(columns),
        np.array(pick(grid, indices), np.int64).tobytes(),
        numbers_of(stage),
        is_worth_keeping(stage),
    )


def is_worth_keeping(stage: KernelStage) -> bool:
    return bytes_in_process(stage) <= MOST_KEPT_BYTES


def numbers_of(stage: KernelStage) -> bytes:
    """All that differs between stages that share their jobs: the numbers in their expressions."""
    return _pickled(stage.request, stage.called.script) if stage.called.script else b""


@lru_cache(maxsize=256)
def _pickled(request: Request, script: Script) -> bytes:
    return pickle.dumps((request.nodes, script))


def _renumbered(fold: Fold, numbers: bytes) -> Fold:
    nodes, script = pickle.loads(numbers)
    unfused = fold.unfused and fold.unfused._replace(script=script)
    return fold._replace(request=replace(fold.request, nodes=nodes), unfused=unfused)


def blocks_read(each: Input, batch: Batch) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The distinct chunks of an input that a fold reads, and which of those each row reads."""
    grid = each.array.numblocks
    if each.array.npartitions == 1:
        return [(0,) * len(grid)], np.zeros(len(batch.indices), int)
    places = np.ravel_multi_index(tuple(each.places(batch.indices, batch.starts).T), grid)
    distinct, numbers = np.unique(places, return_inverse=True)
    return [*map(tuple, np.transpose(np.unravel_index(distinct, grid)).tolist())], numbers


class _Preparation(NamedTuple):
    chunks: list[weakref.ref]
    prepared: Prepared | None = None
    operands: Sequence[moving.Footprint] = ()  # where those lay that it was prepared for
    values: Any = None  # the job's own arrays on the GPU, of which it knows only the addresses
    numbers: bytes = b""


class KeptJob:
    """A job, and its launches while the chunks are the very same objects."""

    def __init__(self, job: Job, worker: Worker, forget: Callable[[Any], object]) -> None:
        self.job, self._worker, self._forget = job, worker, forget
        keys = chain.from_iterable(column.keys or () for column in job.columns)
        self._keys, self._preparation = interned_keys(worker, keys), _Preparation([])

    def chunks(self) -> list[Any]:
        chunks = unspilled(self._worker, self._keys)
        if not all(map(is_not, chunks, repeat(None))):
            raise Obstacle(f"a chunk has left the memory of {self._worker.address}")
        return chunks

    def prepared(
        self, chunks: list[Any], operands: list[Array], numbers: bytes
    ) -> tuple[Prepared, object]:
        """The fold, ready to run, and the job's own arrays, which another thread may replace.

        The fold is valid while the caller holds those, the chunks and the operands.
        """
        fold = self.job.fold if numbers == self.job.numbers else _renumbered(self.job.fold, numbers)
        watched, kept, footprints, values, its_numbers = self._preparation
        if kept and all(map(is_, chunks, map(call, watched))):
            if operands:
                is_on_gpu = all(map(moving.is_on_gpu, operands))
                kept = (
                    kept.moved(footprints, [*map(moving.footprint, operands)])
                    if is_on_gpu
                    else None
                )
            if kept and (kept := kept if numbers == its_numbers else kept.renumbered(fold.request)):
                return kept, values
        columns = self._columns(chunks, operands)
        prepared = fold.prepare([*chain.from_iterable(zip(*columns, strict=True))], self._worker)
        if all(map(moving.is_on_gpu, chain(chunks, operands))) and prepared.let_go():
            values = [c for c, kind in zip(columns, self.job.columns, strict=True) if kind.values]
            watched = [weakref.ref(chunk, self._forget) for chunk in chunks]
            footprints = [*map(moving.footprint, operands)]
            self._preparation = _Preparation(watched, prepared, footprints, values, numbers)
        elif chunks and type(chunks[0]).__weakrefoffset__:
            self._preparation = _Preparation([weakref.ref(chunks[0], self._forget)])
        return prepared, columns

    def _columns(self, chunks: list[Any], operands: list[Array]) -> list[list[Any]]:
        """Each input's chunks, with those that came in the job beside the data."""
        count, model, columns = len(self.job.fold.starts), (chunks or operands)[0], []
        for _, values, places in self.job.columns:
            if places is not None:
                columns.append([operands[place] for place in places])
            elif values is not None:
                distinct = {id(value): value for value in values}
                moved = {
                    key: value if is_masked(value) else moving.beside(value, model)
                    for key, value in distinct.items()
                }
                columns.append([moved[id(value)] for value in values])
            else:
                columns.append(chunks[:count])
                chunks = chunks[count:]
        return columns


class KeptJobs:
    """A worker's most recently used jobs. A job is dropped as soon as one of its chunks is."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._jobs = worker, Recent[KeptJob]()
        self.find = self._jobs.find

    def add(self, token: str, job: Job) -> KeptJob:
        jobs = self._jobs
        kept = KeptJob(job, self._worker, lambda _: jobs.drop(token))
        return jobs.add(token, kept) if job.worth_keeping else kept
