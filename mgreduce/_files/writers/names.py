"""Axis names that NetCDF and Zarr accept, whatever the input called them."""

import re

from mgreduce._files.writers.layout import OutputLayout

# Both formats allow 255 bytes, and a character takes up to 4.
MAX_LENGTH = 60


def dimension_names(layout: OutputLayout) -> list[str]:
    """Each can also name a coordinate variable, which in Zarr is a folder."""
    taken = {"zarr.json", *(variable.name for variable in layout.variables)}
    names = []
    for axis in layout.axes:
        name = re.sub(r"^\W|[/\\]|\s$", "_", axis.name[:MAX_LENGTH])
        while name in taken:
            name += "_"
        taken.add(name)
        names.append(name)
    return names
