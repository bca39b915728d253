"""A GPU for machines without one: the real headers and planner, run by g++ on the CPU."""

import ctypes
import hashlib
import os
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from contextlib import contextmanager, nullcontext
from functools import cache
from math import prod
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mgreduce._backends import spilling
from mgreduce._backends.cuda import runtime
from mgreduce._backends.cuda.compile import headers
from mgreduce._backends.cuda.config import THREADS
from mgreduce._backends.cuda.source import KERNEL_NAME

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build" / "emulation"
FLAGS = ["-std=c++20", "-shared", "-fPIC", "-ffp-contract=off", "-w", f"-I{HERE}"]

_one_grid_at_a_time = threading.Lock()
_allocations = weakref.WeakValueDictionary()


class DeviceArray(np.ndarray):
    """Stands for a CuPy array. Host code that computes with one has forgotten to download it."""

    __array_priority__ = 100

    def __array_ufunc__(self, ufunc, method, *inputs, **keywords):
        # Dask finds out what type a step gives by trying it on an empty array.
        if all(
            frame.f_code.co_name != "compute_meta"
            for frame, _ in traceback.walk_stack(sys._getframe())
        ):
            raise TypeError(f"the host computes {ufunc.__name__} of an array on the GPU")
        plain = [np.asarray(own) if isinstance(own, DeviceArray) else own for own in inputs]
        return np.asarray(getattr(ufunc, method)(*plain, **keywords)).view(DeviceArray)

    def __array_function__(self, function, *call):
        if "subok" in call[-1]:
            raise TypeError(f"CuPy's {function.__name__} takes no subok")
        result = super().__array_function__(function, *call)
        if function is np.concatenate:  # as in a rechunk
            return GPUS[self.number].upload(np.asarray(result))
        if function in (np.where, np.broadcast_to) and type(result) is np.ndarray:
            result = result.view(DeviceArray)
            result.number = self.number
        return result

    def __array_finalize__(self, parent):
        self.number = getattr(parent, "number", 0)

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        return super().__getitem__(index if any(i is ... for i in index) else (*index, ...))


