"""What the accessor makes of each kind of variable in a Dataset, against xarray's own results."""

import dask
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from xarray.groupers import UniqueGrouper

import mgreduce.xarray  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

TIMES = pd.Timestamp("2000") + pd.to_timedelta([0, 4, 19, 61, 68, 91], "D")
NUMBERS = np.array([[3, 1], [4, 1], [5, 9], [2, 6], [5, 3], [5, 8]])
HOURS = NUMBERS * np.timedelta64(3600 * 10**9, "ns")
START = np.datetime64("2001", "ns")
KINDS = {
    "bool": NUMBERS > 3,
    "int8": NUMBERS.astype("i1"),
    "durations": np.where(NUMBERS == 4, np.timedelta64("NaT", "ns"), HOURS),
    "dates": np.where(NUMBERS == 4, np.datetime64("NaT", "ns"), START + HOURS),
    "text": NUMBERS.astype(str),
}
WAYS = {
    "plain": lambda data, name, *q: getattr(data, name)(*q, "time"),
    "groupby": lambda data, name, *q: getattr(data.groupby("time.month"), name)(*q),
    "across groups": lambda data, name, *q: getattr(data.groupby("time.month"), name)(*q, "x"),
    "resample": lambda data, name, *q: getattr(data.resample(time="QS"), name)(*q),
    "coarsen": lambda data, name, *q: getattr(data.coarsen(time=2), name)(*q),
}


@pytest.fixture(autouse=True)
def plain_xarray():
    with xr.set_options(use_flox=False), dask.config.set(scheduler="sync"):
        yield


def dataset(values):
    variables = {
        "both": (("time", "x"), values),
        "t": ("time", values[:, 0]),
        "s": ("x", values[0]),
    }
    return xr.Dataset(variables, {"time": TIMES})


def assert_same(found, expected):
    xr.testing.assert_identical(found.compute(), expected)
    assert found.dtypes == expected.dtypes


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_variable(kind, way):
    data, compared = dataset(KINDS[kind]), 0
    calls = [[name] for name in ("sum", "mean", "min", "median", "count", "all")]
    for call in [*calls, ["quantile", 0.5]]:
        try:
            expected = WAYS[way](data, *call)
        except (AttributeError, TypeError, ValueError):
            continue  # xarray has no such statistic of these values
        assert_same(WAYS[way](data.mgreduce, *call), expected)
        compared += 1
    assert compared


@pytest.mark.parametrize("way", WAYS)
def test_lazy_times(way):
    data = dataset(KINDS["durations"]).assign(seen=dataset(START + HOURS).both)
    assert_same(WAYS[way](data.chunk(time=4).mgreduce, "max"), WAYS[way](data, "max"))
    # Dates have no sum.
    total = WAYS[way](data.chunk(time=4).mgreduce, "sum")
    assert_same(total, WAYS[way](data.drop_vars("seen"), "sum"))


@pytest.mark.parametrize("way", WAYS)
def test_the_mean_of_lazy_dates_of_another_calendar(way):
    dates = pytest.importorskip("cftime").num2date(NUMBERS, "days since 2001-02-25", "noleap")
    data = dataset(dates)
    assert_same(WAYS[way](data.chunk(time=4).mgreduce, "mean"), WAYS[way](data, "mean"))


def test_an_array_of_times():
    dates = dataset(START + HOURS).both.assign_attrs(source="log")
    xr.testing.assert_identical(dates.mgreduce.max("x"), dates.max("x"))
    xr.testing.assert_identical(dates.mgreduce.min(keepdims=True), dates.min(keepdims=True))
    xr.testing.assert_identical(dates.mgreduce.idxmax("time"), dates.idxmax("time"))
    found = dates.mgreduce.groupby("time.month").mean()
    xr.testing.assert_identical(found, dates.groupby("time.month").mean())
    with pytest.raises(TypeError, match="have no sum"):
        dates.mgreduce.sum()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("calendar", ["durations", "standard", "noleap"])
