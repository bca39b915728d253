"""Line plots and images with axes, drawn by matplotlib."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgreduce._api.by_group import coarsen
from mgreduce._files.writers.date_ticks import mark_dates
from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.flat import FlatArray
from mgreduce._files.writers.layout import OutputAxis, OutputLayout, OutputVariable
from mgreduce._files.writers.rulers import (
    Ruler,
    aspect,
    caption,
    is_sideways,
    position_text,
    ruler_for,
)
from mgreduce._files.writers.shading import Limits, shades

WIDTH_INCHES, LINE_INCHES, MARGIN_INCHES = 8, 2, 1.5
DOTS_PER_INCH = 150
LETTERS_PER_INCH = 10
# Both limits leave several values for each column of pixels.
MAX_POINTS, MAX_SIDE = 8192, 2048
# Dots show the values that have NaN on both sides.
MAX_DOTTED_POINTS = 400
# Missing values get the first of these that is far enough, in RGB, from the whole colour map.
MISSING_COLOURS = ("lightgrey", "grey", "khaki", "cyan", "magenta", "black")
LEAST_DISTANCE = 0.25
# Past this, matplotlib's ticks overflow. Some rasters mark missing values with -1.8e308.
MAX_MAGNITUDE = 1e307
# Text from a file must not be parsed as a formula.
PLAIN: dict[str, Any] = {"parse_math": False}


class Panel(NamedTuple):
    variable: OutputVariable
    # One plane, or those of red, green and blue.
    planes: Sequence[FlatArray]
    limits: Sequence[Limits]
    # Its place along a third axis.
    at: OutputAxis | None = None


def draw_lines(
    path: Path, layout: OutputLayout, lines: Sequence[FlatArray], is_figure: bool
) -> None:
    """Draws one plot above the other. A plain plot has no titles, and ignores the pixel size."""
    from matplotlib.figure import Figure

    [axis] = layout.axes
    ruler = ruler_for(axis, is_figure)
    figure = Figure((WIDTH_INCHES, MARGIN_INCHES + LINE_INCHES * len(lines)), layout="constrained")
    plots = figure.subplots(len(lines), sharex=True, squeeze=False)[:, 0]
    for plot, variable, line in zip(plots, layout.variables, lines, strict=True):
        indices, values = _points(line)
        check_scale(values[np.isfinite(values)], "write .csv")
        if axis.edges is not None and axis.length <= MAX_POINTS:
            plot.stairs(values, ruler.edges(), fill=True)
        else:
            style = ".-" if axis.length <= MAX_DOTTED_POINTS else "-"
            plot.plot(ruler.places(indices), values, style, linewidth=1, markersize=3)
        plot.set_ylabel(caption(variable.name, variable.attributes), **PLAIN)
        mark_dates(plot.yaxis, variable.attributes)
        if is_figure:
            plot.set_title(_title(variable, layout, WIDTH_INCHES), **PLAIN)
    ruler.mark(plots[-1].xaxis)
    figure.savefig(path, format="png", dpi=DOTS_PER_INCH)


def check_scale(values: np.ndarray, advice: str) -> None:
    if (beyond := values[abs(values) > MAX_MAGNITUDE]).size:
        raise UnsuitableFormatError(f"a plot's scale cannot reach {beyond[0]:g}: {advice}")


def _points(array: FlatArray) -> tuple[np.ndarray, np.ndarray]:
    """The indices and values to draw. A long line keeps each stretch's extremes."""
    [length] = array.shape
    if length <= MAX_POINTS:
        return np.arange(length), array.read(0, length).astype(np.float64)
    step = -(-2 * length // MAX_POINTS)
    starts = range(0, length, step)
    stretches = (array.read(start, min(start + step, length)) for start in starts)
    extremes = [(np.fmin.reduce(values), np.fmax.reduce(values)) for values in stretches]
    return np.repeat(starts, 2), np.array(extremes, np.float64).ravel()


def colour_map(name: str | None) -> Any:
    import matplotlib

    if (cmap := matplotlib.colormaps.get(name or "viridis")) is None:
        raise UnsuitableFormatError(
            f"matplotlib has no colour map '{name}': "
            "set --cmap to one such as viridis, gray, magma or RdBu_r"
        )
    used = cmap(np.linspace(0, 1, cmap.N))[:, :3]
    for colour in MISSING_COLOURS:
        if np.linalg.norm(used - matplotlib.colors.to_rgb(colour), axis=1).min() > LEAST_DISTANCE:
            break
    return cmap.with_extremes(bad=colour)


def draw_images(
    path: Path, layout: OutputLayout, panels: Sequence[Panel], cmap: Any, is_clipped: bool
) -> None:
    """Draws a grid of panels. Those of one variable share a colour bar."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    is_turned = is_sideways(*layout.axes)
    rows, columns = (ruler_for(axis, True) for axis in layout.axes[:: -1 if is_turned else 1])
    ratio = aspect(rows, columns)
    height = 0.6 if ratio is None else ratio * rows.span / columns.span
    variables, per_variable = layout.variables, len(panels) // len(layout.variables)
    across = min(max(round(math.sqrt(len(panels) * height * 1.5)), 1), len(panels))
    if 1 < per_variable < len(panels):  # Each variable has rows of its own.
        across = per_variable // (2 if per_variable in (8, 10, 12) else 1)
    down = -(-len(panels) // across)
    inches = max(WIDTH_INCHES * across**-0.6 / max(height, 1), 3)
    size = across * (inches + 1) + 1, down * (inches * min(max(height, 0.3), 3) + 0.7) + 0.8
    figure = Figure(size, layout="compressed")
    shared: dict[str, list[Any]] = {variable.name: [] for variable in variables}
    has_gaps = False
    for number, panel in enumerate(panels):
        plot = figure.add_subplot(down, across, number + 1, facecolor=cmap.get_bad())
        has_gaps |= _draw_image(plot, panel, rows, columns, is_turned, cmap)
        plot.set_aspect(ratio or "auto")
        plot.set_title(
            position_text([panel.at]) if panel.at else _title(panel.variable, layout, inches + 1),
            **PLAIN,
        )
        if panel.at:
            plot.label_outer()
        shared[panel.variable.name].append(plot)
    for panel in panels[::per_variable]:
        variable, plots = panel.variable, shared[panel.variable.name]
        if len(panel.planes) == 1:
            bar = figure.colorbar(
                plots[0].images[0], ax=plots, extend="both" if is_clipped else "neither"
            )
            bar.set_label(caption(variable.name, variable.attributes), **PLAIN)
            mark_dates(bar.ax.yaxis, variable.attributes)
    if per_variable > 1 and len(variables) == 1:
        figure.suptitle(_title(variables[0], layout, size[0]), **PLAIN)
    if has_gaps:
        swatch = Patch(facecolor=cmap.get_bad(), edgecolor="black", label="missing")
        figure.legend(handles=[swatch], loc="outside lower right", frameon=False)
    figure.savefig(path, format="png", dpi=DOTS_PER_INCH, bbox_inches="tight")


def _draw_image(
    plot: Any, panel: Panel, rows: Ruler, columns: Ruler, is_turned: bool, cmap: Any
) -> bool:
    """Draws one panel, and returns whether it has missing values."""
    steps = [-(-length // MAX_SIDE) for length in panel.planes[0].shape]
    planes = [_shrunk(*pair, steps) for pair in zip(panel.planes, panel.limits, strict=True)]
    levels = np.stack([plane.T if is_turned else plane for plane in planes], -1)
    gaps = np.isnan(levels).any(-1)
    down, across = steps[:: -1 if is_turned else 1]
    edges = columns.edges(across), rows.edges(down)
    if len(planes) == 1:
        low, high = panel.limits[0]
        high = high if high > low else low + max(abs(low), 1)
        values = low * (1 - levels[..., 0]) + high * levels[..., 0]
        plot.pcolorfast(*edges, values, cmap=cmap, vmin=low, vmax=high)
    else:
        plot.pcolorfast(*edges, np.dstack([np.nan_to_num(levels), ~gaps]))
    plot.set_xlim(edges[0].min(), edges[0].max())
    plot.set_ylim(sorted(edges[1][[0, -1]], reverse=not rows.rises(is_turned)))
    columns.mark(plot.xaxis)
    rows.mark(plot.yaxis)
    return bool(gaps.any())


def _shrunk(plane: FlatArray, limits: Limits, steps: Sequence[int]) -> np.ndarray:
    """The mean shade of each window, since matplotlib would copy a large image many times."""
    height, width = plane.shape
    bands = []
    for top in range(0, height, steps[0]):
        band = plane.read(top * width, min(top + steps[0], height) * width).reshape(-1, width)
        band = shades(band, limits).astype(np.float32)
        if max(steps) > 1:
            band = coarsen(band, dict(enumerate(steps)), "nanmean", boundary="pad", device="cpu")
        bands.append(band)
    return np.concatenate(bands).astype(np.float64)


def _title(variable: OutputVariable, layout: OutputLayout, inches: float) -> str:
    lines = [variable.attributes.get("long_name", variable.name), position_text(layout.fixed)]
    return "\n".join(textwrap.fill(line, int(inches * LETTERS_PER_INCH)) for line in lines if line)
