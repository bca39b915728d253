"""An evenly spaced grid in space, as the headers of images state it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mgreduce._files.spacing import metres_in

Vector = tuple[float, ...]


@dataclass(frozen=True)
class Affine:
    """The centre of a cell lies at `origin`, plus each of its indices times that axis's step."""

    # The directions in space, such as x and y. Each vector has one number for each.
    directions: tuple[str, ...]
    units: tuple[str | None, ...]
    origin: Vector
    # A vector for each axis of the array. An axis of bands or times has all zeros.
    steps: tuple[Vector, ...]
    # The parameters of the coordinate reference system, by name.
    system: Mapping[str, float | str] = field(default_factory=dict)
    # A GeoTIFF's own tags for that system, by their codes, which a result repeats.
    geotiff_tags: Mapping[int, Any] | None = None

    def along(self, axes: Sequence[int], ndim: int) -> Self:
        """The grid within an array of `ndim` axes, in which its axes have the numbers `axes`."""
        steps = np.zeros((ndim, len(self.origin)))
        steps[list(axes)] = self.steps
        return replace(self, steps=_vectors(steps))

    def unplaced_along(self, axis: int) -> Self:
        steps = np.array(self.steps)
        steps[axis] = 0
        return replace(self, steps=_vectors(steps))

    def slid_towards(self, other: Self, is_long: np.ndarray) -> Self:
        """Moves the grid as near to `other` as it can go, but not along the axes in `is_long`."""
        origin, steps = np.array(self.origin), np.array(self.steps)
        target = origin.copy()
        for name, units, start in zip(other.directions, other.units, other.origin, strict=True):
            if name in self.directions:
                at = self.directions.index(name)
                ratio = metres_in(units) / metres_in(self.units[at])
                target[at] = start if np.isnan(ratio) else start * ratio
        indices = np.linalg.lstsq(steps.T, origin - target, rcond=None)[0]
        return replace(self, origin=tuple((target + (indices * is_long) @ steps).tolist()))

    def picked(self, axes: Sequence[int], firsts: Sequence[float], strides: Sequence[int]) -> Self:
        """The grid of a slice that keeps `axes`, starts at `firsts` and has `strides`."""
        steps = np.array(self.steps)[list(axes)]
        origin, scaled = self.origin + np.dot(firsts, steps), steps * np.array(strides)[:, None]
        return replace(self, origin=tuple(origin.tolist()), steps=_vectors(scaled))


def stated_affine(
    directions: Sequence[str], units: Sequence[str | None], origin: ArrayLike, steps: ArrayLike
) -> Affine | None:
    """A header's grid, or None if its numbers are damaged or put every cell in one spot."""
    start, matrix = np.asarray(origin, float), np.asarray(steps, float)
    if not (np.isfinite(start).all() and np.isfinite(matrix).all() and matrix.any()):
        return None
    return Affine(tuple(directions), tuple(units), tuple(start.tolist()), _vectors(matrix))


def _vectors(matrix: np.ndarray) -> tuple[Vector, ...]:
    return tuple(map(tuple, matrix.tolist()))
