"""The passes over the data that every histogram makes.

The caller may give the bins, or else a first pass, the *survey*, finds the range of the values. For
Dask input such bins are lazy: a Dask array whose one chunk is a `Binning`. *Strays* are values that
lie outside the surveyed range. One more bin counts them, to notice data that has changed since.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from math import isnan, prod
from operator import attrgetter
from typing import Any, NamedTuple

import dask.array as da
import numpy as np

from mgreduce._api import functions
from mgreduce._api.array_keywords import along_axes, as_where
from mgreduce._api.axes import PlainAxis, SplitEvery
from mgreduce._api.by_group import as_edges, bins_for
from mgreduce._api.compose import Subject
from mgreduce._api.compute import to_host
from mgreduce._api.scalar_keywords import Options, as_count
from mgreduce._api.submit import FIRST_INPUT, evaluated, execute, further_operands, prepare
from mgreduce._api.table import TALLY
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device, reduce_whole
from mgreduce._cluster.memory import require_room_for
from mgreduce._compat.arrays import (
    as_array,
    empty_meta,
    is_lazy,
    is_masked,
    known_shape,
    masked_module,
    meta_like,
)
from mgreduce._compat.graphs import meta_of
from mgreduce._core.bins import Bins
from mgreduce._core.dtypes import supported
from mgreduce._core.expression import Nodes
from mgreduce._core.groups import UNKNOWN, Labels
from mgreduce._core.request import Array, OperandRef, Request
from mgreduce._frontends.decisions import applied, decided, in_one_task, lazily, plain_values
from mgreduce._frontends.lazy import lazy

DOUBLE, COUNT_BYTES = np.dtype(np.float64), 8
Range = tuple[Any, ...]  # its two ends, each a number or a Dask array


class Binning(NamedTuple):
    """The bins of one coordinate, or the grid of several."""

    labels: Labels
    shape: tuple[Any, ...]  # how many bins each coordinate has, or NaN until that is found
    edges: tuple[np.ndarray, ...] = ()  # for each coordinate. `bincount` has none

    @classmethod
    def between(
        cls, dtypes: Sequence[np.dtype], edges: Sequence[np.ndarray], keeps_strays: bool = False
    ) -> "Binning":
        shape = tuple([len(line) - 1 for line in edges])
        labels = _labels(tuple(map(bins_for, dtypes, edges)), shape, keeps_strays)
        return cls(labels, shape, tuple([line.copy() for line in edges]))

    @classmethod
    def pending(
        cls,
        dtypes: Sequence[np.dtype],
        edge_dtypes: Sequence[np.dtype],
        shape: tuple[Any, ...],
        keeps_strays: bool = False,
    ) -> "Binning":
        """Stands in for bins that are yet to be found. Only its dtypes and its shape are used."""
        edges = tuple([np.zeros(2, dtype) for dtype in edge_dtypes])
        bare = tuple([Bins(bins.dtype, b"") for bins in map(bins_for, dtypes, edges)])
        return cls(_labels(bare, shape, keeps_strays), shape, edges)


def _labels(bins: tuple[Bins, ...], shape: tuple[Any, ...], keeps_strays: bool) -> Labels:
    size = UNKNOWN if isnan(prod(shape)) else prod(shape) + keeps_strays
    if len(bins) == 1:
        return Labels(None, size, bins[0], keeps_strays)
    return Labels(None, size, None, keeps_strays, joint=bins)


class Passes(NamedTuple):
    """The pass that finds the range and the one that counts, with the arguments that they share."""

    label: str
    data: Sequence[Array]  # the first has the whole shape
    axis: PlainAxis
    further: dict[str, Array]
    options: Options
    keepdims: bool
    split_every: SplitEvery
    device: Device
    coordinates: tuple[int, ...] = (0,)  # each coordinate's place in `data`

    def survey(self, inputs: Sequence[int] = (0,), more: tuple[str, ...] = ()) -> list[Array]:
        """For each input, the least and greatest selected values, their number, and any `more`."""
        where = {role: value for role, value in self.further.items() if role == "where"}
        names, subjects = ("min", "max", TALLY.name, *more), tuple(map(Subject, inputs))
        call = prepare("range", names, subjects, self.data, None, Options(empty=()), where)
        return to_host(execute(*call, False, self.split_every, self.device))

    def tally(self, expected: Binning, binning: Binning | da.Array) -> Array:
        """The counts, with the cells of a grid along one axis."""
        labels = decided(attrgetter("labels"), binning)
        awaited = labels if isinstance(labels, da.Array) else None
        groups = (labels if awaited is None else expected.labels,)
        arguments = self.data, self.axis, self.options, self.further, groups
        request, arrays = prepare(self.label, (TALLY.name,), FIRST_INPUT, *arguments)
        if self.options.dtype is not None:
            dtypes = tuple([array.dtype for array in self.data])
            request = _of_coordinates(request, self.coordinates, dtypes, self.options.dtype)
        settings = self.keepdims, self.split_every, self.device
        # A GPU counts short integers in less time than Python takes over the general route.
        is_plain = settings == (False, None, "auto") and self.axis is None and len(arrays) == 1
        if is_plain and awaited is None and expected.labels.bins and moving.is_on_gpu(arrays[0]):
            return reduce_whole(request, arrays, self.device)[0]
        return execute(request, arrays, *settings, awaited=awaited)[0]

    def histogram(
        self, expected: Binning, binning: Binning | da.Array, density: bool = False
    ) -> tuple[Array, list[Array]]:
        """The counts in the bins, and their edges. `expected` stands in for a lazy `binning`."""
        # The steps below take the bins as an argument: a lazy one, or else bound by `partial`.
        pending = [binning] if isinstance(binning, da.Array) else []
        known, bound = (binning, [binning]) if isinstance(binning, Binning) else (expected, [])
        counts = self.tally(expected, binning)
        if density or known.labels.keeps_strays or known.labels.joint:
            dtype = np.result_type(counts.dtype, DOUBLE) if density else counts.dtype
            finish = partial(_finish, bool(density), *bound)
            in_graph = partial(_finished_by_chunk, finish, known.shape, dtype)
            counts = applied(finish, in_graph, *pending, counts)
        # A GPU has no long doubles, so such edges stay on the host.
        has_long_doubles = any(line.dtype.char == "g" for line in known.edges)
        on_gpu = moving.is_on_gpu(model := meta_of(counts)) and not has_long_doubles
        if not isinstance(counts, da.Array):
            return counts, [moving.beside(e, model) if on_gpu else e.copy() for e in known.edges]
        edges = []
        for number, line in enumerate(known.edges):
            pick, meta = partial(_edges, on_gpu, number, *bound), empty_meta(1, line.dtype, on_gpu)
            in_graph = partial(in_one_task, pick, (known.shape[number] + 1,), meta)
            edges.append(lazily(pick, in_graph, *pending))
        return counts, edges


@lru_cache(maxsize=64)
def _of_coordinates(
    request: Request, coordinates: tuple[int, ...], dtypes: tuple[np.dtype, ...], result: np.dtype
) -> Request:
    """Makes a tally give the dtype `result`, and find any joint bins from these inputs."""
    request = replace(request, outputs=tuple([o._replace(dtype=result) for o in request.outputs]))
    if not (request.labels and request.labels.joint):
        return request
    operands, nodes = dict(zip(request.parts, request.operands, strict=True)), Nodes()
    moved = nodes.include(request.nodes, request.roots)
    label = []
    for number, bins in zip(coordinates, request.labels.joint, strict=True):
        dtype = operands.setdefault(part := OperandRef(number), supported(dtypes[number]))
        label.append(nodes.cast(nodes.load([*operands].index(part), dtype), bins.dtype))
    return replace(
        request,
        operands=tuple(operands.values()),
        parts=tuple(operands),
        nodes=tuple(nodes.items),
        terms=tuple([t.renumbered(moved)._replace(label=tuple(label)) for t in request.terms]),
    )


def _edges(on_gpu: bool, number: int, binning: Binning) -> Array:
    return moving.to_gpu(binning.edges[number]) if on_gpu else np.array(binning.edges[number])


def _finished_by_chunk(
    finish: Callable[..., Array], shape: tuple[Any, ...], dtype: np.dtype, *arrays: da.Array
) -> da.Array:
    """Applies `finish` to each chunk. `arrays` are any lazy bins, and then the counts.

    Each chunk of the counts holds all the bins.
    """
    chunks = (*arrays[-1].chunks[:-1], *zip(shape))
    meta, new = meta_like(arrays[-1], len(chunks), dtype), range(arrays[-1].ndim, len(chunks))
    return da.map_blocks(finish, *arrays, chunks=chunks, meta=meta, new_axis=[*new])


def _finish(density: bool, binning: Binning, counts: Array) -> Array:
    if binning.labels.keeps_strays:
        if moving.to_host(counts[..., -1]).any():
            raise RuntimeError(
                "The data changed between the pass that found its range and the one that counts: "
                "some values now lie outside. Persist it, or make its chunks the same every time."
            )
        counts = counts[..., :-1]
    counts = counts.reshape(counts.shape[:-1] + binning.shape)
    if not density:
        return counts
    shares, axes = lazy(counts), tuple(range(-len(binning.shape), 0))
    for widths in np.ix_(*[np.diff(edges).astype(float) for edges in binning.edges]):
        shares = shares / widths
    return evaluated(shares / functions.sum(counts, axes, keepdims=True))


def decided_from(function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls `function` on the host. If any argument is a Dask array, so is the result."""
    if not is_lazy(arguments):
        return plain_values(function, *arguments)
    places = tuple([n for n, argument in enumerate(arguments) if isinstance(argument, da.Array)])
    at_hand = tuple([None if n in places else argument for n, argument in enumerate(arguments)])
    filled = partial(_with_computed, function, at_hand, places)
    return decided(filled, *[arguments[place] for place in places])


