"""`stats_by` and `coarsen`: the statistics of each group, and of each window."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from math import prod
from typing import Any, Literal

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from mgreduce._api.array_keywords import along_axes, broadcastable
from mgreduce._api.axes import Axis, SplitEvery, hashable_axis, reduced_axes
from mgreduce._api.by_name import chosen_names, reduce_named
from mgreduce._api.compute import to_host
from mgreduce._api.scalar_keywords import Options, as_count
from mgreduce._api.statistic import OF_TWO_ARRAYS
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._api.table import selects
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import as_array, is_at_once_on_gpu, known_shape
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.graphs import ByIdentity
from mgreduce._compat.labelled_arrays import lined_up_with
from mgreduce._core.bins import NO_GROUP, Bins, compared_as
from mgreduce._core.dtypes import supported
from mgreduce._core.groups import GroupAxis, Labels, Runs, Windows
from mgreduce._core.request import Array

_Results = dict[str, Any]
Boundary = Literal["exact", "trim", "pad"]

# Labels along one axis can be reduced as runs of equal labels, or looked up for each element. A run
# costs some 50 µs of Python in each chunk, so runs are faster only if they are long or few.
_LEAST_RUN_ELEMENTS, _FEW_RUNS = 1 << 12, 64
# But only runs let a large output be made a few groups at a time.
_MANY_OUTPUTS, _LEAST_ACROSS = 1 << 16, 128
# Searching for runs is cheap on a short axis, or if each label from a GPU serves many values.
_SHORT_AXIS, _LEAST_ELEMENTS_A_FETCHED_LABEL = 1 << 16, 1024


@taking_dask_array
def stats_by(
    a: Any,
    by: Any,
    names: str | Iterable[str],
    axis: Axis = None,
    *,
    size: int | None = None,
    bins: Any = None,
    empty: Mapping[str, Any] | None = None,
    other: Any = None,
    method: str = "linear",
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 0,
    correction: float | None = None,
    min_count: int | None = None,
    fill_value: int | None = None,
    bias: bool = True,
    fisher: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> dict[str, Any]:
    """Statistics of each group of elements, from one read, as a dict by name.

    The groups take the place of the first reduced axis. `names` and the keywords not listed here
    are those of `stats`. `argmin` and `argmax` give the index in the whole slice, and not among the
    group's members. For labels that vary along several axes, a GPU adds in no fixed order, so the
    last bits of floats may differ from run to run unless you give ``reproducible=True``.

    A group with no member neither warns nor raises. It gives the identity for a sum, a product, a
    count, `any` and `all`. For integers, `min` and `max` give the dtype's far end and `ptp` gives
    0. An index is -1, as it is for a group of NaN without `fill_value`. Any other statistic gives
    NaN, or a masked value for masked input.

    Parameters
    ----------
    by
        Integer labels, which line up with `a` as `weights` do. Masked ones are left out.
    size
        The number of groups. Labels outside ``range(size)`` are left out. The default is the
        largest label plus 1, which waits for the GPU if the labels are CuPy's. Dask labels need
        `size` or `bins`. Too many groups for the memory are a `MemoryError`.
    bins
        Rising edges. `by` then holds values, which fall between them as in `histogram`.
    empty
        Other values for a group with no member, such as ``{"sum": np.nan}``. The result's dtype
        widens if it can't hold them.
    other
        The second array for "cov" and "corr", which broadcasts to `a`. `ddof` is 0 here, so pass 1
        for the default of `cov`.
    method
        The method of medians and percentiles, as in `quantile`.

    >>> mgreduce.stats_by([1.0, 2, 3, 6], [0, 2, 0, 2], ["count", "mean"])
    {'count': array([2, 0, 2]), 'mean': array([ 2., nan,  4.])}
    """
    return _by_label(**locals())


def _by_label(a: Any, by: Any, names: Any, axis: Any, size: Any, bins: Any, **keywords: Any) -> Any:
    names, given, by_is_data = chosen_names(names, has_other=True), by, by is a
    keywords["other"] = _second_array(a, keywords["other"], names)
    keywords |= further_operands(keywords["where"], keywords["weights"], by=by, beside=a)
    a, by, axis = as_array(a), keywords.pop("by", None), hashable_axis(axis)
    by = a if by_is_data else along_axes("by", by, known_shape(a), axis)
    axes = reduced_axes(axis, a.ndim)

    def grouped_by(by: Array) -> dict[str, Any]:
        groups = _groups_of(a, by, axes, size, bins, has_quantiles=any(map(selects, names)))
        labels = by if isinstance(groups, Labels) and not by_is_data else None
        return reduce_named(a, names, axis, groups=(groups,), by=labels, **keywords)

    if (
        moving.is_on_gpu(given)
        and is_at_once_on_gpu([a])
        and _is_cheap_to_find_runs(a, by)
        and _only_axis(by, axes) is not None
    ):
        return _with_labels_fetched(given, by, grouped_by)
    return grouped_by(by)


def _second_array(a: Any, other: Any, names: tuple[str, ...]) -> Array | None:
    needing = [name for name in names if name in OF_TWO_ARRAYS]
    if other is None:
        if needing:
            raise ValueError(f"{needing[0]} takes two arrays. Pass the second as other.")
        return None
    if not needing:
        raise ValueError(f"other was given, but none of {', '.join(names)} takes it")
    other = as_array(lined_up_with(a, other, "other"))
    return broadcastable("other", other, known_shape(as_array(a)))


_last_fetched: ByIdentity[np.ndarray] = ByIdentity()


def _with_labels_fetched(
    given: Array, by: Array, reduce_by: Callable[[Array], _Results]
) -> _Results:
    """Calls `reduce_by` with a host copy of `by`, which is the GPU array `given`, lined up.

    Waiting for that copy would idle the GPU. So a repeated call starts at once with the labels of
    the last call, and starts over if they turn out to have changed.
    """
    fetched, last = moving.to_host_later(by), _last_fetched.get(given)
    if last is not None and (last.shape, last.dtype) == (by.shape, by.dtype):
        with suppress(ValueError):  # unless the labels have changed, it is raised again below
            results = reduce_by(last)
            if fetched().tobytes() == last.tobytes():
                return results
    last = _last_fetched[given] = fetched().copy()
    return reduce_by(last)


def _groups_of(
    a: Array, by: Array, axes: tuple[int, ...], size: Any, bins: Any, has_quantiles: bool
) -> GroupAxis:
    dtype, replaces = supported(by.dtype, "labels of dtype"), axes[0] if axes else None
    size = None if size is None else as_count("size", size)
    binning = None if bins is None else bins_for(dtype, as_edges(bins))
    if binning and size not in (None, binning.count):
        raise ValueError(f"size is {size}, and bins has the edges of {binning.count} groups")
    if not binning and dtype.kind not in "biu":
        raise TypeError(
            f"by holds {dtype} values, and labels must be integers. To group them by intervals, "
            "pass the edges as bins. Otherwise convert them with .astype(int)."
        )
    size = binning.count if binning else size
    along = _only_axis(by, axes)
    if along is not None and _is_cheap_to_find_runs(a, by):
        by = moving.to_host(by)
        line = np.ma.getdata(by).tobytes(), by.dtype, np.ma.getmaskarray(by).tobytes()
        runs = _runs(*line, axes[0], size, binning, along)
        if _prefers_runs(runs, a, axes, has_quantiles):
            return runs
        size = runs.size
    return Labels(replaces, _size_for(by) if size is None else size, binning)


def as_edges(bins: Any) -> np.ndarray:
    if isinstance(edges := as_array(bins), da.Array):
        raise TypeError("Here bins can't be a Dask array. Compute them first.")
    edges = np.asarray(to_host(edges))
    if edges.ndim != 1 or len(edges) < 2:
        raise ValueError(f"bins must be 1d, with at least two edges, and has shape {edges.shape}")
    if edges.dtype.kind not in "biuf":
        raise TypeError(f"bins must be real numbers, not {edges.dtype}")
    if not (rising := edges[:-1] <= edges[1:]).all():
        at = rising.argmin()
        raise ValueError(
            f"bins must increase monotonically, but {edges[at + 1]} follows {edges[at]}"
        )
    return edges


def bins_for(values: np.dtype, edges: np.ndarray) -> Bins:
    if values.kind == "c":
        raise TypeError("Complex values have no bins. Pass .real, .imag or abs().")
    return Bins.between(edges, compared_as(values, edges.dtype))


def _size_for(by: Array) -> int:
    if isinstance(by, da.Array):
        raise ValueError(
            "by is a Dask array, whose labels aren't known yet. Pass their number as size, "
            "which is int(mgreduce.max(by)) + 1, or pass bins."
        )
    request, arrays = prepare("max", ("max",), FIRST_INPUT, [by], None, Options(empty=()), {})
    [most] = to_host(execute(request, arrays, False, None, "auto"))
    return 0 if np.ma.is_masked(most) or not by.size else max(int(most) + 1, 0)


def _only_axis(by: Array, axes: tuple[int, ...]) -> int | None:
    """The one axis that `by` varies along, if that axis is reduced and `by` isn't lazy."""
    varying = [axis for axis, length in enumerate(by.shape) if length != 1]
    is_at_hand = moving.is_on_gpu(by) or isinstance(by, np.ndarray)
    return varying[0] if is_at_hand and len(varying) == 1 and varying[0] in axes else None


