"""Recognises the layers behind Dask's `concatenate` and `gradient`, by what their tasks do.

The functions here raise ValueError for a layer that only starts like one of those.
"""

import operator
from collections.abc import Callable
from functools import partial
from importlib import import_module
from itertools import accumulate, pairwise, product
from typing import Any

import dask.array as da
import numpy as np
from dask.array import routines
from dask.blockwise import Blockwise, blockwise_token
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.layers import ArrayOverlapLayer

from mgreduce._compat.graphs import Chunked, layer_names
from mgreduce._core.stencils import Gradient, is_usable_spacing

Describe = Callable[[str], Chunked]  # gives the array of a layer's name
# A roll has two parts and padding has three. A long list is a series of different arrays.
_MOST_PARTS = 8
_JOINS_CHUNKS = getattr(da.core, "concatenate_shaped", NotImplemented)
_TRIMS = getattr(import_module("dask.array.overlap"), "_trim", NotImplemented)
_TAKES_GRADIENT = getattr(routines, "_gradient_kernel", NotImplemented)


def is_concatenation(array: Chunked) -> bool:
    """Whether its first task is just the key of another chunk. Only `concatenate` makes those."""
    if type(array.layer) is not MaterializedLayer:
        return False
    first = array.layer.get((array.name, *[0] * len(array.chunks)))
    return type(first) is tuple and len(first) > 1 and type(first[0]) is str


def concatenated(array: Chunked, layer: Layer, describe: Describe) -> tuple[int, list[str]] | None:
    """The axis of a concatenation and the names of its parts. None if it has too many parts."""
    if len(array.graph.dependencies[array.name]) > _MOST_PARTS:
        return None
    corner, names = [0] * len(array.chunks), []
    first = describe(layer[(array.name, *corner)][0])
    [axis] = [a for a, lengths in enumerate(array.chunks) if lengths != first.chunks[a]]
    while (at := corner[axis]) < array.numblocks[axis]:
        part = describe(layer[(array.name, *corner)][0])
        corner[axis] += part.numblocks[axis]
        lengths = array.chunks[axis][at : corner[axis]]
        _require(part.chunks == (*array.chunks[:axis], lengths, *array.chunks[axis + 1 :]))
        _require(part.dtype == array.dtype)
        for key in part.keys:
            moved = (array.name, *key[1 : 1 + axis], key[1 + axis] + at, *key[2 + axis :])
            _require(type(layer[moved]) is tuple and layer[moved] == key)
        names.append(part.name)
        if len(names) > _MOST_PARTS:
            return None
    return axis, names


def restores_chunks(array: Chunked, layer: Layer, describe: Describe) -> bool:
    """Whether it is a rechunk of a concatenation to its source's chunks, as in xarray's `roll`.

    Any other rechunk that joins chunks is left to Dask, since the user wants those larger chunks.
    """
    names = list(array.graph.dependencies[array.name])
    if len(names) != 1 or not is_concatenation(array._replace(name=names[0])):
        return False
    if (branch := describe(names[0])).shape != array.shape:
        return False
    if all(getattr(task, "func", None) is not _JOINS_CHUNKS for task in layer.values()):
        return False
    notes = (array.graph.layers[name].collection_annotations for name in layer_names(branch))
    if all((note or {}).get("chunks") != array.chunks for note in notes):
        return False
    overlaps = product(*map(_overlaps, array.chunks, branch.chunks))
    for key, spans in zip(array.keys, overlaps, strict=True):
        task = layer[key]
        if getattr(task, "func", None) is _JOINS_CHUNKS:
            _require(list(task.args[1]) == [*map(len, spans)])
            parts = [part.key for part in task.args[0].args]
        else:
            parts = [task.target]
        for part, expected in zip(parts, product(*spans), strict=True):
            blocks, index = zip(*expected, strict=True)
            whole = (branch.name, *blocks)
            if part == whole:
                lengths = map(operator.getitem, branch.chunks, blocks)
                _require(index == tuple([slice(0, length) for length in lengths]))
            else:
                cut = layer[part]
                _require(cut.func in (operator.getitem, da.chunk.getitem))
                _require((cut.args[0].key, cut.args[1]) == (whole, index))
    return True


def _overlaps(new: tuple[int, ...], old: tuple[int, ...]) -> list[list[tuple[int, slice]]]:
    """For each new chunk, the old ones that it takes from, and what it takes."""
    edges, overlaps = np.cumsum((0, *old)), []
    for start, stop in pairwise(accumulate(new, initial=0)):
        blocks = range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop))
        cuts = [(b, int(edges[b])) for b in blocks]
        overlaps.append([(b, slice(max(start - at, 0), min(stop - at, old[b]))) for b, at in cuts])
    return overlaps


def gradient_in(
    array: Chunked, layer: Blockwise, describe: Describe
) -> tuple[Chunked, Gradient] | None:
    """The array and the arguments of `da.gradient`, if this is its last layer. Otherwise None.

    Dask makes three layers: one adds overlaps, one takes each chunk's gradient, and one trims.
    """
    trim = layer.indices[0][0] if layer.indices else None
    if not (isinstance(trim, partial) and trim.func is _TRIMS):
        return None
    middle: Any = array.graph.layers[_input_of_map_blocks(layer, "_overlap_trim_info")]
    if type(middle) is not Blockwise or middle.indices[0][0] is not _TAKES_GRADIENT:
        return None
    overlap: Any = array.graph.layers[_input_of_map_blocks(middle, "block_id")]
    _require(type(overlap) is ArrayOverlapLayer and not (overlap.annotations or middle.annotations))
    branch, given = describe(overlap.name), middle.task.kwargs
    axis, spacing, ndim = given["axis"], given["coord"], len(array.chunks)
    depths = {a: int(a == axis) for a in range(ndim)}
    _require(overlap.axes == depths and overlap.chunks == branch.chunks == array.chunks)
    _require(trim.keywords == {"axes": depths, "boundary": dict.fromkeys(depths, "none")})
    chunks, options = array.chunks[axis], given["grad_kwargs"]
    _require(options in ({"edge_order": 1}, {"edge_order": 2}))
    _require(min(chunks) > options["edge_order"] and branch.dtype.kind in "fc")
    _require(is_usable_spacing(spacing))
    if given["array_locs"] is None:
        _require(np.isscalar(spacing) and spacing != 0)
    else:
        edges = np.cumsum((0, *chunks))
        spans = np.clip([edges[:-1] - 1, edges[1:] + 1], 0, edges[-1])
        _require(type(spacing) is np.ndarray and spacing.shape == (edges[-1],))
        _require(np.array_equal(given["array_locs"], spans))
    return branch, Gradient(axis, spacing, options["edge_order"], chunks)


def _input_of_map_blocks(layer: Any, keyword: str) -> str:
    """The name of the one array that a `map_blocks` reads. Its tasks must pass just `keyword`."""
    _, (keywords, _), _, (name, indices) = layer.indices
    _require(layer.task.func is da.core._pass_extra_kwargs and keywords == (keyword,))
    _require([ref.key for ref in layer.task.args] == [*map(blockwise_token, range(4))])
    _require(tuple(indices) == tuple(layer.output_indices) and not layer.new_axes)
    return str(name)


def _require(condition: Any) -> None:
    if not condition:
        raise ValueError("the layer isn't what Dask would have made")
