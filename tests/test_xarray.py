import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import stats

import mgreduce
import mgreduce.xarray
from mgreduce._plan.sources import holds_results

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty|All-NaN|Degrees of:RuntimeWarning")


@pytest.fixture(params=["eager", "lazy"])
def field(request):
    values = np.random.default_rng(0).normal(10, 3, (6, 5, 4))
    values[1, 2, 3] = values[:, 0, 0] = np.nan
    coordinates = {
        "time": np.arange(6).astype("datetime64[D]"),
        "lat": ("lat", np.linspace(-60, 60, 5), {"units": "degrees_north"}),
        "depth": 5.0,
        "cell": (("lat", "lon"), np.arange(20).reshape(5, 4)),
    }
    array = xr.DataArray(values, coordinates, ("time", "lat", "lon"), "sst", {"units": "K"})
    return array.chunk(time=4, lat=2) if request.param == "lazy" else array


def assert_same(found, expected):
    xr.testing.assert_allclose(found, expected, rtol=1e-13)
    xr.testing.assert_identical(xr.zeros_like(found), xr.zeros_like(expected))


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "std", "min", "max", "median"])
@pytest.mark.parametrize("dim", ["time", ("lon", "lat"), None, ...])
@pytest.mark.parametrize("skipna", [None, False])
def test_agrees_with_xarray(field, name, dim, skipna):
    found = getattr(field.mgreduce, name)(dim, skipna=skipna)
    assert isinstance(found.data, da.Array) == isinstance(field.data, da.Array)
    assert_same(found, getattr(field.compute(), name)(dim, skipna=skipna))


@pytest.mark.parametrize("keep_attrs", [None, True, False])
def test_keep_attrs(field, keep_attrs):
    dataset = field.to_dataset().assign_attrs(title="ocean")
    for data in field, dataset:
        assert_same(
            data.mgreduce.mean("time", keep_attrs=keep_attrs),
            data.compute().mean("time", keep_attrs=keep_attrs),
        )


@pytest.mark.parametrize("q", [0.3, [0.9], [0.5, 0, 0.07]])
@pytest.mark.parametrize("dim", ["time", ("lon", "lat"), None])
@pytest.mark.parametrize("skipna", [None, False])
def test_quantile_agrees_with_xarray(field, q, dim, skipna):
    found = field.mgreduce.quantile(q, dim, skipna=skipna)
    assert holds_results(found.data) == isinstance(field.data, da.Array)
    assert_same(found, field.compute().quantile(q, dim, skipna=skipna))


@pytest.mark.parametrize("dtype", ["f4", "i2"])
@pytest.mark.parametrize("method", ["linear", "lower", "hazen"])
@pytest.mark.parametrize("q", [0.3, [0.3, 1]])
def test_quantile_methods_and_dtypes(field, dtype, method, q):
    data = field.fillna(0).astype(dtype)
    found = data.mgreduce.quantile(q, "time", method=method)
    expected = data.compute().quantile(q, "time", method=method, skipna=False)
    assert found.dtype == expected.dtype
    xr.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("keep_attrs", [None, True, False])
def test_quantile_and_median_of_a_dataset(field, keep_attrs):
    others = {"cells": ("lon", [3, 4, 5, 6]), "names": ("lon", list("abcd")), "scale": 2.5}
    data = xr.Dataset({"sst": field, **others}, attrs={"title": "ocean"})
    for name, *q in ("median",), ("quantile", 0.2), ("quantile", [0.2, 0.7]):
        found = getattr(data.mgreduce, name)(*q, "time", keep_attrs=keep_attrs)
        expected = getattr(data.compute(), name)(*q, "time", keep_attrs=keep_attrs)
        if keep_attrs is False:  # which xarray's quantile ignores for a variable
            expected.sst.attrs.clear()
        assert found.dtypes == expected.dtypes
        assert_same(found, expected)


@pytest.mark.parametrize("skipna", [None, False])
def test_percentiles_by_name_and_where(field, skipna):
    expected = field.compute().quantile(0.999, "time", skipna=skipna).values
    found = field.mgreduce.stats(["mean", "p99.9"], "time", skipna=skipna)
    np.testing.assert_allclose(found["p99.9"], expected, rtol=1e-13)
    found = field.mgreduce.quantile(0.5, "lat", skipna=skipna, where=field.lat > 0)
    assert_same(found, field.compute()[:, 3:].quantile(0.5, "lat", skipna=skipna))


