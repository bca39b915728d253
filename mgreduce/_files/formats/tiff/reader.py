"""TIFF, with ImageJ's and OME's axes. tifffile finds the series of pages."""

import functools
import inspect
import math
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np

from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import UnreadableFileError, blamed_on
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.formats.gzipped import read_head
from mgreduce._files.formats.tiff.geotiff import map_affine
from mgreduce._files.formats.tiff.pages import Page, PageLayout, TiffPagesSource, open_tiff
from mgreduce._files.formats.tiff.segments import require_whole_page
from mgreduce._files.formats.tiff.spacing import ByLetter, ome_spacings, spacings_of
from mgreduce._files.formats.tiff.values import (
    UNCHANGED,
    calibrated,
    calibration_of,
    require_same_calibration,
    sample_axis,
    side_file,
)
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# tifffile's letters for "other" and "sequence of images".
UNNAMED_AXES = "QI"
# tifffile makes a list with an entry for each plane that OME metadata claims.
MAX_OME_PLANES = 10_000_000
FORMATS = {"ome": "OME-TIFF", "imagej": "ImageJ TIFF"}


def is_tiff(head: bytes) -> bool:
    return head.startswith(SIGNATURES)


def read_tiff(path: Path, named: Path, opened: Path | None = None, **options: Any) -> Contents:
    """The images of `path`, by the metadata of `opened`, which may be another file of a set.

    `named` is the caller's name for the file, which may be a link. `options` go to tifffile.
    """
    opened, read_again = opened or path, functools.partial(read_tiff, path, named)
    stamp_of = functools.cache(Stamp.of)
    stamp_of(path)  # Before its tags are read, so that any later change shows.
    with open_tiff(opened, **options) as tiff:
        page_count = _count_pages(tiff)
        if tiff.is_scanimage and len(tiff.pages) < page_count:
            # tifffile counts an old ScanImage file's pages from its size, and misses the last.
            return read_again(opened, **options, is_scanimage=False)
        _check_ome_claim(path, tiff)
        all_series = tiff.series
        if opened != path or "omexml" in options:
            all_series = [
                s for s in all_series if s.kind == "ome" and path in map(_file_of, filter(None, s))
            ]
        if not all_series:
            raise ValueError("no image was found in it")
        kind = all_series[0].kind
        # Where the data contradicts the metadata, tifffile falls back on whatever pages it finds.
        if kind == "generic" and tiff.is_imagej and _imagej_planes(tiff) > len(tiff.pages):
            raise ValueError("it holds fewer images than its description claims")
        if "is_ome" in options and any(s.is_multifile for s in all_series):
            raise UnreadableFileError(
                f"{path} reads as its whole set of files: open it, and not its folder"
            )
        if opened == path and not options.get("omexml") and _lacks_ome_planes(all_series):
            why = "some planes or files that its OME metadata lists are missing: restore them"
            return _in_doubt(read_again(is_ome=False), f"is incomplete, since {why}")
        from_ome = ome_spacings(tiff, options.get("omexml") or tiff.ome_metadata)
        variables = _variables(named, all_series, stamp_of, from_ome)
        contents = Contents(path, FORMATS.get(kind, "TIFF"), variables)
        if tiff.is_ome and kind in ("generic", "imagej"):
            try:
                return _read_ome_set(path, named, contents, tiff.ome_metadata)
            except (OSError, ValueError, ElementTree.ParseError) as error:
                return _in_doubt(contents, f"cannot be read by its OME metadata: {error}")
        if left := _count_pages_left_out(tiff, page_count):
            why = "save it again, with metadata that lists them all"
            return _in_doubt(contents, f"has {left:,} page(s) that its metadata leaves out: {why}")
    return contents


def _in_doubt(contents: Contents, doubt: str) -> Contents:
    return replace(contents, variables=[replace(v, doubt=doubt) for v in contents.variables])


def _lacks_ome_planes(all_series: list[Any]) -> bool:
    """Whether tifffile has put None in place of a plane that it didn't find."""
    scattered = (s for s in all_series if s.kind == "ome" and (s.is_multifile or not s.dataoffset))
    return any(page is None for series in scattered for page in series)


