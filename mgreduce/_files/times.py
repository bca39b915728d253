"""CF times of several files, counted in one unit from one epoch. cftime knows the calendars."""

from datetime import timedelta
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._files.contents import Variable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray


class Clock(NamedTuple):
    epoch: Any
    tick: timedelta


def is_time(variable: Variable) -> bool:
    return " since " in (variable.units or "").lower()


def clock_of(variable: Variable) -> Clock:
    """Raises ValueError for units or a calendar that cftime doesn't know."""
    return _clock(variable.units, (variable.calendar or "standard").lower())


@lru_cache(maxsize=8192)
def _clock(units: str, calendar: str) -> Clock:
    epoch, later = import_for("joining times", "cftime").num2date([0, 1], units, calendar)
    return Clock(epoch, later - epoch)


def recounted(source: StoredArray, own: Clock, wanted: Clock) -> StoredArray:
    """Raises ValueError between a model's calendar, such as noleap, and any other."""
    epoch = own.epoch
    if epoch.calendar != wanted.epoch.calendar:
        epoch = epoch.change_calendar(wanted.epoch.calendar, wanted.epoch.has_year_zero)
    scale, offset = own.tick / wanted.tick, (epoch - wanted.epoch) / wanted.tick
    if (scale, offset) == (1, 0):
        return source
    return DecodedSource(source, np.dtype(np.float64), scale, offset)
