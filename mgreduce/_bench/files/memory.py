"""The `memory` suite: the workers' peak memory on a file, and on one ten times as large."""

import os
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import dask
import psutil  # type: ignore[import-untyped]
from dask.utils import format_bytes
from distributed import Client

import mgreduce
from mgreduce._bench.machine import array_module
from mgreduce._bench.oracle import FOUR_STATISTICS, check_close
from mgreduce._bench.report import Chart, SuiteResult, Target
from mgreduce._bench.stored import temporary_file
from mgreduce._bench.table import percent, print_header, print_heading, print_row
from mgreduce._bench.volumes import Volume

GROWTH = 10
# Each reduction and its exact value, by what it adds to the name of a case.
REDUCTIONS: dict[str, tuple[Callable[[Any], Any], Callable[[Volume], Any]]] = {
    "": (lambda array: mgreduce.stats(array, FOUR_STATISTICS), Volume.exact_statistics),
    ", median": (lambda array: mgreduce.median(array), Volume.exact_median),
}

# The small file needs more chunks than a cluster reads at once, or its peak is just its size.
_CHUNKS_OF_SMALL_FILE = 48
_MAX_KEPT_SHARE = 0.05
_SAMPLE_SECONDS = 0.005


class Peak(NamedTuple):
    host_bytes: int  # The resident sets of all workers together, sampled.
    gpu_bytes: int  # What CuPy's pools grew to.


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
    client: Client, format_name: str, path: Path, volume: Volume, on_gpu: bool, suffix: str
) -> Growth:
    """`path` holds `volume`, the larger of the two."""
    small = Volume((volume.shape[0] // GROWTH, *volume.shape[1:]))
    chunks = (max(1, small.shape[0] // _CHUNKS_OF_SMALL_FILE), -1, -1)
    ours, exact_of = REDUCTIONS[suffix]

    def peak_on(path: Path, volume: Volume) -> Peak:
        exact = exact_of(volume)

        def reduce() -> None:
            [result] = dask.compute(ours(mgreduce.open_volume(path, chunks=chunks)))
            check_close(mgreduce.to_host(result), exact)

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
    for case, growth in growths.items():
        format_name = case.partition(",")[0]
        for nbytes, peak in growth.peaks.items():
            name = f"{case}, {format_bytes(nbytes)}"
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


def peak_during(client: Client, work: Callable[[], object], on_gpu: bool) -> Peak:
    # Workers that are threads share a process.
    processes = [psutil.Process(pid) for pid in set(client.run(os.getpid).values())]
    if on_gpu:
        client.run(_empty_pool)
    host_bytes = 0
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while True:
            host_bytes = max(host_bytes, sum(each.memory_info().rss for each in processes))
            if wait([running], _SAMPLE_SECONDS).done:
                break
        running.result()
    return Peak(host_bytes, sum(client.run(_pool_bytes).values()) if on_gpu else 0)


def _empty_pool() -> None:
    array_module(on_gpu=True).get_default_memory_pool().free_all_blocks()


def _pool_bytes() -> int:
    """The pool keeps what is freed, so its size is a high-water mark."""
    return array_module(on_gpu=True).get_default_memory_pool().total_bytes()
