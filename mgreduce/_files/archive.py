"""The members of a local zip file."""

import os
import zipfile
from dataclasses import dataclass
from functools import lru_cache

from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.stamp import Stamp


@dataclass(frozen=True)
class Archive:
    stamp: Stamp

    def __str__(self) -> str:
        return str(self.stamp.path)

    def names(self) -> list[str]:
        return _opened(self.stamp, os.getpid()).namelist()

    def fetch(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """Raises FileNotFoundError only if there is no such member."""
        try:
            with self.stamp.reading("a zip"):
                archive = _opened(self.stamp, os.getpid())
                if member := archive.NameToInfo.get(key):
                    wanted = range(member.file_size)[start:end]
                    with archive.open(member) as file:
                        file.seek(wanted.start)
                        return file.read(len(wanted))
        except FileNotFoundError as error:
            raise UnreadableFileError(f"{self} does not exist") from error
        raise FileNotFoundError(key)


@lru_cache(maxsize=16)
def _opened(stamp: Stamp, process: int) -> zipfile.ZipFile:
    """Opening reads the list of all members. Forked processes must not share a file's position."""
    return zipfile.ZipFile(stamp.path)
