"""Writes each worker's program for one turn of a call. A repeat of the call uses them again."""

import uuid
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cache

from mgreduce._execute.direct.gathering import Gathering
from mgreduce._execute.direct.jobs import blocks_read, is_worth_keeping
from mgreduce._execute.direct.messages import (
    Box,
    HeldChunk,
    Key,
    Operand,
    Order,
    Program,
    Slot,
    Step,
)
from mgreduce._plan.place import Finisher, OutputGrid, Portion, finisher_of, output_box
from mgreduce._plan.sources import Input

# What a worker holds for one step, in partials. It can't spill them.
_STEP_BYTES = 256 << 20


class Itinerary:
    """Who does and sends what in a turn. It holds no stage, and so keeps no chunk alive."""

    def __init__(self, before: "Itinerary | None") -> None:
        self.token = uuid.uuid4().hex
        self.programs: dict[str, Program] = {}
        self.given: defaultdict[str, dict[Box, None]] = defaultdict(dict)  # by the client, to each
        self.parts: dict[str, tuple[Slot, int]] = {}  # for a job's token: its position in a portion
        self.senders: dict[tuple[str, Slot], tuple[int, Finisher]] = {}  # their positions
        # Who has each held array once the turn is over. The first of them has made it.
        self.holders: dict[Key, tuple[str, ...]] = dict(before.holders) if before else {}


def itinerary_for(
    due: Sequence[int],
    gatherings: Mapping[int, Gathering],
    result_numbers: Mapping[str, int],
    before: Itinerary | None,
) -> Itinerary:
    """For the stages whose numbers are `due`. `gatherings` has those of earlier turns too."""
    writer = _Writer(Itinerary(before), gatherings, result_numbers)
    steps: defaultdict[str, list[Step]] = defaultdict(list)
    for slots in _in_steps(due, gatherings):
        for address, step in writer.step(slots).items():
            steps[address].append(step)
    takes_gpu = any(any(gatherings[number].on_gpu.values()) for number in due)
    for address, its_steps in steps.items():
        finishers = {order.finisher for step in its_steps for order in step.orders}
        has_peers = bool(finishers & {"peers", "all"}) or any(step.relaying for step in its_steps)
        writer.itinerary.programs[address] = Program(address, its_steps, takes_gpu, has_peers)
    return writer.itinerary


class _Writer:
    def __init__(
        self, itinerary: Itinerary, gatherings: Mapping[int, Gathering], numbers: Mapping[str, int]
    ) -> None:
        self.itinerary, self._gatherings, self._numbers = itinerary, gatherings, numbers
        self._makers = {name: n for n, gathering in gatherings.items() for name in gathering.held}
        self._operands: dict[Box, Operand] = {}
        self._grid = cache(lambda number: OutputGrid(gatherings[number].portions))

    def step(self, slots: Sequence[Slot]) -> dict[str, Step]:
        """Each worker's part of one step."""
        holders = self.itinerary.holders
        orders: defaultdict[str, list[Order]] = defaultdict(list)
        readers: defaultdict[Key, dict[str, None]] = defaultdict(dict)
        for slot in slots:
            for address, order in self._orders(slot).items():
                orders[address].append(order)
                for operand in order.operands:
                    if not operand.chunks:
                        self.itinerary.given[address][operand.box] = None
                    for key in (share for chunk in operand.chunks for share in chunk.shares):
                        if address not in holders[key]:
                            readers[key][address] = None
        relaying = tuple(
            sorted({at for key, its in readers.items() for at in (holders[key][0], *its)})
        )
        steps = {address: Step(its) for address, its in orders.items()}
        for address in relaying:
            made = [key for key in readers if holders[key][0] == address]
            ranks = {key: [*map(relaying.index, readers[key])] for key in made}
            steps[address] = Step(orders[address], relaying, ranks)
        for key, its in readers.items():
            holders[key] += tuple(its)
        return steps

    def _orders(self, slot: Slot) -> dict[str, Order]:
        gathering, itinerary = self._gatherings[slot[0]], self.itinerary
        portion, held = gathering.portions[slot[1]], list(gathering.held.values())
        finisher, peers = finisher_of(portion, bool(held)), _workers_of(portion)
        # Stages that differ only in large operands share their tokens, but each job holds its own.
        orders, suffix = {}, "" if is_worth_keeping(gathering.stage) else f"-{slot[0]}"
        for position, part in enumerate(portion.parts):
            operands = [
                self._operand(each, block)
                for each in gathering.stage.inputs
                if each.result
                for block in blocks_read(each, part.batch)[0]
            ]
            sent = [] if finisher == "all" and position else list(gathering.on_gpu)
            token = part.token + suffix
            orders[part.worker] = Order(token, finisher, slot, sent, held, peers, operands)
            itinerary.parts[token] = slot, position
            itinerary.senders[part.worker, slot] = position, finisher
        for output in held:
            for key in _shares(portion, slot, output):
                itinerary.holders[key] = peers if finisher == "all" else (peers[key[2]],)
        return orders

    def _operand(self, each: Input, block: tuple[int, ...]) -> Operand:
        """One chunk of an earlier result, and where on the workers its parts lie, if they do."""
        box = self._numbers[each.result], *each.array.box_of(block)
        if (number := self._makers.get(each.result)) is None:
            return Operand(box)
        if box not in self._operands:
            maker = self._gatherings[number]
            corner, extent = output_box(maker.stage, each.array, block)
            chunks = []
            for place in self._grid(number).overlapping(corner, extent):
                portion = maker.portions[place]
                shares = _shares(portion, (number, place), maker.held[each.result])
                chunks.append(HeldChunk(shares, portion.output.start, portion.output.shape))
            self._operands[box] = Operand(box, corner, extent, chunks)
        return self._operands[box]


def _workers_of(portion: Portion) -> tuple[str, ...]:
    return tuple([part.worker for part in portion.parts])


def _shares(portion: Portion, slot: Slot, output: int) -> list[Key]:
    count = len(portion.parts) if portion.finisher == "peers" else 1
    return [(slot, output, share) for share in range(count)]


def _in_steps(due: Sequence[int], gatherings: Mapping[int, Gathering]) -> list[list[Slot]]:
    """Cuts the output chunks into steps, so that no worker holds too many partials at once.

    A chunk's workers must meet in the same step. So it joins the latest step that any of them has
    reached, or the next if that one is full.
    """
    steps: defaultdict[int, list[Slot]] = defaultdict(list)
    latest: dict[str, tuple[int, int]] = {}  # a worker's last step, and its bytes in that
    level, earliest = -1, 0
    for number in due:
        gathering = gatherings[number]
        if gathering.stage.depth.level != level:  # it may need any slot of an earlier level
            level, earliest = gathering.stage.depth.level, max(steps, default=-1) + 1
        for place, portion in enumerate(gathering.portions):
            size = portion.partial_bytes
            reached = {worker: latest.get(worker, (0, 0)) for worker in _workers_of(portion)}
            step = earliest
            for last, held in reached.values():
                is_full = held > 0 and held + size > _STEP_BYTES
                step = max(step, last + is_full)
            for worker, (last, held) in reached.items():
                latest[worker] = step, size + (held if last == step else 0)
            steps[step].append((number, place))
    return [steps[number] for number in sorted(steps)]
