"""What is peculiar to NetCDF. netCDF4 is the oracle."""

import os
from pathlib import Path

import numpy as np
import pytest
from command_line import reduce_to_json, refusal
from sample_files import volume, write_hdf5, write_zarr

import mgreduce
from mgreduce import describe, open_volume
from mgreduce._compat.files import file_of
from mgreduce._compat.graphs import Chunked
from mgreduce._files import UnreadableFileError
from mgreduce._files.decoded import SEARCH_LENGTH

netCDF4 = pytest.importorskip("netCDF4")
h5py = pytest.importorskip("h5py")
pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"]
F4, I1, I2, NAN = np.float32, np.int8, np.int16, np.nan


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def write_line(path, values, dtype, /, format="NETCDF4", unwritten=0, **attributes):
    with netCDF4.Dataset(path, "w", format=format) as dataset:
        dataset.createDimension("x", len(values) + unwritten)
        line = dataset.createVariable(
            "v", dtype, "x", fill_value=attributes.pop("_FillValue", None)
        )
        line.set_auto_maskandscale(False)
        line[: len(values)] = np.array(values).astype(dtype)
        line.setncatts(attributes)
    return path


def as_netcdf4_reads(path):
    with netCDF4.Dataset(path) as dataset, np.errstate(over="ignore"):
        return dataset["v"][:].astype("f8").filled(np.nan)


@pytest.mark.parametrize("format", FORMATS)
def test_attributes_named_like_a_librarys_own(path, format):
    names = ["data", "dimensions", "shape", "dtype", "fp", "_recs", "_attributes", "variables"]
    write_line(path, [1, 2, 3], "f4", format, scale_factor=2.0, **dict.fromkeys(names, "a b"))
    with netCDF4.Dataset(path, "a") as dataset:
        dataset.setncatts({name: [1.0, 2.0] for name in names})
    assert describe(path).variables["v"].axes == ("x",)
    np.testing.assert_array_equal(open_volume(path), [2, 4, 6])


@pytest.mark.parametrize("planes", [600, 1100], ids=["over 2 GiB", "over 4 GiB"])
def test_netcdf3_with_huge_records(path, planes):
    with netCDF4.Dataset(path, "w", format="NETCDF3_64BIT_OFFSET") as dataset:
        dataset.set_fill_off()  # So the file is sparse.
        for name, length in {"t": None, "z": planes, "y": 1000, "x": 1000}.items():
            dataset.createDimension(name, length)
        dataset.createVariable("t", "i2", "t")[:] = [7, 8]
        dataset.createVariable("v", "f4", ("t", "z", "y", "x"))[:, -1, -1, -1] = [4, 5]
    np.testing.assert_array_equal(open_volume(path, chunks="4MiB")[:, -1, -1, -1], [4, 5])
    np.testing.assert_array_equal(open_volume(path, var="t"), [7, 8])


@pytest.mark.parametrize("records", [0, 1, 4])
@pytest.mark.parametrize("counted", [True, False])
def test_netcdf3_records_with_padding(path, records, counted):
    written = {dtype: volume((records, 3, 5), dtype) for dtype in ("i1", "S1", "i2", "f8")}
    with netCDF4.Dataset(path, "w", format="NETCDF3_CLASSIC") as dataset:
        for name, length in {"t": None, "y": 3, "x": 5}.items():
            dataset.createDimension(name, length)
        for dtype, values in written.items():
            dataset.createVariable(dtype, dtype, ("t", "y", "x"))[:] = values
    if not counted:
        path.write_bytes(b"CDF\x01\xff\xff\xff\xff" + path.read_bytes()[8:])
    for dtype in ("i1", "i2", "f8"):
        found = open_volume(path, var=dtype, chunks=2).compute()
        np.testing.assert_array_equal(found, written[dtype], strict=True)
    if counted and records:
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(UnreadableFileError, match="truncated"):
            describe(path)


@pytest.mark.parametrize("options", [{"chunksizes": (200, 300)}, {"zlib": True}, {}])
def test_variable_never_written(path, options):
    with netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("y", 400)
        dataset.createDimension("x", 600)
        dataset.createVariable("v", "f4", ("y", "x"), fill_value=-9, **options)
    np.testing.assert_array_equal(open_volume(path), np.full((400, 600), np.nan))


