"""A page's strips, decoded in place. tifffile copies each one twice, mostly with the GIL held."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.libraries import import_for

# LZW, Deflate, PackBits, LZMA and Zstandard: those that turn bytes into bytes.
STREAMS = (5, 8, 32946, 32773, 34925, 34926, 50000)
INTEGERS, FLOATS = (1, 2), (3,)
# By predictor, the sample formats that it is undone for here.
FORMATS = {1: INTEGERS + FLOATS, 2: INTEGERS}


def read_strips(page: Any, out: np.ndarray) -> bool:
    """Decodes a whole page into `out`. Returns False if the page is unusual or damaged."""
    is_plain = (
        page.compression in STREAMS
        and page.sampleformat in FORMATS.get(page.predictor, ())
        and (page.bitspersample, page.fillorder, page.imagedepth) == (8 * out.itemsize, 1, 1)
        and not (page.is_tiled or page.is_subsampled)
        and all((page.rowsperstrip, *page.dataoffsets, *page.databytecounts))
    )
    if not is_plain:
        return False
    codecs = import_for(Path(page.parent.filehandle.path), "tifffile").TIFF
    starts, step = range(0, page.imagelength, page.rowsperstrip), page.rowsperstrip
    planes = out.view(np.uint8).reshape(len(out), page.imagelength, -1)
    targets = [plane[row : row + step].ravel() for plane in planes for row in starts]
    with suppress(KeyError, RuntimeError, ValueError):
        decompress = codecs.DECOMPRESSORS[page.compression]
        for data, target in zip(_stored_strips(page), targets, strict=True):
            found = decompress(data, out=target)
            if len(found) != len(target):
                return False
            if isinstance(found, bytes):  # from the codecs that stand in for imagecodecs
                target[...] = np.frombuffer(found, np.uint8)
        if not out.dtype.newbyteorder(page.parent.byteorder).isnative:
            out.byteswap(inplace=True)
        if page.predictor != 1:
            codecs.UNPREDICTORS[page.predictor](out, axis=-2, out=out)
        return True
    return False


def _stored_strips(page: Any) -> list[memoryview]:
    """The page's strips, from one read. The list is empty if they lie far apart."""
    places = list(zip(page.dataoffsets, page.databytecounts, strict=True))
    first, end, file = min(page.dataoffsets), max(map(sum, places)), page.parent.filehandle
    if end > file.size or end - first > 2 * sum(page.databytecounts):
        return []
    file.seek(first)
    span = memoryview(file.read(end - first))
    return [span[at - first : at - first + length] for at, length in places]
