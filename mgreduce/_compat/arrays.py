"""Takes arrays in from any library, and hands results back to the host."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.base import is_dask_collection, tokenize

from mgreduce._backends import moving
from mgreduce._compat.dask_array_nodes import as_dask, foreign_type
from mgreduce._compat.graphs import Chunked, has_layers, meta_of
from mgreduce._compat.labelled_arrays import has_names, is_labelled_type, lined_up_with
from mgreduce._core.dtypes import mask_dtype
from mgreduce._core.errors import UndeclaredChunkError
from mgreduce._core.request import Array, Request

KnownShape = tuple[int | None, ...]

_SEQUENCES = (list, tuple, deque)
_DLPACK_GPU_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
_QUERY_PLANNING = (
    "mgreduce doesn't support Dask's experimental array.query-planning. Turn that setting off "
    "before dask.array is imported."
)


class Unevaluated(ABC):
    """The base class of `lazy`'s expressions, which pass for arrays until a route is chosen."""

    __slots__ = ()

    @abstractmethod
    def _lies_on_gpu(self) -> bool: ...

    @abstractmethod
    def _as_dask(self) -> da.Array: ...


def is_at_once_on_gpu(arrays: Sequence[Array]) -> bool:
    """Whether a call on these arrays is queued on a GPU now, and needn't wait for its result."""
    first = arrays[0]
    on_gpu = first._lies_on_gpu() if isinstance(first, Unevaluated) else moving.is_on_gpu(first)
    return on_gpu and not is_lazy(arrays)


def without_expression(array: Array) -> Array:
    return array._as_dask() if isinstance(array, Unevaluated) else array


def as_array(value: Any) -> Array:
    """A Dask, CuPy or NumPy array or an expression, without a copy where `value` is one already."""
    if moving.is_on_gpu(value) or isinstance(value, np.ndarray | Unevaluated):
        return value
    if isinstance(value, da.Array):
        if not has_layers(value):
            raise TypeError(_QUERY_PLANNING)
        return value
    if isinstance(value, foreign_type()):
        return as_dask(value)
    if has_names(value):
        return as_array(value.data)
    if isinstance(value, _SEQUENCES) and _needs_stacking(value):
        return _stacked(value, next(labelled_items(value), None))
    if is_dask_collection(value):  # NumPy would compute it whole, at once and in this process
        kind = type(value).__name__
        raise TypeError(f"A lazy {kind} is not an array. Convert it to a Dask array.")
    has_dlpack = hasattr(value, "__dlpack_device__")
    if has_dlpack and value.__dlpack_device__()[0] in _DLPACK_GPU_DEVICES:
        return moving.borrow(value)
    if hasattr(value, "__cuda_array_interface__"):
        return moving.borrow(value)
    if has_dlpack and not hasattr(value, "__array__"):
        return np.from_dlpack(value)
    if hasattr(value, "nnz"):  # SciPy's, CuPy's and pydata's, which NumPy takes for one object
        raise TypeError(
            f"mgreduce reduces dense arrays, and a {type(value).__name__} is sparse. Use its own "
            "methods, or make it dense with .todense(): for a Dask array, in map_blocks."
        )
    return np.asanyarray(value)


def _needs_stacking(items: Sequence[Any]) -> bool:
    """Whether NumPy would compute some of these nested items, or drop their masks or labels."""
    kinds = set(map(type, items))  # long lists of numbers are the usual case
    if any(map(_is_lazy_masked_or_labelled, kinds)):
        return True
    is_nested = any(issubclass(kind, _SEQUENCES) for kind in kinds)
    return is_nested and any(isinstance(row, _SEQUENCES) and _needs_stacking(row) for row in items)


def _is_lazy_masked_or_labelled(kind: type) -> bool:
    is_dask = hasattr(kind, "__dask_graph__")
    return is_dask or issubclass(kind, np.ma.MaskedArray) or is_labelled_type(kind)


