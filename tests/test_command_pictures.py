"""`mgreduce reduce -o OUT.png`: contrast, colour, and figures as they come out."""

import numpy as np
import pytest
from command_line import reduce, refusal, run
from numpy.testing import assert_allclose, assert_array_equal
from sample_files import write_npy, write_tiff

xarray = pytest.importorskip("xarray")
matplotlib = pytest.importorskip("matplotlib")
Figure = pytest.importorskip("matplotlib.figure").Figure
Image = pytest.importorskip("PIL.Image")

NOISE = np.random.default_rng(3).random((2, 40, 50))
LAT, LON = np.arange(-30.0, 31, 20), np.arange(0.0, 101, 20)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.png"


@pytest.fixture
def draw(out, monkeypatch):
    """Runs the command, and gives the figure that it saved."""
    saved, save = [], Figure.savefig

    def kept(figure, *arguments, **options):
        saved.append(figure)
        save(figure, *arguments, **options | {"dpi": figure.dpi, "bbox_inches": None})

    def draw(path, flags):
        reduce(path, flags, "--force", "-o", out)
        return saved.pop()

    monkeypatch.setattr(Figure, "savefig", kept)
    return draw


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


def colour_at(out, plot, x, y):
    across, up = plot.transData.transform((x, y))
    return pixels(out)[-int(up), int(across), :3] / 255


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels()]


def world():
    """Rises to the north-east, with a gap."""
    values = LAT[:, None] + LON / 10 + np.zeros((3, 1, 1))
    values[:, 1, 2] = np.nan
    coordinates = {
        "time": ("time", [0, 400, 800], {"units": "days since 1990-01-01", "calendar": "360_day"}),
        "lat": ("lat", LAT, {"units": "degrees_north"}),
        "lon": ("lon", LON, {"units": "degrees_east"}),
    }
    return xarray.DataArray(values, coordinates, name="heat", attrs={"units": "K"})


def saved(field, tmp_path):
    field.to_netcdf(path := tmp_path / "in.nc")
    return path


def test_contrast_is_suggested_for_a_hot_pixel_and_cures_it(tmp_path, out):
    path, flags = (
        write_npy(tmp_path / "in", NOISE),
        ("--stat=max", "--axis=0", "--force", "-o", out),
    )
    assert run("reduce", path, *flags) == (0, "", "")
    hot = NOISE.copy()
    hot[0, 3, 4] = 1e6
    assert "try --contrast 0.1,99.9" in run("reduce", write_npy(path, hot), *flags).err
    assert np.count_nonzero(pixels(out)) == 1
    assert run("reduce", path, *flags, "--contrast=0.1,99.9") == (0, "", "")
    expected = np.interp(hot.max(0), np.percentile(hot.max(0), [0.1, 99.9]), [0, 255])
    assert_allclose(pixels(out), expected, atol=0.501)


@pytest.mark.parametrize(("strays", "shade"), [([-1e6], "white"), ([-1e6, 1e6], "grey")])
def test_contrast_is_suggested_for_cold_pixels_too(tmp_path, out, strays, shade):
    image = NOISE[0].copy()
    image[0, : len(strays)] = strays
    said = run("reduce", write_npy(tmp_path / "in", image), "--coarsen=0=1", "-o", out).err
    assert f"the picture is nearly {shade}" in said


def test_contrast_is_suggested_for_one_dark_channel(tmp_path, out):
    image = NOISE[[0, 1, 0]]
    image[1, 3, 4] = 1e6
    said = run("reduce", write_npy(tmp_path / "in", image), "--coarsen=0=1", "-o", out).err
    assert (said.count("\n"), "the green channel is nearly black" in said) == (1, True)


@pytest.mark.parametrize("sign", [1, -1])
def test_contrast_shows_spots_on_a_flat_ground(tmp_path, draw, sign):
    image = np.zeros((40, 50))
    image[0, :2] = sign * 0.25, sign * 500
    _, bar = draw(write_npy(tmp_path / "in", image), "--coarsen 0=1 --figure --contrast 1,99").axes
    assert list(bar.get_ylim()) == sorted([0, sign * 0.25])


