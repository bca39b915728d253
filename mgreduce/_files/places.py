"""Where an array's cells lie, in any format, and whether those of two arrays lie together."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from mgreduce._files import times
from mgreduce._files.affine import Affine
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.formats.cf import PROJECTION, text
from mgreduce._files.formats.cf_naming import is_level, latitude_or_longitude, named_by
from mgreduce._files.formats.tiff.geotiff import PROJECTED_CODE
from mgreduce._files.source import StoredArray
from mgreduce._files.spacing import Spacing, metres_in

# This share of a cell allows for a grid of 1/12 degree that was written with two decimals.
TOLERANCE = 0.05
# The tolerance for a single number, which has no cell size. It may once have been a float32.
RELATIVE_TOLERANCE = 1e-6
# A projected system in well-known text, version 1 or 2, that ends with its own EPSG code.
PROJECTED_WKT = re.compile(r'PROJCR?S\[.*,(?:AUTHORITY|ID)\["EPSG","?(\d+)"?\]\]')


@dataclass(frozen=True)
class StoredCoordinate:
    """A variable that holds one coordinate of an array's cells."""

    variable: Variable
    # For each of the variable's axes, the array's axis that it lies along.
    axes: tuple[int, ...]

    @cached_property
    def values(self) -> np.ndarray:
        return read_whole(self.variable.source)

    @property
    def name(self) -> str:
        return self.variable.name.rpartition("/")[2]

    @property
    def units(self) -> str | None:
        return self.variable.units


@dataclass(frozen=True)
class EvenCoordinate:
    """The coordinate along one direction of an `Affine`, such as x."""

    name: str
    units: str | None
    start: float
    # How much the coordinate grows with each index, for each axis of the array.
    steps: np.ndarray
    # The size of a cell, to which the tolerance is relative.
    cell: float

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(np.flatnonzero(self.steps).tolist())


AnyCoordinate = StoredCoordinate | EvenCoordinate


@dataclass(frozen=True)
class Place:
    """All that a file says of where an array lies. What it leaves unsaid fits anything."""

    shape: tuple[int, ...]
    affine: Affine | None
    stored: tuple[StoredCoordinate, ...]
    # By axis, the pixel sizes in space.
    sizes: Mapping[int, Spacing]
    # The parameters of the coordinate reference system, by name.
    system: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, contents: Contents, variable: Variable, with_scalars: bool = False) -> Self:
        """The variable's place. `with_scalars` includes a single level, latitude or longitude."""
        axes = variable.axes
        stored = []
        for axis in range(len(axes)):
            if main := contents.coordinate(variable, axis):
                stored.append(StoredCoordinate(main, (axis,)))
        named_axes = {name for name in axes if name and axes.count(name) == 1}
        for other in contents.referenced:
            is_along = other.axes and named_axes.issuperset(other.axes)
            if is_along and not (other.is_coordinate or times.is_time(other.units)):
                stored.append(StoredCoordinate(other, tuple(map(axes.index, other.axes))))
        for other in named_by(contents, variable, "coordinates") if with_scalars else ():
            if not other.axes and (is_level(other) or latitude_or_longitude(other.units)):
                stored.append(StoredCoordinate(other, ()))
        shape = variable.source.shape
        fitting = tuple(
            coordinate
            for coordinate in stored
            if coordinate.variable.source.shape == tuple(shape[n] for n in coordinate.axes)
        )
        # Editors write dots an inch for printing, whatever the image shows.
        spacings = (
            (n, size) for n, size in enumerate(variable.spacings) if size and size.unit != "inch"
        )
        sizes = {axis: size for axis, size in spacings if axes[axis] in ("x", "y", "z")}
        system = variable.affine.system if variable.affine else _projection(contents, variable)
        return cls(shape, variable.affine, fitting, sizes, system)

    @property
    def detail(self) -> tuple[int, ...]:
        """A sort key that is greatest for the place that states the most."""
        return bool(self.affine), len(self.stored), len(self.system), len(self.sizes)

    def along(self, axes: Sequence[int], ndim: int) -> Self:
        """The place within an array of `ndim` axes, where this one's axes have the numbers `axes`.

        A coordinate of length 1, such as a mask's date, is dropped, since the values broadcast.
        """
        shape, affine = np.ones(ndim, int), self.affine
        shape[list(axes)] = self.shape
        stored = tuple(
            replace(coordinate, axes=tuple(axes[n] for n in coordinate.axes))
            for coordinate in self.stored
            if math.prod(coordinate.variable.source.shape) > 1
        )
        return replace(
            self,
            shape=tuple(shape.tolist()),
            affine=affine and affine.along(axes, ndim),
            stored=stored,
            sizes={axes[axis]: size for axis, size in self.sizes.items()},
        )

    def without(self, axis: int) -> Self:
        """The place without its coordinates along the axis."""
        stored = tuple(coordinate for coordinate in self.stored if axis not in coordinate.axes)
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        return replace(self, shape=shape, stored=stored)

    def difference(self, other: Self, are_slices: bool = False) -> str | None:
        """How `other` differs, as in "other coordinates along x: 3 m, for 0 m", or None.

        Axes along which only one is longer than 1 don't count. Slices of a stack may also lie
        apart in the directions in which they are flat.
        """
        for key in sorted(self.system.keys() & other.system.keys()):
            if not _same_parameter(wanted := self.system[key], given := other.system[key]):
                return f"another map grid, whose {key} is {given}, for {wanted}"
        shape = [a if a == b else 1 for a, b in zip(self.shape, other.shape, strict=True)]
        affine = other.affine
        if self.affine and affine:
            is_placed, other_is_placed = (np.any(grid.steps, 1) for grid in (self.affine, affine))
            shape = np.where(is_placed & other_is_placed, shape, 1).tolist()
            is_spread = (is_placed | other_is_placed) & np.not_equal(shape, self.shape)
            if are_slices or is_spread.any():
                affine = affine.slid_towards(self.affine, np.greater(shape, 1))
        elif difference := _size_difference(self.sizes, other.sizes):
            return difference
        is_shared = np.equal(self.shape, other.shape)
        coordinates = _coordinates(self.affine, self.stored, is_shared)
        other_coordinates = _coordinates(affine, other.stored, is_shared)
        pairs = _pairs(coordinates, other_coordinates)
        differences = (coordinate_difference(*pair, shape) for pair in pairs)
        return next(filter(None, differences), None)


