"""Decides whether a chain of stages can take the direct route, and which worker folds what.

A result that a later stage reads on the workers is *held* there, so that a chain takes one message.
A scan's result is too large to hold, and is *deferred*: its chunks are made as they are read.
"""

import hashlib
import pickle
from collections.abc import Sequence
from functools import partial
from math import inf, isnan
from typing import Any

import dask
import numpy as np
from distributed import Client
from toolz import concat

from mgreduce._compat import workers
from mgreduce._plan.batches import ALWAYS_FITS
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.plan import Plan, by_result, left_to_dask
from mgreduce._plan.portions import (
    OutputGrid,
    Portion,
    carries_gpu_arrays,
    carry_bytes,
    halo_bytes,
    output_box,
    portions_in_pieces,
    portions_of,
    portions_of_scan,
    with_all_folds,
)
from mgreduce._plan.sources import NOWHERE, InProcess, Resident, holders_of
from mgreduce._plan.stages import Produced, Stage

# Up to this size, the client can fetch a result and run a stage on it sooner than a worker could.
_CLIENT_STAGE_BYTES = 64 << 10
# Arrays of this process travel with the request. Workers keep only small ones for a repeat.
_MOST_SENT_BYTES, MOST_KEPT_BYTES = 64 << 20, 256 << 10
# The share of a worker's free memory for the results that it holds. It can't spill them.
_HELD_SHARE = 0.25
# If more than this share of an input has to travel, the graph runs, since it can spill.
_TRAVELLING_SHARE = 1 / 3
_APART = "chunks that belong together lie on different workers"
_NOT_ON_WORKERS = "the chunks are not on workers"
_UNCOMPUTED = "another of the call's arrays has yet to be computed"


class Obstacle(Exception):
    """Raised where the direct route can't be taken. Its text says why the graph has to run."""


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
                self.portions[stage] = []
            elif stage.residents:
                raise Obstacle(_NOT_ON_WORKERS)
        self.deferred = self._scans_to_defer(plan)
        for stage in filter(self.portions.__contains__, kernels):
            self._place(stage)
        self._held_bytes = 0.0
        if self.held:
            sizes = {a.result: a.array.nbytes for stage in kernels for a in stage.inputs}
            whole = [name for name, maker in self.held.items() if maker not in self.deferred]
            self._held_bytes = sum(sizes[name] for name in whole)
            self.require_room(0)

    def with_labels(self, stage: KernelStage, labels: Any) -> KernelStage:
        """Gives a stage the labels that it waited for, and places it anew for their number."""
        known = stage.with_labels(labels)
        if stage in self.portions:
            self._place(known)
        return known

    def _can_hold(self, need: Produced, maker: KernelStage) -> bool:
        if maker.called.awaited or maker not in self.portions:
            return False
        result = maker.request.results[maker.results.index(need.name)]
        return not (result.masks or result.leading or result.trailing)

    def _scans_to_defer(self, plan: Plan) -> set[Stage]:
        """The scans whose results only workers read, a chunk at a time and in the same turn."""
        scans: set[Stage] = {maker for maker in self.held.values() if maker.request.scan}
        if not scans:
            return scans
        makers, turns = by_result(self.stages), dict[Stage, int]()
        for stage in self.stages:
            is_on_workers, turns[stage] = stage in self.portions, 0
            for need in stage.needs:
                maker = makers[need.name]
                stays = is_on_workers and need.name in self.held
                is_fetched = maker in self.portions and not stays
                turns[stage] = max(turns[stage], turns[maker] + is_fetched)
            for maker in (makers[need.name] for need in stage.needs):
                if not is_on_workers or turns[maker] != turns[stage] or stage.kind == "Select":
                    scans.discard(maker)
        scans.difference_update(makers.get(result.name) for result in plan.wanted)
        return scans - {maker for maker in self.held.values() if maker.request.alarms}

    def _place(self, stage: KernelStage) -> None:
        lead, followed = stage.inputs[0], []
        if not stage.residents:
            followed = [p.parts[0].token for p in self.portions[self.held[lead.result]]]
        sent = [a.array.nbytes for a in stage.inputs if a.result and a.result not in self.held]
        if not bytes_in_process(stage) + sum(sent) <= _MOST_SENT_BYTES:
            raise Obstacle("another of the call's arrays is large, and not on the workers")
        settings = "portions", stage.called.device, _digest_of_kept_values(stage), *followed
        beside = (stage.residents or self.residents)[0]
        makers = [self.held.get(input_.result) for input_ in stage.inputs]
        kinds = [maker and (maker.kind, maker in self.deferred) for maker in makers]
        make = partial(self._new_portions, stage)
        self.portions[stage] = stage.remembered(make, *settings, *kinds, beside=beside)

    def _new_portions(self, stage: KernelStage) -> list[Portion]:
        request, chunks = stage.request, stage.parted.chunks
        if any(map(isnan, request.kept(stage.whole.shape))) or request.index_spacing:
            raise Obstacle("the result depends on chunk sizes that are unknown")
        holders, *others = holders_of(stage.inputs, chunks) or [self._holders_of_result(stage)]
        if any(NOWHERE in grid for grid in (holders, *others)):
            raise Obstacle("some chunks are on no worker")
        is_apart = any((other != holders).any() for other in others)
        if is_apart and not stage.elements:
            raise Obstacle(_APART)
        if is_apart and isinstance(stage.lead, Resident) and not request.scan:
            holders = _commonest(holders_of(stage.large, chunks))
        deferred = [n.name for n in stage.needs if self.held.get(n.name) in self.deferred]
        on_gpu = self.residents[0].on_gpu
        if request.scan:
            portions = portions_of_scan(stage, holders, on_gpu)
        elif deferred:  # Output chunks don't grow, since each installment has a whole partial.
            portions = portions_of(request, chunks, holders, stage.cohorts, most_bytes=1)
        # Over UCX a result goes from GPU to GPU, in much less time than it takes to make.
        elif on_gpu and not carries_gpu_arrays(str(holders.flat[0])):
            portions = portions_in_pieces(request, chunks, holders, stage.cohorts)
        else:
            portions = portions_of(request, chunks, holders, stage.cohorts)
        if not request.merges and any(len(portion.parts) > 1 for portion in portions):
            raise Obstacle("a quantile's slices lie across workers")
        if is_apart or request.scan or any(need.stage.kind == "Scan" for need in stage.needs):
            portions = [with_all_folds(stage, portion, deferred) for portion in portions]
            _require_little_travel(stage, portions)
        return portions

    def _holders_of_result(self, stage: KernelStage) -> np.ndarray:
        """For each chunk of a stage that reads only results, a worker that holds a part of it."""
        lead = stage.inputs[0]
        maker = self.held[lead.result]
        portions, holders = self.portions[maker], []
        grid = OutputGrid(portions)
        for block in np.ndindex(lead.array.numblocks):
            number = next(grid.overlapping(*output_box(maker, *lead.array.box_of(block))))
            holders.append(portions[number].parts[0].worker)
        grid_holders = lead.spread(np.reshape(holders, lead.array.numblocks), stage.parted.chunks)
        if not stage.request.selects:
            return grid_holders
        # One of the workers that hold a part of some slices fetches the rest. They take turns.
        places = stage.places.ravel()
        order, counts = np.argsort(places, kind="stable"), np.bincount(places)
        chosen = order[np.cumsum(counts) - counts + np.arange(len(counts)) % counts]
        return grid_holders.ravel()[chosen][places].reshape(grid_holders.shape)

    def require_room(self, temporary_bytes: int) -> None:
        """Raises unless a worker can hold the results between the stages, and this much more."""
        if (held := self._held_bytes + temporary_bytes) > ALWAYS_FITS:
            portions = concat(self.portions.values())
            addresses = {part.worker for portion in portions for part in portion.parts}
            on_gpu, facts = self.residents[0].on_gpu, workers.facts(self.client, addresses).values()
            rooms = [worker.device_room if on_gpu else worker.host_room for worker in facts]
            if held > min(rooms, default=inf) * _HELD_SHARE:
                raise Obstacle("the results between the stages are too large to hold unspilled")


