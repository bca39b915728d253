"""`mgreduce reduce -o`: each format as its own library reads it, and what is never damaged."""

import csv
import errno
import io
import json
import os
import resource
import shutil
import signal
import tracemalloc
from pathlib import Path

import dask
import numpy as np
import pytest
from command_line import reduce, reduce_to_json, refusal, run
from hypothesis import given
from hypothesis import strategies as st
from sample_files import (
    volume,
    write_hdf5,
    write_netcdf,
    write_npy,
    write_tiff,
    write_tiff_folder,
    write_zarr,
)

from mgreduce._execute.sinks import Parcels
from mgreduce._files.formats.zarr.reader import ZarrSource
from mgreduce._files.writers import flat
from mgreduce._files.writers.text import date_texts

xarray = pytest.importorskip("xarray")
tifffile = pytest.importorskip("tifffile")
Image = pytest.importorskip("PIL.Image")

DATA = volume()
SUFFIXES = [".npy", ".npz", ".zarr", ".nc", ".tif", ".csv", ".json", ".png"]


@pytest.fixture
def source(tmp_path):
    return write_zarr(tmp_path / "in.zarr", DATA, chunks=(3, 8, 16))


@pytest.fixture
def reads(monkeypatch):
    """The size of each read of a Zarr input."""
    sizes, read = [], ZarrSource.read_into

    def counted(self, slices, out):
        sizes.append(out.size)
        read(self, slices, out)

    monkeypatch.setattr(ZarrSource, "read_into", counted)
    return sizes


def read_back(path, names, shape):
    match path.suffix:
        case ".npy":
            return [np.load(path)]
        case ".npz":
            with np.load(path) as archive:
                return [archive[name] for name in names]
        case ".zarr" | ".nc":
            dataset = xarray.load_dataset(path, engine="zarr" if path.is_dir() else "netcdf4")
            return [dataset[name].values for name in names]
        case ".tif":
            return list(tifffile.imread(path).reshape(-1, *shape))
        case ".json":
            return [json.loads(path.read_text())[name] for name in names]
    table = np.genfromtxt(path, delimiter=",", names=True, deletechars="")
    return [table[name].reshape(shape) for name in names]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("suffix", SUFFIXES[:-1])
@pytest.mark.parametrize("axis", [0, 2])
def test_chunk_by_chunk_from_one_read(source, reads, suffix, axis):
    names = ["sum"] if suffix == ".npy" else ["sum", "max", "argmin"]
    out = source.with_name(f"out{suffix}")
    flags = " ".join(f"--stat {name}" for name in names)
    printed = reduce_to_json(source, f"{flags} --axis {axis}", "-o", out, chunk_size="800B")
    expected = [getattr(DATA, name)(axis) for name in names]
    np.testing.assert_array_equal(read_back(out, names, expected[0].shape), expected)
    np.testing.assert_array_equal(list(printed.values()), expected)
    assert len(reads) > 10
    assert sum(reads) == DATA.size
    assert set(source.parent.iterdir()) == {source, out}


@pytest.mark.parametrize("suffix", SUFFIXES[:-1])
@pytest.mark.parametrize("axis", [0, 2])
def test_percentiles_beside_other_statistics(source, reads, suffix, axis):
    expected = {"nanp99.9": np.percentile(DATA, 99.9, axis)}
    if suffix != ".npy":
        expected |= {"mean": DATA.mean(axis), "median": np.median(DATA, axis)}
    out, flags = source.with_name(f"out{suffix}"), " ".join(f"--stat {name}" for name in expected)
    reduce(source, f"{flags} --axis {axis} -o", out, chunk_size="800B")
    found = read_back(out, list(expected), expected["nanp99.9"].shape)
    np.testing.assert_allclose(found, list(expected.values()), rtol=1e-6)
    assert sum(reads) == DATA.size * min(len(expected), 2)


@pytest.mark.parametrize("suffix", [".npz", ".zarr", ".nc"])
@pytest.mark.parametrize("shape", [(3,), (3, 0), (3, 2)])
def test_dtypes_and_odd_shapes(tmp_path, suffix, shape):
    data, out = volume(shape, "f2"), tmp_path / f"out{suffix}"
    path = write_npy(tmp_path / "in", data)
    assert reduce(path, "--stat max --stat any --stat argmax --axis 0 -o", out) == ""
    for name in ("max", "any", "argmax"):
        [found], expected = read_back(out, [name], shape[1:]), getattr(data, name)(0)
        np.testing.assert_array_equal(found, expected)
        assert (found.shape, found.dtype.kind) == (expected.shape, expected.dtype.kind)


