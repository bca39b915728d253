"""The flat index that argmin and argmax give, also where Dask doesn't know the chunks' sizes.

Along such an axis, each chunk counts as `spacing` long, which keeps the order of the elements. Once
the sizes are computed, the winning index is translated into the true one.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

import dask
import dask.array as da
import numpy as np

from mgreduce._backends import moving
from mgreduce._compat.arrays import KnownShape, known_shape
from mgreduce._compat.graphs import meta_of
from mgreduce._core.request import Array, Request, Shape

UNFOUND = -1  # stands in for fill_value until the index is translated
_INDEX_BITS = 62


def index_layout(shape: KnownShape, grid: Shape | None, axes: Sequence[int]) -> tuple[Shape, int]:
    """The index's stride on every axis, and the spacing, which is 0 if all sizes are known."""
    unknown = [axis for axis in axes if shape[axis] is None]
    lengths = {axis: grid[axis] if grid and axis in unknown else shape[axis] or 0 for axis in axes}
    spare_bits = _INDEX_BITS - prod(lengths.values()).bit_length()
    spacing = 1 << spare_bits // len(unknown) if unknown else 0
    strides, stride = [0] * len(shape), 1
    for axis in reversed(axes):
        strides[axis] = stride
        stride *= max(lengths[axis], 1) * (spacing if axis in unknown else 1)
    return tuple(strides), spacing


def translated(
    indices: da.Array, a: da.Array, request: Request, fill_value: int | None
) -> da.Array:
    grid, shape = a.to_delayed(optimize_graph=False), known_shape(a)
    lengths: list[Any] = []
    for axis in request.axes:
        line = grid[tuple(slice(None) if other == axis else 0 for other in range(a.ndim))]
        measured = (dask.delayed(_length, pure=True)(chunk, axis) for chunk in line)
        lengths.append(list(measured) if shape[axis] is None else shape[axis])
    known = dask.delayed(list, pure=True)(lengths)
    return indices.map_blocks(_translate, known, request, fill_value, meta=meta_of(indices))


def _length(chunk: Array, axis: int) -> int:
    return chunk.shape[axis]


def _translate(
    indices: Array, lengths: list[Any], request: Request, fill_value: int | None
) -> Array:
    assert request.index_strides is not None
    spaced = np.asarray(moving.to_host(indices))
    rest, index = np.maximum(spaced, 0), np.zeros_like(spaced)
    for axis, sizes in zip(request.axes, lengths, strict=True):
        along, rest = np.divmod(rest, request.index_strides[axis])
        if isinstance(sizes, list):
            chunk, within = np.divmod(along, request.index_spacing)
            along = np.cumsum([0, *sizes])[chunk] + within
        index = index * np.sum(sizes) + along
    index = np.where(spaced == UNFOUND, fill_value or 0, index)
    return moving.beside(index, indices) if moving.is_on_gpu(indices) else index[()]
