"""The members of a local zip file."""

import os
import posixpath
import struct
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.stamp import Stamp

# Where a member's own header gives the lengths of its name and extra field, which the data follow.
LENGTHS_IN_HEADER = 26

Opened = tuple[zipfile.ZipFile, dict[str, zipfile.ZipInfo]]


@dataclass(frozen=True)
class Archive:
    stamp: Stamp

    def __str__(self) -> str:
        return str(self.stamp.path)

    @property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        with self._reading() as (_, members):
            return members

    def fetch(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """Raises FileNotFoundError only if there is no such member."""
        with self._reading() as (archive, members):
            if member := members.get(key):
                if start is None or member.compress_type:
                    return archive.read(member)[start:end]
                return self._stored_part(member, range(member.file_size)[start:end])
        raise FileNotFoundError(key)

    @contextmanager
    def _reading(self) -> Iterator[Opened]:
        try:
            with self.stamp.reading("a zip"):
                yield _opened(self.stamp, os.getpid())
        except FileNotFoundError as error:
            raise UnreadableFileError(f"{self} does not exist") from error

    def _stored_part(self, member: zipfile.ZipInfo, wanted: range) -> bytes:
        """Reads a range of an uncompressed member. Python 3.11's zipfile reads all before it."""
        with self.stamp.path.open("rb") as file:
            file.seek(member.header_offset + LENGTHS_IN_HEADER)
            file.seek(sum(struct.unpack("<HH", file.read(4))) + wanted.start, os.SEEK_CUR)
            return file.read(len(wanted))


@lru_cache(maxsize=16)
def _opened(stamp: Stamp, process: int) -> Opened:
    """Cached, since opening lists all members. Each process needs its own file position."""
    archive = zipfile.ZipFile(stamp.path)
    return archive, members_of(archive)


def members_of(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """A zip's members, by their paths with forward slashes."""
    # Windows' tools write backslashes, and a chunk missed for that would read as the fill value.
    return {
        posixpath.normpath(member.filename.replace("\\", "/")).lstrip("/"): member
        for member in archive.infolist()
    }
