"""The accessor's groups, windows, histograms and labels of extremes, against xarray's own."""

import tracemalloc
from contextlib import contextmanager
from functools import partial

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from clusters import VOLUME, connected, directly, scattered
from xarray import groupers
from xarray.groupers import BinGrouper, TimeResampler, UniqueGrouper

import mgreduce
import mgreduce.xarray

pytestmark = pytest.mark.filterwarnings("ignore:Mean of empty|All-NaN|Degrees of:RuntimeWarning")
needs_seasons = pytest.mark.skipif(
    not hasattr(groupers, "SeasonGrouper"), reason="needs a newer xarray"
)

NAMES = ["sum", "prod", "mean", "var", "std", "min", "max", "count", "median"]
# Nothing falls in the spring of 2001.
TIMES = pd.date_range("2000-01-10", periods=44, freq="20D").delete(slice(20, 28))
REGIONS = np.array([[1, 1, 2, 2], [1, np.nan, 2, 2], [7, 7, 7, 2], [7, 7, np.nan, 1], [1, 2, 7, 7]])


@pytest.fixture(autouse=True)
def plain_xarray():
    with xr.set_options(use_flox=False, use_numbagg=False), dask.config.set(scheduler="sync"):
        yield


@contextmanager
def computing_nothing():
    def refuse(*_, **__):
        pytest.fail("something was computed")

    with dask.config.set(scheduler=refuse):
        yield


def make_field():
    values = np.random.default_rng(0).normal(1, 0.3, (5, len(TIMES), 4))
    values[2, 1, 3] = values[0, :, 0] = np.nan
    coordinates = {
        "time": ("time", TIMES, {"axis": "T"}),
        "lat": ("lat", np.linspace(-60, 60, 5), {"units": "degrees_north"}),
        "depth": ((), 5.0, {"units": "m"}),
        "region": (("lat", "lon"), REGIONS, {"source": "atlas"}),
        "zone": ("lat", ["cold", "mild", "hot", "mild", "cold"]),
        "launch": ("lon", np.array(["2001", "NaT", "1999", "2001"], "datetime64[ns]")),
    }
    return xr.DataArray(values, coordinates, ("lat", "time", "lon"), "sst", {"units": "K"})


def chunked(data, **chunks):
    """With its coordinates at hand."""
    return data.chunk(chunks).assign_coords(data.coords)


@pytest.fixture(params=["eager", "lazy"])
def field(request):
    return chunked(make_field(), time=15, lat=3) if request.param == "lazy" else make_field()


@pytest.fixture
def dataset(field):
    variables = {
        "sst": field,
        "ships": ("time", np.arange(len(TIMES), dtype="i2"), {"units": "1"}),
        "area": ("lat", [1, np.nan, 3, 4, 5]),
        "cells": ("lon", [3, 4, 5, 6]),
        "scale": 2.5,
    }
    return xr.Dataset(variables, attrs={"title": "ocean"})


def assert_same(found, expected, rtol=1e-12, atol=1e-8):
    [found] = mgreduce.compute(found)
    xr.testing.assert_allclose(found, expected, rtol=rtol, atol=atol)
    if isinstance(found, xr.DataArray):
        assert found.dtype == expected.dtype
        xr.testing.assert_identical(found.copy(data=expected.data), expected)
    else:
        assert dict(found.dtypes) == dict(expected.dtypes)
        values = {key: own.data for key, own in expected.items()}
        xr.testing.assert_identical(found.copy(data=values), expected)
    assert set(found.xindexes) == set(expected.xindexes)


def check(data, call, rtol=1e-12, atol=1e-8):
    """`call` takes the accessor, or the object itself."""
    with computing_nothing():
        found = call(data.mgreduce)
    if isinstance(data, xr.DataArray):
        values = found.to_dataarray() if isinstance(found, xr.Dataset) else found
        assert isinstance(values.data, da.Array) == isinstance(data.data, da.Array)
    assert_same(found, call(data.compute()), rtol, atol)


