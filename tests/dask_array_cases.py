"""The package dask-array. test_dask_array_package.py runs these in a process of their own."""

import gc
import importlib
import pickle
import weakref

import dask
import dask.array as da
import dask_array as xa
import numpy as np
import pytest
from clusters import connected, directly, persisted, until
from numpy.testing import assert_allclose, assert_array_equal

import mgreduce

RNG = np.random.default_rng(7)
VALUES, WEIGHTS = RNG.normal(size=(8, 6, 4)), RNG.uniform(1, 2, (8, 6, 4))
LABELS = RNG.integers(0, 3, (8, 6, 4))
CHUNKS = (2, 3, 4)


def foreign(values=VALUES):
    return xa.from_array(values, chunks=CHUNKS[: values.ndim])


def refuse(*_, **__):
    pytest.fail("something was computed")


def leaves(result):
    if isinstance(result, dict):
        return leaves(list(result.values()))
    return [a for r in result for a in leaves(r)] if isinstance(result, list | tuple) else [result]


@pytest.fixture(autouse=True)
def _in_this_thread():
    with dask.config.set(scheduler="sync"):
        yield


@pytest.fixture(scope="module")
def cluster():
    with dask.config.set(scheduler=None), connected(2) as client:
        yield client


@pytest.fixture
def client(cluster):
    with dask.config.set(scheduler=cluster):
        yield cluster


def into_out(function, make):
    out = make(np.zeros((6, 4)))
    assert function(make(VALUES), axis=0, out=out) is out
    return out