def _is_cheap_to_find_runs(a: Array, by: Array) -> bool:
    """Whether searching the labels for runs costs little beside the reduction."""
    if moving.is_on_gpu(by) and not isinstance(a, da.Array):
        return a.size >= by.size * _LEAST_ELEMENTS_A_FETCHED_LABEL
    return by.size <= _SHORT_AXIS or a.size >= by.size * _LEAST_ACROSS


@lru_cache(maxsize=16)
def _runs(
    content: bytes,
    dtype: np.dtype,
    mask: bytes,
    replaces: int,
    size: int | None,
    bins: Bins | None,
    axis: int,
) -> Runs:
    values, hidden = np.frombuffer(content, dtype), np.frombuffer(mask, bool)
    size = _size_for(values[~hidden]) if size is None else size
    with np.errstate(all="ignore"):
        groups = Labels(replaces, size, bins).locate(values.astype(bins.dtype) if bins else values)
    return Runs.of(np.where(hidden, NO_GROUP, groups), replaces, size, axis)


def _prefers_runs(runs: Runs, a: Array, axes: tuple[int, ...], has_quantiles: bool) -> bool:
    chunk = list(map(max, a.chunks)) if isinstance(a, da.Array) else a.shape
    count, across = runs.table.shape[1], prod(chunk) / max(chunk[runs.axis], 1)
    outputs = runs.size * prod(n for axis, n in enumerate(chunk) if axis not in axes)
    is_long = across * a.shape[runs.axis] >= count * _LEAST_RUN_ELEMENTS
    # Quantiles make all their groups at once either way.
    is_large = outputs >= _MANY_OUTPUTS and across >= _LEAST_ACROSS and not has_quantiles
    return count <= _FEW_RUNS or is_long or is_large


