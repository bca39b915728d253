"""The `out` argument."""

from typing import Any

import dask.array as da
import numpy as np

from mgreduce._backends import moving
from mgreduce._compat.graphs import become
from mgreduce._core.request import Array


def checked_out(out: Any, lazy: bool) -> Array:
    """Refuses an `out` that can't take the result, before any work is done."""
    if isinstance(out, tuple) and len(out) == 1:
        [out] = out
    if lazy and not isinstance(out, da.Array):
        raise TypeError(
            f"out must be a Dask array when the input is one, not {type(out).__name__}. "
            "To fill another array, assign the computed result to it."
        )
    if not lazy and not (isinstance(out, np.ndarray) or moving.is_on_gpu(out)):
        raise TypeError(f"out must be a NumPy or CuPy array, not {type(out).__name__}")
    return out


def deliver(result: Array, out: Array) -> Array:
    if repr(out.shape) != repr(result.shape):  # by repr, since unknown lengths are NaN
        raise ValueError(f"out has shape {out.shape}, and the result has shape {result.shape}")
    if isinstance(out, da.Array):
        return become(out, result)
    moving.assign(out, result)
    if isinstance(out, np.ma.MaskedArray):
        out.mask = np.ma.getmask(result)
    return out