@pytest.mark.parametrize("flags", ["--stat min --axis 0 --figure", "--stat min --axis 0,1"])
def test_values_that_no_scale_reaches(tmp_path, out, flags):
    path = write_npy(tmp_path / "in", np.where(NOISE < 0.001, np.finfo(float).min, NOISE))
    assert "cannot reach -1.79769e+308" in refusal(path, flags, "-o", out)
    assert list(tmp_path.iterdir()) == [path]


def test_a_photograph_keeps_its_hues(tmp_path, out):
    photo = (NOISE[0, ..., None] * [255, 90, 20]).astype("u1")
    photo[0, 0] = 255, 0, 0
    reduce(write_npy(tmp_path / "in", photo[None]), "--stat max --axis 0 -o", out, chunk_size="1kB")
    assert_array_equal(pixels(out), photo)


def test_channels_that_come_first_have_a_scale_each(tmp_path, out):
    data = (NOISE[:, None] * np.reshape([60000, 900, 50], (3, 1, 1))).astype("u2")
    path = write_tiff(tmp_path / "in.tif", data, imagej=True, metadata={"axes": "ZCYX"})
    reduce(path, "--stat max --axis z -o", out, chunk_size="4kB")
    expected = [np.interp(own, (own.min(), own.max()), (0, 255)) for own in data.max(0)]
    assert_allclose(pixels(out), np.dstack(expected), atol=0.501)


@pytest.mark.parametrize(
    "stored",
    [lambda a: a, lambda a: a[:, ::-1, ::-1], lambda a: a.transpose("time", "lon", "lat")],
    ids=["rising", "falling", "turned"],
)
def test_a_map_has_north_up_and_its_gaps_apart(tmp_path, out, draw, stored):
    path = saved(stored(field := world()), tmp_path)
    figure = draw(path, "--stat mean --axis time --figure --cmap magma")
    plot, bar = figure.axes
    assert (plot.get_xlim(), plot.get_ylim()) == ((-10, 110), (-40, 40))
    assert (plot.get_ylabel(), bar.get_ylabel()) == ("lat (degrees_north)", "mean (K)")
    assert bar.get_ylim() == (-30, 40)
    for lat, lon in [(30, 100), (-30, 20), (10, 0)]:
        expected = matplotlib.colormaps["magma"]((field.sel(lat=lat, lon=lon)[0].item() + 30) / 70)
        assert_allclose(colour_at(out, plot, lon, lat), expected[:3], atol=0.02)
    [swatch] = figure.legends[0].get_patches()
    assert_allclose(colour_at(out, plot, 40, -10), swatch.get_facecolor()[:3], atol=0.01)


def test_a_plain_map_keeps_its_rows_and_suggests_a_figure(tmp_path, out):
    flags = ("--stat=max", "--axis=time", "--force", "-o", out)
    assert "north is down: try --figure" in run("reduce", saved(world(), tmp_path), *flags).err
    assert pixels(out)[[0, -1], [0, -1], 0].tolist() == [0, 255]
    assert run("reduce", saved(world()[:, ::-1], tmp_path), *flags) == (0, "", "")


@pytest.mark.parametrize(
    ("east", "north"),
    [
        ({"units": "degrees_E"}, {"units": "degreeN"}),
        (
            {"standard_name": "projection_x_coordinate"},
            {"standard_name": "projection_y_coordinate"},
        ),
    ],
)
def test_other_spellings_of_north(tmp_path, out, draw, east, north):
    field = xarray.DataArray(NOISE[0, :6, :4], {"i": ("i", LON, east), "j": ("j", LAT, north)})
    plot, _ = draw(saved(field, tmp_path), "--coarsen i=1 --figure").axes
    assert (plot.get_xlim(), plot.get_ylim()) == ((-10, 110), (-40, 40))
    said = run("reduce", saved(field.T, tmp_path), "--coarsen=i=1", "--force", "-o", out).err
    assert "north is down" in said


@pytest.mark.parametrize("meaning", [{"long_name": "Ocean depth"}, {"units": "decibars"}])
def test_depth_grows_downwards(tmp_path, draw, meaning):
    field = xarray.DataArray(NOISE[0, :6, :4], {"lev": ("lev", LON, meaning), "lat": LAT})
    assert draw(saved(field, tmp_path), "--coarsen lev=1 --figure").axes[0].get_ylim() == (110, -10)


