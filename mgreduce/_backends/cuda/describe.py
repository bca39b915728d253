"""Describes in words the kernel and the launch that some data would get. Needs no GPU."""

from collections.abc import Sequence
from functools import cache
from math import isnan, prod

import numpy as np

from mgreduce._accumulators.narrowing import counting, passes_of
from mgreduce._accumulators.order import Selection, needs_sorting
from mgreduce._backends.cuda import backend, runtime, splitting
from mgreduce._backends.cuda.backend import Kind, Placed, Span
from mgreduce._backends.cuda.config import THREADS, WARP, Config
from mgreduce._backends.cuda.launch import Geometry, Writes
from mgreduce._backends.cuda.selection import Holding, way_to_select, with_places_among_keys
from mgreduce._backends.cuda.sieving import Slices
from mgreduce._backends.cuda.table import Table
from mgreduce._backends.cuda.variants import USUAL_BLOCKS_PER_PROCESSOR, USUAL_PROCESSORS
from mgreduce._backends.layout import largest_of
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._core.request import Array, Request, Shape
from mgreduce._core.unfolding import unfolded

_H100_SHARED_BYTES = 113 << 10
_NOTHING = "none, as the result is empty", "no launch"


def describe_selection(request: Request, shape: Shape) -> tuple[str, str, str]:
    """The kernel, the launch and the reads, for an array of this shape."""
    selection, length = Selection.of(request), prod(shape[axis] for axis in request.axes)
    if needs_sorting(request):
        return "a map that writes out keys, which CuPy sorts", "one for each chunk", "once"
    if isnan(length):
        return "chosen once the chunks' sizes are known", "likewise", "once"
    columns = prod(shape[max(request.axes, default=0) + 1 :])
    sizes = [int(n) if n == n else 1 for n in (prod(request.kept(shape)), columns)]
    way = way_to_select(selection, Slices([int(length)], *sizes), *_gpu_facts()[:2])
    blocks = f"a block of {THREADS} threads for every few slices"
    if isinstance(way, Holding):
        how = "order each by a network" if way.sorted_keys else "search each for a rank"
        return f"slices' keys in shared memory, where a few lanes {how}", blocks, "once"
    if way:
        kernel = "a sample that brackets each rank, and a read that keeps the keys in the brackets"
        several = f"{way.launches(selection)} launches, with no wait for the host"
        return kernel, several if way.capacity else blocks, "once, and a sample"
    count = len(passes_of(selection))
    kernel = "counts of digits, since a slice exceeds shared memory"
    return kernel, f"{count} passes, with no wait for the host", f"{count} times in GPU memory"


def describe_whole(request: Request, arrays: Sequence[Array]) -> tuple[str, str]:
    """The kernel and the launch of an eager call."""
    if request.groups:
        inputs = [(array.shape, array.dtype) for array in arrays]
        whole = [arrays[0].shape], [(0,) * request.ndim], request.output_shape(arrays[0].shape)
        return describe_launch(request, inputs, *whole)
    starts = [runtime.gpu_of(a).address(a) if runtime.is_device_array(a) else 0 for a in arrays]
    kinds = [(at & 15, a.shape, a.strides, a.dtype) for at, a in zip(starts, arrays, strict=True)]
    program, raw, _, _ = backend.whole_layout(request, kinds)
    program = program._replace(is_stencil=backend.are_shifted(starts, kinds))
    if not (outputs := prod(request.kept(raw.shape))):
        return _NOTHING
    processors, _, assumption = _gpu_facts()
    geometry = Geometry(program, [(raw, (0,) * len(raw.strides))], outputs, processors)
    kernel, size = _described(request, geometry)
    return kernel, size + assumption


def describe_launch(
    request: Request,
    inputs: Sequence[tuple[Shape, np.dtype]],
    extents: Sequence[Sequence[int]],
    origins: Sequence[Sequence[int]],
    shape: Shape,
) -> tuple[str, str]:
    """The kernel and the launch for chunks of `inputs` that aren't at hand, and are in C order."""
    pieces = _dense_pieces(request, inputs, extents, origins)
    if not (geometries := _geometries(request, pieces, shape)):
        return _NOTHING
    kernel, size = _described(request, geometries[0])
    work = "map" if request.maps else "fold"
    return kernel, f"{size} for the first {work}'s {len(pieces):,} chunk(s){_gpu_facts()[2]}"


def count_launches(
    request: Request,
    inputs: Sequence[tuple[Shape, np.dtype]],
    extents: Sequence[Sequence[int]],
    origins: Sequence[Sequence[int]],
    shape: Shape,
    *,
    partial: bool = False,
) -> int:
    """How many kernels one prepared fold, map or selection launches for chunks on a GPU.

    The arguments are those of `describe_launch`. It counts for `results()`, or for `partial()`.
    """
    pieces = _dense_pieces(request, inputs, extents, origins)
    if request.selects:
        return _count_selection(request, pieces, shape)
    finalizes = request.merges and not partial and prod(shape) > 0
    if kernels := splitting.subkernels_for(request, pieces):
        return finalizes + _count_subkernels(request, kernels, pieces, shape)
    geometries = _geometries(request, pieces, shape)
    if finalizes and len(geometries) == 1:
        return _count_kernels(geometries, Writes.RESULTS)
    return _count_kernels(geometries, Writes.PARTIAL) + finalizes


