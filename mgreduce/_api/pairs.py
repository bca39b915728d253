"""Brings two arrays that broadcast into the form that a request needs: the first is full-sized."""

from typing import Any

import dask.array as da
import numpy as np

from mgreduce._api.submit import reduce_one
from mgreduce._backends import moving
from mgreduce._compat.arrays import KnownShape, as_array, is_masked, known_shape, masked_module
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.graphs import meta_of
from mgreduce._compat.labelled_arrays import (
    has_names,
    is_labelled_type,
    lined_up_with,
    require_same_labels,
)
from mgreduce._core.request import Array


@taking_dask_array
def reduce_pair(name: str, a: Any, b: Any, **keywords: Any) -> Any:
    """Computes a statistic of `a` and `b`. Its recipe finds them in `Data.pair`."""
    # The names of the array with more dimensions say what the axes are.
    labelled = [array for array in (a, b) if is_labelled_type(type(array))]
    model = max(labelled, key=np.ndim, default=None)
    arrays = [as_array(lined_up_with(model, a, "a")), as_array(lined_up_with(model, b, "b"))]
    shape = _joint_shape(*map(known_shape, arrays))
    arrays = [with_rank(array, len(shape)) for array in arrays]
    for role in "where", "weights":
        given = keywords[role]
        for array in labelled:
            require_same_labels(array, given, role)
        if has_names(model) and has_names(given):
            keywords[role] = with_rank(as_array(lined_up_with(model, given, role)), len(shape))

    def fitness_to_lead(array: Array) -> tuple[bool, ...]:
        """The first array also decides the chunks and the device."""
        lazy, on_gpu = isinstance(array, da.Array), moving.is_on_gpu(meta_of(array))
        return known_shape(array) == shape, lazy, on_gpu

    first, partner = sorted(arrays, key=fitness_to_lead, reverse=True)
    is_reversed = first is not arrays[0]
    if known_shape(first) != shape:
        first = broadcast_beside(first, partner, shape)
    return reduce_one(name, first, partner=partner, is_reversed=is_reversed, **keywords)


def _joint_shape(a: KnownShape, b: KnownShape) -> KnownShape:
    padded = (1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b
    lengths = list(zip(*padded, strict=True))
    shape = tuple(m if n == 1 else n for n, m in lengths)
    clash = any(n != m and 1 not in (n, m) for n, m in lengths)
    # Dask can't broadcast an array to a shape that it doesn't know.
    if clash or (None in shape and shape not in padded):
        advice = " Call compute_chunk_sizes() on both." if None in a + b else ""
        raise ValueError(f"a has shape {a} and b has shape {b}, which don't broadcast.{advice}")
    return shape


def with_rank(array: Array, ndim: int) -> Array:
    return array if array.ndim == ndim else array[(*[None] * (ndim - array.ndim), ...)]


def broadcast_beside(array: Array, partner: Array, shape: Any) -> Array:
    """Broadcasts the array to `shape`, with the partner's chunks on the axes that grow."""
    lazy = isinstance(array, da.Array)
    if is_masked(array):  # broadcast_to drops a mask
        ma = masked_module(array)
        parts = ma.getdata(array), ma.getmaskarray(array)
        return ma.masked_array(*(broadcast_beside(part, partner, shape) for part in parts))
    if not lazy:
        return moving.broadcast(array, shape)
    theirs = partner.chunks if isinstance(partner, da.Array) else [(n,) for n in shape]
    growing = [axis for axis, length in enumerate(shape) if array.shape[axis] != length]
    chunks = tuple(theirs[i] if i in growing else kept for i, kept in enumerate(array.chunks))
    # An axis of length 1 may have empty chunks too, which Dask can't broadcast.
    return da.broadcast_to(array.rechunk(dict.fromkeys(growing, -1)), shape, chunks)
