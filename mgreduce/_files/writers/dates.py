"""CF times, which are numbers with units such as "days since 1950-01-01", as dates."""

from pathlib import Path

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.writers.layout import Attributes

MIDNIGHT = "T00:00:00"


def is_time(attributes: Attributes) -> bool:
    return " since " in attributes.get("units", "")


def cftime_units(attributes: Attributes) -> tuple[str, int]:
    """And how many of the given units make one: xarray writes nanoseconds, which cftime lacks."""
    units = attributes["units"].replace("nanoseconds", "microseconds")
    return units, 1 if units == attributes["units"] else 1000


def as_dates(values: np.ndarray, attributes: Attributes) -> np.ndarray | None:
    """cftime's dates, and None for NaN. None for them all if the numbers stand for no dates."""
    if not is_time(attributes) or values.dtype.kind not in "iuf":
        return None
    cftime = import_for(Path("Showing dates"), "cftime")
    dates, known = np.full(values.shape, None), np.isfinite(values)
    (units, ratio), calendar = cftime_units(attributes), attributes.get("calendar", "standard")
    times = values[known] // ratio if ratio > 1 else values[known]
    try:
        dates[known] = cftime.num2date(times, units, calendar)
    except (OverflowError, TypeError, ValueError):  # Such as months, which have no one length.
        return None
    return dates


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