GROUPINGS = {
    "virtual": lambda data: data.groupby("time.month"),
    "virtual strings": lambda data: data.groupby("time.season"),
    "strings": lambda data: data.groupby("zone"),
    "times with NaT": lambda data: data.groupby("launch"),
    "index": lambda data: data.groupby("lat"),
    "bare dimension": lambda data: data.groupby("lon"),
    "regions with NaN": lambda data: data.groupby("region"),
    "unnamed array": lambda data: data.groupby(xr.DataArray([4, 2, 4, 4], dims="lon")),
    "transposed array": lambda data: data.groupby(xr.DataArray(REGIONS.T, dims=("lon", "lat"))),
    "two along one": lambda data: data.groupby(["time.year", "time.month"]),
    "two along two": lambda data: data.groupby(["zone", "time.year"]),
    "groupers": lambda data: data.groupby(
        lat=BinGrouper([-90, 0, 70, 90]), time=TimeResampler("YS")
    ),
    "mapping": lambda data: data.groupby({"zone": UniqueGrouper()}),
    "bins": lambda data: data.groupby_bins("lat", [-60, 0, 60]),
    "empty bins": lambda data: data.groupby_bins("lat", [-90, -80, 0, 10, 60], right=False),
    "number of bins": lambda data: data.groupby_bins("region", 4),
    "named bins": lambda data: data.groupby_bins(
        "lat", [-60, 0, 60], labels=["south", "north"], include_lowest=True
    ),
    "years": lambda data: data.resample(time="1YS"),
    "empty periods": lambda data: data.resample({"time": "MS"}),
    "shifted periods": lambda data: data.resample(
        time="2400h", closed="right", label="right", offset="48h", origin="epoch"
    ),
}


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("name", "dim"), [("mean", None), ("sum", ...), ("count", None)])
def test_groups_of_an_array(field, grouping, name, dim):
    check(field, lambda data: getattr(GROUPINGS[grouping](data), name)(dim))


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize(("name", "dim"), [("max", None), ("sum", ...)])
def test_groups_of_a_dataset(dataset, grouping, name, dim):
    check(dataset, lambda data: getattr(GROUPINGS[grouping](data), name)(dim))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("dtype", ["f4", "i2", "i8"])
@pytest.mark.parametrize("grouping", ["virtual", "empty periods"])
def test_statistics_and_dtypes(field, name, dtype, grouping):
    data = (field if dtype == "f4" else (field.fillna(0) * 3)).astype(dtype)
    check(data, lambda data: getattr(GROUPINGS[grouping](data), name)(), 1e-5)


@pytest.mark.parametrize("dim", ["time", ["lon", "time"]])
def test_dimensions(field, dataset, dim):
    for data in field, dataset:
        check(data, lambda data: data.groupby("time.month").max(dim))
    check(field, lambda data: data.resample(time="MS").mean(dim))


def test_dimensions_that_the_groups_do_not_lie_along(field):
    expected = field.compute().mean("lon", keep_attrs=True)
    assert_same(field.mgreduce.groupby("time.month").mean("lon"), expected)


def test_some_of_the_dimensions_of_regions(field):
    found = field.mgreduce.groupby("region").sum("lon")
    for lat, row in enumerate(field.compute()):
        expected = row.groupby("region").sum().reindex(region=found.region)
        xr.testing.assert_allclose(found[lat], expected)


def test_keywords(field, dataset):
    check(field, lambda data: data.groupby("time.month").std(ddof=1, skipna=False))
    check(field, lambda data: data.resample(time="MS").sum(min_count=2))
    for data in field, dataset:
        check(data, lambda data: data.groupby("zone").max(keep_attrs=False))
        with xr.set_options(keep_attrs=False):
            check(data, lambda data: data.groupby("zone").max())
    check(field.rename(None), lambda data: data.groupby("zone").max())
    check(field > 1, lambda data: data.groupby("zone").any())


def test_truth_values_of_empty_groups_are_floats(field):
    found = (field > 1).mgreduce.resample(time="MS").all()
    assert_same(found, (field.compute() > 1).resample(time="MS").all().astype("f4"))


@needs_seasons
@pytest.mark.parametrize("seasons", [["DJF", "MAM", "JJA", "SON"], ["JJAS"]])
def test_seasons(field, seasons):
    check(field, lambda data: data.groupby(time=groupers.SeasonGrouper(seasons)).mean())


@needs_seasons
def test_seasons_that_overlap(field):
    seasons = {"DJFM": [12, 1, 2, 3], "MAMJ": [3, 4, 5, 6]}
    grouped = field.mgreduce.groupby(time=groupers.SeasonGrouper(list(seasons)))
    assert grouped.mean().dims == ("lat", "lon", "season")
    for name, months in seasons.items():
        expected = field.compute().sel(time=field.time.dt.month.isin(months)).mean("time")
        assert_same(grouped.mean().sel(season=name, drop=True), expected)
    with pytest.raises(ValueError, match="overlap"):
        grouped.argmax()


def with_other_values(field):
    words = np.resize(["a", "", "", "c", ""], len(TIMES))
    others = {
        "word": ("time", words),
        "seen": (("lon", "time"), np.stack([TIMES + pd.Timedelta(days=n) for n in range(4)])),
        "label": ("lon", ["", "b", "c", ""]),
        "title": "ocean",
    }
    return xr.Dataset({"sst": field, **others})


@needs_seasons
def test_seasons_that_overlap_keep_times_and_strings(field):
    def by_season(data):
        return data.groupby(time=groupers.SeasonGrouper(["DJFM", "MAMJ"]))

    data = with_other_values(field.reset_coords(drop=True)).drop_vars("label")
    check(data, lambda data: by_season(data).max())
    check(data, lambda data: by_season(data).min(...))
    check(data.sst, lambda data: by_season(data).max())


