"""The `overhead` suite: the cost of a call that has almost nothing to read, and of the first.

Run as a module, in a fresh process, this prints the seconds that the first sum on a GPU takes.
"""

import os
import subprocess
import sys
import tempfile

from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.kernels.cases import cases_of
from mgreduce._bench.kernels.peers import Cupy, default_sum
from mgreduce._bench.machine import array_module, wait_for_gpu
from mgreduce._bench.oracle import check_statistic
from mgreduce._bench.report import OURS, Sheet, noting
from mgreduce._bench.table import number, print_list
from mgreduce._bench.timing import median_seconds

_SMALL_ARRAY, _FIRST_ARRAY = ArraySpec((32, 32), "float32"), ArraySpec((256, 256, 256), "float32")
_CALLS_PER_WAIT = 500
_MOST_MICROSECONDS, _MOST_FIRST_SECONDS = 25, 2


def overhead_suite(sheet: Sheet) -> None:
    sheet.begin("Overhead", "µs a call")
    array, _ = build_array(_SMALL_ARRAY, array_module())
    for case in cases_of(_SMALL_ARRAY, axes=[None, (0,), (1,)]):
        with noting(sheet.failures, str(case)):
            ours, cupy = default_sum(array, case.axes)[""], Cupy()(array, case.axes, "sum")[""]
            check_statistic("sum", ours.start(), array, case.axes)
            cupy.wait(cupy.start())
            calls = {OURS: ours, "cupy": cupy}
            seconds = {name: median_seconds(call, _CALLS_PER_WAIT) for name, call in calls.items()}
            micro = {name: seconds[name] * 1e6 for name in calls}
            cells = {f"{name} µs": number(micro[name]) for name in calls}
            sheet.add({"name": str(case), "seconds": seconds}, cells, micro)
    if sheet.cases:
        slowest = max(record["seconds"][OURS] for record in sheet.cases) * 1e6
        goal = f"At most {_MOST_MICROSECONDS} µs a call on a small array"
        sheet.judge(goal, slowest, "{:,.1f} µs".format, most=_MOST_MICROSECONDS)
    with noting(sheet.failures, "the first call in a fresh process"):
        first = sheet.summary["first_call_seconds"] = first_call_seconds()
        print_list([f"The first call, with nothing cached, took {first:.2f} s."])
        goal = f"Under {_MOST_FIRST_SECONDS} s for the first compile"
        sheet.target(goal, f"{first:.2f} s", first < _MOST_FIRST_SECONDS)


def first_call_seconds() -> float:
    """The first sum of a fresh process whose kernel caches, ours and those below, are empty."""
    with tempfile.TemporaryDirectory() as empty:
        environment = os.environ | {
            "MGREDUCE_CACHE_DIR": empty,
            "CUPY_CACHE_DIR": empty,
            "CUDA_CACHE_DISABLE": "1",
            "PYTHONPATH": os.pathsep.join(sys.path),  # So that it measures this same mgreduce.
        }
        command = [sys.executable, "-m", __name__]
        return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


if __name__ == "__main__":
    # Building the array starts the CUDA context, and compiles nothing.
    first_array, _ = build_array(_FIRST_ARRAY, array_module())
    wait_for_gpu()
    print(median_seconds(default_sum(first_array, None)[""], calls=1, rounds=1))
