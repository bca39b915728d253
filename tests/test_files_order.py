"""The order of several files, and the dates of their values."""

import locale

import numpy as np
import pytest
from command_line import reduce_to_json, refusal
from numpy.testing import assert_array_equal
from sample_files import WRITERS, volume, write_nifti, write_npy, write_tiff

from mgreduce import open_volume
from mgreduce._files import UnreadableFileError, open_labelled

xarray = pytest.importorskip("xarray")

DAYS = {"units": "days since 2001-01-01"}
# Each is in its right order.
NAMES = [
    "z_-10 z_-5 z_0 z_5 z_10",
    "-2.5 -2.25 -1 0.125 0.5 3",
    "t=-3 t=-2 t=-1",
    "z-10 z-5 z0 z5",
    "tilt-6.0 tilt-3.0 tilt+3.0 tilt+12.0",
    "z_-0.50 z_-0.25 z_0.25 z_0.50 z_10.00",
    "frame-1 frame-2 frame-10",
    "2020-01-09 2020-01-10 2020-02-01 2021-01-01",
    "a_2020-9-30 a_2020-10-1 a_2020-10-2",
    "2020.9.30 2020.10.1 2020.10.12",
    "run1.2 run1.9 run1.10 run1.11 run2.1",
    "t1_z-2 t1_z-1 t2_z-1 t2_z3 t10_z-1",
    "img1 IMG2 img10 other",
]


def write_numbered(folder, names):
    return [write_npy(folder / name, np.array([number])) for number, name in enumerate(names)]


@pytest.mark.parametrize("names", NAMES)
def test_numbers_in_names_compare_by_value(tmp_path, names):
    for number, name in enumerate(names.split()):
        write_tiff(tmp_path / f"{name}.tif", np.full((2, 2), number, "u1"))
    for path in (tmp_path, tmp_path / "*.tif"):
        assert_array_equal(open_volume(path)[:, 0, 0], range(len(names.split())))


def test_a_list_keeps_its_order_and_each_pattern_in_it_is_sorted(tmp_path):
    paths = write_numbered(tmp_path, ["before", "after", "x2", "x10"])
    assert_array_equal(open_volume(paths[:2])[:, 0], [0, 1])
    assert_array_equal(open_volume([paths[0], tmp_path / "x*", paths[1]])[:, 0], [0, 2, 3, 1])
    assert_array_equal(open_volume(set(paths))[:, 0], [1, 0, 2, 3])


def order_in_the_command(names):
    return reduce_to_json(names[0], "", *names[1:], "--axis=1", "--stat=max")["max"]


def test_names_that_a_shell_sorted_count_as_a_pattern(tmp_path):
    one, two, ten = write_numbered(tmp_path, ["t1", "t2", "t10"])
    assert order_in_the_command([one, ten, two]) == [0, 1, 2]
    assert order_in_the_command([ten, one, two]) == [2, 0, 1]


def test_names_that_the_locale_sorted_count_as_a_pattern(tmp_path, monkeypatch):
    one, two, ten = write_numbered(tmp_path, ["t1", "T2", "t10"])
    assert order_in_the_command([one, ten, two]) == [0, 2, 1]
    # Few machines that run tests have a language's locale, so this collates as English does.
    monkeypatch.setenv("LC_ALL", "C")
    monkeypatch.setattr(locale, "strxfrm", str.casefold)
    assert order_in_the_command([one, ten, two]) == [0, 1, 2]


def test_a_pattern_with_one_match_keeps_its_axis(tmp_path):
    path = write_npy(tmp_path / "a.npy", data := volume())
    assert_array_equal(open_volume(tmp_path / "*.npy"), data[None], strict=True)
    assert_array_equal(open_volume(path), data, strict=True)
    assert reduce_to_json(tmp_path / "*.npy", "--axis 0 --stat max")["max"] == data.tolist()


def write_field(path, value, **coordinates):
    """It has a time axis only if its time is a list."""
    dims = ("time", "x") if np.ndim(coordinates.get("time", ((), 0))[1]) else ("x",)
    xarray.Dataset({"v": (dims, np.full((1, 2)[-len(dims) :], value))}, coordinates).to_netcdf(path)
    return path


def test_a_scalar_time_orders_a_pattern_and_gives_its_dates(tmp_path):
    stamps = {"jan": (9, "2001-01-01"), "feb": (3, "2001-02-01"), "dec": (0, "2001-12-05")}
    paths = [
        write_field(
            tmp_path / name,
            number,
            time=((), day, {"units": f"days since {epoch}"}),
            forecast_start=((), -number, DAYS),
            height=2.0,
        )
        for number, (name, (day, epoch)) in enumerate(stamps.items())
    ]
    assert_array_equal(open_volume(tmp_path / "*")[:, 0], [0, 1, 2])
    assert reduce_to_json(tmp_path / "*", "--by time.month --stat max") == {
        "labels": [1, 2, 12],
        "max": [0, 1, 2],
    }
    listed = open_labelled(paths[::-1])
    assert_array_equal(listed.array[:, 0], [2, 1, 0])
    assert_array_equal(listed.coordinates[0].values, [0, 34 - 338, 9 - 338])
    assert open_labelled(tmp_path / "j*").axes == ("time", "x")


