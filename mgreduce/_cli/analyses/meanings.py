"""What a statistic's result means, in the attributes of the CF conventions."""

import re
from collections.abc import Sequence

from mgreduce._api.table import selects
from mgreduce._files.times import is_time
from mgreduce._files.writers.layout import Attributes

LOCATIONS = ("min", "max", "mean", "average")
# These have the data's units too, but a spread or a sum of dates is no date.
AMOUNTS = ("sum", "std", "rms", "ptp")
# CF has no word for the others.
CELL_METHODS = {
    "sum": "sum",
    "mean": "mean",
    "average": "mean",
    "min": "minimum",
    "max": "maximum",
    "median": "median",
    "ptp": "range",
    "std": "standard_deviation",
    "var": "variance",
    "rms": "root_mean_square",
}


def result_attributes(
    statistic: str, name: str, given: Attributes, over: Sequence[str], remarks: Sequence[str]
) -> dict[str, str]:
    """The attributes of a statistic `over` some axes, from those `given` to the variable `name`."""
    plain, units = statistic.removeprefix("nan"), given.get("units")
    method = CELL_METHODS.get(plain)
    long_name = f"{(method or plain).replace('_', ' ')} of {given.get('long_name', name)}"
    found = {"long_name": long_name}
    if plain in LOCATIONS or selects(statistic) or (plain in AMOUNTS and not is_time(units)):
        # A standard name promises the quantity itself, unless a method says otherwise.
        kept = ("units", "calendar", "standard_name") if method else ("units", "calendar")
        found |= {key: given[key] for key in kept if key in given}
    elif plain == "var" and units and not is_time(units):
        found["units"] = f"{units}^2" if re.fullmatch(r"[^\W\d]+", units) else f"({units})^2"
    if method:
        steps = [given.get("cell_methods"), *(f"{axis}:" for axis in over), over and method]
        # A comment ends at the first closing bracket.
        comment = ", ".join(remarks).replace("(", " ").replace(")", "")
        steps += [f"({comment})"] if over and comment else []
        if text := " ".join(map(str, filter(None, steps))):
            found["cell_methods"] = text
    return found