def _stacked(items: Sequence[Any], model: Any) -> Array:
    """Stacks nested items. Labelled ones are lined up with `model`, the first of them."""
    arrays = [
        _stacked(item, model)
        if isinstance(item, _SEQUENCES) and _needs_stacking(item)
        else as_array(lined_up_with(model, item, "an item of the list"))
        for item in items
    ]
    masked = any(map(is_masked, arrays))
    if not is_lazy(arrays):
        return np.ma.stack(arrays) if masked else np.stack(arrays)
    arrays = [da.asanyarray(array) for array in arrays]
    if masked:  # Dask would drop the masks where it joins masked chunks to plain ones
        arrays = [array if is_masked(array) else da.ma.masked_array(array) for array in arrays]
    return da.stack(arrays)


def labelled_items(items: Sequence[Any]) -> Iterator[Any]:
    """The arrays of xarray and pandas in nested lists."""
    for item in items:
        if isinstance(item, _SEQUENCES):
            yield from labelled_items(item)
        elif is_labelled_type(type(item)):
            yield item


def known_shape(array: Array) -> KnownShape:
    """The shape, with None where Dask has NaN, so that equal shapes compare equal."""
    if isinstance(array, da.Array):
        return tuple([None if length != length else int(length) for length in array.shape])
    return array.shape


def is_lazy(arrays: Iterable[Any]) -> bool:
    return any(isinstance(array, da.Array) for array in arrays)


def empty_meta(ndim: int, dtype: np.dtype, on_gpu: bool, masked: bool = False) -> Array:
    """Makes the empty array by which a Dask array declares the type of its chunks."""
    if masked:  # Dask would turn a 0-d meta that isn't masked into a plain one
        return np.ma.masked_all((0,) * ndim, dtype)
    return moving.empty((0,) * ndim, dtype, on_gpu)


def as_dask_array(array: Chunked) -> da.Array:
    """Turns a snapshot back into a Dask array. Its chunks must be NumPy's or CuPy's."""
    meta = empty_meta(len(array.shape), array.dtype, array.on_gpu)
    return da.Array(array.graph, array.name, array.chunks, meta=meta)


def meta_like(array: da.Array, ndim: int, dtype: np.dtype) -> Array:
    """`empty_meta` for chunks of the same kind as those of `array`."""
    return empty_meta(ndim, dtype, moving.is_on_gpu(meta_of(array)), is_masked(array))


def is_masked(array: Array) -> bool:
    return isinstance(meta_of(array), np.ma.MaskedArray)


def masked_module(array: Array) -> Any:
    """`dask.array.ma` for a Dask array, and `numpy.ma` for any other."""
    return da.ma if isinstance(array, da.Array) else np.ma


def with_masks(request: Request, arrays: Sequence[Array]) -> list[Array]:
    """Returns the inputs without masks, followed by the masks of those in `request.masked`."""
    inputs, masks = [], []
    for number, array in enumerate(arrays):
        if number in request.masked:
            mask = np.ma.getmask(array)
            clear = np.zeros((1,) * array.ndim, mask_dtype(array.dtype))
            masks.append(clear if mask is np.ma.nomask else np.asarray(mask))
        elif isinstance(array, np.ma.MaskedArray) and np.count_nonzero(array.mask):
            raise UndeclaredChunkError(
                "A chunk is a masked array, and its Dask array doesn't declare that. Declare it "
                "with dask.array.ma.masked_array(a)."
            )
        if array is np.ma.masked:  # always float64, whatever it stands for
            array = np.zeros((), bool)
        inputs.append(array.data if isinstance(array, np.ma.MaskedArray) else array)
    return inputs + masks


def lazily_on_host(array: da.Array) -> da.Array:
    """The same array, with a task for each chunk that brings it to the host."""
    axes, meta = tuple(range(array.ndim)), meta_of(array)
    meta = empty_meta(array.ndim, array.dtype, False) if moving.is_on_gpu(meta) else meta
    name = f"to-host-{tokenize(Chunked.of(array).key)}"
    return da.blockwise(moving.to_host, axes, array, axes, name=name, align_arrays=False, meta=meta)
