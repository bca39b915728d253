"""Reads elementwise steps and views out of a Dask array's graph.

A layer counts by what its tasks do, and never by its name. One that is in any way unusual is a
source, which Dask computes as it would anyway.
"""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import accumulate, chain, pairwise, product
from math import isnan, prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.blockwise import Blockwise, blockwise_token
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Alias, Task, TaskRef
from dask.utils import funcname, key_split

from mgreduce._compat.graphs import ByIdentity, Chunked
from mgreduce._core.calls import Call, Literal, astype, lowered, name_of
from mgreduce._core.dtypes import native
from mgreduce._core.trees import Tree
from mgreduce._core.views import Along, View, broadcasting, transposing
from mgreduce._plan.sources import MOST_ABSENT, Absent, Source, Uncomputed

Chunks = tuple[tuple[int, ...], ...]
_UNSIZED = "the array is empty, or has chunks of unknown size"


class _StopError(Exception):
    """Why a layer is a source."""


class Held(NamedTuple):
    """The holder of a tree."""

    array: Chunked
    stop: str = ""  # why its own layer wasn't read


class _Reading(NamedTuple):
    call: Call | None
    branches: list[tuple[Chunked, View]]
    cuts: bool = False


class Reader:
    """Makes a tree of each array. Those of one reader share what their graphs share."""

    def __init__(self, exact_only: bool, source: Callable[[Tree], Source]) -> None:
        self._exact_only, self._source = exact_only, source
        self._trees: dict[Hashable, Tree] = {}
        self._absent: dict[Tree, frozenset[Tree]] = {}  # the leaves that aren't in memory

    def tree(self, top: Chunked, most: int) -> Tree:
        """It follows at most `most` layers."""
        readings: dict[Any, _Reading] = {}
        waiting = [top]
        while waiting:
            array = waiting.pop()
            if (key := array.key) in self._trees:
                continue
            if key not in readings:
                try:
                    if len(readings) >= most:
                        raise _StopError(f"it lies behind {most} other steps" if most else _UNSIZED)
                    readings[key] = _read(array, self._exact_only)
                except _StopError as stop:
                    self._trees[key] = _source(array, str(stop))
                else:
                    waiting += array, *(branch for branch, _ in readings[key].branches)
                continue
            self._trees[key] = self._grown(array, readings[key])
        return self._trees[top.key]

    def _grown(self, own: Chunked, reading: _Reading) -> Tree:
        branches = [(self._trees[each.key], view) for each, view in reading.branches]
        absent = frozenset().union(*(self._absent_under(branch) for branch, _ in branches))
        # Dask narrows the making of what is sliced, which a fold can't.
        if reading.cuts and any(isinstance(self._source(leaf), Uncomputed) for leaf in absent):
            return _source(own, "it cuts chunks that have yet to be computed")
        if sum(prod(leaf.shape) >= prod(own.shape) for leaf in absent) > MOST_ABSENT:
            return _source(own, f"a fold would hold chunks of over {MOST_ABSENT} arrays at once")
        tree = Tree(own.shape, own.dtype, reading.call, branches, Held(own))
        self._absent[tree] = absent
        return tree

    def _absent_under(self, tree: Tree) -> frozenset[Tree]:
        if tree.branches:
            return self._absent[tree]
        return frozenset([tree] if isinstance(self._source(tree), Absent) else [])


def _source(own: Chunked, stop: str) -> Tree:
    return Tree(own.shape, own.dtype, holder=Held(own, stop))


def _read(own: Chunked, exact_only: bool) -> _Reading:
    layer = own.layer
    if layer is None or type(layer) not in (Blockwise, MaterializedLayer):
        raise _StopError(f"{key_split(own.name)} is not elementwise")
    if layer.annotations:
        raise _StopError(f"{key_split(own.name)} has annotations")
    try:
        reading = _blockwise(own, layer) if isinstance(layer, Blockwise) else _cut(own, layer)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise _StopError(f"{key_split(own.name)} is a layer of an unknown form") from error
    dtypes = tuple(native(branch.dtype) for branch, _ in reading.branches)
    dtype = dtypes[0]
    if reading.call:
        try:
            step = lowered(reading.call, dtypes)
        except (ArithmeticError, TypeError, ValueError) as error:
            raise _StopError(f"no kernel has {error}") from error
        if step.inexact and exact_only:
            name = name_of(reading.call.function)
            raise _StopError(f"the last bits of {name} vary, and reproducible is set")
        dtype = step.dtype
    if dtype != native(own.dtype):
        raise _StopError(f"{key_split(own.name)} declares {own.dtype}, and gives {dtype}")
    return reading


