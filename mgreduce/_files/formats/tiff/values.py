"""What a TIFF's numbers stand for, by GDAL's tags and side files and ImageJ's calibration."""

import math
import os
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple, Self
from xml.etree import ElementTree

import numpy as np

from mgreduce._core.unread import Box, Readable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.decoding import raw_advice
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.source import StoredArray

GDAL_TAGS = ("GDAL_NODATA", "GDAL_METADATA")
MAP_TAGS = ("GeoKeyDirectoryTag", "ModelTiepointTag", "ModelTransformationTag")
# The values of ExtraSamples for an alpha that is premultiplied, and for one that is not.
ALPHAS = (1, 2)


class Calibration(NamedTuple):
    nodata: tuple[float, ...]
    # Each band has a scale and an offset.
    scales: tuple[float, ...]
    offsets: tuple[float, ...]

    @property
    def is_scaled(self) -> bool:
        return (set(self.scales), set(self.offsets)) != ({1}, {0})


UNCHANGED = Calibration((), (1,), (0,))


@dataclass(frozen=True, kw_only=True)
class BandsSource(DecodedSource):
    """An image with a scale and an offset for each band, and NaN where its mask or alpha is 0."""

    calibration: Calibration
    band_axis: int | None
    # It has the image's shape, with or without the bands.
    mask: StoredArray | None
    # Set if the last stored band is an alpha, which is left out and masks the others. It is the
    # error to raise if that band holds more than a mask does.
    alpha_error: str | None
    # DecodedSource's versions of these would skip the mask, the alpha and the bands' scales.
    is_streamable, read_into = Readable.is_streamable, Readable.read_into
    packed, chunks_in = Readable.packed, Readable.chunks_in

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.stored.shape)
        if self.alpha_error and self.band_axis is not None:
            shape[self.band_axis] -= 1
        return tuple(shape)

    def narrowed(self, box: Box) -> Self:
        mask = self.mask and self.mask.narrowed(self._in_mask(self.mask, box))
        return replace(self, stored=self.stored.narrowed(box), mask=mask)

    def read(self, slices: Box) -> np.ndarray:
        axis = self.band_axis
        if self.alpha_error and axis is not None:
            values = self._read_where_opaque(slices, axis)
        else:
            values = super().read(slices)
        if self.mask:
            valid = self.mask.read(self._in_mask(self.mask, slices))
            if axis is not None and valid.ndim < values.ndim:
                valid = np.expand_dims(valid, axis)
            np.copyto(values, np.nan, where=valid == 0)
        if self.calibration.is_scaled:
            bands = slice(None) if axis is None else slices[axis]
            bands_last = np.moveaxis(values, axis, -1) if axis else values
            bands_last *= self.calibration.scales[bands]
            bands_last += self.calibration.offsets[bands]
        return values

    def _read_where_opaque(self, box: Box, axis: int) -> np.ndarray:
        all_bands = list(box)
        all_bands[axis] = slice(0, self.stored.shape[axis])
        stored = np.moveaxis(self.stored.read(tuple(all_bands)), axis, 0)
        colours, alpha = stored[:-1], stored[-1]
        opaque = 1 if alpha.dtype.kind == "f" else np.iinfo(alpha.dtype).max
        if not ((alpha == 0) | (alpha == 255) | (alpha == opaque)).all():
            raise UnreadableFileError(str(self.alpha_error))
        values = self._decode(colours, self.dtype)
        np.copyto(values, np.nan, where=alpha == 0)
        return np.moveaxis(values[box[axis]], 0, axis)

    def _in_mask(self, mask: StoredArray, box: Box) -> Box:
        if self.band_axis is None or mask.shape == self.stored.shape:
            return box
        return box[: self.band_axis] + box[self.band_axis :][1:]


def sample_axis(page: Any) -> int | None:
    """The axis of bands, if any. It is negative, so that it holds for a stack of pages too."""
    return page.axes.index("S") - len(page.axes) if "S" in page.axes else None


def calibrated(
    path: Path, stored: StoredArray, page: Any, calibration: Calibration, mask: StoredArray | None
) -> StoredArray:
    missing = tuple(value for value in calibration.nodata if not math.isnan(value))
    # Outside maps an alpha is often a fourth channel that the writer mislabelled.
    has_alpha = _is_from_gdal(page) and any(kind in ALPHAS for kind in page.extrasamples[-1:])
    if calibration.is_scaled:
        dtype = np.result_type(np.float64, stored.dtype)
    elif missing or mask or has_alpha:
        dtype = stored.dtype if stored.dtype.kind == "f" else np.result_type("f4", stored.dtype)
    else:
        return stored
    if not (calibration.is_scaled or mask or has_alpha):
        return DecodedSource(stored, dtype, missing=missing)
    # GDAL calls the last of four bands of bytes an alpha unless told not to, even infrared.
    error = (
        f"{path} has an alpha band that is partly transparent, or is a band of data. To make it "
        f"a mask, give its number to gdal_translate -mask. {raw_advice()}"
    )
    return BandsSource(
        stored,
        dtype,
        missing=missing,
        calibration=calibration,
        band_axis=sample_axis(page),
        mask=mask,
        alpha_error=error if has_alpha else None,
    )