@pytest.mark.parametrize("name", ["any", "all"])
def test_truth_of_times_and_strings(field, name):
    data = with_other_values(field.reset_coords(drop=True))
    check(data, lambda data: getattr(data.groupby("time.month"), name)())
    check(data, lambda data: getattr(data.coarsen(time=2), name)())


ALONG_ONE = ["virtual", "strings", "two along one", "empty bins", "years", "empty periods"]


@pytest.mark.parametrize("grouping", ALONG_ONE)
def test_medians_of_groups(dataset, grouping):
    check(dataset, lambda data: GROUPINGS[grouping](data).median())
    check(dataset.sst, lambda data: GROUPINGS[grouping](data).median(..., skipna=False))


@pytest.mark.parametrize("grouping", ["virtual", "strings", "empty bins", "empty periods"])
@pytest.mark.parametrize("q", [0.07, [0.5, 1e-7, 0.5, 1]])
def test_quantiles_of_groups(dataset, grouping, q):
    check(dataset, lambda data: GROUPINGS[grouping](data).quantile(q))
    # NumPy's dtype changes if the first slice is all NaN.
    check(dataset.sst[1:].astype("f4"), lambda data: GROUPINGS[grouping](data).quantile(q), 1e-6)


@pytest.mark.parametrize(
    ("grouping", "method", "q", "dim"),
    [
        ("strings", "lower", [1 / 3, 0.9], None),
        ("empty bins", "nearest", 0.4, None),
        ("years", "hazen", 0.3, ...),
        ("transposed array", "inverted_cdf", 0.6, None),
        ("strings", "higher", [0.2, 0.5], "lon"),
    ],
)
def test_other_methods_of_quantiles_of_groups(dataset, grouping, method, q, dim):
    dataset["seen"] = dataset.time.variable.to_base_variable()
    for data in dataset, (dataset.sst.fillna(0) * 9).astype("i2"):
        check(data, lambda data: GROUPINGS[grouping](data).quantile(q, dim, method=method))


def test_a_quantile_of_groups_picks_exactly_the_value_that_numpy_picks():
    values = 2**62 + np.arange(4)
    groups = xr.DataArray(values, {"label": ("x", [0] * 4)}, "x").mgreduce.groupby("label")
    for method in "lower", "higher":
        found = groups.quantile([1 / 3, 2 / 3], method=method)
        assert found.values.tolist() == [values[1:3].tolist()]
    found = groups.quantile(0, method="lower", where=xr.DataArray(values < 0, dims="x"))
    assert found.isnull().all()


def test_a_linear_quantile_of_groups_that_falls_on_a_value_is_that_value():
    groups = xr.DataArray([-1e300, 1, 2, 1e300], {"label": ("x", [0] * 4)}, "x")
    found = groups.mgreduce.groupby("label").quantile([1 / 3, 2 / 3])
    assert found.values.tolist() == [[1, 2]]


@pytest.mark.parametrize("name", ["cov", "corr"])
def test_pairs_by_group(field, name):
    rng, labels = np.random.default_rng(1), {"time": TIMES}
    index = xr.DataArray(rng.random((len(TIMES), 2)), labels, ("time", "member"))
    weights = xr.DataArray(rng.random(len(TIMES)), labels)[2:]
    for other, grouping, keywords in [
        (field**2, "virtual strings", {"dim": ["time", "lon"]}),
        (index[3:], "years", {"dim": "time", "weights": weights}),
        (index, "empty bins", {"dim": ["lat", "time"]}),
        (field**2, "years", {"dim": "lon"}),
    ]:
        with computing_nothing():
            found = getattr(GROUPINGS[grouping](field.mgreduce), name)(other, **keywords)
        oracle = partial(getattr(xr, name), da_b=other.compute(), **keywords)
        groups = GROUPINGS[grouping](field.compute())
        expected = oracle(field.compute()) if keywords["dim"] == "lon" else groups.map(oracle)
        assert_same(found, expected.transpose(*found.dims), 1e-9)
    with pytest.raises(TypeError, match="groups of a DataArray"):
        getattr(field.to_dataset().mgreduce.groupby("zone"), name)(field)


def test_what_quantiles_of_groups_refuse(field):
    with pytest.raises(ValueError, match="not a valid method"):
        field.mgreduce.groupby("zone").quantile(0.5, method="best")
    for q, keywords, message in [
        ([], {}, "q is empty"),
        (0.5, {"weights": field.lat}, "takes no weights"),
        (0.5, {"dtype": int}, "dtype was given"),
    ]:
        with pytest.raises(ValueError, match=message):
            field.mgreduce.groupby("zone").quantile(q, **keywords)


