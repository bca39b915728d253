"""The accessor's `first`, `last`, `idxmin` and `idxmax` of groups, against xarray's own."""

import pickle

import numpy as np
import pandas as pd
import pytest
import test_xarray_groups
import xarray as xr
from test_xarray_groups import (  # noqa: F401
    TIMES,
    assert_same,
    check,
    chunked,
    computing_nothing,
    make_field,
    plain_xarray,
)
from xarray.groupers import BinGrouper, UniqueGrouper

import mgreduce.xarray  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

# One quarter is empty.
GROUPINGS = test_xarray_groups.GROUPINGS | {"quarters": lambda data: data.resample(time="QS")}


@pytest.fixture(params=["eager", "lazy"])
def field(request):
    """With infinities and gaps at both ends."""
    field = make_field()
    field[1, 0, 1], field[1, -1, 1] = np.inf, -np.inf
    field[3, :4, 2] = field[3, -3:, 1] = np.nan
    return chunked(field, time=15, lat=3) if request.param == "lazy" else field


def whole_numbers(field):
    return (field.fillna(0).clip(0, 3) * 9).astype("i2")


@pytest.mark.parametrize(
    "grouping", ["virtual strings", "index", "transposed array", "two along two", "quarters"]
)
def test_first_and_last(field, grouping):
    check(field, lambda data: GROUPINGS[grouping](data).first(), 0, 0)
    check(field, lambda data: GROUPINGS[grouping](data).last(), 0, 0)
    check(field, lambda data: GROUPINGS[grouping](data).last(skipna=False), 0, 0)


@pytest.mark.parametrize("grouping", ["strings", "quarters"])
def test_ends_of_every_kind_of_value(field, grouping):
    dates = field.time.where(field.time.dt.day > 12).broadcast_like(field)
    variables = {
        "single": field.astype("f4"),
        "complex": field.copy(data=field.data + 1j * field.fillna(1).clip(0, 3).data),
        "short": whole_numbers(field),
        "dates": dates,
        "text": field.zone.broadcast_like(field),
    }
    dataset = xr.Dataset(variables, attrs={"title": "ocean"})
    check(dataset, lambda data: GROUPINGS[grouping](data).first(), 0, 0)
    check(dataset, lambda data: GROUPINGS[grouping](data).last(False, False), 0, 0)


def test_ends_keep_every_bit():
    labels = {"label": ("x", [0, 0, 1, 1])}
    large = xr.DataArray([2**62 + 1, 0, 5, 2**62 + 3], labels, "x").mgreduce.groupby("label")
    assert large.first().values.tolist() == [2**62 + 1, 5]
    zeros = xr.DataArray([-0.0, 0.0, np.nan, 5e-324], labels, "x").mgreduce.groupby("label")
    assert zeros.first().values.tobytes() == np.array([-0.0, 5e-324]).tobytes()


@pytest.mark.parametrize(("name", "skipna"), [("first", None), ("last", False)])
def test_ends_by_lazy_labels(field, name, skipna):
    lazy = field.assign_coords(region=field.region.variable.chunk(2))
    for grouper in UniqueGrouper(labels=[1.0, 2, 7]), BinGrouper([-5, 0, 1, 9]):
        with computing_nothing():
            found = getattr(lazy.mgreduce.groupby(region=grouper), name)(skipna)
        assert_same(found, getattr(field.compute().groupby(region=grouper), name)(skipna), 0, 0)
    with pytest.raises(TypeError, match="groups that aren't lazy"):
        lazy.astype(str).mgreduce.groupby(region=grouper).first()


def test_ends_repeat_a_variable_without_the_dimension_and_leave_out_a_categorical(field):
    kinds = xr.DataArray(pd.Categorical(["a", "b"] * (len(TIMES) // 2)), dims="time")
    dataset = xr.Dataset({"sst": field, "area": ("lat", [1, np.nan, 3, 4, 5]), "kind": kinds})
    years = pickle.loads(pickle.dumps(dataset.mgreduce.resample(time="YS")))
    found = years.last()
    assert (list(found), found.sst.dims) == (["sst", "area"], field.dims)
    assert_same(found.area, dataset.drop_vars("kind").compute().resample(time="YS").max().area)
    with pytest.raises(TypeError, match="category have no first"):
        dataset.kind.mgreduce.groupby("time.year").first()


@pytest.mark.parametrize(("grouping", "dim"), [("quarters", "time"), ("empty bins", "lat")])
@pytest.mark.parametrize(("name", "keywords"), [("idxmax", {}), ("idxmin", {"skipna": False})])
def test_labels_of_each_groups_extreme(field, grouping, dim, name, keywords):
    groups = GROUPINGS[grouping]
    for data in field, xr.Dataset({"sst": field, "short": whole_numbers(field)}):
        with computing_nothing():
            found = getattr(groups(data.mgreduce), name)(**keywords)
        each = groups(data.compute()).map(lambda group: getattr(group, name)(dim, **keywords))
        assert_same(found, each)


def test_a_group_with_no_value_has_no_label():
    data = xr.DataArray([3, 9, 4, 1], {"x": [10, 20, 30, 40], "label": ("x", [0, 0, 1, 1])}, "x")
    groups = data.mgreduce.groupby("label")
    for skipna in None, False:
        found = groups.idxmax(where=data.x < 25, skipna=skipna, fill_value=-7)
        assert found.values.tolist() == [20, -7]


def test_labels_of_extremes_lie_along_one_dimension(field):
    regions = field.mgreduce.groupby("region")
    with pytest.raises(ValueError, match="Name one dimension"):
        regions.idxmax()
    assert_same(regions.idxmax("time"), field.compute().idxmax("time"))
    expected = field.compute().where(field.region == 7).idxmax("lat")
    np.testing.assert_array_equal(regions.idxmax("lat").sel(region=7), expected)
