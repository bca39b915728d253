"""`mgreduce bench dask`: lazy calls beside dask.array, on the same cluster and chunks."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench import groups
from mgreduce._bench.clusters import run_suites
from mgreduce._bench.comparison import (
    Bench,
    Comparison,
    Computation,
    affordable_repeats,
    empty_tasks,
    ratio,
    reduce_by,
    time_in_turn,
)
from mgreduce._bench.files import compare_on_file
from mgreduce._bench.groups import FLOX, GROUPED, Grouped
from mgreduce._bench.kernels.floor import read_bandwidth
from mgreduce._bench.machine import array_module
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes
from mgreduce._bench.pipelines import chains_suite, pipelines_suite
from mgreduce._bench.report import OUR_GRAPH, Report
from mgreduce._bench.table import describe_axes, number, percent, print_list
from mgreduce._bench.volumes import Volume, cube_side
from mgreduce._bench.workers import resident


class Grid(NamedTuple):
    counts: tuple[int, int, int]  # A volume's chunks along each axis.
    side: int  # The chunks are cubes.


class Row(NamedTuple):
    """A reduction of resident chunks, and the bars that it is held to. None is no bar."""

    statistic: str = "sum"
    axes: Axes = None
    direct: float | None = None  # Times dask.array's speed, on a GPU.
    graph: float | None = None  # The same, by the graph.
    share: float | None = None  # Of the floor's speed.
    cpu: float | None = None  # Times dask.array's speed, on the CPU.
    with_peer: bool = True


def _sums(**bars: Any) -> list[Row]:
    """Sums over all axes and over axis 1. Each keyword gives a bar for the one and the other."""
    return [
        Row(axes=axes, **{name: pair[index] for name, pair in bars.items()})
        for index, axes in enumerate([None, (1,)])
    ]


_LEVEL = 1 / 1.15  # As fast as dask.array, within the noise.
_512_IN_1, _512_IN_64 = Grid((1, 1, 1), 512), Grid((4, 4, 4), 128)
_2048_IN_64, _2048_IN_512 = Grid((4, 4, 4), 512), Grid((8, 8, 8), 256)
RESIDENT = {
    _512_IN_1: _sums(direct=(4, 4), graph=(_LEVEL, _LEVEL)),
    Grid((2, 2, 2), 256): _sums(graph=(_LEVEL, _LEVEL)),
    Grid((4, 4, 4), 32): _sums(cpu=(15, 15)),
    _512_IN_64: _sums(direct=(30, 25), graph=(3.5, 3.5)),
    _2048_IN_64: _sums(share=(0.7, 0.35), graph=(3.5, 3.5)),
    _2048_IN_512: _sums(share=(0.7, 0.35), graph=(10, 10)),
}
GROWTH = dict.fromkeys(
    [_512_IN_64, Grid((10, 8, 8), 128), _2048_IN_64, Grid((16, 16, 16), 128)], _sums()
)
STATS = {
    _512_IN_1: [Row("stats", direct=8)],
    _512_IN_64: [Row("stats", direct=100, graph=8, cpu=1)],
    _2048_IN_64: [Row("stats", share=0.6, graph=8, cpu=1)],
}
MEDIANS = {
    # dask.array has no median over all axes.
    _2048_IN_512: [Row("sum", with_peer=False), Row("median", with_peer=False)],
    _512_IN_64: [Row("median", (0,), direct=5), Row("median", (2,), direct=5)],
}
GROUPS = {"histogram (256 bins)": Grouped(partial(groups.even_bins, 0, 2**24), ("count",))} | {
    name: GROUPED[name]
    for name in ("sum (1,000 at random)", "sum (cubes of 16³)", "mean (months by month)")
}

_FEW_CHUNKS, _MORE_CHUNKS = 64, 640
_MOST_MS_FOR_CHUNKS = 3  # What 4,096 chunks may add to 64 of the same total size.
_MOST_SUMS_A_MEDIAN = 5
_FILE_SIDE, _FILE_GB_A_SECOND, _FILE_SPEED_UP = 1024, 15, 2
_GROUPS_SPEED_UP = 10
_LEAST_GROUPS_SIDE = 3  # Smaller chunks would leave a month empty.
_FLOOR_BUFFER_BYTES = 1 << 30


def run(report: Report) -> None:
    run_suites(report, SUITES, report.settings.suites)


def _compare_grids(bench: Bench, title: str, grids: dict[Grid, list[Row]]) -> list[Comparison]:
    settings, done = bench.settings, []
    bandwidth = bench.client.submit(_read_bandwidth).result() if settings.on_gpu else None
    bench.begin(title)
    for grid, rows in grids.items():
        if (chunks := math.prod(grid.counts)) > (settings.max_chunks or math.inf):
            continue
        side = max(1, grid.side // settings.shrink)
        volume = Volume(tuple(count * side for count in grid.counts), settings.on_gpu)
        array, floor = None, ratio(volume.nbytes, bandwidth)
        with ExitStack() as stack:
            for row in rows:
                name = f"{volume} in {chunks:,}, {describe_axes(row.axes)}"
                name = "median of " * (row.statistic == "median") + name
                case = Comparison(name, volume.shape, volume.nbytes, chunks, row.axes, floor)
                with bench.reporting(case):
                    if array is None:  # A volume that doesn't fit fails each of its cases.
                        array = stack.enter_context(resident(bench.client, volume, (side,) * 3))
                    build = partial(reduce_by, statistic=row.statistic, array=array, axes=row.axes)
                    repeats = affordable_repeats(chunks, row.axes, settings.repeats) * row.with_peer
                    bench.compare(case, build, volume.exact(row.statistic, row.axes), repeats)
                _judge_row(bench, case, row)
                done.append(case)
    return done


def _judge_row(bench: Bench, case: Comparison, row: Row) -> None:
    bench.judge(case, row.direct if bench.settings.on_gpu else row.cpu)
    if bench.settings.on_gpu:
        if row.share:
            goal = f"{case.name}: {row.share:.0%} of the floor's speed"
            bench.sheet.judge(goal, ratio(case.floor_seconds, case.seconds()), percent, row.share)
        bench.judge(case, row.graph, OUR_GRAPH)


def _read_bandwidth() -> float:
    # The buffer holds no zeros, which a GPU may read faster than real data.
    return read_bandwidth(Volume((cube_side(_FLOOR_BUFFER_BYTES, 4),) * 3, True).whole())


def _resident_suite(bench: Bench) -> None:
    _compare_grids(bench, "Sums of resident chunks", RESIDENT)
    empty = {"an empty task": Computation(partial(empty_tasks, 1), bench.settings.repeats)}
    for timing in time_in_turn(bench.client, empty, bench.sheet.failures).values():
        bench.sheet.summary["empty_task"] = asdict(timing)
        print_list([f"An empty task takes {number(timing.seconds, 1e-3)} ms."])


def _growth_suite(bench: Bench) -> None:
    for few, many in permutations(_compare_grids(bench, "More chunks", GROWTH), 2):
        less, more, growth = few.seconds(), many.seconds(), many.nbytes / few.nbytes
        if few.axes != many.axes or few.chunks != _FEW_CHUNKS or not (less and more):
            continue
        span, axes = f"{few.chunks} to {many.chunks:,} chunks", describe_axes(few.axes)
        if many.chunks == _MORE_CHUNKS and growth > 1:
            goal = f"{span}, {axes}: time grows no faster than data"
            bench.sheet.judge(goal, more / less, most=growth)
        elif bench.settings.on_gpu and growth == 1:
            goal = f"{span} of one volume, {axes}: at most {_MOST_MS_FOR_CHUNKS} ms more"
            added = (more - less) * 1e3
            bench.sheet.judge(goal, added, "{:,.1f} ms".format, most=_MOST_MS_FOR_CHUNKS)


def _stats_suite(bench: Bench) -> None:
    _compare_grids(bench, f"{', '.join(FOUR_STATISTICS)} of resident chunks", STATS)


def _quantiles_suite(bench: Bench) -> None:
    done = _compare_grids(bench, "Medians of resident chunks", MEDIANS)
    if bench.settings.on_gpu and (whole := [case for case in done if case.axes is None]):
        total, median = whole
        goal = f"{median.name}: at most {_MOST_SUMS_A_MEDIAN} times as long as the sum"
        bench.sheet.judge(goal, ratio(median.seconds(), total.seconds()), most=_MOST_SUMS_A_MEDIAN)


def _file_suite(bench: Bench) -> None:
    bench.begin("The sum of a cached file")
    volume = Volume((max(1, _FILE_SIDE // bench.settings.shrink),) * 3)
    case = compare_on_file(bench, "npy", volume, "sum")
    if bench.settings.on_gpu:
        goal, speed = f"At least {_FILE_GB_A_SECOND} GB/s", ratio(case.nbytes / 1e9, case.seconds())
        bench.sheet.judge(goal, speed, "{:,.2f} GB/s".format, _FILE_GB_A_SECOND)
        bench.judge(case, _FILE_SPEED_UP, name="A cached file")


def _groups_suite(bench: Bench) -> None:
    side = max(_LEAST_GROUPS_SIDE, _512_IN_64.side // bench.settings.shrink)
    volume = Volume(tuple(count * side for count in _512_IN_64.counts), bench.settings.on_gpu)
    placed = resident(bench.client, volume, (side,) * 3, mgreduce.distribute)
    with placed as values, ExitStack() as stack:
        title = f"Groups of {len(values)}³ in {values.npartitions} resident chunks"
        bench.begin(title, "the peer")
        for name, row in GROUPS.items():
            case = Comparison(name, volume.shape, volume.nbytes, values.npartitions, row.axes)
            with bench.reporting(case):
                _compare_groups(bench, case, row, values, partial(bench.hold, stack))
            bench.judge(case, _GROUPS_SPEED_UP if bench.settings.on_gpu else None)


def _compare_groups(
    bench: Bench, case: Comparison, row: Grouped, values: da.Array, hold: Callable[..., Any]
) -> None:
    [name], keywords, on_gpu = row.names, row.groups(case.shape, np), bench.settings.on_gpu
    if "by" in keywords and row.axes is None:
        labels = dask.delayed(_labels)(row.groups, case.shape, on_gpu)
        meta = array_module(on_gpu).empty((0, 0, 0), np.int32)
        views = da.from_delayed(labels, case.shape, meta=meta).rechunk(values.chunks)
        keywords["by"] = hold(views.map_blocks(lambda view: view.copy(), meta=meta))
    exact = dask.delayed(groups.expected_on_host)(name, values, keywords).compute()

    def compare(remark: str, theirs: Any, peer_repeats: int) -> None:
        def build(library: Any) -> Any:
            return theirs() if library is da else groups.ours(row.names, values, keywords)[name]

        case.remark = remark
        bench.compare(case, build, exact, peer_repeats)

    if "bins" in keywords:
        return compare("beside dask.array", lambda: da.histogram(values, **keywords)[0], 3)
    case.peer = FLOX
    for place in ["GPU", "host"] if on_gpu else ["host"]:
        theirs, by = values, keywords["by"]
        if on_gpu and place == "host":
            theirs, by = hold(theirs, "cpu"), hold(by, "cpu")
        # The engines are tried on one chunk, since the slowest take many seconds on them all.
        first = tuple(slice(length) for length in theirs.chunksize)
        sample = keywords | {"by": by[first[: by.ndim]]}
        engine, errors = dask.delayed(groups.try_flox)(name, theirs[first], sample).compute()
        for failed, reason in errors.items():
            case.skipped[f"{FLOX}, engine {failed}, {place} chunks"] = reason
        if engine:
            by_flox = partial(groups.by_flox, name, theirs, keywords | {"by": by}, engine)
            remark = f"beside {FLOX}, engine {engine}, on {place} chunks"
            compare(remark, by_flox, 3 if place == "GPU" else 1)
            if FLOX in case.timings or place == "host":
                return None
            case.skipped[f"{FLOX}, engine {engine}, {place} chunks"] = case.errors[FLOX]
    return compare(f"{FLOX} can't run. {next(iter(errors.values()))}", None, 0)


def _labels(make: Callable[..., Any], shape: tuple[int, ...], on_gpu: bool) -> Any:
    return make(shape, array_module(on_gpu))["by"]


SUITES = {
    "resident": _resident_suite,
    "growth": _growth_suite,
    "file": _file_suite,
    "stats": _stats_suite,
    "pipelines": pipelines_suite,
    "chains": chains_suite,
    "groups": _groups_suite,
    "quantiles": _quantiles_suite,
}
