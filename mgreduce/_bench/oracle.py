"""Checks a sum against pairwise additions in float64 or int64, on the array's own device."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from mgreduce._bench.arrays import FLOAT_AMPLITUDE

Axes = tuple[int, ...] | None

FOUR_STATISTICS = ("min", "max", "mean", "std")

# The promised accuracy of float64 accumulation, as a share of the sum of magnitudes.
ACCUMULATION_ERROR = 1e-14


class WrongValueError(Exception):
    """A result disagrees with the oracle."""


def check_sum(result: Any, array: Any, axes: Axes, xp: ModuleType) -> None:
    """Raise `WrongValueError` unless `result` is the sum of `array`, made by `build_array`."""
    reduced = reduced_axes(array, axes)
    dtype = np.zeros(0, array.dtype).sum().dtype
    check_form(result, array, axes, dtype)

    expected = _widen(array)
    lengths = list(array.shape)
    for axis in reduced:
        around = expected.reshape(math.prod(lengths[:axis]), lengths[axis], -1)
        expected = fold_pairwise(around, xp.add)
        lengths[axis] = 1

    if dtype.kind in "iu":
        check_values(result, expected, xp)
        return
    precision = np.finfo(dtype)
    magnitudes = FLOAT_AMPLITUDE * math.prod(array.shape[axis] for axis in reduced)
    slack = ACCUMULATION_ERROR * magnitudes + float(precision.smallest_subnormal)
    check_values(result, expected, xp, float(precision.eps), slack)


def reduced_axes(array: Any, axes: Axes) -> Sequence[int]:
    return range(array.ndim) if axes is None else axes


def check_form(result: Any, array: Any, axes: Axes, dtype: np.dtype) -> None:
    reduced = reduced_axes(array, axes)
    shape = tuple(length for axis, length in enumerate(array.shape) if axis not in reduced)
    if (result.shape, result.dtype) != (shape, dtype):
        raise WrongValueError(f"got {result.dtype} {result.shape}, expected {dtype} {shape}")


def check_values(
    result: Any, expected: Any, xp: ModuleType, relative: float = 0.0, absolute: float = 0.0
) -> None:
    """`expected` is flat and wide. With no tolerance, the values must be equal."""
    actual = _widen(xp.asarray(result))
    if relative or absolute:
        close = abs(actual - expected) <= abs(expected) * relative + absolute
    else:
        close = actual == expected
    close = close if xp is np else close.get()
    if not close.all():
        first = int(close.argmin())
        raise WrongValueError(
            f"{close.size - np.count_nonzero(close)} of {close.size} values are wrong; "
            f"number {first} is {actual[first].item()!r}, expected {expected[first].item()!r}"
        )


def _widen(array: Any) -> Any:
    """A flat copy in C order, with each complex number as two floats."""
    if array.dtype.kind == "c":
        return array.astype(np.complex128, order="C").reshape(-1).view(np.float64)
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64, order="C").reshape(-1)


def fold_pairwise(values: Any, combine: Callable[..., Any]) -> Any:
    """Reduce with a ufunc over the middle of three axes.

    The libraries' own sums add long runs in order, which is less accurate than the value under
    test, and CuPy's take seconds to compile for each dtype.
    """
    while (length := values.shape[1]) > 1:
        half = length // 2
        folded = combine(values[:, :half], values[:, half : 2 * half])
        if length % 2:
            first = folded[:, :1]
            combine(first, values[:, -1:], out=first)
        values = folded
    return values.reshape(-1)
