"""Reduces host arrays that fit one slab. It plans once for each layout, to keep small calls quick.

The slab and the twins are those of cpu.py, so the results have the same bits.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from mgreduce._backends.cpu import _finalize
from mgreduce._backends.evaluation import evaluate, slabs_of_terms
from mgreduce._backends.slabs import Slabs
from mgreduce._core.request import Request, Shape
from mgreduce._core.twins import IndexGrid


class OneSlab(NamedTuple):
    request: Request
    order: list[int]  # of the arrays' axes in the slab
    indices: IndexGrid | None
    shape: Shape  # of a result
    kept_order: list[int]  # of a result's axes in the slab

    @np.errstate(all="ignore")
    def reduce(self, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        request, order, indices, shape, kept_order = self
        first, boxes = arrays[0], []
        for part in request.parts:
            array = arrays[part.array]
            whole = array if array.shape == first.shape else np.broadcast_to(array, first.shape)
            boxes.append(whole.transpose(order))
        slabs = slabs_of_terms(request, evaluate(request, boxes, len(request.axes)), indices)
        states = [t.accumulator.reduce(own) for t, own in zip(request.terms, slabs, strict=True)]
        results = []
        layout: Literal["C", "F"] = "F" if first.flags.fnc else "C"
        for values in _finalize(request, states):
            results.append(result := np.empty(shape, values.dtype, layout))
            target = result.transpose(kept_order)
            target[...] = values.reshape(target.shape)
        return results


def one_slab(request: Request, first: np.ndarray) -> OneSlab | None:
    """None unless a single slab holds all of a plain request."""
    return None if request.groups else _planned(request, first.shape, first.strides)


@lru_cache(maxsize=1024)
def _planned(request: Request, shape: Shape, strides: Shape) -> OneSlab | None:
    slabs = Slabs(shape, strides, request.axes)
    if request.selects or not slabs.is_one or any(part.record for part in request.parts):
        return None
    whole = tuple([slice(0, shape[axis]) for axis in slabs.reduced])
    indices = slabs.indices(request, (0,) * len(shape), whole)
    kept_order = [request.kept_axes.index(axis) for axis in slabs.kept]
    return OneSlab(request, slabs.order, indices, request.kept(shape), kept_order)
