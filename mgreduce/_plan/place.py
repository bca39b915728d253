"""Decides whether a chain of stages can go direct, and which worker then folds what.

A result that a later stage reads on the workers stays there, so that a chain is one message.
"""

import hashlib
import pickle
import uuid
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import product
from math import inf, isnan, prod
from typing import Any, Literal, NamedTuple

import dask
import numpy as np
from distributed import Client
from toolz import concat

from mgreduce._compat import workers
from mgreduce._compat.graphs import Chunked
from mgreduce._core.request import Request, Shape
from mgreduce._plan.batches import ALWAYS_FITS
from mgreduce._plan.cohorts import Chunks, Cohorts
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.plan import Plan, by_result, left_to_dask
from mgreduce._plan.schedule import Batch, Batching, OutputChunk, make_schedule
from mgreduce._plan.sources import NOWHERE, InProcess, Resident, holders_of
from mgreduce._plan.stages import Produced, Stage

# Who finishes an output chunk: its only worker, the client, its workers with a share each, or all
# of them with the whole.
Finisher = Literal["worker", "client", "peers", "all"]

# Up to here, an output chunk's partials travel whole, to the client if there are few of them.
_CLIENT_MERGE_BYTES, MOST_CLIENT_PARTIALS = 1 << 20, 8
# Up to here, the client fetches results and takes a step on them sooner than a worker could.
_CLIENT_STAGE_BYTES = 64 << 10
# A large result takes as long to send as to make, so one piece travels while the next is made.
_LEAST_PIECE_BYTES, _MOST_PIECES = 2 << 20, 8
# Arrays of this process travel with the request. Workers keep only small ones for a repeat.
_MOST_SENT_BYTES, MOST_KEPT_BYTES = 64 << 20, 256 << 10
# Of a worker's room, for the results that it holds between stages. It can't spill them.
_HELD_SHARE = 0.25
_NOT_ON_WORKERS = "the chunks are not on workers"
_UNCOMPUTED = "a further operand has yet to be computed"


class Obstacle(Exception):
    """Raised where the direct route can't be taken. Its text says why the graph has to run."""


class Part(NamedTuple):
    """What one worker holds of an output chunk's input."""

    worker: str
    token: str  # names the job, which is sent only if the worker doesn't have it
    batch: Batch


class Portion(NamedTuple):
    """One output chunk, and the workers that make it."""

    output: OutputChunk
    parts: list[Part]
    finisher: Finisher
    partial_bytes: int