def _with_computed(
    function: Callable[..., Any], at_hand: tuple[Any, ...], places: tuple[int, ...], *computed: Any
) -> Any:
    values = dict(zip(places, computed, strict=True))
    return plain_values(function, *[values.get(n, argument) for n, argument in enumerate(at_hand)])


def operands_for(a: Array, axis: PlainAxis, where: Any, weights: Any, given: Any) -> dict[str, Any]:
    """Lines any `where` and `weights` up with `a`, by name if `given`, its original, has names."""
    further = further_operands(where, weights, beside=given)
    if where is not True:
        further["where"] = as_where(further["where"], known_shape(a))
    if weights is not None:
        further["weights"] = along_axes("weights", further["weights"], known_shape(a), axis)
    return further


def without_mask(array: Array) -> Array:
    return masked_module(array).getdata(array) if is_masked(array) else array


def unmasked_in(array: Array) -> Array:
    return ~lazy(masked_module(array).getmaskarray(array))


def binned_dtype(dtype: np.dtype) -> np.dtype:
    return np.dtype(np.uint8) if dtype.kind == "b" else supported(dtype)


def is_sequence(bins: Any) -> bool:
    return isinstance(bins, list | tuple | range) or getattr(bins, "ndim", 0) > 0


def edges_or_lazy(bins: Any) -> Array:
    """Checks bin edges. Of lazy edges it checks only the shape and dtype, and not the values."""
    if not isinstance(edges := as_array(bins), da.Array):
        return as_edges(edges)
    as_edges(np.broadcast_to(np.zeros((), edges.dtype), np.fmin(edges.shape, 2).astype(int)))
    return edges


def as_bin_count(bins: Any) -> int:
    if isinstance(bins, da.Array):
        raise TypeError("Here the number of bins can't be a Dask array. Compute it first.")
    count = as_count("bins", to_host(bins) if moving.is_on_gpu(bins) else bins, least=1)
    require_room_for(count, COUNT_BYTES)
    return count


def as_range(given: Any) -> Range:
    """Checks a `range`. Python's numbers stay as they are, since they take the data's dtype."""
    ends = [
        value if type(value) in (int, float) else as_array(value)
        for value in (given if np.iterable(given) else ())
    ]
    if len(ends) != 2 or any(getattr(value, "ndim", 0) for value in ends):
        raise ValueError(f"range must be two numbers, not {given!r}")
    return tuple(
        value if isinstance(value, int | float | da.Array) else to_host(value)[()] for value in ends
    )


def range_like(ends: Range) -> Range:
    """A range that isn't lazy, and gives edges of the same dtype as `ends` would."""
    if not is_lazy(ends):
        return ends
    low, high = (end.dtype.type if isinstance(end, da.Array) else type(end) for end in ends)
    return low(0), high(1)
