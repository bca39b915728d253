"""The few steps around a reduction that only move elements, for NumPy and CuPy arrays alike."""

from collections.abc import Sequence

import numpy as np

from mgreduce._backends.cuda import runtime
from mgreduce._core.dtypes import field_offset
from mgreduce._core.request import Array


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