def _commonest(holders_by_input: Sequence[np.ndarray]) -> np.ndarray:
    """For each part, the worker that holds most of its inputs, so that the fewest travel."""
    stacked = np.array(holders_by_input)
    codes = np.unique(stacked, return_inverse=True)[1].reshape(stacked.shape)
    votes = np.array([(codes == row).sum(axis=0) for row in codes])
    return np.take_along_axis(stacked, votes.argmax(axis=0)[None], 0)[0, ...]


def _require_little_travel(stage: KernelStage, portions: Sequence[Portion]) -> None:
    halos, most = halo_bytes(stage, portions), stage.elements * _TRAVELLING_SHARE
    # An aligned input needs no halos. If its chunks are misplaced, a graph moves them for good.
    aligned = {input_.array.name for input_ in stage.large if not stage.request.scan}
    aligned -= {input_.array.name for input_ in stage.inputs if input_.cut}
    for array in (input_.array for input_ in stage.inputs if input_.array.name in halos):
        if array.name in aligned or halos[array.name] > most * array.dtype.itemsize:
            raise Obstacle(_APART)
        if array.dtype.kind not in "biufc" or not (array.on_gpu or array.kind == "numpy.ndarray"):
            raise Obstacle(f"{_APART}, and are masked or have fields")
    if carry_bytes(stage, portions) > max(most * stage.element_bytes, ALWAYS_FITS):
        raise Obstacle("chunks change workers so often that the running totals rival the data")


def _require_at_hand(plan: Plan, stages: Sequence[Stage]) -> None:
    for stage in stages:
        if isinstance(stage, KernelStage):
            for number, input_ in enumerate(stage.inputs):
                if not isinstance(input_.source, Resident | InProcess | Produced):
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
    return sum(a.source.nbytes for a in stage.inputs if isinstance(a.source, InProcess))


def _digest_of_kept_values(stage: KernelStage) -> bytes:
    """A digest of this process's arrays, which may have changed since a worker kept its job."""
    if not 0 < bytes_in_process(stage) <= MOST_KEPT_BYTES:
        return b""
    values = [a.source.chunks for a in stage.inputs if isinstance(a.source, InProcess)]
    return hashlib.blake2b(pickle.dumps(values), digest_size=16).digest()
