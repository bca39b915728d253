"""Starts the clusters that benchmarks and tests run on, all on loopback."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from distributed import Client, LocalCluster
from distributed.system import MEMORY_LIMIT

import mgreduce
from mgreduce._bench.report import Settings

_DEVICE_MEMORY_SHARE = 0.8  # What dask-cuda gives a worker that has a GPU to itself.
_START_SECONDS = 120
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
