"""Errors that end a command with one line and no traceback."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mgreduce._core.errors import GpuUnavailableError
from mgreduce._files import UnreadableFileError
from mgreduce._files.errors import UnknownVariableError

FLAGS = {"reproducible=True": "--reproducible", "fill_value": "--fill-value"}
FLAGS |= {'decode="cpu"': "--decode cpu", 'decode="gpu"': "--decode gpu"}


class CommandError(Exception):
    """The command cannot be done as given. The message says what to change."""


@contextmanager
def opening_file() -> Iterator[None]:
    """Makes a reader's ValueError a `CommandError`. Its message already names the file."""
    try:
        yield
    except (UnknownVariableError, UnreadableFileError):  # Some callers add advice to these.
        raise
    except ValueError as error:
        raise CommandError(str(error)) from error


@contextmanager
def reducing(title: str) -> Iterator[None]:
    """Reports data that a statistic refuses, such as an all-NaN slice for nanargmax."""
    try:
        yield
    except UnreadableFileError:
        raise
    except (GpuUnavailableError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = re.sub("|".join(FLAGS), lambda match: FLAGS[match[0]], str(error))
        raise CommandError(f"{title} cannot be reduced: {cause}") from error
