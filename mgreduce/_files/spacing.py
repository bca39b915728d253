"""The distance between neighbours along an axis."""

from typing import NamedTuple


class Spacing(NamedTuple):
    step: float
    unit: str | None
