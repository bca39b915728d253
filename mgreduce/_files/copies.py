"""One variable as each of several files has it, and what those must have in common."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from mgreduce._files import times
from mgreduce._files.chunking import DECODED_READ_BYTES, check_stored_chunks, overlaps
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.source import StoredArray


class MismatchError(Exception):
    """The end of a sentence about a variable, which names the files at fault."""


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
            if stored := (own := file.named[name]).stored_chunks:
                try:
                    check_stored_chunks(file.path, own.source.shape, own.source.dtype, stored)
                except OSError as error:
                    raise MismatchError(f"is too large: {error}") from None
        return cls([file.path for file in files], [file.named[name] for file in files])

    @property
    def sources(self) -> list[StoredArray]:
        return [own.source for own in self.variables]

    def taken(self, order: Sequence[int]) -> Self:
        return type(self)([self.paths[n] for n in order], [self.variables[n] for n in order])

    def require_same_shape(self, but: int | None) -> None:
        first = self.variables[0]
        for number, own in enumerate(self.variables):
            lengths = enumerate(zip(first.source.shape, own.source.shape, strict=False))
            if len(own.axes) != len(first.axes) or any(a != b for n, (a, b) in lengths if n != but):
                raise self._mismatch(number, "shape", first.source.shape, own.source.shape)
            if own.axes != first.axes:
                raise self._mismatch(number, "axes", first.axes, own.axes)

    def require_common_dtype(self) -> None:
        """Numbers of any types join, in one that holds them all."""
        first = self.variables[0].source.dtype
        for number, source in enumerate(self.sources):
            if source.dtype != first and not {source.dtype.kind, first.kind} <= set("biufc"):
                raise self._mismatch(number, "dtype", first, source.dtype)

    def require_same_values(self) -> None:
        self.require_same_shape(but=None)
        first, *others = self.sources
        if 0 in first.shape:
            return
        whole = tuple(slice(0, length) for length in first.shape)
        for _, _, box in overlaps(whole, first.natural_chunk_shape(DECODED_READ_BYTES)):
            expected = first.read(box)
            for path, source in zip(self.paths[1:], others, strict=True):
                if not _are_equal(expected, source.read(box)):
                    raise MismatchError(f"has other values in {path} than in {self.paths[0]}")

    def in_one_unit(self) -> Self:
        """Times take the first of the finest units, so that whole numbers stay whole."""
        stated = [(own.units, own.calendar) for own in self.variables]
        if len({(own.units, times.calendar_of(own)) for own in self.variables}) == 1:
            return self
        if not all(times.is_time(own.units) for own in self.variables):
            for number, own in enumerate(self.variables):
                if own.units != stated[0][0]:
                    raise self._mismatch(number, "units", repr(stated[0][0]), repr(own.units))
            return self
        clocks = []
        for path, own in zip(self.paths, self.variables, strict=True):
            try:
                clocks.append(times.clock_of(own))
            except ValueError as error:
                raise MismatchError(
                    f"has times in {path} that are not understood: {error}"
                ) from None
        finest = min(range(len(clocks)), key=lambda number: clocks[number].tick)
        (units, calendar), converted = stated[finest], []
        for number, (own, clock) in enumerate(zip(self.variables, clocks, strict=True)):
            try:
                source = times.recounted(own.source, clock, clocks[finest])
            except ValueError:
                calendars = clocks[finest].epoch.calendar, clock.epoch.calendar
                raise self.taken([finest, number])._mismatch(1, "calendar", *calendars) from None
            converted.append(replace(own, source=source, units=units, calendar=calendar))
        return replace(self, variables=converted)

    def labels(self) -> Variable:
        """The first copy, with the first doubt of any, and a spacing only where they agree."""
        first, copies = self.variables[0], zip(self.paths, self.variables, strict=True)
        doubts = (f"includes {path}, which {copy.doubt}" for path, copy in copies if copy.doubt)
        agree = all(copy.spacings == first.spacings for copy in self.variables)
        return replace(first, spacings=first.spacings if agree else (), doubt=next(doubts, None))

    def _mismatch(self, number: int, what: str, first: object, other: object) -> MismatchError:
        return MismatchError(
            f"has {what} {first} in {self.paths[0]}, but {other} in {self.paths[number]}"
        )


def _are_equal(one: np.ndarray, other: np.ndarray) -> bool:
    if one.dtype.kind != "f" or other.dtype.kind != "f":
        return np.array_equal(one, other)
    # The same grid may be written in float32 in some years, and in float64 in others.
    narrower = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
    return np.array_equal(one.astype(narrower), other.astype(narrower), equal_nan=True)
