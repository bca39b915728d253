"""Holds blocks for the formats that must be written from start to end."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from mgreduce._files.writers.flat import FlatArray
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout

MAX_BYTES_IN_MEMORY = 2**22


@dataclass(frozen=True)
class Spool:
    arrays: dict[str, FlatArray]

    def put(self, box: Box, blocks: Blocks) -> None:
        for name, block in blocks.items():
            self.arrays[name].put(box, block)


@contextmanager
def open_spool(layouts: Sequence[OutputLayout], folder: Path | None) -> Iterator[Spool]:
    """A large result goes to a nameless file in `folder`, by default the temporary one."""
    with tempfile.SpooledTemporaryFile(dir=str(folder) if folder else None) as file:
        if sum(layout.nbytes for layout in layouts) > MAX_BYTES_IN_MEMORY:
            file.rollover()
        arrays, offset = {}, 0
        for layout in layouts:
            for variable in layout.variables:
                arrays[variable.name] = FlatArray(file, offset, layout.shape, variable.dtype)
                offset += layout.size * variable.dtype.itemsize
        yield Spool(arrays)
