"""What arrives from other libraries, threads and devices, and what is refused."""

import os
import pickle
import subprocess
import sys
from collections import deque

import dask.array as da
import emulation
import numpy as np
import pytest
from backends import fetch
from clusters import PATIENCE, connected
from forms import delayed, without_sizes
from samples import OnlyCudaInterface, OnlyDlpack

import mgreduce
from mgreduce._backends.cuda import compile as compiler
from mgreduce._backends.cuda import runtime

GRID = np.arange(24.0).reshape(4, 6)


def test_nested_lists_of_dask_arrays_stay_lazy():
    row = da.from_array(GRID[0], 2)
    total = mgreduce.sum([[row, GRID[1]], deque((row * 2, row))], axis=(0, 1))
    assert isinstance(total, da.Array)
    np.testing.assert_array_equal(total.compute(), 4 * GRID[0] + GRID[1])
    picked = mgreduce.sum(GRID[:2], where=[row > 2, row < 1])
    assert isinstance(picked, da.Array) and picked.compute() == 3 + 4 + 5 + 6


def test_where_that_has_only_dlpack():
    assert mgreduce.sum(GRID, where=OnlyDlpack(GRID < 3)) == 3


@pytest.mark.parametrize("shape", [(4, 1), (1, 6), (1, 1)])
@pytest.mark.parametrize("axis", [(1, 2), (2, 1)])
def test_weights_along_the_axes_broadcast(shape, axis):
    values, weights = np.stack([GRID, GRID**2]), 1 + np.arange(np.prod(shape)).reshape(shape)
    right = np.average(values, (1, 2), np.broadcast_to(weights, GRID.shape))
    for array in values, da.from_array(values, 3):
        found = mgreduce.nanmean(array, axis, weights=weights if axis == (1, 2) else weights.T)
        np.testing.assert_allclose(fetch(found), right, rtol=1e-15)


def test_sparse_input_is_named():
    sparse = pytest.importorskip("scipy.sparse")
    for array in sparse.csr_array(GRID), da.from_array(GRID, 2).map_blocks(sparse.csr_array):
        with pytest.raises(TypeError, match=r"csr_array is sparse.*todense"):
            fetch(mgreduce.sum(array))


def test_query_planning_is_named():
    script = "import dask.array as da, mgreduce; mgreduce.sum(da.ones(8, chunks=2))"
    settings = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    done = subprocess.run([sys.executable, "-c", script], env=settings, capture_output=True)
    assert b"TypeError: mgreduce doesn't support Dask's experimental array.query" in done.stderr


@pytest.mark.parametrize("masked", [False, True])
def test_a_task_carries_only_the_fields_that_it_sums(masked):
    def task_bytes(count):
        records = np.zeros(16, [(f"f{number}", "f4") for number in range(count)])
        array = da.from_array(np.ma.masked_array(records) if masked else records, 4, asarray=False)
        result = mgreduce.sum_fields(array, "f7")["f7"]
        return len(pickle.dumps([result.dask[key] for key in result.dask.keys() - array.dask]))

    assert task_bytes(500) < 1.1 * task_bytes(10)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2"])
def test_masked_small_integers_travel(dtype):
    host = np.ma.masked_array(GRID.astype(dtype), GRID % 6 == 0)
    # One row a chunk is so thin that chunks, as well as results, go from worker to worker.
    array = delayed(da.from_array(host, (1, 3), asarray=False))
    with connected(2) as client:
        for source in array, mgreduce.distribute(array):
            found = client.compute(mgreduce.max(source, 0)).result(PATIENCE)
            assert (found.tolist(), found.dtype) == (host.max(0).tolist(), dtype)
            assert found.filled().tolist() == host.max(0).filled().tolist()


def test_distribute_wakes_an_adaptive_cluster():
    with connected(0) as client:
        client.cluster.adapt(minimum=0, maximum=2, interval="50ms")
        assert mgreduce.sum(mgreduce.distribute(da.ones(100, chunks=10))).compute() == 100


