"""A stand-in for the NVIDIA driver's management library."""

import ctypes
from types import SimpleNamespace


def answering(*values):
    """An NVML function, which puts its answers where its last pointers point."""

    def function(*arguments):
        pointers = [a for a in arguments if isinstance(a, ctypes.Array | ctypes._Pointer)]
        for pointer, value in zip(pointers, values, strict=True):
            if isinstance(value, bytes):
                pointer.value = value
            else:
                pointer[0] = value
        return 0

    return function


def pretend_driver(monkeypatch, gpus=2, cuda=12080, capability=(9, 0), status=0):
    library = SimpleNamespace(
        nvmlInit_v2=lambda: status,
        nvmlShutdown=answering(),
        nvmlSystemGetDriverVersion=answering(b"570.1"),
        nvmlSystemGetCudaDriverVersion=answering(cuda),
        nvmlDeviceGetCount_v2=answering(gpus),
        nvmlDeviceGetHandleByIndex_v2=answering(1),
        nvmlDeviceGetName=answering(b"Test GPU"),
        nvmlDeviceGetUUID=answering(b"GPU-0123abcd"),
        nvmlDeviceGetMemoryInfo=answering(80 * 2**30),
        nvmlDeviceGetCudaComputeCapability=answering(*capability),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return library
