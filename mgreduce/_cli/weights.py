"""`--weights`: another variable of the file, or its cosine, lined up with the data."""

import re
import warnings
from pathlib import Path

import dask.array as da
import numpy as np

from mgreduce._cli.errors import CommandError
from mgreduce._files import LabelledVolume, open_labelled
from mgreduce._files.errors import UnknownVariableError


def open_weights(
    path: Path, text: str | None, volume: LabelledVolume, valid_range: bool
) -> tuple[da.Array | None, frozenset[Path]]:
    """Weights that broadcast to the volume, and the files that they come from."""
    if text is None:
        return None, frozenset()
    cosine = re.fullmatch(r"cos\((.+)\)", text)
    name = cosine[1] if cosine else text
    try:
        weights = open_labelled(path, var=name, valid_range=valid_range)
    except UnknownVariableError as error:
        raise CommandError(
            f"{path} has no variable '{name}': set --weights to NAME or 'cos(NAME)', "
            f"with one of {error.choices}"
        ) from error
    values = weights.array
    if values.dtype.kind not in "biuf":
        raise CommandError(f"{path}: the weights '{name}' are {values.dtype}, not real numbers")
    if cosine:
        angles = values.astype(np.float64)
        in_radians = (weights.units or "").lower().startswith("rad")
        # A pole in float32 radians lies just past π/2, and weights cannot be negative.
        values = da.cos(angles if in_radians else da.radians(angles))
        values = da.where(abs(values) < np.finfo(np.float32).eps, 0, values)
    places = _places(path, weights, volume)
    index = tuple(slice(None) if axis in places else None for axis in range(len(volume.axes)))
    return values.transpose(np.argsort(places).tolist())[index], weights.files


def _places(path: Path, weights: LabelledVolume, volume: LabelledVolume) -> list[int]:
    """The volume's axis for each of the weights': by name, or else the last ones, as in NumPy."""
    shape, lengths, names = volume.array.shape, weights.array.shape, weights.axes
    if names == (None,) and (own := weights.name.rpartition("/")[2]) in volume.axes:
        names = (own,)
    by_name = all(name and volume.axes.count(name) == 1 for name in names)
    if by_name:
        places = [volume.axes.index(name) for name in names]
    else:
        places = list(range(len(shape)))[max(len(shape) - len(names), 0) :]
    if len(set(places)) < len(names) or any(
        length not in (1, shape[at]) or _contradicts(name, at, volume)
        for at, length, name in zip(places, lengths, names, strict=True)
    ):
        raise CommandError(
            f"{path}: the weights {_outline(weights)} don't line up with {_outline(volume)}"
        )
    if not by_name and len(lengths) == 1 and lengths[0] > 1 and shape.count(lengths[0]) > 1:
        warnings.warn(
            f"{path}: the weights {_outline(weights)} fit several axes of {_outline(volume)}, "
            "and go along the last",
            stacklevel=1,
        )
    return places


def _contradicts(name: str | None, at: int, volume: LabelledVolume) -> bool:
    if name is None or name == volume.axes[at]:
        return False
    return volume.axes[at] is not None or name in volume.axes


def _outline(volume: LabelledVolume) -> str:
    axes = zip(volume.axes, volume.array.shape, strict=True)
    lengths = ", ".join(f"{name}: {length}" if name else str(length) for name, length in axes)
    return f"'{volume.name}' ({lengths})"
