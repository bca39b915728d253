"""`--weights`: another variable of the file, or its cosine."""

import argparse
import re
from pathlib import Path

import dask.array as da
import numpy as np

from mgreduce._cli.analyses.lining_up import lined_up, matching_axes
from mgreduce._cli.errors import CommandError, opening_file
from mgreduce._cli.region import Region
from mgreduce._files.errors import UnknownVariableError


def open_weights(
    arguments: argparse.Namespace, region: Region
) -> tuple[da.Array | None, frozenset[Path]]:
    """Weights that broadcast to the region, and the files that they come from."""
    if (text := arguments.weights) is None:
        return None, frozenset()
    cosine = re.fullmatch(r"cos\((.+)\)", text)
    name = cosine[1] if cosine else text
    try:
        with opening_file():
            weights = region.volume.sibling(name)
    except UnknownVariableError as error:
        raise CommandError(
            f"{region.title} has no variable '{name}': set --weights to NAME or 'cos(NAME)', "
            f"with one of {error.choices}"
        ) from error
    if (dtype := weights.array.dtype).kind not in "biuf":
        raise CommandError(f"{region.title}: the weights '{name}' are {dtype}, not real numbers")
    values = lined_up(region, weights.array, matching_axes(region, weights, "weights"))
    if cosine:
        angles = values.astype(np.float64)
        in_radians = (weights.units or "").lower().startswith("rad")
        # A pole in float32 radians lies just past π/2, and weights cannot be negative.
        values = da.cos(angles if in_radians else da.radians(angles))
        values = da.where(abs(values) < np.finfo(np.float32).eps, 0, values)
    return values, weights.files
