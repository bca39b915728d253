"""What a reduction on a cluster should take, from four measured costs."""

from collections.abc import Mapping
from dataclasses import dataclass

from mgreduce._bench.table import gigabytes_per_second, milliseconds
from mgreduce._bench.workers import Work


@dataclass(frozen=True)
class CostModel:
    latency_seconds: float
    task_seconds: float
    read_bandwidth: float  # Bytes a second, of one device.
    link_bandwidth: float

    def seconds(self, work: Work, bytes_read: int, devices: int) -> float:
        """Devices read side by side. The one scheduler and the client's link work in turn."""
        return (
            self.latency_seconds
            + work.tasks * self.task_seconds
            + bytes_read / (devices * self.read_bandwidth)
            + work.bytes_sent / self.link_bandwidth
        )

    def __str__(self) -> str:
        return (
            f"{milliseconds(self.latency_seconds)} ms + tasks × {self.task_seconds * 1e3:.2f} ms"
            f" + bytes read ÷ ({gigabytes_per_second(self.read_bandwidth)} GB/s × devices)"
            f" + bytes sent ÷ {gigabytes_per_second(self.link_bandwidth)} GB/s"
        )


def extrapolate_work(measured: Mapping[int, Work], workers: int) -> Work:
    """The work of more `workers`, on the line through the two largest clusters measured.

    With only one measured, the work grows in proportion to the workers. It never falls.
    """
    points = {0: Work(0, 0), **measured}
    fewer, more = sorted(points)[-2:]
    steps = (workers - more) / (more - fewer)
    pairs = zip(points[fewer], points[more], strict=True)
    return Work(*(round(high + max(0, high - low) * steps) for low, high in pairs))
