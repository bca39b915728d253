"""Unchanged scripts on real dask-cuda workers: one, and two that share the GPU."""

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import CHUNKS, VOLUME, directly, lazy, tasks_run
from distributed import Client, futures_of, wait
from drawn_calls import COMMON_CALLS
from programs import Program

import mgreduce
from mgreduce._bench.clusters import shared_gpu_cluster

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

WEIGHTS = np.arange(16, dtype="f4")


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def client(request):
    with shared_gpu_cluster(request.param) as cluster, Client(cluster) as client:
        yield client


def test_results_are_of_cupy_as_in_dask_and_convert_to_numpy(client):
    x = mgreduce.distribute(lazy())
    theirs = dask.compute(x.max(1), x.min())
    with mgreduce.accelerate(strict=True), directly():
        ours = dask.compute(x.max(1), x.min())
        converted = np.asarray((x - x.min()).max(0)), np.asarray(x * WEIGHTS)
    assert [(type(a), a.dtype, a.tolist()) for a in ours] == [
        (type(a), a.dtype, a.tolist()) for a in theirs
    ]
    np.testing.assert_array_equal(converted[0], (VOLUME - VOLUME.min()).max(0), strict=True)
    np.testing.assert_array_equal(converted[1], VOLUME * WEIGHTS, strict=True)


def test_a_persisted_expression_with_numpy_operands_stays_on_the_gpu(client):
    x = mgreduce.distribute(lazy())
    before = tasks_run(client)
    with mgreduce.accelerate(strict=True):
        kept = ((x - x.max()) * WEIGHTS).persist()
        wait(kept)
        assert tasks_run(client) - before <= x.npartitions + x.numblocks[2]
        assert {future.type.__module__ for future in futures_of(kept)} == {"cupy"}
        found = np.asarray(kept)
    np.testing.assert_array_equal(found, (VOLUME - VOLUME.max()) * WEIGHTS, strict=True)


def test_host_chunks_give_numpy_results_and_persist_on_the_host(client):
    with mgreduce.accelerate(strict=True):
        x = lazy().persist()
        kept = (x - x.max(0)).persist()
        found = dask.compute(kept, (lazy() - lazy().min()).max(1))
    assert [type(a) for a in found] == [np.ndarray] * 2
    np.testing.assert_array_equal(found[0], VOLUME - VOLUME.max(0), strict=True)
    np.testing.assert_array_equal(found[1], (VOLUME - VOLUME.min()).max(1), strict=True)


@pytest.mark.parametrize("name", COMMON_CALLS)
def test_routines_take_numpy_operands(client, name):
    x = mgreduce.distribute(lazy())
    with mgreduce.accelerate(strict=True), directly():
        found = np.asarray(COMMON_CALLS[name](x))
    np.testing.assert_allclose(found, COMMON_CALLS[name](VOLUME.astype(float)), 1e-6)


@pytest.mark.parametrize("name", COMMON_CALLS)
def test_routines_take_numpy_operands_on_threads(name):
    import cupy

    x = da.from_array(cupy.asarray(VOLUME), CHUNKS, asarray=False)
    with mgreduce.accelerate(strict=True), dask.config.set(scheduler="threads"):
        found = np.asarray(COMMON_CALLS[name](x))
    np.testing.assert_allclose(found, COMMON_CALLS[name](VOLUME.astype(float)), 1e-6)


@pytest.mark.parametrize("seed", range(12))
def test_random_programs(client, seed):
    Program(seed).check(lambda *a: mgreduce.distribute(lazy(*a)), mgreduce.accelerate)


@pytest.mark.parametrize("seed", range(12, 20))
def test_random_programs_on_threads(seed):
    import cupy

    with dask.config.set(scheduler="threads"):
        Program(seed).check(lambda a, n: da.from_array(cupy.asarray(a), n), mgreduce.accelerate)


def test_chunks_of_a_store_are_folded_in_batches_and_give_numpy(client, tmp_path):
    zarr = pytest.importorskip("zarr")
    host = np.tile(VOLUME, (16, 1, 1))
    stored = zarr.open_array(tmp_path, mode="w", shape=host.shape, chunks=(1, 12, 16), dtype="f4")
    stored[:] = host
    x, before = da.from_zarr(tmp_path), tasks_run(client)
    with mgreduce.accelerate(strict=True):
        found = dask.compute(x.sum(0), (x - x.min(0)).max(2))
    assert tasks_run(client) - before < x.npartitions / 2
    assert [type(a) for a in found] == [np.ndarray] * 2
    np.testing.assert_array_equal(found[0], host.sum(0), strict=True)
    np.testing.assert_array_equal(found[1], (host - host.min(0)).max(2), strict=True)
