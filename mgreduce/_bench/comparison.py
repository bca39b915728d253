"""mgreduce beside dask.array on the same cluster and chunks: one case, and a table of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import dask.array as da
from distributed import Client

from mgreduce._bench.cluster_timing import Computation, Timing, time_in_turn
from mgreduce._bench.oracle import FOUR_STATISTICS
from mgreduce._bench.report import DASK_ARRAY, OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import (
    gigabytes_per_second,
    milliseconds,
    print_header,
    print_heading,
    print_row,
)

_LIBRARIES = (OURS, DASK_ARRAY)
_COLUMNS = ("ms", "graph ms", "tasks", "GB/s")
_PEER_TOLERANCE = 1e-3  # dask.array accumulates in float32.


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    nbytes: int
    chunks: int | None  # None if the case failed before they were known.
    axes: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Comparison:
    case: Case
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Why a library has no timing.

    @property
    def speed_up(self) -> float | None:
        if self.timings.keys() != set(_LIBRARIES):
            return None
        return self.timings[DASK_ARRAY].seconds / self.timings[OURS].seconds

    @property
    def bandwidths(self) -> dict[str, float]:
        """Each library's bytes a second."""
        return {name: self.case.nbytes / each.seconds for name, each in self.timings.items()}

    def to_record(self) -> dict[str, Any]:
        return asdict(self.case) | {
            "timings": {name: asdict(timing) for name, timing in self.timings.items()},
            "errors": self.errors,
            "bandwidths": self.bandwidths,
            "speed_up": self.speed_up,
        }


def compare(
    client: Client,
    case: Case,
    ours: Callable[[], Any],
    theirs: Callable[[], Any],
    exact: Any,
    repeats: int,
    peer_repeats: int,
) -> Comparison:
    computations = {
        OURS: Computation(ours, repeats, exact),
        DASK_ARRAY: Computation(theirs, min(repeats, peer_repeats), exact, _PEER_TOLERANCE),
    }
    return Comparison(case, *time_in_turn(client, computations))


def four_apart(array: da.Array) -> dict[str, da.Array]:
    """The four statistics as dask.array has them, for one `dask.compute`."""
    return {name: getattr(array, name)() for name in FOUR_STATISTICS}


def tabulate(title: str, comparisons: Iterable[Comparison]) -> list[Comparison]:
    print_heading(title)
    headings = (f"{library} {column}" for library in _LIBRARIES for column in _COLUMNS)
    print_header(["Case", *headings, "Speed-up"])
    finished = []
    for comparison in comparisons:
        cells = (cell for library in _LIBRARIES for cell in _cells(comparison, library))
        speed_up = "" if comparison.speed_up is None else f"{comparison.speed_up:.2f}"
        print_row([comparison.case.name, *cells, speed_up])
        finished.append(comparison)
    return finished


def speed_target(where: str, comparisons: Iterable[Comparison], minimum: float) -> list[Target]:
    """A target for the slowest of `comparisons`. One that couldn't be compared misses it."""
    speed_ups = [comparison.speed_up for comparison in comparisons]
    if not speed_ups:
        return []
    goal = f"{where}: at least {minimum:.3g} times the speed of {DASK_ARRAY}"
    if None in speed_ups:
        return [Target(goal, "not measured", False)]
    worst = min(filter(None, speed_ups))
    return [Target(goal, f"{worst:.2f} times", worst >= minimum)]


def conclude(title: str, comparisons: Sequence[Comparison], targets: list[Target]) -> SuiteResult:
    chart = Chart(
        title,
        f"Times the speed of {DASK_ARRAY}",
        [comparison.case.name for comparison in comparisons],
        {OURS: [comparison.speed_up for comparison in comparisons]},
    )
    failures = [
        f"{each.case.name}: {each.errors[OURS]}" for each in comparisons if OURS in each.errors
    ]
    records = [comparison.to_record() for comparison in comparisons]
    return SuiteResult(records, chart, targets, failures=failures)


def _cells(comparison: Comparison, library: str) -> list[str]:
    timing = comparison.timings.get(library)
    if timing is None:
        error = comparison.errors.get(library)
        return [f"FAILED {error}" if error else "not run", *[""] * (len(_COLUMNS) - 1)]
    return [
        milliseconds(timing.seconds),
        milliseconds(timing.graph_seconds),
        f"{timing.tasks:,}",
        gigabytes_per_second(comparison.bandwidths[library]),
    ]
