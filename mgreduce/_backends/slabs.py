"""Cuts a host chunk into cache-sized boxes, and presents each as a 2-D slab."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np

from mgreduce._backends.cuda.layout import memory_order
from mgreduce._core.request import Shape
from mgreduce._core.unread import Box

SLAB_ELEMENTS = 1 << 19
# Slabs at least this deep make merging their states cheap beside adding their values.
_LEAST_DEPTH = 128
# NumPy's loops crawl when the innermost one is shorter than this.
_LEAST_RUN = 32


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

    def kept_boxes(self) -> Iterator[Box]:
        return self._boxes(self.kept)

    def reduced_boxes(self) -> Iterator[Box]:
        return self._boxes(self.reduced)

    def _boxes(self, axes: Sequence[int]) -> Iterator[Box]:
        return product(*(cuts(self._shape[axis], self._steps[axis]) for axis in axes))


def cuts(length: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, length)) for start in range(0, length, step)]


def as_slab(box: np.ndarray, reduced_rank: int) -> np.ndarray:
    """`box` as (reduced, kept), copied only where that makes NumPy's loops long."""
    depth, breadth = prod(box.shape[:reduced_rank]), prod(box.shape[reduced_rank:])
    inner = memory_order(box.shape, box.strides)[0] if box.ndim else 0
    along_depth = depth >= _LEAST_RUN if inner < reduced_rank else breadth < _LEAST_RUN
    if along_depth:
        slab = box.transpose(*range(reduced_rank, box.ndim), *range(reduced_rank))
        slab = slab.reshape(breadth, depth)
    else:
        slab = box.reshape(depth, breadth)
    if len(slab) > 1 and 0 < abs(slab.strides[0]) < abs(slab.strides[1]):
        slab = slab.copy()
    return slab.T if along_depth else slab
