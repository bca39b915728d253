"""Finds out about the scheduler and the workers: their kind, cores, memory and stored chunks."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import dask
import numpy as np
import psutil
from dask.base import get_scheduler, named_schedulers
from distributed import (
    Client,
    Future,
    LocalCluster,
    Worker,
    default_client,
    get_worker,
    secede,
    threadpoolexecutor,
)
from distributed.comm import get_address_host
from distributed.protocol import dask_deserialize
from distributed.utils import sync

from mgreduce._backends import spilling
from mgreduce._backends.threads import allowed_cores, most_threads, share_of_cores

_PATIENCE_SECONDS = 10
_RECOUNT_SECONDS = 30
_POLL_SECONDS, _WATCH_SECONDS = 0.002, 0.5


class WorkerFacts(NamedTuple):
    is_cuda: bool
    threads: int
    host_room: float  # bytes that it holds before it spills
    device_room: float


_known: WeakKeyDictionary[Client, dict[str, WorkerFacts]] = WeakKeyDictionary()
_shares: WeakKeyDictionary[Worker, tuple[float, int]] = WeakKeyDictionary()
_inherited: WeakSet[Client] = WeakSet()  # the clients of the process that this one was forked from

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.update(Client._instances))


def is_cuda_worker(worker: Worker) -> bool:
    # LocalCUDACluster and `dask cuda worker` both start their workers with this preload.
    return any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)


def this_worker() -> Worker | None:
    try:
        return get_worker()
    except ValueError:
        return None


def has_unknown_scheduler() -> bool:
    """Whether Dask's scheduler is another package's client, an executor or a function."""
    chosen = dask.config.get("scheduler", None)
    if chosen is None or isinstance(chosen, str) or chosen in named_schedulers.values():
        return False
    return not isinstance(getattr(chosen, "__self__", chosen), Client)


def current_client() -> Client | None:
    """The default client, or None under an unknown scheduler, which would hang on its futures."""
    if has_unknown_scheduler():
        return None
    try:
        return default_client()
    except ValueError:
        return None


def scheduling_client() -> Any:
    """The client that `dask.compute` would use now, or None for Dask's local schedulers."""
    if dask.config.get("scheduler", None) == "dask.distributed" and this_worker() is None:
        with contextlib.suppress(ValueError):  # Dask's own search adds 5% to a call's time.
            return Client.current()
    return getattr(get_scheduler(), "__self__", None)


class _WorkerOfEach(list[str]):
    """The scheduler calls this for each key's worker. `Client.persist` takes only a list."""

    def __init__(self, homes: Mapping[Any, str]) -> None:
        super().__init__(sorted(set(homes.values())))
        self._homes = homes

    def __call__(self, key: Any) -> list[str]:
        return [self._homes[key]] if key in self._homes else []


def preferring(homes: Mapping[Any, str]) -> dict[str, Any]:
    """Options of `Client.persist` that run each of these keys on its worker, while that lives.

    A layer's annotations would say the same, but Dask drops them when it fuses tasks.
    """
    placed = _WorkerOfEach(homes)
    return {"workers": placed, "allow_other_workers": True} if len(placed) > 1 else {}


def runs_in_this_process() -> bool:
    """Whether lazy work would run in this process, on Dask's threads or one task at a time."""
    return get_scheduler() in (None, named_schedulers["threads"], named_schedulers["sync"])


def runs_on_this_machine() -> bool:
    """Whether lazy work would run on this machine, by a local scheduler or a local cluster."""
    client = current_client()
    return isinstance(client.cluster, LocalCluster) if client else not has_unknown_scheduler()


def can_ask(client: Client | None) -> bool:
    """Whether a question to the cluster returns an answer, rather than something to await."""
    if client in _inherited:  # Its event loop is gone, and its sockets are the parent's.
        raise RuntimeError(
            "This process was forked from the one that made the Client, and can't use it or its "
            "arrays. Open a Client in this process, and share arrays with publish_dataset."
        )
    return client is not None and client.status == "running" and not client.asynchronous


def await_futures(futures: Sequence[Future], may_go_on: Callable[[], bool] = lambda: True) -> bool:
    """Waits, and returns whether all finished. It stops if one fails or `may_go_on()` is false."""
    # Dask's `wait` leaves a reference cycle when it times out, which would keep the chunks alive.
    pending = [future for future in futures if future.status == "pending"]
    while pending and may_go_on() and all(f.status in ("pending", "finished") for f in futures):
        next_watch = time.monotonic() + _WATCH_SECONDS
        while pending and time.monotonic() < next_watch:
            if pending[-1].status == "pending":
                time.sleep(_POLL_SECONDS)
            else:
                pending.pop()
    return all(future.status == "finished" for future in futures)


