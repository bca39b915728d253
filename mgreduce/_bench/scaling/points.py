"""A sum's time on a cluster of one size, measured or projected."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from mgreduce._bench.oracle import Axes
from mgreduce._bench.scaling.model import CostModel
from mgreduce._bench.table import describe_axes
from mgreduce._bench.workers import Work

PROJECTED_COUNTS = (8, 64)


@dataclass(frozen=True)
class Point:
    suite: str
    axes: Axes
    worker_count: int
    nbytes: int
    chunks: int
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
    """What the model expects with a device for each worker, from the smallest cluster upwards.

    It takes clusters of two sizes to tell how the work grows.
    """
    for series in dict.fromkeys(point.series for point in measured):
        points = [point for point in measured if point.series == series]
        if len(points) < 2:
            continue
        larger = [count for count in PROJECTED_COUNTS if count > points[-1].worker_count]
        for point in [
            points[0],
            *(_extrapolate(points[-2], points[-1], count) for count in larger),
        ]:
            seconds = model.seconds(point.work, point.chunks, point.nbytes, point.worker_count)
            yield replace(point, seconds=seconds, model_seconds=seconds, samples=())


def _extrapolate(fewer: Point, more: Point, count: int) -> Point:
    """Tasks are linear in the workers n. The bytes sent for each byte read are linear in 1/n,
    since one worker keeps its part of the result."""
    low, high = fewer.worker_count, more.worker_count
    tasks_a_worker = max(more.work.tasks - fewer.work.tasks, 0) / (high - low)
    low_share, high_share = (point.work.bytes_sent / point.nbytes for point in (fewer, more))
    onwards = (1 / high - 1 / count) / (1 / low - 1 / high)
    share = high_share + max(high_share - low_share, 0) * onwards
    growth = count / high if more.suite == "weak" else 1
    nbytes = round(more.nbytes * growth)
    work = Work(round(more.work.tasks + tasks_a_worker * (count - high)), round(share * nbytes))
    chunks = round(more.chunks * growth)
    return replace(more, worker_count=count, nbytes=nbytes, chunks=chunks, work=work)
