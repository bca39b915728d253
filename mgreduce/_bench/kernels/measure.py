"""Checks and times cases on the GPU."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from itertools import groupby
from typing import Any

from mgreduce._bench.arrays import build_array
from mgreduce._bench.errors import one_line
from mgreduce._bench.kernels.cases import Case
from mgreduce._bench.kernels.floor import read_bandwidth
from mgreduce._bench.kernels.libraries import Peer, our_sum
from mgreduce._bench.kernels.scratch import call_with_scratch
from mgreduce._bench.oracle import check_sum
from mgreduce._bench.report import OURS
from mgreduce._bench.timing import warm_seconds


@dataclass(frozen=True)
class Measurement:
    case: Case
    bandwidth: float  # Bytes a second of the read-only kernel on this case's buffer.
    seconds: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # Why a peer has no time.
    scratch_bytes: int | None = None
    failure: str | None = None  # Why mgreduce has no time.

    @property
    def floor_seconds(self) -> float:
        return (self.case.array.nbytes + self.case.output_bytes) / self.bandwidth

    @property
    def shares(self) -> dict[str, float]:
        """Each library's speed as a share of the floor's."""
        return {name: self.floor_seconds / seconds for name, seconds in self.seconds.items()}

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


def measure_cases(cases: Iterable[Case], peers: Mapping[str, Peer]) -> Iterator[Measurement]:
    """Measure each case in turn. Neighbours with the same array share it and its bandwidth."""
    import cupy

    for spec, sharing in groupby(cases, key=lambda case: case.array):
        array, buffer = build_array(spec, cupy)
        bandwidth = read_bandwidth(buffer)
        for case in sharing:
            yield _measure(case, array, bandwidth, peers)


def _measure(case: Case, array: Any, bandwidth: float, peers: Mapping[str, Peer]) -> Measurement:
    import cupy

    # Errors are recorded instead of raised, so that one bad case doesn't hide the others.
    ours = our_sum(array, case.axes)
    try:
        result, scratch_bytes = call_with_scratch(ours.start)
        check_sum(result, array, case.axes, cupy)
    except Exception as error:
        return Measurement(case, bandwidth, failure=one_line(error))
    del result

    seconds, skipped = {OURS: warm_seconds(ours)}, {}
    for name, peer in peers.items():
        try:
            seconds[name] = warm_seconds(peer(array, case.axes))
        except Exception as error:
            skipped[name] = one_line(error)
    return Measurement(case, bandwidth, seconds, skipped, scratch_bytes)