def facts(client: Client, addresses: Collection[str]) -> dict[str, WorkerFacts]:
    """Asks each worker once for its facts, and leaves out any that doesn't answer."""
    known = _known.setdefault(client, {})
    if unknown := [address for address in addresses if address not in known]:

        async def ask() -> Any:
            return await client.run(_facts_of, workers=unknown, on_error="ignore")

        with contextlib.suppress(TimeoutError, ValueError):  # ValueError: blocked_handlers
            known.update(client.sync(ask, callback_timeout=_PATIENCE_SECONDS))
    return {address: known[address] for address in addresses if address in known}


def _facts_of(dask_worker: Worker) -> WorkerFacts:
    if is_cuda_worker(dask_worker):
        spilling.share_one_gpu_allocator()  # before a fold's chunks come back from the host
    memory = dask_worker.memory_manager
    host_room = (memory.memory_limit or inf) * (memory.memory_target_fraction or 1)
    # dask-cuda keeps device_memory_limit only as the size of its spill buffer.
    device_room = getattr(getattr(dask_worker.data, "device_buffer", None), "n", inf)
    threads = dask_worker.state.nthreads
    return WorkerFacts(is_cuda_worker(dask_worker), threads, host_room, device_room)


def cores_of(worker: Worker) -> int:
    """The worker's share of its allowed cores, among the workers that may use them too."""
    counted, share = _shares.get(worker, (-inf, share_of_cores([])))
    if time.monotonic() > counted + _RECOUNT_SECONDS:
        with contextlib.suppress(OSError):  # which a timeout is too
            scheduler: Any = worker.scheduler
            everyone = sync(worker.loop, scheduler.ncores, callback_timeout=_PATIENCE_SECONDS)
            host = get_address_host(worker.contact_address or worker.address)
            neighbours = [address for address in everyone if get_address_host(address) == host]
            share = share_of_cores(_cores_allowed_at(neighbours))
        _shares[worker] = time.monotonic(), share
    return min(most_threads(), share)


def _cores_allowed_at(addresses: Collection[str]) -> list[set[int]]:
    """The cores that each local worker may use, or this process's if its own can't be found.

    They differ where dask-cuda pins each worker to its GPU's socket, or Slurm to cores of its own.
    """
    allowed, by_port = allowed_cores(), {}
    ports = [address.rpartition(":")[2] for address in addresses]
    if len(ports) > 1 and len(allowed) < (psutil.cpu_count() or 0):
        with contextlib.suppress(psutil.Error, OSError):
            for socket in psutil.net_connections("tcp"):
                if socket.status == psutil.CONN_LISTEN and str(socket.laddr.port) in ports:
                    by_port[str(socket.laddr.port)] = allowed_cores(socket.pid or 0)
    return [by_port.get(port, allowed) for port in ports]


def threads_for_reading() -> int:
    """Threads for one read: several on dask-cuda, but other workers run a task on every core."""
    worker = this_worker()
    if worker is None or not is_cuda_worker(worker):
        return 1
    return max(cores_of(worker) // worker.state.nthreads, 1)


def interned_keys(worker: Worker, keys: Iterable[Any]) -> list[Any]:
    """The worker's own objects for equal keys, which its dicts find without comparing them."""
    return [getattr(worker.state.tasks.get(key), "key", key) for key in keys]


def unspilled(worker: Worker, keys: Sequence[Any]) -> list[Any]:
    """The worker's values for these keys, with None for any that is absent or spilled."""
    data: Any = worker.data
    if not hasattr(data, "device_keys"):
        return list(map(getattr(getattr(data, "fast", data), "d", data).get, keys))
    with contextlib.suppress(KeyError):
        return list(map(data.device.__getitem__, keys))
    # dask-cuda's host store also holds the GPU chunks that it has spilled.
    return [(data.device if key in data.device_keys else data.host).get(key) for key in keys]


def make_way(worker: Worker) -> None:
    """Lets the worker start its next task while this one ends, unless another is ending."""
    in_pool = getattr(threadpoolexecutor.thread_state, "proceed", False)
    if in_pool and not worker.state.long_running:
        secede()


# This is registered here since workers import this module for any task of ours, even a file's read.
_load_masked_as_dask_does = dask_deserialize.dispatch(np.ma.MaskedArray)


@dask_deserialize.register(np.ma.MaskedArray)
def _load_masked(header: dict[str, Any], frames: list[Any]) -> np.ma.MaskedArray:
    """Loads a masked array of 8 or 16 bits too, for which NumPy refuses its own default fill."""
    try:
        return _load_masked_as_dask_does(header, frames)
    except TypeError:
        if header["fill-value"][1] != np.ma.default_fill_value(0):
            raise
        return _load_masked_as_dask_does(header | {"fill-value": (False, None)}, frames)
