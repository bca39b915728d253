"""A worker's side of the direct route. `conversation.py` has the client's."""

import asyncio
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, repeat
from math import prod
from operator import call, is_, is_not
from typing import Any

from distributed import Worker
from distributed.comm import Comm
from distributed.core import Status, error_message

from mgreduce._backends import dispatch, moving
from mgreduce._core.request import Array
from mgreduce._pipeline.arrays import is_masked
from mgreduce._pipeline.dask_internals import unspilled
from mgreduce._pipeline.direct.messages import (
    OPERATION,
    Message,
    Order,
    all_or_none,
    carries_gpu_arrays,
    packed,
    share_of,
    unpacked,
)
from mgreduce._pipeline.direct.plan import Job, Obstacle
from mgreduce._pipeline.memory import is_exhaustion
from mgreduce._pipeline.workers import is_cuda_worker

_MOST_JOBS = 256
# More than one, so that a long call that was given up doesn't hold up the next.
_THREADS = 4
_PEER_WAIT_SECONDS = 0.5


def install(dask_worker: Worker) -> str:
    """Makes the worker answer, on the port that it has anyway. Returns its identity."""
    if OPERATION not in dask_worker.handlers:
        service = _Service(dask_worker)
        dask_worker.handlers |= {OPERATION: service.reduce, "mgreduce_shares": service.shares}
    return dask_worker.id


class _KeptJob:
    """A job, and its launches while the chunks are the very same objects. It holds no chunk."""

    def __init__(self, job: Job, forget: Callable[[Any], object]) -> None:
        self.job, self._forget = job, forget
        self._keys = [*chain.from_iterable(filter(None, job.keys))]
        self._state: tuple[list[weakref.ref], dispatch.PreparedFold | None, Any] = [], None, None

    def chunks(self, worker: Worker) -> list[Any]:
        chunks = unspilled(worker, self._keys)
        if not all(map(is_not, chunks, repeat(None))):
            raise Obstacle(f"a chunk has left the memory of {worker.address}")
        return chunks

    def prepared(self, chunks: list[Any], worker: Worker) -> dispatch.PreparedFold:
        """Good for as long as the caller holds `chunks`."""
        watched, prepared, _ = self._state
        if prepared and all(map(is_, chunks, map(call, watched))):
            return prepared
        columns = self._columns(chunks)
        pieces = self.job.fold.pieces([*chain.from_iterable(zip(*columns, strict=True))])
        prepared = self.job.fold.prepare(pieces, worker)
        if all(map(moving.is_on_gpu, chunks)) and prepared.let_go():
            own = [c for c, keys in zip(columns, self.job.keys, strict=True) if keys is None]
            self._state = [weakref.ref(chunk, self._forget) for chunk in chunks], prepared, own
        elif type(chunks[0]).__weakrefoffset__:
            self._state = [weakref.ref(chunks[0], self._forget)], None, None
        return prepared

    def _columns(self, chunks: list[Any]) -> list[list[Any]]:
        """Each input's chunks, with those that came in the job beside the data."""
        count, columns = len(self.job.fold.starts), []
        for values in self.job.values:
            if values is None:
                columns.append(chunks[:count])
                chunks = chunks[count:]
                continue
            distinct = {id(value): value for value in values}
            moved = {
                key: value if is_masked(value) else moving.beside(value, columns[0][0])
                for key, value in distinct.items()
            }
            columns.append([moved[id(value)] for value in values])
        return columns


