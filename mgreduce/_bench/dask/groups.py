"""Histograms beside dask.array, and statistics by label beside flox."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
from distributed import Client, futures_of

import mgreduce
from mgreduce._bench import groups
from mgreduce._bench.comparison import Case, Comparison, compare, conclude, speed_target, tabulate
from mgreduce._bench.errors import one_line
from mgreduce._bench.groups import FLOX, GROUPED, Grouped, Keywords
from mgreduce._bench.machine import array_module
from mgreduce._bench.report import OURS, SuiteResult
from mgreduce._bench.settings import DaskSettings
from mgreduce._bench.volumes import Volume
from mgreduce._bench.workers import resident

_CHUNK_SIDE, _CHUNKS_A_SIDE = 128, 4
_LEAST_CHUNK_SIDE = 3  # Leaves no month empty.
_BAR = 10  # Times the peer's speed, on a GPU.
_ROWS = {
    "histogram (256 bins)": Grouped(partial(groups.even_bins, 0, 2**24), ("count",)),
    **{
        name: GROUPED[name]
        for name in ("sum (1,000 at random)", "sum (cubes of 16³)", "mean (months by month)")
    },
}


def run_groups_suite(client: Client, settings: DaskSettings) -> SuiteResult:
    side = _CHUNKS_A_SIDE * max(_LEAST_CHUNK_SIDE, _CHUNK_SIDE // settings.shrink)
    title, peer = f"Groups of {side}³ in {_CHUNKS_A_SIDE**3} resident chunks", "the peer"
    done = tabulate(title, _comparisons(client, settings, side), peer)
    barred = done if settings.on_gpu else []
    targets = [own for each in barred for own in speed_target(each.case.name, [each], _BAR)]
    return conclude(title, done, targets, peer)


def _comparisons(client: Client, settings: DaskSettings, side: int) -> Iterator[Comparison]:
    volume, chunks = Volume((side,) * 3, settings.on_gpu), (side // _CHUNKS_A_SIDE,) * 3
    with resident(client, volume, chunks, mgreduce.distribute) as values, ExitStack() as held:
        for name, row in _ROWS.items():
            case = Case(name, volume.shape, volume.nbytes, values.npartitions, row.axes)
            try:
                yield _compare(client, settings, case, row, values, held)
            except Exception as error:
                yield Comparison(case, errors={OURS: one_line(error)})


def _compare(
    client: Client,
    settings: DaskSettings,
    case: Case,
    row: Grouped,
    values: da.Array,
    held: ExitStack,
) -> Comparison:
    def hold(array: Any, device: Any = "auto") -> Any:
        if isinstance(array, da.Array):
            array = mgreduce.distribute(array, device=device)
            held.callback(client.cancel, futures_of(array))
        return array

    [name], keywords = row.names, row.groups(case.shape, np)
    if "by" in keywords and row.axes is None:
        labels = dask.delayed(_labels)(row.groups, case.shape, settings.on_gpu)
        meta = array_module(settings.on_gpu).empty((0, 0, 0), np.int32)
        views = da.from_delayed(labels, case.shape, meta=meta).rechunk(values.chunks)
        keywords["by"] = hold(views.map_blocks(lambda view: view.copy(), meta=meta))
    exact = dask.delayed(_exact)(name, values, keywords).compute()

    def beside(case: Case, theirs: Any, peer_repeats: int) -> Comparison:
        def ours() -> da.Array:
            return groups.ours(row.names, values, keywords)[name]

        return compare(client, case, ours, theirs, exact, settings.repeats, peer_repeats, True)

    if "bins" in keywords:
        case = replace(case, remark="beside dask.array")
        return beside(case, lambda: da.histogram(values, **keywords)[0], 3)

    # The engines are tried on one chunk, since the slowest take many seconds on them all.
    case = replace(case, peer=FLOX)
    reasons: dict[str, str] = {}
    for place in ["GPU", "host"] if settings.on_gpu else ["host"]:
        theirs, by = values, keywords["by"]
        if settings.on_gpu and place == "host":
            theirs, by = hold(theirs, "cpu"), hold(by, "cpu")
        first = tuple(slice(length) for length in theirs.chunksize)
        sample = keywords | {"by": by[first[: by.ndim]]}
        engine, errors = dask.delayed(groups.try_flox)(name, theirs[first], sample).compute()
        reasons |= {f"{FLOX}, engine {own}, {place} chunks": why for own, why in errors.items()}
        if engine:
            done = beside(
                replace(case, remark=f"beside {FLOX}, engine {engine}, on {place} chunks"),
                partial(groups.by_flox, name, theirs, keywords | {"by": by}, engine),
                3 if place == "GPU" else 1,
            )
            if FLOX in done.timings or place == "host":
                return replace(done, skipped=reasons)
            reasons[f"{FLOX}, engine {engine}, {place} chunks"] = done.errors[FLOX]
    remark = f"{FLOX} can't run. {next(iter(errors.values()))}"
    return replace(beside(replace(case, remark=remark), None, 0), skipped=reasons)


def _labels(make: Callable[..., Keywords], shape: tuple[int, ...], on_gpu: bool) -> Any:
    return make(shape, array_module(on_gpu))["by"]


def _exact(name: str, values: Any, keywords: Keywords) -> np.ndarray:
    return mgreduce.to_host(groups.expected((name,), values, keywords)[name])
