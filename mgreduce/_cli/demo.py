"""`mgreduce demo`: sums a volume on a local cluster, checks the results and prints the speed."""

import argparse
import math
import time
from collections import Counter

import dask.array as da
import numpy as np
from dask.utils import format_bytes
from distributed import Client, wait

import mgreduce
from mgreduce._bench.clusters import SPILL_SHARE, worker_memory
from mgreduce._bench.machine import gpu_name
from mgreduce._bench.volumes import Volume
from mgreduce._cli.errors import CommandError

AXES = (None, 0, 1, 2)
TIMED_RUNS = 3
CHUNK_BYTES = 128 * 2**20


def run(arguments: argparse.Namespace) -> None:
    size, device = arguments.size, arguments.device
    with (
        mgreduce.local_cluster(device=device, dashboard_address=":0") as cluster,
        Client(cluster) as client,
    ):
        on_gpu = hasattr(cluster, "cuda_visible_devices")
        volume = Volume((size,) * 3, on_gpu)
        _require_room(client, volume)
        print(f"Device: {_describe_workers(client, on_gpu)}")
        array = volume.to_dask(_slab_shape(volume, len(client.nthreads()))).persist()
        wait(array)
        print(
            f"Volume: {size}x{size}x{size} float32, {format_bytes(volume.nbytes)} in "
            f"{array.npartitions} chunk(s), held by the workers\n"
        )
        print(f"{'axis':>4}  {'ms':>9}  {'GB/s':>8}  check")
        verdicts = []
        for axis in AXES:
            seconds, results = _time_sum(array, axis)
            exact = volume.exact_sum(None if axis is None else (axis,))
            verdicts.append(all(_within_one_ulp(result, exact) for result in results))
            print(
                f"{'all' if axis is None else axis:>4}  {seconds * 1e3:9.1f}  "
                f"{volume.nbytes / seconds / 1e9:8.2f}  {'ok' if verdicts[-1] else 'WRONG'}",
                flush=True,
            )
    print(
        f"\nTimes run from the call to the result on the host: "
        f"the best of {TIMED_RUNS}\nafter a warm-up. The check is against exact integer sums, "
        "to 1 ulp."
    )
    if on_gpu:
        print("`mgreduce bench kernels` times the kernels alone.")
    if not all(verdicts):
        raise CommandError("a sum is more than 1 ulp from the exact value")


def _require_room(client: Client, volume: Volume) -> None:
    """Refuse a volume that would be timed from disk, or would get its workers killed."""
    memory = sum(client.run(worker_memory, volume.on_gpu).values())
    if volume.nbytes > SPILL_SHARE * memory:
        raise MemoryError(
            f"a volume of {format_bytes(volume.nbytes)} doesn't fit well in the workers' "
            f"{format_bytes(memory)}: choose a smaller --size"
        )


def _slab_shape(volume: Volume, workers: int) -> tuple[int, ...]:
    chunk_count = workers * math.ceil(volume.nbytes / (workers * CHUNK_BYTES))
    return math.ceil(volume.shape[0] / chunk_count), *volume.shape[1:]


def _time_sum(array: da.Array, axis: int | None) -> tuple[float, list[np.ndarray]]:
    times, results = [], []
    for _ in range(1 + TIMED_RUNS):
        start = time.perf_counter()
        total = mgreduce.to_host(mgreduce.sum(array, axis=axis))
        results.append(total.compute())
        times.append(time.perf_counter() - start)
    return min(times[1:]), results


def _within_one_ulp(result: np.ndarray, exact: np.ndarray) -> bool:
    rounded = exact.astype(np.float32)
    return result.shape == exact.shape and bool(
        np.all(np.abs(result - rounded) <= np.spacing(rounded))
    )


def _describe_workers(client: Client, on_gpu: bool) -> str:
    if on_gpu:
        names = Counter(client.run(gpu_name).values())
        return ", ".join(f"{count} x {name}" for name, count in names.items())
    threads = client.nthreads()
    return f"CPU, {len(threads)} worker(s) with {sum(threads.values())} thread(s) in all"
