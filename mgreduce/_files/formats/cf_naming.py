"""The variables that a variable's CF attributes name, and what kind of coordinate each is."""

import posixpath
import re
from collections.abc import Iterator

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.formats.cf import text

PRESSURE = r"[hk]?pa|mb|(m|milli|d|deci)?bars?"
LEVEL_NAMES = r"z|p?lev(el)?|.*(_level|depth|height|altitude|pressure)"


def named_by(contents: Contents, variable: Variable, attribute: str) -> Iterator[Variable]:
    """The variables that the attribute lists, each from this one's group or the nearest above."""
    groups = variable.name.split("/")[:-1]
    # A grid mapping's name may end in a colon, which the coordinates that it maps follow.
    for name in (text(variable.placing.get(attribute)) or "").replace(":", " ").split():
        nearest_first = (posixpath.join("/", *groups[:n], name) for n in range(len(groups), -1, -1))
        candidates = (contents.named.get(posixpath.normpath(path)[1:]) for path in nearest_first)
        if nearest := next(filter(None, candidates), None):
            yield nearest


def is_level(variable: Variable) -> bool:
    """Whether it is a vertical coordinate, such as a height or a pressure."""
    if variable.positive or (text(variable.placing.get("axis")) or "").upper() == "Z":
        return True
    names = (variable.name.rpartition("/")[2], variable.standard_name or "")
    is_named = any(re.fullmatch(LEVEL_NAMES, name.lower()) for name in names)
    return is_named or bool(re.fullmatch(PRESSURE, (variable.units or "").lower()))


def latitude_or_longitude(units: str | None) -> str | None:
    """Returns "latitude" or "longitude" if the units measure one, and otherwise None."""
    match = re.fullmatch(r"degrees?_?(n|north|e|east)", (units or "").lower())
    return match and ("latitude" if match[1][0] == "n" else "longitude")