@pytest.mark.parametrize("suffix", SUFFIXES[:-1])
def test_range_of_signed_integers_does_not_wrap(tmp_path, suffix):
    path = write_npy(tmp_path / "in", np.int16([[-10000, 1], [30000, 3]]))
    reduce(path, "--stat ptp --axis 0 -o", out := tmp_path / f"out{suffix}")
    np.testing.assert_array_equal(read_back(out, ["ptp"], (2,)), [[40000, 2]])


@pytest.mark.parametrize(("suffix", "engine"), [(".nc", "netcdf4"), (".zarr", "zarr")])
def test_labels_are_kept(tmp_path, suffix, engine):
    path, out = tmp_path / "in.nc", tmp_path / f"out{suffix}"
    write_netcdf(path, DATA, format="NETCDF3_64BIT_DATA", attributes={"units": "K"})
    with pytest.importorskip("netCDF4").Dataset(path, "a") as dataset:
        dataset["z"].setncatts({"units": "days since 2000-01-01", "calendar": "standard"})
    reduce(path, "--stat mean --stat count --stat p2.5 --axis y -o", out, chunk_size="2kB")
    found = xarray.load_dataset(out, engine=engine)
    xarray.testing.assert_allclose(found["mean"], xarray.load_dataset(path).field.mean("y"))
    assert (found["mean"].units, found.x.units) == ("K", "m")
    assert found["count"].attrs == {"long_name": "count of field"}
    assert found["p2.5"].units == "K"
    assert reduce_to_json(out, "--var count --stat sum") == {"sum": DATA.size}


@pytest.mark.parametrize(("dtype", "value"), [("u1", 255), ("u2", 65535), ("i2", -32767)])
def test_netcdf_does_not_mask_saturated_pixels(tmp_path, dtype, value):
    path, out = write_npy(tmp_path / "in", np.full((2, 1), value, dtype)), tmp_path / "out.nc"
    reduce(path, "--stat max --axis 0 -o", out)
    with pytest.importorskip("netCDF4").Dataset(out) as dataset:
        assert dataset["max"][:].tolist() == [value]


def test_dates_keep_their_calendar(tmp_path):
    dates, out = {"units": "days since 2000-01-01", "calendar": "360_day"}, tmp_path / "out.nc"
    reduce(write_hdf5(tmp_path / "in", DATA, attributes=dates), "--stat max --stat std -o", out)
    found = xarray.load_dataset(out, decode_times=False)
    assert dates.items() <= found["max"].attrs.items()
    assert dates.keys().isdisjoint(found["std"].attrs)


def test_a_private_output_stays_private(tmp_path):
    out = tmp_path / "out.npz"
    out.touch(0o600)
    reduce(write_npy(tmp_path / "in", DATA), "--force -o", out)
    assert out.stat().st_mode & 0o777 == 0o600


def test_awkward_axis_names(tmp_path):
    labels = ["reduced", "../a", "max", "=1+1", "a;@b", "=1+1"]
    path = write_hdf5(tmp_path / "in.h5", volume((2,) * 6), "v")
    with pytest.importorskip("h5py").File(path, "a") as file:
        for axis, label in zip(file["v"].dims, labels, strict=True):
            axis.label = label
    for suffix in (".nc", ".zarr", ".csv"):
        reduce(path, "--stat max --axis 0 -o", tmp_path / f"out{suffix}")
    for dataset in (
        xarray.load_dataset(tmp_path / "out.nc"),
        xarray.open_zarr(tmp_path / "out.zarr"),
    ):
        assert dataset["max"].dims == ("_._a", "max_", "_1+1", "a;@b", "_1+1_")
    header = next(csv.reader((tmp_path / "out.csv").read_text().splitlines()))
    assert header == ["../a", "max", "'=1+1", "a;'@b", "'=1+1", "max"]