class Placement:
    """Where each stage of a chain runs. A repeat costs no Python for each chunk."""

    def __init__(self, plan: Plan, stages: Sequence[Stage], waits: bool = True) -> None:
        """Raises `Obstacle`. With `waits`, it waits for chunks that are still being persisted."""
        self.stages = stages
        kernels = [stage for stage in stages if isinstance(stage, KernelStage)]
        self.residents = list(dict.fromkeys(concat(stage.residents for stage in kernels)))
        _require_at_hand(plan, stages)
        self.client = _client_of(self.residents)
        for source in self.residents:
            if waits and not source.await_chunks():
                raise Obstacle("some chunks are not there yet, or are lost")
            source.locate_unless_known()

        self.held: dict[str, KernelStage] = {}  # results that stay on the workers, by name
        self.portions: dict[Stage, list[Portion]] = {}  # for the stages that run on the workers
        makers, feeding = by_result(stages), set[Stage]()
        for stage in reversed(kernels):
            if stage.residents or stage in feeding:
                feeding.update(makers[need.name] for need in stage.needs)
        for stage in kernels:
            holdable = {
                need.name: maker
                for need in stage.needs
                if isinstance(maker := makers[need.name], KernelStage)
                and self._can_hold(need, maker)
            }
            lead = stage.inputs[0]
            follows = lead.result in holdable and (
                stage.residents or stage in feeding or lead.array.nbytes > _CLIENT_STAGE_BYTES
            )
            if follows or isinstance(lead.source, Resident):
                self.held |= holdable
                self._place(stage)
            elif stage.residents:
                raise Obstacle(_NOT_ON_WORKERS)
        if self.held:
            sizes = {each.result: each.array.nbytes for stage in kernels for each in stage.inputs}
            self._require_room(sum(sizes[name] for name in self.held))

    def with_labels(self, stage: KernelStage, labels: Any) -> KernelStage:
        """A stage that waited for its labels, placed anew now that their number is known."""
        known = stage.with_labels(labels)
        if stage in self.portions:
            self._place(known)
        return known

    def _can_hold(self, need: Produced, maker: KernelStage) -> bool:
        if maker.called.awaited or maker not in self.portions:
            return False
        result = maker.request.results[maker.results.index(need.name)]
        return not (result.masks or result.leading or result.trailing)

    def _place(self, stage: KernelStage) -> None:
        lead, followed = stage.inputs[0], []
        if not stage.residents:
            followed = [each.parts[0].token for each in self.portions[self.held[lead.result]]]
        sent = [a.array.nbytes for a in stage.inputs if a.result and a.result not in self.held]
        if not bytes_in_process(stage) + sum(sent) <= _MOST_SENT_BYTES:
            raise Obstacle("a further operand is large, and not on the workers")
        settings = "portions", stage.called.device, _digest_of_kept_values(stage), *followed
        beside = (stage.residents or self.residents)[0]
        make = partial(self._new_portions, stage)
        self.portions[stage] = stage.remembered(make, *settings, beside=beside)

    def _new_portions(self, stage: KernelStage) -> list[Portion]:
        request, chunks = stage.request, stage.parted.chunks
        if request.scan:
            raise Obstacle("a scan runs as tasks")
        if any(map(isnan, request.kept(stage.whole.shape))) or request.index_spacing:
            raise Obstacle("the result depends on chunk sizes that are unknown")
        holders, *others = holders_of(stage.inputs, chunks) or [self._beside_held(stage)]
        if NOWHERE in holders:
            raise Obstacle("some chunks are on no worker")
        if any((other != holders).any() for other in others):
            raise Obstacle("chunks that belong together lie on different workers")
        # Over UCX a result goes from GPU to GPU, in much less time than it takes to make.
        in_pieces = self.residents[0].on_gpu and not carries_gpu_arrays(str(holders.flat[0]))
        cut = portions_in_pieces if in_pieces else portions_of
        portions = cut(request, chunks, holders, stage.cohorts)
        if not request.merges and any(len(portion.parts) > 1 for portion in portions):
            raise Obstacle("a quantile's slices lie across workers")
        return portions

    def _beside_held(self, stage: KernelStage) -> np.ndarray:
        """For each chunk of a stage that reads only results, a worker that holds a part of it."""
        lead = stage.inputs[0]
        maker = self.held[lead.result]
        portions, holders = self.portions[maker], []
        grid = OutputGrid(portions)
        for block in np.ndindex(lead.array.numblocks):
            number = next(grid.overlapping(*output_box(maker, lead.array, block)))
            holders.append(portions[number].parts[0].worker)
        found = lead.spread(np.reshape(holders, lead.array.numblocks), stage.parted.chunks)
        if not stage.request.selects:
            return found
        # One of the workers that hold a part of some slices fetches the rest. They take turns.
        places = stage.places.ravel()
        order, counts = np.argsort(places, kind="stable"), np.bincount(places)
        chosen = order[np.cumsum(counts) - counts + np.arange(len(counts)) % counts]
        return found.ravel()[chosen][places].reshape(found.shape)

    def _require_room(self, held: float) -> None:
        if held > ALWAYS_FITS:
            portions = concat(self.portions.values())
            addresses = {part.worker for portion in portions for part in portion.parts}
            on_gpu, facts = self.residents[0].on_gpu, workers.facts(self.client, addresses).values()
            rooms = [worker.device_room if on_gpu else worker.host_room for worker in facts]
            if held > min(rooms, default=inf) * _HELD_SHARE:
                raise Obstacle("the results between the stages are too large to hold unspilled")


def _require_at_hand(plan: Plan, stages: Sequence[Stage]) -> None:
    for stage in stages:
        if isinstance(stage, KernelStage):
            for number, each in enumerate(stage.inputs):
                if not isinstance(each.source, Resident | InProcess | Produced):
                    raise Obstacle(_UNCOMPUTED if number else _NOT_ON_WORKERS)
        # Dask computes a single number for a decision first, such as an end of a range.
        elif any(array.shape for array in left_to_dask(stage)):
            raise Obstacle(_UNCOMPUTED)
    if any(map(plan.is_pinned, stages)):
        raise Obstacle("a step that Dask computes needs one of the results")


def _client_of(residents: Sequence[Resident]) -> Client:
    if not residents:
        raise Obstacle(_NOT_ON_WORKERS)
    client, current = residents[0].client, workers.scheduling_client()
    if not dask.config.get("mgreduce.direct", True):
        raise Obstacle("the setting mgreduce.direct is off")
    if not all(_same_scheduler(source.client, current) for source in residents):
        raise Obstacle("the chunks' cluster is not the current scheduler")
    if client.direct_to_workers is False:
        raise Obstacle("the client has direct_to_workers=False")
    return client


