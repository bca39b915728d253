"""Says what one layer of a Dask array's graph does, if it is elementwise, a view or a stencil.

A layer counts by what its tasks do, and never by its name. One that is in any way unusual is left
to Dask, which computes it as it would anyway.
"""

import operator
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise, product
from math import isnan, prod
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask.array import _shuffle, wrap
from dask.blockwise import Blockwise, blockwise_token
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.task_spec import Alias, Task, TaskRef
from dask.utils import funcname, key_split

from mgreduce._backends import moving
from mgreduce._compat import stencil_layers
from mgreduce._compat.graphs import ByIdentity, Chunked
from mgreduce._compat.table_rows import lookup_layers
from mgreduce._core.calls import Elementwise, LackingError, Literal, astype, lowered, name_of
from mgreduce._core.dtypes import native
from mgreduce._core.stencils import Gradient
from mgreduce._core.views import Along, Lookup, View, broadcasting, transposing

Chunks = tuple[tuple[int, ...], ...]
UNSIZED = "the array is empty, or has chunks of unknown size"
JOINS_ARRAYS = "it concatenates different arrays"

# For messages only. Dask names a layer after the function that builds it, which users never call.
_OPERATIONS = {
    "rechunk": "a rechunk that joins chunks",
    "getitem": "indexing",
    "overlap": "map_overlap",
    "trim": "map_overlap",
    "array": "from_array",
    "read": "open_volume",
    "lambda": "map_blocks of a lambda",
}

_GETTERS = da.core.getter, da.core.getter_inline  # those of from_array and asarray


class UnreadableLayerError(Exception):
    """A layer can't be fused. The text says why, in words that follow "since"."""


class LayerStep(NamedTuple):
    """What a layer does to its *branches*, the arrays it reads: a call, or a view of just one."""

    call: Elementwise | None
    branches: list[tuple[Chunked, View]]
    cuts: bool = False  # whether each of its chunks is a part of one of the branch's
    lookup: Lookup | None = None  # the branch is then a table, which is indexed before the view
    constant: np.generic | None = None  # the value of every element, if it has no branch
    restores_chunks: bool = False  # whether it rechunks a concatenation, as xarray's `roll` does
    joined_axis: int | None = None  # along which it concatenates its branches
    gradient: Gradient | None = None  # the arguments, if it is the gradient of its branch


# For each layer that only moves the edges of another array's chunks, that array's name. A stage
# reads that array in its place.
cutting_layers: ByIdentity[str] = ByIdentity()


def operation_of(array: Chunked) -> str:
    """What the user did to make an array, as far as the name of its layer tells."""
    name = key_split(array.name)
    stem, *rest = name.lstrip("_").split("-")
    if "aggregate" in rest:
        return f"Dask's own {stem.removesuffix('_agg')}"
    return _OPERATIONS.get(stem, name)


def is_step(array: Chunked) -> bool:
    """Whether it is computed from other arrays, as opposed to read, generated or only joined."""
    if array.layer is None or key_split(array.name) in ("concatenate", "stack"):
        return False
    needed = (array.graph.layers[name] for name in array.graph.dependencies[array.name])
    return any("chunks" in (layer.collection_annotations or ()) for layer in needed)


def read_layer(array: Chunked, exact_only: bool) -> LayerStep:
    """Returns what the array's top layer does, or raises `UnreadableLayerError`.

    With `exact_only`, it also raises for a step whose last bits depend on the device.
    """
    layer = array.layer
    if layer is not None and (lookup := lookup_layers.get(layer)) and not layer.annotations:
        whole = cutting_layers.get(array.graph.layers[lookup[0]])  # or it would be joined again
        table = _described(whole or lookup[0], array), _whole(array)
        return LayerStep(None, [table], cuts=True, lookup=lookup[1])
    if layer is not None and (whole := cutting_layers.get(layer)):
        return LayerStep(None, [(_described(whole, array), _whole(array))])
    if layer is None or type(layer) not in (Blockwise, MaterializedLayer):
        raise UnreadableLayerError(f"{operation_of(array)} is not elementwise")
    if layer.annotations:
        raise UnreadableLayerError(f"{operation_of(array)} has annotations")
    try:
        step = _blockwise(array, layer) if isinstance(layer, Blockwise) else _cut(array, layer)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UnreadableLayerError(f"{operation_of(array)} has tasks of an unknown form") from error
    dtypes = tuple(native(branch.dtype) for branch, _ in step.branches)
    dtype = dtypes[0] if step.constant is None else step.constant.dtype
    if step.gradient and exact_only and dtype.kind == "c":
        raise UnreadableLayerError(
            "the last bits of complex quotients vary, and reproducible is set"
        )
    if step.call:
        try:
            typed = lowered(step.call, dtypes)
        except (ArithmeticError, TypeError, ValueError) as error:
            whole = f"{operation_of(array)} of {' and '.join(map(str, dtypes))}"
            lacking = error if isinstance(error, LackingError) else whole
            raise UnreadableLayerError(f"no kernel has {lacking}") from error
        if typed.inexact and exact_only:
            name = name_of(step.call.function)
            raise UnreadableLayerError(f"the last bits of {name} vary, and reproducible is set")
        dtype = typed.dtype
    if dtype != native(array.dtype):
        raise UnreadableLayerError(
            f"{operation_of(array)} declares {array.dtype}, and gives {dtype}"
        )
    return step


