"""CF times, such as "days since 1950-01-01": as dates, and counted from another epoch.

cftime knows the calendars.
"""

import re
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple, Self

import numpy as np

from mgreduce._core.unread import Box
from mgreduce._files.contents import Variable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray

# cftime passes over what it cannot parse, such as an hour with no minutes, or one after two spaces.
UNITS = re.compile(
    r"(\w+) since ([+-]?\d{1,4})(?:-(\d\d?))?(?:-(\d\d?))?(?![\d/-])"
    r"(?:[ t_](\d\d?)(:\d\d?)?(:\d\d?)?(\.\d*)?)?(.*)"
)
CALENDARS = {"gregorian": "standard", "360": "360_day", "365": "noleap", "366": "all_leap"}
# The units that cftime refuses. Months and years have no one length, and follow the calendar.
LONG_UNITS = ("week", "month", "year")
# A tolerance in months, which allows a twelfth of a year that was written with three decimals.
MONTH_ROUNDING = 0.01
# A millisecond, a second, a minute and an hour.
ROUND_MICROSECONDS = (10**3, 10**6, 60 * 10**6, 3600 * 10**6)


class Clock(NamedTuple):
    """The instant from which times are counted, and the length of their unit."""

    epoch: Any  # To the second.
    # In nanoseconds: the rest of the epoch, and one of the units.
    fraction: int
    tick: int


def is_time(units: str | None) -> bool:
    return " since " in (units or "").lower()


def calendar_name(stated: str | None) -> str:
    """cftime's name for the calendar."""
    name = (stated or "standard").lower()
    return CALENDARS.get(name, name)


class TimeUnits(NamedTuple):
    """Units such as "days since 1950-01-01", parsed. `str` gives a form that cftime reads right."""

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

    @property
    def is_long(self) -> bool:
        return self.unit.removesuffix("s") in LONG_UNITS

    def __str__(self) -> str:
        return f"{self.unit} since {self.start}{self.fraction[:7]}{self.zone}"


def as_dates(values: np.ndarray, units: str | None, calendar: str | None) -> np.ndarray | None:
    """An array of cftime's dates, with None for NaN. Returns None if the numbers are no dates."""
    if not (units and is_time(units)) or values.dtype.kind not in "iuf":
        return None
    cftime, calendar = import_for("Reading dates", "cftime"), calendar_name(calendar)
    dates, known = np.full(values.shape, None), np.isfinite(values)
    try:
        parsed = TimeUnits.of(units)
        times = values[known] // parsed.ratio if parsed.ratio > 1 else values[known]
        if parsed.is_long:
            times, parsed = _as_days(times, parsed, calendar), parsed._replace(unit="days")
        if times.dtype.kind == "f":
            epoch, later = cftime.num2date([0, 1], str(parsed), calendar)
            times = _roundest(times, (later - epoch) / timedelta(microseconds=1))
            parsed = parsed._replace(unit="microseconds")
        dates[known] = cftime.num2date(times, str(parsed), calendar)
    except (ArithmeticError, TypeError, ValueError):
        return None
    return dates


