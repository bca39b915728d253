"""Tell one opening of a file from the next, and notice a change between opening and reading."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from mgreduce._files.errors import UnreadableFileError, blamed_on


class FileVersion(NamedTuple):
    """A file as one opening found it. No two openings have equal versions.

    Size and time don't show every write: one through a live memory map changes neither. So Dask
    keys and caches hold the whole version, and what one opening has read never serves another.
    """

    size: int
    modified_ns: int
    opening: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, uuid.uuid4().int)

    def require_unchanged(self, path: Path, status: os.stat_result) -> None:
        """Raises unless `status`, which is that of `path` now, has the same size and time."""
        if status.st_size != self.size:
            raise UnreadableFileError(f"{path} has changed since it was opened: open it again")
        if status.st_mtime_ns != self.modified_ns:
            raise UnreadableFileError(
                f"{path} has changed since it was opened, or is a copy with another modification "
                "time: open it again, or make each node's copy with `cp -p`, which keeps the time"
            )


class Stamp(NamedTuple):
    path: Path
    version: FileVersion

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(path, FileVersion.of(path.stat()))

    def require_unchanged(self) -> None:
        self.version.require_unchanged(self.path, self.path.stat())

    @contextmanager
    def reading(self, format_name: str) -> Iterator[None]:
        with blamed_on(self.path, format_name):
            self.require_unchanged()
            yield
            self.require_unchanged()
