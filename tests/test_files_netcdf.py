"""What is peculiar to NetCDF. netCDF4 is the oracle."""

import os

import numpy as np
import pytest
from sample_files import volume

from mgreduce import describe, open_volume
from mgreduce._files import UnreadableFileError

netCDF4 = pytest.importorskip("netCDF4")
h5py = pytest.importorskip("h5py")

FORMATS = ["NETCDF3_CLASSIC", "NETCDF3_64BIT_DATA", "NETCDF4"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def write_line(path, values, dtype, format="NETCDF4", unwritten=0, **attributes):
    with netCDF4.Dataset(path, "w", format=format) as dataset:
        dataset.createDimension("x", len(values) + unwritten)
        line = dataset.createVariable(
            "v", dtype, "x", fill_value=attributes.pop("_FillValue", None)
        )
        line.set_auto_maskandscale(False)
        line[: len(values)] = np.array(values).astype(dtype)
        line.setncatts(attributes)
    return path


def as_netcdf4_reads(path, var="v"):
    with netCDF4.Dataset(path) as dataset:
        return dataset[var][:].astype("f8").filled(np.nan)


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
