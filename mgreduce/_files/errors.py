"""What a reader raises when a file is at fault, in words that are safe to print."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mgreduce._core.errors import UnreadableFileError
from mgreduce._core.errors import printable as printable

MAX_CAUSE_LENGTH = 300


class MissingFileError(UnreadableFileError, FileNotFoundError):
    """There is nothing at the path."""


class UnknownVariableError(ValueError):
    """A file has no variable of the name given."""

    choices: str


@contextmanager
def blamed_on(path: Path | str, format_name: str) -> Iterator[None]:
    """Reports any failure as the file's, since bad bytes make libraries raise any error."""
    try:
        yield
    except Exception as error:
        if (failure := _as_reported(error, path, format_name)) is error:
            raise
        try:
            raise failure.with_traceback(error.__traceback__) from None
        finally:
            # Dask pickles the whole chain, and some codecs' errors cannot be unpickled.
            failure.__context__ = None


def _as_reported(error: Exception, path: Path | str, format_name: str) -> Exception:
    # Zarr reads the chunks of a shard together, and raises their errors as a group.
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, UnreadableFileError | ImportError | MemoryError | UserWarning):
        return error
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{error.filename or path} does not exist")
    if isinstance(error, PermissionError):
        return UnreadableFileError(f"{path} cannot be read: permission denied")
    if isinstance(error, BlockingIOError):
        return UnreadableFileError(
            f"{path} is locked by a program that has it open for writing: close it there"
        )
    if "file is already open for write" in str(error):  # HDF5 has no error type for this.
        return UnreadableFileError(
            f"{path} is marked as open for writing: close it in the program that writes it, or "
            "run h5clear -s on it if that program has died"
        )
    return UnreadableFileError(
        f"{path} is truncated or damaged, and cannot be read as {format_name}: {_cause(error)}"
    )


@contextmanager
def setting_aside(name: str, unreadable: dict[str, str]) -> Iterator[None]:
    """Records in `unreadable` why one variable fails, so that the file's others still open."""
    try:
        yield
    except (UnreadableFileError, ImportError, MemoryError):
        raise
    except Exception as error:
        unreadable[name] = f"is damaged or not supported: {_cause(error)}"


def _cause(error: Exception) -> str:
    return str(error)[:MAX_CAUSE_LENGTH] or type(error).__name__
