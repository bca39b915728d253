"""Results as a table for people."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

import numpy as np

from mgreduce._files.writers import Blocks, Box, OutputLayout, Put
from mgreduce._files.writers.text import aligned, as_text

MAX_ROWS = 100
ROWS_AT_EACH_END = 10


@contextmanager
def table_to_stream(stream: TextIO, layout: OutputLayout) -> Iterator[Put]:
    """Keeps only the values that it will show."""
    is_cut = layout.size > MAX_ROWS
    ends = np.arange(ROWS_AT_EACH_END)
    positions = np.append(ends, layout.size - 1 - ends[::-1]) if is_cut else np.arange(layout.size)
    indices = [np.unravel_index(position, layout.shape) for position in positions]
    columns = {v.name: np.empty(len(positions), v.dtype) for v in layout.variables}

    def put(box: Box, blocks: Blocks) -> None:
        for row, index in enumerate(indices):
            if all(part.start <= at < part.stop for at, part in zip(index, box, strict=True)):
                inside = tuple(at - part.start for at, part in zip(index, box, strict=True))
                for name, column in columns.items():
                    column[row] = blocks[name][inside]

    yield put
    if not layout.axes:
        stream.write(aligned([(name, *as_text(column)) for name, column in columns.items()]))
        return
    header = (*(axis.name for axis in layout.axes), *columns)
    rows = list(zip(*map(as_text, [*layout.labels(positions), *columns.values()]), strict=True))
    if is_cut:
        rows.insert(ROWS_AT_EACH_END, ("...",) * len(header))
    stream.write(aligned([header, *rows], ">"))
    if is_cut:
        stream.write(f"{layout.size:,} rows, of shape {layout.shape}. -o or --json gives all.\n")
