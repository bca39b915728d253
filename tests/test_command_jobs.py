"""`mgreduce reduce` on regions, groups, windows, histograms and several variables."""

import csv
import re
from collections import Counter

import dask
import numpy as np
import pytest
from command_line import reduce, reduce_to_json, refusal, run
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import volume, write_hdf5, write_npy, write_tiff

import mgreduce
from mgreduce._execute.sinks import Parcels
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.formats.zarr.reader import ZarrSource

xarray = pytest.importorskip("xarray")
tifffile = pytest.importorskip("tifffile")

DATA = volume((6, 8, 10))
# Several chunks on every run.
SMALL = {"chunk_size": "400B"}
OUTPUTS = [("out.nc", "netcdf4"), ("out.zarr", "zarr")]


def write_climate(path, calendar="standard"):
    rng, dims = np.random.default_rng(1), ("time", "lat", "lon")
    heat = rng.normal(280, 9, (30, 4, 6))
    heat[rng.random(heat.shape) < 0.1] = np.nan
    region = rng.choice([7, 1999, 2**40, -3], (6, 4)).astype("f8")
    region[0, 0] = np.nan
    meaning = {"units": "K", "long_name": "Air", "standard_name": "air_temperature"}
    times = {"units": "days since 1999-11-01", "calendar": calendar}
    xarray.Dataset(
        {
            "heat": (dims, heat, meaning | {"cell_methods": "area: mean"}),
            "rain": (dims, rng.random(heat.shape), {"units": "kg m-2"}),
            "region": (("lon", "lat"), region),
        },
        {
            "time": ("time", np.arange(30) * 20.25, times),
            "lat": ("lat", [60.0, 40, 20, 0], {"units": "degrees_north", "long_name": "Latitude"}),
            "lon": ("lon", np.arange(6) * 10.0, {"units": "degrees_east"}),
        },
    ).to_netcdf(path)
    return path


@pytest.fixture(scope="module")
def climate(tmp_path_factory):
    return write_climate(tmp_path_factory.mktemp("climate") / "in.nc")


@pytest.fixture(scope="module")
def known(climate):
    return xarray.load_dataset(climate)


@pytest.fixture
def stack(tmp_path):
    sizes = {"axes": "ZYX", "spacing": 3.0, "unit": "um"}
    return write_tiff(tmp_path / "in.tif", DATA, imagej=True, metadata=sizes, resolution=(4, 2))


def table(path, flags, *more):
    return [re.split(" {2,}", line.strip()) for line in reduce(path, flags, *more).splitlines()]


def written(path, flags, out, engine="netcdf4"):
    reduce(path, flags, "--force", "-o", out, **SMALL)
    return xarray.load_dataset(out, engine=engine)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--select z=2:5 --axis z", DATA[2:5].sum(0)),
        ("--select Z=-2 --select -1=::3 --axis 1", DATA[-2, :, ::3].sum(0)),
        ("--select y=-3:99,0=::-2 --axis -1,-2", DATA[::-2, -3:].sum((1, 2))),
        ("--select x=4:-99:-1 --axis z,y", DATA[..., 4::-1].sum((0, 1))),
        ("--select z=1 --axis z", DATA[1]),
        (f"--select z=2::{2**70} --axis y,x", DATA[2:3].sum((1, 2))),
        ("--select z=1,y=2,x=3", DATA[1, 2, 3]),
    ],
)
def test_select(stack, flags, expected):
    assert reduce_to_json(stack, f"--stat sum {flags}", **SMALL) == {"sum": expected.tolist()}


def test_select_applies_to_coordinates_and_weights(climate, known, tmp_path):
    flags = (
        "--var heat --stat nanmean --weights cos(lat) --select lat=1:,time=3,lon=::-2 --axis lat"
    )
    part = known.heat.isel(lat=slice(1, None), time=3, lon=slice(None, None, -2))
    expected = part.weighted(np.cos(np.radians(part.lat))).mean("lat")
    for name, engine in OUTPUTS:
        found = written(climate, flags, tmp_path / name, engine)["nanmean"]
        xarray.testing.assert_allclose(found, expected)
        assert found.cell_methods == "area: mean lat: mean (weighted by cos lat)"


