"""The order of several files: along the axis that joins them, or in a stack."""

import math
import posixpath
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.formats.cf_naming import is_level, named_by
from mgreduce._files.joining.copies import Copies, MismatchError
from mgreduce._files.places import read_whole
from mgreduce._files.times import is_time, rounding_error


class StackOrder(NamedTuple):
    # The files' numbers, in the order in which they stack.
    order: Sequence[int]
    # The variable that tells the files apart, if any does.
    key: Variable | None = None


def holds_dates(variable: Variable) -> bool:
    return is_time(variable.units) or variable.source.dtype.kind == "M"


def _tells_time(variable: Variable) -> bool:
    """Whether it holds dates, or times with no epoch, such as a simulation's seconds."""
    return holds_dates(variable) or _rank_as_time(variable) < (True, True)


def dates_along(file: Contents, variable: Variable, axis: int) -> Variable | None:
    """The axis's coordinate if it holds dates, or else a variable called time along it."""
    named_time = file.named.get(posixpath.join(posixpath.dirname(variable.name), "time"))
    for times in (file.coordinate(variable, axis), named_time):
        if times and times.axes == (variable.axes[axis] or "",) and holds_dates(times):
            return times
    return None


def ordering_names(file: Contents, variable: Variable, axis: int) -> list[str]:
    """The variables that may order files along the axis, with the best first."""
    if dates := dates_along(file, variable, axis):
        return [dates.name]
    # The coordinate may only count each file's records, and start again in the next.
    coordinate, along = file.coordinate(variable, axis), (variable.axes[axis] or "",)
    times = [other for other in file.variables if other.axes == along and _tells_time(other)]
    return [other.name for other in (coordinate, *sorted(times, key=_rank_as_time)) if other]


def order_along(coordinates: Copies) -> list[int]:
    """The files' numbers, by rising coordinate, or by falling if it falls within them."""
    coordinates.require_same_shape(but=0)
    paths, spans, empty, falls = coordinates.paths, [], [], set()
    converted = coordinates.in_one_unit()
    for number, values in enumerate(_values(converted)):
        if not len(values):
            empty.append(number)
            continue
        start, end = np.min(values), np.max(values)
        if converted is not coordinates:
            stored, counted = coordinates.variables[number], converted.variables[number]
            slack = rounding_error(stored.source, counted.source, values)
            start, end = float(start) - slack, float(end) + slack
        spans.append((start, end, number))
        if len(values) > 1:
            falls.add(bool(values[0] > values[-1]))
    spans.sort()
    for (_, end, one), (start, _, other) in pairwise(spans):
        if start <= end:
            raise MismatchError(f"overlaps in {paths[one]} and {paths[other]}")
    return [number for _, _, number in spans[:: -1 if falls == {True} else 1]] + empty


def order_of_stack(files: Sequence[Contents], ranks: Sequence[int]) -> StackOrder:
    """Sorts files by their `ranks`, and files of one rank by their time, or else their level."""
    for key in _stacking_keys(files[0]):
        if not all(key.name in file.named for file in files):
            continue
        try:
            copies = Copies.of(files, key.name).in_one_unit()
            firsts = [values.ravel()[:1].tolist() for values in _values(copies)]
        except MismatchError as error:
            if math.prod(key.source.shape) > 1 and not key.is_coordinate:
                continue  # The dates of single records may have gaps.
            raise MismatchError(f"is ordered by '{key.name}', which {error}") from None
        if len(files) == 1 or any(first != firsts[0] for first in firsts):
            return StackOrder(sorted(range(len(files)), key=lambda n: (ranks[n], firsts[n])), key)
    return StackOrder(range(len(files)))


def _stacking_keys(file: Contents) -> list[Variable]:
    """The times, and then the levels, that belong to the whole file."""
    listed = {
        variable.name
        for owner in file.variables
        for variable in named_by(file, owner, "coordinates")
    }
    times, levels = [], []
    for variable in file.variables:
        is_placing = variable.name in listed or variable.is_coordinate
        is_single = math.prod(variable.source.shape) == 1
        # A loose number that is merely called time may be an exposure, or a run's duration.
        is_file_date = (
            is_single and holds_dates(variable) and _rank_as_time(variable) < (True, True)
        )
        if is_file_date or (
            is_placing and _tells_time(variable) and (is_single or len(variable.axes) == 1)
        ):
            times.append(variable)
        elif is_placing and not variable.axes and is_level(variable):
            levels.append(variable)
    return [*sorted(times, key=_rank_as_time), *levels]


def _rank_as_time(variable: Variable) -> tuple[bool, bool]:
    """A sort key that puts the time of the values before others, such as a forecast's start."""
    return variable.standard_name != "time", variable.name.rpartition("/")[2].lower() != "time"


def _values(copies: Copies) -> Iterator[np.ndarray]:
    for path, source in zip(copies.paths, copies.sources, strict=True):
        values = read_whole(source)
        if (values != values).any():
            raise MismatchError(f"has missing values in {path}")
        yield values
