"""Checks the arguments that every statistic shares."""

import operator
from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, SupportsIndex

from numpy.lib.array_utils import normalize_axis_tuple

Axis = SupportsIndex | Sequence[SupportsIndex] | None  # as callers give it
PlainAxis = int | tuple[int, ...] | None
SplitEvery = int | Mapping[int, int] | None


def hashable_axis(axis: Any) -> PlainAxis:
    """Turns `axis` into plain ints, so that equal calls find the same entry in a cache."""
    if axis is None or type(axis) is int:
        return axis
    if isinstance(axis, tuple | list):
        return tuple([_axis_number(number) for number in axis])
    return _axis_number(axis)


def _axis_number(number: Any) -> int:
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {number!r}")
    return operator.index(number)


def reduced_axes(axis: PlainAxis, ndim: int) -> tuple[int, ...]:
    # NumPy lets a scalar be reduced over axis 0 or -1.
    if axis is None or (ndim == 0 and axis in (0, -1)):
        return tuple(range(ndim))
    return tuple(sorted(normalize_axis_tuple(axis, ndim)))


def fan_in(split_every: SplitEvery, axes: tuple[int, ...], ndim: int) -> int | None:
    """How many partials a task merges. A dict gives a factor for each reduced axis, as in Dask."""
    if split_every is None:
        return None
    if not isinstance(split_every, Mapping):
        return _at_least_two(split_every)
    numbers = normalize_axis_tuple(tuple(split_every), ndim, "split_every")
    factors = dict(zip(numbers, map(_at_least_two, split_every.values()), strict=True))
    return max(prod(factors.get(axis, 2) for axis in axes), 2)


def _at_least_two(value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"split_every must be an integer or a dict of integers, not {value!r}")
    if value < 2:
        raise ValueError(
            f"split_every is how many partials a task merges, so it must be at least 2, not {value}"
        )
    return operator.index(value)
