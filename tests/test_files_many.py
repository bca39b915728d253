"""Several files as one array. xarray and NumPy say what it must hold."""

import pickle

import numpy as np
import pytest
from sample_files import WRITERS, volume, write_hdf5, write_npy, write_tiff, write_zarr

import mgreduce
from mgreduce import describe, open_volume
from mgreduce._core.unread import Grid
from mgreduce._files import UnreadableFileError, open_labelled

xarray = pytest.importorskip("xarray")
netCDF4 = pytest.importorskip("netCDF4")
cftime = pytest.importorskip("cftime")

DATA = volume()
LATITUDES = (-30.0, 0.1, 30.0)
AXES = ("time", "x")
DAYS = "days since 2000-01-01"


def write_times(path, times, units=DAYS, calendar=None, lat=LATITUDES, axis="time", **options):
    """`sst` along `axis`, packed with one value missing, and a constant `area`."""
    sst = {"units": "K", "scale_factor": 0.5, "_FillValue": -9} | options.pop("sst", {})
    stored = np.random.default_rng(len(path.name)).integers(0, 99, (len(times), len(lat), 4))
    stored[:1, 0, 0] = sst["_FillValue"]
    with netCDF4.Dataset(path, "w", format=options.get("format", "NETCDF3_CLASSIC")) as file:
        record = None if options.get("unlimited", True) else len(times)
        for name, length in {axis: record, "lat": len(lat), "lon": 4, "ends": 2}.items():
            file.createDimension(name, length)

        def add(name, dtype, axes, values, _FillValue=None, **attributes):
            variable = file.createVariable(name, dtype, axes, fill_value=_FillValue)
            variable.set_auto_maskandscale(False)
            variable.setncatts({key: own for key, own in attributes.items() if own is not None})
            variable[:] = values

        if units:
            name = options.get("coordinate", axis)
            add(name, "f8", (axis,), times, units=units, calendar=calendar, bounds="bounds")
            add("bounds", "f8", (axis, "ends"), np.add.outer(times, [0, 1]))
        add("lat", options.get("lat_dtype", "f8"), ("lat",), lat)
        add("area", "f4", ("lat",), options.get("area", np.cos(np.radians(lat))))
        add("sst", "i2", (axis, "lat", "lon"), stored, **sst)
    return path


def concatenated(paths, axis="time"):
    coder = xarray.coders.CFDatetimeCoder(use_cftime=True)
    files = [xarray.load_dataset(path, decode_times=coder) for path in paths]
    return xarray.concat(files, axis, "minimal", "minimal", compat="override", join="override")


def dates(values, labels):
    found = cftime.num2date(np.asarray(values), labels.units, labels.calendar or "standard")
    return [date.isoformat() for date in found.ravel()]


def source_of(names, var=None):
    return open_labelled(names, var=var).contents.select(var).source


@pytest.fixture
def years(tmp_path):
    """In the order of their times, which neither their names nor their stored numbers have."""
    return [
        write_times(tmp_path / "c.nc", [40_000, 40_001, 40_002], "days since 1890-01-01"),
        write_times(
            tmp_path / "aa.nc",
            [6, 30],
            "hours since 2000-01-01 12:00",
            "gregorian",
            sst={"scale_factor": np.float32(2), "add_offset": np.float32(7), "_FillValue": 99},
            format="NETCDF4",
            unlimited=False,
        ),
        write_times(tmp_path / "bbb.nc", [0, 1, 2, 3], "days since 2001-01-01", lat_dtype="f4"),
    ]


def test_files_join_in_the_order_of_their_dates(years, tmp_path):
    expected = concatenated(years)
    found = open_labelled(tmp_path / "*.nc", var="sst")
    np.testing.assert_array_equal(found.array, expected.sst)
    assert (found.axes, found.units, found.files) == (expected.sst.dims, "K", set(years))
    time, lat, _ = found.coordinates
    assert time.units == "hours since 2000-01-01 12:00"
    assert dates(time.values, time) == [date.isoformat() for date in expected.time.values]
    np.testing.assert_array_equal(lat.values, LATITUDES)
    bounds = found.sibling("bounds")
    assert dates(bounds.array, bounds) == [d.isoformat() for d in expected.bounds.values.ravel()]
    area = found.sibling("area")
    np.testing.assert_array_equal(area.array, expected.area)
    assert area.files == set(years)
    described = describe(years).variables["sst"]
    assert (described.shape, described.dtype) == (expected.sst.shape, expected.sst.dtype)


