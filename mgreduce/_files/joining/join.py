"""The contents of several files as one: joined along their time or record axis, or stacked."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.joining.copies import Copies, MismatchError
from mgreduce._files.joining.ordering import (
    StackOrder,
    dates_along,
    holds_dates,
    order_along,
    order_of_stack,
    ordering_names,
)
from mgreduce._files.joining.source import JoinedSource
from mgreduce._files.places import Place

# First axes along which a recording grows. ImageJ and MRC call frames z unless they are told.
FRAME_AXES = (None, "t", "z", "frame", "frames")
PLACE_ADVICE = "Put the files on one grid, or open each by itself"


def joined(files: Sequence[Contents], ranks: Sequence[int]) -> Contents:
    """The files as one. A variable that doesn't join leaves the others usable.

    Files stay in their order unless their coordinates give another. In a stack those reorder only
    files of equal `ranks`, such as the matches of one pattern.
    """
    first, joiner = files[0], _Joiner(files, ranks)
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
    formats = " and ".join(dict.fromkeys(file.format for file in files))
    return Contents(
        f"{first.path} (and {len(files) - 1:,} more)" if files[1:] else first.path,
        f"{formats}, in {len(files):,} files" if files[1:] else formats,
        variables,
        first.refused,
        failures,
        marked=first.default.name if first.default else None,
        joined=frozenset(file.path for file in files if isinstance(file.path, Path)),
    )


def axis_of_tiff_stack(axes: tuple[str | None, ...]) -> str | None:
    return "z" if set(axes) <= set("yxsc") else None


def _refusal(name: str, why: object) -> UnreadableFileError:
    subject = "the array" if name == UNNAMED else f"variable '{name}'"
    return UnreadableFileError(f"the files cannot be joined: {subject} {why}")


class _Joiner:
    def __init__(self, files: Sequence[Contents], ranks: Sequence[int]) -> None:
        self.files, self.ranks, self.first = files, ranks, files[0]
        # Any file may be the one that lacks a coordinate, or has a fixed axis.
        self.record_axes: dict[str, int] = {}
        # If a main variable has a named record axis, others without one are constants, like a mask.
        self.has_constants = False
        for file in files:
            for variable in file.variables:
                if variable.name not in self.record_axes:
                    self._note_record_axis(variable, _record_axis(file, variable))
        if not self.has_constants:
            for name in self.first.named.keys() - self.record_axes.keys():
                copies = [file.named[name] for file in files if name in file.named]
                longest = max(copies, key=lambda copy: len(copy.axes))
                self._note_record_axis(longest, _uneven_axis(longest, copies, self.first.format))
        self.orders: dict[str, list[int] | MismatchError] = {}

    def _note_record_axis(self, variable: Variable, axis: int | None) -> None:
        if axis is not None:
            self.record_axes[variable.name] = axis
            self.has_constants |= variable.is_main and bool(variable.axes[axis])

    def variable(self, name: str) -> Variable:
        copies, axis = Copies.of(self.files, name), self.record_axes.get(name)
        if axis == 0:
            copies = _with_frame_axes(copies)
        copies.require_same_shape(but=axis)
        first = copies.variables[0]
        if axis is None and (first.is_coordinate or self.has_constants):
            return replace(first, verify=partial(self._verify_constant, copies))
        order = self._order(copies, axis)
        whole = self._joined(copies.reordered(order), axis)
        # This reads the coordinates of every file, and only a variable that is opened needs it.
        return replace(whole, verify=partial(self._verify_places, copies, axis))

    @cached_property
    def stack(self) -> StackOrder:
        return order_of_stack(self.files, self.ranks)

    def _order(self, copies: Copies, axis: int | None) -> Sequence[int]:
        # If the data is stacked, a time axis that only coordinates have follows the stack's order.
        if axis is None or not self.has_constants:
            return self.stack.order
        pairs = zip(self.files, copies.variables, strict=True)
        keys = next(filter(None, (ordering_names(*pair, axis) for pair in pairs)), [])
        for key in keys:
            if key not in self.orders:
                try:
                    self.orders[key] = order_along(Copies.of(self.files, key))
                except MismatchError as error:
                    self.orders[key] = error
            if isinstance(order := self.orders[key], list):
                return order
        if not keys or self._may_ignore(keys[0]):
            return self.stack.order
        raise MismatchError(f"is ordered by '{keys[0]}', which {self.orders[keys[0]]}")

    def _may_ignore(self, key: str) -> bool:
        """Whether the files may take the stack's order, though the variable `key` gave no order."""
        variable = next(file.named[key] for file in self.files if key in file.named)
        if holds_dates(variable):
            # Dates that are only data, such as those of observations, may overlap.
            return not (variable.is_coordinate or variable.referenced or Path(key).name == "time")
        # Records that have no dates of their own may have one date for each file.
        file_date = self.stack.key
        return not variable.is_coordinate or bool(
            file_date and not file_date.axes and holds_dates(file_date)
        )

    def _joined(self, copies: Copies, axis: int | None) -> Variable:
        copies.require_common_dtype()
        converted = copies.in_one_unit()
        whole = converted.labels()
        source = JoinedSource.of(converted.sources, axis)
        if axis is None:
            return whole.with_first_axis(self._stack_axis(whole), source)
        if whole.affine:
            # Nothing says that each file starts where the last one ends.
            whole = replace(whole, affine=whole.affine.unplaced_along(axis))
        return replace(whole, source=source)

    def _stack_axis(self, variable: Variable) -> str | None:
        """The new axis's name: that of the time or level that each file has, if there is one."""
        if (key := self.stack.key) and math.prod(key.source.shape) == 1:
            name = key.axes[0] if key.axes else key.name.rpartition("/")[2]
            return None if name in variable.axes else name
        return axis_of_tiff_stack(variable.axes) if "TIFF" in self.first.format else None

    def _verify_constant(self, copies: Copies) -> None:
        try:
            copies.require_same_values()
        except MismatchError as error:
            raise _refusal(copies.variables[0].name, error) from None

    def _verify_places(self, copies: Copies, axis: int | None) -> None:
        """Raises unless the files lie in one place, and on one level if they follow in time."""
        with_scalars = axis is not None or bool(self.stack.key and holds_dates(self.stack.key))

        def place(number: int) -> Place:
            whole = Place.of(self.files[number], copies.variables[number], with_scalars)
            return whole if axis is None else whole.without(axis)

        numbers = range(len(self.files))
        # All are compared with the most detailed, since a file that states nothing fits any other.
        fullest = max(numbers, key=lambda number: place(number).detail)
        expected, paths = place(fullest), copies.paths
        for number in (number for number in numbers if number != fullest):
            if difference := expected.difference(place(number), are_slices=True):
                why = f"in {paths[number]} has {difference} in {paths[fullest]}. {PLACE_ADVICE}"
                raise _refusal(copies.variables[0].name, why)


