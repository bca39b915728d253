"""What a benchmark command found, as data for the closing summary, JSON and the plot."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from mgreduce._bench.table import print_header, print_heading, print_list, print_row

JSON_VERSION = 1

OURS = "mgreduce"
OUR_GRAPH = "mgreduce by dask.compute"
DASK_ARRAY = "dask.array"


@dataclass(frozen=True)
class Target:
    goal: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Chart:
    """One value for each label in each series, or None where there is none."""

    title: str
    unit: str
    labels: list[str]
    series: dict[str, list[float | None]]


@dataclass(frozen=True)
class Curves:
    """Speed-ups against the number of workers. A library's colour is the same for all axes."""

    title: str
    speed_ups: dict[tuple[str, str], dict[int, float]]  # By library and axes, then by workers.


@dataclass(frozen=True)
class SuiteResult:
    cases: list[dict[str, Any]]
    chart: Chart | Curves
    targets: list[Target]
    summary: dict[str, Any] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)  # Wrong values and errors, never slowness.


@dataclass(frozen=True)
class Report:
    benchmark: str
    device: str
    libraries: dict[str, str]
    settings: dict[str, Any]
    suites: dict[str, SuiteResult]

    @property
    def failures(self) -> list[str]:
        return [failure for suite in self.suites.values() for failure in suite.failures]

    def to_json(self) -> str:
        document = {"version": JSON_VERSION, **asdict(self)}
        for suite in document["suites"].values():
            del suite["chart"]
        return json.dumps(document, indent=2, allow_nan=False) + "\n"

    def print_summary(self) -> None:
        print_heading(f"Targets on {self.device}")
        print_header(["Suite", "Target", "Measured", "Met"])
        for name, suite in self.suites.items():
            for target in suite.targets:
                print_row([name, target.goal, target.measured, "yes" if target.met else "NO"])
        libraries = ", ".join(f"{name} {version}" for name, version in self.libraries.items())
        print_list([libraries, *(f"FAILED {failure}" for failure in self.failures)])
