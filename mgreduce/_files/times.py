"""CF times of several files, counted in one unit from one epoch. cftime knows the calendars."""

import re
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from mgreduce._files.contents import Variable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray

# cftime passes over what it cannot parse, such as an hour with no minutes, or one after two spaces.
UNITS = re.compile(
    r"(\w+) since ([+-]?\d{1,4})(?:-(\d\d?))?(?:-(\d\d?))?(?![\d/-])"
    r"(?:[ t_](\d\d?)(:\d\d?)?(:\d\d?)?(\.\d*)?)?(.*)"
)


class Clock(NamedTuple):
    epoch: Any  # To the second.
    # In nanoseconds: the rest of the epoch, and one of the units.
    fraction: int
    tick: int


def is_time(units: str | None) -> bool:
    return " since " in (units or "").lower()


def calendar_of(variable: Variable) -> str:
    name = (variable.calendar or "standard").lower()
    return "standard" if name == "gregorian" else name


def clock_of(variable: Variable) -> Clock:
    """Raises ValueError for units or a calendar that cftime doesn't know."""
    return _clock(variable.units, calendar_of(variable))


class Spelling(NamedTuple):
    """Of units, as cftime reads them rightly."""

    unit: str
    ratio: int  # How many of the given units make one: xarray writes nanoseconds, and cftime can't.
    start: str
    fraction: str
    zone: str

    @classmethod
    def of(cls, units: str) -> Self:
        if not (parts := UNITS.fullmatch(" ".join(units.lower().split()))):
            raise ValueError(f"{units!r} does not give its date as year-month-day")
        unit, year, month, day, hour, minute, second, fraction, zone = parts.groups()
        counted = ("microseconds", 1000) if unit.removesuffix("s") == "nanosecond" else (unit, 1)
        start = f"{year}-{month or 1}-{day or 1} {hour or 0}{minute or ':0'}{second or ':0'}"
        return cls(*counted, start, (fraction or "").rstrip("."), zone.upper())

    def __str__(self) -> str:
        return f"{self.unit} since {self.start}{self.fraction[:7]}{self.zone}"


@lru_cache(maxsize=8192)
def _clock(units: str, calendar: str) -> Clock:
    spelling = Spelling.of(units)
    whole = str(spelling._replace(fraction=""))
    epoch, later = import_for("joining times", "cftime").num2date([0, 1], whole, calendar)
    tick = _nanoseconds(later - epoch) // spelling.ratio
    return Clock(epoch, round(float(f"0{spelling.fraction}") * 1e9), tick)


def _nanoseconds(span: timedelta) -> int:
    return span // timedelta(microseconds=1) * 1000


def recounted(source: StoredArray, own: Clock, wanted: Clock) -> StoredArray:
    """Raises ValueError between a model's calendar, such as noleap, and any other."""
    epoch = own.epoch
    if epoch.calendar != wanted.epoch.calendar:
        epoch = epoch.change_calendar(wanted.epoch.calendar, wanted.epoch.has_year_zero)
    scale = own.tick / wanted.tick
    offset = (_nanoseconds(epoch - wanted.epoch) + own.fraction - wanted.fraction) / wanted.tick
    if (scale, offset) == (1, 0):
        return source
    return DecodedSource(source, np.dtype(np.float64), scale, offset)


def rounding(stored: StoredArray, counted: StoredArray, values: np.ndarray) -> float:
    """How far rounding may have moved counted times. It would hide an instant in two files."""
    if stored.dtype.kind != "f":
        return 0
    offset = counted.offset if isinstance(counted, DecodedSource) and counted is not stored else 0
    in_the_file = np.finfo(stored.dtype).eps / 2 * np.abs(values - offset).max()
    return float(in_the_file + np.spacing(float(np.abs(values).max())))
