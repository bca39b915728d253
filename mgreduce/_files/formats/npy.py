"""NumPy's .npy format, versions 1 to 3."""

import io
import math
import re
import sys
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, read_array_header_2_0

from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.stamp import Stamp

# By version: the width of the header's length field, and the header's encoding.
HEADER_FORMATS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}
# Room for some 10,000 record fields. Parsing takes far more memory than the text does.
MAX_HEADER_BYTES = 2**18
MAX_DIMENSIONS = 64


def is_npy(head: bytes) -> bool:
    return head.startswith(MAGIC_PREFIX)


def read_npy(path: Path) -> Contents:
    stamp = Stamp.of(path)  # Before the header is read, so that any later change shows.
    with path.open("rb") as file:
        header, offset = _read_header(file, path), file.tell()
    try:
        shape, fortran_order, dtype = _parse_header(header)
    except Exception as error:  # NumPy passes on whatever Python's parser raises.
        raise UnreadableFileError(f"{path} has a damaged .npy header: {error!s:.200}") from error
    if dtype.hasobject:
        raise UnreadableFileError(
            f"{path} holds pickled Python objects, which are never loaded because they can run "
            "code: save the array with a numeric dtype"
        )
    source = ContiguousSource(stamp, offset, shape, dtype, "F" if fortran_order else "C")
    return Contents(path, "NumPy .npy", [Variable(UNNAMED, source, (None,) * len(shape))])


def _read_header(file: BinaryIO, path: Path) -> str:
    def read_exactly(count: int) -> bytes:
        if len(data := file.read(count)) < count:
            raise UnreadableFileError(f"{path} is truncated: it ends within its .npy header")
        return data

    file.seek(len(MAGIC_PREFIX))
    major, minor = read_exactly(2)
    if (major, minor) not in HEADER_FORMATS:
        raise UnreadableFileError(
            f"{path} claims .npy version {major}.{minor}, and only 1.0, 2.0 and 3.0 are known"
        )
    length_width, encoding = HEADER_FORMATS[major, minor]
    length = int.from_bytes(read_exactly(length_width), "little")
    if length > MAX_HEADER_BYTES:
        raise UnreadableFileError(
            f"{path} claims a .npy header of {length:,} bytes, "
            f"and the limit is {MAX_HEADER_BYTES:,}"
        )
    return read_exactly(length).decode(encoding, errors="surrogateescape")


def _parse_header(header: str) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Parses any version's header as version 2, since NumPy has no public reader for 3."""
    # Python 2 wrote lengths such as 200L, at which NumPy warns.
    text = re.sub(r"(?<=\d)L(?=\s*[,)])", "", header).encode("ascii", "backslashreplace")
    stream = io.BytesIO(len(text).to_bytes(4, "little") + text)
    shape, fortran_order, dtype = read_array_header_2_0(stream, max_header_size=len(text))
    if len(shape) > MAX_DIMENSIONS or math.prod(n or 1 for n in shape) > sys.maxsize:
        raise ValueError("the shape is larger than any array's")
    if dtype.shape or min(shape, default=0) < 0:
        raise ValueError("a length is negative, or the dtype is itself an array")
    return shape, fortran_order, dtype
