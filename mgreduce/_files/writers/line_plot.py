"""1-D variables as a PNG of line plots, one above the other."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.writers.flat import FlatArray
from mgreduce._files.writers.layout import OutputAxis, OutputLayout, OutputVariable, Put
from mgreduce._files.writers.spool import open_spool

WIDTH_INCHES, PANEL_INCHES, MARGIN_INCHES = 8, 2, 1.5
DOTS_PER_INCH = 150
# Several for each column of pixels.
MAX_POINTS = 8192
# Dots show the values that have NaN on both sides.
MAX_DOTTED_POINTS = 400


@contextmanager
def write_line_plot(path: Path, layout: OutputLayout) -> Iterator[Put]:
    figures = import_for(Path(path.name), "matplotlib.figure")
    [axis] = layout.axes
    with open_spool(layout, path.parent) as spool:
        yield spool.put
        height = MARGIN_INCHES + PANEL_INCHES * len(layout.variables)
        figure = figures.Figure((WIDTH_INCHES, height), layout="constrained")
        panels = figure.subplots(len(layout.variables), sharex=True, squeeze=False)[:, 0]
        for panel, variable in zip(panels, layout.variables, strict=True):
            indices, values = _points(spool.arrays[variable.name])
            style = ".-" if axis.length <= MAX_DOTTED_POINTS else "-"
            panel.plot(axis.labels(indices), values, style, linewidth=1, markersize=3)
            panel.set_ylabel(_caption(variable), parse_math=False)
        panels[-1].set_xlabel(_caption(axis), parse_math=False)
        figure.savefig(path, format="png", dpi=DOTS_PER_INCH)


def _points(array: FlatArray) -> tuple[np.ndarray, np.ndarray]:
    """All of a short line. Of a long one, each stretch's extremes, so that no peak is lost."""
    [length] = array.shape
    if length <= MAX_POINTS:
        return np.arange(length), array.read(0, length).astype(np.float64)
    step = -(-2 * length // MAX_POINTS)
    starts = range(0, length, step)
    stretches = (array.read(start, min(start + step, length)) for start in starts)
    extremes = [(np.fmin.reduce(values), np.fmax.reduce(values)) for values in stretches]
    return np.repeat(starts, 2), np.array(extremes, np.float64).ravel()


def _caption(item: OutputAxis | OutputVariable) -> str:
    return f"{item.name} ({item.units})" if item.units else item.name
