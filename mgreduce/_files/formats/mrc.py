"""MRC and CCP4 maps, plain or gzipped. mrcfile parses the header."""

import math
import struct
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.affine import Affine, stated_affine
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import UnreadableFileError
from mgreduce._files.formats.gzipped import open_unchunked, read_head
from mgreduce._files.libraries import import_for
from mgreduce._files.spacing import Spacing, stated_spacing
from mgreduce._files.stamp import Stamp

HEADER_BYTES = 1024
AXES = {1: "x", 2: "y", 3: "z"}
# mrcfile has no dtype for these.
UNREAD_MODES = {3: "complex 16-bit integers", 16: "RGB", 101: "4-bit values"}
# IMOD puts its stamp and a word of flags in the header's spare bytes.
IMOD_OFFSET, IMOD_STAMP, IMOD_SIGNED, IMOD_4_BIT = 152, 1146047817, 1, 16


def is_mrc(head: bytes, file_size: int | None) -> bool:
    """`file_size` is None for a compressed file."""
    if head[208:212] in (b"MAP ", b"MAP\0"):
        return True
    if len(head) < HEADER_BYTES:
        return False
    # Old files have no mark. Their axis codes and their exact size tell them from raw binary.
    words = struct.unpack_from(f"{_byte_order(head)}24i", head)
    lengths, codes, start = words[:3], words[16:19], HEADER_BYTES + words[23]
    sizes = [start + math.prod(lengths) * itemsize for itemsize in (1, 2, 4, 8)]
    return sorted(codes) == sorted(AXES) and min(lengths) > 0 and file_size in (None, *sizes)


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
    if kind := UNREAD_MODES.get(int(header.mode)):
        raise UnreadableFileError(
            f"{path} is MRC of mode {header.mode}, {kind}, which is not read: convert it to mode 2"
        )
    shape = tuple(map(int, mrcfile.utils.data_shape_from_header(header)))
    dtype = mrcfile.utils.data_dtype_from_header(header)
    doubt = None
    if header.mode == 0:
        mark, flags = struct.unpack_from(f"{_byte_order(head)}2i", head, IMOD_OFFSET)
        by_imod = mark == IMOD_STAMP
        # Bytes are signed in the standard, but older programs wrote unsigned ones.
        unsigned = (
            not flags & IMOD_SIGNED if by_imod else header.dmin >= 0 and 127 < header.dmax < 256
        )
        dtype = np.dtype("u1" if unsigned else "i1")
        if by_imod and flags & IMOD_4_BIT:
            doubt = "holds two 4-bit values in each byte: convert it to mode 0 or 2"
    source = open_unchunked(stamp, gzipped, HEADER_BYTES + int(header.nsymbt), shape, dtype, "C")
    axes = _axes(header)[-len(shape) :]
    spacings = tuple(map(_voxel_size(header).get, axes))
    variable = Variable(
        UNNAMED, source, axes, doubt=doubt, spacings=spacings, affine=_affine(header, axes)
    )
    return Contents(path, "MRC", [variable])


def _voxel_size(header: Any) -> dict[str | None, Spacing | None]:
    """The voxel's size by axis name. The header gives x, y and z, whatever the stored order."""
    with np.errstate(all="ignore"):
        steps = {x: header.cella[x] / np.float32(header[f"m{x}"]) for x in AXES.values()}
    # Programs that know of no size make the cell as large as its sampling.
    if all(step == 1 for step in steps.values()):
        return {}
    return {axis: stated_spacing(step, "Å") for axis, step in steps.items()}


def _affine(header: Any, axes: tuple[str | None, ...]) -> Affine | None:
    """A map starts at its origin, or if that is 0 at the first column, row and section it holds."""
    sizes, directions = _voxel_size(header), list(AXES.values())
    steps = np.array([size.step if (size := sizes.get(name)) else 0.0 for name in directions])
    starts = dict(
        zip(_axes(header)[1:], (header.nzstart, header.nystart, header.nxstart), strict=True)
    )
    first = np.array([starts.get(name, 0) for name in directions])
    origin = np.array([header.origin[name] for name in directions])
    if not sizes and (first.any() or origin.any()):
        steps[:] = 1
    along = [steps * [name == axis for name in directions] for axis in axes]
    return stated_affine(directions, ["Å"] * 3, origin if origin.any() else first * steps, along)


def _byte_order(head: bytes) -> str:
    """The order in which the mode and axis codes are small. The machine stamp is often wrong."""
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