def _count_pages_left_out(tiff: Any, page_count: int) -> int:
    """The number of pages that are in no series, apart from thumbnails."""
    levels = [level for series in tiff.series for level in series.levels]
    if page_count <= sum(map(len, levels)):
        return 0
    listed = {page.offset for level in levels for page in level if page is not None}
    return sum(page.offset not in listed and not page.aspage().is_reduced for page in tiff.pages)


def _read_ome_set(path: Path, named: Path, alone: Contents, xml: str) -> Contents:
    """Reads a file whose OME metadata lies in another file of its set, as XML or in a TIFF."""
    stub = ElementTree.fromstring(xml).find("{*}BinaryOnly")
    if stub is None:
        raise ValueError("that does not match the pages")
    holder = path.parent / stub.get("MetadataFile", "")
    if not holder.is_file() or holder.samefile(path):
        raise ValueError(f"that is in {holder}, which was not found")
    with blamed_on(holder, "an OME set"):
        if is_tiff(read_head(holder)[0]):
            whole = read_tiff(path, named, holder)
        else:
            whole = read_tiff(path, named, omexml=holder.read_text("utf-8-sig"))
    taken = {variable.name for variable in whole.variables}
    others = [replace(v, auxiliary=True) for v in alone.variables if v.name not in taken]
    return replace(whole, variables=[*whole.variables, *others])


def _file_of(page: Any) -> Path:
    return Path(page.parent.filehandle.path)


def _count_pages(tiff: Any) -> int:
    """Counts pages, and raises at a broken link, where tifffile would give a shorter stack."""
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
    return len(seen)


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


def _variables(
    path: Path,
    all_series: list[Any],
    stamp_of: Callable[[Path], Stamp],
    from_ome: dict[int, ByLetter],
) -> list[Variable]:
    names = [UNNAMED] if len(all_series) == 1 else map(str, range(len(all_series)))
    by_name = dict(zip(names, all_series, strict=True))
    if (stack := _appended_frames(all_series)) is not None:
        by_name = {UNNAMED: stack} | by_name
    images = [s for s in by_name.values() if not (s.keyframe.is_mask or s.keyframe.is_reduced)]
    masks, mask_doubt = {}, None
    for mask, where in _masks(path, all_series, stamp_of):
        owners = [s for s in images if mask.shape in (s.shape, _without_samples(s))]
        if len(owners) == 1 and id(owners[0]) not in masks:
            masks[id(owners[0])] = mask
        else:
            mask_doubt = f"has a mask in {where} that fits no single image, or is a second one"
    aux_xml, variables = side_file(path, "{name}.aux.xml"), []
    world_file = side_file(path, "{stem}.tfw", "{stem}.TFW", "{name}w", "{stem}.wld")
    for name, series in by_name.items():
        keyframe = series.keyframe
        if keyframe.dtype is None or series.transform is not None:
            raise ValueError("its kind of pixel is not supported")
        calibration, doubt = UNCHANGED, None if keyframe.is_mask else mask_doubt
        try:
            calibration = calibration_of(series)
            if aux_xml and not keyframe.is_mask:
                require_same_calibration(aux_xml, calibration, keyframe.dtype)
        except ValueError as error:
            doubt = str(error)
        stored, chunks = _stored(series, stamp_of, next(iter(calibration.nodata), 0))
        axes = tuple(
            letter.lower()
            if letter.isascii() and letter.isalpha() and letter not in UNNAMED_AXES
            else None
            for letter in series.axes
        )
        auxiliary = (
            keyframe.is_reduced or keyframe.is_mask or (stack is not None and name != UNNAMED)
        )
        variable = Variable(
            name,
            calibrated(path, stored, keyframe, calibration, masks.get(id(series))),
            axes,
            chunks,
            spacings=spacings_of(series, from_ome.get(id(series), {})),
            affine=map_affine(series, world_file),
            auxiliary=auxiliary,
            doubt=doubt,
        )
        variables.append(variable)
    return variables


