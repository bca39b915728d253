"""Runs an eager call on piecewise views, such as rolls, by cutting it into strided pieces."""

from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends import dispatch, moving
from mgreduce._backends.cuda import runtime
from mgreduce._backends.threads import for_eager_call
from mgreduce._core.recent import Recent
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.views import View, viewed_boxes

# A piece costs as much Python as copying this many elements takes. If the average piece is smaller,
# the views are copied.
LEAST_PIECE_ELEMENTS = 1 << 13
# Those copies together may have this many elements. Beyond that, memory counts for more than time.
_MOST_COPIED_ELEMENTS = 1 << 26
# Host arrays up to this size, such as a gradient's divisors, stay on the GPU with the launches.
_MOST_KEPT_BYTES = 64 << 10

Sources = Sequence[tuple[Array, View]]


class _KeptLaunches(NamedTuple):
    """Launches that know their operands only by address, and so keep none of the caller's alive."""

    prepared: dispatch.PreparedFold | dispatch.PreparedSelection | dispatch.PreparedScan
    footprints: list[moving.Footprint]
    uploaded: list[Array]


# Planning a launch for several pieces takes many times as long as running it.
_kept = Recent[_KeptLaunches]()


class PiecewiseViews(NamedTuple):
    """Views of NumPy or CuPy arrays, at least one of them piecewise. All broadcast to `shape`."""

    sources: Sources
    shape: Shape
    spans: Sequence[Sequence[tuple[int, int]]]  # on each axis, where the pieces start and stop

    @classmethod
    def of(cls, sources: Sources, shape: Shape) -> "PiecewiseViews | None":
        """Returns None if all views are strided, or so small that it is quicker to copy them."""
        spans = _spans(tuple([view for _, view in sources]), shape)
        if not spans:
            return None
        is_small = prod(shape) <= prod(map(len, spans)) * LEAST_PIECE_ELEMENTS
        is_copied = is_small and prod(shape) * len(sources) <= _MOST_COPIED_ELEMENTS
        return None if is_copied else cls(sources, shape, spans)

    def pieces(self) -> list[Piece]:
        boxes = np.array([*product(*self.spans)])
        starts, extents, columns = boxes[..., 0], boxes[..., 1] - boxes[..., 0], []
        for array, view in self.sources:
            corners = np.zeros((len(boxes), len(view)), int)
            columns.append(viewed_boxes([array] * len(boxes), view, starts, extents, corners))
        columns[0] = [*map(moving.broadcast, columns[0], map(tuple, extents.tolist()))]
        return [*map(Piece, zip(*columns, strict=True), map(tuple, starts.tolist()))]

    def outputs(self, request: Request, device: dispatch.Device) -> list[Array]:
        """Runs the request. On a GPU its launches are kept for arrays of the same layout."""
        lead, shape = self.sources[0][0], request.output_shape(self.shape)
        if device == "cpu" or not moving.is_on_gpu(lead):
            threads = for_eager_call(prod(self.shape))
            return dispatch.prepare(request, self.pieces(), shape, device, threads).results()
        gpu = runtime.gpu_of(lead)
        key, footprints = self._layout(gpu)
        if key and (kept := _kept.find((request, key))):
            launches, old, _ = kept
            if reusable := launches if footprints == old else launches.moved(old, footprints):
                return reusable.results()
        sources = [(moving.to_gpu(array, gpu), view) for array, view in self.sources]
        prepared = dispatch.prepare(request, self._replace(sources=sources).pieces(), shape, device)
        if key and not request.selects and prepared.let_go():
            pairs = zip(sources, self.sources, strict=True)
            uploaded = [new for (new, _), (old, _) in pairs if new is not old]
            with gpu.current():
                gpu.synchronize()  # a later run may be on another stream than the uploads
            _kept.add((request, key), _KeptLaunches(prepared, footprints, uploaded))
        return prepared.results()

    def _layout(self, gpu: runtime.Gpu) -> tuple[Hashable, list[moving.Footprint]]:
        """The key under which its launches can be kept, if any, and where the arrays lie."""
        kinds: list[Hashable] = []
        footprints: dict[int, moving.Footprint] = {}
        for array, view in self.sources:
            if moving.is_on_gpu(array):
                if (place := footprints.get(id(array))) is None:
                    place = footprints[id(array)] = moving.footprint(array)
                if place.gpu != gpu.number:
                    return None, []
                kinds.append((view, place.address % 16, *place[1:], [*footprints].index(id(array))))
            elif array.nbytes <= _MOST_KEPT_BYTES:
                kinds.append((view, array.shape, array.dtype, array.tobytes()))
            else:
                return None, []
        return (gpu, self.shape, *kinds), [*footprints.values()]


@lru_cache(maxsize=1024)
def _spans(views: tuple[View, ...], shape: Shape) -> list[list[tuple[int, int]]]:
    """For each axis, the spans in which no view starts a new ramp. Empty if all are strided."""
    edges = [{0, length} for length in shape]
    for view in views:
        for axis, _, _, later in view:
            if axis is not None:
                edges[axis].update(ramp.first for ramp in later)
    is_cut = any(len(axis) > 2 for axis in edges)
    return [list(pairwise(sorted(axis))) for axis in edges] if is_cut else []
