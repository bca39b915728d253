"""MRC and CCP4 maps, plain or gzipped. mrcfile parses the header."""

from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.contents import Contents, single_array
from mgreduce._files.gzipped import open_run, read_head
from mgreduce._files.libraries import import_for
from mgreduce._files.stamp import Stamp

HEADER_BYTES = 1024
AXES = {1: "x", 2: "y", 3: "z"}


def is_mrc(head: bytes) -> bool:
    return head[208:211] == b"MAP" and head[211:212] in (b" ", b"\0")


def read_mrc(path: Path) -> Contents:
    mrcfile = import_for(path, "mrcfile")
    stamp = Stamp.of(path)
    head, gzipped = read_head(path)
    if len(head) < HEADER_BYTES:
        raise ValueError("it ends within its header")
    # Not mrcfile.open, which allocates whatever size is claimed for the extended header.
    layout = mrcfile.dtypes.HEADER_DTYPE.newbyteorder(_byte_order(head))
    header = np.frombuffer(head, layout, count=1).reshape(()).view(np.recarray)
    if header.nsymbt < 0:
        raise ValueError(f"it claims an extended header of {header.nsymbt} bytes")
    shape = tuple(map(int, mrcfile.utils.data_shape_from_header(header)))
    dtype = mrcfile.utils.data_dtype_from_header(header)
    source = open_run(stamp, gzipped, HEADER_BYTES + int(header.nsymbt), shape, dtype, "C")
    return single_array(path, "MRC", source, _axes(header)[-len(shape) :])


def _byte_order(head: bytes) -> str:
    """The machine stamp is often blank or wrong. The mode and the axis codes are small numbers."""
    small = np.frombuffer(head[12:16] + head[64:76], "<u4")
    if small.any():
        return "<" if small.max() <= small.byteswap().max() else ">"
    return ">" if head[212] == 0x11 else "<"


def _axes(header: Any) -> tuple[str | None, ...]:
    """Names for volumes, sections, rows and columns."""
    codes = [int(header.maps), int(header.mapr), int(header.mapc)]
    if sorted(codes) != sorted(AXES):
        return (None,) * 4
    return (None, *(AXES[code] for code in codes))
