"""NVRTC and the disk cache, neither of which needs a GPU."""

import struct

import numpy as np
import pytest
from tables import argmax_under_mask, float32_sum, pieces_of

import mgreduce
from mgreduce._backends import dispatch
from mgreduce._backends.cuda import compile as compiler
from mgreduce._backends.cuda import steps
from mgreduce._backends.cuda.source import KERNEL_NAME
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._core.request import map_request

nvrtc = pytest.importorskip("cupy").cuda.nvrtc
try:
    ARCHITECTURES = sorted(number for number in nvrtc.getSupportedArchs() if number >= 75)
except (ImportError, OSError, RuntimeError):
    pytest.skip("needs the NVRTC library", allow_module_level=True)

pytestmark = pytest.mark.usefixtures("as_if_large")
TINY = f'extern "C" __global__ void {KERNEL_NAME}(float* x) {{ *x += 1; }}'


def assert_cubin(cubin):
    """A whole ELF file that holds the kernel."""
    assert cubin.startswith(b"\x7fELF") and KERNEL_NAME.encode() in cubin
    programs, sections = struct.unpack_from("<QQ", cubin, 32)
    sizes = struct.unpack_from("<4H", cubin, 54)
    assert len(cubin) >= max(programs + sizes[0] * sizes[1], sections + sizes[2] * sizes[3])


def assert_launches_compile(gpu, architecture):
    assert gpu.launches
    for source in {launch.source for launch in gpu.launches}:
        assert_cubin(compiler.compile_kernel(source, architecture))


def test_architectures_start_at_sm_75():
    assert ARCHITECTURES[0] == 75


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_architecture(dry_gpu, architecture):
    # Between them: vector loads, both float16 conversions, shuffles, barriers and the table.
    mgreduce.sum(dry_gpu.empty((4096, 8), "f2"), 1)
    pieces = pieces_of(((1, 2), (1, 1)), dry_gpu.empty((3, 2), "f4"))
    dispatch.PreparedFold(float32_sum(2, (0,)), pieces, (2,), "auto").partial()
    assert_launches_compile(dry_gpu, architecture)


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_subtotals_of_unaligned_words(dry_gpu, architecture):
    for dtype in "i1", "u2", "f2":
        mgreduce.stats(dry_gpu.empty((999, 4099), dtype), ["argmin", "max", "kurtosis"], 0)
    assert_launches_compile(dry_gpu, architecture)


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_scans_and_stencils(dry_gpu, architecture):
    # Between them: rows and columns, short and long windows, both kinds of totals, and a stencil.
    mgreduce.cumsum(dry_gpu.empty((99999,), "c16"))
    mgreduce.rolling(dry_gpu.empty((999, 64), "f2"), 70, "nanmean", 0)
    mgreduce.rolling(dry_gpu.empty((64, 999), "u1"), 3, "std", 1)
    mgreduce.sum(np.diff(mgreduce.lazy(dry_gpu.empty((64, 999), "f4"))))
    assert_launches_compile(dry_gpu, architecture)


def test_index_and_mask(dry_gpu):
    pieces = pieces_of(((3, 5), (4, 4)), dry_gpu.empty((8, 8), "f4"), dry_gpu.empty((8, 8), "?"))
    dispatch.PreparedFold(argmax_under_mask((8, 8), (0,), "f4"), pieces, (8,), "auto").partial()
    assert_launches_compile(dry_gpu, ARCHITECTURES[0])


@pytest.mark.parametrize(
    ("shape", "dtype", "axis"),
    [
        pytest.param((2**24,), "f4", None, id="everything, with its merge"),
        pytest.param((4096, 4099), "f2", 1, id="long rows with heads and tails"),
        pytest.param((2**20, 3), "?", 1, id="short rows"),
        pytest.param((512, 2**14), "u1", 0, id="leading"),
        pytest.param((512, 512, 8), "c16", 1, id="middle"),
        pytest.param((16, 64, 16, 64, 8), ">f8", (0, 2, 4), id="alternating"),
    ],
)
def test_every_layout(dry_gpu, shape, dtype, axis):
    mgreduce.sum(dry_gpu.empty(shape, np.dtype(dtype)), axis)
    assert_launches_compile(dry_gpu, ARCHITECTURES[-1])


@pytest.mark.parametrize(("dtype", "weights"), [("f4", None), ("i8", None), ("f8", "u1")])
def test_moments_of_pairs_and_of_higher_orders(dry_gpu, dtype, weights):
    a, b = dry_gpu.empty((64, 4096), dtype), dry_gpu.empty((64, 1), "f2")
    weights = weights and dry_gpu.empty(a.shape, weights)
    mgreduce.nancorr(a, b, 0, weights=weights)
    mgreduce.stats(a, ["skew", "kurtosis"], 1, weights=weights)
    assert_launches_compile(dry_gpu, ARCHITECTURES[-1])


def test_card_newer_than_nvrtc_gets_ptx(dry_gpu):
    mgreduce.sum(dry_gpu.empty((4096, 8), "f4"), 1)
    ptx = compiler.compile_kernel(dry_gpu.launches[0].source, ARCHITECTURES[-1] + 30)
    assert f".target sm_{ARCHITECTURES[-1]}".encode() in ptx and KERNEL_NAME.encode() in ptx
    assert ptx.endswith(b"\0") and b".ftz" not in ptx


@pytest.mark.parametrize(
    ("architecture", "cause"),
    [(61, "7.0 or more, and this one has 6.1"), (70, r"capability 7.0.*mgreduce\[cuda12\]")],
)
def test_old_card_is_refused(monkeypatch, architecture, cause):
    monkeypatch.setattr(nvrtc, "getSupportedArchs", lambda: ARCHITECTURES)
    with pytest.raises(GpuUnavailableError, match=cause):
        compiler.cached_kernel(TINY, architecture)


