"""xarray's reductions, weights, windows and pairs under `accelerate`, against plain xarray."""

import dask.array as da
import numpy as np
import pytest
from clusters import connected, directly, holders
from labelled_scripts import SCRIPTS, SPACE, assert_script_is_direct, climate, cosines

import mgreduce

xr = pytest.importorskip("xarray")

from test_accelerate_groups import SIZES, compare, form, lengths, pick, sample  # noqa: E402

import mgreduce.xarray  # noqa: E402

NAMES = ["sum", "prod", "mean", "var", "std", "min", "max", "median", "count", "any", "all"]
WEIGHTED = ["sum", "mean", "var", "std", "sum_of_weights", "sum_of_squares"]
DIMS = ["time", "y", ("y", "x"), ["x", "time"], None, ...]


def some(rng, **choices):
    return {key: pick(rng, *values) for key, values in choices.items() if rng.random() < 0.3}


def keywords_for(rng, name):
    choices = {"keep_attrs": (True, False)}
    if name not in ("count", "any", "all", "sum_of_weights"):
        choices["skipna"] = True, False
    return some(rng, **choices)


def counts_for(rng, name):
    if name in ("sum", "prod"):
        return some(rng, min_count=(0, 1, 3))
    return some(rng, ddof=(1,)) if name in ("var", "std") else {}


def weights_for(rng, data):
    dims = pick(rng, ["y"], ["x", "y"], ["time"], ["time", "y", "x"], ["y", "member"])
    sizes = {dim: SIZES.get(dim, 2) for dim in dims}
    values = rng.integers(0, 5, [*sizes.values()]).astype(pick(rng, "f8", "f8", "f4", "i4", "?"))
    labels = {dim: data[dim] for dim in dims if dim in data.coords}
    weights = xr.DataArray(values, labels, dims, pick(rng, None, "area"), {"units": "m2"})
    weights = weights.assign_coords(some(rng, height=[2.0, 10.0], grid=["coarse"]))
    if "time" in dims and rng.random() < 0.3:
        weights = weights.isel(time=slice(3, None))
    chunks = {dim: lengths(rng, size) for dim, size in weights.sizes.items()}
    return weights.chunk(chunks) if rng.random() < 0.3 else weights


def reduction(rng):
    data, name, dim = sample(rng), pick(rng, *NAMES), pick(rng, *DIMS)
    keywords = keywords_for(rng, name) | counts_for(rng, name)
    return lambda: getattr(data, name)(dim, **keywords)


def position(rng):
    data, name = sample(rng), pick(rng, "argmin", "argmax", "idxmin", "idxmax")
    dim, keywords = pick(rng, "time", "y"), keywords_for(rng, name)
    return lambda: getattr(data, name)(dim, **keywords)


def quantile(rng):
    data, dim = sample(rng, dtypes=("f4", "f8", "i2")), pick(rng, *DIMS)
    q, keywords = pick(rng, 0.3, [0.9], [0.1, 0.75]), keywords_for(rng, "quantile")
    keywords |= some(rng, method=("lower", "midpoint", "hazen"))
    return lambda: data.quantile(q, dim, **keywords)


def weighted(rng):
    data, name, dim = sample(rng), pick(rng, "mean", *WEIGHTED), pick(rng, *DIMS)
    weights, keywords = weights_for(rng, data), keywords_for(rng, name)
    return lambda: getattr(data.weighted(weights), name)(dim, **keywords)


def coarsen(rng):
    data, name = sample(rng).drop_vars("name"), pick(rng, *NAMES)
    windows = pick(rng, {"time": 12}, {"time": 5}, {"y": 2, "time": 4}, {"y": 2, "x": 2})
    rules = {"boundary": pick(rng, "exact", "trim", "pad"), "side": pick(rng, "left", "right")}
    keywords = keywords_for(rng, name) | counts_for(rng, name)
    return lambda: getattr(data.coarsen(windows, **rules), name)(**keywords)


def pair(rng):
    a, name = sample(rng, False), pick(rng, "cov", "corr")
    b = sample(rng, False).assign_coords(a.coords).isel(pick(rng, {}, {"x": 0, "y": 1}))
    b = pick(rng, b, b, b.compute(), b.isel(time=slice(5, None)), b.assign_attrs(units="mm"))
    b = b.assign_coords(some(rng, height=[10.0]))
    keywords = some(rng, weights=[weights_for(rng, a)], **({"ddof": (0,)} if name == "cov" else {}))
    dim = pick(rng, "time", "time", ["x", "time"], None)
    return lambda: getattr(xr, name)(a, b, dim, **keywords)


