"""The hardware and the libraries that figures are measured with."""

import importlib
import os
import platform
import sys
from types import ModuleType
from typing import Any

import numpy as np

_LIBRARIES = (
    *("mgreduce", "numpy", "dask", "distributed", "dask_cuda", "cupy"),
    *("torch", "jax", "zarr", "h5py", "tifffile", "flox", "numbagg", "bottleneck"),
)


class BenchmarkError(Exception):
    """The benchmark can't run as asked. The message gives the cause and the cure."""


class UnsupportedCaseError(Exception):
    """A peer can't take an array in place, lacks the operation, or would take too long."""


def array_module(on_gpu: bool = True) -> ModuleType:
    return importlib.import_module("cupy" if on_gpu else "numpy")


def module_of(array: Any) -> ModuleType:
    return array_module(on_gpu=not isinstance(array, np.ndarray))


def count_gpus(alternative: str) -> int:
    """Raises an error if there is none. `alternative` tells the user what runs without one."""
    try:
        return array_module().cuda.runtime.getDeviceCount()
    except ImportError as error:
        raise BenchmarkError(
            f"this benchmark needs CuPy, which doesn't import ({error}). "
            f"Install the cuda12 or cuda13 extra, or {alternative}."
        ) from error
    except RuntimeError as error:
        raise BenchmarkError(
            f"this benchmark needs an NVIDIA GPU, and CUDA finds none ({error}). "
            f"Check the driver with nvidia-smi, or {alternative}."
        ) from error


def gpu_name() -> str:
    cuda = array_module().cuda
    return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()


def cpu_name() -> str:
    return f"{platform.machine()} CPU, {os.cpu_count()} cores"


def wait_for_gpu(_result: object = None) -> None:
    import cupy  # This is timed, and the statement is quicker than `array_module`.

    cupy.cuda.runtime.deviceSynchronize()


def empty_gpu_pool() -> None:
    array_module().get_default_memory_pool().free_all_blocks()


def library_versions() -> dict[str, str]:
    """The versions of the libraries that the run has imported."""
    loaded = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {name: str(module.__version__) for name, module in loaded.items() if module}
    return {"python": platform.python_version(), **versions}
