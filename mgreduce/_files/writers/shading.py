"""Which values a picture shows as black and as white."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from mgreduce._files.writers.flat import FlatArray

Limits: TypeAlias = tuple[float, float]

# A picture is nearly of one shade if all but this share of its pixels lie in a tenth of the scale.
STRAY_SHARE = 0.01
LEVELS = 100


def find_limits(planes: Sequence[FlatArray], percentiles: tuple[float, float] | None) -> Limits:
    """Two percentiles of the finite values, by default their extremes."""
    finite = (slab[np.isfinite(slab)] for plane in planes for slab in plane.slabs())
    if percentiles is None:
        ends = [float(end) for slab in finite if slab.size for end in (slab.min(), slab.max())]
        return min(ends, default=0.0), max(ends, default=0.0)
    values = np.concatenate([*finite], dtype=np.result_type(planes[0].dtype, np.float32))
    low, high = np.percentile(values, percentiles, overwrite_input=True) if values.size else (0, 0)
    # If a few spots lie on a flat background, the scale reaches to the faintest spot.
    if low == high and (above := values[values > low]).size:
        high = above.min()
    elif low == high and (below := values[values < low]).size:
        low = below.max()
    return float(low), float(high)


def shades(values: np.ndarray, limits: Limits) -> np.ndarray:
    """The values on a scale from 0 for black to 1 for white. NaN stays NaN."""
    # All is halved, because the whole range of float64 overflows.
    low, high = limits[0] / 2, limits[1] / 2
    above = values.astype(np.float64) / 2 - low
    return (above / (high - low) if high > low else np.sign(above)).clip(0, 1)


def prevailing_shade(planes: Sequence[FlatArray], limits: Limits) -> str | None:
    """Black, white or grey, if a few extreme values leave nearly all the pixels so."""
    counts = np.zeros(LEVELS + 1, np.int64)
    for plane in planes:
        for slab in plane.slabs():
            levels = shades(slab[~np.isnan(slab)], limits) * LEVELS
            counts += np.bincount(np.ceil(levels).astype(np.intp), minlength=LEVELS + 1)
    strays = counts.sum() - np.convolve(counts, np.ones(LEVELS // 10 + 1, np.int64), "valid")
    # A constant has no contrast to bring out.
    is_flat = (strays <= STRAY_SHARE * counts.sum()) & strays.all()
    return "black" if is_flat[0] else "white" if is_flat[-1] else "grey" if is_flat.any() else None
