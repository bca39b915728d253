"""What a sum of resident chunks should take on the direct route, from costs that probes measure."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Self
from unittest.mock import patch

import dask.array as da
import numpy as np
from distributed import Client

import mgreduce
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.submit import FIRST_INPUT, prepare
from mgreduce._bench import comparison, machine
from mgreduce._bench.clusters import resident
from mgreduce._bench.comparison import Computation
from mgreduce._bench.oracle import Axes
from mgreduce._bench.report import Settings
from mgreduce._bench.volumes import DTYPE, Shape, Volume, cube_side
from mgreduce._plan import portions

# What a projection assumes of the link between two GPUs, and of that to the client.
LINK_SECONDS, LINK_BANDWIDTH = 50e-6, 25e9
_MANY_TASKS, _MANY_CHUNKS, _ROUNDS, _MAX_READ_BYTES = 64, 256, 7, 2 << 30  # For the probes.
# The first plane's partials are just large enough to be merged among workers.
_SMALL_PLANE, _LARGE_PLANE = (362, 362), (2048, 2048)
_LEAST_SECONDS = 1e-6  # This replaces a difference that noise has made negative.


class SumLoad(NamedTuple):
    """What a sum asks of a cluster."""

    workers: int
    chunks: int
    bytes_read: int
    bytes_to_client: int
    bytes_between_workers: int
    pieces: int  # A worker sends its results in so many, all but the last while it still reads.
    small_swaps: int  # Rounds in which workers swap whole partials.
    large_swaps: int  # Rounds in which they swap halves of partials.
    tasks: int = 0


def load_of(shape: Shape, chunk_shape: Shape, axes: Axes, workers: int, in_pieces: bool) -> SumLoad:
    """The load of a sum whose chunks have one size, and lie as `distribute` leaves them."""
    array = da.empty(shape, chunks=chunk_shape, dtype=DTYPE)
    request, _ = prepare("sum", ("sum",), FIRST_INPUT, [array], axes, Options(), {})
    holders = ((np.arange(array.npartitions) + 0.5) * workers // array.npartitions).astype(int)
    cut = portions.portions_in_pieces if in_pieces else portions.portions_of
    shares = cut(request, array.chunks, holders.reshape(array.numblocks))
    between_workers, to_client = portions.traffic(request, shares)
    small, large = (
        max((len(share.parts) - 1).bit_length() * (share.finisher == finisher) for share in shares)
        for finisher in ("all", "peers")
    )
    pieces = max(1, len(shares) // workers) if in_pieces else 1
    sizes = array.npartitions, array.nbytes, to_client, between_workers
    return SumLoad(workers, *sizes, pieces, small, large)


@dataclass
class CostModel:
    latency_seconds: float  # Of a call to one worker that has been idle.
    task_seconds: float  # Only the graph route has tasks.
    chunk_seconds: float  # A worker checks that each chunk is still there.
    read_bandwidth: float  # Bytes a second, of one device.
    link_bandwidth: float = math.inf  # To the client.
    worker_seconds: float = 0  # The client writes to each further worker, and reads its reply.
    small_swap_seconds: float = 0
    large_swap_seconds: float = 0  # Beyond the time for its bytes.
    peer_byte_seconds: float = 0  # For each byte that one worker sends to its peers.

    def seconds(self, load: SumLoad, devices: float) -> float:
        """At most `devices` workers read at once. All swap at once, and reply in turn."""
        reading = load.bytes_read / (min(devices, load.workers) * self.read_bandwidth)
        sending = load.bytes_to_client / self.link_bandwidth
        return (
            self.latency_seconds
            + (load.workers - 1) * self.worker_seconds
            + load.tasks * self.task_seconds
            + load.chunks / load.workers * self.chunk_seconds
            + max(reading, sending)
            + min(reading, sending) / load.pieces
            + load.small_swaps * self.small_swap_seconds
            + load.large_swaps * self.large_swap_seconds
            + load.bytes_between_workers / load.workers * self.peer_byte_seconds
        )

    def over_links(self) -> Self:
        """The model for workers that links join, in place of one machine's loopback."""
        return replace(
            self,
            latency_seconds=self.latency_seconds + 2 * LINK_SECONDS,
            link_bandwidth=LINK_BANDWIDTH,
            small_swap_seconds=self.small_swap_seconds + LINK_SECONDS,
            large_swap_seconds=self.large_swap_seconds + LINK_SECONDS,
            peer_byte_seconds=1 / LINK_BANDWIDTH,
        )


def measure_costs(client: Client, settings: Settings, devices: float) -> CostModel:
    """Times small probes. Each gives one cost: the time that the costs so far don't explain."""

    def time(build: Any, rounds: int) -> float:
        return comparison.seconds_in_turn(client, {"probe": Computation(build, rounds)})["probe"]

    def unexplained(shape: Shape, axes: Axes, workers: int) -> tuple[float, SumLoad]:
        volume, chunk_shape = Volume(shape, settings.on_gpu), (1, *shape[1:])
        hold = mgreduce.distribute if workers > 1 else da.Array.persist
        with resident(client, volume, chunk_shape, hold) as array:
            seconds = time(partial(mgreduce.sum, array, axes), _ROUNDS)
        load = load_of(shape, chunk_shape, axes, workers, sends_pieces(settings))
        return max(seconds - model.seconds(load, devices), _LEAST_SECONDS), load

    def read_bandwidth(volume: Volume) -> float:
        summing = machine.Call(partial(mgreduce.sum, volume[:, :, :]), mgreduce.to_host)
        return volume.nbytes / machine.warm_seconds(summing)

    count = len(client.nthreads())
    read = Volume((cube_side(min(settings.size, _MAX_READ_BYTES)),) * 3, settings.on_gpu)
    few, many = (time(partial(comparison.empty_tasks, tasks), 1) for tasks in (1, _MANY_TASKS))
    task_seconds = max(many - few, 0) / (_MANY_TASKS - 1)
    model = CostModel(0, task_seconds, 0, client.submit(read_bandwidth, read).result())
    model.latency_seconds = unexplained((1, 8, 8), None, 1)[0]
    if count > 1:
        model.worker_seconds = unexplained((count, 8, 8), None, count)[0] / (count - 1)
    model.chunk_seconds = unexplained((_MANY_CHUNKS, 8, 8), None, count)[0] * count / _MANY_CHUNKS
    seconds, load = unexplained((1, *_LARGE_PLANE), (0,), 1)
    model.link_bandwidth = load.bytes_to_client / seconds
    if count > 1:
        with patch.object(portions, "MOST_CLIENT_PARTIALS", 1):  # as if there were many workers
            seconds, load = unexplained((count, 8, 8), None, count)
        model.small_swap_seconds = seconds / load.small_swaps
        seconds, load = unexplained((count, *_SMALL_PLANE), (0,), count)
        model.large_swap_seconds = seconds / load.large_swaps
        seconds, load = unexplained((count, *_LARGE_PLANE), (0,), count)
        model.peer_byte_seconds = seconds * count / load.bytes_between_workers
    return model


def sends_pieces(settings: Settings) -> bool:
    return settings.on_gpu and not portions.carries_gpu_arrays(settings.protocol)
