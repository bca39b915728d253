"""Reduces host arrays that fit one slab. It plans once for each layout, to keep small calls quick.

The slab and the twins are those of cpu.py, so the results have the same bits.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from mgreduce._backends.cpu import outputs_of
from mgreduce._backends.evaluation import evaluate, slabs_of_terms
from mgreduce._backends.slabs import Slabs
from mgreduce._core.request import Request, Shape
from mgreduce._core.twins import IndexGrid


class OneSlab(NamedTuple):
    request: Request
    order: list[int]  # of the arrays' axes in the slab
    indices: IndexGrid | None
    kept_shape: Shape  # in the slab's order
    restore: Shape  # transposes that to a result's
    layout: Literal["C", "F"]

    @np.errstate(all="ignore")
    def reduce(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        request, order, indices, kept_shape, restore, layout = self
        shape, boxes = arrays[0].shape, []
        for part in request.parts:
            array = arrays[part.array]
            whole = array if array.shape == shape else np.broadcast_to(array, shape)
            boxes.append(whole.transpose(order))
        slabs = slabs_of_terms(request, evaluate(request, boxes, len(request.axes)), indices)
        states = [term.accumulator.reduce(slabs[i]) for i, term in enumerate(request.terms)]
        outputs = outputs_of(request, states)
        return [values.reshape(kept_shape).transpose(restore).copy(layout) for values in outputs]


def one_slab(request: Request, first: np.ndarray) -> OneSlab | None:
    """The quick way to reduce `first`, or None if it has groups or needs several slabs."""
    if request.groups:
        return None
    return _planned(request, first.shape, first.strides, first.flags.fnc)


@lru_cache(maxsize=1024)
def _planned(request: Request, shape: Shape, strides: Shape, is_fortran: bool) -> OneSlab | None:
    slabs = Slabs(shape, strides, request.axes)
    if not request.merges or not slabs.is_one or any(part.record for part in request.parts):
        return None
    whole = tuple([slice(0, shape[axis]) for axis in slabs.reduced])
    indices = slabs.indices(request, (0,) * len(shape), whole)
    kept_shape = tuple([shape[axis] for axis in slabs.kept])
    restore = tuple([slabs.kept.index(axis) for axis in request.kept_axes])
    return OneSlab(request, slabs.order, indices, kept_shape, restore, "F" if is_fortran else "C")
