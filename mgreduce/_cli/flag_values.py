"""Turns the text of a flag into its value, for argparse."""

import argparse
import json
import math
import re
from collections.abc import Callable
from typing import Any

from mgreduce._api.table import PAIR_STATISTICS, look_up


def number_from(least: int, most: float = math.inf) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            limits = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {limits}")
        return int(text)

    return whole_number


def statistics(text: str) -> list[str]:
    return [statistic(name.strip()) for name in text.split(",")]


def statistic(name: str) -> str:
    try:
        # The library's advice on a statistic of two arrays is for Python.
        if name in PAIR_STATISTICS:
            raise ValueError(f"{name} takes two arrays, and the command reads one")
        return look_up(name).name
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def rising_pair(text: str) -> tuple[float, float]:
    try:
        low, high = map(float, text.split(","))
    except ValueError:
        low = high = math.nan
    if not -math.inf < low < high < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not two numbers LOW,HIGH that rise")
    return low, high


def percentiles(text: str) -> tuple[float, float]:
    low, high = rising_pair(text)
    if low < 0 or high > 100:
        raise argparse.ArgumentTypeError(f"{text!r} is not two percentiles, from 0 to 100")
    return low, high


def shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"\d+( *[,x] *\d+)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape, such as 64,512,512")
    return tuple(map(int, re.findall(r"\d+", text)))


def storage_option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (key and equals):  # The text may be a secret, so it isn't repeated.
        raise argparse.ArgumentTypeError("give KEY=VALUE, such as anon=true")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return key, value
