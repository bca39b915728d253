"""dask.array's running totals, as `accelerate` takes them over. xarray's come down to these."""

from functools import partial
from numbers import Integral
from typing import Any

import dask.array as da
from dask.array import reductions
from dask.array.core import handle_out

from mgreduce._accelerate.reductions import axes_of, require_same_meaning
from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._api import scans
from mgreduce._frontends.dask import in_chunks

NAMES = ("cumsum", "cumprod", "nancumsum", "nancumprod")


def takeovers() -> list[Takeover]:
    return [Takeover(reductions, name, name, partial(_running, name)) for name in NAMES]


def _running(name: str, x: Any, axis: Any, dtype: Any, out: Any, method: Any) -> da.Array:
    require_plain(x)
    if not (x.ndim and (axis is None or isinstance(axis, Integral))):
        raise Declined("the array is a scalar, or axis is not a single integer")
    axes_of(axis, x.ndim)
    # Dask's two methods differ only in the shape of the graph, so mgreduce serves both.
    if method not in ("sequential", "blelloch"):
        raise Declined("its method is unknown")
    require_same_meaning(name, x.dtype, dtype)
    # The chunks in which Dask flattens an array depend on its version.
    model = getattr(reductions, name)(x, None, method=method) if axis is None else x
    return handle_out(out, in_chunks(getattr(scans, name)(x, axis, dtype), model.chunks))
