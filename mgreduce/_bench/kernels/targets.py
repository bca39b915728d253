"""The few figures that sum up a suite of large arrays, and what they are held to."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

from mgreduce._bench.groups import GROUPED
from mgreduce._bench.kernels.cases import MEDIAN_BARS, RELATIVE_BARS
from mgreduce._bench.kernels.measure import Measurement
from mgreduce._bench.kernels.operations import FUSED
from mgreduce._bench.report import OURS, Target
from mgreduce._bench.table import percent

_TOLERATED_LAG = 0.05
_MAX_SCRATCH_SHARE = 0.01


@dataclass(frozen=True)
class Score:
    """A library's shares of the floor's speed, over the cases that it ran."""

    cases: int
    geometric_mean: float
    worst: float
    worst_case: str


@dataclass(frozen=True)
class Lag:
    case: str
    peer: str
    extra_time: float  # Our time beyond the peer's, as a share of the peer's.


def score_libraries(measurements: Sequence[Measurement]) -> dict[str, Score]:
    shares: dict[str, list[tuple[float, str]]] = {}
    for measurement in measurements:
        for library, share in measurement.shares.items():
            shares.setdefault(library, []).append((share, str(measurement.case)))
    return {
        library: Score(len(cases), geometric_mean(share for share, _ in cases), *min(cases))
        for library, cases in shares.items()
    }


def time_ratios(measurements: Sequence[Measurement]) -> dict[str, float]:
    """For each peer, the geometric mean of our time over its own."""
    ratios: dict[str, list[float]] = {}
    for measurement in measurements:
        for library, seconds in measurement.seconds.items():
            if library != OURS:
                ratios.setdefault(library, []).append(measurement.seconds[OURS] / seconds)
    return {peer: geometric_mean(each) for peer, each in ratios.items()}


def by_density(measurements: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """Memory moves in whole sectors, so a view that skips elements may never reach its floor."""
    return {
        "dense": [each for each in measurements if not each.case.array.skips_elements],
        "skipping": [each for each in measurements if each.case.array.skips_elements],
    }


def find_lags(
    measurements: Sequence[Measurement], peers: Collection[str] | None = None
) -> list[Lag]:
    """The cases in which mgreduce is further behind the fastest of `peers` than is tolerated."""
    lags = []
    for measurement in measurements:
        seconds = {
            name: own
            for name, own in measurement.seconds.items()
            if peers is None or name in (OURS, *peers)
        }
        if OURS in seconds:
            fastest = min(seconds, key=seconds.__getitem__)
            extra_time = seconds[OURS] / seconds[fastest] - 1
            if extra_time > _TOLERATED_LAG:
                lags.append(Lag(str(measurement.case), fastest, extra_time))
    return lags


def sum_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [
        *_shares(measurements, mean=0.94, worst=0.80),
        *_no_lags(measurements),
        *_scratch(measurements),
    ]


def everyday_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [*_shares(measurements, mean=0.82, worst=0.65), *_no_lags(measurements, ["jax"])]


def random_targets(measurements: Sequence[Measurement]) -> list[Target]:
    dense = everyday_targets(by_density(measurements)["dense"])
    return [*(replace(own, goal=f"Dense: {own.goal}") for own in dense), *_scratch(measurements)]


def family_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [*_shares(measurements, mean=0.88, worst=0.75), *_no_lags(measurements)]


def multi_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [
        target
        for name in dict.fromkeys(each.case.operation for each in measurements)
        for target in _worst(name, [m for m in measurements if m.case.operation == name], 0.75)
    ]


def expression_targets(measurements: Sequence[Measurement]) -> list[Target]:
    bars = [(each, FUSED[each.case.operation].bar) for each in measurements]
    return [
        *(own for each, bar in bars if bar for own in _worst(each.case.operation, [each], bar)),
        *_no_lags(measurements),
        *_scratch(measurements),
    ]


def group_targets(measurements: Sequence[Measurement]) -> list[Target]:
    targets = []
    for each in measurements:
        if bar := GROUPED[name := each.case.operation].bar:
            targets += _worst(name, [each], bar)
            if ratios := time_ratios([each]):
                goal, worst = f"{name} ahead of {', '.join(ratios)}", max(ratios.values())
                targets.append(Target(goal, f"{1 / worst:.2f} times as fast", worst < 1))
    return targets


def quantile_targets(measurements: Sequence[Measurement]) -> list[Target]:
    timed, targets = {each.case: each for each in measurements if OURS in each.seconds}, []
    for case, each in timed.items():
        if case in MEDIAN_BARS:
            targets += _worst(str(case), [each], MEDIAN_BARS[case])
        elif case in RELATIVE_BARS and RELATIVE_BARS[case][0] in timed:
            base, most = RELATIVE_BARS[case]
            ratio = each.seconds[OURS] / timed[base].seconds[OURS]
            goal = f"{case} at most {most} times as long as the median of normal data"
            targets.append(Target(goal, f"{ratio:.2f} times", ratio <= most))
    return targets


def reproducible_targets(measurements: Sequence[Measurement]) -> list[Target]:
    whole = [each for each in measurements if each.case.axes is None]
    return [*_worst("All axes", whole, 0.80), *_shares(measurements, mean=0.70, worst=0.60)]


def values_target(measurements: Sequence[Measurement]) -> Target:
    right, total = len(_our_shares(measurements)), len(measurements)
    return Target("Every value right", f"{right} of {total}", right == total)


def _shares(measurements: Sequence[Measurement], mean: float, worst: float) -> list[Target]:
    shares = _our_shares(measurements)
    on_average = [_at_least("Geometric mean", geometric_mean(shares), mean)] if shares else []
    return [*on_average, *_worst("Worst case", measurements, worst)]


def _worst(name: str, measurements: Sequence[Measurement], minimum: float) -> list[Target]:
    shares = _our_shares(measurements)
    return [_at_least(name, min(shares), minimum)] if shares else []


def _our_shares(measurements: Sequence[Measurement]) -> list[float]:
    return [each.shares[OURS] for each in measurements if OURS in each.seconds]


def _at_least(name: str, share: float, minimum: float) -> Target:
    goal = f"{name} at least {minimum:.0%} of the floor's speed"
    return Target(goal, percent(share), share >= minimum)


def _no_lags(measurements: Sequence[Measurement], only: Collection[str] = ()) -> list[Target]:
    timed = [name for name in score_libraries(measurements) if name != OURS]
    peers = [name for name in timed if name in (only or timed)]
    lags = find_lags(measurements, peers)
    rival = f"{'the fastest of ' * (len(peers) > 1)}{', '.join(peers)}"
    goal = f"No case over {_TOLERATED_LAG:.0%} behind {rival}"
    return [Target(goal, f"{len(lags)} behind", not lags)] if peers else []


def _scratch(measurements: Sequence[Measurement]) -> list[Target]:
    shares = [each.scratch_share for each in measurements if each.scratch_share is not None]
    goal = f"Scratch, partials included, at most {_MAX_SCRATCH_SHARE:.0%} of the input"
    return [Target(goal, percent(max(shares)), max(shares) <= _MAX_SCRATCH_SHARE)] if shares else []
