"""`mgreduce bench files`: statistics of stored volumes, and the memory that they take."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import numpy as np
import psutil  # type: ignore[import-untyped]
from dask.utils import format_bytes

import mgreduce
from mgreduce._bench.clusters import run_suites
from mgreduce._bench.comparison import (
    Bench,
    Comparison,
    Computation,
    ratio,
    reduce_by,
    seconds_in_turn,
)
from mgreduce._bench.counts import COMPRESSED, Counts
from mgreduce._bench.formats import FORMATS, SNAPSHOTS, open_with_dask, temporary_path
from mgreduce._bench.machine import BenchmarkError, array_module, empty_gpu_pool
from mgreduce._bench.oracle import FOUR_STATISTICS, check_close
from mgreduce._bench.report import Report, noting
from mgreduce._bench.table import percent
from mgreduce._bench.volumes import DTYPE, Volume, cube_side

_FOUR = ", ".join(FOUR_STATISTICS)
_NPY_GB_A_SECOND = 20
_GROWTH = 10  # The memory suite's large file is this many times its small one.
# The small file needs more chunks than a cluster reads at once, or its peak is just its size.
_CHUNKS_OF_SMALL_FILE = 48
_MOST_KEPT_SHARE = 0.05
_SAMPLE_SECONDS = 0.005
_ALONE, _WORKERS, _THREADS = "decoding alone", "the workers", "threads"
_LEAST_DECODING_SHARE = 0.6
_MOST_SLOWDOWN = 1.2  # Of the command's default device, beside the faster one.
_SNAPSHOT_COUNT, _SNAPSHOT_SIDE, _SNAPSHOT_MEAN = 24, 128, 300


def run(report: Report) -> None:
    for name in report.settings.formats:
        if not importlib.util.find_spec(library := FORMATS[name].library):
            raise BenchmarkError(
                f"the format {name} needs {library}. Install mgreduce's files extra, "
                "or choose others with --format."
            )
    run_suites(report, SUITES, [name for name in SUITES if name in report.sheets])


def compare_on_file(bench: Bench, format_name: str, volume: Volume, statistic: str) -> Comparison:
    """Writes a file, which leaves it cached, and times a reduction of it, opening included."""
    name = f"{format_name}, {volume}, {format_bytes(volume.nbytes)}"
    case = Comparison(name, volume.shape, volume.nbytes)

    def build(library: Any) -> Any:
        if library is da:
            array = open_with_dask(format_name, path, opened, bench.settings.on_gpu)
            return reduce_by(da, statistic, array)
        return reduce_by(mgreduce, statistic, mgreduce.open_volume(path))

    with bench.reporting(case), temporary_path(format_name, volume.nbytes) as path:
        FORMATS[format_name].write(path, volume)
        opened = mgreduce.open_volume(path)
        case.chunks = opened.npartitions
        bench.compare(case, build, volume.exact(statistic), peer_repeats=3, both_routes=False)
    return case


def _volume_of(nbytes: int) -> Volume:
    side = cube_side(nbytes, 1)
    return Volume((side + -side % _GROWTH, side, side))


def _speed_suite(bench: Bench) -> None:
    bench.begin(f"{_FOUR} of cached files")
    for name in bench.settings.formats:
        case = compare_on_file(bench, name, _volume_of(bench.settings.size), "stats")
        bench.judge(case, 1)
        if name == "npy" and bench.settings.on_gpu:
            goal = f"{case.name}: at least {_NPY_GB_A_SECOND} GB/s"
            speed = ratio(case.nbytes / 1e9, case.seconds())
            bench.sheet.judge(goal, speed, "{:.1f} GB/s".format, _NPY_GB_A_SECOND)


def _snapshots_suite(bench: Bench) -> None:
    side = min(_SNAPSHOT_SIDE, cube_side(bench.settings.size // _SNAPSHOT_COUNT, 1))
    bench.begin(f"The mean of {_SNAPSHOT_COUNT} snapshots of {side}³, on threads")
    shape = (_SNAPSHOT_COUNT, side, side, side)
    for name in filter(SNAPSHOTS.__contains__, bench.settings.formats):
        values = np.random.default_rng(0).poisson(_SNAPSHOT_MEAN, shape).astype(DTYPE)
        label, write = SNAPSHOTS[name]
        case = Comparison(label, shape, values.nbytes, axes=(0,))
        with bench.reporting(case), temporary_path(name, values.nbytes) as path:
            stored, exact = write(path, values), values.mean(0, np.float64)
            with dask.config.set(scheduler="threads"):
                case.chunks = mgreduce.open_volume(stored).npartitions
                bench.compare(case, partial(_mean_of, stored), exact, bench.settings.repeats)
        bench.judge(case, 1)


def _mean_of(stored: Path, library: Any) -> Any:
    return library.mean(mgreduce.open_volume(stored), 0)


def _memory_suite(bench: Bench) -> None:
    sheet, large = bench.sheet, _volume_of(bench.settings.size)
    small = Volume((large.shape[0] // _GROWTH, *large.shape[1:]))
    chunks = (max(1, small.shape[0] // _CHUNKS_OF_SMALL_FILE), -1, -1)
    kept_shares = sheet.summary["kept_shares"] = {}
    sheet.begin("The workers' peak memory", "MiB")

    def peak_bytes(case: str, statistic: str, volume: Volume, path: Path) -> int:
        def reduce() -> None:
            lazy = reduce_by(mgreduce, statistic, mgreduce.open_volume(path, chunks=chunks))
            check_close(mgreduce.to_host(*dask.compute(lazy)), exact)

        exact = volume.exact(statistic)
        host, gpu = peaks_during(bench, reduce)
        record = {"name": f"{case}, {format_bytes(volume.nbytes)}", "format": name}
        record |= {"nbytes": volume.nbytes, "host_bytes": host, "gpu_bytes": gpu}
        cells = {"Host": format_bytes(host), "GPU": format_bytes(gpu)}
        sheet.add(record, cells, {"host": host / 2**20, "GPU": gpu / 2**20})
        return host + gpu

    for name in bench.settings.formats:
        with noting(sheet.failures, name), temporary_path(name, large.nbytes) as large_path:
            FORMATS[name].write(large_path, large)
            for case, statistic in (name, "stats"), (f"{name}, median", "median"):
                with noting(sheet.failures, case):
                    with temporary_path(name, small.nbytes) as small_path:
                        FORMATS[name].write(small_path, small)
                        less = peak_bytes(case, statistic, small, small_path)
                    more = peak_bytes(case, statistic, large, large_path)
                    kept_shares[case] = (more - less) / (large.nbytes - small.nbytes)
    for case, share in kept_shares.items():
        goal = f"{case}: peak memory grows by at most {_MOST_KEPT_SHARE:.0%} of what the file does"
        sheet.judge(goal, share, percent, most=_MOST_KEPT_SHARE)


def peaks_during(bench: Bench, work: Callable[[], object]) -> tuple[int, int]:
    """The most bytes that all workers hold while `work` runs: on the host, and in CuPy's pools."""
    client, on_gpu, host_bytes = bench.client, bench.settings.on_gpu, 0
    # Workers that are threads share a process.
    processes = [psutil.Process(pid) for pid in set(client.run(os.getpid).values())]
    if on_gpu:
        client.run(empty_gpu_pool)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while True:
            host_bytes = max(host_bytes, sum(process.memory_info().rss for process in processes))
            if wait([running], _SAMPLE_SECONDS).done:
                break
        running.result()
    return host_bytes, sum(client.run(_pool_bytes).values()) if on_gpu else 0


