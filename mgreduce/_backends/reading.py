"""Cuts pieces that lie in files into parts, which decode apart and straight into a buffer.

A *cell* is the least that a file decodes at once, such as one stored chunk. A part is whole cells.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from math import prod
from typing import Any

import numpy as np

from mgreduce._backends.layout import memory_order
from mgreduce._backends.threads import for_each
from mgreduce._core.fusion import unpacking
from mgreduce._core.request import Piece, Request, Shape
from mgreduce._core.scratch import scratch_bytes
from mgreduce._core.unread import Box, Grid, Unread, box_shape, stacking_axes

# A part takes up to 0.5 ms of Python, which all threads share. Larger ones leave the cache.
PART_BYTES = 8 << 20
_ALIGNMENT = 256
# A part must have so many bytes of values per byte of state, or moving the states takes longer.
_LEAST_BYTES_PER_STATE_BYTE = 4


def as_stored(request: Request, pieces: Sequence[Piece]) -> tuple[Request, Sequence[Piece]]:
    """Makes the pieces read files' packed integers, and adds their scaling to the expression."""
    for number, first in enumerate(pieces[0].arrays):
        if not isinstance(first, Unread):
            continue
        chunks = [piece.arrays[number] for piece in pieces]
        packings = [packed for chunk in chunks if (packed := chunk.source.packed(chunk.box))]
        if len(packings) == len(pieces) and len({packed.script for packed in packings}) == 1:
            request = unpacking(request, number, packings[0].script)
            pieces = [
                Piece((*arrays[:number], Unread(stored, chunk.box), *arrays[number + 1 :]), at)
                for (arrays, at), chunk, (stored, _) in zip(pieces, chunks, packings, strict=True)
            ]
    return request, pieces


def layout(array: Any) -> tuple[np.dtype, Sequence[int]]:
    """The dtype of a host array or an unread one, and its axes from the innermost outwards."""
    if isinstance(array, Unread):
        return array.source.read_layout
    return array.dtype, memory_order(array.shape, array.strides)


def dense_strides(shape: Shape, itemsize: int, inner_first: Sequence[int]) -> Shape:
    strides = [0] * len(shape)
    for axis in inner_first:
        strides[axis], itemsize = itemsize, itemsize * shape[axis]
    return tuple(strides)


def aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _cells(array: Any) -> Grid | None:
    """The cells in which an array decodes, from its start, or None if it must be read whole."""
    if not isinstance(array, Unread):
        return Grid((1,) * array.ndim, (0,) * array.ndim)
    if (grid := array.source.grid(array.box)) is None:
        return None
    axes = zip(*grid, array.box, strict=True)
    return Grid(grid.steps, tuple([-((cut.start - at) % step) for step, at, cut in axes]))


def _is_cut_anywhere(grid: Grid | None) -> bool:
    return grid is not None and prod(grid.steps) == 1


def uncut(piece: Piece, most_bytes: float) -> list[int]:
    """The numbers of the arrays that must be read whole, to cut parts of at most `most_bytes`."""
    first, *others = grids = [*map(_cells, piece.arrays)]
    shape = piece.arrays[0].shape
    element_bytes = sum(layout(array)[0].itemsize for array in piece.arrays)
    leads = first is not None and (
        _is_cut_anywhere(first) or prod(map(min, first.steps, shape)) * element_bytes <= most_bytes
    )
    whole = [] if leads else [0]
    for number, array in enumerate(piece.arrays[1:], 1):
        follows = _is_cut_anywhere(grids[number]) or (leads and others[number - 1] == first)
        if isinstance(array, Unread) and not (follows and array.shape == shape):
            whole.append(number)
    return whole


def with_read(piece: Piece, numbers: Sequence[int]) -> Piece:
    arrays = [a.read() if n in numbers else a for n, a in enumerate(piece.arrays)]
    return Piece(tuple(arrays), piece.origin)


def boxes_of(array: Any, elements: int, in_place: bool = True) -> Sequence[Box]:
    """Cuts an array into boxes of whole cells: as many as make up `elements`, and at least one.

    With `in_place`, there are fewer where that lets large cells decode without a copy.
    """
    shape = array.shape
    if 0 in shape or (grid := _cells(array)) is None:
        return [] if 0 in shape else [tuple([slice(0, n) for n in shape])]
    dtype, order = layout(array)
    cell = [*map(min, grid.steps, shape)]
    joining = stacking_axes(cell, dtype.itemsize, order) if in_place else order
    return _boxes_in(grid, shape, tuple(joining), elements)


