"""NetCDF 3 with 64-bit data (CDF-5), which only the netCDF C library reads."""

import mmap
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._core.unread import box_shape
from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.errors import printable
from mgreduce._files.formats import cf
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp

FORMAT = "NetCDF 3 (CDF-5)"
# The C library is not thread-safe, even across files. Whatever else calls it must hold this too.
NETCDF_LOCK = threading.RLock()
MAX_BYTES_COPIED = 2**24


def is_cdf5(head: bytes) -> bool:
    return head.startswith(b"CDF\x05")


def name_for_netcdf(file: IO[bytes]) -> str:
    """The library takes a backslash in a path for a slash, and refuses one that isn't UTF-8."""
    return file.name if os.name == "nt" else f"/dev/fd/{file.fileno()}"


@dataclass(frozen=True)
class Cdf5Source:
    stamp: Stamp
    variable: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __dask_tokenize__(self) -> object:
        return repr(self)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        element = (1,) * len(self.shape)
        return join_stored_chunks(self.shape, element, self.dtype.itemsize, max_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        netcdf = import_for(self.stamp.path, "netCDF4")
        with (
            self.stamp.reading(FORMAT),
            NETCDF_LOCK,
            self.stamp.path.open("rb") as file,
            netcdf.Dataset(name_for_netcdf(file)) as dataset,
        ):
            dataset.set_auto_maskandscale(False)
            values = dataset.variables[self.variable][slices]
            return np.asarray(values, self.dtype).reshape(box_shape(slices))


def read_cdf5(path: Path) -> Contents:
    netcdf = import_for(path, "netCDF4")
    stamp = Stamp.of(path)
    found, refused = [], {}
    with NETCDF_LOCK, path.open("rb") as file, netcdf.Dataset(name_for_netcdf(file)) as dataset:
        _require_whole(netcdf, stamp, dataset)
        for name, stored in dataset.variables.items():
            if stored.dtype.kind == "S":
                refused[printable(name)] = "holds text, not numbers"
                continue
            source = Cdf5Source(stamp, name, stored.shape, native(stored.dtype))
            axes = tuple(map(printable, stored.dimensions))
            attributes = {k: stored.getncattr(k) for k in stored.ncattrs() if cf.is_wanted(k)}
            unlimited = tuple(i for i, axis in enumerate(stored.get_dims()) if axis.isunlimited())
            found.append((Variable(printable(name), source, axes, unlimited=unlimited), attributes))
    return cf.apply_conventions(path, FORMAT, found, refused)


def _require_whole(netcdf: Any, stamp: Stamp, dataset: Any) -> None:
    """The library reads zeros past the end of a file, but fails past the end of memory.

    It also reads ahead of the header, so a small file is padded, with anything but zeros.
    """
    with stamp.path.open("rb") as file:
        content = (
            file.read() + b"\xff" * (stamp.version.size + 2**13)
            if stamp.version.size <= MAX_BYTES_COPIED
            else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        )
    try:
        with netcdf.Dataset("in-memory", memory=content) as twin:
            whole = _last_values(twin) == _last_values(dataset)
    except (OSError, RuntimeError):
        whole = False
    if not whole:
        raise ValueError("its header claims more data than it holds")


def _last_values(dataset: Any) -> list[bytes]:
    dataset.set_auto_maskandscale(False)
    dataset.set_auto_chartostring(False)
    filled = [stored for stored in dataset.variables.values() if 0 not in stored.shape]
    return [np.asarray(stored[(-1,) * stored.ndim]).tobytes() for stored in filled]
