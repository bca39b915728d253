"""`histogram` and `bincount`, which count or weigh the elements of each group."""

from dataclasses import replace
from functools import lru_cache
from math import nan
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._api.array_keywords import false_where_masked
from mgreduce._api.axes import Axis, SplitEvery, hashable_axis
from mgreduce._api.bin_rules import WIDTHS, Survey, edges_for_stone
from mgreduce._api.by_group import as_edges, bins_for
from mgreduce._api.compute import to_host
from mgreduce._api.counting import (
    COUNT_BYTES,
    DOUBLE,
    Binning,
    Passes,
    Range,
    as_bin_count,
    as_range,
    binned_dtype,
    decided_from,
    edges_or_lazy,
    is_sequence,
    operands_for,
    range_like,
    without_mask,
)
from mgreduce._api.quantiles import quantile
from mgreduce._api.scalar_keywords import Options, as_count
from mgreduce._api.submit import allowing_empty_slices
from mgreduce._backends.dispatch import Device
from mgreduce._cluster.memory import require_room_for
from mgreduce._compat.arrays import as_array, is_lazy
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.dtypes import supported
from mgreduce._core.groups import UNKNOWN, Labels
from mgreduce._core.request import Array
from mgreduce._frontends.lazy import lazy

_MOMENTS = {"scott": ("std",), "doane": ("skew",)}


