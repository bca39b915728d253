"""`sum`."""

from functools import lru_cache
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike

from mgreduce._accumulators.sum import CompensatedSum, IntegerSum, WideSum
from mgreduce._backends.dispatch import Device
from mgreduce._core import dtypes
from mgreduce._core.request import Accumulator, Output, Request, Term
from mgreduce._pipeline.arrays import as_array
from mgreduce._pipeline.run import run
from mgreduce._statistics.arguments import Axis, SplitEvery, fan_in, hashable_axis, reduced_axes
from mgreduce._statistics.formulas import ValueOf
from mgreduce._statistics.out import checked_out, deliver


def sum(
    a: Any,
    axis: Axis = None,
    dtype: DTypeLike | None = None,
    *,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    device: Device = "auto",
) -> Any:
    """Sum over the given axes: lazily for a Dask array, and at once for any other."""
    a = as_array(a)
    if isinstance(a, np.ma.MaskedArray):
        raise TypeError("a is a masked array. Fill it first, with a.filled(0).")
    if out is not None:
        out = checked_out(out, isinstance(a, da.Array))
        dtype = out.dtype if dtype is None else dtype
    wanted = None if dtype is None else np.dtype(dtype)
    request = _request(a.dtype, a.ndim, hashable_axis(axis), wanted)
    if wanted is not None:
        dtypes.warn_if_imaginary_is_lost(a.dtype, wanted, stacklevel=2)
    [result] = run(request, [a], bool(keepdims), fan_in(split_every, request.axes, a.ndim), device)
    return result if out is None else deliver(result, out)


@lru_cache(maxsize=1024)
def _request(stored: np.dtype, ndim: int, axis: Axis, wanted: np.dtype | None) -> Request:
    source = dtypes.supported(stored)
    result = (
        np.zeros(0, source).sum().dtype if wanted is None else dtypes.supported(wanted, "dtype")
    )
    accumulator: Accumulator
    if result.kind in "biu":
        accumulator = IntegerSum()
        cast = source if source.kind in "biu" and result.kind != "b" else result
    else:
        wide = dtypes.widest(result if source.kind == "c" else np.dtype(float))
        narrow = source.kind in "fc" and not dtypes.is_double(source)
        exact = narrow and not dtypes.is_double(result)
        accumulator = WideSum(wide) if exact else CompensatedSum(wide)
        cast = source if source.kind != "c" or result.kind == "c" else wide
    term = Term(accumulator, 0, cast)
    output = Output(ValueOf(), (0,), result)
    return Request("sum", ndim, reduced_axes(axis, ndim), (source,), (term,), (output,))
