"""Sends `compute` and `persist` through the plan, while `accelerate` lasts."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import dask

from mgreduce._accelerate.report import open_reports
from mgreduce._api.compute import compute
from mgreduce._compat.rebinding import originals, wants_originals


def stand_ins() -> list[tuple[Any, str, Callable[..., Any]]]:
    original = dask.base.compute

    @wraps(original)
    def stand_in(*arguments: Any, **keywords: Any) -> Any:
        if not open_reports or wants_originals():
            return original(*arguments, **keywords)
        with originals():
            return compute(*arguments, **keywords)

    return [(dask.base, "compute", stand_in)]
