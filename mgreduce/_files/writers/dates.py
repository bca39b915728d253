"""CF times, which are numbers with units such as "days since 1950-01-01", as dates."""

from pathlib import Path

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.writers.layout import Attributes

MIDNIGHT = "T00:00:00"


def is_time(attributes: Attributes) -> bool:
    return " since " in attributes.get("units", "")


def as_dates(values: np.ndarray, attributes: Attributes) -> np.ndarray | None:
    """cftime's dates, and None for NaN. None for them all if the numbers stand for no dates."""
    if not is_time(attributes) or values.dtype.kind not in "iuf":
        return None
    cftime = import_for(Path("Showing dates"), "cftime")
    dates, known = np.full(values.shape, None), np.isfinite(values)
    calendar = attributes.get("calendar", "standard")
    try:
        dates[known] = cftime.num2date(values[known], attributes["units"], calendar)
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
