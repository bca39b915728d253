"""What a statistic's result means, in the attributes of the CF conventions."""

import re
from collections.abc import Sequence

from mgreduce._api.table import look_up
from mgreduce._files.times import is_time
from mgreduce._files.writers.layout import Attributes


def result_attributes(
    statistic: str, name: str, given: Attributes, over: Sequence[str], remarks: Sequence[str]
) -> dict[str, str]:
    """The attributes of a statistic `over` some axes, from those `given` to the variable `name`."""
    plain, units = statistic.removeprefix("nan"), given.get("units")
    row = look_up(statistic)
    method = row.cell_method
    long_name = f"{(method or plain).replace('_', ' ')} of {given.get('long_name', name)}"
    attributes = {"long_name": long_name}
    if row.units == "value" or (row.units == "amount" and not is_time(units)):
        # A standard name promises the quantity itself, unless a method says otherwise.
        kept = ("units", "calendar", "standard_name") if method else ("units", "calendar")
        attributes |= {key: given[key] for key in kept if key in given}
    elif row.units == "squared" and units and not is_time(units):
        attributes["units"] = f"{units}^2" if re.fullmatch(r"[^\W\d]+", units) else f"({units})^2"
    if method:
        steps = [given.get("cell_methods"), *(f"{axis}:" for axis in over), over and method]
        # A comment ends at the first closing bracket.
        comment = ", ".join(remarks).replace("(", " ").replace(")", "")
        steps += [f"({comment})"] if over and comment else []
        if text := " ".join(map(str, filter(None, steps))):
            attributes["cell_methods"] = text
    return attributes
