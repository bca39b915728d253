"""`histogram2d` and `histogramdd`, which count or weigh the points in each cell of a grid."""

import operator
from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import islice
from math import prod
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._api.array_keywords import false_where_masked
from mgreduce._api.axes import Axis, SplitEvery, hashable_axis
from mgreduce._api.by_group import as_edges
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
    unmasked_in,
    without_mask,
)
from mgreduce._api.pairs import full_sized_first
from mgreduce._api.scalar_keywords import Options
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device
from mgreduce._cluster.memory import require_room_for
from mgreduce._compat.arrays import as_array, is_lazy, is_masked
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.labelled_arrays import is_labelled_type, lined_up_with, require_same_labels
from mgreduce._core.dtypes import supported
from mgreduce._frontends.lazy import lazy


@taking_dask_array
def histogram2d(
    x: Any,
    y: Any,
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
) -> tuple[Any, Any, Any]:
    """The joint histogram of two arrays that broadcast: NumPy's counts, and the edges of each.

    `bins` is a number or three or more edges for both, or a pair with a number or the edges for
    each. The other arguments are those of `histogramdd`.

    >>> mgreduce.histogram2d([0, 1, 2], [0, 2, 2], 2)[0]
    array([[1., 0.],
           [0., 2.]])
    """
    keywords = dict(locals())
    arrays = keywords.pop("x"), keywords.pop("y")
    counts, edges = histogramdd(arrays, **keywords | {"bins": for_a_pair(bins)})
    return counts, edges[0], edges[1]


def for_a_pair(bins: Any) -> Any:
    """Converts `histogram2d`'s bins for `histogramdd`. Two items mean one for each coordinate."""
    are_shared_edges = is_sequence(bins) and (isinstance(bins, da.Array) or len(bins) > 2)
    return (bins, bins) if are_shared_edges else bins


@taking_dask_array
def histogramdd(
    arrays: Any,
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
) -> tuple[Any, list[Any]]:
    """The joint histogram of several arrays: NumPy's float64 counts, and a list of the edges.

    `arrays` is a sequence of coordinates that broadcast, or one array with a row for each point. A
    point is left out if any coordinate is masked. With `axis` there is a grid for each slice, with
    the bins last. `weights` must be real, and are added in float64.

    `bins` is a number for all coordinates, or a number or the edges for each, but no rule. `range`
    has a pair or None for each. Both may be lazy, as in `histogram`. The data is read once, after
    one further pass if any range is needed and missing. Data that changes between the two raises
    only if that pass found the range of every coordinate.

    >>> counts, edges = mgreduce.histogramdd([[0, 1], [0, 1], [0, 5]], [2, 1, [0, 9]])
    >>> counts.shape, edges[0]
    ((2, 1, 1), array([0. , 0.5, 1. ]))
    """
    axis, given = hashable_axis(axis), _coordinates(arrays)
    labelled = [array for array in given if is_labelled_type(type(array))]
    model = max(labelled, key=np.ndim, default=None)
    for array in labelled:
        require_same_labels(array, where, "where")
        require_same_labels(array, weights, "weights")
        for other in labelled:
            require_same_labels(array, other, "a coordinate")
    given = [as_array(lined_up_with(model, array, "a coordinate")) for array in given]
    names = [f"coordinate {number}" for number, _ in enumerate(given)]
    data, places = full_sized_first([*map(without_mask, given)], names)
    further = operands_for(data[0], axis, where, weights, model)
    if any(array.dtype.kind == "c" for array in (*data, *further.values())):
        raise TypeError("A joint histogram takes real coordinates and weights, not complex ones")
    if flags := [unmasked_in(array) for array in given if is_masked(array)]:
        flags += [] if where is True else [lazy(false_where_masked(further["where"]))]
        further["where"] = reduce(operator.and_, flags)
    options = Options(DOUBLE, reproducible=bool(reproducible), empty=())
    settings = options, bool(keepdims), split_every, device
    passes = Passes("histogramdd", data, axis, further, *settings, places)
    return passes.histogram(*_grid(passes, bins, range), density)


def _coordinates(arrays: Any) -> list[Any]:
    if isinstance(arrays, list | tuple) and any(map(is_sequence, arrays)):
        return list(arrays)
    if (points := as_array(arrays)).ndim < 2:
        return [arrays]
    if points.ndim > 2 or not points.shape[1] > 0:
        raise ValueError(
            f"One array must have a row for each point and a column for each coordinate, and this "
            f"has shape {points.shape}. Pass a list of arrays for coordinates of any shape."
        )
    return [points[:, column] for column in range(points.shape[1])]


