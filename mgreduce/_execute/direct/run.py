"""The direct executor: sends a plan's stages to the workers, and gathers their results.

All the stages that need nothing more from the client go in one message to each worker.
"""

import traceback
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import dask
import numpy as np
from distributed.protocol.pickle import dumps
from toolz import concat

from mgreduce._backends import dispatch, moving
from mgreduce._core.request import Array, box_at
from mgreduce._execute import local
from mgreduce._execute.direct.conversation import Conversation, Outdated
from mgreduce._execute.direct.jobs import blocks_read, job_for
from mgreduce._execute.direct.messages import HeldChunk, Operand, Order, put_shares
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.place import Obstacle, OutputGrid, Part, Placement, Portion, output_box
from mgreduce._plan.plan import Plan
from mgreduce._plan.sources import Input
from mgreduce._plan.stages import Stage

# What a worker holds for one round trip, in partials. It can't spill them.
_ROUND_BYTES = 256 << 20


def run_directly(plan: Plan, placements: Sequence[Placement]) -> dict[str, Any]:
    """The values of the wanted results of these chains, by name. Raises `Obstacle`."""
    residents = set(concat(placement.residents for placement in placements))
    try:
        values = _DirectCall(plan, placements).values()
    except Outdated as outdated:
        traceback.clear_frames(outdated.__traceback__)  # or a cycle could keep chunks alive
        if not sum(source.locate() for source in residents):
            raise
        values = _DirectCall(plan, [Placement(plan, each.stages) for each in placements]).values()
    for source in residents:
        source.confirm()
    return values


def rehearse(plan: Plan, stages: Sequence[Stage]) -> Placement:
    """Places a chain without running it. Raises `Obstacle` unless the workers have its chunks."""
    readers = [stage for stage in stages if isinstance(stage, KernelStage) and stage.residents]
    for source in concat(stage.residents for stage in readers):
        source.locate()
    if readers and dask.get_annotations():
        raise Obstacle("annotations are for the scheduler")
    placement, orders, jobs = Placement(plan, stages, waits=False), defaultdict(list), {}
    for stage in readers:
        for portion in placement.portions[stage]:
            for part in portion.parts:
                orders[part.worker].append(Order(part.token, None, 0))
                jobs[part.token] = stage, portion, part
    with Conversation(placement.client) as conversation:
        conversation.exchange(orders, lambda token: dumps(job_for(*jobs[token])), False, False)
    return placement


class _Gathering:
    """One stage on the workers, and the outputs of it that come to the client, as they arrive."""

    def __init__(
        self,
        stage: KernelStage,
        portions: list[Portion],
        first_slot: int,
        fetched: Mapping[str, bool],
        held: Collection[str],
    ) -> None:
        """`fetched` says of each result that the client needs whether it needs it on its GPU."""
        self.stage, self.portions, self.first_slot = stage, portions, first_slot
        results = dict(zip(stage.results, stage.request.results, strict=True))
        self._fetched = {
            name: (results[name], fetched[name]) for name in results if name in fetched
        }
        self.held = {name: results[name].outputs[0] for name in results if name in held}
        self.on_gpu = {alarm.output: False for alarm in stage.request.alarms}
        for result, on_gpu in self._fetched.values():
            self.on_gpu |= dict.fromkeys(result.outputs + result.masks, on_gpu)
        self.numbers = list(self.on_gpu)
        self.folded: list[bytes] = []
        self._arrays: list[Array] = [None] * len(stage.request.outputs)

    @cached_property
    def grid(self) -> OutputGrid:
        return OutputGrid(self.portions)

    def add(self, portion: Portion, arrived: list[Sequence[Array]]) -> None:
        """`arrived` holds what each of the portion's workers sent."""
        if portion.finisher == "client":
            finished = dispatch.finalize(self.stage.request, [partial for [partial] in arrived])
            arrived = [[finished[number] for number in self.numbers]]
        for number, *shares in zip(self.numbers, *arrived, strict=True):
            self._place(number, portion, shares)

    def results(self) -> dict[str, Array]:
        request, presentation = self.stage.request, self.stage.called.presentation
        numbers = np.frombuffer(b"".join(self.folded), np.int64)
        count = self.stage.parted.npartitions
        if len(numbers) != count or not np.bincount(numbers, minlength=count)[:count].all():
            raise Obstacle("the workers didn't fold each chunk exactly once")
        presentation.raise_alarms(request, self._arrays)
        return {
            name: presentation._replace(on_gpu=on_gpu).result(request, result, self._arrays)
            for name, (result, on_gpu) in self._fetched.items()
        }

    def _place(self, number: int, portion: Portion, shares: list[Array]) -> None:
        request, on_gpu, output = self.stage.request, self.on_gpu[number], portion.output
        if len(self.portions) == len(shares) == 1 and moving.is_on_gpu(shares[0]) == on_gpu:
            self._arrays[number] = shares[0]
            return
        if self._arrays[number] is None:
            whole = request.output_shape(self.stage.whole.shape)
            self._arrays[number] = moving.empty(whole, request.outputs[number].dtype, on_gpu)
        put_shares(self._arrays[number][box_at(output.start, output.shape)], shares)


