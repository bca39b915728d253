"""What a sum of resident chunks should take, from measured costs and the direct route's plan."""

from dataclasses import dataclass
from typing import NamedTuple

import dask.array as da
import numpy as np

from mgreduce._bench.oracle import Axes
from mgreduce._bench.table import gigabytes_per_second, milliseconds
from mgreduce._bench.volumes import DTYPE
from mgreduce._core.request import Shape
from mgreduce._pipeline.direct.plan import portions_of, traffic
from mgreduce._statistics.scalar_keywords import Options
from mgreduce._statistics.submit import FIRST_INPUT, prepare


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
    """For chunks of one size that lie as `distribute` leaves them."""
    array = da.empty(shape, chunks=chunk_shape, dtype=DTYPE)
    request, _ = prepare("sum", ("sum",), FIRST_INPUT, [array], axes, Options(), {})
    holders = ((np.arange(array.npartitions) + 0.5) * workers // array.npartitions).astype(int)
    portions = portions_of(request, array.chunks, holders.reshape(array.numblocks))
    between_workers, to_client = traffic(request, portions)
    peers = max(len(own.parts) if own.finisher == "peers" else 1 for own in portions)
    return Load(workers, array.npartitions, array.nbytes, to_client, between_workers, peers)


@dataclass(frozen=True)
class CostModel:
    latency_seconds: float  # Of a call to one worker.
    task_seconds: float  # Only the graph route has tasks.
    chunk_seconds: float  # A worker checks that each chunk is still there.
    read_bandwidth: float  # Bytes a second, of one device.
    link_bandwidth: float  # To the client.
    worker_seconds: float = 0  # The client writes to each further worker, and reads its reply.
    peer_seconds: float = 0  # A worker fetches from each further peer, and serves it.
    peer_byte_seconds: float = 0  # For each byte that one worker fetches.

    def seconds(self, load: Load, devices: int) -> float:
        """Devices read and workers fetch side by side. The one client works in turn."""
        round_trip = self.latency_seconds + (load.workers - 1) * self.worker_seconds
        return (
            round_trip
            + load.tasks * self.task_seconds
            + load.chunks * self.chunk_seconds
            + load.bytes_read / (devices * self.read_bandwidth)
            + load.bytes_to_client / self.link_bandwidth
            + (load.peers - 1) * self.peer_seconds
            + load.bytes_between_workers / load.workers * self.peer_byte_seconds
        )

    def __str__(self) -> str:
        return (
            f"a round trip {milliseconds(self.latency_seconds)} ms"
            f" and {self.worker_seconds * 1e3:.2f} for each further worker,"
            f" a chunk {self.chunk_seconds * 1e6:.1f} µs,"
            f" reading {gigabytes_per_second(self.read_bandwidth)} GB/s a device,"
            f" the client's link {gigabytes_per_second(self.link_bandwidth)} GB/s,"
            f" a further peer {self.peer_seconds * 1e3:.2f} ms,"
            f" a MiB that a worker fetches {self.peer_byte_seconds * 2**20 * 1e3:.2f} ms"
        )
