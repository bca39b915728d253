"""Runs a suite that times large arrays against the floor, and prints and sums up its cases."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import NamedTuple

from mgreduce._bench.kernels.cases import Case
from mgreduce._bench.kernels.libraries import Peer
from mgreduce._bench.kernels.measure import Measurement, measure_cases
from mgreduce._bench.kernels.targets import (
    by_density,
    find_lags,
    score_libraries,
    time_ratios,
    values_target,
)
from mgreduce._bench.report import OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import (
    microseconds,
    percent,
    print_header,
    print_heading,
    print_list,
    print_row,
)


class Suite(NamedTuple):
    title: str
    cases: Sequence[Case]
    targets: Callable[[Sequence[Measurement]], list[Target]]
    peers: Mapping[str, Peer]


def run_suite(suite: Suite) -> SuiteResult:
    title, cases, targets, peers = suite
    measurements = _tabulate(title, measure_cases(cases, peers), [OURS, *peers])
    return _conclude(title, measurements, [*targets(measurements), values_target(measurements)])


def _tabulate(
    title: str, measurements: Iterable[Measurement], libraries: Sequence[str]
) -> list[Measurement]:
    print_heading(title)
    print_header(["Case", "Floor µs", *(f"{name} µs (share)" for name in libraries), "Scratch"])
    finished = []
    for measurement in measurements:
        times = [_time_cell(measurement, name) for name in libraries]
        scratch = "" if measurement.scratch_share is None else percent(measurement.scratch_share)
        floor = microseconds(measurement.floor_seconds) if measurement.floor_seconds else ""
        print_row([str(measurement.case), floor, *times, scratch])
        finished.append(measurement)
    return finished


def _time_cell(measurement: Measurement, library: str) -> str:
    if library in measurement.seconds:
        share = percent(measurement.shares[library])
        idiom = f" by {measurement.idioms[library]}" if library in measurement.idioms else ""
        return f"{microseconds(measurement.seconds[library])} ({share}){idiom}"
    return f"FAILED {measurement.failure}" if library == OURS else "not run"


def _conclude(
    title: str, measurements: Sequence[Measurement], targets: list[Target]
) -> SuiteResult:
    scores = {kind: score_libraries(group) for kind, group in by_density(measurements).items()}
    lags = find_lags(measurements)
    ratios = time_ratios(measurements)
    bandwidths = [each.bandwidth / 1e9 for each in measurements if each.bandwidth] or [0.0]
    print_list(
        [
            f"The read-only kernel reached {min(bandwidths):,.0f} to {max(bandwidths):,.0f} GB/s.",
            *(
                f"{library}, {score.cases} {kind}: geometric mean {percent(score.geometric_mean)}, "
                f"worst {percent(score.worst)} ({score.worst_case})"
                for kind, libraries in scores.items()
                for library, score in libraries.items()
            ),
            *(
                f"{OURS} takes {ratio:.2f} times as long as {peer}"
                for peer, ratio in ratios.items()
            ),
            *(f"{percent(lag.extra_time)} behind {lag.peer}: {lag.case}" for lag in lags),
            *(
                f"{peer} can't run {measurement.case}. {reason}"
                for measurement in measurements
                for peer, reason in measurement.skipped.items()
            ),
        ]
    )
    summary = {
        kind: {library: asdict(score) for library, score in libraries.items()}
        for kind, libraries in scores.items()
    }
    return SuiteResult(
        cases=[measurement.to_record() for measurement in measurements],
        chart=_chart(title, measurements),
        targets=targets,
        summary={**summary, "time_ratios": ratios, "behind": [asdict(lag) for lag in lags]},
        failures=[f"{each.case}: {each.failure}" for each in measurements if each.failure],
    )


def _chart(title: str, measurements: Sequence[Measurement]) -> Chart:
    return Chart(
        title,
        "Share of the floor's speed",
        [str(measurement.case) for measurement in measurements],
        {
            library: [measurement.shares.get(library) for measurement in measurements]
            for library in dict.fromkeys([OURS, *score_libraries(measurements)])
        },
    )
