"""The `cpu` suite: what wide accumulation costs beside dask.array, NumPy, flox and numbagg."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench import groups
from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.errors import one_line
from mgreduce._bench.kernels.cases import Case
from mgreduce._bench.oracle import Axes, WrongValueError, check_groups, check_quantiles, check_sum
from mgreduce._bench.report import DASK_ARRAY, OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import (
    describe_axes,
    milliseconds,
    print_header,
    print_heading,
    print_row,
)
from mgreduce._bench.timing import Call, median_seconds

VOLUME = ArraySpec((256, 512, 512), "float32")
GROUPED_VOLUME = ArraySpec((256, 256, 256), "float32")

# Eight chunks, large enough for the arithmetic to outweigh the scheduling.
_CHUNKS_PER_AXIS = 2
_MAX_RATIO = 3.5
_MEDIAN_PEERS = ("numpy", "numbagg")
_GROUPED = (
    "histogram (256 bins)",
    "histogram (4,096 uneven bins)",
    "sum (cubes of 16³)",
    "sum (1,000 at random)",
    "mean (days by month, host labels)",
    "mean (months by month)",
)


def run_cpu_suite() -> SuiteResult:
    title = "Dask arrays on the CPU"
    print_heading(title)
    print_header(["Case", f"{OURS} ms", f"{DASK_ARRAY} ms", "Ratio"])
    array, _ = build_array(VOLUME, np)
    chunks = tuple(length // _CHUNKS_PER_AXIS for length in VOLUME.shape)
    sliced = da.from_array(array, chunks, name=False)
    volume = sliced.map_blocks(np.ascontiguousarray, meta=sliced).persist(scheduler="threads")

    records: list[dict[str, Any]] = []
    failures = []
    for case in [Case(VOLUME, axes) for axes in (None, (0,), (1,), (2,))]:
        calls = {
            OURS: Call(partial(mgreduce.sum, volume, case.axes, device="cpu"), _compute),
            DASK_ARRAY: Call(partial(volume.sum, case.axes), _compute),
        }
        try:
            check_sum(_compute(calls[OURS].start()), array, case.axes, np)
        except WrongValueError as error:
            failures.append(f"{case}: {error}")
            continue
        _compute(calls[DASK_ARRAY].start())
        seconds = {name: median_seconds(call, calls=1) for name, call in calls.items()}
        ratio = seconds[OURS] / seconds[DASK_ARRAY]
        print_row([str(case), *map(milliseconds, seconds.values()), f"{ratio:.2f}"])
        records.append({"name": str(case), "seconds": seconds, "ratio": ratio})

    targets = []
    if records:
        worst = max(record["ratio"] for record in records)
        goal = f"At most {_MAX_RATIO} times the time of {DASK_ARRAY}"
        targets.append(Target(goal, f"{worst:.2f} times", worst <= _MAX_RATIO))
    chart = Chart(
        title,
        "ms",
        [record["name"] for record in records],
        {
            name: [record["seconds"][name] * 1e3 for record in records]
            for name in (OURS, DASK_ARRAY)
        },
    )
    print_heading(f"Groups of {GROUPED_VOLUME} on one core")
    print_header(["Case", f"{OURS} ms", "Peer ms", "Ratio", "Peer"])
    array, grouped = build_array(GROUPED_VOLUME, np)[0], []
    for name in _GROUPED:
        try:
            grouped.append(_time_groups(name, array))
        except WrongValueError as error:
            failures.append(f"{name}: {error}")
    normal = replace(GROUPED_VOLUME, values="normal")
    print_heading(f"nanmedian of {normal}")
    print_header(["Case", *(f"{name} ms" for name in (OURS, *_MEDIAN_PEERS))])
    array, medians = build_array(normal, np)[0], []
    for axes in (None, (0,), (2,)):
        try:
            medians.append(_time_nanmedian(array, axes))
        except WrongValueError as error:
            failures.append(f"nanmedian, {describe_axes(axes)}: {error}")
    summary = {"groups": grouped, "quantiles": medians}
    return SuiteResult(records, chart, targets, summary, failures)


def _time_nanmedian(array: np.ndarray, axes: Axes) -> dict[str, Any]:
    ours = partial(mgreduce.nanmedian, array, axes, device="cpu")
    check_quantiles(0.5, ours(), array, axes, np)
    seconds, skipped = {OURS: median_seconds(Call(ours, id), 1, 3)}, {}
    for peer in _MEDIAN_PEERS:
        try:
            start = partial(import_module(peer).nanmedian, array, axis=axes)
            seconds[peer] = median_seconds(Call(start, id), 1, 3)  # The first may compile.
        except Exception as error:
            skipped[peer] = one_line(error)
    cells = {own: milliseconds(each) for own, each in seconds.items()} | skipped
    print_row([describe_axes(axes), *(cells[own] for own in (OURS, *_MEDIAN_PEERS))])
    return {"name": f"nanmedian, {describe_axes(axes)}", "seconds": seconds, "skipped": skipped}


def _time_groups(name: str, array: np.ndarray) -> dict[str, Any]:
    row = groups.GROUPED[name]
    values, keywords = groups.inputs(row, array)
    starts: dict[str, Any] = {OURS: partial(groups.ours, row.names, values, keywords, device="cpu")}
    check_groups(starts[OURS](), groups.expected(row.names, values, keywords), array, np)
    if "bins" in keywords:
        peer, remark = "numpy", "np.histogram"
        starts[peer] = partial(np.histogram, values, **keywords)
    else:
        peer, (engine, errors) = groups.FLOX, groups.try_flox(row.names[0], values, keywords)
        remark = f"{peer}, engine {engine}" if engine else f"{peer} can't run. {errors['numpy']}"
        if engine:
            starts[peer] = partial(groups.by_flox, row.names[0], values, keywords, engine)
    seconds = {own: median_seconds(Call(start, id), 1, 3) for own, start in starts.items()}
    ratio = seconds[OURS] / seconds[peer] if peer in seconds else None
    theirs = [milliseconds(seconds[peer]), f"{ratio:.2f}"] if ratio else ["", ""]
    print_row([name, milliseconds(seconds[OURS]), *theirs, remark])
    return {"name": name, "seconds": seconds, "ratio": ratio, "remark": remark}


def _compute(lazy: da.Array) -> Any:
    return lazy.compute(scheduler="threads")