def test_csv_text(tmp_path):
    out = tmp_path / "out.CSV"
    path = write_npy(tmp_path / "in", np.array([[0.1 + 2j, complex(np.nan, -np.inf)]], "c8"))
    reduce(path, "--stat sum --axis 0 -o", out)
    assert out.read_text() == "axis_1,sum.real,sum.imag\n0,0.1,2.0\n1,NaN,-Infinity\n"
    reduce(write_npy(path, DATA), "--stat min --stat count --force -o", out)
    assert out.read_text() == f"min,count\n0,{DATA.size}\n"


@pytest.mark.parametrize(
    ("axes", "flags", "stored", "order"),
    [
        ("ZX", "", "YX", (0,)),
        ("ZCYX", "", "CYX", (0, 1, 2)),
        ("ZYXS", "", "CYX", (2, 0, 1)),
        ("ZCTYX", "", "TCYX", (1, 0, 2, 3)),
        ("QQQYX", "--stat min", "TZCYX", None),
    ],
)
def test_tiff_is_an_imagej_hyperstack(tmp_path, axes, flags, stored, order):
    data, out = volume((2, 5, 4, 3, 6)[: len(axes)], "u2"), tmp_path / "out.tif"
    options = {"photometric": "rgb"} if "S" in axes else {}
    path = write_tiff(tmp_path / "in.tif", data, metadata={"axes": axes}, **options)
    reduce(path, f"--stat max {flags} --axis 0 -o", out)
    expected = np.stack([data.max(0), data.min(0)], 2) if flags else data.max(0).transpose(order)
    with tifffile.TiffFile(out) as tiff:
        assert (tiff.is_imagej, tiff.series[0].axes) == (True, stored)
        np.testing.assert_array_equal(tiff.asarray(), np.atleast_2d(expected), strict=True)
        assert tiff.imagej_metadata.get("Labels", [])[:2] == (["max", "min"] if flags else [])


def test_tiff_rounds_fractions_to_float32(source):
    out = source.with_name("out.tif")
    assert run("reduce", source, "--stat=mean", "--axis=0", "-o", out).err == ""
    np.testing.assert_array_equal(tifffile.imread(out), DATA.mean(0).astype("f4"), strict=True)


@pytest.mark.parametrize(
    "values",
    [
        np.int32([1, 2**24 + 1]),
        np.int64([1, 2**60 + 1]),
        np.uint64([1, 2**64 - 1]),
        np.float64([np.nan, 2**24 + 1]),
        np.float64([0.5, 1e300]),
        np.float64([0.5, 1e-300]),
    ],
)
def test_tiff_refuses_what_its_pixels_cannot_hold(tmp_path, values):
    path, out = write_npy(tmp_path / "in", values[None, None]), tmp_path / "out.tif"
    assert f"cannot hold the max {values[1]}" in refusal(path, "--stat max --axis 0 -o", out)
    assert list(tmp_path.iterdir()) == [path]
    reduce(path, "--select 2=:1 --stat max --axis 0 -o", out)
    np.testing.assert_array_equal(tifffile.imread(out), [values[:1]])


def test_png_image(tmp_path):
    out = tmp_path / "out.png"
    path = write_npy(tmp_path / "in", np.array([[[[-10, 0, 40], [np.nan, np.inf, -np.inf]]]]))
    reduce(path, "--stat max --axis 1 -o", out)
    with Image.open(out) as image:
        assert image.text["Comment"] == "max: black is -10.0, white is 40.0"
        grey, opacity = np.moveaxis(np.asarray(image), 2, 0).tolist()
    assert (grey, opacity) == ([[0, 51, 255], [0, 255, 0]], [[255] * 3, [0, 255, 255]])
    data = volume((1, 300, 400), "u1")
    reduce(write_npy(path, data), "--stat max --axis 0 --force -o", out)
    with Image.open(out) as image:
        np.testing.assert_allclose(np.asarray(image), data[0] / 119 * 255, atol=0.5)


