"""CF times, which are numbers with units such as "days since 1950-01-01", as dates."""

from datetime import timedelta
from pathlib import Path

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.times import Spelling, is_time
from mgreduce._files.writers.layout import Attributes

MIDNIGHT = "T00:00:00"
# A millisecond, a second, a minute and an hour.
ROUND_MICROSECONDS = (10**3, 10**6, 60 * 10**6, 3600 * 10**6)


def as_dates(values: np.ndarray, attributes: Attributes) -> np.ndarray | None:
    """cftime's dates, and None for NaN. None for them all if the numbers stand for no dates."""
    if not is_time(attributes.get("units")) or values.dtype.kind not in "iuf":
        return None
    cftime = import_for(Path("Showing dates"), "cftime")
    dates, known = np.full(values.shape, None), np.isfinite(values)
    try:
        units, calendar = Spelling.of(attributes["units"]), attributes.get("calendar", "standard")
        times = values[known] // units.ratio if units.ratio > 1 else values[known]
        if times.dtype.kind == "f":
            epoch, later = cftime.num2date([0, 1], str(units), calendar)
            times = _roundest(times, (later - epoch) / timedelta(microseconds=1))
            units = units._replace(unit="microseconds")
        dates[known] = cftime.num2date(times, str(units), calendar)
    except (ArithmeticError, TypeError, ValueError):  # Such as months, which have no one length.
        return None
    return dates


def _roundest(times: np.ndarray, tick: float) -> np.ndarray:
    """The roundest microsecond that each float stands for: 5/24 of a day is not 04:59:59.9996."""
    with np.errstate(over="raise", invalid="raise"):
        product = times.astype(np.float64) * tick
        found = nearest = np.rint(product).astype(np.int64)
    doubt = np.spacing(abs(times)).astype(np.float64) * tick / 2 + np.spacing(abs(product)) + 1
    for step in ROUND_MICROSECONDS:
        rounded = (nearest + step // 2) // step * step
        found = np.where(abs(rounded - nearest) < doubt, rounded, found)
    return found


def date_texts(
    values: np.ndarray, attributes: Attributes, is_brief: bool = True
) -> list[str] | None:
    """ISO 8601. If brief, with no time of day where all are at midnight."""
    if (dates := as_dates(values, attributes)) is None:
        return None
    texts = ["NaT" if date is None else date.isoformat() for date in dates]
    if is_brief and all(text.endswith((MIDNIGHT, "NaT")) for text in texts):
        return [text.removesuffix(MIDNIGHT) for text in texts]
    return texts