def test_medians_by_labels_along_two_dimensions(field):
    check(field, lambda data: data.groupby("region").median())
    check(field, lambda data: data.groupby("region").quantile([0.2, 2 / 3], method="higher"))
    lazy = field.assign_coords(region=field.region.variable.chunk(2))
    found = lazy.mgreduce.groupby(region=BinGrouper([-5, 0, 1, 9])).quantile(0.4, method="lower")
    bins = field.compute().groupby_bins("region", [-5, 0, 1, 9])
    assert_same(found, bins.quantile(0.4, method="lower"))


@needs_seasons
def test_each_season(field):
    resampler = groupers.SeasonResampler(["DJF", "MAM", "JJA", "SON"])
    check(field[:, :20], lambda data: data.resample(time=resampler).mean())


def test_other_calendars(field):
    pytest.importorskip("cftime")
    data = field.convert_calendar("noleap").assign_coords(field.drop_vars("time").coords)
    check(data, lambda data: data.resample(time="QS").mean())
    check(data, lambda data: data.groupby("time.month").mean())


def test_stacked_dimensions():
    data = make_field().drop_vars(["region", "zone", "launch"]).stack(cell=("lat", "lon"))
    for group in "cell", "lat", "time.year":
        check(data, lambda data, group=group: data.groupby(group).mean())


def test_a_variable_of_the_dataset_as_the_group(dataset):
    data = dataset.reset_coords("region")
    check(data, lambda data: data.groupby("region").max())
    check(data, lambda data: data.groupby_bins("region", [0, 1, 8]).max())


@pytest.mark.parametrize("name", ["mean", "max", "count", "sum"])
@pytest.mark.parametrize("grouping", ["virtual", "years", "regions with NaN", "two along one"])
def test_variables_that_are_not_numbers(dataset, name, grouping):
    data = dataset[["sst"]].assign(
        note=("time", [f"n{i % 7}" for i in range(len(TIMES))]),
        seen=("time", TIMES + pd.Timedelta("1h")),
        port=("lon", list("abcd")),
    )
    found = getattr(GROUPINGS[grouping](data.mgreduce), name)()
    # xarray fails at a sum of times.
    plain = data.compute().drop_vars(["seen"] if name == "sum" and "seen" not in found else [])
    expected = getattr(GROUPINGS[grouping](plain), name)()
    xr.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("name", ["sum", "mean", "std"])
def test_weights(field, name):
    # Reversed and short of a label, so that only alignment gives the right answer.
    area = np.cos(np.deg2rad(field.lat + 20))[:0:-1].reset_coords(drop=True)
    plain = field.compute()
    with computing_nothing():
        found = getattr(field.mgreduce.groupby("region"), name)(weights=area)
    for region in found.region.values:
        members = plain.where(plain.region == region).weighted(area)
        expected = getattr(members, name)(("lat", "lon"))
        xr.testing.assert_allclose(found.sel(region=region, drop=True), expected)


def test_weights_with_a_dimension_of_their_own(field):
    days = field.time.dt.days_in_month * xr.DataArray([1, 2], {"member": ["a", "b"]})
    found = field.mgreduce.groupby("time.year").stats(["sum", "count"], weights=days)
    expected = (field.compute() * days).groupby("time.year").sum()
    xr.testing.assert_allclose(found["sum"], expected)
    xr.testing.assert_equal(found["count"], field.compute().groupby("time.year").count())


@pytest.mark.parametrize("name", ["sum", "count", "mean", "max"])
@pytest.mark.parametrize("grouping", ["virtual", "empty periods"])
def test_where(field, name, grouping):
    late = field.time.dt.month > 3
    for data in field, (field.fillna(0) * 9).astype(int):
        found = getattr(GROUPINGS[grouping](data.mgreduce), name)(where=late)
        expected = getattr(GROUPINGS[grouping](data.compute().where(late)), name)()
        xr.testing.assert_allclose(found, expected)


def test_positions_count_along_the_whole_dimension(field):
    found = field[1:].mgreduce.resample(time="MS").argmax().compute()
    peaks = field[1:].compute().resample(time="MS").max()
    taken = field.variable[1:].compute().isel(time=found.variable).where(found.variable >= 0)
    np.testing.assert_array_equal(taken, peaks)


def test_stats_reads_each_chunk_once():
    made = []

    def counted(chunk, block_id=None):
        made.append(block_id)
        return chunk

    plain = make_field()
    values = da.from_array(plain.data, (5, 12, 4)).map_blocks(counted, meta=np.empty((0, 0, 0)))
    field = plain.copy(data=values)
    windows = lambda data: data.coarsen(time=5, boundary="pad")  # noqa: E731
    for parts in GROUPINGS["empty periods"], GROUPINGS["two along two"], windows:
        made.clear()
        [found] = mgreduce.compute(parts(field.mgreduce).stats(["min", "mean", "count"]))
        assert len(made) == 3
        for name, own in found.items():
            assert_same(own.rename("sst"), getattr(parts(plain), name)())
    made.clear()
    mgreduce.compute(field.mgreduce.histogram(4))
    assert len(made) == 6


