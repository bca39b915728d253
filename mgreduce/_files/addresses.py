"""A remote folder, reached through fsspec, whose credentials stay out of every message."""

import errno
import os
import posixpath
import re
import socket
import ssl
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from http.client import responses
from typing import Any
from urllib.parse import quote, unquote

import fsspec

from mgreduce._files.errors import UnreadableFileError, printable
from mgreduce._files.libraries import import_for

# How long a server may stay silent. aiohttp would allow five minutes for a request of any size.
SILENT_SECONDS = 15
ATTEMPTS = 5
# Each wait is twice the last, so a server has about four seconds to recover.
FIRST_WAIT_SECONDS = 0.25
DROPPED_ERRNOS = (errno.ECONNRESET, errno.ECONNABORTED, errno.EPIPE)


@dataclass(frozen=True, repr=False)
class Address:
    url: str
    options: Mapping[str, Any]

    def __repr__(self) -> str:
        """The address without its user, password or query."""
        return printable(re.sub(r"(?<=//)[^?]*@", "…@", self.url).partition("?")[0].rstrip("/"))

    def __reduce__(self) -> tuple[Any, ...]:
        return Address, (self.url, self.options)

    def fetch(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """Raises FileNotFoundError only if the server says that there is no such key."""
        filesystem, _ = self._connection
        # By keyword, since s3fs has a `version_id` before them.
        return self._request(filesystem.cat_file, key, start=start, end=end)

    def names_in(self, key: str) -> list[str]:
        filesystem, _ = self._connection
        paths = self._request(filesystem.ls, key, detail=False)
        names = [path.rstrip("/").rpartition("/")[2] for path in paths]
        return sorted(set(map(unquote, names) if self._is_http else names))

    def _request(self, method: Callable[..., Any], key: str, **options: Any) -> Any:
        """Calls one of the filesystem's methods for a key, and again after a transient failure."""
        tenacity = import_for(str(self), "tenacity")
        backoff = tenacity.wait_exponential(FIRST_WAIT_SECONDS)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            stop=tenacity.stop_after_attempt(ATTEMPTS),
            # The random part keeps workers that were throttled together from returning together.
            wait=backoff + tenacity.wait_random(0, FIRST_WAIT_SECONDS),
            reraise=True,
        )
        (filesystem, _), path = self._connection, self._path(key)
        with self._reaching(key):
            # fsspec shares a filesystem, and its listings, within a process. By an old listing,
            # s3fs would call a chunk absent that has been written since.
            filesystem.invalidate_cache(path)
            return retrying(method, path, **options)

    def _is_transient(self, error: BaseException) -> bool:
        """Whether a failure is a 429, a 5xx or a dropped connection.

        s3fs retries these itself, and what it raises in the end matches nothing here.
        """
        if isinstance(status := getattr(error, "status", None), int):
            return status == 429 or status >= 500
        if self._is_http:
            aiohttp = import_for(str(self), "aiohttp")
            if isinstance(error, aiohttp.ServerDisconnectedError | aiohttp.ClientPayloadError):
                return True
        return isinstance(error, ConnectionResetError) or (
            isinstance(error, OSError) and error.errno in DROPPED_ERRNOS
        )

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


def _status(error: Exception) -> int | None:
    """The HTTP status behind an error, unless its type already says to check the credentials."""
    # s3fs raises an OSError from botocore's error, which holds the server's response.
    response = getattr(error.__cause__, "response", None)
    if isinstance(response, dict) and not isinstance(error, PermissionError):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    return getattr(error, "status", None)


def _cause(error: Exception) -> str:
    """Describes an error without its text, which may quote the address, a header or a key."""
    if status := _status(error):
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
