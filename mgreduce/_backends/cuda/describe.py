"""Describes in words the kernel and the launch that some data would get. Needs no GPU."""

from collections.abc import Sequence
from math import isnan, prod

import numpy as np

from mgreduce._accumulators.narrowing import passes_of
from mgreduce._accumulators.order import Selection
from mgreduce._backends.cuda import runtime
from mgreduce._backends.cuda.backend import Span, tabulate, whole_view
from mgreduce._backends.cuda.launch import Geometry
from mgreduce._backends.cuda.layout import largest_of
from mgreduce._backends.cuda.plan import THREADS, WARP, Plan
from mgreduce._backends.cuda.selection import Holding
from mgreduce._backends.cuda.variants import USUAL_BLOCKS_PER_PROCESSOR, USUAL_PROCESSORS
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._core.request import Array, Request, Shape

_H100_SHARED_BYTES = 113 << 10
_NOTHING = "none, as the result is empty", "no launch"


def describe_selection(request: Request, length: float) -> tuple[str, str, str]:
    """The kernel, the launch and the reads, for slices of `length` elements."""
    selection = Selection.of(request)
    if isnan(length):
        return "chosen once the chunks' sizes are known", "likewise", "once"
    if (holding := Holding.of(selection, [int(length)])).slice_bytes <= _H100_SHARED_BYTES:
        how = "order each by a network" if holding.sorted_keys else "search each for a rank"
        kernel = f"slices' keys in shared memory, where a few lanes {how}"
        return kernel, f"a block of {THREADS} threads for every few slices", "once"
    count = len(passes_of(selection))
    kernel = "counts of digits, since a slice exceeds shared memory"
    return kernel, f"{count} passes, with no wait for the host", f"{count} times in GPU memory"


def describe_whole(request: Request, arrays: Sequence[Array]) -> tuple[str, str]:
    if request.groups:
        inputs = [(array.shape, array.dtype) for array in arrays]
        whole = [arrays[0].shape], [(0,) * request.ndim], request.output_shape(arrays[0].shape)
        return describe_launch(request, inputs, *whole)
    kinds = [
        (
            runtime.gpu_of(a).address(a) & 15 if runtime.is_device_array(a) else 0,
            a.shape,
            a.strides,
            a.dtype,
        )
        for a in arrays
    ]
    program, view, _, _ = whole_view(request, kinds)
    if not (outputs := prod(request.kept(view.shape))):
        return _NOTHING
    processors, assumed = _processors()
    geometry = Geometry(program, [(view, (0,) * len(view.strides))], outputs, processors)
    kernel, size = _described(geometry)
    return kernel, size + assumed


def describe_launch(
    request: Request,
    inputs: Sequence[tuple[Shape, np.dtype]],
    extents: Sequence[Sequence[int]],
    origins: Sequence[Sequence[int]],
    shape: Shape,
) -> tuple[str, str]:
    """For chunks of `inputs` that are not at hand, and are taken to be in C order."""
    kinds = list(inputs)
    kinds += [(kinds[i][0], np.ma.make_mask_descr(kinds[i][1])) for i in request.masked]
    pieces = [
        ([_dense(extent, *kind) for kind in kinds], tuple(origin))
        for extent, origin in zip(extents, origins, strict=True)
    ]
    if not (tables := tabulate(request, pieces, shape)):
        return _NOTHING
    processors, assumed = _processors()
    geometry = Geometry(*tables[0], prod(shape), processors)
    kernel, size = _described(geometry)
    return kernel, f"{size} for the first fold's {len(pieces):,} chunk(s){assumed}"


def _dense(extent: Sequence[int], whole: Shape, dtype: np.dtype) -> Span:
    shape = tuple(1 if length == 1 else n for n, length in zip(extent, whole, strict=True))
    strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return Span(0, shape, strides, dtype)


def _processors() -> tuple[int, str]:
    try:
        return runtime.current_gpu().processors, ""
    except GpuUnavailableError:
        return USUAL_PROCESSORS, ", taking the GPU to be an H100"


def _described(geometry: Geometry) -> tuple[str, str]:
    # The true number of blocks is known only once the kernel is compiled.
    plan, table, splits = geometry.sized(lambda *_: USUAL_BLOCKS_PER_PROCESSOR)
    blocks = f"{'about ' if splits > 1 else ''}{table.blocks * splits:,} block(s)"
    return _kernel(geometry, plan), f"{blocks} of {prod(plan.block)} threads"


def _kernel(geometry: Geometry, plan: Plan) -> str:
    variant, layout = plan.variant, largest_of(geometry.layouts)
    if geometry.tally:
        method = "labels, into a table of states in shared memory"
    elif layout.outputs == 1:
        merging = "warp shuffles" if variant.shuffles else "a tree in shared memory"
        method = f"everything reduced, by a loop over the grid and {merging}"
    elif layout.bundle:
        method = f"{'short rows' if layout.across else 'few columns'}, {layout.members} at a time"
    elif layout.across:
        method = "columns, with neighbouring threads on neighbouring outputs"
    elif plan.lanes >= WARP:
        method = f"long rows, with {plan.lanes} threads on each"
    else:
        method = f"short rows, with {WARP // plan.lanes} to a warp"
    if sum(axis.extent > 1 for axis in layout.reduced) + (layout.across and layout.members > 1) > 1:
        method = f"alternating axes, read as {method}"
    return f"{method}; {variant.outs * variant.depth} loads of {variant.tile.elements} in flight"