def _count_subkernels(
    request: Request, kernels: Sequence[splitting.SubKernel], pieces: Sequence[Placed], shape: Shape
) -> int:
    @cache
    def launches_for_a_box(*kinds: Kind) -> int:
        last = _geometries(kernels[-1].request, [(kinds, (0,) * request.ndim)], shape)
        return len(kernels) - 1 + _count_kernels(last, Writes.MERGED_PARTIAL)

    return sum(
        launches_for_a_box(*[(span.address & 15, *span[1:]) for span in spans])
        for piece in pieces
        for spans in splitting.inputs_of_last_kernel(request, kernels[-1], piece)
    )


def _count_selection(request: Request, pieces: Sequence[Placed], shape: Shape) -> int:
    if needs_sorting(request):
        return len(pieces)  # the maps. CuPy's own kernels aren't counted
    if request.groups:
        request, pieces = unfolded(request), [*backend.unfolded_pieces(request, pieces)]
    if not (tables := backend.tabulate(request, pieces, shape)):
        return 0
    selection, (_, slices) = Selection.of(request), with_places_among_keys(request, tables[0][1])
    if way := way_to_select(selection, slices, *_gpu_facts()[:2]):
        return 1 if isinstance(way, Holding) else way.launches(selection)
    passes = [
        _geometries(counting(request, digits), pieces, (*shape, digits.size))
        for digits in passes_of(selection)
    ]
    # A second kernel narrows down each pass's counts.
    return sum(_count_kernels(geometries, Writes.PARTIAL) + 1 for geometries in passes)


def _count_kernels(geometries: Sequence[Geometry], writes: Writes) -> int:
    endings = [geometry.ending(*_sized(geometry)) for geometry in geometries]
    merges = [end.takes_a_merge(writes) and not end.writes_partial_as(writes) for end in endings]
    return len(endings) + sum(merges)


def _geometries(request: Request, pieces: Sequence[Placed], shape: Shape) -> list[Geometry]:
    facts = prod(shape), *_gpu_facts()[:2]
    return [Geometry(*table, *facts) for table in backend.tabulate(request, pieces, shape)]


def _dense_pieces(
    request: Request,
    inputs: Sequence[tuple[Shape, np.dtype]],
    extents: Sequence[Sequence[int]],
    origins: Sequence[Sequence[int]],
) -> list[Placed]:
    kinds = list(inputs)
    kinds += [(kinds[i][0], np.ma.make_mask_descr(kinds[i][1])) for i in request.masked]
    return [
        ([_dense(extent, *kind) for kind in kinds], tuple(origin))
        for extent, origin in zip(extents, origins, strict=True)
    ]


def _dense(extent: Sequence[int], whole: Shape, dtype: np.dtype) -> Span:
    shape = tuple(1 if length == 1 else n for n, length in zip(extent, whole, strict=True))
    strides = tuple(prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return Span(0, shape, strides, dtype)


def _gpu_facts() -> tuple[int, int, str]:
    """The GPU's processors, a block's shared bytes, and words that say if those are assumed."""
    try:
        gpu = runtime.current_gpu()
    except GpuUnavailableError:
        return USUAL_PROCESSORS, _H100_SHARED_BYTES, ", taking the GPU to be an H100"
    return gpu.processors, gpu.shared_bytes, ""


def _sized(geometry: Geometry) -> tuple[Config, Table, int]:
    # The true number of blocks is known only once the kernel is compiled.
    return geometry.sized(lambda *_: USUAL_BLOCKS_PER_PROCESSOR)


def _described(request: Request, geometry: Geometry) -> tuple[str, str]:
    config, table, splits = _sized(geometry)
    blocks = f"{'about ' if splits > 1 else ''}{table.blocks * splits:,} block(s)"
    return _kernel(request, geometry, config), f"{blocks} of {prod(config.block)} threads"


def _kernel(request: Request, geometry: Geometry, config: Config) -> str:
    variant, layout = config.variant, largest_of(geometry.layouts)
    if request.maps:
        method = "a map, with neighbouring threads on neighbouring elements"
    elif geometry.tally:
        method = "labels, into a table of states in shared memory"
    elif layout.outputs == 1:
        merging = "warp shuffles" if variant.shuffles else "a tree in shared memory"
        method = f"everything reduced, by a loop over the grid and {merging}"
    elif layout.bundle:
        method = f"{'short rows' if layout.across else 'few columns'}, {layout.members} at a time"
    elif layout.across:
        method = "columns, with neighbouring threads on neighbouring outputs"
    elif config.lanes >= WARP:
        method = f"long rows, with {config.lanes} threads on each"
    else:
        method = f"short rows, with {WARP // config.lanes} to a warp"
    if sum(axis.extent > 1 for axis in layout.reduced) + (layout.across and layout.members > 1) > 1:
        method = f"alternating axes, read as {method}"
    return f"{method}; {variant.outs * variant.depth} loads of {variant.tile.elements} in flight"
