"""Expressions over chunks that are on workers."""

import gc
import tempfile
import weakref

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import VOLUME, connected, directly, lazy, scattered, tasks_run, until
from expressions import Program, assert_same_bits
from numpy.testing import assert_allclose, assert_array_equal

import mgreduce as mg
from mgreduce._backends import dispatch
from mgreduce._bench.volumes import Volume
from mgreduce._compat import workers
from mgreduce._plan import making

OTHER = VOLUME[::-1, ::-1] + 1
HALVES = [0] * 32 + [1] * 32
PIPELINES = [
    ("sum", lambda a, b: (a - b) ** 2, None),
    ("mean", lambda a, b: a * b, (0, 2)),
    ("max", lambda a, b: abs(a[1:] - 0.5), None),
    ("sum", lambda a, b: a.T, 0),
    ("sum", lambda a, b: a > 0.9, 0),
    ("argmax", lambda a, b: (a * np.arange(16))[::-3, 5] - b[::-3, 0], 0),
]


@pytest.fixture(scope="module")
def client():
    with dask.config.set({"distributed.admin.low-level-log-length": 0}), connected(2) as client:
        yield client


@pytest.mark.parametrize(("name", "build", "axis"), PIPELINES)
def test_pipelines_go_direct_and_their_graphs_stay_small(client, name, build, axis):
    a, b = scattered(client, HALVES), scattered(client, HALVES, OTHER)
    result, right = getattr(mg, name)(build(a, b), axis), getattr(build(VOLUME, OTHER), name)(axis)
    with directly():
        assert_allclose(result.compute(), right, rtol=1e-6, strict=True)
    before = tasks_run(client)
    assert_allclose(dask.compute(result)[0], right, rtol=1e-6, strict=True)
    assert tasks_run(client) - before <= 8


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", range(400, 420))
def test_random_programs_by_both_routes(client, seed):
    program = Program(seed)
    x = program(map(mg.distribute, map(da.from_array, program.sources, program.chunks)))
    for compute in mg.compute, dask.compute:
        assert_same_bits(compute(mg.max(x.real, ()))[0], program.value.real)


def test_views_across_workers_and_operands_yet_to_be_computed(client):
    a = scattered(client, HALVES)
    assert "lie on different workers" in mg.explain(a - a[::-1])
    assert "of halos between workers" in mg.explain(a[1:] - a[:-1])
    assert_array_equal(mg.sum(a[1:] - a[:-1], 1).compute(), np.diff(VOLUME, axis=0).sum(1))
    assert mg.max(a - a.min(0)).compute() == (VOLUME - VOLUME.min(0)).max()
    assert mg.sum(a * lazy(OTHER)).compute() == (VOLUME * OTHER).sum()


def test_resident_chunks_of_another_dtype_than_declared(client):
    a = scattered(client, HALVES, VOLUME / 8)
    a = da.Array(a.dask, a.name, a.chunks, dtype="i2")
    with directly():
        assert_array_equal(mg.sum(a.T.astype("f8") * 8, 0).compute(), VOLUME.T.sum(0))


def test_launches_are_shared_and_kept(client, emulated, launches, monkeypatch):
    def noted(self, *arguments):
        prepared.append(arguments[0].label)
        real(self, *arguments)

    monkeypatch.setattr(workers, "is_cuda_worker", lambda worker: True)
    monkeypatch.setattr(workers, "_known", {})
    real, prepared = dispatch.PreparedFold.__init__, []
    monkeypatch.setattr(dispatch.PreparedFold, "__init__", noted)
    a, b = (mg.distribute(lazy(own, (2, 6, 16))) for own in (VOLUME, OTHER))
    for _ in range(3):
        with directly():
            [found] = mg.compute(mg.to_host([mg.sum(a[1:] * b[1:]), mg.max(a[1:] - 1)]))
        assert found == [(VOLUME * OTHER)[1:].sum(), VOLUME[1:].max() - 1]
    assert prepared == ["stats"] * 2
    assert sum("Expression<" in each.source for each in launches) == 3 * 2


def test_an_expression_keeps_no_chunk_alive(client):
    def held():
        gc.collect()
        return sum(client.run(lambda dask_worker: len(dask_worker.data)).values())

    a = mg.distribute(lazy())
    results = mg.sum(a[1:].T + 1, 0), mg.max(a[1:].T, 0)
    mg.compute(results)
    del a, results
    until(lambda: not held())


def opaque(array):
    return array.map_blocks(lambda chunk: chunk * 2, dtype=array.dtype)


