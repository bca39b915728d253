"""A worker's side of the direct route: a thread for each channel, which runs programs."""

import asyncio
import pickle
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status, error_message

from mgreduce._backends import dispatch, moving
from mgreduce._cluster.memory import is_exhaustion
from mgreduce._compat import workers
from mgreduce._core.recent import Recent
from mgreduce._core.request import Array, Request
from mgreduce._core.version import exact_version
from mgreduce._execute.direct import collectives
from mgreduce._execute.direct.channel import Channel
from mgreduce._execute.direct.held import Held
from mgreduce._execute.direct.jobs import KeptJob, KeptJobs
from mgreduce._execute.direct.messages import (
    RELEASE,
    Order,
    Reply,
    Slot,
    Turn,
    WorkerProgram,
    WorkerStep,
)
from mgreduce._execute.direct.opening import OPEN, accepted
from mgreduce._execute.direct.peers import Exchanges, Peers
from mgreduce._plan.place import Obstacle

THREAD_NAME = "mgreduce-channel"
# A further reply costs about as much as sending this.
_REPLY_BYTES = 256 << 10


def install(dask_worker: Worker) -> tuple[str, str]:
    """Makes the worker accept channels on its usual port. Returns its identity and version.

    Clients of every version call this function, so its name and its result must stay as they are.
    """
    if OPEN not in dask_worker.handlers:
        dask_worker.handlers[OPEN] = _Service(dask_worker).open
    return dask_worker.id, exact_version()


class _Service:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._jobs, self._peers = worker, KeptJobs(worker), Peers(worker)
        self._programs = Recent[WorkerProgram]()

    async def open(self, comm: Comm, identity: str | None, takes_socket: bool) -> Status | None:
        """Serves a new channel. It runs until that closes, so that a closing worker ends it."""
        if identity not in (None, self._worker.id):
            return None
        closed, has_gpu = asyncio.Event(), workers.is_cuda_worker(self._worker)
        channel = await accepted(comm, takes_socket, has_gpu, closed.set)

        def run() -> None:
            try:
                with suppress(OSError):
                    (self._serve if identity else self._peers.collect)(channel)
            finally:
                channel.close()

        try:
            threading.Thread(target=run, name=THREAD_NAME, daemon=True).start()
            await closed.wait()
        finally:
            channel.close()
        return Status.dont_reply

    def _serve(self, channel: Channel) -> None:
        """Runs a client's turns until it hangs up, as it does after any failure."""
        held = Held()
        try:
            while True:
                turn = RELEASE if (message := channel.receive()) is RELEASE else Turn(*message)
                if turn:
                    self._attempt(channel, turn, held)
                if not turn or turn.is_last:
                    held.clear()
        finally:
            held.clear()

    def _attempt(self, channel: Channel, turn: Turn, held: Held) -> None:
        held.operands.update(zip(turn.given, channel.arrays(), strict=True))
        with ExitStack() as stack:
            try:
                program, jobs = self._program_for(channel, turn.program)
                exchanges = None
                if program.has_peers:
                    exchanges = Exchanges(self._peers, turn.name, program.address, channel)
                    stack.enter_context(exchanges)
                run = _Run(self._worker, channel, program, held, exchanges)
                run.carry_out(jobs, turn.constants)
                return
            except Exception as error:
                failure = _failure(error)
                traceback.clear_frames(error.__traceback__)  # or a cycle could keep chunks alive
            held.clear()
            channel.send(tuple(failure))
            # This raises once the client hangs up. If we hung up on our peers before then, their
            # complaints could reach the client first, and hide the cause.
            channel.receive()

    def _program_for(
        self, channel: Channel, token: str
    ) -> tuple[WorkerProgram, dict[str, KeptJob]]:
        def asked_for(tokens: list[str]) -> list[Any]:
            channel.send(tuple(Reply(lacking=tokens)))
            return [*map(pickle.loads, channel.receive())]

        if (program := self._programs.find(token)) is None:
            program = self._programs.add(token, *asked_for([token]))
        tokens = {order.token for order in program.folds}
        jobs = self._jobs.find(tokens)
        if lacking := [*tokens.difference(jobs)]:
            jobs.update(zip(lacking, map(self._jobs.add, lacking, asked_for(lacking)), strict=True))
        return program, jobs


