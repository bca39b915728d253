"""The jobs that a worker keeps between calls. They hold launches, and no chunk or result."""

import weakref
from collections.abc import Callable
from itertools import chain, repeat
from operator import call, is_, is_not
from typing import Any

from distributed import Worker

from mgreduce._backends import moving
from mgreduce._backends.dispatch import Prepared
from mgreduce._compat.arrays import is_masked
from mgreduce._compat.graphs import own_keys, unspilled
from mgreduce._plan.place import Job, Obstacle

_MOST_JOBS = 256


class KeptJob:
    """A job, and its launches while the chunks are the very same objects."""

    def __init__(self, job: Job, worker: Worker, forget: Callable[[Any], object]) -> None:
        self.job, self._worker, self._forget = job, worker, forget
        self._keys = own_keys(worker, chain.from_iterable(filter(None, job.keys)))
        self._state: tuple[list[weakref.ref], Prepared | None, Any] = [], None, None

    def chunks(self) -> list[Any]:
        chunks = unspilled(self._worker, self._keys)
        if not all(map(is_not, chunks, repeat(None))):
            raise Obstacle(f"a chunk has left the memory of {self._worker.address}")
        return chunks

    def prepared(self, chunks: list[Any]) -> Prepared:
        """Good for as long as the caller holds `chunks`."""
        watched, prepared, _ = self._state
        if prepared and all(map(is_, chunks, map(call, watched))):
            return prepared
        columns = self._columns(chunks)
        rows = [*chain.from_iterable(zip(*columns, strict=True))]
        prepared = self.job.fold.prepare(rows, self._worker)
        if all(map(moving.is_on_gpu, chunks)) and prepared.let_go():
            own = [c for c, keys in zip(columns, self.job.keys, strict=True) if keys is None]
            self._state = [weakref.ref(chunk, self._forget) for chunk in chunks], prepared, own
        elif type(chunks[0]).__weakrefoffset__:
            self._state = [weakref.ref(chunks[0], self._forget)], None, None
        return prepared

    def _columns(self, chunks: list[Any]) -> list[list[Any]]:
        """Each input's chunks, with those that came in the job beside the data."""
        count, columns = len(self.job.fold.starts), []
        for values in self.job.values:
            if values is None:
                columns.append(chunks[:count])
                chunks = chunks[count:]
                continue
            distinct = {id(value): value for value in values}
            moved = {
                key: value if is_masked(value) else moving.beside(value, columns[0][0])
                for key, value in distinct.items()
            }
            columns.append([moved[id(value)] for value in values])
        return columns


class KeptJobs:
    """The most recently used. One goes sooner if a chunk of it does."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._jobs: dict[str, KeptJob] = {}

    def find(self, token: str) -> KeptJob | None:
        if kept := self._jobs.pop(token, None):
            self._jobs[token] = kept
        return kept

    def add(self, token: str, job: Job) -> KeptJob:
        jobs = self._jobs
        kept = KeptJob(job, self._worker, lambda _: jobs.pop(token, None))
        if job.worth_keeping:
            jobs[token] = kept
            for old in list(jobs)[:-_MOST_JOBS]:
                jobs.pop(old, None)
        return kept
