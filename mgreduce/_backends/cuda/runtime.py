"""Every call into CuPy that touches a device. CuPy is imported only once a GPU is needed."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, cached_property
from typing import Any

import numpy as np

from mgreduce._backends.cuda.compile import cached_cubin
from mgreduce._backends.cuda.source import KERNEL_NAME
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._core.request import Array, Shape

_ALREADY_CURRENT = nullcontext()


class Kernel:
    def __init__(self, cubin: bytes) -> None:
        from cupy.cuda import Module

        module = Module()
        module.load(cubin)
        self._function = module.get_function(KERNEL_NAME)

    def blocks_per_processor(self, threads: int, shared_bytes: int) -> int:
        from cupy.cuda import Device, driver

        Device().use()  # the driver needs a context, which a new thread lacks
        return int(
            driver.occupancyMaxActiveBlocksPerMultiprocessor(
                self._function.ptr, threads, shared_bytes
            )
        )

    def launch(self, grid: Shape, block: Shape, shared_bytes: int, arguments: bytes) -> None:
        """Queues the kernel on the current stream."""
        # CuPy passes a NumPy array of one element by value.
        by_value = np.frombuffer(arguments, _opaque(len(arguments)))
        self._function(grid, block, (by_value,), shared_bytes)


@cache
def _opaque(size: int) -> np.dtype:
    return np.dtype((np.void, size))


class Slot:
    """A pinned buffer with a twin on the device."""

    def __init__(self, size: int, copy_stream: Any) -> None:
        from cupy import cuda

        self._cuda, self._copy_stream = cuda, copy_stream
        self.host = np.frombuffer(cuda.alloc_pinned_memory(size), np.uint8, size)
        # Not from the pool, which hands out memory that queued kernels may still be using.
        self._memory = cuda.Memory(size)
        self.address: int = self._memory.ptr
        self._copied = cuda.Event(disable_timing=True)
        self._consumed = cuda.Event(disable_timing=True)

    def send(self, size: int) -> None:
        """Copies to the device beside the current stream, whose later work waits for it."""
        runtime, stream = self._cuda.runtime, self._copy_stream
        source = self.host.ctypes.data
        runtime.memcpyAsync(self.address, source, size, runtime.memcpyHostToDevice, stream.ptr)
        self._copied.record(stream)
        self._cuda.get_current_stream().wait_event(self._copied)

    def release(self) -> None:
        """The slot is free once the current stream has come this far."""
        self._consumed.record()

    def wait(self) -> None:
        self._consumed.synchronize()


class Gpu:
    """One device, with the kernels loaded on it. Its methods expect it to be `current()`."""

    def __init__(self, number: int) -> None:
        import cupy

        self._cupy = cupy
        self.number = number
        device = cupy.cuda.Device(number)
        self.processors: int = device.attributes["MultiProcessorCount"]
        self._architecture = int(device.compute_capability)
        self._kernels: dict[str, Kernel] = {}

    def current(self) -> AbstractContextManager[Any]:
        if self._cupy.cuda.runtime.getDevice() == self.number:
            return _ALREADY_CURRENT
        return self._cupy.cuda.Device(self.number)

    def kernel(self, source: str) -> Kernel:
        if source not in self._kernels:
            self._kernels[source] = Kernel(cached_cubin(source, self._architecture))
        return self._kernels[source]

    def empty(self, shape: Shape, dtype: Any) -> Array:
        return self._cupy.ndarray(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        return self._cupy.zeros(shape, dtype)

    def upload(self, array: np.ndarray) -> Array:
        if not array.ndim:  # CuPy would fill it with the value, and lose the sign of a zero
            return self._cupy.asarray(array.reshape(1)).reshape(())
        return self._cupy.asarray(array)

    def download(self, array: Array) -> np.ndarray:
        return self._cupy.asnumpy(array, order="A")

    def slot(self, size: int) -> Slot:
        return Slot(size, self._copy_stream)

    @cached_property
    def _copy_stream(self) -> Any:
        return self._cupy.cuda.Stream(non_blocking=True)

    def copy(self, target: int, source: int, size: int) -> None:
        cuda = self._cupy.cuda
        kind, stream = cuda.runtime.memcpyDeviceToDevice, cuda.get_current_stream()
        cuda.runtime.memcpyAsync(target, source, size, kind, stream.ptr)

    def view(self, array: Array, shape: Shape, dtype: Any, offset: int, strides: Shape) -> Array:
        start = array.data + offset if array.size else array.data
        return self._cupy.ndarray(shape, dtype, start, strides)

    def stack_last(self, arrays: Sequence[Array]) -> Array:
        return self._cupy.stack(arrays, axis=-1)

    def take_last(self, array: Array, indices: np.ndarray) -> Array:
        return array.take(self._cupy.asarray(indices), axis=-1)

    @staticmethod
    def address(array: Array) -> int:
        return array.data.ptr


@cache
def _gpu(number: int) -> Gpu:
    return Gpu(number)


def is_device_array(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(array, getattr(cupy, "ndarray", ()))


def gpu_of(array: Array) -> Gpu:
    return _gpu(array.data.device_id)


def empty_meta(ndim: int, dtype: np.dtype) -> Array:
    """What Dask takes to mean chunks on a GPU."""
    return current_gpu().empty((0,) * ndim, dtype)


def current_gpu() -> Gpu:
    return _gpu(require_gpu().cuda.runtime.getDevice())


def as_device_array(foreign: object) -> Array:
    """A CuPy view of another library's GPU array."""
    cupy = require_gpu()
    return cupy.from_dlpack(foreign) if hasattr(foreign, "__dlpack__") else cupy.asarray(foreign)


def require_gpu() -> Any:
    """CuPy, once it is known to have a device. Starts no CUDA context."""
    try:
        import cupy
    except ImportError as error:
        raise GpuUnavailableError(
            f"A GPU was asked for, but CuPy can't be imported ({error}). Run pip install "
            '"mgreduce[cuda13]", or "mgreduce[cuda12]" with a driver older than 580, or pass '
            'device="cpu".'
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuUnavailableError(
            f"A GPU was asked for, but CUDA finds no usable driver or device ({error}). Check "
            'nvidia-smi and CUDA_VISIBLE_DEVICES, or pass device="cpu".'
        ) from error
    return cupy
