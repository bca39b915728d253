"""Finds the arrays of a Zarr store in a zip or at a remote address."""

import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mgreduce._files.addresses import Address
from mgreduce._files.contents import Contents
from mgreduce._files.errors import MissingFileError, UnreadableFileError, blamed_on
from mgreduce._files.formats.zarr.archive import Archive, members_of
from mgreduce._files.formats.zarr.ome import ome_levels
from mgreduce._files.formats.zarr.reader import (
    METADATA_FILES,
    NODE_FILES,
    Documents,
    ZarrNode,
    contents_of,
    load_document,
)
from mgreduce._files.stamp import Stamp


def is_zipped_zarr(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(posixpath.basename(key) in METADATA_FILES for key in members_of(archive))


def read_zipped_zarr(path: Path) -> Contents:
    archive = Archive(Stamp.of(path))
    keys = [key for key in archive.members if posixpath.basename(key) in NODE_FILES]
    return contents_of(path, _nodes(archive, {key: load_document(archive, key) for key in keys}))


def read_remote_zarr(address: Address) -> Contents:
    with blamed_on(str(address), "Zarr"):
        if not (documents := dict(_crawl(address, ""))):
            raise MissingFileError(
                f"{address} does not exist, or is no Zarr folder. Nothing else is read at a "
                "remote address: download the file, or mount it"
            )
        return contents_of(str(address), _nodes(address, documents))


def _nodes(store: Address | Archive, documents: Documents) -> list[ZarrNode]:
    folders = sorted({posixpath.dirname(key) for key in documents}, key=lambda f: f.split("/"))
    # A zip may hold the store's own folder, and not only what is in it.
    root, nodes = posixpath.commonpath(folders), []
    for folder in folders:
        files = {
            n: documents[k] for n in NODE_FILES if (k := posixpath.join(folder, n)) in documents
        }
        if files.keys() & METADATA_FILES:
            parts = tuple(filter(None, folder.removeprefix(root).split("/")))
            nodes.append(ZarrNode.of(parts, files, store, folder))
    return nodes


def _crawl(address: Address, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The documents in a folder and below it. Consolidated metadata spares the requests."""
    inside = partial(posixpath.join, folder)
    for name in ("zarr.json", ".zmetadata", ".zarray", ".zgroup"):
        with suppress(FileNotFoundError):
            metadata = load_document(address, inside(name))
            break
    else:
        return
    if name == ".zmetadata":
        yield from ((inside(key), document) for key, document in metadata["metadata"].items())
        return
    yield inside(name), metadata
    attributes = metadata.get("attributes") or {}
    if name != "zarr.json":
        with suppress(FileNotFoundError):
            attributes = load_document(address, inside(".zattrs"))
        yield inside(".zattrs"), attributes
    if consolidated := metadata.get("consolidated_metadata"):
        for path, document in consolidated["metadata"].items():
            yield inside(path, name), document
    elif name == ".zgroup" or metadata.get("node_type") == "group":
        for child in _children(address, folder, attributes.get("ome", attributes)):
            if not {"", ".", ".."} & set(child.split("/")):
                yield from _crawl(address, inside(child))


def _children(address: Address, folder: str, ome: dict[str, Any]) -> list[str]:
    """The names in a group. Most web servers list no folders, but OME-Zarr's metadata does."""
    if levels := ["/".join(path) for path, _ in ome_levels((), ome)]:
        return [*levels, "labels"]
    if posixpath.basename(folder) == "labels" and "labels" in ome:
        return list(ome["labels"])
    try:
        return address.names_in(folder)
    except OSError as error:
        if posixpath.basename(folder) == "labels":  # The image itself opens without them.
            return []
        raise UnreadableFileError(
            f"{address} has no consolidated metadata, and its arrays cannot be listed, since "
            f"{error}: give the address of one array, or run zarr.consolidate_metadata on it"
        ) from None
