"""Arrays are combined cell by cell only where their files put those cells in the same place."""

import numpy as np
import pytest
from command_line import reduce, reduce_to_json, refusal
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import volume, write_npy, write_tiff

from mgreduce import open_volume
from mgreduce._files import UnreadableFileError

mrcfile = pytest.importorskip("mrcfile")
nibabel = pytest.importorskip("nibabel")
tifffile = pytest.importorskip("tifffile")
xarray = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

CUBE = volume((4, 6, 8))
PLANE = CUBE[0]
# From a pixel's column and row, counted from the image's corner, to x and y.
NORTH_UP = np.array([[20, 0, 300_000], [0, -20, 5_000_000]], float)
TURNED = np.array([[16, 12, 300_000], [12, -16, 5_000_000]], float)
OBLIQUE = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.3, 0.2, 0.1) * 2, [5, 6, 7])


def moved(matrix, *indices):
    """The grid that starts so many cells further along each of its axes."""
    return matrix @ nibabel.affines.from_matvec(np.eye(len(indices)), indices)


def write_geotiff(path, values, matrix=NORTH_UP, epsg=25832, is_point=False, tie=(0, 0)):
    matrix = moved(matrix, 0.5, 0.5) if is_point else matrix
    keys = [1, 1, 0, 3, 1024, 0, 1, 1, 1025, 0, 1, 1 + is_point, 3072, 0, 1, epsg]
    if matrix[0, 1] or matrix[1, 1] > 0:
        whole = np.diag([0.0, 0, 0, 1])
        whole[:2, [0, 1, 3]] = matrix
        tags = {34264: whole.ravel()}
    else:
        tags = {33550: [matrix[0, 0], -matrix[1, 1], 0], 33922: [*tie, 0, *matrix @ [*tie, 1], 0]}
    extra = [(code, "d", len(numbers), list(numbers)) for code, numbers in tags.items()]
    bands = {"planarconfig": "separate"} if values.ndim > 2 else {}
    extra.append((34735, "H", len(keys), keys))
    tifffile.imwrite(path, values, photometric="minisblack", extratags=extra, **bands)
    return path


def write_nifti(path, values, matrix=OBLIQUE, form="sform", unit="mm"):
    image = nibabel.Nifti1Image(values, None)
    getattr(image, f"set_{form}")(matrix, code=1)
    image.header.set_xyzt_units(unit)
    path.write_bytes(image.to_bytes())
    return path


def write_ome(path, values, scale=(2, 0.5, 0.5), start=(0, 10, 20), unit="micrometer", outer=1):
    steps = [{"type": "scale", "scale": scale}, {"type": "translation", "translation": start}]
    image = {
        "axes": [{"name": name, "type": "space", "unit": unit} for name in "zyx"],
        "datasets": [{"path": "0", "coordinateTransformations": steps}],
        "coordinateTransformations": [{"type": "scale", "scale": [outer] * 3}],
    }
    group = zarr.open_group(path, mode="w", attributes={"ome": {"multiscales": [image]}})
    group.create_array("0", data=values)
    return path


def write_mrc(path, values, size=1.5, origin=(3, 0, 0), first_column=0):
    with mrcfile.new(path, values) as file:
        file.voxel_size, file.header.origin, file.header.nxstart = size, origin, first_column
    return path


def write_cf(path, values, x=None, unit="m", meridian=9.0):
    """By default on the grid NORTH_UP."""
    x = 300_010.0 + 20 * np.arange(8) if x is None else x
    y = 4_999_990.0 - 20 * np.arange(6)
    coordinates = {
        "north": ("north", y, {"units": "m"}),
        "east": ("east", x, {"units": unit}),
        "crs": ((), 0, {"longitude_of_central_meridian": meridian}),
    }
    field = ("north", "east"), values, {"grid_mapping": "crs"}
    xarray.Dataset({"v": field}, coordinates).to_netcdf(path)
    return path


def write_swath(path, values, shift=0.0, dtype="f8"):
    lon = (np.add.outer(np.arange(6) / 7, np.arange(8) / 3) + 200 + shift).astype(dtype)
    coordinates = {"lon": (("y", "x"), lon, {"units": "degrees_east"})}
    xarray.Dataset({"v": (("y", "x"), values)}, coordinates).to_netcdf(path)
    return path


def write_imagej(path, values, size=0.65, unit="um"):
    metadata = {"unit": unit}
    return write_tiff(path, values, imagej=True, resolution=(1 / size,) * 2, metadata=metadata)


