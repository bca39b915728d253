"""`mgreduce bench kernels`: measures cases on the GPU beside their floor, and judges them.

Run as a module, in a fresh process, this prints the seconds that the first sum on a GPU takes.
"""

import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib import resources
from statistics import geometric_mean
from typing import Any

import numpy as np

from mgreduce import to_host
from mgreduce._bench import machine, report
from mgreduce._bench.analyses import Updated
from mgreduce._bench.kernels import tables
from mgreduce._bench.kernels.cpu import cpu_suite
from mgreduce._bench.kernels.peers import PEERS, Cupy, default_sum
from mgreduce._bench.kernels.tables import SUITES, Case, Suite
from mgreduce._bench.machine import Call, array_module, median_seconds, wait_for_gpu
from mgreduce._bench.operations import GROUPED, arrays_in, operation_named
from mgreduce._bench.oracle import check_statistic
from mgreduce._bench.report import OF_THE_FLOOR, OURS, Settings, Sheet, noting
from mgreduce._bench.volumes import ArraySpec, build_array

Peers = Mapping[str, Callable[..., dict[str, Call]]]  # Each is called as those in peers.py are.

# Each thread holds an array and a result, of up to 4 GiB together.
_COMPILING_THREADS = 12
_REHEARSAL_LENGTH = 5

FLOOR_SOURCE = resources.files(__package__) / "floor.cu"
_VECTOR_BYTES = 16
_BLOCK_SIZES = (256, 512, 1024)
_WAVES = (1, 2, 8, 32)  # The grid, in multiples of the blocks that the GPU holds at once.
_TRIAL_CALLS = 8

_TOLERATED_LAG = 0.05
_COLUMNS = ("floor_seconds", "seconds", "shares", "scratch_share", "notes")
_SMALL_ARRAY, _SMALL_CALLS_PER_WAIT = ArraySpec((32, 32), "float32"), 500


@dataclass
class Measurement:
    """A case and its times. The fields are keys of the JSON."""

    case: Case
    bandwidth: float | None = None  # Bytes a second of the read-only kernel on this case's buffer.
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # Why a peer has no time.
    scratch_bytes: int | None = None
    failure: str | None = None  # Why mgreduce has no time.
    output_bytes: int = 0
    label_bytes: int = 0
    idioms: dict[str, str] = field(default_factory=dict)  # The fastest, where a peer has several.

    @property
    def floor_seconds(self) -> float | None:
        nbytes = self.case.array.nbytes + self.label_bytes + self.output_bytes
        return self.bandwidth and nbytes / self.bandwidth

    @property
    def shares(self) -> dict[str, float]:
        """Each library's speed as a share of the floor's."""
        floor = self.floor_seconds
        return {name: floor / seconds for name, seconds in self.seconds.items()} if floor else {}

    @property
    def scratch_share(self) -> float | None:
        return None if self.scratch_bytes is None else self.scratch_bytes / self.case.array.nbytes


def measure_cases(cases: Sequence[Case], peers: Peers) -> Iterator[Measurement]:
    """Measures each case in turn. Neighbours with the same array share it and its bandwidth."""
    _compile_side_by_side(cases)
    built = None
    for case in cases:
        measured, errors = Measurement(case), dict[str, str]()
        with noting(errors, OURS):
            if case.array != built:
                built = None  # If building fails, the next case must build its own.
                array, buffer = build_array(case.array, array_module())
                bandwidth, built = read_bandwidth(buffer), case.array
            measured.bandwidth = bandwidth
            _measure_ours(measured, array)
        measured.failure = errors.get(OURS)
        for name in peers if case.with_peers and not errors else ():
            with noting(measured.skipped, name):
                _measure_peer(measured, name, peers[name](array, case.axes, case.operation))
        yield measured


def _measure_ours(measured: Measurement, array: Any) -> None:
    case, operation = measured.case, operation_named(measured.case.operation)
    ours = Call(operation.bind(array, case.axes), wait_for_gpu)
    result, scratch_bytes = call_with_scratch(ours.start)
    operation.check(result, array, case.axes)
    measured.output_bytes = sum(output.nbytes for output in arrays_in(result))
    keywords = GROUPED[case.operation].inputs(array)[1] if case.operation in GROUPED else {}
    measured.label_bytes = keywords["by"].nbytes if "by" in keywords else 0
    if isinstance(operation, Updated):
        measured.output_bytes *= 2  # It reads the state as well.
    del result
    machine.empty_gpu_pool()  # The peers can't use the many gigabytes that the check left there.
    measured.seconds[OURS], measured.scratch_bytes = machine.warm_seconds(ours), scratch_bytes


