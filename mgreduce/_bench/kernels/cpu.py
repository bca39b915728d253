"""The `cpu` suite: what wide accumulation costs beside dask.array's own float32 sum."""

from functools import partial
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._bench.arrays import ArraySpec, build_array
from mgreduce._bench.kernels.cases import Case
from mgreduce._bench.oracle import WrongValueError, check_sum
from mgreduce._bench.report import DASK_ARRAY, OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import milliseconds, print_header, print_heading, print_row
from mgreduce._bench.timing import Call, median_seconds

VOLUME = ArraySpec((256, 512, 512), "float32")

# Eight chunks, large enough for the arithmetic to outweigh the scheduling.
_CHUNKS_PER_AXIS = 2
_MAX_RATIO = 3.5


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
    return SuiteResult(records, chart, targets, failures=failures)


def _compute(lazy: da.Array) -> Any:
    return lazy.compute(scheduler="threads")
