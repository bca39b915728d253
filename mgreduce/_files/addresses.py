"""A remote folder, reached through fsspec, whose credentials stay out of every message."""

import os
import posixpath
import re
import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.client import responses
from typing import Any
from urllib.parse import quote, unquote

import fsspec

from mgreduce._files.errors import UnreadableFileError, printable
from mgreduce._files.libraries import import_for

# aiohttp's own limit is five minutes for a whole request, however large.
SILENT_SECONDS = 15


@dataclass(frozen=True, repr=False)
class Address:
    url: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        """Without a user, a password or a query."""
        return printable(re.sub(r"(?<=//)[^?]*@", "…@", self.url).partition("?")[0].rstrip("/"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (self.url, self.options)

    def fetch(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """Raises FileNotFoundError only if the server says that there is no such key."""
        filesystem, _ = self._connection
        with self._reaching(key):
            return filesystem.cat_file(self._path(key), start, end)

    def names_in(self, key: str) -> list[str]:
        filesystem, _ = self._connection
        with self._reaching(key):
            paths = filesystem.ls(self._path(key), detail=False)
        names = [path.rstrip("/").rpartition("/")[2] for path in paths]
        return sorted(set(map(unquote, names) if self._is_http else names))

    @property
    def _is_http(self) -> bool:
        return self.url.startswith(("http:", "https:"))

    @cached_property
    def _connection(self) -> tuple[Any, str]:
        # A cache or an archive in between may report a failed download as an absent file.
        if "::" in self.url:
            raise UnreadableFileError(f"{self} chains several addresses: give one alone")
        if (protocol := self.url.partition(":")[0]) == "ftp" or protocol.endswith("cache"):
            raise UnreadableFileError(
                f"{self} is not read, since {protocol} takes a failed download for an absent "
                "chunk: download the store, or give another address of it"
            )
        options = dict(self.options)
        if self._is_http:
            limits = {"sock_connect": SILENT_SECONDS, "sock_read": SILENT_SECONDS}
            timeout = import_for(str(self), "aiohttp").ClientTimeout(**limits)
            options["client_kwargs"] = {"timeout": timeout, **options.get("client_kwargs", {})}
        try:
            fsspec.get_filesystem_class(protocol)
        except ImportError as error:
            raise ModuleNotFoundError(f"{self} needs another package: {error}") from error
        except ValueError as error:
            raise UnreadableFileError(f"{self} cannot be read: {error}") from error
        with self._reaching(""):
            return fsspec.url_to_fs(self.url, **options)

    def _path(self, key: str) -> str:
        _, root = self._connection
        if not self._is_http:
            return posixpath.join(root, key)
        root, mark, query = root.partition("?")
        return f"{root.rstrip('/')}/{quote(key)}{mark}{query}"

    @contextmanager
    def _reaching(self, key: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            failure: OSError = FileNotFoundError(f"{self}/{key} does not exist")
        except Exception as error:
            failure = UnreadableFileError(f"{self}/{key} cannot be read: {_cause(error)}")
        else:
            return
        try:
            raise failure from None
        finally:
            failure.__context__ = None  # It holds the credentials, and Dask would send it on.


def _cause(error: Exception) -> str:
    """Never the error's own text, which may quote the address, a header or a key."""
    if status := getattr(error, "status", None):
        return f"the server answers {status} {responses.get(status, '')}".rstrip()
    if isinstance(error, TimeoutError):
        return "the server does not answer in time"
    if isinstance(error, TypeError):
        return "the storage options are not those of its protocol"
    reason = getattr(error, "os_error", error)
    if isinstance(reason, ConnectionError) and reason.errno:
        return os.strerror(reason.errno)
    if isinstance(reason, socket.gaierror):
        return "the name of its host is not found"
    if isinstance(reason, ssl.SSLError):
        return "the server's certificate is not trusted, or it does not offer HTTPS"
    if isinstance(reason, PermissionError):
        return "permission denied: check the credentials in the storage options"
    return f"the transfer failed with {type(error).__name__}"
