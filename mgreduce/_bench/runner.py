"""Runs a benchmark and writes its report. Bad destinations are refused before it starts."""

import os
import sys
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path

from mgreduce._bench.machine import BenchmarkError
from mgreduce._bench.plot import check_can_plot, save_plot
from mgreduce._bench.report import Report, Settings

# The module whose `run` fills each benchmark's report.
_MODULES = {"kernels": "kernels.suites", "dask": "lazy", "files": "files", "scaling": "scaling"}


def run(
    benchmark: str, settings: Settings, json_file: Path | None, plot_file: Path | None, force: bool
) -> bool:
    """Returns whether every value was right. A `json_file` called - stands for stdout."""
    to_stdout = json_file == Path("-")
    _check([path for path in (None if to_stdout else json_file, plot_file) if path], force)
    if plot_file:
        check_can_plot(plot_file)
    report = Report(benchmark, settings)
    with redirect_stdout(sys.stderr if to_stdout else sys.stdout):
        import_module(f"{__package__}.{_MODULES[benchmark]}").run(report)
        report.print_summary()
    if to_stdout:
        sys.stdout.write(report.to_json())
    elif json_file:
        json_file.write_text(report.to_json(), encoding="utf-8")
    if plot_file:
        save_plot(report, plot_file)
    return not any(sheet.failures for sheet in report.sheets.values())


def _check(files: list[Path], may_overwrite: bool) -> None:
    if len({path.resolve() for path in files}) < len(files):
        raise BenchmarkError(f"--json and --plot both name {files[0]}. Give each its own file.")
    for path in files:
        if path.is_dir():
            raise BenchmarkError(f"{path} is a folder. Name a file.")
        if path.exists() and not may_overwrite:
            raise BenchmarkError(f"{path} exists. Pass --force to overwrite it.")
        if not path.parent.is_dir():
            raise BenchmarkError(f"the folder {path.parent} doesn't exist. Create it first.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchmarkError(f"{path} is not writable. Choose another place.")
