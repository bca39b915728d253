"""NumPy's .npy format, versions 1 to 3.

NumPy has no public reader for a version 3 header, so the header is parsed here.
"""

import ast
import math
import os
import re
import sys
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, descr_to_dtype

from mgreduce._files.contents import Contents, single_array
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.stamp import FileVersion

# By version: the width of the header's length field, and the header's encoding.
HEADER_FORMATS = {(1, 0): (2, "latin1"), (2, 0): (4, "latin1"), (3, 0): (4, "utf8")}
# Room for some 10,000 record fields. Parsing takes far more memory than the text does.
MAX_HEADER_BYTES = 2**18
MAX_DIMENSIONS = 64


def is_npy(head: bytes) -> bool:
    return head.startswith(MAGIC_PREFIX)


def read_npy(path: Path) -> Contents:
    return single_array(path, "NumPy .npy", open_npy(path))


def open_npy(path: Path) -> ContiguousSource:
    with path.open("rb") as file:
        # Before the header is read, so that any later change shows.
        version = FileVersion.of(os.fstat(file.fileno()))
        header = _read_header(file, path)
        offset = file.tell()
    try:
        shape, dtype, fortran_order = _parse_header(header)
    except (ValueError, TypeError, LookupError, OverflowError) as error:
        raise UnreadableFileError(f"{path} has a damaged .npy header: {error}") from error
    if dtype.hasobject:
        raise UnreadableFileError(
            f"{path} holds pickled Python objects, which are never loaded because they can run "
            "code: save the array with a numeric dtype"
        )
    return ContiguousSource(path, version, offset, shape, dtype, "F" if fortran_order else "C")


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


def _parse_header(header: str) -> tuple[tuple[int, ...], np.dtype, bool]:
    fields = _evaluate(header)
    if not isinstance(fields, dict) or fields.keys() != {"descr", "fortran_order", "shape"}:
        raise ValueError("it must hold exactly descr, fortran_order and shape")
    shape, fortran_order = fields["shape"], fields["fortran_order"]
    if not isinstance(fortran_order, bool):
        raise ValueError("fortran_order is neither True nor False")
    if not isinstance(shape, tuple) or not all(type(n) is int and n >= 0 for n in shape):
        raise ValueError("the shape is not a tuple of lengths")
    if len(shape) > MAX_DIMENSIONS or math.prod(n or 1 for n in shape) > sys.maxsize:
        raise ValueError("the shape is larger than any array's")
    try:
        dtype = descr_to_dtype(fields["descr"])
    except SyntaxError as error:
        raise ValueError("descr is not a dtype") from error
    if dtype.shape:
        raise ValueError("the dtype is itself an array")
    return shape, dtype, fortran_order


def _evaluate(header: str) -> Any:
    # Python 2 wrote lengths such as 200L.
    for text in (header, re.sub(r"(?<=\d)L(?=\s*[,)])", "", header)):
        try:
            return ast.literal_eval(text)
        except (SyntaxError, ValueError, MemoryError, RecursionError):
            continue
    raise ValueError("it is not a Python literal")