def _described(name: Any, reader: Chunked) -> Chunked:
    """An array that the layer of `reader` reads."""
    notes: Any = reader.graph.layers[name].collection_annotations
    chunks, dtype, shape, kind = (notes[n] for n in ("chunks", "dtype", "shape", "chunk_type"))
    on_gpu = kind == "cupy.ndarray" or (reader.on_gpu and kind == reader.kind)
    branch = Chunked(reader.graph, name, chunks, dtype, shape, kind, on_gpu)
    for each in reader, branch:
        if not each.on_gpu and each.kind != "numpy.ndarray":
            raise _StopError(f"the chunks are of type {each.kind}")
        if each.dtype.names or not prod(each.shape) or isnan(prod(each.shape)):
            raise _StopError("the array holds records" if each.dtype.names else _UNSIZED)
    return branch


def _blockwise(own: Chunked, layer: Blockwise) -> _Reading:
    task: Any = layer.task
    function, keywords = task.func, dict(task.kwargs)
    if function is getattr(da.core, "_enforce_dtype", None):
        # It casts only if the function gives another dtype, and then the layer is a source.
        function = keywords.pop("enforce_dtype_function")
        if np.dtype(keywords.pop("enforce_dtype")) != own.dtype:
            raise _StopError(f"{funcname(function)} doesn't declare the dtype that it enforces")
    if function is da.chunk.astype and keywords.keys() <= {"astype_dtype", "casting", "copy"}:
        function, further = astype, [Literal.of(np.dtype(keywords["astype_dtype"]))]
    elif function in (np.transpose, np.swapaxes) or (name_of(function) and not keywords):
        further = []
    else:
        raise _StopError(f"{funcname(function)} is not a known elementwise function")
    by_token = {blockwise_token(number): pair for number, pair in enumerate(layer.indices)}
    given: list[tuple[Any, Any]] = [by_token[argument.key] for argument in task.args]
    out = layer.output_indices
    if layer.new_axes or layer.io_deps or layer.output != own.name or len(out) != len(own.chunks):
        raise _StopError(f"{funcname(function)} is not applied element by element")
    arrays = [(_described(name, own), indices) for name, indices in given if indices is not None]

    if function in (np.transpose, np.swapaxes):
        [(branch, indices)] = arrays
        order = _order(function, len(out), [value for value, _ in given[1:]], keywords)
        if given[0][1] is None or (out, own.chunks) != tuple(
            tuple(each[axis] for axis in order) for each in (indices, branch.chunks)
        ):
            raise _StopError("it transposes each chunk, and not the array")
        return _Reading(None, [(branch, transposing(order))])

    arguments = [Literal.of(value) if indices is None else None for value, indices in given]
    if arguments.count(None) != len(arrays) or not arrays:
        raise _StopError(f"{funcname(function)} has an argument that is no number")
    if not _broadcast_as_numpy_does(arrays, out, own.chunks):
        raise _StopError(f"{funcname(function)} doesn't broadcast as NumPy does")
    branches = [(branch, broadcasting(branch.shape, own.shape)) for branch, _ in arrays]
    return _Reading(Call(function, (*arguments, *further)), branches)


def _order(function: Any, ndim: int, given: list[Any], keywords: dict[str, Any]) -> list[int]:
    """The order of axes that a call of transpose or swapaxes gives."""
    return list(function(np.empty(tuple(range(ndim))), *given, **keywords).shape)


def _broadcast_as_numpy_does(
    arrays: Sequence[tuple[Chunked, Any]], out: tuple[Any, ...], chunks: Chunks
) -> bool:
    padded = []
    for branch, indices in arrays:
        lead = len(out) - len(branch.chunks)
        if lead < 0 or tuple(indices) != out[lead:]:
            return False
        padded.append(((1,),) * lead + branch.chunks)
    return len(set(out)) == len(out) and all(
        whole in own and all(each in (whole, (1,)) for each in own)
        for whole, *own in zip(chunks, *padded, strict=True)
    )


# Reading a cut costs Python for each chunk, which a repeat must not.
_cuts: ByIdentity[tuple[tuple[Chunks, Chunks], View]] = ByIdentity()


