"""Writes an *itinerary*: every worker's program for one turn. A repeat of the call reuses it."""

import uuid
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from math import prod
from operator import sub

from mgreduce._compat.graphs import usual_chunk_bytes
from mgreduce._core.request import Shape
from mgreduce._execute.direct.deferring import Deferring, Temporary, peak_bytes, rank_of
from mgreduce._execute.direct.gathering import Gathering
from mgreduce._execute.direct.held import overlap
from mgreduce._execute.direct.jobs import boxes_read, is_worth_keeping
from mgreduce._execute.direct.messages import (
    CARRY,
    HALO,
    PARTIAL,
    Action,
    BoxKey,
    Cutting,
    HeldChunk,
    HeldKey,
    Merging,
    OperandBox,
    Order,
    Slot,
    WorkerProgram,
    WorkerStep,
)
from mgreduce._plan.halos import Halo, within_chunk
from mgreduce._plan.portions import (
    Finisher,
    OutputGrid,
    Portion,
    WorkerPart,
    finisher_of,
    output_box,
    runs_of,
)
from mgreduce._plan.scans import line_of
from mgreduce._plan.sources import Input, Resident

# What a worker holds for one step, in partials. It can't spill them.
_STEP_BYTES = 256 << 20

_Assigned = tuple[str, Action]  # an action, after the address of its worker


class Itinerary:
    """Who does and sends what in a turn. It holds no stage, and so keeps no chunk alive."""

    def __init__(self, before: "Itinerary | None") -> None:
        self.token = uuid.uuid4().hex
        self.programs: dict[str, WorkerProgram] = {}
        # For each worker, the boxes of earlier results whose values the client sends it.
        self.given: defaultdict[str, dict[BoxKey, None]] = defaultdict(dict)
        self.parts: dict[str, tuple[Slot, WorkerPart]] = {}  # by the token of the job
        # By a worker and a slot: its position among that slot's workers, and who finishes it.
        self.senders: dict[tuple[str, Slot], tuple[int, Finisher]] = {}
        # Who has each held array once the turn is over. The first of them has made it.
        self.holders: dict[HeldKey, tuple[str, ...]] = dict(before.holders) if before else {}
        self.temporary_bytes = 0  # the most that any worker holds of halos, carries and scans


def itinerary_for(
    due: Sequence[int],
    gatherings: Mapping[int, Gathering],
    result_numbers: Mapping[str, int],
    before: Itinerary | None,
) -> Itinerary:
    """Writes the turn that runs the stages numbered `due`. `gatherings` has earlier ones too."""
    writer = _Writer(itinerary := Itinerary(before), gatherings, result_numbers)
    steps: defaultdict[str, list[tuple[int, WorkerStep]]] = defaultdict(list)
    for slots in _in_steps(due, gatherings):
        for by_address in writer.steps(slots):
            for address, step in by_address.items():
                steps[address].append((gatherings[slots[0][0]].stage.depth.level, step))
    takes_gpu = any(any(gatherings[number].on_gpu.values()) for number in due)
    for address, levelled in steps.items():
        worker_steps = [step for _, step in levelled]
        if writer.temporaries:
            deferring = Deferring(writer.deferred[address], writer.temporaries)
            for level, step in levelled:
                deferring.add(level, step)
            peak = peak_bytes(worker_steps := deferring.steps(), writer.temporaries)
            itinerary.temporary_bytes = max(itinerary.temporary_bytes, peak)
        program = WorkerProgram(address, worker_steps, takes_gpu)
        finishers = {order.finisher for order in program.folds}
        relays = any(step.relaying for step in worker_steps)
        has_peers = relays or bool(finishers & {"peers", "all"})
        itinerary.programs[address] = program._replace(has_peers=has_peers)
    return itinerary


