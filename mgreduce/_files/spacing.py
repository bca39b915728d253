"""The distance between neighbours along an axis."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from mgreduce._files.errors import printable

NO_UNITS = ("", "pixel", "pixels", "px", "unknown")
# Pixel sizes are often typed in, with three digits.
SIZE_TOLERANCE = 0.01
# Each unit in metres. They are spelled as in ImageJ, OME and CF, in lower case and singular.
METRES = {
    **dict.fromkeys(("km", "kilometer", "kilometre"), 1e3),
    **dict.fromkeys(("m", "meter", "metre"), 1),
    "inch": 0.0254,
    **dict.fromkeys(("cm", "centimeter", "centimetre"), 1e-2),
    **dict.fromkeys(("mm", "millimeter", "millimetre"), 1e-3),
    **dict.fromkeys(("µm", "μm", "um", "micron", "micrometer", "micrometre"), 1e-6),
    **dict.fromkeys(("nm", "nanometer", "nanometre"), 1e-9),
    **dict.fromkeys(("å", "angstrom"), 1e-10),
}


class Spacing(NamedTuple):
    step: float
    unit: str | None

    def fits(self, other: "Spacing") -> bool:
        """Whether the two agree to within rounding, or have units that don't compare."""
        ratio = 1 if self.unit == other.unit else metres_in(other.unit) / metres_in(self.unit)
        return not abs(other.step * ratio / self.step - 1) > SIZE_TOLERANCE


def common_spacing(spacings: Iterable[Spacing | None]) -> Spacing | None:
    """The first spacing that is not None, if all the others agree with it."""
    stated = list(filter(None, spacings))
    return stated[0] if stated and all(map(stated[0].fits, stated)) else None


def metres_in(unit: str | None) -> float:
    """The unit's length in metres, or NaN if it is no known unit of length."""
    name = (unit or "").lower()
    # A short name that ends in s is a time, such as ms.
    return METRES.get(name.removesuffix("s") if len(name) > 3 else name, math.nan)


def stated_spacing(step: Any, unit: object) -> Spacing | None:
    """A header's spacing, or None if it is damaged or is the default of 1 with no unit."""
    try:
        # It goes through text, so that a float32 of 0.1 stays 0.1.
        length = abs(float(str(step)))
    except ValueError:
        return None
    name = printable(unit or "").strip()
    spacing = Spacing(length, None if name.lower() in NO_UNITS else name)
    return spacing if 0 < length < math.inf and spacing != (1, None) else None
