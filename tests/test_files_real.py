"""The known values of real public files, which lie outside the project."""

import json

import numpy as np
import pytest

import mgreduce
from mgreduce._files import describe, open_labelled

# By file and variable: the shape, and the dtype that is delivered.
LAYOUTS = {
    ("tiff/cancer_cell_migration_crop.tif", None): ((48, 130, 130), "u2"),
    ("tiff/Bead_Image1_crop.tif", None): ((41, 150, 150), "u1"),
    ("tiff/chessboard_GRAY_U16B.tif", None): ((200, 200), "u2"),
    ("tiff/multipage.tif", None): ((2, 15, 10), "u1"),
    ("tiff/ome.tiff", None): ((2, 6, 6), "u1"),
    ("nifti/functional.nii", None): ((17, 21, 3, 20), "f8"),
    ("nifti/anatomical.nii", None): ((33, 41, 25), "i2"),
    ("nifti/resampled_anat_moved.nii", None): ((17, 21, 3), "f4"),
    ("nifti/example4d.nii.gz", None): ((128, 96, 24, 2), "i2"),
    ("mrc/EMD-3197.map", None): ((20, 20, 20), "f4"),
    ("mrc/EMD-3001.map", None): ((25, 43, 73), "f4"),
    **{("netcdf/reduced.nc", v): ((1, 1, 90, 180), "f4") for v in ("sst", "anom", "err", "ice")},
    **{("netcdf/bcsd_obs_1999.nc", v): ((12, 33, 81), "f4") for v in ("pr", "tas")},
    **{
        ("hdf5/example-femm-thetaMode.h5", f"data/1/meshes/B/{v}"): ((1, 47, 47), "f8")
        for v in "rz"
    },
    ("zarr/astronaut_blosc.zarr", None): ((512, 512, 3), "u1"),
    ("npy/gene-lens.npy", None): ((20500,), "i8"),
    ("npy/chessboard_RGB_U8.npy", None): ((200, 200, 3), "u1"),
}


@pytest.fixture
def load(shared_data):
    def load(name, var=None):
        return mgreduce.open_volume(shared_data / name, var=var).compute().astype(np.float64)

    return load


def read_with_its_library(path, var):
    match path.parent.name:
        case "tiff":
            return pytest.importorskip("tifffile").imread(path)
        case "nifti":
            return pytest.importorskip("nibabel").load(path).get_fdata()
        case "mrc":
            return pytest.importorskip("mrcfile").read(path)
        case "netcdf":
            with pytest.importorskip("netCDF4").Dataset(path) as dataset:
                return dataset[var][:].filled(np.nan)
        case "hdf5":
            with pytest.importorskip("h5py").File(path) as file:
                return file[var][...]
        case "zarr":
            return pytest.importorskip("zarr").open_array(path, mode="r")[...]
    return np.load(path)


@pytest.mark.parametrize(("name", "var"), LAYOUTS)
def test_agrees_with_the_formats_library(shared_data, name, var):
    expected = read_with_its_library(shared_data / name, var)
    array = mgreduce.open_volume(shared_data / name, var=var, chunks="100kB")
    assert (array.shape, array.dtype) == LAYOUTS[name, var]
    np.testing.assert_array_equal(array.compute(), expected)


@pytest.mark.parametrize(
    ("name", "total"),
    [
        ("nifti/functional.nii", pytest.approx(77913290.3629, abs=1e-4)),
        ("nifti/anatomical.nii", 284166082),
        ("nifti/example4d.nii.gz", 101985356),
        ("zarr/astronaut_blosc.zarr", 90124324),
        ("tiff/ome.tiff", 0),
    ],
)
def test_sums(shared_data, name, total):
    assert mgreduce.sum(mgreduce.open_volume(shared_data / name)).compute() == total


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("tiff/cancer_cell_migration_crop.tif", (None, "y", "x")),
        ("tiff/Bead_Image1_crop.tif", ("z", "y", "x")),
        ("tiff/ome.tiff", ("c", "y", "x")),
        ("mrc/EMD-3001.map", ("y", "x", "z")),
    ],
)
def test_axes(shared_data, name, axes):
    assert describe(shared_data / name).variables["data"].axes == axes


def test_microscope_stacks(load):
    cells, beads = load("tiff/cancer_cell_migration_crop.tif"), load("tiff/Bead_Image1_crop.tif")
    assert (np.sum(cells == cells.max()), cells.argmax()) == (55, 378395)
    assert np.sqrt(np.mean(cells**2)) == pytest.approx(11134.2047, abs=1e-4)
    assert np.mean(np.sum(beads == beads.max(0), axis=0) > 1) == pytest.approx(0.77, abs=0.005)


def test_scans(load):
    assert load("nifti/functional.nii").mean() == pytest.approx(3637.408513675, abs=1e-9)
    moved = load("nifti/resampled_anat_moved.nii")
    assert np.isnan(moved).sum() == 153
    assert np.nanmean(moved) == pytest.approx(8442.21906, abs=1e-5)


def test_maps_agree_with_their_headers(load):
    first, second = load("mrc/EMD-3197.map"), load("mrc/EMD-3001.map")
    # What an MRC header calls rms is the deviation from the mean.
    assert [first.min(), first.max(), first.mean(), first.std()] == pytest.approx(
        [-4.1337457, 5.576737, 0.783612, 2.399953], rel=1e-6
    )
    assert [second.mean(), second.std()] == pytest.approx([0.0005329667, 0.15705723], rel=1e-6)


def test_climate_fields(shared_data, load):
    sst = load("netcdf/reduced.nc", "sst")
    assert np.isnan(sst).sum() == 4448
    assert np.nanmean(sst) == pytest.approx(12.99408, abs=1e-5)
    labelled = open_labelled(shared_data / "netcdf/reduced.nc", var="sst")
    latitude = labelled.coordinates[labelled.axes.index("lat")].values.compute()
    weights = np.cos(np.radians(latitude, dtype="f8"))[:, None] * ~np.isnan(sst)
    # The known value is xarray's, summed in float32. In float64 it is 17.621969.
    assert np.nansum(sst * weights) / weights.sum() == pytest.approx(17.62194, rel=2e-6)
    for var in ("pr", "tas"):
        assert np.isnan(load("netcdf/bcsd_obs_1999.nc", var)).all(axis=0).sum() == 593


def test_nist_data_as_raw_binary(shared_data, tmp_path):
    for name, certified in json.loads((shared_data / "nist/certified.json").read_text()).items():
        np.loadtxt(shared_data / "nist" / name, skiprows=certified["skiprows"]).tofile(
            tmp_path / name
        )
        values = mgreduce.open_volume(
            tmp_path / name, shape=(certified["n"],), dtype="f8"
        ).compute()
        assert values.mean() == pytest.approx(float(certified["mean"]), rel=1e-14)
        # NumAcc4's decimal values keep only 8 digits of their spread in float64.
        assert values.std(ddof=1) == pytest.approx(float(certified["std_ddof1"]), rel=1e-8)
