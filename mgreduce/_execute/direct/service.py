"""A worker's side of the direct route. `conversation.py` has the client's."""

import asyncio
import pickle
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any

from distributed import Worker
from distributed.comm import Comm, CommClosedError
from distributed.core import Status, error_message

from mgreduce._backends import dispatch, moving
from mgreduce._cluster.memory import is_exhaustion
from mgreduce._compat import workers
from mgreduce._core.request import Array
from mgreduce._execute.direct import messages
from mgreduce._execute.direct.jobs import KeptJob, KeptJobs
from mgreduce._execute.direct.messages import REDUCE, SHARES, Order, Reply
from mgreduce._plan.place import Obstacle, carries_gpu_arrays

# More than one, so that a long call that was given up doesn't hold up the next.
_THREADS = 4
_PEER_WAIT_SECONDS = 0.5
# Of states. A further reply costs as much as sending a MiB.
_BATCH_BYTES = 4 << 20

_Work = list[tuple[Order, KeptJob]]
_Span = tuple[int, slice]  # a slot, and some of its flattened states


def install(dask_worker: Worker) -> str:
    """Makes the worker answer, on the port that it has anyway. Returns its identity."""
    if REDUCE not in dask_worker.handlers:
        service = _Service(dask_worker)
        dask_worker.handlers |= {REDUCE: service.reduce, SHARES: service.shares}
    return dask_worker.id


