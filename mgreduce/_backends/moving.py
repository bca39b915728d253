"""Says where arrays lie, and moves them and their elements. The layers above know no CuPy."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from mgreduce._backends.cuda import runtime, staging
from mgreduce._backends.cuda.relocation import Footprint
from mgreduce._core.dtypes import field_offset
from mgreduce._core.request import Array, Shape

# Below this, a plain copy to the host is as quick as any.
_LEAST_BULK_BYTES = 64 << 10

borrow, using_gpu = runtime.borrow, runtime.on_gpu


def is_on_gpu(array: object) -> bool:
    return runtime.is_device_array(array)


def require_gpu() -> None:
    runtime.require_gpu()


def gpu_number(array: Array = None) -> int:
    """The number of the GPU that holds `array`, or else of the current one."""
    return (runtime.gpu_of(array) if is_on_gpu(array) else runtime.current_gpu()).number


def is_exclusive(number: int) -> bool:
    """Whether a GPU's compute mode keeps a second process off it. Asking starts no context."""
    require_gpu()
    return runtime.numbered(number).is_exclusive


def gpu_memory(array: Array) -> int:
    """The total bytes of the GPU that holds `array`."""
    return runtime.gpu_of(array).memory


def footprint(array: Array) -> Footprint:
    """Where a GPU array lies, for the `moved` of a prepared fold."""
    gpu = runtime.gpu_of(array)
    return Footprint(gpu.address(array), array.shape, array.strides, array.dtype, gpu.number)


def empty(shape: Shape, dtype: np.dtype, on_gpu: bool) -> Array:
    return runtime.current_gpu().empty(shape, dtype) if on_gpu else np.empty(shape, dtype)


def to_host(array: Array) -> Array:
    if not runtime.is_device_array(array):
        return array
    with (gpu := runtime.gpu_of(array)).current():
        return gpu.download(array)


def to_host_later(array: Array) -> Callable[[], np.ndarray]:
    """Queues the copy of a GPU array. The function waits for that, and for nothing after it."""
    with (gpu := runtime.gpu_of(array)).current():
        return gpu.download_later(array)


def to_gpu(array: Array, gpu: runtime.Gpu | None = None) -> Array:
    """`array` on `gpu`. By default it stays on the GPU it is on, or goes to the current one."""
    if runtime.is_device_array(array) and gpu in (None, runtime.gpu_of(array)):
        return array
    gpu = gpu or runtime.current_gpu()
    host = np.asarray(to_host(array))
    with gpu.current():
        return staging.upload(gpu, host)


def beside(array: Array, model: Array) -> Array:
    """`array` on the host or the GPU where `model` lies."""
    return to_gpu(array, runtime.gpu_of(model)) if is_on_gpu(model) else to_host(array)


def assign(target: Array, values: Array) -> None:
    """`target[...] = values`, wherever the two lie."""
    if not is_on_gpu(target):
        np.copyto(target, to_host(values), casting="unsafe")
        return
    with (gpu := runtime.gpu_of(target)).current():
        on_host = isinstance(values, np.ndarray) and not is_on_gpu(values)
        is_alike = on_host and (target.shape, target.dtype) == (values.shape, values.dtype)
        if is_alike and target.flags.c_contiguous:
            gpu.write(target, values)
        else:
            target[...] = to_gpu(values, gpu)


def finished(array: Array) -> Array:
    """Returns `array` once the work that was queued for it is done."""
    if is_on_gpu(array):
        with (gpu := runtime.gpu_of(array)).current():
            gpu.synchronize()
    return array


def is_bulk(array: Array) -> bool:
    return array.nbytes >= _LEAST_BULK_BYTES


