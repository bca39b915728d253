"""`--axis`: axes by number, or by the file's own names."""

import re
from collections.abc import Sequence
from pathlib import Path

from mgreduce._cli.errors import CommandError
from mgreduce._files import LabelledVolume, printable


def choose_axes(path: Path, volume: LabelledVolume, given: Sequence[str] | None) -> tuple[int, ...]:
    if given is None:
        return tuple(range(len(volume.axes)))
    numbers = [_axis_number(path, volume.axes, printable(text)) for text in given]
    for number in numbers:
        if numbers.count(number) > 1:
            raise CommandError(f"--axis names axis {number} of {path} twice")
    return tuple(sorted(numbers))


def _axis_number(path: Path, names: Sequence[str | None], text: str) -> int:
    if re.fullmatch(r"-?\d{1,9}", text) and -len(names) <= int(text) < len(names):
        return int(text) % len(names)
    matches = [number for number, name in enumerate(names) if name == text] or [
        number for number, name in enumerate(names) if name and name.casefold() == text.casefold()
    ]
    if len(matches) == 1:
        return matches[0]
    if not names:
        raise CommandError(f"{path} holds a single number, with no axes: leave out --axis")
    choices = ", ".join(f"{n} or {name}" if name else str(n) for n, name in enumerate(names))
    problem = "several axes named" if matches else "no axis"
    raise CommandError(f"{path} has {problem} '{text}': set --axis to one of {choices}")
