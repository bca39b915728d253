"""Checks and times cases on the GPU, and counts the scratch that each takes from CuPy's pool."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from mgreduce import to_host
from mgreduce._bench.arrays import build_array
from mgreduce._bench.groups import GROUPED, inputs
from mgreduce._bench.kernels.cases import DRAWN_STATISTICS, Case
from mgreduce._bench.kernels.floor import read_bandwidth
from mgreduce._bench.kernels.operations import arrays_in, operation_named
from mgreduce._bench.machine import array_module, empty_gpu_pool, wait_for_gpu
from mgreduce._bench.report import OURS, noting
from mgreduce._bench.timing import Call, estimate_seconds, warm_seconds

Peers = Mapping[str, Callable[..., dict[str, Call]]]  # Each is called as those in peers.py are.

# Each thread holds an array and a result, of up to 4 GiB together.
_COMPILING_THREADS = 12
_REHEARSAL_LENGTH = 5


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
        found, errors = Measurement(case), dict[str, str]()
        with noting(errors, OURS):
            if case.array != built:
                built = None  # It stays so if this array fails.
                array, buffer = build_array(case.array, array_module())
                bandwidth, built = read_bandwidth(buffer), case.array
            found.bandwidth = bandwidth
            _measure_ours(found, array)
        found.failure = errors.get(OURS)
        for name in peers if case.with_peers and not errors else ():
            with noting(found.skipped, name):
                _measure_peer(found, name, peers[name](array, case.axes, case.operation))
        yield found


def _measure_ours(found: Measurement, array: Any) -> None:
    case, operation = found.case, operation_named(found.case.operation)
    ours = Call(operation.bind(array, case.axes), wait_for_gpu)
    result, scratch_bytes = call_with_scratch(ours.start)
    operation.check(result, array, case.axes)
    found.output_bytes = sum(output.nbytes for output in arrays_in(result))
    keywords = inputs(GROUPED[case.operation], array)[1] if case.operation in GROUPED else {}
    found.label_bytes = keywords["by"].nbytes if "by" in keywords else 0
    del result
    empty_gpu_pool()  # The peers can't use the many gigabytes that the check left there.
    found.seconds[OURS], found.scratch_bytes = warm_seconds(ours), scratch_bytes


def _measure_peer(found: Measurement, name: str, idioms: dict[str, Call]) -> None:
    estimates = {}
    for idiom, call in idioms.items():
        with noting(found.skipped, f"{name}'s {idiom}" if idiom else name):
            estimates[idiom] = estimate_seconds(call)
    if estimates:
        if best := min(estimates, key=estimates.__getitem__):
            found.idioms[name] = best
        found.seconds[name] = warm_seconds(idioms[best], estimates[best])


def _compile_side_by_side(cases: Iterable[Case]) -> None:
    """Compiling one kernel after another would take longer than all the timing.

    An error is dropped here, since measuring meets and records it.
    """
    xp = array_module()

    def call(case: Case) -> None:
        operation_named(case.operation).bind(build_array(case.array, xp)[0], case.axes)()

    def check(case: Case) -> None:
        """CuPy compiles most of the same kernels for a small array, which the CPU reduces."""
        shape = tuple(min(length, _REHEARSAL_LENGTH) for length in case.array.shape)
        array = build_array(replace(case.array, shape=shape), xp)[0]
        operation = operation_named(case.operation)
        operation.check(operation.bind(to_host(array), case.axes)(), array, case.axes)

    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        for case in cases:
            pool.submit(call, case)
            if case.operation in DRAWN_STATISTICS:
                pool.submit(check, case)
    empty_gpu_pool()


def call_with_scratch(start: Callable[[], Any]) -> tuple[Any, int]:
    """The CuPy arrays that `start` returns, and the peak bytes of its other allocations."""
    import cupy

    events: list[tuple[int, int]] = []

    class Recorder(cupy.cuda.MemoryHook):
        name = "mgreduce-scratch"

        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            events.append((mem_ptr, mem_size))

        def free_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            events.append((mem_ptr, -mem_size))

    with Recorder():
        result = start()
    outputs = [(output.data.ptr, output.nbytes) for output in arrays_in(result)]
    return result, peak_scratch(events, outputs)


def peak_scratch(events: Sequence[tuple[int, int]], results: Iterable[tuple[int, int]]) -> int:
    """The most bytes alive at once among the blocks in `events`, without those of `results`.

    Both hold an address and a number of bytes, which is negative where a block is freed.
    """
    result_bytes: Counter[int] = Counter()
    for result_address, nbytes in results:
        # The pool reuses addresses, so a result lies in the last block that covers its address.
        for index, (address, size) in reversed(list(enumerate(events))):
            if address <= result_address < address + size:
                result_bytes[index] += nbytes
                break
    live: dict[int, int] = {}
    peak = 0
    for index, (address, size) in enumerate(events):
        if size < 0:
            live.pop(address, None)
        else:
            live[address] = size - result_bytes[index]
            peak = max(peak, sum(live.values()))
    return peak
