"""Sums of products: `vdot`, `norm` and `tensordot`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import inf, isfinite, prod
from numbers import Integral, Real
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike
from toolz import concat

from mgreduce._api import functions
from mgreduce._api.axes import Axis, SplitEvery, hashable_axis
from mgreduce._api.compose import Subject
from mgreduce._api.pairs import reduce_pair
from mgreduce._api.scalar_keywords import Options, options_of
from mgreduce._api.scans import flattened
from mgreduce._api.submit import execute, further_operands, prepare, reduce_any, values_of
from mgreduce._api.sums import MOST_SUMS_A_LAUNCH
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device, reduce_whole
from mgreduce._cluster.devices import DeviceChoice, choose_device
from mgreduce._compat.arrays import (
    KnownShape,
    as_array,
    empty_meta,
    is_lazy,
    is_masked,
    known_shape,
    without_expression,
)
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.graphs import meta_of
from mgreduce._compat.labelled_arrays import has_names
from mgreduce._compat.workers import this_worker
from mgreduce._core.dtypes import supported
from mgreduce._core.request import Array, Request, Result, Shape
from mgreduce._plan.presentation import Presentation

Axes = tuple[int, ...]

_ON_THE_GPU = Presentation(on_gpu=True, keepdims=False)


@taking_dask_array
def vdot(
    a: Any,
    b: Any,
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """The sum of ``conj(a) * b`` over the given axes. The products take 64 bits.

    `a` and `b` broadcast. With no `axis`, arrays of one size are paired in C order, as in NumPy.
    Integers give the dtype that their `sum` has.

    >>> mgreduce.vdot(np.array([[1, 2, 3], [0, 1, 0]]), np.array([1, 10, 100]), axis=1)
    array([321,  10])
    """
    if axis is None and not (has_names(a) and has_names(b)):
        first, second = as_array(a), as_array(b)
        if first.shape != second.shape and first.size == second.size != 1:
            b = flattened(second).reshape(first.shape)
    keywords = {"dtype": dtype, "keepdims": keepdims, "split_every": split_every, "out": out}
    keywords |= {"where": where, "device": device, "reproducible": reproducible}
    return reduce_pair("vdot", a, b, axis=axis, weights=None, **keywords)


def norm(
    a: Any,
    axis: Axis = None,
    *,
    ord: float = 2,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    out: Any = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """NumPy's `vector_norm`: ``sum(abs(a) ** ord) ** (1 / ord)``, with no overflow on the way.

    An `ord` of 0 counts the values that aren't zero, and ±inf gives the extreme magnitude.
    Any other than those, 1 and 2 reads the data twice, and a fraction within ±0.1 may overflow. A
    slice with no values gives 0, or infinity for a negative `ord`.

    >>> mgreduce.norm(np.array([[3, 4], [5, 12]]), axis=1)
    array([ 5., 13.])
    """
    if not isinstance(ord, Real) or ord != ord:
        raise ValueError(f"ord must be a number, since this is a norm of vectors, and not {ord!r}")
    options = options_of(dtype=dtype, reproducible=reproducible)._replace(ord=float(ord))
    further = further_operands(where, beside=a)
    if isfinite(ord) and ord not in (0, 1, 2):
        # The magnitudes are divided by the extreme one, which reaches the recipe as a `mean` does.
        extreme = Options(np.dtype(np.float64), ord=options.ord * inf)
        further["mean"] = reduce_any(
            "norm", a, axis, True, split_every, None, device, extreme, **further
        )
    return reduce_any("norm", a, axis, keepdims, split_every, out, device, options, **further)


@taking_dask_array
def tensordot(
    a: Any,
    b: Any,
    axes: Any = 2,
    *,
    dtype: DTypeLike | None = None,
    split_every: SplitEvery = None,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """NumPy's sum of products over pairs of axes: by default, the last two of `a` and `b`'s first.

    If the other axes of one array hold at most 16 elements, as those of a stack of masks do, the
    second array is read once, with the accuracy of `sum`. Otherwise each chunk goes to NumPy's or
    CuPy's matrix product. The dtype is NumPy's, so small integers wrap unless you give `dtype`.

    Masked values are left out, and a result with no other is masked. In the matrix product they
    count as 0, as in `np.ma.dot`, so one that meets an infinity gives NaN. There `dtype` can't turn
    floats into integers, or complex numbers into real ones.

    >>> frames, masks = np.arange(8.0).reshape(2, 2, 2), np.array([np.eye(2), np.ones((2, 2))])
    >>> mgreduce.tensordot(frames, masks, axes=((1, 2), (1, 2)))
    array([[ 3.,  6.],
           [11., 22.]])
    """
    a, b = as_array(a), as_array(b)
    of_a, of_b = _paired_axes(known_shape(a), known_shape(b), _plain_axes(axes))
    natural = np.result_type(supported(a.dtype), supported(b.dtype))
    options = options_of(dtype=natural if dtype is None else dtype, reproducible=reproducible)
    free_a, free_b = prod(_free(a.shape, of_a)), prod(_free(b.shape, of_b))
    if 0 < min(free_a, free_b) <= MOST_SUMS_A_LAUNCH:
        # The array with fewer results is the stack of weights. In a tie, a lazy one is the data.
        a_is_stack = (free_a, is_lazy([a])) < (free_b, is_lazy([b]))
        operands = (b, of_b, a, of_a) if a_is_stack else (a, of_a, b, of_b)
        return _weighted_sums(*operands, a_is_stack, options, split_every, device)
    if reproducible and free_a and free_b:
        raise ValueError(
            f"reproducible=True takes at most {MOST_SUMS_A_LAUNCH} elements on the other axes of "
            f"one array, and these have {free_a} and {free_b}. Take them a few at a time."
        )
    assert options.dtype is not None
    return _by_library(a, b, (of_a, of_b), options.dtype, split_every, device)


def _plain_axes(axes: Any) -> int | tuple[Any, ...]:
    """Turns `axes` into plain ints, so that equal calls find the same entry in a cache."""
    if isinstance(axes, Integral):
        return int(axes)
    pair = [*axes] if np.iterable(axes) else []
    if len(pair) != 2 or pair[0] is None or pair[1] is None:
        raise TypeError(f"axes must be an integer, or the axes of a and those of b, not {axes!r}")
    return tuple([hashable_axis([*side] if np.iterable(side) else side) for side in pair])


@lru_cache(maxsize=256)
def _paired_axes(a: KnownShape, b: KnownShape, axes: Any) -> tuple[Axes, Axes]:
    """The axes of two shapes that `tensordot` sums over."""
    if None in (*a, *b):
        raise ValueError("tensordot needs to know the chunks' sizes. Call compute_chunk_sizes().")
    if isinstance(axes, int):
        if not 0 <= axes <= min(len(a), len(b)):
            raise ValueError(f"axes={axes} is out of range for the shapes {a} and {b}")
        axes = [*range(-axes, 0)], [*range(axes)]
    of_a, of_b = normalize_axis_tuple(axes[0], len(a)), normalize_axis_tuple(axes[1], len(b))
    if (left := [a[axis] for axis in of_a]) != (right := [b[axis] for axis in of_b]):
        raise ValueError(f"shape-mismatch for sum: the axes have lengths {left} and {right}")
    return of_a, of_b


def _free(per_axis: Sequence[Any], summed: Axes) -> Shape:
    """The items for the axes that aren't summed."""
    return tuple([item for axis, item in enumerate(per_axis) if axis not in summed])