# For each format: its writer, an array, and the options for the same place and for other places.
FORMATS = {
    "geotiff": (
        write_geotiff,
        PLANE,
        [{"is_point": True}, {"tie": (3, 2)}, {"matrix": NORTH_UP * (1 + 1e-9)}],
        [
            {"matrix": moved(NORTH_UP, 0.5, 0)},
            {"matrix": NORTH_UP * [1.05, 1, 1]},
            {"matrix": moved(NORTH_UP, 0, 6) * [1, -1, 1]},
            {"matrix": TURNED},
            {"epsg": 25833},
        ],
    ),
    "nifti": (
        write_nifti,
        CUBE,
        [{"form": "qform"}, {"matrix": np.diag([1e3] * 3 + [1]) @ OBLIQUE, "unit": "micron"}],
        [
            {"matrix": moved(OBLIQUE, 3, 0, 0) * [-1, 1, 1, 1]},
            {"matrix": moved(OBLIQUE, 0, 0, 1), "form": "qform"},
            {"matrix": OBLIQUE[:, [1, 0, 2, 3]]},
        ],
    ),
    "ome-zarr": (
        write_ome,
        CUBE,
        [
            {"scale": (2000, 500, 500), "start": (0, 1e4, 2e4), "unit": "nanometer"},
            {"scale": (4, 1, 1), "start": (0, 20, 40), "outer": 0.5},
            {"scale": (1, 1, 1), "start": (0, 0, 0), "unit": None},
        ],
        [{"start": (2, 10, 20)}, {"scale": (2, 0.5, 1)}, {"unit": "nanometer"}, {"outer": 2}],
    ),
    "mrc": (
        write_mrc,
        CUBE,
        [{"origin": (0, 0, 0), "first_column": 2}, {"size": 0, "origin": (0, 0, 0)}],
        [{"origin": (0, 0, 0)}, {"origin": (3, 0, 1.5)}, {"size": 2}],
    ),
    "cf": (
        write_cf,
        PLANE,
        [{"x": np.float32(300.01 + 0.02 * np.arange(8)), "unit": "km"}],
        [{"x": 300_020.0 + 20 * np.arange(8)}, {"unit": "km"}, {"meridian": 15.0}],
    ),
    "swath": (write_swath, PLANE, [{"dtype": "f4"}, {"shift": -360}], [{"shift": 0.2}]),
    "imagej": (write_imagej, PLANE, [{"size": 650.1, "unit": "nm"}], [{"size": 1.3}]),
}
ELSEWHERE = r"other coordinates|another map grid|another pixel size"


def cases(column):
    return [
        pytest.param(*row[:2], options, id=f"{name}-{number}")
        for name, row in FORMATS.items()
        for number, options in enumerate(row[column])
    ]


def sums_by(values, labels):
    return np.bincount(labels.ravel(), values.ravel()).tolist()


@pytest.mark.parametrize(("write", "values", "options"), cases(2))
def test_one_place_in_other_words_fits(tmp_path, write, values, options):
    data, labels = write(tmp_path / "a", values), write(tmp_path / "b", values % 3, **options)
    assert reduce_to_json(data, "--stat sum --by", labels)["sum"] == sums_by(values, values % 3)
    assert_array_equal(open_volume([data, labels]), [values, values % 3])


@pytest.mark.parametrize(("write", "values", "options"), cases(3))
def test_another_place_is_refused(tmp_path, write, values, options):
    data, labels = write(tmp_path / "a", values), write(tmp_path / "b", values % 3, **options)
    assert "onto the data's grid" in refusal(data, "--by", labels)
    with pytest.raises(UnreadableFileError, match=rf"b has ({ELSEWHERE}).*/a\. "):
        open_volume([data, labels])


@pytest.mark.parametrize("kind", FORMATS)
def test_labels_with_no_place_fit_any(tmp_path, kind):
    write, values, *_ = FORMATS[kind]
    data, labels = write(tmp_path / "a", values), write_npy(tmp_path / "b", values % 3)
    assert reduce_to_json(data, "--stat sum --by", labels)["sum"] == sums_by(values, values % 3)


def test_a_file_with_no_place_hides_no_difference(tmp_path):
    plain, here = write_tiff(tmp_path / "0", PLANE), write_geotiff(tmp_path / "1", PLANE)
    assert open_volume([plain, here]).shape == (2, *PLANE.shape)
    with pytest.raises(UnreadableFileError, match=ELSEWHERE):
        open_volume([plain, here, write_geotiff(tmp_path / "2", PLANE, TURNED)])


def test_formats_compare_with_one_another(tmp_path):
    data, labels = write_cf(tmp_path / "a", PLANE), write_geotiff(tmp_path / "b", PLANE % 3)
    assert reduce_to_json(data, "--stat sum --by", labels)["sum"] == sums_by(PLANE, PLANE % 3)
    write_geotiff(labels, PLANE % 3, moved(NORTH_UP, 0, 6) * [1, -1, 1])
    assert "along north: 4999890, for 4999990 m" in refusal(data, "--by", labels)