def _record_axis(file: Contents, variable: Variable) -> int | None:
    """The variable's time axis, or else the only one along which the file can grow."""
    dated = [
        axis
        for axis, name in enumerate(variable.axes)
        if name and (name.lower() == "time" or dates_along(file, variable, axis))
    ]
    if dated:
        return next((axis for axis in dated if axis in variable.unlimited), dated[0])
    return variable.unlimited[0] if len(variable.unlimited) == 1 else None


def _uneven_axis(longest: Variable, copies: Sequence[Variable], format_name: str) -> int | None:
    """The axis of frames, if the files hold different numbers of them and so cannot stack."""
    axes = longest.axes
    axis = axes.index("t") if "t" in axes else 0
    if not axes or axes[axis] not in FRAME_AXES:
        return None
    # A z with a step is a depth, so a shorter file is a stack that was cut off. MRC gives movies
    # a step too.
    if axes[axis] == "z" and any(longest.spacings[:1]) and format_name != "MRC":
        return None
    lengths = {copy.source.shape[axis] if copy.axes == axes else None for copy in copies}
    return axis if len(lengths) > 1 else None


def _with_frame_axes(copies: Copies) -> Copies:
    """Adds an axis of frames to each image that holds a single frame, and so lacks one."""
    longest = max(copies.variables, key=lambda copy: len(copy.axes))
    if longest.axes[-2:] != ("y", "x") and longest.axes[-3:] != ("y", "x", "s"):
        return copies
    variables = [
        copy.with_first_axis(longest.axes[0], JoinedSource.of([copy.source], None))
        if copy.axes == longest.axes[1:]
        else copy
        for copy in copies.variables
    ]
    return replace(copies, variables=variables)
