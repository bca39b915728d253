"""What a file says of its axes: their spacing, and NeXus's marks."""

import numpy as np
import pytest
from sample_files import volume, write_tiff, write_tiff_folder

import mgreduce
from mgreduce._files import open_labelled

DATA = volume(dtype="u2")
IMAGEJ = {"imagej": True, "resolution": (4, 2)}
TIFF_SPACINGS = {
    "none": ({}, [None] * 3),
    "screen": ({"resolution": (72, 72), "resolutionunit": "inch"}, [None] * 3),
    "tags": (
        {"resolution": (400, 200), "resolutionunit": "centimeter"},
        [None, (0.005, "cm"), (0.0025, "cm")],
    ),
    "imagej": (
        {**IMAGEJ, "metadata": {"axes": "ZYX", "spacing": 1.5, "unit": "\\u00B5m"}},
        [(1.5, "µm"), (0.5, "µm"), (0.25, "µm")],
    ),
    "imagej-frames": (
        {**IMAGEJ, "metadata": {"axes": "TYX", "finterval": 0.1, "unit": "nm"}},
        [(0.1, "s"), (0.5, "nm"), (0.25, "nm")],
    ),
    "ome": (
        {
            "ome": True,
            "metadata": {
                "axes": "ZYX",
                **{"PhysicalSizeX": 0.2, "PhysicalSizeY": 0.3},
                **{"PhysicalSizeZ": 40, "PhysicalSizeZUnit": "nm"},
            },
        },
        [(40, "nm"), (0.3, "µm"), (0.2, "µm")],
    ),
}


@pytest.mark.parametrize("kind", TIFF_SPACINGS)
def test_tiff_spacings(tmp_path, kind):
    options, expected = TIFF_SPACINGS[kind]
    path = write_tiff(tmp_path / "scan.tif", DATA, **options)
    assert list(open_labelled(path).spacings) == expected


def test_a_folder_of_slices_has_its_first_slices_spacing(tmp_path):
    options, expected = TIFF_SPACINGS["tags"]
    folder = write_tiff_folder(tmp_path / "slices", DATA, **options)
    assert list(open_labelled(folder).spacings) == expected


def test_nifti_spacings(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    image = nibabel.Nifti1Image(DATA[..., None], None)
    image.header.set_zooms((0.1, 2, 3, 1.5))
    image.header.set_xyzt_units("mm", "msec")
    nibabel.save(image, path := tmp_path / "scan.nii")
    assert open_labelled(path).spacings == ((0.1, "mm"), (2, "mm"), (3, "mm"), (1.5, "ms"))


def test_mrc_spacings_follow_the_axes(tmp_path):
    with pytest.importorskip("mrcfile").new(path := tmp_path / "map.mrc", DATA) as file:
        file.voxel_size = (1.5, 2, 4)
        file.header.mapc, file.header.mapr, file.header.maps = 3, 1, 2
    found = open_labelled(path)
    assert dict(zip(found.axes, found.spacings, strict=True)) == {
        "x": (1.5, "Å"),
        "y": (2, "Å"),
        "z": (4, "Å"),
    }


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_ome_zarr_spacings(tmp_path, zarr_format):
    def scale(*steps):
        return {"coordinateTransformations": [{"type": "scale", "scale": steps}]}

    axes = [{"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "yx")]
    levels = [{"path": "0", **scale(1, 0.5, 0.25)}, {"path": "1", **scale(1, 1, 0.5)}]
    ome = {"multiscales": [{"axes": axes, "datasets": levels, **scale(1, 2, 2)}]}
    root = pytest.importorskip("zarr").open_group(tmp_path, mode="w", zarr_format=zarr_format)
    root.attrs.update({"ome": ome} if zarr_format == 3 else ome)
    root.create_array("0", data=DATA)
    root.create_array("1", data=DATA[:, ::2, ::2])
    assert open_labelled(tmp_path).spacings == (None, (1, "micrometer"), (0.5, "micrometer"))
    assert open_labelled(tmp_path, var="1").spacings == (None, (2, "micrometer"), (1, "micrometer"))


def write_nexus(path, entries=("entry",), default=None, older=False):
    with pytest.importorskip("h5py").File(path, "w") as file:
        for number, entry in enumerate(entries):
            group = file.create_group(f"{entry}/plot")
            group.attrs["NX_class"] = "NXdata"
            group["counts"], group["errors"] = DATA + number, DATA / 10
            group["angle"] = np.arange(5) * 0.5
            if older:
                group["counts"].attrs.update(signal=1, axes="angle:.:.")
            else:
                group.attrs.update(signal="counts", axes=["angle", ".", "."])
        if default:
            file.attrs["default"], file[default].attrs["default"] = default, "plot"
    return path


@pytest.mark.parametrize("older", [False, True])
def test_a_nexus_signal_is_the_default_and_its_axes_keep_their_numbers(tmp_path, older):
    path = write_nexus(tmp_path / "scan.nxs", older=older)
    assert mgreduce.describe(path).default == "entry/plot/counts"
    found = open_labelled(path)
    np.testing.assert_array_equal(found.array, DATA)
    assert found.axes == (None, None, None)


def test_nexus_defaults_choose_among_several_signals(tmp_path):
    chosen = write_nexus(tmp_path / "chosen.nxs", ("first", "second"), default="second")
    np.testing.assert_array_equal(mgreduce.open_volume(chosen), DATA + 1)
    with pytest.raises(ValueError, match="holds several variables"):
        mgreduce.open_volume(write_nexus(tmp_path / "open.nxs", ("first", "second")))
