"""Slices, transposes, broadcasts and rolls, as one map from a result's indices to an array's.

Along each axis the map consists of *ramps*, in which the array's index changes by a fixed step. A
slice has one. A roll has two, since it wraps around. A view with several is *piecewise*, and
strides can't express it. The *hull* of a box of the result is the box that it spans in the array.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, repeat
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.request import Array, Shape


class Ramp(NamedTuple):
    """From the result's index `first` on, the array's index is `start + step * i`."""

    first: int
    start: int
    step: int  # 0 repeats one element


class Run(NamedTuple):
    """Evenly spaced indices into an array. Unlike a range, it may repeat one."""

    start: int
    step: int
    length: int


class Along(NamedTuple):
    """One axis of the array. Its index is `start + step * i`, for the result's i on `axis`.

    That is its first ramp, which ends where the first of any `later` ones begins.
    """

    axis: int | None  # None if the index is always `start`
    start: int = 0
    step: int = 1
    later: tuple[Ramp, ...] = ()

    @classmethod
    def of(cls, axis: int, runs: Iterable[Run]) -> Along:
        """The axis that takes the indices of these runs in turn, in as few ramps as it can."""
        ramps: list[Ramp] = []
        at = 0
        for index, step, length in runs:
            if not length:
                continue
            first, start, pace = ramps[-1] if ramps else (-2, 0, 0)
            # A ramp of one element has no step of its own, and can take that of the run after it.
            if at - first == 1 and length > 1 and start + pace * first == index - step:
                ramps[-1] = Ramp(first, index - step * at, step)
            elif not ramps or start + pace * at != index or (length > 1 and pace != step):
                step = step if length > 1 else 1
                ramps.append(Ramp(at, index - step * at, step))
            at += length
        (_, start, step), *later = ramps or [Ramp(0, 0, 1)]
        return cls(axis, start, step, tuple(later)) if step or later else cls(None, start)

    def ramps(self, length: int) -> Iterator[tuple[Ramp, int]]:
        """Each ramp and where it stops, in a result of this length."""
        stops = [*(ramp.first for ramp in self.later), length]
        return zip((Ramp(0, self.start, self.step), *self.later), stops, strict=True)

    def runs(self, length: int) -> list[Run]:
        """The indices that a result of this length takes."""
        if self.axis is None:
            return [Run(self.start, 0, length)]
        pairs = self.ramps(length)
        return [Run(start + step * at, step, stop - at) for (at, start, step), stop in pairs]

    def ramp_at(self, at: int) -> Along:
        """The axis with only that ramp which holds the result's index `at`."""
        number = bisect_right(self.later, at, key=lambda ramp: ramp.first)
        _, start, step = self.later[number - 1] if number else self[:3]
        return Along(self.axis, start, step)

    def located(self, at: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The array's index for each of the result's indices `at`, and the step of its ramp."""
        if not self.later:
            return self.start + self.step * at, np.full(at.shape, self.step)
        firsts, starts, steps = np.transpose([(0, self.start, self.step), *self.later])
        numbers = firsts[1:].searchsorted(at, "right")
        return starts[numbers] + steps[numbers] * at, steps[numbers]

    def hull(self, starts: Sequence[int], extents: Sequence[int], corner: int = 0) -> slice:
        """The slice of this axis that a box spans, counted from `corner`. It needs one ramp."""
        if self.axis is None:
            return slice(self.start - corner, self.start - corner + 1)
        first = self.start - corner + self.step * starts[self.axis]
        if not extents[self.axis]:
            return slice(0, 0)
        last = first + self.step * (extents[self.axis] - 1)
        return slice(first, last + 1) if first <= last else slice(last, first + 1)


View = tuple[Along, ...]  # for each of the array's axes


def is_piecewise(view: View) -> bool:
    """Whether some axis has several ramps, so that no one set of strides gives the view."""
    return any(along.later for along in view)


def strided_at(view: View, starts: Sequence[int]) -> View:
    """The strided view that equals this one from `starts` to the next ramp on each axis."""
    return tuple([a.ramp_at(starts[a.axis]) if a.later and a.axis is not None else a for a in view])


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
def through(outer: View, inner: View, shape: Shape) -> View:
    """Composes two views: `outer` maps a result of `shape` to an array, which `inner` maps on."""
    return tuple([a if a.axis is None else _composed(outer[a.axis], a, shape) for a in inner])


def _composed(outer: Along, inner: Along, shape: Shape) -> Along:
    if outer.axis is None:
        inner = inner.ramp_at(outer.start)
        return Along(None, inner.start + inner.step * outer.start)
    if not (outer.later or inner.later):
        return Along(outer.axis, inner.start + inner.step * outer.start, inner.step * outer.step)
    runs = []
    for index, step, length in outer.runs(shape[outer.axis]):
        # The run is cut at each of its elements that enters another of the inner ramps.
        gaps = [index - ramp.first for ramp in inner.later] if step else []
        entries = {-(gap // step) if step > 0 else gap // -step + 1 for gap in gaps}
        for first, stop in pairwise([0, *sorted(i for i in entries if 0 < i < length), length]):
            _, start, pace, _ = inner.ramp_at(at := index + step * first)
            runs.append(Run(start + pace * at, pace * step, stop - first))
    return Along.of(outer.axis, runs)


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
    """Turns a box's hull, cut from the array, into that box. Broadcast axes get length 1."""
    steps, order, spread = _from_hull(view, ndim)
    return part[steps].transpose(order)[spread]


@lru_cache(maxsize=1024)
def _from_hull(view: View, ndim: int) -> tuple[tuple[Any, ...], ...]:
    steps = [0 if axis is None else slice(None, None, step or 1) for axis, _, step, _ in view]
    axes = [along.axis for along in view if along.axis is not None]
    spread = [slice(None) if axis in axes else None for axis in range(ndim)]
    return (*steps, ...), tuple(sorted(range(len(axes)), key=axes.__getitem__)), (*spread, ...)


def viewed(array: Array, view: View, shape: Shape) -> Array:
    """Applies `view` to an array. The result has `shape`, but for 1 on the broadcast axes.

    It is a copy if the view is piecewise.
    """
    if array.shape == shape and view == broadcasting(shape, shape):
        return array
    if (index := _index_for(view, shape)) is not None:
        return array[index]
    for place, along in enumerate(view):
        if along.later and along.axis is not None:
            parts = [_taken(array, place, run) for run in along.runs(shape[along.axis])]
            joined = (*view[:place], Along(along.axis), *view[place + 1 :])
            return viewed(np.concatenate(parts, place), joined, shape)
    hull = [along.hull((0,) * len(shape), shape) for along in view]
    return from_hull(array[(*hull, ...)], view, len(shape))


@lru_cache(maxsize=1024)
def _index_for(view: View, shape: Shape) -> tuple[slice, ...] | None:
    """The slices that make the view, if it takes no more than that."""
    is_in_order = [along.axis for along in view] == [*range(len(shape))]
    if not (view and is_in_order and all(along.step > 0 and not along.later for along in view)):
        return None
    hulls = [along.hull((0,) * len(shape), shape) for along in view]
    return tuple([slice(cut.start, cut.stop, a.step) for cut, a in zip(hulls, view, strict=True)])


def _taken(array: Array, axis: int, run: Run) -> Array:
    before = (slice(None),) * axis
    if run.step:
        return array[(*before, slice(run.start, None, run.step))][(*before, slice(run.length))]
    shape = (*array.shape[:axis], run.length, *array.shape[axis + 1 :])
    return np.broadcast_to(array[(*before, slice(run.start, run.start + 1))], shape)


def viewed_boxes(
    arrays: Sequence[Array],
    view: View,
    starts: np.ndarray,
    extents: np.ndarray,
    corners: np.ndarray,
) -> list[Array]:
    """A box of the view for each row of `starts` and `extents`. Each must lie within one ramp.

    Box i is cut from `arrays[i]`, a part of the viewed array that begins at index `corners[i]`.
    An axis along which a box repeats one element gets length 1.
    """
    columns: list[Iterable[Any]] = []
    for along, corner in zip(view, corners.T, strict=True):
        if along.axis is None:
            columns.append((along.start - corner).tolist())
            continue
        (firsts, steps), lengths = along.located(starts[:, along.axis]), extents[:, along.axis]
        firsts, lengths = (firsts - corner) * (lengths > 0), np.where(steps, lengths, lengths > 0)
        steps = steps + (steps == 0)
        stops = [stop if stop >= 0 else None for stop in (firsts + steps * lengths).tolist()]
        columns.append(map(slice, firsts.tolist(), stops, steps.tolist()))
    pairs = zip(arrays, zip(*columns, repeat(...)), strict=False)
    boxes = [array[index] for array, index in pairs]
    _, order, spread = _from_hull(view, ndim := starts.shape[1])
    return boxes if order == tuple(range(ndim)) else [box.transpose(order)[spread] for box in boxes]
