"""The suites on compressed files: `decoding`, and `command` for its choice of device."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import dask
from dask.utils import format_bytes
from distributed import Client

import mgreduce
from mgreduce._bench.cluster_timing import PAUSE_SECONDS
from mgreduce._bench.errors import BenchmarkError, one_line
from mgreduce._bench.files.counts import COMPRESSED, Counts
from mgreduce._bench.oracle import FOUR_STATISTICS
from mgreduce._bench.report import Chart, SuiteResult, Target
from mgreduce._bench.settings import FilesSettings
from mgreduce._bench.stored import temporary_path
from mgreduce._bench.table import percent, print_header, print_heading, print_row

ALONE, WORKERS, THREADS, DEFAULT = "decoding alone", "the workers", "threads", "auto"
_LEAST_SHARE = 0.6  # of the speed of decoding alone, for Zarr
_MOST_SLOWDOWN = 1.2  # of the default device, beside the faster one
_COMMAND_JOBS = FOUR_STATISTICS, ("median",)


class _Row(NamedTuple):
    name: str
    nbytes: int
    seconds: dict[str, float]


class _Table:
    """Prints each row once it is measured, since a suite takes minutes and may be stopped."""

    def __init__(self, title: str, columns: Sequence[str]) -> None:
        self.title, self.columns = title, columns
        self.rows: list[_Row] = []
        print_heading(title)
        print_header(["Case", *[f"{column}: s, GB/s" for column in columns]])

    def add(self, row: _Row) -> None:
        self.rows.append(row)
        cells = [f"{own:.2f}, {row.nbytes / own / 1e9:.1f}" for own in row.seconds.values()]
        print_row([row.name, *cells])

    def conclude(self, targets: list[Target], failures: list[str]) -> SuiteResult:
        speeds: dict[str, list[float | None]] = {
            column: [row.nbytes / row.seconds[column] / 1e9 for row in self.rows]
            for column in self.columns
        }
        chart = Chart(self.title, "GB/s", [row.name for row in self.rows], speeds)
        return SuiteResult([row._asdict() for row in self.rows], chart, targets, failures=failures)


def run_decoding(client: Client, settings: FilesSettings) -> SuiteResult:
    counts, targets, failures = Counts(settings.size), [], []
    table = _Table(f"{', '.join(FOUR_STATISTICS)} of compressed counts", [ALONE, WORKERS, THREADS])

    def reduce(path: Path, scheduler: Any) -> None:
        with dask.config.set(scheduler=scheduler):  # The call itself sizes the tasks for it.
            lazy = mgreduce.stats(mgreduce.open_volume(path), FOUR_STATISTICS)
            counts.check(FOUR_STATISTICS, *mgreduce.compute(lazy))

    for format_name in filter(COMPRESSED.__contains__, settings.formats):
        compression, write = COMPRESSED[format_name]
        name = f"{format_name}, {compression}, {format_bytes(counts.nbytes)}"
        try:
            with temporary_path(format_name, counts.nbytes) as path:
                calls = {
                    ALONE: partial(write(path, counts).decode_all, counts.blocks[0].nbytes),
                    WORKERS: partial(reduce, path, scheduler=client),
                    THREADS: partial(reduce, path, scheduler="threads"),
                }
                table.add(_Row(name, counts.nbytes, seconds := _in_turn(calls, settings.repeats)))
        except Exception as error:
            failures.append(f"{name}: {one_line(error)}")
            continue
        for where in (WORKERS, THREADS) if format_name == "zarr" else ():
            goal = f"{name}, on {where}: at least {_LEAST_SHARE:.0%} of the speed of {ALONE}"
            share = seconds[ALONE] / seconds[where]
            targets.append(Target(goal, percent(share), share >= _LEAST_SHARE))
    return table.conclude(targets, failures)


def run_command(settings: FilesSettings) -> SuiteResult:
    counts, targets, failures = Counts(settings.size), [], []
    devices = [DEFAULT, "cpu", *["gpu"] * settings.on_gpu]
    table = _Table("`mgreduce reduce` from start to exit", devices)

    def command(path: Path, names: Sequence[str], device: str) -> None:
        flags = [f"--stat={','.join(names)}", f"--device={device}", "--json"]
        line = [sys.executable, "-m", "mgreduce", "reduce", str(path), *flags]
        if (done := subprocess.run(line, capture_output=True, text=True)).returncode:
            raise BenchmarkError(done.stderr)
        counts.check(names, json.loads(done.stdout))

    try:
        for format_name in {"zarr"} & {*settings.formats}:
            with temporary_path(format_name, counts.nbytes) as path:
                COMPRESSED[format_name][1](path, counts)
                for names in _COMMAND_JOBS:
                    calls = {device: partial(command, path, names, device) for device in devices}
                    name = f"{', '.join(names)} of {format_name}, {format_bytes(counts.nbytes)}"
                    table.add(_Row(name, counts.nbytes, _in_turn(calls, settings.repeats)))
    except Exception as error:
        failures.append(one_line(error))
    for name, _, seconds in table.rows:
        ratio = seconds[DEFAULT] / min(seconds[device] for device in devices[1:])
        goal = f"{name}: the default takes at most {_MOST_SLOWDOWN} times the faster device's time"
        targets.append(Target(goal, f"{ratio:.2f} times", ratio <= _MOST_SLOWDOWN))
    return table.conclude(targets, failures)


def _in_turn(calls: Mapping[str, Callable[[], None]], repeats: int) -> dict[str, float]:
    """Each one's median seconds. Taking turns, all meet the same changes in the machine's speed."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            began = time.perf_counter()
            call()
            samples[name].append(time.perf_counter() - began)
            time.sleep(PAUSE_SECONDS)
    return {name: statistics.median(own) for name, own in samples.items()}
