"""Chunks that still lie in their file, so that a fold reads them where it needs them.

A *cell* is the smallest box that a file decodes at once, such as a Zarr chunk or a TIFF tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple, Self

import numpy as np

from mgreduce._core.stored import Box, Chunk, Decoder, Stored
from mgreduce._core.trees import Script
from mgreduce._core.views import Along, View, compact_shape, from_hull

# Skipping less than this saves less time than a further read takes.
_LEAST_SKIPPED_BYTES = 64 << 10
# A smaller cell stays in the cache, so decoding it elsewhere and copying it costs little.
_LARGE_CELL_BYTES = 512 << 10


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple([cut.stop - cut.start for cut in box])


def moved(box: Box, outer: Box) -> Box:
    """Turns a box that counts from the corner of `outer` into one that counts from the origin."""
    pairs = zip(outer, box, strict=True)
    return tuple([slice(at.start + cut.start, at.start + cut.stop) for at, cut in pairs])


def stacking_axes(cell: Sequence[int], itemsize: int, inner_first: Sequence[int]) -> list[int]:
    """The axes along which cells may join. Large cells must stay dense, to decode in place."""
    thick = [place for place, axis in enumerate(inner_first) if cell[axis] > 1]
    is_large = prod(cell) * itemsize >= _LARGE_CELL_BYTES
    return list(inner_first)[thick[-1] if thick and is_large else 0 :]


class Grid(NamedTuple):
    """The cells in which a source is decoded. Boxes that share none repeat no work."""

    steps: tuple[int, ...]
    corner: tuple[int, ...]  # of any one cell

    @classmethod
    def of(cls, steps: tuple[int, ...]) -> Grid:
        return cls(steps, (0,) * len(steps))


class Packed(NamedTuple):
    """A source of packed numbers as they are stored, and the script that unpacks them."""

    stored: Any
    script: Script


class Readable:
    """A source of values. A subclass defines `read`, `read_into` or both, which use the CPU."""

    # Each is a field in some subclasses, and a property in others.
    shape: Any
    dtype: Any  # that `read` delivers
    decoder: Any = "cpu"  # the device that the user chose for decoding

    @property
    def is_streamable(self) -> bool:
        """Whether its bytes need no decoding, so that reading a box reads nothing else."""
        return False

    @property
    def read_layout(self) -> tuple[np.dtype, Sequence[int]]:
        """The dtype that is quickest to read into, and the axes from the innermost outwards."""
        return self.dtype, range(len(self.shape))[::-1]

    def read(self, slices: Box) -> np.ndarray:
        """The values of a box, laid out in memory as they are quickest to read."""
        outer_first, shape = list(self.read_layout[1])[::-1], box_shape(slices)
        values = np.empty([shape[axis] for axis in outer_first], self.dtype)
        self.read_into(slices, values := values.transpose(np.argsort(outer_first).tolist()))
        return values

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        """Reads a box into `out`. That saves a copy if `out` is dense, as in `read_layout`."""
        out[...] = self.read(slices)

    def narrowed(self, box: Box) -> Self:
        """A source that only needs to read within `box`, and so may drop other pages or files."""
        return self

    def grid(self, box: Box) -> Grid | None:
        """The cells in which it decodes within `box`, or None if the box is best read at once."""
        return None

    def packed(self, box: Box) -> Packed | None:
        """The numbers that `box` is stored as, with the steps that unpack them, or None."""
        return None

    def chunks_in(self, box: Box) -> list[Stored] | None:
        """The stored chunks that make up `box`, or None if decoding them isn't all it takes."""
        return None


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
        return Unread(self.source, moved(box, self.box))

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
class Viewed(Readable):
    """A strided view of another source, which reads no more of that source than it needs."""

    source: Readable
    view: View
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def decoder(self) -> Decoder:
        return self.source.decoder

    @property
    def read_layout(self) -> tuple[np.dtype, Sequence[int]]:
        dtype, order = self.source.read_layout
        used = [axis for inner in order if (axis := self.view[inner].axis) is not None]
        return dtype, used + [axis for axis in range(len(self.shape)) if axis not in used]

    def narrowed(self, box: Box) -> Viewed:
        return replace(self, source=self.source.narrowed(self._hull(box)))

    def packed(self, box: Box) -> Packed | None:
        packed = self.source.packed(self._hull(box))
        return packed and packed._replace(stored=replace(self, source=packed.stored))

    def grid(self, box: Box) -> Grid | None:
        inner = self.source.grid(self._hull(box))
        if inner is None or compact_shape(self.view, self.shape) != self.shape:
            return None
        steps, corner = [max(n, 1) for n in self.shape], [0] * len(self.shape)
        for (axis, start, step, _), cell, at in zip(self.view, *inner, strict=True):
            if axis is not None and (abs(step) >= cell or cell % step == 0):
                steps[axis] = max(cell // abs(step), 1)
                corner[axis] = -((start - at) // step) if step > 0 else (start - at) // -step + 1
        return Grid(tuple(steps), tuple(corner))

    def chunks_in(self, box: Box) -> list[Stored] | None:
        if (parts := self.source.chunks_in(self._hull(box))) is None:
            return None
        shape = box_shape(box)
        seen = [self._as_seen(part, shape) for part in parts]
        return [part for part in seen if 0 not in box_shape(part.place)]

    def _as_seen(self, part: Stored, shape: tuple[int, ...]) -> Stored:
        """Turns a stored part of a box's hull into a part of the box, which has this shape."""
        place, strides, skipped = [slice(0, n) for n in shape], [0] * len(shape), 0
        inner = part.strides if isinstance(part, Chunk) else [0] * len(self.view)
        for (axis, _, step, _), cut, stride in zip(self.view, part.place, inner, strict=True):
            if axis is None or not step:
                continue
            first = max(-step * (shape[axis] - 1), 0)  # in the hull
            near, far = (cut.start, cut.stop) if step > 0 else (cut.stop - 1, cut.start - 1)
            place[axis] = slice(-((first - near) // step), -((first - far) // step))
            skipped += (first + place[axis].start * step - cut.start) * stride
            strides[axis] = step * stride
        if isinstance(part, Chunk):
            part = part._replace(start=part.start + skipped, strides=tuple(strides))
        return part._replace(place=tuple(place))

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
        self.source.read_into(hull, turned.reshape(box_shape(hull)))  # only lengths of 1 differ

    def _hull(self, box: Box) -> Box:
        starts, extents = [cut.start for cut in box], box_shape(box)
        return tuple([along.hull(starts, extents) for along in self.view])

    def _skipping_axis(self, box: Box) -> int | None:
        """An axis whose steps pass over enough whole cells to be worth a read for each, if any."""
        hull = self._hull(box)
        if (grid := self.source.grid(hull)) is None:
            return None
        extents, order = box_shape(hull), self.source.read_layout[1]
        for place, inner in reversed(list(enumerate(order))):
            (axis, _, step, _), cell = self.view[inner], grid.steps[inner]
            if axis is not None and box[axis].stop - box[axis].start > 1 and abs(step) > cell:
                across = [extents[a] for a in order[:place]]
                across += [grid.steps[a] for a in order[place + 1 :]]
                if (abs(step) - cell) * prod(across) * self.dtype.itemsize >= _LEAST_SKIPPED_BYTES:
                    return axis
        return None
