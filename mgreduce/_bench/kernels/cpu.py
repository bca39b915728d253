"""The `cpu` suite: warm calls on one core, beside NumPy, numbagg, Bottleneck, flox and Dask."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest.mock import patch

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._backends import threads
from mgreduce._backends.compiled import libraries
from mgreduce._bench import groups
from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.groups import FLOX, GROUPED, Keywords
from mgreduce._bench.kernels.cases import Case, cases_of, expression_case, with_data_for
from mgreduce._bench.kernels.operations import FIVE, FIVE_QUANTILES, FUSED, operation_named
from mgreduce._bench.machine import UnsupportedCaseError
from mgreduce._bench.oracle import plain_axis
from mgreduce._bench.report import DASK_ARRAY, OURS, Sheet, noting
from mgreduce._bench.table import describe_axes, describe_rivals, number, print_list
from mgreduce._bench.timing import least_seconds

Start = Callable[[], Any]

VOLUME = ArraySpec((256, 400, 500), "float32")
CHUNKED_VOLUME = ArraySpec((256, 512, 512), "float32")
GROUPED_VOLUME = ArraySpec((256, 256, 256), "float32")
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


class Section(NamedTuple):
    title: str
    cases: list[Case]
    peers: tuple[str, ...]
    name_of: Callable[[Case], str] = str
    worst: float = 1.0  # This and `mean` are bars, as multiples of the fastest peer's speed.
    mean: float | None = None


def sections() -> dict[str, Section]:
    """The sections by their place in the JSON: the suite's `cases`, or a key of its `summary`."""
    chunked = cases_of(CHUNKED_VOLUME, axes=[None, (0,), (1,), (2,)])
    chunked += [expression_case(name, CHUNKED_VOLUME) for name in ("sum((a - b)²)", "sum(a b)")]
    statistics = [
        with_data_for(case.operation, case.array, case.axes)
        for dtype, names in _STATISTICS.items()
        for case in cases_of(replace(VOLUME, dtype=dtype), *names)
    ]
    normal, two = replace(GROUPED_VOLUME, values="normal"), ("numpy", "numbagg")
    return {
        "cases": Section("Dask arrays", chunked, (DASK_ARRAY,)),
        "statistics": Section("Statistics", statistics, (*two, "bottleneck"), worst=0.8, mean=1.5),
        "groups": Section(
            f"Groups of {GROUPED_VOLUME}",
            cases_of(GROUPED_VOLUME, *_GROUPED, axes=[None]),
            (*two, FLOX),
            lambda case: case.operation,
        ),
        "quantiles": Section(
            f"Quantiles of {normal}",
            cases_of(normal, "nanmedian", "median", FIVE_QUANTILES),
            two,
            lambda case: f"{case.operation}, {describe_axes(case.axes)}",
        ),
        "small": Section("Small calls", cases_of(SMALL_VOLUME), ("numpy",), worst=0.1),
    }


def cpu_suite(sheet: Sheet, matches: Callable[[str], bool]) -> None:
    """Runs the cases that `matches` accepts, given their section's title and their name."""
    with _on_one_core():
        for key, section in sections().items():
            sheet.cases = sheet.summary[key] = []
            named = {section.name_of(case): case for case in section.cases}
            if chosen := {n: case for n, case in named.items() if matches(f"{section.title}: {n}")}:
                _run_section(sheet, section, chosen)
    sheet.title, sheet.cases = "On one core", sheet.summary.pop("cases")


def _run_section(sheet: Sheet, section: Section, cases: dict[str, Case]) -> None:
    sheet.begin(f"{section.title} on one core", "Times the fastest peer's speed")
    build = lru_cache(maxsize=1)(build_array)
    for name, case in cases.items():
        with noting(sheet.failures, name):
            _measure(sheet, name, case, build(case.array, np)[0], section.peers)
    skipped = dict.fromkeys(item for record in sheet.cases for item in record["skipped"].items())
    print_list(f"Left out {peer}: {reason}" for peer, reason in skipped)
    if speeds := [1 / record["ratio"] for record in sheet.cases if record["ratio"]]:
        timed = {name: None for record in sheet.cases for name in record["seconds"] if name != OURS}
        rival = describe_rivals(list(timed))
        scores = {"geometric mean": geometric_mean(speeds), "worst case": min(speeds)}
        for (name, score), bar in zip(scores.items(), (section.mean, section.worst), strict=True):
            if bar:
                goal = f"{section.title}: {name} at least {bar:g} times the speed of {rival}"
                sheet.judge(goal, score, least=bar)


