"""`accelerate` itself: what it rebinds and restores, its report, and `compute` and `persist`."""

import pickle
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import (
    CHUNKS,
    PATIENCE,
    VOLUME,
    connected,
    directly,
    holders,
    lazy,
    persisted,
    remove_worker,
    scattered,
    tasks_run,
    until,
)
from dask import compute as imported_compute
from dask.array import mean as imported_mean
from distributed import Client, futures_of, wait
from programs import Program

import mgreduce
from mgreduce._accelerate import persisting

# In float32, NumPy and Dask lose every 1 that they add to 2²⁴ along the first axis.
LOSSY = np.vstack([np.full((1, 2), 2**24, "f4"), np.ones((8, 2), "f4")])


def is_accelerated():
    return bool((da.from_array(LOSSY).sum(0).compute() == 2**24 + 8).all())


def run_python(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr


@pytest.fixture
def any_size(monkeypatch):
    """Expressions of small chunks are fused as those of large ones are."""
    monkeypatch.setattr(persisting, "_LEAST_FUSED_BYTES", 0)


def test_it_lasts_as_long_as_the_outermost_block_and_each_report_counts_its_own():
    assert not is_accelerated()
    with mgreduce.accelerate() as outer:
        assert is_accelerated()
        with pytest.raises(KeyError), mgreduce.accelerate() as inner:
            assert is_accelerated()
            raise KeyError
        assert is_accelerated()
    assert not is_accelerated()
    assert (outer.taken, inner.taken) == ({"sum": 3}, {"sum": 1})


@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.mean(0),
        lambda a: da.mean(a, 0),
        lambda a: np.mean(a, axis=0),
        lambda a: imported_mean(a=a, axis=-2),
    ],
)
def test_every_spelling_is_taken_over(call):
    with mgreduce.accelerate(strict=True) as report:
        [found] = imported_compute(call(da.from_array(LOSSY)))
    np.testing.assert_array_equal(found, LOSSY.mean(0, "f8").astype("f4"), strict=True)
    assert (report.taken, report.left) == ({"mean": 1}, [])


def test_leaving_restores_every_name_and_setting_also_of_what_was_imported_meanwhile():
    pytest.importorskip("xarray")
    run_python("""
        import copy, sys
        import dask, dask.array as da, distributed, mgreduce
        from mgreduce import accelerate

        def stand_ins():
            modules = [m for name, m in sys.modules.items() if name.startswith(("dask", "xarray"))]
            classes = [c for m in modules for c in vars(m).values() if isinstance(c, type)]
            tables = [*map(vars, modules + classes), da.core._HANDLED_FUNCTIONS, globals()]
            functions = [f for t in tables for f in list(t.values()) if type(f) is type(stand_ins)]
            ours = [f for f in functions if "mgreduce" in f.__globals__["__name__"]]
            return [f for f in ours if f is not accelerate]

        before = copy.deepcopy(dask.config.config), list(sys.meta_path)
        with accelerate() as report:
            assert "xarray" not in sys.modules
            import xarray as xr
            from dask.array import nansum

            data = xr.DataArray(da.arange(6.0, chunks=2), {"g": ("x", [0, 1] * 3)}, "x")
            assert data.weighted(data.g).mean().compute() == 3 and stand_ins()
            assert any("weighted" in name.lower() for name in report.taken), report
        assert stand_ins() == [] and not hasattr(xr.DataArray, "mgreduce")
        assert [finder for finder in sys.meta_path if "mgreduce" in repr(finder)] == []
        assert all(dask.config.config[key] == value for key, value in before[0].items())
    """)


def test_without_a_block_it_lasts_and_works_inside_a_running_event_loop_as_in_a_notebook():
    run_python("""
        import asyncio
        import dask.array as da, distributed, mgreduce

        async def cell():
            report = mgreduce.accelerate()
            options = {"n_workers": 1, "processes": False, "dashboard_address": None}
            with mgreduce.local_cluster(device="cpu", **options) as cluster:
                with distributed.Client(cluster):
                    x = da.arange(8.0, chunks=2).persist()
                    assert (x - x.mean()).persist().max().compute() == 3.5
            assert da.arange(4, chunks=2).sum().compute() == 6
            assert report.taken == {"mean": 1, "max": 1, "sum": 1}

        asyncio.run(cell())
    """)


