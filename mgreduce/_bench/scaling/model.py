"""What a reduction on a cluster should take, from five measured costs."""

from dataclasses import dataclass

from mgreduce._bench.table import gigabytes_per_second, milliseconds
from mgreduce._bench.workers import Work


@dataclass(frozen=True)
class CostModel:
    latency_seconds: float
    task_seconds: float
    chunk_seconds: float  # Dask tracks each input of a task.
    read_bandwidth: float  # Bytes a second, of one device.
    link_bandwidth: float

    def seconds(self, work: Work, chunks: int, bytes_read: int, devices: int) -> float:
        """Devices read side by side. The one scheduler and the client's link work in turn."""
        return (
            self.latency_seconds
            + work.tasks * self.task_seconds
            + chunks * self.chunk_seconds
            + bytes_read / (devices * self.read_bandwidth)
            + work.bytes_sent / self.link_bandwidth
        )

    def __str__(self) -> str:
        return (
            f"{milliseconds(self.latency_seconds)} ms + tasks × {self.task_seconds * 1e3:.2f} ms"
            f" + chunks × {self.chunk_seconds * 1e3:.3f} ms"
            f" + bytes read ÷ ({gigabytes_per_second(self.read_bandwidth)} GB/s × devices)"
            f" + bytes sent ÷ {gigabytes_per_second(self.link_bandwidth)} GB/s"
        )
