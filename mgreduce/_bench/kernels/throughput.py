"""The suites that time large arrays against the floor: `sum` and `random`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict

from mgreduce._bench.kernels.cases import random_cases, sum_cases
from mgreduce._bench.kernels.libraries import Peer
from mgreduce._bench.kernels.measure import Measurement, measure_cases
from mgreduce._bench.kernels.summary import TOLERATED_LAG, find_lags, score_libraries
from mgreduce._bench.report import OURS, Chart, SuiteResult, Target
from mgreduce._bench.table import (
    microseconds,
    percent,
    print_header,
    print_heading,
    print_list,
    print_row,
)

_MIN_MEAN_SHARE = 0.94
_MIN_LISTED_SHARE = 0.80
_MIN_DRAWN_SHARE = 0.50
_MAX_SCRATCH_SHARE = 0.01


def run_sum_suite(peers: Mapping[str, Peer]) -> SuiteResult:
    title = "The listed sums"
    measurements = _tabulate(title, measure_cases(sum_cases(), peers), [OURS, *peers])
    return _conclude(title, measurements, listed_targets(measurements))


def run_random_suite(peers: Mapping[str, Peer], seed: int, count: int) -> SuiteResult:
    title = f"Random shapes, axes and views (seed {seed})"
    measurements = _tabulate(title, measure_cases(random_cases(seed, count), peers), [OURS, *peers])
    return _conclude(title, measurements, drawn_targets(measurements))


def listed_targets(measurements: Sequence[Measurement]) -> list[Target]:
    scores = score_libraries(measurements)
    ours = scores.pop(OURS, None)
    if ours is None:
        return []
    targets = [
        _at_least("Geometric mean", ours.geometric_mean, _MIN_MEAN_SHARE),
        _at_least("Worst case", ours.worst, _MIN_LISTED_SHARE),
    ]
    if scores:
        lags = find_lags(measurements)
        goal = f"No case over {TOLERATED_LAG:.0%} behind the fastest of {', '.join(scores)}"
        targets.append(Target(goal, f"{len(lags)} behind", not lags))
    return targets


def drawn_targets(measurements: Sequence[Measurement]) -> list[Target]:
    ours = score_libraries(_by_density(measurements)["dense"]).get(OURS)
    return [_at_least("Worst dense case", ours.worst, _MIN_DRAWN_SHARE)] if ours else []


def _at_least(name: str, share: float, minimum: float) -> Target:
    goal = f"{name} at least {minimum:.0%} of the floor's speed"
    return Target(goal, percent(share), share >= minimum)


def _common_targets(measurements: Sequence[Measurement]) -> list[Target]:
    right = sum(measurement.failure is None for measurement in measurements)
    total = len(measurements)
    targets = [Target("Every value right", f"{right} of {total}", right == total)]
    scratch = [each.scratch_share for each in measurements if each.scratch_share is not None]
    if scratch:
        goal = f"Scratch, partials included, at most {_MAX_SCRATCH_SHARE:.0%} of the input"
        targets.append(Target(goal, percent(max(scratch)), max(scratch) <= _MAX_SCRATCH_SHARE))
    return targets


def _by_density(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Memory moves in whole sectors, so a view that skips elements may never reach its floor."""
    return {
        "dense": [each for each in measurements if not each.case.array.skips_elements],
        "skipping": [each for each in measurements if each.case.array.skips_elements],
    }


def _tabulate(
    title: str, measurements: Iterable[Measurement], libraries: Sequence[str]
) -> list[Measurement]:
    print_heading(title)
    print_header(["Case", "Floor µs", *(f"{name} µs (share)" for name in libraries), "Scratch"])
    finished = []
    for measurement in measurements:
        times = [_time_cell(measurement, name) for name in libraries]
        scratch = "" if measurement.scratch_share is None else percent(measurement.scratch_share)
        print_row([str(measurement.case), microseconds(measurement.floor_seconds), *times, scratch])
        finished.append(measurement)
    return finished


def _time_cell(measurement: Measurement, library: str) -> str:
    if library in measurement.seconds:
        share = percent(measurement.shares[library])
        return f"{microseconds(measurement.seconds[library])} ({share})"
    return f"FAILED {measurement.failure}" if library == OURS else "not run"


def _conclude(
    title: str, measurements: Sequence[Measurement], targets: list[Target]
) -> SuiteResult:
    scores = {kind: score_libraries(group) for kind, group in _by_density(measurements).items()}
    lags = find_lags(measurements)
    bandwidths = [measurement.bandwidth / 1e9 for measurement in measurements]
    print_list(
        [
            f"The read-only kernel reached {min(bandwidths):,.0f} to {max(bandwidths):,.0f} GB/s.",
            *(
                f"{library}, {score.cases} {kind}: geometric mean {percent(score.geometric_mean)}, "
                f"worst {percent(score.worst)} ({score.worst_case})"
                for kind, libraries in scores.items()
                for library, score in libraries.items()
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
        targets=[*targets, *_common_targets(measurements)],
        summary={**summary, "behind": [asdict(lag) for lag in lags]},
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