@taking_dask_array
def histogram(
    a: Any,
    bins: Any = 10,
    range: Any = None,
    *,
    axis: Axis = None,
    weights: Any = None,
    density: bool = False,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> tuple[Any, Any]:
    """The counts and the edges of bins, which equal NumPy's, also for values on an edge.

    With `axis` there is a histogram for each slice, with the bins last and the same edges for all.
    Unlike NumPy, it leaves masked values out, and adds integer `weights` in 64 bits.

    `bins` is a number, the edges, or one of NumPy's rules. The number, the edges and the ends of
    `range` may be Dask arrays, which are checked when the counts are computed. Without edges or
    `range`, a first pass finds the range. Lazy chunks are then computed twice, and values that have
    left that range by the second pass raise a `RuntimeError`. Compute the counts and the edges
    together, with `mgreduce.compute`, so that they share the first pass.

    A rule looks at the values within `range` in the whole array, and takes no weights and no lazy
    `range`. "sqrt", "sturges", "rice", "scott" and "doane" need only the first pass. "fd" and
    "auto" (as in NumPy 2.3) also need the quartiles. "stone" takes another pass, and suits only
    arrays that fit in memory. Where NumPy's rounding decides the number of bins, as it can for
    float16, that number may differ. With a rule or a lazy number, a lazy result has an unknown
    length.

    >>> mgreduce.histogram([0, 1, 2, 3.0], 3)
    (array([1, 1, 2]), array([0., 1., 2., 3.]))
    """
    axis, options = hashable_axis(axis), Options(reproducible=bool(reproducible), empty=())
    further = operands_for(array := as_array(a), axis, where, weights, a)
    settings = options, bool(keepdims), split_every, device
    passes = Passes("histogram", [array], axis, further, *settings)
    dtype = binned_dtype(array.dtype)
    ends = None if range is None or is_sequence(bins) else as_range(range)
    if is_sequence(bins):
        expected, binning = _from_edges(dtype, edges_or_lazy(bins))
    elif isinstance(bins, str):
        expected, binning = _by_rule(passes, dtype, _as_rule(bins, "weights" in further), ends)
    else:
        expected, binning = _by_number(passes, dtype, bins, ends)
    counts, [edges] = passes.histogram(expected, binning, density)
    return counts, bins if isinstance(bins, da.Array) and bins.ndim else edges


def _by_number(
    passes: Passes, dtype: np.dtype, bins: Any, ends: Range | None
) -> tuple[Binning, Any]:
    if isinstance(bins, da.Array):
        if bins.dtype.kind not in "iu":
            raise TypeError(f"bins must be an integer, not a Dask array of {bins.dtype}")
        length = nan
    else:
        length = bins = as_bin_count(bins)
    if ends is None:
        keeps_strays = is_lazy(survey := passes.survey())
        binning = decided_from(_from_survey, dtype, bins, None, keeps_strays, *survey)
        return _pending(dtype, length, None, keeps_strays), binning
    if is_lazy([bins, *ends]):
        return _pending(dtype, length, ends, False), decided_from(_between, dtype, bins, *ends)
    return (binning := _between(dtype, bins, *ends)), binning


def _as_rule(name: str, weighted: bool) -> str:
    if name not in WIDTHS:
        raise ValueError(
            f"The rule {name!r} for bins is unknown. Choose from: {', '.join(WIDTHS)}."
        )
    if weighted:
        raise TypeError(f"The rule {name!r} takes no weights. Pass the number of bins, or edges.")
    return name


def _from_edges(dtype: np.dtype, edges: Array) -> tuple[Binning, Any]:
    if not isinstance(edges, da.Array):
        return (binning := Binning.between([dtype], [edges])), binning
    expected = Binning.pending([dtype], [edges.dtype], (edges.size - 1,))
    return expected, decided_from(_with_edges, dtype, edges)


def _with_edges(dtype: np.dtype, edges: np.ndarray) -> Binning:
    return Binning.between([dtype], [as_edges(edges)])


def _between(dtype: np.dtype, count: int, low: Any, high: Any) -> Binning:
    return _cached_between(dtype, count, low, high, repr((low, high)))


@lru_cache(maxsize=64, typed=True)
def _cached_between(dtype: np.dtype, count: int, low: Any, high: Any, text: str) -> Binning:
    """`text` keeps 0.0 and -0.0 apart in the cache, where they would count as equal."""
    edges = np.histogram_bin_edges(np.empty(0, dtype), as_bin_count(count), (low, high))
    return Binning.between([dtype], [edges])


def _pending(dtype: np.dtype, count: float, ends: Range | None, keeps_strays: bool) -> Binning:
    [edges] = _between(dtype, 1, *range_like(ends or (0, 1))).edges
    return Binning.pending([dtype], [edges.dtype], (count,), keeps_strays)


def _by_rule(passes: Passes, dtype: np.dtype, rule: str, ends: Range | None) -> tuple[Binning, Any]:
    if ends and is_lazy(ends):
        raise TypeError(f"The rule {rule!r} can't take a Dask array in range. Compute it first.")
    [a], where = passes.data, passes.further.get("where", True)
    if ends:
        low, high = bins_for(dtype, *_between(dtype, 1, *ends).edges).limits
        values = lazy(without_mask(a))
        inside = (values >= low) & (values <= high)
        where = inside if where is True else inside & lazy(false_where_masked(where))
        passes = passes._replace(further={"where": where})
    survey = passes.survey(more=_MOMENTS.get(rule, ()))
    keeps_strays = is_lazy(survey) and not ends
    if rule in ("auto", "fd"):
        settings: dict[str, Any] = {"split_every": passes.split_every, "device": passes.device}
        with allowing_empty_slices():
            survey.append(to_host(quantile(a, [0.25, 0.75], where=where, **settings)))
    elif rule == "stone":
        finest = decided_from(_for_stone, dtype, ends, *survey)
        whole = passes._replace(axis=None, keepdims=False)
        survey.append(to_host(whole.tally(_pending(dtype, nan, ends, False), finest)))
    binning = decided_from(_from_survey, dtype, rule, ends, keeps_strays, *survey)
    return _pending(dtype, nan, ends, keeps_strays), binning


def _for_stone(dtype: np.dtype, ends: Range | None, low: Any, high: Any, count: Any) -> Binning:
    return Binning.between([dtype], [edges_for_stone(Survey(dtype, ends, low, high, int(count)))])


def _from_survey(
    dtype: np.dtype, bins: int | str, ends: Range | None, keeps_strays: bool, *survey: Any
) -> Binning:
    low, high, count, *statistics = survey
    values = Survey(dtype, ends, low, high, int(count))
    if isinstance(bins, str):
        edges = values.edges_by_rule(bins, *statistics)
    else:
        edges = values.edges(as_bin_count(bins))
    return Binning.between([dtype], [edges], keeps_strays)


@taking_dask_array
def bincount(
    x: Any,
    weights: Any = None,
    minlength: int = 0,
    *,
    split_every: SplitEvery = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """How often each non-negative integer occurs in a 1-d array, or the sum of its weights.

    A first pass finds the length, which for a Dask array is unknown until it is computed. Sums
    of weights are float64, and masked values are left out.

    >>> mgreduce.bincount([0, 1, 1, 3])
    array([1, 2, 0, 1])
    """
    x = np.zeros(0, int) if isinstance(x, list | tuple) and not x else x
    if (ndim := as_array(x).ndim) != 1:
        raise ValueError(f"bincount takes one dimension, not {ndim}. For more, use stats_by.")
    return count_integers(x, weights, minlength, split_every, where, device, reproducible)


def count_integers(
    x: Any,
    weights: Any,
    minlength: int,
    split_every: SplitEvery = None,
    where: Any = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """`bincount` of all the values, in any number of dimensions."""
    further = operands_for(array := as_array(x), None, where, weights, x)
    if supported(array.dtype).kind not in "biu":
        raise TypeError(f"bincount counts integers, not {array.dtype}. Use histogram instead.")
    if "weights" in further and further["weights"].dtype.kind == "c":
        raise TypeError("bincount takes real weights. For complex ones, use stats_by.")
    dtype = DOUBLE if "weights" in further else None
    options = Options(dtype, reproducible=bool(reproducible), empty=())
    passes = Passes("bincount", [array], None, further, options, False, split_every, device)
    least, survey = as_count("minlength", minlength), passes.survey()
    require_room_for(least, COUNT_BYTES)
    expected = Binning(Labels(None, UNKNOWN, None, is_lazy(survey)), (nan,))
    binning = decided_from(_from_extremes, expected.labels, least, *survey)
    return passes.histogram(expected, binning)[0]


def _from_extremes(labels: Labels, least: int, low: Any, high: Any, count: Any) -> Binning:
    if count and low < 0:
        raise ValueError(f"bincount takes no negative values, and the least is {low}")
    size = max(int(high) + 1 if count else 0, least)
    require_room_for(size, COUNT_BYTES)
    return Binning(replace(labels, size=size + labels.keeps_strays), (size,))
