"""A GeoTIFF's place on the map: read from its tags, and turned into the tags of a result."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.affine import Affine, stated_affine

PIXEL_SCALE, TIE_POINTS, TRANSFORMATION = 33550, 33922, 34264
KEYS, DOUBLES, TEXTS = 34735, 34736, 34737
# Keys, and values of them, from the GeoTIFF standard.
MODEL_TYPE, GEOGRAPHIC = 1024, 2
RASTER_TYPE, PIXEL_IS_POINT = 1025, 2
LINEAR_UNITS, METRE = 3076, 9001
USER_DEFINED = 32767
PROJECTED_CODE = "projected EPSG code"
# The keys that define a system. Others cite it, or vary between programs that mean the same one.
DEFINING_KEYS = {
    MODEL_TYPE: "model type",
    2048: "geographic EPSG code",
    3072: PROJECTED_CODE,
    **{key: f"GeoKey {key}" for key in (2050, 2051, 2056, 2057, 2058, 2059, *range(3074, 3097))},
}


def map_affine(series: Any, world_file: Path | None) -> Affine | None:
    """Where the pixels of one of tifffile's series lie, or None if nothing says."""
    stated = series.keyframe.tags
    codes = (PIXEL_SCALE, TIE_POINTS, TRANSFORMATION, KEYS, DOUBLES, TEXTS)
    tags = {code: stated.valueof(code) for code in codes if code in stated}
    keys = dict(_keys(tags))
    system: dict[str, float | str] = {
        name: keys[key]
        for key, name in DEFINING_KEYS.items()
        if keys.get(key, USER_DEFINED) != USER_DEFINED
    }
    ties = np.ravel(tags.pop(TIE_POINTS, ()))
    scale, matrix = np.ravel(tags.pop(PIXEL_SCALE, ())), np.ravel(tags.pop(TRANSFORMATION, ()))
    if scale.size >= 2 and scale[:2].all() and ties.size >= 6:
        steps = np.diag([scale[0], -scale[1]])
        corner = ties[3:5] - ties[:2] @ steps
    elif matrix.size == 16:
        steps, corner = matrix.reshape(4, 4)[:2, :2].T, matrix[[3, 7]]
    elif ties.size and ties.size % 6 == 0:
        # Control points warp the image, so its own pixels are the only even grid.
        steps, corner = np.eye(2), np.zeros(2)
        tags[TIE_POINTS] = tuple(ties.tolist())
        system |= {f"control point value {n}": value for n, value in enumerate(tags[TIE_POINTS])}
    elif world_file and len(words := world_file.read_bytes().replace(b",", b".").split()) >= 6:
        # It gives a step along a row, a step down a column, and the centre of the first pixel.
        steps, centre = np.split(np.array(words[:6], float).reshape(3, 2), [2])
        corner = centre[0] - _to_centre(keys) * steps.sum(axis=0)
    else:
        return None
    by_letter = {"X": steps[0], "Y": steps[1]}
    affine = stated_affine(
        "xy",
        _units(keys) if TIE_POINTS not in tags else (None, None),
        corner + _to_centre(keys) * steps.sum(axis=0),
        [by_letter.get(letter, (0, 0)) for letter in series.axes],
    )
    return affine and replace(affine, system=system, geotiff_tags=tags)


def is_on_map(affine: Affine) -> bool:
    """Whether its x and y are coordinates on a map, and not the pixels of a warped image."""
    return affine.geotiff_tags is not None and TIE_POINTS not in affine.geotiff_tags


def map_tags(affine: Affine) -> list[tuple[int, str, int, Any]]:
    """tifffile's `extratags` for an image of rows and columns that lies on this grid."""
    tags = dict(affine.geotiff_tags or {})
    steps = np.array(affine.steps[::-1])
    x, y = corner = affine.origin - _to_centre(dict(_keys(tags))) * steps.sum(axis=0)
    (x_step, y_skew), (x_skew, y_step) = steps
    if TIE_POINTS in tags:
        ties = np.reshape(tags[TIE_POINTS], (-1, 6))
        ties[:, :2] = (ties[:, :2] - corner) @ np.linalg.inv(steps)
        tags[TIE_POINTS] = ties.ravel().tolist()
    elif x_skew == y_skew == 0 and y_step < 0 < x_step:
        tags |= {PIXEL_SCALE: (x_step, -y_step, 0), TIE_POINTS: (0, 0, 0, x, y, 0)}
    else:
        tags[TRANSFORMATION] = (x_step, x_skew, 0, x, y_skew, y_step, 0, y, *[0] * 7, 1)
    return [
        (code, "s", 0, value.encode() if isinstance(value, str) else value)
        if code == TEXTS
        else (code, "H" if code == KEYS else "d", np.size(value), np.ravel(value).tolist())
        for code, value in tags.items()
    ]


def _keys(tags: Mapping[int, Any]) -> Iterator[tuple[int, float]]:
    """The keys that hold one number. After a header, each has four entries in the directory."""
    directory, doubles = np.ravel(tags.get(KEYS, ())).tolist(), np.ravel(tags.get(DOUBLES, ()))
    for start in range(4, len(directory) - 3, 4):
        key, holder, _, value = directory[start : start + 4]
        if holder == 0:
            yield key, value
        elif holder == DOUBLES and value < doubles.size:
            yield key, float(doubles[value])


def _to_centre(keys: Mapping[int, float]) -> float:
    """The distance in pixels from the point that the tags place to the first pixel's centre."""
    return 0 if keys.get(RASTER_TYPE) == PIXEL_IS_POINT else 0.5


def _units(keys: Mapping[int, float]) -> tuple[str | None, str | None]:
    if keys.get(MODEL_TYPE) == GEOGRAPHIC:
        return "degrees_east", "degrees_north"
    return ("m", "m") if keys.get(LINEAR_UNITS) == METRE else (None, None)
