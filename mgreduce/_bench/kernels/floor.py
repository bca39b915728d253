"""The floor: the time to move a case's bytes at the bandwidth of a kernel that only reads."""

import functools
from importlib import resources
from typing import Any

import numpy as np

from mgreduce._bench.machine import array_module, wait_for_gpu
from mgreduce._bench.timing import Call, median_seconds

_VECTOR_BYTES = 16
_BLOCK_SIZES = (256, 512, 1024)
_WAVES = (1, 2, 8, 32)  # The grid, in multiples of the blocks that the GPU holds at once.
_TRIAL_CALLS = 8


def kernel_source() -> str:
    return resources.files(__package__).joinpath("floor.cu").read_text(encoding="utf-8")


def read_bandwidth(buffer: Any) -> float:
    """Bytes a second in reading a contiguous, aligned CuPy array, with the best launch size."""
    cupy, kernel = array_module(), _kernel()
    vectors = buffer.nbytes // _VECTOR_BYTES
    arguments = (buffer, np.int64(vectors), cupy.empty(1, np.uint32))
    multiprocessors = buffer.device.attributes["MultiProcessorCount"]
    launches = []
    for threads in _BLOCK_SIZES:
        resident = multiprocessors * cupy.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(
            kernel.kernel.ptr, threads, 0
        )
        for waves in _WAVES:
            start = functools.partial(kernel, (resident * waves,), (threads,), arguments)
            launches.append(Call(start, wait_for_gpu))

    # An idle GPU needs a few milliseconds to raise its clocks.
    median_seconds(launches[0], rounds=1)
    best = min(launches, key=lambda launch: median_seconds(launch, _TRIAL_CALLS, rounds=1))
    return vectors * _VECTOR_BYTES / median_seconds(best)


@functools.cache
def _kernel() -> Any:
    return array_module().RawKernel(kernel_source(), "read_only")