def test_a_result_computes_outside_the_block_and_in_another_process():
    with mgreduce.accelerate():
        result = (da.from_array(LOSSY, (9, 1)).sum(0) - 2**24).cumsum(0)
        function = pickle.loads(pickle.dumps(da.sum))
    np.testing.assert_array_equal(result.compute(), [8, 16])
    np.testing.assert_array_equal(result.compute(scheduler="processes", num_workers=1), [8, 16])
    assert function(da.from_array(LOSSY), 0).compute()[0] == 2**24


def test_threads_have_their_own_reports_and_strictness():
    everyone = threading.Barrier(4)

    def work(number):
        with mgreduce.accelerate(strict=number == 0) as report:
            everyone.wait(PATIENCE)
            assert all(is_accelerated() for _ in range(number + 1))
            if number:
                lazy().topk(2)
            everyone.wait(PATIENCE)
        return report.taken["sum"], len(report.left)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [(1, 0), (2, 1), (3, 1), (4, 1)]
        with mgreduce.accelerate() as report:
            assert all(pool.map(lambda _: is_accelerated(), range(8)))
    assert report.taken == {"sum": 8}
    assert not is_accelerated()


def test_what_is_left_to_dask_is_untouched_and_reported_once():
    def script(x):
        return x.topk(2), da.ma.masked_less(x, 0).sum(), x.astype("m8[s]").max()

    x = lazy()
    names = [array.name for array in script(x)]
    with mgreduce.accelerate() as report:
        for _ in range(2):
            assert [array.name for array in script(x)] == names
        total = (x.topk(1) + x.map_blocks(np.flip)).sum().compute()
    assert total == (VOLUME.max(-1, keepdims=True) + VOLUME).sum()
    assert [operation for operation, _ in report.left] == ["topk", "sum", "max", "flip"]
    for word in "MaskedArray", "timedelta64", "sum (1)":
        assert word in str(report)


def test_a_step_on_values_that_no_kernel_takes_is_reported_in_a_few_words():
    with mgreduce.accelerate() as report:
        assert da.arange(4, chunks=2).astype("m8[s]").astype("f8").sum().compute() == 6
    assert ("astype", "no kernel has astype of timedelta64[s]") in report.left


def test_strict_raises_for_a_reduction_and_not_for_a_step():
    with mgreduce.accelerate(strict=True) as report:
        assert lazy().map_blocks(np.flip).sum().compute() == VOLUME.sum()
        with pytest.raises(NotImplementedError, match=r"argtopk.*no such reduction"):
            lazy().argtopk(2)
        with pytest.raises(np.exceptions.AxisError):
            lazy().sum(3)
        with mgreduce.accelerate():
            lazy().topk(2)
    assert [operation for operation, _ in report.left] == ["flip", "argtopk", "topk"]


@pytest.mark.parametrize("step", ["_accelerate.reductions.execute", "_execute.folds.Fold.rows"])
def test_an_error_of_ours_is_no_reason_to_fall_back(monkeypatch, step):
    def fail(*_, **__):
        raise TypeError("a fault of ours")

    monkeypatch.setattr(f"mgreduce.{step}", fail)
    with mgreduce.accelerate(), pytest.raises(TypeError, match="a fault of ours"):
        lazy().sum().compute()


MISDECLARED = {
    "dtype": lambda x: x.map_blocks(lambda chunk: chunk.astype("f8") / 3, dtype="f4"),
    "shape": lambda x: x.map_blocks(lambda chunk: chunk[:, :, ::2], dtype="f4"),
    "mask": lambda x: x.map_blocks(lambda chunk: np.ma.masked_less(chunk, 0), meta=VOLUME),
}


