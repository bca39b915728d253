"""The suites: which volumes each one times, and what it holds them to."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import dask.array as da
from distributed import Client

import mgreduce
from mgreduce._bench.cluster_timing import Computation, empty_tasks, time_in_turn
from mgreduce._bench.comparison import (
    Case,
    Comparison,
    affordable_repeats,
    compare,
    conclude,
    four_apart,
    speed_target,
    tabulate,
)
from mgreduce._bench.errors import one_line
from mgreduce._bench.kernels.floor import read_bandwidth
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes
from mgreduce._bench.report import OUR_GRAPH, OURS, SuiteResult, Target
from mgreduce._bench.settings import DaskSettings
from mgreduce._bench.stored import compare_on_file, failed_on_file, temporary_file
from mgreduce._bench.table import (
    describe_axes,
    gigabytes_per_second,
    milliseconds,
    percent,
    print_list,
)
from mgreduce._bench.volumes import Volume, cube_side
from mgreduce._bench.workers import resident


class Bars(NamedTuple):
    """For a sum over all axes, a sum over axis 1, and four statistics. None is no bar."""

    whole: float | None = None
    along: float | None = None
    four: float | None = None


class Grid(NamedTuple):
    """A volume, as the cubic chunks along each axis and their side, and what it is held to."""

    counts: tuple[int, int, int]
    side: int
    speed_ups: Bars = Bars()  # Over dask.array, on a GPU.
    shares: Bars = Bars()  # Of the floor's speed.
    graph_speed_ups: Bars = Bars()
    cpu_speed_ups: Bars = Bars()


class Row(NamedTuple):
    statistic: str  # "sum", "median", or "stats" for four.
    axes: Axes = None
    with_peer: bool = True


_LEVEL = 1 / 1.15  # Within the noise.
_512_IN_1 = Grid((1, 1, 1), 512, Bars(4, 4, 8), graph_speed_ups=Bars(_LEVEL, _LEVEL))
_512_IN_64 = Grid((4, 4, 4), 128, Bars(30, 25, 100), Bars(), Bars(3.5, 3.5, 8), Bars(four=1))
_2048_IN_64 = Grid((4, 4, 4), 512, Bars(), Bars(0.7, 0.35, 0.6), Bars(3.5, 3.5, 8), Bars(four=1))
_RESIDENT = (
    _512_IN_1,
    Grid((2, 2, 2), 256, graph_speed_ups=Bars(_LEVEL, _LEVEL)),
    Grid((4, 4, 4), 32, cpu_speed_ups=Bars(15, 15)),
    _512_IN_64,
    _2048_IN_64,
    Grid((8, 8, 8), 256, shares=Bars(0.7, 0.35), graph_speed_ups=Bars(10, 10)),
)
_STATS = (_512_IN_1, _512_IN_64, _2048_IN_64)
_GROWTH = (
    Grid((4, 4, 4), 128),
    Grid((10, 8, 8), 128),
    Grid((4, 4, 4), 512),
    Grid((16, 16, 16), 128),
)
_FILE_SIDE = 1024
_SUMS = {"whole": Row("sum"), "along": Row("sum", (1,))}
_MEDIANS = {
    # dask.array has no median over all axes.
    Grid((8, 8, 8), 256): [Row("sum", with_peer=False), Row("median", with_peer=False)],
    Grid((4, 4, 4), 128): [Row("median", (0,)), Row("median", (2,))],
}

_GROWTH_JUDGED = (64, 640)
_MOST_SECONDS_FOR_CHUNKS = 3e-3  # What 4,096 chunks may add to 64 of the same total size.
_MIN_FILE_BANDWIDTH = 15e9
_MIN_FILE_SPEED_UP = 2.0
_MOST_SUMS_A_MEDIAN = 5
_MIN_MEDIAN_SPEED_UP = 5
_FLOOR_BUFFER_BYTES = 1 << 30


def run_resident_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    result = _run_grids(client, settings, "Sums of resident chunks", _RESIDENT, _SUMS)

    empty = {"empty_task": Computation(partial(empty_tasks, 1), settings.repeats)}
    timings, errors = time_in_turn(client, empty)
    print_list(f"An empty task takes {milliseconds(each.seconds)} ms." for each in timings.values())
    return replace(
        result,
        summary={name: asdict(timing) for name, timing in timings.items()},
        failures=[*result.failures, *(f"an empty task: {error}" for error in errors.values())],
    )


def run_growth_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    return _run_grids(client, settings, "More chunks", _GROWTH, _SUMS, growth_targets)


def run_stats_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = f"{', '.join(FOUR_STATISTICS)} of resident chunks"
    return _run_grids(client, settings, title, _STATS, {"four": Row("stats")})


def run_quantiles_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = "Medians of resident chunks"
    bandwidth = client.submit(_read_bandwidth).result() if settings.on_gpu else None
    comparisons = (
        comparison
        for grid, rows in _MEDIANS.items()
        if math.prod(grid.counts) <= (settings.max_chunks or math.inf)
        for comparison in _on_grid(client, settings, grid, rows, bandwidth)
    )
    done = tabulate(title, comparisons)
    return conclude(title, done, median_targets(done) if settings.on_gpu else [])


def run_file_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    title = "The sum of a cached file"
    [done] = tabulate(title, _on_file(client, settings))
    return conclude(title, [done], file_targets(done) if settings.on_gpu else [])


def grid_targets(grid: Grid, kind: str, comparison: Comparison, on_gpu: bool) -> list[Target]:
    name, targets = comparison.case.name, []
    if bar := getattr(grid.speed_ups if on_gpu else grid.cpu_speed_ups, kind):
        targets += speed_target(name, [comparison], bar)
    if on_gpu and (bar := getattr(grid.shares, kind)):
        share = comparison.share or 0
        targets.append(
            Target(f"{name}: {bar:.0%} of the floor's speed", percent(share), share >= bar)
        )
    if on_gpu and (bar := getattr(grid.graph_speed_ups, kind)):
        targets += speed_target(f"{name}, by the graph", [comparison], bar, OUR_GRAPH)
    return targets


def growth_targets(comparisons: Sequence[Comparison], on_gpu: bool) -> list[Target]:
    timed = [
        (each.case, each.timings[OURS].seconds) for each in comparisons if OURS in each.timings
    ]
    targets = []
    for (few, less), (many, more) in permutations(timed, 2):
        if few.axes != many.axes:
            continue
        span, growth = f"{few.chunks} to {many.chunks:,} chunks", many.nbytes / few.nbytes
        if (few.chunks, many.chunks) == _GROWTH_JUDGED and growth > 1:
            goal = f"{span}, {describe_axes(few.axes)}: time grows no faster than data"
            targets.append(Target(goal, f"{more / less:.2f} times", more / less <= growth))
        elif on_gpu and growth == 1 and few.chunks == _GROWTH_JUDGED[0]:
            most = _MOST_SECONDS_FOR_CHUNKS
            goal = (
                f"{span} of one volume, {describe_axes(few.axes)}: at most {most * 1e3:g} ms more"
            )
            targets.append(Target(goal, f"{milliseconds(more - less)} ms", more - less <= most))
    return targets


def median_targets(comparisons: Sequence[Comparison]) -> list[Target]:
    """Of those over all axes, the sum comes first."""
    targets = []
    if whole := [each for each in comparisons if each.case.axes is None]:
        total, median = (each.timings.get(OURS) for each in whole)
        ratio = median.seconds / total.seconds if total and median else None
        goal = f"{whole[1].case.name}: at most {_MOST_SUMS_A_MEDIAN} times as long as the sum"
        measured = f"{ratio:.2f} times" if ratio else "not measured"
        targets.append(Target(goal, measured, (ratio or math.inf) <= _MOST_SUMS_A_MEDIAN))
    for each in comparisons:
        if each.case.axes is not None:
            targets += speed_target(each.case.name, [each], _MIN_MEDIAN_SPEED_UP)
    return targets


def file_targets(comparison: Comparison) -> list[Target]:
    bandwidth = comparison.bandwidths.get(OURS, 0.0)
    goal = f"At least {_MIN_FILE_BANDWIDTH / 1e9:.0f} GB/s"
    return [
        Target(goal, f"{gigabytes_per_second(bandwidth)} GB/s", bandwidth >= _MIN_FILE_BANDWIDTH),
        *speed_target("A cached file", [comparison], _MIN_FILE_SPEED_UP),
    ]


def _run_grids(
    client: Client,
    settings: DaskSettings,
    title: str,
    grids: Iterable[Grid],
    kinds: dict[str, Row],
    joint_targets: Callable[[Sequence[Comparison], bool], list[Target]] | None = None,
) -> SuiteResult:
    bandwidth = client.submit(_read_bandwidth).result() if settings.on_gpu else None
    targets = []

    def comparisons() -> Iterator[Comparison]:
        for grid in grids:
            if math.prod(grid.counts) <= (settings.max_chunks or math.inf):
                own = _on_grid(client, settings, grid, kinds.values(), bandwidth)
                for kind, comparison in zip(kinds, own, strict=True):
                    targets.extend(grid_targets(grid, kind, comparison, settings.on_gpu))
                    yield comparison

    done = tabulate(title, comparisons())
    return conclude(title, done, joint_targets(done, settings.on_gpu) if joint_targets else targets)


def _read_bandwidth() -> float:
    # Not zeros, which a GPU may read faster than real data.
    return read_bandwidth(
        Volume((cube_side(_FLOOR_BUFFER_BYTES, 4),) * 3, True)[(slice(None),) * 3]
    )


def _on_grid(
    client: Client,
    settings: DaskSettings,
    grid: Grid,
    rows: Iterable[Row],
    bandwidth: float | None,
) -> Iterator[Comparison]:
    chunks, side = math.prod(grid.counts), max(1, grid.side // settings.shrink)
    volume = Volume(tuple(count * side for count in grid.counts), settings.on_gpu)
    floor = bandwidth and volume.nbytes / bandwidth
    waiting = {
        row: Case(
            "median of " * (row.statistic == "median")
            + f"{volume} in {chunks:,}, {describe_axes(row.axes)}",
            volume.shape,
            volume.nbytes,
            chunks,
            row.axes,
            floor,
        )
        for row in rows
    }
    try:
        with resident(client, volume, (side,) * 3) as array:
            for row, case in list(waiting.items()):
                yield _compare(client, case, volume, array, row, settings.repeats)
                del waiting[row]
    except Exception as error:
        if not waiting:
            raise
        yield from (Comparison(case, errors={OURS: one_line(error)}) for case in waiting.values())


def _compare(
    client: Client, case: Case, volume: Volume, array: da.Array, row: Row, repeats: int
) -> Comparison:
    exact: Any
    if row.statistic == "stats":
        ours, theirs = partial(mgreduce.stats, array, FOUR_STATISTICS), partial(four_apart, array)
        exact = volume.exact_statistics()
    else:
        ours, theirs = (
            partial(getattr(own, row.statistic), array, row.axes) for own in (mgreduce, da)
        )
        exact = (volume.exact_sum if row.statistic == "sum" else volume.exact_median)(row.axes)
    peer_repeats = affordable_repeats(array.npartitions, case.axes, repeats) * row.with_peer
    return compare(client, case, ours, theirs, exact, repeats, peer_repeats, both_routes=True)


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