def coordinate_difference(
    first: AnyCoordinate, second: AnyCoordinate, shape: Sequence[int]
) -> str | None:
    """As `Place.difference`, for one coordinate of an array of this shape."""
    if 0 in shape or (isinstance(first, StoredCoordinate) and first == second):
        return None
    # Two even grids that agree at the corners agree between them.
    at_corners = isinstance(first, EvenCoordinate) and isinstance(second, EvenCoordinate)
    expected, actual = (_values(coordinate, shape, at_corners) for coordinate in (first, second))
    ratio, shown = metres_in(second.units) / metres_in(first.units), (actual, expected)
    if isinstance(first, StoredCoordinate) and isinstance(second, StoredCoordinate):
        expected, actual = times.counted_alike(expected, first.variable, actual, second.variable)
    if ratio != 1 and not math.isnan(ratio):
        actual = actual * ratio
    if np.array_equal(expected, actual):
        return None
    cell = first.cell if isinstance(first, EvenCoordinate) else None
    is_longitude = latitude_or_longitude(first.units) == "longitude"
    if (close := _are_close(expected, actual, cell, is_longitude)).all():
        return None
    index = np.unravel_index(np.argmin(close), close.shape)
    given, wanted = (
        _as_text(np.broadcast_to(values, close.shape)[index], coordinate)
        for values, coordinate in zip(shown, (second, first), strict=True)
    )
    return f"other coordinates along {first.name}: {given}, for {wanted}"


def read_whole(source: StoredArray) -> np.ndarray:
    if 0 in source.shape:
        return np.empty(source.shape, source.dtype)
    return np.asarray(source.read(tuple(slice(0, length) for length in source.shape)))


def _are_close(
    expected: np.ndarray, actual: np.ndarray, cell: float | None, is_longitude: bool
) -> np.ndarray:
    kinds = {expected.dtype.kind, actual.dtype.kind}
    if "f" not in kinds or not kinds <= set("iuf"):
        return np.asarray(expected == actual)
    eps = max(np.finfo(side.dtype).eps for side in (expected, actual) if side.dtype.kind == "f")
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore"):
        cells = np.asarray(cell or 0.0)
        for axis in (axis for axis, n in enumerate(expected.shape) if n > 1 and cell is None):
            cells = np.fmax(cells, abs(np.gradient(expected, axis=axis)))
        rounding = abs(expected) * np.where(cells > 0, eps / 2, max(eps, RELATIVE_TOLERANCE))
        gap = (actual - expected + 180) % 360 - 180 if is_longitude else actual - expected
        close = abs(gap) <= TOLERANCE * cells + rounding
    return close | (expected == actual) | (np.isnan(expected) & np.isnan(actual))


