"""The arithmetic that turns many measurements into a few figures."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from mgreduce._bench.kernels.measure import Measurement
from mgreduce._bench.report import OURS

TOLERATED_LAG = 0.05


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


def find_lags(measurements: Sequence[Measurement]) -> list[Lag]:
    """The cases in which mgreduce is further behind the fastest peer than is tolerated."""
    lags = []
    for measurement in measurements:
        seconds = measurement.seconds
        if OURS in seconds:
            fastest = min(seconds, key=seconds.__getitem__)
            extra_time = seconds[OURS] / seconds[fastest] - 1
            if extra_time > TOLERATED_LAG:
                lags.append(Lag(str(measurement.case), fastest, extra_time))
    return lags