class TestTheCallersGpu:
    """The threads that run the tasks start on GPU 0."""

    @pytest.mark.parametrize("axis", [None, 0])
    def test_host_chunks(self, emulated, axis):
        with emulation.GPUS[1].current():
            result = mgreduce.sum(delayed(da.from_array(GRID, 2)), axis, device="gpu")
        np.testing.assert_array_equal(result.compute(scheduler="threads"), GRID.sum(axis))
        assert emulation.GPUS[1].launches and not emulation.GPUS[0].launches

    def test_distribute(self, emulated):
        with emulation.GPUS[1].current():
            array = mgreduce.distribute(da.from_array(GRID, 2), device="gpu")
        assert {chunk.number for chunk in array.dask.values()} == {1}

    @pytest.mark.parametrize("form", [lambda array: array, delayed, without_sizes])
    def test_result_lies_with_the_chunks(self, emulated, form):
        with emulation.GPUS[1].current():
            array = form(emulated.chunked(GRID, 2))
        [result] = mgreduce.argmax(array).to_delayed().ravel()
        found = result.compute(scheduler="threads")
        assert (found.number, fetch(found)) == (1, 23)


@pytest.mark.gpu
class TestAnotherLibrarysStream:
    """The owner overwrites or frees its array, on its own stream, as soon as the call returns."""

    COUNT = 2**28

    @pytest.mark.parametrize("role", ["a", "where", "weights", "member", "chunk"])
    def test_pytorch(self, role):
        torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
        twos = cupy.full(self.COUNT, 2, "f4")
        calls = {
            "a": lambda t: mgreduce.sum(t),
            "where": lambda t: mgreduce.sum(twos, where=t),
            "weights": lambda t: mgreduce.average(twos, weights=t, returned=True)[1],
            "member": lambda t: mgreduce.sum_many([twos, t])[1],
            "chunk": lambda t: mgreduce.sum(
                da.Array({("torch", 0): t}, "torch", ((self.COUNT,),), meta=twos[:0]), keepdims=True
            ).compute(scheduler="sync"),
        }
        with torch.cuda.stream(torch.cuda.Stream()):
            ones = torch.ones(self.COUNT, device="cuda")
            results = []
            for turn in range(10):
                operand = ones > 0 if role == "where" else ones * 2
                results.append(calls[role](operand))
                if turn % 2:
                    operand.zero_()
                kind = operand.dtype
                del operand
                torch.zeros_like(ones, dtype=kind)
        assert [result.item() for result in results] == [2 * self.COUNT] * 10

    def test_jax(self, monkeypatch):
        monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        jax = pytest.importorskip("jax")
        ones, results = jax.numpy.ones(self.COUNT), []
        overwrite = jax.jit(lambda array: array * 7, donate_argnums=0)
        for _ in range(10):
            results.append(mgreduce.sum(twos := ones * 2))
            overwrite(twos)
        assert [result.item() for result in results] == [2 * self.COUNT] * 10

    @pytest.mark.parametrize("foreign", [OnlyDlpack, OnlyCudaInterface])
    def test_either_protocol(self, foreign):
        cupy = pytest.importorskip("cupy")
        theirs, ours = cupy.cuda.Stream(non_blocking=True), cupy.cuda.Stream(non_blocking=True)
        results = []
        with theirs:
            array = cupy.empty(self.COUNT, "f4")
        for _ in range(10):
            with theirs:
                array.fill(2)
                lent = foreign(array)
                if foreign is OnlyDlpack:  # CuPy takes its current stream for the producer's
                    theirs.synchronize()
            with ours:
                results.append(mgreduce.sum(lent))
            with theirs:
                array.fill(7)
        cupy.cuda.Device().synchronize()
        assert [result.item() for result in results] == [2 * self.COUNT] * 10

    @pytest.mark.parametrize("foreign", [OnlyDlpack, OnlyCudaInterface])
    def test_views_are_read_in_place(self, foreign):
        array = pytest.importorskip("cupy").asarray(GRID)
        for box in np.s_[::-1, 1::2], np.s_[:0], np.s_[1, 2, ...]:
            view = runtime.borrow(foreign(array[box]))
            assert not view.size or view.data.ptr == array[box].data.ptr
            assert mgreduce.sum(foreign(array[box])).item() == GRID[box].sum()


@pytest.mark.gpu
def test_ptx_runs_on_a_card_that_nvrtc_does_not_know(monkeypatch, tmp_path):
    cupy = pytest.importorskip("cupy")
    monkeypatch.setenv("MGREDUCE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_target", lambda architecture, supported: "compute_75")
    gpu = runtime.Gpu(0)  # with no kernel loaded yet
    monkeypatch.setattr(runtime, "numbered", lambda number: gpu)
    subnormal = np.full(1000, 1e-44, "f4")
    assert mgreduce.sum(cupy.asarray(subnormal)).item() == subnormal.sum(dtype="f8")
    assert all(b".target sm_75" in entry.read_bytes() for entry in tmp_path.iterdir())
    assert any(tmp_path.iterdir())
