"""Where a page's segments (strips or tiles) lie, and their codecs. tifffile copies each twice."""

import math
import operator
from typing import Any

from mgreduce._backends.reading import dense_strides
from mgreduce._core.stored import Chunk, Codec, Encoding, File, Stored, Unwritten
from mgreduce._core.unread import Box
from mgreduce._files.chunking import Shape, first_byte, overlaps
from mgreduce._files.formats.tiff.segments import UNCOMPRESSED

# The compressions that turn bytes into bytes.
STREAMS = {5: "lzw", 32773: "packbits", 34925: "lzma"}
STREAMS |= {8: "zlib", 32946: "zlib", 34926: "zstd", 50000: "zstd"}
PREDICTORS = {2: "differences", 3: "float-differences"}
INTEGERS, FLOATS = (1, 2), (3,)
# For each predictor, the sample formats that we decode without tifffile.
FORMATS = {1: INTEGERS + FLOATS, 2: INTEGERS, 3: FLOATS}
ROWS = 2  # The axis of rows, among the five that tifffile gives a page.


def segments_in(
    file: File, page: Any, steps: Shape, axes: tuple[int | None, ...], box: Box, absent: float
) -> list[Stored] | None:
    """The segments, of shape `steps`, that make up a box. None if the page is unusual or damaged.

    `axes` says which of the page's five axes each of the box's is, as in `PageLayout`.
    """
    if (whole := _encoding_of(page, steps)) is None:
        return None
    grid = tuple([-(-length // step) for length, step in zip(page.shaped, steps, strict=True)])
    offsets, lengths = page.dataoffsets, page.databytecounts
    if min(len(offsets), len(lengths)) < math.prod(grid):
        return None
    numbering = _on_box_axes(axes, _strides(grid, 1), 0)
    strides = _on_box_axes(axes, _strides(steps, whole.dtype.itemsize), 0)
    # A plane's last strip stops at the last row. A tile is always whole.
    rows = steps[ROWS] if page.is_tiled else (page.imagelength - 1) % steps[ROWS] + 1
    nbytes = whole.nbytes // steps[ROWS] * rows
    last = whole._replace(nbytes=nbytes, padding=whole.nbytes - nbytes)
    parts: list[Stored] = []
    for cell, inside, place in overlaps(box, _on_box_axes(axes, steps, 1)):
        number = sum(map(operator.mul, cell, numbering))
        offset, length = offsets[number], lengths[number]
        # Slide scanners give a tile that they leave out an offset, but no size.
        if not offset or (page.is_tiled and not length):
            parts.append(Unwritten(absent, place))
            continue
        encoding = whole if (number + 1) % grid[ROWS] else last
        if not (1 if whole.codecs else encoding.nbytes) <= length <= file.size - offset:
            return None
        length, start = length if whole.codecs else encoding.nbytes, first_byte(inside, strides)
        parts.append(Chunk(file, offset, length, encoding, start, strides, place))
    return parts


def strips_as_one(
    file: File, page: Any, steps: Shape, axes: tuple[int | None, ...]
) -> Chunk | None:
    """A whole page as one chunk, or None unless it has compressed strips that lie close together.

    Most writers make strips of 8 KiB, which decode in less time than a chunk takes in Python.
    """
    offsets, lengths, strip = page.dataoffsets, page.databytecounts, _encoding_of(page, steps)
    if page.is_tiled or not (strip and strip.codecs and all(offsets) and all(lengths)):
        return None
    full, rows_left = divmod(page.imagelength, steps[ROWS])
    sizes = [strip.nbytes] * full + [strip.nbytes // steps[ROWS] * rows_left] * (rows_left > 0)
    sizes *= math.prod(page.shaped[:ROWS])
    first, end = min(offsets), max(map(operator.add, offsets, lengths))
    if end > file.size or end - first > 2 * sum(lengths):
        return None
    streams = tuple(zip([offset - first for offset in offsets], lengths, sizes, strict=True))
    codecs = strip.codecs[0]._replace(streams=streams), *strip.codecs[1:]
    encoding = Encoding(codecs, sum(sizes), strip.dtype)
    strides = _on_box_axes(axes, _strides(page.shaped, strip.dtype.itemsize), 0)
    place = (slice(None),) * len(axes)
    return Chunk(file, first, end - first, encoding, 0, strides, place)


def _on_box_axes(axes: tuple[int | None, ...], by_page_axis: Shape, default: int) -> Shape:
    return tuple([default if axis is None else by_page_axis[axis] for axis in axes])


def _strides(by_page_axis: Shape, itemsize: int) -> Shape:
    return dense_strides(by_page_axis, itemsize, range(len(by_page_axis))[::-1])


def _encoding_of(page: Any, steps: Shape) -> Encoding | None:
    dtype, (*_, columns, samples) = page.dtype, steps
    is_plain = (
        (page.compression in STREAMS or (page.compression, page.predictor) == (UNCOMPRESSED, 1))
        and page.sampleformat in FORMATS.get(page.predictor, ())
        and (page.bitspersample, page.fillorder) == (8 * dtype.itemsize, 1)
        and not page.is_subsampled
        and all(steps)
    )
    if not is_plain:
        return None
    codecs = [Codec(STREAMS[page.compression])] if page.compression in STREAMS else []
    if predictor := PREDICTORS.get(page.predictor):
        codecs.append(Codec(predictor, dtype.itemsize, columns * samples, samples))
    if predictor != "float-differences":  # That one has a byte order of its own.
        dtype = dtype.newbyteorder(page.parent.byteorder)
    return Encoding(tuple(codecs), math.prod(steps) * dtype.itemsize, dtype)