def _coordinates(
    affine: Affine | None, stored: Sequence[StoredCoordinate], is_shared: np.ndarray
) -> list[AnyCoordinate]:
    """The affine's coordinates, and the stored ones along axes that both arrays share."""
    comparable = (coordinate for coordinate in stored if is_shared[list(coordinate.axes)].all())
    return [*(_even_coordinates(affine) if affine else ()), *comparable]


def _even_coordinates(affine: Affine) -> Iterator[EvenCoordinate]:
    steps = np.array(affine.steps)
    edges = np.linalg.norm(steps, axis=1)
    shortest = edges[edges > 0].min() if edges.any() else 0
    for name, units, start, column in zip(
        affine.directions, affine.units, affine.origin, steps.T, strict=True
    ):
        yield EvenCoordinate(name, units, start, column, max(abs(column).max(), shortest))


def _pairs(
    firsts: Sequence[AnyCoordinate], seconds: Sequence[AnyCoordinate]
) -> Iterator[tuple[AnyCoordinate, AnyCoordinate]]:
    """Pairs the coordinates that measure the same thing, or are the main ones of one axis."""
    for other in seconds:
        alike = [one for one in firsts if _quantity(one) == _quantity(other)]
        if not alike and _is_main(other):
            alike = [one for one in firsts if _is_main(one) and one.axes == other.axes]
        for one in sorted(alike, key=lambda one: one.name != other.name)[:1]:
            # Plain indices say nothing of a place in space.
            if type(one) is type(other) or not (_is_plain_index(one) or _is_plain_index(other)):
                yield one, other


def _quantity(coordinate: AnyCoordinate) -> str:
    return latitude_or_longitude(coordinate.units) or coordinate.name.lower()


def _is_main(coordinate: AnyCoordinate) -> bool:
    if isinstance(coordinate, StoredCoordinate):
        return coordinate.variable.is_coordinate
    return len(coordinate.axes) == 1


def _is_plain_index(coordinate: AnyCoordinate) -> bool:
    if not isinstance(coordinate, StoredCoordinate):
        return False
    return not coordinate.units and coordinate.variable.source.dtype.kind in "iu"


def _values(coordinate: AnyCoordinate, shape: Sequence[int], at_corners: bool) -> np.ndarray:
    """Values that broadcast to the array's shape, or to its corners."""
    if isinstance(coordinate, StoredCoordinate):
        others: Any = tuple(axis for axis in range(len(shape)) if axis not in coordinate.axes)
        order = np.argsort(coordinate.axes).tolist()
        return np.expand_dims(coordinate.values.transpose(order), others)
    values = np.full((1,) * len(shape), coordinate.start)
    for axis in coordinate.axes:
        indices = np.array([0, shape[axis] - 1]) if at_corners else np.arange(shape[axis])
        others = tuple(other for other in range(len(shape)) if other != axis)
        values = values + np.expand_dims(indices * coordinate.steps[axis], others)
    return values


def _as_text(value: Any, coordinate: AnyCoordinate) -> str:
    if isinstance(coordinate, StoredCoordinate):
        dates = times.as_dates(np.array([value]), coordinate.units, coordinate.variable.calendar)
        if dates is not None and dates[0] is not None:
            return dates[0].isoformat()
    number = f"{value:.10g}" if value.dtype == np.float64 else str(value)
    return f"{number} {coordinate.units or ''}".rstrip()


def _size_difference(sizes: Mapping[int, Spacing], others: Mapping[int, Spacing]) -> str | None:
    for axis in sorted(sizes.keys() & others.keys()):
        if not (one := sizes[axis]).fits(other := others[axis]):
            given, wanted = (f"{size.step:g} {size.unit or ''}".rstrip() for size in (other, one))
            return f"another pixel size: {given}, for {wanted}"
    return None


def _projection(contents: Contents, variable: Variable) -> dict[str, Any]:
    mappings = named_by(contents, variable, "grid_mapping")
    stated = next((mapping.placing for mapping in mappings), {})
    system = {
        key: text(stated[key]) or np.squeeze(stated[key]) for key in PROJECTION if key in stated
    }
    # The code is all that a GeoTIFF usually states.
    if match := PROJECTED_WKT.fullmatch(text(stated.get("crs_wkt")) or ""):
        system[PROJECTED_CODE] = int(match[1])
    return system


def _same_parameter(one: Any, other: Any) -> bool:
    if all(np.asarray(value).dtype.kind in "iuf" for value in (one, other)):
        # One standard parallel may be given once or twice.
        one, other = np.unique(one), np.unique(other)
        return one.shape == other.shape and np.allclose(one, other, RELATIVE_TOLERANCE, 0)
    return str(one).lower() == str(other).lower()
