"""The order in which people count numbered names: 2 before 10, and -10 before -5 before 0.5."""

import locale
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import NamedTuple, TypeVar

T = TypeVar("T")

# Any text, a hyphen or a plus, and digits that may have dots between them.
NUMBER = re.compile(r"([^0-9]*?)([-+]?)([0-9]+(?:\.[0-9]+)*)")
# After one of these, a hyphen is a minus sign, since no further separator is needed.
BEFORE_A_SIGN = (os.sep, "/", "_", "=", " ")


class _Number(NamedTuple):
    # The texts before this number and before each earlier one. Siblings share these texts.
    slot: tuple[str, ...]
    mark: str
    digits: str


def in_natural_order(names: Iterable[T]) -> list[T]:
    """Sorts paths by their text, in which numbers compare by value."""
    listed = list(names)
    numbers = [list(_numbers(str(name).casefold())) for name in listed]
    siblings = defaultdict(list)
    for number in (number for in_name in numbers for number in in_name):
        siblings[number.slot].append(number)
    signed = {slot for slot, group in siblings.items() if _has_signs(slot, group)}
    decimal = {slot for slot, group in siblings.items() if _has_decimals(group)}

    def key(index: int) -> tuple[list[tuple[str, list[Decimal]]], str]:
        parts, name = [], str(listed[index])
        for slot, mark, digits in numbers[index]:
            sign, text = (mark, slot[-1]) if slot in signed else ("", slot[-1] + mark)
            first, *others = [digits] if slot in decimal else digits.split(".")
            parts.append((text, [Decimal(sign + first), *map(Decimal, others)]))
        return [*parts, (re.split("[0-9]", name.casefold())[-1], [])], name

    return [listed[index] for index in sorted(range(len(listed)), key=key)]


def are_as_a_shell_sorts(names: Sequence[str]) -> bool:
    """Whether the names are sorted by their bytes, or as the user's locale collates them."""
    if list(names) == sorted(names, key=os.fsencode):
        return True
    before = locale.setlocale(locale.LC_COLLATE)
    try:
        # A shell falls back on bytes too, if the locale is not installed.
        with suppress(locale.Error, OSError, ValueError):
            locale.setlocale(locale.LC_COLLATE, "")
            return list(names) == sorted(names, key=locale.strxfrm)
        return False
    finally:
        locale.setlocale(locale.LC_COLLATE, before)


def _numbers(name: str) -> Iterator[_Number]:
    slot: tuple[str, ...] = ()
    for text, mark, digits in NUMBER.findall(name):
        slot = (*slot, text)
        yield _Number(slot, mark, digits)


def _has_signs(slot: tuple[str, ...], numbers: Sequence[_Number]) -> bool:
    """Whether hyphens are minus signs. One that all siblings have, as in frame-2, is not."""
    marks = {number.mark for number in numbers}
    return slot == ("",) or slot[-1].endswith(BEFORE_A_SIGN) or len(marks) > 1


def _has_decimals(numbers: Sequence[_Number]) -> bool:
    """Whether dots are decimal points. They aren't in 2020.1.5, or in 1.10 beside 1.9."""
    fractions = [number.digits.partition(".")[2] for number in numbers]
    if any("." in fraction for fraction in fractions):
        return False
    shortest = min(map(len, filter(None, fractions)), default=0)
    return not any(len(fraction) > shortest and fraction.endswith("0") for fraction in fractions)
