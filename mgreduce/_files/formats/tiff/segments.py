"""A page's strips or tiles, decoded one by one. Any that ends early is an error.

tifffile and libjpeg pad such a segment, and at most log that they did.
"""

import copy
import math
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from mgreduce._core.unread import Box
from mgreduce._files.chunking import overlaps
from mgreduce._files.libraries import import_for

UNCOMPRESSED, LERC = 1, 34887
FAXES, JPEGS, JPEG_XRS = (2, 3, 4), (7, 33007, 34892), (22610, 34934)
# JPEG XR starts with a TIFF directory, in which these tags give the offset and size of its pixels.
JPEG_XR_START, JPEG_XR_EXTENT = b"II\xbc", (0xBCC0, 0xBCC1)
JPEG_END = b"\xff\xd9"
GROUP_4, GROUP_4_END = 4, "000000000001" * 2
ENDS_EARLY = "a strip or tile ends early"

SegmentDecoder = Callable[[bytes, int], np.ndarray]


def require_whole_page(page: Any) -> None:
    """Raises if an uncompressed page is too short. Some programs write a size of 0 for unknown."""
    if 0 < sum(page.databytecounts) < page.nbytes:
        raise ValueError(ENDS_EARLY)


def read_segments(
    page: Any, steps: tuple[int, ...], window: Box, absent: float, out: np.ndarray
) -> None:
    """Decode the segments, of shape `steps`, that the window touches. Fill those left out."""
    file = page.parent.filehandle
    codecs = import_for(file.path, "tifffile").TIFF
    if page.compression in (*codecs.IMAGE_COMPRESSIONS, *FAXES, LERC):
        decode = _image_decoder(page)
    else:
        decode = _stream_decoder(page, steps, codecs.DECOMPRESSORS[page.compression])
    grid = [-(-length // step) for length, step in zip(page.shaped, steps, strict=True)]
    for cell, inside, outside in overlaps(window, steps):
        index = int(np.ravel_multi_index(cell, grid))
        offset, size = page.dataoffsets[index], page.databytecounts[index]
        # Slide scanners give a tile that they leave out an offset, but no size.
        if not offset or (page.is_tiled and not size):
            out[outside] = absent
            continue
        file.seek(offset)
        if not size or len(data := file.read(size)) < size:
            raise ValueError(ENDS_EARLY)
        out[outside] = decode(data, index)[np.newaxis][inside]


def _imagecodecs(page: Any) -> Any:
    return import_for(page.parent.filehandle.path, "imagecodecs")


def _stream_decoder(page: Any, steps: tuple[int, ...], decompress: Any) -> SegmentDecoder:
    """Decompresses here, where the length shows, and leaves the unpacking to tifffile."""
    plain = copy.copy(page)
    plain.compression, plain.fillorder = UNCOMPRESSED, 1
    vars(plain).pop("hash", None)  # tifffile caches it, and finds a page's decoder by it.
    _, depth, rows, columns, samples = steps
    bits = page.bitspersample
    row_bytes = -(-columns * (sum(bits) if isinstance(bits, tuple) else bits * samples) // 8)
    most_bytes = math.prod(steps) * page.dtype.itemsize

    def decode(data: bytes, index: int) -> np.ndarray:
        if page.fillorder == 2:
            data = _imagecodecs(page).bitorder_decode(data)
        data = decompress(data, out=most_bytes)
        segment, (_, _, first_row, _, _), _ = plain.decode(data, index)
        # The last segment may stop at the image's last row. Any other length is a cut.
        whole, in_image = depth * rows * row_bytes, (page.imagelength - first_row) * row_bytes
        if page.is_tiled:
            is_short = len(data) < whole and (depth > 1 or len(data) != in_image)
        else:
            is_short = len(data) < min(whole, in_image)
        if is_short:
            raise ValueError(ENDS_EARLY)
        return segment

    return decode


def _image_decoder(page: Any) -> SegmentDecoder:
    def decode(data: bytes, index: int) -> np.ndarray:
        if _is_cut(page, data):
            raise ValueError(ENDS_EARLY)
        shared = {"jpegtables": page.jpegtables, "jpegheader": page.jpegheader}
        segment = page.decode(data, index, **shared)[0]
        if page.compression in FAXES and _is_cut_fax(page, data, index, segment):
            raise ValueError(ENDS_EARLY)
        if page.compression == LERC and page.dtype.kind == "f":
            # LERC stores NaN as a mask, or as one for each band, which tifffile drops.
            values, valid = _imagecodecs(page).lerc_decode(data, masks=True)
            if valid is not None:
                values[~valid] = np.nan
                segment = np.moveaxis(values, 0, -1) if valid.ndim == 3 else values
                segment = np.atleast_3d(segment)[np.newaxis]
        return segment

    return decode


def _is_cut_fax(page: Any, data: bytes, index: int, segment: np.ndarray) -> bool:
    """Whether a fax stream ends early, which shows if appending bits changes its pixels.

    Only Group 4 has a mark at its end, which spares that test.
    """
    order: Any = "little" if page.fillorder == 2 else "big"
    last_bits = "".join(map(str, np.unpackbits(np.frombuffer(data[-8:], "u1"), bitorder=order)))
    if page.compression == GROUP_4 and GROUP_4_END in last_bits:
        return False
    continued = (page.decode(data + sequel, index)[0] for sequel in _fax_sequels(order))
    return any(not np.array_equal(decoded, segment) for decoded in continued)


@cache
def _fax_sequels(bit_order: Any) -> list[bytes]:
    """Bytes to append to a fax stream, so that a truncated one decodes to more set pixels.

    A cut may lie anywhere in the 11 zeros and the 1 that end a row, or inside the code of a run,
    where one of the repeated bytes nearly always fits.
    """
    set_row = "00110101" + "1" * 40
    sequels = [
        *("0" * zeros + "1" + set_row for zeros in range(12)),
        set_row,
        *(f"{byte:08b}" * 8 for byte in (0xFF, 0x1F, 0x77, 0x5F, 0xAA)),
    ]
    return [np.packbits([*map(int, bits)], bitorder=bit_order).tobytes() for bits in sequels]


def _is_cut(page: Any, data: bytes) -> bool:
    """Whether a JPEG or JPEG XR stream ends early. Their decoders would make up the rest."""
    if page.compression in JPEGS:
        # With a shared header, as in NDPI, the segments are pieces of one stream.
        return not page.jpegheader and JPEG_END not in data
    if page.compression in JPEG_XRS and data.startswith(JPEG_XR_START):
        (start,) = struct.unpack_from("<I", data, 4)
        (count,) = struct.unpack_from("<H", data, start)
        tags = dict(struct.iter_unpack("<H6xI", data[start + 2 : start + 2 + 12 * count]))
        return len(data) < sum(tags.get(tag, 0) for tag in JPEG_XR_EXTENT)
    return False
