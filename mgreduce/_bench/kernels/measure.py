"""Checks and times cases on the GPU, and counts the scratch that each takes from CuPy's pool."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Any, NamedTuple

from mgreduce import to_host
from mgreduce._bench.arrays import build_array
from mgreduce._bench.errors import one_line
from mgreduce._bench.kernels.cases import DRAWN_STATISTICS, Case
from mgreduce._bench.kernels.floor import read_bandwidth
from mgreduce._bench.kernels.libraries import Peer, empty_cupy_pool, wait_for_cupy
from mgreduce._bench.kernels.operations import arrays_in, operation_named
from mgreduce._bench.machine import array_module
from mgreduce._bench.report import OURS
from mgreduce._bench.timing import Call, estimate_seconds, warm_seconds

# Each thread holds an array and a result, of up to 4 GiB together.
_COMPILING_THREADS = 12
_REHEARSAL_LENGTH = 5


@dataclass(frozen=True)
class Measurement:
    case: Case
    bandwidth: float | None  # Bytes a second of the read-only kernel on this case's buffer.
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # Why a peer has no time.
    scratch_bytes: int | None = None
    failure: str | None = None  # Why mgreduce has no time.
    output_bytes: int = 0
    label_bytes: int = 0
    idioms: dict[str, str] = field(default_factory=dict)  # The fastest, where a peer has several.

    @property
    def floor_seconds(self) -> float | None:
        if self.bandwidth is None:
            return None
        return (self.case.array.nbytes + self.label_bytes + self.output_bytes) / self.bandwidth

    @property
    def shares(self) -> dict[str, float]:
        """Each library's speed as a share of the floor's."""
        floor = self.floor_seconds
        return {name: floor / seconds for name, seconds in self.seconds.items()} if floor else {}

    @property
    def scratch_share(self) -> float | None:
        return None if self.scratch_bytes is None else self.scratch_bytes / self.case.array.nbytes

    def to_record(self) -> dict[str, Any]:
        return {
            "name": str(self.case),
            **asdict(self),
            "skips_elements": self.case.array.skips_elements,
            "floor_seconds": self.floor_seconds,
            "shares": self.shares,
            "scratch_share": self.scratch_share,
        }


def measure_cases(cases: Sequence[Case], peers: Mapping[str, Peer]) -> Iterator[Measurement]:
    """Measure each case in turn. Neighbours with the same array share it and its bandwidth."""
    _compile_side_by_side(cases)
    for spec, neighbours in groupby(cases, key=lambda case: case.array):
        sharing = list(neighbours)
        try:
            array, buffer = build_array(spec, array_module(on_gpu=True))
            bandwidth = read_bandwidth(buffer)
        except Exception as error:
            yield from (Measurement(case, None, failure=one_line(error)) for case in sharing)
            continue
        for case in sharing:
            yield _measure(case, array, bandwidth, peers)


def _compile_side_by_side(cases: Iterable[Case]) -> None:
    """Compiling one kernel after another would take longer than all the timing.

    An error is dropped here, since measuring meets and records it.
    """
    xp = array_module(on_gpu=True)

    def call(case: Case) -> None:
        operation_named(case.operation).bind(build_array(case.array, xp)[0], case.axes)()

    def check(case: Case) -> None:
        """CuPy compiles most of the same kernels for a small array, which the CPU reduces."""
        shape = tuple(min(length, _REHEARSAL_LENGTH) for length in case.array.shape)
        array = build_array(replace(case.array, shape=shape), xp)[0]
        operation = operation_named(case.operation)
        operation.check(operation.bind(to_host(array), case.axes)(), array, case.axes, xp)

    with ThreadPoolExecutor(_COMPILING_THREADS) as pool:
        for case in cases:
            pool.submit(call, case)
            if case.operation in DRAWN_STATISTICS:
                pool.submit(check, case)
    empty_cupy_pool()


def _measure(case: Case, array: Any, bandwidth: float, peers: Mapping[str, Peer]) -> Measurement:
    # Errors are recorded instead of raised, so that one bad case doesn't hide the others.
    operation = operation_named(case.operation)
    try:
        ours = Call(operation.bind(array, case.axes), wait_for_cupy)
        result, scratch_bytes = call_with_scratch(ours.start)
        operation.check(result, array, case.axes, array_module(on_gpu=True))
        output_bytes = sum(each.nbytes for each in arrays_in(result))
        label_bytes = operation.label_bytes(array)
        del result
        empty_cupy_pool()  # The peers can't use the many gigabytes that the check left there.
        seconds = {OURS: warm_seconds(ours)}
    except Exception as error:
        return Measurement(case, bandwidth, failure=one_line(error))

    skipped, idioms = {}, {}
    for name, peer in peers.items() if case.with_peers else ():
        try:
            calls = peer(array, case.axes, case.operation)
            if isinstance(calls, Call):
                seconds[name] = warm_seconds(calls)
                continue
            estimates = {}
            for idiom, call in calls.items():
                try:
                    estimates[idiom] = estimate_seconds(call)
                except Exception as error:
                    skipped[f"{name}'s {idiom}"] = one_line(error)
            if estimates:
                idioms[name] = best = min(estimates, key=estimates.__getitem__)
                seconds[name] = warm_seconds(calls[best], estimates[best])
        except Exception as error:
            skipped[name] = one_line(error)
    sizes = output_bytes, label_bytes
    return Measurement(case, bandwidth, seconds, skipped, scratch_bytes, None, *sizes, idioms)


class PoolEvent(NamedTuple):
    address: int
    size: int  # Negative when the block is freed.


def call_with_scratch(start: Callable[[], Any]) -> tuple[Any, int]:
    """The CuPy arrays that `start` returns, and the peak bytes of its other allocations."""
    import cupy

    events: list[PoolEvent] = []

    class Recorder(cupy.cuda.MemoryHook):
        name = "mgreduce-scratch"

        def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            events.append(PoolEvent(mem_ptr, mem_size))

        def free_postprocess(self, *, mem_ptr: int, mem_size: int, **_: int) -> None:
            events.append(PoolEvent(mem_ptr, -mem_size))

    with Recorder():
        result = start()
    return result, peak_scratch(
        events, [(each.data.ptr, each.nbytes) for each in arrays_in(result)]
    )


def peak_scratch(events: Sequence[PoolEvent], results: Iterable[tuple[int, int]]) -> int:
    """The most bytes alive at once among the blocks in `events`, less the results' own.

    Each result is given as its address and its bytes.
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
