"""The one table of statistics. The functions, tests, benchmarks and reference all read it."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from mgreduce._api import recipes
from mgreduce._api.recipe_types import Data, Recipe


class Statistic(NamedTuple):
    name: str
    summary: str
    keywords: tuple[str, ...]  # beyond those that every statistic takes
    recipe: Callable[[Data], Recipe]
    skips_nan: bool = False

    def nan_form(self, *keywords: str) -> "Statistic":
        summary = f"{self.summary}, skipping NaN"
        return Statistic(f"nan{self.name}", summary, self.keywords + keywords, self.recipe, True)

    def both_forms(self) -> tuple["Statistic", "Statistic"]:
        return self, self.nan_form()


_TOTAL = ("dtype", "initial", "min_count")
_MEAN = ("dtype", "weights")
_VARIANCE = ("dtype", "weights", "ddof", "correction", "mean")

_WITH_NAN_FORMS = [
    Statistic("sum", "Sum", (*_TOTAL, "weights"), partial(recipes.total, multiplies=False)),
    Statistic("prod", "Product", _TOTAL, partial(recipes.total, multiplies=True)),
    Statistic("mean", "Arithmetic mean", _MEAN, recipes.mean),
    Statistic("var", "Variance", _VARIANCE, partial(recipes.variance, root=False)),
    Statistic("std", "Standard deviation", _VARIANCE, partial(recipes.variance, root=True)),
    Statistic("rms", "Root of the mean squared magnitude", _MEAN, recipes.root_mean_square),
    Statistic("skew", "Skewness", ("weights", "bias"), recipes.skewness),
    Statistic("kurtosis", "Kurtosis", ("weights", "fisher", "bias"), recipes.kurtosis),
    Statistic("min", "Minimum", ("initial",), partial(recipes.extremum, largest=False)),
    Statistic("max", "Maximum", ("initial",), partial(recipes.extremum, largest=True)),
]
_POSITIONS = [
    Statistic("argmin", "Index of the first minimum", (), partial(recipes.position, largest=False)),
    Statistic("argmax", "Index of the first maximum", (), partial(recipes.position, largest=True)),
]
_OTHERS = [
    Statistic(
        "average", "Weighted mean", ("weights", "returned"), partial(recipes.mean, strict=True)
    ),
    Statistic("ptp", "Maximum minus minimum", (), recipes.peak_to_peak),
    Statistic("any", "Whether any value is true", (), partial(recipes.truth, of_all=False)),
    Statistic("all", "Whether every value is true", (), partial(recipes.truth, of_all=True)),
    Statistic(
        "count",
        "Number of values that are not NaN or masked",
        (),
        partial(recipes.count, nonzero=False),
        skips_nan=True,
    ),
    Statistic(
        "count_nonzero",
        "Number of values that are not zero",
        (),
        partial(recipes.count, nonzero=True),
    ),
]

STATISTICS = {
    statistic.name: statistic
    for statistic in [
        *_WITH_NAN_FORMS,
        *_POSITIONS,
        *_OTHERS,
        *(plain.nan_form() for plain in _WITH_NAN_FORMS),
        *(plain.nan_form("fill_value") for plain in _POSITIONS),
    ]
}

_OF_PAIRS = [
    Statistic("cov", "Covariance", ("weights", "ddof"), recipes.covariance),
    Statistic("corr", "Pearson's correlation", ("weights",), recipes.correlation),
]
# These take two arrays, so `stats` and the command don't offer them.
PAIR_STATISTICS = {
    statistic.name: statistic
    for statistic in [*_OF_PAIRS, *(plain.nan_form() for plain in _OF_PAIRS)]
}

# What a histogram holds.
TALLY = Statistic(
    "tally", "Number of values, or sum of weights", ("dtype", "weights"), recipes.tally
)
RUN_LENGTH = Statistic("run_lengths", "Number of true values at the end", (), recipes.run_length)
_QUANTILE = Statistic("quantile", "Quantiles", ("dtype", "q", "method"), recipes.quantiles)
_VDOT = Statistic("vdot", "Sum of products", ("dtype",), recipes.dot_product)
_NORM = Statistic("norm", "Vector norm", ("dtype", "ord", "mean"), recipes.norm)
_LINE = Statistic("linregress", "Least-squares line", ("weights",), recipes.regression)
# Only their own functions reach these.
UNLISTED = PAIR_STATISTICS | {
    row.name: row
    for row in (TALLY, RUN_LENGTH, _VDOT, _NORM, *_QUANTILE.both_forms(), *_LINE.both_forms())
}

PERCENTILE_NAMES = "median, nanmedian, or a percentile such as p95 or nanp99.9"
NO_WEIGHTS = "A median or a quantile takes no weights. Compute it in a call of its own, without."


def selects(name: str) -> bool:
    """Whether it names a median or a percentile."""
    return isinstance(name, str) and _PERCENTILE.fullmatch(name) is not None


_PERCENTILE = re.compile(r"(?:nan)?(?:median|p([0-9]+(?:\.[0-9]+)?)|q(0\.[0-9]+|1\.0))")


def name_of_share(q: float) -> str:
    """A name for exactly this quantile, such as "q0.25". No percentile divided by 100 gives 1/3.

    These names serve the xarray accessor, and also take a `dtype`. They always have a point, so
    that "q1", which a user may write for the first quartile, stays unknown.
    """
    return f"q{np.format_float_positional(abs(q), trim='0')}"


def is_share(name: str) -> bool:
    """Whether it is from `name_of_share`, or is the form of such a name that skips NaN."""
    return selects(name) and name.removeprefix("nan").startswith("q")


def share_of(name: str) -> float:
    """The q, from 0 to 1, of a name that `selects`."""
    found = _PERCENTILE.fullmatch(name)
    assert found is not None
    percent, share = found.groups()
    return float(share) if share else float(percent or 50) / 100


def check_takes_weights(names: Sequence[str]) -> None:
    """Refuses weights that none of the statistics takes, or that one would wrongly ignore.

    Extremes, counts, `any` and `all` ask which values there are, so they may stand beside
    weighted statistics.
    """
    if any(map(selects, names)):
        raise ValueError(NO_WEIGHTS)
    if {"prod", "nanprod"}.intersection(names):
        raise ValueError("A product takes no weights. Compute it in a call of its own, without.")
    if not any("weights" in look_up(name).keywords for name in names):
        raise ValueError(f"weights was given, but none of {', '.join(names)} takes it")


def look_up(name: str) -> Statistic:
    if isinstance(name, str) and name in STATISTICS:
        return STATISTICS[name]
    if isinstance(name, str) and name in PAIR_STATISTICS:
        raise ValueError(f"{name} takes two arrays. Call mgreduce.{name}(a, b).")
    if not selects(name):
        choices = f"{', '.join(STATISTICS)}, {PERCENTILE_NAMES}"
        raise ValueError(f"Unknown statistic {name!r}. Choose from: {choices}.")
    if (q := share_of(name)) > 1:
        raise ValueError(f"Percentiles must be in the range [0, 100], and {name} isn't")
    keywords = ("method", "dtype") if is_share(name) else ("method",)
    recipe = partial(recipes.quantiles, q=q)
    return Statistic(name, f"Percentile {100 * q:g}", keywords, recipe, name.startswith("nan"))
