"""The manual: its links, its generated pages, and every example in it."""

import inspect
import re
import runpy
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
import tifffile
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from pages import blocks, run_examples, run_page
from scipy import ndimage

import mgreduce
import mgreduce.xarray
from mgreduce._api.table import PAIR_STATISTICS, STATISTICS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDE = ROOT / "docs" / "guide"
SAMPLE_SCRIPT = str(ROOT / "examples" / "make_sample_data.py")
REFERENCE = runpy.run_path(str(ROOT / "ci" / "reference.py"))
PUBLIC = REFERENCE["functions"]() | REFERENCE["accessor"]()


def test_generated_pages_are_up_to_date():
    for name, text in REFERENCE["pages"]().items():
        assert (REFERENCE["FOLDER"] / name).read_text("utf-8") == text, "run python ci/reference.py"


def test_reference_has_every_public_name():
    assert set(mgreduce.__all__) <= PUBLIC.keys()
    x = xr.DataArray([1.0], {"t": xr.date_range("2000", periods=1)}).mgreduce
    made = x.groupby("t"), x.resample(t="1D"), x.rolling(t=1), x.coarsen(t=1), x.weighted(x.count())
    for thing in x, *made:
        methods = {getattr(type(thing), name) for name in dir(type(thing)) if name[0] != "_"}
        assert methods <= set(PUBLIC.values())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_readme_leads_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in readme] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_docstring_has_a_true_example(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = inspect.getdoc(PUBLIC[name])
    if name in mgreduce.__all__:
        assert re.search(rf">>> .*mgreduce\.{name}\(", text)
    run_examples(text, {"mgreduce": mgreduce, "np": np, "da": da, "xr": xr})


@pytest.mark.parametrize("name", STATISTICS | PAIR_STATISTICS)
def test_docstring_of_a_statistic_explains_every_keyword(name):
    function = getattr(mgreduce, name)
    explained = re.findall(r"^(\w+)\n    \S", function.__doc__, re.MULTILINE)
    assert explained == [*inspect.signature(function).parameters]


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("samples"))
        runpy.run_path(SAMPLE_SCRIPT)
    return folder


@pytest.fixture
def among_samples(samples, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(samples, tmp_path / "samples"))


def test_sample_data_replaces_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("frames.npy").write_text("mine")
    with pytest.raises(SystemExit, match="exists already"):
        runpy.run_path(SAMPLE_SCRIPT)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def check_climate(names):
    ds = names["ds"].compute()
    months = ds.tas.astype("f8").groupby("time.month")
    right = xr.Dataset({"mean": months.mean(), "std": months.std()})
    xr.testing.assert_allclose(names["climatology"], right)
    assert_allclose(names["global_mean"], ds.tas.weighted(names["area"]).mean(), rtol=1e-12)
    smooth = (months - right["mean"]).rolling(time=30, center=True).mean()
    warmest = smooth.groupby("time.year").max().mean(["lat", "lon"])
    assert_allclose(names["warmest"], warmest, atol=1e-4)


def check_microscopy(names):
    image, labels, index = tifffile.imread("stack.tif"), tifffile.imread("cells.tif"), range(4)
    assert_array_equal(tifffile.imread("projection.tif"), image.max(0))
    assert_allclose(names["limits"], np.percentile(image, [0.5, 99.5]), rtol=1e-12)
    assert_array_equal(names["projection"], np.median(image, axis=0))
    assert_allclose(names["intensity"]["mean"], ndimage.mean(image, labels, index))
    assert_allclose(np.transpose(names["centroid"]), ndimage.center_of_mass(image, labels, index))


def check_simulation(names):
    # The vortex has an enstrophy of 3/8, and a central difference scales a sine's by sin(h) / h.
    enstrophy = mgreduce.mean(sum(part**2 for part in names["curl"])) / 2
    assert enstrophy == pytest.approx(3 / 8 * np.sinc(2 / 32) ** 2, rel=1e-12)


def check_other_libraries(names):
    rows = re.findall(r"\| `(.+)` \| `(.+)` \|", (GUIDE / "other-libraries.md").read_text("utf-8"))
    assert len(rows) > 20
    for row in rows:
        theirs, ours = mgreduce.compute(*(eval(call, names) for call in row))
        ours = [*ours.values()] if isinstance(ours, dict) else ours
        assert_allclose(ours, theirs, rtol=1e-4, err_msg=row[1])


# These compare what a page has computed with an independent result.
CHECKS = {
    "climate": check_climate,
    "microscopy": check_microscopy,
    "simulation": check_simulation,
    "other-libraries": check_other_libraries,
}


@pytest.mark.parametrize("page", sorted({*CHECKS, *(page.stem for page in GUIDE.iterdir())}))
def test_guide_prints_what_it_shows(page, among_samples):
    names = run_page((GUIDE / f"{page}.md").read_text("utf-8"))
    if page in CHECKS:
        CHECKS[page](names)


@pytest.mark.parametrize("with_workers", [False, True])
def test_readme_opens_with_a_script_that_runs(with_workers, among_samples):
    script = dict(blocks(PAGES[0].read_text("utf-8")))["python"]
    if with_workers:
        lines = dict(blocks((GUIDE / "existing-script.md").read_text("utf-8")))["py"]
        script = script.replace("months = ", f"{lines}months = ")
        script = f'if __name__ == "__main__":\n{textwrap.indent(script, "    ")}'
    Path("script.py").write_text(script, "utf-8")
    printed = subprocess.check_output([sys.executable, "script.py"], text=True)
    months = xr.open_mfdataset("weather_*.nc").tas.compute().astype("f8").groupby("time.month")
    right = float((months - months.mean()).std("time").max())
    assert float(printed) == pytest.approx(right)