def test_a_selection_keeps_the_files_indices(stack, tmp_path):
    flags = "--stat max,argmax --select z=5:0:-3,y=2:,x=1::2 --axis y,x"
    header, *rows = table(stack, flags)
    assert header == ["z", "max", "argmax", "argmax.y", "argmax.x"]
    for (z, most, flat, y, x), index in zip(np.array(rows, int), (5, 2), strict=True):
        assert (z, flat, DATA[z, y, x]) == (index, DATA[z, 2:, 1::2].argmax(), most)
    assert written(stack, flags, tmp_path / "out.nc").z.values.tolist() == [5, 2]


def test_argmax_by_axis_gives_coordinates(climate, known):
    found = dict(table(climate, "--var heat --stat nanargmax"))
    at = {axis: int(index) for axis, index in known.heat.argmax(...).items()}
    assert found["nanargmax.lat"] == f"{at['lat']} ({known.lat.values[at['lat']]})"
    date = str(known.time.values[at["time"]])[:10]
    assert found["nanargmax.time"].startswith(f"{at['time']} ({date}")


def test_fill_value(tmp_path):
    path = write_npy(tmp_path / "in", np.array([[np.nan, np.nan], [1, 2]]))
    for flags in ("--axis 1", "--coarsen 0=1 --axis 1"):
        found = reduce_to_json(path, f"--stat nanargmax {flags} --fill-value -7")
        assert found == {"nanargmax": [-7, 1]}
    assert table(path, "--stat nanargmax --axis 1 --fill-value -1")[1] == ["0", "-1"]
    rows = table(path, "--stat nanargmax --axis 1 --select 1=1: --fill-value -1")
    assert rows[1:] == [["0", "-1", "-"], ["1", "0", "1"]]
    assert "Pass --fill-value" in refusal(path, "--stat nanargmax --axis 1")
    assert "--fill-value was given" in refusal(path, "--stat max --fill-value 0")


def test_a_nexus_signal_is_the_default(tmp_path):
    with pytest.importorskip("h5py").File(path := tmp_path / "in.nxs", "w") as file:
        group = file.create_group("entry/data")
        group["counts"], group["monitor"] = DATA, DATA + 1
        file["entry"].attrs["NX_class"] = "NXentry"
        group.attrs.update(NX_class="NXdata", signal="counts")
    assert reduce_to_json(path, "--stat sum") == {"sum": DATA.sum()}


def test_an_axis_name_with_a_comma(tmp_path):
    path = write_hdf5(tmp_path / "in.h5", DATA, "v")
    with pytest.importorskip("h5py").File(path, "a") as file:
        file["v"].dims[2].label = "0,1"
    found = reduce_to_json(path, "--stat min,max --axis 0,1 --select 0,1=:2")
    assert found == {"min": DATA[..., :2].min(2).tolist(), "max": DATA[..., :2].max(2).tolist()}


@pytest.mark.parametrize(
    ("part", "calendar"),
    [
        ("month", "standard"),
        ("year", "noleap"),
        ("season", "360_day"),
        ("quarter", "standard"),
        ("day", "360_day"),
        ("dayofyear", "all_leap"),
        ("dayofweek", "standard"),
        ("hour", "julian"),
    ],
)
def test_by_a_part_of_the_date(tmp_path, part, calendar):
    path = write_climate(tmp_path / "in.nc", calendar)
    flags = f"--var rain --by time.{part} --axis time --select time=2: --stat mean,median"
    groups = xarray.load_dataset(path).rain[2:].groupby(f"time.{part}")
    for name, engine in OUTPUTS[: 1 + (part == "season")]:
        found = written(path, flags, tmp_path / name, engine)
        assert part != "season" or found.season.values.tolist() == ["DJF", "MAM", "JJA", "SON"]
        for statistic in ("mean", "median"):
            expected = getattr(groups, statistic)()
            assert found[statistic].dims == expected.dims
            assert sorted(found[part].values) == list(expected[part].values)
            assert_allclose(found[statistic].sel({part: expected[part].values}), expected)


