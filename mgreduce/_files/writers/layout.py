"""What a writer is told before it gets any values, and how it then gets them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

Box: TypeAlias = tuple[slice, ...]
Blocks: TypeAlias = Mapping[str, np.ndarray]
# Takes the values of every variable in one box. Boxes come in any order, on one thread.
Put: TypeAlias = Callable[[Box, Blocks], None]


@dataclass(frozen=True)
class OutputAxis:
    name: str
    length: int
    # Most boxes start at a multiple of this.
    chunk: int
    coordinates: np.ndarray | None = None
    units: str | None = None
    calendar: str | None = None

    @property
    def attributes(self) -> dict[str, str]:
        return _attributes(self)

    def labels(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.coordinates is None else self.coordinates[indices]


@dataclass(frozen=True)
class OutputVariable:
    name: str
    dtype: np.dtype
    units: str | None = None
    calendar: str | None = None

    @property
    def attributes(self) -> dict[str, str]:
        return _attributes(self)


def _attributes(item: OutputAxis | OutputVariable) -> dict[str, str]:
    given = {"units": item.units, "calendar": item.calendar}
    return {key: text for key, text in given.items() if text}


@dataclass(frozen=True)
class OutputLayout:
    """Variables on the same axes. All of its text is safe to print."""

    axes: Sequence[OutputAxis]
    variables: Sequence[OutputVariable]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * sum(variable.dtype.itemsize for variable in self.variables)

    @property
    def is_complex(self) -> bool:
        return any(variable.dtype.kind == "c" for variable in self.variables)

    def labels(self, positions: np.ndarray) -> list[np.ndarray]:
        """For each axis, the coordinates or else the indices of positions counted in C order."""
        indices = np.unravel_index(positions, self.shape) if self.axes else ()
        return [axis.labels(along) for axis, along in zip(self.axes, indices, strict=True)]
