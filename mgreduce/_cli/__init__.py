"""The `mgreduce` command."""

import io
import os
import sys
from collections.abc import Sequence

from mgreduce._cli.flags import build_parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status. Without `argv`, it may end the process."""
    is_program = argv is None
    arguments = build_parser().parse_args(argv)
    # The imports below load Dask, which `--help` needn't wait for.
    if "script" in arguments:  # Its streams, warnings and errors must stay as Python has them.
        from mgreduce._cli import script

        return script.run(arguments)
    if is_program and isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    from mgreduce._cli.running import PIPE_CLOSED, run_command
    from mgreduce._execute.sinks import threads_are_busy

    status = run_command(arguments)
    if is_program and status == PIPE_CLOSED:
        # Python flushes once more on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if is_program and status and threads_are_busy():
        os._exit(status)  # Python would wait for those threads.
    return status