def test_stats_of_a_dataset(dataset):
    found = dataset.mgreduce.groupby("time.month").stats(["max", "sum"])
    assert_same(found["sum"], dataset.compute().groupby("time.month").sum())


def test_nullable_numbers():
    data = xr.DataArray(pd.array([1, None, 0, 5], "Int64"), {"k": ("x", list("aabb"))}, "x")
    found = data.mgreduce.groupby("k").stats(["mean", "count_nonzero"])
    assert found["mean"].values.tolist() == [1, 2.5]
    assert found["count_nonzero"].values.tolist() == [1, 1]
    assert data.mgreduce.coarsen(x=2, coord_func={"k": "min"}).sum().values.tolist() == [1, 5]


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], [7, 2, 5]])
@pytest.mark.parametrize("name", ["mean", "count"])
def test_lazy_labels(field, labels, name):
    plain = field.compute().assign_coords(region=field.region.fillna(-1).astype(int))
    data = field.assign_coords(region=plain.region.variable.chunk({"lon": 3}))
    with computing_nothing():
        found = getattr(data.mgreduce.groupby(region=UniqueGrouper(labels=labels)), name)()
    assert_same(found, getattr(plain.groupby("region"), name)().reindex(region=labels))


@pytest.mark.parametrize(
    "options",
    [{}, {"right": False}, {"include_lowest": True}, {"labels": list("zyxw")}],
    ids=str,
)
@pytest.mark.parametrize("dtype", ["f4", "f8", "i8"])
def test_lazy_values_in_bins(field, options, dtype):
    edges = [1, 2, 2.1, 3, 7]
    by = field.region.fillna(2.1).astype(dtype).reset_coords(drop=True)
    with computing_nothing():
        found = field.mgreduce.groupby_bins(by.chunk(lat=2), edges, **options).sum()
    assert_same(found, field.compute().groupby_bins(by, edges, **options).sum())


def test_a_lazy_group_among_several(field):
    data = field.assign_coords(region=field.region.variable.chunk())
    others = {"time": TimeResampler("YS")}
    with computing_nothing():
        found = data.mgreduce.groupby(region=BinGrouper([0, 1, 3, 4]), **others).mean()
    assert_same(found, field.compute().groupby(region=BinGrouper([0, 1, 3, 4]), **others).mean())


@pytest.mark.usefixtures("one_thread")
def test_the_data_is_not_copied():
    data = xr.DataArray(np.ones((30, 8000, 40)), dims=("y", "t", "x"))
    regions = xr.DataArray(np.arange(1200).reshape(30, 40) % 3, dims=("y", "x"))
    tracemalloc.start()
    try:
        data.mgreduce.groupby(regions).mean(device="cpu")
        data.mgreduce.coarsen(t=999, boundary="pad", side="right").mean(device="cpu")
        data.mgreduce.histogram(device="cpu")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < data.nbytes / 3


def test_data_on_a_gpu_stays_there(kernels):
    plain = make_field().drop_vars("zone")
    for values in kernels.put(plain.data), kernels.chunked(plain.data, (3, 20, 4)):
        field = plain.copy(data=values)
        if kernels.name == "emulated" and not field.chunks:
            continue  # xarray takes the emulation's arrays for NumPy's
        for call in (
            lambda data: data.resample(time="MS").max(),
            lambda data: data.groupby("region").mean(),
            lambda data: data.coarsen(time=5, boundary="pad").sum(),
        ):
            [found] = mgreduce.compute(call(field.mgreduce).data)
            assert kernels.holds(found)
            np.testing.assert_allclose(mgreduce.to_host(found), call(plain))
        assert_same(field.mgreduce.idxmax("time"), plain.idxmax("time"))


def test_lazy_groups_on_a_gpu(kernels):
    plain = make_field()
    field = plain.copy(data=kernels.chunked(plain.data, (3, 20, 4)))
    labels = plain.region.fillna(0).astype(int).reset_coords(drop=True).drop_attrs()
    lazy = field.assign_coords(region=(labels.dims, kernels.chunked(labels.data, (3, 4))))
    for grouper in (
        BinGrouper([0, 1, 8]),
        UniqueGrouper(labels=[0, 1, 2]),
        UniqueGrouper(labels=[1, 7]),
    ):
        found = lazy.mgreduce.groupby(region=grouper).mean()
        expected = plain.assign_coords(region=labels).mgreduce.groupby(region=grouper).mean()
        assert_same(found.copy(data=mgreduce.to_host(found.data)), expected)