@pytest.mark.parametrize(
    ("units", "first", "dtype"),
    [
        ("days since 0001-01-01", 730_000, "f8"),
        ("Days Since 2001-01-01", 0, "f4"),
        ("days since 1950-01-01", -25_000, "f4"),
    ],
)
def test_hours_that_a_float_rounds(tmp_path, units, first, dtype):
    hours = np.arange(72)
    times = ("time", (first + hours / 24).astype(dtype), {"units": units})
    xarray.Dataset({"v": ("time", hours % 24)}, {"time": times}).to_netcdf(path := tmp_path / "in")
    found = reduce_to_json(path, "--by time.hour --stat min,max")
    assert found["labels"] == found["min"] == found["max"] == list(range(24))
    assert table(path, "--coarsen time=1")[6][0].endswith("T05:00:00")


def test_an_exact_float_is_not_rounded(tmp_path):
    units = {"units": "seconds since 2000-01-01"}
    path = write_hdf5(tmp_path / "in", np.array([100 * 86400 - 1], "f4"), attributes=units)
    assert table(path, "--stat max") == [["max", "2000-04-09T23:59:59"]]


def test_a_label_file_must_have_the_same_dates(climate, known, tmp_path):
    phase = xarray.DataArray(np.arange(30) % 2, {"time": known.time.values})
    path, flags = tmp_path / "phase.nc", "--var rain --stat sum --by"
    phase.to_netcdf(path, encoding={"time": {"units": "hours since 1900-01-01"}})
    expected = [known.rain[0::2].sum(), known.rain[1::2].sum()]
    assert_allclose(reduce_to_json(climate, flags, path)["sum"], expected)
    for other in (phase[::-1], phase.assign_coords(time=phase.time + np.timedelta64(20, "D"))):
        other.to_netcdf(path)
        assert re.search("other coordinates along time: .* for 1999", refusal(climate, flags, path))


def test_labels_on_a_shifted_grid_far_from_the_origin(tmp_path):
    for name, south in (("in", 5e6), ("labels", 5e6 + 2)):
        xarray.DataArray([0, 1, 1], {"y": south + np.arange(3)}).to_netcdf(tmp_path / name)
    assert "other coordinates" in refusal(tmp_path / "in", "--by", tmp_path / "labels")


def test_groups_take_no_other_columns_name(tmp_path):
    arrays = {"v": ("x", [1, 2, 3]), "count": ("x", [7, 7, 9])}
    xarray.Dataset(arrays).to_netcdf(path := tmp_path / "in")
    reduce(path, "--var v --by count --stat count -o", out := tmp_path / "out.csv")
    assert out.read_text().split() == ["count_,count", "7,2", "9,1"]


def test_by_a_variable_of_sparse_labels(climate, known):
    flags = "--var heat --by region --axis lat,lon --select lon=:5 --stat nanmean,nanmedian"
    found, part = reduce_to_json(climate, flags, **SMALL), known.isel(lon=slice(5))
    assert found["labels"] == [-3, 7, 1999, 2**40]
    expected = part.heat.groupby(part.region).mean().transpose("time", "region")
    assert_allclose(np.array(found["nanmean"], float), expected)
    expected = part.heat.groupby(part.region).median().transpose("time", "region")
    assert_allclose(np.array(found["nanmedian"], float), expected)
    assert table(climate, "--var rain --by region --stat count")[-1][0] == str(2**40)


@pytest.mark.parametrize("shape", [(6, 8, 10), (8, 10), (10,)])
@pytest.mark.parametrize("ids", [[0, 1, 2], [False, True], [5, 2**63, 2**63 + 1], [4]])
def test_by_a_label_file(stack, tmp_path, shape, ids):
    ids = np.array(ids, "u8" if 5 in ids else None)
    labels = np.random.default_rng(2).choice(ids, shape)
    path, out = write_npy(tmp_path / "labels.npy", labels), tmp_path / "out.npz"
    reduce(stack, "--stat sum --select z=1: -o", out, "--by", path, **SMALL)
    whole = np.broadcast_to(labels, DATA.shape)[1:]
    with np.load(out) as found:
        assert found["labels"].tolist() == ids.tolist()
        assert found["sum"].tolist() == [DATA[1:][whole == own].sum() for own in ids]


