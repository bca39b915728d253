"""dask.array's `average`, and those of its products that are weighted sums, under `accelerate`."""

import operator
from collections.abc import Hashable, Iterable, Sequence
from functools import reduce
from math import prod
from numbers import Integral
from typing import Any

import dask
import dask.array as da
import numpy as np
from toolz import concat, merge_with, unique

from mgreduce._accelerate.flattening import unflattened
from mgreduce._accelerate.reductions import axes_of, reduced
from mgreduce._accelerate.takeover import Declined, Takeover, require_plain
from mgreduce._api import products
from mgreduce._api.sums import MOST_SUMS_A_LAUNCH
from mgreduce._compat.graphs import Chunked
from mgreduce._compat.routines import parse_einsum_input
from mgreduce._core.dtypes import widest
from mgreduce._frontends.dask import in_chunks, reduced_chunks

Indices = Sequence[Hashable]  # one for each axis, as einsum's letters are


def takeovers() -> list[Takeover]:
    """Dask's `dot`, `vdot` and `@` call these functions, and so are taken over too."""
    rows: Any = {"average": _average, "einsum": _einsum, "matmul": _matmul, "tensordot": _tensordot}
    takeovers = [Takeover(da, name, name, function) for name, function in rows.items()]
    return [*takeovers, Takeover(da.linalg, "norm", "norm", _norm)]


def _norm(x: Any, ord: Any, axis: Any, keepdims: Any) -> Any:
    """Takes over the Euclidean norm. Dask builds its other norms from reductions that we take."""
    require_plain(x)
    axes = axes_of(axis, x.ndim)
    orders = {1: (None, 2), 2: (None, "fro")}.get(len(axes), ())
    if type(ord) not in (type(None), int, float, str) or ord not in orders:
        return NotImplemented
    result = products.norm(x, axes, keepdims=keepdims)
    return in_chunks(result, reduced_chunks(x.chunks, axes, keepdims))


def _average(a: Any, axis: Any, weights: Any, returned: Any, keepdims: Any) -> Any:
    if weights is None:
        return NotImplemented  # Dask calls `mean`
    a, weights = _plain(a, weights)
    axes, all_axes = axes_of(axis, a.ndim), range(a.ndim)
    if weights.shape != a.shape:
        if not (isinstance(axis, Integral) and weights.shape == (a.shape[axes[0]],)):
            raise Declined("the weights have neither the array's shape nor its axis's")
        weights = _lined_up(weights, axes, all_axes)
    values, factors = da.unify_chunks(a, all_axes, weights, all_axes)[1]
    mean = reduced("mean", values, axes, keepdims, weights=factors)
    if not returned:
        return mean
    total = reduced("sum", weights, axes, keepdims, dtype=mean.dtype)
    return mean, da.broadcast_to(total, mean.shape)


def _einsum(operands: tuple[Any, ...], dtype: Any, optimize: Any, split_every: Any) -> Any:
    inputs, output, arrays = parse_einsum_input(operands)
    arrays, indices = _plain(*arrays), inputs.split(",")
    if dtype is not None and not all(np.can_cast(array.dtype, dtype) for array in arrays):
        raise Declined(f"it casts to {np.dtype(dtype)} on the way")
    if optimize not in (False, True, "greedy", "optimal"):
        raise Declined("it was given a path")
    if einsum_cuts_chunks([array.chunksize for array in arrays], indices, output):
        raise Declined("its result's chunks would outgrow its operands'")
    return _contracted(arrays, indices, tuple(output), dtype)


def einsum_cuts_chunks(
    chunk_shapes: Sequence[Sequence[float]], indices: Sequence[Indices], output: Iterable[Hashable]
) -> bool:
    """Whether Dask's einsum would cut the operands' chunks, because its result's are larger."""
    pairs = zip(indices, chunk_shapes, strict=True)
    longest = merge_with(max, [dict(zip(axes, shape, strict=False)) for axes, shape in pairs])
    limit = max(map(prod, chunk_shapes)) * dask.config.get("array.chunk-size-tolerance")
    return prod(longest.get(index, 1) for index in output) > limit


def _tensordot(lhs: Any, rhs: Any, axes: Any) -> Any:
    lhs, rhs = _plain(lhs, rhs)
    if isinstance(axes, Integral):
        axes = [*range(-int(axes), 0)], [*range(axes)]
    if type(axes) not in (list, tuple) or len(axes) != 2 or any(side is None for side in axes):
        raise Declined("axes is neither an integer nor a pair")
    left, right = axes_of(axes[0], lhs.ndim), axes_of(axes[1], rhs.ndim)
    if [lhs.shape[axis] for axis in left] != [rhs.shape[axis] for axis in right]:
        raise Declined("the axes differ in length")
    of_rhs = [left[right.index(n)] if n in right else lhs.ndim + n for n in range(rhs.ndim)]
    output = [index for index in (*range(lhs.ndim), *of_rhs) if index not in left]
    return _contracted([lhs, rhs], [range(lhs.ndim), of_rhs], output)


