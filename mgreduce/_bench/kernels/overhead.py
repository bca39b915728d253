"""The `overhead` suite: the cost of a call that has almost nothing to read, and of the first."""

import os
import subprocess
import sys
import tempfile
from typing import Any

from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.kernels.cases import Case
from mgreduce._bench.kernels.libraries import cupy_call, our_sum
from mgreduce._bench.oracle import WrongValueError, check_sum
from mgreduce._bench.report import OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import microseconds, print_header, print_heading, print_list, print_row
from mgreduce._bench.timing import median_seconds

_SMALL_ARRAY = ArraySpec((32, 32), "float32")
_CALLS_PER_WAIT = 500
_MAX_CALL_SECONDS = 25e-6
_MAX_FIRST_CALL_SECONDS = 2.0


def run_overhead_suite() -> SuiteResult:
    import cupy

    title = "Overhead"
    print_heading(title)
    print_header(["Case", f"{OURS} µs", "cupy µs"])
    array, _ = build_array(_SMALL_ARRAY, cupy)
    records: list[dict[str, Any]] = []
    failures = []
    for case in [Case(_SMALL_ARRAY, axes) for axes in (None, (0,), (1,))]:
        calls = {OURS: our_sum(array, case.axes), "cupy": cupy_call(array, case.axes, "sum")}
        try:
            check_sum(calls[OURS].start(), array, case.axes, cupy)
        except WrongValueError as error:
            failures.append(f"{case}: {error}")
            continue
        calls["cupy"].wait(calls["cupy"].start())
        seconds = {name: median_seconds(call, _CALLS_PER_WAIT) for name, call in calls.items()}
        print_row([str(case), *map(microseconds, seconds.values())])
        records.append({"name": str(case), "seconds": seconds})

    targets, summary = [], {}
    if records:
        slowest = max(record["seconds"][OURS] for record in records)
        goal = f"At most {_MAX_CALL_SECONDS * 1e6:.0f} µs a call on a small array"
        targets.append(Target(goal, f"{microseconds(slowest)} µs", slowest <= _MAX_CALL_SECONDS))
    try:
        first = summary["first_call_seconds"] = first_call_seconds()
    except subprocess.CalledProcessError as error:
        failures.append(f"the first call in a fresh process: exit code {error.returncode}")
    else:
        print_list([f"The first call, with nothing cached, took {first:.2f} s."])
        goal = f"Under {_MAX_FIRST_CALL_SECONDS:.0f} s for the first compile"
        targets.append(Target(goal, f"{first:.2f} s", first < _MAX_FIRST_CALL_SECONDS))

    chart = Chart(
        title,
        "µs a call",
        [record["name"] for record in records],
        {name: [record["seconds"][name] * 1e6 for record in records] for name in (OURS, "cupy")},
    )
    return SuiteResult(records, chart, targets, summary, failures)


def first_call_seconds() -> float:
    """The first sum of a fresh process whose kernel caches, ours and those below, are empty."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {
            "MGREDUCE_CACHE_DIR": empty,
            "CUPY_CACHE_DIR": empty,
            "CUDA_CACHE_DISABLE": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),  # So that it measures this same mgreduce.
        }
        command = [sys.executable, "-m", f"{__package__}.first_call"]
        return float(subprocess.check_output(command, env=environment, text=True).split()[-1])
