"""A report as one figure. matplotlib is optional, so it is imported late."""

from pathlib import Path
from typing import Any

from mgreduce._bench.machine import BenchmarkError
from mgreduce._bench.report import Report, Sheet

_MARKERS = "os^Dv"
_INCHES_PER_LABEL = 0.22
_MARGIN_HEIGHT, _CURVES_HEIGHT = 5, 13  # In labels.


def check_can_plot(path: Path) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError as error:
        raise BenchmarkError("--plot needs matplotlib. Install mgreduce's plot extra.") from error
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise BenchmarkError(f"{path} names no image format. End it in .png, .svg or .pdf.")


def save_plot(report: Report, path: Path) -> None:
    from matplotlib.figure import Figure

    sheets = report.sheets.values()
    heights = [_MARGIN_HEIGHT + (_CURVES_HEIGHT if s.curves else len(s.points)) for s in sheets]
    figure = Figure(figsize=(12, 0.5 + _INCHES_PER_LABEL * sum(heights)), layout="constrained")
    figure.suptitle(f"mgreduce bench {report.benchmark} on {report.device}")
    rows = figure.add_gridspec(len(sheets), 2, height_ratios=heights)
    for row, sheet in enumerate(sheets):
        if sheet.curves:
            _draw_curves(sheet, figure.add_subplot(rows[row, 0]), figure.add_subplot(rows[row, 1]))
        elif sheet.points:
            _draw_points(sheet, figure.add_subplot(rows[row, :]))
    figure.savefig(path, dpi=120)


def _draw_points(sheet: Sheet, panel: Any) -> None:
    cases, rows = sheet.points.values(), range(len(sheet.points))
    for index, series in enumerate(dict.fromkeys(name for case in cases for name in case)):
        values, marker = [case.get(series) for case in cases], _MARKERS[index % len(_MARKERS)]
        fill = "none" if index else "full"
        panel.plot(values, rows, marker, label=series, fillstyle=fill, clip_on=False)
    panel.set_yticks(rows, sheet.points, fontsize="small")
    panel.set(title=sheet.title, xlabel=sheet.unit, ylim=(len(rows) - 0.5, -0.5))
    panel.set_xlim(0, 1.05 * panel.get_xlim()[1])
    panel.grid(alpha=0.3)
    panel.legend(loc="upper left", bbox_to_anchor=(1, 1))


def _draw_curves(sheet: Sheet, speed_up: Any, efficiency: Any) -> None:
    counts = sorted({count for curve in sheet.curves.values() for count in curve})
    libraries, axes = ([*dict.fromkeys(key[i] for key in sheet.curves)] for i in range(2))
    curves = [("ideal", "k:", {count: count / counts[0] for count in counts})]
    for (library, over), curve in sheet.curves.items():
        style = f"C{libraries.index(library)}{_MARKERS[axes.index(over)]}-"
        curves.append((f"{library}, {over}", style, curve))
    for label, style, curve in curves:
        speed_up.plot([*curve], [*curve.values()], style, label=label)
        shares = [100 * value * min(curve) / count for count, value in curve.items()]
        efficiency.plot([*curve], shares, style, label=label)
    for panel, unit in (speed_up, "Speed-up"), (efficiency, "Efficiency, %"):
        panel.set(title=sheet.title, xlabel="Workers", ylabel=unit, xticks=counts, ylim=(0, None))
        panel.grid(alpha=0.3)
    efficiency.legend(loc="upper left", bbox_to_anchor=(1, 1))
