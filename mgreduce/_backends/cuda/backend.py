"""Folds, merges and finalizes arrays that are on a GPU.

A partial is a C-ordered uint64 array whose last axis holds the words of one state.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.launch import Delivery, Launch, Target, prepare, single_launch
from mgreduce._backends.cuda.layout import View, memory_order
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.cuda.source import Program
from mgreduce._core.request import Array, Piece, Request, Shape


class _Call(NamedTuple):
    launch: Launch | None  # None when there is no output
    dense_shape: Shape
    transposition: Shape | None


def reduce_whole(gpu: Gpu, request: Request, arrays: Sequence[Array]) -> list[Array]:
    """The results for whole arrays, without synchronising. This is the path of an eager call."""
    origin = [gpu.address(array) for array in arrays]
    operands = [(a.dtype, a.strides, at & 15) for a, at in zip(arrays, origin, strict=True)]
    launch, shape, transposition = _prepare_call(gpu, request, arrays[0].shape, *operands)
    results = [gpu.empty(shape, output.dtype) for output in request.outputs]
    if launch:
        launch.run(Target([*map(gpu.address, results)], Delivery.RESULTS), [*origin, 0, 0])
    return [result.transpose(transposition) for result in results] if transposition else results


@lru_cache(maxsize=4096)
def _prepare_call(
    gpu: Gpu, request: Request, shape: Shape, *operands: tuple[np.dtype, Shape, int]
) -> _Call:
    stored, strides, phases = zip(*operands, strict=True)
    # Results lie in the input's memory order, as NumPy's do, so that writes coalesce.
    order = [axis for axis in memory_order(shape, strides[0]) if axis not in request.axes][::-1]
    dense_shape = tuple(shape[axis] for axis in order)
    view = View(shape, (*strides, *_shared_strides(request, order, dense_shape)), phases)
    outputs = prod(dense_shape)
    return _Call(
        single_launch(gpu, Program(request, stored), view, outputs) if outputs else None,
        dense_shape,
        None if order == sorted(order) else tuple(map(order.index, request.kept_axes)),
    )


def fold(
    gpu: Gpu, request: Request, pieces: Sequence[Piece], shape: Shape, into: Array | None = None
) -> Array:
    """The partial of `pieces` for an output of `shape`, merged into `into` if that is given."""
    partial = gpu.zeros((*shape, request.state_words), np.uint64) if into is None else into
    delivery = Delivery.PARTIAL if into is None else Delivery.MERGED_PARTIAL
    for launch, origin in _launches(gpu, request, pieces, shape):
        launch.run(Target([gpu.address(partial)], delivery), origin)
        delivery = Delivery.MERGED_PARTIAL
    return partial


def fold_to_host(gpu: Gpu, request: Request, pieces: Sequence[Piece]) -> np.ndarray:
    """The block partials of a reduction to one output, for the host to merge."""
    shape = (1,) * len(request.kept_axes)
    launches = _launches(gpu, request, pieces, shape)
    blocks = [gpu.download(launch.run_to_partials(origin)) for launch, origin in launches]
    return np.concatenate(blocks).reshape(-1, *shape, request.state_words)


def reduce(gpu: Gpu, request: Request, pieces: Sequence[Piece], shape: Shape) -> list[Array]:
    """The results for pieces that hold whole slices between them."""
    if len({_stored(piece) for piece in pieces}) > 1:
        return finalize(gpu, request, [fold(gpu, request, pieces, shape)])
    results = [gpu.empty(shape, output.dtype) for output in request.outputs]
    for launch, origin in _launches(gpu, request, pieces, shape):
        launch.run(Target([*map(gpu.address, results)], Delivery.RESULTS), origin)
    return results


def merge(gpu: Gpu, request: Request, partials: Sequence[Array]) -> Array:
    merged = gpu.empty(partials[0].shape, np.uint64)
    _refold(gpu, request, partials, Target([gpu.address(merged)], Delivery.PARTIAL))
    return merged


def finalize(gpu: Gpu, request: Request, partials: Sequence[Array]) -> list[Array]:
    results = [gpu.empty(partials[0].shape[:-1], output.dtype) for output in request.outputs]
    _refold(gpu, request, partials, Target([*map(gpu.address, results)], Delivery.RESULTS))
    return results


def _refold(gpu: Gpu, request: Request, partials: Sequence[Array], target: Target) -> None:
    if outputs := prod(partials[0].shape[:-1]):
        view = View((1, outputs), ((0, request.state.itemsize), (0, 0), (0, 1)), (0,))
        chunks = [(view, (gpu.address(partial), 0, 0)) for partial in partials]
        launch, origin = prepare(gpu, Program(request, None), chunks, outputs)
        launch.run(target, origin)


def _stored(piece: Piece) -> tuple[np.dtype, ...]:
    return tuple([array.dtype for array in piece.arrays])


def _launches(
    gpu: Gpu, request: Request, pieces: Sequence[Piece], shape: Shape
) -> list[tuple[Launch, Shape]]:
    """One launch for all pieces, unless their dtypes differ."""
    shared = _shared_strides(request, request.kept_axes, shape)
    tables = defaultdict(list)
    for piece in pieces:
        piece_shape = piece.arrays[0].shape
        if 0 in piece_shape and 0 in request.kept(piece_shape):
            continue
        addresses = [gpu.address(array) for array in piece.arrays]
        strides = [array.strides for array in piece.arrays]
        view = View(piece_shape, (*strides, *shared), tuple([at & 15 for at in addresses]))
        place = sum(map(int.__mul__, piece.origin, shared[1]))
        origin = (*addresses, request.first_index(piece.origin), place)
        tables[_stored(piece)].append((view, origin))
    return [
        prepare(gpu, Program(request, stored), chunks, prod(shape))
        for stored, chunks in tables.items()
    ]


def _shared_strides(request: Request, order: Sequence[int], shape: Shape) -> tuple[Shape, Shape]:
    """Strides of the index, and of an output that is dense with its axes in `order`."""
    output = [0] * request.ndim
    for position, axis in enumerate(order):
        output[axis] = prod(shape[position + 1 :])
    return request.index_strides or (0,) * request.ndim, tuple(output)
