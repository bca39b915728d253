"""One variable as .npy."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.flat import FlatArray
from mgreduce._files.writers.layout import OutputLayout, Put


@contextmanager
def write_npy(path: Path, layout: OutputLayout) -> Iterator[Put]:
    if len(layout.variables) > 1:
        raise UnsuitableFormatError(
            f".npy holds one statistic, not {len(layout.variables)}: "
            "give one --stat, or write .npz, .zarr or .nc"
        )
    [variable] = layout.variables
    with path.open("w+b") as file:
        write_header(file, layout.shape, variable.dtype)
        array = FlatArray(file, file.tell(), layout.shape, variable.dtype)
        yield lambda box, blocks: array.put(box, blocks[variable.name])


def write_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
