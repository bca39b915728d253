"""The suites: which volumes each one times, and what it holds them to."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import NamedTuple

import dask.array as da
from distributed import Client

import mgreduce
from mgreduce._bench.cluster_timing import Computation, empty_tasks, time_in_turn
from mgreduce._bench.comparison import (
    Case,
    Comparison,
    compare,
    conclude,
    four_apart,
    speed_target,
    tabulate,
)
from mgreduce._bench.errors import one_line
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes
from mgreduce._bench.report import OURS, SuiteResult, Target
from mgreduce._bench.settings import DaskSettings
from mgreduce._bench.stored import compare_on_file, failed_on_file, temporary_file
from mgreduce._bench.table import describe_axes, gigabytes_per_second, milliseconds, print_list
from mgreduce._bench.volumes import Volume
from mgreduce._bench.workers import resident


class Grid(NamedTuple):
    """A volume, as the cubic chunks along each axis and their side."""

    counts: tuple[int, int, int]
    side: int


_512_IN_64, _2048_IN_64 = Grid((4, 4, 4), 128), Grid((4, 4, 4), 512)
_RESIDENT = (
    Grid((1, 1, 1), 512),
    Grid((2, 2, 2), 256),
    _512_IN_64,
    _2048_IN_64,
    Grid((8, 8, 8), 256),
)
_GROWTH = (_512_IN_64, Grid((10, 8, 8), 128), Grid((16, 16, 16), 128))
_FILE_SIDE = 1024
_SUM_AXES: tuple[Axes, ...] = (None, (1,))

_NOISE = 1.15
_MIN_SPEED_UPS = {(1, 8): 1 / _NOISE, (64,): 3.5, (512,): 10.0}
_GROWTH_JUDGED = (64, 640)
_MIN_FILE_BANDWIDTH = 15e9
_MIN_FILE_SPEED_UP = 2.0
_MIN_STATS_SPEED_UP = {"gpu": 8.0, "cpu": 1.0}

_Measure = Callable[[Client, Case, Volume, da.Array, int], Comparison]


def run_resident_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = "Sums of resident chunks"
    done = tabulate(title, _on_grids(client, settings, _RESIDENT, _SUM_AXES, _compare_sums))
    result = conclude(title, done, resident_targets(done) if settings.on_gpu else [])

    empty = {"empty_task": Computation(partial(empty_tasks, 1), settings.repeats)}
    timings, errors = time_in_turn(client, empty)
    print_list(f"An empty task takes {milliseconds(each.seconds)} ms." for each in timings.values())
    return replace(
        result,
        summary={name: asdict(timing) for name, timing in timings.items()},
        failures=[*result.failures, *(f"an empty task: {error}" for error in errors.values())],
    )


def run_growth_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = "More chunks of one size"
    done = tabulate(title, _on_grids(client, settings, _GROWTH, _SUM_AXES, _compare_sums))
    return conclude(title, done, growth_targets(done))


def run_stats_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = f"{', '.join(FOUR_STATISTICS)} of resident chunks"
    grids = (_512_IN_64, _2048_IN_64)
    done = tabulate(title, _on_grids(client, settings, grids, [None], _compare_statistics))
    targets = speed_target("Four statistics", done, _MIN_STATS_SPEED_UP[settings.workers])
    return conclude(title, done, targets)


def run_file_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = "The sum of a cached file"
    [done] = tabulate(title, _on_file(client, settings))
    return conclude(title, [done], file_targets(done) if settings.on_gpu else [])


def resident_targets(comparisons: Sequence[Comparison]) -> list[Target]:
    return [
        target
        for counts, minimum in _MIN_SPEED_UPS.items()
        for target in speed_target(
            f"{' or '.join(map(str, counts))} chunks",
            (each for each in comparisons if each.case.chunks in counts),
            minimum,
        )
    ]


def growth_targets(comparisons: Sequence[Comparison]) -> list[Target]:
    few, many = _GROWTH_JUDGED
    seconds = {
        (each.case.chunks, each.case.axes): each.timings[OURS].seconds
        for each in comparisons
        if OURS in each.timings
    }
    targets = []
    for axes in _SUM_AXES:
        if (few, axes) in seconds and (many, axes) in seconds:
            growth = seconds[many, axes] / seconds[few, axes]
            goal = f"{few} to {many} chunks, {describe_axes(axes)}: time grows no faster than data"
            targets.append(Target(goal, f"{growth:.2f} times", growth <= many / few))
    return targets


def file_targets(comparison: Comparison) -> list[Target]:
    bandwidth = comparison.bandwidths.get(OURS, 0.0)
    goal = f"At least {_MIN_FILE_BANDWIDTH / 1e9:.0f} GB/s"
    return [
        Target(goal, f"{gigabytes_per_second(bandwidth)} GB/s", bandwidth >= _MIN_FILE_BANDWIDTH),
        *speed_target("A cached file", [comparison], _MIN_FILE_SPEED_UP),
    ]


def _on_grids(
    client: Client,
    settings: DaskSettings,
    grids: Iterable[Grid],
    axes_sets: Sequence[Axes],
    measure: _Measure,
) -> Iterator[Comparison]:
    for counts, full_side in grids:
        chunks, side = math.prod(counts), max(1, full_side // settings.shrink)
        if chunks > (settings.max_chunks or chunks):
            continue
        volume = Volume(tuple(count * side for count in counts), settings.on_gpu)
        name = f"{volume} in {chunks:,}"
        waiting = [
            Case(f"{name}, {describe_axes(axes)}", volume.shape, volume.nbytes, chunks, axes)
            for axes in axes_sets
        ]
        try:
            with resident(client, volume, (side,) * 3) as array:
                while waiting:
                    yield measure(client, waiting[0], volume, array, settings.repeats)
                    del waiting[0]
        except Exception as error:
            if not waiting:
                raise
            yield from (Comparison(case, errors={OURS: one_line(error)}) for case in waiting)


def _compare_sums(
    client: Client, case: Case, volume: Volume, array: da.Array, repeats: int
) -> Comparison:
    ours, theirs = partial(mgreduce.sum, array, case.axes), partial(array.sum, case.axes)
    peer_repeats = _affordable_repeats(array.npartitions, case.axes, repeats)
    return compare(client, case, ours, theirs, volume.exact_sum(case.axes), repeats, peer_repeats)


def _compare_statistics(
    client: Client, case: Case, volume: Volume, array: da.Array, repeats: int
) -> Comparison:
    ours, theirs = partial(mgreduce.stats, array, FOUR_STATISTICS), partial(four_apart, array)
    peer_repeats = _affordable_repeats(array.npartitions, case.axes, repeats)
    return compare(client, case, ours, theirs, volume.exact_statistics(), repeats, peer_repeats)


def _affordable_repeats(chunks: int, axes: Axes, repeats: int) -> int:
    """dask.array takes 2 to 3 ms a chunk, and no target needs its time beyond 512 chunks."""
    if chunks < 64:
        return repeats
    if chunks <= 512:
        return 3
    return 1 if chunks <= 640 or axes is None else 0


def _on_file(client: Client, settings: DaskSettings) -> Iterator[Comparison]:
    volume = Volume((max(1, _FILE_SIDE // settings.shrink),) * 3)
    sums, exact = (mgreduce.sum, da.sum), volume.exact_sum(None)
    try:
        with temporary_file("npy", volume) as path:
            yield compare_on_file(
                client, "npy", path, volume, sums, exact, settings.repeats, settings.on_gpu
            )
    except Exception as error:
        yield failed_on_file("npy", volume, error)