@pytest.mark.parametrize("length", [30, 50_000])
def test_png_line_plot_shows_a_lone_peak(tmp_path, length):
    data, out = np.zeros((1, length)), tmp_path / "out.png"
    data[0, length // 4] = 1
    path = write_hdf5(tmp_path / "in", data, attributes={"units": r"$\broken{$"})
    reduce(path, "--stat max --axis 0 -o", out)
    with Image.open(out) as image:
        red, _, blue = np.moveaxis(np.asarray(image.convert("RGB"), int), 2, 0)
    rows, columns = np.nonzero(blue - red > 50)
    assert np.ptp(rows) > red.shape[0] / 2
    assert (columns[0] - columns.min()) / np.ptp(columns) == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("flags", "name", "complaint"),
    [
        ("--axis 0", "out.npy", "one statistic"),
        ("--axis 0", "out.png", "one statistic"),
        ("--stat max", "out.png", "has shape ()"),
        ("--stat max", "out.tif", "single number"),
        ("", "out.xlsx", ".npy, .npz, .zarr"),
        ("", "absent/out.csv", "there is no folder"),
        ("", "old.csv", "add --force"),
        ("--force", "photos.zarr", "only a Zarr folder"),
        ("--force", "in.zarr", "holds the input"),
        ("--force", "link.zarr", "holds the input"),
        ("--force", "in.zarr/c/out.csv", "inside the input"),
    ],
)
def test_refused_before_reading(source, reads, tmp_path, flags, name, complaint):
    (tmp_path / "old.csv").write_text("old")
    (tmp_path / "photos.zarr").mkdir()
    (tmp_path / "photos.zarr/cat.jpg").write_text("old")
    (tmp_path / "link.zarr").symlink_to(source)
    before = snapshot(tmp_path)
    assert complaint in refusal(source, flags, "-o", tmp_path / name)
    assert (reads, snapshot(tmp_path)) == ([], before)


def test_results_that_a_format_cannot_hold(tmp_path):
    path = write_npy(tmp_path / "in", volume((2,) * 7))
    assert "shape (2, 2, 2, 2, 2, 2)" in refusal(path, "--stat max --axis 0 -o", tmp_path / "a.png")
    assert "5 axes" in refusal(path, "--stat max --axis 0 -o", tmp_path / "a.tif")
    write_npy(path, volume(dtype="c8"))
    for name in ("a.nc", "a.png", "a.tif"):
        assert ".npz" in refusal(path, "--stat sum --axis 0 -o", tmp_path / name)


