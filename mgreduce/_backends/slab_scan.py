"""Scans host arrays with the NumPy twins, a cache-sized slab at a time.

A *line* is the elements along the scan's axis at one place of the other axes. Each element becomes
a state of its own, and each result is a merge of such states. The fields of states have two axes
here: the first runs along the lines, and the second across them. A slab's *depth* is its length
along the lines.
"""

from collections.abc import Callable, Sequence
from math import isqrt, prod
from typing import Any

import numpy as np

from mgreduce._backends import cpu
from mgreduce._backends.compiled.source import carries_weights
from mgreduce._backends.evaluation import States, evaluate, slabs_of_terms
from mgreduce._backends.layout import memory_order
from mgreduce._backends.scans import Stretch
from mgreduce._backends.slabs import boxes, cuts
from mgreduce._core.request import Request
from mgreduce._core.twins import Accumulator, Fields

# A merge makes several temporaries of this size. At a quarter of it, scans take 40% longer.
_SLAB_ELEMENTS = 1 << 16
_LEAST_DEPTH = 16
# A row of this many states repays a call of NumPy. Narrower rows are laid side by side in groups.
_WIDE_ROW, _ROWS_PER_GROUP = 1024, 8


@np.errstate(all="ignore")
def scan_in_slabs(
    request: Request,
    operands: Sequence[np.ndarray],
    stretch: Stretch,
    carry: np.ndarray | None,
    results: Sequence[np.ndarray],
) -> None:
    """Writes the results for a stretch. A cumulative scan's `carry` covers all before it."""
    assert request.scan is not None
    (axis, behind, ahead), shape = request.scan, operands[0].shape
    block = 0 if behind is None else behind + ahead
    inner_first = memory_order(shape, operands[0].strides)
    elements_per_step = prod(shape[inner] for inner in inner_first[: inner_first.index(axis)])
    if carries_weights(request):
        # A deep, narrow slab is merged as a tree, which keeps the total weight from drifting.
        elements_per_step = 1
    depth = max(_SLAB_ELEMENTS // elements_per_step, _LEAST_DEPTH, isqrt(block))
    width = max(_SLAB_ELEMENTS // min(depth, max(stretch.length, block)), 1)
    kept = [other for other in inner_first[::-1] if other != axis]
    for box in boxes(tuple([shape[other] for other in kept]), range(len(kept))[::-1], width):
        views = [a.transpose(axis, *kept)[(slice(None), *box)] for a in (*operands, *results)]
        lines = _Lines(request, views[: len(operands)], views[len(operands) :], stretch)
        if behind is not None:
            _roll(lines, stretch.start - behind, block, depth)
            continue
        before = None
        if carry is not None:
            words = carry.transpose(*[other - (other > axis) for other in kept], -1)[box]
            before = cpu.unpack(cpu.records_of(request, words.copy()).reshape(-1))
        for span in cuts(stretch.length, depth):
            states = lines.states(stretch.start + span.start, stretch.start + span.stop)
            states = _running(request, states, before)
            before = _last(states)
            lines.write(span.start, states)


class _Lines:
    """Neighbouring lines of the operands and the results, whose first axis is the scan's."""

    def __init__(
        self,
        request: Request,
        operands: Sequence[np.ndarray],
        results: Sequence[np.ndarray],
        stretch: Stretch,
    ) -> None:
        self.request, self.length, self.count = request, stretch.length, results[0][0].size
        self._operands, self._results, self._first_index = operands, results, stretch.first_index

    def states(self, start: int, stop: int) -> States:
        """A state for each element alone. Beyond the ends of the lines, that is the identity."""
        request, extent = self.request, len(self._operands[0])
        low, high = max(start, 0), min(stop, extent)
        if (low, high) != (start, stop):
            empty = cpu.unpack(np.zeros(0, request.state))
            states = _map_fields(
                lambda field: np.zeros((stop - start, self.count), field.dtype), empty
            )
            if low < high:
                for padded, fields in zip(states, self.states(low, high), strict=True):
                    _assign(padded, slice(low - start, high - start), fields)
            return states
        # NumPy's loops should run along the longer side, which is therefore put last in memory.
        order: Any = "F" if stop - start > self.count else "C"
        shape = stop - start, self.count
        parts = [operand[start:stop] for operand in self._operands]
        parts = [np.moveaxis(part, 0, -1) if order == "F" else part for part in parts]
        indices: Any = None
        if request.index_strides is not None:
            indices = np.broadcast_to(np.arange(start, stop)[:, None] + self._first_index, shape)
            indices = indices.reshape((1, -1), order=order)
        slabs = slabs_of_terms(request, evaluate(request, [p[None] for p in parts], 1), indices)
        states = [t.accumulator.reduce(slab) for t, slab in zip(request.terms, slabs, strict=True)]
        return _map_fields(lambda field: field.reshape(shape, order=order), states)

    def write(self, start: int, states: States) -> None:
        """Finishes the states, and stores as many as the results have room for."""
        order: Any = "F" if states[0][0].flags.fnc else "C"
        outputs = cpu.outputs_of(
            self.request, _map_fields(lambda field: field.ravel(order), states)
        )
        for result, values in zip(self._results, outputs, strict=True):
            rows = values.reshape((-1, self.count), order=order)
            target = result[start : start + len(rows)]
            target[...] = rows[: len(target)].reshape(target.shape)


def _roll(lines: _Lines, first: int, block: int, depth: int) -> None:
    """Scans windows of `block` + 1 elements, the first of which starts at `first`.

    The lines are cut into blocks, so that each window is a suffix of one block and a prefix of the
    next. A slab holds several short blocks side by side. A long block takes a slab for each span.
    """
    request = lines.request
    if not block:
        for span in cuts(lines.length, depth):
            lines.write(span.start, lines.states(first + span.start, first + span.stop))
        return

    def side_by_side(start: int, blocks: int, span: slice, direction: int) -> States:
        states = lines.states(start + span.start, start + (blocks - 1) * block + span.stop)
        return _map_fields(
            lambda field: _regrouped(field, blocks, lines.count)[::direction], states
        )

    spans = cuts(block, depth)
    for part in cuts(lines.length, max(depth // block, 1) * block):
        start, blocks = first + part.start, -(-(part.stop - part.start) // block)
        # For each span, from the last to the first, the state of the block's later spans.
        after: list[States | None] = [None]
        for span in spans[:0:-1]:
            after.append(_last(_running(request, side_by_side(start, 1, span, -1), after[-1])))
        before = None
        for span in spans[: -(-(part.stop - part.start) // depth)]:
            suffixes = _running(request, side_by_side(start, blocks, span, -1), after.pop())
            prefixes = _running(request, side_by_side(start + block, blocks, span, 1), before)
            before = _last(prefixes)
            windows = cpu.merge_states(request, _map_fields(np.flipud, suffixes), prefixes)
            lines.write(
                part.start + span.start, _map_fields(lambda f: _stacked(f, lines.count), windows)
            )


def _regrouped(field: np.ndarray, groups: int, width: int) -> np.ndarray:
    """Cuts rows of `width` into `groups` runs, and lays the runs side by side."""
    runs = field.reshape(groups, -1, width)
    return runs.swapaxes(0, 1).reshape(-1, groups * width)


def _stacked(field: np.ndarray, width: int) -> np.ndarray:
    """Undoes `_regrouped`."""
    return field.reshape(len(field), -1, width).swapaxes(0, 1).reshape(-1, width)


def _running(request: Request, states: States, before: States | None) -> States:
    """Merges each row with all earlier rows, and with `before`. It may overwrite `states`."""
    if before is not None:
        firsts = cpu.merge_states(request, before, _map_fields(lambda field: field[0], states))
        for fields, first in zip(states, firsts, strict=True):
            _assign(fields, 0, first)
    return [_prefixes(t.accumulator, s) for t, s in zip(request.terms, states, strict=True)]


def _prefixes(accumulator: Accumulator, fields: Fields) -> Fields:
    """Like `_running`, for one term."""
    depth, width = fields[0].shape
    if width < _WIDE_ROW and (quick := accumulator.running(fields)):
        return quick
    done = 1
    if width < _WIDE_ROW and (groups := depth // _ROWS_PER_GROUP) > 1:
        # Each group is scanned alone, then their totals, and then each takes in those before it.
        done = groups * _ROWS_PER_GROUP
        alone = _prefixes(accumulator, tuple([_regrouped(f[:done], groups, width) for f in fields]))
        totals = _prefixes(accumulator, tuple([f[-1].reshape(groups, width).copy() for f in alone]))
        earlier = tuple([total[:-1].reshape(-1) for total in totals])
        later = np.s_[:, width:]
        _assign(alone, later, accumulator.merge(earlier, tuple([f[later] for f in alone])))
        _assign(fields, slice(done), [_stacked(field, width) for field in alone])
    for row in range(done, depth):
        pair = [tuple([field[at] for field in fields]) for at in (row - 1, row)]
        _assign(fields, row, accumulator.merge(*pair))
    return fields


def _last(states: States) -> States:
    return _map_fields(lambda field: field[-1].copy(), states)


def _map_fields(change: Callable[[np.ndarray], np.ndarray], states: States) -> States:
    return [tuple(map(change, fields)) for fields in states]


def _assign(fields: Fields, index: Any, values: Sequence[np.ndarray]) -> None:
    for field, value in zip(fields, values, strict=True):
        field[index] = value
