"""`histogram` and `bincount`, which count or weigh the elements of each group."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from math import nan
from operator import attrgetter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from mgreduce._api import functions
from mgreduce._api.array_keywords import along_axes, as_where
from mgreduce._api.axes import Axis, PlainAxis, SplitEvery, hashable_axis
from mgreduce._api.by_group import as_edges, bins_for
from mgreduce._api.compute import to_host
from mgreduce._api.scalar_keywords import Options, as_count
from mgreduce._api.submit import FIRST_INPUT, evaluated, execute, further_operands, prepare
from mgreduce._api.table import TALLY
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device
from mgreduce._cluster.memory import require_room_for
from mgreduce._compat.arrays import as_array, empty_meta, is_lazy, known_shape, meta_like
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.graphs import meta_of
from mgreduce._core.bins import Bins, compared_as
from mgreduce._core.dtypes import supported
from mgreduce._core.groups import UNKNOWN, Labels
from mgreduce._core.request import Array
from mgreduce._frontends.decisions import applied, decided, in_one_task, lazily, plain_values
from mgreduce._frontends.lazy import lazy

_DOUBLE, _COUNT_BYTES = np.dtype(np.float64), 8
# NumPy's rules that need only the count: how many bins each fits into the range of the data.
_RULES: dict[str, Callable[[int], Any]] = {
    "rice": lambda count: 2.0 * count ** (1.0 / 3),
    "sqrt": np.sqrt,
    "sturges": lambda count: np.log2(count) + 1.0,
}
_OTHER_RULES = ("auto", "doane", "fd", "scott", "stone")


class _Binning(NamedTuple):
    labels: Labels
    edges: np.ndarray | None = None


class _Passes(NamedTuple):
    """The pass that finds the range and the one that counts, with the arguments that they share."""

    label: str
    a: Array
    axis: PlainAxis
    further: dict[str, Array]
    options: Options
    keepdims: bool
    split_every: SplitEvery
    device: Device

    def survey(self, within: Bins | None = None) -> list[Array]:
        """The least and the greatest of the selected values, and their number."""
        where = {role: value for role, value in self.further.items() if role == "where"}
        groups = (Labels(None, 1, within),) if within else ()
        names, options = ("min", "max", TALLY.name), Options(empty=())
        call = prepare("range", names, FIRST_INPUT, [self.a], None, options, where, groups)
        return to_host(execute(*call, False, self.split_every, self.device))

    def tally(self, labels: Labels | da.Array, expected: Labels) -> Array:
        """`expected` stands in for labels that are lazy."""
        awaited = labels if isinstance(labels, da.Array) else None
        groups = (expected if isinstance(labels, da.Array) else labels,)
        arguments = [self.a], self.axis, self.options, self.further, groups
        call = prepare(self.label, (TALLY.name,), FIRST_INPUT, *arguments)
        return execute(*call, self.keepdims, self.split_every, self.device, awaited=awaited)[0]


def _lined_up(a: Any, axis: PlainAxis, where: Any, weights: Any) -> tuple[Array, dict[str, Array]]:
    a, further = as_array(a), further_operands(where, weights, beside=a)
    if where is not True:
        further["where"] = as_where(further["where"], known_shape(a))
    if weights is not None:
        further["weights"] = along_axes("weights", further["weights"], known_shape(a), axis)
    return a, further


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
    """NumPy's counts and edges. With `axis`, one histogram for each slice, with the bins last.

    `bins` is their number, their edges, or one of the rules "sqrt", "sturges" and "rice". Without
    edges or `range`, a first pass finds the range of the whole array.

    >>> mgreduce.histogram([0, 1, 2, 3.0], 3)
    (array([1, 1, 2]), array([0., 1., 2., 3.]))
    """
    axis, options = hashable_axis(axis), Options(reproducible=bool(reproducible), empty=())
    a, further = _lined_up(a, axis, where, weights)
    call = _Passes("histogram", a, axis, further, options, bool(keepdims), split_every, device)
    dtype = supported(a.dtype)
    dtype = np.dtype(np.uint8) if dtype.kind == "b" else dtype
    ends = None if range is None or _are_edges(bins) else _as_range(range)
    if _are_edges(bins):
        found = _with_edges(dtype, as_edges(bins), False)
    elif isinstance(bins, str):
        return _after_survey(call, dtype, _as_rule(bins, "weights" in further), ends, density)
    elif ends is None or is_lazy(ends):
        return _after_survey(call, dtype, _as_number(bins), ends, density)
    else:
        found = _between(dtype, _as_number(bins), *ends)
    return _concluded(call, found, density, found)


def _are_edges(bins: Any) -> bool:
    return isinstance(bins, list | tuple | range) or getattr(bins, "ndim", 0) > 0


def _as_number(bins: Any) -> int:
    count = as_count("bins", to_host(bins) if moving.is_on_gpu(bins) else bins, least=1)
    require_room_for(count, _COUNT_BYTES)
    return count


def _as_rule(name: str, weighted: bool) -> str:
    if name not in _RULES:
        why = "needs more than the count and the range" if name in _OTHER_RULES else "is unknown"
        raise ValueError(f"The rule {name!r} for bins {why}. Choose from: {', '.join(_RULES)}.")
    if weighted:
        raise TypeError(f"The rule {name!r} takes no weights. Pass the number of bins, or edges.")
    return name


def _as_range(given: Any) -> tuple[Any, ...]:
    """Python's numbers stay as they are, since they take the data's dtype."""
    ends = [
        value if type(value) in (int, float) else as_array(value)
        for value in (given if np.iterable(given) else ())
    ]
    if len(ends) != 2 or any(np.ndim(value) for value in ends):
        raise ValueError(f"range must be two numbers, not {given!r}")
    return tuple(
        value if isinstance(value, int | float | da.Array) else to_host(value)[()] for value in ends
    )


def _with_edges(dtype: np.dtype, edges: np.ndarray, keeps_strays: bool) -> _Binning:
    bins = bins_for(dtype, edges)
    return _Binning(Labels(None, bins.count + keeps_strays, bins, keeps_strays), edges.copy())


def _between(dtype: np.dtype, count: int, low: Any, high: Any) -> _Binning:
    return _cached_between(dtype, count, low, high, repr((low, high)))


@lru_cache(maxsize=64, typed=True)
def _cached_between(dtype: np.dtype, count: int, low: Any, high: Any, text: str) -> _Binning:
    """`text` keeps 0.0 and -0.0 apart in the cache, where they would count as equal."""
    return _with_edges(dtype, np.histogram_bin_edges(np.empty(0, dtype), count, (low, high)), False)


def _between_found(dtype: np.dtype, count: int, ends: tuple[Any, ...], *found: Any) -> _Binning:
    """The ends that were lazy are None, and their values are `found`."""
    values = iter(found)
    return _between(dtype, count, *[next(values) if end is None else end for end in ends])


def _after_survey(
    call: _Passes, dtype: np.dtype, bins: int | str, ends: tuple[Any, ...] | None, density: bool
) -> tuple[Array, Array]:
    if ends and is_lazy(ends):
        if isinstance(bins, str):
            raise TypeError(f"The rule {bins!r} needs a range that is at hand. Compute it first.")
        survey = [end for end in ends if isinstance(end, da.Array)]
        at_hand = tuple(None if isinstance(end, da.Array) else end for end in ends)
        decide: Any = partial(_between_found, dtype, bins, at_hand)
        kinds = [end.dtype.type if isinstance(end, da.Array) else type(end) for end in ends]
        model = _between(dtype, 1, kinds[0](0), kinds[1](1))
    else:
        model = _between(dtype, 1, *(ends or (0, 1)))
        survey = call.survey(model.labels.bins if ends else None)
        decide = partial(_from_survey, dtype, bins, ends, is_lazy(survey) and not ends)
    assert model.edges is not None
    strays = is_lazy(survey) and not ends
    size = UNKNOWN if isinstance(bins, str) else bins + strays
    bare = Bins(compared_as(dtype, model.edges.dtype), b"")
    expected = _Binning(Labels(None, size, bare, strays), model.edges)
    found = decided(partial(plain_values, decide), *survey)
    return _concluded(call, expected, density, found)


def _from_survey(
    dtype: np.dtype, bins: int | str, ends: tuple[Any, ...] | None, keeps_strays: bool, *found: Any
) -> _Binning:
    low, high, count = (np.ravel(value)[0] for value in found)
    extremes = np.array([low, high] if count else [], dtype)
    if isinstance(bins, str):
        first, last = np.histogram_bin_edges(extremes, 1, ends)
        spread = int(high) - int(low) if dtype.kind in "iu" else high - low
        width = spread / _RULES[bins](int(count)) if count else 0
        least = 1 if dtype.kind in "iu" else 0
        delta = (
            (np.subtract(ends[1], ends[0], dtype=float) or np.float64(1)) if ends else last - first
        )
        bins = _as_number(int(np.ceil(delta / max(width, least))) if width else 1)
    return _with_edges(dtype, np.histogram_bin_edges(extremes, bins, ends), keeps_strays)


def _concluded(call: _Passes, expected: _Binning, density: bool, found: Any) -> tuple[Array, Array]:
    """Counts in the bins `found`, and gives their edges. `expected` stands in for lazy bins."""
    # The steps below take the bins first: bound to them if at hand, or else as a lazy argument.
    is_pending = isinstance(found, da.Array)
    known, bound, pending = (expected, [], [found]) if is_pending else (found, [found], [])
    counts = call.tally(decided(attrgetter("labels"), found), expected.labels)
    labels = known.labels
    length = nan if labels.size == UNKNOWN else labels.size - labels.keeps_strays
    if density or labels.keeps_strays:
        dtype = np.result_type(counts.dtype, _DOUBLE) if density else counts.dtype
        finish = partial(_finish, bool(density), *bound)
        in_graph = partial(_finished_by_chunk, finish, length, dtype)
        counts = applied(finish, in_graph, *pending, counts)
    if known.edges is None:
        return counts, None
    on_gpu = moving.is_on_gpu(model := meta_of(counts))
    if not isinstance(counts, da.Array):
        return counts, moving.beside(known.edges, model) if on_gpu else known.edges.copy()
    edges = partial(_edges, on_gpu, *bound)
    in_graph = partial(in_one_task, edges, (length + 1,), empty_meta(1, known.edges.dtype, on_gpu))
    return counts, lazily(edges, in_graph, *pending)


def _edges(on_gpu: bool, found: _Binning) -> Array:
    return moving.to_gpu(found.edges) if on_gpu else np.array(found.edges)


def _finished_by_chunk(
    finish: Callable[..., Array], length: float, dtype: np.dtype, *arrays: da.Array
) -> da.Array:
    """The arrays are any lazy findings and then the counts, whose bins are in one chunk."""
    chunks = (*arrays[-1].chunks[:-1], (length,))
    meta = meta_like(arrays[-1], len(chunks), dtype)
    return da.map_blocks(finish, *arrays, chunks=chunks, meta=meta)


def _finish(density: bool, found: _Binning, counts: Array) -> Array:
    if found.labels.keeps_strays:
        if moving.to_host(counts[..., -1]).any():
            raise RuntimeError(
                "The data changed between the pass that found its range and the one that counts: "
                "some values now lie outside. Persist it, or make its chunks the same every time."
            )
        counts = counts[..., :-1]
    if not density:
        return counts
    assert found.edges is not None
    widths = np.diff(found.edges).astype(float)
    return evaluated(lazy(counts) / widths / functions.sum(counts, -1, keepdims=True))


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

    A first pass finds the length, which for a Dask array is unknown until it is computed.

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
    x, further = _lined_up(x, None, where, weights)
    if supported(x.dtype).kind not in "biu":
        raise TypeError(f"bincount counts integers, not {x.dtype}. For those, use histogram.")
    if "weights" in further and further["weights"].dtype.kind == "c":
        raise TypeError("bincount takes real weights. For complex ones, use stats_by.")
    dtype = _DOUBLE if "weights" in further else None
    options = Options(dtype, reproducible=bool(reproducible), empty=())
    call = _Passes("bincount", x, None, further, options, False, split_every, device)
    least, survey = as_count("minlength", minlength), call.survey()
    require_room_for(least, _COUNT_BYTES)
    expected = _Binning(Labels(None, UNKNOWN, None, is_lazy(survey)))
    decide = partial(_from_extremes, expected.labels, least)
    return _concluded(call, expected, False, decided(partial(plain_values, decide), *survey))[0]


def _from_extremes(labels: Labels, least: int, low: Any, high: Any, count: Any) -> _Binning:
    if count and low < 0:
        raise ValueError(f"bincount takes no negative values, and the least is {low}")
    size = max(int(high) + 1 if count else 0, least)
    require_room_for(size, _COUNT_BYTES)
    return _Binning(replace(labels, size=size + labels.keeps_strays))
