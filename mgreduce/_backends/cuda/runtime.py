"""Every call into CuPy that touches a device. CuPy is imported only once a GPU is needed."""

from __future__ import annotations

import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, cached_property
from math import prod
from typing import Any

import numpy as np

from mgreduce._backends.cuda.compile import cached_kernel
from mgreduce._backends.cuda.config import MOST_SHARED_BYTES
from mgreduce._backends.cuda.driver import install_advice
from mgreduce._backends.cuda.source import KERNEL_NAME
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._core.request import Array, Shape

TICKETS = 2048  # one for each block. With more blocks, the GPU is full without splits
_SMALL_UPLOAD_BYTES = 16 << 10
_ALREADY_CURRENT = nullcontext()
_SHARED_COMPUTE_MODE = 0  # cudaComputeModeDefault
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUDA's device attributes, which CuPy doesn't name


class Kernel:
    def __init__(self, image: bytes, most_shared_bytes: int) -> None:
        from cupy.cuda import Module

        module = Module()
        module.load(image)
        self._function = module.get_function(KERNEL_NAME)
        self._most_shared_bytes = most_shared_bytes

    def blocks_per_processor(self, threads: int, shared_bytes: int) -> int:
        """How many such blocks fit. It also permits the kernel that much shared memory."""
        from cupy.cuda import Device, driver

        Device().use()  # the driver needs a context, which a new thread lacks
        if shared_bytes > MOST_SHARED_BYTES:
            more = driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            driver.funcSetAttribute(self._function.ptr, more, self._most_shared_bytes)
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
    """A buffer in pinned host memory, and one of the same size on the device."""

    def __init__(self, size: int, copy_stream: Any) -> None:
        from cupy import cuda, get_default_memory_pool

        self._cuda, self._copy_stream = cuda, copy_stream
        self.host = np.frombuffer(cuda.alloc_pinned_memory(size), np.uint8, size)
        # A slot lasts, so it mustn't be cut from a large cached block, which it would pin.
        get_default_memory_pool().free_all_blocks()
        self._memory = cuda.alloc(size)
        # A pool hands out memory that kernels queued on this stream may still be using.
        cuda.get_current_stream().synchronize()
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
        """Marks the slot as free from when the current stream has come this far."""
        self._consumed.record()

    def wait(self) -> None:
        self._consumed.synchronize()


class SideStream:
    """A stream whose work runs beside that of the current one."""

    def __init__(self) -> None:
        from cupy import cuda

        self._cuda, self._stream = cuda, cuda.Stream(non_blocking=True)
        self.handle: int = self._stream.ptr

    def entered(self) -> AbstractContextManager[Any]:
        """Makes this stream current. Its work waits for all that the current one has queued."""
        (reached := self._cuda.Event(disable_timing=True)).record()
        self._stream.wait_event(reached)
        return self._stream

    def is_idle(self) -> bool:
        return bool(self._stream.done)

    def wait(self) -> None:
        self._stream.synchronize()


