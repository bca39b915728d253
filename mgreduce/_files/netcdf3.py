"""NetCDF 3, classic and with 64-bit offsets. SciPy parses the header."""

import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._files import cf
from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.contiguous import ContiguousSource
from mgreduce._files.errors import printable
from mgreduce._files.libraries import import_for
from mgreduce._files.source import Source
from mgreduce._files.stamp import Stamp

FORMAT = "NetCDF 3"


def is_netcdf3(head: bytes) -> bool:
    return head.startswith((b"CDF\x01", b"CDF\x02"))


@dataclass(frozen=True)
class RecordSource:
    """A variable along the unlimited axis, whose records alternate with other variables'."""

    stamp: Stamp
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    stored_dtype: np.dtype

    def __dask_tokenize__(self) -> object:
        return repr(self)

    @property
    def dtype(self) -> np.dtype:
        return native(self.stored_dtype)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        element = (1,) * len(self.shape)
        return join_stored_chunks(self.shape, element, self.dtype.itemsize, max_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        with self.stamp.reading(FORMAT), self.stamp.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            whole = np.ndarray(self.shape, self.stored_dtype, mapped, self.offset, self.strides)
            return np.array(whole[slices], self.dtype)


def read_netcdf3(path: Path) -> Contents:
    netcdf_file = import_for(path, "scipy.io").netcdf_file

    class Header(netcdf_file):  # type: ignore[misc, valid-type]
        def __setattr__(self, name: str, value: Any) -> None:
            # SciPy lets a global attribute called "mode" or "variables" replace its own state.
            if not isinstance(value, bytes | np.generic) or name not in vars(self):
                super().__setattr__(name, value)

        def __del__(self) -> None:
            """The map goes with its last view. SciPy would warn about those still alive."""

    stamp = Stamp.of(path)
    found, refused = [], {}
    with path.open("rb") as file:
        for raw_name, stored in Header(file, mmap=True).variables.items():
            name = _name(raw_name)
            if stored.data.dtype.kind == "S":
                refused[name] = "holds text, not numbers"
                continue
            axes = tuple(map(_name, stored.dimensions))
            attributes = {k: getattr(stored, k) for k in cf.ATTRIBUTES if hasattr(stored, k)}
            found.append((Variable(name, _source(stamp, stored.data), axes), attributes))
    return cf.apply_conventions(path, FORMAT, found, refused)


def _name(latin1: str) -> str:
    """Names are UTF-8, which SciPy reads as Latin-1."""
    return printable(latin1.encode("latin1"))


def _source(stamp: Stamp, view: np.ndarray) -> Source:
    """Find a variable in the file from where SciPy's view of it lies in the memory map."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    offset = view.ctypes.data - whole.ctypes.data if view.size else 0
    if view.flags.c_contiguous:
        return ContiguousSource(stamp.path, stamp.version, offset, view.shape, view.dtype, "C")
    return RecordSource(stamp, offset, view.shape, view.strides, view.dtype)
