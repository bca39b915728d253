"""Gives Zarr's own reader the chunks of a folder, a zip or a remote address, and checks them."""

import asyncio
import io
import json
import posixpath
from dataclasses import dataclass
from typing import Any

from fsspec.asyn import AsyncFileSystem

from mgreduce._files.addresses import Address
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.zarr.archive import Archive
from mgreduce._files.formats.zarr.damage import (
    least_size,
    require_no_broken_link,
    require_stated_separator,
)
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp


@dataclass(frozen=True)
class Folder:
    """The local folder of one array."""

    metadata_file: Stamp

    def __str__(self) -> str:
        return str(self.metadata_file.path.parent)

    def fetch(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        if not (path := self.metadata_file.path.parent / key).exists():
            require_no_broken_link(path)
        with path.open("rb") as file:
            wanted = range(file.seek(0, io.SEEK_END))[start:end]
            file.seek(wanted.start)
            return file.read(len(wanted))


Store = Folder | Archive | Address


def open_fetched(store: Store, path: str, metadata: str) -> Any:
    zarr = import_for(str(store), "zarr")
    files = _ChunkFiles(store, asynchronous=True)
    checked = zarr.storage.FsspecStore(
        files, read_only=True, path=path, allowed_exceptions=(FileNotFoundError,)
    )
    files.array = zarr.Array.from_dict(zarr.storage.StorePath(checked), json.loads(metadata))
    return files.array


class _ChunkFiles(AsyncFileSystem):
    """A store's files, as Zarr reads them. Raises where Zarr would give fills or wrong numbers."""

    cachable = False
    array: Any

    def __init__(self, store: Store, **options: Any) -> None:
        super().__init__(**options)
        self.store = store
        self.inflated: dict[str, bytes] = {}
        self.array_exists = self.has_chunks = self.is_finished = False

    def finish(self) -> None:
        """Ends a read. After a failure Zarr would go on fetching, and keep later reads waiting."""
        self.is_finished = True
        self.inflated.clear()  # A reference cycle with the array would keep these bytes.

    async def _cat_file(self, path: str, start: int | None = None, end: int | None = None) -> bytes:
        name = f"{self.store}/{path}"
        try:
            data = await asyncio.to_thread(self._fetch, path, start, end)
        except FileNotFoundError:
            if start is not None and not self._is_index(start):
                raise UnreadableFileError(f"{name} has gone while it was being read") from None
            await self._require_array()
            await self._require_stated_separator(path)
            raise
        self.has_chunks = True
        if start is None:
            needed = least_size(io.BytesIO(data), self.array.metadata.to_dict())
        elif len(data) > (needed := -start if end is None else end - start):
            raise UnreadableFileError(f"{name} is a shard, and its server ignores byte ranges")
        if len(data) < needed:
            raise UnreadableFileError(
                f"{name} is truncated: {needed:,} bytes are needed, and {len(data):,} came"
            )
        return data

    def _fetch(self, path: str, start: int | None, end: int | None) -> bytes:
        """Fetches a byte range. A shard that a zip compressed is inflated once for all chunks."""
        if self.is_finished:
            raise UnreadableFileError(f"{self.store}/{path} is no longer needed")
        member = (
            start is not None and isinstance(self.store, Archive) and self.store.members.get(path)
        )
        if not (member and member.compress_type):
            return self.store.fetch(path, start, end)
        if path not in self.inflated:
            self.inflated[path] = self.store.fetch(path)
        return self.inflated[path][start:end]

    async def _require_array(self) -> None:
        """Raises if a remote array has moved or expired, which makes every chunk look absent."""
        if self.array_exists or not isinstance(self.store, Address):
            return
        name = ".zarray" if self.array.metadata.zarr_format == 2 else "zarr.json"
        key = posixpath.join(self.array.store.path, name)
        try:
            await asyncio.to_thread(self.store.fetch, key)
        except FileNotFoundError:
            raise UnreadableFileError(
                f"{self.store}/{key} does not exist: the array has gone"
            ) from None
        self.array_exists = True

    async def _require_stated_separator(self, absent: str) -> None:
        """Looks for an absent Zarr 2 chunk under its other name, since a server may list none."""
        if self.has_chunks or self.array.metadata.zarr_format != 2 or self.array.ndim < 2:
            return
        folder = self.array.store.path
        name = absent.removeprefix(folder).lstrip("/").translate(str.maketrans("./", "/."))
        try:
            await asyncio.to_thread(self._fetch, posixpath.join(folder, name), None, None)
        except FileNotFoundError:
            return
        require_stated_separator(self.array, [name])

    def _is_index(self, start: int) -> bool:
        """Whether a shard's byte range is its index, and not a chunk that the index lists."""
        sharding = self.array.metadata.to_dict()["codecs"][-1]["configuration"]
        return start == 0 if sharding["index_location"] == "start" else start < 0
