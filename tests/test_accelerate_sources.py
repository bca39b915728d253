"""Unchanged scripts on chunks that have yet to be read: their values, tasks, reads and memory."""

import threading
import weakref
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import connected, tasks_run
from dask.callbacks import Callback
from numpy.testing import assert_allclose

import mgreduce
from mgreduce._compat import workers

SHAPE, CHUNKS, CHUNK_COUNT = (128, 6, 8), (1, 6, 8), 128
A, B = np.random.default_rng(0).integers(-99, 99, (2, *SHAPE)).astype("f8")

SCRIPTS = {
    "one reduction": lambda a, b: [a.sum(0)],
    "one launch": lambda a, b: [a.min(), a.max(), a.std()],
    "two sources": lambda a, b: [abs(a - b).mean(axis=(1, 2))],
    "several axes": lambda a, b: [a.mean(0), a.max(axis=(1, 2)), (a * b).sum(2)],
    "two levels": lambda a, b: [((a - a.mean(0)) * b).max(0)],
    "broadcast": lambda a, b: [(a * b.mean(axis=(1, 2), keepdims=True)).sum(0)],
}
each_script = pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)


class Store:
    """Stands for an open file. It counts its reads, and the chunks from them that are alive."""

    def __init__(self, values):
        self._values, self._lock = values, threading.Lock()
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim
        self.reads, self.most_alive, self._chunks = Counter(), 0, []

    def __getitem__(self, index):
        chunk = self._values[index].copy()
        if chunk.size:
            with self._lock:
                self.reads[repr(index)] += 1
                self._chunks = [*filter(lambda ref: ref() is not None, self._chunks)]
                self._chunks.append(weakref.ref(chunk))
                self.most_alive = max(self.most_alive, len(self._chunks))
        return chunk

    def lazy(self, chunks=CHUNKS):
        return da.from_array(self, chunks, name=False)


class Tasks(Callback):
    count = 0

    def _pretask(self, *_):
        self.count += 1


@pytest.fixture(autouse=True)
def two_threads():
    with dask.config.set(num_workers=2):
        yield


def check(script, a, b):
    with mgreduce.accelerate(strict=True):
        found = dask.compute(*script(a, b))
    for ours, right in zip(found, script(A, B), strict=True):
        assert type(ours) is type(right)
        assert_allclose(ours, right, 1e-12, 1e-12, strict=True)


@each_script
def test_each_chunk_is_read_once_by_fewer_tasks_than_chunks(script):
    a, b = Store(A), Store(B)
    with Tasks() as tasks:
        check(script, a.lazy(), b.lazy())
    assert tasks.count < CHUNK_COUNT / 2
    assert len(a.reads) == CHUNK_COUNT
    assert {*a.reads.values(), *b.reads.values()} == {1}


@pytest.mark.parametrize("name", ["one reduction", "one launch", "two sources", "several axes"])
def test_chunks_are_let_go_a_batch_at_a_time(name, one_task_at_a_time):
    a, b = Store(A), Store(B)
    check(SCRIPTS[name], a.lazy(), b.lazy())
    assert max(a.most_alive, b.most_alive) <= CHUNK_COUNT / 4


def test_a_source_too_large_to_hold_is_read_again_for_the_second_level(one_task_at_a_time):
    a, b = Store(A), Store(B)
    with dask.config.set({"array.chunk-size": A[0].nbytes}):
        check(SCRIPTS["two levels"], a.lazy(), b.lazy())
    assert ({*a.reads.values()}, {*b.reads.values()}) == ({2}, {1})
    assert a.most_alive <= CHUNK_COUNT / 4


def test_what_is_computed_beside_a_reduction_shares_its_reads():
    a = Store(A)
    x = a.lazy()
    with mgreduce.accelerate():
        total, running = dask.compute(x.sum(0), x.cumsum(0))
    assert_allclose(total, A.sum(0))
    assert_allclose(running, A.cumsum(0))
    assert {*a.reads.values()} == {1}


def test_a_selection_reads_only_its_chunks():
    a = Store(A)
    x = a.lazy()
    with mgreduce.accelerate(strict=True):
        found = dask.compute(x[:40].sum(0), x[:40].max(1))
    np.testing.assert_equal(found, (A[:40].sum(0), A[:40].max(1)))
    assert list(a.reads.values()) == [1] * 40


@each_script
def test_chunks_that_need_other_tasks(script):
    a, b = Store(A), Store(B)
    check(script, a.lazy().rechunk((8, 3, 8)), b.lazy().rechunk((8, 3, 8)))
    assert {*a.reads.values(), *b.reads.values()} == {1}


