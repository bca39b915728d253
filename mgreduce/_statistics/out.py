"""The `out` argument."""

from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import handle_out

from mgreduce._backends.cuda import runtime
from mgreduce._backends.dispatch import to_gpu, to_host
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
    if not lazy and not (isinstance(out, np.ndarray) or runtime.is_device_array(out)):
        raise TypeError(f"out must be a NumPy or CuPy array, not {type(out).__name__}")
    return out


def deliver(result: Array, out: Array) -> Array:
    if repr(out.shape) != repr(result.shape):  # by repr, since unknown lengths are NaN
        raise ValueError(f"out has shape {out.shape}, and the result has shape {result.shape}")
    if isinstance(out, da.Array):
        # As in Dask, `out` becomes the result, dtype and all.
        # Dask compares the shapes again, and NaN lengths would fail that.
        out._chunks = result.chunks
        return handle_out(out, result)
    if runtime.is_device_array(out):
        gpu = runtime.gpu_of(out)
        with gpu.current():
            out[...] = to_gpu(result, gpu)
    else:
        np.copyto(out, to_host(result), casting="unsafe")
        if isinstance(out, np.ma.MaskedArray):
            out.mask = np.ma.getmask(result)
    return out