def _roundest(times: np.ndarray, tick: float) -> np.ndarray:
    """The roundest microsecond that each float stands for: 5/24 of a day is not 04:59:59.9996."""
    with np.errstate(over="raise", invalid="raise"):
        product = times.astype(np.float64) * tick
        roundest = nearest = np.rint(product).astype(np.int64)
    slack = np.spacing(abs(times)).astype(np.float64) * tick / 2 + np.spacing(abs(product)) + 1
    for step in ROUND_MICROSECONDS:
        rounded = (nearest + step // 2) // step * step
        roundest = np.where(abs(rounded - nearest) < slack, rounded, roundest)
    return roundest


def _as_days(counts: np.ndarray, parsed: TimeUnits, calendar: str) -> np.ndarray:
    """Weeks, months or years as days. A fraction is that share of the month or year it falls in."""
    counts, unit = counts.astype(np.float64), parsed.unit.removesuffix("s")
    if unit == "week":
        return counts * 7
    months_each = 1 if unit == "month" else 12
    halves = np.rint(counts * 24) / 2
    if unit == "year" and not (abs(counts * 12 - halves) > MONTH_ROUNDING).any():
        # Monthly data in years counts twelfths, though January is more than a twelfth of the days.
        counts, months_each = halves, 1
    epoch = clock_of(str(parsed._replace(unit="days")), calendar).epoch

    def days_until(count: float) -> float:
        years, month = divmod(epoch.month - 1 + int(count) * months_each, 12)
        first = epoch.replace(year=epoch.year + years, month=month + 1, day=1)
        return (first - epoch).days + min(epoch.day, first.daysinmonth) - 1

    whole = np.floor(counts[np.isfinite(counts)])
    knots = np.union1d(whole, whole + 1)
    return np.interp(counts, knots, list(map(days_until, knots))) if knots.size else counts


@dataclass(frozen=True)
class _DaysSource(StoredArray):
    """Times that are stored in weeks, months or years, as days from the same epoch."""

    stored: StoredArray
    parsed: TimeUnits
    calendar: str
    shape: tuple[int, ...]
    dtype: np.dtype = np.dtype(np.float64)  # noqa: RUF009

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        return self.stored.natural_chunk_shape(max_bytes)

    def read(self, slices: Box) -> np.ndarray:
        return np.asarray(_as_days(self.stored.read(slices), self.parsed, self.calendar))


def in_fixed_units(variable: Variable) -> Variable:
    """Converts times in weeks, months or years to days. Raises ValueError for unknown units."""
    if not (parsed := TimeUnits.of(variable.units or "")).is_long:
        return variable
    stored = variable.source
    source = _DaysSource(stored, parsed, calendar_name(variable.calendar), stored.shape)
    return replace(variable, source=source, units=str(parsed._replace(unit="days")))


def counted_alike(
    values: np.ndarray, variable: Variable, other_values: np.ndarray, other: Variable
) -> tuple[np.ndarray, np.ndarray]:
    """The values of two variables, as days from one epoch if they are times in different units."""
    if (variable.units, variable.calendar) == (other.units, other.calendar):
        return values, other_values
    dates = as_dates(values, variable.units, variable.calendar)
    other_dates = as_dates(other_values, other.units, other.calendar)
    if dates is None or other_dates is None:
        return values, other_values
    as_days = np.vectorize(lambda date: date.toordinal(fractional=True) if date else np.nan, "d")
    return as_days(dates), as_days(other_dates)


@lru_cache(maxsize=8192)
def clock_of(units: str, calendar: str | None) -> Clock:
    """Raises ValueError for units or a calendar that cftime doesn't know."""
    parsed = TimeUnits.of(units)
    whole = str(parsed._replace(fraction=""))
    epoch, later = import_for("Reading dates", "cftime").num2date(
        [0, 1], whole, calendar_name(calendar)
    )
    tick = _nanoseconds(later - epoch) // parsed.ratio
    return Clock(epoch, round(float(f"0{parsed.fraction}") * 1e9), tick)


def _nanoseconds(span: timedelta) -> int:
    return span // timedelta(microseconds=1) * 1000


def recounted(source: StoredArray, clock: Clock, wanted: Clock) -> StoredArray:
    """The times as `wanted` counts them. Raises ValueError if the two calendars don't mix."""
    epoch = clock.epoch
    if epoch.calendar != wanted.epoch.calendar:
        epoch = epoch.change_calendar(wanted.epoch.calendar, wanted.epoch.has_year_zero)
    scale = clock.tick / wanted.tick
    offset = (_nanoseconds(epoch - wanted.epoch) + clock.fraction - wanted.fraction) / wanted.tick
    if (scale, offset) == (1, 0):
        return source
    return DecodedSource(source, np.dtype(np.float64), scale, offset)


def rounding_error(stored: StoredArray, counted: StoredArray, values: np.ndarray) -> float:
    """How far rounding may have moved recounted times, which could hide an overlap of files."""
    if stored.dtype.kind != "f":
        return 0
    offset = counted.offset if isinstance(counted, DecodedSource) and counted is not stored else 0
    in_the_file = np.finfo(stored.dtype).eps / 2 * np.abs(values - offset).max()
    return float(in_the_file + np.spacing(float(np.abs(values).max())))
