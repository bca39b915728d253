"""A local Dask cluster that fits the machine."""

import importlib.util
import warnings
from typing import Any, Literal

from distributed import LocalCluster

from mgreduce._backends.cuda.driver import (
    card_named,
    install_advice,
    installed_cards,
    numberings_agree,
    visible_gpus,
    why_too_old,
)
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


def local_cluster(*, device: Literal["auto", "gpu", "cpu"] = "auto", **kwargs: Any) -> LocalCluster:
    """Start a ``LocalCUDACluster`` where there are GPUs, and a ``LocalCluster`` elsewhere.

    The cluster and its dashboard listen on loopback, unless ``host``, ``interface``,
    ``protocol`` or ``dashboard_address`` says otherwise. No CUDA context starts in this process.

    Parameters
    ----------
    device
        ``"auto"`` uses the visible GPUs, and warns if one is too old or a package is missing.
        ``"gpu"`` raises a ``RuntimeError`` rather than use CPU workers.
        ``"cpu"`` ignores the GPUs.
    **kwargs
        Passed to the cluster. CPU workers ignore dask-cuda's own options, such as
        ``device_memory_limit``, so that one script runs on any machine.

    >>> with mgreduce.local_cluster(device="cpu", n_workers=2, processes=False) as cluster:
    ...     len(cluster.workers)
    2
    """
    check_device(device)
    options = _on_loopback(kwargs)
    gpus = [] if device == "cpu" else visible_gpus(options.get("CUDA_VISIBLE_DEVICES"))
    if gpus:
        try:
            require_new_enough(gpus[: options.get("n_workers")])
            cuda_cluster = _import_cuda_cluster()
        except GpuUnavailableError as error:
            if device == "gpu":
                raise
            warnings.warn(f"Using CPU workers. {error}", RuntimeWarning, stacklevel=2)
        else:
            _require_a_gpu_each(options.get("n_workers"), gpus)
            names = _names_for_dask_cuda(gpus, options.get("n_workers"))
            return cuda_cluster(**options | {"CUDA_VISIBLE_DEVICES": ",".join(names)})
    elif device == "gpu":
        raise GpuUnavailableError(_why_no_gpu_is_visible())
    return LocalCluster(
        **{key: value for key, value in options.items() if not key.startswith(GPU_OPTION_PREFIXES)}
    )


def _names_for_dask_cuda(gpus: list[str], n_workers: int | None) -> list[str]:
    """Returns names that mean the same GPUs to CUDA and to NVML, since dask-cuda asks both.

    It fills the lowest names first, whatever their order. So a list that isn't ascending is cut to
    the workers' number.
    """
    if not numberings_agree():
        gpus = [card_named(gpu).uuid or gpu for gpu in gpus]
    is_ascending = gpus == sorted(gpus, key=lambda gpu: (len(gpu), gpu))
    return gpus if is_ascending else gpus[: n_workers or None]


def _why_no_gpu_is_visible() -> str:
    if installed := len(installed_cards()):
        return (
            f"CUDA_VISIBLE_DEVICES selects none of this machine's {installed} GPU(s). "
            "Unset it or name a GPU in it, or choose the device 'cpu'."
        )
    return (
        "No NVIDIA GPU with a working driver was found. "
        "Install the driver and check it with `nvidia-smi`, or choose the device 'cpu'."
    )


def require_new_enough(gpus: list[str]) -> None:
    for gpu in gpus:
        if reason := why_too_old(card_named(gpu).architecture):
            raise GpuUnavailableError(
                f"GPU {gpu} is too old: {reason}. Leave it out of CUDA_VISIBLE_DEVICES."
            )


def _import_cuda_cluster() -> type[LocalCluster]:
    missing = [
        name for module, name in GPU_PACKAGES.items() if not importlib.util.find_spec(module)
    ]
    problem = f"these are not installed: {', '.join(missing)}"
    if not missing:
        try:
            from dask_cuda import LocalCUDACluster
        except ImportError as error:
            problem = f"dask-cuda doesn't import ({error})"
        else:
            return LocalCUDACluster
    raise GpuUnavailableError(f"A GPU is visible, but {problem}. To use it, {install_advice()}.")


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
