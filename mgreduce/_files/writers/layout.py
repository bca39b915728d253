"""What a writer is told before it gets any values, and how it then gets them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

import numpy as np

from mgreduce._core.unread import Box
from mgreduce._files.affine import Affine
from mgreduce._files.spacing import Spacing
from mgreduce._files.writers.errors import UnsuitableFormatError

Blocks: TypeAlias = Mapping[str, np.ndarray]
# The keys are those of the CF conventions: units, calendar, long_name and so on.
Attributes: TypeAlias = Mapping[str, str]
# Writes one box of some of a layout's variables. Boxes come in any order, on one thread.
Put: TypeAlias = Callable[[Box, Blocks], None]

# The long_name of a coordinate that only says where a cut or coarsened axis lay.
INPUT_INDEX = "index in the input"


@dataclass(frozen=True)
class OutputAxis:
    name: str
    # Where each position lies in the input. A window lies at its start.
    indices: range
    coordinates: np.ndarray | None = None
    attributes: Attributes = field(default_factory=dict)
    # The distance from one index of the input to the next.
    spacing: Spacing | None = None
    # The edges of a histogram's bins, whose centres are the coordinates.
    edges: np.ndarray | None = None
    # Whether the coordinates are the labels of groups, which measure nothing.
    holds_groups: bool = False
    # The distance from a window's start to its centre, in indices of the input.
    middle: float = 0
    # The number of this axis in the input, or None for a new axis.
    number: int | None = None

    @property
    def length(self) -> int:
        return len(self.indices)

    @property
    def pixel_size(self) -> Spacing | None:
        if self.spacing is None:
            return None
        return Spacing(abs(self.spacing.step * self.indices.step), self.spacing.unit)

    @property
    def bounds(self) -> dict[str, np.ndarray]:
        return {} if self.edges is None else {"lower": self.edges[:-1], "upper": self.edges[1:]}

    def labels(self, at: np.ndarray | None = None) -> np.ndarray:
        """The coordinates or else the indices of some positions, by default of all."""
        at = np.arange(self.length) if at is None else at
        if self.coordinates is None:
            return self.indices.start + self.indices.step * at
        return self.coordinates[at]

    def matches(self, other: "OutputAxis") -> bool:
        if (self.name, self.indices) != (other.name, other.indices):
            return False
        if self.coordinates is None or other.coordinates is None:
            return self.coordinates is other.coordinates
        same_values = self.coordinates.tobytes() == other.coordinates.tobytes()
        return same_values and self.attributes == other.attributes


@dataclass(frozen=True)
class OutputVariable:
    statistic: str
    dtype: np.dtype
    attributes: Attributes = field(default_factory=dict)
    # The start of its name, which tells it from the same statistic of another input variable.
    prefix: str = ""
    # The largest box that its values come in, once that is known.
    box_shape: tuple[int, ...] = ()

    @property
    def name(self) -> str:
        return self.prefix + self.statistic


@dataclass(frozen=True)
class OutputLayout:
    """The results for one variable of the input. All of its text is safe to print."""

    source: str
    axes: Sequence[OutputAxis]
    variables: Sequence[OutputVariable]
    # Axes of the input that a single index took away.
    fixed: Sequence[OutputAxis] = ()
    # Where the input lies, along all of its own axes.
    affine: Affine | None = None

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

    @property
    def legend(self) -> dict[str, np.ndarray]:
        """The groups' labels or the bins' edges, for the formats that hold no coordinates."""
        for axis in self.axes:
            if axis.holds_groups:
                return {"labels": axis.labels()}
            if axis.edges is not None:
                return {"edges": axis.edges}
        return {}

    def unravel(self, positions: np.ndarray) -> tuple[np.ndarray, ...]:
        """For each axis, the indices of positions that are counted in C order."""
        return np.unravel_index(positions, self.shape) if self.axes else ()


def on_shared_axes(layouts: Sequence[OutputLayout]) -> OutputLayout:
    """All the variables in one layout, for a format that has one set of axes."""
    first = layouts[0]
    for other in layouts[1:]:
        if other.shape != first.shape or not all(map(OutputAxis.matches, first.axes, other.axes)):
            raise UnsuitableFormatError(
                f"the results for '{first.source}' and '{other.source}' lie on different axes: "
                "give one --var, or write .nc, .zarr, .npz or .json"
            )
    return replace(
        first, variables=[variable for layout in layouts for variable in layout.variables]
    )
