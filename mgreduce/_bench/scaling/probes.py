"""Measures the cost model's inputs, each apart from the reductions that the model predicts."""

from functools import partial
from typing import Any

from distributed import Client, wait

import mgreduce
from mgreduce._bench.cluster_timing import Computation, empty_tasks, time_in_turn
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.scaling.settings import Settings
from mgreduce._bench.timing import Call, median_seconds, warm_seconds
from mgreduce._bench.volumes import Volume, cube_side

_MANY_TASKS = 64
_ROUNDS = 3
_MAX_READ_BYTES = 512 * 2**20
_MAX_SENT_BYTES = 16 * 2**20


def measure_costs(client: Client, settings: Settings) -> CostModel:
    read, sent = (
        Volume((cube_side(min(settings.size, limit), 1),) * 3, settings.on_gpu)
        for limit in (_MAX_READ_BYTES, _MAX_SENT_BYTES)
    )
    read_bandwidth = client.submit(_read_bandwidth, read, pure=False).result()
    return CostModel(*_scheduling_costs(client), read_bandwidth, _link_bandwidth(client, sent))


def _scheduling_costs(client: Client) -> tuple[float, float]:
    """The fixed seconds of a computation, and the seconds that each task adds."""
    counts = {"few": 1, "many": _MANY_TASKS}
    timings, errors = time_in_turn(
        client, {name: Computation(partial(empty_tasks, n), _ROUNDS) for name, n in counts.items()}
    )
    for error in errors.values():
        raise BenchmarkError(f"the cluster can't run empty tasks ({error})")
    few, many = timings["few"], timings["many"]
    task_seconds = max(0.0, (many.seconds - few.seconds) / (many.tasks - few.tasks))
    return max(0.0, few.seconds - few.tasks * task_seconds), task_seconds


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
