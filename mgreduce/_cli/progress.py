"""A progress bar on stderr, for long work on a terminal."""

import os
import sys
import threading
import time
from typing import Self

DELAY_SECONDS = 1.0
REDRAW_SECONDS = 0.25
MAX_BAR_WIDTH = 40
ERASE_LINE = "\r\x1b[K"

_is_drawn = threading.Event()


class ProgressBar:
    """A bar that draws on its own thread, so that its clock runs during one long task."""

    def __init__(self) -> None:
        self.fraction = 0.0
        self.is_shown = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._finished = threading.Event()
        self._thread = threading.Thread(target=self._keep_drawing, daemon=True)

    def __enter__(self) -> Self:
        if self.is_shown:
            self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._finished.set()
        if self.is_shown:
            self._thread.join()
        erase_bar()

    def update(self, fraction: float) -> None:
        self.fraction = fraction

    def _keep_drawing(self) -> None:
        start, pause = time.monotonic(), DELAY_SECONDS
        while not self._finished.wait(pause):
            pause = REDRAW_SECONDS
            minutes, seconds = divmod(int(time.monotonic() - start), 60)
            figures = f"{int(self.fraction * 100):3}%  {minutes}:{seconds:02}"
            # A line that wraps cannot be erased.
            width = min(MAX_BAR_WIDTH, _columns() - len(f"[] {figures} "))
            bar = "#" * int(self.fraction * width)
            _is_drawn.set()
            print(
                f"{ERASE_LINE}[{bar.ljust(width)}] {figures}", end="", file=sys.stderr, flush=True
            )


def erase_bar() -> None:
    if _is_drawn.is_set():
        _is_drawn.clear()
        print(ERASE_LINE, end="", file=sys.stderr, flush=True)


def _columns() -> int:
    try:
        return os.get_terminal_size(sys.stderr.fileno()).columns or 80
    except OSError:
        return 80
