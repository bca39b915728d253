"""Finds a statistic by its name: one that `functions` declares, a percentile, or a private one."""

import re
from collections.abc import Sequence
from functools import partial

import numpy as np

from mgreduce._api import functions, recipes
from mgreduce._api.statistic import Statistic

STATISTICS = functions.OF_ONE_ARRAY
# These take two arrays, so `stats` and the command don't offer them.
PAIR_STATISTICS = functions.OF_TWO_ARRAYS

TALLY = Statistic("tally", ("dtype", "weights"), recipes.tally)  # what a histogram holds
RUN_LENGTH = Statistic("run_lengths", (), recipes.run_length)
_QUANTILE = Statistic("quantile", ("dtype", "method"), recipes.quantiles)
_VDOT = Statistic("vdot", ("dtype",), recipes.dot_product)
_ROUNDED_NORMS = "the norms that take a power or a complex magnitude"
_NORM = Statistic("norm", ("dtype", "ord", "mean"), recipes.norm, irreproducible=_ROUNDED_NORMS)
_LINE = Statistic("linregress", ("weights",), recipes.regression)
_NAN_FORMS = _QUANTILE.nan_form(), _LINE.nan_form()
# Only their own functions reach these.
UNLISTED = PAIR_STATISTICS | {
    row.name: row for row in (TALLY, RUN_LENGTH, _VDOT, _NORM, _QUANTILE, _LINE, *_NAN_FORMS)
}

PERCENTILE_NAMES = "median, nanmedian, or a percentile such as p95 or nanp99.9"
NO_WEIGHTS = "A median or a quantile takes no weights. Compute it in a separate call."


def selects(name: str) -> bool:
    """Whether `name` is a median or a percentile, which is selected and not accumulated."""
    return isinstance(name, str) and _PERCENTILE.fullmatch(name) is not None


_PERCENTILE = re.compile(r"(?:nan)?(?:median|p([0-9]+(?:\.[0-9]+)?)|q(0\.[0-9]+|1\.0))")


def name_of_share(q: float) -> str:
    """A name for exactly this quantile, such as "q0.25". No percentile divided by 100 gives 1/3.

    These names serve the xarray accessor, and also take a `dtype`. They always have a point, so
    that "q1", which a user may write for the first quartile, stays unknown.
    """
    return f"q{np.format_float_positional(abs(q), trim='0')}"


def is_share(name: str) -> bool:
    """Whether `name` comes from `name_of_share`, with or without the prefix "nan"."""
    return selects(name) and name.removeprefix("nan").startswith("q")


def share_of(name: str) -> float:
    """The q, from 0 to 1, of a name that `selects`."""
    match = _PERCENTILE.fullmatch(name)
    assert match is not None
    percent, share = match.groups()
    return float(share) if share else float(percent or 50) / 100


def check_takes_weights(names: Sequence[str]) -> None:
    """Refuses weights that none of the statistics takes, or that one would wrongly ignore.

    Extremes, counts, `any` and `all` ask which values there are, so they may stand beside
    weighted statistics.
    """
    if any(map(selects, names)):
        raise ValueError(NO_WEIGHTS)
    if {"prod", "nanprod"}.intersection(names):
        raise ValueError("A product takes no weights. Compute it in a separate call.")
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
    cell_method = "median" if name.endswith("median") else None
    return Statistic(name, keywords, recipe, name.startswith("nan"), "value", cell_method)