class Gpu:
    """One device, with the kernels loaded on it. Its methods expect it to be `current()`."""

    def __init__(self, number: int) -> None:
        import cupy

        self._cupy = cupy
        self.number = number

        # CuPy's `Device` makes the GPU current to ask about it, which starts a context there.
        cuda = cupy.cuda.runtime

        def attribute(code: int) -> int:
            return cuda.deviceGetAttribute(code, number)

        self.processors = attribute(cuda.cudaDevAttrMultiProcessorCount)
        # What a block may take and leave room for a second one. The driver keeps 1 KiB for each.
        half = attribute(cuda.cudaDevAttrMaxSharedMemoryPerMultiprocessor) // 2 - 1024
        self.shared_bytes = max(half, MOST_SHARED_BYTES)
        self.is_exclusive = attribute(cuda.cudaDevAttrComputeMode) != _SHARED_COMPUTE_MODE
        self._architecture = 10 * attribute(_CAPABILITY_MAJOR) + attribute(_CAPABILITY_MINOR)
        self._kernels: dict[str, Kernel] = {}
        self._of_thread = threading.local()
        self._being_read: deque[tuple[Any, np.ndarray]] = deque()

    @cached_property
    def memory(self) -> int:
        return int(self._cupy.cuda.Device(self.number).mem_info[1])

    def current(self) -> AbstractContextManager[Any]:
        if self._cupy.cuda.runtime.getDevice() == self.number:
            return _ALREADY_CURRENT
        return self._cupy.cuda.Device(self.number)

    def kernel(self, source: str) -> Kernel:
        if source not in self._kernels:
            self._kernels[source] = Kernel(
                cached_kernel(source, self._architecture), self.shared_bytes
            )
        return self._kernels[source]

    def empty(self, shape: Shape, dtype: Any) -> Array:
        return self._cupy.ndarray(shape, dtype)

    def zeros(self, shape: Shape, dtype: Any) -> Array:
        return self._cupy.zeros(shape, dtype)

    def clear(self, address: int, size: int) -> None:
        cuda = self._cupy.cuda
        cuda.runtime.memsetAsync(address, 0, size, cuda.get_current_stream().ptr)

    def tickets(self) -> int:
        """The address of counters for a launch's finished splits. Each launch leaves them at zero.

        Only launches on one stream can share them. They are also kept per thread, since the handle
        of a thread's default stream is the same in all threads.
        """
        by_stream, stream = vars(self._of_thread), self._cupy.cuda.get_current_stream().ptr
        if stream not in by_stream:
            by_stream[stream] = self.zeros((TICKETS,), np.uint32)
        return by_stream[stream].data.ptr

    def flag(self) -> tuple[np.ndarray, int]:
        """Returns a false flag in host memory, and the address at which a kernel can set it."""
        memory = self._cupy.cuda.alloc_pinned_memory(1)
        flag = np.ndarray((), bool, memory)
        flag[()] = False
        return flag, memory.ptr

    def upload(self, array: np.ndarray) -> Array:
        flags, cuda = array.flags, self._cupy.cuda
        if flags.owndata and flags.c_contiguous and 0 < array.nbytes <= _SMALL_UPLOAD_BYTES:
            # CUDA takes its own copy of pageable memory before it returns, in a third of the time
            # that CuPy takes to pin one.
            copy, stream = self.empty(array.shape, array.dtype), cuda.get_current_stream().ptr
            kind = cuda.runtime.memcpyHostToDevice
            cuda.runtime.memcpyAsync(copy.data.ptr, array.ctypes.data, array.nbytes, kind, stream)
            return copy
        if array.ndim:
            return self._cupy.asarray(array)
        # CuPy would fill it with the value, and lose the sign of a zero.
        number = self.empty((), array.dtype)
        number.set(array.copy())
        return number

    def download(self, array: Array) -> np.ndarray:
        return self._cupy.asnumpy(array, order="A")

    def pinned(self, shape: Shape, dtype: np.dtype) -> np.ndarray:
        """Host memory from CuPy's pool, which a large copy reaches several times as fast."""
        memory = self._cupy.cuda.alloc_pinned_memory(prod(shape) * dtype.itemsize)
        return np.frombuffer(memory, dtype, prod(shape)).reshape(shape)

    def download_later(self, array: Array) -> Callable[[], np.ndarray]:
        host = array.get(out=self.pinned(array.shape, array.dtype), blocking=False)
        wait = self.mark()
        weakref.finalize(host, wait)  # or the pool could hand it out while the GPU writes to it
        return lambda: wait() or host

    def mark(self) -> Callable[[], Any]:
        """Gives a function that waits until the current stream has come this far."""
        event = self._cupy.cuda.Event(disable_timing=True)
        event.record()
        return event.synchronize

    def write(self, target: Array, host: np.ndarray) -> None:
        target.set(host)

    def write_later(self, target: Array, pinned: np.ndarray) -> None:
        """Queues a copy from pinned memory, and keeps that memory until the copy is done.

        Waiting here could take milliseconds, while another process has its turn on the GPU.
        """
        target.set(pinned)
        (copied := self._cupy.cuda.Event(disable_timing=True)).record()
        self._being_read.append((copied, pinned))
        with suppress(IndexError):  # Other threads may take some meanwhile.
            while (oldest := self._being_read.popleft())[0].done:
                pass
            self._being_read.appendleft(oldest)

    def has_own_stream(self) -> bool:
        """Whether this thread's stream differs from the default one, which threads share."""
        return bool(self._cupy.cuda.get_current_stream().ptr)

    def synchronize(self) -> None:
        self._cupy.cuda.get_current_stream().synchronize()

    def free_memory(self) -> int:
        """The bytes that no process holds, and those that CuPy's pool keeps for reuse."""
        unheld, _ = self._cupy.cuda.runtime.memGetInfo()
        return int(unheld + self._cupy.get_default_memory_pool().free_bytes())

    def side_stream(self) -> SideStream:
        return SideStream()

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

    def stack(self, arrays: Sequence[Array], axis: int) -> Array:
        return self._cupy.stack(arrays, axis)

    def take(self, array: Array, indices: np.ndarray, axis: int) -> Array:
        return array.take(self._cupy.asarray(indices), axis)

    def put(self, array: Array, indices: np.ndarray, axis: int, values: Array) -> None:
        array[(slice(None),) * axis + (self._cupy.asarray(indices),)] = values

    def any(self, array: Array, axes: Shape) -> Array:
        return array.any(axes)

    def with_library(self, function: Callable[..., Any], arrays: Iterable[Sequence[Array]]) -> Any:
        """Calls a function that is written for both NumPy and CuPy: see `sorting.select`."""
        return function(self._cupy, self.download, arrays)

    @staticmethod
    def address(array: Array) -> int:
        return array.data.ptr


