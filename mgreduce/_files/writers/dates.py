"""CF times, which are numbers with units such as "days since 1950-01-01", as dates."""

import numpy as np

from mgreduce._files import times
from mgreduce._files.writers.layout import Attributes

MIDNIGHT = "T00:00:00"


def as_dates(values: np.ndarray, attributes: Attributes) -> np.ndarray | None:
    """cftime's dates, and None for NaN. None for them all if the numbers stand for no dates."""
    return times.as_dates(values, attributes.get("units"), attributes.get("calendar"))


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
