"""Finds the arrays of a Zarr store that is no local folder: one in a zip, or a remote one."""

import json
import posixpath
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from mgreduce._core.dtypes import native
from mgreduce._files.addresses import Address
from mgreduce._files.contents import Contents
from mgreduce._files.errors import MissingFileError, UnreadableFileError, blamed_on
from mgreduce._files.formats.zarr.archive import Archive, members_of
from mgreduce._files.formats.zarr.fetched import FetchedZarrSource, open_fetched
from mgreduce._files.formats.zarr.reader import METADATA_FILES, Node, contents_of
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

# A store's metadata files, by their keys.
Documents = dict[str, dict[str, Any]]


def is_zipped_zarr(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(posixpath.basename(key) in METADATA_FILES for key in members_of(archive))


def read_zipped_zarr(path: Path) -> Contents:
    archive, wanted = Archive(Stamp.of(path)), (*METADATA_FILES, ".zattrs")
    keys = [key for key in archive.members if posixpath.basename(key) in wanted]
    return contents_of(path, _nodes(archive, {key: _load(archive, key) for key in keys}))


def read_remote_zarr(address: Address) -> Contents:
    with blamed_on(str(address), "Zarr"):
        if not (documents := dict(_crawl(address, ""))):
            raise MissingFileError(
                f"{address} does not exist, or is no Zarr folder. Nothing else is read at a "
                "remote address: download the file, or mount it"
            )
        return contents_of(str(address), _nodes(address, documents))


def _load(store: Address | Archive, key: str) -> dict[str, Any]:
    data = store.fetch(key)
    with blamed_on(f"{store}/{key}", "Zarr metadata"):
        return dict(json.loads(data))


def _nodes(store: Address | Archive, documents: Documents) -> list[Node]:
    folders = sorted({posixpath.dirname(key) for key in documents}, key=lambda f: f.split("/"))
    # A zip may hold the store's own folder, and not only what is in it.
    root, nodes = posixpath.commonpath(folders), []
    for folder in folders:
        keys = {name: posixpath.join(folder, name) for name in (*METADATA_FILES, ".zattrs")}
        if name := next((name for name in METADATA_FILES if keys[name] in documents), None):
            parts = tuple(filter(None, folder.removeprefix(root).split("/")))
            metadata, separate = documents[keys[name]], documents.get(keys[".zattrs"])
            opened = partial(_opened, store, folder, metadata)
            nodes.append(Node(parts, name, metadata, separate, opened))
    return nodes


def _opened(
    store: Address | Archive, folder: str, metadata: dict[str, Any]
) -> tuple[Any, StoredArray]:
    text = json.dumps({**metadata, "attributes": {}})
    array = open_fetched(store, folder, text)
    layout = array.shape, native(array.dtype), array.chunks, array.shards
    return array, FetchedZarrSource(store, folder, text, *layout)


def _crawl(address: Address, folder: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """The documents in a folder and below it. Consolidated metadata spares the requests."""
    inside = partial(posixpath.join, folder)
    for name in ("zarr.json", ".zmetadata", ".zarray", ".zgroup"):
        with suppress(FileNotFoundError):
            metadata = _load(address, inside(name))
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
            attributes = _load(address, inside(".zattrs"))
        yield inside(".zattrs"), attributes
    if consolidated := metadata.get("consolidated_metadata"):
        for path, document in consolidated["metadata"].items():
            yield inside(path, name), document
    elif name == ".zgroup" or metadata.get("node_type") == "group":
        for child in _children(address, folder, attributes.get("ome", attributes)):
            if not {"", ".", ".."} & set(child.split("/")):
                yield from _crawl(address, inside(child))


def _children(address: Address, folder: str, ome: dict[str, Any]) -> list[str]:
    """Most web servers list no folders, but OME-Zarr names its resolutions and labels."""
    pyramids = [pyramid for pyramid in ome.get("multiscales", []) if isinstance(pyramid, dict)]
    if levels := [level["path"] for pyramid in pyramids for level in pyramid.get("datasets", [])]:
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
