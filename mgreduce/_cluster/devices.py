"""Decides which device does the work, and where its results then lie."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import dask.array as da
from distributed import Client, Worker

from mgreduce._backends import moving, spilling
from mgreduce._backends.dispatch import Device, check_device
from mgreduce._compat import workers
from mgreduce._compat.graphs import meta_of
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._core.request import Array


class DeviceChoice(NamedTuple):
    asked: Device
    results_on_gpu: bool
    home: int  # the caller's GPU. Tasks run in other threads, which start on GPU 0

    def on_worker(self, is_cuda: bool) -> Device:
        """Host data goes to the GPU on a dask-cuda worker."""
        return "gpu" if is_cuda and self.asked == "auto" else self.asked

    def for_decoding_on_gpu(self) -> "DeviceChoice":
        """Values that a GPU decodes are folded there too."""
        if self.asked == "cpu":
            raise ValueError('device="cpu" contradicts the file\'s decode="gpu": leave one out')
        with suppress(GpuUnavailableError):  # A client needs no GPU.
            if self.asked == "auto" and not self.results_on_gpu:
                return self._replace(asked="gpu", home=moving.gpu_number())
        return self._replace(asked="gpu")

    @contextmanager
    def entered(self, worker: Worker | None) -> Iterator[Device]:
        """Selects the GPU in the thread that does the work. A cluster's worker uses its own."""
        if is_cuda := worker is not None and workers.is_cuda_worker(worker):
            spilling.share_one_gpu_allocator()
        with moving.using_gpu(0 if worker else self.home):
            yield self.on_worker(is_cuda)


def choose_device(device: Any, data: Array) -> DeviceChoice:
    check_device(device)
    on_gpu = moving.is_on_gpu(meta := meta_of(data))
    if on_gpu or device == "gpu":
        with suppress(GpuUnavailableError):  # A client needs no GPU.
            home = moving.gpu_number(meta)
            stays_off_gpu = isinstance(data, da.Array) and is_left_to_workers(home)
            return DeviceChoice(device, on_gpu and not stays_off_gpu, home)
    return DeviceChoice(device, on_gpu, 0)


def is_left_to_workers(gpu: int) -> bool:
    """Whether this process is a cluster's client, and the GPU admits only one process.

    Even a lazy CuPy scalar takes a context here, which would fail or would lock a worker out.
    """
    if not moving.is_exclusive(gpu) or workers.this_worker():
        return False
    return isinstance(workers.scheduling_client(), Client)
