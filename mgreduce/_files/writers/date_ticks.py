"""Ticks at round dates, in any CF calendar."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np

from mgreduce._files.times import TimeUnits
from mgreduce._files.writers.layout import Attributes
from mgreduce._files.writers.text import as_dates, date_texts


def mark_dates(plot_axis: Any, attributes: Attributes) -> None:
    """Sets the ticks of one of matplotlib's axes, if its numbers are times."""
    low, high = ends = np.sort(plot_axis.get_view_interval())
    with warnings.catch_warnings():
        # A plot's margin may reach before the year 1.
        warnings.filterwarnings("ignore", "this date/calendar/year zero convention")
        if (dates := as_dates(ends, attributes)) is None:
            return
        units = TimeUnits.of(attributes["units"])
        ticks = np.array(_round_times(dates[0], dates[1], str(units))) * units.ratio
    ticks = ticks[(low <= ticks) & (ticks <= high)]
    ticks = ticks if len(ticks) > 1 else np.linspace(low, high, 3)
    texts = date_texts(ticks, attributes) or []
    for ending in ("-01", "-01", ":00"):
        if all(text.endswith(ending) for text in texts):
            texts = [text.removesuffix(ending) for text in texts]
    plot_axis.set_ticks(ticks, [text.replace("T", "\n") for text in texts])


def _round_times(first: Any, last: Any, units: str) -> list[float]:
    import cftime
    from matplotlib.dates import AutoDateLocator, num2date
    from matplotlib.ticker import MaxNLocator

    if last.year - first.year > 4:
        years = MaxNLocator(7, integer=True).tick_values(first.year, last.year)
        fields = [(int(year), 1, 1) for year in years]
    else:
        # matplotlib knows one calendar, and only some years. So it gets dates near 2000.
        shift = 2000 - first.year
        ends = [
            np.datetime64(f"{end.year + shift}-{end.month:02}").astype("M8[us]").item()
            + (end - end.replace(day=1, hour=0, minute=0, second=0, microsecond=0))
            for end in (first, last)
        ]
        proposed = num2date(AutoDateLocator(minticks=3, maxticks=7).tick_values(*ends))
        fields = [(d.year - shift, *d.timetuple()[1:6], d.microsecond) for d in proposed]
    times = []
    for day in fields:
        with suppress(ValueError):  # The calendar lacks that day.
            date = cftime.datetime(*day, calendar=first.calendar, has_year_zero=first.has_year_zero)
            times.append(float(cftime.date2num(date, units)))
    return times
