"""The axes, coordinates and units that a result keeps from its file."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from mgreduce._files import LabelledVolume
from mgreduce._files.writers import OutputAxis, OutputLayout, OutputVariable
from mgreduce._statistics.table import selects

LOCATIONS = ("min", "max", "mean", "average")
# These have the data's units too, but a spread or a sum of dates is no date.
AMOUNTS = ("sum", "std", "rms", "ptp")


def result_layout(
    volume: LabelledVolume, reduced: Collection[int], dtypes: Mapping[str, np.dtype]
) -> OutputLayout:
    return OutputLayout(
        [_axis(volume, number) for number in range(len(volume.axes)) if number not in reduced],
        [_variable(volume, name, dtype) for name, dtype in dtypes.items()],
    )


def _axis(volume: LabelledVolume, number: int) -> OutputAxis:
    name, array = volume.axes[number] or f"axis_{number}", volume.array
    axis = OutputAxis(name, array.shape[number], array.chunks[number][0])
    coordinate = volume.coordinates[number]
    if coordinate is None or coordinate.values.dtype.kind not in "iuf":
        return axis
    values = coordinate.values.compute(scheduler="synchronous")
    return replace(axis, coordinates=values, units=coordinate.units, calendar=coordinate.calendar)


def _variable(volume: LabelledVolume, statistic: str, dtype: np.dtype) -> OutputVariable:
    if statistic == "ptp" and dtype.kind == "i":
        # The difference can pass the largest signed value. It wraps, so its bits are right.
        dtype = np.dtype(f"u{dtype.itemsize}")
    kept_by = LOCATIONS if " since " in (volume.units or "") else LOCATIONS + AMOUNTS
    if statistic.removeprefix("nan") in kept_by or selects(statistic):
        return OutputVariable(statistic, dtype, volume.units, volume.calendar)
    return OutputVariable(statistic, dtype)
