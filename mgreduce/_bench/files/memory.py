"""The `memory` suite: the workers' peak memory on a file, and on one ten times as large."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import dask
from dask.utils import format_bytes
from distributed import Client

import mgreduce
from mgreduce._bench.files.peak import Peak, peak_during
from mgreduce._bench.oracle import FOUR_STATISTICS, check_close
from mgreduce._bench.report import Chart, SuiteResult, Target
from mgreduce._bench.stored import temporary_file
from mgreduce._bench.table import percent, print_header, print_heading, print_row
from mgreduce._bench.volumes import Volume

GROWTH = 10

# The small file needs more chunks than a cluster reads at once, or its peak is just its size.
_CHUNKS_OF_SMALL_FILE = 48
_MAX_KEPT_SHARE = 0.05


@dataclass(frozen=True)
class Growth:
    """The peak for each size of file, in bytes."""

    peaks: dict[int, Peak]

    @property
    def kept_share(self) -> float:
        """The memory added by the larger file, as a share of the bytes that it adds."""
        small, large = sorted(self.peaks)
        return (sum(self.peaks[large]) - sum(self.peaks[small])) / (large - small)


def measure_growth(
    client: Client, format_name: str, path: Path, volume: Volume, on_gpu: bool
) -> Growth:
    """`path` holds `volume`, the larger of the two."""
    small = Volume((volume.shape[0] // GROWTH, *volume.shape[1:]))
    chunks = (max(1, small.shape[0] // _CHUNKS_OF_SMALL_FILE), -1, -1)

    def peak_on(path: Path, volume: Volume) -> Peak:
        def reduce() -> None:
            lazy = mgreduce.stats(mgreduce.open_volume(path, chunks=chunks), FOUR_STATISTICS)
            [result] = dask.compute(lazy)
            check_close(mgreduce.to_host(result), volume.exact_statistics())

        return peak_during(client, reduce, on_gpu)

    with temporary_file(format_name, small) as small_path:
        small_peak = peak_on(small_path, small)
    return Growth({small.nbytes: small_peak, volume.nbytes: peak_on(path, volume)})


def conclude_memory(growths: Mapping[str, Growth], failures: list[str]) -> SuiteResult:
    title = "The workers' peak memory"
    print_heading(title)
    print_header(["Case", "Host", "GPU"])
    peaks = {}
    records = []
    for format_name, growth in growths.items():
        for nbytes, peak in growth.peaks.items():
            name = f"{format_name}, {format_bytes(nbytes)}"
            print_row([name, *map(format_bytes, peak)])
            peaks[name] = peak
            records.append(
                {"name": name, "format": format_name, "nbytes": nbytes, **peak._asdict()}
            )
    chart = Chart(
        title,
        "MiB",
        list(peaks),
        {
            "host": [peak.host_bytes / 2**20 for peak in peaks.values()],
            "GPU": [peak.gpu_bytes / 2**20 for peak in peaks.values()],
        },
    )
    targets = [
        Target(
            f"{name}: peak memory grows by at most {_MAX_KEPT_SHARE:.0%} of what the file does",
            percent(growth.kept_share),
            growth.kept_share <= _MAX_KEPT_SHARE,
        )
        for name, growth in growths.items()
    ]
    summary = {"kept_shares": {name: growth.kept_share for name, growth in growths.items()}}
    return SuiteResult(records, chart, targets, summary, failures)
