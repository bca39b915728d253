"""Schedulers that mgreduce doesn't know. test_dask_array_package.py runs these in a subprocess."""

from contextlib import contextmanager, nullcontext

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import connected
from numpy.testing import assert_allclose

import mgreduce

VALUES = np.random.default_rng(3).normal(size=(8, 6, 4))
ANOMALY = VALUES - VALUES.mean(0)
pytestmark = pytest.mark.timeout(100, method="thread")  # a signal doesn't reach frisky's waits


@contextmanager
def on_frisky(**options):
    """It patches `dask.compute` and `dask.persist` for the rest of the process."""
    frisky = pytest.importorskip("frisky")
    options |= {"dashboard_address": "127.0.0.1:0", "silence_summary": True}
    with frisky.LocalCluster(n_workers=2, **options) as cluster, cluster.get_client():
        yield


def test_frisky_started_under_accelerate():
    """It comes first, so that frisky wraps accelerate's functions and outlives them."""
    x = da.from_array(VALUES, (2, 3, 4))
    with mgreduce.accelerate() as report, on_frisky(transport="tcp"):
        assert_allclose((x - x.mean(0)).persist().max(1).compute(), ANOMALY.max(1))
    assert report.taken.keys() == {"mean", "max"}
    for context in nullcontext(), mgreduce.accelerate():
        with context:
            assert_allclose(dask.compute(x.sum(0).persist())[0], VALUES.sum(0))


@pytest.fixture(scope="module", params=["a function", "frisky"])
def scheduler(request):
    """A client of Dask's own is open as well, and must be given nothing."""
    with connected(1) as client:
        if request.param == "frisky":
            with on_frisky(processes=True):
                yield
        else:
            with dask.config.set(scheduler=lambda graph, keys, **_: dask.get(graph, keys)):
                yield
        assert not client.cluster.scheduler.task_prefixes


@pytest.fixture(params=["dask.array", "dask_array"])
def x(request, scheduler):
    return pytest.importorskip(request.param).from_array(VALUES, chunks=(2, 3, 4))


def test_distribute_and_reduce(x):
    kept = mgreduce.distribute(x + 0)
    assert (type(kept), kept.chunks) == (type(x), x.chunks)
    results = {
        "peak": mgreduce.max(kept - mgreduce.mean(kept, 0), 1),
        "rows": mgreduce.sum(kept, 2),
        "median": mgreduce.median(kept),
        "counts": mgreduce.histogram(kept, 5)[0],
        "groups": mgreduce.stats_by(kept, np.arange(8) % 2, "sum", 0)["sum"],
    }
    expected = {
        "peak": ANOMALY.max(1),
        "rows": VALUES.sum(2),
        "median": np.median(VALUES),
        "counts": np.histogram(VALUES, 5)[0],
        "groups": VALUES.reshape(4, 2, 6, 4).sum(0),
    }
    [by_plan], [by_dask] = mgreduce.compute(results), dask.compute(results)
    [in_two_steps] = dask.compute(*dask.persist(results))
    for name, result in results.items():
        assert_allclose(in_two_steps[name], expected[name])
        for value in by_plan[name], by_dask[name], result.compute(), result.persist().compute():
            assert_allclose(value, expected[name])


def test_accelerate(x):
    with mgreduce.accelerate(strict=True) as report:
        kept = (x + 0).persist()
        anomaly = (kept - kept.mean(0)).persist()
        found = anomaly.max(1).compute(), *dask.compute(anomaly.std(), kept.argmax(0))
    assert type(anomaly) is type(x) and report.taken.keys() == {"mean", "max", "std", "argmax"}
    for value, wanted in zip(found, (ANOMALY.max(1), ANOMALY.std(), VALUES.argmax(0)), strict=True):
        assert_allclose(value, wanted)


def test_xarray_under_accelerate(scheduler):
    xr = pytest.importorskip("xarray")
    data = xr.DataArray(VALUES, {"time": np.arange(8) % 2}, ("time", "y", "x"))

    def script(data):
        return (data - data.mean("y")).persist().groupby("time").std()

    with mgreduce.accelerate():
        found = script(data.chunk(time=2).persist()).compute()
    xr.testing.assert_allclose(found, script(data))


def test_an_error_in_a_task_is_raised(x):
    def fail(chunk):
        raise ZeroDivisionError("in a task")

    with pytest.raises(ZeroDivisionError, match="in a task"):
        mgreduce.sum(mgreduce.distribute(x.map_blocks(fail, meta=VALUES[:0, :0, :0]))).compute()
