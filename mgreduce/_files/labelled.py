"""A volume with the names, coordinates and units that label a result."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._core.stored import Decoder
from mgreduce._files.affine import Affine
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.formats.cf_naming import latitude_or_longitude, named_by
from mgreduce._files.formats.tiff.geotiff import is_on_map
from mgreduce._files.names import Names
from mgreduce._files.places import Place
from mgreduce._files.source import files_behind, to_dask_array
from mgreduce._files.spacing import Spacing
from mgreduce._files.volume import choose_variable, read_contents


@dataclass(frozen=True)
class Coordinate:
    # Lazy. Times stay numbers, which `units` and `calendar` explain.
    values: da.Array
    units: str | None
    calendar: str | None
    long_name: str | None = None
    standard_name: str | None = None
    # Which way a vertical one grows: "up" or "down", in either case.
    positive: str | None = None
    # The name of the variable that holds the two ends of each cell.
    bounds: str | None = None


@dataclass(frozen=True)
class LabelledVolume:
    """An array with its labels. Its text is safe to print, and each tuple has an entry per axis."""

    name: str
    array: da.Array
    units: str | None
    calendar: str | None
    axes: tuple[str | None, ...]
    coordinates: tuple[Coordinate | None, ...]
    # The local paths that were opened, and the other files that the values come from.
    files: frozenset[Path]
    long_name: str | None
    standard_name: str | None
    cell_methods: str | None
    spacings: tuple[Spacing | None, ...]
    place: Place = field(repr=False)
    contents: Contents = field(repr=False)

    def sibling(self, var: str | None, *, decode: Decoder = "cpu") -> "LabelledVolume":
        """Another variable of the same input, without reading any header again."""
        return _labelled(self.contents, var, "auto", decode)

    def as_coordinate(self) -> Coordinate:
        """The variable itself, as the coordinate of others."""
        return _as_coordinate(self.contents, self.contents.named[self.name])


def open_labelled(
    path: Names,
    *,
    var: str | None = None,
    chunks: Any = "auto",
    decode: Decoder = "cpu",
    **options: Any,
) -> LabelledVolume:
    """As `open_volume`, with the same keywords, but the array comes with its labels."""
    return _labelled(read_contents(path, var=var, **options), var, chunks, decode)


def _labelled(contents: Contents, var: str | None, chunks: Any, decode: Decoder) -> LabelledVolume:
    variable = choose_variable(contents, var)
    array = to_dask_array(variable.source, chunks, contents.path, variable.stored_chunks, decode)
    coordinates = tuple(_coordinate(contents, variable, axis) for axis in range(array.ndim))
    files = contents.joined.union(files_behind((contents.path, variable.source)))
    return LabelledVolume(
        name=variable.name,
        array=array,
        units=variable.units,
        calendar=variable.calendar,
        axes=variable.axes,
        coordinates=coordinates,
        files=files,
        long_name=variable.long_name,
        standard_name=variable.standard_name,
        cell_methods=variable.cell_methods,
        spacings=variable.spacings or (None,) * array.ndim,
        place=Place.of(contents, variable),
        contents=contents,
    )


def _coordinate(contents: Contents, variable: Variable, axis: int) -> Coordinate | None:
    if coordinate := contents.coordinate(variable, axis):
        return _as_coordinate(contents, coordinate)
    if variable.affine and is_on_map(variable.affine):
        return _on_map(variable.affine, axis, variable.source.shape[axis])
    return None


def _as_coordinate(contents: Contents, variable: Variable) -> Coordinate:
    values = to_dask_array(variable.source, "auto", contents.path, variable.stored_chunks)
    texts = (
        variable.units,
        variable.calendar,
        variable.long_name,
        variable.standard_name,
        variable.positive,
    )
    bounds = next((ends.name for ends in named_by(contents, variable, "bounds")), None)
    return Coordinate(values, *texts, bounds)


def _on_map(affine: Affine, axis: int, length: int) -> Coordinate | None:
    """The pixels' centres along an axis, or None if the map is rotated against the axes."""
    steps = np.array(affine.steps)
    directions = np.flatnonzero(steps[axis])
    if len(directions) != 1 or np.count_nonzero(steps[:, directions]) != 1:
        return None
    (at,) = directions
    centres = affine.origin[at] + steps[axis, at] * np.arange(length)
    units = affine.units[at]
    name = latitude_or_longitude(units) or f"projection_{affine.directions[at]}_coordinate"
    return Coordinate(da.from_array(centres), units, None, standard_name=name)