def _matmul(a: Any, b: Any) -> Any:
    a, b = _plain(a, b)
    if not (a.ndim and b.ndim and a.shape[-1] == b.shape[-2:][0]):
        raise Declined("the axes differ in length")
    # Stacks of matrices line up at their last axes, so those are numbered from the end.
    left = [*range(2 - a.ndim, 0), *"ij"[-a.ndim :]]
    right = [*range(2 - b.ndim, 0), *"jk"[: b.ndim]]
    output = [*range(2 - max(a.ndim, b.ndim), 0), *"i"[: a.ndim - 1], *"k"[: b.ndim - 1]]
    # Dask widens integers only where it adds up several chunks.
    widens = a.numblocks[-1] > 1 or b.numblocks[-2:][0] > 1
    return _contracted([a, b], [left, right], output, widens=widens)


def _plain(*operands: Any) -> list[da.Array]:
    arrays = [da.asanyarray(operand) for operand in operands]
    require_plain(*arrays)
    return arrays


def _contracted(
    arrays: Sequence[da.Array],
    indices: Sequence[Indices],
    output: Indices,
    dtype: Any = None,
    widens: bool = True,
) -> Any:
    """The sum of the arrays' products, over the indices that `output` lacks."""
    if set(concat(indices)) <= set(output):
        return NotImplemented
    dtype = np.result_type(*[array.dtype for array in arrays]) if dtype is None else np.dtype(dtype)
    if dtype.kind not in "iufc" or dtype.char in "gG":
        raise Declined(f"the products are of type {dtype}")
    if any(len(set(letters)) < len(letters) for letters in (*indices, output)):
        raise Declined("it takes a diagonal")
    if any(array.ndim != len(letters) for array, letters in zip(arrays, indices, strict=True)):
        raise Declined("the subscripts don't fit the arrays")
    if not output and len(set(concat(indices))) == 1 and all(indices):  # a product of vectors
        arrays = unflattened(*arrays)
        indices = [range(array.ndim) for array in arrays]
    pairs = list(zip(arrays, indices, strict=True))
    pairs.sort(key=lambda pair: (pair[0].size, Chunked.of(pair[0]).on_gpu), reverse=True)
    all_indices = tuple(unique(concat(letters for _, letters in pairs)))
    total = np.zeros(0, dtype).sum().dtype
    if len(pairs) == 2 and len(all_indices) > pairs[0][0].ndim:
        return _by_stack(*pairs[0], *pairs[1], output, total if widens else dtype)
    arrays = [_lined_up(array, letters, all_indices) for array, letters in pairs]
    for array in arrays:
        if any(n not in (1, whole) for n, whole in zip(array.shape, arrays[0].shape, strict=True)):
            raise Declined("it is a matrix product: no operand has all the axes")
    values, *factors = da.unify_chunks(*concat((array, all_indices) for array in arrays))[1]
    if len(factors) > 1:
        factors = [f.astype(total if total.kind in "iu" else widest(total)) for f in factors]
    weights = reduce(operator.mul, factors) if factors else None
    axes = tuple(axis for axis, index in enumerate(all_indices) if index not in output)
    result = reduced("sum", values, axes, dtype=total if widens else dtype, weights=weights)
    return _lined_up(result, [index for index in all_indices if index in output], output)


def _by_stack(
    data: da.Array,
    of_data: Indices,
    stack: da.Array,
    of_stack: Indices,
    output: Indices,
    dtype: Any,
) -> da.Array:
    """Sums the data against each array in a small stack of weights, as one tensordot."""
    summed = [index for index in of_data if index in of_stack]
    free = [index for index in (*of_data, *of_stack) if index not in summed]
    axes = [[letters.index(index) for index in summed] for letters in (of_data, of_stack)]
    lengths = [data.shape[axis] for axis in axes[0]]
    if set(free) != set(output) or lengths != [stack.shape[axis] for axis in axes[1]]:
        raise Declined("it is a matrix product: no operand has all the axes")
    if stack.size > MOST_SUMS_A_LAUNCH * prod(lengths):
        raise Declined(f"it is a matrix product of over {MOST_SUMS_A_LAUNCH} rows and columns")
    chunks, (data, stack) = da.unify_chunks(data, tuple(of_data), stack, tuple(of_stack))
    result = products.tensordot(data, stack, axes, dtype=dtype)
    return _lined_up(in_chunks(result, tuple([chunks[index] for index in free])), free, output)


def _lined_up(array: da.Array, indices: Indices, wanted: Indices) -> da.Array:
    """The array with its axes in the order of `wanted`, and of length 1 where it lacks one."""
    order = [indices.index(index) for index in wanted if index in indices]
    array = array if order == sorted(order) else array.transpose(order)
    if len(wanted) == array.ndim:
        return array
    return array[tuple(slice(None) if index in indices else None for index in wanted)]
