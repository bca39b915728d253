"""`--by`: labels from a part of the dates, a variable, or another file."""

import argparse
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from mgreduce._cli.analyses.lining_up import lined_up, matching_axes
from mgreduce._cli.errors import CommandError, opening_file
from mgreduce._cli.inputs import decoding_options, redacted
from mgreduce._cli.region import Region, attributes_of
from mgreduce._files import Coordinate, LabelledVolume, open_labelled
from mgreduce._files.contents import UNNAMED
from mgreduce._files.errors import MissingFileError, UnknownVariableError
from mgreduce._files.writers.layout import Attributes
from mgreduce._files.writers.text import as_dates

SEASONS = ("DJF", "MAM", "JJA", "SON")
# The share of a period, at each end, within which a date counts as lying on its edge.
EDGE = 0.001
# In cell_methods, this marks values at an instant, whatever bounds their times have.
POINT_IN_TIME = re.compile(r"(?i)\b(t|\w*time\w*):\s*point\b")
# The parts have the names that xarray gives them.
DATE_PARTS: dict[str, Callable[[Any], int]] = {
    "year": attrgetter("year"),
    "season": lambda date: date.month % 12 // 3,
    "quarter": lambda date: (date.month + 2) // 3,
    "month": attrgetter("month"),
    "day": attrgetter("day"),
    "dayofyear": attrgetter("dayofyr"),
    "dayofweek": attrgetter("dayofwk"),
    "hour": attrgetter("hour"),
    "minute": attrgetter("minute"),
    "second": attrgetter("second"),
}


class GroupLabels(NamedTuple):
    name: str
    # The labels, which broadcast to the region. NaN belongs to no group.
    values: da.Array
    # The file's axes that the labels lie along.
    data_axes: Sequence[int]
    attributes: Attributes
    files: frozenset[Path] = frozenset()
    # What to call the labels 0, 1 and so on.
    words: Sequence[str] = ()


def open_labels(
    arguments: argparse.Namespace, region: Region, reduced: Sequence[int]
) -> GroupLabels:
    """The labels of `--by`. Those that have no axis names may lie along the `reduced` axes."""
    if not (text := redacted(arguments.by)):  # As a path it would be the current folder.
        raise CommandError("--by is empty: give a variable, a label file or a part of a date")
    stem, _, part = text.rpartition(".")
    if part in DATE_PARTS and len(axes := region.find(stem)) == 1:
        return _date_part(region, stem, region.volume.coordinates[axes[0]], axes, part)
    try:
        with opening_file():
            name = stem if stem and part in DATE_PARTS else text
            volume = region.volume.sibling(name)
    except UnknownVariableError as error:
        volume = _label_file(arguments, region, error.choices)
        data_axes = matching_axes(region, volume, f"labels of {text}", reduced)
    else:
        if arguments.by_var is not None:
            raise CommandError(f"--by-var goes with a label file, and {text} is a variable")
        data_axes = matching_axes(region, volume, "labels", reduced)
        if stem and part in DATE_PARTS:
            return _date_part(region, stem, volume.as_coordinate(), data_axes, part)
    if (dtype := volume.array.dtype).kind not in "biuf":
        raise CommandError(f"--by {text} holds {dtype}, and labels must be whole numbers")
    name = "label" if volume.name == UNNAMED else volume.name.rpartition("/")[2]
    values = lined_up(region, volume.array, data_axes)
    values = values.astype(np.uint8) if dtype.kind == "b" else values
    return GroupLabels(name, values, data_axes, attributes_of(volume), volume.files)


def distinct(labels: np.ndarray, text: str) -> np.ndarray:
    # Most labels repeat their neighbour, and a comparison costs a tenth of what `unique` does.
    flat = labels.ravel("K")
    differs = flat[1:] != flat[:-1]
    changes = flat[1:][differs]
    candidates = np.append(flat[:1], changes)
    unique = np.unique(candidates)
    if unique.dtype.kind != "f":
        return unique
    unique = unique[~np.isnan(unique)]
    if (odd := unique[(unique != np.rint(unique)) | (abs(unique.astype(float)) >= 2**63)]).size:
        raise CommandError(f"--by {text} holds {odd[0]!s}, and labels must be whole numbers")
    return unique


def _date_part(
    region: Region, name: str, times: Coordinate | None, data_axes: list[int], part: str
) -> GroupLabels:
    dates = None
    if times is not None:
        dates = as_dates(times.values.compute(scheduler="synchronous"), attributes_of(times))
    if times is None or dates is None:
        units = f"'{times.units}'" if times and times.units else "none"
        units += f", in the calendar '{times.calendar}'" if times and times.calendar else ""
        raise CommandError(
            f"--by {name}.{part} needs dates, in units such as 'days since 2000-01-01', "
            f"and in {region.title} {name} has {units}"
        )
    dates = _within_bounds(region, times, dates)
    parts = [np.nan if date is None else DATE_PARTS[part](date) for date in dates.flat]
    values = lined_up(region, da.from_array(np.reshape(parts, dates.shape)), data_axes)
    words = SEASONS if part == "season" else ()
    return GroupLabels(part, values, data_axes, {"long_name": f"{part} of {name}"}, words=words)


def _within_bounds(region: Region, times: Coordinate, dates: np.ndarray) -> np.ndarray:
    """Moves dates off the edges of their bounds, since January's mean may say February 1."""
    volume = region.volume
    if times.bounds is None or POINT_IN_TIME.search(volume.cell_methods or ""):
        return dates
    with opening_file():
        bounds = volume.sibling(times.bounds)
    ends = as_dates(bounds.array.compute(scheduler="synchronous"), attributes_of(bounds))
    if ends is None or ends.shape != (*dates.shape, 2):
        raise CommandError(
            f"{region.title}: the bounds '{times.bounds}' are not two dates for each time, so "
            "the period of each value is unknown: repair them, or remove the attribute 'bounds'"
        )
    placed = dates.copy()
    for index, date in np.ndenumerate(dates):
        if date is not None and None not in (pair := list(ends[index])):
            start, length = min(pair), max(pair) - min(pair)
            if not length * EDGE < date - start < length * (1 - EDGE):
                placed[index] = start + length / 2
    return placed


def _label_file(arguments: argparse.Namespace, region: Region, variables: str) -> LabelledVolume:
    options = decoding_options(arguments)
    options["storage_options"] = dict(arguments.storage_option)
    try:
        with opening_file():
            volume = open_labelled(arguments.by, var=arguments.by_var, **options)
    except MissingFileError as error:
        raise CommandError(
            f"--by {redacted(arguments.by)} is no file, no variable of {region.title} "
            f"({variables}), and no part of a date (time.{', '.join(DATE_PARTS)})"
        ) from error
    except (CommandError, UnknownVariableError) as error:
        raise CommandError(str(error).replace("set --var", "set --by-var")) from error
    # Another program may have its own names for the same axes.
    names = tuple(name if name in region.volume.axes else None for name in volume.axes)
    return replace(volume, axes=names)
