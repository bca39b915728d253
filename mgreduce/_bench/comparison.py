"""Times lazy computations on a cluster, from the call to the result, and ours beside a peer's."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, futures_of

import mgreduce
from mgreduce._bench.machine import BenchmarkError
from mgreduce._bench.oracle import FOUR_STATISTICS, ONE_ULP, PEER_TOLERANCE, Axes, check_close
from mgreduce._bench.report import DASK_ARRAY, OUR_GRAPH, OURS, Settings, Sheet, noting
from mgreduce._bench.table import number, percent

# Without it the scheduler hands back the last result, or is still clearing its graph away.
PAUSE_SECONDS = 0.15


class Computation(NamedTuple):
    build: Callable[[], Any]  # Returns what `compute` takes.
    repeats: int  # The first pays for compiling, which a median of three or more leaves out.
    exact: Any = None  # None leaves the result unchecked.
    tolerance: float = ONE_ULP
    compute: Callable[[Any], Any] = mgreduce.compute  # Returns a sequence of one result.


@dataclass(frozen=True)
class Timing:
    seconds: float  # The median of the samples.
    graph_seconds: float  # The part of that spent in the call, which builds the lazy result.
    samples: list[float]
    tasks: int  # As the workers counted them.
    bytes_sent: int  # To other workers and to the client.


def time_in_turn(
    client: Client, computations: Mapping[str, Computation], errors: dict[str, str]
) -> dict[str, Timing]:
    """The timing of each computation that was right every time. The others are added to `errors`.

    They take turns, so that a change in the machine's speed falls on all alike.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in computations}
    work, timings = {}, {}
    for repeat in range(max(computation.repeats for computation in computations.values())):
        for name, computation in computations.items():
            if name not in errors and repeat < computation.repeats:
                with noting(errors, name):
                    before = None if repeat else _work_so_far(client)
                    samples[name].append(_time_once(computation))
                    if before is not None:
                        work[name] = (_work_so_far(client) - before).tolist()
    for name in work:
        if name not in errors:
            whole, building = zip(*samples[name], strict=True)
            medians = statistics.median(whole), statistics.median(building)
            timings[name] = Timing(*medians, list(whole), *work[name])
    return timings


def seconds_in_turn(client: Client, computations: Mapping[str, Computation]) -> dict[str, float]:
    """The median seconds from `time_in_turn`. It is an error if any computation fails."""
    errors: dict[str, str] = {}
    timings = time_in_turn(client, computations, errors)
    if errors:
        raise BenchmarkError("; ".join(map(": ".join, errors.items())))
    return {name: timing.seconds for name, timing in timings.items()}


def _time_once(computation: Computation) -> tuple[float, float]:
    began = time.perf_counter()
    lazy = computation.build()
    built = time.perf_counter()
    [result] = computation.compute(lazy)
    finished = time.perf_counter()
    if computation.exact is not None:
        check_close(mgreduce.to_host(result), computation.exact, computation.tolerance)
    time.sleep(max(0.0, finished + PAUSE_SECONDS - time.perf_counter()))
    return finished - began, built - began


def _work_so_far(client: Client) -> np.ndarray:
    return np.sum(list(client.run(_tasks_and_bytes_sent).values()), axis=0)


def _tasks_and_bytes_sent(dask_worker: Any) -> tuple[int, int]:
    return dask_worker.state.executed_count, dask_worker.transfer_outgoing_bytes_total


def empty_tasks(count: int) -> list[Any]:
    return [dask.delayed(int)() for _ in range(count)]


def affordable_repeats(chunks: int, axes: Axes, repeats: int) -> int:
    """dask.array takes 2 to 3 ms a chunk, and no target needs its time beyond 512 chunks."""
    if chunks <= 512:
        return repeats if chunks < 64 else min(repeats, 3)
    return 1 if chunks <= 640 or axes is None else 0


def reduce_by(library: Any, statistic: str, array: Any, axes: Axes = None) -> Any:
    """Calls mgreduce or dask.array. "stats" stands for the four statistics, over all axes."""
    if statistic != "stats":
        return getattr(library, statistic)(array, axes)
    if library is mgreduce:
        return mgreduce.stats(array, FOUR_STATISTICS)
    return {name: getattr(array, name)() for name in FOUR_STATISTICS}