def calibration_of(series: Any) -> Calibration:
    """The nodata values, scales and offsets of one of tifffile's series.

    If they can't be applied, it raises ValueError with the end of a sentence about the image.
    """
    first = series.keyframe
    calibration = _gdal_calibration(first)
    # A generic series holds all its pages' tags. Others would have to read them.
    worth_a_look = series.kind == "generic" or _is_from_gdal(first)
    if worth_a_look and not (series.is_multifile or series.is_truncated):
        pages = [page.aspage() for page in series if page is not None and page.offset]
        # A stack that metadata describes may have these tags on its first page only.
        if series.kind not in ("generic", "uniform"):
            pages = list(filter(_is_from_gdal, pages))
        # They are compared as text, since NaN is unequal to itself.
        if any(repr(_gdal_calibration(page)) != repr(calibration) for page in pages):
            raise ValueError("has pages that differ in nodata, scale or offset: give each a file")
    imagej = first.parent.imagej_metadata or {}
    if "cf" not in imagej or first.dtype.kind != "u":
        return calibration
    if imagej["cf"] != 0 or imagej.get("zeroclip"):
        curve = f"curve {imagej['cf']}" if imagej["cf"] else "that clips at zero"
        raise ValueError(
            f"has an ImageJ calibration {curve}, which is not read: convert it to 32 bits in ImageJ"
        )
    # ImageJ also saves signed pixels this way, as unsigned ones with an offset of -32768.
    scale, offset = float(imagej.get("c1", 1)), float(imagej.get("c0", 0))
    bands = first.samplesperpixel
    return Calibration(calibration.nodata, (scale,) * bands, (offset,) * bands)


def side_file(image: Path, *templates: str) -> Path | None:
    """The first file beside the image whose name fits a template, such as "{stem}.tfw".

    For a link it looks beside the link, as GDAL does, and then beside its target.
    """
    places = (image, image.resolve()) if image.is_symlink() else (image,)
    paths = (p.parent / t.format(name=p.name, stem=p.stem) for p in places for t in templates)
    # Path's own test raises an error if the longer name is too long.
    return next(filter(os.path.isfile, paths), None)


def require_same_calibration(aux_xml: Path, calibration: Calibration, dtype: np.dtype) -> None:
    """Raises as `calibration_of` does if GDAL's .aux.xml changes any value, which few do."""
    content = aux_xml.read_bytes()
    if not re.search(rb"<(NoDataValue|Scale|Offset)\b|NODATA_VALUES", content):
        return
    try:
        bands = ElementTree.fromstring(content).findall("PAMRasterBand")
        agrees = all(_band_agrees(band, calibration, dtype) for band in bands)
    except (ElementTree.ParseError, ArithmeticError, IndexError, ValueError):
        agrees = False
    if not agrees or b"NODATA_VALUES" in content:
        raise ValueError(
            f"has another nodata, scale or offset in {aux_xml.name}, which is not read: "
            "copy the image with gdal_translate, or remove that file if it is out of date"
        )


def _band_agrees(band: ElementTree.Element, calibration: Calibration, dtype: np.dtype) -> bool:
    number = int(band.get("band", 1)) - 1
    scale, offset = calibration.scales[number], calibration.offsets[number]
    for tag, applied in (("Scale", scale), ("Offset", offset)):
        if not math.isclose(float(band.findtext(tag, applied)), applied, rel_tol=1e-12):
            return False
    text = band.findtext("NoDataValue")
    nodata = _as_stored(Decimal(text), dtype) if text else ()
    return all(math.isnan(value) or value in calibration.nodata for value in nodata)


def _is_from_gdal(page: Any) -> bool:
    return any(tag in page.tags for tag in (*GDAL_TAGS, *MAP_TAGS))


def _gdal_calibration(page: Any) -> Calibration:
    text, xml = (page.tags.valueof(tag) for tag in GDAL_TAGS)
    try:
        nodata = _as_stored(Decimal(str(text).replace(",", ".")), page.dtype) if text else ()
    except ArithmeticError:
        raise ValueError(f"has GDAL nodata {text!r}, which is no number") from None
    try:
        items = list(ElementTree.fromstring(xml)) if xml else []
        stated = {
            (item.get("role"), item.get("sample")): float(item.text or "")
            for item in items
            if item.get("role") in ("scale", "offset")
        }
    except (ElementTree.ParseError, ValueError):
        raise ValueError("has damaged GDAL metadata, so its scale is unknown") from None
    if any(item.get("name") == "NODATA_VALUES" for item in items):
        raise ValueError(
            "has GDAL's NODATA_VALUES, a missing colour, which is not read: "
            "turn it into a mask with gdal_translate -mask mask"
        )
    bands = list(map(str, range(page.samplesperpixel)))
    scales = tuple(stated.get(("scale", band), 1.0) for band in bands)
    return Calibration(nodata, scales, tuple(stated.get(("offset", band), 0.0) for band in bands))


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
