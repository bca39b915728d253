"""`polyfit` of degree 1, in the accessor and under `accelerate`, against xarray's own."""

import numpy as np
import pytest
import xarray as xr
from test_accelerate_groups import compare
from test_xarray_groups import (  # noqa: F401
    TIMES,
    assert_same,
    check,
    chunked,
    make_field,
    plain_xarray,
)

import mgreduce
import mgreduce.xarray


def with_gaps():
    field = make_field()
    field[3, 2:30, 1] = np.nan
    return field


def dataset_of(field):
    variables = {
        "sst": field.astype("f4"),
        "ships": ("time", np.arange(len(TIMES), dtype="i2") ** 2, {"units": "1"}),
        "area": ("lat", [1, np.nan, 3, 4, 6]),
    }
    return xr.Dataset(variables, attrs={"title": "ocean"})


@pytest.fixture(params=["eager", "lazy"])
def field(request):
    return chunked(with_gaps(), time=15, lat=3) if request.param == "lazy" else with_gaps()


@pytest.mark.parametrize("dim", ["time", "lat", "lon"])
def test_lines_through_gaps(field, dim):
    for data in field, dataset_of(field):
        check(data, lambda data: data.polyfit(dim, 1), 1e-9, atol=0)


def test_lines_along_other_coordinates(field):
    pytest.importorskip("cftime")
    days = xr.date_range("1850", periods=len(TIMES), calendar="noleap", use_cftime=True)
    data = field.assign_coords(day=("time", days), age=("time", TIMES - TIMES[0]))
    for name in "day", "age":
        check(
            data.rename(lat="degree"), lambda data, name=name: data.polyfit(name, 1), 1e-9, atol=0
        )


def test_a_trend_over_a_few_milliseconds_keeps_its_digits():
    times = np.datetime64("2024", "ns") + np.arange(4) * np.timedelta64(2**20, "ns")
    found = xr.DataArray(np.float32([1, 3, np.nan, 7]), {"time": times}).mgreduce.polyfit("time")
    assert found.polyfit_coefficients[0] == pytest.approx(2 / 2**20, rel=1e-12)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_keywords_and_slices_that_fix_no_line(field):
    kept = field.mgreduce.polyfit("time", skipna=False).polyfit_coefficients.compute()
    assert (kept.isnull() == field.isnull().any("time")).all()
    late = field.time > TIMES[9]
    expected = field.compute().where(late).polyfit("time", 1)
    assert_same(field.mgreduce.polyfit("time", where=late), expected, 1e-9, atol=0)
    single = field.where(field.time == TIMES[0]).mgreduce.polyfit("time")
    assert single.polyfit_coefficients.isnull().all()


def test_what_polyfit_refuses(field):
    with pytest.raises(ValueError, match="deg must be 1"):
        field.mgreduce.polyfit("time", 2)
    with pytest.raises(TypeError, match="no keyword 'full'"):
        field.mgreduce.polyfit("time", 1, full=True)
    with pytest.raises(KeyError, match="no coordinate 'height'"):
        field.mgreduce.polyfit("height")
    for name in "zone", "region":
        with pytest.raises(TypeError, match="numbers or times along one dimension"):
            field.mgreduce.polyfit(name)
    with pytest.raises(TypeError, match="have no polyfit"):
        field.zone.mgreduce.polyfit("lat")


@pytest.mark.filterwarnings("ignore:Polyfit may be poorly conditioned")
@pytest.mark.parametrize(
    "call",
    [
        lambda a: a.polyfit("time", 1),
        lambda a: a[:, :, 1].polyfit("lat", deg=1, skipna=True),
        lambda a: dataset_of(a).polyfit("time", 1),
        lambda a: a.fillna(0).chunk(lat=-1).polyfit("time", 1, skipna=False),
    ],
)
def test_accelerate_gives_xarrays_lines_also_through_one_value(call):
    field = with_gaps()
    field[1, 1:, 1] = field[4, :-1, 2] = np.nan
    lazy = chunked(field, time=15, lat=3)
    report = compare(lambda: call(lazy))
    assert (report.taken, report.left) == ({"polyfit": 1}, [])
    # A slope for each nanosecond is too small for the absolute tolerance of `compare`.
    with mgreduce.accelerate():
        found = call(lazy).compute()
    xr.testing.assert_allclose(found, call(field).compute(), rtol=1e-9, atol=0)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda a: a.polyfit("time", 2), "degree"),
        (lambda a: a.polyfit("time", 1, full=True), "full"),
        (lambda a: a.to_dataset().polyfit("lat", 1, w=np.arange(1, 6)), "given w"),
        (lambda a: a.assign_coords(lon=[1, 1, 1, 1]).polyfit("lon", 1), "all are equal"),
    ],
)
def test_accelerate_leaves_other_fits_to_xarray(call, reason):
    report = compare(lambda: call(chunked(make_field(), time=15)))
    assert not report.taken
    assert reason in dict(report.left)["polyfit"]