@pytest.mark.parametrize("chunks", ["auto", "100B", 2, (4, 3, 1)])
def test_reductions_of_joined_files(years, backend, chunks):
    expected = concatenated(years).sst.values
    sst = open_volume(years, var="sst", chunks=chunks)
    np.testing.assert_allclose(mgreduce.nanmean(sst, axis=0), np.nanmean(expected, axis=0))
    assert mgreduce.nanargmax(sst).compute() == np.nanargmax(expected)
    np.testing.assert_array_equal(
        mgreduce.nansum(sst[7:1:-2, 1:], axis=1), np.nansum(expected[7:1:-2, 1:], axis=1)
    )


def test_calendars(tmp_path):
    late = write_times(tmp_path / "a.nc", [0, 59], "days since 2004-01-01", "noleap")
    early = write_times(tmp_path / "b.nc", [365 * 4 - 1], DAYS, "365_day")
    time = open_labelled([late, early], var="sst").coordinates[0]
    assert [d[:10] for d in dates(time.values, time)] == ["2003-12-31", "2004-01-01", "2004-03-01"]
    # This date is the 14th in the standard calendar.
    julian = write_times(tmp_path / "c.nc", [0], DAYS, "julian")
    usual = write_times(tmp_path / "d.nc", [12], DAYS, "proleptic_gregorian")
    time = open_labelled([julian, usual], var="sst").coordinates[0]
    assert [date[:10] for date in dates(time.values, time)] == ["2000-01-13", "2000-01-14"]


EPOCHS = {
    "2000-01-02 12": 36,
    "2000-01-02  12:30:00": 36.5,
    "2000-1-2T12:00:00.0Z": 36,
    "2000-01-02 12:00:00 -6:00": 42,
    "2000-01-02 00:00:00 UTC": 24,
    "2000-02": 31 * 24,
}


@pytest.mark.parametrize("epoch", EPOCHS)
def test_spellings_of_an_epoch(tmp_path, epoch):
    write_times(tmp_path / "a.nc", [0], f"days since {epoch}")
    write_times(tmp_path / "b.nc", [0], "hours since 2000-01-01")
    np.testing.assert_array_equal(open_volume(tmp_path / "*", var="time"), [0, EPOCHS[epoch]])


def test_times_that_xarray_writes_in_nanoseconds(tmp_path):
    steps = np.arange(4) * 1_000_000_007
    whole = xarray.DataArray(DATA[:4, 0], {"time": np.datetime64("2020", "ns") + steps}, AXES, "v")
    whole[:2].to_netcdf(tmp_path / "b.nc")
    whole[2:].to_netcdf(tmp_path / "a.nc")
    found = open_labelled(tmp_path / "*")
    np.testing.assert_array_equal(found.array, whole)
    np.testing.assert_array_equal(found.coordinates[0].values, steps)


def test_rounding_hides_no_overlap(tmp_path):
    write_times(tmp_path / "a.nc", [0, 1 / 24], "days since 2000-01-02")
    write_times(tmp_path / "b.nc", [1 + 1 / 24, 2])
    with pytest.raises(UnreadableFileError, match="overlaps"):
        open_volume(tmp_path / "*", var="sst")
    write_times(tmp_path / "b.nc", [1 + 1 / 24 + 1e-9, 2])
    assert len(open_volume(tmp_path / "*", var="sst")) == 4


DATED = {
    "a variable called time": lambda values, days: {
        "v": (("obs", "x"), values),
        "time": ("obs", days, {"units": DAYS}),
        "obs": range(len(days)),
    },
    "an axis that the field lacks": lambda values, days: {
        "v": ("x", values[0]),
        "time": ("time", days, {"units": DAYS}),
    },
}


@pytest.mark.parametrize("kind", DATED)
def test_dates_beside_a_field_order_it(tmp_path, kind):
    for day, name in enumerate(["jan", "feb", "mar"]):
        xarray.Dataset(DATED[kind](DATA[day, :1], [day])).to_netcdf(tmp_path / name)
    np.testing.assert_array_equal(open_volume(tmp_path / "*", var="v"), DATA[:3, 0])
    np.testing.assert_array_equal(open_volume(tmp_path / "*", var="time"), range(3))