def _measure_peer(measured: Measurement, name: str, idioms: dict[str, Call]) -> None:
    estimates = {}
    for idiom, call in idioms.items():
        with noting(measured.skipped, f"{name}'s {idiom}" if idiom else name):
            estimates[idiom] = machine.estimate_seconds(call)
    if estimates:
        if best := min(estimates, key=estimates.__getitem__):
            measured.idioms[name] = best
        measured.seconds[name] = machine.warm_seconds(idioms[best], estimates[best])


def _compile_side_by_side(cases: Iterable[Case]) -> None:
    """Compiles on many threads, since one kernel after another would outlast all the timing.

    An error is dropped here, since the measurement raises it again and records it.
    """

    def rehearse(case: Case) -> None:
        operation, xp = operation_named(case.operation), array_module()
        operation.bind(build_array(case.array, xp)[0], case.axes)()
        if case.operation in tables.DRAWN_STATISTICS:
            # Checking a small array compiles most of the check's kernels. The CPU gives its result.
            shape = tuple(min(length, _REHEARSAL_LENGTH) for length in case.array.shape)
            small = build_array(replace(case.array, shape=shape), xp)[0]
            operation.check(operation.bind(to_host(small), case.axes)(), small, case.axes)

    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        pool.map(rehearse, cases)
    machine.empty_gpu_pool()


def call_with_scratch(start: Callable[[], Any]) -> tuple[Any, int]:
    """The CuPy arrays that `start` returns, and the most bytes that it held beyond theirs."""
    live, totals = dict[int, int](), [0]

    class Recorder(array_module().cuda.MemoryHook):  # type: ignore[misc]
        name = "mgreduce-scratch"

        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            live[mem_ptr] = mem_size
            totals.append(sum(live.values()))

        def free_postprocess(self, *, mem_ptr: int, **_: int) -> None:
            live.pop(mem_ptr, None)

    with Recorder():
        result = start()
    return result, max(0, max(totals) - sum(output.nbytes for output in arrays_in(result)))


def read_bandwidth(buffer: Any) -> float:
    """Bytes a second of a kernel that only reads an aligned buffer, with the best launch size."""
    cupy, vectors = array_module(), buffer.nbytes // _VECTOR_BYTES
    kernel = cupy.RawKernel(FLOOR_SOURCE.read_text(encoding="utf-8"), "read_only")
    arguments = (buffer, np.int64(vectors), cupy.empty(1, np.uint32))
    multiprocessors = buffer.device.attributes["MultiProcessorCount"]
    launches = []
    for threads in _BLOCK_SIZES:
        resident = multiprocessors * cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            kernel.kernel.ptr, threads, 0
        )
        for waves in _WAVES:
            start = partial(kernel, (resident * waves,), (threads,), arguments)
            launches.append(Call(start, wait_for_gpu))

    # An idle GPU needs a few milliseconds to raise its clocks.
    median_seconds(launches[0], rounds=1)
    best = min(launches, key=lambda launch: median_seconds(launch, _TRIAL_CALLS, rounds=1))
    return vectors * _VECTOR_BYTES / median_seconds(best)


