"""Runs a benchmark, and writes its JSON and its plot. matplotlib is optional, and imported late."""

import json
import os
import platform
import sys
from contextlib import redirect_stdout
from importlib import import_module
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._bench.machine import BenchmarkError
from mgreduce._bench.report import OURS, Record, Settings, Sheet, Table, print_list, text_of

JSON_VERSION = 1
# Each module's `run` takes the settings, fills a sheet for each suite, and names the device.
_MODULES = {"kernels": "kernels.suites", "dask": "lazy", "files": "files", "scaling": "scaling"}
_LIBRARIES = (
    *("mgreduce", "numpy", "dask", "distributed", "dask_cuda", "cupy"),
    *("torch", "jax", "zarr", "h5py", "tifffile", "flox", "numbagg", "bottleneck", "xarray"),
)

_INCHES_PER_LABEL = 0.22
_MARGIN_HEIGHT, _CURVES_HEIGHT = 5, 13  # In labels.


def run(
    benchmark: str, settings: Settings, json_file: Path | None, plot_file: Path | None, force: bool
) -> bool:
    """Returns whether every value was right. A `json_file` called - stands for stdout."""
    to_stdout = json_file == Path("-")
    _check([path for path in (None if to_stdout else json_file, plot_file) if path], force)
    if plot_file:
        try:
            from matplotlib.backend_bases import FigureCanvasBase
        except ImportError as error:
            raise BenchmarkError("--plot needs matplotlib. Install the plot extra.") from error
        if plot_file.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
            raise BenchmarkError(f"{plot_file} names no image format, such as .png, .svg or .pdf.")
    sheets = {name: Sheet() for name in settings.suites}
    with redirect_stdout(sys.stderr if to_stdout else sys.stdout):
        device = import_module(f"{__package__}.{_MODULES[benchmark]}").run(settings, sheets)
        document = {"version": JSON_VERSION, "benchmark": benchmark, "device": device}
        document |= {"settings": vars(settings), **_sum_up(device, sheets)}
    text = json.dumps(document, indent=2, allow_nan=False) + "\n"
    if to_stdout:
        sys.stdout.write(text)
    elif json_file:
        json_file.write_text(text, encoding="utf-8")
    if plot_file:
        _save_plot(f"mgreduce bench {benchmark} on {device}", [*sheets.values()], plot_file)
    return not any(sheet.failures for sheet in sheets.values())


def _sum_up(device: str, sheets: dict[str, Sheet]) -> Record:
    """Prints the targets, the libraries' versions and the failures, and returns their JSON."""
    table, suites = Table(f"Targets on {device}", ["suite", "goal", "measured", "met"]), {}
    for name, sheet in sheets.items():
        for target in sheet.targets:
            table.add({"suite": name, **target})
        suites[name] = {key: getattr(sheet, key) for key in ("cases", "targets", "summary")}
        suites[name]["failures"] = [": ".join(item) for item in sheet.failures.items()]
    loaded = filter(None, map(sys.modules.get, _LIBRARIES))
    libraries = {"python": platform.python_version()}
    libraries |= {module.__name__: str(module.__version__) for module in loaded}
    print_list([", ".join(map(" ".join, libraries.items()))])
    print_list(f"FAILED {text}" for suite in suites.values() for text in suite["failures"])
    return {"libraries": libraries, "suites": suites}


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


def _save_plot(title: str, sheets: list[Sheet], path: Path) -> None:
    from matplotlib.figure import Figure

    # For each row, its title and either its curves or the sheet with its points.
    contents: list[tuple[str, Any]] = []
    for sheet in sheets:
        contents += [(sheet.title, sheet.curves or sheet)] if sheet.curves or sheet.points else []
        contents += [(f"{sheet.title}: PROJECTION", sheet.projected)] if sheet.projected else []
    labels = (
        len(each.points) if isinstance(each, Sheet) else _CURVES_HEIGHT for _, each in contents
    )
    heights = [_MARGIN_HEIGHT + count for count in labels] or [_MARGIN_HEIGHT]
    figure = Figure(figsize=(12, 0.5 + _INCHES_PER_LABEL * sum(heights)), layout="constrained")
    figure.suptitle(title)
    rows = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for row, (heading, content) in enumerate(contents):
        if isinstance(content, Sheet):
            _draw_points(content, figure.add_subplot(rows[row, :]))
        else:
            _draw_curves(heading, content, *(figure.add_subplot(rows[row, n]) for n in (0, 1)))
    for panel in figure.axes:
        panel.grid(alpha=0.3)
        if panel.get_ylabel() != "Speed-up":  # Its neighbour has the same legend.
            panel.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=120)


def _draw_points(sheet: Sheet, panel: Any) -> None:
    cases, rows = sheet.points.values(), range(len(sheet.points))
    for series, marker in zip({name: None for case in cases for name in case}, cycle("os^Dv")):
        values = [case.get(series) for case in cases]
        fill = "full" if series.startswith(OURS) else "none"
        label = series.removesuffix(" share")
        panel.plot(values, rows, marker, label=label, fillstyle=fill, clip_on=False)
    if sheet.plotted == ["shares"]:
        panel.set_xlabel("Speed, where 100% is that of a kernel that only reads the same bytes")
    panel.set_yticks(rows, sheet.points, fontsize="small")
    panel.set(title=sheet.title, ylim=(len(rows) - 0.5, -0.5))
    panel.xaxis.set_major_formatter(lambda value, _: text_of(sheet.plotted[0], value))
    panel.set_xlim(0, 1.05 * panel.get_xlim()[1])


def _draw_curves(
    title: str, curves: dict[str, dict[int, float]], speed_up: Any, efficiency: Any
) -> None:
    counts = sorted({count for curve in curves.values() for count in curve})
    for label, curve in ({"ideal": {count: count for count in counts}} | curves).items():
        style = "k:" if label == "ideal" else "o-" if label.startswith(OURS) else "s--"
        gains = np.array([*curve.values()]) / curve[min(curve)]
        speed_up.plot([*curve], gains, style, label=label)
        efficiency.plot([*curve], 100 * gains * min(curve) / [*curve], style, label=label)
    for panel, unit in (speed_up, "Speed-up"), (efficiency, "Efficiency, %"):
        panel.set_xscale("log", base=2)
        panel.set_xticks(counts, map(str, counts))
        panel.set(title=title, xlabel="Workers", ylabel=unit)
    speed_up.set_yscale("log", base=2)
    speed_up.yaxis.set_major_formatter("{x:g}")
    efficiency.set_ylim(0, None)
