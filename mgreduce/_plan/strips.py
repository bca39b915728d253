"""Cuts the kept axes into *strips*, so narrow that one task can take their whole slices.

Quantiles need whole slices, or else several passes. Other statistics gain where chunks are
*shallow*: short along the reduced axes, so that their partials are nearly as large as they are.
"""

from collections.abc import Sequence
from math import isnan, prod

import dask.array as da
import numpy as np

from mgreduce._accumulators.order import Selection, needs_sorting
from mgreduce._backends import moving
from mgreduce._backends.reading import PART_BYTES
from mgreduce._compat.arrays import is_at_once_on_gpu, is_masked
from mgreduce._compat.graphs import Chunked, meta_of, usual_chunk_bytes
from mgreduce._core.groups import Windows
from mgreduce._core.request import Array, Request, Shape
from mgreduce._core.unread import Readable, Viewed
from mgreduce._plan.cohorts import AxisParts, Chunks, parted
from mgreduce._plan.sources import InFile, Input
from mgreduce._plan.task_sizes import file_task_bytes, is_for_cluster, known_threads

# A pass gives 32 KiB of counts for each slice, which one task or the client then takes in.
_LEAST_COUNTED_ELEMENTS, _MOST_COUNTED_SLICES = 1 << 16, 256
# Each quantile has counts of its own, so beyond this many, it takes longer slices to repay them.
_FEW_QUANTILES = 16
# The CPU copies a slice's keys to select among them.
_MOST_COPIED_ELEMENTS = 1 << 27
# A partial is written, read and merged, so it costs as much as several times its size in data.
_LEAST_BYTES_PER_PARTIAL_BYTE = 8
# A partial of fewer states costs less than its task does.
_LEAST_COSTLY_STATES = 1 << 14
# The least that a strip reads of each chunk. A read waits for the GIL several times, and on 16
# threads that makes it cost 0.2 ms of everyone's time.
_LEAST_READ_BYTES = 2 << 20
# However few the threads, a tree of merges keeps about this many partials alive, or makes them.
_LEAST_HELD_PARTIALS = 16


def takes_passes(request: Request, arrays: Sequence[Array]) -> bool:
    """Whether quantiles are best found by counting in passes, as for few and long slices."""
    first = arrays[0]
    length, slices = prod(first.shape[a] for a in request.axes), prod(request.kept(first.shape))
    if request.groups or needs_sorting(request) or not slices > 0:
        return False
    if not isinstance(first, da.Array):
        return length > _MOST_COPIED_ELEMENTS and not is_at_once_on_gpu(arrays)
    if all(first.numblocks[axis] == 1 for axis in request.axes) or length < _LEAST_COUNTED_ELEMENTS:
        return False
    counted = len(Selection.of(request).q) // _FEW_QUANTILES * _LEAST_COUNTED_ELEMENTS
    if length < min(counted, _MOST_COPIED_ELEMENTS):
        return False
    return slices <= _MOST_COUNTED_SLICES or length > _strip_elements(first.chunks, first.itemsize)


