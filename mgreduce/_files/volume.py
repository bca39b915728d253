"""`open_volume`: whatever a caller names, one file or several, as a Dask array."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask.array as da
from numpy.typing import DTypeLike

from mgreduce._core.stored import Decoder
from mgreduce._files.addresses import Address
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.decoding import decoded_as, raw_advice
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.choice import read_file, resolved
from mgreduce._files.joining.join import joined
from mgreduce._files.names import Names, named_files
from mgreduce._files.source import files_behind, to_dask_array


def open_volume(
    path: Names,
    *,
    var: str | None = None,
    chunks: Any = "auto",
    shape: tuple[int, ...] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    valid_range: bool = True,
    raw: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    decode: Decoder = "cpu",
) -> da.Array:
    """Open an array in one file or several as a lazy Dask array, in the native byte order.

    The file's content tells its format: .npy, Zarr, HDF5, NetCDF, TIFF, a folder of TIFF slices,
    NIfTI or MRC. Scale and offset are applied. Values that the file marks as missing, by a fill
    value, a valid range or a mask, become NaN.

    Only headers are read here, and the coordinates of several files. Each worker opens the file
    and reads its own chunks, so it must see the file at the same absolute path.

    Parameters
    ----------
    path
        A name, a pattern such as ``"sst_*.nc"``, the address of a remote Zarr store, or a list of
        those. Several files join along their time or record axis, in the order of its coordinate.
        Without such an axis they stack on a new first one. A list keeps its order there, and a
        pattern's matches go by a scalar time or level, or else by the numbers in their names.
        Files must lie in the same place, if they say where they lie.
    var
        Which array, in a file that holds several. `describe` lists them.
    chunks
        Anything that Dask accepts. ``"auto"`` lines up with the stored chunks, within Dask's
        ``array.chunk-size``. A size such as ``"8MiB"`` does the same within that size.
    shape, dtype, offset
        For raw binary only: the array's shape in C order, its dtype, and the bytes before it.
    valid_range
        Whether values outside a variable's ``valid_range``, ``valid_min`` or ``valid_max`` become
        NaN. False skips only that step, so it also opens a variable whose range is faulty.
    raw
        Whether to give the values as they are stored, with no scale, offset, fill value, valid
        range or mask. It also opens a file that is refused because its values are ambiguous.
    storage_options
        For a remote address: fsspec's options, such as credentials.
    decode
        Where compressed chunks are decoded. ``"gpu"`` needs nvCOMP, and is only for files that you
        know to be intact: on a damaged one, nvCOMP may give wrong values or overwrite other arrays.
        Reductions then run on the GPU too. A file with nothing to decode, such as .npy, ignores it.

    Raises
    ------
    OSError
        If the file is missing, truncated, damaged, pickled or in another format, if several don't
        fit together, if its values are ambiguous, or if an address cannot be reached. Damage
        within the data, a fill value that may also be data, and a download that fails raise when
        that chunk is computed.
    ValueError
        If ``var`` is needed or unknown, if there would be more than 1,000,000 chunks, or if
        ``decode`` is ``"gpu"`` and only the format's own library can read the array.
    ModuleNotFoundError
        If the format's library is not installed.

    >>> np.save("volume.npy", np.ones((4, 3), "u2"))
    >>> mgreduce.sum(mgreduce.open_volume("volume.npy"), axis=0).compute()
    array([4, 4, 4], dtype=uint64)
    """
    layout: dict[str, Any] = {"shape": shape, "dtype": dtype, "offset": offset}
    contents = read_contents(
        path, var=var, valid_range=valid_range, raw=raw, storage_options=storage_options, **layout
    )
    variable = choose_variable(contents, var)
    return to_dask_array(variable.source, chunks, contents.path, variable.stored_chunks, decode)


def read_contents(
    names: Names,
    *,
    var: str | None = None,
    shape: tuple[int, ...] | None = None,
    dtype: DTypeLike | None = None,
    offset: int = 0,
    valid_range: bool = True,
    raw: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> Contents:
    """The keywords are those of `open_volume`."""
    (head, *others), ranks, is_series = named_files(names, storage_options)

    def read(file: Path | Address) -> Contents:
        return decoded_as(read_file(file, shape, dtype, offset), var, raw, valid_range)

    first = read(head)
    if not is_series:
        return first
    # Each file of an OME-TIFF set opens as all of them, so a join would repeat every value.
    linked = {path for variable in first.variables for path in files_behind(variable.source)}
    linked -= {first.path}
    for other in others:
        if linked and isinstance(other, Path) and resolved(other) in linked:
            raise UnreadableFileError(f"{first.path} already includes {other}: open it alone")
    return joined([first, *map(read, others)], ranks)


def choose_variable(contents: Contents, var: str | None) -> Variable:
    """The variable to read. Raises `UnreadableFileError` if its values are in doubt."""
    variable = contents.select(var)
    if variable.doubt:
        subject = str(contents.path)
        if variable.name != UNNAMED or len(contents.variables) > 1:
            subject += f": variable '{variable.name}'"
        raise UnreadableFileError(f"{subject} {variable.doubt}. {raw_advice()}")
    if variable.verify:
        variable.verify()
    return variable
