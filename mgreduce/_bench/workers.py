"""What a cluster's workers hold."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import dask.array as da
from dask.utils import format_bytes
from distributed import Client, futures_of, wait

from mgreduce._bench.machine import BenchmarkError, array_module
from mgreduce._bench.volumes import Volume

SPILL_SHARE = 0.6  # Dask starts to spill at this share of a worker's memory.
_RELEASE_SECONDS = 30


@contextmanager
def resident(
    client: Client,
    volume: Volume,
    chunk_shape: tuple[int, ...],
    place: Callable[[da.Array], da.Array] = da.Array.persist,
) -> Iterator[da.Array]:
    """`volume`, built by the workers and held by them until the block ends."""
    room = sum(client.run(_bytes_before_spilling, volume.on_gpu).values())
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
        while any(client.run(_count_keys).values()) and time.monotonic() < deadline:
            time.sleep(0.02)


def own_memory(on_gpu: bool, dask_worker: Any) -> int:
    """For `Client.run`: the bytes of a worker's GPU, or of its share of the host."""
    if on_gpu:
        return array_module().cuda.Device().mem_info[1]
    return dask_worker.memory_manager.memory_limit


def _count_keys(dask_worker: Any) -> int:
    return len(dask_worker.data)


def _bytes_before_spilling(on_gpu: bool, dask_worker: Any) -> int:
    # dask-cuda's store has a limit unless the GPU shares the host's memory.
    limit = on_gpu and getattr(getattr(dask_worker.data, "device_buffer", None), "n", None)
    return int(limit or SPILL_SHARE * own_memory(on_gpu, dask_worker))