def _strip_elements(chunks: Chunks, itemsize: int) -> int:
    return max(prod(map(max, chunks)), usual_chunk_bytes() // 2 // itemsize)


def strips_of(request: Request, chunks: Chunks, itemsize: int) -> tuple[AxisParts, ...]:
    """The cuts that bound what a selection from whole slices holds. Empty if none are needed."""
    if isnan(sum(map(sum, chunks))) or any(isinstance(axis, Windows) for axis in request.groups):
        return ()
    return _strips(request, chunks, _strip_elements(chunks, itemsize), (1,) * request.ndim)


def are_too_shallow(request: Request, whole: Chunked, itemsize: int) -> bool:
    """Whether tasks of the usual size would make partials that rival the files that they read.

    That is the case for a mean over a few large snapshots, each of which is a chunk or a few.
    """
    if request.groups or not request.merges or not prod(whole.shape) > 0:
        return False
    longest = [*map(max, whole.chunks)]
    slices, depth = prod(request.kept(longest)), prod(whole.shape[axis] for axis in request.axes)
    enough = min(depth * itemsize, _LEAST_BYTES_PER_PARTIAL_BYTE * request.state.itemsize)
    if prod(longest) * itemsize >= slices * enough or slices < _LEAST_COSTLY_STATES:
        return False
    return file_task_bytes(prod(whole.shape) * itemsize) < slices * enough


def strips_of_files(
    request: Request, whole: Chunked, inputs: Sequence[Input]
) -> tuple[tuple[AxisParts, ...], bool]:
    """The cuts that spare a reduction of shallow chunks its partials, if there are any.

    Also returns whether the files' cells are too wide to cut, so that Dask must decode each chunk
    once and hold them all. That is only chosen where the partials would take as much memory.
    """
    files = [(a, a.source.file) for a in inputs if isinstance(a.source, InFile)]
    files = [(input_, file) for input_, file in files if input_.shape == whole.shape]
    itemsize = sum(input_.array.dtype.itemsize for input_, _ in files)
    if not are_too_shallow(request, whole, itemsize):
        return (), False
    total, blocks = prod(whole.shape) * itemsize, prod(whole.numblocks[a] for a in request.axes)
    room = max(min(file_task_bytes(total), PART_BYTES), _LEAST_READ_BYTES * blocks)
    if room > usual_chunk_bytes():
        return (), False
    steps = _cell_steps(request, whole.shape, files)
    strips = _strips(request, whole.chunks, int(room // itemsize), steps)
    parts = parted(whole.chunks, strips)
    slab = prod(sum(axis) if n in request.axes else max(axis) for n, axis in enumerate(parts))
    if slab * itemsize <= max(2 * room, min(file_task_bytes(total), usual_chunk_bytes())):
        # One read takes a strip through all the files, unless another input's chunks part it.
        others = (input_ for input_ in inputs if not isinstance(input_.source, InFile))
        if all(input_.array.npartitions == 1 for input_ in others):
            strips += tuple(AxisParts((1,), axis, (whole.shape[axis],)) for axis in request.axes)
        return strips, False
    partials = prod(request.kept(whole.shape)) * request.state.itemsize
    if is_for_cluster() or total > partials * max(known_threads(), _LEAST_HELD_PARTIALS):
        return (), False
    return _strips(request, whole.chunks, int(room // itemsize), (1,) * request.ndim), True


def _cell_steps(request: Request, shape: Shape, files: Sequence[tuple[Input, Readable]]) -> Shape:
    """How far apart cuts must lie on each axis, so that nothing is decoded twice."""
    steps, box = np.ones(len(shape), int), tuple([slice(0, length) for length in shape])
    for input_, file in files:
        grid = (Viewed(file, input_.view, input_.shape) if input_.view else file).grid(box)
        if grid is None or any(request.kept(np.mod(grid.corner, grid.steps))):
            return shape
        steps = np.lcm(steps, grid.steps)
    return tuple(steps.tolist())


def _strips(
    request: Request, chunks: Chunks, room: int, steps: Sequence[int]
) -> tuple[AxisParts, ...]:
    """Strips of about `room` elements. On each axis, the cuts in a chunk are `steps` apart."""
    held = prod(sum(axis) if n in request.axes else max(axis) for n, axis in enumerate(chunks))
    cuts = []
    for axis in request.kept_axes:
        if held <= room:
            break
        held //= (longest := max(chunks[axis]))
        cells = max(room // held // (step := steps[axis]), 1)
        held *= min(cells * step, longest)
        parts, homes = [], []
        for home, length in enumerate(chunks[axis]):
            count = -(-(total := -(-length // step)) // cells)
            edges = np.minimum(np.arange(count + 1) * total // max(count, 1) * step, length)
            parts += np.diff(edges).tolist()
            homes += [home] * count
        cuts.append(AxisParts((1,), axis, tuple(parts), (), tuple(homes), tuple(homes)))
    return tuple(cuts)


def in_strips(request: Request, array: da.Array) -> da.Array:
    """Rechunks an array so that each slice lies in one chunk of a bounded size."""
    parts = {cut.axis: cut.parts for cut in strips_of(request, array.chunks, array.itemsize)}
    # Dask's rechunk through the disk takes plain NumPy chunks only.
    method = "tasks" if is_masked(array) or moving.is_on_gpu(meta_of(array)) else None
    return array.rechunk(parts | dict.fromkeys(request.axes, -1), method=method)


def is_shared(places: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each chunk, whether the chunks with its number in `places` have several owners."""
    one = np.empty(places.max() + 1, owners.dtype)
    one[places] = owners
    has_another = one[places] != owners
    shared = places[has_another]
    return np.isin(places, shared)