def test_times_take_weights_and_where(calendar, lazy):
    def times(hours):
        if calendar == "durations":
            return pd.to_timedelta(hours, "h").values
        if calendar == "standard":
            return START + pd.to_timedelta(hours, "h").values
        return pytest.importorskip("cftime").num2date(hours, "hours since 2001-01-01", calendar)

    data = xr.Dataset({"v": ("x", times([0, 8, 20, 2]))}, {"pair": ("x", [0, 0, 1, 1])})
    data = data.assign(v=data.v.variable.chunk(x=3)) if lazy else data
    weights, early = xr.DataArray([3, 1, 0, 4], dims="x"), xr.DataArray(np.arange(4) < 2, dims="x")
    assert data.mgreduce.mean(weights=weights).v.values == times([2])[0]
    by_pair = data.mgreduce.groupby("pair")
    np.testing.assert_array_equal(by_pair.mean(weights=weights).v, times([2, 2]))
    latest = by_pair.max(where=early).v.values
    assert latest[0] == times([8])[0] and pd.isna(latest[1])
    assert data.mgreduce.quantile(0.5, where=early).v.values == times([4])[0]


def test_times_by_lazy_labels():
    data, labels = dataset(START + HOURS)[["t"]], xr.DataArray([0, 1, 0, 1, 1, 0], dims="time")
    found = data.assign_coords(k=labels.chunk()).mgreduce.groupby(k=UniqueGrouper(labels=[0, 1]))
    assert_same(found.max(), data.assign_coords(k=labels).groupby("k").max())


def test_text_that_xarray_cannot_reduce_is_named():
    data = dataset(KINDS["text"])[["t"]]
    with pytest.raises(TypeError, match=r"t holds <U.*drop_vars"):
        data.mgreduce.max(where=data.time.dt.month > 1)
    assert not data.mgreduce.mean(where=data.time.dt.month > 1).data_vars


@pytest.mark.parametrize("way", ["groupby", "across groups", "resample"])
def test_categoricals_are_left_out_of_groups(way):
    data = dataset(NUMBERS).assign(soil=("x", pd.Categorical(["clay", "sand"])))
    assert_same(WAYS[way](data.mgreduce, "max"), WAYS[way](data.drop_vars("soil"), "max"))


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("dtype", ["i2", "i8", "f4"])
def test_the_extreme_of_a_slice_that_where_empties_is_nan(dtype, lazy):
    plain = dataset(NUMBERS.astype(dtype)).both
    data, chosen = plain.chunk(time=4) if lazy else plain, plain.where(plain > 4)
    found = data.mgreduce.stats(["min", "max", "ptp", "count"], "x", where=plain > 4)
    expected = {name: getattr(chosen, name)("x") for name in ("min", "max", "count")}
    assert_same(found, xr.Dataset(expected).assign(ptp=expected["max"] - expected["min"]))
    with pytest.raises(ValueError, match=r"empty sequence|All-NaN"):
        data.mgreduce.stats(["max", "argmax"], "x", where=plain > 4).compute()


def test_xarrays_options():
    data = dataset(np.where(NUMBERS == 4, np.nan, NUMBERS))
    for call in (
        lambda data: data.groupby("time.month", squeeze=False, restore_coord_dims=True).mean(),
        lambda data: data.groupby_bins("x", [-1, 1], squeeze=False, restore_coord_dims=False).max(),
        lambda data: data.resample(time="QS", skipna=True, restore_coord_dims=True).sum(),
        lambda data: data.mean("time", dtype="f4"),
        lambda data: data.groupby("time.month").sum(dtype="f4"),
    ):
        assert_same(call(data.mgreduce), call(data))
    assert np.isnan(data.mgreduce.resample(time="QS", skipna=False).sum().t[0])
    assert not dataset(HOURS).mgreduce.quantile(0.5, numeric_only=True).data_vars
    with pytest.raises(TypeError, match="squeeze must be False"):
        data.mgreduce.groupby("x", squeeze=True)


@pytest.mark.parametrize("dims", ["y", "yx", "xy"])
@pytest.mark.parametrize("labels", [{}, {"y": [5, 7], "x": [1, 2, 3]}])
def test_dimensions_grouped_by_themselves_keep_their_coordinates(dims, labels):
    coordinates = {"lat": ("y", [50, 51]), "area": (("y", "x"), np.ones((2, 3))), **labels}
    field = xr.DataArray(NUMBERS[:3].T, coordinates, ("y", "x"))
    groupers = {name: UniqueGrouper() for name in dims}
    found, expected = (data.groupby(groupers).max() for data in (field.mgreduce, field))
    xr.testing.assert_identical(found.reset_coords(drop=True), expected.reset_coords(drop=True))
    xr.testing.assert_equal(found.lat.variable, field.lat.variable)
    xr.testing.assert_equal(found.area.variable.transpose("y", "x"), field.area.variable)
