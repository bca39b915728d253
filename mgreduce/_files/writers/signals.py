"""Turns signals to stop into exceptions, and delays them during steps that must finish."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

STOP_SIGNALS = [s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Terminated(BaseException):
    """A signal other than Ctrl-C's asked the process to end. The argument is its number."""


@contextmanager
def raising_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP raise `Terminated`, so that the process can clean up."""

    def stop(number: int) -> None:
        raise Terminated(number)

    with _handled_by(stop, replaces=lambda handler: handler == signal.SIG_DFL):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Holds back a request to stop until the block ends."""
    held: list[int] = []
    try:
        with _handled_by(held.append, replaces=callable):
            yield
    finally:
        if held:
            signal.raise_signal(held[0])


@contextmanager
def _handled_by(handle: Callable[[int], None], replaces: Callable[[Any], bool]) -> Iterator[None]:
    gets_signals = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, frame: handle(number))
        for number in STOP_SIGNALS
        if gets_signals and replaces(signal.getsignal(number))
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
