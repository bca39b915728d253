"""A worker's side of the direct route. `conversation.py` has the client's."""

import asyncio
import pickle
import traceback
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import inf, prod
from typing import Any

from distributed import Worker
from distributed.comm import Comm, CommClosedError
from distributed.core import Status, error_message

from mgreduce._backends import dispatch, moving
from mgreduce._cluster.memory import is_exhaustion
from mgreduce._compat import workers
from mgreduce._core.request import Array
from mgreduce._execute.direct import messages
from mgreduce._execute.direct.held import Held
from mgreduce._execute.direct.jobs import KeptJob, KeptJobs
from mgreduce._execute.direct.messages import PARTIAL, REDUCE, SHARES, Key, Order, Reply
from mgreduce._plan.place import Obstacle, carries_gpu_arrays

# More than one, so that a long call that was given up doesn't hold up the next.
_THREADS = 4
_PEER_WAIT_SECONDS = 0.5
# Of states. A further reply costs as much as sending a MiB.
_INSTALMENT_BYTES = 4 << 20
# A peer that asks about one of these is told that it has ended, and doesn't wait for it.
_ENDED_CALLS = 1024

_Work = list[tuple[Order, KeptJob]]
_Span = tuple[Key, slice | None]  # an array that a worker holds, or some of its flattened states


def install(dask_worker: Worker) -> str:
    """Makes the worker answer, on the port that it has anyway. Returns its identity."""
    if REDUCE not in dask_worker.handlers:
        service = _Service(dask_worker)
        dask_worker.handlers |= {REDUCE: service.reduce, SHARES: service.shares}
    return dask_worker.id


