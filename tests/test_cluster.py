"""`local_cluster`: real CPU clusters, and the choice of cluster with a stand-in driver."""

import importlib.util
import re
import subprocess
import sys
import types

import psutil
import pytest
from command_line import run
from distributed import Client, LocalCluster
from drivers import pretend_driver

from mgreduce import local_cluster
from mgreduce._backends import moving
from mgreduce._backends.cuda import driver
from mgreduce._backends.cuda.driver import visible_gpus
from mgreduce._cluster import starting as cluster_module
from mgreduce._core.errors import GpuUnavailableError


@pytest.fixture
def machine(monkeypatch):
    """Describe a machine. Its clusters are only (kind, options) pairs."""

    def describe(gpus, missing=(), driver_status=0, capability=(9, 0)):
        dask_cuda = types.ModuleType("dask_cuda")
        dask_cuda.LocalCUDACluster = lambda **options: ("gpu", options)
        monkeypatch.setitem(sys.modules, "dask_cuda", dask_cuda)
        monkeypatch.setattr(cluster_module, "LocalCluster", lambda **options: ("cpu", options))
        pretend_driver(monkeypatch, gpus, 13000, capability, driver_status)
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: name not in missing or None)
        return dask_cuda

    return describe


def listening_addresses():
    this = psutil.Process()
    return {
        connection.laddr
        for process in [this, *this.children(recursive=True)]
        if process.status() != psutil.STATUS_ZOMBIE
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


@pytest.mark.filterwarnings("ignore:Port 8787 is already in use")
@pytest.mark.parametrize(
    "options",
    [
        {"device": "cpu", "device_memory_limit": "1GB"},
        {"device": "cpu", "processes": False, "dashboard_address": None},
        {"device": "cpu", "processes": False, "dashboard_address": ":0"},
        pytest.param({"device": "gpu"}, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_cluster_works_and_listens_on_loopback_only(options):
    before = listening_addresses()
    with local_cluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        assert isinstance(cluster, LocalCluster)
        assert client.submit(pow, 2, 10).result() == 1024
        assert {address.ip for address in listening_addresses() - before} == {"127.0.0.1"}


@pytest.mark.gpu
def test_gpu_cluster_starts_no_context_in_the_caller():
    script = """
import ctypes, mgreduce
with mgreduce.local_cluster(dashboard_address=":0") as cluster:
    context = ctypes.c_void_p()
    ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context))
    print(type(cluster).__name__, context.value)
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split()[-2:] == ["LocalCUDACluster", "None"]


@pytest.mark.parametrize(
    ("variable", "expected"),
    [
        (None, ["0", "1", "2"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("3", []),
        ("2, 0", ["2", "0"]),
        ("1,-1,2", ["1"]),
        ("0,0", ["0"]),
        ("GPU-9baca7f5,MIG-41b3359c", ["GPU-9baca7f5", "MIG-41b3359c"]),
    ],
)
def test_cuda_visible_devices(machine, monkeypatch, variable, expected):
    machine(gpus=3)
    if variable is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", variable)
    assert visible_gpus() == expected


def test_variable_conjures_no_gpu_without_a_driver(machine, monkeypatch):
    machine(gpus=1, driver_status=9)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-9baca7f5")
    assert visible_gpus() == []


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("gpus", "device", "kind"),
    [(2, "auto", "gpu"), (2, "gpu", "gpu"), (2, "cpu", "cpu"), (0, "auto", "cpu")],
)
def test_kind_of_cluster(machine, gpus, device, kind):
    machine(gpus)
    assert local_cluster(device=device)[0] == kind


def test_options_reach_the_gpu_cluster(machine):
    machine(gpus=4)
    assert local_cluster(CUDA_VISIBLE_DEVICES=[3, 1], device_memory_limit="1GB")[1] == {
        "CUDA_VISIBLE_DEVICES": "3,1",
        "device_memory_limit": "1GB",
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:8787",
    }


@pytest.mark.parametrize(("module", "name"), [("cupy", "CuPy"), ("dask_cuda", "dask-cuda")])
def test_missing_package_is_never_silent(machine, module, name):
    machine(gpus=1, missing=[module])
    message = rf'not installed: {name}\. .*pip install "mgreduce\[cuda13\]"'
    with pytest.warns(RuntimeWarning, match=f"Using CPU workers.*{message}"):
        assert local_cluster()[0] == "cpu"
    with pytest.raises(GpuUnavailableError, match=message):
        local_cluster(device="gpu")


def test_old_cards(machine):
    machine(gpus=1, missing=["cupy"], capability=(7, 0))
    with pytest.raises(GpuUnavailableError, match=r"mgreduce\[cuda12\]"):
        local_cluster(device="gpu")
    machine(gpus=1, capability=(6, 1))
    with pytest.warns(RuntimeWarning, match=r"Using CPU workers. GPU 0 is too old.* has 6\.1"):
        assert local_cluster()[0] == "cpu"
    with pytest.raises(GpuUnavailableError, match="too old"):
        local_cluster(device="gpu")


class TestCardsThatDiffer:
    """NVML lists a display card first. CUDA puts the fastest first, though it isn't the newest."""

    DISPLAY = driver.Card("Quadro P400", 2 << 30, 61, "GPU-aa11")
    SMALL = driver.Card("RTX A400", 4 << 30, 86, "GPU-bb22")
    FAST = driver.Card("A100", 80 << 30, 80, "GPU-cc33")

    @pytest.fixture(autouse=True)
    def cards(self, machine, monkeypatch):
        machine(gpus=3)
        found = driver.Driver("580", (13, 0), [self.DISPLAY, self.SMALL, self.FAST])
        monkeypatch.setattr(driver, "find_driver", lambda: found)
        order = ["GPU-cc33", "GPU-bb22", "GPU-aa11"]
        monkeypatch.setattr(driver, "_uuids_in_cudas_order", lambda: order)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)

    @pytest.mark.parametrize(
        ("options", "names"),
        [
            ({"CUDA_VISIBLE_DEVICES": "0"}, "GPU-cc33"),
            ({"CUDA_VISIBLE_DEVICES": "0,1"}, "GPU-cc33,GPU-bb22"),
            ({"CUDA_VISIBLE_DEVICES": "GPU-bb"}, "GPU-bb22"),
            ({"n_workers": 1}, "GPU-cc33"),
        ],
    )
    def test_dask_cuda_gets_uuids(self, options, names):
        assert local_cluster(device="gpu", **options)[1]["CUDA_VISIBLE_DEVICES"] == names

    @pytest.mark.parametrize("gpu", ["2", "GPU-aa"])
    def test_the_old_card_is_refused_by_cudas_name(self, gpu):
        with pytest.raises(GpuUnavailableError, match=f"GPU {gpu} is too old"):
            local_cluster(device="gpu", CUDA_VISIBLE_DEVICES=gpu)

    def test_in_bus_order_the_numbers_are_nvmls(self, monkeypatch):
        monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
        assert local_cluster(CUDA_VISIBLE_DEVICES="2")[1]["CUDA_VISIBLE_DEVICES"] == "2"
        with pytest.raises(GpuUnavailableError, match="GPU 0 is too old"):
            local_cluster(device="gpu", CUDA_VISIBLE_DEVICES="0")

    def test_info_numbers_them_as_cuda_does(self):
        assert re.findall(r"GPU (\d) +(\w+)", run("info").out) == [
            ("0", "A100"),
            ("1", "RTX"),
            ("2", "Quadro"),
        ]


@pytest.mark.gpu
def test_cuda_and_nvml_describe_the_same_cards():
    assert set(driver._uuids_in_cudas_order()) == {card.uuid for card in driver.installed_cards()}
    card = driver.card_named(visible_gpus()[0])
    query = ["nvidia-smi", "-i", card.uuid, "--query-gpu=compute_mode", "--format=csv,noheader"]
    mode = subprocess.check_output(query, text=True).strip()
    assert moving.is_exclusive(0) == (mode != "Default")


def test_dask_cuda_that_fails_to_import(machine):
    del machine(gpus=1).LocalCUDACluster
    with pytest.raises(GpuUnavailableError, match=r"dask-cuda doesn't import.*pip install"):
        local_cluster(device="gpu")


@pytest.mark.parametrize(("gpus", "cause"), [(0, "Install the driver"), (2, "selects none")])
def test_gpu_demanded_and_none_visible(machine, monkeypatch, gpus, cause):
    machine(gpus)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(GpuUnavailableError, match=cause):
        local_cluster(device="gpu")


def test_more_workers_than_gpus(machine):
    machine(gpus=2)
    with pytest.raises(ValueError, match="n_workers=3 needs a GPU for each worker"):
        local_cluster(n_workers=3)


def test_unknown_device():
    with pytest.raises(ValueError, match="'auto', 'gpu' or 'cpu', not 'cuda'"):
        local_cluster(device="cuda")
