"""Zarr 2 and 3, with the conventions of xarray and OME-Zarr, and the walk of a local folder."""

import base64
import json
import os
import re
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from mgreduce._core.dtypes import native
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import blamed_on, printable, setting_aside
from mgreduce._files.formats import cf
from mgreduce._files.formats.zarr.ome import ome_levels
from mgreduce._files.formats.zarr.source import ZarrSource, open_array
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
PICKLE_CODECS = ("pickle", "numcodecs.pickle")
# An array may have millions of chunk files, and one program names them all alike.
MAX_NAMES_CHECKED = 1000


def is_zarr(folder: Path) -> bool:
    return any((folder / name).is_file() for name in METADATA_FILES)


@dataclass(frozen=True)
class Node:
    """An array or a group."""

    parts: tuple[str, ...]
    metadata_file: str
    metadata: dict[str, Any]
    # Zarr 2 keeps them in .zattrs.
    separate_attributes: dict[str, Any] | None
    # Gives Zarr's array and our source.
    open: Callable[[], tuple[Any, StoredArray]]

    @property
    def is_array(self) -> bool:
        return self.metadata_file == ".zarray" or self.metadata.get("node_type") == "array"

    @property
    def attributes(self) -> dict[str, Any]:
        if self.metadata_file != "zarr.json" and self.separate_attributes is not None:
            return self.separate_attributes
        return self.metadata.get("attributes") or {}

    @property
    def ome(self) -> dict[str, Any]:
        return self.attributes.get("ome", self.attributes)


def read_zarr(path: Path) -> Contents:
    return contents_of(path, list(_walk(path, (), set())))


def contents_of(path: Path | str, nodes: list[Node]) -> Contents:
    levels = dict(level for node in nodes for level in ome_levels(node.parts, node.ome))
    found, refused, unreadable = [], {}, dict[str, str]()
    for node in (node for node in nodes if node.is_array):
        name = printable("/".join(node.parts)) or UNNAMED
        if _names_pickle_codec({**node.metadata, "attributes": None}):
            refused[name] = (
                "holds pickled Python objects, which are never loaded because they can run code"
            )
            continue
        with setting_aside(name, unreadable):
            # Zarr cannot even open most arrays of objects.
            if (
                node.metadata.get("dtype") == "|O"
                or (opened := node.open())[0].dtype.kind in "OSTU"
            ):
                refused[name] = "holds text or objects, not numbers"
                continue
            array, source = opened
            if node.parts in levels:
                axes, spacings, affine, auxiliary = levels[node.parts]
                attributes = node.attributes
            else:
                axes, spacings, affine, auxiliary = _dimension_names(node), (), None, False
                attributes = _cf_attributes(node, array)
            if len(axes) != array.ndim:
                axes, spacings, affine = (None,) * array.ndim, (), None
            variable = Variable(
                name,
                source,
                axes,
                array.chunks or None,
                spacings=spacings,
                affine=affine,
                auxiliary=auxiliary,
            )
            found.append((variable, attributes))
    version = nodes[0].metadata["zarr_format"]
    format_name = f"OME-Zarr (Zarr {version:d})" if levels else f"Zarr {version:d}"
    return cf.apply_conventions(path, format_name, found, refused, unreadable)


def _walk(folder: Path, parts: tuple[str, ...], ancestors: set[Path]) -> Iterator[Node]:
    """Not Zarr's own walk, which gives up at the first array that it cannot open."""
    stamp = Stamp.of(next(folder / n for n in METADATA_FILES if (folder / n).is_file()))
    metadata, attributes = _load(stamp.path), folder / ".zattrs"
    separate = (
        _load(attributes) if stamp.path.name != "zarr.json" and attributes.is_file() else None
    )
    node = Node(parts, stamp.path.name, metadata, separate, partial(_opened, stamp))
    yield node
    if not node.is_array:
        ancestors = ancestors | {folder.resolve()}
        for child in sorted(folder.iterdir()):
            if child.is_dir() and is_zarr(child) and child.resolve() not in ancestors:
                yield from _walk(child, (*parts, child.name), ancestors)


def _opened(metadata: Stamp) -> tuple[Any, StoredArray]:
    array = open_array(metadata.path)
    with os.scandir(metadata.path.parent) as entries:
        names = (entry.name + "/" * entry.is_dir() for entry in entries)
        require_stated_separator(array, islice(names, MAX_NAMES_CHECKED))
    return array, ZarrSource(metadata, array.shape, native(array.dtype), array.chunks, array.shards)


def require_stated_separator(array: Any, names: Iterable[str]) -> None:
    """Raise ValueError if a Zarr 2 array's chunks lie where Zarr won't look, and so read as fill.

    `names` are relative to the array's folder, with a "/" after the name of any subfolder.
    """
    if array.metadata.zarr_format != 2 or array.ndim < 2:
        return
    other = "/" if array.metadata.dimension_separator == "." else "."
    if any(re.fullmatch(rf"\d+[{other}][\d{other}]*", name) for name in names):
        raise ValueError(
            "its chunks are named with another separator than its metadata gives: "
            f'set "dimension_separator": "{other}" in its .zarray'
        )


def _load(path: Path) -> dict[str, Any]:
    with blamed_on(path, "Zarr metadata"):
        return dict(json.loads(path.read_bytes()))


def _names_pickle_codec(metadata: Any) -> bool:
    """Codecs nest, inside sharding for one, so look everywhere."""
    if isinstance(metadata, dict):
        if metadata.get("id") in PICKLE_CODECS or metadata.get("name") in PICKLE_CODECS:
            return True
        metadata = list(metadata.values())
    return isinstance(metadata, list) and any(map(_names_pickle_codec, metadata))


def _dimension_names(node: Node) -> tuple[str | None, ...]:
    names = node.metadata.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS", [])
    return tuple(map(cf.text, names))


def _cf_attributes(node: Node, array: Any) -> dict[str, Any]:
    """The attributes, with _FillValue recovered from where xarray puts it."""
    attributes = dict(node.attributes)
    fill = attributes.get("_FillValue")
    if isinstance(fill, str) and len(fill) == 12 and fill.endswith("="):
        (attributes["_FillValue"],) = struct.unpack("<d", base64.b64decode(fill))
    elif (
        fill is None
        and "_ARRAY_DIMENSIONS" in attributes
        and node.metadata["zarr_format"] == 2
        and node.metadata.get("fill_value") is not None
        and array.dtype.kind in "iuf"
    ):
        # Zero is also Zarr's default, which other writers leave in place. xarray writes none.
        if array.fill_value == 0 and not attributes.keys() & cf.PACKING:
            attributes[cf.ZERO_MAY_BE_MISSING] = True
        else:
            attributes["_FillValue"] = array.fill_value
    return attributes
