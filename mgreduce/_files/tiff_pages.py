"""A TIFF series read page by page: compressed, tiled, with gaps, or over several files."""

import hashlib
import itertools
import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from mgreduce._core.unread import box_shape
from mgreduce._files.chunking import join_for_decoding, overlaps
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp

_reading = ContextVar("reading_tiff", default=False)


def _is_not_from_our_read(record: logging.LogRecord) -> bool:
    return not _reading.get()


@contextmanager
def open_tiff(path: Path, use_ome: bool = True) -> Iterator[Any]:
    tifffile = import_for(path, "tifffile")
    # Damage that matters raises one error here. tifffile would log lines of its own beside it.
    logging.getLogger("tifffile").addFilter(_is_not_from_our_read)
    token = _reading.set(True)
    try:
        with tifffile.TiffFile(path, **({} if use_ome else {"is_ome": False})) as tiff:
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

    def window(self, slices: tuple[slice, ...]) -> tuple[slice, ...]:
        """The part of each page that a box of the series takes, along the five axes."""
        given = dict(zip(self.page_axes, slices[self.leading_axes :], strict=True))
        return tuple(given.get(axis, slice(0, 1)) for axis in range(len(self.page_shape)))


@dataclass(frozen=True, eq=False)
class TiffPagesSource:
    files: tuple[Stamp, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    layout: PageLayout
    # A row for each page: its file's number and its offset, so that no read walks the pages
    # before its own. Or else the number of the series in which tifffile finds them again.
    pages: np.ndarray | int

    def __dask_tokenize__(self) -> object:
        pages = hashlib.sha256(np.asarray(self.pages).tobytes()).hexdigest()
        return repr((self.files, self.shape, self.dtype, pages))

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        stored, leading = self.layout.stored_chunks, self.layout.leading_axes
        if math.prod(self.layout.page_shape) * self.dtype.itemsize <= max_bytes:
            stored = (*stored[:leading], *self.shape[leading:])
        return join_for_decoding(self.shape, stored, self.dtype.itemsize, max_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        box = np.empty(box_shape(slices), self.dtype)
        if not box.size:
            return box
        numbers = [0]
        for length, part in zip(self.shape, slices[: self.layout.leading_axes], strict=False):
            numbers = [n * length + i for n in numbers for i in range(part.start, part.stop)]
        window = self.layout.window(slices)
        parts = zip(numbers, box.reshape(-1, *box_shape(window)), strict=True)
        for file_number, group in itertools.groupby(parts, lambda part: self._file_of(part[0])):
            stamp = self.files[file_number]
            with stamp.reading("TIFF"), open_tiff(stamp.path) as tiff:
                for number, out in group:
                    self._read_window(self._page(tiff, number), window, out)
        return box

    def _file_of(self, number: int) -> int:
        return 0 if isinstance(self.pages, int) else int(self.pages[number, 0])

    def _page(self, tiff: Any, number: int) -> Any:
        if isinstance(self.pages, int):
            return tiff.series[self.pages][number]
        tiff.filehandle.seek(int(self.pages[number, 1]))
        # A whole page, not a frame that borrows the first's tags: compression may differ.
        return import_for(Path(tiff.filehandle.path), "tifffile").TiffPage(tiff, number)

    def _read_window(self, page: Any, window: tuple[slice, ...], out: np.ndarray) -> None:
        keyframe = page.keyframe
        if keyframe.shaped != self.layout.page_shape or keyframe.dtype != self.dtype:
            raise ValueError("its pages differ in shape or dtype")
        if out.shape == self.layout.page_shape:
            page.asarray(out=out, maxworkers=1)
        elif PageLayout.of(self.shape, keyframe) == self.layout and not keyframe.is_contiguous:
            self._read_segments(page, window, out)
        else:
            out[...] = page.asarray(squeeze=False, maxworkers=1)[window]

    def _read_segments(self, page: Any, window: tuple[slice, ...], out: np.ndarray) -> None:
        """Decode only the strips or tiles that the window touches."""
        keyframe, file, steps = page.keyframe, page.parent.filehandle, self.layout.segment_shape
        grid = [-(-length // step) for length, step in zip(keyframe.shaped, steps, strict=True)]
        for cell, inside, outside in overlaps(window, steps):
            index = int(np.ravel_multi_index(cell, grid))
            if not (page.dataoffsets[index] and page.databytecounts[index]):  # A sparse file.
                out[outside] = keyframe.nodata
                continue
            file.seek(page.dataoffsets[index])
            segment, _, _ = keyframe.decode(
                file.read(page.databytecounts[index]),
                index,
                jpegtables=page.jpegtables,
                jpegheader=keyframe.jpegheader,
            )
            out[outside] = segment[np.newaxis][inside]