def test_the_first_file_does_not_decide_alone(tmp_path):
    options = {"units": None, "axis": "record"}
    paths = [
        write_times(tmp_path / "a.nc", [0], unlimited=False, **options),
        write_times(tmp_path / "bb.nc", [0], **options),
    ]
    np.testing.assert_array_equal(open_volume(paths, var="sst"), concatenated(paths, "record").sst)
    write_times(paths[0], [5], units=None)
    write_times(paths[1], [0])
    with pytest.raises(
        UnreadableFileError, match=r"'time', which is in .*bb.nc, but not in .*a.nc"
    ):
        open_volume(paths, var="sst")
    for path, grid in zip(paths, ({}, {"x": [2, 1]}), strict=True):
        xarray.Dataset({"v": (AXES, [[1, 2]])}, grid).to_netcdf(path)
    np.testing.assert_array_equal(open_volume(paths), [[1, 2], [1, 2]])


def test_a_link_does_not_count_a_file_twice(tmp_path):
    (tmp_path / "run").mkdir()
    write_npy(tmp_path / "run/1.npy", DATA)
    assert open_volume(tmp_path / "**/**/*.npy").shape == (1, *DATA.shape)
    (tmp_path / "latest").symlink_to("run")
    for name in ("2.npy", "3.npy"):
        (tmp_path / name).symlink_to("run/1.npy")
    np.testing.assert_array_equal(open_volume(tmp_path / "*.npy"), [DATA, DATA])
    for names in (["*/1.npy"], ["run/1.npy", "run/../run/1.npy"], ["2.npy", "run/1.npy"]):
        with pytest.raises(ValueError, match=r"1.npy is named twice, the second time as"):
            open_volume([tmp_path / name for name in names])


def test_times_in_one_unit_need_no_decoding(tmp_path):
    paths = [
        write_times(tmp_path / f"{-t}.nc", [t], "months since 2000-01", calendar)
        for t, calendar in {-2: None, -1: "Gregorian"}.items()
    ]
    np.testing.assert_array_equal(open_volume(paths, var="time"), [-2, -1])


RECORD_AXES = {
    "no coordinate": ({"units": None, "axis": "record"}, [[0, 0], [0], [0, 0]], [0, 1, 2]),
    "fixed time": ({"units": None, "unlimited": False}, [[0, 0], [0], [0, 0]], [0, 1, 2]),
    "rising": ({"units": "m", "axis": "depth"}, [[5, 6], [9], [1, 2]], [2, 0, 1]),
    "falling": ({"units": "m", "axis": "depth"}, [[6, 5], [9], [2, 1]], [1, 0, 2]),
    "no records": ({}, [[5, 6], [], [1, 2]], [2, 0]),
    "dates by reference": (
        {"axis": "step", "coordinate": "valid", "sst": {"coordinates": "valid"}},
        [[5, 6], [9], [1, 2]],
        [2, 0, 1],
    ),
}


@pytest.mark.parametrize("kind", RECORD_AXES)
def test_record_axes(tmp_path, kind):
    options, values, order = RECORD_AXES[kind]
    names = ["9.nc", "10.nc", "100.nc"]
    paths = [write_times(tmp_path / n, v, **options) for n, v in zip(names, values, strict=True)]
    expected = concatenated([paths[n] for n in order], options.get("axis", "time")).sst
    np.testing.assert_array_equal(open_volume(tmp_path / "*", var="sst"), expected)


def test_a_time_axis_need_not_be_first_and_zarr_joins_too(tmp_path):
    days = np.arange("2000-02-27", "2000-03-03", dtype="M8[D]").astype("M8[ns]")
    whole = xarray.DataArray(DATA.T, {"when": days}, ("x", "y", "when"), "v")
    for name, cut in {"b": slice(2), "a": slice(2, 5)}.items():
        whole[..., cut].to_zarr(tmp_path / f"{name}.zarr", zarr_format=2)
    found = open_labelled(tmp_path / "?.zarr", chunks=(20, 20, 3))
    np.testing.assert_array_equal(mgreduce.max(found.array, axis=0), DATA.T.max(axis=0))
    time = found.coordinates[2]
    np.testing.assert_array_equal(np.array(dates(time.values, time), days.dtype), days)


def test_a_resizable_hdf5_dataset_has_a_record_axis(tmp_path):
    for name, frames in {"1.h5": DATA[:3], "2.h5": DATA[3:]}.items():
        write_hdf5(tmp_path / name, frames, "frames", maxshape=(None, 20, 37))
        write_hdf5(tmp_path / name, frames[0], "dark")
    np.testing.assert_array_equal(open_volume(tmp_path / "*", var="frames"), DATA)
    np.testing.assert_array_equal(open_volume(tmp_path / "*", var="dark"), DATA[::3])


