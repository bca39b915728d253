"""What a sum of resident chunks should take, from measured costs and the direct route's plan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import inf, isqrt
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from distributed import Client

import mgreduce
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.submit import FIRST_INPUT, prepare
from mgreduce._bench.comparison import Computation, empty_tasks, seconds_in_turn
from mgreduce._bench.oracle import Axes
from mgreduce._bench.report import Settings
from mgreduce._bench.table import number
from mgreduce._bench.timing import Call, warm_seconds
from mgreduce._bench.volumes import DTYPE, Shape, Volume, cube_side
from mgreduce._bench.workers import resident
from mgreduce._plan.place import portions_of, traffic

_MANY_TASKS, _MANY_CHUNKS, _ROUNDS = 64, 256, 5
_MAX_READ_BYTES = 512 * 2**20
# The elements of planes whose partials are just large enough to be merged among workers, and of
# much larger ones.
_SMALL_PLANE, _LARGE_PLANE = 2**17, 2**22
_LEAST_SECONDS = 1e-6  # This replaces a difference that noise has made negative.


class Load(NamedTuple):
    """What a sum asks of a cluster."""

    workers: int
    chunks: int
    bytes_read: int
    bytes_to_client: int
    bytes_between_workers: int
    peers: int  # The most workers that merge one output chunk among themselves, or else 1.
    tasks: int = 0


def load_of(shape: Shape, chunk_shape: Shape, axes: Axes, workers: int) -> Load:
    """The load of a sum whose chunks have one size, and lie as `distribute` leaves them."""
    array = da.empty(shape, chunks=chunk_shape, dtype=DTYPE)
    request, _ = prepare("sum", ("sum",), FIRST_INPUT, [array], axes, Options(), {})
    holders = ((np.arange(array.npartitions) + 0.5) * workers // array.npartitions).astype(int)
    portions = portions_of(request, array.chunks, holders.reshape(array.numblocks))
    between_workers, to_client = traffic(request, portions)
    peers = max(len(portion.parts) if portion.finisher == "peers" else 1 for portion in portions)
    return Load(workers, array.npartitions, array.nbytes, to_client, between_workers, peers)


@dataclass
class CostModel:
    latency_seconds: float  # Of a call to one worker.
    task_seconds: float  # Only the graph route has tasks.
    chunk_seconds: float  # A worker checks that each chunk is still there.
    read_bandwidth: float  # Bytes a second, of one device.
    link_bandwidth: float  # To the client.
    worker_seconds: float = 0  # The client writes to each further worker, and reads its reply.
    peer_seconds: float = 0  # A worker fetches from each further peer, and serves it.
    peer_byte_seconds: float = 0  # For each byte that one worker fetches.

    def seconds(self, load: Load, devices: float) -> float:
        """At most `devices` workers read at once. All fetch at once, and the client in turn."""
        return (
            self.latency_seconds
            + (load.workers - 1) * self.worker_seconds
            + load.tasks * self.task_seconds
            + load.chunks * self.chunk_seconds
            + load.bytes_read / (min(devices, load.workers) * self.read_bandwidth)
            + load.bytes_to_client / self.link_bandwidth
            + (load.peers - 1) * self.peer_seconds
            + load.bytes_between_workers / load.workers * self.peer_byte_seconds
        )

    def __str__(self) -> str:
        return (
            f"a round trip {number(self.latency_seconds, 1e-3)} ms"
            f" and {self.worker_seconds * 1e3:.2f} for each further worker,"
            f" a chunk {self.chunk_seconds * 1e6:.1f} µs,"
            f" reading {number(self.read_bandwidth, 1e9, 2)} GB/s a device,"
            f" the client's link {number(self.link_bandwidth, 1e9, 2)} GB/s,"
            f" a further peer {self.peer_seconds * 1e3:.2f} ms,"
            f" a MiB that a worker fetches {self.peer_byte_seconds * 2**20 * 1e3:.2f} ms"
        )


def measure_costs(client: Client, settings: Settings, devices: float) -> CostModel:
    """Times small probes. Each gives one cost: the time that the costs so far don't explain."""

    def time(build: Callable[[], Any], rounds: int) -> float:
        return seconds_in_turn(client, {"a probe": Computation(build, rounds)})["a probe"]

    def unexplained(shape: Shape, axes: Axes, workers: int) -> tuple[float, Load]:
        volume, chunk_shape = Volume(shape, settings.on_gpu), (1, *shape[1:])
        place = mgreduce.distribute if workers > 1 else da.Array.persist
        with resident(client, volume, chunk_shape, place) as array:
            seconds = time(partial(mgreduce.sum, array, axes), _ROUNDS)
        load = load_of(shape, chunk_shape, axes, workers)
        return max(seconds - model.seconds(load, devices), _LEAST_SECONDS), load

    count = len(client.nthreads())
    read = Volume((cube_side(min(settings.size, _MAX_READ_BYTES), 1),) * 3, settings.on_gpu)
    small, large = ((isqrt(plane),) * 2 for plane in (_SMALL_PLANE, _LARGE_PLANE))
    few, many = (time(partial(empty_tasks, tasks), 1) for tasks in (1, _MANY_TASKS))
    task_seconds = max(many - few, 0) / (_MANY_TASKS - 1)
    model = CostModel(0, task_seconds, 0, client.submit(_read_bandwidth, read).result(), inf)
    model.latency_seconds = unexplained((1, 8, 8), None, 1)[0]
    if count > 1:
        model.worker_seconds = unexplained((count, 8, 8), None, count)[0] / (count - 1)
    model.chunk_seconds = unexplained((_MANY_CHUNKS, 8, 8), None, count)[0] / _MANY_CHUNKS
    seconds, load = unexplained((1, *large), (0,), 1)
    model.link_bandwidth = load.bytes_to_client / seconds
    if count > 1:
        model.peer_seconds = unexplained((count, *small), (0,), count)[0] / (count - 1)
        seconds, load = unexplained((count, *large), (0,), count)
        model.peer_byte_seconds = seconds * count / load.bytes_between_workers
    return model


def _read_bandwidth(volume: Volume) -> float:
    summing = Call(partial(mgreduce.sum, volume.whole()), mgreduce.to_host)
    return volume.nbytes / warm_seconds(summing)