def test_scalar_levels_order_a_stack_of_one_time(tmp_path):
    for name, level in {"low": 2, "middle": 80, "high": 500}.items():
        write_field(tmp_path / name, level, time=((), 0, DAYS), height=((), level, {"units": "m"}))
    found = open_labelled(tmp_path / "*")
    assert found.axes == ("height", "x")
    assert_array_equal(found.array[:, 0], [2, 80, 500])
    assert_array_equal(found.coordinates[0].values, [2, 80, 500])


@pytest.mark.parametrize("has_axis", [False, True])
def test_a_series_in_time_stays_on_one_level(tmp_path, has_axis):
    for day, level in enumerate([850.0, 850 + 1e-9, 500.0]):
        time = ("time", [day], DAYS) if has_axis else ((), day, DAYS)
        write_field(tmp_path / str(day), day, time=time, p=((), level, {"units": "hPa"}), run=day)
    assert_array_equal(open_volume(tmp_path / "[01]")[:, 0], [0, 1])
    with pytest.raises(UnreadableFileError, match="along p: 500 hPa, for 850 hPa"):
        open_volume(tmp_path / "*")


@pytest.mark.parametrize("is_listed", [False, True])
def test_dates_order_records_whose_counter_restarts(tmp_path, is_listed):
    def write(name, days):
        arrays = {"v": ("n", days), "stamp": ("n", days, DAYS), "n": [1, 2]}
        dataset = xarray.Dataset(arrays).set_coords(["stamp"] * is_listed)
        dataset.to_netcdf(tmp_path / name, unlimited_dims="n")

    write("a", [7, 8])
    write("b", [3, 4])
    assert_array_equal(open_volume(tmp_path / "*", var="v"), [3, 4, 7, 8])
    write("b", [3, 7])
    with pytest.raises(UnreadableFileError, match="overlaps"):
        open_volume(tmp_path / "*", var="v")


@pytest.mark.parametrize("counter", [{}, {"n": [1, 2]}], ids=str)
def test_a_scalar_time_orders_records_that_have_no_dates(tmp_path, counter):
    for name, day in {"a": 7, "b": 3}.items():
        dataset = xarray.Dataset({"v": ("n", [day, day + 1])}, {"time": ((), day, DAYS)} | counter)
        dataset.to_netcdf(tmp_path / name, unlimited_dims="n")
    assert_array_equal(open_volume(tmp_path / "*"), [3, 4, 7, 8])


@pytest.mark.parametrize("kind", ["npy", "zarr3", "tiff-ome", "mrc"])
def test_a_recording_in_files_of_unequal_length(tmp_path, kind):
    movie = volume((12, 6, 7))
    for name, part in zip(["m1", "m2", "m10"], np.split(movie, [5, 10]), strict=True):
        WRITERS[kind](tmp_path / name, part)
    assert_array_equal(open_volume(tmp_path / "m*"), movie)


@pytest.mark.parametrize("options", [{"imagej": True, "metadata": {"axes": "TYX"}}, {}], ids=str)
def test_a_recording_whose_last_tiff_holds_one_frame(tmp_path, options):
    movie = volume((11, 6, 7), "u2")
    write_tiff(tmp_path / "1.tif", movie[:5], **options)
    write_tiff(tmp_path / "2.tif", movie[5:10], **options)
    write_tiff(tmp_path / "3.tif", movie[10])
    for path in (tmp_path, tmp_path / "*.tif"):
        assert_array_equal(open_volume(path), movie)


def test_only_frames_may_differ_in_number(tmp_path):
    scan = volume((3, 4, 2, 7))
    runs = [write_nifti(tmp_path / "a", scan[..., :4]), write_nifti(tmp_path / "b", scan[..., 4:])]
    assert_array_equal(open_volume(runs), scan)
    planes = [write_tiff(tmp_path / f"{rows}.tif", volume((rows, 7))) for rows in (5, 6)]
    for paths in (planes, [runs[0], write_nifti(runs[1], scan[1:, ..., :4])]):
        with pytest.raises(UnreadableFileError, match="has shape"):
            open_volume(paths)


def test_depth_stacks_of_unequal_length_are_no_recording(tmp_path):
    options = {"imagej": True, "metadata": {"axes": "ZYX", "spacing": 0.4, "unit": "um"}}
    for name, depth in {"t1.tif": 6, "t2.tif": 6, "t3.tif": 2}.items():
        write_tiff(tmp_path / name, volume((depth, 5, 7)), **options)
    for path in (tmp_path, tmp_path / "*"):
        with pytest.raises(UnreadableFileError, match=r"but \(2, 5, 7\) in .*t3"):
            open_volume(path)


def test_a_scalar_time_needs_no_epoch(tmp_path):
    for name, seconds in {"end": 9.5, "middle": 4.0, "start": 0.0}.items():
        write_field(tmp_path / name, seconds, time=((), seconds, {"units": "s"}))
    assert_array_equal(open_volume(tmp_path / "*")[:, 0], [0, 4, 9.5])


