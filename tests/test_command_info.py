"""`mgreduce info`."""

import ctypes
import re
import sys
from importlib import metadata
from types import SimpleNamespace

import numpy as np
import pytest
from command_line import run
from sample_files import volume, write_netcdf

from mgreduce._cli import machine

NOT_SUPPORTED = 3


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


@pytest.fixture
def nvml(monkeypatch):
    library = SimpleNamespace(
        nvmlInit_v2=answering(),
        nvmlShutdown=answering(),
        nvmlSystemGetDriverVersion=answering(b"570.1"),
        nvmlSystemGetCudaDriverVersion=answering(12080),
        nvmlDeviceGetCount_v2=answering(2),
        nvmlDeviceGetHandleByIndex_v2=answering(1),
        nvmlDeviceGetName=answering(b"Test GPU"),
        nvmlDeviceGetMemoryInfo=answering(80 * 2**30),
        nvmlDeviceGetCudaComputeCapability=answering(9, 0),
    )
    monkeypatch.setattr(ctypes, "CDLL", lambda name: library)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return library


def info(*arguments):
    finished = run("info", *arguments)
    assert (finished.status, finished.err) == (0, "")
    return re.sub(" +", " ", finished.out)


def test_this_machine_without_cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    text = info()
    assert f"\nnumpy {np.__version__}\n" in text
    assert "\nGPU" in text


@pytest.mark.gpu
def test_a_real_gpu():
    assert re.search(r"Driver \d.*\nGPU 0 .*GiB, compute capability \d", info())


def test_gpus_and_what_is_missing(nvml, monkeypatch):
    def version(name):
        if name in ("dask-cuda", "zarr", "h5py"):
            raise metadata.PackageNotFoundError(name)
        return "1.0"

    monkeypatch.setattr(machine.metadata, "version", version)
    text = info()
    assert "Driver 570.1, for CUDA up to 12.8\n" in text
    assert "GPU 1 Test GPU, 80.00 GiB, compute capability 9.0\n" in text
    assert 'Missing dask-cuda: run pip install "mgreduce[cuda12]"' in text
    assert 'Missing h5py, zarr: run pip install "mgreduce[files]"' in text


def test_a_driver_that_fails(nvml):
    nvml.nvmlDeviceGetMemoryInfo = lambda *arguments: NOT_SUPPORTED
    assert "GPU 0 Test GPU, compute capability 9.0\n" in info()
    nvml.nvmlInit_v2 = lambda: 18
    assert "GPUs none: the NVIDIA driver doesn't start (NVML error 18)" in info()


def test_files(tmp_path):
    path = write_netcdf(tmp_path / "in.nc", volume(), chunksizes=(2, 8, 16))
    assert "field (default) (5, 20, 37) int16 z, y, x (2, 8, 16)\n" in info(path)
    (raw := tmp_path / "raw").write_bytes(bytes(12))
    assert "data (2, 3) uint16" in info(raw, "--shape=2,3", "--dtype=u2")
    for arguments, complaint in [
        ([raw], "raw is truncated, damaged or in an unknown format"),
        ([path, "--shape=3"], "leave out --shape"),
        (["--shape=3"], "none is given"),
    ]:
        finished = run("info", *arguments)
        assert finished.status == 1
        assert complaint in finished.err
