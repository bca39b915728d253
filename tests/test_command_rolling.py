"""`mgreduce reduce --rolling`, alone and before a reduction."""

import re
import tracemalloc

import dask
import numpy as np
import pytest
from command_line import reduce, reduce_to_json, refusal
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import write_npy
from test_command_jobs import DATA, OUTPUTS, SMALL, table, write_climate, written

from mgreduce._execute.sinks import Parcels

xarray = pytest.importorskip("xarray")


@pytest.fixture(scope="module")
def climate(tmp_path_factory):
    return write_climate(tmp_path_factory.mktemp("climate") / "in.nc")


@pytest.fixture
def known(climate):
    with xarray.set_options(use_bottleneck=False, use_numbagg=False):
        yield xarray.load_dataset(climate)


@pytest.mark.parametrize(("name", "engine"), OUTPUTS)
def test_windows_keep_the_axes_and_say_what_they_are(climate, known, tmp_path, name, engine):
    flags = "--var heat --rolling time=4 --center --min-count 2 --stat nanmean,nanvar --ddof 1"
    found = written(climate, flags, tmp_path / name, engine)
    windows = known.heat.rolling(time=4, center=True, min_periods=2)
    xarray.testing.assert_allclose(found["nanmean"], windows.mean())
    xarray.testing.assert_allclose(found["nanvar"], windows.var(ddof=1))
    assert [found[key].units for key in ("nanmean", "nanvar")] == ["K", "K^2"]
    assert found["nanmean"].long_name == "rolling mean of Air"
    assert found["nanmean"].cell_methods == "area: mean time: mean (centred window of 4)"


@pytest.mark.parametrize("name", ["mean", "nanmean", "sum", "max", "nanmin"])
def test_a_box_within_a_selection(climate, known, tmp_path, name):
    flags = f"--var heat --select lat=1,time=3: --rolling 0=3,lon=2 --min-count 3 --stat {name}"
    part = known.heat.isel(lat=1, time=slice(3, None))
    if name.startswith("nan"):
        expected = getattr(part.rolling(time=3, lon=2, min_periods=3), name[3:])()
    else:
        expected = getattr(part.fillna(0).rolling(time=3, lon=2, min_periods=3), name)()
        expected = expected.where(part.isnull().rolling(time=3, lon=2, min_periods=1).sum() == 0)
    xarray.testing.assert_allclose(written(climate, flags, tmp_path / "out.nc")[name], expected)


def test_the_wettest_five_steps_of_each_year(climate, known, tmp_path):
    flags = "--var rain --rolling time=5 --rolling-stat sum --by time.year --axis time"
    found = written(climate, f"{flags} --stat nanmax", tmp_path / "out.nc")["nanmax"]
    expected = known.rain.rolling(time=5).sum().groupby("time.year").max()
    xarray.testing.assert_allclose(found, expected)
    assert found.units == "kg m-2"
    assert found.cell_methods == "time: sum (trailing window of 5) time: maximum (for each year)"


def test_other_reductions_follow_a_window_too(tmp_path):
    path, first = write_npy(tmp_path / "in", DATA), "--rolling 1=3 --rolling-stat std --ddof 1"
    spreads = np.full(DATA.shape, np.nan)
    spreads[:, 2:] = sliding_window_view(DATA.astype(float), 3, 1).std(-1, ddof=1)
    found = reduce_to_json(path, f"{first} --stat count,nanmedian --axis 1", **SMALL)
    assert_array_equal(found["count"], np.full((6, 10), 6))
    assert_allclose(found["nanmedian"], np.nanmedian(spreads, 1), 1e-6)
    found = reduce_to_json(path, f"{first} --coarsen 1=4", **SMALL)
    assert_allclose(found["nanmean"], np.nanmean(spreads.reshape(6, 2, 4, 10), 2), 1e-6)
    found = reduce_to_json(path, "--rolling 1=3 --rolling-stat max --histogram 4", **SMALL)
    assert_array_equal(found["counts"], np.histogram(sliding_window_view(DATA, 3, 1).max(-1), 4)[0])


def test_a_table_of_integers_whose_range_is_too_wide_for_them(tmp_path):
    path = write_npy(tmp_path / "in", np.int8([-100, 100, 90]))
    rows = table(path, "--rolling 0=2 --stat sum,ptp")
    assert rows[0] == ["axis_0", "sum", "ptp"]
    assert_array_equal(np.array(rows[1:], float), [[0, np.nan, np.nan], [1, 0, 200], [2, 190, 10]])


def test_a_real_file(shared_data, tmp_path):
    path = shared_data / "netcdf" / "bcsd_obs_1999.nc"
    reduce(path, "--var pr --rolling time=3 --stat sum -o", tmp_path / "out.nc", chunk_size="20kB")
    with xarray.set_options(use_bottleneck=False, use_numbagg=False):
        expected = xarray.load_dataset(path).pr.rolling(time=3).sum()
    xarray.testing.assert_allclose(xarray.load_dataset(tmp_path / "out.nc")["sum"], expected)


def test_memory_stays_far_below_the_result(tmp_path):
    path, size = tmp_path / "in.bin", 2**26
    with path.open("wb") as file:
        file.truncate(size)
    flags = f"--shape {size // 2**15},4096 --dtype f8 --rolling 0=3 --stat max -o"
    tracemalloc.start()
    try:
        with dask.config.set(num_workers=2):
            reduce(path, flags, tmp_path / "out.npy", chunk_size="512KiB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 3


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--rolling time", "not of the form"),
        ("--rolling time=0", "from 1 up"),
        ("--rolling time=2.5", "from 1 up"),
        ("--rolling depth=2", "set --rolling to one of 0 or time"),
        ("--rolling time=2,0=3", "twice"),
        ("--rolling time=31", "no window is full"),
        (f"--rolling time={2**70} --center --min-count 1", "64 bits"),
        ("--rolling time=2 --select time=3", "--select takes away"),
        ("--rolling time=2 --min-count 3", "holds only 2"),
        ("--rolling time=2 --stat median", "has no median"),
        ("--rolling time=2 --rolling-stat argmax", "has no argmax"),
        ("--rolling time=2,lat=2 --stat std", "several axes .* no std"),
        ("--rolling time=2,lat=2 --rolling-stat std", "several axes .* no std"),
        ("--rolling time=2 --ddof 1", "ddof was given"),
        ("--rolling time=2 --axis lat", "--axis is for a reduction .* --rolling-stat"),
        ("--rolling time=2 --by time.year", "--by is for a reduction"),
        ("--rolling time=2 --weights rain", "--weights is for a reduction"),
        ("--center", "goes with --rolling"),
        ("--min-count 2", "--min-count goes with --rolling"),
        ("--rolling-stat sum", "goes with --rolling"),
    ],
)
def test_refused_before_reading(climate, tmp_path, monkeypatch, flags, complaint):
    monkeypatch.setattr(Parcels, "__init__", None)
    said = refusal(climate, f"--var heat {flags} -o", tmp_path / "out.nc")
    assert re.search(complaint, said), said
    assert list(tmp_path.iterdir()) == []
