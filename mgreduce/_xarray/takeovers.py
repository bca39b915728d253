"""The methods and functions of xarray that `accelerate` takes over."""

from mgreduce._accelerate.takeover import Takeover
from mgreduce._xarray import group_takeovers


def takeovers() -> list[Takeover]:
    return [*group_takeovers.takeovers()]
