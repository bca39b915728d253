"""Arithmetic on the accessor's groups, against xarray's, and the plan that it makes."""

import operator
import pickle

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from clusters import connected, directly
from emulation import DeviceArray
from xarray.groupers import UniqueGrouper

import mgreduce
import mgreduce.xarray

TIMES = pd.date_range("2000-01-10", periods=60, freq="13D").delete(slice(20, 28))
VALUES = np.random.default_rng(0).integers(1, 5, (4, len(TIMES), 3))
COORDINATES = {
    "time": TIMES,
    "lat": [-45, -15, 15, 45],
    "depth": ((), 5.0, {"units": "m"}),
    "zone": ("lat", ["cold", "hot", "hot", "cold"]),
    "launch": ("lon", np.array(["2001", "NaT", "1999"], "datetime64[ns]")),
    "region": (("lat", "lon"), np.arange(12).reshape(4, 3) % 5),
}
FIELD = xr.DataArray(VALUES, COORDINATES, ("lat", "time", "lon"), "sst", {"units": "K"})
DATASET = xr.Dataset({"sst": FIELD, "ships": ("time", VALUES[0, :, 0]), "scale": 2.5}, attrs={1: 2})
GROUPINGS = {
    "months": lambda data: data.groupby("time.month"),
    "text": lambda data: data.groupby("zone"),
    "some in no group": lambda data: data.groupby("launch"),
    "index": lambda data: data.groupby("lat"),
    "bare dimension": lambda data: data.groupby("lon"),
    "regions": lambda data: data.groupby("region"),
    "bins": lambda data: data.groupby_bins("lat", [-20, 0, 50]),
}
OPERATORS = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne"


@pytest.fixture(autouse=True)
def plain_xarray():
    with xr.set_options(use_flox=False):
        yield


def chunked(data, **chunks):
    return data.chunk({k: n for k, n in chunks.items() if k in data.dims}).assign_coords(
        data.coords
    )


def forms(data):
    return data, chunked(data, time=15, lat=3, month=5, region=2)


def assert_same(found, expected):
    for values in dask.compute(found, scheduler="sync"), mgreduce.compute(found):
        xr.testing.assert_identical(values[0], expected)


@pytest.mark.parametrize("data", [FIELD, DATASET], ids=["array", "dataset"])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_each_grouping(grouping, data):
    grouped = GROUPINGS[grouping]
    table = grouped(data).max()
    for form in forms(data):
        groups = grouped(form.mgreduce)
        assert_same(groups - groups.max(), grouped(data) - table)
        assert_same(table / groups, table / grouped(data))


@pytest.mark.parametrize("name", OPERATORS.split())
def test_each_operator(name):
    function, table = getattr(operator, name), FIELD.groupby("time.month").min()
    ours, theirs = FIELD.mgreduce.groupby("time.month"), FIELD.groupby("time.month")
    assert_same(function(ours, table), function(theirs, table))
    if "shift" in name:  # which xarray's groups don't reflect
        expected = function(table.sel(month=FIELD.time.dt.month), FIELD)
        xr.testing.assert_equal(function(table, ours).variable, expected.variable)
    else:
        assert_same(function(table, ours), function(table, theirs))


@pytest.mark.parametrize(
    "changed",
    [
        lambda table: table.isel(month=slice(None, None, -1)),
        lambda table: table.isel(month=[7, 2, 3]),
        lambda table: table.reindex(month=range(20), fill_value=0),
        lambda table: table.isel(lat=slice(1, 3), lon=0),
        lambda table: table.drop_vars("month"),
        lambda table: table.expand_dims(model=2).rename(None),
        lambda table: xr.Dataset({"a": table, "b": table.max("month")}),
    ],
    ids=["reversed", "lacking", "surplus", "cut", "unlabelled", "larger", "dataset"],
)
def test_tables_line_up_by_label(changed):
    table = changed(FIELD.groupby("time.month").max())
    expected = FIELD.groupby("time.month") * table
    for data in forms(FIELD):
        for form in forms(table):
            assert_same(data.mgreduce.groupby("time.month") * form, expected)


