"""Errors that end a command with one line and no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mgreduce._files import UnreadableFileError


class CommandError(Exception):
    """The command cannot be done as given. The message says what to change."""


@contextmanager
def opening_file() -> Iterator[None]:
    """The readers' complaints about their arguments already name the file."""
    try:
        yield
    except ValueError as error:
        raise CommandError(str(error)) from error


@contextmanager
def reducing(path: Path) -> Iterator[None]:
    """The statistics refuse some data, such as records, or an all-NaN slice for nanargmax."""
    try:
        yield
    except UnreadableFileError:
        raise
    except (TypeError, ValueError, ZeroDivisionError) as error:
        cause = str(error).replace("reproducible=True", "--reproducible")
        raise CommandError(f"{path} cannot be reduced: {cause}") from error
