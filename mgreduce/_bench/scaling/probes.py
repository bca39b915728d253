"""Measures the cost model's inputs, each apart from the reductions that the model predicts."""

from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import Client, wait

import mgreduce
from mgreduce._bench.cluster_timing import Computation, Timing, empty_tasks, time_in_turn
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.timing import Call, median_seconds, warm_seconds
from mgreduce._bench.volumes import Volume, cube_side
from mgreduce._bench.workers import resident

_MANY_TASKS = 64
_MANY_CHUNKS = 128
_ROUNDS = 5
_MAX_READ_BYTES = 512 * 2**20
_MAX_SENT_BYTES = 16 * 2**20


def measure_costs(client: Client, settings: ScalingSettings) -> CostModel:
    read, sent = (
        Volume((cube_side(min(settings.size, limit), 1),) * 3, settings.on_gpu)
        for limit in (_MAX_READ_BYTES, _MAX_SENT_BYTES)
    )
    read_bandwidth = client.submit(_read_bandwidth, read, pure=False).result()
    return CostModel(
        *_scheduling_costs(client, settings), read_bandwidth, _link_bandwidth(client, sent)
    )


def _scheduling_costs(client: Client, settings: ScalingSettings) -> tuple[float, float, float]:
    """The fixed seconds of a sum, and the seconds that each task and each chunk add."""
    few, many = (_time(client, partial(empty_tasks, count)) for count in (1, _MANY_TASKS))
    task_seconds = max(0.0, (many.seconds - few.seconds) / (many.tasks - few.tasks))

    # Chunks so small that reading them takes no time.
    workers = len(client.nthreads())
    counts, rest = (workers, workers + _MANY_CHUNKS), []
    for count in counts:
        volume = Volume((count, 8, 8), settings.on_gpu)
        with resident(client, volume, (1, 8, 8), mgreduce.distribute) as array:
            timing = _time(client, partial(mgreduce.sum, array))
        rest.append(timing.seconds - timing.tasks * task_seconds)
    chunk_seconds = max(0.0, (rest[1] - rest[0]) / _MANY_CHUNKS)
    return max(0.0, rest[0] - workers * chunk_seconds), task_seconds, chunk_seconds


def _time(client: Client, build: Callable[[], Any]) -> Timing:
    timings, errors = time_in_turn(client, {"probe": Computation(build, _ROUNDS)})
    if errors:
        raise BenchmarkError(f"the cluster can't run a small computation ({errors['probe']})")
    return timings["probe"]


def _read_bandwidth(volume: Volume) -> float:
    summing = Call(partial(mgreduce.sum, _build(volume)), mgreduce.to_host)
    return volume.nbytes / warm_seconds(summing)


def _link_bandwidth(client: Client, volume: Volume) -> float:
    held = client.submit(_build, volume, pure=False)
    wait(held)
    fetching = Call(held.result, lambda _: None)
    return volume.nbytes / median_seconds(fetching, calls=1, rounds=_ROUNDS)


def _build(volume: Volume) -> Any:
    return volume[(slice(None),) * volume.ndim]
