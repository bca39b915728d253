"""The `cpu` suite: warm calls on one core, beside NumPy, numbagg, Bottleneck, flox and Dask."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from math import prod
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest.mock import patch

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._backends import threads
from mgreduce._backends.compiled import libraries
from mgreduce._bench import operations, oracle, report
from mgreduce._bench.analyses import ANALYSES, AnalysisCall
from mgreduce._bench.kernels.peers import plain_axis
from mgreduce._bench.kernels.tables import Case, Suite, cases_of, expression_case, with_data_for
from mgreduce._bench.machine import compiling_at_once, least_seconds
from mgreduce._bench.operations import FLOX, FUSED, GROUPED, Scanned, operation_named
from mgreduce._bench.oracle import FIVE_QUANTILES, QUANTILES
from mgreduce._bench.report import DASK_ARRAY, OURS, Sheet, noting
from mgreduce._bench.volumes import ArraySpec, build_array

Start = Callable[[], Any]

VOLUME = ArraySpec((256, 400, 500), "float32")
CHUNKED_VOLUME = ArraySpec((256, 512, 512), "float32")
GROUPED_VOLUME = ArraySpec((256, 256, 256), "float32")
SCANNED_PLANE = (2500, 4000)
ANALYSED_SHAPES = (16, 256, 256), (8, 200, 125), (512, 256, 256)  # labelled, ranked, and frames
SMALL_VOLUME = ArraySpec((16, 16, 16), "float32")
# Eight chunks are large enough for the arithmetic to outweigh the scheduling.
_CHUNKS_PER_AXIS = 2

_STATISTICS = {
    "float32": ("sum", "mean", "max", "argmax", "std", "nanmean", "nanmax", "nanstd"),
    "float64": ("sum", "nanmean"),
    "uint16": ("sum", "max", "std"),
}
_GROUPED = (
    *("histogram (256 bins)", "histogram (4,096 uneven bins)"),
    *("sum (cubes of 16³)", "sum (1,000 at random)"),
    *("mean (days by month, host labels)", "mean (months by month)", "mean (2×2×2 windows)"),
)


class CpuScan(NamedTuple):
    """A running statistic, or with a window, a rolling one that needs only one value."""

    name: str
    window: int = 0

    def bind(self, array: np.ndarray, axes: Any, library: Any = mgreduce) -> Start | None:
        name, window = self
        if not window:
            function = getattr(library, re.sub("(?=sum|prod)", "cum", name), None)
            return function and partial(function, array, *axes)
        if library is mgreduce:
            return partial(mgreduce.rolling, array, window, name, *axes, min_count=1)
        if library is np:
            return partial(Scanned(*self).by_shifts, np, axes, array) if name == "max" else None
        function = getattr(library, f"move_{name.removeprefix('nan')}", None)
        return function and partial(function, array, window=window, min_count=1, axis=axes[0])

    @np.errstate(invalid="ignore", divide="ignore")
    def check(self, result: np.ndarray, array: np.ndarray, axes: Any) -> None:
        name, lines = self.name.removeprefix("nan"), array.swapaxes(0, *axes).astype(np.float64)
        window = self.window or 1 << len(lines).bit_length()
        counts = _over_windows(np.add, np.isfinite(lines) * 1.0, window)
        combine = {"prod": np.multiply, "max": np.maximum}.get(name, np.add)
        exact = _over_windows(combine, lines := np.nan_to_num(lines), window)
        error = oracle.ACCUMULATION_ERROR * oracle.FLOAT_AMPLITUDE * counts * (name != "prod")
        if name in ("mean", "std"):
            exact, error = exact / counts, error / counts
        if name == "std":
            exact = np.sqrt(_over_windows(np.add, lines**2, window) / counts - exact**2)
            error *= oracle.FLOAT_AMPLITUDE / np.maximum(exact, error)  # the subtraction cancels
        relative = 2.0**-50 * window * (name == "prod")  # each factor rounds, in both products
        actual = result.swapaxes(0, *axes)
        oracle.check_rounded(name, actual, exact, array.dtype, relative, error.ravel())


def _over_windows(combine: np.ufunc, rows: np.ndarray, window: int) -> np.ndarray:
    """Combines each window of rows from its two halves, or from its last row and the rest."""
    if window == 1:
        return rows
    step = 1 if window % 2 else window // 2
    earlier = _over_windows(combine, rows, window - step)
    later = rows if window % 2 else earlier
    return np.concatenate([later[:step], combine(later[step:], earlier[:-step])])


SCANS = {"cumsum": CpuScan("sum"), "nancumsum": CpuScan("nansum"), "cumprod": CpuScan("prod")} | {
    f"rolling {name} ({window})": CpuScan(name, window)
    for name in ("sum", "mean", "std", "max", "nanmean")
    for window in (5, 30, 200, 2000)
}


def sections() -> dict[str, Suite]:
    """The sections by their place in the JSON: the suite's `cases`, or a key of its `summary`."""
    chunked = cases_of(CHUNKED_VOLUME, axes=[None, (0,), (1,), (2,)])
    chunked += [expression_case(name, CHUNKED_VOLUME) for name in ("sum((a - b)²)", "sum(a b)")]
    statistics = [
        with_data_for(case.operation, case.array, case.axes)
        for dtype, names in _STATISTICS.items()
        for case in cases_of(replace(VOLUME, dtype=dtype), *names)
    ]
    grouped = cases_of(GROUPED_VOLUME, *_GROUPED, axes=[None])
    normal, two = replace(GROUPED_VOLUME, values="normal"), ("numpy", "numbagg")
    quantiles = cases_of(normal, "nanmedian", "median", FIVE_QUANTILES)
    layouts = (SCANNED_PLANE, 0), (SCANNED_PLANE, 1), ((prod(SCANNED_PLANE),), 0)
    scans = [
        replace(with_data_for(scan.name, ArraySpec(shape, dtype), (axis,)), operation=label)
        for dtype in ("float32", "float64")
        for shape, axis in layouts
        for label, scan in SCANS.items()
    ]
    labelled, ranked, frames = (replace(normal, shape=shape) for shape in ANALYSED_SHAPES)
    cells = Case(labelled, None, "medians of 2,000 cells")
    shares = Case(replace(ranked, dtype="float64"), None, "3,000 quantiles")
    masks = Case(frames, (1, 2), "16 masks")
    return {
        "cases": Suite("Dask arrays", chunked, worst=1, rivals=[DASK_ARRAY]),
        "statistics": Suite("Statistics", statistics, 1.5, 0.8, [*two, "bottleneck"]),
        "groups": Suite(f"Groups of {GROUPED_VOLUME}", grouped, worst=1, rivals=[*two, FLOX]),
        "quantiles": Suite(f"Quantiles of {normal}", quantiles, worst=1, rivals=two),
        "small": Suite("Small calls", cases_of(SMALL_VOLUME), worst=0.1, rivals=["numpy"]),
        "scans": Suite("Scans", scans, mean=1, rivals=[*two, "bottleneck"]),
        "cells": Suite("Medians by label", [cells], worst=1, rivals=["scipy.ndimage"]),
        "shares": Suite("Many quantiles", [shares], worst=1 / 3, rivals=["numpy"]),
        "masks": Suite("Masks by frames", [masks], worst=1, rivals=[DASK_ARRAY]),
    }