def assert_misdeclared_chunks_give_what_dask_gives(x):
    def script():
        anomaly = x - x.max(keepdims=True)
        return dask.compute(x.max(), anomaly.min((0, 2)), (2 * x + 1).persist().min())

    theirs = script()
    with mgreduce.accelerate() as report:
        for found, expected in zip(script(), theirs, strict=True):
            np.testing.assert_array_equal(found, expected, strict=True)
    assert "aren't as declared" in str(report)
    with mgreduce.accelerate(strict=True), pytest.raises(NotImplementedError, match="declared"):
        x.max().compute()


@pytest.mark.parametrize("kind", MISDECLARED)
@pytest.mark.parametrize("make", [lambda x: x, da.Array.persist], ids=["lazy", "persisted"])
def test_chunks_that_are_not_as_declared_go_back_to_dask(any_size, kind, make):
    assert_misdeclared_chunks_give_what_dask_gives(make(MISDECLARED[kind](lazy())))


def test_an_array_that_is_changed_afterwards_doesnt_change_what_dask_is_given_back():
    x = MISDECLARED["dtype"](lazy())
    with mgreduce.accelerate():
        largest = x.max()
        x[0, 0, 0] = 1000
        assert largest.compute() == float(VOLUME.max()) / 3


def test_compute_takes_all_that_dask_takes():
    x, ran = lazy(), []

    def scheduler(graph, keys, **_):
        ran.append(keys)
        return dask.get(graph, keys)

    with mgreduce.accelerate():
        nested = {"a": [x.sum(), 1], 2: (dask.delayed(float)(x.max()),), "b": iter([x.min()])}
        assert dask.compute(nested, "text") == (
            {"a": [VOLUME.sum(), 1], 2: (VOLUME.max(),), "b": [VOLUME.min()]},
            "text",
        )
        assert dask.compute() == ()
        assert isinstance(dask.compute([x.sum()], traverse=False)[0][0], da.Array)
        assert x.sum().compute(scheduler=scheduler, optimize_graph=False) == VOLUME.sum()
    assert len(ran) == 1


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(any_size, seed):
    Program(seed).check(lazy if seed % 2 else da.from_array, mgreduce.accelerate)


def test_it_may_be_entered_before_the_client_and_left_before_that_closes():
    with mgreduce.accelerate(), connected(1):
        x = persisted(lazy())
        with directly():
            assert x.sum().compute() == VOLUME.sum()
    with connected(1) as client:
        with mgreduce.accelerate():
            pass
        before = tasks_run(client)
        assert lazy().sum().compute() == VOLUME.sum()
        assert tasks_run(client) > before


def test_persist_doesnt_wait_for_a_first_worker():
    with connected(0) as client, mgreduce.accelerate():
        x = lazy().persist()
        anomaly = (x - x.min()).persist()
        client.cluster.scale(1)
        np.testing.assert_array_equal(anomaly.compute(), VOLUME - VOLUME.min(), strict=True)


def test_persisted_chunks_are_computed_again_when_their_worker_dies():
    with connected(2) as client, mgreduce.accelerate():
        x = mgreduce.distribute(lazy())
        anomaly = persisted(2 * (x - x.max(0)) - x.min())
        remove_worker(client, holders(client, anomaly)[0])
        expected = 2 * (VOLUME - VOLUME.max(0)) - VOLUME.min()
        np.testing.assert_array_equal(anomaly.compute(), expected, strict=True)


# The client stays open from here on.
@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


def test_chains_and_expressions_of_resident_chunks_take_no_task(client):
    x, wide = mgreduce.distribute(lazy()), VOLUME.astype("f8")
    with mgreduce.accelerate(strict=True) as report, directly():
        z = (x - x.mean(0)) / x.std()
        found = dask.compute(abs(z).max(1), x.sum((0, 2)), x * np.arange(16))
        found += (np.asarray(x.min(1)), float(x.max()))
    expected = abs((wide - wide.mean(0)) / wide.std()).max(1), wide.sum((0, 2))
    expected += wide * np.arange(16), wide.min(1), wide.max()
    for ours, right in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, right, 1e-6)
    assert report.left == []


