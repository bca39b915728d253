"""The suites of large arrays on a GPU: their cases, and what they are held to."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from mgreduce._bench.arrays import ArraySpec
from mgreduce._bench.groups import GROUPED
from mgreduce._bench.kernels.cases import (
    DRAWN_STATISTICS,
    Case,
    cases_of,
    expression_case,
    with_data_for,
)
from mgreduce._bench.kernels.operations import FIVE_QUANTILES, FUSED, REPRODUCIBLE_SUM
from mgreduce._bench.kernels.peers import PEERS
from mgreduce._bench.oracle import Axes


class Suite(NamedTuple):
    """Bars are shares of the floor's speed. None is no bar."""

    title: str
    cases: list[Case]
    mean: float | None = None  # The bar of the geometric mean.
    worst: float | None = None
    rivals: Sequence[str] = ()  # No case may lag behind the fastest of these peers.
    limits_scratch: bool = False
    # A case's further target, as a name and a bar. Of cases that share one, the slowest counts.
    bar_of: Callable[[Case], tuple[str, float | None]] = lambda case: ("", None)
    must_lead: bool = False  # Whether a case that has such a bar must beat each peer too.
    with_peers: bool = True


def _array(*shape: int, dtype: str = "float32", values: str = "uniform") -> ArraySpec:
    return ArraySpec(shape, dtype, values=values)


def _medians(axes: Sequence[Axes], *shape: int, dtype: str = "float32") -> list[Case]:
    return cases_of(ArraySpec(shape, dtype, values="normal"), "median", axes=axes)


_CUBE, _FLOAT64 = _array(512, 512, 512), _array(256, 512, 512, dtype="float64")
_VIDEO, _TOMOGRAM = _array(90, 1080, 1921, 3, dtype="uint8"), _array(301, 1001, 999, dtype="uint16")
_PARTS: list[Axes] = [(0,), (1,), (2,), (0, 1), (0, 2), (1, 2)]

# Cases of one array are neighbours, so that they can share it.
_SUMS = [
    *cases_of(_CUBE, axes=[None, *_PARTS]),
    *cases_of(_array(100, 100, 32768), axes=_PARTS),
    *cases_of(_array(511, 510, 509), axes=[None, *_PARTS]),
    *cases_of(_array(44739242, 3), axes=[(0,), (1,)]),
    *cases_of(_array(19173961, 7), axes=[(0,)]),
    *cases_of(_array(58254, 64, 36), axes=[(1,)]),
    *cases_of(_array(3, 44739242), axes=[(0,), (1,)]),
    *cases_of(_array(128, 32, 32, 32, 32), axes=[(0, 2, 4), (1, 3)]),
    *cases_of(_FLOAT64),
    *cases_of(_array(1024, 512, 512, dtype="float16")),
    *cases_of(_array(2048, 512, 512, dtype="uint8")),
    *cases_of(_array(1024, 512, 512, dtype="int16")),
]
_EVERYDAY = [
    Case(_VIDEO, (0,), "mean"),
    Case(_VIDEO, (0, 1, 2), "std"),
    Case(_VIDEO, (3,), "max"),
    *cases_of(_TOMOGRAM, "max", "argmax", axes=[(0,)]),
    *cases_of(_TOMOGRAM, "std", axes=[(1,), None]),
    with_data_for("nanstd", _array(730, 361, 721), (0,)),  # Daily fields.
    with_data_for("nanvar", _array(365, 361, 721, dtype="float64"), (1, 2)),
    Case(_array(9, 4001, 4001), (0,), "std"),  # A few exposures.
    Case(_array(91, 109, 91, 150), (3,), "std"),  # A brain scan.
    with_data_for("nanargmax", _CUBE, (0,)),
]
# Three arrays, records of seven fields, and packed tiles, each just over 512 MiB in all.
_MULTI = [
    *cases_of(_array(3, 342, 256, 512), "sum_many"),
    *cases_of(_array(293, 256, 256, 7), "sum_fields"),
    Case(_array(58255, 64, 36), (1,), "sum_packed"),
]
_WHOLE, _FIRST, _LAST = _medians([None, (0,), (2,)], *_CUBE.shape)
_MEDIAN_BARS = {_WHOLE: 0.25, _FIRST: 0.45, _LAST: 0.55}
# Each case, the median of normal data that it is held to, and how many times as long it may take.
RELATIVE_BARS = {
    Case(replace(_CUBE, values=values), base.axes, name, with_peers=False): (base, most)
    for name, values, most in [
        (FIVE_QUANTILES, "normal", 2),
        *(("median", values, 3) for values in ("sorted", "constant", "tied")),
    ]
    for base in (_WHOLE, _LAST)
}
_QUANTILES = [
    *_MEDIAN_BARS,
    *RELATIVE_BARS,
    *_medians([None, (0,)], 1024, 512, 512, dtype="uint16"),
    *_medians([None, (0,)], 256, 512, 512, dtype="float64"),
    *_medians([(0,)], 9, 4001, 4001),
    *_medians([(0,)], 14600, 96, 96),
    *_medians([(2,)], 96, 96, 14600),
]

SUITES = {
    "sum": Suite("The listed sums", _SUMS, 0.94, 0.80, [*PEERS], limits_scratch=True),
    "everyday": Suite("Everyday shapes", _EVERYDAY, 0.82, 0.65, ["jax"]),
    # Its cases are drawn for each run.
    "random": Suite(
        "Random statistics, dtypes, shapes, axes and views", [], 0.82, 0.65, ["jax"], True
    ),
    "family": Suite(
        "The family of statistics",
        cases_of(_CUBE, "max", "argmax", "var", "nanmean", "stats"),
        mean=0.88,
        worst=0.75,
        rivals=[*PEERS],
    ),
    "multi": Suite(
        "Several sums from one read",
        _MULTI,
        bar_of=lambda case: (case.operation, 0.75),
        with_peers=False,
    ),
    "expression": Suite(
        "Statistics of expressions",
        [expression_case(name, _CUBE) for name in FUSED],
        rivals=[*PEERS],
        limits_scratch=True,
        bar_of=lambda case: (case.operation, FUSED[case.operation].bar),
    ),
    "groups": Suite(
        "Bins, labels and windows",
        [Case(replace(_CUBE, dtype=row.dtype), row.axes, name) for name, row in GROUPED.items()],
        bar_of=lambda case: (case.operation, GROUPED[case.operation].bar),
        must_lead=True,
    ),
    "quantiles": Suite(
        "Medians and quantiles", _QUANTILES, bar_of=lambda case: (str(case), _MEDIAN_BARS.get(case))
    ),
    "reproducible": Suite(
        "Reproducible sums",
        cases_of(_CUBE, REPRODUCIBLE_SUM) + cases_of(_FLOAT64, REPRODUCIBLE_SUM),
        mean=0.70,
        worst=0.60,
        bar_of=lambda case: ("All axes", None if case.axes else 0.80),
        with_peers=False,
    ),
    "table": Suite(
        "Every statistic",
        cases_of(_CUBE, *(name for name in DRAWN_STATISTICS if name != "stats")),
        with_peers=False,
    ),
}
