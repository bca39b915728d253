"""The reductions of the package dask-array, as `accelerate` takes them over."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

from mgreduce._accelerate import quantiles, reductions, scans
from mgreduce._accelerate.takeover import Declined, Takeover, hooked
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.dask_array_nodes import PACKAGE, PINNING, foreign_type, holds_ours, is_windows
from mgreduce._compat.rebinding import originals

_REPORTED = "moment histogram histogram2d histogramdd bincount coarsen einsum tensordot matmul"


def takeovers() -> list[Takeover]:
    package, reason = sys.modules[PACKAGE], "mgreduce takes it over only for Dask's own arrays"
    reported = (*_REPORTED.split(), *scans.NAMES)
    return [Takeover.never(package, name, name, reason) for name in reported] + [
        takeover._replace(owner=package, replacement=_of_foreign(takeover.replacement))
        for takeover in (*reductions.takeovers(), *quantiles.takeovers())
    ]


def _of_foreign(replacement: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(replacement)
    def replaced(**arguments: Any) -> Any:
        if "a" in arguments and not isinstance(arguments["a"], foreign_type()):
            raise Declined("the array is not dask-array's")
        if "a" in arguments and is_windows(arguments["a"]):
            raise Declined("dask-array reduces sliding windows without making them")
        if "q" in arguments:
            raise Declined("dask-array's dtypes of quantiles are not always Dask's")
        return taking_dask_array(replacement)(**arguments)

    return replaced


def stand_ins() -> list[tuple[Any, str, Callable[..., Any]]]:
    original = getattr(foreign_type(), PINNING, None)
    return [(foreign_type(), PINNING, hooked(original, _optimized))] if original else []


@originals()
def _optimized(original: Callable[..., Any], array: Any) -> Any:
    """Skips dask-array's fusion for an array made from our results, or no plan could read it."""
    return array if holds_ours(array) else original(array)