@lru_cache(maxsize=128)  # a file's chunks are of a few kinds
def _boxes_in(grid: Grid, shape: Shape, joining: Shape, elements: int) -> Sequence[Box]:
    steps = list(grid.steps)
    for axis in joining:
        across = prod(map(min, steps, shape)) // min(steps[axis], shape[axis])
        whole = shape[axis] * across <= elements
        steps[axis] *= shape[axis] + 1 if whole else max(elements // (across * steps[axis]), 1)
    lines = [
        [slice(max(at, 0), min(at + step, length)) for at in range(first, length, step)]
        for first, length, step in zip(grid.corner, shape, steps, strict=True)
    ]
    return tuple(product(*lines))


def part_of(piece: Piece, box: Box) -> Piece:
    arrays = []
    for array in piece.arrays:
        cuts = [cut if n > 1 else slice(0, 1) for cut, n in zip(box, array.shape, strict=True)]
        arrays.append(array.part(tuple(cuts)) if isinstance(array, Unread) else array[(*cuts, ...)])
    starts = zip(piece.origin, box, strict=True)
    return Piece(tuple(arrays), tuple([at + cut.start for at, cut in starts]))


def read_in_parts(requests: Sequence[Request], pieces: Sequence[Piece]) -> Iterator[Piece]:
    """Reads the pieces part by part into one buffer. The next part overwrites the last."""
    # Fresh memory costs a page fault for every 4 KiB, and those queue among a process's threads.
    buffer = np.empty(0, np.uint8)
    for piece in pieces:
        piece = with_read(piece, uncut(piece, np.inf))
        for box in _boxes_for(requests, piece):
            arrays, origin = part_of(piece, box)
            unread = [array for array in arrays if isinstance(array, Unread)]
            if (size := sum(aligned(array.nbytes) for array in unread)) > len(buffer):
                buffer = scratch_bytes(size, "part")
            done, offset = [], 0
            for array in arrays:
                if isinstance(array, Unread):
                    dtype, order = layout(array)
                    strides = dense_strides(array.shape, dtype.itemsize, order)
                    out = np.ndarray(array.shape, dtype, buffer, offset, strides)
                    array.source.read_into(array.box, out)
                    array, offset = out, offset + aligned(out.nbytes)
                done.append(array)
            yield Piece(tuple(done), origin)


def _boxes_for(requests: Sequence[Request], piece: Piece) -> Sequence[Box]:
    first = piece.arrays[0]
    itemsize = max(layout(first)[0].itemsize, 1)
    # Cells that need decoding lose little by leaving the cache, and more by waiting for the GIL.
    part_bytes = PART_BYTES if _is_cut_anywhere(_cells(first)) else 2 * PART_BYTES
    elements = part_bytes // itemsize if isinstance(first, Unread) else prod(first.shape)

    def is_too_thin(request: Request, extents: Shape) -> bool:
        depth = prod(extents[axis] for axis in request.axes)
        deepest = prod(first.shape[axis] for axis in request.axes)
        enough = _LEAST_BYTES_PER_STATE_BYTE * request.state.itemsize // itemsize
        return depth < min(enough, deepest)

    boxes = boxes_of(first, elements)
    while len(boxes) > 1:
        extents = max(map(box_shape, boxes), key=prod)
        if not any(is_too_thin(request, extents) for request in requests):
            break
        boxes, elements = boxes_of(first, elements, in_place=False), elements * 2
    return boxes


def on_threads(chunk: Unread, threads: int) -> np.ndarray:
    dtype, order = chunk.source.dtype, layout(chunk)[1]
    if threads == 1 or len(boxes := boxes_of(chunk, PART_BYTES // max(dtype.itemsize, 1))) < 2:
        return chunk.read()
    outer_first = list(order)[::-1]
    out = np.empty([chunk.shape[axis] for axis in outer_first], dtype)
    out = out.transpose(np.argsort(outer_first).tolist())
    for_each(lambda box: chunk.source.read_into(chunk.part(box).box, out[box]), boxes, threads)
    return out
