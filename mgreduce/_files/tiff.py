"""TIFF, with ImageJ's and OME's axes. tifffile finds the series of pages."""

import math
import re
import struct
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files import cf
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.contiguous import ContiguousSource
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.stamp import Stamp
from mgreduce._files.tiff_pages import PageLayout, TiffPagesSource, open_tiff

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# tifffile's letters for "other" and "sequence of images".
UNNAMED_AXES = "QI"
# tifffile makes a list with an entry for each plane that OME metadata claims.
MAX_OME_PLANES = 10_000_000
# In other kinds, tifffile corrects or invents pages, so a page's offset does not lead back to it.
PLAIN_KINDS = ("generic", "imagej", "ome", "shaped", "uniform")


def is_tiff(head: bytes) -> bool:
    return head.startswith(SIGNATURES)


def read_tiff(path: Path, *, use_ome: bool = True) -> Contents:
    """Without `use_ome`, the file stands alone even if its metadata names others."""
    stamp = Stamp.of(path)
    with open_tiff(path, use_ome) as tiff:
        _check_page_chain(tiff)
        _check_ome_claim(path, tiff)
        all_series = tiff.series
        if not all_series:
            raise ValueError("it has no pages")
        kind = all_series[0].kind
        # Where the data contradicts the metadata, tifffile falls back on whatever pages it finds.
        if kind == "generic" and tiff.is_imagej and _imagej_planes(tiff) > len(tiff.pages):
            raise ValueError("it holds fewer images than its description claims")
        names = [UNNAMED] if len(all_series) == 1 else map(str, range(len(all_series)))
        variables = [_variable(stamp, name, s) for name, s in zip(names, all_series, strict=True)]
    return Contents(path, {"ome": "OME-TIFF", "imagej": "ImageJ TIFF"}.get(kind, "TIFF"), variables)


def _check_page_chain(tiff: Any) -> None:
    """At a broken link tifffile only logs, and delivers a shorter stack."""
    file, layout = tiff.filehandle, tiff.tiff
    offset, seen = tiff.pages.first.offset if tiff.pages else 0, set()
    while offset:
        if offset in seen:
            raise ValueError("its pages form a loop")
        seen.add(offset)
        try:
            file.seek(offset)
            (tag_count,) = struct.unpack(layout.tagnoformat, file.read(layout.tagnosize))
            file.seek(offset + layout.tagnosize + tag_count * layout.tagsize)
            (offset,) = struct.unpack(layout.offsetformat, file.read(layout.offsetsize))
        except struct.error:
            raise ValueError(f"page {len(seen)} lies beyond the end of the file") from None


def _check_ome_claim(path: Path, tiff: Any) -> None:
    images = re.findall(r"<(?:\w+:)?Pixels\s[^<>]*>", tiff.ome_metadata or "")
    planes = sum(
        math.prod(map(int, re.findall(r"""\bSize[ZCT]\s*=\s*["'](\d+)""", image)))
        for image in images
    )
    if planes > MAX_OME_PLANES:
        raise UnreadableFileError(
            f"{path} claims {planes:,} planes, and the limit is {MAX_OME_PLANES:,}"
        )


def _imagej_planes(tiff: Any) -> int:
    claims = tiff.imagej_metadata
    return max(claims.get("images", 1), claims.get("frames", 1) * claims.get("slices", 1))


def _variable(stamp: Stamp, name: str, series: Any) -> Variable:
    keyframe, shape = series.keyframe, tuple(map(int, series.shape))
    if keyframe.dtype is None or series.transform is not None:
        raise ValueError("its kind of pixel is not supported")
    axes = tuple(
        letter.lower()
        if letter.isascii() and letter.isalpha() and letter not in UNNAMED_AXES
        else None
        for letter in series.axes
    )
    auxiliary, meaning = keyframe.is_reduced, _meaning_of_values(keyframe)
    in_this_file = not series.is_multifile and Path(keyframe.parent.filehandle.path) == stamp.path
    if in_this_file and series.dataoffset is not None:
        dtype = keyframe.dtype.newbyteorder(keyframe.parent.byteorder)
        run = ContiguousSource(stamp.path, stamp.version, int(series.dataoffset), shape, dtype, "C")
        return Variable(name, cf.decoded(run, meaning), axes, auxiliary=auxiliary)
    source = _pages_source(stamp, series, shape)
    stored_chunks = source.layout.stored_chunks
    return Variable(name, cf.decoded(source, meaning), axes, stored_chunks, auxiliary=auxiliary)


def _meaning_of_values(keyframe: Any) -> dict[str, Any]:
    """GDAL's mark for missing pixels and ImageJ's straight-line calibration, in CF's terms."""
    meaning = {"_FillValue": keyframe.tags.valueof("GDAL_NODATA")}
    imagej = keyframe.parent.imagej_metadata or {}
    # ImageJ also saves signed pixels this way, as unsigned ones with an offset of -32768.
    if imagej.get("cf") == 0 and keyframe.dtype.kind == "u":
        meaning["add_offset"] = float(imagej.get("c0", 0))
        meaning["scale_factor"] = float(imagej.get("c1", 1))
    return meaning


def _pages_source(stamp: Stamp, series: Any, shape: tuple[int, ...]) -> TiffPagesSource:
    keyframe = series.keyframe
    pages = [page for page in series if page is not None]
    if len(pages) * keyframe.size != math.prod(shape):
        raise ValueError(
            f"shape {shape} takes {math.prod(shape) // keyframe.size:,} pages, "
            f"and {len(pages):,} were found"
        )
    for page in pages:
        _check_page(page)
    layout = PageLayout.of(shape, keyframe)
    if series.kind not in PLAIN_KINDS and not series.is_multifile:
        return TiffPagesSource((stamp,), shape, keyframe.dtype, layout, series.index)
    paths = [page.parent.filehandle.path for page in pages]
    numbers = {path: number for number, path in enumerate(dict.fromkeys(paths))}
    table = [(numbers[path], page.offset) for path, page in zip(paths, pages, strict=True)]
    stamps = tuple(Stamp.of(Path(path)) for path in numbers)
    return TiffPagesSource(stamps, shape, keyframe.dtype, layout, np.array(table, np.int64))


def _check_page(page: Any) -> None:
    keyframe, offsets, counts = page.keyframe, page.dataoffsets, page.databytecounts
    if min(len(offsets), len(counts)) < math.prod(keyframe.chunked):
        raise ValueError("a page has too few strips or tiles for its size")
    ends = map(sum, zip(offsets, counts, strict=False))
    end = offsets[0] + keyframe.nbytes if keyframe.is_contiguous else max(ends)
    if end > page.parent.filehandle.size:
        raise ValueError("a page's data lies beyond the end of the file")
