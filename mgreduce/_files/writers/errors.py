"""What writing a result raises."""

from mgreduce._files.errors import printable


class OutputError(OSError):
    """An output cannot be written. The message is one line, and names the output."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UnsuitableFormatError(ValueError):
    """A format cannot hold a result. The message says why, and what to do."""
