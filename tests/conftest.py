import gc
import os
import shutil
import signal
from contextlib import suppress
from functools import cache
from importlib import import_module
from pathlib import Path

import dask
import emulation
import hypothesis
import pytest
from backends import Backend, DryGpu

from mgreduce._backends import cpu, cpu_scan, one_slab
from mgreduce._backends.compiled import libraries, toolchain
from mgreduce._backends.cuda import backend as cuda_backend
from mgreduce._backends.cuda import launch, runtime, selection, sizing
from mgreduce._backends.cuda.driver import visible_gpus
from mgreduce._files.formats.contiguous import ContiguousSource

# Otherwise the path that a test takes would depend on which tests ran before it.
os.environ.setdefault("MGREDUCE_COMPILE", "never")
# A shell's background jobs inherit an ignored SIGINT, and the tests of Ctrl-C need it to arrive.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

# By file, parts of the names of tests that take seconds: they start processes, wait or repeat.
SLOW = {
    "bench_clusters": ["are_timed", "scaling_on", "files_are_compared"],
    "bench_scripts": ["is_timed", "start_to_exit"],
    "cli": ["demo"],
    "command_cluster": ["few_parcels", "ctrl_c", "closed_pipe"],
    "command_inputs": ["remote_failures"],
    "compile": ["subtotals", "moments", "labels_and_bins", "quantiles"],
    "compiled_policy": ["fast_math", "forked", "compile_at_once"],
    "dask_array_package": ["own_process"],
    "direct": ["leak_nothing", "unknown_chunks"],
    "direct_channels": ["messages[32]", "forked"],
    "direct_resilience": ["idle_timeout", "killed_processes"],
    "distribute": ["kills_every_worker"],
    "docs": ["script_that_runs", "cluster", "existing"],
    "examples": ["sum_npy", "turbulence"],
    "expression_clusters": ["no_chunk_alive", "fewer_tasks", "made_twice"],
    "graph": ["thin_chunks"],
    "group_clusters": ["dies"],
    "groups": ["bounded_memory"],
    "inputs": ["query_planning"],
    "install": ["installed_elsewhere", "mypy"],
    "quantiles": ["flat_memory"],
    "reading": ["freed_buffers"],
    "resident": ["keeps_its_input", "leak_nothing"],
    "resilience": ["killed_processes"],
}


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    """Marks as slow what `make test-quick` leaves out.

    That runs the first case of each test, unless `SLOW` names it. Of the tests that build kernels,
    which takes a second or more for each, it runs the first of each file and back end.
    """
    seen = set()
    for item in items:
        name, backend = getattr(item, "originalname", item.name), _compiling_backend(item)
        kind = (item.path, backend) if backend else (item.parent, name)
        parts = SLOW.get(item.path.stem.removeprefix("test_"), [])
        if kind in seen or any(part in name for part in parts):
            item.add_marker(pytest.mark.slow)
        else:
            seen.add(kind)


def pytest_collection_finish():
    """A full garbage collection would take a second, to look at what all the tests' cases hold."""
    gc.freeze()


def _compiling_backend(item):
    if item.get_closest_marker("gpu"):
        return "gpu"
    if "emulated" in item.name:
        return "emulated"
    fixtures = getattr(item, "fixturenames", ())
    return next((name for name in ("emulated", "compiled") if name in fixtures), None)


@cache
def has_gpu():
    return bool(visible_gpus())


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")


@pytest.fixture
def shared_data():
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("MGREDUCE_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs the real files: set MGREDUCE_TEST_DATA")
    return folder


def _backend(name, monkeypatch):
    if name == "emulated":
        if not shutil.which("g++"):
            pytest.skip("the emulation needs g++")
        emulation.install(monkeypatch)
    return Backend(name)


KERNEL_BACKENDS = ["emulated", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=["cpu", *KERNEL_BACKENDS])
def backend(request, monkeypatch):
    """Each back end in turn."""
    return _backend(request.param, monkeypatch)


@pytest.fixture(params=KERNEL_BACKENDS)
def kernels(request, monkeypatch):
    """Each back end that runs the kernels."""
    return _backend(request.param, monkeypatch)


@pytest.fixture
def emulated(monkeypatch):
    return _backend("emulated", monkeypatch)


@pytest.fixture
def writable_blosc():
    """netCDF4 brings a Blosc filter too. h5py can read with that one, but can't write."""
    with suppress(ImportError):
        import_module("hdf5plugin").register("blosc", force=True)


@pytest.fixture
def compiled(monkeypatch):
    """The CPU with compiled folds at any size. A test fails if the twins fold in their place."""
    if not toolchain.find_command():
        pytest.skip("needs a C++ compiler")
    monkeypatch.setenv("MGREDUCE_COMPILE", "always")
    monkeypatch.setenv("MGREDUCE_CACHE_DIR", str(emulation.BUILD.parent / "compiled"))

    def refuse(*_):
        pytest.fail(f"the twins ran. The compiler said: {libraries.LIBRARIES.failure}")

    monkeypatch.setattr(cpu, "evaluate_piece", refuse)
    monkeypatch.setattr(one_slab.OneSlab, "reduce", refuse)
    monkeypatch.setattr(cpu_scan, "scan_in_slabs", refuse)
    return Backend("cpu")


@pytest.fixture
def one_thread(monkeypatch):
    """For bounds on memory, since each thread has slabs of its own."""
    monkeypatch.setenv("MGREDUCE_THREADS", "1")


@pytest.fixture
def one_task_at_a_time():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture
def bytes_read(monkeypatch):
    """The size of each read of a file whose values lie in one piece, such as a .npy file."""
    sizes, read = [], ContiguousSource.read_into

    def noted(self, box, out):
        sizes.append(out.nbytes)
        read(self, box, out)

    monkeypatch.setattr(ContiguousSource, "read_into", noted)
    return sizes


@pytest.fixture
def launches(emulated):
    """Every launch on the first emulated GPU since the test began."""
    return emulation.GPUS[0].launches


@pytest.fixture
def dry_gpu(monkeypatch):
    """The current GPU, which plans launches and runs none."""
    gpu = DryGpu()
    emulation.install(monkeypatch)
    monkeypatch.setattr(runtime, "gpu_of", lambda array: gpu)
    with gpu.current():
        yield gpu


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays get the kernels of large ones, and not the general one."""
    caches = [cuda_backend._prepare_eager, cuda_backend._prepare_lone]
    caches += launch.single_launch, selection._for_whole, cuda_backend._prepare_in_place
    monkeypatch.setattr(sizing, "SMALL_ELEMENTS", -1)
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()