def _pool_bytes() -> int:
    """The pool keeps what is freed, so its size is a high-water mark."""
    return array_module().get_default_memory_pool().total_bytes()


def _add_calls(
    bench: Bench, name: str, nbytes: int, calls: Mapping[str, Callable[[], None]]
) -> dict[str, float]:
    """Times calls that do and check all their work, adds them as a row, and returns the seconds."""
    whole = partial(Computation, repeats=bench.settings.repeats, compute=lambda done: [done])
    seconds = seconds_in_turn(bench.client, {key: whole(call) for key, call in calls.items()})
    speeds = {key: nbytes / seconds[key] / 1e9 for key in calls}
    cells = {f"{key}: s, GB/s": f"{seconds[key]:.2f}, {speeds[key]:.1f}" for key in calls}
    bench.sheet.add({"name": name, "nbytes": nbytes, "seconds": seconds}, cells, speeds)
    return seconds


def _decoding_suite(bench: Bench) -> None:
    sheet, counts = bench.sheet, Counts(bench.settings.size)
    sheet.begin(f"{_FOUR} of compressed counts", "GB/s")

    def reduce(path: Path, scheduler: Any) -> None:
        with dask.config.set(scheduler=scheduler):  # The call itself sizes the tasks for it.
            lazy = mgreduce.stats(mgreduce.open_volume(path), FOUR_STATISTICS)
            counts.check(FOUR_STATISTICS, *mgreduce.compute(lazy))

    for format_name in filter(COMPRESSED.__contains__, bench.settings.formats):
        compression, write = COMPRESSED[format_name]
        name = f"{format_name}, {compression}, {format_bytes(counts.nbytes)}"
        with noting(sheet.failures, name), temporary_path(format_name, counts.nbytes) as path:
            calls = {
                _ALONE: partial(write(path, counts).decode_all, counts.blocks[0].nbytes),
                _WORKERS: partial(reduce, path, scheduler=bench.client),
                _THREADS: partial(reduce, path, scheduler="threads"),
            }
            seconds, bar = _add_calls(bench, name, counts.nbytes, calls), _LEAST_DECODING_SHARE
            for where in (_WORKERS, _THREADS) if format_name == "zarr" else ():
                goal = f"{name}, on {where}: at least {bar:.0%} of the speed of {_ALONE}"
                sheet.judge(goal, seconds[_ALONE] / seconds[where], percent, bar)


