"""Lines `where`, `weights`, `mean` and `by` up with the data, without expanding them."""

from typing import Any

from numpy.lib.array_utils import normalize_axis_tuple

from mgreduce._api.axes import PlainAxis
from mgreduce._compat.arrays import KnownShape, as_array, is_masked, known_shape, masked_module
from mgreduce._core.request import Array
from mgreduce._core.views import compact


def as_where(where: Any, shape: KnownShape) -> Array:
    flags = as_array(where)
    if where is None or isinstance(where, list | tuple | int | float):  # as NumPy takes them
        flags = flags.astype(bool)
    if flags.dtype != bool:
        raise TypeError(f"where must be boolean, not {flags.dtype}. Pass a comparison.")
    return broadcastable("where", flags, shape)


def false_where_masked(flags: Array) -> Array:
    """Drops the mask of a `where`, in which a masked flag selects nothing."""
    return masked_module(flags).filled(flags, False) if is_masked(flags) else flags


def along_axes(name: str, given: Any, shape: KnownShape, axis: PlainAxis) -> Array:
    """Lines an operand up as np.average does: with the reduced axes, if it has fewer dimensions."""
    array = as_array(given)
    if not (0 < array.ndim < len(shape) or _is_transposed(known_shape(array), shape, axis)):
        return broadcastable(name, array, shape)
    if axis is None:
        raise TypeError(
            f"Axis must be specified when shapes of a and {name} differ. "
            f"To broadcast {name} instead, use as many dimensions as a has."
        )
    axes = normalize_axis_tuple(axis, len(shape), "axis")
    if not _fits(known_shape(array), needed := tuple(shape[number] for number in axes)):
        raise ValueError(
            f"Shape of {name} must be consistent with shape of a along specified axis: "
            f"{array.shape} doesn't broadcast to {needed}."
        )
    index = tuple(slice(None) if number in axes else None for number in range(len(shape)))
    order = sorted(range(len(axes)), key=axes.__getitem__)
    return compact(array.transpose(order)[index])


def _fits(given: KnownShape, whole: KnownShape) -> bool:
    return len(given) == len(whole) and all(
        n in (1, full) for n, full in zip(given, whole, strict=True)
    )


def _is_transposed(given: KnownShape, shape: KnownShape, axis: PlainAxis) -> bool:
    """np.average reads weights in the order of `axis` whenever the shapes differ."""
    if given == shape or not isinstance(axis, tuple) or not len(axis) == len(given) == len(shape):
        return False
    return given == tuple(
        shape[number] for number in normalize_axis_tuple(axis, len(shape), "axis")
    )


def broadcastable(name: str, array: Array, shape: KnownShape) -> Array:
    """Checks that the operand `name` broadcasts to `shape`, and gives it as many axes."""
    given = known_shape(array)
    if not _fits((1,) * (len(shape) - len(given)) + given, shape):
        advice = " Call compute_chunk_sizes() on both." if None in given + shape else ""
        raise ValueError(f"{name} has shape {given}, which doesn't broadcast to {shape}.{advice}")
    if len(given) < len(shape):
        array = array[(*[None] * (len(shape) - len(given)), ...)]
    return compact(array)
