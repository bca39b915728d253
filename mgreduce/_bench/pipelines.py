"""Reductions behind other Dask steps, and chains in which one reduction feeds the next."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench.comparison import Bench, Comparison, Computation, ratio, reduce_by
from mgreduce._bench.machine import module_of
from mgreduce._bench.oracle import ONE_ULP, Axes
from mgreduce._bench.report import OUR_GRAPH
from mgreduce._bench.volumes import DTYPE, Volume
from mgreduce._bench.workers import resident

_CHUNK_SIDE, _CHUNKS_A_SIDE, _MONTHS = 128, 4, 12
_SCALE = 2.0**-24  # Brings a volume's values below 1.
_DIRECT_SPEED_UP, _GRAPH_SPEED_UP = 20, 4  # Over dask.array on a GPU, for pipelines that fuse.
_MOST_TIMES_THE_LEVELS = 1.2
_TOLERANCE = 4 * ONE_ULP  # In a chain, each level and each step rounds once.
LEVELS = "levels"


class Fields(NamedTuple):
    a: Any  # This and `b` are on the workers.
    b: Any
    month: np.ndarray  # A label for each position along axis 0.
    lazy: Any = None
    random: Any = None


class Reduction(NamedTuple):
    statistic: str  # "monthly" is the mean of each month, along axis 0.
    values: Callable[..., Any]  # Takes the fields, and in a chain the first level's results.
    axes: Axes = None
    fuses: bool = True


class Chain(NamedTuple):
    first: list[Reduction]
    then: Reduction | Callable[..., Any]  # A second level, or a step on the first one's results.
    peer_repeats: int = 3


def _opaque(array: da.Array) -> da.Array:
    return array.map_blocks(lambda chunk: chunk * 2, dtype=array.dtype)


def _of_a(*statistics: str, axes: Axes = None) -> list[Reduction]:
    return [Reduction(statistic, lambda f: f.a, axes) for statistic in statistics]


PIPELINES = {
    "sum((a - b)**2)": Reduction("sum", lambda f: (f.a - f.b) ** 2),
    "mean(a * b, (0, 2))": Reduction("mean", lambda f: f.a * f.b, (0, 2)),
    "max(abs(a[1:] - 0.5))": Reduction("max", lambda f: abs(f.a[1:] - 0.5)),
    "sum(a.T, 0)": Reduction("sum", lambda f: f.a.T, (0,)),
    "sum(a > 0.9, 0)": Reduction("sum", lambda f: f.a > 0.9, (0,)),
    "sum(f(a))": Reduction("sum", lambda f: _opaque(f.a), fuses=False),
    "mean(f(a) * b, 0)": Reduction("mean", lambda f: _opaque(f.a) * f.b, (0,), fuses=False),
    "sum(lazy, 1)": Reduction("sum", lambda f: f.lazy, (1,), fuses=False),
    "mean(random)": Reduction("mean", lambda f: f.random, fuses=False),
}
CHAINS = {
    "sqrt(sum(a * a))": Chain([Reduction("sum", lambda f: f.a * f.a)], np.sqrt),
    "sum(a * b, 1) / sum(b, 1)": Chain(
        [Reduction("sum", lambda f: f.a * f.b, (1,)), Reduction("sum", lambda f: f.b, (1,))],
        np.divide,
    ),
    "max(abs(a - mean(a, 0)) / std(a, 0), 2)": Chain(
        _of_a("mean", "std", axes=(0,)),
        Reduction("max", lambda f, mean, std: abs(f.a - mean) / std, (2,)),
    ),
    # dask.array has no median over all axes.
    "sum(a > median(a), 0)": Chain(
        _of_a("median"), Reduction("sum", lambda f, median: f.a > median, (0,)), peer_repeats=0
    ),
    "sum(abs((a - mean(a)) / std(a)) > 1.5)": Chain(
        _of_a("mean", "std"), Reduction("sum", lambda f, mean, std: abs((f.a - mean) / std) > 1.5)
    ),
    # dask.array takes thousands of tasks for this one.
    "std(a - monthly[month], 0)": Chain(
        _of_a("monthly"), Reduction("std", lambda f, monthly: f.a - monthly[f.month], (0,)), 1
    ),
}


@contextmanager
def _fields(bench: Bench, least_side: int) -> Iterator[Fields]:
    chunks = (max(least_side, _CHUNK_SIDE // bench.settings.shrink),) * 3
    side, on_gpu = _CHUNKS_A_SIDE * chunks[0], bench.settings.on_gpu
    cube, pair = Volume((side,) * 3, on_gpu), Volume((side, side, 2 * side), on_gpu)
    with dask.config.set({"array.backend": "cupy" if on_gpu else "numpy"}):
        random = da.random.default_rng(0).random(cube.shape, DTYPE, chunks=chunks)
    with resident(bench.client, pair, chunks) as both, ExitStack() as stack:
        a, b = (bench.hold(stack, half * _SCALE) for half in (both[..., :side], both[..., side:]))
        yield Fields(a, b, np.arange(side) % _MONTHS, cube.to_dask(chunks), random)


def _reduce(reduction: Reduction, fields: Fields, library: Any, *earlier: Any) -> Any:
    values, month = reduction.values(fields, *earlier), fields.month
    if reduction.statistic != "monthly":
        return reduce_by(library, reduction.statistic, values, reduction.axes)
    if library is mgreduce:
        return mgreduce.stats_by(values, month, ["mean"], axis=0, size=_MONTHS)["mean"]
    return np.stack([library.mean(values[month == label], 0) for label in range(_MONTHS)])


def pipelines_suite(bench: Bench) -> None:
    with _fields(bench, least_side=1) as fields:
        a, repeats = fields.a, bench.settings.repeats
        bench.begin(f"Pipelines on {len(a)}³ in {a.npartitions} chunks, where f can't be fused")
        for name, row in PIPELINES.items():
            case = Comparison(name, a.shape, a.nbytes, a.npartitions, row.axes)
            with bench.reporting(case):
                values = row.values(fields)
                wide = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
                exact = mgreduce.to_host(reduce_by(da, row.statistic, wide, row.axes).compute())
                build, peer_repeats = partial(_reduce, row, fields), 3 if row.fuses else repeats
                bench.compare(case, build, np.asarray(exact), peer_repeats, both_routes=row.fuses)
            if not row.fuses:
                bench.judge(case, 1)
            elif bench.settings.on_gpu:
                bench.judge(case, _DIRECT_SPEED_UP)
                bench.judge(case, _GRAPH_SPEED_UP, OUR_GRAPH)


def chains_suite(bench: Bench) -> None:
    # Each month needs two positions, or its anomalies are all zero.
    with _fields(bench, least_side=2 * _MONTHS // _CHUNKS_A_SIDE) as fields:
        a = fields.a
        bench.begin(f"Chains on {len(a)}³ in {a.npartitions} resident chunks", others=[LEVELS])
        for name, chain in CHAINS.items():
            case = Comparison(name, a.shape, a.nbytes, a.npartitions)
            with bench.reporting(case), ExitStack() as stack:
                exact = dask.delayed(_exact_chain)(name, a, fields.b, fields.month).compute()
                levels = _levels(bench, stack, chain, fields, exact)
                build, repeats = partial(_chain, chain, fields), chain.peer_repeats
                bench.compare(case, build, exact, repeats, tolerance=_TOLERANCE, levels=levels)
                if LEVELS in case.timings and (tasks := case.timings[LEVELS].tasks):
                    case.remark = f"whose levels are not direct, and take {tasks} tasks"
            goal = f"{name}: at most {_MOST_TIMES_THE_LEVELS} times as long as its levels"
            slowdown = ratio(case.seconds(), case.seconds(LEVELS))
            bench.sheet.judge(goal, slowdown, most=_MOST_TIMES_THE_LEVELS)


def _first_level(chain: Chain, fields: Fields, library: Any) -> list[Any]:
    return [_reduce(reduction, fields, library) for reduction in chain.first]


def _chain(chain: Chain, fields: Fields, library: Any) -> Any:
    earlier = _first_level(chain, fields, library)
    if isinstance(chain.then, Reduction):
        return _reduce(chain.then, fields, library, *earlier)
    return chain.then(*earlier)


def _levels(
    bench: Bench, stack: ExitStack, chain: Chain, fields: Fields, exact: Any
) -> Computation:
    """The chain as a call for each level, with the second level's operands made beforehand."""
    build, then = partial(_first_level, chain, fields, mgreduce), chain.then
    operands = [
        bench.hold(stack, lazy) if lazy.ndim else float(lazy.compute())
        for lazy in (build() if isinstance(then, Reduction) else ())
    ]

    def compute(first_level: list[Any]) -> Any:
        results = mgreduce.compute(*first_level)
        if isinstance(then, Reduction):
            return mgreduce.compute(_reduce(then, fields, mgreduce, *operands))
        return [then(*results)]

    return Computation(build, bench.settings.repeats, exact, _TOLERANCE, compute)


class _Wide:
    """Stands for NumPy or CuPy, but reduces floats in float64 and rounds each result once."""

    def __getattr__(self, statistic: str) -> Callable[[Any, Axes], Any]:
        def reduce(values: Any, axes: Axes) -> Any:
            if values.dtype.kind != "f":
                return getattr(module_of(values), statistic)(values, axes)
            wide = getattr(module_of(values), statistic)(values.astype(np.float64), axes)
            return wide.astype(values.dtype)

        return reduce


def _exact_chain(name: str, a: Any, b: Any, month: np.ndarray) -> np.ndarray:
    """Runs on a worker, with whole arrays."""
    fields = Fields(a, b, module_of(a).asarray(month))
    return np.asarray(mgreduce.to_host(_chain(CHAINS[name], fields, _Wide())))
