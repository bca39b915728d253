"""Writes the table of statistics in docs/api.md. Run it after changing a statistic."""

from pathlib import Path

from mgreduce._api.table import PAIR_STATISTICS, STATISTICS

PAGE = Path(__file__).parents[1] / "docs" / "api.md"


def updated(page: str) -> str:
    rows = [["Function", "Further keywords"], ["---"] * 2]
    for row in (STATISTICS | PAIR_STATISTICS).values():
        rows.append([f"`{row.name}`", ", ".join(f"`{k}`" for k in row.keywords)])
    start, end = "<!-- statistics: written by ci/reference.py -->\n", "<!-- end -->"
    before, rest = page.split(start)
    table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
    return before + start + table + rest[rest.index(end) :]


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
