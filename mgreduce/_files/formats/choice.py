"""Pick a file's reader by its content."""

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from numpy.typing import DTypeLike

from mgreduce._files.addresses import Address
from mgreduce._files.contents import Contents
from mgreduce._files.errors import MissingFileError, UnreadableFileError, blamed_on, printable
from mgreduce._files.formats import mrc, netcdf3, nifti, npy
from mgreduce._files.formats.gzipped import read_head
from mgreduce._files.formats.hdf5.reader import is_hdf5, read_hdf5
from mgreduce._files.formats.raw import read_raw
from mgreduce._files.formats.tiff.folder import read_tiff_folder
from mgreduce._files.formats.tiff.reader import is_tiff, read_tiff
from mgreduce._files.formats.zarr.reader import is_zarr, read_zarr
from mgreduce._files.formats.zarr.stores import is_zipped_zarr, read_remote_zarr, read_zipped_zarr
from mgreduce._files.keyword_spelling import raw_keywords, spelled

PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")

ZIP_START = b"PK\x03\x04"
ARCHIVES = {
    b"BZh": "a bzip2",
    b"\xfd7zXZ\0": "an xz",
    b"\x28\xb5\x2f\xfd": "a Zstandard",
}

# A format's name in messages, and its reader.
Format = tuple[str, Callable[[Path], Contents]]


def read_file(
    path: Path | Address, shape: tuple[int, ...] | None, dtype: DTypeLike | None, offset: int
) -> Contents:
    """Lists a file's arrays. `shape`, `dtype` and `offset` are only allowed for raw binary."""
    layout = {"shape": shape, "dtype": dtype, "offset": offset or None}
    given = ", ".join(spelled(name) for name, value in layout.items() if value is not None)
    if isinstance(path, Address):
        if given:
            raise ValueError(
                f"{path} is a remote address, where only Zarr is read: leave out {given}"
            )
        return read_remote_zarr(path)
    # Workers may have another working directory.
    named, path = path, resolved(path)
    if not path.exists():
        raise MissingFileError(f"{path} does not exist")
    if shape is not None and dtype is not None and offset and path.is_file():
        # The caller skips any header on purpose.
        return read_raw(path, shape, dtype, offset)
    with blamed_on(path, "an array"):
        detected = _format_of(path, named)
    if detected is None:
        if shape is not None and dtype is not None:
            return read_raw(path, shape, dtype, offset)
        if given:
            raise ValueError(f"{printable(path)} needs both {raw_keywords()} to be read as raw")
        raise _unknown_format(path)
    name, read = detected
    if given:
        raise ValueError(f"{printable(path)} is {name}, which describes itself: leave out {given}")
    with blamed_on(path, name):
        return read(path)


def resolved(path: str | os.PathLike[str]) -> Path:
    # Path's own methods raise RuntimeError for a name such as ~draft.tif, or a loop of links.
    return Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111


def _format_of(path: Path, named: Path) -> Format | None:
    if path.is_dir():
        if is_zarr(path):
            return "Zarr", read_zarr
        return "a folder of TIFF slices", read_tiff_folder
    if not path.is_file():
        raise UnreadableFileError(f"{path} is neither a regular file nor a folder")
    head, gzipped = read_head(path)
    if not gzipped:
        if npy.is_npy(head):
            return ".npy", npy.read_npy
        if netcdf3.is_netcdf3(head):
            return "NetCDF 3", netcdf3.read_netcdf3
        if is_tiff(head):
            return "TIFF", partial(read_tiff, named=named)
        if head.startswith(ZIP_START) and is_zipped_zarr(path):
            return "Zarr", read_zipped_zarr
        if is_hdf5(path):
            return "HDF5", read_hdf5
    if nifti.is_nifti(head):
        return "NIfTI", nifti.read_nifti
    if mrc.is_mrc(head, None if gzipped else path.stat().st_size):
        return "MRC", mrc.read_mrc
    return None


def _unknown_format(path: Path) -> UnreadableFileError:
    head, gzipped = read_head(path)
    if head.startswith(PICKLE_STARTS):
        return UnreadableFileError(
            f"{path} holds pickled Python objects, which are never loaded because they can run "
            "code: save the array as .npy"
        )
    if nifti.is_header_of_a_pair(head):
        return UnreadableFileError(
            f"{path} is the header of a NIfTI pair, .hdr with .img: save the image as one .nii"
        )
    if gzipped:
        return UnreadableFileError(
            f"{path} is a gzip archive: unpack it first. Only NIfTI and MRC are read through "
            "gzip, and here no whole header of either was found"
        )
    if head.startswith(ZIP_START):
        return UnreadableFileError(
            f"{path} is a zip archive that is truncated, or holds no Zarr store: unpack it first"
        )
    for start, kind in ARCHIVES.items():
        if head.startswith(start):
            return UnreadableFileError(f"{path} is {kind} archive: unpack it first")
    cause = "truncated, damaged or in an unknown format" if head else "empty"
    return UnreadableFileError(
        f"{path} is {cause}. The formats are .npy, Zarr, HDF5, NetCDF, TIFF, NIfTI and MRC, "
        f"and raw binary if {raw_keywords()} are given"
    )