class _Writer:
    def __init__(
        self, itinerary: Itinerary, gatherings: Mapping[int, Gathering], numbers: Mapping[str, int]
    ) -> None:
        self.itinerary, self._gatherings, self._numbers = itinerary, gatherings, numbers
        self.temporaries: dict[HeldKey, Temporary] = {}
        # For each worker, the actions that wait until what they make is read.
        self.deferred: defaultdict[str, dict[HeldKey, Action]] = defaultdict(dict)
        self._makers = {name: n for n, gathering in gatherings.items() for name in gathering.held}
        self._operands: dict[BoxKey, OperandBox] = {}
        self._halos: dict[Cutting, HeldKey] = {}
        self._carries: dict[Slot, list[HeldKey]] = {}  # what merges to the carry of an output chunk
        self._grid = cache(lambda number: OutputGrid(gatherings[number].portions))

    def steps(self, slots: Sequence[Slot]) -> Iterator[dict[str, WorkerStep]]:
        """Yields each worker's steps for these slots, after any steps that make their carries."""
        for number, place in slots:
            if place == 0 and self._gatherings[number].stage.carries:
                yield from map(self._step, self._for_carries(number))
        yield self._step([placed for slot in slots for placed in self._orders(slot)])

    def _step(self, actions: Sequence[_Assigned]) -> dict[str, WorkerStep]:
        """Each worker's step for these actions, which first relays what they need from others."""
        holders = self.itinerary.holders
        orders: dict[str, list[Action]] = {address: [] for address, _ in actions}
        readers: defaultdict[HeldKey, dict[str, None]] = defaultdict(dict)
        for address, action in actions:
            if self.deferred[address].keys().isdisjoint(action.makes):
                orders[address].append(action)
            for key in action.needs:
                if address not in holders[key]:
                    readers[key][address] = None
        senders = {holders[key][0] for key in readers}
        relaying = tuple(sorted(senders.union(*readers.values())))
        steps = {address: WorkerStep(assigned) for address, assigned in orders.items()}
        for address in relaying:
            made = [key for key in readers if holders[key][0] == address]
            ranks = {key: [*map(relaying.index, readers[key])] for key in made}
            steps[address] = WorkerStep(orders.get(address, []), relaying, ranks)
        for key, addresses in readers.items():
            holders[key] += tuple(addresses)
        return steps

    def _orders(self, slot: Slot) -> Iterator[_Assigned]:
        gathering, itinerary = self._gatherings[slot[0]], self.itinerary
        portion, held = gathering.portions[slot[1]], list(gathering.held.values())
        finisher, peers = finisher_of(portion, bool(held)), _workers_of(portion)
        for output in held:
            for key in _shares(portion, slot, output):
                itinerary.holders[key] = peers if finisher == "all" else (peers[key[2]],)
        for position, part in enumerate(portion.parts):
            itinerary.senders[part.worker, slot] = position, finisher
            folds = [self._fold(slot, piece) for piece in part.installments or [part]]
            *firsts, last = sorted(folds, key=lambda order: rank_of(order, self.temporaries))
            earlier, key = self._carries.get(slot, []), (slot, PARTIAL, position)
            for order in firsts:
                self._add_temporary(key, part.worker, Temporary(portion.partial_bytes))
                yield part.worker, order._replace(earlier=earlier, kept_as=key)
                earlier = [key]
            sent = [] if finisher == "all" and position else list(gathering.on_gpu)
            last = last._replace(finisher=finisher, sent=sent, held=held, peers=peers)
            last = last._replace(earlier=earlier)
            if scan := gathering.is_deferred and gathering.stage.request.scan:
                rank = slot[0], *line_of(portion.output, scan.axis), slot[1]
                self._defer(part.worker, last, Temporary(portion.partial_bytes, rank, True))
            yield part.worker, last

    def _fold(self, slot: Slot, part: WorkerPart) -> Order:
        """An order to fold a part, which has yet to say what becomes of the result."""
        stage = self._gatherings[slot[0]].stage
        # Stages that differ only in large operands share their tokens, but each job holds its own.
        token = part.token + ("" if is_worth_keeping(stage) else f"-{slot[0]}")
        self.itinerary.parts[token] = slot, part
        operands = [
            self._operand(input_, box, part.worker)
            for number, input_ in enumerate(stage.inputs)
            for box in boxes_read(input_, part.batch, part.trimmed.get(number))[0]
        ]
        return Order(token, "worker", slot, operands=operands)

    def _for_carries(self, number: int) -> tuple[list[_Assigned], list[_Assigned]]:
        """Lists the folds that total a cumulative scan's chunks, and the merges that make carries.

        A *run* is a stretch of neighbouring output chunks on one worker. Within a run, each total
        is merged into that of the chunks before. A run starts from the carry of its worker's
        previous run, merged with the totals of the runs since.
        """
        stage, portions = self._gatherings[number].stage, self._gatherings[number].portions
        request, folds, merges = stage.request.for_totals, list[_Assigned](), list[_Assigned]()
        sizes = [prod(request.kept(p.output.shape)) * request.state.itemsize for p in portions]
        workers = {portion.parts[0].worker for portion in portions}
        are_remade = sum(sizes) > usual_chunk_bytes() * len(workers)
        for runs in runs_of(portions, *request.axes):
            totals: list[HeldKey] = []  # of each run so far
            previous: dict[str, tuple[list[HeldKey], int]] = {}  # by worker: last carry, its run
            for worker, places in runs:
                carry, since = previous.get(worker, ([], 0))
                if totals:
                    key = (number, places[0]), CARRY, 0
                    merges.append((worker, Merging(key, carry + totals[since:], request)))
                    self._defer(*merges[-1], Temporary(sizes[places[0]]))
                    carry = [key]
                previous[worker], total = (carry, len(totals)), list[HeldKey]()
                for place in places:
                    self._carries[slot := (number, place)] = carry + total
                    if part := portions[place].totals:
                        key, order = (slot, PARTIAL, 0), self._fold(slot, part)
                        folds.append((worker, order._replace(earlier=total, kept_as=key)))
                        self._defer(*folds[-1], Temporary(sizes[place], (), are_remade))
                        total = [key]
                totals += total
        return folds, merges

    def _add_temporary(self, key: HeldKey, address: str, temporary: Temporary) -> None:
        self.itinerary.holders[key], self.temporaries[key] = (address,), temporary

    def _defer(self, address: str, action: Action, temporary: Temporary) -> None:
        for key in action.makes:
            self._add_temporary(key, address, temporary)
            self.deferred[address][key] = action

    def _operand(self, input_: Input, read: Halo, address: str) -> OperandBox:
        """A box of a peer's chunk or of an earlier result, and where on the workers it lies."""
        itemsize = input_.array.dtype.itemsize
        if isinstance(source := input_.source, Resident):
            cutting = Cutting(source.futures[read.block].key, False, *within_chunk(input_, read))
            key = self._halo(str(source.holders[read.block]), cutting, itemsize)
            chunks = [HeldChunk([key], read.start, read.shape)]
            return OperandBox((HALO, read.start, read.shape), read.start, read.shape, chunks, False)
        box = self._numbers[input_.result], read.start, read.shape
        if (number := self._makers.get(input_.result)) is None:
            self.itinerary.given[address][box] = None
            return OperandBox(box)
        maker = self._gatherings[number]
        if box not in self._operands:
            corner, extent = output_box(maker.stage, read.start, read.shape)
            chunks = []
            for place in self._grid(number).overlapping(corner, extent):
                portion = maker.portions[place]
                shares = _shares(portion, (number, place), maker.held[input_.result])
                chunks.append(HeldChunk(shares, portion.output.start, portion.output.shape))
            self._operands[box] = OperandBox(box, corner, extent, chunks)
        operand = self._operands[box]
        if maker.stage.request.scan:
            chunks = [self._trimmed(operand, chunk, itemsize, address) for chunk in operand.chunks]
            return operand._replace(chunks=chunks, is_kept=False)
        return operand

    def _trimmed(self, operand: OperandBox, chunk: HeldChunk, itemsize: int, to: str) -> HeldChunk:
        """A scan's chunk, or just the operand's part of it if it has to travel `to` a worker."""
        [whole], (start, shape) = chunk.shares, overlap(operand, chunk)
        if to in (holders := self.itinerary.holders[whole]) or shape == chunk.shape:
            return chunk
        inside: Shape = tuple(map(sub, start, chunk.start))
        cutting = Cutting(whole, True, chunk.shape, inside, shape)
        return HeldChunk([self._halo(holders[0], cutting, itemsize)], start, shape)

    def _halo(self, holder: str, cutting: Cutting, itemsize: int) -> HeldKey:
        if cutting not in self._halos:
            self._halos[cutting] = key = (HALO, 0), HALO, len(self.itinerary.holders)
            temporary = Temporary(prod(cutting.shape) * itemsize)
            self._defer(holder, cutting._replace(makes=(key,)), temporary)
        return self._halos[cutting]


