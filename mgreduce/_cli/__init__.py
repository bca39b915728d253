"""The `mgreduce` command.

Each command is a module whose `register(subparsers)` adds a parser and sets its default `run`:
a function from the parsed arguments to the exit status.
"""

import argparse
import sys
from collections.abc import Sequence

import mgreduce
from mgreduce._cli import bench, demo
from mgreduce._core.errors import GpuUnavailableError

COMMANDS = (demo, bench)
# The user can cure these. Anything else is a bug, and keeps its traceback.
EXPECTED_ERRORS = (GpuUnavailableError, MemoryError, ModuleNotFoundError, OSError)
INTERRUPTED = 130  # 128 + SIGINT, as shells report it.


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _build_parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except EXPECTED_ERRORS as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        print(f"mgreduce: error: {message}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("mgreduce: interrupted", file=sys.stderr)
        return INTERRUPTED


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="mgreduce", description="Array reductions at memory speed, on one GPU, many, or none."
    )
    parser.add_argument("--version", action="version", version=f"mgreduce {mgreduce.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for command in COMMANDS:
        command.register(subparsers)
    return parser
