"""Rolling windows along one axis or several, with xarray's dtypes: for xarray and the command."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mgreduce._api.scans import cumulative, rolling
from mgreduce._core.dtypes import widest
from mgreduce._frontends.lazy import lazy

# A window over several axes has these statistics, since each can be found one axis at a time.
_SEPARABLE = ("sum", "mean", "min", "max", "ptp", "count")
# For these, xarray first converts integers to float32, or if they are too wide, to float64.
_OF_FLOATS = ("min", "max", "ptp", "var", "std")


class Side(NamedTuple):
    """A rolling window's extent along one axis."""

    length: int
    center: bool = False

    @property
    def behind(self) -> int:
        """How many of the window's values come before its element."""
        return self.length // 2 if self.center else self.length - 1


def rolling_along(
    a: Any, name: str, sides: Mapping[int, Side], min_count: int, **options: Any
) -> Any:
    """A statistic of the window at each element. `sides` has the window's side for each axis."""
    if a.dtype.kind in "iu" and name.removeprefix("nan") in _OF_FLOATS:
        a = lazy(a).astype(np.promote_types(a.dtype, np.float32))
    if len(sides) > 1:
        return _axis_by_axis(a, name, sides, min_count, **options)
    [(axis, side)] = sides.items()
    return _along_one(a, name, axis, side, min_count, **options)


def _along_one(a: Any, name: str, axis: int, side: Side, min_count: int, **options: Any) -> Any:
    if min_count > side.length:  # `rolling` refuses this, and xarray gives NaN everywhere.
        return cumulative(a, name, axis, min_count=a.shape[axis] + 1, **options)
    if side.length >= a.shape[axis] and not side.center:  # This spares halos as long as the axis.
        return cumulative(a, name, axis, min_count=min_count, **options)
    return rolling(a, side.length, name, axis, center=side.center, min_count=min_count, **options)


def _axis_by_axis(
    a: Any, name: str, sides: Mapping[int, Side], min_count: int, **options: Any
) -> Any:
    plain = name.removeprefix("nan")
    if plain not in _SEPARABLE:
        raise ValueError(
            f"A rolling window along several axes has only {', '.join(_SEPARABLE)}, and no {plain}"
        )
    if given := [key for key in ("where", "weights", "dtype") if options.get(key) is not None]:
        raise ValueError(f"A rolling window along several axes takes no {given[0]}")
    (first_axis, first_side), *others = sides.items()

    def along_each_axis(values: Any, first_name: str, later_name: str, dtype: Any = None) -> Any:
        """One statistic along the first axis, then another of its results along each other one."""
        keywords = options | {"dtype": dtype}
        values = _along_one(values, first_name, first_axis, first_side, 0, **keywords)
        for axis, side in others:
            values = _along_one(values, later_name, axis, side, 0, **options)
        return values

    skips_nan = name != plain or name == "count"
    # `count` skips NaN. Where NaN should count too, it is given booleans, which hold none.
    counts = along_each_axis(a if skips_nan else np.isnan(lazy(a)), "count", "sum")
    dtype = a.dtype if a.dtype.kind in "fc" and name != "count" else np.dtype(np.float64)
    if plain == "count":
        values = counts
    elif plain in ("min", "max"):
        values = along_each_axis(a, name, name)
    elif plain == "ptp":
        values = along_each_axis(a, "max", "max") - along_each_axis(a, "min", "min")
    else:
        # Sums stay wide from axis to axis. A NaN that opposite infinities make isn't skipped.
        values = along_each_axis(a, "nansum" if skips_nan else "sum", "sum", widest(dtype))
        values = values / np.maximum(counts, 1) if plain == "mean" else values
    return np.where(counts >= min_count, values, np.nan).astype(dtype, copy=False)