def test_periods_and_bins_of_which_some_are_empty():
    series = FIELD[0, :, 0].to_series()
    expected = series - series.groupby(TIMES.to_period("M")).transform("max")
    for data in forms(FIELD[0, :, 0]):
        periods = data.mgreduce.resample(time="MS")
        pd.testing.assert_series_equal((periods - periods.max()).to_series(), expected * 1.0)
    for data in forms(FIELD):
        bins = data.mgreduce.groupby_bins("lat", [-90, -80, 0, 1, 90])
        right = VALUES - VALUES.reshape(2, 2, -1, 3).sum(1).repeat(2, 0)
        np.testing.assert_array_equal(bins - bins.sum(), right)


def test_cells_of_no_region_and_lazy_labels():
    labels = FIELD.region.reset_coords(drop=True).chunk(lat=3)
    data = FIELD.assign_coords(region=labels)
    table = xr.DataArray([10, 30], {"region": [1, 3]})
    found = data.mgreduce.groupby(region=UniqueGrouper(labels=[1, 3])) + table
    expected = (FIELD + 10 * FIELD.region).where(FIELD.region.isin([1, 3]))
    np.testing.assert_array_equal(found, expected)


def test_what_has_no_meaning_is_refused():
    groups = FIELD.mgreduce.groupby("time.month")
    table = groups.max()
    with pytest.raises(TypeError, match="not int"):
        groups - 1
    with pytest.raises(ValueError, match="'month' is not a dimension"):
        FIELD - groups
    with pytest.raises(ValueError, match="12 groups, and 3 values"):
        groups - table.drop_vars("month").isel(month=slice(3))
    with pytest.raises(NotImplementedError, match="several variables"):
        FIELD.mgreduce.groupby(["time.month", "zone"]) - table


def test_groups_can_be_pickled():
    groups = FIELD.mgreduce.groupby("time.month")
    assert_same(pickle.loads(pickle.dumps(groups)).max(), groups.max())


def test_a_task_reads_only_the_part_of_the_table_that_it_needs():
    data = chunked(FIELD, time=4)
    table = chunked(FIELD.groupby("time.month").max(), month=1)
    anomaly = (data.mgreduce.groupby("time.month") - table).data
    assert anomaly.chunks == data.chunks
    graph = dask.optimization.cull(dict(anomaly.dask), [(anomaly.name, 0, 0, 0)])[0]
    assert sum(key[0] == table.data.name for key in graph) == len(set(TIMES[:4].month))


def test_data_on_a_gpu_stays_there(kernels, monkeypatch):
    if kernels.name == "emulated":  # whose own copies would lie in the host's memory
        monkeypatch.setattr(DeviceArray, "copy", lambda array: kernels.put(np.array(array)))
        arrays = [kernels.chunked(VALUES, (3, 20, 3))]
    else:
        arrays = [kernels.chunked(VALUES, (3, 20, 3)), kernels.put(VALUES)]
    for values in arrays:
        for grouped in GROUPINGS["months"], GROUPINGS["bins"]:
            groups, table = grouped(FIELD.copy(data=values).mgreduce), grouped(FIELD).min()
            for operand in groups.min(), table:
                [found] = mgreduce.compute((groups - operand).mgreduce.sum("time").data)
                assert kernels.holds(found)
                right = (grouped(FIELD) - table).sum("time")
                np.testing.assert_array_equal(mgreduce.to_host(found), right)


def spread(groups):
    return (groups - groups.mean()).mgreduce.std("time")


def test_anomalies_of_resident_chunks_take_no_task():
    with connected(2):
        data = FIELD.copy(data=mgreduce.distribute(da.from_array(VALUES, (3, 15, 3))))
        for grouped in GROUPINGS["months"], GROUPINGS["bins"]:
            with directly():
                found = spread(grouped(data.mgreduce)).values
            groups = grouped(FIELD)
            np.testing.assert_allclose(found, (groups - groups.mean()).std("time"))
        with directly():
            found = data.mgreduce.groupby("time.month").quantile([0.25, 0.5]).values
        np.testing.assert_allclose(found, FIELD.groupby("time.month").quantile([0.25, 0.5]))


def test_anomalies_read_a_file_twice(tmp_path):
    np.save(path := tmp_path / "field.npy", VALUES)
    data = FIELD.copy(data=mgreduce.open_volume(path, chunks=(2, 15, 3)))
    found, groups = spread(data.mgreduce.groupby("time.month")), FIELD.groupby("time.month")
    plan = str(mgreduce.explain(found))
    assert "in a file: twice" in plan and "Not fused" not in plan
    np.testing.assert_allclose(found, (groups - groups.mean()).std("time"))
