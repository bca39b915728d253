"""The named arrays that NetCDF and Zarr both hold, as the CF conventions and xarray have them."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from mgreduce._files.writers.layout import INPUT_INDEX, Attributes, OutputAxis, OutputLayout

# Both formats allow a name of 255 bytes, and a character takes up to 4.
MAX_LENGTH = 60


class NamedArray(NamedTuple):
    name: str
    dtype: np.dtype
    # The keys are the dimensions' names.
    axes: dict[str, OutputAxis]
    attributes: Attributes
    # None for a result, whose values come later.
    values: np.ndarray | None = None
    box_shape: tuple[int, ...] = ()


def named_arrays(layouts: Sequence[OutputLayout]) -> Iterator[NamedArray]:
    """Coordinates and results. Variables share a dimension where their axes agree."""
    taken = {"zarr.json", *(variable.name for layout in layouts for variable in layout.variables)}
    known: dict[str, OutputAxis] = {}
    for layout in layouts:
        axes: dict[str, OutputAxis] = {}
        other_coordinates: list[str] = []
        for number, axis in enumerate([*layout.axes, *layout.fixed]):
            # In Zarr the name is a folder's too.
            name = re.sub(r"^\W|[/\\]|\s$", "_", axis.name[:MAX_LENGTH])
            while name in taken or name in axes or not known.get(name, axis).matches(axis):
                name += "_"
            is_kept = number < len(layout.axes)
            coordinates = list(_coordinates(name, axis, is_kept))
            if name not in known:
                known[name] = axis
                yield from coordinates
            if is_kept:
                axes[name] = axis
            other_coordinates += [array.name for array in coordinates if array.name not in axes]
        listed = {"coordinates": " ".join(other_coordinates)} if other_coordinates else {}
        for variable in layout.variables:
            attributes = {**variable.attributes, **listed}
            yield NamedArray(
                variable.name, variable.dtype, axes, attributes, box_shape=variable.box_shape
            )


def _coordinates(name: str, axis: OutputAxis, is_kept: bool) -> Iterator[NamedArray]:
    if axis.coordinates is None and is_kept and axis.indices == range(axis.length):
        return
    attributes = {"long_name": INPUT_INDEX} if axis.coordinates is None else axis.attributes
    axes, values = ({name: axis}, axis.labels()) if is_kept else ({}, axis.labels().reshape(()))
    yield NamedArray(name, values.dtype, axes, attributes, values)
    for side, bound in axis.bounds.items():
        yield NamedArray(f"{name}_{side}", bound.dtype, axes, attributes, bound)
