"""What a benchmark finds: printed as Markdown as it goes, and kept for the JSON and the plot."""

import argparse
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mgreduce._bench.machine import library_versions
from mgreduce._bench.table import Table, print_list

JSON_VERSION = 1
OURS, OUR_GRAPH, DASK_ARRAY = "mgreduce", "mgreduce by dask.compute", "dask.array"

Record = dict[str, Any]  # An object of the JSON.


class Settings(argparse.Namespace):
    """A benchmark's options, which the JSON records under the same names."""

    @property
    def on_gpu(self) -> bool:
        return self.workers != "cpu"


@contextmanager
def noting(errors: dict[str, str], name: str) -> Iterator[None]:
    """Puts an error in `errors` instead of raising it, so that one bad case hides no other."""
    try:
        yield
    except Exception as error:
        errors[name] = " ".join([f"{type(error).__name__}:", *str(error).split()])


class Sheet:
    """One suite's part of the report."""

    def __init__(self) -> None:
        self.cases: list[Record] = []
        self.targets: list[Record] = []
        self.summary: Record = {}
        self.failures: dict[str, str] = {}  # Wrong values and errors by case, and never slowness.
        self.title = self.unit = ""
        self.points: dict[str, Mapping[str, float | None]] = {}  # To plot, by case and series.
        # To plot instead: speed-ups by library and axes, and then by the number of workers.
        self.curves: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)

    def begin(self, title: str, unit: str) -> None:
        """Starts a table. `unit` is that of the plot's points."""
        self.title, self.unit, self._table = title, unit, Table(title)

    def add(self, case: Record, cells: Mapping[str, str], points: Mapping[str, Any]) -> None:
        """Takes a case as the JSON, the table and the plot each show it."""
        self.cases.append(case)
        self._table.add({"Case": case["name"], **cells})
        self.points[case["name"]] = points

    def target(self, goal: str, measured: str, met: bool) -> None:
        self.targets.append({"goal": goal, "measured": measured, "met": met})

    def judge(
        self,
        goal: str,
        value: float | None,
        show: Callable[[float], str] = "{:.2f} times".format,
        least: float = -math.inf,
        most: float = math.inf,
    ) -> None:
        """Adds the target that `value` lies within bounds. None, for no measurement, misses it."""
        met = value is not None and least <= value <= most
        self.target(goal, "not measured" if value is None else show(value), met)


class Report:
    def __init__(self, benchmark: str, settings: Settings) -> None:
        self.benchmark, self.settings, self.device = benchmark, settings, ""
        self.sheets = {name: Sheet() for name in settings.suites}

    def print_summary(self) -> None:
        table = Table(f"Targets on {self.device}")
        for name, sheet in self.sheets.items():
            for target in sheet.targets:
                cells = {"Suite": name, "Target": target["goal"], "Measured": target["measured"]}
                table.add(cells | {"Met": "yes" if target["met"] else "NO"})
        libraries = ", ".join(map(" ".join, library_versions().items()))
        failures = [text for sheet in self.sheets.values() for text in _failures(sheet)]
        print_list([libraries, *(f"FAILED {text}" for text in failures)])

    def to_json(self) -> str:
        suites = {
            name: {key: getattr(sheet, key) for key in ("cases", "targets", "summary")}
            | {"failures": _failures(sheet)}
            for name, sheet in self.sheets.items()
        }
        document = {
            "version": JSON_VERSION,
            "benchmark": self.benchmark,
            "device": self.device,
            "libraries": library_versions(),
            "settings": vars(self.settings),
            "suites": suites,
        }
        return json.dumps(document, indent=2, allow_nan=False) + "\n"


def _failures(sheet: Sheet) -> list[str]:
    return [f"{case}: {error}" for case, error in sheet.failures.items()]
