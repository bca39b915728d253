"""Numbers, labels and tables as text."""

from collections.abc import Sequence

import numpy as np

from mgreduce._files.writers.dates import date_texts
from mgreduce._files.writers.layout import OutputAxis

NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def as_text(values: np.ndarray) -> list[str]:
    """The fewest digits that give each value back in its own dtype."""
    return [NON_FINITE.get(text, text) for text in map(str, values)]


def label_texts(axis: OutputAxis, at: np.ndarray) -> list[str]:
    labels = axis.labels(at)
    return date_texts(labels, axis.attributes) or as_text(labels)


def aligned(rows: Sequence[Sequence[str]], side: str = "<") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for width in widths]
    return "".join("  ".join(map(format, row, formats)).rstrip() + "\n" for row in rows)
