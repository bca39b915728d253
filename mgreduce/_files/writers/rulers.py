"""How a figure shows an axis: where its positions lie, which way is up, and what the ticks say."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mgreduce._files.formats.cf_naming import PRESSURE
from mgreduce._files.spacing import metres_in
from mgreduce._files.writers.date_ticks import mark_dates
from mgreduce._files.writers.layout import INPUT_INDEX, Attributes, OutputAxis
from mgreduce._files.writers.text import as_dates, label_texts

# The names, units and standard names by which each direction is known.
LONGITUDE = r"lon|(grid_)?longitude|degrees?_?e(ast)?"
EAST = f"{LONGITUDE}|projection_x_coordinate"
NORTH = r"lat|(grid_)?latitude|degrees?_?n(orth)?|projection_y_coordinate"
DIRECTIONS = {"x": f"x|{EAST}", "y": f"y|{NORTH}", "z": "z|depth|height|altitude"}
TIME_NAMES = ("t", "time")
# A true aspect past this leaves a sliver.
MAX_ELONGATION = 12
MAX_NAMED_TICKS = 12


@dataclass(frozen=True)
class Ruler:
    axis: OutputAxis
    # The position at index i lies at `scale` times its label, or without a scale at i itself.
    scale: float | None
    attributes: Attributes = field(default_factory=dict)
    has_whole_ticks: bool = False

    def places(self, at: np.ndarray) -> np.ndarray:
        if self.scale is None:
            return at
        middle = self.axis.middle if self.axis.coordinates is None else 0
        return (self.axis.labels(at) + middle) * self.scale

    def edges(self, step: int = 1) -> np.ndarray:
        """The edges of cells that each hold `step` positions."""
        if (edges := self.axis.edges) is None:
            centres = self.places(np.arange(self.axis.length)).astype(np.float64)
            padded = np.pad(centres, 1, "reflect", reflect_type="odd")
            edges = (padded[:-1] + padded[1:]) / 2
        return np.append(edges[:-1:step], edges[-1])

    @property
    def span(self) -> float:
        return float(np.ptp(self.edges()))

    def rises(self, is_turned: bool) -> bool:
        """Whether values grow upwards. Coordinates do, except depth and pressure. Rows don't."""
        if not (is_turned or _has_coordinates(self.axis)) or self.scale is None:
            return False
        if positive := self.axis.attributes.get("positive"):
            return positive.lower() != "down"
        return not has_name(self.axis, f".*depth.*|{PRESSURE}")

    def mark(self, plot_axis: Any) -> None:
        """Sets the label and the ticks of one of matplotlib's axes."""
        plot_axis.set_label_text(caption(self.axis.name, self.attributes), parse_math=False)
        if self.scale is None:
            at = np.arange(0, self.axis.length, -(-self.axis.length // MAX_NAMED_TICKS))
            plot_axis.set_ticks(at, label_texts(self.axis, at))
        elif self.has_whole_ticks:
            plot_axis.get_major_locator().set_params(integer=True)
        else:
            mark_dates(plot_axis, self.attributes)


def ruler_for(axis: OutputAxis, is_figure: bool) -> Ruler:
    if axis.coordinates is None:
        if is_figure and axis.spacing and axis.spacing.unit:
            return Ruler(axis, abs(axis.spacing.step), {"units": axis.spacing.unit})
        return Ruler(axis, 1, has_whole_ticks=is_figure)
    if axis.holds_groups or (is_figure and not _is_monotonic(axis.coordinates)):
        return Ruler(axis, None, axis.attributes)
    return Ruler(axis, 1, axis.attributes)


def _is_monotonic(values: np.ndarray) -> bool:
    return bool((values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all())


def _has_coordinates(axis: OutputAxis) -> bool:
    return axis.coordinates is not None and axis.attributes.get("long_name") != INPUT_INDEX


def has_name(axis: OutputAxis, pattern: str) -> bool:
    words = [axis.attributes.get(key, "") for key in ("units", "standard_name", "long_name")]
    return any(re.fullmatch(pattern, word.lower()) for word in (axis.name, *words))


def direction(axis: OutputAxis) -> str | None:
    named = (letter for letter, pattern in DIRECTIONS.items() if has_name(axis, pattern))
    return next(named, "z" if "positive" in axis.attributes else None)


def is_sideways(rows: OutputAxis, columns: OutputAxis) -> bool:
    """Whether to draw the rows across, as for NIfTI or for a map that has longitude first."""
    return (direction(rows), direction(columns)) in (("x", "y"), ("x", "z"), ("y", "z"))


def has_south_on_top(rows: OutputAxis) -> bool:
    first, last = rows.labels()[[0, -1]]
    return _has_coordinates(rows) and has_name(rows, NORTH) and first < last


def aspect(rows: Ruler, columns: Ruler) -> float | None:
    """How long a unit is drawn down, against one across. None if they don't compare."""
    axes = rows.axis, columns.axis
    down, across = (ruler.attributes.get("units") for ruler in (rows, columns))
    if rows.scale is None or columns.scale is None or any(a.edges is not None for a in axes):
        return None
    if metres_in(down) > 0 and metres_in(across) > 0:
        ratio = metres_in(down) / metres_in(across)
    elif "degree" in f"{down}{across}" and tuple(map(direction, axes)) == ("y", "x"):
        # Degrees of longitude are shorter away from the equator.
        ratio = 1 / max(math.cos(math.radians(rows.edges()[[0, -1]].mean())), 0.1)
    elif down != across or any(axis.name.lower() in TIME_NAMES for axis in axes):
        return None
    elif not down and axes[0].spacing and axes[1].spacing and axes[0].coordinates is None:
        ratio = abs(axes[0].spacing.step / axes[1].spacing.step)
    else:
        ratio = 1
    elongation = ratio * rows.span / columns.span
    return ratio if 1 / MAX_ELONGATION <= elongation <= MAX_ELONGATION else None


def caption(name: str, attributes: Attributes) -> str:
    """The name with its units, unless the ticks are dates."""
    has_units = "units" in attributes and as_dates(np.zeros(1), attributes) is None
    return f"{name} ({attributes['units']})" if has_units else name


def position_text(fixed: Sequence[OutputAxis]) -> str:
    return ", ".join(f"{axis.name} = {label_texts(axis, np.arange(1))[0]}" for axis in fixed)
