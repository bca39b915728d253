"""Notice that a file has changed between opening it and reading a chunk."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, Self

from mgreduce._files.contiguous import FileVersion
from mgreduce._files.errors import UnreadableFileError, blamed_on


class Stamp(NamedTuple):
    path: Path
    version: FileVersion

    @classmethod
    def of(cls, path: Path) -> Self:
        status = path.stat()
        return cls(path, FileVersion(status.st_size, status.st_mtime_ns))

    def require_unchanged(self) -> None:
        if Stamp.of(self.path) != self:
            raise UnreadableFileError(f"{self.path} has changed since it was opened: open it again")

    @contextmanager
    def reading(self, format_name: str) -> Iterator[None]:
        with blamed_on(self.path, format_name):
            self.require_unchanged()
            yield
            self.require_unchanged()
