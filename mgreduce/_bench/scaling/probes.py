"""Measures the cost model's inputs, on other volumes than those that the model predicts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import inf, isqrt
from typing import Any

import dask.array as da
from distributed import Client

import mgreduce
from mgreduce._bench.cluster_timing import Computation, Timing, empty_tasks, time_in_turn
from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.oracle import Axes
from mgreduce._bench.scaling.model import CostModel, Load, load_of
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.timing import Call, warm_seconds
from mgreduce._bench.volumes import Volume, cube_side
from mgreduce._bench.workers import resident
from mgreduce._core.request import Shape

_MANY_TASKS = 64
_MANY_CHUNKS = 256
_ROUNDS = 5
_MAX_READ_BYTES = 512 * 2**20
# Of planes whose partials are just large enough to be merged among workers, and much larger.
_SMALL_PLANE, _LARGE_PLANE = 2**17, 2**22
_LEAST_SECONDS = 1e-6  # In place of a difference that noise has made negative.


def measure_costs(client: Client, settings: ScalingSettings) -> CostModel:
    """Each probe adds one cost: what the costs so far leave unexplained of its time."""
    count = len(client.nthreads())
    read = Volume((cube_side(min(settings.size, _MAX_READ_BYTES), 1),) * 3, settings.on_gpu)
    few, many = (_time(client, partial(empty_tasks, n), 1) for n in (1, _MANY_TASKS))
    task_seconds = max(many.seconds - few.seconds, 0) / (_MANY_TASKS - 1)
    model = CostModel(0, task_seconds, 0, client.submit(_read_bandwidth, read).result(), inf)

    def unexplained(shape: Shape, axes: Axes, workers: int) -> tuple[float, Load]:
        volume, chunk_shape = Volume(shape, settings.on_gpu), (1, *shape[1:])
        place = mgreduce.distribute if workers > 1 else da.Array.persist
        with resident(client, volume, chunk_shape, place) as array:
            seconds = _time(client, partial(mgreduce.sum, array, axes), _ROUNDS).seconds
        load = load_of(shape, chunk_shape, axes, workers)
        return max(seconds - model.seconds(load, settings.devices(workers)), _LEAST_SECONDS), load

    small, large = ((isqrt(plane),) * 2 for plane in (_SMALL_PLANE, _LARGE_PLANE))
    model = replace(model, latency_seconds=unexplained((1, 8, 8), None, 1)[0])
    if count > 1:
        seconds, _ = unexplained((count, 8, 8), None, count)
        model = replace(model, worker_seconds=seconds / (count - 1))
    seconds, load = unexplained((_MANY_CHUNKS, 8, 8), None, count)
    model = replace(model, chunk_seconds=seconds / load.chunks)
    seconds, load = unexplained((1, *large), (0,), 1)
    model = replace(model, link_bandwidth=load.bytes_to_client / seconds)
    if count > 1:
        seconds, _ = unexplained((count, *small), (0,), count)
        model = replace(model, peer_seconds=seconds / (count - 1))
        seconds, load = unexplained((count, *large), (0,), count)
        model = replace(model, peer_byte_seconds=seconds * count / load.bytes_between_workers)
    return model


def _time(client: Client, build: Callable[[], Any], rounds: int) -> Timing:
    timings, errors = time_in_turn(client, {"probe": Computation(build, rounds)})
    if errors:
        raise BenchmarkError(f"the cluster can't run a small computation ({errors['probe']})")
    return timings["probe"]


def _read_bandwidth(volume: Volume) -> float:
    summing = Call(partial(mgreduce.sum, volume[(slice(None),) * 3]), mgreduce.to_host)
    return volume.nbytes / warm_seconds(summing)
