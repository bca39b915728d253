"""The GPUs as the driver's management library sees them, which needs no CUDA context."""

import ctypes
import os
from collections.abc import Callable
from typing import Any, NamedTuple

TEXT_BYTES = 96


class Gpu(NamedTuple):
    """None stands for what the driver won't tell, as in some containers."""

    name: str | None = None
    memory: int | None = None
    capability: str | None = None


class Driver(NamedTuple):
    version: str | None
    cuda: tuple[int, int] | None  # The newest that it supports.
    gpus: list[Gpu]


def find_driver() -> Driver | str:
    """The driver, or why there is none."""
    try:
        nvml = ctypes.CDLL("nvml.dll" if os.name == "nt" else "libnvidia-ml.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    if status := nvml.nvmlInit_v2():
        return f"the NVIDIA driver doesn't start (NVML error {status}): check nvidia-smi"
    try:
        cuda = _number(nvml.nvmlSystemGetCudaDriverVersion)
        return Driver(
            _text(nvml.nvmlSystemGetDriverVersion),
            (cuda // 1000, cuda % 1000 // 10) if cuda else None,
            [_gpu(nvml, index) for index in range(_number(nvml.nvmlDeviceGetCount_v2) or 0)],
        )
    finally:
        nvml.nvmlShutdown()


def _gpu(nvml: ctypes.CDLL, index: int) -> Gpu:
    handle = ctypes.c_void_p()
    if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.pointer(handle)):
        return Gpu()
    memory = (ctypes.c_ulonglong * 3)()  # Total, free and used.
    no_memory = nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    major, minor = ctypes.c_int(), ctypes.c_int()
    no_capability = nvml.nvmlDeviceGetCudaComputeCapability(
        handle, ctypes.pointer(major), ctypes.pointer(minor)
    )
    return Gpu(
        _text(nvml.nvmlDeviceGetName, handle),
        None if no_memory else memory[0],
        None if no_capability else f"{major.value}.{minor.value}",
    )


def _text(query: Callable[..., int], *arguments: Any) -> str | None:
    buffer = ctypes.create_string_buffer(TEXT_BYTES)
    return None if query(*arguments, buffer, TEXT_BYTES) else buffer.value.decode(errors="replace")


def _number(query: Callable[..., int]) -> int | None:
    number = ctypes.c_int()
    return None if query(ctypes.pointer(number)) else number.value