def run(settings: Settings, sheets: dict[str, Sheet]) -> str:
    needs_gpu = sorted({name != "cpu" for name in sheets}, reverse=True)
    devices = [machine.device_name(on_gpu, "run only --suite cpu") for on_gpu in needs_gpu]
    suites = {name: SUITES[name] for name in sheets if name in SUITES}
    if drawn := suites.get("random"):
        suites["random"] = drawn._replace(
            title=f"{drawn.title} (seed {settings.seed})",
            cases=tables.random_cases(settings.seed, settings.count),
            with_peers=settings.random_peers,  # The peers compile anew for most drawn cases.
        )
    peers = _load_peers(settings, any(suite.with_peers for suite in suites.values()))
    for name, sheet in list(sheets.items()):
        if name == "overhead":
            _overhead_suite(sheet)
        elif name == "cpu":
            cpu_suite(sheet, settings.matches)
        elif cases := [case for case in suites[name].cases if settings.matches(str(case))]:
            beside = {"default sum": default_sum} if name == "reproducible" else {}
            timed = peers if suites[name].with_peers else beside
            sheet.begin(suites[name].title, _COLUMNS, ["shares"], [OURS, *timed])
            done = [_add(sheet, measured) for measured in measure_cases(cases, timed)]
            _sum_up(sheet, done)
            _judge(sheet, suites[name], done)
        if not (sheet.points or sheet.failures):
            del sheets[name]
    if not sheets:
        texts = " or ".join(settings.match)
        raise machine.BenchmarkError(f"no case's name has {texts}. Change --match.")
    return " and ".join(devices)


def _load_peers(settings: Settings, are_wanted: bool) -> Peers:
    """The peers that `--peers` names, or else all that load. The settings record which did."""
    peers, absent = {}, dict[str, str]()
    for name in (PEERS if settings.peers is None else settings.peers) if are_wanted else ():
        with noting(absent, name):
            peers[name] = PEERS[name]()
        if absent and settings.peers:
            raise machine.BenchmarkError(
                f"the peer {name} can't run ({absent[name]}). "
                "Install its CUDA build, or leave it out of --peers."
            )
    report.print_list(f"Left out {name}: {reason}" for name, reason in absent.items())
    settings.peers, settings.absent_peers = list(peers), absent
    return peers


def _add(sheet: Sheet, measured: Measurement) -> Measurement:
    name, idioms = str(measured.case), ", ".join(map(" by ".join, measured.idioms.items()))
    record = {"name": name, **asdict(measured)}
    record["skips_elements"] = measured.case.array.skips_elements
    record |= {key: getattr(measured, key) for key in ("floor_seconds", "shares", "scratch_share")}
    sheet.add(record, notes=f"FAILED {measured.failure}" if measured.failure else idioms)
    if measured.failure:
        sheet.failures[name] = measured.failure
    return measured


def _sum_up(sheet: Sheet, done: Sequence[Measurement]) -> None:
    """Prints and records each library's scores, and where we are behind."""
    speeds = [measured.bandwidth / 1e9 for measured in done if measured.bandwidth] or [0.0]
    lines = [f"The read-only kernel reached {min(speeds):,.0f} to {max(speeds):,.0f} GB/s."]
    for kind, skips in ("dense", False), ("skipping", True):
        alike = [measured for measured in done if measured.case.array.skips_elements == skips]
        sheet.summary[kind] = {}
        for name in {name: None for measured in alike for name in measured.shares}:
            shares = [(one.shares[name], str(one.case)) for one in alike if name in one.shares]
            mean, (worst, where) = geometric_mean(share for share, _ in shares), min(shares)
            score = {"geometric_mean": mean, "worst": worst, "worst_case": where}
            sheet.summary[kind][name] = {"cases": len(shares), **score}
            lines.append(f"{name}, {kind}: geometric mean {mean:.1%}, worst {worst:.2%} ({where})")
    ratios = sheet.summary["time_ratios"] = {
        peer: geometric_mean(m.seconds[OURS] / m.seconds[peer] for m in done if peer in m.seconds)
        for peer in {name: None for measured in done for name in measured.seconds if name != OURS}
    }
    lags = sheet.summary["behind"] = _lags(done, ratios)
    lines += [f"{OURS} takes {ratio:.2f} times as long as {peer}" for peer, ratio in ratios.items()]
    lines += [f"{lag['extra_time']:.1%} behind {lag['peer']}: {lag['case']}" for lag in lags]
    for measured in done:
        case, skipped = measured.case, measured.skipped
        lines += [f"{peer} can't run {case}. {why}" for peer, why in skipped.items()]
    report.print_list(lines)


