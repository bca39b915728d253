"""Times the sums on a cluster of one size."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import dask
from distributed import Client

import mgreduce
from mgreduce._bench.cluster_timing import Computation, time_in_turn
from mgreduce._bench.comparison import affordable_repeats
from mgreduce._bench.oracle import PEER_TOLERANCE
from mgreduce._bench.scaling.model import CostModel, load_of
from mgreduce._bench.scaling.points import AXES, Point, geometry, name_point
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.volumes import Volume
from mgreduce._bench.workers import Work, resident


class Failure(NamedTuple):
    suite: str
    message: str


def measure_suite(
    client: Client, settings: ScalingSettings, suite: str, count: int, model: CostModel
) -> Iterator[Point | Failure]:
    shape, chunk_shape = geometry(settings, suite, count)
    volume, ours, theirs = Volume(shape, settings.on_gpu), {}, {}
    names = {name_point(suite, axes, count): axes for axes in AXES}
    with resident(client, volume, chunk_shape, mgreduce.distribute) as array:
        for name, axes in names.items():
            exact = volume.exact_sum(axes)
            repeats = affordable_repeats(array.npartitions, axes, settings.repeats)
            ours[name] = Computation(partial(mgreduce.sum, array, axes), settings.repeats, exact)
            summing = partial(array.sum, axes)
            theirs[name] = Computation(summing, repeats, exact, PEER_TOLERANCE, dask.compute)
        timings, errors = time_in_turn(client, ours)
        # Afterwards, since the scheduler may move chunks for dask.array's tasks.
        peer_timings, _ = time_in_turn(client, theirs)
    yield from (Failure(suite, f"{name}: {error}") for name, error in errors.items())
    for name, timing in timings.items():
        load = load_of(shape, chunk_shape, names[name], count)._replace(tasks=timing.tasks)
        yield Point(
            suite,
            names[name],
            count,
            volume.nbytes,
            load.chunks,
            Work(timing.tasks, timing.bytes_sent),
            timing.seconds,
            model.seconds(load, settings.devices(count)),
            tuple(timing.samples),
            peer_timings[name].seconds if name in peer_timings else None,
        )