@pytest.mark.parametrize("seed", range(12))
def test_random_scripts_on_ragged_chunks_read_none_twice(seed):
    def script(a, b):
        random, results = np.random.default_rng(seed), []
        operands = [a, b, a * b, a.T, a - b.min(0), b - a.max(2, keepdims=True)]
        for _ in range(3):
            operand = operands[random.integers(len(operands))]
            axes = tuple(random.permutation(3)[: random.integers(1, 4)].tolist())
            results.append(getattr(operand, random.choice(["sum", "max", "var"]))(axes))
        return results

    a, b = Store(A), Store(B)
    chunks = tuple(np.random.default_rng(seed).integers((3, 2, 3), (12, 7, 9)).tolist())
    check(script, a.lazy(chunks), b.lazy(chunks))
    assert {*a.reads.values(), *b.reads.values()} == {1}


def test_an_error_in_a_read_reaches_the_script():
    def unreadable(chunk):
        raise OSError("the disk is gone")

    x = Store(A).lazy().map_blocks(unreadable, meta=A)
    with mgreduce.accelerate(), pytest.raises(OSError, match="the disk is gone"):
        dask.compute(x.sum(0), x.max(1))


@pytest.fixture(scope="module", params=["open_mfdataset", "open_dataset", "open_zarr"])
def opened(request, tmp_path_factory):
    """A function that opens stored weather, and the same weather in memory."""
    xr = pytest.importorskip("xarray")
    pytest.importorskip("zarr" if request.param == "open_zarr" else "netCDF4")
    days = np.datetime64("2001-01-01", "ns") + np.arange(len(A)) * np.timedelta64(1, "D")
    dims, folder = ("time", "lat", "lon"), tmp_path_factory.mktemp("weather")
    weather = xr.Dataset({"a": (dims, np.where(A > 90, np.nan, A)), "b": (dims, B)}, {"time": days})
    if request.param == "open_zarr":
        weather.chunk(time=2).to_zarr(folder, consolidated=False)
        return lambda: xr.open_zarr(folder, consolidated=False), weather
    packed = {"a": {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -999}}
    if request.param == "open_dataset":
        weather.to_netcdf(folder / "all.nc", encoding=packed)
        return lambda: xr.open_dataset(folder / "all.nc", chunks={"time": 2}), weather
    for month, part in weather.groupby("time.month"):
        part.to_netcdf(folder / f"{month}.nc", encoding=packed)
    return lambda: xr.open_mfdataset(f"{folder}/*.nc", chunks={"time": 2}), weather


def check_labelled(opened, count_tasks):
    xr, (open_lazily, weather) = pytest.importorskip("xarray"), opened
    for script in (
        lambda w: w.a.mean("time"),
        lambda w: w.groupby("time.month").max(),
        lambda w: (w.a - w.a.mean("time")).max(("lat", "lon")),
    ):
        with xr.set_options(use_numbagg=False, use_flox=False):  # which take seconds to compile
            right = script(weather)
        with open_lazily() as stored, mgreduce.accelerate(strict=True):
            before = count_tasks()
            xr.testing.assert_allclose(script(stored).compute(), right, 1e-12)
            assert count_tasks() - before < stored.a.data.npartitions


def test_files_that_xarray_opens(opened):
    with Tasks() as tasks:
        check_labelled(opened, lambda: tasks.count)


@pytest.fixture(scope="class")
def client():
    with connected(2) as client:
        yield client


class TestOnWorkers:
    @each_script
    def test_chunks_of_this_process_are_sent_several_to_a_task(self, client, script):
        before = tasks_run(client)
        check(script, da.from_array(A, CHUNKS), da.from_array(B, CHUNKS))
        assert tasks_run(client) - before < CHUNK_COUNT / 2

    def test_files_that_xarray_opens(self, client, opened):
        check_labelled(opened, lambda: tasks_run(client))

    def test_gpu_workers_fold_host_chunks_on_the_gpu_and_return_numpy(
        self, client, launches, monkeypatch, tmp_path
    ):
        zarr = pytest.importorskip("zarr")
        monkeypatch.setattr(workers, "is_cuda_worker", lambda worker: True)
        monkeypatch.setattr(workers, "_known", {})
        stored = zarr.open_array(tmp_path, mode="w", shape=SHAPE, chunks=CHUNKS, dtype=A.dtype)
        stored[:] = A
        before = tasks_run(client)
        check(
            lambda a, b: [a.sum(0), b.sum(1), a.sum(2)],
            da.from_zarr(tmp_path),
            da.from_array(B, CHUNKS),
        )
        assert launches
        assert tasks_run(client) - before < CHUNK_COUNT / 2