def cpu_suite(sheet: Sheet, matches: Callable[[str], bool]) -> None:
    """Runs the cases that `matches` accepts, given their section's title and their name."""
    with _on_one_core():
        for key, section in sections().items():
            sheet.cases = sheet.summary[key] = []
            named = {_name_in(key, case): case for case in section.cases}
            if chosen := {n: case for n, case in named.items() if matches(f"{section.title}: {n}")}:
                _run_section(sheet, section, chosen)
    sheet.title, sheet.cases = "On one core", sheet.summary.pop("cases")


def _name_in(section: str, case: Case) -> str:
    """A name leaves out the array where the section's title has it."""
    with_axes = f"{case.operation}, {report.describe_axes(case.axes)}"
    return {"groups": case.operation, "quantiles": with_axes}.get(section, str(case))


def _run_section(sheet: Sheet, section: Suite, cases: dict[str, Case]) -> None:
    title, keys = f"{section.title} on one core", ["path", "seconds", "speed_up"]
    sheet.begin(title, keys, ["speed_up"], [OURS, *section.rivals])
    build = lru_cache(maxsize=1)(build_array)
    for name, case in cases.items():
        with noting(sheet.failures, name):
            _measure(sheet, name, case, build(case.array, np)[0], section.rivals)
    skipped = dict.fromkeys(item for record in sheet.cases for item in record["skipped"].items())
    report.print_list(f"Left out {peer}: {reason}" for peer, reason in skipped)
    if speeds := [1 / record["ratio"] for record in sheet.cases if record["ratio"]]:
        timed = {name: None for record in sheet.cases for name in record["seconds"] if name != OURS}
        unit = f"times the best speed of {', '.join(timed)}"
        sheet.judge(f"{section.title}, geometric mean", geometric_mean(speeds), section.mean, unit)
        sheet.judge(f"{section.title}, worst case", min(speeds), section.worst, unit)


