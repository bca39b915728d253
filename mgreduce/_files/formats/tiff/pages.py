"""A TIFF series read page by page: compressed, tiled, with gaps, or over several files."""

import itertools
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from mgreduce._core.stored import Stored, stacked_at
from mgreduce._core.unread import Box, Grid, box_shape
from mgreduce._files.chunking import join_for_decoding
from mgreduce._files.codecs import read_chunks
from mgreduce._files.formats.tiff.index import segments_in, strips_as_one
from mgreduce._files.formats.tiff.segments import read_segments, require_whole_page
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

_reading = ContextVar("reading_tiff", default=False)


def _is_not_from_our_read(record: logging.LogRecord) -> bool:
    return not _reading.get()


@contextmanager
def open_tiff(path: Path, **options: Any) -> Iterator[Any]:
    tifffile = import_for(path, "tifffile")
    # Damage that matters raises one error here. tifffile would log lines of its own beside it.
    logging.getLogger("tifffile").addFilter(_is_not_from_our_read)
    token = _reading.set(True)
    try:
        with tifffile.TiffFile(path, **options) as tiff:
            yield tiff
    except Exception as error:
        if "imagecodecs" in str(error):
            import_for(path, "imagecodecs")
        raise
    finally:
        _reading.reset(token)


class PageLayout(NamedTuple):
    """How a series' axes divide between counting pages and lying within one.

    tifffile gives every page five axes: planes, depth, rows, columns and samples.
    """

    leading_axes: int
    page_shape: tuple[int, ...]
    segment_shape: tuple[int, ...]
    # For each of the series' other axes, which of the five it is. None if it has length 1.
    page_axes: tuple[int | None, ...]

    @classmethod
    def of(cls, shape: tuple[int, ...], keyframe: Any) -> Self:
        page_shape = tuple(map(int, keyframe.shaped))
        long_axes = [axis for axis, length in enumerate(page_shape) if length > 1]
        page_axes: list[int | None] = []
        leading = len(shape)
        while long_axes and leading:
            leading -= 1
            if shape[leading] == 1:
                page_axes.insert(0, None)
            elif shape[leading] == page_shape[long_axes[-1]]:
                page_axes.insert(0, long_axes.pop())
            else:
                raise ValueError(f"shape {shape} is not a stack of pages of {keyframe.shape}")
        if keyframe.is_tiled:
            segment = (keyframe.tiledepth, keyframe.tilelength, keyframe.tilewidth)
        else:
            segment = (1, min(keyframe.rowsperstrip, keyframe.imagelength), keyframe.imagewidth)
        return cls(leading, page_shape, (1, *map(int, segment), page_shape[4]), tuple(page_axes))

    @property
    def stored_chunks(self) -> tuple[int, ...]:
        within = (1 if axis is None else self.segment_shape[axis] for axis in self.page_axes)
        return (*(1,) * self.leading_axes, *within)

    def window(self, slices: Box) -> tuple[slice, ...]:
        """The part of each page that a box of the series takes, along the five axes."""
        given = dict(zip(self.page_axes, slices[self.leading_axes :], strict=True))
        return tuple(given.get(axis, slice(0, 1)) for axis in range(len(self.page_shape)))


class Page(NamedTuple):
    """Where a page lies, so that no read walks the pages before its own."""

    file: Stamp
    tags_offset: int
    # The offsets and sizes of its strips, where the tags have wrong ones or are another page's.
    segments: tuple[tuple[int, ...], tuple[int, ...]] | None = None


