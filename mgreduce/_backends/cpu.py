"""Folds, maps, merges and finalizes host arrays, with a compiled kernel or with NumPy.

Partials have the same bytes as on a GPU, so either back end can continue the other's work.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial as bound
from functools import reduce as fold_left
from math import prod
from operator import add, call
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from mgreduce._backends import matrix_product, reading
from mgreduce._backends.compiled.kernel import CpuKernel, kernel_for
from mgreduce._backends.compiled.runs import as_labels
from mgreduce._backends.evaluation import States, evaluate, slabs_of_terms
from mgreduce._backends.labelled import by_label
from mgreduce._backends.slabs import SLAB_ELEMENTS, Slabs, boxes
from mgreduce._backends.threads import elements_in, for_each, shared_out, useful_threads
from mgreduce._core.dtypes import convert, with_canonical_nan
from mgreduce._core.request import Consumer, Piece, Request, Shape, box_at
from mgreduce._core.twins import Finished
from mgreduce._core.unfolding import unfolded, unfoldings
from mgreduce._core.unread import Box, Unread, box_shape

_Evaluated = Iterator[tuple[dict[int, np.ndarray], np.ndarray | None]]  # nodes, and indices

# The size of a map's slabs. At a quarter of it, Python's work on each adds a third to the time.
_MAP_ELEMENTS = 1 << 18

# Infinities and NaN are results like any other, on both back ends.
_quiet = np.errstate(all="ignore")


def fold(
    request: Request,
    pieces: Sequence[Piece],
    shape: Shape,
    threads: int = 1,
    met: np.ndarray | None = None,
    before: np.ndarray | None = None,
) -> np.ndarray:
    """Folds pieces into a partial for an output of `shape`. NumPy marks any labels seen in `met`.

    The partial is new, and starts as a copy of `before` if that is given.
    """
    return _fold(*_with_kernel(request, pieces), shape, threads, met, before)


def _with_kernel(
    request: Request, pieces: Sequence[Piece]
) -> tuple[CpuKernel | None, Request, Sequence[Piece]]:
    """The compiled kernel, if any, and the work in the form that suits it."""
    elements = elements_in(pieces)
    if all(matrix_product.suits(request, piece.arrays) for piece in pieces):
        return None, request, pieces
    if labelled := as_labels(request, pieces):
        kernel = kernel_for(labelled[0], elements)
        return (kernel, *labelled) if kernel else (None, request, pieces)
    return kernel_for(request, elements), request, pieces


def _fold(
    kernel: CpuKernel | None,
    request: Request,
    pieces: Sequence[Piece],
    shape: Shape,
    threads: int,
    met: np.ndarray | None = None,
    before: np.ndarray | None = None,
) -> np.ndarray:
    threads = useful_threads(threads, pieces)
    places = by_place(request, shared_out(request, pieces, prod(shape), threads))
    # Threads that share a place get a partial each, so that the order of merging is fixed.
    shares = min(-(-threads // len(places)), max(map(len, places)))
    partials = [np.zeros((*shape, request.state_words), np.uint64) for _ in range(shares)]
    if before is not None:
        partials[0][...] = before

    def add_share(job: tuple[np.ndarray, list[Piece]]) -> None:
        total, share = job
        for batch in [share] if _are_read(share) else zip(reading.read_in_parts([request], share)):
            _add_all(kernel, request, batch, total, met)

    jobs = [(partials[i], place[i::shares]) for place in places for i in range(shares)]
    for_each(add_share, jobs, threads)
    return partials[0] if shares == 1 else merge(request, partials)


def fold_together(consumers: Sequence[Consumer], pieces: Sequence[Piece]) -> list[np.ndarray]:
    """Returns a partial for each consumer, from one read of pieces in files."""
    requests = [consumer.request for consumer in consumers]
    kernels = [kernel_for(request, elements_in(pieces)) for request in requests]
    totals = [np.zeros((*shape, request.state_words), np.uint64) for request, shape, _ in consumers]
    for arrays, origin in reading.read_in_parts(requests, pieces):
        for kernel, (request, _, shift), total in zip(kernels, consumers, totals, strict=True):
            _add_all(kernel, request, [Piece(arrays, tuple(map(add, origin, shift)))], total, None)
    return totals


@_quiet
def _add_all(
    kernel: CpuKernel | None,
    request: Request,
    pieces: Sequence[Piece],
    total: np.ndarray,
    met: np.ndarray | None,
) -> None:
    plain = unfolded(request) if request.unfolds else request
    if request.unfolds:
        pieces = [v for piece in pieces for v in unfolded_views(request, piece, may_overlap=True)]
    for piece in kernel.add(plain, pieces, total) if kernel else pieces:
        if request.labels:
            _add_by_label(request, piece, total, None if kernel else met)
        else:
            for box, order, states in _reduce_piece(plain, piece):
                _merge_into(plain, records_of(plain, total)[box].transpose(order), states)


def reduce(
    request: Request, pieces: Sequence[Piece], shape: Shape, threads: int = 1
) -> list[np.ndarray]:
    """The outputs for pieces that hold whole slices between them."""
    return _reduce(*_with_kernel(request, pieces), shape, threads)


def _reduce(
    kernel: CpuKernel | None, request: Request, pieces: Sequence[Piece], shape: Shape, threads: int
) -> list[np.ndarray]:
    if request.unfolds and _are_read(pieces):
        views = [view for piece in pieces for view in unfolded_views(request, piece)]
        return _reduce_views(kernel, unfolded(request), views, shape, threads)
    first, threads = pieces[0].arrays[0], useful_threads(threads, pieces)
    pieces = shared_out(request, pieces, prod(shape), threads)
    if not request.groups:
        fortran = isinstance(first, np.ndarray) and first.flags.fnc
        results = [np.empty(shape, o.dtype, "F" if fortran else "C") for o in request.outputs]
        if writes := _writes(kernel, request, pieces, results, threads):
            for_each(call, writes, threads)
            return results
    return finalize(request, [_fold(kernel, request, pieces, shape, threads)])


def _writes(
    kernel: CpuKernel | None,
    request: Request,
    pieces: Sequence[Piece],
    results: Sequence[np.ndarray],
    threads: int,
) -> Sequence[Callable[[], None]]:
    """Functions that each write a box of the results, or none if a partial is needed first."""
    places = by_place(request, pieces)
    if len(places) == len(pieces):
        return [bound(_write, kernel, request, results, piece) for piece in pieces]
    if not (kernel and len(places) >= threads and _are_read(pieces)):
        return []
    writes = [write for place in places if (write := kernel.writing(request, place, results))]
    return writes if len(writes) == len(places) else []


@_quiet
def _reduce_views(
    kernel: CpuKernel | None, request: Request, views: Sequence[Piece], shape: Shape, threads: int
) -> list[np.ndarray]:
    """Reduces the views of runs or windows. Only outputs that several views feed get a partial."""
    results = [np.empty(shape, output.dtype) for output in request.outputs]
    threads = useful_threads(threads, views)
    places, rank = by_place(request, shared_out(request, views, prod(shape), threads)), len(shape)
    if sum(prod(place[0].arrays[0].shape[:rank]) for place in places) < prod(shape):
        nothing = outputs_of(request, unpack(np.zeros(1, request.state)))
        for result, [value] in zip(results, nothing, strict=True):
            result[...] = value

    def write(place: list[Piece]) -> None:
        if len(place) == 1:
            return _write(kernel, request, results, place[0])
        inner = threads if len(places) == 1 else 1
        if kernel and inner == 1 and (writing := kernel.writing(request, place, results)):
            return writing()
        corner, extents = place[0].origin[:rank], place[0].arrays[0].shape[:rank]
        moved = [Piece(arrays, (0,) * rank + origin[rank:]) for arrays, origin in place]
        box = tuple([slice(at, at + n) for at, n in zip(corner, extents, strict=True)])
        outputs = _reduce(kernel, request, moved, extents, inner)
        for result, values in zip(results, outputs, strict=True):
            result[box] = values

    for_each(write, places, threads if len(places) > 1 else 1)
    return results


def mapped(
    request: Request, pieces: Sequence[Piece], shape: Shape, threads: int = 1
) -> list[np.ndarray]:
    """The outputs of a map, which the pieces tile."""
    results = [np.empty(shape, output.dtype) for output in request.outputs]
    if (threads := useful_threads(threads, pieces)) > len(pieces):
        pieces = [share for piece in pieces for share in shared_out(request, [piece], 1, threads)]

    def write(piece: Piece) -> None:
        for part in [piece] if _are_read([piece]) else reading.read_in_parts([request], [piece]):
            _map_piece(request, part, results)

    for_each(write, pieces, threads)
    return results


@_quiet
def _map_piece(request: Request, piece: Piece, results: Sequence[np.ndarray]) -> None:
    operands, shape = operands_of(request, piece.arrays), piece.arrays[0].shape
    targets = [result[piece.box] for result in results]
    for box in boxes(shape, range(len(shape))[::-1], _MAP_ELEMENTS):
        index: Any = (*box, ...)
        nodes = evaluate(request, [operand[index] for operand in operands], 0)
        for target, output in zip(targets, request.outputs, strict=True):
            values, place = nodes[request.terms[output.terms[0]].source], target[index]
            place[...] = values.reshape(place.shape) if values.ndim else values


def by_place(request: Request, pieces: Sequence[Piece]) -> list[list[Piece]]:
    places = defaultdict(list)
    for piece in pieces:
        places[request.kept(piece.origin)].append(piece)
    return list(places.values())


@_quiet
def _write(
    kernel: CpuKernel | None, request: Request, results: Sequence[np.ndarray], piece: Piece
) -> None:
    piece = Piece(tuple(read(piece)), piece.origin)
    if kernel and (writing := kernel.writing(request, [piece], results)):
        return writing()
    for box, axes, states in _reduce_piece(request, piece):
        for result, values in zip(results, outputs_of(request, states), strict=True):
            target = result[box].transpose(axes)
            target[...] = values.reshape(target.shape)


def _add_by_label(
    request: Request, piece: Piece, total: np.ndarray, met: np.ndarray | None
) -> None:
    by_group = np.moveaxis(total, request.group_axis, 0)
    for box, order, evaluated in evaluate_piece(request, piece):
        target = by_group[(slice(None), *box)].transpose(0, *[1 + axis for axis in order], -1)
        prefixes = None
        if request.labels and (digits := request.labels.digits) and digits.number:
            prefixes = digits.prefixes[box].transpose(*order, -1).reshape(-1, digits.targets)
        for nodes, indices in evaluated:
            for groups, columns, states in by_label(request, nodes, indices, prefixes):
                within = () if columns is None else np.unravel_index(columns, target.shape[1:-1])
                words = np.ascontiguousarray(target[(groups, *within)])
                _merge_into(request, records_of(request, words), states)
                target[(groups, *within)] = words
                if met is not None:
                    met[groups] = True


def _merge_into(request: Request, records: np.ndarray, states: States) -> None:
    before = [tuple(field.reshape(-1) for field in term) for term in unpack(records)]
    _pack(records, merge_states(request, before, states))


@_quiet
def merge(request: Request, partials: Sequence[np.ndarray]) -> np.ndarray:
    merged = np.empty(partials[0].shape, np.uint64)
    records = records_of(request, merged).reshape(-1)
    for span, states in _merge_partials(request, partials):
        _pack(records[span], states)
    return merged


@_quiet
def finalize(request: Request, partials: Sequence[np.ndarray]) -> list[np.ndarray]:
    results = [np.empty(partials[0].shape[:-1], output.dtype) for output in request.outputs]
    for span, states in _merge_partials(request, partials):
        for result, values in zip(results, outputs_of(request, states), strict=True):
            result.reshape(-1)[span] = values
    return results


def _reduce_piece(request: Request, piece: Piece) -> Iterator[tuple[tuple, list[int], States]]:
    """Flat states for each box of the output, with the box and the order of its axes."""
    if matrix_product.suits(request, piece.arrays):
        operands, corner = operands_of(request, read(piece)), request.kept(piece.origin)
        for kept, states in matrix_product.states_by_box(request, operands):
            start = [at + cut.start for at, cut in zip(corner, kept, strict=True)]
            yield box_at(start, box_shape(kept)), [*range(len(kept))], states
        return
    for box, order, evaluated in evaluate_piece(request, piece):
        total = None
        for nodes, indices in evaluated:
            slabs = zip(request.terms, slabs_of_terms(request, nodes, indices), strict=True)
            added = [term.accumulator.reduce(slab) for term, slab in slabs]
            total = added if total is None else merge_states(request, total, added)
        if total is None:
            total = unpack(np.zeros(prod(box_shape(box[:-1])), request.state))
        yield box, order, total


def evaluate_piece(request: Request, piece: Piece) -> Iterator[tuple[tuple, list[int], _Evaluated]]:
    """Yields each box of the output, the order of its axes, and its slabs' evaluated nodes."""
    arrays: list[Any] = operands_of(request, read(piece))
    slabs = Slabs(arrays[0].shape, arrays[0].strides, request.axes)
    arrays = [array.transpose(slabs.order) for array in arrays]
    order = [request.kept_axes.index(axis) for axis in slabs.kept]

    def evaluated(kept: Box) -> _Evaluated:
        for reduced in slabs.boxes(slabs.reduced):
            operands = [array[(*reduced, *kept, ...)] for array in arrays]
            grid = slabs.indices(request, piece.origin, reduced)
            indices = None if grid is None else np.asarray(grid)
            yield evaluate(request, operands, len(reduced)), indices

    for kept in slabs.boxes(slabs.kept):
        box = [
            slice(piece.origin[axis] + cut.start, piece.origin[axis] + cut.stop)
            for axis, cut in sorted(zip(slabs.kept, kept, strict=True))
        ]
        yield (*box, ...), order, evaluated(kept)


