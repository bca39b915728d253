"""Raw binary, whose layout the caller gives."""

import math
import operator
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from mgreduce._files.contents import UNNAMED, Contents, Variable
from mgreduce._files.errors import printable
from mgreduce._files.formats.contiguous import ContiguousSource
from mgreduce._files.keyword_spelling import spelled
from mgreduce._files.stamp import Stamp


def read_raw(path: Path, shape: tuple[int, ...], dtype: DTypeLike, offset: int) -> Contents:
    try:
        lengths = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        stored, offset = np.dtype(dtype), operator.index(offset)
    except (TypeError, SyntaxError) as error:
        raise ValueError(f"{printable(path)}: wrong shape, dtype or offset: {error}") from error
    if min((offset, *lengths)) < 0:
        raise ValueError(f"{printable(path)}: shape and offset cannot be negative")
    if stored.hasobject or stored.shape or not stored.itemsize:
        raise ValueError(f"{printable(path)}: raw binary cannot have dtype {stored}")
    source = ContiguousSource(Stamp.of(path), offset, lengths, stored, "C")
    doubt = None
    if unread := source.stamp.size - offset - math.prod(lengths) * stored.itemsize:
        doubt = (
            f"has {unread:,} bytes after an array of shape {lengths} and dtype {stored}: "
            f"check {spelled('shape')}, {spelled('dtype')} and {spelled('offset')}"
        )
    variable = Variable(UNNAMED, source, (None,) * len(lengths), doubt=doubt)
    return Contents(path, "raw binary", [variable])
