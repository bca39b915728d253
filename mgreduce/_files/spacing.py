"""The distance between neighbours along an axis."""

import math
from typing import Any, NamedTuple

from mgreduce._files.errors import printable

NO_UNITS = ("", "pixel", "pixels", "px", "unknown")


class Spacing(NamedTuple):
    step: float
    unit: str | None


def stated_spacing(step: Any, unit: object) -> Spacing | None:
    """None for a damaged step, and for the 1 with no unit that programs write by default."""
    try:
        # Through text, so that a float32 of 0.1 stays 0.1.
        length = abs(float(str(step)))
    except ValueError:
        return None
    name = printable(unit or "").strip()
    spacing = Spacing(length, None if name.lower() in NO_UNITS else name)
    return spacing if 0 < length < math.inf and spacing != (1, None) else None
