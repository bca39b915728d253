"""The errors that mgreduce raises beyond NumPy's own, and how it reports trouble."""

import sys
import warnings


class GpuUnavailableError(RuntimeError):
    """A GPU was asked for, and CuPy, the driver or the device is missing."""


class TooManyGroupsError(MemoryError, ValueError):
    """The groups' states can't fit in memory. NumPy raises either base class for such a size."""


class UndeclaredChunkError(TypeError, ValueError):
    """A chunk's dtype, shape or mask isn't what its Dask array declares."""


def printable(text: object) -> str:
    """Text from a file, with escapes in place of anything that a terminal would act on."""
    if isinstance(text, bytes):
        text = text.decode(errors="backslashreplace")
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


class UnreadableFileError(OSError, ValueError):
    """A file is missing, damaged, truncated, pickled or in an unknown format.

    The message is one line, and names the file.
    """

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


def report(category: type[Exception], message: str) -> None:
    """Raises an error, or gives a warning that points at the line which called mgreduce."""
    if not issubclass(category, Warning):
        raise category(message)
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("mgreduce."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
