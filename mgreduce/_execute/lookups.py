"""Feeds a lookup by label, as in `x - monthly[month]`, to kernels that know only strides.

Labels such as months or days of the year come in *ramps*: stretches in which they stay the same or
rise evenly. Each ramp becomes a piece of its own, in which the table is an ordinary view.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends import moving
from mgreduce._core.request import Array, Piece, Shape
from mgreduce._core.unread import Unread
from mgreduce._core.views import Along, Lookup, View, from_hull

# A ramp costs as much Python as copying this many elements takes. A few are always worth it.
_LEAST_RAMP_ELEMENTS, _FEW_RAMPS = 1 << 13, 64


class LookedUp(NamedTuple):
    """Stands for `table.take(indices, axis)`."""

    table: Array
    indices: np.ndarray
    axis: int

    @property
    def shape(self) -> Shape:
        whole = self.table.shape
        return *whole[: self.axis], len(self.indices), *whole[self.axis + 1 :]

    def read(self) -> Array:
        return moving.take(self.table, self.indices, self.axis)


def looked_up(table: Array, hull: Sequence[slice], view: View, lookup: Lookup, ndim: int) -> Any:
    """Cuts out a box of a viewed lookup, as a `LookedUp` or, for one row or none, a plain view.

    `hull` is the part of the looked-up array that the box spans.
    """
    place, (axis, _, step, _) = lookup.axis, view[lookup.axis]
    indices, rows = lookup.indices[hull[place]][:: step or 1], slice(None)
    if len(indices) <= 1:
        rows = slice(indices.sum(), indices.sum() + len(indices))
    part = table[(*hull[:place], rows, *hull[place + 1 :])]
    part = from_hull(part, (*view[:place], Along(axis), *view[place + 1 :]), ndim)
    return part if axis is None or len(indices) <= 1 else LookedUp(part, indices, axis)


def in_ramps(pieces: Sequence[Piece]) -> list[Piece] | None:
    """Cuts pieces at their ramps, so that lookups become views. None if copies would be quicker."""
    done, waiting = [], list(pieces)[::-1]
    while waiting:
        piece = waiting.pop()
        if (lookup := next((a for a in piece.arrays if isinstance(a, LookedUp)), None)) is None:
            done.append(piece)
            continue
        steps, counts = np.unique(changes := np.diff(lookup.indices), return_counts=True)
        step = int(steps[counts.argmax()]) if len(steps) else 0
        edges = [0, *(np.flatnonzero(changes != step) + 1).tolist(), len(lookup.indices)]
        most_ramps = max(_FEW_RAMPS, prod(piece.arrays[0].shape) // _LEAST_RAMP_ELEMENTS)
        can_cut = len(edges) == 2 or all(_can_cut(array, lookup.axis) for array in piece.arrays)
        if lookup is piece.arrays[0] or len(edges) - 1 > most_ramps or not can_cut:
            return None
        waiting += [*_ramps(piece, lookup, edges, step)][::-1]
    return done


def _can_cut(array: Any, axis: int) -> bool:
    if not isinstance(array, Unread) or array.shape[axis] == 1:
        return True
    grid = array.source.grid(array.box)
    return grid is not None and grid.steps[axis] == 1  # or a cell would be decoded twice


def _ramps(piece: Piece, lookup: LookedUp, edges: list[int], step: int) -> Iterator[Piece]:
    axis = lookup.axis
    for start, stop in pairwise(edges):
        first = int(lookup.indices[start])
        rows = _along(lookup.table, axis, slice(first, None, step or 1))
        view = _along(rows, axis, slice(stop - start if step else 1))
        arrays = [view if a is lookup else _part(a, axis, slice(start, stop)) for a in piece.arrays]
        origin = [at + start * (number == axis) for number, at in enumerate(piece.origin)]
        yield Piece(tuple(arrays), tuple(origin))


def _part(array: Any, axis: int, cut: slice) -> Any:
    if array.shape[axis] == 1:
        return array
    if isinstance(array, Unread):
        return array.part(
            tuple([cut if a == axis else slice(0, n) for a, n in enumerate(array.shape)])
        )
    if not isinstance(array, LookedUp):
        return _along(array, axis, cut)
    if array.axis == axis:
        return array._replace(indices=array.indices[cut])
    return array._replace(table=_along(array.table, axis, cut))


def _along(array: Array, axis: int, cut: slice) -> Array:
    return array[(*[slice(None)] * axis, cut)]
