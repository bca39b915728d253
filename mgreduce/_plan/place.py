"""Decides whether a reduction can go direct, and what each worker then folds."""

import hashlib
import pickle
import uuid
from math import isnan, prod
from typing import Any, Literal, NamedTuple

import dask
import numpy as np
from distributed import Client

from mgreduce._compat.workers import can_ask, scheduling_client
from mgreduce._core.request import Request
from mgreduce._execute import folds as tasks
from mgreduce._plan.cohorts import Chunks, Cohorts
from mgreduce._plan.schedule import Group, Grouping, OutputChunk, make_schedule
from mgreduce._plan.sources import NOWHERE, InProcess, Resident, pick
from mgreduce._plan.stages import Reduction

# Who finishes an output chunk: its only worker, the client, or all its workers, a share each.
Finisher = Literal["worker", "client", "peers"]

# Up to here, sending the partials to the client is quicker than two more round trips.
_CLIENT_MERGE_BYTES = 1 << 20
# A large result takes as long to send as to make, so one piece travels while the next is made.
_LEAST_PIECE_BYTES, _MOST_PIECES = 8 << 20, 8
# Arrays of this process travel with the request. Workers keep only small ones for a repeat.
_MOST_SENT_BYTES, _MOST_KEPT_BYTES = 64 << 20, 256 << 10


class Obstacle(Exception):
    """Why the graph has to run."""


class Job(NamedTuple):
    """One fold, as its worker gets it."""

    fold: tasks.Fold
    keys: tuple[list[Any] | None, ...]  # for each input, its chunks' keys if it is resident
    values: tuple[list[Any] | None, ...]  # and otherwise the chunks themselves
    numbers: bytes  # the chunks' places in the grid, as flat int64 indices
    worth_keeping: bool


class Part(NamedTuple):
    """What one worker holds of an output chunk's input."""

    worker: str
    token: str  # names the job, which is sent only if the worker doesn't have it
    group: Group


class Portion(NamedTuple):
    output: OutputChunk
    parts: list[Part]
    finisher: Finisher
    partial_bytes: int


def client_of(reduction: Reduction) -> Client:
    source = reduction.inputs[0].source
    if not isinstance(source, Resident):
        raise Obstacle("the chunks are not on workers")
    return source.client


def plan(reduction: Reduction) -> list[Portion]:
    """Raises `Obstacle`. A repeat costs no Python for each chunk."""
    client = client_of(reduction)
    if not dask.config.get("mgreduce.direct", True):
        raise Obstacle("the setting mgreduce.direct is off")
    if not (can_ask(client) and _same_scheduler(client, scheduling_client())):
        raise Obstacle("the chunks' cluster is not the current scheduler")
    if client.direct_to_workers is False:
        raise Obstacle("the client has direct_to_workers=False")
    for source in reduction.residents:
        # Only to save a vain attempt. The workers look for every chunk.
        if not source.futures.flat[0].status == source.futures.flat[-1].status == "finished":
            raise Obstacle("some chunks are not there yet, or are lost")
        source.locate_unless_known()
    return reduction.remembered(_plan, reduction.device, _digest_of_kept_values(reduction))


def _same_scheduler(client: Client, other: Any) -> bool:
    if not (isinstance(other, Client) and can_ask(other)):
        return False
    return other is client or other.scheduler.address == client.scheduler.address


def _digest_of_kept_values(reduction: Reduction) -> bytes:
    """Arrays of this process can change in place, and a worker's kept job holds the old values."""
    if not 0 < _travelling_bytes(reduction) <= _MOST_KEPT_BYTES:
        return b""
    values = [own.chunks for own in reduction.sources if isinstance(own, InProcess)]
    return hashlib.blake2b(pickle.dumps(values), digest_size=16).digest()


def _plan(reduction: Reduction) -> list[Portion]:
    request, first = reduction.request, reduction.first
    if not all(isinstance(source, Resident | InProcess) for source in reduction.sources):
        raise Obstacle("a further operand has yet to be computed")
    if not _travelling_bytes(reduction) <= _MOST_SENT_BYTES:
        raise Obstacle("a further operand is large, and not on the workers")
    if any(map(isnan, request.kept(first.shape))) or request.index_spacing:
        raise Obstacle("the result depends on chunk sizes that are unknown")
    holders, *others = reduction.holders(reduction.inputs)
    if NOWHERE in holders:
        raise Obstacle("some chunks are on no worker")
    if any((other != holders).any() for other in others):
        raise Obstacle("chunks that belong together lie on different workers")
    portions = portions_of(request, first.chunks, holders, cohorts=reduction.cohorts)
    if request.selects and any(len(portion.parts) > 1 for portion in portions):
        raise Obstacle("a quantile's slices lie across workers")
    if reduction.residents[0].on_gpu and all(map(_travels_alone_by_the_host, portions)):
        whole = max(portion.partial_bytes for portion in portions)
        if whole > (piece := max(_LEAST_PIECE_BYTES, whole // _MOST_PIECES)):
            return portions_of(request, first.chunks, holders, piece, reduction.cohorts)
    return portions


def carries_gpu_arrays(address: str) -> bool:
    return address.startswith("ucx")


def _travels_alone_by_the_host(portion: Portion) -> bool:
    return portion.finisher == "worker" and not carries_gpu_arrays(portion.parts[0].worker)


def portions_of(
    request: Request,
    chunks: Chunks,
    holders: np.ndarray,
    output_bytes: int | None = None,
    cohorts: tuple[Cohorts, ...] = (),
) -> list[Portion]:
    owners = np.unique(holders, return_inverse=True)[1].reshape(holders.shape)
    portions = []
    schedule = make_schedule(request, chunks, Grouping(owners), None, output_bytes, cohorts)
    for output in schedule.outputs:
        parts = [
            Part(str(holders[tuple(group.indices[0])]), uuid.uuid4().hex, group)
            for group in output.groups
        ]
        size = prod(output.shape) * request.state.itemsize
        shared: Finisher = "client" if size * len(parts) <= _CLIENT_MERGE_BYTES else "peers"
        portions.append(Portion(output, parts, shared if len(parts) > 1 else "worker", size))
    return portions


def traffic(request: Request, portions: list[Portion]) -> tuple[int, int]:
    """The bytes that go between workers, and those that go to the client."""
    between_workers = to_client = 0
    for output, parts, finisher, partial_bytes in portions:
        if finisher == "client":
            to_client += len(parts) * partial_bytes
        else:
            between_workers += (len(parts) - 1) * partial_bytes
            to_client += prod(output.shape) * sum(own.dtype.itemsize for own in request.outputs)
    return between_workers, to_client


def _travelling_bytes(reduction: Reduction) -> int:
    return sum(own.nbytes for own in reduction.sources if isinstance(own, InProcess))


def job_for(reduction: Reduction, portion: Portion, part: Part) -> Job:
    indices, starts, _ = part.group
    sources = [(each.source, each.places(indices, starts)) for each in reduction.inputs]
    keys = [
        [future.key for future in pick(own.futures, at)] if isinstance(own, Resident) else None
        for own, at in sources
    ]
    values = [pick(own.chunks, at) if isinstance(own, InProcess) else None for own, at in sources]
    grid = np.arange(reduction.first.npartitions, dtype=np.int64).reshape(reduction.first.numblocks)
    return Job(
        reduction.fold(portion.output, part.group),
        tuple(keys),
        tuple(values),
        np.array(pick(grid, indices), np.int64).tobytes(),
        _travelling_bytes(reduction) <= _MOST_KEPT_BYTES,
    )
