"""Statistics along an axis with a result for each element: running, rolling, and of runs."""

from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from mgreduce._api.array_keywords import as_where, false_where_masked
from mgreduce._api.axes import hashable_axis
from mgreduce._api.by_name import checked_batches
from mgreduce._api.out import checked_out, deliver
from mgreduce._api.scalar_keywords import Options, as_count, as_dtype, options_of
from mgreduce._api.signatures import with_signature_of
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare, values_of
from mgreduce._api.table import RUN_LENGTH, look_up, selects
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import (
    as_array,
    is_lazy,
    is_masked,
    known_shape,
    masked_module,
)
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.request import Array, Scan


def cumsum(
    a: Any,
    axis: int | None = None,
    dtype: DTypeLike | None = None,
    out: Any = None,
    *,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The running total along an axis, or without one, of the flattened array.

    The total is kept in a wider type, and each result is rounded from it once. A value that is
    masked, or that `where` leaves out, doesn't count. The result keeps the data's mask.

    >>> mgreduce.cumsum(np.array([[1, 2], [3, 4]]), axis=1)
    array([[1, 3],
           [3, 7]])
    """
    return _cumulative_total("cumsum", **locals())


@with_signature_of(cumsum)
def nancumsum(arguments: dict[str, Any]) -> Any:
    """The running total, skipping NaN.

    >>> mgreduce.nancumsum(np.array([np.nan, 1, np.nan, 2]))
    array([0., 1., 1., 3.])
    """
    return _cumulative_total("nancumsum", **arguments)


@with_signature_of(cumsum)
def cumprod(arguments: dict[str, Any]) -> Any:
    """The running product along an axis, or without one, of the flattened array.

    >>> mgreduce.cumprod(np.array([2, 3, 4]))
    array([ 2,  6, 24])
    """
    return _cumulative_total("cumprod", **arguments)


@with_signature_of(cumsum)
def nancumprod(arguments: dict[str, Any]) -> Any:
    """The running product, skipping NaN.

    >>> mgreduce.nancumprod(np.array([2, np.nan, 4]))
    array([2., 2., 8.])
    """
    return _cumulative_total("nancumprod", **arguments)


def cumulative(
    a: Any,
    name: str,
    axis: int = -1,
    *,
    min_count: int | None = None,
    dtype: DTypeLike | None = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 0,
    correction: float | None = None,
    fill_value: int | None = None,
    bias: bool = True,
    fisher: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """For each element, a statistic of all values so far along an axis.

    `name` and the keywords are those of `stats`, without medians and percentiles. Until a first
    value counts, the result is that of an empty group in `stats_by`. With `min_count`, it is NaN
    where fewer values count, and so integer results become float64.

    >>> mgreduce.cumulative(np.array([1.0, 5, 3]), "mean")
    array([1., 3., 3.])
    """
    return _by_name(behind=None, ahead=0, **locals())


def rolling(
    a: Any,
    window: int,
    name: str = "mean",
    axis: int = -1,
    *,
    center: bool = False,
    min_count: int | None = None,
    dtype: DTypeLike | None = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 0,
    correction: float | None = None,
    fill_value: int | None = None,
    bias: bool = True,
    fisher: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """For each element, a statistic of the `window` values that end there.

    With `center`, the window lies around its element, and an even one has one more value before it
    than after, as in xarray. A window may be longer than a chunk or than the axis, but the chunks'
    sizes must be known.

    `name` and the keywords are those of `stats`, without medians and percentiles. `argmin` and
    `argmax` give the index along the axis. "mean" gives NaN for a window that holds a NaN, and
    "nanmean" skips it and doesn't count it. The result is also NaN where fewer than `min_count`
    values count, by default `window`. So integer and boolean results become float64, after any
    wrapping that NumPy's would have.

    >>> mgreduce.rolling(np.array([1, 2, 4, 8]), 2, "sum")
    array([nan,  3.,  6., 12.])
    >>> mgreduce.rolling(np.array([1, 2, 4, 8]), 3, "max", center=True, min_count=1)
    array([2., 4., 8., 8.])
    """
    arguments = dict(locals())
    del arguments["window"], arguments["center"]
    window = as_window_length("window", window)
    if min_count is None:
        arguments["min_count"] = window
    elif as_count("min_count", min_count) > window:
        raise ValueError(f"min_count is {min_count}, and a window holds only {window} values")
    ahead = (window - 1) // 2 if center else 0
    return _by_name(behind=window - 1 - ahead, ahead=ahead, **arguments)


def as_window_length(name: str, value: Any) -> int:
    if isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return as_count(name, value, least=1)


@taking_dask_array
def run_lengths(a: Any, axis: int = -1, *, where: Any = True, device: Device = "auto") -> Any:
    """How many values in a row have been true along an axis, up to and including each.

    A value that is masked, or that `where` leaves out, ends a run. The longest spell is the
    maximum of the result.

    >>> mgreduce.run_lengths(np.array([0, 0, 0, 4, 0, 0]) < 1)
    array([1, 2, 3, 0, 1, 2])
    """
    further, name = further_operands(where, beside=a), RUN_LENGTH.name
    return _scanned(name, name, as_array(a), Scan(axis), Options(), further, device)


@taking_dask_array
def _cumulative_total(
    label: str, a: Any, axis: Any, out: Any, where: Any, device: Device, **scalars: Any
) -> Array:
    further, options = further_operands(where, beside=a), options_of(**scalars)
    a, name = as_array(a), label.replace("cum", "")
    _require_known_sizes(label, a)
    if out is not None:
        out = checked_out(out, is_lazy([a, *further.values()]))
        if not isinstance(out, da.Array):
            options = options._replace(out=as_dtype(out.dtype))
    if a.ndim != 1 and (axis is None or not a.ndim):
        if further:
            # Broadcasting would drop a mask.
            flags = false_where_masked(as_where(further["where"], known_shape(a)))
            further = {"where": flattened(np.broadcast_to(flags, a.shape))}
        a = flattened(a)
    result = _scanned(label, name, a, Scan(0 if axis is None else axis), options, further, device)
    if is_masked(a):  # NumPy masks the result wherever the data is masked
        ma = masked_module(result)
        result = ma.masked_array(ma.getdata(result), ma.getmaskarray(a).copy())
    return result if out is None else deliver(result, out)


def flattened(a: Any) -> Array:
    a = values_of(a)
    return np.ravel(_without_empty_chunks(a) if isinstance(a, da.Array) else a)


def _without_empty_chunks(a: da.Array) -> da.Array:
    """Dask's reshape fails on empty chunks, unless there is only one."""
    if not a.size:
        return a.blocks[(0,) * a.ndim]
    for axis, lengths in enumerate(a.chunks):
        if 0 in lengths:
            a = a.blocks[(*[slice(None)] * axis, np.flatnonzero(lengths).tolist())]
    return a


def _require_known_sizes(label: str, a: Array) -> None:
    if None in known_shape(a):
        raise ValueError(f"{label} needs to know the chunks' sizes. Call compute_chunk_sizes().")


@taking_dask_array
def _by_name(
    a: Any,
    name: str,
    axis: int,
    behind: int | None,
    ahead: int,
    min_count: int | None,
    where: Any,
    weights: Any,
    device: Device,
    **scalars: Any,
) -> Array:
    if selects(name):
        raise ValueError(
            "A rolling or cumulative statistic is updated value by value, as a mean or a maximum "
            f"can be. {name} can't be: it needs all the values at once."
        )
    name, options = look_up(name).name, options_of(**scalars)
    checked_batches((name,), options, weights is not None)
    if min_count is not None:
        options = options._replace(least=as_count("min_count", min_count))
    further, scan = further_operands(where, weights, beside=a), Scan(axis, behind, ahead)
    label = f"{'cumulative' if behind is None else 'rolling'}_{name}"
    return _scanned(label, name, as_array(a), scan, options, further, device)


def _scanned(
    label: str,
    name: str,
    a: Array,
    scan: Scan,
    options: Options,
    further: dict[str, Any],
    device: Device,
) -> Array:
    if not isinstance(axis := hashable_axis(scan.axis), int):
        raise TypeError(f"axis must be one integer, not {scan.axis!r}")
    axis = normalize_axis_index(axis, a.ndim)
    _require_known_sizes(label, a)
    # A window gains nothing from reaching further than the axis is long.
    most = max(a.shape[axis] - 1, 0)
    behind = None if scan.behind is None else min(scan.behind, most)
    scan = Scan(axis, behind, min(scan.ahead, most))
    options = options._replace(empty=())  # As for a group, having no values is no error.
    request, arrays = prepare(label, (name,), FIRST_INPUT, [a], axis, options, further, scan=scan)
    return execute(request, arrays, False, None, device)[0]