def test_hdf5_never_searches_the_file_for_a_dimensions_name(path, monkeypatch):
    """Each search visits every variable. HDF5 needs one for an object reached by reference."""
    with netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("x", 2)
        for name in "abc":
            dataset.createVariable(name, "f4", "x")
    with h5py.File(path, "a") as file:
        file["alias"], file["zone"] = h5py.SoftLink("/x"), h5py.SoftLink("/x")

    class Nameless:
        def __init__(self, scale):
            self.id = scale.id

    proxy = h5py._hl.dims.DimensionProxy
    attached = proxy.__getitem__
    monkeypatch.setattr(proxy, "__getitem__", lambda *item: Nameless(attached(*item)))
    assert {name: v.axes for name, v in describe(path).variables.items()} == dict.fromkeys(
        "abc", ("x",)
    )


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("attributes", [{}, {"missing_value": 2}, {"scale_factor": F4(100)}])
def test_floats_never_written_are_nan(path, format, dtype, attributes):
    found = open_volume(write_line(path, [1, 2], dtype, format, 1, **attributes)).compute()
    np.testing.assert_array_equal(found, as_netcdf4_reads(path))
    assert (found.dtype, np.isnan(found[-1])) == (dtype, True)


@pytest.mark.parametrize("format", ["NETCDF3_CLASSIC", "NETCDF4"])
@pytest.mark.parametrize(("last", "fill"), [(netCDF4.default_fillvals["f4"], None), (-0.0, 0)])
def test_a_run_of_floats_is_masked_in_the_callers_buffer(path, format, last, fill):
    values = np.append(np.ones(SEARCH_LENGTH), last)
    source = file_of(
        Chunked.of(open_volume(write_line(path, values, "f4", format, _FillValue=fill)))
    )
    out = np.empty(values.size, source.read_layout[0])
    assert source.is_streamable
    source.read_into((slice(0, values.size),), out)
    np.testing.assert_array_equal(out, np.append(values[:-1], NAN))


def test_default_fill_is_data_beside_another_fill_and_outside_netcdf(path):
    values = F4([netCDF4.default_fillvals["f4"]])
    assert open_volume(write_line(path, values, "f4", _FillValue=-1)).compute() == values
    assert open_volume(write_hdf5(path.with_name("plain"), values)).compute() == values


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
def test_default_fill_in_plain_integers_is_refused_where_it_occurs(path, dtype):
    greatest, fill = np.iinfo(dtype).max - 2, netCDF4.default_fillvals[dtype]
    array = open_volume(write_line(path, [greatest], dtype, unwritten=1), chunks=1)
    assert (array.dtype, array[0].compute()) == (dtype, greatest)
    for lazy in (array, mgreduce.sum(array)):
        with pytest.raises(UnreadableFileError, match=rf"'v' holds {fill}, .*unwritten.*raw=True"):
            lazy.compute()
    assert open_volume(path, raw=True).compute().tolist() == [greatest, fill]
    write_line(path, [1], dtype, unwritten=1, missing_value=fill)
    np.testing.assert_array_equal(open_volume(path), [1, NAN])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", ["i2", "i4"])
@pytest.mark.parametrize(
    "attributes",
    [{"scale_factor": 0.5}, {"add_offset": 3.0}, {"missing_value": 2}, {"valid_max": 4}],
)
def test_integers_never_written_are_nan_among_floats(path, format, dtype, attributes):
    array = open_volume(write_line(path, [1, 2, 6], dtype, format, 2, **attributes))
    np.testing.assert_array_equal(array, as_netcdf4_reads(path))
    assert mgreduce.nansum(array).compute() == np.nansum(as_netcdf4_reads(path))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8"])