def _grid(passes: Passes, bins: Any, ranges: Any) -> tuple[Binning, Any]:
    """A stand-in for the grid, and the grid, which is lazy if it depends on a Dask array."""
    dtypes = tuple([supported(passes.data[place].dtype) for place in passes.coordinates])
    bins, ranges = per_coordinate(bins, ranges, len(dtypes))
    shape = tuple([spec if isinstance(spec, int) else spec.size - 1 for spec in bins])
    require_room_for(prod(shape), COUNT_BYTES)
    unknown = [n for n, ends in zip(passes.coordinates, ranges, strict=True) if ends is None]
    survey = passes.survey(unknown) if unknown else []
    # Only where no range was given must every point lie in the grid.
    keeps_strays = is_lazy(survey) and len(unknown) == len(dtypes)
    surveys = iter(survey)
    parts = [[*islice(surveys, 3)] if ends is None else ends for ends in ranges]
    values = [value for spec, part in zip(bins, parts, strict=True) for value in (spec, *part)]
    form = dtypes, tuple(map(len, parts)), keeps_strays
    if not is_lazy(values):
        if all(len(part) == 2 for part in parts):
            return (grid := _cached_grid(repr(values), *form, *values)), grid
        return (grid := decided_from(_grid_from, *form, *values)), grid
    common = binned_dtype(np.result_type(*dtypes))
    edge_dtypes = [
        _even_edges(common, 1, range_like(ends) if ends else (0, 1, 2)).dtype
        if isinstance(spec, int)
        else spec.dtype
        for spec, ends in zip(bins, ranges, strict=True)
    ]
    expected = Binning.pending(_compared_dtypes(dtypes), edge_dtypes, shape, keeps_strays)
    return expected, decided_from(_grid_from, *form, *values)


def per_coordinate(bins: Any, ranges: Any, count: int) -> tuple[list[Any], list[Range | None]]:
    """Checks `bins` and `ranges`, and returns a list of each with an entry for each coordinate.

    A range is None if it is missing, and empty if the coordinate has edges and so needs none.
    """
    bins = _for_each("bins", bins if is_sequence(bins) else [bins] * count, count)
    ranges = _for_each("range", [None] * count if ranges is None else ranges, count)
    checked = [edges_or_lazy(spec) if is_sequence(spec) else as_bin_count(spec) for spec in bins]
    return checked, [
        () if is_sequence(spec) else None if ends is None else as_range(ends)
        for spec, ends in zip(bins, ranges, strict=True)
    ]


def _for_each(name: str, given: Any, count: int) -> list[Any]:
    if not is_sequence(given) or len(given) != count:
        raise ValueError(f"{name} must have one entry for each of the {count} coordinates")
    return list(moving.to_host(given) if moving.is_on_gpu(given) else given)


def _grid_from(
    dtypes: tuple[np.dtype, ...], lengths: tuple[int, ...], keeps_strays: bool, *values: Any
) -> Binning:
    """Makes the grid. `values` holds each coordinate's `bins`, followed by its range or survey.

    `lengths` says how many items each coordinate's range or survey has.
    """
    common, edges, rest = binned_dtype(np.result_type(*dtypes)), [], iter(values)
    for length in lengths:
        bins, *ends = islice(rest, 1 + length)
        edges.append(as_edges(_even_edges(common, bins, tuple(ends)) if ends else bins))
    return Binning.between(_compared_dtypes(dtypes), edges, keeps_strays)


@lru_cache(maxsize=64, typed=True)
def _cached_grid(text: str, *arguments: Any) -> Binning:
    """`text` keeps 0.0 and -0.0 apart in the cache, where they would count as equal."""
    return _grid_from(*arguments)


def _even_edges(common: np.dtype, bins: int, ends: Range) -> np.ndarray:
    """Edges of equal bins. `ends` is a range, or a survey: the extremes and the values' count."""
    is_survey = len(ends) == 3
    points = np.array(ends[:2] if is_survey and ends[2] else [], common)
    return np.histogramdd([points], [bins], [None if is_survey else ends])[1][0]


def _compared_dtypes(dtypes: Sequence[np.dtype]) -> list[np.dtype]:
    """NumPy converts all coordinates to one dtype, which rounds only the longest integers."""
    common = np.result_type(*dtypes)
    return [common if dtype.itemsize == 8 and dtype.kind in "iu" else dtype for dtype in dtypes]