def dot(rng):
    data = sample(rng, False)
    arrays, keywords = [data, weights_for(rng, data)][:: pick(rng, 1, 1, -1)], some(rng, dim=DIMS)
    return lambda: xr.dot(*arrays, **keywords)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("draw", [reduction, position, quantile, weighted, coarsen, pair, dot])
def test_random_calls_give_what_xarray_gives(draw, seed):
    compare(draw(np.random.default_rng(seed)))


# Each with the operation that the report must count, or None where xarray's steps may be taken.
CORNERS = {
    "negative weights": ("weighted.var", lambda d: d.pr.weighted(d.area - 0.1).var(SPACE)),
    "weights that cancel": ("weighted.mean", lambda d: d.pr.weighted(np.sign(d.lat)).mean("lat")),
    "only lazy weights": ("weighted.mean", lambda d: d.pr.compute().weighted(d.area).mean()),
    "weights in longer chunks": (
        None,
        lambda d: d.pr.chunk(lat=1, lon=1).weighted(d.area.chunk(lat=1, lon=-1)).mean("lat"),
    ),
    "complex values": ("weighted.std", lambda d: (d.pr + 1j * d.tas).weighted(d.area).std(SPACE)),
    "weighted durations": (None, lambda d: d.tas.astype("m8[s]").weighted(d.area).sum_of_weights()),
    "a point's correlation": ("corr", lambda d: xr.corr(d.tas, d.tas[:, 2, 3], "time")),
    "a point that is reduced": (None, lambda d: xr.corr(d.tas, d.pr[:, 2, 3], ["time", "lat"])),
    "weights of another level": (
        None,
        lambda d: xr.cov(
            *d[["tas", "pr"]].assign_coords(z=1).values(), weights=d.lon.assign_coords(z=2)
        ),
    ),
    "a lagged covariance": ("cov", lambda d: xr.cov(d.tas, d.pr.shift(time=2), "time")),
    "a method": ("dot", lambda d: d.tas.dot(cosines(d))),
    "an operator": ("dot", lambda d: d.tas @ d.area),
    "a stacked dimension": (
        "weighted.sum",
        lambda d: (s := d.stack(z=SPACE)).pr.weighted(s.area).sum("z"),
    ),
    "the encoding of labels": ("idxmax", lambda d: d.tas.idxmax("time", skipna=False)),
    "a label to fill in": (None, lambda d: d.pr.where(d.lat > 0).idxmin("lon", fill_value=-1)),
    "text beside numbers": ("nanmean", lambda d: d.assign(s=d.lat.astype(str)).mean("lat")),
    "windows of NumPy's": (None, lambda d: d.tas.coarsen(lon=2).reduce(np.ptp)),
}


@pytest.mark.parametrize("name", CORNERS)
def test_corners_give_what_xarray_gives(name):
    (operation, call), data = CORNERS[name], climate().chunk(time=40, lat=4)
    data.time.encoding["calendar"] = "standard"
    report = compare(lambda: call(data))
    assert operation is None or (operation in report.taken and not report.left)


@pytest.mark.parametrize(
    "call",
    [
        lambda d: d.tas.weighted(d.area).mean("depth"),
        lambda d: d.tas.weighted(d.lat.where(d.lat > 0)),
        lambda d: d.tas.weighted(xr.DataArray([1, 2], dims="lat")).sum(),
        lambda d: d.coarsen(time=5).mean(),
        lambda d: d.coarsen(time=5, boundary="wrap").mean(),
        lambda d: d.tas.quantile(1.5, "time"),
        lambda d: d.tas.quantile(0.5, "time", method="best"),
        lambda d: d.tas.idxmax(),
        lambda d: xr.corr(d.tas, d, "time"),
        lambda d: xr.cov(d.tas, d.pr, "depth"),
        lambda d: xr.dot(d.tas, d.area.data),
    ],
)
def test_errors_are_xarrays(call):
    data = climate().chunk(time=40)
    assert compare(lambda: call(data).compute()) is None


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "call",
    [
        lambda a: xr.corr(a, a, "time"),
        lambda a: xr.cov(a, a, "time"),
        lambda a: a.quantile(0.9, "time"),
        lambda a: a.median("time"),
        lambda a: a.mgreduce.std("time"),
    ],
)
def test_a_masked_cell_gives_nan_and_no_warning(call):
    data = xr.DataArray([[np.nan, 1], [np.nan, 3]], dims=["time", "x"]).chunk(1)
    with mgreduce.accelerate(strict=True):
        assert call(data).isnull().values.tolist() == [True, False]


