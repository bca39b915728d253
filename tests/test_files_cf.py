"""Scale, offset, fill values and coordinates. xarray's decoding is the oracle."""

import numpy as np
import pytest
from sample_files import AXES, WRITERS, volume, write_hdf5, write_netcdf, write_zarr

import mgreduce
from mgreduce import open_volume
from mgreduce._files import UnreadableFileError, describe, open_labelled

xarray = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")
pytestmark = pytest.mark.filterwarnings("ignore:variable .* has multiple fill values")

NETCDF = [kind for kind in WRITERS if kind.startswith("netcdf")]
F4 = np.float32
# The stored dtype, a value to plant, the attributes, and the dtype to deliver.
CASES = {
    "packed": ("i2", -999, {"scale_factor": F4(0.01), "_FillValue": -999}, "f4"),
    "packed-wide": ("i2", 0, {"scale_factor": 0.01, "add_offset": 273.15}, "f8"),
    "two-fills": ("i4", -9, {"_FillValue": -9, "missing_value": np.int32(7)}, "f8"),
    "float-fill": ("f4", 1e20, {"_FillValue": F4(1e20)}, "f4"),
    "declared-but-nan": ("f4", np.nan, {"_FillValue": F4(1e20)}, "f4"),
    "unsigned": ("i1", -56, {"_Unsigned": "true"}, "u1"),
    "unsigned-fill": ("i1", -1, {"_Unsigned": "true", "_FillValue": -1}, "f4"),
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["netcdf3-records", "netcdf3-cdf5", "netcdf4"])
def test_decoding(path, kind, case):
    dtype, planted, attributes, delivered = CASES[case]
    stored = volume(dtype=dtype)
    stored[1::2, 3] = planted
    array = open_volume(WRITERS[kind](path, stored, attributes=attributes), chunks=(2, -1, 20))
    assert array.blocks[0].compute().dtype == array.dtype == delivered
    with xarray.open_dataset(path, engine="netcdf4") as expected:
        np.testing.assert_array_equal(array, expected.field)


@pytest.mark.parametrize(("fill", "delivered"), [({}, "i1"), ({"_FillValue": 255}, "f4")])
def test_unsigned_bytes_marked_as_signed(path, fill, delivered):
    stored = 255 - volume(dtype="u1")
    array = open_volume(write_netcdf(path, stored, attributes={"_Unsigned": "false", **fill}))
    assert array.compute().dtype == array.dtype == delivered
    with xarray.open_dataset(path, engine="netcdf4") as expected:
        np.testing.assert_array_equal(array, expected.field)


def test_fill_values_given_in_another_type(path):
    write_hdf5(path, np.array([1, 1e20], "f4"), "wider", {"missing_value": 1e20})
    write_hdf5(path, np.array([1, -999], "f4"), "text", {"missing_value": "-999"})
    write_hdf5(path, np.array([1, 25], "u1"), "impossible", {"missing_value": [-999, 1.5]})
    np.testing.assert_array_equal(open_volume(path, var="wider"), [1, np.nan])
    np.testing.assert_array_equal(open_volume(path, var="text"), [1, np.nan])
    assert open_volume(path, var="impossible").dtype == "u1"


def test_scale_that_is_no_number(path):
    with pytest.raises(UnreadableFileError, match="scale_factor"):
        open_volume(write_hdf5(path, volume(), attributes={"scale_factor": "large"}))


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "encoding", [{"_FillValue": -5.5}, {"dtype": "i2", "scale_factor": 0.5, "_FillValue": -999}]
)
def test_zarr_written_by_xarray(path, zarr_format, encoding):
    values = volume(dtype="f8")
    values[2] = np.nan
    field = (AXES, values, {"units": "K"})
    xarray.Dataset({"field": field}, {"z": np.arange(5)}).to_zarr(
        path, zarr_format=zarr_format, encoding={"field": encoding}, consolidated=False
    )
    labelled = open_labelled(path)
    np.testing.assert_array_equal(labelled.array, values)
    np.testing.assert_array_equal(labelled.coordinates[0].values, np.arange(5))
    assert (labelled.axes, labelled.units, labelled.coordinates[1]) == (AXES, "K", None)


@pytest.mark.parametrize(
    ("zarr_format", "fill", "attributes"),
    [(2, 7, {}), (3, 7, {}), (2, 0, {})],
)
def test_zarr_fill_value_is_data(path, zarr_format, fill, attributes):
    values = volume()
    values[:2] = fill
    write_zarr(path, values, zarr_format, fill_value=fill, attributes=attributes)
    np.testing.assert_array_equal(open_volume(path).compute(), values, strict=True)