@pytest.mark.parametrize(
    ("length", "chunks", "written"), [(None, (8,), 2), (6, (2,), 3), (6, None, 0)]
)
def test_integers_that_the_layout_shows_unwritten_are_nan(path, dtype, length, chunks, written):
    with netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("t", length)
        dataset.createVariable("t", dtype, "t", chunksizes=chunks)[:] = np.arange(6)
        line = dataset.createVariable("v", dtype, "t", chunksizes=chunks)
        if written:
            line[:written] = 7
    np.testing.assert_array_equal(open_volume(path), [7] * written + [NAN] * (6 - written))
    assert open_volume(path, var="t").dtype == dtype


@pytest.mark.parametrize(
    ("dtype", "stored", "attributes", "meant"),
    [("u1", 255, {}, 255), ("i1", -127, {}, -127), ("i2", -32767, {"_Unsigned": "true"}, 32769)],
)
def test_default_fill_is_data_in_bytes_and_with_the_other_sign(
    path, dtype, stored, attributes, meant
):
    assert open_volume(write_line(path, [stored], dtype, **attributes)).compute() == meant


def test_short_variable_written_without_filling(path):
    with netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("t", None)
        dataset.createVariable("t", "f4", "t")[:] = [1, 2, 3]
        dataset.createVariable("v", "f4", "t", fill_value=False)[0] = 5
    np.testing.assert_array_equal(open_volume(path), as_netcdf4_reads(path))


# The stored dtype and values, and the attributes.
RANGES = {
    "flags": ("i1", [-1, 0, 100, 101, 120], {"valid_range": I1([0, 100]), "_FillValue": 120}),
    "min": ("f4", [0, 0.1, NAN, np.inf], {"valid_min": F4(0.1)}),
    "max": ("i4", [-5, 7, 8], {"valid_max": 7}),
    "both": ("f8", [0, 1, 2, 3], {"valid_min": 1.0, "valid_max": 2.0}),
    "range-wins": ("i2", [0, 1, 2, 3], {"valid_range": I2([1, 2]), "valid_max": I2(1)}),
    "packed": ("i2", [-32767, 0, 10, 11], {"valid_range": I2([0, 10]), "scale_factor": -0.5}),
    "packed-floats": ("i2", [0, 10, 11], {"valid_max": 10.0, "scale_factor": F4(0.5)}),
    "unsigned": ("i1", [0, 1, -56, -55], {"valid_range": I1([1, -56]), "_Unsigned": "true"}),
}


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("case", RANGES)
def test_valid_range(path, format, case):
    dtype, values, attributes = RANGES[case]
    array = open_volume(write_line(path, values, dtype, format, **attributes))
    assert array.compute().dtype == array.dtype
    np.testing.assert_array_equal(array, as_netcdf4_reads(path))
    assert describe(path).variables["v"].dtype == array.dtype
    others = {key: value for key, value in attributes.items() if not key.startswith("valid_")}
    without = write_line(path.with_name("without"), values, dtype, format, **others)
    np.testing.assert_array_equal(open_volume(path, valid_range=False), as_netcdf4_reads(without))


@pytest.mark.parametrize(
    ("dtype", "values", "attributes", "expected"),
    [
        ("i2", [-1, 0, 3, 4], {"scale_factor": 0.1, "valid_range": [0, 0.3]}, [NAN, 0, 0.3, NAN]),
        ("i2", [1, 2], {"scale_factor": -2.0, "add_offset": 9.0, "valid_min": 7.0}, [7, NAN]),
        ("i1", [1, -56, -55], {"valid_range": I2([0, 200])}, [1, 200, NAN]),
        ("i1", [1, -56, -55], {"valid_max": I2(200), "_Unsigned": "true"}, [1, 200, NAN]),
        ("u1", [254, 255, 1], {"valid_min": I1(-1), "_Unsigned": "false"}, [NAN, -1, 1]),
        ("f4", [0.1, 0.2], {"valid_range": [-1e300, 0.1]}, [F4(0.1), NAN]),
        ("i8", [2**60, 2**60 + 1], {"valid_max": 2**60}, [2**60, NAN]),
    ],
)
def test_valid_range_in_another_type(path, dtype, values, attributes, expected):
    """netCDF4 ignores most of these."""
    array = open_volume(write_line(path, values, dtype, **attributes))
    np.testing.assert_allclose(array, expected, rtol=1e-15)


