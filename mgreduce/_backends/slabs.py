"""Cuts a host chunk into cache-sized boxes, and presents each as a 2-D slab."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from mgreduce._backends.layout import memory_order
from mgreduce._core.request import Piece, Request, Shape
from mgreduce._core.twins import IndexGrid
from mgreduce._core.unread import Box, box_shape

SLAB_ELEMENTS = 1 << 19
# Slabs at least this deep make merging their states cheap beside adding their values.
_LEAST_DEPTH = 128
# NumPy's loops crawl when the innermost one is shorter than this.
_LEAST_RUN = 32
# Joining copies, so it is for little data in all. A piece costs 40 µs before its first element.
_MOST_JOINED_ELEMENTS, _SMALL_PIECE_ELEMENTS = 4 * SLAB_ELEMENTS, 1 << 15


class Slabs:
    """The boxes of a chunk whose axes were transposed by `order`: reduced ones, then kept."""

    def __init__(self, shape: Shape, strides: Shape, reduced_axes: Sequence[int]) -> None:
        inner_first = memory_order(shape, strides)
        self.reduced = [axis for axis in inner_first[::-1] if axis in reduced_axes]
        self.kept = [axis for axis in inner_first[::-1] if axis not in reduced_axes]
        self.order = self.reduced + self.kept
        self._shape = shape

        depth = prod(shape[axis] for axis in self.reduced)
        room, kept_room = SLAB_ELEMENTS, SLAB_ELEMENTS // max(min(depth, _LEAST_DEPTH), 8)
        self._steps = [1] * len(shape)
        for axis in inner_first:
            step = max(min(shape[axis], room, room if axis in reduced_axes else kept_room), 1)
            self._steps[axis] = step
            room //= step
            kept_room //= 1 if axis in reduced_axes else step

    @property
    def is_one(self) -> bool:
        return tuple(self._steps) == self._shape

    def indices(self, request: Request, origin: Shape, reduced: Box) -> IndexGrid | None:
        """The argmax indices of the rows of a box, or None if no term needs them."""
        if request.index_strides is None:
            return None
        strides = tuple([request.index_strides[axis] for axis in self.reduced])
        skipped = sum(cut.start * stride for cut, stride in zip(reduced, strides, strict=True))
        return IndexGrid(request.first_index(origin) + skipped, box_shape(reduced), strides)

    def boxes(self, axes: Sequence[int]) -> Iterator[Box]:
        return product(*(cuts(self._shape[axis], self._steps[axis]) for axis in axes))


def joined(request: Request, pieces: Sequence[Piece]) -> Sequence[Piece]:
    """Concatenates small pieces that lie side by side, so that there are fewer to fold."""
    first = pieces[0].arrays
    kinds = [array.dtype if isinstance(array, np.ndarray) else None for array in first]
    if len(pieces) == 1 or any(kind is None or kind.names for kind in kinds):
        return pieces
    total = sum(piece.arrays[0].size for piece in pieces)
    if total > min(_MOST_JOINED_ELEMENTS, _SMALL_PIECE_ELEMENTS * len(pieces)) or any(
        (array.shape, array.dtype) != (arrays[0].shape, kind)
        for arrays, _ in pieces
        for array, kind in zip(arrays, kinds, strict=True)
    ):
        return pieces
    for axis in reversed(request.axes):
        pieces = _joined_along(axis, pieces)
    # Pieces must feed the same outputs or different ones, and never some of each.
    if len({request.kept(piece.origin) for piece in pieces}) == len(pieces):
        for axis in reversed(request.kept_axes):
            pieces = _joined_along(axis, pieces)
    return pieces


def _joined_along(axis: int, pieces: Sequence[Piece]) -> list[Piece]:
    runs: list[list[Piece]] = []
    ends: dict[tuple[Any, ...], list[Piece]] = {}  # runs, by where a piece must lie to extend them
    for piece in pieces:
        origin, shape = piece.origin, piece.arrays[0].shape
        across = origin[:axis], origin[axis + 1 :], shape[:axis], shape[axis + 1 :]
        if (run := ends.pop((origin[axis], across), None)) is None:
            runs.append(run := [])
        run.append(piece)
        ends[origin[axis] + shape[axis], across] = run
    return [
        Piece(tuple([np.concatenate(line, axis) for line in zip(*arrays, strict=True)]), origins[0])
        if len(arrays) > 1
        else Piece(arrays[0], origins[0])
        for arrays, origins in (zip(*run, strict=True) for run in runs)
    ]


def boxes(shape: Shape, inner_first: Sequence[int], room: int) -> Iterator[Box]:
    """Cuts `shape` into boxes of at most `room` elements, filling the innermost axes first."""
    steps = [1] * len(shape)
    for axis in inner_first:
        steps[axis] = max(min(shape[axis], room), 1)
        room //= steps[axis]
    return product(*map(cuts, shape, steps))


def cuts(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def as_slab(box: np.ndarray, reduced_rank: int) -> np.ndarray:
    """`box` as (reduced, kept), copied only where that makes NumPy's loops long."""
    along_depth, order, shape = _slab_form(box.shape, box.strides, reduced_rank)
    slab = box.transpose(order).reshape(shape)
    if len(slab) > 1 and 0 < abs(slab.strides[0]) < abs(slab.strides[1]):
        slab = slab.copy()
    return slab.T if along_depth else slab


@lru_cache(maxsize=1024)
def _slab_form(shape: Shape, strides: Shape, reduced_rank: int) -> tuple[bool, Shape, Shape]:
    """Whether NumPy's inner loop is to run along the depth, and how to put that loop last."""
    reduced, kept = range(reduced_rank), range(reduced_rank, len(shape))
    depth, breadth = prod(shape[:reduced_rank]), prod(shape[reduced_rank:])
    inner = memory_order(shape, strides)[0] if shape else 0
    if depth >= _LEAST_RUN if inner < reduced_rank else breadth < _LEAST_RUN:
        return True, (*kept, *reduced), (breadth, depth)
    return False, (*reduced, *kept), (depth, breadth)