@pytest.mark.parametrize("order", [("lev", "lat"), ("lat", "lev")])
@pytest.mark.parametrize(
    ("sign", "meaning"),
    [
        (1, {"positive": "down"}),
        (1, {"positive": "Down"}),
        (-1, {"positive": "up", "long_name": "depth"}),
    ],
)
def test_the_surface_is_on_top(tmp_path, out, draw, order, sign, meaning):
    warmth = np.outer(100 - LON, np.ones(4))
    field = xarray.DataArray(warmth, {"lev": ("lev", sign * LON, meaning), "lat": LAT})
    path = saved(field.transpose(*order), tmp_path)
    plot, _ = draw(path, "--coarsen lev=1 --figure --cmap gray").axes
    (left, bottom), (right, top) = plot.bbox.get_points().astype(int)
    assert pixels(out)[[5 - top, -5 - bottom], (left + right) // 2, 0].tolist() == [255, 0]
    reduce(path, "--coarsen lev=2 -o", kept := tmp_path / "out.nc")
    assert xarray.load_dataset(kept).lev.attrs == meaning


def test_windows_cover_the_pixels_that_they_came_from(tmp_path, draw):
    flags = "--stat max --axis 0 --select 1=::-1 --coarsen 1=4,2=10 --figure"
    plot, _ = draw(write_npy(tmp_path / "in", NOISE), flags).axes
    assert (plot.get_xlim(), plot.get_ylim()) == ((-0.5, 49.5), (39.5, -0.5))


def test_only_a_figure_keeps_to_whole_indices(tmp_path, draw):
    path, flags = write_npy(tmp_path / "in", NOISE), "--stat max --axis 1,2"
    assert "0.2" in ticks(draw(path, flags).axes[0].xaxis)
    assert "0.2" not in ticks(draw(path, f"{flags} --figure").axes[0].xaxis)


def test_a_third_axis_gives_panels_on_one_scale(tmp_path, draw):
    field = (world() + np.reshape([0, 1, 5], (3, 1, 1))).transpose("lon", "lat", "time")
    *plots, bar = draw(saved(field, tmp_path), "--coarsen time=1 --figure").axes
    dates = ["1990-01-01", "1991-02-11", "1992-03-21"]
    assert [plot.get_title() for plot in plots] == [f"time = {date}" for date in dates]
    assert {plot.images[0].get_clim() for plot in plots} == {bar.get_ylim()} == {(-30, 45)}


def test_a_line_has_dates_in_its_own_calendar(tmp_path, draw):
    [plot] = draw(saved(world(), tmp_path), "--stat nanmax --axis lat,lon").axes
    assert dict(zip(ticks(plot.xaxis), plot.get_xticks(), strict=True))["1992-01"] == 720


def test_a_large_image_is_shrunk_and_measured_in_its_pixel_size(tmp_path, out, draw):
    data = np.zeros((2, 600, 4100), "u1")
    data[:, :300, 2050:] = 200
    sizes = {"axes": "ZYX", "unit": "um"}
    path = write_tiff(tmp_path / "in.tif", data, imagej=True, metadata=sizes, resolution=(10, 2))
    plot, _ = draw(path, "--stat max --axis z --figure --cmap gray").axes
    assert_allclose([plot.get_xlim(), plot.get_ylim()], [(-0.05, 409.95), (299.75, -0.25)])
    corners = [colour_at(out, plot, x, y)[0] for y in (70, 220) for x in (100, 300)]
    assert (corners, plot.get_xlabel()) == ([0, 1, 0, 0], "x (um)")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--axis time --stat max --figure --cmap absent", "no colour map 'absent'"),
        ("--axis time --stat max --cmap gray", "goes with --figure"),
        ("--axis time --stat min,max", "add --figure"),
        ("--axis time,lat --contrast 1,99", "is a line"),
        ("--coarsen time=1", "leave fewer axes"),
        ("--stat max", "leave more axes"),
    ],
)
def test_refusals(tmp_path, out, flags, complaint):
    assert complaint in refusal(path := saved(world(), tmp_path), flags, "-o", out)
    assert list(tmp_path.iterdir()) == [path]
