"""Which values a picture shows as black and as white."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mgreduce._files.writers.flat import FlatArray

Limits: TypeAlias = tuple[float, float]

# A picture is nearly black if under this share of its pixels is brighter than that shade.
BRIGHT_SHARE, DARK_SHADE = 0.01, 0.1


def find_limits(planes: Sequence[FlatArray], percentiles: tuple[float, float] | None) -> Limits:
    """Two percentiles of the finite values, by default their extremes."""
    finite = (slab[np.isfinite(slab)] for plane in planes for slab in plane.slabs())
    if percentiles is None:
        ends = [float(end) for slab in finite if slab.size for end in (slab.min(), slab.max())]
        return min(ends, default=0.0), max(ends, default=0.0)
    values = np.concatenate([*finite], dtype=np.result_type(planes[0].dtype, np.float32))
    low, high = np.percentile(values, percentiles, overwrite_input=True) if values.size else (0, 0)
    return float(low), float(high)


def shades(values: np.ndarray, limits: Limits) -> np.ndarray:
    """From 0 for black to 1 for white. NaN stays."""
    # Halves, because the whole range of float64 overflows.
    low, high = limits[0] / 2, limits[1] / 2
    above = values.astype(np.float64) / 2 - low
    return (above / (high - low) if high > low else np.sign(above)).clip(0, 1)


def is_nearly_black(planes: Sequence[FlatArray], limits: Sequence[Limits]) -> bool:
    bright = known = 0
    for plane, own in zip(planes, limits, strict=True):
        for slab in plane.slabs():
            bright += int(np.count_nonzero(shades(slab, own) > DARK_SHADE))
            known += int(np.count_nonzero(~np.isnan(slab)))
    # A constant has no contrast to bring out.
    return 0 < bright <= BRIGHT_SHARE * known
