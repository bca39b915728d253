"""Chunks that still lie in their file, so that a fold task reads them where it needs them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Literal, Protocol, TypeVar, runtime_checkable

import numpy as np

from mgreduce._core.views import View, compact_shape, from_hull

Box = tuple[slice, ...]  # each with a start, a stop and no step


def box_shape(box: Box) -> tuple[int, ...]:
    return tuple([cut.stop - cut.start for cut in box])


class Readable(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype:
        """The dtype that `read` delivers."""

    def read(self, slices: Box) -> np.ndarray:
        """Opens the file and reads a box."""


_Source = TypeVar("_Source", bound=Readable)


def narrowed(source: _Source, box: Box) -> _Source:
    """What a task needs to read within `box`: one that lists pages or files drops the others."""
    return source.narrowed(box) if hasattr(source, "narrowed") else source


def read_into(source: Readable, box: Box, out: np.ndarray) -> None:
    """Without a copy, if the source has such a method. `out` may have any strides."""
    if hasattr(source, "read_into") and not isinstance(source, Streamable):
        source.read_into(box, out)
    else:
        out[...] = source.read(box)


@runtime_checkable
class Streamable(Protocol):
    """A source whose bytes need no decoding, so that any box can go straight into a buffer."""

    @property
    def stored_dtype(self) -> np.dtype: ...

    @property
    def order(self) -> Literal["C", "F"]: ...

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        """`out` is dense, with the stored dtype and order."""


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

    def within(self, box: Box) -> Box:
        """A box of this chunk, in the source's coordinates."""
        pairs = zip(self.box, box, strict=True)
        return tuple([slice(own.start + cut.start, own.start + cut.stop) for own, cut in pairs])

    def read(self) -> np.ndarray:
        return self.source.read(self.box)


@dataclass(frozen=True)
class _Viewed:
    source: Readable
    view: View
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    def _hull(self, box: Box) -> Box:
        starts, extents = [cut.start for cut in box], box_shape(box)
        return tuple([own.hull(starts, extents) for own in self.view])

    def read(self, slices: Box) -> np.ndarray:
        part = from_hull(self.source.read(self._hull(slices)), self.view, len(slices))
        return np.broadcast_to(part, box_shape(slices))

    def narrowed(self, box: Box) -> _Viewed:
        return replace(self, source=narrowed(self.source, self._hull(box)))


@dataclass(frozen=True)
class _Cropped(_Viewed):
    source: Any  # streamable too

    @property
    def stored_dtype(self) -> np.dtype:
        return self.source.stored_dtype

    @property
    def order(self) -> Literal["C", "F"]:
        return self.source.order

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        hull = self._hull(slices)
        self.source.read_into(hull, out.reshape(box_shape(hull), order=self.order))


def view_of(source: Readable, view: View, shape: tuple[int, ...]) -> Readable:
    """A source that reads no more than the view spans."""
    axes = [own.axis for own in view if own.axis is not None]
    dense = axes == sorted(axes) and all(own.step == 1 for own in view)
    crops = dense and compact_shape(view, shape) == shape and isinstance(source, Streamable)
    return (_Cropped if crops else _Viewed)(source, view, shape)
