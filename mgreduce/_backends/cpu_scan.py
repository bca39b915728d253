"""Scans host arrays."""

from collections.abc import Sequence

import numpy as np

from mgreduce._backends import cpu
from mgreduce._backends.evaluation import evaluate, slabs_of_terms
from mgreduce._backends.scans import Stretch
from mgreduce._core.request import Array, Request


@np.errstate(all="ignore")
def scan_whole(
    request: Request, arrays: Sequence[Array], stretch: Stretch, carry: Array | None, threads: int
) -> list[Array]:
    """The outputs for a stretch of arrays that broadcast to the first one's shape."""
    assert request.scan is not None
    (axis, behind, ahead), shape = request.scan, arrays[0].shape
    states = np.zeros((*shape, request.state_words), np.uint64)
    if states.size:
        nodes = evaluate(request, [a[None] for a in cpu._operands(request, arrays)], 1)
        indices = np.indices(shape)[axis].reshape(1, -1) + stretch.first_index
        slabs = zip(request.terms, slabs_of_terms(request, nodes, indices), strict=True)
        cpu._pack(cpu._records(request, states), [t.accumulator.reduce(s) for t, s in slabs])
    lines, windows = np.ascontiguousarray(np.moveaxis(states, axis, 0)), []
    nothing = np.zeros((1, *lines.shape[1:]), np.uint64)
    for at in range(stretch.start, stretch.start + stretch.length):
        window = lines[0 if behind is None else max(at - behind, 0) : at + ahead + 1, None]
        windows.append(cpu.merge(request, [nothing if carry is None else carry[None], *window]))
    partial = np.concatenate([nothing[:0], *windows])
    return [np.moveaxis(each, 0, axis) for each in cpu.finalize(request, [partial])]
