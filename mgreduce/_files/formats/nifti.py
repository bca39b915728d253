"""NIfTI 1 and 2 in a single file, plain or gzipped. nibabel parses the header."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from mgreduce._files.affine import Affine, stated_affine
from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.decoded import DecodedSource
from mgreduce._files.formats.gzipped import open_unchunked, read_head
from mgreduce._files.libraries import import_for
from mgreduce._files.spacing import Spacing, stated_spacing
from mgreduce._files.stamp import Stamp

AXES = "xyztuvw"
# The codes in xyzt_units, whose low three bits are for space and next three for time.
UNITS = {1: "m", 2: "mm", 3: "µm", 8: "s", 16: "ms", 24: "µs", 32: "Hz", 40: "ppm", 48: "rad/s"}


def is_nifti(head: bytes) -> bool:
    return head[344:348] == b"n+1\0" or _is_version_2(head)


def is_header_of_a_pair(head: bytes) -> bool:
    return head[344:348] == b"ni1\0" or head[4:8] == b"ni2\0"


def _is_version_2(head: bytes) -> bool:
    return head[4:8] == b"n+2\0"


def read_nifti(path: Path) -> Contents:
    nibabel = import_for(path, "nibabel")
    stamp = Stamp.of(path)
    head, gzipped = read_head(path)
    version, parse = (2, nibabel.Nifti2Header) if _is_version_2(head) else (1, nibabel.Nifti1Header)
    # The checks would log complaints about geometry that the values don't depend on.
    header = parse(head[: parse.sizeof_hdr], check=False)
    if header["sizeof_hdr"] != parse.sizeof_hdr or not 1 <= header["dim"][0] <= len(AXES):
        raise ValueError("its header has a wrong size or number of axes")
    shape, dtype = tuple(map(int, header.get_data_shape())), header.get_data_dtype()
    if not dtype.itemsize:
        raise ValueError(f"its data type, code {header['datatype']}, has no NumPy dtype")
    # The standard reads a smaller offset as the first byte after the header.
    offset = max(header.get_data_offset(), parse.single_vox_offset)
    source, axes = (
        open_unchunked(stamp, gzipped, offset, shape, dtype, "F"),
        tuple(AXES[: len(shape)]),
    )
    spacings, affine = _spacings(header)[: len(shape)], _affine(header, len(shape))
    # The standard leaves RGB and RGBA unscaled.
    slope, intercept = (None, 0) if dtype.names else header.get_slope_inter()
    if slope is not None and (slope, intercept) != (1, 0):
        source = DecodedSource(source, np.result_type(np.float64, dtype), slope, intercept)
    variables = [Variable(UNNAMED, source, axes, spacings=spacings, affine=affine)]
    if dtype.names:
        # Statistics take numbers, and not records.
        samples = open_unchunked(stamp, gzipped, offset, (len(dtype.names), *shape), dtype[0], "F")
        colours = variables[0].with_first_axis("s", samples)
        variables.append(replace(colours, name="rgb", auxiliary=True))
    return Contents(path, f"NIfTI {version}", variables)


def _affine(header: Any, ndim: int) -> Affine | None:
    """The sform, or else the qform. With a code of 0 for both, the file states no place."""
    if header["sform_code"] > 0:
        matrix = header.get_sform()
    elif header["qform_code"] > 0:
        header = header.copy()
        # The standard reads a handedness of 0 as 1, and nibabel refuses it.
        header["pixdim"][:4] = (-1 if header["pixdim"][0] < 0 else 1, *abs(header["pixdim"][1:4]))
        try:
            matrix = header.get_qform()
        except ValueError:  # Its quaternion is no rotation.
            return None
    else:
        return None
    steps = np.zeros((len(AXES), 3))
    steps[:3] = matrix[:3, :3].T
    unit = UNITS.get(int(header["xyzt_units"]) & 0o07)
    return stated_affine("xyz", [unit] * 3, matrix[:3, 3], steps[:ndim])


def _spacings(header: Any) -> tuple[Spacing | None, ...]:
    code = int(header["xyzt_units"])
    units = [UNITS.get(code & 0o07)] * 3 + [UNITS.get(code & 0o70)] + [None] * 3
    return tuple(map(stated_spacing, header["pixdim"][1:], units))
