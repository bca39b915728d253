"""What each suite of large arrays is held to."""

from collections.abc import Sequence
from statistics import geometric_mean

from mgreduce._bench.kernels.measure import Measurement
from mgreduce._bench.kernels.summary import TOLERATED_LAG, by_density, find_lags, score_libraries
from mgreduce._bench.report import OURS, Target
from mgreduce._bench.table import percent

_MAX_SCRATCH_SHARE = 0.01


def sum_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [
        *_shares(measurements, mean=0.94, worst=0.80),
        *_no_lags(measurements),
        *_scratch(measurements),
    ]


def random_targets(measurements: Sequence[Measurement]) -> list[Target]:
    dense = by_density(measurements)["dense"]
    return [*_worst("Worst dense case", dense, 0.50), *_scratch(measurements)]


def family_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [*_shares(measurements, mean=0.88, worst=0.75), *_no_lags(measurements)]


def multi_targets(measurements: Sequence[Measurement]) -> list[Target]:
    return [
        target
        for name in dict.fromkeys(each.case.operation for each in measurements)
        for target in _worst(name, [m for m in measurements if m.case.operation == name], 0.75)
    ]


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


def _no_lags(measurements: Sequence[Measurement]) -> list[Target]:
    peers = [name for name in score_libraries(measurements) if name != OURS]
    lags = find_lags(measurements)
    goal = f"No case over {TOLERATED_LAG:.0%} behind the fastest of {', '.join(peers)}"
    return [Target(goal, f"{len(lags)} behind", not lags)] if peers else []


def _scratch(measurements: Sequence[Measurement]) -> list[Target]:
    shares = [each.scratch_share for each in measurements if each.scratch_share is not None]
    goal = f"Scratch, partials included, at most {_MAX_SCRATCH_SHARE:.0%} of the input"
    return [Target(goal, percent(max(shares)), max(shares) <= _MAX_SCRATCH_SHARE)] if shares else []
