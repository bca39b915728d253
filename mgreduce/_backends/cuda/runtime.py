"""Every call into CuPy that touches a device. CuPy is imported only once a GPU is needed."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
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
        from cupy.cuda import driver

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
        return self._cupy.asarray(array)

    def download(self, array: Array) -> np.ndarray:
        return self._cupy.asnumpy(array, order="A")

    def broadcast(self, array: Array, shape: Shape) -> Array:
        return self._cupy.broadcast_to(array, shape)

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
            f"A GPU was asked for, but CuPy can't be imported ({error}). Install mgreduce with "
            'the extra for your driver, pip install ".[cuda13]" or ".[cuda12]", or pass '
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
