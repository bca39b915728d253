"""What a cluster's workers hold, and what they have done."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import dask.array as da
from dask.utils import format_bytes
from distributed import Client, futures_of, wait

from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.machine import array_module
from mgreduce._bench.volumes import Volume

SPILL_SHARE = 0.6  # Dask starts to spill at this share of a worker's memory.
_RELEASE_SECONDS = 30


class Work(NamedTuple):
    tasks: int
    bytes_sent: int  # To other workers and to the client.


def work_so_far(client: Client) -> Work:
    return Work(*map(sum, zip(*client.run(_own_work).values(), strict=True)))


@contextmanager
def resident(
    client: Client,
    volume: Volume,
    chunk_shape: tuple[int, ...],
    place: Callable[[da.Array], da.Array] = da.Array.persist,
) -> Iterator[da.Array]:
    """`volume`, built by the workers and held by them until the block ends."""
    room = sum(client.run(_own_room, volume.on_gpu).values())
    if volume.nbytes > room:
        raise BenchmarkError(
            f"{format_bytes(volume.nbytes)} would spill from workers that hold "
            f"{format_bytes(room)}. Choose a smaller size."
        )
    array = place(volume.to_dask(chunk_shape))
    try:
        wait(array)
        yield array
    finally:
        client.cancel(futures_of(array))
        # The next volume would spill if this one were still there.
        deadline = time.monotonic() + _RELEASE_SECONDS
        while any(client.run(_own_key_count).values()) and time.monotonic() < deadline:
            time.sleep(0.02)


def own_memory(on_gpu: bool, dask_worker: Any) -> int:
    """For `Client.run`: the bytes of a worker's GPU, or of its share of the host."""
    if on_gpu:
        return array_module(on_gpu).cuda.Device().mem_info[1]
    return dask_worker.memory_manager.memory_limit


def _own_work(dask_worker: Any) -> tuple[int, int]:
    return dask_worker.state.executed_count, dask_worker.transfer_outgoing_bytes_total


def _own_key_count(dask_worker: Any) -> int:
    return len(dask_worker.data)


def _own_room(on_gpu: bool, dask_worker: Any) -> int:
    # dask-cuda's store has a limit unless the GPU shares the host's memory.
    limit = on_gpu and getattr(getattr(dask_worker.data, "device_buffer", None), "n", None)
    return int(limit or SPILL_SHARE * own_memory(on_gpu, dask_worker))