class _Service:
    def __init__(self, worker: Worker) -> None:
        self._worker, self._jobs = worker, KeptJobs(worker)
        self._partials: dict[str, dict[int, Array]] = {}  # of the calls under way, by slot
        self._news = asyncio.Event()  # that some call's partials are ready
        # The worker shuts down the executors that it knows of.
        self._threads = worker.executors["mgreduce"] = ThreadPoolExecutor(_THREADS, "mgreduce")

    async def reduce(self, comm: Comm, request: bytes) -> Status:
        identity, call, orders, takes_gpu = pickle.loads(request)
        if identity != self._worker.id:
            return await self._send(comm, Reply({}, stranger=True))
        work = await self._with_jobs(comm, orders)
        if all(order.finisher != "peers" for order in orders):
            return await self._fold_and_send(comm, work, takes_gpu)
        # The partials live exactly as long as the connection wants them, so nothing expires.
        release = asyncio.ensure_future(comm.read())
        reply = asyncio.ensure_future(_caught(self._fold_and_merge(call, work, takes_gpu)))
        try:
            await asyncio.wait([release, reply], return_when=asyncio.FIRST_COMPLETED)
            if not release.done():
                await self._send(comm, reply.result())
            await release
        finally:
            release.cancel()
            reply.cancel()
            self._partials.pop(call, None)
        return Status.dont_reply

    async def shares(self, comm: Comm, request: bytes) -> Status:
        """For a peer, which asks again if it gets none: this call may never come here."""
        call, spans, takes_gpu = pickle.loads(request)
        try:
            async with asyncio.timeout(_PEER_WAIT_SECONDS):
                while call not in self._partials:
                    await self._news.wait()
        except TimeoutError:
            return await self._send(comm, Reply({}))
        shares = {slot: [self._partials[call][slot][span]] for slot, span in spans}

        def ready() -> Reply:
            return Reply({slot: _sendable(own, takes_gpu) for slot, own in shares.items()})

        if takes_gpu and all(moving.is_bulk(own) for [own] in shares.values()):
            return await self._send(comm, Reply(shares))
        return await self._send(comm, await _caught(self._run(ready)))

    async def _send(self, comm: Comm, reply: Reply) -> Status:
        sizes = (array.nbytes for arrays in reply.arrays.values() for array in arrays)
        self._worker.transfer_outgoing_bytes_total += sum(sizes)
        await messages.send(comm, reply)
        return Status.dont_reply

    async def _fold_and_send(self, comm: Comm, work: _Work, takes_gpu: bool) -> Status:
        """Each batch is folded while the one before it travels."""
        batches = _batches(work)
        folding = self._run(self._fold, batches.pop(0), {}, takes_gpu)
        try:
            while (reply := await _caught(folding)).folded and batches:
                folding = self._run(self._fold, batches.pop(0), {}, takes_gpu)
                await self._send(comm, reply._replace(more=True))
        finally:
            folding.cancel()
            del folding  # it holds any error, whose traceback may hold this frame
        return await self._send(comm, reply)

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

    def _fold(self, work: _Work, partials: dict[int, Array], takes_gpu: bool) -> Reply:
        arrays, held = {}, [kept.chunks() for _, kept in work]
        for (order, kept), chunks in zip(work, held, strict=True):
            if order.finisher is None:
                continue
            with kept.job.fold.device.entered(self._worker):
                prepared = kept.prepared(chunks)
                if order.finisher == "worker":
                    outputs = prepared.results()
                    arrays[order.slot] = _sendable([outputs[n] for n in order.outputs], takes_gpu)
                elif order.finisher == "client":
                    arrays[order.slot] = _sendable([prepared.partial()], False)
                else:
                    partial = moving.finished(prepared.partial())
                    partials[order.slot] = partial.reshape(-1, partial.shape[-1])
        return Reply(arrays, [kept.job.numbers for _, kept in work])

    async def _fold_and_merge(self, call: str, work: _Work, takes_gpu: bool) -> Reply:
        shared = [(order, kept.job.fold) for order, kept in work if order.finisher == "peers"]
        wanted: dict[str, list[_Span]] = defaultdict(list)
        for order, fold in shared:
            span = messages.share_of(prod(fold.shape), order.position, len(order.peers))
            for peer in order.peers:
                wanted[peer].append((order.slot, span))
        me = order.peers[order.position]
        on_gpu = workers.is_cuda_worker(self._worker) and all(
            f.device.asked != "cpu" for _, f in shared
        )
        partials: dict[int, Array] = {}

        async def fold_own() -> Reply:
            reply = await self._run(self._fold, work, partials, takes_gpu)
            self._partials[call] = partials
            self._news.set()
            self._news.clear()
            return reply

        def finalize() -> Reply:
            for order, fold in shared:
                own = [share for peer in order.peers for share in shares[peer][order.slot]]
                outputs = dispatch.finalize(fold.request, own)
                reply.arrays[order.slot] = _sendable([outputs[n] for n in order.outputs], takes_gpu)
            return reply

        # Asking at once lets each share leave as soon as it is made.
        others = [peer for peer in wanted if peer != me]
        fetches = [self._fetch(peer, call, wanted[peer], on_gpu) for peer in others]
        reply, *fetched = await messages.all_or_none([fold_own(), *fetches])
        shares = dict(zip(others, fetched, strict=True))
        shares[me] = {slot: [partials[slot][span]] for slot, span in wanted[me]}
        return await self._run(finalize)

    async def _fetch(
        self, peer: str, call: str, spans: list[_Span], on_gpu: bool
    ) -> dict[int, list[Array]]:
        takes_gpu, pool = on_gpu and carries_gpu_arrays(peer), self._worker.rpc
        comm = await pool.connect(peer)
        try:
            while not (reply := await messages.ask(comm, SHARES, call, spans, takes_gpu)).arrays:
                if reply.obstacle or reply.error or reply.stranger:
                    raise Obstacle(f"{peer} could not send its partials")
        except BaseException:
            comm.abort()
            raise
        finally:
            pool.reuse(peer, comm)
        return reply.arrays


def _batches(work: _Work) -> list[_Work]:
    batches: list[_Work] = [[]]
    size = 0
    for order, kept in work:
        if size >= _BATCH_BYTES:
            batches.append([])
            size = 0
        batches[-1].append((order, kept))
        size += prod(kept.job.fold.shape) * kept.job.fold.request.state.itemsize
    return batches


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
