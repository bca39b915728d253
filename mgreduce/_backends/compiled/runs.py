"""Turns short runs along the innermost axis into labels.

Views of such runs would each read every cache line: 80 ms for 2²⁴ float32 values in 12 groups,
where labels take 20.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from mgreduce._backends.layout import memory_order
from mgreduce._core.bins import NO_GROUP
from mgreduce._core.expression import Node
from mgreduce._core.groups import Labels, Runs
from mgreduce._core.request import OperandRef, Piece, Request

_LINE_BYTES = 64
_LABEL = np.dtype(np.int32)


def as_labels(request: Request, pieces: Sequence[Piece]) -> tuple[Request, list[Piece]] | None:
    """The same work with an array of labels in place of runs, or None if views serve better."""
    runs, first = next(iter(request.groups), None), pieces[0].arrays[0]
    if not (isinstance(runs, Runs) and isinstance(first, np.ndarray) and runs.content):
        return None
    starts, stops, _ = runs.table
    is_innermost = memory_order(first.shape, first.strides)[0] == runs.axis
    if not is_innermost or (stops - starts).mean() * first.itemsize >= _LINE_BYTES:
        return None
    labelled = [Piece((*piece.arrays, _labels_of(runs, piece)), piece.origin) for piece in pieces]
    return _with_labels(request, runs, len(pieces[0].arrays)), labelled


@lru_cache(maxsize=64)
def _with_labels(request: Request, runs: Runs, array: int) -> Request:
    return replace(
        request,
        operands=(*request.operands, _LABEL),
        parts=(*request.parts, OperandRef(array)),
        nodes=(*request.nodes, Node("load", (), _LABEL, len(request.operands))),
        terms=tuple([term._replace(label=len(request.nodes)) for term in request.terms]),
        groups=(Labels(runs.replaces, runs.size),),
    )


def _labels_of(runs: Runs, piece: Piece) -> np.ndarray:
    shape, (starts, stops, groups) = piece.arrays[0].shape, runs.table
    places = piece.origin[runs.axis] + np.arange(shape[runs.axis])
    run = np.maximum(starts.searchsorted(places, "right") - 1, 0)
    line = np.where((starts[run] <= places) & (places < stops[run]), groups[run], NO_GROUP)
    lengths = [n if axis == runs.axis else 1 for axis, n in enumerate(shape)]
    return line.astype(_LABEL).reshape(lengths)