# Each is given a function that makes an array of NumPy's, or of dask-array's.
CALLS = {
    "sum": lambda make: mgreduce.sum(make(VALUES), 1),
    "scalar": lambda make: mgreduce.std(make(VALUES)),
    "where": lambda make: mgreduce.mean(VALUES, 0, where=make(LABELS) > 0),
    "weights": lambda make: mgreduce.average(VALUES, 0, weights=make(WEIGHTS), returned=True),
    "out": lambda make: into_out(mgreduce.max, make),
    "out of median": lambda make: into_out(mgreduce.median, make),
    "list": lambda make: mgreduce.sum([make(VALUES), WEIGHTS], (0, 1)),
    "argmax": lambda make: mgreduce.argmax(make(VALUES)),
    "stats": lambda make: mgreduce.stats(make(VALUES), ["min", "var", "p90"], 2),
    "by": lambda make: mgreduce.stats_by(VALUES, make(LABELS), "sum", size=3),
    "coarsen": lambda make: mgreduce.coarsen(make(VALUES), {0: 2, 1: 3}),
    "quantile": lambda make: mgreduce.quantile(make(VALUES), [0.1, 0.5], 0),
    "histogram": lambda make: mgreduce.histogram(make(VALUES), 5),
    "bincount": lambda make: mgreduce.bincount(make(LABELS[:, 0, 0]), minlength=3),
    "cov": lambda make: mgreduce.cov(VALUES, make(WEIGHTS), 0),
    "sum_many": lambda make: mgreduce.sum_many([make(VALUES), make(WEIGHTS)], 0),
    "sum_fields": lambda make: mgreduce.sum_fields(make(VALUES.view("f8,f8")[..., 0]), axis=0),
    "sum_packed": lambda make: mgreduce.sum_packed(make(VALUES), [[0, 3], [2, 3]], 0),
    "lazy": lambda make: mgreduce.sum(mgreduce.lazy(make(VALUES)) * 2),
    "expression first": lambda make: mgreduce.sum(mgreduce.lazy(WEIGHTS) * make(VALUES), 0),
    "expression second": lambda make: mgreduce.sum(make(VALUES) * mgreduce.lazy(WEIGHTS), 0),
    "to_host": lambda make: mgreduce.to_host({"top": mgreduce.max(make(VALUES), 0)}),
    "masked": lambda make: mgreduce.sum(make(np.ma.masked_less(VALUES, -1)), 0),
    "unknown sizes": lambda make: mgreduce.mean((x := make(VALUES))[x > 0]),
    "empty": lambda make: mgreduce.sum(make(VALUES)[:0] + 1, 0),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_functions_give_its_arrays_back(call):
    with dask.config.set(scheduler=refuse):
        results = leaves(call(foreign))
    assert {type(result) for result in results} == {xa.Array}
    expected = leaves(call(np.copy if call is not CALLS["masked"] else np.ma.copy))
    by_plan, by_graph = mgreduce.compute(*results), dask.compute(*results)
    for result, *values, wanted in zip(results, by_plan, by_graph, expected, strict=True):
        for value in *values, result.compute(), pickle.loads(pickle.dumps(result)).compute():
            assert_allclose(value, wanted, rtol=1e-12, strict=True)


def test_dask_arrays_stay_as_they_are():
    x, ours = da.from_array(VALUES, CHUNKS), mgreduce.sum(foreign(), 0)
    assert type(mgreduce.sum(x)) is da.Array
    assert [type(each) for each in mgreduce.to_host([x, ours])] == [da.Array, xa.Array]
    found = mgreduce.compute(x, ours, dask.delayed(3), foreign() + 1)
    for value, wanted in zip(found, (VALUES, VALUES.sum(0), 3, VALUES + 1), strict=True):
        assert_allclose(value, wanted)


# Each takes NumPy or dask-array, and two of its arrays.
FUSED = {
    "arithmetic": lambda xp, x, y: xp.sqrt(abs(x - y) ** 2 + 1) / 3,
    "where": lambda xp, x, y: xp.where(xp.isnan(x) | (x < 0), xp.zeros_like(x), y).clip(0, 1.5),
    "constants": lambda xp, x, y: x * xp.full_like(x, 2.5) + xp.ones_like(y),
    "astype": lambda xp, x, y: (10 * x).astype("i2") * np.float32(2),
    "transposes": lambda xp, x, y: (x.T + y.T).swapaxes(0, 1),
    "slices": lambda xp, x, y: x[1:7:2, ::-1, 2] * y[1:7:2, ::-1, 0],
    "new axes": lambda xp, x, y: x[:, None, :1].squeeze(2) - 1,
    "broadcasts": lambda xp, x, y: xp.broadcast_to(x * WEIGHTS[0, 0], (2, 8, 6, 4)),
    "concatenate": lambda xp, x, y: xp.concatenate([x, y]) + 1,
}
OPAQUE = {
    "cumsum": lambda xp, x, y: x.cumsum(0)[2:] + y[2:],
    "reshape": lambda xp, x, y: x.reshape(48, 4) * 2,
    "its own sum": lambda xp, x, y: x - y.sum(0),
    "keywords": lambda xp, x, y: xp.add(x, y, where=x > 0, out=y + 0),
    "fancy": lambda xp, x, y: x[[5, 0, 0, 3]] + 1,
    "a result of ours": lambda xp, x, y: xp.stack([m := mgreduce.mean(x, 0), -m]) * m,
}


@pytest.mark.parametrize("steps", FUSED.values(), ids=FUSED)
def test_steps_fuse_and_go_direct(client, steps):
    x, y = mgreduce.distribute(foreign()), mgreduce.distribute(foreign(WEIGHTS))
    assert type(x) is xa.Array and x.chunks == foreign().chunks
    result = mgreduce.sum(steps(xa, x, y), 0)
    with directly():
        assert_allclose(result.compute(), steps(np, VALUES, WEIGHTS).sum(0), rtol=1e-6)


@pytest.mark.parametrize("steps", OPAQUE.values(), ids=OPAQUE)
def test_other_nodes_are_sources(client, steps):
    x, y = persisted(foreign()), foreign(WEIGHTS)
    result = mgreduce.sum(steps(xa, x, y), 0)
    for value in result.compute(), persisted(result).compute(), dask.compute(result)[0]:
        assert_allclose(value, steps(np, VALUES, WEIGHTS).sum(0), atol=1e-12)


def test_operands_in_other_chunks():
    for chunks in (4, 6, 4), (1, 1, 2), (3, 4, 3):
        y = foreign() + xa.from_array(WEIGHTS, chunks=chunks)
        assert mgreduce.to_host(y).chunks == y.chunks
        assert_allclose(mgreduce.sum(y[1:], 1).compute(), (VALUES + WEIGHTS)[1:].sum(1))


def test_a_chain_is_one_plan_and_runs_no_task(client):
    x, month = persisted(xa.from_array(VALUES, chunks=(5, 3, 4)) + 1), np.arange(8) % 2
    z = (x - mgreduce.mean(x, 0)) / mgreduce.std(x, 0)
    monthly = mgreduce.stats_by(x, month, "mean", 0)["mean"]
    peak, spread = 2 * mgreduce.max(abs(z), 2), mgreduce.rms(x - monthly[month], 0)
    assert "in 3 level(s)" in mgreduce.explain(peak)
    with directly():
        found = peak.compute(), mgreduce.compute(spread)[0]
    assert_allclose(found[0], 2 * abs((VALUES - VALUES.mean(0)) / VALUES.std(0)).max(2))
    means = np.stack([VALUES[0::2].mean(0), VALUES[1::2].mean(0)])
    assert_allclose(found[1], np.sqrt(((VALUES - means[month]) ** 2).mean(0)))


def test_a_change_in_place_counts():
    x = foreign()
    total = mgreduce.sum(x, 0)
    x[0] = 100
    total[0] = -1
    assert_allclose(total[1:].compute(), VALUES.sum(0)[1:])
    assert_array_equal(total.compute()[0], -1)
    assert_allclose(mgreduce.sum(x, 0).compute(), VALUES[1:].sum(0) + 100)


def test_a_slice_reads_only_its_part():
    class Source:
        shape, dtype, ndim, read = VALUES.shape, VALUES.dtype, 3, 0

        def __getitem__(self, index):
            Source.read += VALUES[index].size
            return VALUES[index]

    total = mgreduce.sum(xa.from_array(Source(), chunks=CHUNKS)[3, 1:2])
    assert Source.read == 0
    assert_allclose(total.compute(), VALUES[3, 1].sum())
    assert Source.read == 4


def test_no_chunk_outlives_its_array(client):
    x = mgreduce.distribute(foreign())
    name, node = x.name, weakref.ref(x.expr)
    mgreduce.sum(x.cumsum(0) + x * 2).compute()
    del x
    gc.collect()
    assert node() is None
    until(lambda: not any(name in str(key) for key in client.who_has()))


# Each takes NumPy or dask-array, and one of its arrays. The report names what it took over.
TAKEN = {
    "method": (lambda xp, x: x.sum(0), {"sum"}),
    "function": (lambda xp, x: xp.nanstd(x, axis=(0, 2), ddof=1, keepdims=True), {"nanstd"}),
    "through NumPy": (lambda xp, x: np.max(x, axis=1) - np.mean(x), {"max", "mean"}),
    "median": (lambda xp, x: xp.nanmedian(x, 1), {"nanmedian"}),
    "index": (lambda xp, x: x.argmin(2), {"argmin"}),
    "dtypes": (lambda xp, x: (x > 0).sum(1, dtype="i2") + x.astype("f4").prod(1), {"sum", "prod"}),
    "chain": (lambda xp, x: abs((x - x.mean(0)) / x.std(0)).max(2), {"mean", "std", "max"}),
    "steps after": (lambda xp, x: (x - x.min(0))[1:].reshape(7, 24), {"min"}),
    "out": (lambda xp, x: x.max(0, out=x[0] * 0), {"max"}),
}
LEFT = {
    "cumsum": lambda x: x.cumsum(0),
    "nanquantile": lambda x: xa.nanquantile(x, 0.3, 0),
    "histogram": lambda x: xa.histogram(x, 4, (-2, 2))[0],
    "einsum": lambda x: xa.einsum("ijk,ijk->i", x, x),
    "sum": lambda x: x[x > 0].sum(),
    "mean": lambda x: xa.sliding_window_view(x, 3, axis=0).mean(-1),
}


@pytest.mark.parametrize(("script", "names"), TAKEN.values(), ids=TAKEN)
def test_accelerate_takes_its_reductions_over(script, names):
    plain = script(xa, foreign())
    with mgreduce.accelerate(strict=True) as report:
        with dask.config.set(scheduler=refuse):
            result = script(xa, foreign())
        kept = result.persist()
        values = result.compute(), dask.compute(result)[0], np.asarray(result), kept.compute()
    assert report.taken.keys() == names
    for each in result, kept:
        assert (type(each), each.dtype, each.chunks) == (xa.Array, plain.dtype, plain.chunks)
    for value in *values, result.compute():
        assert_allclose(value, script(np, VALUES), rtol=1e-6, strict=True)


@pytest.mark.parametrize("name", LEFT)
def test_accelerate_reports_the_others(name):
    with mgreduce.accelerate() as report:
        value = LEFT[name](foreign()).compute()
    assert not report.taken and name in dict(report.left)
    assert_array_equal(value, LEFT[name](foreign()).compute(), strict=True)
    with mgreduce.accelerate(strict=True), pytest.raises(NotImplementedError, match=name):
        LEFT[name](foreign())


def test_accelerate_keeps_its_errors_and_restores_its_names():
    before = xa.sum, dict(vars(xa.Array))
    with mgreduce.accelerate(), pytest.raises(np.exceptions.AxisError):
        foreign().sum(3)
    assert (xa.sum, dict(vars(xa.Array))) == before


def test_accelerate_takes_chunks_that_are_not_as_declared():
    x = foreign().map_blocks(lambda chunk: chunk.astype("f4"), dtype="f8")
    with mgreduce.accelerate():
        assert_allclose((x.sum(0) + 1).compute(), VALUES.sum(0) + 1, atol=1e-5)


def test_accelerate_goes_direct(client):
    x = persisted(foreign() + 1)
    with mgreduce.accelerate(strict=True), directly():
        value = abs(x - x.mean(0)).max(1).compute()
    assert_allclose(value, abs(VALUES - VALUES.mean(0)).max(1))


@pytest.fixture
def labelled():
    """From here on xarray makes dask-array's arrays, since that can't be undone."""
    xr = pytest.importorskip("xarray")
    importlib.import_module("mgreduce.xarray")
    importlib.import_module("dask_array.xarray").register()
    time = np.datetime64("2001-01-01", "ns") + np.arange(8) * np.timedelta64(10, "D")
    values = np.where(VALUES > 1.8, np.nan, VALUES)
    with xr.set_options(use_flox=False):  # flox turns dask-array's arrays into Dask's
        yield xr.DataArray(values, {"time": time, "y": np.arange(6.0)}, ("time", "y", "x"), "t")


def chunked(data):
    return data.chunk(time=2, y=3)


# Each takes a function that gives an object's accessor, or the object itself, and a DataArray.
LABELLED = {
    "mean": lambda on, t: on(t).mean("time"),
    "dataset": lambda on, t: on(t.to_dataset().assign(u=t * 2)).std(["y", "x"]),
    "count": lambda on, t: on(t).count("x"),
    "idxmax": lambda on, t: on(t).idxmax("y"),
    "quantile": lambda on, t: on(t).quantile([0.2, 0.5], "x"),
    "groupby": lambda on, t: on(t).groupby("time.month").mean(),
    "bins": lambda on, t: on(t).groupby_bins("y", [-1, 2, 9]).sum(),
    "anomaly": lambda on, t: on(t).groupby("time.month") - on(t).groupby("time.month").mean(),
    "resample": lambda on, t: on(t).resample(time="MS").max(),
    "weighted": lambda on, t: on(t).weighted(t.y + 1).std("y"),
    "coarsen": lambda on, t: on(t).coarsen(y=3).mean(),
}


def assert_same_object(result, expected):
    import xarray as xr

    arrays = result.values() if isinstance(result, xr.Dataset) else [result]
    assert {type(each.data) for each in arrays} == {xa.Array}
    for found in result.compute(), mgreduce.compute(result)[0], result.persist().compute():
        xr.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("script", LABELLED.values(), ids=LABELLED)
def test_accessor(labelled, script):
    with dask.config.set(scheduler=refuse):
        result = script(lambda data: data.mgreduce, chunked(labelled))
    assert_same_object(result, script(lambda data: data, labelled))


def by_lazy_labels(t):
    from xarray.groupers import UniqueGrouper

    marked = t.assign_coords(mark=(t > 0).astype(int))
    return marked.mgreduce.groupby(mark=UniqueGrouper(labels=[0, 1])).sum().drop_vars("mark")


# Each is compared with the same call on NumPy's values.
OF_ACCESSOR = {
    "stats": lambda t: t.mgreduce.stats(["min", "p90"], "time"),
    "weights": lambda t: t.compute().mgreduce.mean("y", weights=abs(t.isel(x=0).fillna(1))),
    "lazy weights": lambda t: t.compute().mgreduce.weighted(abs(t.fillna(1))).mean("y"),
    "corr": lambda t: t.mgreduce.corr(t * t, "time"),
    "histogram": lambda t: t.mgreduce.histogram(np.arange(-2.0, 3)),
    "lazy labels": by_lazy_labels,
    "lazy bins": lambda t: t.mgreduce.groupby_bins(abs(t).rename("size"), [0, 1, 9]).mean(),
    "gaps": lambda t: t.mgreduce.resample(time="7D").sum(),
    "group quantile": lambda t: t.mgreduce.groupby("time.month").quantile([0.1, 0.5]),
    "padded": lambda t: t.mgreduce.coarsen(y=4, boundary="pad").max(),
    "dates": lambda t: t.time.broadcast_like(t).where(t > 0).mgreduce.count("y"),
}


@pytest.mark.parametrize("script", OF_ACCESSOR.values(), ids=OF_ACCESSOR)
def test_more_of_the_accessor(labelled, script):
    assert_same_object(script(chunked(labelled)), script(labelled))


def test_distribute_of_a_dataset(client, labelled):
    data = labelled.to_dataset().assign(u=labelled[0, :, 0].drop_vars("time"))
    kept = mgreduce.distribute(chunked(data))
    assert_same_object(kept, data)
    assert_same_object(kept.mgreduce.max("y"), data.max("y"))


@pytest.mark.parametrize("script", LABELLED.values(), ids=LABELLED)
def test_xarray_under_accelerate(labelled, script):
    expected = script(lambda data: data, labelled)
    with mgreduce.accelerate() as report:
        assert_same_object(script(lambda data: data, chunked(labelled)), expected)
    assert report.taken or report.left


@pytest.mark.gpu
def test_chunks_on_a_gpu():
    import cupy

    x = mgreduce.distribute(foreign(), device="gpu")
    result = mgreduce.max(abs(x - mgreduce.mean(x, 0)), 1)
    assert type(result) is xa.Array and isinstance(result.compute(), cupy.ndarray)
    assert_allclose(mgreduce.to_host(result).compute(), abs(VALUES - VALUES.mean(0)).max(1))


@pytest.mark.parametrize(
    "build",
    [
        lambda xp, a: xp.roll(a, (1, -2), (0, 1)) - a,
        lambda xp, a: xp.diff(a, axis=0),
        lambda xp, a: xp.gradient(a, 0.5, axis=1),
        lambda xp, a: xp.pad(a, 1, mode="wrap"),
    ],
)
def test_stencils(build):
    found = mgreduce.sum(build(xa, foreign()) ** 2, 1)
    assert_allclose(found.compute(), (build(np, VALUES) ** 2).sum(1))


def test_scans():
    totals, windows = mgreduce.cumsum(foreign(), 0), mgreduce.rolling(foreign(), 2, "sum", 0)
    assert type(totals) is type(windows) is xa.Array and totals.chunks == foreign().chunks
    assert_allclose(totals.compute(), VALUES.cumsum(0))
    assert_allclose(mgreduce.nanmax(windows, 0).compute(), (VALUES[1:] + VALUES[:-1]).max(0))


def test_rolls_and_differences_fuse():
    a = foreign()
    assert "Not fused" not in mgreduce.explain(xa.diff(xa.roll(a, 1, 1), axis=0))
