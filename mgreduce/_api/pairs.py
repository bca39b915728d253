"""Brings arrays that broadcast into the form that a request needs: the first is full-sized."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._api.submit import reduce_one
from mgreduce._backends import moving
from mgreduce._compat.arrays import (
    as_array,
    is_at_once_on_gpu,
    is_masked,
    known_shape,
    masked_module,
)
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
    (first, partner), places = full_sized_first(arrays, "ab")
    for role in "where", "weights":
        given = keywords[role]
        for array in labelled:
            require_same_labels(array, given, role)
        if has_names(model) and has_names(given):
            keywords[role] = _with_rank(as_array(lined_up_with(model, given, role)), first.ndim)
    return reduce_one(name, first, partner=partner, is_reversed=places[0] != 0, **keywords)


def full_sized_first(
    arrays: Sequence[Array], names: Sequence[str]
) -> tuple[list[Array], tuple[int, ...]]:
    """Gives the arrays one number of dimensions, and puts one with their joint shape first.

    Returns them, and the place that each now has. Error messages call them by `names`.
    """
    given = [known_shape(array) for array in arrays]
    ndim = max(map(len, given))
    shapes = [(1,) * (ndim - len(shape)) + shape for shape in given]
    lengths = [set(along) - {1} or {1} for along in zip(*shapes, strict=True)]
    joint = tuple([next(iter(along)) for along in lengths])
    # Dask can't broadcast an array to a shape that it doesn't know.
    if any(len(along) > 1 for along in lengths) or (None in joint and joint not in shapes):
        listed = " and ".join(map("{} has shape {}".format, names, given))
        advice = " Call compute_chunk_sizes() on them." if any(None in s for s in given) else ""
        raise ValueError(f"{listed}, which don't broadcast.{advice}")

    def fitness_to_lead(number: int) -> tuple[bool, ...]:
        """The first array also decides the chunks and the device."""
        array = arrays[number]
        on_gpu = is_at_once_on_gpu([meta_of(array)])
        return shapes[number] == joint, isinstance(array, da.Array), on_gpu

    order = sorted(range(len(arrays)), key=fitness_to_lead, reverse=True)
    first, *others = [_with_rank(arrays[number], ndim) for number in order]
    if joint not in shapes:
        for other in others:
            first = _broadcast_beside(first, other, np.broadcast_shapes(first.shape, other.shape))
    return [first, *others], tuple(map(order.index, range(len(arrays))))


def _with_rank(array: Array, ndim: int) -> Array:
    return array if array.ndim == ndim else array[(*[None] * (ndim - array.ndim), ...)]


def _broadcast_beside(array: Array, partner: Array, shape: Any) -> Array:
    """Broadcasts the array to `shape`, with the partner's chunks on the axes that grow."""
    lazy = isinstance(array, da.Array)
    if is_masked(array):  # broadcast_to drops a mask
        ma = masked_module(array)
        parts = ma.getdata(array), ma.getmaskarray(array)
        return ma.masked_array(*(_broadcast_beside(part, partner, shape) for part in parts))
    if not lazy:
        return moving.broadcast(array, shape)
    model = partner.chunks if isinstance(partner, da.Array) else [(n,) for n in shape]
    growing = [axis for axis, length in enumerate(shape) if array.shape[axis] != length]
    chunks = tuple(model[i] if i in growing else kept for i, kept in enumerate(array.chunks))
    # An axis of length 1 may have empty chunks too, which Dask can't broadcast.
    return da.broadcast_to(array.rechunk(dict.fromkeys(growing, -1)), shape, chunks)
