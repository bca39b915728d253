"""The known values of real public files, which lie outside the project."""

import json

import dask
import numpy as np
import pytest

import mgreduce
from mgreduce._files import describe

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
        return mgreduce.open_volume(shared_data / name, var=var, chunks="100kB")

    return load


def computed(array, *names, **options):
    return list(dask.compute(*mgreduce.stats(array, names, **options).values()))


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
    assert computed(cells, "argmax", "rms") == [378395, pytest.approx(11134.2047, abs=1e-4)]
    assert computed(cells == mgreduce.max(cells), "count_nonzero") == [55]
    ties = mgreduce.count_nonzero(beads == mgreduce.max(beads, axis=0), axis=0)
    assert computed(ties > 1, "mean") == pytest.approx([0.77], abs=0.005)


def test_scans(load):
    functional, moved = load("nifti/functional.nii"), load("nifti/resampled_anat_moved.nii")
    assert computed(functional, "mean") == pytest.approx([3637.408513675], abs=1e-9)
    count, mean = computed(moved, "count", "nanmean")
    assert (moved.size - count, mean) == (153, np.float32(8442.21906))


def test_maps_agree_with_their_headers(load):
    # What an MRC header calls rms is the deviation from the mean.
    assert computed(load("mrc/EMD-3197.map"), "min", "max", "mean", "std") == pytest.approx(
        [-4.1337457, 5.576737, 0.783612, 2.399953], rel=1e-6
    )
    assert computed(load("mrc/EMD-3001.map"), "mean", "std") == pytest.approx(
        [0.0005329667, 0.15705723], rel=1e-6
    )


def test_climate_fields(load):
    sst = load("netcdf/reduced.nc", "sst")
    count, mean = computed(sst, "count", "nanmean")
    assert (sst.size - count, mean) == (4448, pytest.approx(12.99408, abs=1e-5))
    weights = np.cos(np.radians(load("netcdf/reduced.nc", "lat").astype("f8")))
    # The known value is xarray's, summed in float32. In float64 it is 17.621969.
    assert computed(sst, "nanmean", weights=weights[None, None, :, None]) == pytest.approx(
        [17.62194], rel=2e-6
    )
    for var in ("pr", "tas"):
        counts = mgreduce.count(load("netcdf/bcsd_obs_1999.nc", var), axis=0)
        assert computed(counts == 0, "sum") == [593]


def test_nist_data_as_raw_binary(shared_data, tmp_path):
    for name, certified in json.loads((shared_data / "nist/certified.json").read_text()).items():
        path = tmp_path / name
        np.loadtxt(shared_data / "nist" / name, skiprows=certified["skiprows"]).tofile(path)
        values = mgreduce.open_volume(path, shape=(certified["n"],), dtype="f8")
        mean, std = computed(values, "mean", "std", ddof=1)
        assert mean == pytest.approx(float(certified["mean"]), rel=1e-14)
        # NumAcc4's decimal values keep only 8 digits of their spread in float64.
        assert std == pytest.approx(float(certified["std_ddof1"]), rel=1e-8)
