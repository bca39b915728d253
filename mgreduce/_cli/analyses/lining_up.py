"""Weights and labels, lined up with the data and selected like it."""

from collections.abc import Sequence

import dask.array as da
import numpy as np

from mgreduce._cli.errors import CommandError
from mgreduce._cli.region import Region
from mgreduce._files import LabelledVolume


def matching_axes(
    region: Region, other: LabelledVolume, role: str, preferred: Sequence[int] = ()
) -> list[int]:
    """For each axis of `other`, the data's axis: by name, or else a preferred or a last one.

    Raises `CommandError` unless the two fit in shape and lie in the same place.
    """
    volume = region.volume
    shape, lengths, names = volume.array.shape, other.array.shape, other.axes
    if names == (None,) and (name := other.name.rpartition("/")[2]) in volume.axes:
        names = (name,)
    if by_name := all(name and volume.axes.count(name) == 1 for name in names):
        data_axes = [volume.axes.index(name) for name in names]
    elif is_preferred := tuple(shape[at] for at in preferred) == lengths:
        data_axes = list(preferred)
    else:
        data_axes = list(range(len(shape)))[max(len(shape) - len(names), 0) :]
    subject = f"{region.title}: the {role} {_outline(other)}"
    if len(set(data_axes)) < len(names) or any(
        length not in (1, shape[at]) or _contradicts(name, at, volume)
        for at, length, name in zip(data_axes, lengths, names, strict=True)
    ):
        raise CommandError(f"{subject} don't line up with {_outline(volume)}")
    is_guess = not (by_name or is_preferred)
    if is_guess and len(lengths) == 1 and lengths[0] > 1 and shape.count(lengths[0]) > 1:
        advice = ", or name only it in --axis" if preferred else ""
        raise CommandError(
            f"{subject} fit several axes of {_outline(volume)}: give them the name of their axis "
            f"or a length of 1 along each other axis{advice}"
        )
    if difference := volume.place.difference(other.place.along(data_axes, len(shape))):
        raise CommandError(f"{subject} have {difference}: resample them onto the data's grid")
    return data_axes


def lined_up(region: Region, values: da.Array, data_axes: Sequence[int]) -> da.Array:
    """Cuts and transposes values that lie along `data_axes`, so they broadcast to the region."""
    index = [
        region.index[at] if length > 1 else slice(None) if at in region.numbers else 0
        for at, length in zip(data_axes, values.shape, strict=True)
    ]
    left = [at for at in data_axes if at in region.numbers]
    widened = tuple(slice(None) if at in left else None for at in region.numbers)
    return values[tuple(index)].transpose(np.argsort(left).tolist())[widened]


def _contradicts(name: str | None, at: int, volume: LabelledVolume) -> bool:
    if name is None or name == volume.axes[at]:
        return False
    return volume.axes[at] is not None or name in volume.axes


def _outline(volume: LabelledVolume) -> str:
    axes = zip(volume.axes, volume.array.shape, strict=True)
    lengths = ", ".join(f"{name}: {length}" if name else str(length) for name, length in axes)
    return f"'{volume.name}' ({lengths})"