def test_weights_of_another_group_must_lie_on_the_same_grid(tmp_path):
    path = write_cf(tmp_path / "a", PLANE)
    area = xarray.load_dataset(path).v.sortby("north").rename("area")
    area.to_netcdf(path, mode="a", group="other")
    assert "other coordinates along north" in refusal(path, "--var v --weights other/area")


SLICES = {
    "nifti": lambda path, z, x: write_nifti(path, PLANE + z, moved(OBLIQUE, x, 0, z)),
    "tilted nifti": lambda path, z, x: write_nifti(
        path, PLANE[..., None] + z, moved(np.eye(4) + np.diag([0, 0.5, 0], 1), x, 0, z)
    ),
    "ome-zarr": lambda path, z, x: write_ome(path, PLANE[None] + z, start=(2 * z, 0, x)),
    "mrc": lambda path, z, x: write_mrc(path, PLANE + z, origin=(3 + x, 0, 1.5 * z)),
}


@pytest.mark.parametrize("kind", SLICES)
def test_slices_may_lie_apart_only_across_their_plane(tmp_path, kind):
    paths = [SLICES[kind](tmp_path / str(z), z, 0) for z in range(3)]
    assert_array_equal(open_volume(paths).squeeze(), [PLANE + z for z in range(3)])
    with pytest.raises(UnreadableFileError, match="other coordinates"):
        open_volume([*paths, SLICES[kind](tmp_path / "aside", 3, 1)])


def test_one_slice_of_labels_serves_a_whole_volume(tmp_path):
    data, plane = write_nifti(tmp_path / "a", CUBE), CUBE[..., :1] % 3
    labels = write_nifti(tmp_path / "b", plane, moved(OBLIQUE, 0, 0, 5))
    expected = sums_by(CUBE, np.broadcast_to(plane, CUBE.shape))
    assert reduce_to_json(data, "--stat sum --by", labels)["sum"] == expected
    write_nifti(labels, plane, moved(OBLIQUE, 1, 0, 5))
    assert "other coordinates" in refusal(data, "--by", labels)


def test_a_folder_of_rasters_must_cover_one_place(tmp_path):
    for number, plane in enumerate(CUBE):
        write_geotiff(tmp_path / f"{number}.tif", plane)
    assert_array_equal(open_volume(tmp_path), CUBE)
    write_geotiff(tmp_path / "2.tif", PLANE, moved(NORTH_UP, 8, 0))
    with pytest.raises(UnreadableFileError, match=r"2.tif has other coordinates along x"):
        open_volume(tmp_path).compute()


def test_rounded_coordinates_join_and_weigh(tmp_path):
    lat = 40 + np.arange(6) / 12
    for day, written in enumerate([lat, lat.round(3), lat.astype("f4")]):
        field = xarray.DataArray(CUBE[day, None], {"time": [day], "lat": written, "x": range(8)})
        field.to_netcdf(tmp_path / f"{day}.nc")
    found = reduce_to_json(tmp_path / "*.nc", "--stat sum --weights cos(lat)")["sum"]
    assert found == pytest.approx((CUBE[:3] * np.cos(np.radians(lat))[:, None]).sum())


def read_map(path):
    """The pixels, the matrix from a column and a row to x and y, and the GeoTIFF's keys."""
    with tifffile.TiffFile(path) as file:
        keys, values = file.geotiff_metadata, file.asarray()
    if "ModelTransformation" in keys:
        matrix = np.array(keys["ModelTransformation"])[:2, [0, 1, 3]]
    else:
        (dx, dy, _), (column, row, _, x, y, _) = keys["ModelPixelScale"], keys["ModelTiepoint"]
        matrix = moved(np.array([[dx, 0, x], [0, -dy, y]]), -column, -row)
    return values, moved(matrix, -0.5, -0.5) if keys["GTRasterTypeGeoKey"] == 2 else matrix, keys


# The flags, the result, and the matrix from its columns and rows to those of the input.
RESULTS = {
    "bands": ("--axis 0", CUBE.max(0), np.eye(3)),
    "cut": ("--select y=2:,x=3: --axis 0", CUBE.max(0)[2:, 3:], moved(np.eye(3), 3, 2)),
    "backwards": (
        "--select y=::-2 --axis 0",
        CUBE.max(0)[::-2],
        [[1, 0, 0], [0, -2, 6.5], [0, 0, 1]],
    ),
    "coarse": (
        "--select x=1: --coarsen y=2,x=3 --boundary trim",
        CUBE[..., 1:7].reshape(4, 3, 2, 2, 3).max((2, 4)),
        [[3, 0, 1], [0, 2, 0], [0, 0, 1]],
    ),
}


