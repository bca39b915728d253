"""Times lazy computations on a cluster, from the call to the result, and ours beside a peer's."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from distributed import Client, futures_of

import mgreduce
from mgreduce._bench import clusters, report
from mgreduce._bench.machine import BenchmarkError, device_name
from mgreduce._bench.oracle import FOUR_STATISTICS, ONE_ULP, PEER_TOLERANCE, Axes, check_close
from mgreduce._bench.report import DASK_ARRAY, OUR_GRAPH, OUR_LOOP, OURS, noting, ratio

# Between calls. Without it the scheduler hands back the last result, or is still clearing it away.
PAUSE_SECONDS = 0.15


class Computation(NamedTuple):
    build: Callable[[], Any]  # Returns what `compute` takes.
    repeats: int  # The first pays for compiling, which a median of three or more leaves out.
    exact: Any = None  # None leaves the result unchecked.
    tolerance: float = ONE_ULP
    compute: Callable[[Any], Any] = mgreduce.compute  # Returns a sequence of one result.
    check: Callable[[Any, Any, float], None] = check_close
    within: Callable[[], Any] = nullcontext  # Makes a context for each call, which isn't timed.
    calls: int = 1  # A sample is the median of so many calls, with no pause between them.


@dataclass(frozen=True)
class Timing:
    seconds: float  # The median of the samples.
    graph_seconds: float  # The part of that spent in the call, which builds the lazy result.
    samples: list[float]
    tasks: int  # As the workers counted them.
    bytes_sent: int  # To other workers and to the client.


def time_in_turn(
    client: Client | None,
    computations: Mapping[str, Computation],
    errors: dict[str, str],
    enough_seconds: float = math.inf,
) -> dict[str, Timing]:
    """The timing of each computation that was right every time. The others are added to `errors`.

    They take turns, so that a change in the machine's speed falls on all alike. One that has
    taken `enough_seconds` in all isn't repeated.
    """
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in computations}
    timings, work = {}, dict[str, list[int]]()
    for repeat in range(max(computation.repeats for computation in computations.values())):
        for name, computation in computations.items():
            spent = sum(seconds for seconds, _ in samples[name])
            if name not in errors and repeat < computation.repeats and spent < enough_seconds:
                with noting(errors, name):
                    before = None if repeat else _work_so_far(client)
                    samples[name].append(_time_once(computation))
                    work[name] = work.get(name) or (_work_so_far(client) - before).tolist()
                    whole, building = zip(*samples[name], strict=True)
                    timings[name] = Timing(median(whole), median(building), [*whole], *work[name])
    return {name: timing for name, timing in timings.items() if name not in errors}


def seconds_in_turn(client: Client, computations: Mapping[str, Computation]) -> dict[str, float]:
    """The median seconds from `time_in_turn`. It is an error if any computation fails."""
    timings = time_in_turn(client, computations, errors := dict[str, str]())
    if errors:
        raise BenchmarkError("; ".join(map(": ".join, errors.items())))
    return {name: timing.seconds for name, timing in timings.items()}


def _time_once(computation: Computation) -> tuple[float, float]:
    whole, building = [], []
    for _ in range(computation.calls):
        with computation.within():
            began = time.perf_counter()
            lazy = computation.build()
            built = time.perf_counter()
            [result] = computation.compute(lazy)
            finished = time.perf_counter()
        whole.append(finished - began)
        building.append(built - began)
    if computation.exact is not None:
        computation.check(mgreduce.to_host(result), computation.exact, computation.tolerance)
    time.sleep(max(0.0, finished + PAUSE_SECONDS - time.perf_counter()))
    return median(whole), median(building)


def _work_so_far(client: Client | None) -> Any:
    def count(dask_worker: Any) -> tuple[int, int]:
        return dask_worker.state.executed_count, dask_worker.transfer_outgoing_bytes_total

    return np.sum(list(client.run(count).values()) if client else [(0, 0)], axis=0)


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


class Bars(NamedTuple):
    """The speeds that a comparison should reach. None is no bar. All but `cpu` hold on a GPU."""

    direct: float | None = None  # Times the peer's speed.
    graph: float | None = None  # As `direct`, through dask.compute.
    cpu: float | None = None  # As `direct`, on the CPU.
    share: float | None = None  # Of the floor's speed.
    gb_a_second: float | None = None
    looped: float | None = None  # As `direct`, for calls with no pause between them.
    looped_share: float | None = None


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


@dataclass
class Bench:
    """A suite's cluster, and its table of comparisons."""

    sheet: report.Sheet
    client: Any  # None where a suite runs on threads.
    settings: report.Settings

    def begin(self, title: str, rivals: Sequence[str] = (DASK_ARRAY,)) -> None:
        """Starts a table of our times and the rivals'. "peer" stands for each case's own."""
        speed_ups, series = ["speed_up", "graph_speed_up"], [OURS, OUR_GRAPH, *rivals]
        keys = ["seconds", "call_seconds", "bandwidth", "share", *speed_ups, "notes"]
        self.sheet.begin(title, keys, speed_ups, series)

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
        repeats, peer_repeats = self.settings.repeats, min(self.settings.repeats, peer_repeats)
        ours = Computation(partial(build, mgreduce), repeats, exact, tolerance)
        graph = ours._replace(repeats=repeats * both_routes, compute=dask.compute)
        by_peer = Computation(partial(build, da), peer_repeats, exact, PEER_TOLERANCE, dask.compute)
        computations = {OURS: ours, OUR_GRAPH: graph, **others, case.peer: by_peer}
        case.errors.clear()
        case.timings = time_in_turn(self.client, computations, case.errors)

    @contextmanager
    def reporting(self, case: Comparison, bars: Bars) -> Iterator[None]:
        """Adds `case` and its targets to the sheet after the block, or its failure."""
        with noting(case.errors, OURS):
            yield
        for name in filter(case.peer.__ne__, case.errors):
            suffix = {OURS: "", OUR_GRAPH: ", by the graph"}.get(name, f", {name}")
            self.sheet.failures[case.name + suffix] = case.errors[name]

        seconds = {name: timing.seconds for name, timing in case.timings.items()}
        bandwidths = {name: case.nbytes / seconds[name] for name in seconds}
        direct, graph = (ratio(seconds.get(case.peer), seconds.get(n)) for n in (OURS, OUR_GRAPH))
        share = ratio(case.floor_seconds, seconds.get(OURS))
        record = {"bandwidths": bandwidths, "speed_up": direct, "graph_speed_up": graph}
        errors = [f"{name} FAILED {error}" for name, error in case.errors.items()]
        self.sheet.add(
            asdict(case) | record | {"share": share},
            seconds=seconds | {"peer": seconds.get(case.peer)},
            call_seconds=case.timings[OURS].graph_seconds if OURS in seconds else None,
            bandwidth=bandwidths.get(OURS),
            notes="; ".join(filter(None, [case.remark, *errors])),
        )
        bars = bars if self.settings.on_gpu else Bars(direct=bars.cpu)
        judge, unit = self.sheet.judge, f"times the speed of {case.peer}"
        judge(case.name, direct, bars.direct, unit)
        judge(case.name, share, bars.share, report.OF_THE_FLOOR)
        looped, name = seconds.get(OUR_LOOP), f"{case.name}, in a loop"
        judge(name, ratio(seconds.get(case.peer), looped), bars.looped, unit)
        judge(name, ratio(case.floor_seconds, looped), bars.looped_share, report.OF_THE_FLOOR)
        judge(f"{case.name}, by the graph", graph, bars.graph, unit)
        judge(case.name, ratio(bandwidths.get(OURS), 1e9), bars.gb_a_second, "GB/s")


def run_suites(
    settings: report.Settings, sheets: dict[str, report.Sheet], suites: Mapping[str, Any]
) -> str:
    """Runs, in their order and on one new cluster, the suites that have a sheet."""
    device = device_name(settings.on_gpu)
    with clusters.connect(settings) as client:
        threads = client.nthreads()
        settings.worker_count, settings.thread_count = len(threads), sum(threads.values())
        for name in filter(sheets.__contains__, suites):
            suites[name](Bench(sheets[name], client, settings))
    return device
