"""A sum's time on a cluster of one size, measured or projected."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from mgreduce._bench.oracle import Axes
from mgreduce._bench.scaling.model import CostModel, load_of
from mgreduce._bench.settings import ScalingSettings
from mgreduce._bench.table import describe_axes
from mgreduce._bench.volumes import cube_side
from mgreduce._bench.workers import Work
from mgreduce._core.request import Shape

# Up to 8 workers finish their own part of a sum over axis 1, and all share one over axis 0.
AXES: tuple[Axes, ...] = (None, (1,), (0,))
_GRID = (8, 4, 2)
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
    dask_array_seconds: float | None = None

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

    def dask_array_speed_up(self, base: "Point") -> float | None:
        if not (self.dask_array_seconds and base.dask_array_seconds):
            return None
        return self.nbytes / base.nbytes * base.dask_array_seconds / self.dask_array_seconds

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
        del record["samples"], record["seconds"], record["dask_array_seconds"]
        return {"name": str(self), **record}

    def __str__(self) -> str:
        return name_point(self.suite, self.axes, self.worker_count)


def name_point(suite: str, axes: Axes, worker_count: int) -> str:
    return f"{suite}, {describe_axes(axes)}, {worker_count} worker{'s' * (worker_count > 1)}"


def geometry(settings: ScalingSettings, suite: str, count: int) -> tuple[Shape, Shape]:
    """The volume's shape on `count` workers, and its chunks'."""
    weak = suite == "weak"
    side = cube_side(settings.weak_size if weak else settings.size, max(_GRID))
    return (side * count if weak else side, side, side), tuple(side // n for n in _GRID)


def base_of(point: Point, measured: Sequence[Point]) -> Point:
    """The smallest cluster's point in the same series. `measured` is in rising order."""
    return next(each for each in measured if each.series == point.series)


def project(settings: ScalingSettings, model: CostModel) -> Iterator[Point]:
    """What the model expects with a device for each worker, from the smallest cluster upwards."""
    measured = max(settings.gpus) if settings.workers == "gpu" else min(settings.gpus)
    counts = [min(settings.gpus), *(count for count in PROJECTED_COUNTS if count > measured)]
    for suite in settings.suites:
        for axes in AXES:
            for count in counts:
                load = load_of(*geometry(settings, suite, count), axes, count)
                work = Work(load.tasks, load.bytes_to_client + load.bytes_between_workers)
                seconds = model.seconds(load, devices=count)
                yield Point(
                    suite, axes, count, load.bytes_read, load.chunks, work, seconds, seconds
                )
