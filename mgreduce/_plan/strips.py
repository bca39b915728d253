"""Plans for quantiles, which need each slice in one place or else several passes."""

from collections.abc import Sequence
from math import isnan, prod

import dask.array as da
import numpy as np

from mgreduce._backends import moving
from mgreduce._compat.arrays import is_at_once_on_gpu, is_masked
from mgreduce._compat.graphs import meta_of
from mgreduce._core.groups import Windows
from mgreduce._core.request import Array, Request
from mgreduce._plan.cohorts import Chunks, Cohorts
from mgreduce._plan.schedule import usual_chunk_bytes

# A pass gives 32 KiB of counts for each slice, which one task or the client then takes in.
_LEAST_COUNTED_ELEMENTS, _MOST_COUNTED_SLICES = 1 << 16, 256
# The CPU copies a slice's keys to select among them.
_MOST_COPIED_ELEMENTS = 1 << 27


def takes_passes(request: Request, arrays: Sequence[Array]) -> bool:
    """Whether slices are few and long, and are best counted where they lie."""
    first = arrays[0]
    length, slices = prod(first.shape[a] for a in request.axes), prod(request.kept(first.shape))
    if request.groups or not slices > 0:
        return False
    if not isinstance(first, da.Array):
        return length > _MOST_COPIED_ELEMENTS and not is_at_once_on_gpu(arrays)
    if all(first.numblocks[axis] == 1 for axis in request.axes) or length < _LEAST_COUNTED_ELEMENTS:
        return False
    return slices <= _MOST_COUNTED_SLICES or length > _strip_elements(first.chunks, first.itemsize)


def _strip_elements(chunks: Chunks, itemsize: int) -> int:
    return max(prod(map(max, chunks)), usual_chunk_bytes() // 2 // itemsize)


def strips_of(request: Request, chunks: Chunks, itemsize: int) -> tuple[Cohorts, ...]:
    """Cuts of the kept axes that bound what a fold of whole slices holds. None if it is already."""
    if isnan(sum(map(sum, chunks))) or any(isinstance(own, Windows) for own in request.groups):
        return ()
    held = prod(sum(own) if axis in request.axes else max(own) for axis, own in enumerate(chunks))
    room, cuts = _strip_elements(chunks, itemsize), []
    for axis in request.kept_axes:
        if held <= room:
            break
        held //= (longest := max(chunks[axis]))
        step = min(max(room // held, 1), longest)
        held *= step
        counts = [-(-length // step) for length in chunks[axis]]
        parts = [(n + i) // k for n, k in zip(chunks[axis], counts, strict=True) for i in range(k)]
        homes = tuple(np.repeat(range(len(counts)), counts).tolist())
        cuts.append(Cohorts((1,), axis, tuple(parts), (), homes, homes))
    return tuple(cuts)


def in_strips(request: Request, array: da.Array) -> da.Array:
    """With each slice in one chunk of a bounded size."""
    parts = {own.axis: own.parts for own in strips_of(request, array.chunks, array.itemsize)}
    # Dask's rechunk through the disk takes plain NumPy chunks only.
    method = "tasks" if is_masked(array) or moving.is_on_gpu(meta_of(array)) else None
    return array.rechunk(parts | dict.fromkeys(request.axes, -1), method=method)


def places_of(request: Request, grid: Sequence[int], cohorts: Sequence[Cohorts]) -> np.ndarray:
    """For each chunk, a number that it shares with those that hold the same slices."""
    along = {own.axis: own.numbers for own in cohorts}
    places = np.zeros((), np.int64)
    for axis, count in enumerate(grid):
        own = along.get(axis, [0] * count) if axis in request.axes else range(count)
        places = np.add.outer(places * count, own)
    return np.unique(places, return_inverse=True)[1].reshape(grid)


def is_shared(places: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """For each chunk, whether its place has several owners."""
    one = np.empty(places.max() + 1, owners.dtype)
    one[places] = owners
    return np.isin(places, places[one[places] != owners])
