"""Reads boxes of one array that lies in several files."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from mgreduce._core.stored import Decoder, Stored, stacked_at
from mgreduce._core.unread import Box, Grid, Packed, box_shape, moved
from mgreduce._files.chunking import READ_BYTES
from mgreduce._files.source import StoredArray

# Opening a file takes up to a millisecond, so a chunk of more files would leave other workers idle.
MAX_FILES_A_CHUNK = 256


@dataclass(frozen=True)
class JoinedSource(StoredArray):
    parts: tuple[StoredArray, ...]
    # Along the axis: where each part starts, and where the last one ends.
    edges: tuple[int, ...]
    axis: int
    # Whether the axis is a new first one, which the parts lack.
    stacked: bool
    shape: tuple[int, ...]
    dtype: np.dtype

    @classmethod
    def of(cls, parts: Sequence[StoredArray], axis: int | None) -> Self:
        """Joins the parts along the axis, or stacks them if it is None."""
        shapes = [(1, *part.shape) if axis is None else part.shape for part in parts]
        along = axis or 0
        edges = tuple(accumulate((shape[along] for shape in shapes), initial=0))
        shape = _with_item(shapes[0], along, edges[-1])
        dtype = np.result_type(*{part.dtype for part in parts})
        return cls(tuple(parts), edges, along, axis is None, shape, dtype)

    def decoded_by(self, decoder: Decoder) -> Self:
        parts = tuple(part.decoded_by(decoder) for part in self.parts)
        return replace(self, parts=parts, decoder=decoder)

    def undecoded(self) -> Self:
        parts = [part.undecoded() for part in self.parts]
        return self.of(parts, None if self.stacked else self.axis)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[Any, ...]:
        """A chunk shape, with a tuple of lengths on the joined axis.

        Each chunk there is a piece of one file, or several whole files.
        """
        if 0 in self.shape or not self.dtype.itemsize:
            return self.shape
        largest = max(self.parts, key=lambda part: math.prod(part.shape))
        chunk = largest.natural_chunk_shape(
            max_bytes * largest.dtype.itemsize // self.dtype.itemsize
        )
        within = (1, *chunk) if self.stacked else chunk
        step = within[self.axis]
        record_bytes = math.prod(within) // step * self.dtype.itemsize
        room = min(max_bytes, READ_BYTES[self.decoder]) // record_bytes
        lengths: list[int] = []
        files = 0  # The number of whole files in the last chunk.
        for start, stop in pairwise(self.edges):
            length = stop - start
            if 0 < files < MAX_FILES_A_CHUNK and lengths[-1] + length <= room:
                lengths[-1] += length
                files += 1
            elif length:
                lengths += [min(step, length - at) for at in range(0, length, step)]
                files = int(length <= step)
        return _with_item(within, self.axis, tuple(lengths))

    @property
    def read_layout(self) -> tuple[np.dtype, Sequence[int]]:
        order = self.parts[0].read_layout[1]
        return self.dtype, [*(axis + 1 for axis in order), 0] if self.stacked else order

    def narrowed(self, box: Box) -> Self:
        if not (overlaps := list(self._overlaps(box))):
            return replace(self, parts=self.parts[:1], edges=self.edges[:2])
        parts = tuple(self.parts[number].narrowed(inside) for number, inside, _ in overlaps)
        edges = (
            *(self.edges[number] for number, _, _ in overlaps),
            self.edges[overlaps[-1][0] + 1],
        )
        return replace(self, parts=parts, edges=edges)

    def grid(self, box: Box) -> Grid | None:
        """The files' common grid of stored chunks, if any. A file without chunks counts as one."""
        grids = set()
        for number, inside, _ in self._overlaps(box):
            part = self.parts[number]
            steps, corner = part.grid(inside) or Grid.of(part.shape)
            if self.stacked:
                steps, corner = (1, *steps), (0, *corner)
            start = (self.edges[number] + corner[self.axis]) % steps[self.axis]
            grids.add(Grid(steps, _with_item(corner, self.axis, start)))
        return grids.pop() if len(grids) == 1 else None

    def packed(self, box: Box) -> Packed | None:
        narrowed, packings = self.narrowed(box), []
        for number, inside, _ in narrowed._overlaps(box):
            part = narrowed.parts[number]
            if part.dtype != self.dtype or not (packed := part.packed(inside)):
                return None
            packings.append(packed)
        if len({packed.script for packed in packings}) != 1:
            return None
        parts = tuple(packed.stored for packed in packings)
        return Packed(replace(narrowed, parts=parts, dtype=parts[0].dtype), packings[0].script)

    def chunks_in(self, box: Box) -> list[Stored] | None:
        listed: list[Stored] = []
        for number, inside, outside in self._overlaps(box):
            part = self.parts[number]
            if part.dtype != self.dtype or (chunks := part.chunks_in(inside)) is None:
                return None
            if self.stacked:
                listed += stacked_at(chunks, outside[0])
            else:
                within = _with_item((slice(0, None),) * len(box), self.axis, outside[self.axis])
                listed += [chunk._replace(place=moved(chunk.place, within)) for chunk in chunks]
        return listed

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        for number, inside, outside in self._overlaps(slices):
            part, target = self.parts[number], out[outside]
            if part.dtype == out.dtype:
                part.read_into(inside, target)
            else:
                target[...] = part.read(inside)

    def _overlaps(self, box: Box) -> Iterator[tuple[int, Box, tuple[Any, ...]]]:
        """Each part with values in the box: its number, and their place in it and in the box."""
        if 0 in box_shape(box):
            return
        cut, before = box[self.axis], (slice(None),) * self.axis
        first = bisect_right(self.edges, cut.start) - 1
        for number in range(first, bisect_left(self.edges, cut.stop)):
            edge = self.edges[number]
            start, stop = max(edge, cut.start), min(self.edges[number + 1], cut.stop)
            if self.stacked:
                yield number, box[1:], (start - cut.start, ...)
            elif start < stop:
                inside = _with_item(box, self.axis, slice(start - edge, stop - edge))
                yield number, inside, (*before, slice(start - cut.start, stop - cut.start))


def _with_item(items: tuple[Any, ...], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])
