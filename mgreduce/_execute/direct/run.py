"""The direct executor: sends a plan's stages to the workers, and gathers their results.

All the stages that need nothing more from the client go in one message to each worker.
"""

import pickle
import traceback
import uuid
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any

import dask
import numpy as np
from distributed.protocol.pickle import dumps
from toolz import concat

from mgreduce._backends import moving
from mgreduce._core.request import Array, box_at
from mgreduce._execute import local
from mgreduce._execute.direct.channel import Channel, pack
from mgreduce._execute.direct.conversation import Conversation, StalePlacement
from mgreduce._execute.direct.gathering import Gathering
from mgreduce._execute.direct.itinerary import Itinerary, itinerary_for
from mgreduce._execute.direct.jobs import constants_of, job_for
from mgreduce._execute.direct.messages import BoxKey, Order, Reply, Turn, WorkerProgram, WorkerStep
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.place import Obstacle, Placement
from mgreduce._plan.plan import Plan
from mgreduce._plan.stages import Stage

_turns = count()


def run_directly(plan: Plan, placements: Sequence[Placement]) -> dict[str, Any]:
    """Runs placed chains, and returns the wanted results by name. Raises `Obstacle`."""
    residents = set(concat(placement.residents for placement in placements))
    try:
        values = _DirectCall(plan, placements).values()
    except StalePlacement as stale:
        traceback.clear_frames(stale.__traceback__)  # or a cycle could keep chunks alive
        if not sum(source.locate() for source in residents):
            raise
        values = _DirectCall(plan, [Placement(plan, old.stages) for old in placements]).values()
    for source in residents:
        source.confirm()
    return values


def rehearse(plan: Plan, stages: Sequence[Stage]) -> tuple[Placement, bool]:
    """Places a chain without running it. Raises `Obstacle` unless the workers have its chunks.

    It also returns whether the channels to the workers have left the event loop.
    """
    readers = [stage for stage in stages if isinstance(stage, KernelStage) and stage.residents]
    for source in concat(stage.residents for stage in readers):
        source.locate()
    if readers and dask.get_annotations():
        raise Obstacle("only the scheduler can honour annotations")
    placement, orders, jobs = Placement(plan, stages, waits=False), defaultdict(list), {}
    for stage in readers:
        for portion in placement.portions[stage]:
            for part in portion.parts:
                orders[part.worker].append(Order(part.token, None, (0, 0)))
                jobs[part.token] = stage, portion, part

    def pickled(address: str, token: str) -> bytes:
        if token in jobs:
            return dumps(job_for(*jobs[token]))
        return dumps(WorkerProgram(address, [WorkerStep(orders[address])]))

    message = pack(tuple(Turn("", uuid.uuid4().hex, True)))
    with Conversation(placement.client) as conversation:
        conversation.take_turn(dict.fromkeys(orders, message), True, pickled, lambda *_: None)
        return placement, conversation.uses_sockets


