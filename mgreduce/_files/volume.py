"""`open_volume`: pick a file's reader by its content."""

import os
from pathlib import Path
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.npy import is_npy, open_npy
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
    """Open a .npy file as a lazy Dask array, in the native byte order.

    Only the header is read here. Each worker opens the file and reads its own chunks, so it must
    see the file at the same absolute path.

    Parameters
    ----------
    chunks
        Anything that Dask accepts. ``"auto"`` gives contiguous runs of the file, each at most
        Dask's ``array.chunk-size``.
    var, shape, dtype, offset
        Refused for a .npy file, which holds one array and describes it itself.

    Raises
    ------
    OSError
        If the file is missing, truncated, damaged, pickled or in another format.
    """
    # Workers may have another working directory.
    path = Path(path).expanduser().resolve()
    path.stat()  # A missing file raises here, under its own name.
    if not (path.is_file() and is_npy(path)):
        raise UnreadableFileError(f"{path} is not a .npy file, the format that open_volume reads")
    layout = {"var": var, "shape": shape, "dtype": dtype, "offset": offset or None}
    if unused := [name for name, value in layout.items() if value is not None]:
        raise ValueError(
            f"{path} is a .npy file, which holds one array and describes it itself: "
            f"leave out {', '.join(unused)}"
        )
    return to_dask_array(open_npy(path), chunks)
