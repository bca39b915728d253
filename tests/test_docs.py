import re
import runpy
from pathlib import Path

import pytest

import mgreduce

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
