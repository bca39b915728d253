"""Puts test data on a back end, in exactly the memory layout that it has on the host."""

from dataclasses import dataclass

import dask
import dask.array as da
import emulation
import numpy as np
from numpy.lib.array_utils import byte_bounds

import mgreduce
from mgreduce._backends import moving
from mgreduce._backends.cuda import runtime


@dataclass
class Backend:
    name: str

    def put(self, host):
        """The same values and strides, at the same address modulo 16."""
        host = np.asarray(host)
        if self.name == "cpu":
            return host
        if host.size == 0:
            return moving.to_gpu(host)
        low, high = byte_bounds(host)
        lead = low % 16
        offset = lead + host.ctypes.data - low
        raw = np.zeros(lead + high - low, np.uint8)
        np.ndarray(host.shape, host.dtype, raw, offset, host.strides)[...] = host
        memory = moving.to_gpu(raw)
        if self.name == "gpu":
            import cupy

            return cupy.ndarray(host.shape, host.dtype, memory.data + offset, host.strides)
        array = type(memory)(host.shape, host.dtype, memory, offset, host.strides)
        array.number = memory.number
        return array

    def chunked(self, host, chunks):
        """A Dask array whose chunks are views of one array on the back end."""
        whole = self.put(host)
        chunks = da.core.normalize_chunks(chunks, whole.shape)
        name = f"input-{np.random.default_rng().bytes(16).hex()}"
        indices = np.ndindex(*map(len, chunks))
        boxes = da.core.slices_from_chunks(chunks)
        graph = {(name, *i): whole[(*box, ...)] for i, box in zip(indices, boxes, strict=True)}
        # Dask computes with the meta, and CuPy's own kernels know only the native byte order.
        declared = whole.dtype if self.name == "cpu" else whole.dtype.newbyteorder("=")
        meta = self.put(np.empty((0,) * whole.ndim, declared))
        return da.Array(graph, name, chunks, meta=meta)

    def holds(self, result):
        """Whether `result` is of this back end's array type."""
        return runtime.is_device_array(result) == (self.name != "cpu")


class DryGpu(emulation.Gpu):
    """A GPU of any size that notes its launches and runs none, so nothing is compiled."""

    def __init__(self):
        super().__init__(0, processors=132)
        self.kernel = lambda source: _DryKernel(self, source)
        self.shared_bytes, self.shared_bytes_used = 113 << 10, []

    def empty(self, shape, dtype):
        # Pages that nobody touches take no memory.
        return np.empty(shape, dtype).view(emulation.DeviceArray)

    zeros = empty

    def clear(self, address, size):
        pass

    def tickets(self):
        return 0


@dataclass
class _DryKernel:
    gpu: DryGpu
    source: str

    def blocks_per_processor(self, threads, shared_bytes):
        return min(2048 // threads, 32)

    def launch(self, grid, block, shared_bytes, arguments):
        self.gpu.launches.append(emulation.Launched(self.source, grid, block))
        self.gpu.shared_bytes_used.append(shared_bytes)


def fetch(result):
    """Any result, computed and on the host."""
    result = mgreduce.to_host(result)
    return result.compute(scheduler="sync") if isinstance(result, da.Array) else result


def chunks_of(result):
    """A Dask array's chunks as its tasks made them, before any concatenation."""
    return dask.compute(*result.to_delayed().ravel(), scheduler="sync")
