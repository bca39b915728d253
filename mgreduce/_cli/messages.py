"""Errors and warnings, each as one plain line on stderr."""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mgreduce._cli.progress import erase_bar
from mgreduce._files import printable


def say(message: str) -> None:
    erase_bar()
    line = " ".join(part.strip() for part in message.splitlines())
    print(f"mgreduce: {printable(line)}", file=sys.stderr, flush=True)


@contextmanager
def warnings_as_lines() -> Iterator[None]:
    """Each is shown once, though every chunk may give it. Some libraries log theirs."""
    seen: set[str] = set()

    def show(message: object, *details: object, **more_details: object) -> None:
        if str(message) not in seen:
            seen.add(str(message))
            say(f"warning: {message}")

    last_resort, logging.lastResort = logging.lastResort, _Forwarder(show)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            yield
    finally:
        logging.lastResort = last_resort


class _Forwarder(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())
