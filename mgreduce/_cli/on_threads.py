"""Runs a delivery on threads of this process."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import dask.threaded
from dask.callbacks import Callback
from dask.system import CPU_COUNT

if TYPE_CHECKING:
    from mgreduce._cli.delivery import Delivery, Key
    from mgreduce._cli.progress import Progress

THREAD_NAME = "mgreduce-reduce"


def deliver(delivery: "Delivery", progress: "Progress") -> None:
    total, done = delivery.count_work(delivery.graph), 0

    # Dask calls this on the calling thread, and starts no task meanwhile. So slow writing
    # holds reading back, and no other thread touches the output.
    def after_task(key: "Key", result: Any, *details: object) -> None:
        nonlocal done
        if delivery.is_parcel(key):
            delivery.unpack(key, result)
        done += delivery.count_work([key])
        progress.fraction = done / total

    pool = ThreadPoolExecutor(dask.config.get("num_workers", None) or CPU_COUNT, THREAD_NAME)
    try:
        with Callback(posttask=after_task):
            dask.threaded.get(delivery.graph, delivery.parcels, pool=pool)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def threads_are_busy() -> bool:
    return any(thread.name.startswith(THREAD_NAME) for thread in threading.enumerate())