def test_error_carries_the_architecture_and_the_log():
    with pytest.raises(RuntimeError, match=r"(?s)sm_75.*no_such_name"):
        compiler.compile_kernel(TINY.replace("+= 1", "= no_such_name"), 75)


class TestDiskCache:
    @pytest.fixture(autouse=True)
    def folder(self, tmp_path, monkeypatch):
        monkeypatch.setenv("MGREDUCE_CACHE_DIR", str(tmp_path / "cache"))
        return tmp_path / "cache"

    @pytest.fixture
    def compiles(self, monkeypatch):
        compile_kernel, seen = compiler.compile_kernel, []

        def note(*arguments):
            seen.append(arguments)
            return compile_kernel(*arguments)

        monkeypatch.setattr(compiler, "compile_kernel", note)
        return seen

    def test_hit(self, folder, compiles):
        cubin = compiler.cached_kernel(TINY, 75)
        assert_cubin(cubin)
        assert compiler.cached_kernel(TINY, 75) == cubin
        assert len(compiles) == len(list(folder.iterdir())) == 1

    @pytest.mark.parametrize(
        "damage",
        [
            pytest.param(lambda stored: b"", id="emptied"),
            pytest.param(lambda stored: stored[:-100], id="cut short"),
            pytest.param(lambda stored: stored[:-1] + bytes([stored[-1] ^ 1]), id="one bit"),
        ],
    )
    def test_damaged_entry_is_replaced(self, folder, compiles, damage):
        cubin = compiler.cached_kernel(TINY, 75)
        [entry] = folder.iterdir()
        entry.write_bytes(damage(entry.read_bytes()))
        assert [compiler.cached_kernel(TINY, 75) for _ in range(2)] == [cubin, cubin]
        assert len(compiles) == 2

    def test_key_follows_the_headers(self, monkeypatch):
        source, real = '#include "step.cuh"\n' + TINY.replace("1", "STEP"), compiler.headers()
        cubins = set()
        for step in (1, 2):
            texts = real | {"step.cuh": f"#define STEP {step}\n"}
            monkeypatch.setattr(compiler, "headers", texts.copy)
            cubins.add(compiler.cached_kernel(source, 75))
        assert len(cubins) == 2

    def test_key_follows_source_architecture_and_compiler(self, compiles, monkeypatch):
        compiler.cached_kernel(TINY, 75)
        compiler.cached_kernel(TINY.replace("1", "2"), 75)
        compiler.cached_kernel(TINY, 80)
        monkeypatch.setattr(nvrtc, "getVersion", lambda: (99, 0))
        compiler.cached_kernel(TINY, 75)
        assert len(compiles) == 4

    def test_folder_that_cannot_be_made_costs_only_time(self, folder):
        folder.write_text("a file is in the way")
        assert_cubin(compiler.cached_kernel(TINY, 75))

    def test_default_folder(self, tmp_path, monkeypatch):
        monkeypatch.delenv("MGREDUCE_CACHE_DIR")
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
        compiler.cached_kernel(TINY, 75)
        assert len(list((tmp_path / "mgreduce").iterdir())) == 1


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_labels_and_bins(dry_gpu, architecture):
    # Between them: the tallies with and without locks and with lists, and every finder.
    a, by = dry_gpu.empty((64, 4096), "f4"), dry_gpu.empty((64, 4096), "i4")
    mgreduce.histogram(a, 256, (0, 1))
    if architecture == ARCHITECTURES[0]:  # Once is enough, since they add no new instruction.
        mgreduce.histogram(dry_gpu.empty((64, 4096), "u2"), 256, (0, 4096))
        mgreduce.histogram2d(a, by, [64, [0, 1, 10]], [(0, 1), None])
    mgreduce.stats_by(a, by, "sum", size=10**5)
    mgreduce.stats_by(a, by, "argmax", size=10**5)
    mgreduce.stats_by(a, a, "std", bins=[0, 1, 10])
    assert_launches_compile(dry_gpu, architecture)


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_quantiles(dry_gpu, architecture):
    # A sorting network, a search, and passes over digits.
    for shape, dtype in ((64, 100), "f4"), ((64, 4096), "i8"), ((2, 10**5), "u2"):
        mgreduce.median(dry_gpu.empty(shape, dtype), 1)
    assert_launches_compile(dry_gpu, architecture)


def test_sieved_quantiles(dry_gpu):
    # With many blocks for a slice, and with one.
    for shape, dtype in ((2, 10**6), "f8"), ((200, 10**5), "i2"):
        mgreduce.median(dry_gpu.empty(shape, dtype), 1)
    assert_launches_compile(dry_gpu, ARCHITECTURES[0])


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
@pytest.mark.parametrize("dtype", ["?", "f2", "c16"])
def test_maps(dry_gpu, dtype, architecture):
    array, request = dry_gpu.empty((8, 1024), dtype), map_request(np.dtype(dtype), 2)
    dispatch.reduce_whole(request, [array], "auto")
    dispatch.prepare(request, pieces_of(((4, 4), (512, 512)), array), array.shape, "auto").results()
    assert_launches_compile(dry_gpu, architecture)


@pytest.mark.parametrize("architecture", [ARCHITECTURES[0], ARCHITECTURES[-1]])
def test_the_decoders_kernel(architecture):
    assert_cubin(compiler.compile_kernel(steps.KERNEL_SOURCE, architecture))
