"""Selects quantiles from host arrays, a cache-sized block of whole slices at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import cycle
from math import prod
from typing import Any

import numpy as np

from mgreduce._accumulators.order import Selection, in_order_of_outputs, needs_sorting
from mgreduce._backends import cpu, reading, sorting
from mgreduce._backends.layout import memory_order
from mgreduce._backends.slabs import SLAB_ELEMENTS, boxes
from mgreduce._backends.sorting import Selected
from mgreduce._backends.threads import for_each, useful_threads
from mgreduce._core.keys import key_dtype
from mgreduce._core.request import Piece, Request, Shape
from mgreduce._core.unfolding import unfolded
from mgreduce._core.unread import Box, box_shape

# NumPy orders rows this short with vector instructions, in less time than a call for each takes.
_MOST_SORTED = 1 << 12
_MOST_PARTITIONS = 8
_STRIP_ELEMENTS = 1 << 26
# Interpolating one quantile takes as much working memory as so many keys.
_ELEMENTS_AN_OUTPUT = 16
# Larger temporaries leave the cache, and cost a page fault for every 4 KiB.
_INTERPOLATED_AT_ONCE = 1 << 15


def outputs_of_nothing(request: Request, shape: Shape) -> tuple[np.ndarray, np.ndarray]:
    """The quantiles and the flags of emptiness that slices with no member get."""
    selection, none = Selection.of(request), np.zeros(1, np.int64)
    keys = np.zeros((1, len(selection.q)), np.uint64)
    [values] = selection.values(keys, keys, none, none)
    return np.repeat(values, prod(shape)).reshape(len(values), *shape), np.ones((2, *shape), bool)


def select(
    request: Request, pieces: Sequence[Piece], shape: Shape, threads: int
) -> list[np.ndarray]:
    """The outputs for pieces that hold whole slices between them. One place is read at a time."""
    quantiles, empties = outputs_of_nothing(request, shape)
    from_box = _by_sorting if needs_sorting(request) else partial(_by_rank, Selection.of(request))
    for views in _places(request, pieces):
        plain = request
        if request.unfolds:
            views = [view for piece in views for view in cpu.unfolded_views(request, piece)]
            plain = unfolded(request)
        jobs = [
            (place, box) for place in cpu.by_place(plain, views) for box in _blocks(plain, place)
        ]
        job = partial(write, from_box, plain, quantiles, empties)
        for_each(job, jobs, useful_threads(threads, views))
    return in_order_of_outputs(request, quantiles, empties)


def strips(request: Request, pieces: Sequence[Piece]) -> Iterator[tuple[tuple, list[Piece]]]:
    """Yields *strips*: boxes of the output whose data has a bounded size, with their pieces."""
    for place in _places(request, pieces):
        for box in boxes_of(request, place, _STRIP_ELEMENTS):
            cuts: dict[Any, slice] = dict(
                zip(request.kept_axes, _moved(request, place, box), strict=True)
            )
            target = [cuts.get(axis, slice(None)) for axis in request.output_axes]
            yield (..., *target), [_part(request, piece, box) for piece in place]


def _places(request: Request, pieces: Sequence[Piece]) -> Iterator[list[Piece]]:
    """Yields the lists of pieces that feed the same outputs, reading each when it is reached."""
    with_outputs = [piece for piece in pieces if 0 not in request.kept(piece.arrays[0].shape)]
    for place in cpu.by_place(request, with_outputs):
        yield [Piece(tuple(cpu.read(piece)), piece.origin) for piece in place]


def _length(request: Request, place: Sequence[Piece]) -> int:
    return sum(prod(piece.arrays[0].shape[axis] for axis in request.axes) for piece in place)


def boxes_of(request: Request, place: Sequence[Piece], elements: int) -> Iterator[Box]:
    """Cuts the kept axes into boxes whose whole slices hold about so many `elements`."""
    shape, strides = map(request.kept, (place[0].arrays[0].shape, place[0].arrays[0].strides))
    outputs = _ELEMENTS_AN_OUTPUT * len(Selection.of(request).q)
    outputs *= request.labels.size if request.labels else 1
    room = elements // max(_length(request, place), outputs, 1)
    return boxes(shape, memory_order(shape, strides), max(room, 1))


def _blocks(request: Request, place: Sequence[Piece]) -> Iterable[Box]:
    # Each piece costs some Python in each block.
    elements = SLAB_ELEMENTS * min(len(place), 32)
    return boxes_of(request, place, elements) if _length(request, place) else ()


def _moved(request: Request, place: Sequence[Piece], box: Box) -> list[slice]:
    """Where a box of these pieces' kept axes lies in the output."""
    corner = request.kept(place[0].origin)
    return [slice(at + cut.start, at + cut.stop) for at, cut in zip(corner, box, strict=True)]


def whole_slices(request: Request, piece: Piece, box: Box) -> Box:
    """Extends a box of a piece's kept axes with the whole of its reduced axes."""
    cuts = dict(zip(request.kept_axes, box, strict=True))
    return tuple([cuts.get(axis, slice(0, n)) for axis, n in enumerate(piece.arrays[0].shape)])