@pytest.fixture
def no_stealing(client):
    """An idle worker may take any waiting task from a busy one, so placement would vary."""
    stealing = client.cluster.scheduler.extensions["stealing"]
    client.sync(stealing.stop)
    yield
    client.sync(stealing.start)


PERSISTS = [da.Array.persist, lambda a: Client.current().persist(a)]


@pytest.mark.parametrize("persist", PERSISTS)
def test_a_persisted_expression_is_one_task_a_chunk(client, no_stealing, persist):
    x = mgreduce.distribute(lazy())
    before = tasks_run(client)
    with mgreduce.accelerate():
        kept = persist((x - x.min()) * (x.max() - 1) + x.max((0, 2), keepdims=True))
    wait(kept, timeout=PATIENCE)
    assert tasks_run(client) - before == x.npartitions + 1  # that one holds the 12 maxima
    assert kept.chunks == da.from_array(VOLUME, CHUNKS).chunks
    assert holders(client, kept) == holders(client, x)
    expected = (VOLUME - VOLUME.min()) * (VOLUME.max() - 1) + VOLUME.max((0, 2), keepdims=True)
    np.testing.assert_array_equal(kept.compute(), expected, strict=True)


@pytest.mark.parametrize("persist", PERSISTS)
@pytest.mark.parametrize("owner", [0, 1])
@pytest.mark.parametrize(
    "expression",
    [
        lambda x, row: x * x.max() - row,
        lambda x, row: x * x.max() - np.arange(16, dtype="f4"),
        lambda x, row: x - x.max((0, 2), keepdims=True),
        lambda x, row: x - x.max(0),
        lambda x, row: (x * x.max() - row)[2:, :, ::2].T,
    ],
)
def test_persisted_chunks_stay_with_their_inputs(client, no_stealing, persist, owner, expression):
    """The worker that holds a small input, which every task reads, gets no more than its share."""
    x = scattered(client, [0] * 16 + [1] * 32 + [0] * 16)
    row = scattered(client, [owner], VOLUME[0, 0], -1)
    with mgreduce.accelerate():
        kept = persist(expression(x, row))
    wait(kept, timeout=PATIENCE)
    assert {len(copies) for copies in client.who_has(futures_of(x)).values()} == {1}
    np.testing.assert_array_equal(kept.compute(), expression(VOLUME, VOLUME[0, 0]), strict=True)


def test_persist_keeps_annotations_of_other_arrays_strict(client):
    x = mgreduce.distribute(lazy())
    with dask.annotate(workers=["absent"]):
        bound = da.ones(4, chunks=2)
    with mgreduce.accelerate():
        kept, bound = dask.persist(x - x.min(), bound, optimize_graph=False)
    wait(kept, timeout=PATIENCE)
    tasks = client.cluster.scheduler.tasks
    until(lambda: {tasks[future.key].state for future in futures_of(bound)} == {"no-worker"})


def test_persist_keeps_its_options(client):
    x, [_, last] = mgreduce.distribute(lazy()), sorted(client.nthreads())
    with mgreduce.accelerate():
        [kept] = client.persist([x - x.min()], workers=[last])
    wait(kept, timeout=PATIENCE)
    assert set(holders(client, kept)) == {last}


@pytest.mark.parametrize("kind", MISDECLARED)
def test_chunks_that_are_not_as_declared_go_back_to_dask_on_workers(client, any_size, kind):
    x = persisted(MISDECLARED[kind](lazy(chunks=(4, 6, 8))))
    assert_misdeclared_chunks_give_what_dask_gives(x)


@pytest.mark.parametrize("seed", range(100, 115))
def test_random_programs_on_workers(client, any_size, seed):
    Program(seed).check(lambda *a: mgreduce.distribute(lazy(*a)), mgreduce.accelerate)
