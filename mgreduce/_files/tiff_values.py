"""What a TIFF's numbers stand for: GDAL's nodata, scales and masks, and ImageJ's calibration."""

import math
import os
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np

from mgreduce._core.unread import Box, narrowed
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.source import StoredArray

GDAL_TAGS = ("GDAL_NODATA", "GDAL_METADATA")


class Meaning(NamedTuple):
    nodata: tuple[float, ...]
    # One for each band.
    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @property
    def is_scaled(self) -> bool:
        return (set(self.scales), set(self.offsets)) != ({1}, {0})


@dataclass(frozen=True, kw_only=True)
class BandsSource(DecodedSource):
    """With a scale and an offset for each band, and NaN where `mask` is 0."""

    meaning: Meaning
    band_axis: int | None
    # It has the image's shape, with or without the bands.
    mask: StoredArray | None
    read_into = packed = None  # type: ignore[assignment]  # They would leave those out.

    def __dask_tokenize__(self) -> object:
        mask = self.mask and self.mask.__dask_tokenize__()
        return super().__dask_tokenize__(), repr(self.meaning), mask

    def narrowed(self, box: Box) -> Self:
        mask = self.mask and narrowed(self.mask, self._in_mask(self.mask, box))
        return replace(self, stored=narrowed(self.stored, box), mask=mask)

    def read(self, slices: Box) -> np.ndarray:
        values, axis = super().read(slices), self.band_axis
        if self.mask:
            valid = self.mask.read(self._in_mask(self.mask, slices))
            if axis is not None and valid.ndim < values.ndim:
                valid = np.expand_dims(valid, axis)
            np.copyto(values, np.nan, where=valid == 0)
        if self.meaning.is_scaled:
            bands = slice(None) if axis is None else slices[axis]
            bands_last = np.moveaxis(values, axis, -1) if axis else values
            bands_last *= self.meaning.scales[bands]
            bands_last += self.meaning.offsets[bands]
        return values

    def _in_mask(self, mask: StoredArray, box: Box) -> Box:
        if self.band_axis is None or mask.shape == self.shape:
            return box
        return box[: self.band_axis] + box[self.band_axis :][1:]


def sample_axis(page: Any) -> int | None:
    """Counted from the end, where a series has its pages' axes."""
    return page.axes.index("S") - len(page.axes) if "S" in page.axes else None


def with_meaning(
    stored: StoredArray, page: Any, meaning: Meaning, mask: StoredArray | None
) -> StoredArray:
    missing = tuple(value for value in meaning.nodata if not math.isnan(value))
    if meaning.is_scaled:
        dtype = np.result_type(np.float64, stored.dtype)
    elif missing or mask:
        dtype = stored.dtype if stored.dtype.kind == "f" else np.result_type("f4", stored.dtype)
    else:
        return stored
    axis = sample_axis(page)
    return BandsSource(stored, dtype, missing=missing, meaning=meaning, band_axis=axis, mask=mask)


def meaning_of(series: Any, caveats: list[str]) -> Meaning:
    """What cannot be applied is added to `caveats`."""
    first = series.keyframe
    meaning = _gdal_meaning(first, caveats)
    # A generic series holds all its pages' tags. Others would have to read them.
    worth_a_look = series.kind == "generic" or _is_from_gdal(first)
    if worth_a_look and not (series.is_multifile or series.is_truncated):
        pages = (page.aspage() for page in series if page is not None and page.offset)
        tagged = filter(_is_from_gdal, pages)
        # As text, since NaN is unequal to itself.
        if any(repr(_gdal_meaning(page, caveats)) != repr(meaning) for page in tagged):
            caveats.append("has pages that differ in nodata, scale or offset: all take the first's")
    imagej = first.parent.imagej_metadata or {}
    if "cf" not in imagej or first.dtype.kind != "u":
        return meaning
    if imagej["cf"] != 0:
        caveats.append(f"has ImageJ calibration curve {imagej['cf']}, which is not applied")
        return meaning
    if imagej.get("zeroclip"):
        caveats.append("has an ImageJ calibration that clips at zero, and the clip is not applied")
    # ImageJ also saves signed pixels this way, as unsigned ones with an offset of -32768.
    scale, offset, bands = (
        float(imagej.get("c1", 1)),
        float(imagej.get("c0", 0)),
        first.samplesperpixel,
    )
    return Meaning(meaning.nodata, (scale,) * bands, (offset,) * bands)


def sidecar_caveats(path: Path) -> list[str]:
    """GDAL looks beside a file too. Most .aux.xml files hold only statistics."""
    caveats, mask, extra = [], Path(f"{path}.msk"), Path(f"{path}.aux.xml")
    # Path's own test raises an error if the longer name is too long.
    beside = set(filter(os.path.isfile, (mask, extra)))
    if mask in beside:
        caveats.append("has a mask in a .msk file beside it, which is not applied")
    if extra in beside and re.search(rb"<(NoDataValue|Scale|Offset)\b", extra.read_bytes()):
        caveats.append("has nodata, a scale or an offset in a .aux.xml file, which is not applied")
    return caveats


def _is_from_gdal(page: Any) -> bool:
    return page.is_geotiff or any(tag in page.tags for tag in GDAL_TAGS)


def _gdal_meaning(page: Any, caveats: list[str]) -> Meaning:
    nodata: tuple[float, ...] = ()
    found: dict[tuple[str, str | None], float] = {}
    text, xml = (page.tags.valueof(tag) for tag in GDAL_TAGS)
    try:
        nodata = _as_stored(Decimal(str(text).replace(",", ".")), page.dtype) if text else ()
    except ArithmeticError:
        caveats.append(f"has GDAL nodata {text!r}, which is no number, and is not applied")
    try:
        for item in ElementTree.fromstring(xml) if xml else ():
            if (role := item.get("role")) in ("scale", "offset"):
                found[role, item.get("sample")] = float(item.text or "")
            elif item.get("name") == "NODATA_VALUES":
                caveats.append("has GDAL's NODATA_VALUES, a missing colour, which is not applied")
    except (ElementTree.ParseError, ValueError):
        found = {}
        caveats.append("has damaged GDAL metadata, so no scale or offset is applied")
    bands = list(map(str, range(page.samplesperpixel)))
    scales = tuple(found.get(("scale", band), 1) for band in bands)
    return Meaning(nodata, scales, tuple(found.get(("offset", band), 0) for band in bands))


def _as_stored(nodata: Decimal, dtype: np.dtype) -> tuple[float, ...]:
    """The stored values that `nodata` stands for, if any."""
    if dtype.kind in "biu":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return (int(nodata),) if nodata == nodata.to_integral() and low <= nodata <= high else ()
    value, greatest = float(nodata), np.finfo(dtype).max
    fits = not float(greatest) < abs(value) < math.inf
    rounded = (float(greatest.dtype.type(value)),) if fits else ()
    # Many programs print the extreme float with too few digits, as in -3.40282e+38.
    extreme = math.copysign(greatest, value)
    near = math.isclose(value, extreme, rel_tol=1e-5)
    return tuple({extreme, *rounded}) if near else rounded
