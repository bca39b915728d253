"""Writes the tables of docs/api.md from the table of statistics. Run it after changing one."""

from pathlib import Path

from mgreduce._statistics.keywords import SHARED, SPECIFIC
from mgreduce._statistics.table import STATISTICS

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def code(names: tuple[str, ...]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def updated(page: str) -> str:
    tables = {
        "statistics": table(
            ["Function", "Result", "Further keywords"],
            [[f"`{row.name}`", row.summary, code(row.keywords)] for row in STATISTICS.values()],
        ),
        "keywords": table(
            ["Keyword", "Meaning"],
            [[f"`{name}`", meaning] for name, meaning in (SHARED | SPECIFIC).items()],
        ),
    }
    for name, text in tables.items():
        start, end = f"<!-- {name}: written by ci/reference.py -->\n", "<!-- end -->"
        before, rest = page.split(start)
        page = before + start + text + rest[rest.index(end) :]
    return page


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
