"""A *job* is a fold, with the keys of its chunks. Workers keep jobs between calls.

A kept job holds its prepared launches, but keeps no chunk or result alive.
"""

import pickle
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import chain, islice, repeat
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
from mgreduce._plan.halos import Halo, halos_of
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.place import MOST_KEPT_BYTES, Obstacle, bytes_in_process
from mgreduce._plan.portions import Portion, WorkerPart
from mgreduce._plan.scans import inner_rows
from mgreduce._plan.schedule import Batch
from mgreduce._plan.sources import InProcess, Input, Resident, pick

# A worker keeps the jobs of a few programs as large as its largest. A scan's can have thousands.
_KEPT_PROGRAMS, _MOST_KEPT_JOBS = 4, 4096


class Column(NamedTuple):
    """Where one input's chunk is, for each row of a fold. Only halos mix two of the fields."""

    keys: list[Any] | None = None  # in the worker's store
    values: list[Any] | None = None
    # Places among the operands that come with an order, or -1 for the next of the keys.
    operands: list[int] | None = None


class Job(NamedTuple):
    """One fold, as its worker gets it."""

    fold: Fold
    columns: tuple[Column, ...]
    chunk_numbers: bytes  # their places in the grid, as flat int64 indices
    constants: bytes  # as `constants_of` gives them
    worth_keeping: bool


def job_for(stage: KernelStage, portion: Portion, part: WorkerPart) -> Job:
    indices, starts, _ = part.batch
    columns, operands = [], 0
    for number, input_ in enumerate(stage.inputs):
        boxes, reads = boxes_read(input_, part.batch, part.trimmed.get(number))
        places = np.where(reads < 0, reads, reads + operands).tolist() if boxes else None
        operands += len(boxes)
        if isinstance(source := input_.source, Resident):
            futures = pick(source.futures, input_.places(indices, starts)[reads < 0])
            columns.append(Column(keys=[future.key for future in futures], operands=places))
        elif isinstance(source, InProcess):
            columns.append(Column(values=pick(source.chunks, input_.places(indices, starts))))
        else:
            columns.append(Column(operands=places))
    grid = np.arange(stage.parted.npartitions, dtype=np.int64).reshape(stage.parted.numblocks)
    fold = fold_for(stage, portion.output, part.batch, part.trimmed)
    counted = pick(grid, indices[inner_rows(stage.request, portion.output, part.batch)])
    if portion.totals and part.token == portion.totals.token:
        fold, counted = fold.for_totals(), []
    chunk_numbers = np.array(counted, np.int64).tobytes()
    return Job(fold, tuple(columns), chunk_numbers, constants_of(stage), is_worth_keeping(stage))


def is_worth_keeping(stage: KernelStage) -> bool:
    return bytes_in_process(stage) <= MOST_KEPT_BYTES


def constants_of(stage: KernelStage) -> bytes:
    """The pickled numbers of a stage's expression. Stages that share jobs differ only in those."""
    return _pickled(stage.request, stage.called.script) if stage.called.script else b""


@lru_cache(maxsize=256)
def _pickled(request: Request, script: Script) -> bytes:
    return pickle.dumps((request.nodes, script))


def _with_constants(fold: Fold, constants: bytes) -> Fold:
    nodes, script = pickle.loads(constants)
    unfused = fold.unfused and fold.unfused._replace(script=script)
    return fold._replace(request=replace(fold.request, nodes=nodes), unfused=unfused)