@cache
def _header_folder():
    texts = headers() | {path.name: path.read_text() for path in HERE.glob("*.*h")}
    folder = BUILD / hashlib.sha256(repr((sorted(texts.items()), FLAGS)).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in texts.items():
        if not (folder / name).exists():
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as draft:
                draft.write(text)
            Path(draft.name).replace(folder / name)
    return folder


def _build(source, optimisation, mode=ctypes.DEFAULT_MODE):
    folder = _header_folder()
    library = folder / f"{hashlib.sha256(source.encode()).hexdigest()[:16]}.so"
    if not library.exists():
        draft = f"{library}.{os.getpid()}.{threading.get_ident()}"
        command = ["g++", f"-I{folder}", *FLAGS, optimisation, "-xc++", "-", "-o", draft]
        done = subprocess.run(command, input=source, text=True, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr[:4000]
        Path(draft).replace(library)
    return ctypes.CDLL(str(library), mode)


@cache
def _run_grid():
    function = _build((HERE / "scheduler.cpp").read_text(), "-O2", ctypes.RTLD_GLOBAL).run_grid
    function.restype = ctypes.c_char_p
    return function


class Launched(NamedTuple):
    source: str
    grid: tuple
    block: tuple


class Kernel:
    def __init__(self, gpu, source):
        self._gpu, self._source, self._run_grid = gpu, source, _run_grid()
        self._most_shared_bytes = 48 << 10
        self._library = _build(
            f'#include "intrinsics.cuh"\n{source}\n'
            f'extern "C" void entry(const Kernel* kernel) {{ {KERNEL_NAME}(*kernel); }}\n'
            'extern "C" int argument_bytes() { return sizeof(Kernel); }',
            "-O0",
        )

    def blocks_per_processor(self, threads, shared_bytes):
        if shared_bytes > self._most_shared_bytes:
            self._most_shared_bytes = self._gpu.shared_bytes
        return 1024 // threads

    def launch(self, grid, block, shared_bytes, arguments):
        assert self._gpu is current_gpu(), "launched on a device that is not current"
        assert len(arguments) == self._library.argument_bytes() <= 4096
        assert 0 < prod(block) <= THREADS and block[2] <= 64
        assert shared_bytes <= self._most_shared_bytes
        assert 0 < grid[0] < 2**31 and 0 < grid[1] < 2**16
        self._gpu.launches.append(Launched(self._source, grid, block))
        with _one_grid_at_a_time:
            own = [a for a in _allocations.values() if a.number == self._gpu.number]
            ranges = np.array([memory.bounds for memory in own], np.uint64)
            fault = self._run_grid(
                self._library.entry,
                ctypes.create_string_buffer(arguments),
                (ctypes.c_uint * 3)(*grid),
                (ctypes.c_uint * 3)(*block),
                shared_bytes,
                ctypes.c_void_p(ranges.ctypes.data),
                len(ranges),
            )
        assert fault is None, fault


class _Memory:
    """Exactly the bytes asked for, aligned as CUDA aligns them, and filled with rubbish."""

    def __init__(self, size, number):
        self._bytes = np.full(size + 256 + 16, 0xA5, np.uint8)
        start = -(-self._bytes.ctypes.data // 256) * 256
        self.bounds, self.number = (start, start + size), number
        self.__array_interface__ = {"data": (start, False), "shape": (size,), "typestr": "|u1"}
        with _one_grid_at_a_time:
            _allocations[id(self)] = self


_current = threading.local()


class Slot:
    """The twin of runtime.Slot. It spoils its bytes as soon as the real one may lose them."""

    def __init__(self, gpu, size):
        self.host, self._device = np.empty(size, np.uint8), gpu.empty((size,), np.uint8)
        self.address, self._sent, self._free = gpu.address(self._device), 0, True

    def send(self, size):
        assert self._free, "reused without waiting"
        self._device.view(np.ndarray)[:size] = self.host[:size]
        self._sent, self._free = size, False

    def release(self):
        self.host[: self._sent] = self._device.view(np.ndarray)[: self._sent] = 0xA5

    def wait(self):
        self._free = True


class SideStream:
    """The twin of runtime.SideStream. It never admits to being idle, so batches pile up."""

    handle, entered = 0, staticmethod(nullcontext)

    def is_idle(self):
        return False

    def wait(self):
        pass


class Gpu:
    """The twin of runtime.Gpu."""

    def __init__(self, number, processors=3):
        self.number, self.processors, self.memory = number, processors, 80 << 30
        self.launches, self.shared_bytes, self.is_exclusive = [], 64 << 10, False
        self.kernel = cache(lambda source: Kernel(self, source))
        self._tickets = cache(lambda: self.zeros((runtime.TICKETS,), np.uint32))

    @contextmanager
    def current(self):
        before, _current.gpu = current_gpu(), self
        try:
            yield
        finally:
            _current.gpu = before

    def empty(self, shape, dtype):
        assert self is current_gpu(), "allocated on a device that is not current"
        dtype = np.dtype(dtype)
        assert dtype.char not in "gG", "CuPy has no long doubles"
        memory = np.asarray(_Memory(prod(shape) * dtype.itemsize, self.number))
        array = np.ndarray(shape, dtype, memory).view(DeviceArray)
        array.number = self.number
        return array

    def zeros(self, shape, dtype):
        array = self.empty(shape, dtype)
        array.view(np.ndarray)[...] = 0
        return array

    def clear(self, address, size):
        ctypes.memset(address, 0, size)

    def tickets(self):
        assert not self._tickets().view(np.ndarray).any(), "an earlier launch left a ticket"
        return self.address(self._tickets())

    def flag(self):
        flag = self.empty((), bool).view(np.ndarray)
        flag[()] = False
        return flag, flag.ctypes.data

    def upload(self, array):
        fortran = array.flags.f_contiguous and not array.flags.c_contiguous
        copy = self.empty(array.T.shape if fortran else array.shape, array.dtype)
        copy = copy.T if fortran else copy
        copy.view(np.ndarray)[...] = array
        return copy

    def download(self, array):
        return array.view(np.ndarray).copy(order="A")

    def pinned(self, shape, dtype):
        return np.empty(shape, dtype)

    def write_later(self, target, pinned):
        self.write(target, pinned)

    def has_own_stream(self):
        return False

    def download_later(self, array):
        return self.download(array).copy

    def write(self, target, host):
        target.view(np.ndarray)[...] = host

    def synchronize(self):
        pass

    def mark(self):
        return lambda: None

    def free_memory(self):
        with _one_grid_at_a_time:
            held = [a.bounds for a in _allocations.values() if a.number == self.number]
        return self.memory - sum(end - start for start, end in held)

    def side_stream(self):
        return SideStream()

    def slot(self, size):
        return Slot(self, size)

    def copy(self, target, source, size):
        ctypes.memmove(target, source, size)

    def view(self, array, shape, dtype, offset, strides):
        first = array[(*[slice(1)] * array.ndim, None)].view(np.uint8)
        start = first.reshape(-1)[offset : offset + dtype.itemsize].view(dtype)
        return np.lib.stride_tricks.as_strided(start, shape, strides, subok=True)

    def stack(self, arrays, axis):
        return self.upload(np.stack([self.download(array) for array in arrays], axis))

    def take(self, array, indices, axis):
        return self.upload(self.download(array).take(indices, axis))

    def put(self, array, indices, axis, values):
        array.view(np.ndarray)[(slice(None),) * axis + (indices,)] = self.download(values)

    def any(self, array, axes):
        return self.upload(self.download(array).any(axes))

    def with_library(self, function, arrays):
        return function(np, np.asarray, [[*map(self.download, row)] for row in arrays])

    @staticmethod
    def address(array):
        return array.ctypes.data


GPUS = [Gpu(0), Gpu(1)]


def current_gpu():
    return getattr(_current, "gpu", GPUS[0])


def install(monkeypatch):
    monkeypatch.setattr(runtime, "is_device_array", lambda array: isinstance(array, DeviceArray))
    monkeypatch.setattr(runtime, "gpu_of", lambda array: GPUS[array.number])
    monkeypatch.setattr(runtime, "numbered", GPUS.__getitem__)
    monkeypatch.setattr(runtime, "current_gpu", current_gpu)
    monkeypatch.setattr(runtime, "require_gpu", lambda: None)
    monkeypatch.setattr(spilling, "share_one_gpu_allocator", lambda: None)
    for gpu in GPUS:
        gpu.launches.clear()
