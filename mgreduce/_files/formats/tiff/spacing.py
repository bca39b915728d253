"""A TIFF's pixel size and frame interval, from OME's metadata, ImageJ's or its own tags."""

import math
import re
from typing import Any
from xml.etree import ElementTree

from mgreduce._files.spacing import Spacing, stated_spacing

# Each axis's attribute, and its unit unless another attribute gives one.
OME_STEPS = {
    "X": ("PhysicalSizeX", "µm"),
    "Y": ("PhysicalSizeY", "µm"),
    "Z": ("PhysicalSizeZ", "µm"),
    "T": ("TimeIncrement", "s"),
}
# By the code in ResolutionUnit: the unit, and how many of it make an inch.
UNITS = {2: ("inch", 1), 3: ("cm", 2.54), 4: ("mm", 25.4), 5: ("µm", 25_400)}
# Dots an inch that programs write when they know of no size.
DEFAULT_DPI = (1, 72, 96)

ByLetter = dict[str, Spacing | None]


def ome_spacings(tiff: Any, xml: str | None) -> dict[int, ByLetter]:
    """The spacings of each OME series, by the series' `id`."""
    series = [s for s in tiff.series if s.kind == "ome"]
    if not series or not xml:
        return {}
    images = [
        _from_ome_pixels(p.attrib) for p in ElementTree.fromstring(xml).iterfind(".//{*}Pixels")
    ]
    # tifffile leaves out an image whose pages are missing, and doesn't say which.
    if len(images) != len(series) and any(image != images[0] for image in images):
        return {}
    return dict(zip(map(id, series), images, strict=False))


def spacings_of(series: Any, from_ome: ByLetter) -> tuple[Spacing | None, ...]:
    by_letter = from_ome if any(from_ome.values()) else _from_tags(series.keyframe)
    return tuple(map(by_letter.get, series.axes))


def _from_ome_pixels(pixels: dict[str, str]) -> ByLetter:
    return {
        letter: stated_spacing(pixels.get(key), pixels.get(f"{key}Unit", unit))
        for letter, (key, unit) in OME_STEPS.items()
        if f"{key}Unit" in pixels or stated_spacing(pixels.get(key), None)
    }


def _from_tags(page: Any) -> ByLetter:
    imagej = page.parent.imagej_metadata or {}
    unit, per_inch = UNITS.get(page.tags.valueof("ResolutionUnit", 2), (None, 0))
    if "unit" in imagej:
        unit, per_inch = imagej["unit"], 0
    spacings = {
        "Z": stated_spacing(imagej.get("spacing"), _unescaped(imagej.get("zunit", unit))),
        "T": stated_spacing(imagej.get("finterval"), _unescaped(imagej.get("tunit", "s"))),
    }
    for letter, axis_unit in (("X", unit), ("Y", imagej.get("yunit", unit))):
        match page.tags.valueof(f"{letter}Resolution"):
            case (dots, length) if dots and length:
                dpi = dots / length * per_inch
                if not any(math.isclose(dpi, usual, rel_tol=0.002) for usual in DEFAULT_DPI):
                    spacings[letter] = stated_spacing(length / dots, _unescaped(axis_unit))
    return spacings


def _unescaped(unit: object) -> str:
    """Undoes the Java escapes in ImageJ's description, which is ASCII."""
    return re.sub(r"\\u([0-9A-Fa-f]{4})", lambda code: chr(int(code[1], 16)), str(unit or ""))
