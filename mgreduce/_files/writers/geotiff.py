"""The tags of a TIFF result that lies on a GeoTIFF's map."""

from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from mgreduce._files.formats.tiff.geotiff import map_tags
from mgreduce._files.libraries import import_for
from mgreduce._files.writers.layout import OutputLayout

GDAL_METADATA, GDAL_NODATA = 42112, 42113
# TIFF counts a pixel's samples in 16 bits.
MAX_BANDS = 2**16 - 1


def map_axes(layout: OutputLayout) -> list[int]:
    """The result's axes that are the rows and the columns of a GeoTIFF, or none unless both are."""
    if layout.affine is None or layout.affine.geotiff_tags is None:
        return []
    placed = [number for number, step in enumerate(layout.affine.steps) if any(step)]
    on_map = [at for at, axis in enumerate(layout.axes) if axis.number in placed]
    return on_map if len(on_map) == 2 else []


def write_map_tags(
    path: Path, layout: OutputLayout, shape: tuple[int, ...]
) -> tuple[int, np.dtype]:
    """Writes a GeoTIFF of `shape` with no pixels yet, and returns their offset and dtype.

    The map's axes come last. The last axis before them that is longer than 1 becomes the bands,
    since GDAL shows only a file's first page.
    """
    assert layout.affine
    axes = [layout.axes[at] for at in map_axes(layout)]
    affine = layout.affine.picked(
        [axis.number or 0 for axis in axes],
        [axis.indices.start + axis.middle for axis in axes],
        [axis.indices.step for axis in axes],
    )
    tags = map_tags(affine)
    dtype = np.result_type(*(variable.dtype for variable in layout.variables))
    dtype = np.promote_types(dtype, {"f": np.float32, "b": np.uint8}.get(dtype.kind, dtype))
    if dtype.kind == "f":
        tags.append((GDAL_NODATA, "s", 0, "nan"))
    if len(layout.variables) > 1:
        tags.append((GDAL_METADATA, "s", 0, _band_names(layout)))
    planes = [length for length in shape[:-2] if length > 1]
    offset, _ = import_for(path.name, "tifffile").imwrite(
        path,
        shape=(*planes, *shape[-2:]),
        dtype=dtype,
        photometric="minisblack",
        planarconfig="separate" if planes and planes[-1] <= MAX_BANDS else None,
        metadata=None,
        extratags=tags,
        returnoffset=True,
    )
    return offset, dtype


def _band_names(layout: OutputLayout) -> bytes:
    root = ElementTree.Element("GDALMetadata")
    for band, variable in enumerate(layout.variables):
        attributes = {"name": "DESCRIPTION", "sample": str(band), "role": "description"}
        ElementTree.SubElement(root, "Item", attributes).text = variable.name
    return ElementTree.tostring(root)
