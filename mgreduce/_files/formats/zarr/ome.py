"""The resolutions of an OME-Zarr image: their axes, their pixel sizes and where they lie."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mgreduce._files.affine import stated_affine
from mgreduce._files.formats.cf import text
from mgreduce._files.spacing import stated_spacing

# OME-Zarr before version 0.3 names no axes, and always has these.
OLD_OME_AXES = "tczyx"


def ome_levels(
    group: tuple[str, ...], ome: Mapping[str, Any]
) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Each resolution that a group's OME attributes list: its path, and its `Variable`'s fields."""
    is_label = "image-label" in ome or "labels" in group
    for number, pyramid in enumerate(ome.get("multiscales", [])):
        # GeoZarr uses the same key for something else.
        if not isinstance(pyramid, dict):
            continue
        stated = pyramid.get("axes", OLD_OME_AXES)
        axes = [axis if isinstance(axis, dict) else {"name": axis} for axis in stated]
        names = tuple(text(axis.get("name")) for axis in axes)
        for level, dataset in enumerate(pyramid.get("datasets", [])):
            path = (*group, *dataset["path"].split("/"))
            labels = {"axes": names, "auxiliary": is_label or number > 0 or level > 0}
            yield path, labels | _geometry(axes, dataset, pyramid)


def _geometry(axes: list[dict[str, Any]], *owners: Any) -> dict[str, Any]:
    """The spacings and affine from a level's transformations, and then from its image's.

    Malformed transformations give neither.
    """
    scale, origin = np.ones(len(axes)), np.zeros(len(axes))
    try:
        steps = [step for owner in owners for step in owner.get("coordinateTransformations", [])]
        for step in steps:
            if step["type"] == "scale":
                factors = np.array(step["scale"], float).reshape(len(axes))
                scale, origin = scale * factors, origin * factors
            elif step["type"] == "translation":
                origin = origin + np.array(step["translation"], float).reshape(len(axes))
    except (KeyError, TypeError, ValueError):
        return {}
    if not steps:
        return {}
    units = [text(axis.get("unit")) for axis in axes]
    spacings = tuple(map(stated_spacing, scale, units))
    space = [n for n, axis in enumerate(axes) if _is_in_space(axis)]
    # The format demands a scale, so programs that know of none write 1 with no unit.
    if not any(spacings[n] or origin[n] for n in space):
        return {"spacings": spacings}
    names = [str(text(axes[n].get("name"))).lower() for n in space]
    affine = stated_affine(
        names, [units[n] for n in space], origin[space], np.diag(scale)[:, space]
    )
    return {"spacings": spacings, "affine": affine}


def _is_in_space(axis: dict[str, Any]) -> bool:
    return axis["type"] == "space" if "type" in axis else axis.get("name") in ("x", "y", "z")
