"""Reductions behind other Dask steps: those that fuse, and those that can't."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, futures_of

import mgreduce
from mgreduce._bench.comparison import Case, Comparison, compare, conclude, speed_target, tabulate
from mgreduce._bench.errors import one_line
from mgreduce._bench.oracle import Axes
from mgreduce._bench.report import OUR_GRAPH, OURS, SuiteResult
from mgreduce._bench.settings import DaskSettings
from mgreduce._bench.volumes import DTYPE, Volume
from mgreduce._bench.workers import resident

_SIDE, _CHUNKS_A_SIDE = 512, 4
_SCALE = 2.0**-24  # Brings a volume's values below 1.
_BARS = {OURS: 20, OUR_GRAPH: 4}  # Times dask.array's speed on a GPU. What can't fuse needs 1.


class Fields(NamedTuple):
    a: da.Array  # This and the next are on the workers.
    b: da.Array
    lazy: da.Array
    random: da.Array


class Pipeline(NamedTuple):
    statistic: str
    values: Callable[[Fields], Any]
    axes: Axes = None
    fuses: bool = True


def _opaque(array: da.Array) -> da.Array:
    return array.map_blocks(lambda chunk: chunk * 2, dtype=array.dtype)


_PIPELINES = {
    "sum((a - b)**2)": Pipeline("sum", lambda f: (f.a - f.b) ** 2),
    "mean(a * b, (0, 2))": Pipeline("mean", lambda f: f.a * f.b, (0, 2)),
    "max(abs(a[1:] - 0.5))": Pipeline("max", lambda f: abs(f.a[1:] - 0.5)),
    "sum(a.T, 0)": Pipeline("sum", lambda f: f.a.T, (0,)),
    "sum(a > 0.9, 0)": Pipeline("sum", lambda f: f.a > 0.9, (0,)),
    "sum(f(a))": Pipeline("sum", lambda f: _opaque(f.a), fuses=False),
    "mean(f(a) * b, 0)": Pipeline("mean", lambda f: _opaque(f.a) * f.b, (0,), fuses=False),
    "sum(lazy, 1)": Pipeline("sum", lambda f: f.lazy, (1,), fuses=False),
    "mean(random)": Pipeline("mean", lambda f: f.random, fuses=False),
}


def run_pipelines_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    side = _CHUNKS_A_SIDE * max(1, _SIDE // _CHUNKS_A_SIDE // settings.shrink)
    title = f"Pipelines on {side}³ in {_CHUNKS_A_SIDE**3} chunks, where f can't be fused"
    done = tabulate(title, _comparisons(client, settings, side))
    targets = []
    for each, pipeline in zip(done, _PIPELINES.values(), strict=True):
        if not pipeline.fuses:
            targets += speed_target(each.case.name, [each], 1)
        elif settings.on_gpu:
            for ours, bar in _BARS.items():
                name = each.case.name + ", by the graph" * (ours == OUR_GRAPH)
                targets += speed_target(name, [each], bar, ours)
    return conclude(title, done, targets)


def _comparisons(client: Client, settings: DaskSettings, side: int) -> Iterator[Comparison]:
    chunks, cube = (side // _CHUNKS_A_SIDE,) * 3, Volume((side,) * 3, settings.on_gpu)
    with dask.config.set({"array.backend": "cupy" if settings.on_gpu else "numpy"}):
        random = da.random.default_rng(0).random(cube.shape, DTYPE, chunks=chunks)
    with resident(client, Volume((side, side, 2 * side), settings.on_gpu), chunks) as both:
        a, b = (mgreduce.distribute(own * _SCALE) for own in (both[..., :side], both[..., side:]))
        try:
            fields = Fields(a, b, cube.to_dask(chunks), random)
            for name, pipeline in _PIPELINES.items():
                case = Case(name, cube.shape, cube.nbytes, a.npartitions, pipeline.axes)
                try:
                    yield _compare(client, case, pipeline, fields, settings.repeats)
                except Exception as error:
                    yield Comparison(case, errors={OURS: one_line(error)})
        finally:
            client.cancel(futures_of([a, b]))


def _compare(
    client: Client, case: Case, pipeline: Pipeline, fields: Fields, repeats: int
) -> Comparison:
    statistic, values, axes, fuses = pipeline
    wide = values(fields).astype(np.float64 if values(fields).dtype.kind == "f" else np.int64)
    exact = np.asarray(mgreduce.to_host(getattr(wide, statistic)(axes).compute()))
    return compare(
        client,
        case,
        lambda: getattr(mgreduce, statistic)(values(fields), axes),
        lambda: getattr(values(fields), statistic)(axes),
        exact,
        repeats,
        min(repeats, 3) if fuses else repeats,
        both_routes=fuses,
    )
