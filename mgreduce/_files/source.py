"""What every format's reader provides, and how that becomes a Dask array."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._compat.files import from_file
from mgreduce._core.unread import Box, box_shape, layout_of, read_into
from mgreduce._files.chunking import check_stored_chunks, choose_chunks


class StoredArray(ABC):
    """An array in a file. It travels in the graph, so it holds no data and no open handle.

    A subclass is a dataclass, and defines `read`, `read_into` or both.
    """

    # A field in some subclasses, and a property in others.
    shape: Any
    dtype: Any

    @abstractmethod
    def natural_chunk_shape(self, max_bytes: int) -> tuple[int, ...]:
        """The shape of a chunk that is cheap to read."""

    def read(self, slices: Box) -> np.ndarray:
        """The values of a box, laid out in memory as they are quickest to read."""
        outer_first, shape = list(layout_of(self)[1])[::-1], box_shape(slices)
        values = np.empty([shape[axis] for axis in outer_first], self.dtype)
        read_into(self, slices, values := values.transpose(np.argsort(outer_first).tolist()))
        return values

    def __dask_tokenize__(self) -> object:
        """The fields include a stamp, which no other opening of the file shares."""
        return repr(self)


def to_dask_array(
    source: StoredArray, chunks: Any, path: Path | str, stored_chunks: tuple[int, ...] | None
) -> da.Array:
    if stored_chunks:
        check_stored_chunks(path, source.shape, source.dtype, stored_chunks)
    chosen = choose_chunks(path, source.shape, source.dtype, chunks, source.natural_chunk_shape)
    return from_file(source, chosen)


def files_behind(part: object) -> Iterator[Path]:
    """Every path in a source's fields, including those of its stamps and inner sources."""
    if isinstance(part, dict):
        yield from files_behind(tuple(part.values()))
    elif isinstance(part, Path):
        yield part
    elif isinstance(part, tuple) or is_dataclass(part):
        for inner in part if isinstance(part, tuple) else vars(part).values():
            yield from files_behind(inner)