def _whole(array: Chunked) -> View:
    return broadcasting(array.shape, array.shape)


def _described(name: Any, reader: Chunked) -> Chunked:
    """Describes the array called `name`, which the layer of `reader` reads."""
    notes: Any = reader.graph.layers[name].collection_annotations
    chunks, dtype, shape, kind = (notes[n] for n in ("chunks", "dtype", "shape", "chunk_type"))
    on_gpu = kind == "cupy.ndarray" or (reader.on_gpu and kind == reader.kind)
    branch = Chunked(reader.graph, name, chunks, dtype, shape, kind, on_gpu)
    for array in reader, branch:
        if not array.on_gpu and array.kind != "numpy.ndarray":
            raise UnreadableLayerError(f"the chunks are of type {array.kind}")
        if array.dtype.names or not prod(array.shape) or isnan(prod(array.shape)):
            raise UnreadableLayerError("the array holds records" if array.dtype.names else UNSIZED)
    return branch


def _blockwise(array: Chunked, layer: Blockwise) -> LayerStep:
    task: Any = layer.task
    function, keywords = task.func, dict(task.kwargs)
    if (constant := _constant(function)) is not None:
        return LayerStep(None, [], constant=constant)
    if function in _GETTERS and (number := _number_on_gpu(array)) is not None:
        return LayerStep(None, [], constant=number)
    if gradient := stencil_layers.gradient_in(array, layer, partial(_described, reader=array)):
        return LayerStep(None, [(gradient[0], _whole(array))], gradient=gradient[1])
    if function is getattr(da.core, "_enforce_dtype", None):
        # It casts only if the function gives another dtype, and then the layer is a source.
        function = keywords.pop("enforce_dtype_function")
        if np.dtype(keywords.pop("enforce_dtype")) != array.dtype:
            raise UnreadableLayerError(
                f"{funcname(function)} doesn't declare the dtype that it enforces"
            )
    if function is da.chunk.astype and keywords.keys() <= {"astype_dtype", "casting", "copy"}:
        function, further = astype, [Literal.of(np.dtype(keywords["astype_dtype"]))]
    elif function in (np.transpose, np.swapaxes, moving.to_host) or (
        name_of(function) and not keywords
    ):
        further = []
    elif function in _GETTERS:
        raise UnreadableLayerError("Dask or xarray fetches these chunks from their file or array")
    else:
        # Dask wraps some functions, and then only the layer's name tells what the user called.
        name = operation_of(array) if funcname(function).startswith("_") else funcname(function)
        raise UnreadableLayerError(f"{name} is not a known elementwise function")
    by_token = {blockwise_token(number): pair for number, pair in enumerate(layer.indices)}
    given: list[tuple[Any, Any]] = [by_token[argument.key] for argument in task.args]
    out = layer.output_indices
    if (
        layer.new_axes
        or layer.io_deps
        or layer.output != array.name
        or len(out) != len(array.chunks)
    ):
        raise UnreadableLayerError(f"{funcname(function)} is not applied element by element")
    arrays = [(_described(name, array), indices) for name, indices in given if indices is not None]

    if function in (np.transpose, np.swapaxes):
        [(branch, indices)] = arrays
        order = _order(function, len(out), [value for value, _ in given[1:]], keywords)
        if given[0][1] is None or (out, array.chunks) != tuple(
            tuple(per_axis[axis] for axis in order) for per_axis in (indices, branch.chunks)
        ):
            raise UnreadableLayerError("it transposes each chunk, and not the array")
        return LayerStep(None, [(branch, transposing(order))])

    arguments = [Literal.of(value) if indices is None else None for value, indices in given]
    if arguments.count(None) != len(arrays) or not arrays:
        raise UnreadableLayerError(f"{funcname(function)} has an argument that is no number")
    if not _broadcast_as_numpy_does(arrays, out, array.chunks):
        raise UnreadableLayerError(f"{funcname(function)} doesn't broadcast as NumPy does")
    branches = [(branch, broadcasting(branch.shape, array.shape)) for branch, _ in arrays]
    if function is moving.to_host:  # a plan moves its results itself
        return LayerStep(None, branches)
    return LayerStep(Elementwise(function, (*arguments, *further)), branches)