def _masks(
    path: Path, all_series: list[Any], stamp_of: Callable[[Path], Stamp]
) -> Iterator[tuple[StoredArray, str]]:
    """The masks in the file and in GDAL's .msk file, each with the name of its file."""
    for series in all_series:
        if series.keyframe.is_mask and not series.keyframe.is_reduced:
            yield _stored(series, stamp_of, 0)[0], path.name
    if beside := side_file(path, "{name}.msk", "{name}.MSK"):
        stamp_of(beside)
        with blamed_on(beside, "a GDAL mask"), open_tiff(beside) as tiff:
            mask = _stored(tiff.series[0], stamp_of, 0)[0]
        yield mask, beside.name


def _appended_frames(all_series: list[Any]) -> Any:
    """One series for frames that were written one by one, which tifffile keeps apart, or None."""
    first = all_series[0]
    kinds = {(s.kind, s.name, s.shape, s.axes, s.dtype, s.keyframe.subfiletype) for s in all_series}
    if first.kind != "shaped" or len(all_series) == 1 or len(kinds) > 1:
        return None
    if any(s.is_truncated or not s.size or s.keyframe.is_subifd for s in all_series):
        return None
    pages, shape = [page for s in all_series for page in s], (len(all_series), *first.shape)
    make = import_for(_file_of(first.keyframe), "tifffile").TiffPageSeries
    # Older versions of tifffile drop axes of length 1 unless told not to. Newer ones never do.
    options = {"squeeze": False} if "squeeze" in inspect.signature(make).parameters else {}
    return make(pages, shape, first.dtype, f"I{first.axes}", kind="generic", **options)


def _without_samples(series: Any) -> tuple[int, ...]:
    axis = sample_axis(series.keyframe)
    return series.shape if axis is None else tuple(np.delete(series.shape, axis))


def _stored(
    series: Any, stamp_of: Callable[[Path], Stamp], absent: float
) -> tuple[StoredArray, tuple[int, ...] | None]:
    """The numbers as the files hold them, and the shape of their strips or tiles."""
    keyframe, shape = series.keyframe, tuple(map(int, series.shape))
    # An offset of 0 stands for a strip that a sparse file leaves out.
    if not series.is_multifile and series.dataoffset:
        require_whole_page(keyframe)
        dtype, offset = keyframe.dtype.newbyteorder(keyframe.parent.byteorder), series.dataoffset
        return ContiguousSource(stamp_of(_file_of(keyframe)), int(offset), shape, dtype, "C"), None
    pages = [page for page in series if page is not None and (page.offset or any(page.dataoffsets))]
    if len(pages) * keyframe.size != math.prod(shape):
        raise ValueError(
            f"shape {shape} takes {math.prod(shape) // keyframe.size:,} pages, "
            f"and {len(pages):,} were found"
        )
    places = {}
    for number, page in enumerate(pages):
        _check_page(page)
        stamp, segments = stamp_of(_file_of(page)), (page.dataoffsets, page.databytecounts)
        # tifffile corrects the strips of LSM files, and finds pages with no tags from an index.
        if series.kind == "lsm" or not page.offset:
            places[number] = Page(stamp, page.keyframe.offset, segments)
        else:
            places[number] = Page(stamp, page.offset)
    layout = PageLayout.of(shape, keyframe)
    return TiffPagesSource(shape, keyframe.dtype, layout, places, absent), layout.stored_chunks


def _check_page(page: Any) -> None:
    keyframe, offsets, counts = page.keyframe, page.dataoffsets, page.databytecounts
    if min(len(offsets), len(counts)) < math.prod(keyframe.chunked):
        raise ValueError("a page has too few strips or tiles for its size")
    ends = map(sum, zip(offsets, counts, strict=False))
    end = offsets[0] + keyframe.nbytes if keyframe.is_contiguous else max(ends)
    if any(offsets) and end > page.parent.filehandle.size:
        raise ValueError("a page's data lies beyond the end of the file")
