"""Small files in every format, written by the format's own library.

Each writer in `WRITERS` takes a path and a 3-D array, and returns the path. `open_volume` gives
that array back with no further argument. A writer skips the test if its library is missing.
"""

import gzip
from functools import partial

import numpy as np
import pytest

AXES = ("z", "y", "x")


def volume(shape=(5, 20, 37), dtype="i2"):
    return np.random.default_rng(0).integers(0, 120, shape).astype(dtype)


def write_npy(path, array):
    with path.open("wb") as file:
        np.save(file, array)
    return path


def write_zarr(path, array, zarr_format=3, chunks=(2, 8, 16), **options):
    zarr = pytest.importorskip("zarr")
    options |= {"zarr_format": zarr_format, "chunks": chunks, "overwrite": True}
    zarr.create_array(path, shape=array.shape, dtype=array.dtype, **options)[...] = array
    return path


def write_ome_zarr(path, array, zarr_format=3):
    """Two resolutions, and labels."""
    zarr = pytest.importorskip("zarr")

    def write_pyramid(group, levels):
        axes = [{"name": name, "type": "space"} for name in AXES]
        datasets = [{"path": str(level)} for level in range(len(levels))]
        ome = {"multiscales": [{"axes": axes, "datasets": datasets}]}
        group.attrs.update({"ome": ome} if zarr_format == 3 else ome)
        for level, data in enumerate(levels):
            group.create_array(str(level), data=data, chunks=(2, 8, 16))

    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    write_pyramid(root, [array, array[:, ::2, ::2]])
    write_pyramid(root.create_group("labels").create_group("cells"), [array // 100])
    return path


def write_hdf5(path, array, name="scan/volume", attributes=None, **options):
    with pytest.importorskip("h5py").File(path, "a") as file:
        file.create_dataset(name, data=array, **options).attrs.update(attributes or {})
    return path


def write_netcdf(path, array, format="NETCDF4", unlimited=False, attributes=None, **options):
    """The array, stored as given, as "field". Each axis has the coordinates 0, 10, 20... in m."""
    attributes = dict(attributes or {})
    with pytest.importorskip("netCDF4").Dataset(path, "w", format=format) as dataset:
        for name, length in zip(AXES, array.shape, strict=True):
            dataset.createDimension(name, None if unlimited and name == "z" else length)
            coordinate = dataset.createVariable(name, "f8", (name,))
            coordinate[:], coordinate.units = 10 * np.arange(length), "m"
        fill = attributes.pop("_FillValue", None)
        field = dataset.createVariable("field", array.dtype, AXES, fill_value=fill, **options)
        field.set_auto_maskandscale(False)
        field.setncatts(attributes)
        field[:] = array
    return path


def write_tiff(path, array, **options):
    pytest.importorskip("tifffile").imwrite(path, array, **{"photometric": "minisblack"} | options)
    return path


def write_tiff_pages(path, array):
    """Each page's tags lie between its pixels and the next page's, as most programs write."""
    with pytest.importorskip("tifffile").TiffWriter(path) as tiff:
        for page in array:
            tiff.write(page, contiguous=False, metadata=None, rowsperstrip=7)
    return path


def write_tiff_folder(path, array, **options):
    path.mkdir(exist_ok=True)
    for number, page in enumerate(array, start=8):
        write_tiff(path / f"slice{number}.tif", page, **options)
    return path


def write_nifti(path, array, version=1, scaling=None, gzipped=False):
    nibabel = pytest.importorskip("nibabel")
    kind = nibabel.Nifti1Header if version == 1 else nibabel.Nifti2Header
    header = kind(endianness=array.dtype.str[0].replace("|", "<"))
    header.set_data_shape(array.shape)
    header.set_data_dtype(array.dtype)
    header.set_data_offset(kind.single_vox_offset)
    if scaling:
        header.set_slope_inter(*scaling)
    content = header.binaryblock + bytes(4) + array.tobytes("F")
    path.write_bytes(gzip.compress(content, 1) if gzipped else content)
    return path


def write_mrc(path, array, axis_codes=(1, 2, 3), extended_bytes=0, **options):
    with pytest.importorskip("mrcfile").new(path, array, overwrite=True, **options) as mrc:
        mrc.header.mapc, mrc.header.mapr, mrc.header.maps = axis_codes
        mrc.set_extended_header(np.zeros(extended_bytes, "V1"))
    return path


NAMED = {"axes": "ZYX"}
WRITERS = {
    "npy": write_npy,
    "zarr2": partial(write_zarr, zarr_format=2),
    "zarr3": write_zarr,
    "zarr3-sharded": partial(write_zarr, shards=(4, 16, 32)),
    "ome-zarr2": partial(write_ome_zarr, zarr_format=2),
    "ome-zarr3": write_ome_zarr,
    "hdf5": write_hdf5,
    "hdf5-gzip": partial(write_hdf5, chunks=(2, 8, 16), compression="gzip"),
    "netcdf3": partial(write_netcdf, format="NETCDF3_CLASSIC"),
    "netcdf3-records": partial(write_netcdf, format="NETCDF3_64BIT_OFFSET", unlimited=True),
    "netcdf3-cdf5": partial(write_netcdf, format="NETCDF3_64BIT_DATA", unlimited=True),
    "netcdf4": write_netcdf,
    "netcdf4-zlib": partial(write_netcdf, unlimited=True, zlib=True, chunksizes=(2, 8, 16)),
    "tiff": write_tiff,
    "tiff-imagej": partial(write_tiff, imagej=True, metadata=NAMED, byteorder=">"),
    "tiff-ome": partial(write_tiff, ome=True, metadata=NAMED, compression="zlib", rowsperstrip=8),
    "tiff-tiled": partial(write_tiff, tile=(16, 16), compression="zlib", bigtiff=True),
    "tiff-pages": write_tiff_pages,
    "tiff-folder": write_tiff_folder,
    "nifti1": write_nifti,
    "nifti2": partial(write_nifti, version=2),
    "nifti-gzip": partial(write_nifti, gzipped=True),
    "mrc": write_mrc,
    "mrc-gzip": partial(write_mrc, compression="gzip"),
}