@pytest.mark.parametrize(
    ("clock", "units", "counter", "unlimited"),
    [
        ("time", {"units": "s"}, {"n": [1, 2]}, ["n"]),
        ("stamp", DAYS, {}, ["n"]),
        ("stamp", DAYS, {"n": [1, 2]}, []),
    ],
)
def test_any_times_of_the_records_give_the_order(tmp_path, clock, units, counter, unlimited):
    for name, times in {"a": [7, 8], "b": [3, 4]}.items():
        dataset = xarray.Dataset({"v": ("n", times), clock: ("n", times, units)}, counter)
        dataset = dataset if unlimited else dataset.set_coords(clock)
        dataset.to_netcdf(tmp_path / name, unlimited_dims=unlimited)
    assert_array_equal(open_volume(tmp_path / "*", var="v").ravel(), [3, 4, 7, 8])


@pytest.mark.parametrize(("clock", "units"), [("seen", DAYS), ("time", {"units": "s"})])
def test_observations_that_overlap_in_time_join_by_name(tmp_path, clock, units):
    for name, days in {"a": [5, 8], "b": [3, 6]}.items():
        dataset = xarray.Dataset({"v": ("n", days), clock: ("n", days, units)})
        dataset.to_netcdf(tmp_path / name, unlimited_dims="n")
    assert_array_equal(open_volume(tmp_path / "*", var="v"), [5, 8, 3, 6])


def write_series(path, times, attributes, bounds=None, method="mean"):
    arrays = {
        "v": ("time", np.arange(len(times)), {"cell_methods": f"time: {method}"}),
        "time": ("time", times, attributes | ({"bounds": "ends"} if bounds is not None else {})),
    }
    if bounds is not None:
        arrays["ends"] = ("time", "two")[: np.ndim(bounds)], bounds
    xarray.Dataset(arrays).to_netcdf(path)
    return path


def date_parts(path, part):
    """The part of the date of each value, if they all differ in it."""
    found = reduce_to_json(path, f"--var v --stat max --by time.{part}")
    return [label for _, label in sorted(zip(found["max"], found["labels"], strict=True))]


@pytest.mark.parametrize(
    ("units", "calendar", "times", "months"),
    [
        ("months since 1960-01-01", "360", [0.5, 13.5, 35.5], [1, 2, 12]),
        ("months since 1960-01-01", "standard", [-1, 1, 2, 603], [12, 2, 3, 4]),
        ("Month since 1999-12-31", "noleap", [0, 1, 2, 4], [12, 1, 2, 4]),
        ("years since 1950-01-01", "standard", [50.0, 50.083, 50.167, 50.917], [1, 2, 3, 12]),
        ("years since 2001-01-01", "standard", [30.9 / 365, 59.1 / 365], [1, 3]),
        ("weeks since 2001-01-01", "standard", [4, 5, 9], [1, 2, 3]),
    ],
)
def test_times_in_weeks_months_and_years(tmp_path, units, calendar, times, months):
    path = write_series(tmp_path / "in", times, {"units": units, "calendar": calendar})
    assert date_parts(path, "month") == months


def test_months_from_different_epochs_join(tmp_path):
    write_series(tmp_path / "a", [0, 1], {"units": "months since 2001-03-01"})
    write_series(tmp_path / "b", [12, 13], {"units": "months since 2000-01-01"})
    write_series(tmp_path / "c", [120], DAYS)
    time = open_labelled(tmp_path / "*").coordinates[0]
    found = xarray.decode_cf(xarray.Dataset({"t": ("n", time.values, {"units": time.units})})).t
    assert_array_equal(found, np.arange("2001-01", "2001-06", dtype="M8[M]"))


# November 2000 to January 2001.
BOUNDS = np.array([[-61.0, -31], [-31, 0], [0, 31]])


@pytest.mark.parametrize("stamps", [BOUNDS[:, 0], BOUNDS[:, 1], BOUNDS.mean(1)], ids=str)
def test_a_mean_belongs_to_the_period_that_it_covers(tmp_path, stamps):
    path = write_series(tmp_path / "whole", stamps, DAYS, BOUNDS)
    assert date_parts(path, "month") == [11, 12, 1]
    for n in range(3):
        epoch = {"units": f"days since 2001-01-0{n + 1}"}
        write_series(tmp_path / f"part{-n}", stamps[n, None] - n, epoch, BOUNDS[n, None] - n)
    found = reduce_to_json(tmp_path / "part*", "--by time.year --stat count")
    assert found == {"labels": [2000, 2001], "count": [2, 1]}


def test_instants_and_dates_within_their_bounds_stay(tmp_path):
    path = write_series(tmp_path / "in", BOUNDS[:, 1], DAYS, BOUNDS, "point")
    assert date_parts(path, "month") == [12, 1, 2]
    write_series(path, BOUNDS[:, 0] + [1, 2, 3], DAYS, BOUNDS)
    assert date_parts(path, "day") == [2, 3, 4]
    write_series(path, BOUNDS[:, 1], DAYS, BOUNDS[:, 0])
    assert "bounds 'ends' are not two dates" in refusal(path, "--by time.month")