def test_results_keep_the_direct_route():
    coordinates = {"z": np.arange(8), "x": np.arange(VOLUME.shape[2]) * 2.0}
    calls = [
        lambda data: data.groupby_bins("z", [-1, 2, 2.5, 9]).max(),
        lambda data: data.groupby(z=BinGrouper(2), x=BinGrouper(3)).sum(),
        lambda data: data.coarsen(x=5, boundary="pad").mean(),
        lambda data: data.idxmax("x"),
    ]
    with dask.config.set(scheduler=None), connected(2) as client:
        values = scattered(client, np.arange(64) % 2)
        field = xr.DataArray(values, coordinates, ("z", "y", "x"), "f")
        plain = field.copy(data=VOLUME)
        lazy = [call(field.mgreduce) for call in calls]
        lazy += field.to_dataset().mgreduce.groupby("x").min(), field.mgreduce.histogram(4)
        with directly():
            *found, turned, counts = mgreduce.compute(*lazy)
    for own, call in zip(found, calls, strict=True):
        assert_same(own, call(plain), 1e-6)
    assert_same(turned, plain.to_dataset().groupby("x").min())
    np.testing.assert_array_equal(counts, np.histogram(VOLUME, 4)[0])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda data: data.groupby(), ValueError, "either a group"),
        (lambda data: data.groupby([]), ValueError, "something to group by"),
        (lambda data: data.groupby("basin"), KeyError, "no 'basin' to group by.*region"),
        (lambda data: data.groupby("time.moon"), KeyError, "time.moon"),
        (lambda data: data.groupby("depth"), ValueError, "makes no groups"),
        (lambda data: data.groupby(np.arange(4)), TypeError, "name or a DataArray"),
        (lambda data: data.groupby([0, 1, 0, 1]), KeyError, "no 0 to group by"),
        (lambda data: data.groupby(UniqueGrouper()), TypeError, "Name what to group by"),
        (lambda data: data.groupby(time="month"), TypeError, "xarray.groupers"),
        (lambda data: data.groupby(["zone", "zone"]), ValueError, "must differ"),
        (lambda data: data.groupby(xr.DataArray([1], dims="z")), ValueError, "data lacks"),
        (lambda data: data.groupby(xr.DataArray([1], dims="lon")), ValueError, "line up"),
        (lambda data: data.groupby(make_field().chunk()), ValueError, "labels="),
        (lambda data: data.groupby_bins(make_field().chunk(), 3), ValueError, "the edges"),
        (lambda data: data.groupby_bins("lat", [3, 1]), ValueError, "monotonically"),
        (lambda data: data.groupby(["lat", "lon"]).sum("lat"), ValueError, "named 'lon'"),
        (lambda data: data.groupby("zone").mean("z"), ValueError, "not found"),
        (lambda data: data.groupby("zone").mean(ddof=1), ValueError, "ddof was given"),
        (lambda data: data.groupby("zone").mean(keepdims=True), TypeError, "'keepdims'"),
        (lambda data: data.resample("1YS"), TypeError, 'time="1YS"'),
        (lambda data: data.resample(time="YS", lat="YS"), ValueError, "one dimension"),
        (lambda data: data.resample(lat="YS"), TypeError, "DatetimeIndex"),
        (lambda data: data.coarsen(), ValueError, "lat=2"),
        (lambda data: data.coarsen(z=2), ValueError, "not found"),
        (lambda data: data.coarsen(lat=2), ValueError, "don't divide lat"),
        (lambda data: data.coarsen(lon=0), ValueError, "along lon must be 1 or more"),
        (lambda data: data.coarsen(lon=2, boundary="wrap"), ValueError, "boundary must be"),
        (lambda data: data.coarsen(lon=2, side="up"), ValueError, "side must be"),
        (lambda data: data.coarsen(lon=2).mean("lon"), TypeError, "no dim"),
        (lambda data: data.coarsen(lat=5).sum(), TypeError, "'zone'.*coord_func"),
        (lambda data: data.coarsen(lat=5).sum(weights=make_field().lat[1:]), ValueError, "shift"),
        (lambda data: data.idxmax(), ValueError, "one dimension"),
        (lambda data: data.idxmax(["lat", "time"]), ValueError, "one dimension"),
        (lambda data: data.idxmax("lon"), KeyError, "no coordinate"),
        (lambda data: make_field()[:0].mgreduce.idxmax("lat"), ValueError, "lat is empty"),
        (lambda data: data.histogram(dim="z"), ValueError, "not found"),
        (lambda data: data.histogram(weights=np.ones(4)), ValueError, "must be a DataArray"),
        (lambda data: data.histogram("sturges"), ValueError, "isn't known yet"),
    ],
)
def test_bad_input(call, error, words):
    with computing_nothing(), pytest.raises(error, match=words):
        call(chunked(make_field(), time=9).mgreduce)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("boundary", ["trim", "pad"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_windows(field, name, boundary, side):
    field, windows = field.drop_vars("zone"), {"time": 5, "lat": 2}
    for data in field, (field.fillna(0) * 2).astype("i2"):
        check(data, lambda data: getattr(data.coarsen(windows, boundary, side), name)(), 1e-6)


@pytest.mark.parametrize("keep_attrs", [None, False])
def test_windows_keywords(field, dataset, keep_attrs):
    options = {
        "boundary": {"time": "trim", "lat": "pad", "lon": "exact"},
        "side": {"time": "right", "lat": "left", "lon": "left"},
    }
    for data in field.drop_vars("zone"), dataset.drop_vars("zone"):
        for coord_func in "max", {"time": "min"}:
            check(
                data,
                lambda data, own=coord_func: data.coarsen(
                    time=7, lat=2, lon=2, coord_func=own, **options
                ).sum(keep_attrs=keep_attrs),
            )
    bare = field.drop_vars(list(field.coords)).drop_attrs()
    windows = bare.compute().coarsen(time=4).construct(time=("time", "within"))
    assert_same(bare.mgreduce.coarsen(time=4).std(ddof=1), windows.std("within", ddof=1))
    assert_same(bare.mgreduce.coarsen(time=4).sum(min_count=4), windows.sum("within", min_count=4))
    for side in "left", "right":
        padded = bare.compute().coarsen({"time": 5}, "pad", side).construct(time=("time", "within"))
        found = bare.mgreduce.coarsen({"time": 5}, "pad", side).max(skipna=False)
        assert_same(found, padded.max("within", skipna=False))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("coord_func", ["mean", "max", {"time": "min"}])
def test_padding_that_is_not_skipped_makes_the_labels_nan(dataset, side, coord_func):
    def windows(data, function=coord_func):
        copied = dict(function) if isinstance(function, dict) else function
        return data.coarsen({"time": 5, "lat": 2}, "pad", side, copied)

    for data in dataset.drop_vars("zone"), dataset.sst.drop_vars("zone"):
        check(data, lambda data: windows(data).mean(skipna=False))
    found = windows(data.mgreduce, {"lat": np.mean}).mean(skipna=False)
    assert_same(found, windows(data.compute(), "mean").mean(skipna=False))
    assert found.lat.isnull().sum() == 1


@pytest.mark.parametrize("boundary", ["trim", "pad"])
def test_windows_with_weights_and_where(field, boundary):
    field, windows = field.drop_vars("zone"), ({"lat": 2, "time": 5}, boundary, "right")
    area, late = np.cos(np.deg2rad(field.lat + 20)), field.time.dt.month > 3
    chosen = field.compute().where(late)
    total = (chosen * area).coarsen(*windows).sum()
    found = field.mgreduce.coarsen(*windows).stats(["sum", "mean"], weights=area, where=late)
    xr.testing.assert_allclose(found["sum"], total)
    xr.testing.assert_allclose(
        found["mean"], total / (chosen.notnull() * area).coarsen(*windows).sum()
    )


def test_an_integer_extreme_of_a_window_that_where_empties_is_nan(field):
    data, late = (field.fillna(0) * 9).astype("i2"), field.time.dt.month > 3
    found = data.mgreduce.coarsen(time=2).stats(["max", "count"], where=late)
    for name, own in found.items():
        expected = getattr(data.compute().where(late).coarsen(time=2), name)()
        xr.testing.assert_equal(own.variable, expected.variable)
    assert data.mgreduce.coarsen(time=2).max(where=True).dtype == "i2"


def test_windows_of_times_and_strings(field):
    data = xr.Dataset({"sst": field, "seen": ("time", TIMES), "port": ("lon", list("abcd"))})
    found = data.assign(note=("time", ["x"] * len(TIMES))).mgreduce.coarsen(time=4).mean()
    assert_same(found, data.compute().coarsen(time=4).mean())


@pytest.mark.parametrize("name", ["idxmin", "idxmax"])
@pytest.mark.parametrize("skipna", [None, False])
@pytest.mark.parametrize("labels", [TIMES, np.arange(36, dtype="i2"), [f"t{i}" for i in range(36)]])
def test_labels_of_extremes(field, name, skipna, labels):
    field = field.assign_coords(time=labels)
    series = field[1, :, 0]
    for data in field, field.fillna(0).astype(int), field.to_dataset(), series:
        with computing_nothing():
            found = getattr(data.mgreduce, name)("time", skipna=skipna)
        expected = getattr(data.compute(), name)("time", skipna=skipna)
        # Lazy labels have room for NaN, even where none turns out to be missing.
        if field.chunks and skipna is None and data is series:
            expected = expected.astype(found.dtype)
        assert_same(found, expected)


def test_labels_of_extremes_with_keywords(field):
    check(field, lambda data: data.idxmax("time", fill_value=np.datetime64("1970", "ns")))
    check(field.assign_coords(time=range(36)), lambda data: data.idxmin("time", fill_value=-9))
    check(field, lambda data: data.idxmin("lat", keep_attrs=True))
    check(field[0, :, 0], lambda data: data.idxmin())
    warm = field > 1.5
    expected = field.compute().where(warm.compute()).idxmin("lat")
    xr.testing.assert_equal(field.mgreduce.idxmin("lat", where=warm), expected)


def test_labels_of_extremes_leave_out_variables_without_the_dimension(dataset):
    assert list(dataset.mgreduce.idxmax("time")) == ["sst", "ships"]


@pytest.mark.parametrize("bins", [(4, (0, 2)), ([0, 0.9, 1, 3],), (np.arange(4),), (5,)], ids=str)
def test_histogram(field, bins):
    numbers = field.values[~np.isnan(field.values)]
    counts, edges = np.histogram(numbers, *bins)
    with computing_nothing():
        found = field.mgreduce.histogram(*bins)
    assert isinstance(found.data, da.Array) == isinstance(field.data, da.Array)
    assert ("sst_bin" in found.xindexes) == (not field.chunks or np.size(bins[0]) + len(bins) > 2)
    for own in found.compute(), mgreduce.compute(found)[0]:
        assert (own.name, own.dims, own.depth) == ("histogram_sst", ("sst_bin",), 5)
        assert own.sst_bin.attrs == field.attrs
        np.testing.assert_array_equal(own, counts, strict=True)
        np.testing.assert_allclose(own.sst_bin, (edges[1:] + edges[:-1]) / 2)
        np.testing.assert_array_equal(
            [own.sst_bin_lower, own.sst_bin_upper], [edges[:-1], edges[1:]]
        )


@pytest.mark.parametrize("ends", [None, (0, 2)])
def test_histograms_over_dimensions_with_weights(field, ends):
    area, wet = np.cos(np.deg2rad(field.lat + 20))[::-1], field.region != 2
    options = {"weights": area, "where": wet, "density": True}
    found = field.mgreduce.histogram(3, ends, dim=("lon", "lat"), **options).compute()
    assert found.dims == ("time", "sst_bin")
    xr.testing.assert_identical(found.time, field.time)
    edges = np.append(found.sst_bin_lower, found.sst_bin_upper[-1])
    chosen = field.compute().where(wet)
    assert (edges[0], edges[-1]) == (ends or (chosen.min(), chosen.max()))
    weights = np.broadcast_to(area.values[::-1, None], (5, 4))
    for own, values in zip(found, chosen.transpose("time", ...).values, strict=True):
        np.testing.assert_allclose(
            own, np.histogram(values, edges, weights=weights, density=True)[0]
        )


def test_histogram_names_and_rules(dataset):
    found = dataset.mgreduce.histogram(3, (0, 9), dim="time")
    dims = {"sst": ("lat", "lon", "sst_bin"), "ships": ("ships_bin",)}
    assert {key: own.dims for key, own in found.items()} == dims
    found = xr.DataArray([1, np.nan, 2, 2, 4]).mgreduce.histogram("sqrt")
    assert (found.name, found.dims, found.values.tolist()) == ("histogram", ("bin",), [3, 1])


@pytest.mark.parametrize("chunks", [None, {"time": 5}])
def test_real_observations(shared_data, chunks):
    with xr.open_dataset(shared_data / "netcdf" / "bcsd_obs_1999.nc", chunks=chunks) as data:
        check(data, lambda data: data.groupby("time.season").mean(), 1e-5)
        check(data, lambda data: data.resample(time="QS-DEC").sum(min_count=1), 1e-5)
        check(data.tas, lambda data: data.groupby_bins("latitude", [30, 32, 35, 38]).max(...))
        check(data, lambda data: data.coarsen(latitude=4, longitude=4, boundary="pad").max())
        check(data.pr, lambda data: data.idxmax("time"))


@pytest.mark.parametrize("chunks", [None, {"lat": 40}])
def test_real_ocean(shared_data, chunks):
    with xr.open_dataset(shared_data / "netcdf" / "reduced.nc", chunks=chunks) as data:
        edges = np.arange(-5, 45, 5)
        with computing_nothing():
            found = data.mgreduce.groupby_bins("sst", edges).mean()
            counts = data.sst.mgreduce.histogram(edges)
        assert_same(found, data.compute().groupby_bins("sst", edges).mean(), 1e-4)
        np.testing.assert_array_equal(counts, np.histogram(data.sst, edges)[0])
        check(data, lambda data: data.coarsen(lat=3, lon=3).min())
        check(data.sst, lambda data: data.idxmin("lat"))