def _part(request: Request, piece: Piece, box: Box) -> Piece:
    """Cuts a piece down to a box of its kept axes, for an output that is just that box."""
    origin = tuple([at if axis in request.axes else 0 for axis, at in enumerate(piece.origin)])
    return Piece(reading.part_of(piece, whole_slices(request, piece, box)).arrays, origin)


@np.errstate(all="ignore")
def write(
    from_box: Callable[[Request, Sequence[Piece], Box], Selected],
    request: Request,
    quantiles: np.ndarray,
    empties: np.ndarray,
    job: tuple[Sequence[Piece], Box],
) -> None:
    """Selects from the slices in a box of one place, into their part of the outputs."""
    place, box = job
    (selected, values, nans), target = from_box(request, place, box), _moved(request, place, box)
    for whole, rows in (quantiles, selected.T), (empties, [values + nans == 0, values == 0]):
        by_slice = np.moveaxis(whole, 1 + request.group_axis, -1) if request.labels else whole
        by_slice[:, *target] = np.reshape(rows, by_slice[:, *target].shape)


def _by_sorting(request: Request, place: Sequence[Piece], box: Box) -> Selected:
    mapping, origin = sorting.as_map(request), (0,) * request.ndim
    parts = [Piece(_part(request, piece, box).arrays, origin) for piece in place]
    written = (cpu.mapped(mapping, [part], part.arrays[0].shape) for part in parts)
    return sorting.select(request, prod(box_shape(box)), np, np.asarray, written)


def _by_rank(selection: Selection, request: Request, place: Sequence[Piece], box: Box) -> Selected:
    keys, values, nans = _gathered(request, selection, place, box)
    ranks, shares = selection.ranks(values)
    wanted = ranks, ranks + (shares > 0)
    _order(keys, np.concatenate(wanted, axis=1))
    selected = np.empty((len(keys), len(selection.q)), selection.result)
    step = max(_INTERPOLATED_AT_ONCE // len(selection.q), 1)
    for rows in (slice(start, start + step) for start in range(0, len(keys), step)):
        if len(ranks) == 1:
            low, high = (keys[rows].take(side[0], axis=1) for side in wanted)
        else:
            low, high = (np.take_along_axis(keys[rows], side[rows], axis=1) for side in wanted)
        selected[rows] = selection.values(low, high, values[rows], nans[rows])
    return Selected(selected, values, nans)


def _gathered(
    request: Request, selection: Selection, place: Sequence[Piece], box: Box
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each slice's keys as a row, and its counts of values and NaN. Others sort last."""
    dtype, term = key_dtype(selection.dtype), request.terms[0]
    highest = np.iinfo(dtype).max
    # NumPy has vector instructions for ordering 32 bits on more processors than for fewer.
    keys = np.empty((*box_shape(box), _length(request, place)), np.promote_types(dtype, "u4"))
    tallies, start = np.zeros((*box_shape(box), 2), np.int64), 0
    for piece in place:
        for inner, order, evaluated in cpu.evaluate_piece(request, _part(request, piece, box)):
            target, tally = (whole[inner].transpose(*order, -1) for whole in (keys, tallies))
            at, kept = start, target.shape[:-1]
            for nodes, _ in evaluated:
                slab, valid = nodes[term.source], None if term.valid is None else nodes[term.valid]
                tally[..., 0] += len(slab) if valid is None else valid.sum(axis=0).reshape(kept)
                if selection.dtype.kind == "f" and slab.max() == highest:
                    is_nan = slab == highest if valid is None else (slab == highest) & valid
                    tally[..., 1] += is_nan.sum(axis=0).reshape(kept)
                slab = slab if valid is None else np.where(valid, slab, highest)
                target[..., at : at + len(slab)] = slab.T.reshape(*kept, -1)
                at += len(slab)
        start += _length(request, [piece])
    everything, nans = tallies.reshape(-1, 2).T
    return keys.reshape(len(nans), -1), everything - nans, nans


def _order(keys: np.ndarray, ranks: np.ndarray) -> None:
    if keys.shape[1] <= _MOST_SORTED or ranks.shape[1] > 2 * _MOST_PARTITIONS:
        keys.sort()
    else:
        for row, wanted in zip(keys, cycle(ranks)):
            _place_ranks(row, np.unique(wanted))


def _place_ranks(row: np.ndarray, ranks: np.ndarray) -> None:
    """Partitions `row` at each rank, the most central first. NumPy vectorises one at a time."""
    if not len(ranks):
        return
    middle = np.abs(ranks - len(row) // 2).argmin()
    rank = ranks[middle]
    if rank in (0, len(row) - 1):
        end = row.argmax() if rank else row.argmin()
        row[[rank, end]] = row[[end, rank]]
    else:
        row.partition(rank)
    _place_ranks(row[:rank], ranks[:middle])
    _place_ranks(row[rank + 1 :], ranks[middle + 1 :] - rank - 1)
