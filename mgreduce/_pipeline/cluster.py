"""A local Dask cluster that fits the machine."""

import ctypes
import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any, Literal

from distributed import LocalCluster

from mgreduce._backends.dispatch import check_device
from mgreduce._core.errors import GpuUnavailableError

LOOPBACK = "127.0.0.1"
# Without numba, CuPy arrays can neither travel between workers nor spill.
GPU_PACKAGES = {"cupy": "CuPy", "dask_cuda": "dask-cuda", "numba": "numba-cuda"}
GPU_OPTION_PREFIXES = (
    "CUDA_VISIBLE_DEVICES",
    "cudf_",
    "device_memory_limit",
    "enable_",
    "log_spilling",
    "pre_import",
    "rmm_",
)
INSTALL_ADVICE = (
    'Run pip install "mgreduce[cuda13]", or "mgreduce[cuda12]" with a driver older than 580.'
)


def local_cluster(*, device: Literal["auto", "gpu", "cpu"] = "auto", **kwargs: Any) -> LocalCluster:
    """Start a ``LocalCUDACluster`` where there are GPUs, and a ``LocalCluster`` elsewhere.

    The cluster and its dashboard listen on loopback, unless ``host``, ``interface``,
    ``protocol`` or ``dashboard_address`` says otherwise. No CUDA context starts in this process.

    Parameters
    ----------
    device
        ``"auto"`` uses the visible GPUs, and warns if it can't for want of a package.
        ``"gpu"`` raises a ``RuntimeError`` rather than use CPU workers.
        ``"cpu"`` ignores the GPUs.
    **kwargs
        Passed to the cluster. CPU workers ignore dask-cuda's own options, such as
        ``device_memory_limit``, so that one script runs on any machine.
    """
    check_device(device)
    options = _on_loopback(kwargs)
    gpus = [] if device == "cpu" else visible_gpus(options.get("CUDA_VISIBLE_DEVICES"))
    if gpus:
        try:
            cuda_cluster = _import_cuda_cluster()
        except GpuUnavailableError as error:
            if device == "gpu":
                raise
            warnings.warn(f"Using CPU workers. {error}", RuntimeWarning, stacklevel=2)
        else:
            _require_a_gpu_each(options.get("n_workers"), gpus)
            return cuda_cluster(**options | {"CUDA_VISIBLE_DEVICES": ",".join(gpus)})
    elif device == "gpu":
        raise GpuUnavailableError(_why_no_gpu_is_visible())
    return LocalCluster(
        **{key: value for key, value in options.items() if not key.startswith(GPU_OPTION_PREFIXES)}
    )


def visible_gpus(selection: str | Sequence[int | str] | None = None) -> list[str]:
    """The indices or UUIDs of the GPUs in `selection`, by default ``CUDA_VISIBLE_DEVICES``."""
    installed = [str(index) for index in range(_count_installed_gpus())]
    if selection is None:
        selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    if selection is None or not installed:
        return installed
    entries = selection.split(",") if isinstance(selection, str) else selection
    visible: list[str] = []
    for entry in (str(entry).strip() for entry in entries):
        # CUDA ignores everything from the first entry that names no device, such as -1.
        if entry not in installed and not entry.startswith(("GPU-", "MIG-")):
            break
        if entry not in visible:
            visible.append(entry)
    return visible


def _count_installed_gpus() -> int:
    # NVML comes with the driver, so it sees GPUs that no Python package is installed for.
    # Unlike cuInit, it neither freezes CUDA_VISIBLE_DEVICES nor makes a later fork unsafe.
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return 0
    if nvml.nvmlInit_v2() != 0:
        return 0
    count = ctypes.c_uint()
    failed = nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    nvml.nvmlShutdown()
    return 0 if failed else count.value


def _why_no_gpu_is_visible() -> str:
    if installed := _count_installed_gpus():
        return (
            f"CUDA_VISIBLE_DEVICES selects none of this machine's {installed} GPU(s). "
            "Unset it or name a GPU in it, or choose the device 'cpu'."
        )
    return (
        "No NVIDIA GPU with a working driver was found. "
        "Install the driver and check it with `nvidia-smi`, or choose the device 'cpu'."
    )


def _import_cuda_cluster() -> type[LocalCluster]:
    missing = [
        name for module, name in GPU_PACKAGES.items() if not importlib.util.find_spec(module)
    ]
    if missing:
        raise GpuUnavailableError(
            f"A GPU is visible, but these are not installed: {', '.join(missing)}. {INSTALL_ADVICE}"
        )
    try:
        from dask_cuda import LocalCUDACluster
    except ImportError as error:
        raise GpuUnavailableError(
            f"A GPU is visible, but dask-cuda doesn't import ({error}). {INSTALL_ADVICE}"
        ) from error
    return LocalCUDACluster


def _require_a_gpu_each(n_workers: int | None, gpus: list[str]) -> None:
    if n_workers is not None and n_workers > len(gpus):
        raise ValueError(
            f"n_workers={n_workers} needs a GPU for each worker, and {len(gpus)} are visible. "
            "Ask for fewer workers, or choose the device 'cpu'."
        )


def _on_loopback(kwargs: dict[str, Any]) -> dict[str, Any]:
    options = {"dashboard_address": ":8787"} | kwargs
    if not any(options.get(key) for key in ("host", "interface", "protocol")):
        options["host"] = LOOPBACK
        # Dask would pick inproc://, whose HTTP servers listen on the machine's outer address.
        if not options.get("processes", True) and not options.get("security"):
            options["protocol"] = "tcp"
    # Dask takes a bare port to mean every interface, whatever the host.
    for key in ("dashboard_address", "worker_dashboard_address"):
        port = str(options.get(key)).removeprefix(":")
        if port.isdigit():
            options[key] = f"{LOOPBACK}:{port}"
    return options
