"""Chunks that still lie in their file, so that a fold task reads them where it needs them.

A source needs only `Readable`. The functions here ask it for what else it may offer.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from mgreduce._core.trees import Script
from mgreduce._core.views import Along, View, compact_shape, from_hull

Box = tuple[slice, ...]  # each with a start, a stop and no step

# Skipping less than this saves less time than a further read takes.
_LEAST_SKIPPED_BYTES = 64 << 10
# A smaller cell stays in the cache, so decoding it elsewhere and copying it costs little.
_LARGE_CELL_BYTES = 512 << 10


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple([cut.stop - cut.start for cut in box])


def stacking_axes(cell: Sequence[int], itemsize: int, inner_first: Sequence[int]) -> list[int]:
    """The axes along which cells may join. Large ones must each stay dense, to decode in place."""
    thick = [place for place, axis in enumerate(inner_first) if cell[axis] > 1]
    is_large = prod(cell) * itemsize >= _LARGE_CELL_BYTES
    return list(inner_first)[thick[-1] if thick and is_large else 0 :]


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        """The dtype that `read` delivers."""

    def read(self, slices: Box) -> np.ndarray:
        """Opens the file and reads a box."""


def is_streamable(source: Any) -> bool:
    """Whether a source's bytes need no decoding, so that reading a box reads nothing else."""
    return hasattr(source, "stored_dtype") and hasattr(source, "read_into")


class Grid(NamedTuple):
    """The cells in which a source is decoded. Boxes that share none repeat no work."""

    steps: tuple[int, ...]
    corner: tuple[int, ...]  # of any one cell


class Packed(NamedTuple):
    """A source as it is stored, and the steps from its one leaf to the values."""

    stored: Any
    script: Script


_Source = TypeVar("_Source", bound=Readable)


def narrowed(source: _Source, box: Box) -> _Source:
    """A source for reading within `box`: one that lists pages or files drops the others."""
    return source.narrowed(box) if hasattr(source, "narrowed") else source


def read_into(source: Readable, box: Box, out: np.ndarray) -> None:
    """Reads a box into `out`. That saves a copy if `out` is dense, as `layout_of` describes."""
    if method := getattr(source, "read_into", None):
        method(box, out)
    else:
        out[...] = source.read(box)


def layout_of(source: Any) -> tuple[np.dtype, Sequence[int]]:
    """The dtype that is quickest to read into, and the axes from the innermost outwards."""
    if hasattr(source, "read_layout"):
        return source.read_layout
    dtype = source.stored_dtype if is_streamable(source) else source.dtype
    return dtype, range(len(source.shape))[:: 1 if getattr(source, "order", "C") == "F" else -1]


def grid_of(source: Readable, box: Box) -> Grid | None:
    """The cells in which `source` decodes within `box`, or None if the box is best read at once."""
    if hasattr(source, "grid"):
        return source.grid(box)
    grain = getattr(source, "grain", None)
    return Grid(grain, (0,) * len(grain)) if grain else None


def packed_of(source: Readable, box: Box) -> Packed | None:
    """The narrower numbers that `box` is stored as, with the steps that unpack them, or None."""
    method = getattr(source, "packed", None)
    return method(box) if method else None


@dataclass(frozen=True)
class Unread:
    source: Readable
    box: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return box_shape(self.box)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.source.dtype.itemsize

    def part(self, box: Box) -> Unread:
        pairs = zip(self.box, box, strict=True)
        moved = [slice(outer.start + cut.start, outer.start + cut.stop) for outer, cut in pairs]
        return Unread(self.source, tuple(moved))

    def sliced(self, index: Sequence[slice]) -> Unread:
        """The chunk that `index` selects from this one. Unlike `part`, it allows steps."""
        taken = [range(old.start, old.stop)[cut] for old, cut in zip(self.box, index, strict=True)]
        if all(span.step == 1 and span for span in taken):
            return Unread(self.source, tuple([slice(span.start, span.stop) for span in taken]))
        view = tuple([Along(axis, span.start, span.step) for axis, span in enumerate(taken)])
        shape = tuple(map(len, taken))
        return Unread(Viewed(self.source, view, shape), tuple([slice(0, n) for n in shape]))

    def read(self) -> np.ndarray:
        return self.source.read(self.box)


@dataclass(frozen=True)
class Viewed:
    """A source that reads no more than a strided view of another needs."""

    source: Readable
    view: View
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def read_layout(self) -> tuple[np.dtype, Sequence[int]]:
        dtype, order = layout_of(self.source)
        used = [axis for inner in order if (axis := self.view[inner].axis) is not None]
        return dtype, used + [axis for axis in range(len(self.shape)) if axis not in used]

    def narrowed(self, box: Box) -> Viewed:
        return replace(self, source=narrowed(self.source, self._hull(box)))

    def packed(self, box: Box) -> Packed | None:
        found = packed_of(self.source, self._hull(box))
        return found and found._replace(stored=replace(self, source=found.stored))

    def grid(self, box: Box) -> Grid | None:
        inner = grid_of(self.source, self._hull(box))
        if inner is None or compact_shape(self.view, self.shape) != self.shape:
            return None
        steps, corner = [max(n, 1) for n in self.shape], [0] * len(self.shape)
        for (axis, start, step, _), cell, at in zip(self.view, *inner, strict=True):
            if axis is not None and (abs(step) >= cell or cell % step == 0):
                steps[axis] = max(cell // abs(step), 1)
                corner[axis] = -((start - at) // step) if step > 0 else (start - at) // -step + 1
        return Grid(tuple(steps), tuple(corner))

    def read(self, slices: Box) -> np.ndarray:
        shape = box_shape(slices)
        if 0 in shape:
            return np.empty(shape, self.dtype)
        if (axis := self._skipping_axis(slices)) is not None:
            before, cut, after = slices[:axis], slices[axis], slices[axis + 1 :]
            boxes = [(*before, slice(i, i + 1), *after) for i in range(cut.start, cut.stop)]
            return np.concatenate([self.read(box) for box in boxes], axis)
        part = from_hull(self.source.read(self._hull(slices)), self.view, len(slices))
        return part if part.shape == shape else np.broadcast_to(part, shape)

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        hull = self._hull(slices)
        if any(along.step != 1 for along in self.view) or prod(box_shape(hull)) != out.size:
            out[...] = self.read(slices)
            return
        used = [along.axis for along in self.view if along.axis is not None]
        turned = out.transpose(used + [axis for axis in range(out.ndim) if axis not in used])
        read_into(self.source, hull, turned.reshape(box_shape(hull)))  # only lengths of 1 differ

    def _hull(self, box: Box) -> Box:
        starts, extents = [cut.start for cut in box], box_shape(box)
        return tuple([along.hull(starts, extents) for along in self.view])

    def _skipping_axis(self, box: Box) -> int | None:
        """An axis whose steps pass over enough whole cells to be worth a read for each, if any."""
        hull = self._hull(box)
        if (grid := grid_of(self.source, hull)) is None:
            return None
        extents, order = box_shape(hull), layout_of(self.source)[1]
        for place, inner in reversed(list(enumerate(order))):
            (axis, _, step, _), cell = self.view[inner], grid.steps[inner]
            if axis is not None and box[axis].stop - box[axis].start > 1 and abs(step) > cell:
                across = [extents[a] for a in order[:place]]
                across += [grid.steps[a] for a in order[place + 1 :]]
                if (abs(step) - cell) * prod(across) * self.dtype.itemsize >= _LEAST_SKIPPED_BYTES:
                    return axis
        return None