@pytest.mark.parametrize(
    "call",
    [
        lambda a, b, **along: a.sum(**along),
        lambda a, b, **along: a.quantile(0.3, **along),
        lambda a, b, **along: a.idxmax(**along),
        lambda a, b, **along: a.cumsum(**along),
        lambda a, b, **along: a.corr(b, **along),
        lambda a, b, **along: a.histogram(3, (0, 20), **along),
        lambda a, b, **along: a.groupby(b.lat > 0).max(**along),
        lambda a, b, **along: a.groupby(b.lat > 0).quantile(0.5, **along),
    ],
)
def test_axis_numbers_a_dimension(field, call):
    assert_same(call(field.mgreduce, field, axis=-2), call(field.mgreduce, field, dim="lat"))
    with pytest.raises(ValueError, match="either dim or axis"):
        call(field.mgreduce, field, axis=1, dim="lat")


def test_axis_is_as_in_xarray(field):
    for axis in 0, (0, 2), None:
        assert_same(field.mgreduce.sum(axis=axis), field.sum(axis=axis))
    with pytest.raises(np.exceptions.AxisError):
        field.mgreduce.sum(axis=3)
    with pytest.raises(ValueError, match="axes have no numbers"):
        field.to_dataset().mgreduce.sum(axis=0)


def test_what_quantiles_refuse(field):
    for q in 1.5, np.nan, [[0.5]]:
        with pytest.raises(ValueError, match="from 0 to 1"):
            field.mgreduce.quantile(q)
    with pytest.raises(ValueError, match="not found"):
        field.mgreduce.quantile(0.5, "height")
    with pytest.raises(ValueError, match="no weights"):
        field.mgreduce.stats(["sum", "median"], weights=field.lat)
    with pytest.raises(ValueError, match="Only method 'inverted_cdf' supports weights"):
        field.mgreduce.quantile(0.5, weights=field.lat)


def test_further_statistics_and_options(field):
    plain = field.compute()
    assert_same(field.mgreduce.count("time"), plain.count("time"))
    assert_same(field.mgreduce.argmax("lon"), plain.argmax("lon"))
    assert_same(field.mgreduce.std("lat", ddof=1), plain.std("lat", ddof=1))
    assert_same(field.mgreduce.sum("time", min_count=1), plain.sum("time", min_count=1))
    xr.testing.assert_allclose(field.mgreduce.ptp("time"), plain.max("time") - plain.min("time"))


@pytest.mark.parametrize("name", ["sum", "mean", "var", "std"])
@pytest.mark.parametrize("dim", ["lat", ("lat", "lon"), "time", None])
@pytest.mark.parametrize("skipna", [None, False])
def test_weights_agree_with_xarray(field, name, dim, skipna):
    # Reversed and short of a label, so that only alignment gives the right answer.
    weights = np.cos(np.deg2rad(field.lat + 20))[:0:-1]
    expected = getattr(field.compute().weighted(weights), name)(dim, skipna=skipna)
    found = getattr(field.mgreduce, name)(dim, skipna=skipna, weights=weights)
    xr.testing.assert_allclose(found, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["skew", "kurtosis"])
@pytest.mark.parametrize(("skipna", "policy"), [(None, "omit"), (False, "propagate")])
def test_shape_of_a_distribution_agrees_with_scipy(field, name, skipna, policy):
    field = field.isel(lon=slice(1, None))
    options = {"bias": False} | ({"fisher": False} if name == "kurtosis" else {})
    expected = field.compute().reduce(getattr(stats, name), "time", nan_policy=policy, **options)
    found = getattr(field.mgreduce, name)("time", skipna=skipna, **options)
    xr.testing.assert_allclose(found, expected, rtol=1e-11)


def test_bias_goes_only_to_the_statistics_that_take_it(field):
    weights = xr.DataArray([1.0, 2], dims="member")
    found = field.mgreduce.stats(["max", "skew"], "time", weights=weights, bias=False)
    expected = field.mgreduce.skew("time", bias=False)
    xr.testing.assert_allclose(found["skew"].isel(member=0), expected)
    with pytest.raises(ValueError, match="fisher was given"):
        field.mgreduce.skew("time", fisher=False)


def partner_of(field, kind):
    noise = np.random.default_rng(1).normal(size=field.shape)
    noise[3, 1] = np.nan
    whole = (field.compute().fillna(0) + noise).rename("air").assign_attrs(units="C", height=2)
    whole = whole.drop_vars("cell").assign_coords(depth=7.0)
    return {
        "itself": field,
        "transposed and shifted": whole.transpose().isel(time=slice(None, 0, -1)),
        "series": whole.isel(lat=2, lon=1),
        "own dimension": whole.isel(lat=2, drop=True).rename(lon="member"),
    }[kind]


PARTNERS = ["itself", "transposed and shifted", "series", "own dimension"]