def _same_scheduler(client: Client, other: Any) -> bool:
    if not (workers.can_ask(client) and isinstance(other, Client)):
        return False
    return other is client or (
        workers.can_ask(other) and other.scheduler.address == client.scheduler.address
    )


def bytes_in_process(stage: KernelStage) -> int:
    return sum(each.source.nbytes for each in stage.inputs if isinstance(each.source, InProcess))


def _digest_of_kept_values(stage: KernelStage) -> bytes:
    """Arrays of this process can change in place, and a worker's kept job holds the old values."""
    if not 0 < bytes_in_process(stage) <= MOST_KEPT_BYTES:
        return b""
    values = [each.source.chunks for each in stage.inputs if isinstance(each.source, InProcess)]
    return hashlib.blake2b(pickle.dumps(values), digest_size=16).digest()


def output_box(maker: KernelStage, result: Chunked, block: Shape) -> tuple[Shape, Shape]:
    """The start and the shape of a result's chunk, without the axes that `keepdims` puts back."""
    dropped = maker.request.dropped_axes if maker.called.presentation.keepdims else ()
    kept = [axis for axis in range(len(block)) if axis not in dropped]
    start, shape = result.box_of(block)
    return tuple([start[axis] for axis in kept]), tuple([shape[axis] for axis in kept])


class OutputGrid:
    """Finds a stage's portions by where their output chunks lie. They form a grid, in C order."""

    def __init__(self, portions: Sequence[Portion]) -> None:
        corners = (portion.output.start for portion in portions)
        self._starts = [sorted(set(axis)) for axis in zip(*corners, strict=True)]
        self._numbers = {portion.output.start: number for number, portion in enumerate(portions)}

    def overlapping(self, start: Shape, shape: Shape) -> Iterator[int]:
        """The numbers of the portions that reach into a box."""
        met = [
            starts[bisect_right(starts, at) - 1 : bisect_right(starts, at + max(length - 1, 0))]
            for starts, at, length in zip(self._starts, start, shape, strict=True)
        ]
        return map(self._numbers.__getitem__, product(*met))


def carries_gpu_arrays(address: str) -> bool:
    return address.startswith("ucx")


def portions_of(
    request: Request,
    chunks: Chunks,
    holders: np.ndarray,
    cohorts: tuple[Cohorts, ...] = (),
    output_bytes: int | None = None,
) -> list[Portion]:
    owners = np.unique(holders, return_inverse=True)[1].reshape(holders.shape)
    portions = []
    schedule = make_schedule(request, chunks, Batching(owners), None, output_bytes, cohorts)
    for output in schedule.outputs:
        parts = [
            Part(str(holders[tuple(batch.indices[0])]), uuid.uuid4().hex, batch)
            for batch in output.batches
        ]
        size = prod(output.shape) * request.state.itemsize
        shared: Finisher = "client" if len(parts) <= MOST_CLIENT_PARTIALS else "all"
        shared = shared if size * len(parts) <= _CLIENT_MERGE_BYTES else "peers"
        portions.append(Portion(output, parts, shared if len(parts) > 1 else "worker", size))
    return portions


def portions_in_pieces(
    request: Request, chunks: Chunks, holders: np.ndarray, cohorts: tuple[Cohorts, ...] = ()
) -> list[Portion]:
    """As `portions_of`, with smaller output chunks if each has one worker and they are large."""
    portions = portions_of(request, chunks, holders, cohorts)
    whole = max(portion.partial_bytes for portion in portions)
    piece = max(_LEAST_PIECE_BYTES, whole // _MOST_PIECES)
    if whole > piece and all(portion.finisher == "worker" for portion in portions):
        return portions_of(request, chunks, holders, cohorts, piece)
    return portions


def finisher_of(portion: Portion, is_held: bool) -> Finisher:
    """What later stages read on the workers doesn't go by way of the client."""
    return "all" if is_held and portion.finisher == "client" else portion.finisher


def traffic(request: Request, portions: list[Portion], is_held: bool = False) -> tuple[int, int]:
    """About how many bytes go between workers, and how many go to the client."""
    between_workers = to_client = 0
    for portion in portions:
        count, size = len(portion.parts), portion.partial_bytes
        if (finisher := finisher_of(portion, is_held)) == "client":
            to_client += count * size
            continue
        between_workers += size * (
            count * (count - 1).bit_length() if finisher == "all" else count - 1
        )
        to_client += prod(portion.output.shape) * sum(o.dtype.itemsize for o in request.outputs)
    return between_workers, to_client
