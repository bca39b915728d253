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

# As a share of a cell. It forgives a grid of 1/12 degree that was written with two decimals.
TOLERANCE = 0.05
# For a single number, which has no cell to go by. Some program may have held it as a float32.
RELATIVE_TOLERANCE = 1e-6
# A projected system in well-known text, version 1 or 2, that ends with its own EPSG code.
PROJECTED_WKT = re.compile(r'PROJCR?S\[.*,(?:AUTHORITY|ID)\["EPSG","?(\d+)"?\]\]')


@dataclass(frozen=True)
class StoredCoordinate:
    """A variable that holds one coordinate of an array's cells."""

    variable: Variable
    # The array's axis for each of its own.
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
    """One direction of an `Affine`."""

    name: str
    units: str | None
    start: float
    # One for each axis of the array.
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
        found = [contents.coordinate(variable, axis) for axis in range(len(axes))]
        stored = [StoredCoordinate(one, (axis,)) for axis, one in enumerate(found) if one]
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
            one for one in stored if one.variable.source.shape == tuple(shape[n] for n in one.axes)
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
            replace(one, axes=tuple(axes[n] for n in one.axes))
            for one in self.stored
            if math.prod(one.variable.source.shape) > 1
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
        stored = tuple(one for one in self.stored if axis not in one.axes)
        shape = (*self.shape[:axis], 1, *self.shape[axis + 1 :])
        return replace(self, shape=shape, stored=stored)

    def difference(self, other: Self, are_slices: bool = False) -> str | None:
        """How `other` lies elsewhere, as in "other coordinates along x: 3 m, for 0 m".

        Axes along which only one is longer than 1 don't count. Slices of a stack may also lie
        apart in the directions in which they are flat.
        """
        for key in sorted(self.system.keys() & other.system.keys()):
            if not _same_parameter(wanted := self.system[key], given := other.system[key]):
                return f"another map grid, whose {key} is {given}, for {wanted}"
        shape = [a if a == b else 1 for a, b in zip(self.shape, other.shape, strict=True)]
        affine = other.affine
        if self.affine and affine:
            ours_placed, theirs_placed = (np.any(one.steps, 1) for one in (self.affine, affine))
            shape = np.where(ours_placed & theirs_placed, shape, 1).tolist()
            is_spread = (ours_placed | theirs_placed) & np.not_equal(shape, self.shape)
            if are_slices or is_spread.any():
                affine = affine.slid_towards(self.affine, np.greater(shape, 1))
        elif difference := _size_difference(self.sizes, other.sizes):
            return difference
        is_shared = np.equal(self.shape, other.shape)
        ours = _coordinates(self.affine, self.stored, is_shared)
        theirs = _coordinates(affine, other.stored, is_shared)
        differences = (coordinate_difference(*pair, shape) for pair in _pairs(ours, theirs))
        return next(filter(None, differences), None)


def coordinate_difference(
    ours: AnyCoordinate, theirs: AnyCoordinate, shape: Sequence[int]
) -> str | None:
    """As `Place.difference`, for one coordinate of an array of this shape."""
    if 0 in shape or (isinstance(ours, StoredCoordinate) and ours == theirs):
        return None
    # Two even grids that agree at the corners agree between them.
    at_corners = isinstance(ours, EvenCoordinate) and isinstance(theirs, EvenCoordinate)
    expected, found = (_values(one, shape, at_corners) for one in (ours, theirs))
    ratio, shown = metres_in(theirs.units) / metres_in(ours.units), (found, expected)
    if isinstance(ours, StoredCoordinate) and isinstance(theirs, StoredCoordinate):
        expected, found = times.counted_alike(expected, ours.variable, found, theirs.variable)
    if ratio != 1 and not math.isnan(ratio):
        found = found * ratio
    if np.array_equal(expected, found):
        return None
    cell = ours.cell if isinstance(ours, EvenCoordinate) else None
    is_longitude = latitude_or_longitude(ours.units) == "longitude"
    if (close := _are_close(expected, found, cell, is_longitude)).all():
        return None
    index = np.unravel_index(np.argmin(close), close.shape)
    given, wanted = (
        _as_text(np.broadcast_to(values, close.shape)[index], one)
        for values, one in zip(shown, (theirs, ours), strict=True)
    )
    return f"other coordinates along {ours.name}: {given}, for {wanted}"