def test_a_folder_without_room_or_permission(source, reads, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert "100 B free" in refusal(source, "--axis 0 -o", tmp_path / "out.nc")
    (locked := tmp_path / "locked").mkdir(0o500)
    if not os.access(locked, os.W_OK):
        assert "out.nc cannot be written: Permission" in refusal(source, "-o", locked / "out.nc")
    assert reads == []


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("room", [0, 3000])
def test_a_failed_write_gives_the_systems_cause(tmp_path, suffix, room):
    path, out = write_npy(tmp_path / "in", volume((2, 100, 100))), tmp_path / f"out{suffix}"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        complaint = refusal(path, "--stat max --axis 0 -o", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert f"{out} cannot be written: {os.strerror(errno.EFBIG)}" in complaint
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["..\\in", "a\\b/out", "\udce9/\udce9", "%d#mode=zarr?[*]@1"])
def test_an_odd_name_means_only_itself(tmp_path, suffix, name):
    path, out = write_npy(tmp_path / f"in{suffix}", DATA), tmp_path / f"{name}{suffix}"
    out.parent.mkdir(exist_ok=True)
    before = snapshot(tmp_path)
    reduce(path, "--stat max --axis 0 -o", out)
    plain = out.rename(tmp_path / f"plain{suffix}")
    if suffix == ".png":
        with Image.open(plain) as image:
            assert image.size[::-1] == DATA.shape[1:]
    else:
        np.testing.assert_array_equal(read_back(plain, ["max"], DATA.shape[1:]), [DATA.max(0)])
    (shutil.rmtree if plain.is_dir() else os.remove)(plain)
    assert snapshot(tmp_path) == before


def test_no_input_is_replaced(tmp_path):
    h5py, zarr = pytest.importorskip("h5py"), pytest.importorskip("zarr")
    npy = write_npy(tmp_path / "in.npy", DATA)
    os.link(npy, tmp_path / "twin.npy")
    slices = write_tiff_folder(tmp_path / "slices", DATA)
    zarr.create_group(tmp_path / "group.zarr").create_array("a", data=DATA)
    write_hdf5(tmp_path / "data.nc", DATA, "a", chunks=True)
    with h5py.File(tmp_path / "master.h5", "w") as file:
        file["a"] = h5py.ExternalLink("data.nc", "a")
    before = snapshot(tmp_path)
    for path, out in [
        ("in.npy", "in.npy"),
        ("in.npy", "twin.npy"),
        ("slices", "slices/slice9.tif"),
        ("slices", "slices/new.tif"),
        ("group.zarr/a", "group.zarr"),
        ("master.h5", "data.nc"),
    ]:
        assert "the input" in refusal(
            tmp_path / path, "--stat max --axis 0 --force -o", tmp_path / out
        )
    assert snapshot(tmp_path) == before
    reduce(slices, "--stat max --axis 0 -o", slices / "beside.png")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_old_output_survives_until_the_new_is_whole(source, tmp_path, monkeypatch, suffix):
    out = tmp_path / f"out{suffix}"
    reduce(source, "--stat min --axis 0 -o", out)
    before, unpack = snapshot(tmp_path), Parcels.unpack
    again = ("reduce", source, "--stat=max", "--axis=0", "--force", "-o", out)
    for number in (signal.SIGINT, signal.SIGTERM):

        def stopped(*arguments, number=number):
            unpack(*arguments)
            signal.raise_signal(number)

        with monkeypatch.context() as patch:
            patch.setattr(Parcels, "unpack", stopped)
            assert run(*again, chunk_size="800B").status == 128 + number
        assert snapshot(tmp_path) == before
    assert run(*again).status == 0
    assert snapshot(tmp_path) != before
    assert set(tmp_path.iterdir()) == {source, out}


def test_a_damaged_chunk_leaves_nothing(source, tmp_path):
    (source / "c/1/2/2").write_bytes(b"damaged")
    flags = "--axis 0 --json -o"
    assert str(source) in refusal(source, flags, tmp_path / "out.zarr", chunk_size="800B")
    assert list(tmp_path.iterdir()) == [source]


def test_a_failed_swap_restores_the_old_folder(source, tmp_path, monkeypatch):
    reduce(source, "--stat min -o", tmp_path / "out.zarr")
    before, rename = snapshot(tmp_path), Path.rename

    def failing_for_the_draft(path, target):
        if path.parent.name.startswith(".mgreduce-partial"):
            raise OSError(5, "Input/output error")
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", failing_for_the_draft)
    assert "Input/output" in refusal(source, "--stat max --force -o", tmp_path / "out.zarr")
    assert snapshot(tmp_path) == before


def test_a_file_that_appears_meanwhile_is_kept(source, tmp_path, monkeypatch):
    out = tmp_path / "out.csv"
    monkeypatch.setattr(Parcels, "unpack", lambda *arguments: out.write_text("theirs"))
    assert "add --force" in refusal(source, "-o", out)
    assert out.read_text() == "theirs"


@pytest.mark.usefixtures("one_thread")
def test_memory_stays_far_below_the_result(tmp_path):
    path, size = tmp_path / "in.bin", 2**26
    with path.open("wb") as file:
        file.truncate(size)
    flags = f"--shape {size // 8},1 --dtype f8 --stat max --axis 1 -o"
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=2):
            reduce(path, flags, tmp_path / "out.npz", chunk_size="1MiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 3


@given(st.data(), st.lists(st.integers(1, 6), max_size=4), st.sampled_from([0, 40, 2**22]))
def test_boxes_land_in_place(data, shape, window_bytes):
    array = flat.FlatArray(io.BytesIO(), 3, tuple(shape), np.dtype("i4"))
    expected = np.zeros(shape, "i4")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flat, "WINDOW_BYTES", window_bytes)
        for number in range(3):
            box = tuple(slice(*sorted(data.draw(st.integers(0, n)) for _ in "ab")) for n in shape)
            expected[box] = (number * 9999 + np.arange(expected.size)).reshape(shape)[box]
            array.put(box, expected[(*box, ...)])
    np.testing.assert_array_equal(array.read(0, expected.size), expected.ravel())


@pytest.mark.parametrize(
    ("units", "date"),
    [
        ("hours since 2001-01-01 12", "2001-01-01T13:00:00"),
        ("hours since 2001-01-01  12:30:00", "2001-01-01T13:30:00"),
        ("hours since 2001-01-01T12:00:00.5Z", "2001-01-01T13:00:00.500000"),
        ("hours since 2001-01-01 12:00 -06:00", "2001-01-01T19:00:00"),
        ("hours since 01-01-2001", None),
    ],
)
def test_an_epoch_keeps_its_time_of_day(units, date):
    assert date_texts(np.array([1]), {"units": units}) == (date and [date])