@pytest.mark.parametrize("name", ["cov", "corr"])
@pytest.mark.parametrize("kind", PARTNERS)
@pytest.mark.parametrize("dim", ["time", ("lon", "time"), None])
def test_pairs_agree_with_xarray(field, name, kind, dim):
    other = partner_of(field, kind)
    for a, b in (field, other), (other, field):
        found = getattr(a.mgreduce, name)(b, dim)
        assert isinstance(found.data, da.Array) == isinstance(field.data, da.Array)
        expected = getattr(xr, name)(a.compute(), b.compute(), dim)
        xr.testing.assert_allclose(found, expected, rtol=1e-12)
        xr.testing.assert_identical(xr.zeros_like(found), xr.zeros_like(expected))


@pytest.mark.parametrize(("name", "options"), [("cov", {}), ("cov", {"ddof": 0}), ("corr", {})])
@pytest.mark.parametrize("kind", PARTNERS)
@pytest.mark.parametrize("dim", ["time", ("lat", "time"), None])
def test_weighted_pairs_agree_with_xarray(field, name, options, kind, dim):
    other, weights = partner_of(field, kind), np.cos(np.deg2rad(field.lat + 20))[:0:-1]
    for own in weights, weights * xr.DataArray([1, 3], dims="scenario"):
        found = getattr(field.mgreduce, name)(other, dim, weights=own, **options)
        expected = getattr(xr, name)(field.compute(), other.compute(), dim, weights=own, **options)
        xr.testing.assert_allclose(found, expected.transpose(*found.dims), rtol=1e-12)


def test_pairs_take_skipna_where_and_keepdims(field):
    plain, other = field.compute(), partner_of(field, "series")
    expected = xr.cov(plain, other, "time", ddof=2).where(plain.notnull().all("time").variable)
    found = field.mgreduce.cov(other, "time", ddof=2, skipna=False)
    xr.testing.assert_allclose(found, expected)
    late, weights = plain.time > plain.time[1], plain.lat + 70
    for own in None, weights:
        found = field.mgreduce.cov(other, "time", where=late, weights=own, keepdims=True)
        expected = xr.cov(plain.where(late), other, "time", weights=own)
        xr.testing.assert_allclose(found.squeeze("time"), expected)


def test_pairs_refuse_what_has_no_names(field):
    with pytest.raises(TypeError, match="other must be a DataArray"):
        field.mgreduce.cov(field.values)
    with pytest.raises(ValueError, match="not found"):
        field.mgreduce.corr(field, "height")
    with pytest.raises(ValueError, match="takes two arrays"):
        field.mgreduce.stats(["mean", "cov"])


def test_weights_with_a_dimension_of_their_own(field):
    weights = xr.DataArray(np.arange(1.0, 11).reshape(2, 5), dims=("member", "lat"))
    expected = field.compute().weighted(weights).mean("lat")
    xr.testing.assert_allclose(field.mgreduce.mean("lat", weights=weights), expected)


def test_weights_repeat_no_value_in_a_count(field):
    weights = xr.DataArray([1.0, 2.0], dims="member")
    found = field.mgreduce.stats(["count", "std"], weights=weights, ddof=1)
    assert found["count"] == field.count()


def test_small_integer_weights_do_not_wrap():
    values = xr.DataArray(np.full(3, 200, "u1"), dims="x")
    assert values.mgreduce.sum(weights=xr.full_like(values, 2)) == 1200


def test_where_goes_by_name(field):
    square = field.isel(lat=slice(4))
    for mask in square.lat > -20, (square > 10).T:
        assert_same(square.mgreduce.sum("time", where=mask), square.where(mask).sum("time"))
    with pytest.raises(ValueError, match="align"):
        square.mgreduce.sum(where=(square.lat > -20)[::-1])


@pytest.mark.parametrize("dim", ["lat", None])
def test_keepdims(field, dim):
    for data in field, field.to_dataset():
        assert_same(data.mgreduce.max(dim, keepdims=True), data.compute().max(dim, keepdims=True))


def test_a_variable_without_the_dimension_keeps_its_nan(field):
    dataset = xr.Dataset({"sst": field, "depths": ("lat", [1, np.nan, 3, 4, 5])})
    assert_same(dataset.mgreduce.sum("time"), dataset.compute().sum("time"))


def test_dataset(field):
    dataset = xr.Dataset(
        {
            "sst": field,
            "land": ("lat", np.arange(5)),
            "note": ("time", list("abcdef")),
        }
    )
    assert_same(dataset.mgreduce.mean("time"), dataset.compute().mean("time"))
    found = dataset.mgreduce.stats(["max", "std"], "lat")
    assert_same(found["std"][["sst", "land"]], dataset[["sst", "land"]].compute().std("lat"))
    assert found["max"].land == 4