@dataclass
class Comparison:
    """A case and its timings. The fields are keys of the JSON."""

    name: str
    shape: tuple[int, ...]
    nbytes: int
    chunks: int | None = None  # None if the case failed before they were known.
    axes: Axes = None
    floor_seconds: float | None = None  # To read as many bytes on the GPU, and do nothing else.
    peer: str = DASK_ARRAY
    remark: str = ""  # How a rival ran.
    timings: dict[str, Timing] = field(default_factory=dict)
    errors: dict[str, str] = field(default_factory=dict)  # Why a library has no timing.
    skipped: dict[str, str] = field(default_factory=dict)  # The peer's forms that can't run.

    def seconds(self, name: str = OURS) -> float | None:
        return self.timings[name].seconds if name in self.timings else None

    def speed_up(self, ours: str = OURS) -> float | None:
        return ratio(self.seconds(self.peer), self.seconds(ours))


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


class Bench:
    """A suite's cluster, and its table of comparisons."""

    def __init__(self, sheet: Sheet, client: Client, settings: Settings) -> None:
        self.sheet, self.client, self.settings = sheet, client, settings

    def begin(self, title: str, peer: str = DASK_ARRAY, others: Sequence[str] = ()) -> None:
        """Starts the table, which has columns for the times of the peer and of `others`."""
        self.sheet.begin(title, f"Times the speed of {peer}")
        self._peer, self._others = peer, others

    def hold(self, stack: ExitStack, array: Any, device: Any = "auto") -> Any:
        """Keeps a Dask array on the workers until `stack` closes. Anything else passes through."""
        if isinstance(array, da.Array):
            array = mgreduce.distribute(array, device=device)
            stack.callback(self.client.cancel, futures_of(array))
        return array

    def compare(
        self,
        case: Comparison,
        build: Callable[[Any], Any],
        exact: Any,
        peer_repeats: int,
        both_routes: bool = True,
        tolerance: float = ONE_ULP,
        **others: Computation,
    ) -> None:
        """Times `build(mgreduce)`, by its route and by the graph, beside `build(dask.array)`."""
        repeats = self.settings.repeats
        ours = Computation(lambda: build(mgreduce), repeats, exact, tolerance)
        computations = {
            OURS: ours,
            OUR_GRAPH: ours._replace(repeats=repeats * both_routes, compute=dask.compute),
            **others,
            case.peer: Computation(
                lambda: build(da), min(repeats, peer_repeats), exact, PEER_TOLERANCE, dask.compute
            ),
        }
        case.errors.clear()
        case.timings = time_in_turn(self.client, computations, case.errors)

    @contextmanager
    def reporting(self, case: Comparison) -> Iterator[None]:
        """Adds `case` to the sheet after the block, or as a failure if the block raises."""
        with noting(case.errors, OURS):
            yield
        for name, error in case.errors.items():
            if name != case.peer:
                suffix = {OURS: "", OUR_GRAPH: ", by the graph"}.get(name, f", {name}")
                self.sheet.failures[case.name + suffix] = error

        def time_of(name: str) -> str:
            error = case.errors.get(name)
            return f"FAILED {error}" if error else number(case.seconds(name), 1e-3)

        ours, share = case.timings.get(OURS), ratio(case.floor_seconds, case.seconds())
        bandwidths = {name: case.nbytes / timing.seconds for name, timing in case.timings.items()}
        speed_ups = {name: case.speed_up(name) for name in (OURS, OUR_GRAPH)}
        cells = {
            "Case": ", ".join(filter(None, [case.name, case.remark])),
            "ms": time_of(OURS),
            "Call ms": number(ours.graph_seconds if ours else None, 1e-3, 2),
            "GB/s": number(bandwidths.get(OURS), 1e9, 2),
            "Of the floor": percent(share),
            "Speed-up": number(speed_ups[OURS]),
            "By the graph, ms": time_of(OUR_GRAPH),
            "Its speed-up": number(speed_ups[OUR_GRAPH]),
            f"{self._peer} ms": time_of(case.peer),
            **{f"{name.capitalize()} ms": time_of(name) for name in self._others},
        }
        derived = {"speed_up": speed_ups[OURS], "graph_speed_up": speed_ups[OUR_GRAPH]}
        record = asdict(case) | {"bandwidths": bandwidths, **derived, "share": share}
        self.sheet.add(record, cells, speed_ups)

    def judge(self, case: Comparison, bar: float | None, ours: str = OURS, name: str = "") -> None:
        """Adds the target that we reach `bar` times the peer's speed, unless `bar` is None."""
        if bar:
            subject = (name or case.name) + ", by the graph" * (ours == OUR_GRAPH)
            goal = f"{subject}: at least {bar:.3g} times the speed of {case.peer}"
            self.sheet.judge(goal, case.speed_up(ours), least=bar)
