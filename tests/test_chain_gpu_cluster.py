"""Chains on real dask-cuda workers: one, and two that share the GPU."""

import gc
import re
from functools import partial

import numpy as np
import pytest
from chains import ANALYSES, COMPUTES, Chain, shrink_limits
from clusters import directly, lazy, until
from distributed import Client
from sample_files import volume

import mgreduce
from mgreduce._backends.cuda import runtime
from mgreduce._bench.clusters import shared_gpu_cluster
from mgreduce._execute import folds
from mgreduce._plan import portions

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(300)]

# Large enough for a median in passes, and for workers to merge partials among themselves.
A = volume((12, 256, 320), "f8") + 1
B, CHUNKS = A[::-1].copy(), (3, 128, 320)


def start_counting(dask_worker):
    counts = dask_worker.counted = {"launch": 0, "prepare": 0}

    def counted(name, function):
        def call(*arguments):
            counts[name] += 1
            return function(*arguments)

        return call

    for owner, name in (runtime.Kernel, "launch"), (folds.Fold, "prepare"):
        setattr(owner, name, counted(name, getattr(owner, name)))


def counted(client, name):
    return sum(client.run(lambda dask_worker: dask_worker.counted[name]).values())


def pool_bytes(client):
    def used():
        import cupy

        return cupy.get_default_memory_pool().used_bytes()

    return sum(client.run(used).values())


def distributed(values, chunks=CHUNKS):
    return mgreduce.distribute(lazy(values, chunks))


def assert_right(name, a, b, values=(A, B)):
    right, result = ANALYSES[name](np, *values), ANALYSES[name](mgreduce, a, b)
    with directly():
        found = mgreduce.to_host(result).compute(), mgreduce.to_host(result.compute())
    for each in found:
        np.testing.assert_allclose(each, right, 1e-10, 1e-10, err_msg=name, strict=True)


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def client(request):
    with shared_gpu_cluster(request.param) as cluster, Client(cluster) as client:
        client.run(start_counting)
        yield client


@pytest.mark.parametrize("name", ANALYSES)
def test_analyses_run_no_task_and_a_repeat_reads_the_chunks_as_they_are_now(client, name):
    def change(array_name, dask_worker):
        for key in [key for key in dask_worker.data if key[0] == array_name]:
            chunk = dask_worker.data[key]
            chunk[...] = (chunk - 50) ** 2 + 1
            chunk.device.synchronize()

    a, b = distributed(A), distributed(B)
    assert_right(name, a, b)
    client.run(change, a.name)
    assert_right(name, a, b, ((A - 50) ** 2 + 1, B))


@pytest.mark.parametrize("name", ["norm", "weighted mean", "z-score", "of a projection"])
def test_a_repeat_prepares_nothing_and_launches_what_explain_says(client, name):
    build = partial(ANALYSES[name], mgreduce, distributed(A), distributed(B))
    mgreduce.to_host(build()).compute()
    said = re.search(r"Launches: +(\d+) on the workers' GPUs", mgreduce.explain(build()))[1]
    launches, prepared = counted(client, "launch"), counted(client, "prepare")
    mgreduce.to_host(build()).compute()
    assert counted(client, "prepare") == prepared
    assert counted(client, "launch") - launches == int(said)


@pytest.mark.parametrize("seed", range(18))
def test_random_chains(client, monkeypatch, seed):
    shrink_limits(monkeypatch, seed)
    chain = Chain(seed, distributed, length=3, dask_steps=seed % 3 == 0)
    for compute in COMPUTES.values():
        chain.check(compute)


def test_nothing_outlives_a_call(client, monkeypatch):
    monkeypatch.setattr(portions, "_CLIENT_MERGE_BYTES", 0)
    gc.collect()
    until(lambda: not any(client.has_what().values()))
    empty, a, b = pool_bytes(client), distributed(A), distributed(B)
    for name in ANALYSES:
        assert_right(name, a, b)
    # The kept launches hold their tables of chunks, which are smaller than a result.
    until(lambda: pool_bytes(client) - empty - A.nbytes - B.nbytes < A[0].nbytes / 2)
    del a, b
    until(lambda: pool_bytes(client) - empty < A[0].nbytes / 2)