def _measure(sheet: Sheet, name: str, case: Case, array: Any, peers: tuple[str, ...]) -> None:
    ours, preparers = calls_for(case, array, peers)
    result, path = _warm_result(ours)
    operation_named(case.operation).check(result, array, case.axes)
    starts, skipped = {OURS: ours}, dict[str, str]()
    for peer, prepare in preparers.items():
        with noting(skipped, peer):
            (start := prepare())()  # The first call may compile.
            starts[peer] = start
    seconds = least_seconds(starts)
    fastest = min(seconds.keys() - {OURS}, key=seconds.__getitem__, default=None)
    ratio = seconds[OURS] / seconds[fastest] if fastest else None
    speed, times = ratio and 1 / ratio, {key: f"{seconds[key] * 1e3:.4g}" for key in seconds}
    cells = {
        "Path": path,
        f"{OURS} ms": times.pop(OURS),
        "Peers' ms": ", ".join(map(" ".join, times.items())),
        "Times the fastest's speed": number(speed, digits=2),
    }
    record = {"name": name, "path": path, "seconds": seconds, "ratio": ratio, "remark": fastest}
    sheet.add(record | {"skipped": skipped}, cells, {OURS: speed})


def calls_for(case: Case, array: Any, peers: tuple[str, ...]) -> tuple[Start, dict[str, Any]]:
    """Our call, and for each peer a function that imports it and returns its call."""
    if DASK_ARRAY in peers:
        total = _sum_of_chunks(case, array)
        return partial(total, mgreduce), {DASK_ARRAY: lambda: partial(total, da)}
    ours = operation_named(case.operation).bind(array, case.axes)
    if not (row := GROUPED.get(case.operation)):
        return ours, {peer: partial(_statistic, peer, case, array) for peer in peers}
    values, keywords = groups.inputs(row, array)
    if "bins" in keywords:
        return ours, {"numpy": lambda: lambda: np.histogram(values, **keywords)[0]}
    if "factors" in keywords:
        windows = partial(groups.mean_of_windows, values, keywords["factors"][0])
        by_numbagg = {"numbagg": lambda: partial(windows, _load("numbagg").nanmean)}
        return ours, {"numpy": lambda: windows, **by_numbagg}
    return ours, {peer: partial(_by_label, peer, row.names[0], values, keywords) for peer in peers}


def _sum_of_chunks(case: Case, array: np.ndarray) -> Callable[[Any], Any]:
    """A function of a library, which builds its graph in each call, as a program's would."""
    fused, volumes = FUSED.get(case.operation), []
    for volume in array if fused else [array]:
        sliced = da.from_array(volume, [n // _CHUNKS_PER_AXIS for n in volume.shape], name=False)
        chunked = sliced.map_blocks(np.ascontiguousarray, meta=sliced)
        volumes.append(chunked.persist(scheduler="synchronous"))

    def total(library: Any) -> Any:
        [values] = fused.values(da, *volumes) if fused else volumes
        return library.sum(values, case.axes).compute(scheduler="threads", num_workers=1)

    return total


def _load(library: str) -> Any:
    module = import_module(library)
    if library == "numbagg":
        import_module("numba").set_num_threads(1)
    return module


def _statistic(library: str, case: Case, array: np.ndarray) -> Start:
    name = case.operation
    keywords: Keywords = {"axis": plain_axis(case.axes)}
    name, arguments = ("quantile", [FIVE]) if name == FIVE_QUANTILES else (name, [])
    if library != "numpy":  # Their forms that skip NaN serve for data without any too.
        name = f"nan{name.removeprefix('nan')}"
    if name == "nanstd":
        keywords["ddof"] = 0  # numbagg's default is 1.
    return partial(getattr(_load(library), name), array, *arguments, **keywords)


def _by_label(library: str, name: str, values: np.ndarray, keywords: Keywords) -> Start:
    labels, size = keywords["by"], keywords["size"]
    if library == FLOX:
        engine, errors = groups.try_flox(name, values, keywords)
        if engine is None:
            raise UnsupportedCaseError(errors["numpy"])
        return partial(groups.by_flox, name, values, keywords, engine)
    if library == "numbagg":
        reduce, axis = getattr(_load(library), f"group_nan{name}"), keywords.get("axis")
        return lambda: np.moveaxis(reduce(values, labels, num_labels=size, axis=axis), -1, 0)
    if name == "sum" and labels.shape == values.shape:
        return partial(np.bincount, labels.ravel(), values.ravel(), size)
    return lambda: np.stack([getattr(values[labels == n], name)(0) for n in np.unique(labels)])


def _warm_result(start: Start) -> tuple[Any, str]:
    """The result of a call that a program has made many times, and the path that it took."""
    eagerly = "never" if libraries.mode() == "never" else "always"
    with patch.dict(os.environ, {libraries.VARIABLE: eagerly}):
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
    with patch.dict(os.environ, {threads.VARIABLE: "1"}):
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        _pin_threads(set(sorted(allowed)[-1:]))
        try:
            yield
        finally:
            _pin_threads(allowed)


def _pin_threads(cores: set[int]) -> None:
    for thread in Path("/proc/self/task").glob("*"):
        with suppress(ProcessLookupError):
            os.sched_setaffinity(int(thread.name), cores)