def _measure(sheet: Sheet, name: str, case: Case, array: Any, peers: Sequence[str]) -> None:
    operation: Any = SCANS.get(case.operation) or operation_named(case.operation)
    starts, skipped = {}, dict[str, str]()
    if DASK_ARRAY in peers and not isinstance(operation, AnalysisCall):
        starts[OURS] = sum_of_chunks(mgreduce, case, array)
    else:
        starts[OURS] = operation.bind(array, case.axes)
    result, path = _warm_result(starts[OURS])
    operation.check(result, array, case.axes)
    for peer in peers:
        with noting(skipped, peer):
            if start := peer_call(peer, case, array):
                start()  # The first call may compile.
                starts[peer] = start
    seconds = least_seconds(starts)
    fastest = min(seconds.keys() - {OURS}, key=seconds.__getitem__, default=None)
    ratio = seconds[OURS] / seconds[fastest] if fastest else None
    record = {"name": name, "path": path, "seconds": seconds, "ratio": ratio, "remark": fastest}
    sheet.add(record | {"skipped": skipped}, speed_up=ratio and 1 / ratio)


def sum_of_chunks(library: Any, case: Case, array: np.ndarray) -> Start:
    """A call of mgreduce or dask.array that builds its graph each time, as a program's would."""
    fused, volumes = FUSED.get(case.operation), []
    for volume in array if fused else [array]:
        sliced = da.from_array(volume, [n // _CHUNKS_PER_AXIS for n in volume.shape], name=False)
        chunked = sliced.map_blocks(np.ascontiguousarray, meta=sliced)
        volumes.append(chunked.persist(scheduler="synchronous"))

    def total() -> Any:
        [values] = fused.values(da, *volumes) if fused else volumes
        return library.sum(values, case.axes).compute(scheduler="threads", num_workers=1)

    return total


def peer_call(peer: str, case: Case, array: np.ndarray) -> Start | None:
    """How the named library computes a case, or None if it has nothing for such cases."""
    library, name = import_module(peer), case.operation
    if isinstance(row := ANALYSES.get(name), AnalysisCall):
        return partial(row.plain, library, *row.inputs(array))
    if peer == DASK_ARRAY:
        return sum_of_chunks(library, case, array)
    if peer == "numbagg":
        import_module("numba").set_num_threads(1)
    if name in SCANS:
        return SCANS[name].bind(array, case.axes, library)
    if name in GROUPED:
        return _by_group(library, GROUPED[name].names[0], *GROUPED[name].inputs(array))
    name, arguments = ("quantile", [QUANTILES[name]]) if name == FIVE_QUANTILES else (name, [])
    if peer != "numpy":  # Their forms that skip NaN serve for data without any too.
        name = f"nan{name.removeprefix('nan')}"
    ddof = {"ddof": 0} if name == "nanstd" else {}  # numbagg's default is 1.
    return partial(getattr(library, name), array, *arguments, axis=plain_axis(case.axes), **ddof)


def _by_group(library: Any, name: str, values: Any, keywords: operations.Keywords) -> Start | None:
    peer, labels, size = library.__name__, keywords.get("by", values), keywords.get("size", 0)
    if "bins" in keywords:
        return (lambda: np.histogram(values, **keywords)[0]) if library is np else None
    if "factors" in keywords:
        windows = partial(operations.mean_of_windows, values, keywords["factors"][0])
        return None if peer == FLOX else partial(windows, peer == "numbagg" and library.nanmean)
    if peer == FLOX:
        engine, errors = operations.try_flox(name, values, keywords)
        if engine is None:
            raise NotImplementedError(errors["numpy"])
        return partial(operations.by_flox, name, values, keywords, engine)
    if peer == "numbagg":
        reduce, axis = getattr(library, f"group_nan{name}"), keywords.get("axis")
        return lambda: np.moveaxis(reduce(values, labels, num_labels=size, axis=axis), -1, 0)
    if name == "sum" and labels.shape == values.shape:
        return partial(np.bincount, labels.ravel(), values.ravel(), size)
    return lambda: np.stack([getattr(values[labels == n], name)(0) for n in np.unique(labels)])


def _warm_result(start: Start) -> tuple[Any, str]:
    """The result of a call that a program has made many times, and the path that it took."""
    with compiling_at_once():
        start()
    get, served = libraries.LIBRARIES.get, []

    def watched(*arguments: Any, **keywords: Any) -> Any:
        served.append(library := get(*arguments, **keywords))
        return library

    with patch.object(libraries.LIBRARIES, "get", watched):
        return start(), "compiled" if any(served) else "twins"


@contextmanager
def _on_one_core() -> Iterator[None]:
    """The libraries are asked for one thread each, and on Linux all threads share a core."""

    def pin(cores: set[int]) -> None:
        for thread in Path("/proc/self/task").glob("*"):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)

    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
    with patch.dict(os.environ, {threads.VARIABLE: "1"}), ExitStack() as stack:
        stack.callback(pin, allowed)
        pin(set(sorted(allowed)[-1:]))
        yield
