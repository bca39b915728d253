"""Turns the arrays of the package dask-array into Dask's own, and back. Neither computes anything.

Elementwise steps and views become the same steps in Dask, whose layers the front end reads. Any
other node becomes one layer, which holds the graph that dask-array would run for it.
"""

import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.blockwise import optimize_blockwise
from dask.highlevelgraph import HighLevelGraph, Layer
from dask.task_spec import Task, TaskRef
from toolz import concat

from mgreduce._compat.graphs import (
    ByIdentity,
    Chunked,
    DeferredLayer,
    TaskLayer,
    top_layer,
    with_layer,
)
from mgreduce._compat.layers import cutting_layers
from mgreduce._compat.table_rows import take_rows
from mgreduce._core.calls import name_of

PACKAGE = "dask_array"
PINNING = "_pinned"  # the method that optimizes an array before it is computed or persisted
# dask-array pushes these down into a node that we don't translate, which then reads or makes less.
_PUSHED_DOWN = ("SliceSlicesIntegers", "Rechunk", "Shuffle")

# A repeated call must get the same layers, since facts about persisted chunks are noted on them.
_translations: ByIdentity[da.Array] = ByIdentity()


class _Wrapped(DeferredLayer):
    """The tasks of a Dask array inside a node of dask-array's, and the array itself."""

    def __init__(self, array: da.Array) -> None:
        keys, graph = Chunked.of(array).keys, array.dask
        # Joining single tasks as well would repeat those that several results share.
        super().__init__(lambda: _sealed(optimize_blockwise(graph, keys).cull(set(keys))))
        self.array, self._token = array, uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        """dask-array reuses any live node with an equal token, which may hold dead futures."""
        return self._token


def _sealed(graph: HighLevelGraph) -> dict[Any, Any]:
    """Hides each task's arguments. On frisky, dask-array rebuilds them and breaks named tuples."""
    tasks = dict(graph)
    for key, task in tasks.items():
        if isinstance(task, Task):
            needs = list(task.dependencies)
            tasks[key] = Task(key, partial(_run, task, needs), *map(TaskRef, needs))
    return tasks


def _run(task: Task, needs: list[Any], *values: Any) -> Any:
    return task(dict(zip(needs, values, strict=True)))


def foreign_type() -> Any:
    """dask-array's class of arrays, or () for `isinstance` if nobody has imported the package."""
    return getattr(sys.modules.get(PACKAGE), "Array", ())


def as_foreign(array: da.Array, into: Any = None) -> Any:
    """Wraps a Dask array as one of dask-array's. Given `into`, it changes that one in place."""
    from_graph = sys.modules[f"{PACKAGE}.core"].from_graph
    foreign = from_graph(_Wrapped(array.copy()), array._meta, array.chunks, [], array.name)
    if into is None:
        return foreign
    into._replace_expr(foreign.expr)
    return into


def holds_ours(foreign: Any) -> bool:
    """Whether an array of dask-array's is made from one that `as_foreign` gave."""
    return next(_wrapped_under(foreign.expr), None) is not None


def is_windows(foreign: Any) -> bool:
    return _kind(foreign.expr) == "SlidingWindowView"


def _wrapped_under(top: Any) -> Iterator[da.Array]:
    for node in top.walk():
        if _kind(node) == "FromGraph" and isinstance(layer := node.operand("layer"), _Wrapped):
            yield layer.array


def as_dask(foreign: Any) -> da.Array:
    """A Dask array with the same values, chunks and dtype."""
    # The layers are kept for later calls, so they must not get this caller's annotations.
    return Context().run(_translated, foreign.expr).copy()


def _translated(top: Any) -> da.Array:
    arrays: dict[int, da.Array] = {}
    waiting = [top]
    while waiting:  # not by recursion, since a loop in a script builds a deep tree
        node = waiting.pop()
        if id(node) in arrays:
            continue
        array = _translations.get(node)
        if array is None and _kind(node) in _STEPS:
            if missing := [child for child in node.dependencies() if id(child) not in arrays]:
                waiting += node, *missing
                continue
            array = _step(node, [arrays.get(id(child), child) for child in node.operands])
        arrays[id(node)] = _opaque(node) if array is None else array
    return arrays[id(top)]


def _kind(node: Any) -> str:
    return type(node).__name__ if type(node).__module__.startswith(f"{PACKAGE}.") else ""


