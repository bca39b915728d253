"""Puts test data on a back end, in exactly the memory layout that it has on the host."""

from dataclasses import dataclass

import dask.array as da
import numpy as np
from numpy.lib.array_utils import byte_bounds

import mgreduce
from mgreduce._backends import dispatch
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
            return dispatch.to_gpu(host)
        low, high = byte_bounds(host)
        lead = low % 16
        offset = lead + host.ctypes.data - low
        raw = np.zeros(lead + high - low, np.uint8)
        np.ndarray(host.shape, host.dtype, raw, offset, host.strides)[...] = host
        memory = dispatch.to_gpu(raw)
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
        meta = self.put(np.empty((0,) * whole.ndim, whole.dtype))
        return da.Array(graph, name, chunks, meta=meta)

    def holds(self, result):
        """Whether `result` is of this back end's array type."""
        return runtime.is_device_array(result) == (self.name != "cpu")


def fetch(result):
    """Any result, computed and on the host."""
    result = mgreduce.to_host(result)
    return result.compute(scheduler="sync") if isinstance(result, da.Array) else result
