import doctest
import inspect
import re
import runpy
import subprocess
import sys
import textwrap
from pathlib import Path

import dask.array as da
import numpy as np
import pytest

import mgreduce
from mgreduce._api.table import PAIR_STATISTICS, STATISTICS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_reference_follows_the_table_of_statistics():
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    updated = runpy.run_path(str(ROOT / "ci" / "reference.py"))["updated"]
    assert updated(page) == page, "run python ci/reference.py"
    assert [name for name in mgreduce.__all__ if not re.search(rf"`{name}[`(]", page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("name", STATISTICS | PAIR_STATISTICS)
def test_docstring_has_a_true_example_and_the_reference_every_keyword(name):
    function = getattr(mgreduce, name)
    assert f">>> mgreduce.{name}(" in function.__doc__
    assert_examples_hold(function.__doc__)
    page = (ROOT / "docs" / "api.md").read_text("utf-8")
    keywords = inspect.signature(function).parameters.keys() - {"a", "b"}
    assert [keyword for keyword in keywords if f"\n| `{keyword}` |" not in page] == []


def test_the_example_of_compute():
    assert_examples_hold(mgreduce.compute.__doc__, {"da": da, "mgreduce": mgreduce})


def test_the_examples_of_lazy():
    assert_examples_hold(mgreduce.lazy.__doc__)
    page = (ROOT / "docs" / "expressions.md").read_text("utf-8")
    assert_examples_hold(page.split("```pycon")[1].split("```")[0], {})


@pytest.mark.parametrize("name", ["README.md", "docs/accelerate.md", "docs/scans.md"])
def test_the_session_that_a_page_shows(name):
    assert_examples_hold((ROOT / name).read_text("utf-8").split("```pycon")[1].split("```")[0], {})


@pytest.mark.parametrize("with_workers", [False, True])
def test_readme_opens_with_a_script_that_runs(tmp_path, with_workers):
    xr = pytest.importorskip("xarray")
    pytest.importorskip("netCDF4")
    days = np.arange("2001", "2003", dtype="datetime64[D]").astype("datetime64[ns]")
    values = np.random.default_rng(0).normal(280, 9, (len(days), 3))
    tas = xr.DataArray(values, {"time": days}, ("time", "x"), "tas")
    for year, part in tas.groupby("time.year"):
        part.to_netcdf(tmp_path / f"tas_{year}.nc")
    script, lines = re.findall(r"```python\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)
    if with_workers:
        script = script.replace("months = ", f"{lines}months = ")
        script = f'if __name__ == "__main__":\n{textwrap.indent(script, "    ")}'
    (tmp_path / "script.py").write_text(script, "utf-8")
    printed = subprocess.check_output([sys.executable, "script.py"], cwd=tmp_path, text=True)
    months = tas.groupby("time.month")
    assert float(printed) == pytest.approx(float((months - months.mean()).std("time").max()))


def assert_examples_hold(text, names=None):
    names = {"np": np, "mgreduce": mgreduce} if names is None else names
    test = doctest.DocTestParser().get_doctest(text, names, "example", None, 0)
    failed, tried = doctest.DocTestRunner().run(test)
    assert tried and not failed