class _Service:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._jobs: dict[str, _KeptJob] = {}
        self._partials: dict[str, dict[int, Array]] = {}  # of the calls under way, by slot
        self._news = asyncio.Event()  # that some call's partials are ready
        # The worker shuts down the executors that it knows of.
        self._threads = worker.executors["mgreduce"] = ThreadPoolExecutor(_THREADS, "mgreduce")

    async def reduce(self, comm: Comm, request: bytes) -> Message | Status:
        identity, call, orders, takes_gpu = pickle.loads(request)
        if identity != self._worker.id:
            return {"obstacle": "another worker answers at the same address", "stranger": True}
        jobs = await self._find_jobs(comm, [order.token for order in orders])
        work = list(zip(orders, jobs, strict=True))
        if all(order.finisher != "peers" for order in orders):
            return await _answer(self._run(self._fold, work, {}, takes_gpu))
        # The partials live exactly as long as the connection wants them, so nothing expires.
        release = asyncio.ensure_future(comm.read())
        reply = asyncio.ensure_future(_answer(self._fold_and_merge(call, work, takes_gpu)))
        try:
            await asyncio.wait([release, reply], return_when=asyncio.FIRST_COMPLETED)
            if not release.done():
                await comm.write(reply.result())
            await release
        finally:
            release.cancel()
            reply.cancel()
            self._partials.pop(call, None)
        return Status.dont_reply

    async def shares(self, call: str, wanted: Sequence[Any], takes_gpu: bool) -> list[Any] | None:
        """For a peer, which asks again if it gets None: this call may never come here."""
        try:
            async with asyncio.timeout(_PEER_WAIT_SECONDS):
                while call not in self._partials:
                    await self._news.wait()
        except TimeoutError:
            return None
        shares = [self._partials[call][slot][start:stop] for slot, start, stop in wanted]
        if takes_gpu and all(map(moving.is_bulk, shares)):
            return self._packed(shares)
        return await self._run(self._sendable, shares, takes_gpu)

    async def _find_jobs(self, comm: Comm, tokens: list[str]) -> list[_KeptJob]:
        jobs = self._jobs
        found = {token: kept for token in tokens if (kept := jobs.pop(token, None))}
        jobs.update(found)  # as the most recently used
        if unknown := [token for token in tokens if token not in found]:
            await comm.write({"unknown": unknown})
            for token, pickled in zip(unknown, await comm.read(), strict=True):
                job = await self._run(pickle.loads, pickled)
                found[token] = _KeptJob(job, lambda _, token=token: jobs.pop(token, None))  # type: ignore[misc]
                if job.worth_keeping:
                    jobs[token] = found[token]
            for token in list(jobs)[:-_MOST_JOBS]:
                jobs.pop(token, None)
        return [found[token] for token in tokens]

    def _run(self, function: Callable[..., Any], *arguments: Any) -> asyncio.Future[Any]:
        try:
            return asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)
        except RuntimeError as error:  # the threads were shut down
            raise ConnectionAbortedError(f"{self._worker.address} is closing") from error

    def _fold(
        self, work: list[tuple[Order, _KeptJob]], partials: dict[int, Array], takes_gpu: bool
    ) -> Message:
        arrays = []
        for (order, kept), chunks in [(each, each[1].chunks(self._worker)) for each in work]:
            if order.finisher is None:
                continue
            with kept.job.fold.device.entered(self._worker):
                prepared = kept.prepared(chunks, self._worker)
                if order.finisher == "worker":
                    outputs = prepared.results()
                    sent = self._sendable([outputs[n] for n in order.outputs], takes_gpu)
                elif order.finisher == "client":
                    sent = self._sendable([prepared.partial()], False)
                else:
                    partial = moving.finished(prepared.partial())
                    partials[order.slot] = partial.reshape(-1, partial.shape[-1])
                    continue
            arrays.append([order.slot, sent])
        return {"arrays": arrays, "folded": [kept.job.numbers for _, kept in work]}

    async def _fold_and_merge(
        self, call: str, work: list[tuple[Order, _KeptJob]], takes_gpu: bool
    ) -> Message:
        shared = [(order, kept.job.fold) for order, kept in work if order.finisher == "peers"]
        spans = {o.slot: share_of(prod(fold.shape), o.position, len(o.peers)) for o, fold in shared}
        wanted, me = defaultdict(list), shared[0][0].peers[shared[0][0].position]
        for order, _ in shared:
            for peer in {*order.peers} - {me}:
                wanted[peer].append((order.slot, spans[order.slot].start, spans[order.slot].stop))
        partials: dict[int, Array] = {}
        shares: dict[tuple[int, str], Array] = {}
        on_gpu = is_cuda_worker(self._worker) and all(f.device.asked != "cpu" for _, f in shared)

        async def fold() -> Message:
            reply = await self._run(self._fold, work, partials, takes_gpu)
            shares.update({(slot, me): partials[slot][span] for slot, span in spans.items()})
            self._partials[call] = partials
            self._news.set()
            self._news.clear()
            return reply

        async def fetch(peer: str) -> None:
            ask, found = self._worker.rpc(peer).mgreduce_shares, None
            as_they_are = on_gpu and carries_gpu_arrays(peer)
            while found is None:
                found = await ask(call=call, wanted=wanted[peer], takes_gpu=as_they_are)
            for (slot, *_), share in zip(wanted[peer], unpacked(found), strict=True):
                shares[slot, peer] = share

        def finalize() -> list[Any]:
            arrays = []
            for order, own in shared:
                outputs = dispatch.finalize(
                    own.request, [shares[order.slot, p] for p in order.peers]
                )
                sent = self._sendable([outputs[number] for number in order.outputs], takes_gpu)
                arrays.append([order.slot, sent])
            return arrays

        # Asking first lets each share leave as soon as it is made.
        reply, *_ = await all_or_none([fold(), *map(fetch, wanted)])
        reply["arrays"] += await self._run(finalize)
        return reply

    def _sendable(self, arrays: list[Array], takes_gpu: bool) -> list[Any]:
        return self._packed([moving.for_sending(array, takes_gpu) for array in arrays])

    def _packed(self, arrays: list[Array]) -> list[Any]:
        self._worker.transfer_outgoing_bytes_total += sum(array.nbytes for array in arrays)
        return packed(arrays)


async def _answer(work: Any) -> Message:
    """What the graph may get past is an obstacle. Any other error is the caller's to see."""
    try:
        return await work
    except (Obstacle, OSError) as error:
        return {"obstacle": str(error)}
    except Exception as error:
        if is_exhaustion(error) or isinstance(error, MemoryError):
            return {"obstacle": "a worker ran out of memory"}
        return {"error": dict(error_message(error))}
