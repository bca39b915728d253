"""`mgreduce bench dask`: lazy calls beside dask.array, on the same cluster and chunks."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from itertools import permutations
from types import SimpleNamespace
from typing import Any, NamedTuple
from warnings import catch_warnings

import dask
import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench import comparison, operations, unchanged
from mgreduce._bench.clusters import resident
from mgreduce._bench.comparison import Bars, Bench, Comparison, Computation, reduce_by
from mgreduce._bench.files import compare_on_file
from mgreduce._bench.kernels.suites import read_bandwidth
from mgreduce._bench.machine import array_module, device_name, module_of
from mgreduce._bench.operations import FLOX, GROUPED, ByGroup, reduce_groups
from mgreduce._bench.oracle import ONE_ULP, Axes
from mgreduce._bench.report import (
    DASK_ARRAY,
    OUR_LOOP,
    Settings,
    Sheet,
    describe_axes,
    print_list,
    ratio,
)
from mgreduce._bench.volumes import DTYPE, Volume, cube_side

_CHUNK_SIDE, _CHUNKS_A_SIDE, _MONTHS = 128, 4, 12
_SCALE = 2.0**-24  # Brings a volume's values below 1.
_TOLERANCE = 4 * ONE_ULP  # In a chain, each level and each step rounds once.
LEVELS = "levels"  # The rival of a chain: one call for each of its levels of reductions.


class ChunkGrid(NamedTuple):
    counts: tuple[int, int, int]  # A volume's chunks along each axis.
    side: int  # The chunks are cubes.


class Row(NamedTuple):
    """A reduction of resident chunks."""

    statistic: str = "sum"
    axes: Axes = None
    bars: Bars = Bars()
    with_peer: bool = True


def _sums(whole: Bars, along: Bars | None = None) -> list[Row]:
    """Sums over all axes and over axis 1. The second has the same bars, unless they are given."""
    return [Row(bars=whole), Row(axes=(1,), bars=along or whole)]


_AS_FAST = 1 / 1.15  # As fast as dask.array, within the noise.
_512_IN_1, _512_IN_64 = ChunkGrid((1, 1, 1), 512), ChunkGrid((4, 4, 4), 128)
_2048_IN_64, _2048_IN_512 = ChunkGrid((4, 4, 4), 512), ChunkGrid((8, 8, 8), 256)
_WHOLE, _ALONG = Bars(share=0.8, looped_share=0.88), Bars(share=0.55, looped_share=0.6)
RESIDENT = {
    _512_IN_1: _sums(Bars(8, _AS_FAST, looped=16), Bars(6, _AS_FAST, looped=12)),
    ChunkGrid((2, 2, 2), 256): _sums(Bars(graph=_AS_FAST)),
    ChunkGrid((4, 4, 4), 32): _sums(Bars(cpu=15)),
    _512_IN_64: _sums(Bars(55, 3.5, looped=110), Bars(45, 3.5, looped=90)),
    _2048_IN_64: _sums(_WHOLE._replace(graph=3.5), _ALONG._replace(graph=3.5)),
    _2048_IN_512: _sums(_WHOLE._replace(graph=10), _ALONG._replace(graph=10)),
}
GROWTH = dict.fromkeys(
    [_512_IN_64, ChunkGrid((10, 8, 8), 128), _2048_IN_64, ChunkGrid((16, 16, 16), 128)],
    _sums(Bars()),
)
STATS = {
    _512_IN_1: [Row("stats", bars=Bars(direct=16, looped=32))],
    _512_IN_64: [Row("stats", bars=Bars(direct=180, graph=8, cpu=1, looped=350))],
    _2048_IN_64: [Row("stats", bars=Bars(share=0.75, graph=8, cpu=1, looped_share=0.82))],
}
MEDIANS = {
    # dask.array has no median over all axes.
    _2048_IN_512: [Row("sum", with_peer=False), Row("median", with_peer=False)],
    _512_IN_64: [Row("median", (0,), Bars(direct=5)), Row("median", (2,), Bars(direct=5))],
}
GROUPS = {"histogram (256 bins)": ByGroup("even bins", (0, 2**24), ("count",))} | {
    name: GROUPED[name]
    for name in ("sum (1,000 at random)", "sum (cubes of 16³)", "mean (months by month)")
}

_FEW_CHUNKS, _MORE_CHUNKS = 64, 640
_FILE_SIDE, _CALLS_IN_A_LOOP = 1024, 15
_LEAST_GROUPS_SIDE = 3  # Smaller chunks would leave a month empty.
_FLOOR_BUFFER_BYTES = 1 << 30


def run(settings: Settings, sheets: dict[str, Sheet]) -> str:
    device = device_name(settings.on_gpu)
    if on_one_cluster := {name: SUITES[name] for name in sheets if name != "scripts"}:
        comparison.run_suites(settings, sheets, on_one_cluster)
    if "scripts" in sheets:  # It starts clusters of its own, and must have none beside them.
        unchanged.run(settings, sheets["scripts"])
    return device


def _compare_grids(title: str, grids: dict[ChunkGrid, list[Row]], bench: Bench) -> list[Comparison]:
    settings, done = bench.settings, []
    # The buffer holds no zeros, which a GPU may read faster than real data.
    buffer = Volume((cube_side(_FLOOR_BUFFER_BYTES, 4),) * 3, on_gpu=True)
    reading = dask.delayed(lambda: read_bandwidth(buffer[:, :, :]))()
    bandwidth = reading.compute() if settings.on_gpu else None
    bench.begin(title, [OUR_LOOP, DASK_ARRAY])
    for grid, rows in grids.items():
        if (chunks := math.prod(grid.counts)) > (settings.max_chunks or math.inf):
            continue
        side = max(1, grid.side // settings.shrink)
        volume = Volume(tuple(count * side for count in grid.counts), settings.on_gpu)
        array, floor = None, ratio(volume.nbytes, bandwidth)
        with ExitStack() as stack:
            for statistic, axes, bars, with_peer in rows:
                name = f"{volume} in {chunks:,}, {describe_axes(axes)}"
                name = "median of " * (statistic == "median") + name
                case = Comparison(name, volume.shape, volume.nbytes, chunks, axes, floor)
                with bench.reporting(case, bars):
                    if array is None:  # A volume that doesn't fit fails each of its cases.
                        array = stack.enter_context(resident(bench.client, volume, (side,) * 3))
                    build = partial(reduce_by, statistic=statistic, array=array, axes=axes)
                    repeats = comparison.affordable_repeats(chunks, axes, settings.repeats)
                    exact = volume.exact(statistic, axes)
                    once = Computation(partial(build, mgreduce), min(settings.repeats, 3), exact)
                    looped = {OUR_LOOP: once._replace(calls=_CALLS_IN_A_LOOP)}
                    bench.compare(case, build, exact, repeats * with_peer, True, ONE_ULP, **looped)
                done.append(case)
    return done


def _resident_suite(bench: Bench) -> None:
    _compare_grids("Sums of resident chunks", RESIDENT, bench)
    empty = Computation(partial(comparison.empty_tasks, 1), bench.settings.repeats)
    timings = comparison.time_in_turn(bench.client, {"an empty task": empty}, bench.sheet.failures)
    for timing in timings.values():
        bench.sheet.summary["empty_task"] = asdict(timing)
        print_list([f"An empty task takes {timing.seconds * 1e3:.1f} ms."])


def _growth_suite(bench: Bench) -> None:
    judge = partial(bench.sheet.judge, at_most=True)
    for few, many in permutations(_compare_grids("More chunks", GROWTH, bench), 2):
        less, more, growth = few.seconds(), many.seconds(), many.nbytes / few.nbytes
        if few.axes == many.axes and few.chunks == _FEW_CHUNKS and less and more:
            name = f"{few.chunks} to {many.chunks:,} chunks, {describe_axes(few.axes)}"
            if many.chunks == _MORE_CHUNKS and growth > 1:
                judge(name, more / less, growth, f"times as long, for {growth:g} times the data")
            elif bench.settings.on_gpu and growth == 1:
                judge(name, (more - less) * 1e3, 3, "ms more, for the same volume")


def _quantiles_suite(bench: Bench) -> None:
    done = _compare_grids("Medians of resident chunks", MEDIANS, bench)
    if bench.settings.on_gpu and (whole := [case for case in done if case.axes is None]):
        total, median = whole
        sums = ratio(median.seconds(), total.seconds())
        bench.sheet.judge(median.name, sums, 5, "times as long as the sum", at_most=True)


def _file_suite(bench: Bench) -> None:
    bench.begin("The sum of a cached file")
    volume = Volume((max(1, _FILE_SIDE // bench.settings.shrink),) * 3)
    compare_on_file(bench, "npy", volume, "sum", Bars(direct=2, gb_a_second=15))


def _groups_suite(bench: Bench) -> None:
    side = max(_LEAST_GROUPS_SIDE, _512_IN_64.side // bench.settings.shrink)
    volume = Volume(tuple(count * side for count in _512_IN_64.counts), bench.settings.on_gpu)
    with resident(bench.client, volume, (side,) * 3, mgreduce.distribute) as values:
        bench.begin(f"Groups of {len(values)}³ in {values.npartitions} resident chunks", ["peer"])
        for name, row in GROUPS.items():
            case = Comparison(name, volume.shape, volume.nbytes, values.npartitions, row.axes)
            with bench.reporting(case, Bars(direct=10)), ExitStack() as stack:
                _compare_groups(bench, stack, case, row, values)


def _compare_groups(
    bench: Bench, stack: ExitStack, case: Comparison, row: ByGroup, values: da.Array
) -> None:
    keywords_for = partial(operations.keywords_of, row.kind, row.size, case.shape)
    [name], keywords, on_gpu = row.names, keywords_for(np), bench.settings.on_gpu
    if "by" in keywords and row.axes is None:
        labels = dask.delayed(lambda: keywords_for(array_module(on_gpu))["by"])()
        meta = array_module(on_gpu).empty((0, 0, 0), np.int32)
        views = da.from_delayed(labels, case.shape, meta=meta).rechunk(values.chunks)
        keywords["by"] = bench.hold(stack, views.map_blocks(lambda view: view.copy(), meta=meta))
    wide = dask.delayed(operations.exact_groups)(row.names, values, keywords)[name]
    exact = dask.delayed(mgreduce.to_host)(wide).compute()

    def compare(remark: str, peer_call: Any, peer_repeats: int) -> None:
        def build(library: Any) -> Any:
            if library is da:
                return peer_call()
            return reduce_groups(row.names, values, keywords)[name]

        case.remark = remark
        bench.compare(case, build, exact, peer_repeats)

    if "bins" in keywords:
        return compare("beside dask.array", lambda: da.histogram(values, **keywords)[0], 3)
    case.peer = FLOX
    for place in ["GPU", "host"] if on_gpu else ["host"]:
        chunks, by = values, keywords["by"]
        if on_gpu and place == "host":
            chunks, by = bench.hold(stack, chunks, "cpu"), bench.hold(stack, by, "cpu")
        # The engines are tried on one chunk, since the slowest take many seconds on them all.
        first = tuple(slice(length) for length in chunks.chunksize)
        sample = keywords | {"by": by[first[: by.ndim]]}
        engine, errors = dask.delayed(operations.try_flox)(name, chunks[first], sample).compute()
        for failed, reason in errors.items():
            case.skipped[f"{FLOX}, engine {failed}, {place} chunks"] = reason
        if engine:
            by_flox = partial(operations.by_flox, name, chunks, keywords | {"by": by}, engine)
            remark = f"beside {FLOX}, engine {engine}, on {place} chunks"
            compare(remark, by_flox, 3 if place == "GPU" else 1)
            if FLOX in case.timings or place == "host":
                return None
            case.skipped[f"{FLOX}, engine {engine}, {place} chunks"] = case.errors[FLOX]
    return compare(f"{FLOX} can't run. {next(iter(errors.values()))}", None, 0)


class Fields(NamedTuple):
    """The arrays that pipelines and chains work on."""

    a: Any  # This and `b` are on the workers.
    b: Any
    lazy: Any
    random: Any
    month: Any  # A label for each position along axis 0.


class LazyCall(NamedTuple):
    build: Callable[[Any, Fields], Any]  # Takes the library that reduces, and the fields.
    axes: Axes = None
    fuses: bool = True


class Chain(NamedTuple):
    """Reductions whose results feed a further step."""

    first: Callable[[Any, Fields], list[Any]]  # The first level's reductions.
    # A ufunc of their results, or a second level, which takes the library and the fields too.
    then: Callable[..., Any]
    peer_repeats: int = 3

    def build(self, library: Any, fields: Fields) -> Any:
        operands = () if isinstance(self.then, np.ufunc) else (library, fields)
        return self.then(*operands, *self.first(library, fields))


def _opaque(a: Any) -> Any:
    return a.map_blocks(_opaque, dtype=a.dtype) if isinstance(a, da.Array) else a * 2


def _monthly(library: Any, f: Fields) -> list[Any]:
    if library is mgreduce:
        return [mgreduce.stats_by(f.a, f.month, ["mean"], axis=0, size=_MONTHS)["mean"]]
    return [np.stack([library.mean(f.a[f.month == label], 0) for label in range(_MONTHS)])]


PIPELINES = {
    "sum((a - b)**2)": LazyCall(lambda xp, f: xp.sum((f.a - f.b) ** 2)),
    "mean(a * b, (0, 2))": LazyCall(lambda xp, f: xp.mean(f.a * f.b, (0, 2)), (0, 2)),
    "max(abs(a[1:] - 0.5))": LazyCall(lambda xp, f: xp.max(abs(f.a[1:] - 0.5))),
    "sum(a.T, 0)": LazyCall(lambda xp, f: xp.sum(f.a.T, 0), (0,)),
    "sum(a > 0.9, 0)": LazyCall(lambda xp, f: xp.sum(f.a > 0.9, 0), (0,)),
    "sum(f(a))": LazyCall(lambda xp, f: xp.sum(_opaque(f.a)), fuses=False),
    "mean(f(a) * b, 0)": LazyCall(lambda xp, f: xp.mean(_opaque(f.a) * f.b, 0), (0,), fuses=False),
    "sum(lazy, 1)": LazyCall(lambda xp, f: xp.sum(f.lazy, 1), (1,), fuses=False),
    "mean(random)": LazyCall(lambda xp, f: xp.mean(f.random), fuses=False),
}
CHAINS = {
    "sqrt(sum(a * a))": Chain(lambda xp, f: [xp.sum(f.a * f.a)], np.sqrt),
    "sum(a * b, 1) / sum(b, 1)": Chain(
        lambda xp, f: [xp.sum(f.a * f.b, 1), xp.sum(f.b, 1)], np.divide
    ),
    "max(abs(a - mean(a, 0)) / std(a, 0), 2)": Chain(
        lambda xp, f: [xp.mean(f.a, 0), xp.std(f.a, 0)],
        lambda xp, f, mean, std: xp.max(abs(f.a - mean) / std, 2),
    ),
    # dask.array has no median over all axes.
    "sum(a > median(a), 0)": Chain(
        lambda xp, f: [xp.median(f.a)], lambda xp, f, median: xp.sum(f.a > median, 0), 0
    ),
    "sum(abs((a - mean(a)) / std(a)) > 1.5)": Chain(
        lambda xp, f: [xp.mean(f.a), xp.std(f.a)],
        lambda xp, f, mean, std: xp.sum(abs((f.a - mean) / std) > 1.5),
    ),
    # dask.array takes thousands of tasks for this one, so it is called once.
    "std(a - monthly[month], 0)": Chain(
        _monthly, lambda xp, f, monthly: xp.std(f.a - monthly[f.month], 0), 1
    ),
}


def _expressions_suite(bench: Bench, of_chains: bool) -> None:
    # In a chain, each month needs two positions, or its anomalies are all zero.
    least_side = 2 * _MONTHS // _CHUNKS_A_SIDE if of_chains else 1
    chunks = (max(least_side, _CHUNK_SIDE // bench.settings.shrink),) * 3
    side, on_gpu = _CHUNKS_A_SIDE * chunks[0], bench.settings.on_gpu
    cube, pair = Volume((side,) * 3, on_gpu), Volume((side, side, 2 * side), on_gpu)
    with dask.config.set({"array.backend": "cupy" if on_gpu else "numpy"}):
        random = da.random.default_rng(0).random(cube.shape, DTYPE, chunks=chunks)
    with resident(bench.client, pair, chunks) as both, ExitStack() as stack:
        stack.enter_context(catch_warnings(action="ignore", category=da.PerformanceWarning))
        a, b = (bench.hold(stack, half * _SCALE) for half in (both[..., :side], both[..., side:]))
        fields = Fields(a, b, cube.to_dask(chunks), random, np.arange(side) % _MONTHS)
        title = "Chains" if of_chains else "Pipelines, whose f can't be fused,"
        rivals = [LEVELS, DASK_ARRAY] if of_chains else [DASK_ARRAY]
        bench.begin(f"{title} on {side}³ in {a.npartitions} resident chunks", rivals)
        for name in CHAINS if of_chains else PIPELINES:
            case = Comparison(name, a.shape, a.nbytes, a.npartitions)
            (_compare_chain if of_chains else _compare_pipeline)(bench, case, fields)


def _compare_pipeline(bench: Bench, case: Comparison, fields: Fields) -> None:
    build, case.axes, fuses = PIPELINES[case.name]
    with bench.reporting(case, Bars(direct=20, graph=4) if fuses else Bars(direct=1, cpu=1)):
        exact = mgreduce.to_host(build(_widening(da), fields).compute())
        peer_repeats = 3 if fuses else bench.settings.repeats
        bench.compare(case, lambda xp: build(xp, fields), exact, peer_repeats, both_routes=fuses)


def _compare_chain(bench: Bench, case: Comparison, fields: Fields) -> None:
    """Times a chain beside a call for each level, whose operands are made beforehand."""
    chain = CHAINS[case.name]

    def exact_on_worker(a: Any, b: Any, month: np.ndarray) -> Any:
        whole = Fields(a, b, None, None, module_of(a).asarray(month))
        return mgreduce.to_host(chain.build(_widening(module_of(a)), whole))

    def by_levels(first_level: list[Any]) -> Any:
        results = mgreduce.compute(*first_level)
        if isinstance(chain.then, np.ufunc):
            return [chain.then(*results)]
        return mgreduce.compute(chain.then(mgreduce, fields, *operands))

    with bench.reporting(case, Bars()), ExitStack() as stack:
        exact = dask.delayed(exact_on_worker)(fields.a, fields.b, fields.month).compute()
        first, build = partial(chain.first, mgreduce, fields), partial(chain.build, fields=fields)
        needed = () if isinstance(chain.then, np.ufunc) else first()
        operands = [bench.hold(stack, x) if x.ndim else float(x.compute()) for x in needed]
        levels = Computation(first, bench.settings.repeats, exact, _TOLERANCE, by_levels)
        bench.compare(case, build, exact, chain.peer_repeats, tolerance=_TOLERANCE, levels=levels)
        if LEVELS in case.timings and (tasks := case.timings[LEVELS].tasks):
            case.remark = f"whose levels are not direct, and take {tasks} tasks"
    slowdown = ratio(case.seconds(), case.seconds(LEVELS))
    bench.sheet.judge(case.name, slowdown, 1.2, "times as long as its levels", at_most=True)


def _widening(library: Any) -> Any:
    """Stands for an array library, but reduces floats in float64 and rounds each result once."""

    def reduce(name: str, values: Any, axes: Any = None) -> Any:
        if values.dtype.kind != "f":
            return getattr(library, name)(values, axes)
        return getattr(library, name)(values.astype(np.float64), axes).astype(values.dtype)

    names = "sum", "mean", "std", "max", "median"
    return SimpleNamespace(**{name: partial(reduce, name) for name in names})


SUITES = {
    "resident": _resident_suite,
    "growth": _growth_suite,
    "file": _file_suite,
    "stats": lambda bench: _compare_grids("min, max, mean, std of resident chunks", STATS, bench),
    "pipelines": partial(_expressions_suite, of_chains=False),
    "chains": partial(_expressions_suite, of_chains=True),
    "groups": _groups_suite,
    "quantiles": _quantiles_suite,
}