def _cut(own: Chunked, layer: Layer) -> _Reading:
    """A layer in which each chunk is a part of one chunk of another array."""
    parts = _parts(own, layer)
    first = next(parts)
    branch = _described(first[1][0], own)
    form, known = (own.chunks, branch.chunks), _cuts.get(layer)
    if not (known and known[0] == form):
        _cuts[layer] = known = form, _view(own, branch, chain([first], parts))
    return _Reading(None, [(branch, known[1])], cuts=True)


_Part = tuple[tuple[int, ...], Any, Any]  # a chunk's place, the key it is cut from, and the index
_SPREAD = "broadcast"  # stands for the index of np.broadcast_to


def _parts(own: Chunked, layer: Layer) -> Iterator[_Part]:
    for place in product(*map(range, own.numblocks)):
        task = layer[(own.name, *place)]
        if isinstance(task, Alias) and task.target in layer:  # as rechunk leaves them
            task = layer[task.target]
        if isinstance(task, Alias):
            yield place, task.target, ()
        elif isinstance(task, Task) and task.func in (operator.getitem, da.chunk.getitem):
            source, index = task.args
            if type(source) is not TaskRef or type(index) is not tuple or task.kwargs:
                raise _StopError(f"{key_split(own.name)} is no basic slice")
            yield place, source.key, index
        elif type(task) is tuple and task[0] is np.broadcast_to and len(task) == 3:
            if task[2] != tuple(map(operator.getitem, own.chunks, place)):
                raise _StopError("broadcast_to gives other chunks than it declares")
            yield place, task[1], _SPREAD
        else:
            raise _StopError(f"{key_split(own.name)} is neither elementwise nor a basic slice")


def _view(own: Chunked, branch: Chunked, parts: Iterator[_Part]) -> View:
    """Holds every chunk to one view of the whole array."""
    edges = [list(accumulate(axis, initial=0)) for axis in branch.chunks]
    spans = [[range(a, b) for a, b in pairwise(axis)] for axis in edges]
    # For each axis of the branch, the indices that each block of one of our axes takes.
    taken: list[dict[tuple[int | None, int], range]] = [{} for _ in spans]
    for place, (name, *blocks), index in parts:
        whole = [axis[block] for axis, block in zip(spans, blocks, strict=True)]
        lengths = list(map(operator.getitem, own.chunks, place))
        picks = _spread(whole, lengths) if index is _SPREAD else _indexed(whole, index, lengths)
        for seen, (axis, span) in zip(taken, picks, strict=True):
            where = axis, 0 if axis is None else place[axis]
            if seen.setdefault(where, span) != span or name != branch.name:
                raise _StopError(f"{key_split(own.name)} is no basic slice of one array")
    return tuple(_along(own, seen) for seen in taken)


def _indexed(whole: list[range], index: Any, lengths: list[int]) -> list[tuple[int | None, range]]:
    picks: list[tuple[int | None, range]] = []
    shape: list[int] = []
    rest = [slice(None)] * (len(whole) - sum(item is not None for item in index))
    for item in (*index, *rest):
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            picks.append((len(shape), span := whole[len(picks)][item]))
            shape.append(len(span))
        elif type(item) is int or isinstance(item, np.integer):
            at = whole[len(picks)][item]
            picks.append((None, range(at, at + 1)))
        else:
            raise _StopError("it has an index that is no basic slice")
    if shape != lengths:
        raise _StopError("a slice gives other chunks than it declares")
    return picks


def _spread(whole: list[range], lengths: list[int]) -> list[tuple[int | None, range]]:
    picks: list[tuple[int | None, range]] = list(enumerate(whole, len(lengths) - len(whole)))
    for number, (axis, span) in enumerate(picks):
        if axis is None or axis < 0 or len(span) not in (1, lengths[axis]):
            raise _StopError("broadcast_to gives other chunks than it declares")
        if len(span) != lengths[axis]:
            picks[number] = None, span
    return picks


def _along(own: Chunked, taken: dict[tuple[int | None, int], range]) -> Along:
    spans = [span for span in taken.values() if span]
    if all(span == spans[0] and len(span) == 1 for span in spans):
        return Along(None, spans[0][0])
    [axis] = {axis for axis, _ in taken}
    first, second, *_ = chain(spans[0][:2], *(span[:1] for span in spans[1:2]))
    at, step = first, second - first
    for span in spans:
        if not step or span != range(at, at + step * len(span), step):
            raise _StopError(f"{key_split(own.name)} is no basic slice")
        at += step * len(span)
    return Along(axis, first, step)