class _Service:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._jobs = worker, KeptJobs(worker)
        self._calls: dict[str, Held] = {}  # those under way that have names
        self._ended: deque[str] = deque(maxlen=_ENDED_CALLS)
        self._news = asyncio.Event()  # that some call has made further arrays
        # The worker shuts down the executors that it knows of.
        self._threads = worker.executors["mgreduce"] = ThreadPoolExecutor(_THREADS, "mgreduce")

    async def reduce(self, comm: Comm, request: bytes) -> Status:
        identity, address, call, orders, takes_gpu = pickle.loads(request)
        if identity != self._worker.id:
            return await self._send(comm, Reply({}, stranger=True))
        held = Held(address)
        if not call:
            work = await self._with_jobs(comm, orders)
            return await self._carry_out(comm, call, held, work, takes_gpu)
        # What it holds lives exactly as long as the connection wants it, so nothing expires.
        self._calls[call] = held
        try:
            while (more := await self._take_turn(comm, call, orders, takes_gpu)) != "release":
                orders, takes_gpu = pickle.loads(more[0])
                held.drop_partials()  # the client has heard from all the peers
        finally:
            self._calls.pop(call).clear()
            self._ended.append(call)
        return Status.dont_reply

    async def _take_turn(self, comm: Comm, call: str, orders: list[Order], takes_gpu: bool) -> Any:
        """Carries out orders, unless the client hangs up meanwhile. Returns its next message."""
        work = await self._with_jobs(comm, orders)
        message = asyncio.ensure_future(comm.read())
        working = asyncio.ensure_future(
            self._carry_out(comm, call, self._calls[call], work, takes_gpu)
        )
        try:
            await asyncio.wait([message, working], return_when=asyncio.FIRST_COMPLETED)
            if working.done():
                working.result()
            return await message
        finally:
            message.cancel()
            working.cancel()
            del message, working  # they hold any error, whose traceback holds this frame

    async def shares(self, comm: Comm, request: bytes) -> Status:
        """Sends a peer what it asks for, or after a wait nothing, since the call may never come."""
        call, spans, takes_gpu = pickle.loads(request)
        try:
            async with asyncio.timeout(_PEER_WAIT_SECONDS):
                while not (
                    (held := self._calls.get(call)) and all(k in held.made for k, _ in spans)
                ):
                    await self._news.wait()
        except TimeoutError:
            ended = "the call has ended" if call in self._ended else ""
            return await self._send(comm, Reply({}, obstacle=ended))
        shares = [held.made[key] if span is None else held.made[key][span] for key, span in spans]
        # Partials are finished on the GPU before they are held.
        if takes_gpu and all(span for _, span in spans) and all(map(moving.is_bulk, shares)):
            return await self._send(comm, Reply({0: shares}))
        ready = self._run(lambda: Reply({0: _sendable(shares, takes_gpu)}))
        return await self._send(comm, await _caught(ready))

    async def _send(self, comm: Comm, reply: Reply) -> Status:
        sizes = (array.nbytes for arrays in reply.arrays.values() for array in arrays)
        self._worker.transfer_outgoing_bytes_total += sum(sizes)
        await messages.send(comm, reply)
        return Status.dont_reply

    async def _with_jobs(self, comm: Comm, orders: list[Order]) -> _Work:
        found = {order.token: kept for order in orders if (kept := self._jobs.find(order.token))}
        if unknown := [*{order.token for order in orders} - found.keys()]:
            await self._send(comm, Reply({}, unknown=unknown))
            for token, pickled in zip(unknown, await comm.read(), strict=True):
                found[token] = self._jobs.add(token, await self._run(pickle.loads, pickled))
        return [(order, found[order.token]) for order in orders]

    def _run(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        try:
            return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
        except RuntimeError as error:  # the threads were shut down
            raise CommClosedError(f"{self._worker.address} is closing") from error

    async def _carry_out(
        self, comm: Comm, call: str, held: Held, work: _Work, takes_gpu: bool
    ) -> Status:
        """Each instalment is folded while the results of the one before it travel."""

        def start(some: _Work) -> asyncio.Future[Reply]:
            if call:
                return asyncio.ensure_future(self._fold_with_peers(call, held, some, takes_gpu))
            return self._run(self._fold, some, held, takes_gpu)

        instalments = _instalments(work, held)
        folding = start(instalments.pop(0))
        try:
            while (reply := await _caught(folding)).folded and instalments:
                folding = start(instalments.pop(0))
                await self._send(comm, reply._replace(more=True))
        finally:
            folding.cancel()
            del folding  # it holds any error, whose traceback may hold this frame
        return await self._send(comm, reply)

    def _fold(self, work: _Work, held: Held, takes_gpu: bool) -> Reply:
        arrays, inputs = {}, [kept.chunks() for _, kept in work]
        for (order, kept), chunks in zip(work, inputs, strict=True):
            if order.finisher is None:
                continue
            with kept.job.fold.device.entered(self._worker) as device:
                on_gpu = moving.is_on_gpu(chunks[0]) if chunks else device == "gpu"
                operands = [held.operand(operand, on_gpu) for operand in order.operands]
                prepared = kept.prepared(chunks, operands)
                if order.finisher == "worker":
                    arrays[order.slot] = _finished(order, prepared.results(), held, takes_gpu)
                elif order.finisher == "client":
                    arrays[order.slot] = _sendable([prepared.partial()], False)
                else:
                    partial = moving.finished(prepared.partial())
                    held.made[order.slot, PARTIAL] = partial.reshape(-1, partial.shape[-1])
        return Reply(arrays, [kept.job.numbers for _, kept in work])

    async def _fold_with_peers(self, call: str, held: Held, work: _Work, takes_gpu: bool) -> Reply:
        folds = [(order, kept.job.fold) for order, kept in work]
        on_gpu = workers.is_cuda_worker(self._worker)
        on_gpu &= all(fold.device.asked != "cpu" for _, fold in folds)
        if lacking := held.lacking(order for order, _ in work):
            asked = [
                self._fetch(at, call, [(k, None) for k in keys], on_gpu)
                for at, keys in lacking.items()
            ]
            answers = await messages.all_or_none(asked)
            for (peer, keys), arrays in zip(lacking.items(), answers, strict=True):
                held.fetched |= {(peer, key): a for key, a in zip(keys, arrays, strict=True)}

        shared = [(order, fold) for order, fold in folds if order.finisher == "peers"]
        wanted: dict[str, list[_Span]] = defaultdict(list)
        for order, fold in shared:
            span = messages.share_of(prod(fold.shape), order.position, len(order.peers))
            for peer in order.peers:
                wanted[peer].append(((order.slot, PARTIAL), span))
        others = [peer for peer in wanted if peer != held.address]

        def finalize() -> Reply:
            mine = [held.made[key][span] for key, span in wanted[held.address]]
            shares = dict(zip([held.address, *others], map(iter, [mine, *fetched]), strict=True))
            for order, fold in shared:
                outputs = dispatch.finalize(fold.request, [next(shares[at]) for at in order.peers])
                reply.arrays[order.slot] = _finished(order, outputs, held, takes_gpu)
            return reply

        # Asking at once lets each share leave as soon as it is made.
        fetches = [self._fetch(peer, call, wanted[peer], on_gpu) for peer in others]
        folding = self._announced(self._fold, work, held, takes_gpu)
        reply, *fetched = await messages.all_or_none([folding, *fetches])
        return await self._announced(finalize) if shared else reply

    async def _announced(self, function: Callable[..., Reply], *arguments: Any) -> Reply:
        """Runs a function that makes arrays, and then wakes the peers' requests for them."""
        reply = await self._run(function, *arguments)
        self._news.set()
        self._news.clear()
        return reply

    async def _fetch(self, peer: str, call: str, spans: list[_Span], on_gpu: bool) -> list[Array]:
        takes_gpu, pool = on_gpu and carries_gpu_arrays(peer), self._worker.rpc
        if pool.status != Status.running:  # or Dask's RuntimeError would reach the caller
            raise CommClosedError(f"{self._worker.address} is closing")
        comm = await pool.connect(peer)
        try:
            while not (reply := await messages.ask(comm, SHARES, call, spans, takes_gpu)).arrays:
                if reply.obstacle or reply.error or reply.stranger:
                    raise Obstacle(f"{peer} could not send what it holds")
        except BaseException:
            comm.abort()
            raise
        finally:
            pool.reuse(peer, comm)
        return reply.arrays[0]


def _instalments(work: _Work, held: Held) -> list[_Work]:
    """Cuts the work where enough is ready to be sent, and where an order must wait for peers."""
    instalments: list[_Work] = [[]]
    # Each instalment of shared orders would cost a further exchange with the peers.
    is_shared = any(order.finisher == "peers" for order, _ in work)
    size, lowest, lowest_shared = 0, inf, inf
    for order, kept in work:
        waits = order.level > lowest_shared or (order.level > lowest and held.lacking([order]))
        if waits or (size >= _INSTALMENT_BYTES and not is_shared):
            instalments.append([])
            size, lowest, lowest_shared = 0, inf, inf
        instalments[-1].append((order, kept))
        lowest = min(lowest, order.level)
        if order.finisher == "peers":
            lowest_shared = min(lowest_shared, order.level)
        if order.sent:
            size += prod(kept.job.fold.shape) * kept.job.fold.request.state.itemsize
    return instalments


def _finished(order: Order, outputs: list[Array], held: Held, takes_gpu: bool) -> list[Array]:
    """Keeps the outputs that later stages read, and returns those that the client wants."""
    held.made |= {(order.slot, number): outputs[number] for number in order.held}
    return _sendable([outputs[number] for number in order.sent], takes_gpu)


def _sendable(arrays: Sequence[Array], takes_gpu: bool) -> list[Array]:
    return [moving.for_sending(array, takes_gpu) for array in arrays]


async def _caught(work: Awaitable[Reply]) -> Reply:
    """What the graph may get past is an obstacle. Any other error is the caller's to see."""
    try:
        return await work
    except Exception as error:
        reply = _failure(error)
        traceback.clear_frames(error.__traceback__)  # or a cycle could keep chunks alive
        return reply


def _failure(error: Exception) -> Reply:
    if isinstance(error, Obstacle | OSError):
        return Reply({}, obstacle=str(error) or repr(error))
    if is_exhaustion(error) or isinstance(error, MemoryError):
        return Reply({}, obstacle="a worker ran out of memory")
    # Dask has wrapped them for its own serializer, having checked that they pickle.
    message = {name: getattr(item, "data", item) for name, item in error_message(error).items()}
    return Reply({}, error=message)