def read_whole(source: StoredArray) -> np.ndarray:
    if 0 in source.shape:
        return np.empty(source.shape, source.dtype)
    return np.asarray(source.read(tuple(slice(0, length) for length in source.shape)))


def _are_close(
    expected: np.ndarray, found: np.ndarray, cell: float | None, is_longitude: bool
) -> np.ndarray:
    kinds = {expected.dtype.kind, found.dtype.kind}
    if "f" not in kinds or not kinds <= set("iuf"):
        return np.asarray(expected == found)
    eps = max(np.finfo(one.dtype).eps for one in (expected, found) if one.dtype.kind == "f")
    expected, found = expected.astype(np.float64), found.astype(np.float64)
    with np.errstate(invalid="ignore"):
        cells = np.asarray(cell or 0.0)
        for axis in (axis for axis, n in enumerate(expected.shape) if n > 1 and cell is None):
            cells = np.fmax(cells, abs(np.gradient(expected, axis=axis)))
        rounding = abs(expected) * np.where(cells > 0, eps / 2, max(eps, RELATIVE_TOLERANCE))
        gap = (found - expected + 180) % 360 - 180 if is_longitude else found - expected
        close = abs(gap) <= TOLERANCE * cells + rounding
    return close | (expected == found) | (np.isnan(expected) & np.isnan(found))


def _coordinates(
    affine: Affine | None, stored: Sequence[StoredCoordinate], is_shared: np.ndarray
) -> list[AnyCoordinate]:
    """The affine's, and the stored ones that lie only along axes that both arrays share."""
    comparable = (one for one in stored if is_shared[list(one.axes)].all())
    return [*(_even(affine) if affine else ()), *comparable]


def _even(affine: Affine) -> Iterator[EvenCoordinate]:
    steps = np.array(affine.steps)
    edges = np.linalg.norm(steps, axis=1)
    shortest = edges[edges > 0].min() if edges.any() else 0
    for name, units, start, column in zip(
        affine.directions, affine.units, affine.origin, steps.T, strict=True
    ):
        yield EvenCoordinate(name, units, start, column, max(abs(column).max(), shortest))


def _pairs(
    ours: Sequence[AnyCoordinate], theirs: Sequence[AnyCoordinate]
) -> Iterator[tuple[AnyCoordinate, AnyCoordinate]]:
    """Coordinates that measure the same: by their meaning, or as the main ones of one axis."""
    for other in theirs:
        alike = [one for one in ours if _meaning(one) == _meaning(other)]
        if not alike and _is_main(other):
            alike = [one for one in ours if _is_main(one) and one.axes == other.axes]
        for one in sorted(alike, key=lambda one: one.name != other.name)[:1]:
            # Plain indices say nothing of a place in space.
            if type(one) is type(other) or not (_is_plain_index(one) or _is_plain_index(other)):
                yield one, other


def _meaning(coordinate: AnyCoordinate) -> str:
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


def _size_difference(ours: Mapping[int, Spacing], theirs: Mapping[int, Spacing]) -> str | None:
    for axis in sorted(ours.keys() & theirs.keys()):
        if not (one := ours[axis]).fits(other := theirs[axis]):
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
    if found := PROJECTED_WKT.fullmatch(text(stated.get("crs_wkt")) or ""):
        system[PROJECTED_CODE] = int(found[1])
    return system


def _same_parameter(one: Any, other: Any) -> bool:
    if all(np.asarray(value).dtype.kind in "iuf" for value in (one, other)):
        # One standard parallel may be given once or twice.
        one, other = np.unique(one), np.unique(other)
        return one.shape == other.shape and np.allclose(one, other, RELATIVE_TOLERANCE, 0)
    return str(one).lower() == str(other).lower()
