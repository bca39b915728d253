"""The hardware and the libraries that figures were measured with."""

import importlib
import os
import platform
import sys
from types import ModuleType

from mgreduce._bench.errors import BenchmarkError

_LIBRARIES = (
    *("mgreduce", "numpy", "dask", "distributed", "dask_cuda", "cupy"),
    *("torch", "jax", "zarr", "h5py", "tifffile", "flox", "numbagg", "bottleneck"),
)


def array_module(on_gpu: bool) -> ModuleType:
    return importlib.import_module("cupy" if on_gpu else "numpy")


def require_cupy(alternative: str) -> ModuleType:
    """CuPy, if it has a GPU. `alternative` tells the user what runs without one."""
    try:
        import cupy
    except ImportError as error:
        raise BenchmarkError(
            f"this benchmark needs CuPy, which doesn't import ({error}). "
            f"Install the cuda12 or cuda13 extra, or {alternative}."
        ) from error
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise BenchmarkError(
            f"this benchmark needs an NVIDIA GPU, and CUDA finds none ({error}). "
            f"Check the driver with nvidia-smi, or {alternative}."
        ) from error
    return cupy


def gpu_name() -> str:
    import cupy

    return cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()


def cpu_name() -> str:
    return f"{platform.machine()} CPU, {os.cpu_count()} cores"


def library_versions() -> dict[str, str]:
    """The versions of the libraries that the run has imported."""
    loaded = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {name: str(module.__version__) for name, module in loaded.items() if module}
    return {"python": platform.python_version(), **versions}