def for_sending(array: Array, may_stay_on_gpu: bool) -> Callable[[], Array]:
    """A function that gives the array once a connection can read it.

    For a large one it waits only for the work that is queued so far.
    """
    if not is_on_gpu(array) or not is_bulk(array):
        return partial(to_host, array)
    if not may_stay_on_gpu:
        return to_host_later(array)
    if not array.flags.c_contiguous:  # as a scan's result may be. UCX sends the bytes as they lie
        array = dense_copy(array)
    with (gpu := runtime.gpu_of(array)).current():
        wait = gpu.mark()
    return lambda: wait() or array


def fill_from_host(target: Array, fill: Callable[[np.ndarray], None]) -> None:
    """Has `fill` write a dense GPU array's values to pinned memory, and queues their copy."""
    with (gpu := runtime.gpu_of(target)).current():
        fill(host := gpu.pinned(target.shape, target.dtype))
        gpu.write_later(target, host)


def for_another_thread(array: Array) -> Array:
    """Returns `array` once any other thread's work on it would come after this thread's."""
    return finished(array) if is_on_gpu(array) and runtime.gpu_of(array).has_own_stream() else array


def stack(arrays: Sequence[Array], axis: int) -> Array:
    if not runtime.is_device_array(arrays[0]):
        return np.stack(arrays, axis)
    with (gpu := runtime.gpu_of(arrays[0])).current():
        return gpu.stack(arrays, axis)


def take(array: Array, indices: np.ndarray, axis: int = -1) -> Array:
    if not is_on_gpu(array):
        return array.take(indices, axis)
    with (gpu := runtime.gpu_of(array)).current():
        return gpu.take(array, indices, axis)


def put(array: Array, indices: np.ndarray, axis: int, values: Array) -> None:
    """The reverse of `take`, wherever the values lie."""
    if not is_on_gpu(array):
        array[(slice(None),) * axis + (indices,)] = to_host(values)
        return
    with (gpu := runtime.gpu_of(array)).current():
        gpu.put(array, indices, axis, to_gpu(values, gpu))


def any_along(array: Array, axis: int) -> np.ndarray:
    """For each index of an axis, whether anything there is not zero."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    if not is_on_gpu(array):
        return array.any(others)
    with (gpu := runtime.gpu_of(array)).current():
        return gpu.download(gpu.any(array, others))


def empty_beside(model: Array, shape: Shape) -> Array:
    if not is_on_gpu(model):
        return np.empty(shape, model.dtype)
    with (gpu := runtime.gpu_of(model)).current():
        return gpu.empty(shape, model.dtype)


def dense_copy(array: Array) -> Array:
    """A copy in C order, where the array lies."""
    if not is_on_gpu(array):
        return array.copy()
    assign(dense := empty_beside(array, array.shape), array)
    return dense


def zeros_beside(model: Array, shape: Shape) -> Array:
    if not is_on_gpu(model):
        return np.zeros(shape, model.dtype)
    with (gpu := runtime.gpu_of(model)).current():
        return gpu.zeros(shape, model.dtype)


def field_view(records: Array, declared: np.dtype, name: str) -> Array:
    """`records[name]`, which CuPy refuses for a field that is unaligned or has a shape."""
    if not runtime.is_device_array(records):
        return records[name]
    record = records.dtype if records.dtype.names else declared
    field, offset = record[name], field_offset(record, name)
    inner = np.empty(field.shape, field.base)
    return runtime.gpu_of(records).view(
        records, records.shape + inner.shape, inner.dtype, offset, records.strides + inner.strides
    )


def broadcast(array: Array, shape: Shape) -> Array:
    if array.shape == shape:
        return array
    if not runtime.is_device_array(array):
        return np.broadcast_to(array, shape)
    np.broadcast_to(np.broadcast_to(0, array.shape), shape)  # which raises if it doesn't fit
    steps = [0 if n == 1 else stride for n, stride in zip(array.shape, array.strides, strict=True)]
    strides = (0,) * (len(shape) - len(steps)) + tuple(steps)
    return runtime.gpu_of(array).view(array, shape, array.dtype, 0, strides)
