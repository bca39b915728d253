"""Makes Dask's spilling and CuPy's allocations agree."""

import sys
from functools import cache
from typing import Any

import numpy as np
from distributed.protocol import cuda_deserialize, dask_deserialize


@cache
def share_one_gpu_allocator() -> None:
    """On a dask-cuda worker, lets a chunk come back into the memory that a spilled one left.

    Dask allocates through RMM or numba, and CuPy through its pool. Each keeps what is freed, so
    on a full card one of them starves.
    """
    import cupy

    pool = cupy.get_default_memory_pool()
    if cupy.cuda.get_allocator() == pool.malloc and _rmm_is_set_up():
        from rmm.allocators.cupy import rmm_cupy_allocator

        cupy.cuda.set_allocator(rmm_cupy_allocator)
    # Asking for one of Dask's CuPy functions registers them all, which must come before ours.
    rebuild = cuda_deserialize.dispatch(cupy.ndarray)

    @dask_deserialize.register(cupy.ndarray)
    def load(header: dict[str, Any], frames: list[Any]) -> Any:
        if cupy.cuda.get_allocator() != pool.malloc:
            pool.free_all_blocks()  # left by chunks from before the change
        [frame] = frames
        host = np.frombuffer(frame, np.uint8)
        on_gpu = cupy.empty(host.shape, np.uint8)
        on_gpu.set(host)
        return rebuild(header, [on_gpu])


def _rmm_is_set_up() -> bool:
    """Whether the worker was given a pool, or another of dask-cuda's `rmm_` options."""
    rmm = sys.modules.get("rmm")
    return rmm is not None and not isinstance(
        rmm.mr.get_current_device_resource(), rmm.mr.CudaMemoryResource
    )
