"""The copies of one variable in several files, and what the copies must have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from mgreduce._files import times
from mgreduce._files.chunking import READ_BYTES, check_stored_chunks, overlaps
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.places import RELATIVE_TOLERANCE, StoredCoordinate, coordinate_difference
from mgreduce._files.source import StoredArray
from mgreduce._files.spacing import common_spacing


class MismatchError(Exception):
    """Files don't fit together. The message ends a sentence about a variable, and names them."""


@dataclass(frozen=True)
class Copies:
    paths: Sequence[Path | str]
    variables: Sequence[Variable]

    @classmethod
    def of(cls, files: Sequence[Contents], name: str) -> Self:
        for file in files:
            if name in file.unreadable:
                raise MismatchError(f"in {file.path} {file.unreadable[name]}")
        if lacking := next((file for file in files if name not in file.named), None):
            holder = next(file for file in files if name in file.named)
            raise MismatchError(f"is in {holder.path}, but not in {lacking.path}")
        for file in files:
            if stored := (copy := file.named[name]).stored_chunks:
                try:
                    check_stored_chunks(file.path, copy.source.shape, copy.source.dtype, stored)
                except OSError as error:
                    raise MismatchError(f"is too large: {error}") from None
        return cls([file.path for file in files], [file.named[name] for file in files])

    @property
    def sources(self) -> list[StoredArray]:
        return [copy.source for copy in self.variables]

    def reordered(self, order: Sequence[int]) -> Self:
        return type(self)([self.paths[n] for n in order], [self.variables[n] for n in order])

    def require_same_shape(self, but: int | None) -> None:
        first = self.variables[0]
        for number, copy in enumerate(self.variables):
            lengths = enumerate(zip(first.source.shape, copy.source.shape, strict=False))
            if len(copy.axes) != len(first.axes) or any(
                a != b for n, (a, b) in lengths if n != but
            ):
                raise self._mismatch(number, "shape", first.source.shape, copy.source.shape)
            if copy.axes != first.axes:
                raise self._mismatch(number, "axes", first.axes, copy.axes)

    def require_common_dtype(self) -> None:
        """Raises if the dtypes differ, unless all are numbers, which have a common dtype."""
        first = self.variables[0].source.dtype
        for number, source in enumerate(self.sources):
            if source.dtype != first and not {source.dtype.kind, first.kind} <= set("biufc"):
                raise self._mismatch(number, "dtype", first, source.dtype)

    def require_same_values(self) -> None:
        """Raises unless coordinates agree to a share of a cell, and other values as float32s do."""
        first = self.variables[0]
        if first.is_coordinate or first.referenced:
            shape, axes = first.source.shape, tuple(range(len(first.axes)))
            expected = StoredCoordinate(first, axes)
            for path, copy in zip(self.paths[1:], self.variables[1:], strict=True):
                if difference := coordinate_difference(
                    expected, StoredCoordinate(copy, axes), shape
                ):
                    raise MismatchError(f"in {path} has {difference} in {self.paths[0]}")
        elif 0 not in first.source.shape:
            self.in_one_unit()._require_equal_data()

    def _require_equal_data(self) -> None:
        first, *others = self.sources
        whole = tuple(slice(0, length) for length in first.shape)
        for _, _, box in overlaps(whole, first.natural_chunk_shape(READ_BYTES["cpu"])):
            expected = first.read(box)
            for path, source in zip(self.paths[1:], others, strict=True):
                if not _are_equal(expected, source.read(box)):
                    raise MismatchError(f"has other values in {path} than in {self.paths[0]}")

    def in_one_unit(self) -> Self:
        """The copies with equal units. Times go to the finest, so that whole numbers stay whole."""
        first = self.variables[0]
        if len({(copy.units, times.calendar_name(copy.calendar)) for copy in self.variables}) == 1:
            return self
        if not all(times.is_time(copy.units) for copy in self.variables):
            for number, copy in enumerate(self.variables):
                if copy.units != first.units:
                    raise self._mismatch(number, "units", repr(first.units), repr(copy.units))
            return self
        copies, clocks = [], []
        for path, copy in zip(self.paths, self.variables, strict=True):
            try:
                copies.append(times.in_fixed_units(copy))
                clocks.append(times.clock_of(copies[-1].units, copy.calendar))
            except ValueError as error:
                raise MismatchError(
                    f"has times in {path} that are not understood: {error}"
                ) from None
        finest = min(range(len(clocks)), key=lambda number: clocks[number].tick)
        units, calendar, converted = copies[finest].units, copies[finest].calendar, []
        for number, (copy, clock) in enumerate(zip(copies, clocks, strict=True)):
            try:
                source = times.recounted(copy.source, clock, clocks[finest])
            except ValueError:
                calendars = clocks[finest].epoch.calendar, clock.epoch.calendar
                raise self.reordered([finest, number])._mismatch(
                    1, "calendar", *calendars
                ) from None
            converted.append(replace(copy, source=source, units=units, calendar=calendar))
        return replace(self, variables=converted)

    def labels(self) -> Variable:
        """The first copy, with the first doubt and the first place that any has.

        A spacing stays only where no copy states another, such as another frame interval.
        """
        copies = zip(self.paths, self.variables, strict=True)
        doubts = (f"includes {path}, which {copy.doubt}" for path, copy in copies if copy.doubt)
        by_axis = zip(*(copy.spacings for copy in self.variables if copy.spacings), strict=True)
        return replace(
            self.variables[0],
            spacings=tuple(map(common_spacing, by_axis)),
            affine=next((copy.affine for copy in self.variables if copy.affine), None),
            doubt=next(doubts, None),
        )

    def _mismatch(self, number: int, what: str, first: object, other: object) -> MismatchError:
        return MismatchError(
            f"has {what} {first} in {self.paths[0]}, but {other} in {self.paths[number]}"
        )


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return np.array_equal(one, other)
    return np.allclose(one, other, RELATIVE_TOLERANCE, 0, equal_nan=True)