def _lags(done: Sequence[Measurement], peers: Collection[str]) -> list[report.Record]:
    """The cases in which we are further behind the fastest of `peers` than is tolerated."""
    lags = []
    for measured in done:
        if times := [(measured.seconds[peer], peer) for peer in peers if peer in measured.seconds]:
            seconds, fastest = min(times)
            if (extra_time := measured.seconds[OURS] / seconds - 1) > _TOLERATED_LAG:
                lags.append({"case": str(measured.case), "peer": fastest, "extra_time": extra_time})
    return lags


def _judge(sheet: Sheet, suite: Suite, done: Sequence[Measurement]) -> None:
    right = [measured for measured in done if not measured.failure]
    # Memory moves in whole sectors, so a view that skips elements may never reach its floor.
    dense = [measured for measured in right if not measured.case.array.skips_elements]
    prefix, seconds = "Dense: " * (dense != right), {f.case: f.seconds[OURS] for f in dense}
    for measured in dense:
        name, times = str(measured.case), {n: t for n, t in measured.seconds.items() if n != OURS}
        sheet.judge(name, measured.shares[OURS], measured.case.bar, OF_THE_FLOOR)
        if measured.case.bar and suite.must_lead and times:
            unit = f"times the best speed of {', '.join(times)}"
            sheet.judge(name, min(times.values()) / measured.seconds[OURS], 1, unit)
    for case, (base, most) in tables.RELATIVE_BARS.items():
        if slowdown := report.ratio(seconds.get(case), seconds.get(base)):
            sheet.judge(str(case), slowdown, most, "times the normal median's time", at_most=True)
    if score := sheet.summary["dense"].get(OURS):
        sheet.judge(f"{prefix}Geometric mean", score["geometric_mean"], suite.mean, OF_THE_FLOOR)
        sheet.judge(f"{prefix}Worst case", score["worst"], suite.worst, OF_THE_FLOOR)
    if rivals := [peer for peer in sheet.summary["dense"] if peer in suite.rivals]:
        goal = f"{prefix}No case over {_TOLERATED_LAG:.0%} behind {' or '.join(rivals)}"
        sheet.target(goal, f"{len(lags := _lags(dense, rivals))} behind", not lags)
    if suite.limits_scratch and right:
        scratch = max(measured.scratch_share or 0 for measured in right)
        sheet.judge("Scratch, partials included", scratch, 0.01, "% of the input", at_most=True)
    sheet.target("Every value right", f"{len(right)} of {len(done)}", len(right) == len(done))


def _overhead_suite(sheet: Sheet) -> None:
    """The cost of a call that has almost nothing to read, and of a process's first."""
    sheet.begin("Overhead", ["seconds"], ["seconds"], [OURS, "cupy"])
    array, _ = build_array(_SMALL_ARRAY, array_module())
    for case in tables.cases_of(_SMALL_ARRAY, axes=[None, (0,), (1,)]):
        with noting(sheet.failures, str(case)):
            ours, cupy = default_sum(array, case.axes)[""], Cupy()(array, case.axes, "sum")[""]
            check_statistic("sum", ours.start(), array, case.axes)
            cupy.wait(cupy.start())
            calls = {OURS: ours, "cupy": cupy}
            seconds = {name: median_seconds(calls[name], _SMALL_CALLS_PER_WAIT) for name in calls}
            sheet.add({"name": str(case), "seconds": seconds})
    slowest = max((record["seconds"][OURS] * 1e6 for record in sheet.cases), default=None)
    sheet.judge("A small array", slowest, 25, "µs a call", at_most=True)
    with noting(sheet.failures, "the first call in a fresh process"):
        first = sheet.summary["first_call_seconds"] = first_call_seconds()
        sheet.judge("The first call, with nothing cached", first, 2, "s", at_most=True)


def first_call_seconds() -> float:
    """The first sum of a fresh process whose kernel caches, ours and those below, are empty."""
    with tempfile.TemporaryDirectory() as empty:
        caches = {"MGREDUCE_CACHE_DIR": empty, "CUPY_CACHE_DIR": empty, "CUDA_CACHE_DISABLE": "1"}
        return float(machine.run_python("-m", __name__, **caches).split()[-1])


if __name__ == "__main__":
    # This starts the CUDA context, and compiles nothing.
    zeros = array_module().zeros((256, 256, 256), "float32")
    wait_for_gpu()
    print(median_seconds(default_sum(zeros, None)[""], calls=1, rounds=1))
