"""Runs reductions by the direct route, and puts their results together on the client."""

import traceback
from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from distributed import Client
from distributed.protocol.pickle import dumps

from mgreduce._backends import dispatch, moving
from mgreduce._core.request import Array
from mgreduce._execute.direct.conversation import Outdated, converse
from mgreduce._execute.direct.messages import Order, share_of
from mgreduce._plan.place import Obstacle, Portion, client_of, job_for, plan
from mgreduce._plan.shortcuts import Shortcut
from mgreduce._plan.stages import Reduction

# What a worker holds for one round trip, in partials. It can't spill them.
_ROUND_BYTES = 256 << 20


class Gathering:
    """The outputs of a reduction that some results need, as they arrive."""

    def __init__(self, reduction: Reduction, shortcuts: Mapping[str, Shortcut]) -> None:
        """Raises `Obstacle`."""
        request = reduction.request
        self.reduction, self.shortcuts, self.portions = reduction, shortcuts, plan(reduction)
        self.on_gpu = {alarm.output: False for alarm in request.alarms}
        for shortcut in shortcuts.values():
            result = request.results[shortcut.number]
            for number in result.outputs + result.masks:
                self.on_gpu[number] = self.on_gpu.get(number, False) or shortcut.on_gpu
        self.numbers = list(self.on_gpu)
        self.arrays: list[Array] = [None] * len(request.outputs)
        self.folded: list[bytes] = []

    def add(self, portion: Portion, arrived: list[Sequence[Array]]) -> None:
        """`arrived` holds what each of the portion's workers sent."""
        if portion.finisher == "client":
            finished = dispatch.finalize(self.reduction.request, [own for [own] in arrived])
            arrived = [[finished[number] for number in self.numbers]]
        for number, *shares in zip(self.numbers, *arrived, strict=True):
            self._place(number, portion, shares)

    def _place(self, number: int, portion: Portion, shares: list[Array]) -> None:
        request, on_gpu, shape = self.reduction.request, self.on_gpu[number], portion.output.shape
        dtype = request.outputs[number].dtype
        if len(self.portions) == len(shares) == 1 and moving.is_on_gpu(shares[0]) == on_gpu:
            self.arrays[number] = shares[0]
            return
        if self.arrays[number] is None:
            whole = request.output_shape(self.reduction.first.shape)
            self.arrays[number] = moving.empty(whole, dtype, on_gpu)
        corner = portion.output.start
        box = [slice(start, start + length) for start, length in zip(corner, shape, strict=True)]
        place = self.arrays[number][(*box, ...)]
        if len(shares) == 1:
            moving.assign(place, shares[0])
            return
        dense = place if place.flags.c_contiguous else moving.empty(shape, dtype, on_gpu)
        for position, share in enumerate(shares):
            moving.assign(dense.reshape(-1)[share_of(prod(shape), position, len(shares))], share)
        if dense is not place:
            moving.assign(place, dense)

    def require_each_chunk_once(self) -> None:
        numbers, count = (
            np.frombuffer(b"".join(self.folded), np.int64),
            self.reduction.first.npartitions,
        )
        if len(numbers) != count or not np.bincount(numbers, minlength=count)[:count].all():
            raise Obstacle("the workers didn't fold each chunk exactly once")


class _Slot(NamedTuple):
    outputs: Gathering
    portion: Portion


def run_directly(client: Client, gatherings: list[Gathering]) -> dict[str, Array]:
    """The results by name, or `Obstacle`. They share their round trips."""
    try:
        _gather(client, gatherings)
    except Outdated as outdated:
        traceback.clear_frames(outdated.__traceback__)  # or a cycle could keep chunks alive
        residents = {source for own in gatherings for source in own.reduction.residents}
        if not sum(source.locate() for source in residents):
            raise
        gatherings = [Gathering(own.reduction, own.shortcuts) for own in gatherings]
        _gather(client, gatherings)
    results = {}
    for own in gatherings:
        own.reduction.presentation.raise_alarms(own.reduction.request, own.arrays)
        for source in own.reduction.residents:
            source.confirm()
        used: set[int] = set()
        for name, each in own.shortcuts.items():
            # Results may be changed in place, so no two share memory.
            arrays = (
                [a if a is None else a.copy() for a in own.arrays] if each.number in used else None
            )
            results[name] = each.result(arrays or own.arrays)
            used.add(each.number)
    return results


def rehearse(reduction: Reduction) -> list[Portion]:
    """The plan, once the workers have confirmed that they can follow it. Or else `Obstacle`."""
    outputs = Gathering(reduction, {})
    slots = [_Slot(outputs, portion) for portion in outputs.portions]
    _round_trip(client_of(reduction), slots, only_look=True)
    return outputs.portions


def _gather(client: Client, gatherings: list[Gathering]) -> None:
    slots = [_Slot(own, portion) for own in gatherings for portion in own.portions]
    for some in _in_rounds(slots):
        for (own, portion), arrived in zip(some, _round_trip(client, some), strict=True):
            own.add(portion, arrived)
    for own in gatherings:
        own.require_each_chunk_once()


def _in_rounds(slots: list[_Slot]) -> list[list[_Slot]]:
    """Each slot joins the latest round of any of its workers, or the next if that one is full."""
    rounds: dict[int, list[_Slot]] = defaultdict(list)
    latest: dict[str, tuple[int, int]] = {}  # a worker's last round, and its bytes in that
    for slot in slots:
        size = slot.portion.partial_bytes
        states = {part.worker: latest.get(part.worker, (0, 0)) for part in slot.portion.parts}
        number = max(at + (held > 0 and held + size > _ROUND_BYTES) for at, held in states.values())
        for worker, (at, held) in states.items():
            latest[worker] = number, size + (held if at == number else 0)
        rounds[number].append(slot)
    return list(rounds.values())


def _round_trip(
    client: Client, slots: list[_Slot], only_look: bool = False
) -> list[list[Sequence[Array]]]:
    """For each slot, the arrays from each of its workers."""
    orders, jobs = defaultdict(list), {}
    for number, (outputs, portion) in enumerate(slots):
        finisher = None if only_look else portion.finisher
        peers = [part.worker for part in portion.parts] if finisher == "peers" else []
        for position, part in enumerate(portion.parts):
            order = Order(part.token, finisher, outputs.numbers, number, peers, position)
            orders[part.worker].append(order)
            jobs[part.token] = outputs.reduction, portion, part
    takes_gpu = any(any(outputs.on_gpu.values()) for outputs, _ in slots)
    replies = converse(client, orders, lambda t: dumps(job_for(*jobs[t])), takes_gpu)
    if only_look:
        return []
    sent: dict[tuple[int, str], Sequence[Array]] = {}
    for worker, reply in replies.items():
        sent |= {(number, worker): arrays for number, arrays in reply.arrays.items()}
        for order, numbers in zip(orders[worker], reply.folded, strict=True):
            slots[order.slot].outputs.folded.append(numbers)
    return [[sent[n, part.worker] for part in slot.portion.parts] for n, slot in enumerate(slots)]
