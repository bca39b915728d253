"""`open_volume`: a file as a Dask array."""

import os
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

from mgreduce._files.formats import read_contents
from mgreduce._files.source import to_dask_array


def open_volume(
    path: str | os.PathLike[str],
    *,
    var: str | None = None,
    chunks: Any = "auto",
    shape: tuple[int, ...] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
) -> da.Array:
    """Open an array in a file as a lazy Dask array, in the native byte order.

    The file's content tells its format: .npy, Zarr, HDF5, NetCDF, TIFF, a folder of TIFF slices,
    NIfTI or MRC. Scale and offset are applied, and CF fill values become NaN.

    Only headers are read here. Each worker opens the file and reads its own chunks, so it must
    see the file at the same absolute path.

    Parameters
    ----------
    var
        Which array, in a file that holds several. `describe` lists them.
    chunks
        Anything that Dask accepts. ``"auto"`` lines up with the stored chunks, within Dask's
        ``array.chunk-size``. A size such as ``"8MiB"`` does the same within that size.
    shape, dtype, offset
        For raw binary only: the array's shape in C order, its dtype, and the bytes before it.

    Raises
    ------
    OSError
        If the file is missing, truncated, damaged, pickled or in another format. Damage within
        the data raises when that chunk is computed.
    ValueError
        If ``var`` is needed or unknown, or there would be more than 1,000,000 chunks.
    ModuleNotFoundError
        If the format's library is not installed.
    """
    contents = read_contents(path, shape, dtype, offset)
    variable = contents.select(var)
    return to_dask_array(variable.source, chunks, contents.path, variable.stored_chunks)
