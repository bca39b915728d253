"""A volume with the names, coordinates and units that label a result."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from pathlib import Path
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.formats import read_contents
from mgreduce._files.source import to_dask_array
from mgreduce._files.spacing import Spacing
from mgreduce._files.volume import choose_variable


@dataclass(frozen=True)
class Coordinate:
    # Lazy and 1-D. Times stay numbers, which `units` and `calendar` explain.
    values: da.Array
    units: str | None
    calendar: str | None
    long_name: str | None = None
    standard_name: str | None = None


@dataclass(frozen=True)
class LabelledVolume:
    """All of its text is safe to print. Each tuple has one entry an axis."""

    name: str
    array: da.Array
    units: str | None
    calendar: str | None
    axes: tuple[str | None, ...]
    coordinates: tuple[Coordinate | None, ...]
    # The path that was opened, and the other files that the values come from.
    files: frozenset[Path]
    long_name: str | None
    standard_name: str | None
    cell_methods: str | None
    spacings: tuple[Spacing | None, ...]
    contents: Contents = field(repr=False)

    def sibling(
        self, var: str | None, *, chunks: Any = "auto", valid_range: bool = False
    ) -> "LabelledVolume":
        """Another variable of the same input, without reading any header again."""
        return _labelled(self.contents, var, chunks, valid_range)


def open_labelled(
    path: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    *,
    var: str | None = None,
    chunks: Any = "auto",
    shape: tuple[int, ...] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    valid_range: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> LabelledVolume:
    """`open_volume`, with labels."""
    (name,) = [path] if isinstance(path, str | os.PathLike) else path
    return _labelled(read_contents(name, shape, dtype, offset), var, chunks, valid_range)


def _labelled(
    contents: Contents, var: str | None, chunks: Any, valid_range: bool
) -> LabelledVolume:
    variable = choose_variable(contents, var, valid_range)
    array = to_dask_array(variable.source, chunks, contents.path, variable.stored_chunks)
    coordinates = tuple(_coordinate(contents, variable, axis) for axis in range(array.ndim))
    files = frozenset({contents.path, *_files_behind(variable.source)})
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
        contents=contents,
    )


def _files_behind(part: object) -> Iterator[Path]:
    """Sources are records, which hold their paths directly, in stamps or in other sources."""
    if isinstance(part, dict):
        yield from _files_behind(tuple(part.values()))
    elif isinstance(part, Path):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from _files_behind(inner)


def _coordinate(contents: Contents, variable: Variable, axis: int) -> Coordinate | None:
    """The 1-D variable named after the axis, in the variable's group or the nearest above."""
    by_name = {v.name: v for v in contents.variables if v.is_coordinate}
    groups = variable.name.split("/")[:-1]
    for depth in range(len(groups), -1, -1):
        found = by_name.get("/".join([*groups[:depth], variable.axes[axis] or ""]))
        if found and found.source.shape == (variable.source.shape[axis],):
            values = to_dask_array(found.source, "auto", contents.path, found.stored_chunks)
            return Coordinate(
                values, found.units, found.calendar, found.long_name, found.standard_name
            )
    return None
