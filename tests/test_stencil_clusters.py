"""Stencils over chunks that lie on several workers."""

from functools import partial
from math import prod

import dask
import numpy as np
import pytest
from clusters import connected, directly, lazy, scattered
from dask.task_spec import Task
from dask.utils import format_bytes
from distributed import Client, futures_of
from expressions import assert_same_bits
from numpy.testing import assert_allclose, assert_array_equal
from stencils import Composition, enstrophy, laplacian

import mgreduce as mg
from mgreduce._bench.clusters import shared_gpu_cluster

FLOW = np.random.default_rng(0).integers(-9, 9, (3, 48, 32, 40)).astype("f4")
CHUNKS = (16, 16, 20)
SLABS, DEALT = [0] * 4 + [1] * 4 + [2] * 4, [0, 1, 2] * 4
STENCILS = {
    "difference": lambda u, v, w: np.diff(u, axis=0),
    "periodic difference": lambda u, v, w: (np.roll(u, 1, 0) - u) * v,
    "gradient": lambda u, v, w: np.gradient(u, 0.5, axis=0) + np.gradient(w, axis=2, edge_order=2),
    "shift": lambda u, v, w: np.pad(u[:-2], ((2, 0), (0, 0), (0, 0)), constant_values=3) - u,
    "laplacian": lambda u, v, w: laplacian(u),
    "enstrophy": enstrophy,
}


@pytest.fixture(scope="module")
def client():
    with connected(3) as client:
        yield client


def assert_direct(x, right):
    with directly():
        assert_array_equal(mg.to_host(mg.sum(x, 0)).compute(), right.sum(0))
        assert_array_equal(mg.to_host(mg.max(x, 2)).compute(), right.max(2))
        assert mg.to_host(mg.argmin(x)).compute() == right.argmin()


@pytest.mark.parametrize("owners", [SLABS, DEALT], ids=["slabs", "dealt"])
@pytest.mark.parametrize("name", STENCILS)
def test_stencils_go_direct(client, name, owners):
    x = STENCILS[name](*(scattered(client, owners, each, CHUNKS) for each in FLOW))
    right = STENCILS[name](*FLOW)
    assert_direct(x, right)
    assert_array_equal(dask.compute(mg.sum(x, 1))[0], right.sum(1))


def test_one_plane_crosses_each_face_between_workers(client):
    x = laplacian(scattered(client, SLABS, FLOW[0], CHUNKS))
    assert f"{format_bytes(6 * FLOW[0, 0].nbytes)} of halos" in mg.explain(x)


@pytest.mark.parametrize("name", STENCILS)
def test_no_task_reads_the_chunks_of_two_workers(client, name):
    """Dask would copy one and later drop either, which could pull the fields apart."""
    fields = [scattered(client, SLABS, each, CHUNKS) for each in FLOW]
    result, holders = mg.sum(STENCILS[name](*fields), 1), client.who_has(futures_of(fields))
    assert_array_equal(dask.compute(result)[0], STENCILS[name](*FLOW).sum(1))
    tasks = [task for task in result.dask.values() if isinstance(task, Task)]
    read = [{holders[key][0] for key in task.dependencies if key in holders} for task in tasks]
    assert max(map(len, read)) == 1


def test_dissipation_goes_direct_under_accelerate(client):
    def dissipation(u):
        return sum((np.diff(u, axis=axis) ** 2).mean() for axis in range(3))

    u = scattered(client, SLABS, FLOW[0], CHUNKS)
    with mg.accelerate() as report, directly():
        assert_allclose(dissipation(u).compute(), dissipation(FLOW[0]), rtol=1e-6)
    assert not report.left


def test_a_persisted_stencil_keeps_its_chunks(client, monkeypatch):
    monkeypatch.setattr("mgreduce._accelerate.persisting._LEAST_FUSED_BYTES", 0)
    x = STENCILS["gradient"](*(scattered(client, SLABS, each, CHUNKS) for each in FLOW))
    with mg.accelerate():
        kept = x.persist()
    assert kept.chunks == x.chunks
    assert_same_bits(kept.compute(), STENCILS["gradient"](*FLOW))


def test_dask_cuts_the_halos_of_chunks_yet_to_be_computed(client):
    x = STENCILS["periodic difference"](*(lazy(each, CHUNKS) for each in FLOW))
    assert "cuts chunks that have yet to be computed" in mg.explain(x)
    assert_array_equal(mg.sum(x, 0).compute(), STENCILS["periodic difference"](*FLOW).sum(0))


@pytest.mark.parametrize("seed", range(100, 112))
def test_compositions_by_both_routes(client, seed):
    drawn = Composition(seed, for_dask=True)
    counts = [prod(map(len, chunks)) for chunks in drawn.chunks]
    owners = [[3 * number // count for number in range(count)] for count in counts]
    x = drawn(map(partial(scattered, client), owners, drawn.sources, drawn.chunks))
    for compute in mg.compute, dask.compute:
        assert_same_bits(compute(mg.max(x, ()))[0], drawn.value)


@pytest.mark.gpu
@pytest.mark.timeout(300)
@pytest.mark.parametrize("workers", [1, 2])
def test_stencils_go_direct_on_gpu_workers(workers):
    with shared_gpu_cluster(workers) as cluster, Client(cluster):
        fields = [mg.distribute(lazy(each, CHUNKS)) for each in FLOW]
        cases = [(build(*fields), build(*FLOW)) for build in STENCILS.values()]
        for x, right in cases:
            for _ in range(2):  # the second call uses the launches that the workers have kept
                assert_direct(x, right)
        # Last, since the scheduler may move such small chunks while a worker compiles.
        for x, right in cases:
            assert_array_equal(dask.compute(mg.to_host(mg.sum(x, 1)))[0], right.sum(1))