@pytest.mark.parametrize("options", [{}, {"is_point": True}, {"matrix": TURNED}], ids=str)
@pytest.mark.parametrize("kind", RESULTS)
def test_a_result_keeps_its_place_on_the_map(tmp_path, kind, options):
    flags, expected, to_input = RESULTS[kind]
    path, out = write_geotiff(tmp_path / "in.tif", CUBE, **options), tmp_path / "out.tif"
    reduce(path, f"{flags} --stat max -o", out)
    values, matrix, keys = read_map(out)
    assert_array_equal(values, expected, strict=True)
    assert_allclose(matrix, options.get("matrix", NORTH_UP) @ to_input, 0, 1e-6)
    assert keys["ProjectedCSTypeGeoKey"] == 25832


@pytest.mark.parametrize("names", ["in", "in/*.tif"])
def test_statistics_of_a_stack_are_exact_bands_on_the_map(tmp_path, names):
    (tmp_path / "in").mkdir()
    large = CUBE.astype("i4") + 2**30
    for number, plane in enumerate(large):
        write_geotiff(tmp_path / f"in/{number}.tif", plane)
    reduce(tmp_path / names, "--axis z --stat sum,min -o", out := tmp_path / "out.tif")
    values, matrix, _ = read_map(out)
    assert_array_equal(values, [large.sum(0), large.min(0)], strict=True)
    assert_array_equal(matrix, NORTH_UP)
    with tifffile.TiffFile(out) as file:
        assert (len(file.pages), file.pages[0].samplesperpixel) == (1, 2)
    reduce(tmp_path / names, "--axis z --stat min -o", out := tmp_path / "out.nc")
    found = xarray.load_dataset(out)
    assert_array_equal(found.x, 300_010 + 20 * np.arange(8))
    assert_array_equal(found.y, 4_999_990 - 20 * np.arange(6))


def test_control_points_are_compared_and_move_with_a_result(tmp_path):
    def write(name, east):
        points = [0, 0, 0, 10, 50, 0, 8, 0, 0, east, 50, 0, 0, 6, 0, 10, 49, 0]
        return write_tiff(tmp_path / name, PLANE, extratags=[(33922, "d", 18, points)])

    path = write("a", 11)
    assert "another map grid" in refusal(path, "--by", write("b", 12))
    reduce(path, "--select x=2: --coarsen y=2,x=2 -o", out := tmp_path / "out.tif")
    with tifffile.TiffFile(out) as file:
        points = np.reshape(file.pages[0].tags.valueof(33922), (3, 6))
    assert_array_equal(points[:, [0, 1, 3, 4]], [[-1, 0, 10, 50], [3, 0, 11, 50], [-1, 3, 10, 49]])


@pytest.mark.parametrize("name", ["plain.tfw", "plain.tifw", "plain.wld"])
def test_a_world_file_places_a_plain_tiff(tmp_path, name):
    values, turned = np.ones((6, 8), "u1"), np.array([[20, 3, 3e5], [-4, -20, 5e6]])
    paths = [write_geotiff(tmp_path / "map.tif", values, turned), tmp_path / "plain.tif"]
    tifffile.imwrite(paths[1], values)
    np.savetxt(tmp_path / name, moved(turned, 0.5, 0.5).T.ravel())
    assert open_volume(paths).shape == (2, 6, 8)
    np.savetxt(tmp_path / name, turned.T.ravel())
    with pytest.raises(UnreadableFileError, match="other coordinates along x"):
        open_volume(paths)


@pytest.mark.parametrize(
    "wkt",
    [
        'PROJCS["UTM",GEOGCS["ETRS89",AUTHORITY["EPSG","4258"]],AUTHORITY["EPSG","25832"]]',
        'PROJCRS["UTM",BASEGEOGCRS["ETRS89",ID["EPSG",4258]],ID["EPSG",25832]]',
    ],
)
def test_a_grid_mappings_code_compares_with_a_geotiffs(tmp_path, wkt):
    values, labels = np.ones((6, 8), "u1"), tmp_path / "labels.nc"
    mapped = (("y", "x"), values, {"grid_mapping": "crs"})
    xarray.Dataset({"v": mapped, "crs": ((), 0, {"crs_wkt": wkt})}).to_netcdf(labels)
    path = write_geotiff(tmp_path / "map.tif", values)
    assert reduce_to_json(path, "--stat count --by", labels)["count"] == [48]
    assert "25832, for 25833" in refusal(write_geotiff(path, values, epsg=25833), "--by", labels)


def test_a_resolution_for_printing_is_no_place(tmp_path):
    image, drawn = tmp_path / "image.tif", tmp_path / "drawn.tif"
    values = np.ones((6, 8), "u1")
    tifffile.imwrite(image, values, imagej=True, resolution=(2, 2), metadata={"unit": "um"})
    tifffile.imwrite(drawn, values, resolution=(300, 300), resolutionunit="inch")
    assert reduce_to_json(image, "--stat count --by", drawn)["count"] == [48]
