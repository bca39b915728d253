"""A sum's time on a cluster of one size, measured or projected."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mgreduce._bench.oracle import Axes
from mgreduce._bench.scaling.model import CostModel, extrapolate_work
from mgreduce._bench.table import describe_axes
from mgreduce._bench.workers import Work

PROJECTED_COUNTS = (8, 64)


@dataclass(frozen=True)
class Point:
    suite: str
    axes: Axes
    worker_count: int
    nbytes: int
    work: Work
    seconds: float
    model_seconds: float
    samples: tuple[float, ...] = ()  # Empty in a projection.

    @property
    def series(self) -> tuple[str, Axes]:
        return self.suite, self.axes

    @property
    def bandwidth(self) -> float:
        return self.nbytes / self.seconds

    @property
    def model_error(self) -> float:
        return self.model_seconds / self.seconds - 1

    def speed_up(self, base: "Point") -> float:
        """By bytes a second, so that it means the same in strong and in weak scaling."""
        return self.bandwidth / base.bandwidth

    def efficiency(self, base: "Point") -> float:
        return self.speed_up(base) * base.worker_count / self.worker_count

    def to_record(self, base: "Point") -> dict[str, Any]:
        record = asdict(self)
        del record["suite"], record["work"]
        record |= self.work._asdict() | {
            "bandwidth": self.bandwidth,
            "speed_up": self.speed_up(base),
            "efficiency": self.efficiency(base),
        }
        if self.samples:
            return {"name": str(self), **record, "model_error": self.model_error}
        del record["samples"], record["seconds"]
        return {"name": str(self), **record}

    def __str__(self) -> str:
        return name_point(self.suite, self.axes, self.worker_count)


def name_point(suite: str, axes: Axes, worker_count: int) -> str:
    return f"{suite}, {describe_axes(axes)}, {worker_count} worker{'s' * (worker_count > 1)}"


def base_of(point: Point, measured: Sequence[Point]) -> Point:
    """The smallest cluster's point in the same series. `measured` is in rising order."""
    return next(each for each in measured if each.series == point.series)


def project(measured: Sequence[Point], model: CostModel) -> Iterator[Point]:
    """What the model expects beyond the clusters measured, with a device for each worker."""
    for series in dict.fromkeys(point.series for point in measured):
        points = [point for point in measured if point.series == series]
        largest = points[-1]
        for count in PROJECTED_COUNTS:
            if count < largest.worker_count:
                continue
            grows = largest.suite == "weak"
            nbytes = largest.nbytes * count // largest.worker_count if grows else largest.nbytes
            work = extrapolate_work({point.worker_count: point.work for point in points}, count)
            seconds = model.seconds(work, nbytes, count)
            yield replace(
                largest,
                worker_count=count,
                nbytes=nbytes,
                work=work,
                seconds=seconds,
                model_seconds=seconds,
                samples=(),
            )
