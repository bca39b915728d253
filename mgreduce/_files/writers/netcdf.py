"""NetCDF 4, with the axes as dimensions and coordinate variables."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np

from mgreduce._files.libraries import import_for
from mgreduce._files.writers.dataset import NamedArray, named_arrays
from mgreduce._files.writers.errors import UnsuitableFormatError
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put

STORED_AS: dict[np.dtype, np.dtype] = {
    # NetCDF lacks these.
    np.dtype(bool): np.dtype(np.int8),
    np.dtype(np.float16): np.dtype(np.float32),
    np.dtype(np.longdouble): np.dtype(np.float64),
    # Readers mask each type's default fill, and in these it is a saturated pixel, such as 65535.
    np.dtype(np.int16): np.dtype(np.int32),
    np.dtype(np.uint16): np.dtype(np.uint32),
    np.dtype(np.uint32): np.dtype(np.uint64),
}
# More than a file system leaves free in the last block of a file.
PROBE_BYTES = 2**20


@contextmanager
def write_netcdf(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    if any(layout.is_complex for layout in layouts):
        raise UnsuitableFormatError("NetCDF has no complex numbers: write .npz or .zarr")
    netcdf = import_for(path.name, "netCDF4")
    with path.open("x+b") as file:
        library_call = partial(_library_call, file, sum(layout.nbytes for layout in layouts))
        # The library takes a backslash in a path for a slash, and refuses one that isn't UTF-8.
        name = file.name if os.name == "nt" else f"/dev/fd/{file.fileno()}"
        with library_call():
            dataset = netcdf.Dataset(name, "w", format="NETCDF4")
        try:
            with library_call():
                for array in named_arrays(layouts):
                    _define(dataset, array)

            def put(box: Box, blocks: Blocks) -> None:
                with library_call():
                    for name, block in blocks.items():
                        dataset[name][box or ...] = block

            yield put
        finally:
            with library_call():
                dataset.close()


@contextmanager
def _library_call(file: IO[bytes], nbytes: int) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, PermissionError) as error:
        # The library calls any failed write "HDF error" or "Permission denied". One more
        # write, past the end of the lost draft, raises the system's own cause.
        file.seek(nbytes, os.SEEK_END)
        file.write(bytes(PROBE_BYTES))
        os.fsync(file.fileno())
        raise OSError(getattr(error, "strerror", None) or str(error)) from error


def _define(dataset: Any, array: NamedArray) -> None:
    for name, axis in array.axes.items():
        if name not in dataset.dimensions:
            dataset.createDimension(name, axis.length)
    stored = STORED_AS.get(array.dtype, array.dtype)
    created = dataset.createVariable(array.name, stored, list(array.axes), fill_value=False)
    created.setncatts(array.attributes)
    if array.dtype.kind == "b":
        created.setncattr("dtype", "bool")  # xarray's mark for booleans.
    if array.values is not None:
        created[...] = array.values
