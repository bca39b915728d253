"""xarray's rolling windows and running totals, in the accessor and under `accelerate`."""

import re
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal

xr = pytest.importorskip("xarray")

from test_accelerate_groups import compare, form, pick, sample  # noqa: E402
from test_accelerate_xarray import some  # noqa: E402

import mgreduce.xarray  # noqa: E402

SEPARABLE = ["sum", "mean", "min", "max", "count"]
NAMES = [*SEPARABLE, "prod", "var", "std", "argmin", "argmax"]
NUMBERS = ("f4", "f4", "f8", "i2", "i8", "u1")


@pytest.fixture(autouse=True)
def _plain_xarray():
    with xr.set_options(use_bottleneck=False, use_numbagg=False):
        yield


def windows(rng, name):
    data = sample(rng, dtypes=NUMBERS if name in ("var", "std") else (*NUMBERS, "?"))
    lengths = pick(rng, {"time": 5}, {"time": 12}, {"time": 60}, {"y": 2}, {"x": 1}, {"x": 3})
    if name in SEPARABLE and rng.random() < 0.4:
        lengths = pick(rng, {"time": 4, "y": 3}, {"x": 2, "y": 2, "time": 3})
    rules = some(rng, center=(True, {"time": True})) | pick(rng, {}, {"min_periods": 1})
    if 1 not in lengths.values():
        rules |= some(rng, min_periods=(2,))
    keywords = some(rng, keep_attrs=(True, False))
    if name != "count":
        keywords |= some(rng, skipna=(True, False))
    if name in ("var", "std"):
        keywords |= some(rng, ddof=(1,))
    if rng.random() < 0.2:
        dim, least = pick(rng, "time", ["y"]), pick(rng, 1, 3)
        return data, lambda d: getattr(d.cumulative(dim, least), name)(**keywords)
    return data, lambda d: getattr(d.rolling(lengths, **rules), name)(**keywords)


def totals(rng, name):
    dims = ("time", "y", ["x", "time"], None, ...) if name == "cumsum" else ("time", "y")
    data, dim = sample(rng), pick(rng, *dims)
    keywords = some(rng, keep_attrs=(True, False), skipna=(True, False))
    return data, lambda d: getattr(d, name)(dim, **keywords)


def drawn(name, seed):
    rng = np.random.default_rng([seed, *name.encode()])
    return (totals if name.startswith("cum") else windows)(rng, name)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("name", [*NAMES, "cumsum", "cumprod"])
