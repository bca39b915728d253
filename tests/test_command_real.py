"""The known values of real public files, from the command."""

import json

import numpy as np
import pytest
from command_line import reduce, reduce_to_json
from pytest import approx

KNOWN_VALUES = {
    "tiff/cancer_cell_migration_crop.tif": {"argmax": 378395, "rms": approx(11134.2047, abs=1e-4)},
    "tiff/ome.tiff --axis c --axis Y": {"any": [False] * 6},
    "nifti/functional.nii": {
        "mean": approx(3637.408513675, abs=1e-9),
        "sum": approx(77913290.3629, abs=1e-4),
    },
    "nifti/functional.nii --shape 20,3,21,17 --dtype <i2 --offset 352": {
        "mean": approx(7116.67, abs=0.005)
    },
    "nifti/anatomical.nii": {"sum": 284166082},
    "nifti/resampled_anat_moved.nii": {
        "count": 17 * 21 * 3 - 153,
        "nanmean": float(np.float32(8442.21906)),
    },
    "nifti/example4d.nii.gz": {"sum": 101985356},
    # What an MRC header calls rms is the deviation from the mean.
    "mrc/EMD-3197.map": {
        "min": approx(-4.1337457),
        "max": approx(5.576737),
        "mean": approx(0.783612),
        "std": approx(2.399953),
    },
    "mrc/EMD-3001.map": {"mean": approx(0.0005329667), "std": approx(0.15705723)},
    "netcdf/reduced.nc --var sst": {"count": 90 * 180 - 4448, "nanmean": approx(12.99408)},
    # This one was summed in float32.
    "netcdf/reduced.nc --var sst --weights cos(lat)": {"nanmean": approx(17.62194, rel=2e-6)},
    "hdf5/example-femm-thetaMode.h5 --var data/1/meshes/B/z": {"count": 47 * 47},
    "zarr/astronaut_blosc.zarr": {"sum": 90124324, "count": 512 * 512 * 3},
    "tiff/chessboard_GRAY_U16B.tif": {"count": 200 * 200},
    "tiff/multipage.tif": {"count": 2 * 15 * 10},
    "npy/gene-lens.npy": {"count": 20500},
    "npy/chessboard_RGB_U8.npy": {"count": 200 * 200 * 3},
}


@pytest.mark.parametrize(("command", "known"), KNOWN_VALUES.items(), ids=list(KNOWN_VALUES))
def test_known_values(shared_data, command, known):
    name, _, flags = command.partition(" ")
    assert reduce_to_json(shared_data / name, flags, *(f"--stat={s}" for s in known)) == known


def test_tied_maxima(shared_data, tmp_path):
    imread = pytest.importorskip("tifffile").imread
    cells = shared_data / "tiff/cancer_cell_migration_crop.tif"
    assert np.sum(imread(cells) == reduce_to_json(cells, "--stat max")["max"]) == 55
    beads = shared_data / "tiff/Bead_Image1_crop.tif"
    reduce(beads, "--stat max --axis z -o", tmp_path / "max.tif")
    ties = np.sum(imread(beads) == imread(tmp_path / "max.tif"), axis=0)
    assert np.mean(ties > 1) == approx(0.77, abs=0.005)


@pytest.mark.parametrize("var", ["pr", "tas"])
def test_cells_missing_at_all_times(shared_data, var):
    path = shared_data / "netcdf/bcsd_obs_1999.nc"
    counts = reduce_to_json(path, f"--var {var} --stat count --axis time")["count"]
    assert np.sum(np.equal(counts, 0)) == 593


def test_nist_data_as_raw_binary(shared_data, tmp_path):
    for name, certified in json.loads((shared_data / "nist/certified.json").read_text()).items():
        path = tmp_path / name
        np.loadtxt(shared_data / "nist" / name, skiprows=certified["skiprows"]).tofile(path)
        flags = f"--shape {certified['n']} --dtype f8 --stat mean --stat std --ddof 1"
        assert reduce_to_json(path, flags) == {
            "mean": approx(float(certified["mean"]), rel=1e-14),
            # NumAcc4's decimal values keep only 8 digits of their spread in float64.
            "std": approx(float(certified["std_ddof1"]), rel=1e-8),
        }