@pytest.mark.parametrize("most_sent", [0, 1 << 20])
@pytest.mark.parametrize("keep", [xr.DataArray.copy, xr.DataArray.persist])
def test_nan_in_lazy_weights_is_an_error_only_when_they_are_computed(monkeypatch, keep, most_sent):
    monkeypatch.setattr("mgreduce._xarray.operands._MOST_SENT_WEIGHTS", most_sent)
    data = climate().chunk(time=40, lat=4)
    good, bad = keep(data.area), keep(data.area.where(data.lat > 0))
    assert compare(lambda: data.tas.weighted(good).mean(SPACE)).taken == {"weighted.mean": 1}
    with mgreduce.accelerate(strict=True):
        mean = data.tas.weighted(bad).mean(SPACE)
        with pytest.raises(ValueError, match="cannot contain missing values"):
            mean.compute()


def test_building_computes_nothing():
    def fail(chunk):
        raise AssertionError("a chunk was computed")

    data = climate().chunk(time=40)
    data = data.map(lambda a: a.copy(data=a.data.map_blocks(fail, meta=a.data._meta)))
    with mgreduce.accelerate():
        assert all(script(data).chunks is not None for script in SCRIPTS.values())


@pytest.mark.parametrize(
    ("operation", "call"),
    [
        ("rolling.median", lambda d: d.pr.rolling(time=5).median()),
        ("rolling.reduce", lambda d: d.rolling(lon=3, center=True).reduce(np.sum)),
        ("rolling.construct", lambda d: d.pr.rolling(time=5).construct("window")),
        ("rolling.std", lambda d: d.pr.rolling(lat=2, lon=3).std()),
        ("rolling.var", lambda d: d.pr.rolling(time=5).var(ddof=2)),
        ("rolling.sum", lambda d: d.pr.rolling(time=5).sum(dtype="f8")),
        ("rolling.count", lambda d: d.tas.astype("m8[s]").rolling(time=5).count()),
        ("rolling.count", lambda d: d.rolling(time=5).count()),
        ("rolling.mean", lambda d: (d.pr + 1j).rolling(time=5).mean()),
        ("cumsum", lambda d: d.tas.astype("m8[s]").cumsum("time")),
    ],
)
def test_what_mgreduce_lacks_is_untouched_and_reported(operation, call):
    data = climate().chunk(time=40)
    expected = call(data)
    with mgreduce.accelerate() as report:
        assert form(call(data)) == form(expected)
    assert (report.taken, [name for name, _ in report.left]) == ({}, [operation])
    with mgreduce.accelerate(strict=True), pytest.raises(NotImplementedError, match=operation):
        call(data)


@pytest.mark.parametrize("seed", range(24))
def test_the_accessors_weighted_gives_what_xarrays_gives(seed):
    rng = np.random.default_rng(seed)
    data, name, dim = sample(rng), WEIGHTED[seed % 6], pick(rng, *DIMS)
    weights, keywords = weights_for(rng, data), keywords_for(rng, name)
    eager = data.compute()
    expected = getattr(eager.weighted(weights.compute()), name)(dim, **keywords)
    found = getattr(pick(rng, data, eager).mgreduce.weighted(weights), name)(dim, **keywords)
    assert form(found.compute()) == form(expected)
    xr.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-6)


def test_distribute_without_a_client_persists_each_variable():
    data = climate()
    kept = mgreduce.distribute(data.chunk(time=40) + 1)
    assert all(len(array.data.dask.layers) == 1 for array in kept.values())
    xr.testing.assert_identical(kept, data + 1)


# The client stays open from here on.
@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


@pytest.mark.parametrize("name", SCRIPTS)
def test_scripts_on_resident_chunks_take_no_task(client, name):
    assert_script_is_direct(name)


def test_distribute_keeps_the_labels_and_puts_equal_chunks_on_the_same_worker(client):
    data = climate().assign(crs=1, label=("lon", list("abcdefgh"))).assign_attrs(title="sample")
    data["days"], data.tas.encoding["zlib"] = data.time.dt.days_in_month, True
    spread = mgreduce.distribute(data)
    assert (data.chunks, spread.tas.encoding) == ({}, {"zlib": True})
    assert spread.chunks == {"time": (36, 36), "lat": (6,), "lon": (8,)}
    assert [key for key in spread if spread[key].chunks is None] == ["crs", "label"]
    places = [holders(client, spread[key].data) for key in ("tas", "pr", "days")]
    assert places == [sorted(client.nthreads())] * 3
    xr.testing.assert_identical(spread, data)


@pytest.mark.parametrize("take", [lambda d: d.tas, lambda d: d.tas.variable])
def test_distribute_takes_one_labelled_array(client, take):
    array = take(climate().chunk(time=20))
    spread = mgreduce.distribute(array)
    assert (type(spread), type(spread.data), spread.chunks) == (type(array), da.Array, array.chunks)
    with mgreduce.accelerate(), directly():
        largest = spread.max("time").compute()
    xr.testing.assert_identical(largest, take(climate()).max("time"))
