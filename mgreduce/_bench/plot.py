"""A report's charts as one figure. matplotlib is optional, so it is imported late."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from mgreduce._bench.errors import BenchmarkError
from mgreduce._bench.report import Chart, Curves, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARKERS = "os^Dv"
_INCHES_PER_LABEL = 0.22
_LABELS_OF_MARGIN, _LABELS_OF_CURVES = 5, 13


def check_can_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise BenchmarkError("--plot needs matplotlib. Install mgreduce's plot extra.") from error
    formats = FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats:
        raise BenchmarkError(f"{path} names no image format. End it in .png, .svg or .pdf.")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    charts = [suite.chart for suite in report.suites.values()]
    heights = [
        _LABELS_OF_MARGIN + (len(chart.labels) if isinstance(chart, Chart) else _LABELS_OF_CURVES)
        for chart in charts
    ]
    figure = Figure(figsize=(12, 0.5 + _INCHES_PER_LABEL * sum(heights)), layout="constrained")
    figure.suptitle(f"mgreduce bench {report.benchmark} on {report.device}")
    rows = figure.add_gridspec(len(charts), 2, height_ratios=heights)
    for row, chart in enumerate(charts):
        if isinstance(chart, Chart):
            _draw(chart, figure.add_subplot(rows[row, :]))
        else:
            _draw_curves(chart, figure.add_subplot(rows[row, 0]), figure.add_subplot(rows[row, 1]))
    figure.savefig(path, dpi=120)


def _draw(chart: Chart, panel: "Axes") -> None:
    rows = range(len(chart.labels))
    for index, (name, values) in enumerate(chart.series.items()):
        panel.plot(
            [math.nan if value is None else value for value in values],
            rows,
            _MARKERS[index % len(_MARKERS)],
            label=name,
            fillstyle="none" if index else "full",
            clip_on=False,
        )
    panel.set_yticks(rows, chart.labels, fontsize="small")
    panel.set(title=chart.title, xlabel=chart.unit, ylim=(max(len(rows), 1) - 0.5, -0.5))
    panel.set_xlim(0, 1.05 * panel.get_xlim()[1])
    panel.grid(alpha=0.3)
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_curves(chart: Curves, speed_up: "Axes", efficiency: "Axes") -> None:
    counts = sorted({count for curve in chart.speed_ups.values() for count in curve}) or [1]
    libraries, axes = ([*dict.fromkeys(key[i] for key in chart.speed_ups)] for i in range(2))
    curves = [("ideal", "k:", {count: count / counts[0] for count in counts})]
    for (library, over), curve in chart.speed_ups.items():
        style = f"C{libraries.index(library)}{_MARKERS[axes.index(over)]}-"
        curves.append((f"{library}, {over}", style, curve))
    for label, style, curve in curves:
        speed_up.plot([*curve], [*curve.values()], style, label=label)
        shares = [100 * value * min(curve) / count for count, value in curve.items()]
        efficiency.plot([*curve], shares, style, label=label)
    for panel, unit in (speed_up, "Speed-up"), (efficiency, "Efficiency, %"):
        panel.set(title=chart.title, xlabel="Workers", ylabel=unit, xticks=counts, ylim=(0, None))
        panel.grid(alpha=0.3)
    efficiency.legend(loc="upper left", bbox_to_anchor=(1, 1))