class _OutputSlot(NamedTuple):
    number: int  # names the output chunk among the workers, for the whole call
    gathering: _Gathering
    portion: Portion


class _DirectCall:
    def __init__(self, plan: Plan, placements: Sequence[Placement]) -> None:
        self._client = placements[0].client
        self._placements = {stage: each for each in placements for stage in each.stages}
        self._held = set(concat(placement.held for placement in placements))
        self._on_workers = set(concat(placement.portions for placement in placements))
        self._fetched: dict[str, bool] = {}  # by result, whether the client needs it on its GPU
        for stage in self._placements:
            is_here = stage not in self._on_workers
            names = (need.name for need in stage.needs if is_here or need.name not in self._held)
            self._fetched |= dict.fromkeys(names, False)
        for name, _, on_gpu, *_ in plan.wanted:
            self._fetched[name] = self._fetched.get(name, False) or on_gpu
        self._values: dict[str, Any] = {}
        self._holding: dict[str, _Gathering] = {}  # by result, once its orders have been made
        self._operands: dict[Any, Operand] = {}
        self._slots = 0

    def values(self) -> dict[str, Any]:
        waiting = sorted(self._placements, key=lambda stage: stage.depth.level)
        with Conversation(self._client) as conversation:
            while waiting:
                due, waiting = self._take_ready(waiting)
                is_last = self._on_workers.isdisjoint(waiting)
                rounds = _in_rounds(due)
                for slots in rounds:
                    arrived = self._round_trip(conversation, slots, is_last and slots is rounds[-1])
                    for (_, gathering, portion), arrays in zip(slots, arrived, strict=True):
                        gathering.add(portion, arrays)
                for gathering in due:
                    self._values |= gathering.results()
        return self._values

    def _take_ready(self, stages: list[Stage]) -> tuple[list[_Gathering], list[Stage]]:
        """Runs the client's stages that can run. Returns the workers' that can, and all others."""
        due, later = [], []
        for stage in stages:
            held = self._holding if stage in self._on_workers else {}
            if not all(need.name in self._values or need.name in held for need in stage.needs):
                later.append(stage)
                continue
            if isinstance(stage, KernelStage) and (awaited := stage.called.awaited):
                stage = self._placements[stage].with_labels(stage, self._values[awaited.result])
            if isinstance(stage, KernelStage) and stage in self._on_workers:
                portions = self._placements[stage].portions[stage]
                due.append(_Gathering(stage, portions, self._slots, self._fetched, self._held))
                self._slots += len(portions)
                self._holding |= dict.fromkeys(due[-1].held, due[-1])
            else:
                results = local.run_stage(stage, self._values)
                self._values.update(zip(stage.results, results, strict=True))
        return due, later

    def _round_trip(
        self, conversation: Conversation, slots: list[_OutputSlot], is_last: bool
    ) -> list[list[Sequence[Array]]]:
        """For each slot, the arrays from each of its workers."""
        orders, jobs = defaultdict(list), {}
        for slot in slots:
            for position, part in enumerate(slot.portion.parts):
                orders[part.worker].append(self._order(slot, position, part))
                jobs[part.token] = slot.gathering.stage, slot.portion, part
        takes_gpu = any(any(slot.gathering.on_gpu.values()) for slot in slots)
        # Workers must outlast their replies if peers, or later orders, will ask for what they hold.
        lasts = any(slot.portion.finisher == "peers" for slot in slots)
        lasts |= bool(self._holding) and (len(orders) > 1 or not is_last)
        replies = conversation.exchange(
            orders, lambda t: dumps(job_for(*jobs[t])), takes_gpu, lasts
        )
        gatherings = {slot.number: slot.gathering for slot in slots}
        for worker, reply in replies.items():
            for order, numbers in zip(orders[worker], reply.folded, strict=True):
                gatherings[order.slot].folded.append(numbers)
        return [
            [replies[part.worker].arrays[n] for part in portion.parts] for n, _, portion in slots
        ]

    def _order(self, slot: _OutputSlot, position: int, part: Part) -> Order:
        number, gathering, (_, parts, finisher, _) = slot
        operands = [
            self._operand(each, block)
            for each in gathering.stage.inputs
            if each.result
            for block in blocks_read(each, part.batch)[0]
        ]
        peers = [each.worker for each in parts] if finisher == "peers" else []
        outputs = gathering.numbers, list(gathering.held.values())
        level = gathering.stage.depth.level
        return Order(part.token, finisher, number, *outputs, peers, position, level, operands)

    def _operand(self, each: Input, block: tuple[int, ...]) -> Operand:
        """One chunk of an earlier result: its values, or where on the workers its parts lie."""
        name, (start, shape) = each.result, each.array.box_of(block)
        if found := self._operands.get(key := (name, start, shape)):
            return found
        if (maker := self._holding.get(name)) is None:
            whole: Array = np.asarray(moving.to_host(self._values[name]))
            operand = Operand(len(self._operands), shape, whole[box_at(start, shape)].copy())
        else:
            corner, extent = output_box(maker.stage, each.array, block)
            chunks = []
            for number in maker.grid.overlapping(corner, extent):
                output, parts, *_ = maker.portions[number]
                holders = [part.worker for part in parts]
                held = maker.first_slot + number, maker.held[name]
                chunks.append(HeldChunk(held, output.start, output.shape, holders))
            operand = Operand(len(self._operands), shape, None, corner, extent, chunks)
        return self._operands.setdefault(key, operand)


def _in_rounds(due: list[_Gathering]) -> list[list[_OutputSlot]]:
    """Each slot joins the latest round of any of its workers, or the next if that one is full."""
    rounds: dict[int, list[_OutputSlot]] = defaultdict(list)
    latest: dict[str, tuple[int, int]] = {}  # a worker's last round, and its bytes in that
    level = earliest = 0
    for gathering in due:
        if gathering.stage.depth.level != level:  # it may need any slot of an earlier level
            level, earliest = gathering.stage.depth.level, max(rounds, default=0)
        for slot, portion in enumerate(gathering.portions, gathering.first_slot):
            size = portion.partial_bytes
            states = {part.worker: latest.get(part.worker, (0, 0)) for part in portion.parts}
            firsts = (at + (n > 0 and n + size > _ROUND_BYTES) for at, n in states.values())
            number = max(earliest, *firsts)
            for worker, (at, held) in states.items():
                latest[worker] = number, size + (held if at == number else 0)
            rounds[number].append(_OutputSlot(slot, gathering, portion))
    return list(rounds.values())
