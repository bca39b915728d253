"""Chooses how a compiled scan shares lines among its lanes, and fills in the structs of scan.h."""

from collections.abc import Sequence

import numpy as np

from mgreduce._backends.compiled.kernel import CpuKernel, address_of, kernel_for
from mgreduce._backends.compiled.loops import LEAST_WIDTH as LANES
from mgreduce._backends.layout import RawLayout, memory_order, simplify
from mgreduce._backends.scans import Stretch
from mgreduce._backends.templates import packed
from mgreduce._core.dtypes import native
from mgreduce._core.request import Request
from mgreduce._core.scratch import scratch_bytes

_CACHE_LINE_BYTES = 64
# A span is the steps whose suffixes are held at once. It takes in as many short windows as fit in
# these lengths, so that few tiles are part empty. Rows are lines that run along the memory.
_SPAN_OF_ROWS, _SPAN_OF_COLUMNS = 256, 32
# Neighbouring columns take their steps together, as many as have room for their suffixes in this.
_BAND_BYTES = 2 << 20


def scan_kernel(request: Request, operands: Sequence[np.ndarray]) -> CpuKernel | None:
    """The compiled scan, if one is at hand or worth the wait, and can read these arrays."""
    if tuple([native(operand.dtype) for operand in operands]) != request.operands:
        return None
    return kernel_for(request, operands[0].size)


def scan_in_lanes(
    kernel: CpuKernel,
    request: Request,
    operands: Sequence[np.ndarray],
    stretch: Stretch,
    carry: np.ndarray | None,
    results: Sequence[np.ndarray],
) -> None:
    """Writes the results for a stretch. A cumulative scan's `carry` covers all before it."""
    assert request.scan is not None
    axis, window, shape = request.scan.axis, request.scan.window or 0, operands[0].shape
    strides = [array.strides for array in (*operands, *results)]
    starts = [address_of(array) for array in (*operands, *results)]
    if carry is None:
        strides.append((0,) * len(shape))
    else:
        carry = np.ascontiguousarray(carry)
        strides.append((*carry.strides[:axis], 0, *carry.strides[axis:-1]))
    starts.append(0 if carry is None else address_of(carry))
    across = RawLayout((*shape[:axis], 1, *shape[axis + 1 :]), tuple(strides), ())
    [layout] = simplify([across], (), leader=len(operands))
    walk = [start + shift for start, shift in zip(starts, layout.shifts, strict=True)]
    walk += [*[stream[axis] for stream in strides], len(layout.kept)]
    walk += [word for loop in layout.kept for word in (loop.extent, *loop.strides)]

    # With too few lines to fill the lanes, each line is cut into one segment for each lane.
    segment = stretch.length
    if layout.outputs < LANES <= stretch.length // LANES:
        # An odd number of tiles keeps the segments from competing for one set of the cache.
        segment = (-(-stretch.length // LANES**2) | 1) * LANES
    are_rows = memory_order(shape, strides[0])[0] == axis
    span = window and max((_SPAN_OF_ROWS if are_rows else _SPAN_OF_COLUMNS) // window, 1) * window
    span_bytes = span * LANES * request.state.itemsize
    bundles = 1 if are_rows else max(_BAND_BYTES // max(span_bytes, 1), 1)
    room = scratch_bytes(bundles * span_bytes + _CACHE_LINE_BYTES, "suffixes")
    words = [shape[axis], stretch.first_index, stretch.start - (request.scan.behind or 0)]
    words += stretch.length, segment, window, span, bundles
    words.append(address_of(room) + -address_of(room) % _CACHE_LINE_BYTES)
    words += [not operand.dtype.isnative for operand in operands]
    kernel.function(packed(words) + kernel.program.parameters, packed(walk))
