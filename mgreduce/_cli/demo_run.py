"""The work behind `mgreduce demo`, apart from its parser so that it is imported only when run."""

import math
import time
from collections import Counter
from functools import partial
from types import ModuleType
from typing import Any, Literal

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.utils import format_bytes
from distributed import Client, wait

import mgreduce

AXES = (None, 0, 1, 2)
TIMED_RUNS = 3
RELEASE_SECONDS = 2
CHUNK_BYTES = 128 * 2**20
ITEMSIZE = np.dtype(np.float32).itemsize


def sum_and_report(size: int, device: Literal["auto", "gpu", "cpu"]) -> bool:
    """Print a line for each sum, and tell whether all were right."""
    # The volume is the outer product of three vectors, so its sums have a closed form.
    # Three factors below 2⁸ have a product that float32 holds exactly.
    factors = np.random.default_rng(0).integers(1, 256, (3, size))
    with (
        mgreduce.local_cluster(device=device, dashboard_address=":0") as cluster,
        Client(cluster) as client,
    ):
        on_gpu = hasattr(cluster, "cuda_visible_devices")
        _require_room(client, size**3 * ITEMSIZE, on_gpu)
        print(f"Device: {_describe_gpus(client) if on_gpu else _describe_cpus(client)}")
        volume = _outer_product(factors, len(client.nthreads()), on_gpu).persist()
        wait(volume)
        print(
            f"Volume: {size}x{size}x{size} float32, {format_bytes(volume.nbytes)} in "
            f"{volume.npartitions} chunk(s), held by the workers\n"
        )
        print(f"{'axis':>4}  {'ms':>9}  {'GB/s':>8}  check")
        verdicts = []
        for axis in AXES:
            seconds, results = _time_sum(client, volume, axis)
            exact = _exact_sum(factors, axis)
            verdicts.append(all(_within_one_ulp(result, exact) for result in results))
            print(
                f"{'all' if axis is None else axis:>4}  {seconds * 1e3:9.1f}  "
                f"{volume.nbytes / seconds / 1e9:8.2f}  {'ok' if verdicts[-1] else 'WRONG'}",
                flush=True,
            )
    print(
        f"\nTimes run from the call to the result on the host, Dask's scheduling included: "
        f"the best of {TIMED_RUNS}\nafter a warm-up. The check is against exact integer sums, "
        "to 1 ulp."
    )
    if on_gpu:
        print("`mgreduce bench kernels` times the kernels alone.")
    return all(verdicts)


def _require_room(client: Client, nbytes: int, on_gpu: bool) -> None:
    """Refuse a volume that would be timed from disk, or would get its workers killed."""
    memory = sum(client.run(_worker_memory, on_gpu).values())
    # Dask starts to spill at 60% of a worker's memory.
    if nbytes > 0.6 * memory:
        raise MemoryError(
            f"a volume of {format_bytes(nbytes)} doesn't fit well in the workers' "
            f"{format_bytes(memory)}: choose a smaller --size"
        )


def _worker_memory(on_gpu: bool, dask_worker: Any) -> int:
    if on_gpu:
        return _array_module(on_gpu).cuda.Device().mem_info[1]
    return dask_worker.memory_manager.memory_limit


def _array_module(on_gpu: bool) -> ModuleType:
    if not on_gpu:
        return np
    import cupy

    return cupy


def _outer_product(factors: np.ndarray, workers: int, on_gpu: bool) -> da.Array:
    size = factors.shape[1]
    chunk_count = workers * math.ceil(size**3 * ITEMSIZE / (workers * CHUNK_BYTES))
    depth = math.ceil(size / chunk_count)
    # With no input tasks to stay close to, the slabs spread evenly over the workers.
    return da.map_blocks(
        partial(_make_slab, factors.astype(np.float32), on_gpu),
        name=f"make-volume-{size}",
        chunks=normalize_chunks((depth, -1, -1), (size,) * 3),
        meta=_array_module(on_gpu).empty((0, 0, 0), np.float32),
    )


def _make_slab(factors: np.ndarray, on_gpu: bool, block_info: Any = None) -> Any:
    start, stop = block_info[None]["array-location"][0]
    z, y, x = _array_module(on_gpu).asarray(factors)
    return z[start:stop, None, None] * y[:, None] * x


def _time_sum(client: Client, volume: da.Array, axis: int | None) -> tuple[float, list[np.ndarray]]:
    times, results = [], []
    for _ in range(1 + TIMED_RUNS):
        # The scheduler reuses a result that it hasn't released yet, which would time nothing.
        deadline = time.perf_counter() + RELEASE_SECONDS
        while len(client.who_has()) > volume.npartitions and time.perf_counter() < deadline:
            time.sleep(0.005)
        start = time.perf_counter()
        total = mgreduce.to_host(mgreduce.sum(volume, axis=axis))
        results.append(total.compute())
        times.append(time.perf_counter() - start)
    return min(times[1:]), results


def _exact_sum(factors: np.ndarray, axis: int | None) -> np.ndarray:
    if axis is None:
        return np.asarray(math.prod(factors.sum(axis=1).tolist()))
    return np.outer(*np.delete(factors, axis, axis=0)) * factors[axis].sum()


def _within_one_ulp(result: np.ndarray, exact: np.ndarray) -> bool:
    rounded = exact.astype(np.float32)
    return result.shape == exact.shape and bool(
        np.all(np.abs(result - rounded) <= np.spacing(rounded))
    )


def _describe_cpus(client: Client) -> str:
    threads = client.nthreads()
    return f"CPU, {len(threads)} worker(s) with {sum(threads.values())} thread(s) in all"


def _describe_gpus(client: Client) -> str:
    names = Counter(client.run(_gpu_name).values())
    return ", ".join(f"{count} x {name}" for name, count in names.items())


def _gpu_name() -> str:
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