def _weighted_sums(
    data: Array,
    axes: Axes,
    stack: Array,
    stack_axes: Axes,
    stack_leads: bool,
    options: Options,
    split_every: SplitEvery,
    device: Device,
) -> Array:
    """Sums the data once for each array of weights in `stack`, all in one request."""
    stack = values_of(stack)
    is_eager_on_gpu = moving.is_on_gpu(data) and not (is_lazy([stack]) or is_masked(stack))
    if is_eager_on_gpu:
        stack = moving.beside(stack, data)
    shape, order, indices, subjects = _unstacking(stack.shape, stack_axes, axes, data.ndim)
    stack = stack.transpose(order)
    weights = [stack[index] for index in indices]
    request, arrays = prepare("tensordot", ("sum",), subjects, [data, *weights], axes, options, {})
    request = _stacked(request, *((shape, ()) if stack_leads else ((), shape)))
    if is_eager_on_gpu and split_every is None and device == "auto":
        # The short way, since Python could otherwise take longer than the kernel.
        return _ON_THE_GPU.apply(request, reduce_whole(request, arrays, device))[0]
    return execute(request, arrays, False, split_every, device)[0]


@lru_cache(maxsize=256)
def _unstacking(
    shape: Shape, stack_axes: Axes, axes: Axes, ndim: int
) -> tuple[Shape, Shape, list[Any], tuple[Subject, ...]]:
    """How to cut a stack into arrays of weights that broadcast to data of `ndim` dimensions.

    Returns the stack's free lengths, a transposition, and each array's index and subject.
    """
    summed = [axis for _, axis in sorted(zip(axes, stack_axes, strict=True))]
    lengths, order = _free(shape, stack_axes), (*_free(range(len(shape)), stack_axes), *summed)
    spread = [slice(None) if axis in axes else None for axis in range(ndim)]
    indices = [(*index, *spread, ...) for index in np.ndindex(lengths)]
    subjects = tuple([Subject(0, weights=1 + number) for number in range(len(indices))])
    return lengths, order, indices, subjects