@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_zarr_2_fill_of_zero_is_ambiguous_where_it_occurs(path, dtype):
    values, named = volume(dtype=dtype) + 1, {"_ARRAY_DIMENSIONS": AXES}
    values[4, 5, 6] = 0
    array = open_volume(write_zarr(path, values, 2, fill_value=0, attributes=named))
    np.testing.assert_array_equal(array[:4].compute(), values[:4], strict=True)
    for lazy in (array, mgreduce.sum(array)):
        with pytest.raises(UnreadableFileError, match=r"fill_value.*missing_value.*raw=True"):
            lazy.compute()
    np.testing.assert_array_equal(open_volume(path, raw=True).compute(), values, strict=True)
    write_zarr(path, values, 2, fill_value=0, attributes=named | {"missing_value": 0})
    np.testing.assert_array_equal(open_volume(path), np.where(values, values, np.nan))


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_zeros_in_counts_and_coordinates_written_by_xarray(path, zarr_format):
    xarray.Dataset({"count": ("x", [0, 3, 0])}, {"x": [0, 1, 2]}).to_zarr(
        path,
        zarr_format=zarr_format,
        encoding={"x": {"_FillValue": 0} if zarr_format == 2 else {}},
        consolidated=False,
    )
    np.testing.assert_array_equal(open_volume(path).compute(), [0, 3, 0], strict=True)
    np.testing.assert_array_equal(open_volume(path, var="x").compute(), [0, 1, 2], strict=True)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("kind", ["netcdf3-records", "netcdf4"])
def test_raw_gives_the_stored_values(path, kind, case):
    dtype, planted, attributes, _ = CASES[case]
    stored = volume(dtype=dtype)
    stored[1::2, 3] = planted
    WRITERS[kind](path, stored, attributes=attributes | {"valid_max": 9})
    np.testing.assert_array_equal(open_volume(path, raw=True).compute(), stored, strict=True)


def test_raw_files_are_still_joined_by_their_decoded_times(tmp_path):
    for name, start, values in (("a", 10.0, [5, -9]), ("b", 0.0, [1, 2])):
        with netCDF4.Dataset(tmp_path / f"{name}.nc", "w") as dataset:
            dataset.createDimension("time", None)
            time, field = (dataset.createVariable(n, "i2", "time") for n in ("time", "field"))
            time[:], field[:] = [0, 1], values
            time.setncatts({"add_offset": start, "units": "days since 2000-01-01"})
            field.setncatts({"scale_factor": start + 2, "missing_value": np.int16(-9)})
            if name == "a":
                field.Slope = 7
    with pytest.raises(UnreadableFileError, match=r"a\.nc, which has Slope"):
        open_volume(tmp_path / "*.nc")
    found = open_volume(tmp_path / "*.nc", raw=True).compute()
    np.testing.assert_array_equal(found, np.int16([1, 2, 5, -9]), strict=True)
    np.testing.assert_array_equal(open_volume(tmp_path / "a.nc", var="time", raw=True), [0, 1])


@pytest.mark.parametrize("kind", NETCDF)
def test_coordinates_and_units(path, kind):
    labelled = open_labelled(WRITERS[kind](path, volume(), attributes={"units": "K"}))
    assert (labelled.name, labelled.units, labelled.axes) == ("field", "K", AXES)
    for coordinate, length in zip(labelled.coordinates, labelled.array.shape, strict=True):
        np.testing.assert_array_equal(coordinate.values, 10 * np.arange(length))
        assert coordinate.units == "m"


@pytest.mark.parametrize("kind", NETCDF)
def test_bounds_text_and_scalars_are_not_the_default(path, kind):
    with netCDF4.Dataset(WRITERS[kind](path, volume()), "a") as dataset:
        # SciPy keeps its own state under these names.
        dataset.setncattr("mode", "w")
        dataset.setncattr("variables", "field")
        dataset.createDimension("côté", 2)
        dataset.createVariable("z_bounds", "f4", ("z", "côté"))
        dataset["z"].bounds = "z_bounds"
        dataset.createVariable("label", "S1", ("x",))
        dataset.createVariable("crs", "i4")[...] = 4326
    described = describe(path)
    assert described.default == "field"
    assert described.variables.keys() == {*AXES, "field", "z_bounds", "crs"}
    assert described.variables["z_bounds"].axes == ("z", "côté")
    assert open_volume(path, var="crs").compute() == 4326
    with pytest.raises(UnreadableFileError, match="'label' holds text"):
        open_volume(path, var="label")


def test_netcdf4_groups_and_variables_shorter_than_their_dimension(path):
    with netCDF4.Dataset(write_netcdf(path, volume(), unlimited=True), "a") as dataset:
        dataset.createGroup("run").createVariable("late", "f4", ("z",), fill_value=-1)[:2] = 3
    labelled = open_labelled(path, var="run/late", chunks=3)
    np.testing.assert_array_equal(labelled.array, [3, 3, np.nan, np.nan, np.nan])
    assert labelled.coordinates[0].values.shape == (5,)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA"])
@pytest.mark.parametrize("records", [0, 1, 3])
@pytest.mark.parametrize("history", [0, 5000])
def test_netcdf3_with_one_unpadded_record_variable(path, format, records, history):
    values = volume((records, 3))
    with netCDF4.Dataset(path, "w", format=format) as dataset:
        dataset.history = "x" * history
        dataset.createDimension("time", None)
        dataset.createDimension("x", 3)
        dataset.createVariable("field", "i2", ("time", "x"))[:] = values
    np.testing.assert_array_equal(open_volume(path).compute(), values, strict=True)


@pytest.mark.parametrize("kind", ["netcdf3", "netcdf3-records", "netcdf3-cdf5"])
def test_netcdf3_cut_anywhere(path, kind):
    whole = WRITERS[kind](path, volume((2, 2, 2)), attributes={"valid_max": 200}).read_bytes()
    for length in range(4, len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(UnreadableFileError, match="truncated"):
            describe(path)
