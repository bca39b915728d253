"""Says where arrays lie, and moves them and their elements. The layers above know no CuPy."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from mgreduce._backends.cuda import runtime, staging
from mgreduce._core.dtypes import field_offset
from mgreduce._core.request import Array, Shape


def is_on_gpu(array: object) -> bool:
    return runtime.is_device_array(array)


def require_gpu() -> None:
    runtime.require_gpu()


def gpu_number(array: Array = None) -> int:
    """Of the GPU that holds `array`, or else of the current one."""
    return (runtime.gpu_of(array) if is_on_gpu(array) else runtime.current_gpu()).number


def using_gpu(number: int) -> AbstractContextManager[Any]:
    return runtime.on_gpu(number)


def empty(shape: Shape, dtype: np.dtype, on_gpu: bool) -> Array:
    return runtime.current_gpu().empty(shape, dtype) if on_gpu else np.empty(shape, dtype)


def borrow(foreign: object) -> Array:
    return runtime.borrow(foreign)


def to_host(array: Array) -> Array:
    if not runtime.is_device_array(array):
        return array
    gpu = runtime.gpu_of(array)
    with gpu.current():
        return gpu.download(array)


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
    with runtime.gpu_of(target).current():
        target[...] = beside(values, target)


def stack_last(arrays: Sequence[Array]) -> Array:
    if not runtime.is_device_array(arrays[0]):
        return np.stack(arrays, axis=-1)
    gpu = runtime.gpu_of(arrays[0])
    with gpu.current():
        return gpu.stack_last(arrays)


def take_last(array: Array, indices: np.ndarray) -> Array:
    if not runtime.is_device_array(array):
        return array[..., indices]
    gpu = runtime.gpu_of(array)
    with gpu.current():
        return gpu.take_last(array, indices)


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
