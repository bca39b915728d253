"""Computes arrays, and hands their chunks to sinks in this process as they arrive.

The graph ends in a *parcel* for each place in a grid of chunks: a list with that chunk of every
array. Only a few parcels exist at a time, so memory doesn't grow with the arrays, and workers never
need to see where the values go.
"""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, NamedTuple

import dask.array as da
import dask.threaded
import numpy as np
from dask.array.core import slices_from_chunks
from dask.callbacks import Callback
from dask.highlevelgraph import HighLevelGraph
from dask.optimization import cull
from dask.order import order
from dask.task_spec import Task, TaskRef
from distributed import Client, Future, wait
from toolz import groupby

from mgreduce._backends.moving import to_host
from mgreduce._core.unread import Box
from mgreduce._plan.task_sizes import local_threads

_THREAD_NAME = "mgreduce-sink"
_PARCELS_PER_THREAD = 2
_POLL_SECONDS = 0.5

# Takes the share of the work that is done, from 0 to 1.
Report = Callable[[float], None]
Put = Callable[[Box, dict[str, np.ndarray]], None]


class Sink(NamedTuple):
    """Arrays, and the function that takes their chunks on the calling thread, in any order.

    Arrays that are chunked alike reach `put` together, as a dict of chunks by the arrays' names.
    """

    arrays: Mapping[str, da.Array]
    put: Put


def fill(sinks: Sequence[Sink], client: Client | None, report: Report | None = None) -> None:
    """Computes all the sinks' arrays in one graph, on a cluster or else on threads."""
    parcels = Parcels(sinks)
    if client:
        _on_cluster(parcels, client, report)
    else:
        _on_threads(parcels, report)


def threads_are_busy() -> bool:
    """Whether tasks of a failed `fill` still run. They can't be stopped, and they only read."""
    return any(thread.name.startswith(_THREAD_NAME) for thread in threading.enumerate())


class Parcels:
    def __init__(self, sinks: Sequence[Sink]) -> None:
        arrays = [array for sink in sinks for array in sink.arrays.values()]
        graph = dict(HighLevelGraph.merge(*(array.dask for array in arrays)))
        self.destinations: dict[Any, tuple[Put, list[str], Box]] = {}
        layer = f"parcel-{uuid.uuid4().hex}"
        for named, put in sinks:
            for chunks, alike in groupby(lambda item: item[1].chunks, named.items()).items():
                places = np.ndindex(*map(len, chunks))
                for place, box in zip(places, slices_from_chunks(chunks), strict=True):
                    key = layer, len(self.destinations)
                    graph[key] = Task(key, _pack, *[TaskRef((a.name, *place)) for _, a in alike])
                    self.destinations[key] = put, [name for name, _ in alike], box
        self.graph, self.dependencies = cull(graph, list(self.destinations))
        # The tasks that show progress. Those that pick each array's chunks take no time.
        picks = {array.name for array in arrays}
        self.work = {key for key in self.graph if _layer_of(key) not in picks}

    def unpack(self, key: Any, parcel: list[np.ndarray]) -> None:
        """Hands a parcel to its sink and empties it, because Dask holds on to it."""
        put, names, box = self.destinations[key]
        blocks = dict(zip(names, parcel, strict=True))
        parcel.clear()
        put(box, blocks)


def _layer_of(key: Any) -> str:
    return key[0] if isinstance(key, tuple) else key


def _pack(*chunks: Any) -> list[np.ndarray]:
    return [np.asarray(to_host(chunk)) for chunk in chunks]


def _on_threads(parcels: Parcels, report: Report | None) -> None:
    done = 0

    # Dask calls this on the calling thread, and starts no task meanwhile. So a slow sink
    # holds reading back.
    def after_task(key: Any, result: Any, *details: object) -> None:
        nonlocal done
        if key in parcels.destinations:
            parcels.unpack(key, result)
        done += key in parcels.work
        if report:
            report(done / len(parcels.work))

    pool = ThreadPoolExecutor(local_threads(), _THREAD_NAME)
    try:
        with Callback(posttask=after_task):
            dask.threaded.get(parcels.graph, list(parcels.destinations), pool=pool)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _on_cluster(parcels: Parcels, client: Client, report: Report | None) -> None:
    """Asks for a few parcels at a time, or workers would pile them up faster than they are taken.

    What several parcels need is held from the first to the last, so that no task runs twice.
    """
    waiting, last_user = _in_order(parcels)
    held: dict[Any, Future] = {}
    running: dict[Future, int] = {}  # with the amount of work in each
    layers, done, share = set(map(_layer_of, parcels.work)), 0, 0.0
    while waiting or running:
        room = _PARCELS_PER_THREAD * max(sum(client.nthreads().values()), 1)
        while waiting and len(running) < room:
            parcel, new, reused = waiting.popleft()
            graph = {key: parcels.graph[key] for key in new} | {key: held[key] for key in reused}
            shared = [key for key in new if last_user[key] != parcel]
            future, *kept = client.get(graph, [parcel, *shared], sync=False)
            held.update(zip(shared, kept, strict=True))
            for key in reused:
                if last_user[key] == parcel:
                    held.pop(key).release()
            running[future] = len(new & parcels.work)
        with suppress(TimeoutError):
            wait(list(running), _POLL_SECONDS, "FIRST_COMPLETED")
        for future in [future for future in running if future.done()]:
            parcels.unpack(future.key, list(future.result()))
            done += running.pop(future)
            future.release()
        if report:
            finished = max(done, client.run_on_scheduler(_count_finished, layers))
            report(share := max(share, min(finished / len(parcels.work), 1)))


def _in_order(parcels: Parcels) -> tuple[deque[tuple[Any, set[Any], set[Any]]], dict[Any, Any]]:
    """Lists each parcel with the new tasks that it needs, and those that earlier parcels ran.

    Also returns the last parcel that needs each task. Parcels that share tasks follow each other.
    """
    ordered, last_user = deque[Any](), dict[Any, Any]()
    for parcel in sorted(parcels.destinations, key=order(parcels.graph).__getitem__):
        new, reused, frontier = set(), set(), [parcel]
        while frontier:
            if (key := frontier.pop()) not in last_user:
                new.add(key)
                frontier += parcels.dependencies[key]
            elif key not in new:
                reused.add(key)
            last_user[key] = parcel
        ordered.append((parcel, new, reused))
    return ordered, last_user


def _count_finished(layers: set[str], dask_scheduler: Any) -> int:
    """Counts the finished tasks of these layers, so that progress shows within a long parcel."""
    groups = filter(None, map(dask_scheduler.task_groups.get, layers))
    return sum(g.states[state] for g in groups for state in ("memory", "released", "forgotten"))
