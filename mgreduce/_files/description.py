"""`describe`: what a file holds, from its headers."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from mgreduce._files.names import Names
from mgreduce._files.volume import read_contents
from mgreduce._files.writers.text import aligned


@dataclass(frozen=True)
class VariableDescription:
    """One array in a file.

    Attributes
    ----------
    name
        What to pass to `open_volume` as ``var``.
    shape, dtype
        As `open_volume` delivers them, after any scale, offset and fill values.
    axes
        A name for each axis, or None for one that the file leaves unnamed.
    chunks
        The shape of the pieces that the file stores, or None if it stores the array whole.

    >>> np.save("volume.npy", np.ones((4, 3), "u2"))
    >>> mgreduce.describe("volume.npy").variables["data"].shape
    (4, 3)
    """

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[str | None, ...]
    chunks: tuple[int, ...] | None


@dataclass(frozen=True)
class FileDescription:
    """What a file holds. Print it for a table.

    Attributes
    ----------
    format
        The format's name, for people to read.
    variables
        Each array, by name.
    default
        The name of the variable that `open_volume` opens without ``var``, or None.

    >>> np.save("volume.npy", np.ones((4, 3), "u2"))
    >>> mgreduce.describe("volume.npy").default
    'data'
    """

    format: str
    variables: Mapping[str, VariableDescription]
    default: str | None

    def __str__(self) -> str:
        rows = [("variable", "shape", "dtype", "axes", "stored chunks")]
        rows += [self._row(variable) for variable in self.variables.values()]
        return f"format: {self.format}\n{aligned(rows)}".rstrip()

    def _row(self, variable: VariableDescription) -> tuple[str, str, str, str, str]:
        marked = variable.name == self.default and len(self.variables) > 1
        return (
            f"{variable.name} (default)" if marked else variable.name,
            str(variable.shape),
            str(variable.dtype),
            ", ".join(axis or "-" for axis in variable.axes) or "-",
            str(variable.chunks or "-"),
        )


def describe(
    path: Names,
    *,
    shape: tuple[int, ...] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> FileDescription:
    """List a file's variables, with their shapes, dtypes, axis names and stored chunks.

    Only headers are read, and the coordinate that puts several files in order. Control characters
    in names are replaced by escapes. The parameters and the errors are those of `open_volume`.

    >>> np.save("volume.npy", np.ones((4, 3), "u2"))
    >>> print(mgreduce.describe("volume.npy"))
    format: NumPy .npy
    variable  shape   dtype   axes  stored chunks
    data      (4, 3)  uint16  -, -  -
    """
    contents = read_contents(
        path, shape=shape, dtype=dtype, offset=offset, storage_options=storage_options
    )
    if failed := list(contents.unreadable):
        more = f". {len(failed) - 1:,} more cannot be opened" if failed[1:] else ""
        warnings.warn(f"{contents.refusal(failed[0])}{more}", stacklevel=2)
    variables = {
        v.name: VariableDescription(v.name, v.source.shape, v.source.dtype, v.axes, v.stored_chunks)
        for v in contents.variables
    }
    default = contents.default
    return FileDescription(contents.format, variables, default.name if default else None)