@cache
def numbered(number: int) -> Gpu:
    return Gpu(number)


def is_device_array(array: object) -> bool:
    cupy = sys.modules.get("cupy")
    return isinstance(array, getattr(cupy, "ndarray", ()))


def gpu_of(array: Array) -> Gpu:
    return numbered(array.data.device_id)


def on_gpu(number: int) -> AbstractContextManager[Any]:
    """Makes a GPU current. Every thread starts on 0, which thus needs neither CuPy nor a GPU."""
    return numbered(number).current() if number else _ALREADY_CURRENT


def current_gpu() -> Gpu:
    return numbered(require_gpu().cuda.runtime.getDevice())


class _Loan:
    """Keeps another library's array until the work queued on it is done.

    DLPack and the CUDA array interface order streams only on entry. The owner may overwrite or
    reuse the memory, on a stream that we can't know, as soon as we let go. So letting go waits.
    """

    def __init__(self, view: Array, stream: Any) -> None:
        self._view, self._stream = view, stream

    def __del__(self) -> None:
        with self._view.device:
            self._stream.synchronize()


def borrow(foreign: Any) -> Array:
    """A CuPy view of another library's GPU array, on the device that holds it."""
    cupy = require_gpu()
    if hasattr(foreign, "__dlpack__"):
        view = cupy.from_dlpack(foreign)
    else:
        address = foreign.__cuda_array_interface__["data"][0]  # 0 for an empty array
        number = cupy.cuda.runtime.pointerGetAttributes(address).device if address else None
        with cupy.cuda.Device(number):  # from any other, CuPy would copy it
            view = cupy.asarray(foreign)
    with view.device:
        if not view.size:
            return cupy.empty(view.shape, view.dtype)
        loan = _Loan(view, cupy.cuda.get_current_stream())
        memory = cupy.cuda.UnownedMemory(view.data.ptr, view.nbytes, loan, view.device.id)
        return cupy.ndarray(
            view.shape, view.dtype, cupy.cuda.MemoryPointer(memory, 0), view.strides
        )


def require_gpu() -> Any:
    """CuPy, once it is known to have a device. Starts no CUDA context."""
    try:
        import cupy
    except ImportError as error:
        raise GpuUnavailableError(
            f"A GPU was asked for, but CuPy can't be imported ({error}). "
            f'Pass device="cpu", or {install_advice()}.'
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuUnavailableError(
            f"A GPU was asked for, but CUDA finds no usable driver or device ({error}). Check "
            'nvidia-smi and CUDA_VISIBLE_DEVICES, or pass device="cpu".'
        ) from error
    return cupy