def _step(node: Any, operands: list[Any]) -> da.Array | None:
    """Translates one node. Returns None unless Dask's step declares the same chunks and types."""
    branches = node.dependencies()
    if branches and not all(n.size > 0 for n in (node, *branches)):  # and so not NaN
        return None
    with suppress(AttributeError):  # another version of the package may name things otherwise
        if _kind(node) in _PUSHED_DOWN and _translations.get(node.array) is None:
            return None
        array = _STEPS[_kind(node)](node, *operands)
        if array is not None and (not branches or _declared(array) == _declared(node)):
            _translations[node] = array
            return array
    return None


def _declared(array: Any) -> tuple[Any, ...]:
    return array.chunks, array.dtype, type(array._meta)


def _opaque(node: Any) -> da.Array:
    """Wraps a node as one layer. It isn't cached, since the layer would keep the node alive."""
    return _of_layer(node, DeferredLayer(foreign_type()(node).__dask_graph__))


def _of_layer(node: Any, layer: Layer) -> da.Array:
    # A plan must know which of its results Dask's tasks read.
    ours = list(_wrapped_under(node))
    graph = HighLevelGraph.merge(*(array.dask for array in ours))
    graph = with_layer(graph, node.name, layer, *(array.name for array in ours))
    return da.Array(graph, node.name, node.chunks, node.dtype, node._meta)


def _from_graph(node: Any, layer: Any, *_: Any) -> da.Array | None:
    if isinstance(layer, _Wrapped):
        return layer.array
    return None if node.dependencies() else _of_layer(node, TaskLayer(node._layer()))


def _from_array(node: Any, values: Any, *_: Any) -> da.Array | None:
    return _of_layer(node, TaskLayer(node._layer())) if type(values) is np.ndarray else None


def _elementwise(node: Any, *operands: Any) -> da.Array | None:
    arguments = operands[len(node._parameters) :]
    if node.where is not True or not any(isinstance(arg, da.Array) for arg in arguments):
        return None
    if node.op is sys.modules[PACKAGE].chunk.astype:
        return arguments[0].astype(node.dtype)
    if node.user_kwargs or not name_of(node.op):
        return None
    aligned = map(partial(_in_chunks_of, node), node.elemwise_args, arguments)
    return da.core.elemwise(node.op, *aligned, dtype=node.operand("dtype"))


def _in_chunks_of(step: Any, operand: Any, array: Any) -> Any:
    """Rechunks an operand as `step` is. Dask would cut chunks that dask-array may join."""
    if not isinstance(array, da.Array):
        return array
    pairs = zip(array.shape, step.chunks[step.ndim - array.ndim :], strict=True)
    chunks = tuple((1,) if length == 1 else whole for length, whole in pairs)
    if _kind(operand) == "Shuffle" and (table := _translations.get(operand.array)) is not None:
        return _looked_up(operand, table, chunks)
    if array.chunks == chunks:
        return array
    aligned = array.rechunk(chunks)
    if _kind(operand) == "SliceSlicesIntegers" and _translations.get(operand) is not None:
        cutting_layers[top_layer(aligned)] = array.name  # a shifted slice, which is still a view
    return aligned


def _looked_up(node: Any, table: da.Array, chunks: Any) -> da.Array:
    indices = np.fromiter(concat(node.indexer), np.int64) % table.shape[node.axis]
    return take_rows(table, indices, node.axis, chunks)


def _constant(node: Any, *_: Any) -> da.Array:
    value = node._wrapped_func((), meta=np.empty(0))[()]
    return da.full(node.shape, value, dtype=node.dtype, chunks=node.chunks, meta=node._meta)


# The translator for each class of node. It takes the node and its operands, already translated.
_STEPS: dict[str, Callable[..., da.Array | None]] = {
    "FromGraph": _from_graph,
    "FromArray": _from_array,
    "Elemwise": _elementwise,
    "SliceSlicesIntegers": lambda node, array, *_: array[node.index],
    "Transpose": lambda node, array, *_: array.transpose(node.axes),
    "Squeeze": lambda node, array, *_: array.squeeze(node.axis),
    "ExpandDims": lambda node, array, *_: array[
        tuple(None if axis in node.axes else slice(None) for axis in range(node.ndim))
    ],
    "BroadcastTo": lambda node, array, *_: da.broadcast_to(array, node.shape, node.chunks),
    "Rechunk": lambda node, array, *_: array.rechunk(node.chunks, method=node.method),
    "Shuffle": lambda node, array, *_: _looked_up(node, array, node.chunks),
    "Concatenate": lambda node, array, axis, _, *rest: da.concatenate([array, *rest], axis),
    **dict.fromkeys(("Zeros", "Ones", "Full"), _constant),
}
