"""Times the sums on a cluster of one size."""

import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from distributed import Client

import mgreduce
from mgreduce._bench.cluster_timing import Computation, time_in_turn
from mgreduce._bench.oracle import Axes
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.scaling.points import Point, name_point
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.volumes import Volume, cube_side
from mgreduce._bench.workers import Work, resident

_AXES: tuple[Axes, ...] = (None, (1,))
_CHUNKS_PER_SIDE = 4


class Failure(NamedTuple):
    suite: str
    message: str


def measure_suite(
    client: Client, settings: ScalingSettings, suite: str, count: int, model: CostModel
) -> Iterator[Point | Failure]:
    side = cube_side(settings.size, _CHUNKS_PER_SIDE)
    volume = Volume((side * count if suite == "weak" else side, side, side), settings.on_gpu)
    devices = {"gpu": count, "shared": 1, "cpu": min(count, os.cpu_count() or 1)}[settings.workers]
    chunk_shape = (side // _CHUNKS_PER_SIDE,) * 3
    with resident(client, volume, chunk_shape, mgreduce.distribute) as array:
        for axes in _AXES:
            name = name_point(suite, axes, count)
            summing = partial(mgreduce.sum, array, axes)
            computation = Computation(summing, settings.repeats, volume.exact_sum(axes))
            timings, errors = time_in_turn(client, {name: computation})
            if errors:
                yield Failure(suite, f"{name}: {errors[name]}")
                continue
            timing = timings[name]
            work = Work(timing.tasks, timing.bytes_sent)
            expected = model.seconds(work, array.npartitions, volume.nbytes, devices)
            samples = tuple(timing.samples)
            yield Point(
                suite,
                axes,
                count,
                volume.nbytes,
                array.npartitions,
                work,
                timing.seconds,
                expected,
                samples,
            )
