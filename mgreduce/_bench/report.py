"""What a benchmark finds: printed as Markdown as it goes, and kept for the JSON and the plot.

A *bar* is a target's threshold. The *floor* is the time that a GPU takes only to read the bytes.
A *peer* is another library that does the same work.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dask.utils import format_bytes, format_time

OURS, OUR_GRAPH, DASK_ARRAY = "mgreduce", "mgreduce by dask.compute", "dask.array"
OUR_LOOP = "mgreduce in a loop"
OF_THE_FLOOR = "% of the floor's speed"

Record = dict[str, Any]  # An object of the JSON.


class Settings(argparse.Namespace):
    """A benchmark's options, which the JSON records under the same names."""

    @property
    def on_gpu(self) -> bool:
        return self.workers != "cpu"

    def matches(self, name: str) -> bool:
        return not self.match or any(text in name for text in self.match)


class Table:
    """A Markdown table of records. It prints each row at once, so an interrupted run keeps them.

    Each of `keys` is a column. A key whose value is a dict gets a column for each of `series`,
    such as the libraries.
    """

    def __init__(self, title: str, keys: Sequence[str], series: Sequence[str] = ()) -> None:
        print(f"\n## {title}\n", flush=True)
        self._keys, self._series, self._has_header = keys, series, False

    def columns(self, record: Record, key: str) -> dict[str, Any]:
        """The values under `key`, by their columns' headings."""
        heading, value = key.replace("_", " ").replace("seconds", "time"), record[key]
        if isinstance(value, dict):
            names = [name for name in self._series if (name, key) != (OURS, "speed_ups")]
            return {f"{name} {heading.removesuffix('s')}": value.get(name) for name in names}
        return {heading: value}

    def add(self, record: Record) -> None:
        cells = {
            heading: text_of(key, value).replace("|", r"\|")
            for key in self._keys
            for heading, value in self.columns(record, key).items()
        }
        header = [] if self._has_header else [cells.keys(), ["---"] * len(cells)]
        for row in *header, cells.values():
            print("|", " | ".join(row), "|", flush=True)
        self._has_header = True


def text_of(key: str, value: Any) -> str:
    """A value of the JSON as a table shows it, in the unit that its key implies."""
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, bool):
        return "yes" if value else "NO"
    if key.endswith("seconds"):
        return format_time(value)
    if "bytes" in key:
        return format_bytes(int(value))
    if "bandwidth" in key:
        return f"{value / 1e9:,.2f} GB/s"
    if key.endswith(("share", "shares", "efficiency", "error")):
        return f"{value:.{1 if abs(value) >= 0.01 else 2}%}"
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"


class Sheet:
    """One suite's part of the report."""

    def __init__(self) -> None:
        self.cases: list[Record] = []
        self.targets: list[Record] = []
        self.summary: Record = {}
        self.failures: dict[str, str] = {}  # Wrong values and errors by case, and never slowness.
        self.points: dict[str, Record] = defaultdict(dict)  # To plot, by case and series.
        # Speeds by series, and then by the number of workers. They are plotted in place of points.
        self.curves: dict[str, dict[int, float]] = defaultdict(dict)
        self.projected: dict[str, dict[int, float]] = defaultdict(dict)  # The same, from a model.

    def begin(
        self, title: str, keys: Sequence[str], plotted: Sequence[str], series: Sequence[str] = ()
    ) -> None:
        """Starts a table of these keys of the cases. The plot shows those that are `plotted`."""
        self.title, self.plotted = title, plotted
        self._table = Table(title, ["name", *keys], series)

    def add(self, case: Record, **unrecorded: Any) -> None:
        """Adds a case to the JSON and the table. `unrecorded` keys are shown, and not saved."""
        self.cases.append(case)
        self._table.add(shown := case | unrecorded)
        for key in self.plotted:
            self.points[case["name"]] |= self._table.columns(shown, key)

    def target(self, goal: str, measured: str, met: bool) -> None:
        self.targets.append({"goal": goal, "measured": measured, "met": met})

    def judge(
        self, name: str, value: float | None, bar: float | None, unit: str, at_most: bool = False
    ) -> None:
        """Adds the target that `value` is at least, or at most, `bar`.

        Without a bar there is no target, and without a value it is missed. `unit` follows the
        number, as "times the speed of flox" does. One that starts with % takes fractions.
        """
        if bar is not None:
            scale, unit = (0.01, unit) if unit.startswith("%") else (1, f" {unit}")
            goal = f"{name}: at {'most' if at_most else 'least'} {bar / scale:.3g}{unit}"
            met = value is not None and (value <= bar if at_most else value >= bar)
            measured = "not measured" if value is None else f"{value / scale:,.2f}{unit}"
            self.target(goal, measured, met)


@contextmanager
def noting(errors: dict[str, str], name: str) -> Iterator[None]:
    """Puts an error in `errors` instead of raising it, so that one bad case hides no other."""
    try:
        yield
    except Exception as error:
        errors[name] = " ".join([f"{type(error).__name__}:", *str(error).split()])


def print_list(lines: Iterable[str]) -> None:
    if text := "".join(f"\n- {line}" for line in lines):
        print(text, flush=True)


def ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def describe_axes(axes: tuple[int, ...] | None) -> str:
    if axes is None:
        return "all axes"
    return f"axis {axes[0]}" if len(axes) == 1 else f"axes {axes}"
