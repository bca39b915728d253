"""`mgreduce info`."""

import re
import sys
from importlib import metadata

import numpy as np
import pytest
from command_line import run
from drivers import pretend_driver
from sample_files import volume, write_netcdf

import mgreduce
from mgreduce._cli import info as info_command

NOT_SUPPORTED = 3


@pytest.fixture
def nvml(monkeypatch):
    return pretend_driver(monkeypatch)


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

    monkeypatch.setattr(metadata, "version", version)
    text = info()
    assert "Driver 570.1, for CUDA up to 12.8\n" in text
    assert "GPU 1 Test GPU, 80.00 GiB, compute capability 9.0\n" in text
    assert 'Missing dask-cuda: run pip install "mgreduce[cuda12]"' in text
    assert 'Missing h5py, zarr: run pip install "mgreduce[files]"' in text


@pytest.mark.parametrize(
    ("cuda", "capability", "advice"),
    [
        (13000, (9, 0), 'run pip install "mgreduce[cuda13]"'),
        (14000, (7, 5), 'run pip install "mgreduce[cuda13]"'),
        (13000, (7, 0), 'run pip install "mgreduce[cuda12]"'),
        (11080, (8, 0), "first update the driver"),
        (13000, (6, 1), "no package helps"),
    ],
)
def test_advice_fits_the_driver_and_the_card(monkeypatch, cuda, capability, advice):
    pretend_driver(monkeypatch, cuda=cuda, capability=capability)
    monkeypatch.setattr(info_command, "_version", lambda name: None if name == "cupy" else "1.0")
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert f"Missing cupy: {advice}" in info()
    with pytest.raises(RuntimeError, match=re.escape(advice)):
        mgreduce.sum(np.ones(3), device="gpu")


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
