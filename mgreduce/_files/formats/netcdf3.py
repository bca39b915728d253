"""NetCDF 3, classic and with 64-bit offsets. SciPy parses the header."""

import math
import mmap
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.dtypes import native
from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.contents import Contents, Variable
from mgreduce._files.errors import printable
from mgreduce._files.formats import cf
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.libraries import import_for
from mgreduce._files.source import StoredArray
from mgreduce._files.stamp import Stamp

FORMAT = "NetCDF 3"
VARIABLES_TAG = 11
# In place of the number of records, in a file that was written as a stream.
UNCOUNTED = 2**32 - 1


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

    @property
    def grain(self) -> tuple[int, ...]:
        return (1,) * len(self.shape)

    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        return join_stored_chunks(self.shape, self.grain, self.dtype.itemsize, max_bytes)

    def read(self, slices: tuple[slice, ...]) -> np.ndarray:
        with self.stamp.reading(FORMAT), self.stamp.path.open("rb") as file:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            whole = np.ndarray(self.shape, self.stored_dtype, mapped, self.offset, self.strides)
            return np.array(whole[slices], self.dtype)


class _Entry(NamedTuple):
    """A variable in the header, as SciPy's `_read_var` gives it."""

    name: str
    dimensions: tuple[str, ...]
    # The unlimited axis comes first, as None.
    shape: tuple[Any, ...]
    attributes: dict[str, Any]
    typecode: str
    itemsize: int
    dtype: str
    offset: int
    # It has 32 bits, so it is wrong for a large variable.
    claimed_bytes: int

    @property
    def has_records(self) -> bool:
        return None in self.shape[:1]

    @property
    def run_bytes(self) -> int:
        """The size of one record, or of the whole if it has none."""
        return math.prod(self.shape[self.has_records :]) * self.itemsize


def read_netcdf3(path: Path) -> Contents:
    stamp = Stamp.of(path)
    entries, records = _read_header(path)
    runs = [entry.run_bytes for entry in entries if entry.has_records]
    # Each run is padded to 4 bytes, unless it is the only one.
    step = runs[0] if len(runs) == 1 else sum(run + -run % 4 for run in runs)
    if records == UNCOUNTED and runs:
        records = (stamp.version.size - min(e.offset for e in entries if e.has_records)) // step
    found, refused = [], {}
    for entry in entries:
        name, source = _name(entry.name), _source(stamp, entry, records, step)
        if source.dtype.kind == "S":
            refused[name] = "holds text, not numbers"
        else:
            axes = tuple(map(_name, entry.dimensions))
            unlimited = (0,) if entry.has_records else ()
            found.append((Variable(name, source, axes, unlimited=unlimited), entry.attributes))
    return cf.apply_conventions(path, FORMAT, found, refused)


def _read_header(path: Path) -> tuple[list[_Entry], int]:
    """The variables and the number of records.

    SciPy's own objects fail on records of 2 GiB, and let an attribute called "data" or "mode"
    replace their state. So only its parsing is used.
    """

    class Header(import_for(path, "scipy.io").netcdf_file):  # type: ignore[misc]
        def _unpack_int(self) -> int:
            return super()._unpack_int() % 2**32  # Lengths have no sign.

        def _read_gatt_array(self) -> None:
            self._read_att_array()

        def _read_var_array(self) -> None:
            if (tag := self._unpack_int()) not in (0, VARIABLES_TAG):
                raise ValueError(f"its list of variables has the tag {tag}")
            self.entries = [_Entry(*self._read_var()) for _ in range(self._unpack_int())]

    with path.open("rb") as file:
        header = Header(file)
        return header.entries, header._recs


def _name(latin1: str) -> str:
    """Names are UTF-8, which SciPy reads as Latin-1."""
    return printable(latin1.encode("latin1"))


def _source(stamp: Stamp, entry: _Entry, records: int, step: int) -> StoredArray:
    dtype, offset, shape = np.dtype(entry.dtype), int(entry.offset), entry.shape
    if entry.has_records:
        shape = (records, *shape[1:])
        if not records:
            offset = 0
        elif records > 1 and step > entry.run_bytes:
            if offset + (records - 1) * step + entry.run_bytes > stamp.version.size:
                raise ValueError("its header claims more data than it holds")
            inner = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(1, len(shape))]
            return RecordSource(stamp, offset, shape, (step, *inner), dtype)
    return ContiguousSource(stamp.path, stamp.version, offset, shape, dtype, "C")
