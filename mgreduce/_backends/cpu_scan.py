"""Scans host arrays, with a compiled kernel or with NumPy, and shares the work among threads."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from mgreduce._backends import cpu
from mgreduce._backends.compiled.lines import scan_in_lanes, scan_kernel
from mgreduce._backends.scans import Stretch
from mgreduce._backends.slab_scan import scan_in_slabs
from mgreduce._backends.threads import for_each, shared_out, useful_threads
from mgreduce._core.request import Array, Piece, Request


def scan_whole(
    request: Request, arrays: Sequence[Array], stretch: Stretch, carry: Array | None, threads: int
) -> list[Array]:
    """Returns the outputs for a stretch of the axis. The arrays broadcast to the first's shape."""
    assert request.scan is not None
    axis, totals, first = request.scan.axis, request.for_totals, arrays[0]
    shape = (*first.shape[:axis], stretch.length, *first.shape[axis + 1 :])
    results = [np.empty_like(first, output.dtype, shape=shape) for output in request.outputs]
    if 0 in shape:
        return results
    operands = cpu.operands_of(request, arrays)
    kernel = scan_kernel(request, operands)
    write = partial(scan_in_lanes, kernel) if kernel else scan_in_slabs

    # Each thread writes one box of the results, its share. It is given whole lines of the
    # operands, since its windows may reach beyond the box.
    whole = [Piece((results[0],), (0,) * request.ndim)]
    threads = useful_threads(threads, whole)
    shares = shared_out(totals, whole, first.size // first.shape[axis], threads)
    carries = [carry] * len(shares)
    if request.scan.behind is None and shares[-1].origin[axis]:
        carries = _carries(totals, arrays, shares, stretch.first_index, carry)

    def scan(number: int) -> None:
        box, before = shares[number].box, carries[number]
        start, stop = box[axis].start, box[axis].stop
        lines = (*box[:axis], slice(None), *box[axis + 1 :])
        part = Stretch(stretch.start + start, stop - start, stretch.first_index)
        before = None if before is None else before[totals.kept(box)]
        targets = [result[box] for result in results]
        write(request, [operand[lines] for operand in operands], part, before, targets)

    for_each(scan, range(len(shares)), threads)
    return results


def _carries(
    totals: Request,
    arrays: Sequence[np.ndarray],
    shares: Sequence[Piece],
    first_index: int,
    carry: np.ndarray | None,
) -> list[np.ndarray | None]:
    """The partial of all that comes before each share, for shares that cut the axis."""
    shape, [axis] = arrays[0].shape, totals.axes

    def carried_past(before: np.ndarray | None, share: Piece) -> np.ndarray:
        origin = tuple([at + first_index * (n == axis) for n, at in enumerate(share.origin)])
        piece = Piece(tuple([np.broadcast_to(a, shape)[share.box] for a in arrays]), origin)
        total = cpu.fold(totals, [piece], totals.kept(shape), len(shares))
        return total if before is None else cpu.merge(totals, [before, total])

    carries = [carry]
    for share in shares[:-1]:
        carries.append(carried_past(carries[-1], share))
    return carries