def _constant(function: Any) -> np.generic | None:
    """The one value that a task of `zeros`, `ones`, `full` or their `_like` forms repeats."""
    curried: Any = function.func if isinstance(function, partial) else None
    if getattr(curried, "func", None) is not wrap._broadcast_trick_inner.func:
        return None
    if curried.args not in [(np.zeros_like,), (np.ones_like,), (np.full_like,)]:
        return None
    sample = function((), meta=np.empty(0))  # on the host, whatever the chunks
    return sample[()] if sample.dtype.kind in "biufc" else None


def _number_on_gpu(array: Chunked) -> np.generic | None:
    """The value of `from_array` of a CuPy array with no axes, which is what `pad` fills with."""
    layer = array.graph.layers.get(name := f"original-{array.name}")
    original: Any = layer and layer.get(name)
    is_number = not array.shape and moving.is_on_gpu(original) and array.dtype.kind in "biufc"
    return moving.to_host(original)[()] if is_number else None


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
        whole in given and all(lengths in (whole, (1,)) for lengths in given)
        for whole, *given in zip(chunks, *padded, strict=True)
    )


class _CutLayer(NamedTuple):
    """What a layer's tasks do. It holds no graph, or the layer would never be freed."""

    names: Sequence[str]  # of the branches
    view: View | None = None  # without one, the branches are taken as they are
    step: LayerStep = LayerStep(None, [])  # without its branches


# A cache, since reading a cut takes Python time for each chunk. An entry is valid for the chunks in
# its list: those of the array and of its branches.
_cuts: ByIdentity[tuple[_CutLayer, list[Chunks]]] = ByIdentity()


def _cut(array: Chunked, layer: Layer) -> LayerStep:
    """Reads a layer whose chunks are parts of other arrays' chunks, or are looked up in them."""
    known = _cuts.get(layer)
    cut = known[0] if known else _read_cut(array, layer)
    branches = [_described(name, array) for name in cut.names]
    form = [described.chunks for described in (array, *branches)]
    if known and known[1] != form:
        cut = _read_cut(array, layer)
    _cuts[layer] = cut, form
    views = [(b, _whole(b) if cut.view is None else cut.view) for b in branches]
    return cut.step._replace(branches=views, cuts=True)


def _read_cut(array: Chunked, layer: Layer) -> _CutLayer:
    describe, names = partial(_described, reader=array), [*array.graph.dependencies[array.name]]
    first_task = layer[(array.name, *[0] * len(array.chunks))]
    if getattr(first_task, "func", None) in (_shuffle._getitem, _shuffle.concatenate_arrays):
        [table] = map(describe, names)
        return _CutLayer(names, step=LayerStep(None, [], lookup=_lookup(array, table, layer)))
    if stencil_layers.is_concatenation(array):
        if joined := stencil_layers.concatenated(array, layer, describe):
            return _CutLayer(joined[1], step=LayerStep(None, [], joined_axis=joined[0]))
        raise UnreadableLayerError(JOINS_ARRAYS)
    if stencil_layers.restores_chunks(array, layer, describe):
        return _CutLayer(names, step=LayerStep(None, [], restores_chunks=True))
    first = next(parts := _parts(array, layer))
    branch = describe(first[1][0])
    return _CutLayer([branch.name], _view(array, branch, chain([first], parts)))