class _Run:
    """One run of a program."""

    def __init__(
        self, worker: Worker, channel: Channel, program: WorkerProgram, held: Held, peers: Any
    ) -> None:
        self._worker, self._channel, self._program = worker, channel, program
        self._held = held
        self._peers: Exchanges = peers
        self._stays_on_gpu = program.takes_gpu and channel.carries_gpu_arrays
        # What the client has yet to get: a slot, its bytes, and functions that wait for its arrays.
        self._unsent: list[tuple[Slot, int, list[Callable[[], Array]]]] = []

    def carry_out(self, jobs: Mapping[str, KeptJob], constants: Mapping[int, bytes]) -> None:
        steps = self._program.steps
        chunks = {token: kept.chunks() for token, kept in jobs.items()}
        for step in steps:
            self._take_step(step, jobs, chunks, constants)
            folded = None
            if step is steps[-1]:
                orders = self._program.folds
                folded = [(order.slot[0], jobs[order.token].job.chunk_numbers) for order in orders]
            self._send(folded)

    def _take_step(
        self,
        step: WorkerStep,
        jobs: Mapping[str, KeptJob],
        chunks: Mapping[str, list[Any]],
        constants: Mapping[int, bytes],
    ) -> None:
        held = self._held
        if step.relaying:
            group = self._peers.group(step.relaying)
            held.made |= collectives.relay(group, held.made, step.readers)
        unfinished: dict[Slot, tuple[Order, Request, Array]] = {}
        for action in step.actions:
            if not isinstance(action, Order):
                held.carry_out(action, self._worker)
            elif action.finisher:
                kept, stage_constants = jobs[action.token], constants.get(action.slot[0], b"")
                states = self._fold(action, kept, chunks[action.token], stage_constants)
                if states is not None:
                    unfinished[action.slot] = action, kept.job.fold.request, states
        # All workers meet their groups in the same order: that of each group's first slot.
        shared: dict[Any, list[tuple[Order, Request, Array]]] = defaultdict(list)
        for work in map(unfinished.__getitem__, sorted(unfinished)):
            shared[work[0].finisher, work[0].peers].append(work)
        for work_of_group in shared.values():
            self._combine(*zip(*work_of_group, strict=True))

    def _fold(self, order: Order, kept: KeptJob, chunks: list[Any], constants: bytes) -> Array:
        """Carries out an order. Returns its partial if that has yet to meet those of its peers."""
        held, fold = self._held, kept.job.fold
        with fold.device.entered(self._worker) as device:
            on_gpu = moving.is_on_gpu(chunks[0]) if chunks else device == "gpu"
            operands = [held.operand(operand, on_gpu) for operand in order.operands]
            prepared, _kept_alive = kept.prepared(chunks, operands, constants)
            earlier = [held.made[key] for key in order.earlier]
            if order.finisher == "worker" and not order.kept_as:
                self._finish(order, fold.results(prepared, earlier))
                return None
            states = dispatch.merge(fold.request, [*earlier, prepared.partial()])
            if order.kept_as:
                held.made[order.kept_as] = states
            elif order.finisher == "client":
                self._queue(order.slot, [states], may_stay_on_gpu=False)
            else:
                return states
        return None

    def _combine(
        self, orders: Sequence[Order], requests: Sequence[Request], partials: Sequence[Array]
    ) -> None:
        group, is_split = self._peers.group(orders[0].peers), orders[0].finisher == "peers"
        merges = [partial(dispatch.merge, request) for request in requests]
        if is_split:
            flat = [states.reshape(-1, states.shape[-1]) for states in partials]
            parts = collectives.reduce_scatter(group, flat, merges)
        else:
            totals = collectives.all_reduce(group, [*map(moving.to_host, partials)], merges)
            parts = [[total] for total in totals]
        share = group.rank if is_split else 0
        for order, request, unmerged in zip(orders, requests, parts, strict=True):
            if order.sent or order.held:
                self._finish(order, dispatch.finalize(request, unmerged), share)

    def _finish(self, order: Order, outputs: list[Array], share: int = 0) -> None:
        """Keeps the outputs that later stages read, and queues those that the client wants."""
        for number in order.held:
            self._held.made[order.slot, number, share] = outputs[number]
        if order.sent:
            self._queue(order.slot, [outputs[number] for number in order.sent], self._stays_on_gpu)

    def _queue(self, slot: Slot, arrays: list[Array], may_stay_on_gpu: bool) -> None:
        size = sum(array.nbytes for array in arrays)
        self._worker.transfer_outgoing_bytes_total += size
        self._unsent.append((slot, size, [moving.for_sending(a, may_stay_on_gpu) for a in arrays]))

    def _send(self, folded: Sequence[tuple[int, bytes]] | None) -> None:
        """Sends each large array as soon as it is made, while the GPU goes on with the next.

        Small ones wait until they add up to `_REPLY_BYTES`, or for the last reply, which has
        `folded`.
        """
        unsent, size, count = self._unsent, 0, 0
        while count < len(unsent) - (folded is not None):
            size, count = size + unsent[count][1], count + 1
            if size >= _REPLY_BYTES:
                self._reply(count, None)
                size = count = 0
        if folded is not None:
            self._reply(len(unsent), folded)

    def _reply(self, count: int, folded: Sequence[tuple[int, bytes]] | None) -> None:
        pieces, self._unsent[:count] = self._unsent[:count], []
        arrays = [ready() for *_, waits in pieces for ready in waits]
        self._channel.send(tuple(Reply([slot for slot, *_ in pieces], folded)), arrays)


def _failure(error: Exception) -> Reply:
    """The reply for an error: an obstacle if the graph may get past it, or else the error."""
    if isinstance(error, Obstacle | OSError):
        return Reply(obstacle=str(error) or repr(error))
    if is_exhaustion(error) or isinstance(error, MemoryError):
        return Reply(obstacle="a worker ran out of memory")
    # Dask has wrapped them for its own serializer, having checked that they pickle.
    message = {name: getattr(item, "data", item) for name, item in error_message(error).items()}
    return Reply(error=message)