def test_the_accessor_gives_what_xarray_gives(name, seed):
    data, call = drawn(name, seed)
    eager = data.compute()
    with warnings.catch_warnings(action="ignore"):
        expected = call(eager)
    found = call((data if seed % 3 == 2 else eager).mgreduce).compute()
    assert form(found) == form(expected)
    xr.testing.assert_allclose(found, expected, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("seed", range(6, 9))
@pytest.mark.parametrize("name", [*NAMES, "cumsum", "cumprod"])
def test_accelerate_gives_what_xarray_gives(name, seed):
    data, call = drawn(name, seed)
    report = compare(lambda: call(data))
    assert report.taken
    assert report.left == []


def series(*values):
    return xr.DataArray(np.array(values), {"t": range(len(values))}, "t", "v", {"units": "mm"})


@pytest.mark.parametrize("name", NAMES)
def test_infinities_and_ties(name):
    inf, nan = np.inf, np.nan
    data = series(1, 1, inf, -inf, 2, nan, 3, 3, 3, nan, nan, nan, 4, -inf, nan, inf, 0.5)
    found = getattr(data.mgreduce.rolling(t=3, min_periods=1), name)()
    with warnings.catch_warnings(action="ignore"):
        xr.testing.assert_identical(
            found.round(9), getattr(data.rolling(t=3, min_periods=1), name)().round(9)
        )


@pytest.mark.parametrize("no", [0, np.False_])
def test_any_false_skipna_keeps_nan(no):
    data = series(1, 2, np.nan, 4)
    for call in (
        lambda d: d.cumsum("t", skipna=no),
        lambda d: d.rolling(t=2, min_periods=1).var(skipna=no),
        lambda d: d.mean(skipna=no),
        lambda d: d.quantile(0.5, skipna=no),
        lambda d: d.coarsen(t=3, boundary="pad").mean(skipna=no),
        lambda d: d.weighted(data.t).mean(skipna=no),
    ):
        expected = call(data)
        assert_array_equal(call(data.mgreduce), expected)
        with mgreduce.accelerate():
            xr.testing.assert_equal(call(data.chunk(2)), expected)
    for pair in data.mgreduce.cov, data.mgreduce.corr:
        assert np.isnan(pair(data, skipna=no))


def test_a_position_is_never_that_of_a_nan():
    found = series(np.nan, -np.inf, np.nan).mgreduce.rolling(t=3, min_periods=1).argmax()
    assert_array_equal(found, [np.nan, 1, 1])


def test_a_count_without_attributes_drops_those_of_the_coordinates():
    data = series(1.0, 2).assign_coords(t=("t", [0, 1], {"axis": "T"}))
    found, expected = (d.rolling(t=2).count(keep_attrs=False) for d in (data.mgreduce, data))
    xr.testing.assert_identical(found, expected)


def test_a_box_keeps_its_sums_wide_and_its_opposite_infinities():
    values = np.float32([[2**24, -(2**24), np.inf], [1, 0, -np.inf]])
    found = xr.DataArray(values, dims=("y", "x")).mgreduce.rolling(y=2, x=2, min_periods=1).sum()
    assert_array_equal(found, np.float32([[2**24, 0, np.inf], [2**24, 1, np.nan]]), strict=True)


@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_a_box_has_a_range(dtype):
    data = xr.DataArray(np.array([[100, -100, 3], [7, 0, 5]], dtype), dims=("y", "x"))
    found = data.mgreduce.rolling(y=2, x=2, min_periods=2).ptp()
    assert_array_equal(found, np.float32([[np.nan, 200, 103], [93, 200, 105]]), strict=True)


@pytest.mark.parametrize("keyword", ["ddof", "correction"])
def test_windows_that_xarray_computes_get_their_keywords(keyword):
    windows = series(1, 4, np.nan, 2, 8).astype(object).mgreduce.rolling(t=2, min_periods=1)
    found = windows.var(skipna=False, **{keyword: 1})
    assert_array_equal(found.astype(float), [np.nan, 4.5, np.nan, np.nan, 18])


def test_windows_have_mgreduces_statistics_and_keywords():
    data = series(3.0, 1, 4, np.nan, 5, 9, 2)
    rolled = data.mgreduce.rolling(t=3, min_periods=2)
    views = data.rolling(t=3).construct("w")
    enough, weights = views.count("w") >= 2, data.t + 1.0
    found = rolled.stats(["ptp", "rms", "std"], ddof=1)
    expected = {
        "ptp": views.max("w") - views.min("w"),
        "rms": np.sqrt((views**2).mean("w")),
        "std": views.where(enough).std("w", ddof=1),
    }
    xr.testing.assert_allclose(found, xr.Dataset(expected).where(enough))
    weighted = views.weighted(weights.rolling(t=3).construct("w").fillna(0)).mean("w")
    xr.testing.assert_allclose(rolled.mean(weights=weights), weighted.where(enough))
    chosen = data.where(data > 1).rolling(t=3, min_periods=2).sum()
    xr.testing.assert_identical(rolled.sum(where=data > 1), chosen)


def test_a_dataset_keeps_what_has_no_window_and_leaves_durations_to_xarray():
    lag = series(1, 2, 3).astype("m8[s]")
    data = xr.Dataset({"v": series(1.0, 5, 2), "lag": lag, "area": ("x", [7, 8], {"a": 1})})
    for call in lambda d: d.rolling(t=2).sum(), lambda d: d.cumsum("t"):
        xr.testing.assert_identical(call(data.mgreduce), call(data))
    mixed = data.assign(lazy=data.v.chunk(2))
    assert compare(lambda: mixed.rolling(t=2).sum()).taken == {"rolling.sum": 1}


@pytest.mark.parametrize("chunks", [None, 2])
def test_run_lengths(chunks):
    rain = series(0, 0, 0, 4, 0, 0)
    dry = (rain.chunk(chunks) if chunks else rain) < 1
    expected = series(1, 2, 3, 0, 1, 2).drop_attrs()
    xr.testing.assert_identical(dry.mgreduce.run_lengths("t"), expected)
    xr.testing.assert_identical(dry.to_dataset().mgreduce.run_lengths("t"), expected.to_dataset())


def test_an_axis_stands_for_its_dimension():
    data = xr.DataArray(np.arange(6.0).reshape(2, 3), dims=("t", "x"))
    xr.testing.assert_identical(data.mgreduce.cumsum(axis=1), data.cumsum("x"))


@pytest.mark.parametrize("chunks", [None, 2])
def test_totals_and_runs_line_where_up_by_name(chunks):
    data = xr.DataArray(np.arange(1.0, 10).reshape(3, 3), {"t": [0, 1, 2]}, ("t", "x"), "v")
    data = data.chunk(chunks) if chunks else data
    both = xr.Dataset({"v": data, "turned": data.T})
    for where in data.t != 1, (data != 2).T:
        for each in data, both:
            for dim in "t", "x", ["t", "x"]:
                found = each.mgreduce.cumsum(dim, where=where)
                xr.testing.assert_equal(
                    found, each.where(where).cumsum(dim).assign_coords(t=data.t)
                )
            found = each.mgreduce.run_lengths("t", where=where)
            xr.testing.assert_equal(found, each.where(where, 0).mgreduce.run_lengths("t"))
    with pytest.raises(ValueError, match="align"):
        data.mgreduce.cumsum("t", where=(data > 1).assign_coords(t=[2, 1, 0]))
    with pytest.raises(TypeError, match="no where"):
        data.astype("m8[s]").mgreduce.cumsum("t", where=data > 1)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda m: m.rolling(time=0), ValueError, "along time must be 1 or more"),
        (lambda m: m.rolling(time=2.5), TypeError, "along time must be an integer"),
        (lambda m: m.rolling(time=True), TypeError, "along time must be an integer"),
        (lambda m: m.rolling(depth=2), ValueError, "depth.*not found"),
        (lambda m: m.rolling(5), TypeError, "such as time=5"),
        (lambda m: m.rolling(time=2, min_periods=0), ValueError, "min_periods"),
        (lambda m: m.rolling(time=2).median(), ValueError, "value by value"),
        (lambda m: m.rolling(time=2).sum("y"), TypeError, "no dim"),
        (lambda m: m.rolling(time=2).sum(min_count=1), TypeError, "no keyword 'min_count'"),
        (lambda m: m.rolling(time=2, y=2).std(), ValueError, "several axes .* no std"),
        (lambda m: m.rolling(time=2, y=2).sum(dtype="f8"), ValueError, "takes no dtype"),
        (lambda m: m.cumulative("depth"), ValueError, "depth.*not found"),
        (lambda m: m.rolling(time=2).sum(weights=series(1, 2)), ValueError, "weights has dim"),
        (lambda m: m.cumprod(out=np.ones((4, 3))), TypeError, "keyword argument 'out'"),
        (lambda m: m.cumsum("depth"), ValueError, "depth.*not found"),
        (lambda m: m.run_lengths(["time", "y"]), ValueError, "one dimension"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call(xr.DataArray(np.ones((4, 3)), dims=("time", "y")).mgreduce)


def test_a_long_windows_spread_keeps_the_datas_chunks():
    values = np.random.default_rng(0).random((400, 50), "f4")
    data = xr.DataArray(values, dims=("time", "x")).chunk(time=40, x=10)
    with mgreduce.accelerate(strict=True):
        found = data.cumulative("time").std()
    assert (found.chunks, found.dtype) == (data.chunks, np.float32)
    np.testing.assert_allclose(found[299], values[:300].std(0, "f8"), 1e-6)


def test_a_reduction_folds_whole_chunks_where_xarray_has_cut_them():
    values = np.random.default_rng(0).random((40, 64))
    data = xr.DataArray(values, dims=("time", "x")).chunk(time=10)
    with mgreduce.accelerate(strict=True):
        spread = data.rolling(time=8).std()
        largest = spread.max("time")
    assert spread.data.npartitions > 30
    assert max(map(int, re.findall(r"Chunks: +(\d+)", str(mgreduce.explain(largest.data))))) <= 4
    xr.testing.assert_allclose(largest, data.compute().rolling(time=8).std().max("time"))


def test_chunks_that_are_not_as_declared_go_back_to_xarray():
    data = series(0.5, 1.5, 2.5, 4.5).chunk(2)
    data = data.copy(data=data.data.map_blocks(np.array, meta=np.empty(0, "f4")))
    for call in lambda: data.rolling(t=2).sum(), lambda: data.cumsum("t"):
        with mgreduce.accelerate() as report:
            found = call().compute()
        xr.testing.assert_identical(found, call().compute())
        assert "aren't as declared" in str(report)