@lru_cache(maxsize=256)  # A new request would be hashed and compared anew in each call.
def _stacked(request: Request, leading: Shape, trailing: Shape) -> Request:
    """The request with one result, which has all of its results along new axes."""
    outputs = tuple(concat(result.outputs for result in request.results))
    masks = tuple(concat(result.masks for result in request.results))
    return replace(request, results=(Result(outputs, masks, trailing, leading),))


def _by_library(
    a: Array, b: Array, axes: tuple[Axes, Axes], dtype: np.dtype, split_every: Any, device: Device
) -> Array:
    """Gives each pair of chunks to NumPy's or CuPy's matrix product, and adds the products up."""
    wide, masked = _working_dtype(a.dtype, b.dtype, dtype), is_masked(a) or is_masked(b)
    choice = choose_device(device, max(a, b, key=lambda array: moving.is_on_gpu(meta_of(array))))
    if not is_lazy([a, b]):
        product = _product(values_of(a), values_of(b), axes, wide, choice).astype(dtype, copy=False)
        if masked:
            return product
        return moving.to_gpu(product) if choice.results_on_gpu else moving.to_host(product)
    # An array that isn't lazy becomes one chunk, which Dask cuts to match the other's.
    a, b = (
        array if is_lazy([array]) else da.from_array(array, -1, asarray=False)
        for array in map(without_expression, (a, b))
    )
    # The summed axes stay, in front, with one element for each chunk.
    partners, summed = dict(zip(axes[1], axes[0], strict=True)), tuple(range(len(axes[0])))
    of_a, of_b = range(a.ndim), [partners.get(n, a.ndim + n) for n in range(b.ndim)]
    indices = (*axes[0], *_free(of_a, axes[0]), *_free(of_b, axes[1]))
    products = da.blockwise(
        *(_product, indices, a, tuple(of_a), b, tuple(of_b), axes, None, wide, None),
        choice=choice,
        new_axes_first=len(summed),
        adjust_chunks=dict.fromkeys(axes[0], 1),
        meta=empty_meta(len(indices), wide, choice.results_on_gpu, masked),
    )
    return functions.sum(products, summed, dtype, split_every=split_every)


def _working_dtype(a: np.dtype, b: np.dtype, result: np.dtype) -> np.dtype:
    """The dtype of the chunks' products, which must neither overflow nor lose what cancels."""
    if {a.kind, b.kind} <= set("biu") and result.kind in "iu":
        return result  # Integers wrap alike at any width.
    if not np.can_cast(np.result_type(a, b), result, "same_kind"):
        raise TypeError(
            f"A matrix product of {a} and {b} can't have the dtype {result}. "
            "Leave dtype out, and convert the result with astype."
        )
    return result if result.kind == "b" else np.result_type(a, b, result, np.float32)


def _product(
    a: Array, b: Array, axes: Any, dtype: np.dtype, choice: DeviceChoice, new_axes_first: int = 0
) -> Array:
    if is_masked(a) or is_masked(b):
        values = [array.filled(0) if is_masked(array) else array for array in (a, b)]
        product = moving.to_host(_product(values[0], values[1], axes, dtype, choice))
        # As in a sum, a result is masked if none of its products counts.
        counts = np.tensordot(_unmasked_flags(a), _unmasked_flags(b), axes)
        product = np.ma.masked_array(product, counts == 0)
    else:
        with choice.entered(this_worker()) as device:
            on_gpu = device == "gpu" or (device == "auto" and any(map(moving.is_on_gpu, (a, b))))
            a = moving.to_gpu(a) if on_gpu else moving.to_host(a)
            a, b = (array.astype(dtype, copy=False) for array in (a, moving.beside(b, a)))
            product = np.tensordot(a, b, axes)
    return product[(*[None] * new_axes_first, ...)]


def _unmasked_flags(array: Array) -> np.ndarray:
    """1 for each element that counts. They are floats, since BLAS multiplies no booleans."""
    return np.broadcast_to(~np.ma.getmask(array), array.shape).astype(np.float32)
