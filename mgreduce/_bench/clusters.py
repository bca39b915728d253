"""Starts the clusters that benchmarks and tests run on, all on loopback, and fills them."""

import copy
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import dask.array as da
from dask.utils import format_bytes
from distributed import Client, LocalCluster, futures_of, wait
from distributed.system import MEMORY_LIMIT

import mgreduce
from mgreduce._bench.machine import BenchmarkError, array_module
from mgreduce._bench.report import Settings
from mgreduce._bench.volumes import Volume

SPILL_SHARE = 0.6  # Dask starts to spill at this share of a worker's memory.
_DEVICE_MEMORY_SHARE = 0.8  # What dask-cuda gives a worker that has a GPU to itself.
_START_SECONDS, _RELEASE_SECONDS = 120, 30
_ANY_PORT = {"dashboard_address": ":0"}


@contextmanager
def shared_gpu_cluster(n: int, **options: Any) -> Iterator[LocalCluster]:
    """`n` dask-cuda workers on the first GPU, which share out its memory and the host's.

    `options` go to `mgreduce.local_cluster`. A memory limit among them is for each worker.
    """
    if n < 1:
        raise ValueError(f"a cluster needs at least one worker, not {n}")
    limits = {"device_memory_limit": _DEVICE_MEMORY_SHARE / n, "memory_limit": MEMORY_LIMIT // n}
    options = _ANY_PORT | limits | options
    with mgreduce.local_cluster(device="gpu", n_workers=1, **options) as cluster:
        # dask-cuda refuses to name one GPU twice, but starts any worker that has a spec.
        [(name, spec)] = cluster.worker_spec.items()
        for number in range(1, n):
            cluster.worker_spec[f"{name}-{number}"] = copy.deepcopy(spec)
        cluster.scale(n)
        cluster.sync(_until_started, cluster)
        cluster.wait_for_workers(n, timeout=_START_SECONDS)
        yield cluster


async def _until_started(cluster: LocalCluster) -> None:
    """Unlike `wait_for_workers`, this raises a worker's own error and fills `cluster.workers`."""
    await cluster


@contextmanager
def connect(settings: Settings, count: int | None = None) -> Iterator[Client]:
    """A client of a new cluster of `count` one-thread workers.

    With no count, it has one GPU, or all the CPU's cores as Dask arranges them.
    """
    starting: AbstractContextManager[LocalCluster]
    options: dict[str, Any] = {**_ANY_PORT, "protocol": settings.protocol, "host": "127.0.0.1"}
    if settings.workers == "shared":
        starting = shared_gpu_cluster(count or 1, **options)
    elif settings.workers == "gpu":
        starting = mgreduce.local_cluster(device="gpu", n_workers=count or 1, **options)
    else:
        size = {"n_workers": count, "threads_per_worker": 1} if count else {}
        starting = mgreduce.local_cluster(device="cpu", **size, **options)
    with starting as cluster, Client(cluster) as client:
        yield client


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


def worker_memory(on_gpu: bool, dask_worker: Any) -> int:
    """For `Client.run`: the bytes of a worker's GPU, or of its share of the host."""
    if on_gpu:
        return array_module().cuda.Device().mem_info[1]
    return dask_worker.memory_manager.memory_limit


def _count_keys(dask_worker: Any) -> int:
    return len(dask_worker.data)


def _bytes_before_spilling(on_gpu: bool, dask_worker: Any) -> int:
    # dask-cuda's store has a limit unless the GPU shares the host's memory.
    limit = on_gpu and getattr(getattr(dask_worker.data, "device_buffer", None), "n", None)
    return int(limit or SPILL_SHARE * worker_memory(on_gpu, dask_worker))
