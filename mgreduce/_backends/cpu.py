"""Folds, merges and finalizes host arrays with the accumulators' NumPy twins.

Partials have the same bytes as on a GPU, so either back end can continue the other's work.
"""

from collections.abc import Iterator, Sequence
from functools import reduce as fold_left

import numpy as np

from mgreduce._backends.slabs import SLAB_ELEMENTS, Box, Slabs, as_slab
from mgreduce._core.dtypes import convert
from mgreduce._core.request import Fields, Filter, Finished, Piece, Request, Shape, Slab

States = list[Fields]  # for each term

# Infinities and NaN are results like any other, on both back ends.
_quiet = np.errstate(all="ignore")


@_quiet
def fold(
    request: Request, pieces: Sequence[Piece], shape: Shape, into: np.ndarray | None = None
) -> np.ndarray:
    """The partial of `pieces` for an output of `shape`, merged into `into` if that is given."""
    partial = np.zeros((*shape, request.state_words), np.uint64) if into is None else into
    records = _records(request, partial)
    for piece in pieces:
        for box, order, states in _reduce_piece(request, piece):
            target = records[box].transpose(order)
            before = [tuple(f.reshape(-1) for f in term) for term in _unpack(target)]
            _pack(target, _merge(request, before, states))
    return partial


@_quiet
def reduce(request: Request, pieces: Sequence[Piece], shape: Shape) -> list[np.ndarray]:
    """The results for pieces that hold whole slices between them."""
    if len({request.kept(piece.origin) for piece in pieces}) < len(pieces):
        return finalize(request, [fold(request, pieces, shape)])
    first = pieces[0].arrays[0]
    order = "F" if first.flags.f_contiguous and not first.flags.c_contiguous else "C"
    results = [np.empty(shape, output.dtype, order) for output in request.outputs]  # type: ignore[call-overload]
    for piece in pieces:
        for box, axes, states in _reduce_piece(request, piece):
            for result, values in zip(results, _finalize(request, states), strict=True):
                target = result[box].transpose(axes)
                target[...] = values.reshape(target.shape)
    return results


@_quiet
def merge(request: Request, partials: Sequence[np.ndarray]) -> np.ndarray:
    merged = np.empty(partials[0].shape, np.uint64)
    records = _records(request, merged).reshape(-1)
    for span, states in _merge_partials(request, partials):
        _pack(records[span], states)
    return merged


@_quiet
def merge_stack(request: Request, stack: np.ndarray) -> np.ndarray:
    """Merges partials that are stacked along axis 0, in place."""
    while len(stack) > 1:
        half = len(stack) // 2
        stack[:half] = merge(request, [stack[:half], stack[-half:]])
        stack = stack[:-half]
    return stack[0].copy()


@_quiet
def finalize(request: Request, partials: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = [np.empty(partials[0].shape[:-1], output.dtype) for output in request.outputs]
    for span, states in _merge_partials(request, partials):
        for result, values in zip(results, _finalize(request, states), strict=True):
            result.reshape(-1)[span] = values
    return results


def _reduce_piece(request: Request, piece: Piece) -> Iterator[tuple[tuple, list[int], States]]:
    """Flat states for each box of the output, with the box and the order of its axes."""
    first = piece.arrays[0]
    slabs = Slabs(first.shape, first.strides, request.axes)
    arrays = [array.transpose(slabs.order) for array in piece.arrays]
    order = [request.kept_axes.index(axis) for axis in slabs.kept]

    for kept in slabs.kept_boxes():
        states = None
        for reduced in slabs.reduced_boxes():
            operands = [
                convert(as_slab(array[(*reduced, *kept, ...)], len(reduced)), declared)
                for array, declared in zip(arrays, request.operands, strict=True)
            ]
            indices = _indices(request, piece.origin, slabs.reduced, reduced)
            added = _reduce_slab(request, operands, indices)
            states = added if states is None else _merge(request, states, added)
        if states is None:
            size = np.prod([cut.stop - cut.start for cut in kept], dtype=int)
            states = _unpack(np.zeros(size, request.state))
        box = [
            slice(piece.origin[axis] + cut.start, piece.origin[axis] + cut.stop)
            for axis, cut in sorted(zip(slabs.kept, kept, strict=True))
        ]
        yield (*box, ...), order, states


def _indices(request: Request, origin: Shape, axes: Sequence[int], box: Box) -> np.ndarray | None:
    if request.index_strides is None:
        return None
    indices = np.array([request.first_index(origin)], np.int64)
    for axis, cut in zip(axes, box, strict=True):
        steps = np.arange(cut.start, cut.stop) * request.index_strides[axis]
        indices = np.add.outer(indices, steps).ravel()
    return indices


def _reduce_slab(
    request: Request, operands: list[np.ndarray], indices: np.ndarray | None
) -> States:
    valid = {
        filters: fold_left(np.logical_and, (_passes(test, operands) for test in filters))
        for filters in {term.filters for term in request.terms}
        if filters
    }
    return [
        term.accumulator.reduce(
            Slab(convert(operands[term.source], term.dtype), valid.get(term.filters), indices)
        )
        for term in request.terms
    ]


def _passes(test: Filter, operands: list[np.ndarray]) -> np.ndarray:
    values = operands[test.operand]
    if test.test == "not_nan":
        return values == values
    return values if test.test == "true" else ~values


def _merge(request: Request, left: States, right: States) -> States:
    return [
        term.accumulator.merge(a, b) for term, a, b in zip(request.terms, left, right, strict=True)
    ]


def _merge_partials(
    request: Request, partials: Sequence[np.ndarray]
) -> Iterator[tuple[slice, States]]:
    flat = [_records(request, partial).reshape(-1) for partial in partials]
    step = SLAB_ELEMENTS // 16
    for start in range(0, len(flat[0]), step):
        span = slice(start, start + step)
        states = (_unpack(records[span]) for records in flat)
        yield span, fold_left(lambda left, right: _merge(request, left, right), states)


def _finalize(request: Request, states: States) -> list[np.ndarray]:
    finished = [Finished(t.accumulator, s) for t, s in zip(request.terms, states, strict=True)]
    return [
        convert(output.formula.apply(*(finished[term] for term in output.terms)), output.dtype)
        for output in request.outputs
    ]


def _records(request: Request, partial: np.ndarray) -> np.ndarray:
    return partial.view(request.state)[..., 0]


def _unpack(records: np.ndarray) -> States:
    terms = [records[name] for name in records.dtype.names or ()]
    return [tuple(term[name] for name in term.dtype.names or ()) for term in terms]


def _pack(records: np.ndarray, states: States) -> None:
    for targets, fields in zip(_unpack(records), states, strict=True):
        for target, field in zip(targets, fields, strict=True):
            target[...] = field.reshape(target.shape)
