"""Numbers as text."""

import numpy as np

NON_FINITE = {"nan": "NaN", "inf": "Infinity", "-inf": "-Infinity"}


def as_text(values: np.ndarray) -> list[str]:
    """The fewest digits that give each value back in its own dtype."""
    return [NON_FINITE.get(text, text) for text in map(str, values)]
