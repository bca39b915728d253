"""Rolling windows along one axis or several, with xarray's dtypes: for xarray and the command."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from mgreduce._api.scans import cumulative, rolling
from mgreduce._core.dtypes import widest
from mgreduce._frontends.lazy import lazy

# A window over several axes has these statistics, since each can be found one axis at a time.
_SEPARABLE = ("sum", "mean", "min", "max", "count")
# For integers these come from floats, which are the narrowest that hold the values.
_OF_FLOATS = ("min", "max", "ptp", "var", "std")


class Span(NamedTuple):
    """A rolling window's extent along one axis."""

    length: int
    center: bool = False

    @property
    def behind(self) -> int:
        return self.length // 2 if self.center else self.length - 1


def rolling_along(a: Any, name: str, spans: Mapping[int, Span], least: int, **options: Any) -> Any:
    """A statistic of the window at each element, or NaN where fewer than `least` values count."""
    if a.dtype.kind in "iu" and name.removeprefix("nan") in _OF_FLOATS:
        a = lazy(a).astype(np.promote_types(a.dtype, np.float32))
    if len(spans) > 1:
        return _axis_by_axis(a, name, spans, least, **options)
    [(axis, span)] = spans.items()
    return _along_one(a, name, axis, span, least, **options)


def _along_one(a: Any, name: str, axis: int, span: Span, least: int, **options: Any) -> Any:
    if least > span.length:  # All is NaN, which `rolling` would take for a mistake.
        return cumulative(a, name, axis, min_count=a.shape[axis] + 1, **options)
    if span.length >= a.shape[axis] and not span.center:
        return cumulative(a, name, axis, min_count=least, **options)
    return rolling(a, span.length, name, axis, center=span.center, min_count=least, **options)


def _axis_by_axis(a: Any, name: str, spans: Mapping[int, Span], least: int, **options: Any) -> Any:
    plain = name.removeprefix("nan")
    if plain not in _SEPARABLE:
        raise ValueError(
            f"A rolling window along several axes has only {', '.join(_SEPARABLE)}, and no {plain}"
        )
    if given := [key for key in ("where", "weights", "dtype") if options.get(key) is not None]:
        raise ValueError(f"A rolling window along several axes takes no {given[0]}")
    (first_axis, first_span), *others = spans.items()

    def passes(values: Any, first: str, later: str, dtype: Any = None) -> Any:
        keywords = options | {"dtype": dtype}
        values = _along_one(values, first, first_axis, first_span, 0, **keywords)
        for axis, span in others:
            values = _along_one(values, later, axis, span, 0, **options)
        return values

    skips_nan = name != plain or name == "count"
    counts = passes(a if skips_nan else np.isnan(lazy(a)), "count", "sum")
    dtype = a.dtype if a.dtype.kind in "fc" and name != "count" else np.dtype(np.float64)
    if plain == "count":
        values = counts
    elif plain in ("min", "max"):
        values = passes(a, name, name)
    else:
        # Sums stay wide between the passes. A NaN that opposite infinities make isn't skipped.
        values = passes(a, "nansum" if skips_nan else "sum", "sum", widest(dtype))
        values = values / np.maximum(counts, 1) if plain == "mean" else values
    return np.where(counts >= least, values, np.nan).astype(dtype, copy=False)
