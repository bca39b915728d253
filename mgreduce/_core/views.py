"""Slices, transposes and broadcasts, as one map from a result's indices to an array's."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.request import Array, Shape


class Along(NamedTuple):
    """One axis of the array. Its index is `start + step * i`, for the result's i on `axis`."""

    axis: int | None  # None if the index is always `start`
    start: int = 0
    step: int = 1

    def hull(self, starts: Sequence[int], extents: Sequence[int]) -> slice:
        """What a box of the result spans of this axis."""
        if self.axis is None:
            return slice(self.start, self.start + 1)
        first = self.start + self.step * starts[self.axis]
        if not extents[self.axis]:
            return slice(0, 0)
        last = first + self.step * (extents[self.axis] - 1)
        return slice(min(first, last), max(first, last) + 1)


View = tuple[Along, ...]  # for each of the array's axes


class Lookup(NamedTuple):
    """An index array along one axis of a table, as in `monthly[month]`."""

    axis: int
    content: bytes  # the indices as int64. As bytes, so that it hashes

    @property
    def indices(self) -> np.ndarray:
        return np.frombuffer(self.content, np.int64)


@lru_cache(maxsize=1024)
def broadcasting(array_shape: Shape, shape: Shape) -> View:
    """How NumPy lines an array up with a result of `shape`."""
    lead = len(shape) - len(array_shape)
    return tuple([Along(None if n == 1 else lead + axis) for axis, n in enumerate(array_shape)])


def transposing(order: Sequence[int]) -> View:
    return tuple([Along(list(order).index(axis)) for axis in range(len(order))])


@lru_cache(maxsize=1024)
def through(outer: View, inner: View) -> View:
    """Composes views: `outer` leads from a result to an array, and `inner` on to another."""
    view = []
    for along in inner:
        if along.axis is None:
            view.append(along)
            continue
        axis, start, step = outer[along.axis]
        view.append(
            Along(axis, along.start + along.step * start, 1 if axis is None else along.step * step)
        )
    return tuple(view)


@lru_cache(maxsize=1024)
def compact_shape(view: View, shape: Shape) -> Shape:
    """`shape`, with 1 on the axes that the array is broadcast along."""
    used = {along.axis for along in view}
    return tuple([n if axis in used else 1 for axis, n in enumerate(shape)])


def compact(array: Array) -> Array:
    """Undoes a broadcast, which moving or chunking the array would otherwise expand."""
    strides: Shape = getattr(array, "strides", ())
    if 0 not in strides or isinstance(array, np.ma.MaskedArray) or not array.size:
        return array
    small = array[tuple(slice(None) if stride else slice(1) for stride in strides)]
    return array if small.shape == array.shape else small


def from_hull(part: Array, view: View, ndim: int) -> Array:
    """Turns the part of an array that a box spans into that box. Broadcast axes get length 1."""
    steps, order, spread = _from_hull(view, ndim)
    return part[steps].transpose(order)[spread]


@lru_cache(maxsize=1024)
def _from_hull(view: View, ndim: int) -> tuple[tuple[Any, ...], ...]:
    steps = [0 if axis is None else slice(None, None, step) for axis, _, step in view]
    axes = [along.axis for along in view if along.axis is not None]
    spread = [slice(None) if axis in axes else None for axis in range(ndim)]
    return (*steps, ...), tuple(sorted(range(len(axes)), key=axes.__getitem__)), (*spread, ...)


def viewed(array: Array, view: View, shape: Shape) -> Array:
    """Applies `view` to an array. The result has `shape`, but for 1 on the broadcast axes."""
    if array.shape == shape and view == broadcasting(shape, shape):
        return array
    hull = [along.hull((0,) * len(shape), shape) for along in view]
    return from_hull(array[(*hull, ...)], view, len(shape))