def test_a_label_that_some_slices_lack(stack, tmp_path):
    labels = np.zeros(DATA.shape, "u1")
    labels[2, :3] = 9
    path = write_npy(tmp_path / "labels.npy", labels)
    found = reduce_to_json(stack, "--stat count,max --axis y,x --by", path)
    assert [row[1] for row in found["count"]] == [0, 0, 30, 0, 0, 0]
    assert [row[1] for row in found["max"]] == ["NaN", "NaN", DATA[2, :3].max(), *["NaN"] * 3]


def test_label_files_line_up_or_are_refused(climate, known, tmp_path):
    path, flags = tmp_path / "labels.nc", "--var rain --stat sum --by"
    known.to_netcdf(path)
    assert "set --by-var to one of" in refusal(climate, flags, path)
    found = reduce_to_json(climate, flags, path, "--by-var=region")
    assert found == reduce_to_json(climate, flags, "region")
    assert "the input" in refusal(climate, flags, path, "--by-var=region", "--force", "-o", path)
    known.region.sortby("lat").to_netcdf(path)
    assert "other coordinates along lat" in refusal(climate, flags, path)
    path = write_npy(tmp_path / "days.npy", np.arange(30) % 2)
    assert "don't line up with 'rain' (time: 30" in refusal(climate, flags, path)
    found = reduce_to_json(climate, flags, path, "--axis=time")
    assert_allclose(found["sum"][1], known.rain[1::2].sum("time"))


@pytest.mark.parametrize("boundary", ["trim", "pad"])
def test_coarsen(climate, known, tmp_path, boundary):
    flags = f"--var heat --coarsen time=4,lon=2 --boundary {boundary} --stat nanmean,nanmax"
    found = written(climate, flags, tmp_path / "out.nc")
    windows = known.heat.coarsen(time=4, lon=2, boundary=boundary)
    xarray.testing.assert_allclose(found["nanmean"], windows.mean())
    xarray.testing.assert_allclose(found["nanmax"], windows.max())


@pytest.mark.parametrize("step", [1, -1])
@pytest.mark.parametrize(
    "lon",
    [
        np.float32([357.5, 358.5, 359.5, 0.5, 1.5, 2.5, 3.5]),
        np.float64([165, 172, 179, -174, -167, -160, -153]),
        np.uint16([320, 335, 350, 5, 20, 35, 50]),
    ],
)
def test_coarsened_longitudes_cross_the_wrap(tmp_path, lon, step):
    lon = lon[::step]
    axes = {"i": ("i", lon, {"units": "degrees_east"}), "x": ("x", lon, {"units": "m"})}
    xarray.DataArray(np.ones((7, 7)), axes).to_netcdf(path := tmp_path / "in.nc")
    found = written(path, "--coarsen i=2,x=2 --boundary pad", tmp_path / "out.nc")
    windows = np.split(lon.astype(float), [2, 4, 6])
    middles = np.angle([np.exp(1j * np.radians(own)).sum() for own in windows], deg=True).round(9)
    assert_allclose(found.i, middles if lon.min() < 0 else middles % 360, atol=1e-5)
    assert_allclose(found.x, [own.mean() for own in windows])