def _command_suite(bench: Bench) -> None:
    sheet, counts = bench.sheet, Counts(bench.settings.size)
    devices = ["cpu", "gpu"] if bench.settings.on_gpu else ["cpu"]
    sheet.begin("`mgreduce reduce` from start to exit", "GB/s")
    if "zarr" not in bench.settings.formats:
        return

    def command(names: Sequence[str], device: str) -> None:
        flags = [f"--stat={','.join(names)}", f"--device={device}", "--json"]
        line = [sys.executable, "-m", "mgreduce", "reduce", str(path), *flags]
        if (done := subprocess.run(line, capture_output=True, text=True)).returncode:
            raise BenchmarkError(done.stderr)
        counts.check(names, json.loads(done.stdout))

    with noting(sheet.failures, "the command"), temporary_path("zarr", counts.nbytes) as path:
        COMPRESSED["zarr"][1](path, counts)
        for names in FOUR_STATISTICS, ("median",):
            name = f"{', '.join(names)} of zarr, {format_bytes(counts.nbytes)}"
            calls = {device: partial(command, names, device) for device in ["auto", *devices]}
            seconds, bar = _add_calls(bench, name, counts.nbytes, calls), _MOST_SLOWDOWN
            goal = f"{name}: the default takes at most {bar} times the faster device's time"
            sheet.judge(goal, seconds["auto"] / min(seconds[key] for key in devices), most=bar)


# They run in this order. Memory comes first, since workers keep some of what dask.array takes.
SUITES = {
    "memory": _memory_suite,
    "speed": _speed_suite,
    "decoding": _decoding_suite,
    "command": _command_suite,
    "snapshots": _snapshots_suite,
}