@dataclass(frozen=True, eq=False)
class TiffPagesSource(StoredArray):
    shape: tuple[int, ...]
    dtype: np.dtype
    layout: PageLayout
    pages: dict[int, Page]
    # What a strip or tile stands for when a sparse file leaves it out.
    absent: float

    def narrowed(self, box: Box) -> Self:
        return replace(
            self, pages={number: self.pages[number] for number in self._page_numbers(box)}
        )

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored = self.layout.stored_chunks
        if math.prod(self.layout.page_shape) * self.dtype.itemsize <= max_bytes:
            stored = self._whole_page
        return join_for_decoding(self, stored, max_bytes)

    @property
    def _whole_page(self) -> tuple[int, ...]:
        leading = self.layout.leading_axes
        return (*(1,) * leading, *self.shape[leading:])

    def grid(self, box: Box) -> Grid:
        """Whole pages, since each read parses a page's tags anew."""
        return Grid.of(self._whole_page)

    def chunks_in(self, box: Box) -> list[Stored] | None:
        pages = self._map_pages(box, lambda _, stamp, page: self._segments_in(stamp, page, box))
        chunks: list[Stored] = []
        places = np.ndindex(box_shape(box[: self.layout.leading_axes]))
        for place, parts in zip(places, pages, strict=True):
            if parts is None:
                return None
            chunks += reduce(stacked_at, reversed(place), parts)
        return chunks

    def read_into(self, slices: Box, out: np.ndarray) -> None:
        if not out.size:
            return
        if not out.flags.c_contiguous or out.dtype != self.dtype:
            out[...] = self.read(slices)
            return
        outs = out.reshape(-1, *out.shape[self.layout.leading_axes :])
        self._map_pages(
            slices, lambda n, stamp, page: self._read_page(stamp, page, slices, outs[n, ...])
        )

    def _map_pages(self, box: Box, function: Callable[[int, Stamp, Any], Any]) -> list[Any]:
        """Calls `function` with each page's number in the box, its file, and tifffile's page."""
        results, places = [], enumerate(self.pages[number] for number in self._page_numbers(box))
        for stamp, group in itertools.groupby(places, lambda pair: pair[1].file):
            # tifffile would go through all the pages of an LSM or ScanImage file on opening it.
            with (
                stamp.reading("TIFF"),
                open_tiff(stamp.path, is_lsm=False, is_scanimage=False) as tiff,
            ):
                for number, place in group:
                    page = _load(tiff, place)
                    if page.shaped != self.layout.page_shape or page.dtype != self.dtype:
                        raise ValueError("its pages differ in shape or dtype")
                    results.append(function(number, stamp, page))
        return results

    def _page_numbers(self, box: Box) -> list[int]:
        numbers = [0]
        for length, part in zip(self.shape, box[: self.layout.leading_axes], strict=False):
            numbers = [n * length + i for n in numbers for i in range(part.start, part.stop)]
        return numbers

    def _segments_in(self, stamp: Stamp, page: Any, box: Box) -> list[Stored] | None:
        leading, _, steps, axes = PageLayout.of(self.shape, page)
        return segments_in(stamp.file, page, steps, axes, box[leading:], self.absent)

    def _read_page(self, stamp: Stamp, page: Any, box: Box, out: np.ndarray) -> None:
        _, _, steps, axes = PageLayout.of(self.shape, page)
        if not page.is_contiguous:
            # After any failure, tifffile reads the page below, and gives its values or the error.
            with suppress(Exception):
                whole = out.size == page.size and strips_as_one(stamp.file, page, steps, axes)
                if parts := [whole] if whole else self._segments_in(stamp, page, box):
                    return read_chunks(parts, out)
        window = self.layout.window(box)
        out = out.reshape(box_shape(window))
        if not any(page.dataoffsets):
            out[...] = self.absent
        elif page.is_contiguous:
            require_whole_page(page)
            if out.shape == page.shaped:
                page.asarray(out=out, maxworkers=1)
            else:
                out[...] = page.asarray(squeeze=False, maxworkers=1)[window]
        else:
            read_segments(page, steps, window, self.absent, out)


def _load(tiff: Any, place: Page) -> Any:
    """Parses a page's own tags. tifffile's frames borrow the first page's compression."""
    if tiff.is_ndpi:  # tifffile has corrected the dtype of the pages that it holds.
        return next(page for page in tiff.pages if page.offset == place.tags_offset)
    tiff.filehandle.seek(place.tags_offset)
    page = import_for(place.file.path, "tifffile").TiffPage(tiff, 0)
    if place.segments:
        page.dataoffsets, page.databytecounts = place.segments
    return page
