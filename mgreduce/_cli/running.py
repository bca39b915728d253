"""Runs a command, and gives each of its errors and warnings as one plain line on stderr."""

import argparse
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module

from mgreduce._cli.errors import CommandError
from mgreduce._cli.progress import erase_bar
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._files import keywords_as_flags, printable
from mgreduce._files.errors import UnknownVariableError
from mgreduce._files.writers.signals import Terminated

# The user can cure these. Anything else is a bug, and keeps its traceback.
EXPECTED_ERRORS = (
    CommandError,
    GpuUnavailableError,
    MemoryError,
    ModuleNotFoundError,
    OSError,
    UnknownVariableError,
)
# 128 + SIGINT and 128 + SIGPIPE, as shells report them.
INTERRUPTED, PIPE_CLOSED = 130, 141


def run_command(arguments: argparse.Namespace) -> int:
    """Returns the exit status. The parser names the command's `run`, or the module with it."""
    try:
        run = vars(arguments).get("run") or import_module(f"{__package__}.{arguments.module}").run
        with warnings_as_lines(), keywords_as_flags():
            status = run(arguments) or 0
        if sys.stdout:
            sys.stdout.flush()
    except BrokenPipeError:
        return PIPE_CLOSED
    except EXPECTED_ERRORS as error:
        say(f"error: {str(error) or type(error).__name__}")
        return 1
    except KeyboardInterrupt:
        say("interrupted")
        return INTERRUPTED
    except Terminated as stop:
        return 128 + stop.args[0]
    return status


def say(message: str) -> None:
    erase_bar()
    line = " ".join(part.strip() for part in message.splitlines())
    print(f"mgreduce: {printable(line)}", file=sys.stderr, flush=True)


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Shows each warning once, though every chunk may give it. That includes logged ones."""
    seen: set[str] = set()

    def show(message: object, *details: object, **more_details: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"warning: {message}")

    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: show(record.getMessage())  # type: ignore[method-assign]
    last_resort, logging.lastResort = logging.lastResort, handler
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        logging.lastResort = last_resort
