"""Writes each format's file once, runs the chosen suites on it, and gathers one report."""

import importlib.util
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

from distributed import Client

import mgreduce
from mgreduce._bench.clusters import connect, describe_cluster, device_of
from mgreduce._bench.comparison import Comparison, conclude, four_apart, speed_target, tabulate
from mgreduce._bench.errors import BenchmarkError, one_line
from mgreduce._bench.files.compressed import run_command, run_decoding
from mgreduce._bench.files.memory import GROWTH, REDUCTIONS, Growth, conclude_memory, measure_growth
from mgreduce._bench.formats import FORMATS
from mgreduce._bench.machine import library_versions
from mgreduce._bench.oracle import FOUR_STATISTICS
from mgreduce._bench.report import OURS, Report, SuiteResult, Target
from mgreduce._bench.settings import FilesSettings
from mgreduce._bench.stored import compare_on_file, failed_on_file, temporary_file
from mgreduce._bench.volumes import Volume, cube_side

_LEAST_NPY_SPEED = 20e9


def run_files(settings: FilesSettings) -> Report:
    _require_libraries(settings.formats)
    device = device_of(settings.workers)
    with connect(settings) as client:
        recorded = asdict(settings) | describe_cluster(client)
        results = _Run(client, settings).results()
    return Report("files", device, library_versions(), recorded, results)


def _require_libraries(format_names: tuple[str, ...]) -> None:
    for name in format_names:
        if not importlib.util.find_spec(library := FORMATS[name].library):
            raise BenchmarkError(
                f"the format {name} needs {library}. Install mgreduce's files extra, "
                "or choose others with --format."
            )


class _Run:
    def __init__(self, client: Client, settings: FilesSettings) -> None:
        self._client, self._settings = client, settings
        side = cube_side(settings.size, 1)
        self._volume = Volume((side + -side % GROWTH, side, side))
        self._growths: dict[str, Growth] = {}
        self._memory_failures: list[str] = []

    def results(self) -> dict[str, SuiteResult]:
        results = {}
        if "speed" in self._settings.suites:
            title = f"{', '.join(FOUR_STATISTICS)} of cached files"
            done = tabulate(title, self._visit_files())
            targets = [
                target for each in done for target in speed_target(each.case.name, [each], 1)
            ]
            results["speed"] = conclude(title, done, [*targets, *self._npy_target(done)])
        elif "memory" in self._settings.suites:
            list(self._visit_files())
        if "memory" in self._settings.suites:
            results["memory"] = conclude_memory(self._growths, self._memory_failures)
        if "decoding" in self._settings.suites:
            results["decoding"] = run_decoding(self._client, self._settings)
        if "command" in self._settings.suites:
            results["command"] = run_command(self._settings)
        return results

    def _npy_target(self, done: list[Comparison]) -> Iterator[Target]:
        for name, each in zip(self._settings.formats, done, strict=True):
            if name == "npy" and self._settings.on_gpu:
                speed = each.bandwidths.get(OURS, 0)
                goal = f"{each.case.name}: at least {_LEAST_NPY_SPEED / 1e9:.0f} GB/s"
                yield Target(goal, f"{speed / 1e9:.1f} GB/s", speed >= _LEAST_NPY_SPEED)

    def _visit_files(self) -> Iterator[Comparison]:
        """One file exists at a time, and serves both suites."""
        for name in self._settings.formats:
            try:
                with temporary_file(name, self._volume) as path:
                    # Memory comes first, since workers keep some of what dask.array takes.
                    if "memory" in self._settings.suites:
                        self._measure_memory(name, path)
                    if "speed" in self._settings.suites:
                        yield self._compare(name, path)
            except Exception as error:
                if name not in self._growths:
                    self._memory_failures.append(f"{name}: {one_line(error)}")
                yield failed_on_file(name, self._volume, error)

    def _measure_memory(self, name: str, path: Path) -> None:
        on_gpu = self._settings.on_gpu
        for suffix in REDUCTIONS:
            try:
                growth = measure_growth(self._client, name, path, self._volume, on_gpu, suffix)
                self._growths[name + suffix] = growth
            except Exception as error:
                self._memory_failures.append(f"{name}{suffix}: {one_line(error)}")

    def _compare(self, name: str, path: Path) -> Comparison:
        return compare_on_file(
            self._client,
            name,
            path,
            self._volume,
            (lambda array: mgreduce.stats(array, FOUR_STATISTICS), four_apart),
            self._volume.exact_statistics(),
            self._settings.repeats,
            self._settings.on_gpu,
        )
