"""Zarr 2 and 3, with the conventions of xarray and OME-Zarr, and the walk of a local folder."""

import base64
import json
import os
import struct
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from mgreduce._core.dtypes import native
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import blamed_on, printable, setting_aside
from mgreduce._files.formats import cf
from mgreduce._files.formats.zarr.damage import require_stated_separator
from mgreduce._files.formats.zarr.fetched import Folder, Store, open_fetched
from mgreduce._files.formats.zarr.ome import ome_levels
from mgreduce._files.formats.zarr.source import ZarrSource
from mgreduce._files.stamp import Stamp

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
NODE_FILES = (*METADATA_FILES, ".zattrs")
PICKLE_CODECS = ("pickle", "numcodecs.pickle")
# An array may have millions of chunk files, and one program names them all alike.
MAX_NAMES_CHECKED = 1000

# Parsed metadata files, by their names or keys.
Documents = dict[str, dict[str, Any]]


def is_zarr(folder: Path) -> bool:
    return any((folder / name).is_file() for name in METADATA_FILES)


class ZarrNode(NamedTuple):
    """An array or a group, at the path `parts` within the root group."""

    parts: tuple[str, ...]
    metadata: dict[str, Any]
    # Zarr 2 keeps the attributes in .zattrs, and Zarr 3 in the metadata.
    attributes: dict[str, Any]
    is_array: bool
    # Where its chunks are.
    store: Store
    path: str

    @classmethod
    def of(cls, parts: tuple[str, ...], files: Documents, store: Store, path: str = "") -> Self:
        """`files` holds the node's metadata files, by their names."""
        name = next(name for name in METADATA_FILES if name in files)
        metadata, separate = files[name], None if name == "zarr.json" else files.get(".zattrs")
        is_array = name == ".zarray" or metadata.get("node_type") == "array"
        attributes = separate or metadata.get("attributes") or {}
        return cls(parts, metadata, attributes, is_array, store, path)

    @property
    def ome(self) -> dict[str, Any]:
        return self.attributes.get("ome", self.attributes)


def read_zarr(path: Path) -> Contents:
    return contents_of(path, list(_walk(path, (), set())))


def contents_of(path: Path | str, nodes: list[ZarrNode]) -> Contents:
    levels = dict(level for node in nodes for level in ome_levels(node.parts, node.ome))
    variables, refused, unreadable = [], {}, dict[str, str]()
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
                or (opened := _opened(node))[0].dtype.kind in "OSTU"
            ):
                refused[name] = "holds text or objects, not numbers"
                continue
            array, source = opened
            level = levels.get(node.parts) or {"axes": _dimension_names(node)}
            if len(level["axes"]) != array.ndim:
                level = {"axes": (None,) * array.ndim, "auxiliary": level.get("auxiliary", False)}
            variable = Variable(name, source, stored_chunks=array.chunks or None, **level)
            is_image = node.parts in levels
            variables.append(
                (variable, node.attributes if is_image else _cf_attributes(node, array))
            )
    version = nodes[0].metadata["zarr_format"]
    format_name = f"OME-Zarr (Zarr {version:d})" if levels else f"Zarr {version:d}"
    return cf.apply_conventions(path, format_name, variables, refused, unreadable)


def _walk(folder: Path, parts: tuple[str, ...], ancestors: set[Path]) -> Iterator[ZarrNode]:
    """Yields a folder's nodes. Zarr's own walk gives up at the first array that it can't open."""
    names = [name for name in NODE_FILES if (folder / name).is_file()]
    store = Folder(Stamp.of(folder / names[0]))
    yield (node := ZarrNode.of(parts, {name: load_document(store, name) for name in names}, store))
    if not node.is_array:
        ancestors = ancestors | {folder.resolve()}
        for child in sorted(folder.iterdir()):
            if child.is_dir() and is_zarr(child) and child.resolve() not in ancestors:
                yield from _walk(child, (*parts, child.name), ancestors)


def _opened(node: ZarrNode) -> tuple[Any, ZarrSource]:
    """Zarr's array, and our source for it."""
    metadata = json.dumps({**node.metadata, "attributes": {}})
    array = open_fetched(node.store, node.path, metadata)
    if isinstance(node.store, Folder):
        with os.scandir(str(node.store)) as entries:
            names = (entry.name + "/" * entry.is_dir() for entry in entries)
            require_stated_separator(array, islice(names, MAX_NAMES_CHECKED))
    layout = array.shape, native(array.dtype), array.chunks, array.shards
    return array, ZarrSource(node.store, node.path, metadata, *layout)


def load_document(store: Store, key: str) -> dict[str, Any]:
    data = store.fetch(key)
    with blamed_on(f"{store}/{key}", "Zarr metadata"):
        return dict(json.loads(data))


def _names_pickle_codec(metadata: Any) -> bool:
    """Searches all of the metadata, since codecs nest, as they do inside sharding."""
    if isinstance(metadata, dict):
        if metadata.get("id") in PICKLE_CODECS or metadata.get("name") in PICKLE_CODECS:
            return True
        metadata = list(metadata.values())
    return isinstance(metadata, list) and any(map(_names_pickle_codec, metadata))


def _dimension_names(node: ZarrNode) -> tuple[str | None, ...]:
    names = node.metadata.get("dimension_names") or node.attributes.get("_ARRAY_DIMENSIONS", [])
    return tuple(map(cf.text, names))


def _cf_attributes(node: ZarrNode, array: Any) -> dict[str, Any]:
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