@pytest.mark.parametrize(
    "kind", ["npy", "zarr3-sharded", "hdf5-gzip", "netcdf4", "tiff-ome", "tiff-folder", "nifti1"]
)
def test_other_files_stack_in_natural_order(tmp_path, kind):
    expected = np.stack([DATA + number for number in range(3)])
    for name, array in zip(("s2", "s10", "S11"), expected, strict=True):
        WRITERS[kind](tmp_path / name, array)
    (tmp_path / ".hidden").touch()
    for chunks in ("auto", "2kB", (2, 3, 20, 30)):
        stack = open_volume(tmp_path / "*", chunks=chunks)
        np.testing.assert_array_equal(stack, expected)
        np.testing.assert_array_equal(mgreduce.sum(stack[1:], axis=2), expected[1:].sum(axis=2))
    alone, stacked = open_labelled(tmp_path / "s2"), open_labelled(tmp_path / "*")
    assert stacked.axes == (None, *alone.axes)
    assert [c is None for c in stacked.coordinates[1:]] == [c is None for c in alone.coordinates]


def test_stacks_of_planes_raw_files_and_mixed_dtypes(tmp_path):
    tags = {"resolution": (4, 4), "resolutionunit": "centimeter"}
    planes = [write_tiff(tmp_path / f"{z}.tif", plane, **tags) for z, plane in enumerate(DATA)]
    found = open_labelled(planes)
    assert (found.axes, found.spacings) == (("z", "y", "x"), (None, (0.25, "cm"), (0.25, "cm")))
    write_tiff(planes[2], DATA[2] / 4)
    found = open_labelled(planes)
    assert found.spacings == (None, (0.25, "cm"), (0.25, "cm"))
    np.testing.assert_array_equal(found.array, DATA / [[[1]], [[1]], [[4]], [[1]], [[1]]])
    for z, plane in enumerate(DATA):
        plane.astype(">i2").tofile(tmp_path / f"{z}.bin")
    raw = open_volume(tmp_path / "*.bin", shape=(20, 37), dtype=">i2")
    np.testing.assert_array_equal(mgreduce.max(raw, axis=1), DATA.max(axis=1))


def test_each_file_has_its_own_valid_range(tmp_path):
    paths = [write_times(tmp_path / "a.nc", [0]), write_times(tmp_path / "b.nc", [1])]
    expected = concatenated(paths).sst.values
    write_times(paths[1], [1], sst={"valid_max": np.int16(50)})
    np.testing.assert_array_equal(open_volume(paths, var="sst", valid_range=False), expected)
    expected[1][expected[1] > 25] = np.nan
    np.testing.assert_array_equal(open_volume(paths, var="sst"), expected)


MISMATCHES = {
    "shape": ({"lat": (0, 1)}, r"has shape \(2, 3, 4\) in .*a.nc, but \(2, 2, 4\) in .*b.nc"),
    "axes": ({"axis": "day"}, r"has axes \('time', .* in .*a.nc, but \('day', .* in .*b.nc"),
    "units": ({"sst": {"units": "degC"}}, r"has units 'K' in .*a.nc, but 'degC' in .*b.nc"),
    "grid": ({"lat": (-30, 4, 30)}, r"b.nc has other coordinates along lat: 4, for 0.1 in .*a.nc"),
    "overlap": ({"times": [1, 2]}, r"'time', which overlaps in .*a.nc and .*b.nc"),
    "overlap by date": (
        {"times": [36, 48], "units": "hours since 1999-12-31"},
        r"'time', which overlaps in .*a.nc and .*b.nc",
    ),
    "calendar": ({"calendar": "360_day"}, r"calendar standard in .*a.nc, but 360_day in .*b.nc"),
    "epoch": ({"units": "days since the flood"}, r"times in .*b.nc that are not understood"),
    "day first": ({"units": "days since 01-02-2001"}, r"b.nc that are not .* year-month-day"),
    "gap": ({"times": [5, np.nan]}, r"'time', which has missing values in .*b.nc"),
    "no time": ({"units": None}, r"'time'.* is in .*a.nc, but not in .*b.nc"),
}


@pytest.mark.parametrize("kind", MISMATCHES)
def test_a_mismatch_names_the_files(tmp_path, kind):
    options, message = MISMATCHES[kind]
    write_times(tmp_path / "a.nc", [0, 1])
    write_times(tmp_path / "b.nc", **{"times": [2, 3]} | options)
    with pytest.raises(UnreadableFileError, match=message):
        open_volume(tmp_path / "*.nc", var="sst")