def read(piece: Piece) -> list[np.ndarray]:
    return [array.read() if isinstance(array, Unread) else array for array in piece.arrays]


def _are_read(pieces: Sequence[Piece]) -> bool:
    return not any(isinstance(array, Unread) for piece in pieces for array in piece.arrays)


def unfolded_views(request: Request, piece: Piece, may_overlap: bool = False) -> Iterator[Piece]:
    whole = read(piece)
    for unfolding in unfoldings(request, whole[0].shape, piece.origin, may_overlap):
        views = []
        for array in whole:
            starts = zip(unfolding.skipped, array.shape, strict=True)
            rest = array[tuple([slice(0 if n == 1 else at, None) for at, n in starts])]
            strides = unfolding.of(array.shape, array.strides)[1]
            views.append(as_strided(rest, unfolding.shape, strides, writeable=False))
        yield Piece(tuple(views), unfolding.origin)


def operands_of(request: Request, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Each of the request's operands, in the shape of the first array."""
    shape, locations = arrays[0].shape, request.locate([array.dtype for array in arrays])
    fields = [
        arrays[array] if arrays[array].dtype == dtype else arrays[array].getfield(dtype, offset)
        for array, offset, dtype in locations
    ]
    return [field if field.shape == shape else np.broadcast_to(field, shape) for field in fields]


def merge_states(request: Request, left: States, right: States) -> States:
    return [
        term.accumulator.merge(a, b) for term, a, b in zip(request.terms, left, right, strict=True)
    ]


def _merge_partials(
    request: Request, partials: Sequence[np.ndarray]
) -> Iterator[tuple[slice, States]]:
    flat = [records_of(request, partial).reshape(-1) for partial in partials]
    step = SLAB_ELEMENTS // 32
    if len(flat) > 2 and 0 < len(flat) * len(flat[0]) <= step:
        yield slice(None), _merge_as_a_tree(request, flat)
        return
    for start in range(0, len(flat[0]), step):
        span = slice(start, start + step)
        states = (unpack(records[span]) for records in flat)
        yield span, fold_left(lambda left, right: merge_states(request, left, right), states)


def _merge_as_a_tree(request: Request, flat: Sequence[np.ndarray]) -> States:
    """Merges small partials, whose cost is NumPy's calls, by halving their number each time."""
    length = len(flat[0])
    size = length << (len(flat) - 1).bit_length()
    records = np.zeros(size * request.state_words, np.uint64)  # zeros are the identity
    given = np.concatenate([partial.view(np.uint64) for partial in flat])
    records[: len(given)] = given
    states = unpack(records.view(request.state))
    while (size := size // 2) >= length:
        lower = [tuple([field[:size] for field in term]) for term in states]
        upper = [tuple([field[size:] for field in term]) for term in states]
        states = merge_states(request, lower, upper)
    return states


def outputs_of(request: Request, states: States) -> list[np.ndarray]:
    finished = [Finished(t.accumulator, s) for t, s in zip(request.terms, states, strict=True)]
    return [
        with_canonical_nan(convert(formula.apply(*(finished[term] for term in terms)), dtype))
        for formula, terms, dtype in request.outputs
    ]


def records_of(request: Request, partial: np.ndarray) -> np.ndarray:
    return partial.view(request.state)[..., 0]


def unpack(records: np.ndarray) -> States:
    terms = [records[name] for name in records.dtype.names or ()]
    return [tuple(term[name] for name in term.dtype.names or ()) for term in terms]


def _pack(records: np.ndarray, states: States) -> None:
    for targets, fields in zip(unpack(records), states, strict=True):
        for target, field in zip(targets, fields, strict=True):
            target[...] = field.reshape(target.shape)