@pytest.mark.parametrize("write", [write_hdf5, write_zarr])
def test_valid_range_in_hdf5_and_zarr(path, write):
    values = volume()
    write(path, values, attributes={"valid_range": [10, 50]})
    expected = np.ma.masked_outside(F4(values), 10, 50).filled(NAN)
    np.testing.assert_array_equal(open_volume(path, valid_range=True), expected)


@pytest.mark.parametrize("limits", ["0 to 9", [1, 2, 3], [9, 0]])
def test_faulty_valid_range_is_refused_unless_skipped(path, limits):
    write_line(path, [1, 20], "i2", valid_range=limits, scale_factor=2.0)
    with pytest.raises(UnreadableFileError, match=r"'v' has a faulty valid.*valid_range=False"):
        open_volume(path)
    np.testing.assert_array_equal(open_volume(path, valid_range=False), [2, 40])
    assert "--no-valid-range" in refusal(path)


def test_ranges_that_leave_integers_as_they_are(path):
    with netCDF4.Dataset(write_line(path, [0, 255], "u1", valid_range=[0, 255]), "a") as dataset:
        dataset.createVariable("x", "i4", "x")[:] = [1, 2]
        dataset["x"].valid_max = 1
    np.testing.assert_array_equal(open_volume(path).compute(), np.uint8([0, 255]), strict=True)
    found = open_volume(path, var="x").compute()
    np.testing.assert_array_equal(found, np.int32([1, 2]), strict=True)


def test_valid_range_and_raw_in_the_command(path):
    write_line(path, [10, 30, 251], "u1", valid_max=100, scale_factor=2.0)
    with netCDF4.Dataset(path, "a") as dataset:
        dataset.createVariable("w", "f4", "x")[:] = [1, 3, -1]
        dataset["w"].valid_min = 0
    for flag, greatest in {
        "": 60,
        "--valid-range": 60,
        "--no-valid-range": 502,
        "--raw": 251,
    }.items():
        assert reduce_to_json(path, f"--var v --stat nanmax {flag}") == {"nanmax": greatest}
    assert reduce_to_json(path, "--var v --stat count --by w") == {
        "labels": [1, 3],
        "count": [1, 1],
    }


@pytest.mark.parametrize("name", ["minc1-no-att", "minc1_4d", "minc2-no-att", "small"])
def test_minc_is_refused_unless_raw(name):
    path = Path(pytest.importorskip("nibabel").__file__).parent / f"tests/data/{name}.mnc"
    var = "minc-2.0/image/0/image" if h5py.is_hdf5(path) else "image"
    with pytest.raises(UnreadableFileError, match=r"MINC image.*convert it.*raw=True"):
        open_volume(path, var=var)
    with netCDF4.Dataset(path) as dataset:
        dataset.set_auto_maskandscale(False)
        np.testing.assert_array_equal(open_volume(path, var=var, raw=True), dataset[var][...])


@pytest.mark.parametrize(
    ("key", "harmless", "cf_name", "expected"),
    [
        ("unitSI", 1, "scale_factor", [5, 25]),
        ("SCALE_FACTOR", 1, "scale_factor", [5, 25]),
        ("Offset", 0, "add_offset", [6, 10]),
        ("offset", [3, 4, 5], "add_offset", [6, 10]),
        ("MissingValue", -9, "missing_value", [1, NAN]),
    ],
)
def test_another_conventions_attribute_is_refused(path, key, harmless, cf_name, expected):
    write_hdf5(path, F4([1, 5]), "harmless", {key: harmless, "_FillValue": -9})
    write_hdf5(path, F4([1, 5]), "unknown", {key: 5})
    write_hdf5(path, F4([1, 5]), "settled", {key: 5, cf_name: 5})
    np.testing.assert_array_equal(open_volume(path, var="harmless"), [1, 5])
    with pytest.raises(UnreadableFileError, match=f"'unknown' has {key}, .*{cf_name}.*raw=True"):
        open_volume(path, var="unknown")
    np.testing.assert_array_equal(open_volume(path, var="unknown", raw=True), [1, 5])
    np.testing.assert_array_equal(open_volume(path, var="settled"), expected)
