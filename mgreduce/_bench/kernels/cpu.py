"""The `cpu` suite: warm calls on one core, beside NumPy, numbagg, Bottleneck, flox and Dask."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from mgreduce._backends import threads
from mgreduce._backends.compiled import libraries
from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.errors import one_line
from mgreduce._bench.kernels.cases import WHOLE_FIRST_LAST, Case, with_data_for
from mgreduce._bench.kernels.cpu_calls import Calls, Start, calls_on_chunks, calls_on_host
from mgreduce._bench.kernels.operations import FIVE_QUANTILES, FUSED, operation_named
from mgreduce._bench.report import OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import describe_axes, print_header, print_heading, print_list, print_row
from mgreduce._bench.timing import least_seconds

VOLUME = ArraySpec((256, 400, 500), "float32")
CHUNKED_VOLUME = ArraySpec((256, 512, 512), "float32")
GROUPED_VOLUME = ArraySpec((256, 256, 256), "float32")
SMALL_VOLUME = ArraySpec((16, 16, 16), "float32")

_STATISTICS = {
    "float32": ("sum", "mean", "max", "argmax", "std", "nanmean", "nanmax", "nanstd"),
    "float64": ("sum", "nanmean"),
    "uint16": ("sum", "max", "std"),
}
_EXPRESSIONS = ("sum((a - b)²)", "sum(a b)")
_GROUPED = (
    "histogram (256 bins)",
    "histogram (4,096 uneven bins)",
    "sum (cubes of 16³)",
    "sum (1,000 at random)",
    "mean (days by month, host labels)",
    "mean (months by month)",
    "mean (2×2×2 windows)",
)
_QUANTILES = ("nanmedian", "median", FIVE_QUANTILES)

Record = dict[str, Any]


class Section(NamedTuple):
    title: str
    cases: dict[str, Case]  # By name.
    calls: Callable[[Case, np.ndarray], Calls] = calls_on_host
    worst: float = 1.0  # This and `mean` are bars, as multiples of the fastest peer's speed.
    mean: float | None = None


def sections() -> dict[str, Section]:
    """By their places in the JSON: the suite's `cases`, and then the entries of its `summary`."""
    chunked = [Case(CHUNKED_VOLUME, axes) for axes in (None, (0,), (1,), (2,))]
    for name in _EXPRESSIONS:
        shape = (FUSED[name].arrays, *CHUNKED_VOLUME.shape)
        chunked.append(Case(replace(CHUNKED_VOLUME, shape=shape), FUSED[name].axes, name))
    statistics = [
        with_data_for(name, replace(VOLUME, dtype=dtype), axes)
        for dtype, names in _STATISTICS.items()
        for name in names
        for axes in WHOLE_FIRST_LAST
    ]
    grouped = {name: Case(GROUPED_VOLUME, None, name) for name in _GROUPED}
    normal = replace(GROUPED_VOLUME, values="normal")
    quantiles = {
        f"{name}, {describe_axes(axes)}": Case(normal, axes, name)
        for name in _QUANTILES
        for axes in WHOLE_FIRST_LAST
    }
    small = [Case(SMALL_VOLUME, axes) for axes in WHOLE_FIRST_LAST]
    return {
        "cases": Section("Dask arrays", _named(chunked), calls_on_chunks),
        "statistics": Section("Statistics", _named(statistics), worst=0.8, mean=1.5),
        "groups": Section(f"Groups of {GROUPED_VOLUME}", grouped),
        "quantiles": Section(f"Quantiles of {normal}", quantiles),
        "small": Section("Small calls", _named(small), partial(calls_on_host, only="numpy"), 0.1),
    }


def _named(cases: Sequence[Case]) -> dict[str, Case]:
    return {str(case): case for case in cases}


def run_cpu_suite(matches: Callable[[str], bool]) -> SuiteResult | None:
    """None if no case `matches` by its section's title and its name."""
    records: dict[str, list[Record]] = {}
    failures: list[str] = []
    targets = []
    with _on_one_core():
        for key, section in sections().items():
            cases = {n: c for n, c in section.cases.items() if matches(f"{section.title}: {n}")}
            records[key] = _run_section(section._replace(cases=cases), failures) if cases else []
            targets += section_targets(section, records[key])
    timed = [record for own in records.values() for record in own]
    if not (timed or failures):
        return None
    speeds = {OURS: [record["ratio"] and 1 / record["ratio"] for record in timed]}
    names = [record["name"] for record in timed]
    chart = Chart("On one core", "Times the fastest peer's speed", names, speeds)
    return SuiteResult(records.pop("cases"), chart, targets, records, failures)


def section_targets(section: Section, records: Sequence[Record]) -> list[Target]:
    speeds = [1 / record["ratio"] for record in records if record["ratio"]]
    peers = dict.fromkeys(name for own in records for name in own["seconds"] if name != OURS)
    rival = f"{'the fastest of ' * (len(peers) > 1)}{', '.join(peers)}"
    if not speeds:
        return []
    scores = {"geometric mean": geometric_mean(speeds), "worst case": min(speeds)}
    return [
        Target(
            f"{section.title}: {name} at least {bar:g} times the speed of {rival}",
            f"{score:.2f} times",
            score >= bar,
        )
        for (name, score), bar in zip(scores.items(), (section.mean, section.worst), strict=True)
        if bar
    ]


def _run_section(section: Section, failures: list[str]) -> list[Record]:
    print_heading(f"{section.title} on one core")
    print_header(["Case", "Path", f"{OURS} ms", "Peers' ms", "Times the fastest's speed"])
    records, build = [], lru_cache(maxsize=1)(build_array)
    for name, case in section.cases.items():
        # Errors are recorded instead of raised, so that one bad case doesn't hide the others.
        try:
            array = build(case.array, np)[0]
            record = _measure(case, array, section.calls(case, array))
        except Exception as error:
            failures.append(f"{name}: {one_line(error)}")
            continue
        records.append({"name": name, **record})
        times = {own: f"{seconds * 1e3:.4g}" for own, seconds in record["seconds"].items()}
        ours, speed = times.pop(OURS), f"{1 / record['ratio']:.2f}" if record["ratio"] else ""
        print_row([name, record["path"], ours, ", ".join(map(" ".join, times.items())), speed])
    if skipped := {each: None for record in records for each in record["skipped"].items()}:
        print_list(f"Left out {peer}: {reason}" for peer, reason in skipped)
    return records


def _measure(case: Case, array: np.ndarray, calls: Calls) -> Record:
    result, path = _warm_result(calls.ours)
    operation_named(case.operation).check(result, array, case.axes, np)
    starts: dict[str, Start] = {OURS: calls.ours}
    skipped = {}
    for peer, prepare in calls.peers.items():
        try:
            start = prepare()
            start()  # It may compile.
            starts[peer] = start
        except Exception as error:
            skipped[peer] = one_line(error)
    seconds = least_seconds(starts)
    fastest = min(seconds.keys() - {OURS}, key=seconds.__getitem__, default=None)
    ratio = fastest and seconds[OURS] / seconds[fastest]
    return {"path": path, "seconds": seconds, "ratio": ratio, "remark": fastest, "skipped": skipped}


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
