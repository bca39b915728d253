"""Tells one opening of a file from the next, and notices a change between opening and reading."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

from mgreduce._core.stored import File
from mgreduce._files.errors import UnreadableFileError, blamed_on


class Stamp(NamedTuple):
    """A file as one opening found it. No two openings have equal stamps.

    Size and time don't show every write: one through a live memory map changes neither. So Dask
    keys and caches hold the whole stamp, and what one opening has read never serves another.
    """

    path: Path
    size: int
    modified_ns: int
    opening: int

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path, status.st_size, status.st_mtime_ns, uuid.uuid4().int)

    @property
    def file(self) -> File:
        return File(str(self.path), self.size, self.modified_ns)

    def require_unchanged(self, file: BinaryIO | None = None) -> None:
        """Raises if the size or time differs now. Pass the file if it is open already."""
        status = os.fstat(file.fileno()) if file else self.path.stat()
        changed = f"{self.path} has changed since it was opened"
        if status.st_size != self.size:
            raise UnreadableFileError(f"{changed}: open it again")
        if status.st_mtime_ns != self.modified_ns:
            raise UnreadableFileError(
                f"{changed}, or is a copy with another modification time: open it again, "
                "or make each node's copy with `cp -p`, which keeps the time"
            )

    @contextmanager
    def reading(self, format_name: str) -> Iterator[None]:
        with blamed_on(self.path, format_name):
            self.require_unchanged()
            yield
            self.require_unchanged()