class _DirectCall:
    def __init__(self, plan: Plan, placements: Sequence[Placement]) -> None:
        self._client, self._home = placements[0].client, placements[0].residents[0]
        self._placements = {stage: chain for chain in placements for stage in chain.stages}
        self._stages = sorted(self._placements, key=lambda stage: stage.depth.level)
        self._names = [name for stage in self._stages for name in stage.results]
        self._held = set(concat(placement.held for placement in placements))
        self._on_workers = set(concat(placement.portions for placement in placements))
        self._fetched: dict[str, bool] = {}  # by result, whether the client needs it on its GPU
        for stage in self._stages:
            for need in stage.needs:
                if stage not in self._on_workers or need.name not in self._held:
                    self._fetched[need.name] = False
        for name, _, on_gpu, *_ in plan.wanted:
            self._fetched[name] = self._fetched.get(name, False) or on_gpu
        self._values: dict[str, Any] = {}
        self._gatherings: dict[int, Gathering] = {}  # by the number of the stage
        self._on_their_way: set[str] = set()  # the held results whose orders have been made

    def values(self) -> dict[str, Any]:
        waiting, itinerary = list(range(len(self._stages))), None
        with Conversation(self._client) as conversation:
            while waiting:
                due, waiting = self._take_ready(waiting)
                if due:
                    itinerary = self._itinerary(due, itinerary)
                    is_last = self._on_workers.isdisjoint(self._stages[n] for n in waiting)
                    self._take_turn(conversation, itinerary, due, is_last)
                for number in due:
                    self._values |= self._gatherings[number].results()
        return self._values

    def _take_ready(self, numbers: list[int]) -> tuple[list[int], list[int]]:
        """Runs the client's ready stages. Returns the workers' ready ones, and those that wait."""
        due, later = [], []
        for number in numbers:
            stage = self._stages[number]
            held = self._on_their_way if stage in self._on_workers else ()
            if not all(need.name in self._values or need.name in held for need in stage.needs):
                later.append(number)
                continue
            if isinstance(stage, KernelStage) and (awaited := stage.called.awaited):
                stage = self._placements[stage].with_labels(stage, self._values[awaited.result])
            if isinstance(stage, KernelStage) and stage in self._on_workers:
                placement, uses = self._placements[stage], (self._fetched, self._held)
                portions, is_deferred = placement.portions[stage], stage in placement.deferred
                self._gatherings[number] = Gathering(stage, portions, *uses, is_deferred)
                self._on_their_way.update(self._gatherings[number].held)
                due.append(number)
            else:
                results = local.run_stage(stage, self._values)
                self._values.update(zip(stage.results, results, strict=True))
        return due, later

    def _itinerary(self, due: list[int], before: Itinerary | None) -> Itinerary:
        numbers = {name: number for number, name in enumerate(self._names)}
        key: list[Hashable] = [before and before.token]
        for number in due:
            gathering = self._gatherings[number]
            stage = gathering.stage
            read = [numbers.get(input_.result) for input_ in stage.inputs]
            held = map(numbers.get, gathering.held)
            wanted = *gathering.on_gpu.items(), *held, gathering.is_deferred
            form = numbers[stage.results[0]], stage.depth.level, stage.called.presentation.keepdims
            key.append((number, gathering.portions[0].parts[0].token, form, wanted, *read))
        make = partial(itinerary_for, due, self._gatherings, numbers, before)
        itinerary = self._home.memory.found_or_made(tuple(key), make)
        self._placements[self._stages[due[0]]].require_room(itinerary.temporary_bytes)
        return itinerary

    def _take_turn(
        self, conversation: Conversation, itinerary: Itinerary, due: list[int], is_last: bool
    ) -> None:
        gatherings = self._gatherings

        def pickled(address: str, token: str) -> bytes:
            if token == itinerary.token:
                return pickle.dumps(itinerary.programs[address])
            (number, place), part = itinerary.parts[token]
            gathering = gatherings[number]
            return dumps(job_for(gathering.stage, gathering.portions[place], part))

        def take_in(address: str, reply: Reply, channel: Channel) -> None:
            for slot in reply.slots:
                gatherings[slot[0]].take_in(slot[1], *itinerary.senders[address, slot], channel)
            for number, chunks in reply.folded or ():
                gatherings[number].folded.append(chunks)

        constants = {n: data for n in due if (data := constants_of(gatherings[n].stage))}
        turn = Turn(f"{itinerary.token}{next(_turns)}", itinerary.token, is_last, (), constants)
        messages = dict.fromkeys(itinerary.programs, pack(tuple(turn)))
        for address, boxes in itinerary.given.items():
            messages[address] = pack(tuple(turn._replace(given=[*boxes])), map(self._given, boxes))
        conversation.take_turn(messages, is_last, pickled, take_in)

    def _given(self, box: BoxKey) -> Array:
        number, start, shape = box
        whole: Array = np.asarray(moving.to_host(self._values[self._names[number]]))
        return whole[box_at(start, shape)]
