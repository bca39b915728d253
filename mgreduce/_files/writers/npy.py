"""NumPy's own formats: one variable as .npy, and any number as .npz, each under its name."""

import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np

from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.flat import FlatArray, open_spool
from mgreduce._files.writers.layout import OutputLayout, Put


@contextmanager
def write_npy(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    if (count := sum(len(layout.variables) for layout in layouts)) > 1:
        raise UnsuitableFormatError(
            f".npy holds one statistic of one variable, not {count} results: "
            "give one --stat and one --var, or write .npz, .zarr or .nc"
        )
    [layout] = layouts
    [variable] = layout.variables
    with path.open("w+b") as file:
        _write_header(file, layout.shape, variable.dtype)
        array = FlatArray(file, file.tell(), layout.shape, variable.dtype)
        yield lambda box, blocks: array.put(box, blocks[variable.name])


@contextmanager
def write_npz(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    with open_spool(layouts, path.parent) as spool:
        yield spool.put
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in spool.arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    _write_header(member, array.shape, array.dtype)
                    for slab in array.slabs():
                        member.write(slab.tobytes())
            for layout in layouts:
                for key, values in layout.legend.items():
                    with archive.open(f"{layout.variables[0].prefix}{key}.npy", "w") as member:
                        np.save(member, values)


def _write_header(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> None:
    header = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file, header)
