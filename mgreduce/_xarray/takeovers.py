"""The methods and functions of xarray that `accelerate` takes over."""

from mgreduce._accelerate.takeover import Takeover


def takeovers() -> list[Takeover]:
    return []
