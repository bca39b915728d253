"""mgreduce beside dask.array on the same cluster and chunks: one case, and a table of them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import dask
import dask.array as da
from distributed import Client

from mgreduce._bench.cluster_timing import Computation, Timing, time_in_turn
from mgreduce._bench.oracle import FOUR_STATISTICS, PEER_TOLERANCE, Axes
from mgreduce._bench.report import DASK_ARRAY, OUR_GRAPH, OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import (
    gigabytes_per_second,
    milliseconds,
    percent,
    print_header,
    print_heading,
    print_row,
)

_COLUMNS = ("ms", "Call ms", "GB/s", "Of the floor", "Speed-up")


@dataclass(frozen=True)
class Case:
    name: str
    shape: tuple[int, ...]
    nbytes: int
    chunks: int | None  # None if the case failed before they were known.
    axes: tuple[int, ...] | None = None
    floor_seconds: float | None = None  # To read as many bytes on the GPU, and do nothing else.
    peer: str = DASK_ARRAY
    remark: str = ""  # How the peer ran.


@dataclass(frozen=True)
class Comparison:
    case: Case
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Why a library has no timing.
    skipped: dict[str, str] = field(default_factory=dict)  # The peer's forms that can't run.

    def speed_up(self, ours: str = OURS) -> float | None:
        if not self.timings.keys() >= {ours, self.case.peer}:
            return None
        return self.timings[self.case.peer].seconds / self.timings[ours].seconds

    @property
    def share(self) -> float | None:
        """Of the floor's speed."""
        floor, timing = self.case.floor_seconds, self.timings.get(OURS)
        return floor / timing.seconds if floor and timing else None

    @property
    def bandwidths(self) -> dict[str, float]:
        """Each library's bytes a second."""
        return {name: self.case.nbytes / each.seconds for name, each in self.timings.items()}

    def to_record(self) -> dict[str, Any]:
        return asdict(self.case) | {
            "timings": {name: asdict(timing) for name, timing in self.timings.items()},
            "errors": self.errors,
            "skipped": self.skipped,
            "bandwidths": self.bandwidths,
            "speed_up": self.speed_up(),
            "graph_speed_up": self.speed_up(OUR_GRAPH),
            "share": self.share,
        }


def compare(
    client: Client,
    case: Case,
    ours: Callable[[], Any],
    theirs: Callable[[], Any],
    exact: Any,
    repeats: int,
    peer_repeats: int,
    both_routes: bool = False,
) -> Comparison:
    computations = {
        OURS: Computation(ours, repeats, exact),
        OUR_GRAPH: Computation(ours, repeats * both_routes, exact, compute=dask.compute),
        case.peer: Computation(
            theirs, min(repeats, peer_repeats), exact, PEER_TOLERANCE, dask.compute
        ),
    }
    return Comparison(case, *time_in_turn(client, computations))


def affordable_repeats(chunks: int, axes: Axes, repeats: int) -> int:
    """dask.array takes 2 to 3 ms a chunk, and no target needs its time beyond 512 chunks."""
    if chunks < 64:
        return repeats
    if chunks <= 512:
        return min(repeats, 3)
    return 1 if chunks <= 640 or axes is None else 0


def four_apart(array: da.Array) -> dict[str, da.Array]:
    """The four statistics as dask.array has them, for one `dask.compute`."""
    return {name: getattr(array, name)() for name in FOUR_STATISTICS}


def tabulate(
    title: str, comparisons: Iterable[Comparison], peer: str = DASK_ARRAY
) -> list[Comparison]:
    print_heading(title)
    print_header(["Case", *_COLUMNS, "By the graph, ms", "Its speed-up", f"{peer} ms"])
    finished = []
    for comparison in comparisons:
        name = ", ".join(filter(None, [comparison.case.name, comparison.case.remark]))
        print_row([name, *_cells(comparison)])
        finished.append(comparison)
    return finished


def speed_target(
    where: str, comparisons: Sequence[Comparison], minimum: float, ours: str = OURS
) -> list[Target]:
    """A target for the slowest of `comparisons`. One that couldn't be compared misses it."""
    speed_ups = [comparison.speed_up(ours) for comparison in comparisons]
    if not speed_ups:
        return []
    goal = f"{where}: at least {minimum:.3g} times the speed of {comparisons[0].case.peer}"
    if None in speed_ups:
        return [Target(goal, "not measured", False)]
    worst = min(filter(None, speed_ups))
    return [Target(goal, f"{worst:.2f} times", worst >= minimum)]


def conclude(
    title: str, comparisons: Sequence[Comparison], targets: list[Target], peer: str = DASK_ARRAY
) -> SuiteResult:
    chart = Chart(
        title,
        f"Times the speed of {peer}",
        [comparison.case.name for comparison in comparisons],
        {name: [each.speed_up(name) for each in comparisons] for name in (OURS, OUR_GRAPH)},
    )
    failures = [
        f"{each.case.name}{', by the graph' * (name == OUR_GRAPH)}: {error}"
        for each in comparisons
        for name, error in each.errors.items()
        if name != each.case.peer
    ]
    records = [comparison.to_record() for comparison in comparisons]
    return SuiteResult(records, chart, targets, failures=failures)


def _cells(comparison: Comparison) -> list[str]:
    def time_of(name: str) -> str:
        if name in comparison.errors:
            return f"FAILED {comparison.errors[name]}"
        return milliseconds(timings[name].seconds) if name in timings else ""

    def times(name: str) -> str:
        return "" if (speed_up := comparison.speed_up(name)) is None else f"{speed_up:.1f}"

    timings, share = comparison.timings, comparison.share
    details = ["", ""]
    if OURS in timings:
        building = f"{timings[OURS].graph_seconds * 1e3:.2f}"
        details = [building, gigabytes_per_second(comparison.bandwidths[OURS])]
    ours = [time_of(OURS), *details, percent(share) if share else "", times(OURS)]
    return [*ours, time_of(OUR_GRAPH), times(OUR_GRAPH), time_of(comparison.case.peer)]