def test_stats_computes_each_chunk_once():
    made = []

    def make(block_id=None):
        made.append(block_id)
        return np.full((2, 3), float(block_id[0]))

    values = da.map_blocks(make, chunks=((2, 2, 2), (3,)), meta=np.empty((0, 0)))
    found = xr.DataArray(values, dims=("t", "x")).mgreduce.stats(["min", "mean", "max"], "t")
    with dask.config.set(scheduler="sync"):
        found = found.compute()
    assert {name: own.values.tolist() for name, own in found.items()} == {
        "min": [0] * 3,
        "mean": [1] * 3,
        "max": [2] * 3,
    }
    assert len(made) == 3


@pytest.mark.parametrize("dim", ["time", ("lat", "lon"), None])
def test_reduce_takes_our_functions(field, dim):
    assert_same(field.reduce(mgreduce.nansum, dim=dim), field.compute().sum(dim))


def test_bad_input(field):
    ones = xr.ones_like(field.lat)
    with pytest.raises(ValueError, match=r"\['z'\] not found.*time"):
        field.mgreduce.mean("z")
    with pytest.raises(ValueError, match="must be a DataArray"):
        field.mgreduce.mean("lat", weights=np.ones(5))
    for weights in ones.where(ones.lat > 0), ones.where(ones.lat > 0).chunk():
        with pytest.raises(ValueError, match="missing values"):
            field.mgreduce.mean("lat", weights=weights).compute()
    with pytest.raises(ValueError, match="none of max takes it"):
        field.mgreduce.max("lat", weights=ones)
    with pytest.raises(ValueError, match="none of mean takes it"):
        field.mgreduce.mean("lat", ddof=1)
    with pytest.raises(ValueError, match="Unknown statistic 'mode'"):
        field.mgreduce.stats(["mode"])


def test_missing_xarray_names_the_extra():
    program = "import sys, mgreduce; sys.modules['xarray'] = None; import mgreduce.xarray"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert 'pip install "mgreduce[xarray]"' in done.stderr


@pytest.mark.parametrize("name", ["sum", "prod"])
def test_min_count_spares_variables_without_the_dimension(name):
    data = xr.Dataset({"rain": (("t", "x"), np.ones((3, 2))), "area": ("x", [10.0, np.nan])})
    data["cells"] = "x", [3, 4]
    for count in 2, 4:
        found = getattr(data.mgreduce, name)("t", min_count=count)
        xr.testing.assert_identical(found, getattr(data, name)("t", min_count=count))


@pytest.mark.parametrize("dtype", ["Int64", "UInt8", "Float32"])
def test_nullable_numbers(dtype):
    data = xr.DataArray(pd.array([1, None, 0, 5], dtype), dims="x")
    right = {"sum": 6, "mean": 2, "max": 5, "argmax": 3, "count": 3, "count_nonzero": 2}
    assert {name: getattr(data.mgreduce, name)().item() for name in right} == right
    assert np.isnan(data.mgreduce.sum(skipna=False))
    assert xr.Dataset({"a": data}).mgreduce.sum().a == 6
    with pytest.raises(ValueError, match="missing values"):
        xr.ones_like(data, float).mgreduce.mean(weights=data)


def test_nullable_without_gaps_stays_exact_and_a_gap_is_not_true():
    assert xr.DataArray(pd.array([2**60, 1], "Int64")).mgreduce.sum().item() == 2**60 + 1
    assert not xr.DataArray(pd.array([False, None], "boolean")).mgreduce.any()


def test_a_gap_in_nullable_numbers_is_not_true_in_any_company():
    data = xr.DataArray(pd.array([0, None, 5], "Int64"), dims="x")
    found = data.mgreduce.stats(["any", "count_nonzero", "max", "std"], ddof=1)
    assert [found[name].item() for name in found] == [True, 1, 5, pytest.approx(12.5**0.5)]
    assert data.mgreduce.count_nonzero(skipna=False) == 1
    beside = xr.Dataset({"flag": data, "rain": ("t", [1.0])}).mgreduce.any("t")
    assert beside.flag.values.tolist() == [False, False, True]


def test_nullable_numbers_without_the_dimension_of_the_weights():
    data = xr.Dataset({"rain": ("t", [1.0, 4.0]), "area": ("x", pd.array([3, None], "Int64"))})
    found = data.mgreduce.mean("t", weights=xr.DataArray([2.0, 1.0], dims="t"))
    assert found.rain == 2
    np.testing.assert_array_equal(found.area, [3, np.nan])