def _workers_of(portion: Portion) -> tuple[str, ...]:
    return tuple([part.worker for part in portion.parts])


def _shares(portion: Portion, slot: Slot, output: int) -> list[HeldKey]:
    count = len(portion.parts) if portion.finisher == "peers" else 1
    return [(slot, output, share) for share in range(count)]


def _in_steps(due: Sequence[int], gatherings: Mapping[int, Gathering]) -> list[list[Slot]]:
    """Groups the output chunks into steps, so that no worker holds too many partials at once.

    A chunk's workers must meet in the same step. So the chunk joins the latest step that any of
    them has reached, or the next if that one is full.
    """
    steps: defaultdict[int, list[Slot]] = defaultdict(list)
    latest: dict[str, tuple[int, int]] = {}  # a worker's last step, and its bytes in that
    level, earliest = -1, 0
    for number in due:
        gathering = gatherings[number]
        if gathering.stage.depth.level != level:  # it may need any slot of an earlier level
            level, earliest = gathering.stage.depth.level, max(steps, default=-1) + 1
        for place, portion in enumerate(gathering.portions):
            size = 0 if gathering.is_deferred else portion.partial_bytes
            reached = {worker: latest.get(worker, (0, 0)) for worker in _workers_of(portion)}
            step = earliest
            for last, held in reached.values():
                is_full = held > 0 and held + size > _STEP_BYTES
                step = max(step, last + is_full)
            for worker, (last, held) in reached.items():
                latest[worker] = step, size + (held if last == step else 0)
            steps[step].append((number, place))
    return [steps[number] for number in sorted(steps)]