class TestBatches:
    @pytest.mark.parametrize("axis", [None, 0, (1, 2)])
    @pytest.mark.parametrize("resident", [False, True])
    def test_a_result_alone_takes_fewer_tasks_than_chunks(self, client, axis, resident):
        a, b = scattered(client, HALVES) if resident else lazy(), scattered(client, HALVES, OTHER)
        right, before = VOLUME * 2 - OTHER, tasks_run(client)
        assert_array_equal(mg.sum(opaque(a) - b, axis).compute(), right.sum(axis))
        assert tasks_run(client) - before < a.npartitions / 2
        results = mg.to_host(mg.stats(opaque(a) - b, ["max", "argmax"], axis))
        np.testing.assert_equal(mg.compute(results), dask.compute(results))
        assert "A reducing task makes its own chunks" in mg.explain(opaque(a) - b, axis)

    @pytest.mark.parametrize("axis", [None, 1])
    @pytest.mark.parametrize("host", [VOLUME, np.ma.masked_less(VOLUME.astype("i2"), 3)])
    def test_several_results_take_no_more_tasks_than_one(self, client, axis, host):
        def counted(*results):
            before = tasks_run(client)
            return mg.compute(*results), tasks_run(client) - before

        x, names = da.from_array(host, -1), ["min", "max", "argmax", "mean"]
        if np.ma.isMA(host):
            x = da.ma.masked_less(da.from_array(host.data, -1), 3)
        results = mg.stats(x, names, axis)
        (found, again), tasks = counted(results, mg.to_host(results["max"]))
        assert tasks <= counted(mg.max(x, axis))[1]
        for name, by_dask in dask.compute(results)[0].items():
            assert type(found[name]) is type(by_dask)
            assert_allclose(found[name], getattr(host, name)(axis), rtol=1e-6)
        assert_array_equal(again, host.max(axis))
        assert not np.shares_memory(again, found["max"])

    def test_resident_chunks_stay_where_they_are(self, client):
        def holdings():
            return sum(map(len, client.who_has(a).values()))

        a = scattered(client, [0, 1] * 32)
        assert mg.sum(opaque(a)).compute() == VOLUME.sum() * 2
        assert holdings() == 64

    @pytest.mark.parametrize("scheduler", ["threads", None])
    def test_no_chunk_is_made_twice(self, client, scheduler, tmp_path):
        def noted(chunk):
            tempfile.NamedTemporaryFile(dir=tmp_path, delete=False).close()
            return chunk

        x = lazy().map_blocks(noted, meta=VOLUME[:0])
        cases = [
            (mg.sum(x), VOLUME.sum()),
            (mg.sum(x * opaque(x)), (VOLUME**2).sum() * 2),
            (mg.max(x - x.min()), np.ptp(VOLUME)),
            ([mg.sum(x), x.max()], [VOLUME.sum(), VOLUME.max()]),
            ([mg.max(x), mg.max(mg.max(x, 0))], [VOLUME.max()] * 2),
        ]
        with dask.config.set({"scheduler": scheduler} if scheduler else {}):
            for number, (result, right) in enumerate(cases, 1):
                until(lambda: all(k[0] != x.name for k in [*client.cluster.scheduler.tasks]))
                assert mg.compute(result) == (right,)
                assert len(list(tmp_path.iterdir())) == number * x.npartitions

    def test_annotated_and_large_chunks_keep_their_tasks(self, client):
        with dask.annotate(retries=2):
            annotated = opaque(lazy())
        assert "its own chunks" not in mg.explain(annotated)
        with dask.config.set({"array.chunk-size": VOLUME.nbytes // 64}):
            assert "its own chunks" not in mg.explain(opaque(lazy()))

    def test_chunks_that_share_an_open_file(self, client):
        x = da.from_array(Volume((8, 8, 8)), 2, meta=VOLUME[:0])
        before = tasks_run(client)
        assert mg.sum(x).compute() == np.float32(Volume((8, 8, 8)).exact_sum(None))
        assert tasks_run(client) - before < x.npartitions / 2

    def test_a_view_does_not_keep_its_array(self, client, monkeypatch):
        def first_of_many(_):
            assert not any(own() is not None for own in made)
            made.append(weakref.ref(array := np.ones(100)))
            return array[:1]

        made, x = [], da.ones(64, chunks=1)
        for module in making, workers:
            monkeypatch.setattr(module, "current_client", lambda: None)
        with dask.config.set(scheduler="sync"):
            x = x.map_blocks(first_of_many, meta=x._meta)
            assert "its own chunks" in mg.explain(x)
            assert mg.sum(x).compute() == 64

    def test_a_batch_leaves_work_for_workers_that_join(self, client):
        assert " 64 to reduce" in mg.explain(opaque(da.ones(1024, chunks=1)))

    def test_an_error_reaches_the_caller(self, client):
        with pytest.raises(ZeroDivisionError):
            mg.sum(lazy().map_blocks(lambda _: 1 / 0, meta=VOLUME[:0])).compute()
