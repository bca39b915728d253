"""xarray's groupby and resample under `accelerate`, against plain xarray with and without flox."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
from clusters import connected, directly, persisted, tasks_run
from distributed import Client
from grouped_scripts import SCRIPTS, weather

import mgreduce
from mgreduce._bench.clusters import shared_gpu_cluster

xr = pytest.importorskip("xarray")
pd = pytest.importorskip("pandas")
pytest.importorskip("flox")

from xarray.groupers import BinGrouper, UniqueGrouper  # noqa: E402

NAMES = ["sum", "prod", "mean", "var", "std", "min", "max", "count", "any", "all"]
SELECTIONS = ["median", "quantile"]
SIZES = {"time": 48, "y": 4, "x": 3}
GROUPINGS = {
    "months": lambda d: d.groupby("time.month"),
    "years": lambda d: d.groupby("time.year"),
    "seasons": lambda d: d.groupby("time.season"),
    "names": lambda d: d.groupby("name"),
    "labels with NaN": lambda d: d.groupby("level"),
    "resample": lambda d: d.resample(time="QS"),
    "resample with gaps": lambda d: d.drop_isel(time=range(12, 24)).resample(time="QS"),
    "bins": lambda d: d.groupby_bins("depth", [0, 0.4, 0.7, 1]),
    "empty bins": lambda d: d.groupby_bins("depth", [-2, -1, 0.3, 0.8]),
    "a dimension": lambda d: d.groupby("y"),
    "a bare dimension": lambda d: d.groupby("x"),
    "regions": lambda d: d.groupby("region"),
    "two keys": lambda d: d.groupby(["time.year", "name"]),
    "two dimensions": lambda d: d.groupby({"time.year": UniqueGrouper(), "y": UniqueGrouper()}),
    "lazy labels": lambda d: lazily(d, "region").groupby(region=UniqueGrouper(labels=[0, 1, 2, 3])),
    "lazy bins": lambda d: lazily(d, "depth").groupby(depth=BinGrouper([-1, 0, 0.5, 1])),
}


def lazily(data, name):
    return data.assign_coords({name: data[name].variable.chunk(-1)})


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def lengths(rng, size):
    if rng.random() < 0.5:
        return int(rng.integers(max(size // 12, 1), size + 1))
    cuts = rng.choice(np.arange(1, size), rng.integers(min(size, 9)), replace=False)
    return tuple(np.diff([0, *np.sort(cuts), size]).tolist())


def sample(rng, as_dataset=None, dtypes=("f4", "f4", "f8", "i2", "i8", "u1", "?")):
    """A lazy DataArray or Dataset, with coordinates of every kind."""
    chunks = {dim: lengths(rng, size) for dim, size in SIZES.items()}

    def variable():
        dims, dtype = [str(dim) for dim in rng.permutation([*SIZES])], pick(rng, *dtypes)
        values = rng.uniform(0.5, 2, [SIZES[dim] for dim in dims])
        if np.dtype(dtype).kind in "fc":
            values[rng.random(values.shape) < pick(rng, 0, 0.1, 0.8)] = np.nan
        values = values > 0.7 if dtype == "?" else values.astype(dtype)
        return xr.Variable(dims, values, {"units": "K"}, {"zlib": True}).chunk(chunks)

    count = SIZES["time"]
    times = pd.date_range("2001-01-01", periods=count, freq=pick(rng, "9D", "17D", "MS"))
    coordinates = {
        "time": ("time", times, {"axis": "T"}, {"calendar": "standard"}),
        "y": ("y", pick(rng, [1.0, 2, 3, 4], [2.0, 1, 2, 3]), {"axis": "Y"}),
        "height": ((), 2.0, {"units": "m"}),
        "name": ("time", rng.choice(["b", "a", "cc"], count), {"kind": "text"}, {"dtype": "S1"}),
        "level": ("time", np.repeat(rng.permutation([1, 2, 3, 5, np.nan, 2]), count // 6)),
        "depth": ("time", pick(rng, np.sort, np.asarray)(rng.random(count)), {"units": "m"}),
        "region": (("y", "x"), rng.permutation(np.arange(12) % 3).reshape(4, 3)),
    }
    if not (rng.random() < 0.35 if as_dataset is None else as_dataset):
        return xr.DataArray(variable(), coordinates).rename(pick(rng, "a", None))
    return xr.Dataset({"a": variable(), "b": variable()}, coordinates, {"title": "sample"})


def variables(data):
    whole = data.variables if isinstance(data, xr.Dataset) else {None: data.variable}
    return {**whole, **data.coords.variables}


def form(data):
    described = {
        k: (v.dims, v.dtype, v.chunks, v.attrs, v.encoding) for k, v in variables(data).items()
    }
    name = data.name if isinstance(data, xr.DataArray) else list(data.data_vars)
    return type(data), name, data.attrs, described, {k: type(v) for k, v in data.indexes.items()}


def outcome(function):
    try:
        return function()
    except Exception as error:
        return error


def compare(function):
    """Checks that `function` gives or raises the same under accelerate, and returns the report."""
    with warnings.catch_warnings(action="ignore"), dask.config.set(scheduler="sync"):
        expected = outcome(function)
        with mgreduce.accelerate() as report:
            result = outcome(function)
        if isinstance(expected, Exception):
            assert repr(result) == repr(expected)
            return None
        if isinstance(result, Exception):
            raise result
        assert form(result) == form(expected)
        if report.taken and not isinstance(right := outcome(expected.compute), Exception):
            with mgreduce.accelerate():
                computed = result.compute()
            assert [v.dtype for v in variables(computed).values()] == [
                v.dtype for v in variables(result).values()
            ]
            xr.testing.assert_allclose(computed, right, rtol=2e-5, atol=1e-6)
    return report


def random_reduction(seed, grouping, names):
    rng = np.random.default_rng(seed)
    data, name, keywords = sample(rng), pick(rng, *names), {}
    choices = {"keep_attrs": (True, False), "dim": (..., ["time", "x"])}
    if name not in ("count", "any", "all"):
        choices["skipna"] = True, False
    if name in ("sum", "prod", "var", "std"):
        choices |= {"min_count": (1, 3)} if name in ("sum", "prod") else {"ddof": (1,)}
    keywords = {key: pick(rng, *values) for key, values in choices.items() if rng.random() < 0.2}
    if name == "quantile":
        keywords["q"] = pick(rng, 0.3, [0.9], [0.1, 0.75])
    print(seed, grouping, name, keywords)
    return lambda: getattr(GROUPINGS[grouping](data), name)(**keywords)


def random_arithmetic(seed, grouping):
    rng = np.random.default_rng(seed)
    data, groups = sample(rng, dtypes=("f4", "f8", "i2")), GROUPINGS[grouping]
    table = groups(data.compute()).mean()
    [dim] = [name for name in table.dims if name not in data.dims] or ["time"]
    size = table.sizes[dim]
    table = pick(
        rng,
        lambda: table,
        lambda: table,
        lambda: table.isel({dim: rng.permutation(size)}),
        lambda: table.isel({dim: slice(1, None)}),
        lambda: table.isel(x=0, drop=False),
        lambda: table.expand_dims(member=2),
        lambda: table["a"] if isinstance(table, xr.Dataset) else table.to_dataset(name="c"),
    )()
    if rng.random() < 0.7:
        table = table.chunk({name: lengths(rng, n) for name, n in table.sizes.items() if n})
        table = table.assign_coords(table.coords.to_dataset().compute().coords)
    step = pick(rng, lambda g, t: g - t, lambda g, t: t / g, lambda g, t: g > t)
    return lambda: step(groups(data), table)


@pytest.fixture(autouse=True)
def without_numbagg(monkeypatch):
    """It takes up to 20 s to compile a function."""
    monkeypatch.setattr("dask.array.reductions.HAS_NUMBAGG", False, raising=False)
    with xr.set_options(use_numbagg=False):
        yield


@pytest.fixture(params=[True, False], ids=["flox", "no flox"])
def use_flox(request):
    with xr.set_options(use_flox=request.param):
        yield request.param


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_reductions_are_xarrays(grouping, use_flox):
    first = 100 * list(GROUPINGS).index(grouping)
    reports = [compare(random_reduction(first + n, grouping, NAMES)) for n in range(3)]
    assert any(report and report.taken for report in reports) or (
        "lazy" in grouping and not use_flox
    )


@pytest.mark.parametrize("grouping", ["months", "years", "resample with gaps", "bins", "regions"])
def test_medians_and_quantiles_are_xarrays(grouping, use_flox):
    reports = [compare(random_reduction(seed, grouping, SELECTIONS)) for seed in range(2)]
    assert use_flox or any(report and report.taken for report in reports)


@pytest.mark.parametrize(("grouping", "method"), [("seasons", "lower"), ("empty bins", "hazen")])
def test_other_methods_of_quantiles_are_xarrays(grouping, method, use_flox):
    data = sample(np.random.default_rng(len(grouping)), dtypes=("f4", "i2"))
    report = compare(lambda: GROUPINGS[grouping](data).quantile([1 / 3, 0.9], method=method))
    assert (report.taken, report.left) == ({"groupby.quantile": 1}, [])


@pytest.mark.parametrize("grouping", ["seasons", "empty bins"])
def test_first_and_last_are_xarrays(grouping, use_flox):
    data = sample(np.random.default_rng(len(grouping)), dtypes=("f4", "f8"))
    assert compare(lambda: GROUPINGS[grouping](data).first()).taken
    report = compare(lambda: GROUPINGS[grouping](data).last(skipna=False, keep_attrs=False))
    assert use_flox or report.taken  # On most chunks, flox refuses to keep NaN.


@pytest.mark.parametrize("grouping", ["months", "seasons", "names", "labels with NaN", "regions"])
def test_arithmetic_is_xarrays(grouping):
    first = 100 * list(GROUPINGS).index(grouping)
    reports = [compare(random_arithmetic(first + n, grouping)) for n in range(3)]
    is_taken = any(report and report.taken["arithmetic with groups"] for report in reports)
    assert is_taken == (grouping in ("months", "seasons", "names"))


@pytest.mark.parametrize(
    "step",
    [
        lambda a: a.std("time"),
        lambda a: a.sum("y", keepdims=True),
        lambda a: a.fillna(0).argmax("time"),
        lambda a: a[{"time": slice(3, None, 2)}].max("x"),
        lambda a: a.resample(time="YS").max(),
    ],
)
def test_reductions_of_anomalies_are_xarrays(step):
    data = sample(np.random.default_rng(1), as_dataset=False, dtypes=["f8"]).groupby("time.season")
    assert compare(lambda: step(data - data.mean())).taken["arithmetic with groups"] == 1


@pytest.mark.parametrize("grouping", ["years", "resample"])
def test_attributes_that_are_not_kept_are_dropped_as_xarray_drops_them(grouping, use_flox):
    data = sample(np.random.default_rng(0), as_dataset=True)
    assert compare(lambda: GROUPINGS[grouping](data).mean(keep_attrs=False)).taken
    assert compare(lambda: GROUPINGS[grouping](data.a).max(keep_attrs=False)).taken


def test_a_table_in_a_file_is_read_only_when_the_result_is_computed():
    class Stored(xr.backends.BackendArray):
        shape, dtype, reads = (12,), np.dtype("f8"), 0

        def __getitem__(self, key):
            self.reads += 1
            return np.arange(12.0)[key.tuple]

    data, stored = weather(da.from_array).tas[::20], Stored()
    values = xr.Variable("month", xr.core.indexing.LazilyIndexedArray(stored))
    table = xr.DataArray(values, {"month": range(1, 13)})
    with mgreduce.accelerate() as report:
        result = data.groupby("time.month") - table
    assert report.taken
    assert not stored.reads
    assert form(result) == form(data.groupby("time.month") - table)
    xr.testing.assert_equal(result.drop_vars("month"), data - (data.time.dt.month - 1))


@pytest.mark.parametrize(
    ("call", "operation", "reason"),
    [
        (lambda d: d.resample(time="YS").cumprod(), "resample.cumprod", "no such"),
        (lambda d: d.groupby("time.year").var(ddof=2), "groupby.var", "ddof"),
    ],
)
def test_what_is_left_to_xarray_is_reported(call, operation, reason, use_flox):
    data = weather(da.from_array).tas.chunk(time=-1)
    assert reason in dict(compare(lambda: call(data)).left)[operation]
    with mgreduce.accelerate(strict=True), pytest.raises(NotImplementedError, match=reason):
        call(data)


@pytest.fixture(scope="module")
def client():
    with connected(2) as client:
        yield client


@pytest.mark.parametrize(
    ("script", "calendar"),
    [*((name, "standard") for name in SCRIPTS), ("anomalies", "noleap"), ("months", "360_day")],
)
def test_scripts_on_resident_chunks_run_no_task(client, script, calendar):
    if calendar != "standard":
        pytest.importorskip("cftime")
    data = weather(lambda *given: persisted(da.from_array(*given)), calendar)
    before = tasks_run(client)
    with mgreduce.accelerate(strict=True) as report, directly():
        result = SCRIPTS[script](data).compute()
    assert (tasks_run(client), report.left) == (before, [])
    with xr.set_options(use_flox=False):
        expected = SCRIPTS[script](weather(lambda values, _: values, calendar))
    xr.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-5)


@pytest.mark.gpu
@pytest.mark.timeout(300)
class TestOnGpuWorkers:
    @pytest.fixture(scope="class", params=[1, 2], ids=["one worker", "two workers"])
    def data(self, request):
        with shared_gpu_cluster(request.param) as cluster, Client(cluster):
            yield weather(lambda *given: mgreduce.distribute(da.from_array(*given)))

    @pytest.mark.parametrize("script", SCRIPTS)
    def test_scripts_go_direct(self, data, script, use_flox):
        with mgreduce.accelerate(strict=True), directly():
            result = SCRIPTS[script](data).compute().as_numpy()
        with xr.set_options(use_flox=False):
            expected = SCRIPTS[script](weather(lambda values, _: values))
        xr.testing.assert_allclose(result, expected, rtol=2e-5, atol=1e-5, check_dim_order=False)


def test_a_picked_quantile_of_long_integers_is_exact():
    values = 2**62 + np.arange(4)
    data = xr.DataArray(da.from_array(values), {"label": ("x", [0] * 4)}, "x")
    with mgreduce.accelerate() as report:
        found = data.groupby("label").quantile([1 / 3, 2 / 3], method="lower")
    assert report.taken == {"groupby.quantile": 1}
    assert found.values.tolist() == [values[1:3].tolist()]
