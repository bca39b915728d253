"""The most memory that a local cluster's workers hold while something runs."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import psutil  # type: ignore[import-untyped]
from distributed import Client

from mgreduce._bench.machine import array_module

_SAMPLE_SECONDS = 0.005


class Peak(NamedTuple):
    host_bytes: int  # The resident sets of all workers together, sampled.
    gpu_bytes: int  # What CuPy's pools grew to.


def peak_during(client: Client, work: Callable[[], object], on_gpu: bool) -> Peak:
    # Workers that are threads share a process.
    processes = [psutil.Process(pid) for pid in set(client.run(os.getpid).values())]
    if on_gpu:
        client.run(_empty_pool)
    host_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while True:
            host_bytes = max(host_bytes, sum(each.memory_info().rss for each in processes))
            if wait([running], _SAMPLE_SECONDS).done:
                break
        running.result()
    return Peak(host_bytes, sum(client.run(_pool_bytes).values()) if on_gpu else 0)


def _empty_pool() -> None:
    array_module(on_gpu=True).get_default_memory_pool().free_all_blocks()


def _pool_bytes() -> int:
    """The pool keeps what is freed, so its size is a high-water mark."""
    return array_module(on_gpu=True).get_default_memory_pool().total_bytes()
