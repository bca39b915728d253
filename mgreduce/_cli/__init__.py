"""The `mgreduce` command.

Each command is a module whose `register(subparsers)` adds a parser and sets its default `run`:
a function from the parsed arguments to the exit status.
"""

import argparse
import io
import os
import sys
from collections.abc import Sequence

import mgreduce
from mgreduce._cli import bench, demo, info, reduce
from mgreduce._cli.errors import CommandError
from mgreduce._cli.messages import say, warnings_as_lines
from mgreduce._cli.on_threads import threads_are_busy
from mgreduce._core.errors import GpuUnavailableError
from mgreduce._files import keywords_as_flags
from mgreduce._files.errors import UnknownVariableError

COMMANDS = (reduce, info, demo, bench)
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


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv` it is the program itself, and may end the process."""
    is_program = argv is None
    if is_program and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    status = _run(_build_parser().parse_args(argv))
    if is_program and status == PIPE_CLOSED:
        # Python flushes once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if is_program and status and threads_are_busy():
        # Threads cannot be stopped, and Python would wait for them. They only read.
        os._exit(status)
    return status


def _run(arguments: argparse.Namespace) -> int:
    try:
        with warnings_as_lines(), keywords_as_flags():
            status = arguments.run(arguments)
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
    return status


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mgreduce", description="Array reductions at memory speed, on one GPU, many, or none."
    )
    parser.add_argument("--version", action="version", version=f"mgreduce {mgreduce.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(subparsers)
    return parser