@taking_dask_array
def coarsen(
    a: Any,
    factors: Mapping[int, int],
    name: str = "mean",
    *,
    boundary: Boundary = "exact",
    dtype: DTypeLike | None = None,
    split_every: SplitEvery = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 0,
    correction: float | None = None,
    min_count: int | None = None,
    fill_value: int | None = None,
    bias: bool = True,
    fisher: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> Any:
    """Shrinks an array, by taking one statistic of each window of neighbours.

    `factors` maps axes to the windows' lengths, and windows may cross chunks. `name` and the
    further keywords are those of `stats`. `argmin` and `argmax` give the flat index within a full
    window. Where a length doesn't divide its axis, `boundary` "exact" is an error, "trim" leaves
    the rest out, and "pad" makes it a short last window.

    >>> mgreduce.coarsen(np.arange(5.0), {0: 2}, boundary="pad")
    array([0.5, 2.5, 4. ])
    """
    arguments = dict(locals())
    if not isinstance(arguments.pop("name"), str):
        raise TypeError(f'name must be one statistic, such as "mean", not {name!r}')
    [result] = stats_of_windows(names=name, **arguments).values()
    return result


def stats_of_windows(
    a: Any,
    factors: Mapping[int, int],
    names: str | Iterable[str],
    boundary: Boundary | Mapping[int, Boundary],
    **keywords: Any,
) -> dict[str, Any]:
    """`coarsen` for several statistics from one read, and with a boundary for each axis."""
    if not isinstance(factors, Mapping):
        raise TypeError(f"factors must map axes to lengths, as {{0: 2}} does, not be {factors!r}")
    keywords |= further_operands(keywords.get("where", True), keywords.get("weights"), beside=a)
    a = as_array(a)
    axes = normalize_axis_tuple(tuple(factors), a.ndim, "factors")
    boundaries = boundary if isinstance(boundary, Mapping) else dict.fromkeys(factors, boundary)
    groups = tuple(
        _windows(known_shape(a), axis, factors[key], boundaries[key])
        for axis, key in sorted(zip(axes, factors, strict=True))
    )
    return reduce_named(a, names, axes, groups=groups, empty={}, **keywords)


def _windows(shape: tuple[int | None, ...], axis: int, length: Any, boundary: str) -> Windows:
    if boundary not in ("exact", "trim", "pad"):
        raise ValueError(f"boundary must be 'exact', 'trim' or 'pad', not {boundary!r}")
    length, whole = as_count(f"The window's length on axis {axis}", length, least=1), shape[axis]
    if whole is None:
        raise ValueError(f"Axis {axis} has chunks of unknown size. Call compute_chunk_sizes().")
    count, rest = divmod(whole, length)
    if rest and boundary == "exact":
        raise ValueError(
            f"Windows of {length} don't divide axis {axis}, of length {whole}. "
            "Pass boundary='trim' or 'pad'."
        )
    return Windows(axis, count + (rest > 0 and boundary == "pad"), length)
