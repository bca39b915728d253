"""Numbers, dates, labels and tables as text."""

from collections.abc import Sequence

import numpy as np

from mgreduce._files import times
from mgreduce._files.writers.layout import Attributes, OutputAxis

MIDNIGHT = "T00:00:00"
NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def as_text(values: np.ndarray) -> list[str]:
    """The fewest digits that give each value back in its own dtype."""
    return [NON_FINITE.get(text, text) for text in map(str, values)]


def as_dates(values: np.ndarray, attributes: Attributes) -> np.ndarray | None:
    """cftime's dates, with None for NaN. Returns None if the numbers are not times."""
    return times.as_dates(values, attributes.get("units"), attributes.get("calendar"))


def date_texts(
    values: np.ndarray, attributes: Attributes, is_brief: bool = True
) -> list[str] | None:
    """CF times in ISO 8601. Brief ones have no time of day if all are at midnight."""
    if (dates := as_dates(values, attributes)) is None:
        return None
    texts = ["NaT" if date is None else date.isoformat() for date in dates]
    if is_brief and all(text.endswith((MIDNIGHT, "NaT")) for text in texts):
        return [text.removesuffix(MIDNIGHT) for text in texts]
    return texts


def label_texts(axis: OutputAxis, at: np.ndarray) -> list[str]:
    labels = axis.labels(at)
    return date_texts(labels, axis.attributes) or as_text(labels)


def aligned(rows: Sequence[Sequence[str]], side: str = "<") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for width in widths]
    return "".join("  ".join(map(format, row, formats)).rstrip() + "\n" for row in rows)
