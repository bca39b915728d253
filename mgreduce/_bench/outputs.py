"""Where a report goes. Destinations are checked first, so that no run is wasted on a bad one."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.plot import check_can_plot, save_plot
from mgreduce._bench.report import Report


@dataclass(frozen=True)
class Outputs:
    json_file: Path | None = None
    json_to_stdout: bool = False
    plot_file: Path | None = None
    overwrite: bool = False


def run_and_report(benchmark: Callable[[], Report], outputs: Outputs) -> Report:
    """Run `benchmark`, which prints its tables as it goes, and write its report."""
    _check(outputs)
    with redirect_stdout(sys.stderr if outputs.json_to_stdout else sys.stdout):
        report = benchmark()
        report.print_summary()
    if outputs.json_to_stdout:
        sys.stdout.write(report.to_json())
    if outputs.json_file:
        outputs.json_file.write_text(report.to_json(), encoding="utf-8")
    if outputs.plot_file:
        save_plot(report, outputs.plot_file)
    return report


def _check(outputs: Outputs) -> None:
    files = [path for path in (outputs.json_file, outputs.plot_file) if path]
    if len({path.resolve() for path in files}) < len(files):
        raise BenchmarkError(f"--json and --plot both name {files[0]}. Give each its own file.")
    for path in files:
        if path.is_dir():
            raise BenchmarkError(f"{path} is a folder. Name a file.")
        if path.exists() and not outputs.overwrite:
            raise BenchmarkError(f"{path} exists. Pass --force to overwrite it.")
        if not path.parent.is_dir():
            raise BenchmarkError(f"the folder {path.parent} doesn't exist. Create it first.")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            raise BenchmarkError(f"{path} is not writable. Choose another place.")
    if outputs.plot_file:
        check_can_plot(outputs.plot_file)
