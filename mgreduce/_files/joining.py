"""The contents of several files as one: joined along their time or record axis, or stacked."""

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np

from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.copies import Copies, MismatchError
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.joined_source import JoinedSource
from mgreduce._files.tiff_folder import stacking_axis
from mgreduce._files.times import is_time, rounding


def joined(files: Sequence[Contents]) -> Contents:
    """The files come in natural order. A variable that doesn't join leaves the others usable."""
    first, joiner = files[0], _Joiner(files)
    variables, failures = [], {}
    for name in dict.fromkeys(name for file in files for name in (*file.named, *file.unreadable)):
        try:
            variables.append(joiner.variable(name))
        except MismatchError as error:
            failures[name] = str(error)
    main = [variable for variable in first.variables if variable.is_main] or first.variables
    if all(variable.name in failures for variable in main):
        name = max(main, key=lambda variable: len(variable.axes)).name
        raise _refusal(name, failures[name])
    return Contents(
        f"{first.path} (and {len(files) - 1:,} more)",
        f"{' and '.join(dict.fromkeys(file.format for file in files))}, in {len(files):,} files",
        variables,
        first.refused,
        failures,
        marked=first.default.name if first.default else None,
        joined=frozenset(file.path for file in files if isinstance(file.path, Path)),
    )


def _refusal(name: str, why: object) -> UnreadableFileError:
    subject = "the array" if name == UNNAMED else f"variable '{name}'"
    return UnreadableFileError(f"the files cannot be joined: {subject} {why}")


class _Joiner:
    def __init__(self, files: Sequence[Contents]) -> None:
        self.files, self.first = files, files[0]
        # Any file may be the one that lacks a coordinate, or has a fixed axis.
        self.record_axes: dict[str, int] = {}
        # Beside a main variable with a named record axis, what lacks it is constant, as a mask is.
        self.has_constants = False
        for file in files:
            for own in (own for own in file.variables if own.name not in self.record_axes):
                if (axis := _record_axis(file, own)) is not None:
                    self.record_axes[own.name] = axis
                    self.has_constants |= own.is_main and bool(own.axes[axis])
        self.orders: dict[str, list[int]] = {}
        self.verified: set[str] = set()

    def variable(self, name: str) -> Variable:
        copies = Copies.of(self.files, name)
        first, axis = copies.variables[0], self.record_axes.get(name)
        copies.require_same_shape(but=axis)
        if self._is_constant(first):
            copies.in_one_unit()
            return replace(first, verify=partial(self._verify, [name]))
        if key := self._ordering_name(name, axis):
            if key not in self.orders:
                try:
                    self.orders[key] = _order(Copies.of(self.files, key))
                except MismatchError as error:
                    raise MismatchError(f"is ordered by '{key}', which {error}") from None
            copies = copies.taken(self.orders[key])
        # Finding them looks at every file, and only a variable that is opened needs them.
        return replace(
            self._joined(copies, axis), verify=lambda: self._verify(self._coordinates_of(name))
        )

    def _ordering_name(self, name: str, axis: int | None) -> str | None:
        """A stack keeps in step with a time axis that only its coordinate has."""
        if axis is None:
            joined = (self.first.named.get(own) for own in self.record_axes)
            keys = (own if own and own.is_coordinate else None for own in joined)
        else:
            keys = (_ordering_variable(file, file.named[name], axis) for file in self.files)
        return next((key.name for key in keys if key), None)

    def _joined(self, copies: Copies, axis: int | None) -> Variable:
        copies.require_common_dtype()
        alike = copies.in_one_unit()
        whole = alike.labels()
        axes, chunks, spacings = whole.axes, whole.stored_chunks, whole.spacings
        if axis is None:
            axes = (stacking_axis(axes) if "TIFF" in self.first.format else None, *axes)
            chunks, spacings = chunks and (1, *chunks), spacings and (None, *spacings)
        return replace(
            whole,
            source=JoinedSource.of(alike.sources, axis),
            axes=axes,
            stored_chunks=chunks,
            spacings=spacings,
        )

    def _is_constant(self, variable: Variable) -> bool:
        is_joined = variable.name in self.record_axes
        return not is_joined and (variable.is_coordinate or self.has_constants)

    def _coordinates_of(self, name: str) -> list[str]:
        """The constant ones that place its values, such as lat(lat) or lat(y, x)."""
        found: list[Variable | None] = []
        for file in self.files:
            axes = (variable := file.named[name]).axes
            found += [file.coordinate(variable, axis) for axis in range(len(axes))]
            named = set(axes) - {None}
            found += [own for own in file.referenced if own.axes and named.issuperset(own.axes)]
        return list(dict.fromkeys(own.name for own in found if own and self._is_constant(own)))

    def _verify(self, names: Sequence[str]) -> None:
        for name in names:
            try:
                if name not in self.verified:
                    Copies.of(self.files, name).in_one_unit().require_same_values()
            except MismatchError as error:
                raise _refusal(name, error) from None
            self.verified.add(name)


def _record_axis(file: Contents, variable: Variable) -> int | None:
    """Its time axis, or else the only one along which the file can grow."""
    dated = [
        axis
        for axis, name in enumerate(variable.axes)
        if name and (name.lower() == "time" or _dates(file, variable, axis))
    ]
    if dated:
        return next((axis for axis in dated if axis in variable.unlimited), dated[0])
    return variable.unlimited[0] if len(variable.unlimited) == 1 else None


def _dates(file: Contents, variable: Variable, axis: int) -> Variable | None:
    """The axis's coordinate, or else a variable called time that lies along it."""
    beside = file.named.get(posixpath.join(posixpath.dirname(variable.name), "time"))
    for own in (file.coordinate(variable, axis), beside):
        is_along = own and own.axes == (variable.axes[axis] or "",)
        if own and is_along and (is_time(own.units) or own.source.dtype.kind == "M"):
            return own
    return None


def _ordering_variable(file: Contents, variable: Variable, axis: int) -> Variable | None:
    """The axis's dates or coordinate, or else times along it that the file's variables refer to."""
    along = (variable.axes[axis] or "",)
    others = (own for own in file.referenced if own.axes == along and is_time(own.units))
    return _dates(file, variable, axis) or file.coordinate(variable, axis) or next(others, None)


def _order(coordinates: Copies) -> list[int]:
    """The files' numbers, by rising coordinate, or by falling if it falls within them."""
    coordinates.require_same_shape(but=0)
    paths, spans, empty, falls = coordinates.paths, [], [], set()
    alike = coordinates.in_one_unit()
    for number, source in enumerate(alike.sources):
        values = source.read((slice(0, source.shape[0]),))
        if (values != values).any():
            raise MismatchError(f"has missing values in {paths[number]}")
        if not len(values):
            empty.append(number)
            continue
        start, end = np.min(values), np.max(values)
        if alike is not coordinates:
            slack = rounding(coordinates.variables[number].source, source, values)
            start, end = float(start) - slack, float(end) + slack
        spans.append((start, end, number))
        if len(values) > 1:
            falls.add(bool(values[0] > values[-1]))
    spans.sort()
    for (_, end, one), (start, _, other) in pairwise(spans):
        if start <= end:
            raise MismatchError(f"overlaps in {paths[one]} and {paths[other]}")
    return [number for _, _, number in spans[:: -1 if falls == {True} else 1]] + empty