def boxes_read(
    input_: Input, batch: Batch, trimmed: np.ndarray | None
) -> tuple[list[Halo], np.ndarray]:
    """Lists the distinct boxes of an input that a fold gets as operands, and each row's box.

    The boxes are the halos of the `trimmed` rows, and an earlier result's chunks. Other rows get
    -1.
    """
    boxes, reads = dict[Halo, int](), np.full(len(batch.indices), -1)
    if trimmed is not None:
        reads[trimmed] = [boxes.setdefault(h, len(boxes)) for h in halos_of(input_, batch, trimmed)]
    if input_.result:
        rows = reads < 0
        blocks = [*map(tuple, input_.places(batch.indices, batch.starts)[rows].tolist())]
        whole = {block: Halo(block, *input_.array.box_of(block)) for block in dict.fromkeys(blocks)}
        reads[rows] = [boxes.setdefault(whole[block], len(boxes)) for block in blocks]
    return [*boxes], reads


class _Preparation(NamedTuple):
    chunks: list[weakref.ref]
    prepared: Prepared | None = None
    operands: Sequence[moving.Footprint] = ()  # the addresses that it was prepared for
    values: Any = None  # keeps the job's own GPU arrays alive: `prepared` has only their addresses
    constants: bytes = b""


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
        self, chunks: list[Any], operands: list[Array], constants: bytes
    ) -> tuple[Prepared, object]:
        """Returns the fold, ready to run, and the job's own arrays, to keep those alive.

        Another thread may replace them here. The fold is valid while the caller holds them, the
        chunks and the operands.
        """
        fold = self.job.fold
        if constants != self.job.constants:
            fold = _with_constants(fold, constants)
        watched, kept, footprints, values, kept_constants = self._preparation
        if kept and all(map(is_, chunks, map(call, watched))):
            if operands and all(map(moving.is_on_gpu, operands)):
                kept = kept.moved(footprints, [*map(moving.footprint, operands)])
            elif operands:
                kept = None
            if kept and constants != kept_constants:
                kept = kept.renumbered(fold.request)
            if kept:
                return kept, values
        columns = self._columns(chunks, operands)
        prepared = fold.prepare([*chain.from_iterable(zip(*columns, strict=True))], self._worker)
        if all(map(moving.is_on_gpu, chain(chunks, operands))) and prepared.let_go():
            values = [c for c, kind in zip(columns, self.job.columns, strict=True) if kind.values]
            watched = [weakref.ref(chunk, self._forget) for chunk in chunks]
            footprints = [*map(moving.footprint, operands)]
            self._preparation = _Preparation(watched, prepared, footprints, values, constants)
        elif chunks and type(chunks[0]).__weakrefoffset__:
            self._preparation = _Preparation([weakref.ref(chunks[0], self._forget)])
        return prepared, columns

    def _columns(self, chunks: list[Any], operands: list[Array]) -> list[list[Any]]:
        """Lists each input's chunks. Values that came in the job move to the chunks' device."""
        count, model, columns = len(self.job.fold.starts), (chunks or operands)[0], []
        stored = iter(chunks)
        for _, values, places in self.job.columns:
            if places is not None:
                columns.append([operands[at] if at >= 0 else next(stored) for at in places])
            elif values is not None:
                distinct = {id(value): value for value in values}
                moved = {
                    key: value if is_masked(value) else moving.beside(value, model)
                    for key, value in distinct.items()
                }
                columns.append([moved[id(value)] for value in values])
            else:
                columns.append([*islice(stored, count)])
        return columns


class KeptJobs:
    """A worker's most recently used jobs. A job is dropped as soon as one of its chunks is."""

    def __init__(self, worker: Worker) -> None:
        self._worker, self._jobs = worker, Recent[KeptJob]()

    def find(self, tokens: Collection[str]) -> dict[str, KeptJob]:
        """Returns the kept jobs among a program's tokens, and makes room for the others."""
        self._jobs.make_room(min(_KEPT_PROGRAMS * len(tokens), _MOST_KEPT_JOBS))
        return {token: kept for token in tokens if (kept := self._jobs.find(token))}

    def add(self, token: str, job: Job) -> KeptJob:
        jobs = self._jobs
        kept = KeptJob(job, self._worker, lambda _: jobs.drop(token))
        return jobs.add(token, kept) if job.worth_keeping else kept
