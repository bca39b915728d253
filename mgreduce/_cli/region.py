"""`--select` and `--axis`: the part of a variable that is read, and its axes."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from mgreduce._cli.errors import CommandError
from mgreduce._files import Coordinate, LabelledVolume, printable
from mgreduce._files.formats.cf import LABELS
from mgreduce._files.spacing import Spacing, metres_in
from mgreduce._files.writers.layout import OutputAxis


class Region:
    """The selected part of a variable.

    Flags number the axes as the file does, but `array` lacks those that one index took away.
    """

    def __init__(self, title: str, volume: LabelledVolume, selections: Sequence[str]) -> None:
        self.title, self.volume = title, volume
        self.index: list[slice | int] = [slice(None)] * len(volume.axes)
        for number, text in self.assignments("--select", selections, "10:20"):
            self.index[number] = self._selection(number, text)
        self.array = volume.array[tuple(self.index)]
        # The file's number for each axis of the array.
        self.numbers = [n for n, part in enumerate(self.index) if isinstance(part, slice)]

    def name(self, number: int) -> str:
        return self.volume.axes[number] or f"axis_{number}"

    def indices(self, number: int) -> range:
        chosen = range(self.volume.array.shape[number])[self.index[number]]
        return chosen if isinstance(chosen, range) else range(chosen, chosen + 1)

    def axis(self, number: int) -> OutputAxis:
        """The selected part of one of the file's axes, whose coordinates it reads."""
        name, indices, part = self.name(number), self.indices(number), self.index[number]
        spacing, coordinate = self.volume.spacings[number], self.volume.coordinates[number]
        if coordinate is None or coordinate.values.dtype.kind not in "iuf":
            return OutputAxis(name, indices, spacing=spacing, number=number)
        part = part if isinstance(part, slice) else slice(indices.start, indices.stop)
        values = coordinate.values[part].compute(scheduler="synchronous")
        if spacing is None and metres_in(coordinate.units) > 0 and len(values) > 1:
            steps = np.diff(values.astype(np.float64))
            if 0 < abs(step := steps.mean()) < np.inf and np.allclose(steps, step, 0.01, 0):
                spacing = Spacing(abs(float(step) / indices.step), coordinate.units)
        return OutputAxis(name, indices, values, attributes_of(coordinate), spacing, number=number)

    def choose_axes(self, given: Sequence[str]) -> list[int]:
        """The axes that `--axis` names and that the selection has left."""
        texts = [
            name for text in given for name in ([text] if self.find(text) else text.split(","))
        ]
        numbers = self._once("--axis", [self._number("--axis", text) for text in texts])
        return [number for number in self.numbers if number in numbers]

    def assignments(
        self, flag: str, given: Sequence[str], example: str
    ) -> Iterator[tuple[int, str]]:
        """The axis and the value of each AXIS=VALUE."""
        numbers, values = [], []
        for text in given:
            for assignment in [text] if self.find(text.rpartition("=")[0]) else text.split(","):
                name, equals, value = assignment.rpartition("=")
                if not equals:
                    raise CommandError(f"{flag} {text} is not of the form z={example}")
                numbers.append(self._number(flag, name))
                values.append(value)
        return zip(self._once(flag, numbers), values, strict=True)

    def window_lengths(
        self, flag: str, given: Sequence[str], example: str
    ) -> Iterator[tuple[int, int]]:
        """The axis and the length of each AXIS=N."""
        for number, text in self.assignments(flag, given, example):
            typed = f"{flag} {self.name(number)}={text}"
            if not text.isdecimal() or not int(text):
                raise CommandError(f"{typed} needs a whole number from 1 up")
            if number not in self.numbers:
                raise CommandError(f"{typed} names an axis that --select takes away")
            yield number, int(text)

    def find(self, text: str) -> list[int]:
        """The axes that have this number or name."""
        names, text = self.volume.axes, printable(text)
        if re.fullmatch(r"-?\d{1,9}", text) and -len(names) <= int(text) < len(names):
            return [int(text) % len(names)]
        exact = [number for number, name in enumerate(names) if name == text]
        return exact or [n for n in range(len(names)) if self.name(n).casefold() == text.casefold()]

    def _number(self, flag: str, text: str) -> int:
        if len(matches := self.find(text) or self.find(text.strip())) == 1:
            return matches[0]
        if not (names := self.volume.axes):
            raise CommandError(
                f"{self.title} holds a single number, with no axes: leave out {flag}"
            )
        choices = ", ".join(f"{n} or {name}" if name else str(n) for n, name in enumerate(names))
        problem = "several axes named" if matches else "no axis"
        raise CommandError(f"{self.title} has {problem} '{text}': set {flag} to one of {choices}")

    def _once(self, flag: str, numbers: list[int]) -> list[int]:
        for number in numbers:
            if numbers.count(number) > 1:
                raise CommandError(f"{flag} names axis {number} of {self.title} twice")
        return numbers

    def _selection(self, number: int, text: str) -> slice | int:
        name, length = self.name(number), self.volume.array.shape[number]
        try:
            ends = [int(end) if end.strip() else None for end in text.split(":")]
            part = slice(*ends) if ends[1:] else int(text)
            chosen = range(length)[part]
        except (TypeError, ValueError):
            raise CommandError(
                f"--select {name}={text} is no index or slice: "
                "give whole numbers, as in 5, -1, 10:20 or ::2, and no step of 0"
            ) from None
        except IndexError:
            chosen = range(0)
        if isinstance(chosen, range) and not chosen:
            raise CommandError(
                f"--select {name}={text} selects nothing: {name} has length {length:,} in "
                f"{self.title}, and indices start at 0"
            )
        if isinstance(chosen, int):
            return chosen
        # Dask misreads some ends that lie outside the axis, and a step must fit 64 bits.
        step = max(-length, min(chosen.step, length))
        return slice(chosen.start, None if chosen.stop < 0 else chosen.stop, step)


def attributes_of(item: LabelledVolume | Coordinate) -> dict[str, str]:
    return {key: text for key in LABELS if (text := getattr(item, key, None))}
