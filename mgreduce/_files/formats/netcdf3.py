"""NetCDF 3: classic, with 64-bit offsets, and with 64-bit data (CDF-5).

The header is parsed here. SciPy reads no CDF-5, and the netCDF C library does not say where a
variable lies, is not thread-safe, and reads zeros past the end of a truncated file.
"""

import math
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from mgreduce._files.contents import Contents, Variable
from mgreduce._files.errors import printable
from mgreduce._files.formats import cf
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.stamp import Stamp

FORMAT = "NetCDF 3"
DIMENSIONS_TAG, VARIABLES_TAG, ATTRIBUTES_TAG = 10, 11, 12
# By the format's type codes.
DTYPES = dict(enumerate(("i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"), 1))


def is_netcdf3(head: bytes) -> bool:
    return head.startswith((b"CDF\x01", b"CDF\x02", b"CDF\x05"))


class _HeaderVariable(NamedTuple):
    name: str
    axes: tuple[str, ...]
    # The unlimited axis comes first, with a length of 0.
    shape: tuple[int, ...]
    attributes: dict[str, Any]
    dtype: np.dtype
    offset: int

    @property
    def has_records(self) -> bool:
        return 0 in self.shape[:1]

    @property
    def record_bytes(self) -> int:
        """The size of one record, or of the whole if it has none."""
        return math.prod(self.shape[self.has_records :]) * self.dtype.itemsize


class _Header:
    """Reads the header's fields in turn. Numbers are big-endian, and all is padded to 4 bytes."""

    def __init__(self, file: BinaryIO, file_size: int) -> None:
        self._file, self._file_size = file, file_size
        self.version = self._bytes(4)[3]
        self._count_width = 8 if self.version == 5 else 4
        self.records = self._number()
        # A file that was written as a stream has all ones in place of that number.
        self.is_streamed = self.records == 256**self._count_width - 1
        self._dimensions = [(self._name(), self._number()) for _ in self._list(DIMENSIONS_TAG)]
        self._attributes()
        self.entries = [self._entry() for _ in self._list(VARIABLES_TAG)]

    def _entry(self) -> _HeaderVariable:
        name = self._name()
        dimensions = [self._dimensions[self._number()] for _ in range(self._number())]
        axes, shape = zip(*dimensions, strict=True) if dimensions else ((), ())
        attributes, dtype = self._attributes(), self._dtype()
        self._number()  # The size in bytes, which overflows for a large variable.
        offset = self._number(4 if self.version == 1 else 8)
        return _HeaderVariable(name, axes, shape, attributes, dtype, offset)

    def _attributes(self) -> dict[str, Any]:
        return {self._name(): self._value() for _ in self._list(ATTRIBUTES_TAG)}

    def _value(self) -> Any:
        dtype = self._dtype()
        data = self._bytes(self._number() * dtype.itemsize)
        return data.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(data, dtype)

    def _list(self, tag: int) -> range:
        if (stated := self._number(4)) not in (0, tag):
            raise ValueError(f"a list in its header has the tag {stated}, and not {tag}")
        return range(self._number())

    def _dtype(self) -> np.dtype:
        return np.dtype(">" + DTYPES[self._number(4)])

    def _name(self) -> str:
        return printable(self._bytes(self._number()).rstrip(b"\0"))

    def _number(self, width: int | None = None) -> int:
        return int.from_bytes(self._bytes(width or self._count_width))

    def _bytes(self, count: int) -> bytes:
        if count > self._file_size - self._file.tell():
            raise ValueError("it ends within its header")
        return self._file.read(count + -count % 4)[:count]


def read_netcdf3(path: Path) -> Contents:
    stamp = Stamp.of(path)
    with path.open("rb") as file:
        header = _Header(file, stamp.size)
    entries, records = header.entries, header.records
    sizes = [entry.record_bytes for entry in entries if entry.has_records]
    # Each variable's record is padded to 4 bytes, unless only one variable has records.
    step = sizes[0] if len(sizes) == 1 else sum(size + -size % 4 for size in sizes)
    if header.is_streamed and sizes:
        records = (stamp.size - min(e.offset for e in entries if e.has_records)) // step
    variables, refused = [], {}
    for entry in entries:
        name, source = entry.name, _source(stamp, entry, records, step)
        if source.dtype.kind == "S":
            refused[name] = "holds text, not numbers"
        else:
            unlimited = (0,) if entry.has_records else ()
            variable = Variable(name, source, entry.axes, unlimited=unlimited)
            variables.append((variable, entry.attributes))
    format_name = f"{FORMAT} (CDF-5)" if header.version == 5 else FORMAT
    return cf.apply_conventions(path, format_name, variables, refused)


def _source(stamp: Stamp, entry: _HeaderVariable, records: int, step: int) -> ContiguousSource:
    """`step` is the number of bytes from each record to the next."""
    if not entry.has_records:
        return ContiguousSource(stamp, entry.offset, entry.shape, entry.dtype, "C")
    # With no records, the offset may lie beyond the end of the file.
    offset, gap = (entry.offset, step - entry.record_bytes) if records else (0, 0)
    return ContiguousSource(stamp, offset, (records, *entry.shape[1:]), entry.dtype, "C", gap)