def _lookup(array: Chunked, table: Chunked, layer: Layer) -> Lookup:
    """The one index array behind all the chunks of a shuffle. Raises if there is no such array."""

    def taken(task: Any, place: tuple[int, ...]) -> tuple[int, np.ndarray]:
        if task.func is _shuffle.concatenate_arrays:
            pieces, sorter, axis = task.args
            axes, indices = zip(*[taken(layer[ref.key], place) for ref in pieces.args], strict=True)
            [axis] = {axis, *axes}
            return axis, np.concatenate(indices)[np.argsort(layer[sorter.key].value[1])]
        (name, *blocks), index = task.args[0].key, layer[task.args[1].key].value[1]
        [axis] = [
            a for a, item in enumerate(index) if type(item) is not slice or item != slice(None)
        ]
        start, blocks[axis] = sum(table.chunks[axis][: blocks[axis]]), place[axis]
        if (task.func, name, tuple(blocks)) != (_shuffle._getitem, table.name, place):
            raise ValueError("a chunk comes from elsewhere")
        return axis, index[axis].astype(np.int64) + start

    by_block: dict[tuple[int, int], bytes] = {}
    for key in array.keys:
        axis, indices = taken(layer[key], key[1:])
        if by_block.setdefault((axis, key[1 + axis]), indices.tobytes()) != indices.tobytes():
            raise ValueError("the indices differ from chunk to chunk")
    [axis] = {axis for axis, _ in by_block}
    lengths = tuple([len(content) // 8 for content in by_block.values()])
    if array.chunks != (*table.chunks[:axis], lengths, *table.chunks[axis + 1 :]):
        raise ValueError("it gives other chunks than it declares")
    return Lookup(axis, b"".join(by_block.values()))


_Part = tuple[tuple[int, ...], Any, Any]  # a chunk's place, the key it is cut from, and the index
_BROADCAST = "broadcast"  # stands for the index of np.broadcast_to


def _parts(array: Chunked, layer: Layer) -> Iterator[_Part]:
    for place in product(*map(range, array.numblocks)):
        task = layer[(array.name, *place)]
        if isinstance(task, Alias) and task.target in layer:  # as rechunk leaves them
            task = layer[task.target]
        if isinstance(task, Alias):
            yield place, task.target, ()
        elif isinstance(task, Task) and task.func in (operator.getitem, da.chunk.getitem):
            source, index = task.args
            if type(source) is not TaskRef or type(index) is not tuple or task.kwargs:
                raise UnreadableLayerError(f"{operation_of(array)} is no basic slice")
            yield place, source.key, index
        elif type(task) is tuple and task[0] is np.broadcast_to and len(task) == 3:
            if task[2] != tuple(map(operator.getitem, array.chunks, place)):
                raise UnreadableLayerError("broadcast_to gives other chunks than it declares")
            yield place, task[1], _BROADCAST
        else:
            raise UnreadableLayerError(
                f"{operation_of(array)} is neither elementwise nor a basic slice"
            )


def _view(array: Chunked, branch: Chunked, parts: Iterator[_Part]) -> View:
    """The one view of `branch` that gives all these chunks. Raises if there is no such view."""
    edges = [list(accumulate(axis, initial=0)) for axis in branch.chunks]
    spans = [[range(a, b) for a, b in pairwise(axis)] for axis in edges]
    # For each axis of the branch, the indices that each block of one of our axes takes.
    taken: list[dict[tuple[int | None, int], range]] = [{} for _ in spans]
    for place, (name, *blocks), index in parts:
        whole = [axis[block] for axis, block in zip(spans, blocks, strict=True)]
        lengths = list(map(operator.getitem, array.chunks, place))
        picks = (
            _broadcast(whole, lengths) if index is _BROADCAST else _indexed(whole, index, lengths)
        )
        for seen, (axis, span) in zip(taken, picks, strict=True):
            where = axis, 0 if axis is None else place[axis]
            if seen.setdefault(where, span) != span or name != branch.name:
                raise UnreadableLayerError(f"{operation_of(array)} is no basic slice of one array")
    return tuple(_along(array, seen) for seen in taken)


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
            raise UnreadableLayerError("it has an index that is no basic slice")
    if shape != lengths:
        raise UnreadableLayerError("a slice gives other chunks than it declares")
    return picks


def _broadcast(whole: list[range], lengths: list[int]) -> list[tuple[int | None, range]]:
    picks: list[tuple[int | None, range]] = list(enumerate(whole, len(lengths) - len(whole)))
    for number, (axis, span) in enumerate(picks):
        if axis is None or axis < 0 or len(span) not in (1, lengths[axis]):
            raise UnreadableLayerError("broadcast_to gives other chunks than it declares")
        if len(span) != lengths[axis]:
            picks[number] = None, span
    return picks


def _along(array: Chunked, taken: dict[tuple[int | None, int], range]) -> Along:
    spans = [span for span in taken.values() if span]
    if all(span == spans[0] and len(span) == 1 for span in spans):
        return Along(None, spans[0][0])
    [axis] = {axis for axis, _ in taken}
    first, second, *_ = chain(spans[0][:2], *(span[:1] for span in spans[1:2]))
    at, step = first, second - first
    for span in spans:
        if not step or span != range(at, at + step * len(span), step):
            raise UnreadableLayerError(f"{operation_of(array)} is no basic slice")
        at += step * len(span)
    return Along(axis, first, step)
