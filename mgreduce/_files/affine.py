"""An evenly spaced grid in space, as the headers of images state it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

Vector = tuple[float, ...]


@dataclass(frozen=True)
class Affine:
    """The centre of a cell lies at `origin`, plus each of its indices times that axis's step."""

    # The directions in space, such as x and y. Each vector has one number for each.
    directions: tuple[str, ...]
    units: tuple[str | None, ...]
    origin: Vector
    # One for each axis of the array. That of an axis of bands or times is all zeros.
    steps: tuple[Vector, ...]
    # The parameters of the coordinate reference system, by name.
    system: Mapping[str, float | str] = field(default_factory=dict)
    # A GeoTIFF's own tags for that system, by their codes, which a result repeats.
    geotiff_tags: Mapping[int, Any] | None = None

    def with_first_axis(self) -> Self:
        """For the array with a new first axis, along which the cells stay in their place."""
        return replace(self, steps=((0.0,) * len(self.origin), *self.steps))

    def picked(self, firsts: Sequence[float], strides: Sequence[int]) -> Self:
        """For cells that start at the indices `firsts`, and lie `strides` indices apart."""
        steps = np.array(self.steps)
        origin, scaled = self.origin + np.dot(firsts, steps), steps * np.array(strides)[:, None]
        return replace(self, origin=tuple(origin.tolist()), steps=_vectors(scaled))


def stated_affine(
    directions: Sequence[str], units: Sequence[str | None], origin: ArrayLike, steps: ArrayLike
) -> Affine | None:
    """None if the numbers are damaged, or put every cell in one spot."""
    start, matrix = np.asarray(origin, float), np.asarray(steps, float)
    if not (np.isfinite(start).all() and np.isfinite(matrix).all() and matrix.any()):
        return None
    return Affine(tuple(directions), tuple(units), tuple(start.tolist()), _vectors(matrix))


def _vectors(matrix: np.ndarray) -> tuple[Vector, ...]:
    return tuple(map(tuple, matrix.tolist()))