@pytest.mark.parametrize("flags", ["", "--by label", "--coarsen 0=2", "--histogram 2 --range 0,99"])
def test_a_value_with_no_weight_is_refused(tmp_path, flags):
    area, values = np.array([1, np.nan, 2, np.nan, 3, 4]), np.array([0, 1, 2, np.nan, 4, 5])
    variables = {"v": values, "area": area, "label": np.arange(6) // 2}
    path = tmp_path / "in.nc"
    xarray.Dataset({name: ("x", column) for name, column in variables.items()}).to_netcdf(path)
    command = ("reduce", path, "--var=v", "--weights=area", *flags.split())
    assert "area is missing for 1 of the values" in refusal(path, "", *command[2:])
    status, out, err = run(*command, "--select=x=2:")
    assert (status, "NaN" in out, err) == (0, False, "")


def test_coarsen_beside_an_axis(stack):
    windows = DATA.reshape(3, 2, 80)
    found = reduce_to_json(stack, "--coarsen z=2 --axis y,x", **SMALL)
    assert_allclose(found["nanmean"], windows.mean((1, 2)))
    rows = np.array(table(stack, "--coarsen z=2 --axis y,x --stat argmax")[1:], int)
    assert rows[:, :2].tolist() == [[2 * n, own.argmax()] for n, own in enumerate(windows)]
    assert_array_equal(DATA[tuple(rows[:, 2:].T)], windows.max((1, 2)))


@pytest.mark.parametrize(
    ("flags", "resolution", "depth"),
    [
        ("--axis z", (4, 2), None),
        ("--axis y", (4, 1 / 3), None),
        ("--coarsen z=2,x=5 --select y=::-2", (0.8, 1), 6),
    ],
)
def test_tiff_keeps_the_pixel_size(stack, tmp_path, flags, resolution, depth):
    reduce(stack, f"--stat max {flags} -o", out := tmp_path / "out.tif")
    with tifffile.TiffFile(out) as tiff:
        assert tiff.pages[0].resolution == pytest.approx(resolution)
        assert tiff.imagej_metadata.get("spacing") == depth
        assert tiff.imagej_metadata["unit"] in ("um", r"\u00B5m")


def test_tiff_takes_the_pixel_size_from_even_coordinates(tmp_path):
    lengths = {"z": np.arange(6.0) ** 2, "y": 9 - np.arange(8) / 2, "x": np.arange(10) / 4}
    coordinates = {name: (name, own, {"units": "mm"}) for name, own in lengths.items()}
    xarray.DataArray(DATA, coordinates).to_netcdf(path := tmp_path / "in.nc")
    out = tmp_path / "out.tif"
    for flags, resolution, units in [
        ("--axis z --select y=::2 --coarsen x=8 --boundary pad", (0.5, 1), ["mm", "mm"]),
        ("--axis y", (4, 1), ["mm", "pixel"]),
    ]:
        reduce(path, f"--stat max {flags} --force -o", out)
        with tifffile.TiffFile(out) as tiff:
            assert tiff.pages[0].resolution == pytest.approx(resolution)
            assert [tiff.imagej_metadata[key] for key in ("unit", "yunit")] == units


def test_a_pixel_size_that_tiff_cannot_hold(tmp_path):
    sizes = {"axes": "ZYX", "PhysicalSizeX": 1e-10, "PhysicalSizeXUnit": "m"}
    path, out = write_tiff(tmp_path / "in.tif", DATA, ome=True, metadata=sizes), tmp_path / "o.tif"
    assert "pixel size of x, 1e-10" in refusal(path, "--stat=max --axis=z -o", out)


@pytest.mark.parametrize("ends", [None, (-5, 285.5)])
def test_histogram(climate, known, ends):
    flags = "--var heat --histogram 7" + (" --range -5,285.5" if ends else "")
    values = known.heat.values
    counts, edges = np.histogram(values[~np.isnan(values)], 7, ends)
    found = reduce_to_json(climate, flags, **SMALL)
    assert found == {"counts": counts.tolist(), "edges": edges.tolist()}
    assert table(climate, flags)[1] == [str(edges[0]), str(edges[1]), str(counts[0])]


def test_weighted_histogram_of_each_slice(climate, known, tmp_path):
    flags = "--var rain --histogram 3 --range 0,1 --axis time,lon --weights lat"
    found = written(climate, flags, tmp_path / "out.nc")
    expected = [np.histogram(known.rain.sel(lat=n), 3, (0, 1))[0] * n for n in known.lat.values]
    assert_allclose(found["counts"].transpose("lat", "bin"), expected)
    assert_allclose(
        [found.coords["bin_lower"], found.bin], [[0, 1 / 3, 2 / 3], [1 / 6, 0.5, 5 / 6]]
    )
    assert found.bin.units == "kg m-2"


def test_several_variables(climate, known, tmp_path):
    flags = "--var rain --var heat --var region --stat nanmax --axis lon"
    expected = known.max("lon")
    found = reduce_to_json(climate, flags, **SMALL)
    assert found == {name: {"nanmax": own.values.tolist()} for name, own in expected.items()}
    assert list(found) == re.findall(r"^[a-z]+$", reduce(climate, flags), re.MULTILINE)
    for name, engine in OUTPUTS:
        dataset = written(climate, flags, tmp_path / name, engine)
        xarray.testing.assert_equal(dataset.rename({f"{n}_nanmax": n for n in found}), expected)
    reduce(climate, flags, "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as archive:
        assert_array_equal(archive["region_nanmax"], expected.region)
    assert "lie on different axes" in refusal(climate, flags, "-o", tmp_path / "out.csv")
    reduce(climate, flags.replace("--var region", ""), "-o", tmp_path / "out.tif", **SMALL)
    assert_allclose(tifffile.imread(tmp_path / "out.tif"), [expected.rain, expected.heat], 1e-6)


@pytest.mark.parametrize(
    ("flags", "size"),
    [
        ("--stat min,std,argmax --select 0=2:4", DATA[2:4].size),
        ("--stat min,std --coarsen 0=3,1=4", DATA.size),
        ("--histogram 4 --range 0,9", DATA.size),
    ],
)
def test_each_value_is_read_once(tmp_path, monkeypatch, flags, size):
    sizes, read = [], ContiguousSource.read_into

    def counted(self, box, out):
        sizes.append(out.size)
        read(self, box, out)

    monkeypatch.setattr(ContiguousSource, "read_into", counted)
    reduce(write_npy(tmp_path / "in", DATA), flags, **SMALL)
    assert sum(sizes) == size


@pytest.mark.parametrize(
    ("flags", "passes"),
    [
        ("--weights area --stat nanmean --axis 0", {"a": 1}),
        ("--weights area --stat nanmean --by label", {"a": 1, "label": 2}),
        ("--weights area --stat nanmean --coarsen 1=2", {"a": 1}),
        ("--weights area --histogram 3", {"a": 2}),
        ("--var b --stat nansum --by label", {"a": 1, "b": 1, "label": 2}),
    ],
)
def test_checks_and_variables_share_reads(tmp_path, monkeypatch, flags, passes):
    area = np.where(DATA[0] % 5, 2.0, np.nan)
    arrays = {"a": DATA * area, "b": DATA * 1.0, "label": DATA % 3, "area": area}
    group = pytest.importorskip("zarr").create_group(path := tmp_path / "in.zarr")
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(1, 8, 10)[-values.ndim :])
    sizes, read = Counter(), ZarrSource.read_into

    def counted(self, box, out):
        read(self, box, out)
        names = (name for name in passes if arrays[name].shape == self.shape)
        sizes.update({n: out.size for n in names if np.array_equal(arrays[n][box], out, True)})

    monkeypatch.setattr(ZarrSource, "read_into", counted)
    with dask.config.set(num_workers=1):
        reduce(path, f"--var a {flags}", chunk_size="1300B")
    assert sizes == {name: count * DATA.size for name, count in passes.items()}


def test_jobs_on_a_cluster(climate, known):
    options = {"n_workers": 1, "processes": False, "dashboard_address": ":0"}
    with mgreduce.local_cluster(device="cpu", **options) as cluster:

        def remotely(flags):
            flags = f"--var rain {flags} --scheduler {cluster.scheduler_address}"
            return reduce_to_json(climate, flags, chunk_size="1500B")

        found = remotely("--var heat --by time.year --axis time --stat nanmax")
        for name in ("rain", "heat"):
            expected = known[name].groupby("time.year").max()
            assert_allclose(np.array(found[name]["nanmax"], float), expected)
        expected = known.rain.groupby(known.region).sum(...)
        assert_allclose(remotely("--by region --stat sum")["sum"], expected)
        assert_allclose(remotely("--coarsen time=5")["nanmean"], known.rain.coarsen(time=5).mean())
        assert remotely("--histogram 4")["counts"] == np.histogram(known.rain, 4)[0].tolist()


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_dates_in_tables_and_csv(tmp_path, calendar):
    path, out = write_climate(tmp_path / "in.nc", calendar), tmp_path / "out.csv"
    known = xarray.load_dataset(path)
    dates = known.time.dt.strftime("%Y-%m-%dT%H:%M:%S").values.tolist()
    flags = "--var rain --stat max --axis lat,lon"
    assert [row[0] for row in table(path, flags)[1:]] == dates
    assert table(path, flags, "--select=time=::4")[2][0] == dates[4][:10]
    assert table(path, "--var time --stat max,count") == [["max", dates[-1]], ["count", "30"]]
    reduce(path, flags, "-o", out)
    header, *rows = csv.reader(out.read_text().splitlines())
    assert header == ["time", "max", "time.date"]
    assert rows[1] == ["20.25", str(known.rain[1].values.max()), dates[1]]


def test_nanoseconds_are_dates(tmp_path):
    times = np.array(["2001-02-03T04:05:06.007008", "2024-02-29"], "M8[ns]")
    encoding = {"time": {"units": "nanoseconds since 1970-01-01"}}
    xarray.DataArray([1, 2], {"time": times}).to_netcdf(path := tmp_path / "in", encoding=encoding)
    assert_array_equal([np.datetime64(row[0]) for row in table(path, "--coarsen 0=1")[1:]], times)


def test_times_that_are_no_dates_stay_numbers(tmp_path):
    path = write_hdf5(tmp_path / "in", DATA, attributes={"units": "moons since 2000-01-01"})
    assert table(path, "--stat max") == [["max", str(DATA.max())]]


@pytest.mark.parametrize(("name", "engine"), OUTPUTS)
def test_results_say_what_they_mean(climate, tmp_path, name, engine):
    flags = "--var heat --stat nanmax,nanvar,count --axis time,lon"
    found = written(climate, flags, tmp_path / name, engine)
    assert found["nanmax"].attrs == {
        "units": "K",
        "long_name": "maximum of Air",
        "standard_name": "air_temperature",
        "cell_methods": "area: mean time: lon: maximum",
    }
    assert (found["nanvar"].units, found.lat.long_name) == ("K^2", "Latitude")
    assert found["count"].attrs == {"long_name": "count of Air"}


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--select time=30", "time has length 30"),
        ("--select time=20:10", "selects nothing"),
        ("--select time=1.5", "no index or slice"),
        ("--select time=::0", "no index or slice"),
        ("--select time=1:2:3:4", "no index or slice"),
        ("--select time", "not of the form"),
        ("--select depth=1", "set --select to one of 0 or time"),
        ("--select time=1 --select 0=2", "twice"),
        ("--by absent", r"no file, no variable of .* \(heat, rain, region"),
        ("--by=", "--by is empty"),
        ("--by lat.month", "needs dates"),
        ("--by time.month --axis lat", "name it in --axis"),
        ("--coarsen time=4", "--boundary trim"),
        ("--coarsen time=0", "from 1 up"),
        ("--coarsen time=40 --boundary trim", "longer than"),
        ("--coarsen time=2 --axis time", "takes away"),
        ("--histogram 3 --stat mean", "no --stat"),
        ("--range 0,1", "goes with --histogram"),
        ("--figure", r"\.png"),
        ("--var region --axis time", "'region' of .* has no axis 'time'"),
    ],
)
def test_refused_before_reading(climate, tmp_path, monkeypatch, flags, complaint):
    monkeypatch.setattr(Parcels, "__init__", None)
    said = refusal(climate, f"--var heat {flags} -o", tmp_path / "out.nc")
    assert re.search(complaint, said), said
    assert list(tmp_path.iterdir()) == []


def test_no_first_pass_for_an_impossible_output(climate, tmp_path, monkeypatch):
    monkeypatch.setattr(Parcels, "__init__", None)
    for flags in ("--by region --stat min,max", "--histogram 3 --var rain"):
        assert "one statistic" in refusal(climate, f"--var heat {flags} -o", tmp_path / "out.npy")


def test_a_failed_first_pass_replaces_nothing(climate, tmp_path):
    (out := tmp_path / "out.csv").write_text("old")
    assert "whole numbers" in refusal(climate, "--var heat --by rain --force -o", out)
    path = write_npy(tmp_path / "in", np.array([1, np.inf]))
    assert "give --range" in refusal(path, "--histogram 2 --force -o", out)
    assert (out.read_text(), set(tmp_path.iterdir())) == ("old", {out, path})