def test_a_variable_that_does_not_join_leaves_the_others(tmp_path):
    paths = [write_times(tmp_path / "a.nc", [0]), write_times(tmp_path / "b.nc", [1], area=1)]
    with netCDF4.Dataset(paths[1], "a") as file:
        file.createVariable("ice", "f4", ("time",))
    np.testing.assert_array_equal(open_volume(paths, var="sst"), concatenated(paths).sst)
    with pytest.raises(UnreadableFileError, match=r"'area' has other values in .*b.nc than"):
        open_volume(paths, var="area")
    with pytest.warns(UserWarning, match=r"'ice' is in .*b.nc, but not in .*a.nc"):
        assert "ice" not in describe(paths).variables


def test_stacks_that_are_refused(tmp_path):
    one = write_npy(tmp_path / "1.npy", DATA)
    for other, message in [(DATA[:, 1:], "shape"), (DATA.view([("a", "i2")]), "dtype")]:
        with pytest.raises(UnreadableFileError, match=rf"has {message} .*1.npy, but .*2.npy"):
            describe([one, write_npy(tmp_path / "2.npy", other)])
    with pytest.raises(ValueError, match=r"1.npy is named twice"):
        open_volume([one, tmp_path / "*.npy"])
    with pytest.raises(ValueError, match="list of files is empty"):
        open_volume([])
    with pytest.raises(FileNotFoundError, match=r"\*.nc does not exist.* matches no file"):
        open_volume([one, tmp_path / "*.nc"])


def test_a_file_that_includes_another_is_not_joined_with_it(tmp_path):
    write_hdf5(tmp_path / "b.h5", DATA, "v")
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"] = h5py.ExternalLink("b.h5", "v")
    with pytest.raises(UnreadableFileError, match=r"a.h5 already includes .*b.h5"):
        open_volume(tmp_path / "*.h5")


def test_a_name_that_exists_is_no_pattern(tmp_path, monkeypatch):
    (folder := tmp_path / "run [1]").mkdir()
    monkeypatch.chdir(folder)
    names = ["a[1].npy", "a1.npy", "a*.npy", "a1.npy,b.npy", "b 100%.npy"]
    for number, name in enumerate(names):
        write_npy(folder / name, DATA + number)
    for number, name in enumerate(names):
        for spelling in (name, [folder / name], f"file://{name}", (folder / name).as_uri()):
            np.testing.assert_array_equal(open_volume(spelling), DATA + number)
    assert open_volume(folder / "a*").shape == (4, *DATA.shape)
    np.testing.assert_array_equal(open_volume(f"file://localhost{tmp_path}/**/b*"), [DATA + 4])


def test_a_changed_file_fails_an_older_array(tmp_path):
    paths = [write_npy(tmp_path / f"{number}.npy", DATA) for number in range(2)]
    before = open_volume(paths)
    write_npy(paths[1], DATA.astype("i4"))
    with pytest.raises(UnreadableFileError, match=r"1.npy has changed"):
        before.compute()


def test_chunks_follow_the_files_and_carry_only_their_own(tmp_path):
    lengths = {0: 5, 10: 1, 20: 1, 30: 1, 40: 4}
    paths = [write_times(tmp_path / f"{t}.nc", range(t, t + n)) for t, n in lengths.items()]
    assert open_volume(paths, var="sst", chunks="288B").chunks[0] == (3, 2, 3, 3, 1)
    source, box = source_of(paths, "sst"), (slice(5, 7), slice(0, 3), slice(0, 4))
    sent = pickle.dumps(source.narrowed(box))
    assert [path.name for path in paths[1:] if path.name.encode() in sent] == ["10.nc", "20.nc"]
    np.testing.assert_array_equal(pickle.loads(sent).read(box), concatenated(paths).sst[5:7])


def test_files_of_one_scale_stay_packed(years):
    source, across = source_of(years, "sst"), (slice(0, 3), slice(0, 4))
    stored = source.packed(box := (slice(6, 9), *across)).stored
    expected = xarray.load_dataset(years[2], mask_and_scale=False).sst[1:]
    np.testing.assert_array_equal(stored.read(box), expected, strict=True)
    assert source.packed((slice(2, 6), *across)) is None


def test_cells_restart_with_each_file(tmp_path):
    options = {"dimension_names": ("time", "y", "x")}
    source = source_of([write_zarr(tmp_path / name, DATA, **options) for name in "ab"])
    across = slice(0, 20), slice(0, 37)
    assert source.grid((slice(5, 10), *across)) == Grid((2, 8, 16), (1, 0, 0))
    assert source.grid((slice(0, 10), *across)) is None
