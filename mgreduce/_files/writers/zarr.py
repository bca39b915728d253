"""A Zarr 3 group as xarray reads it: an array for each variable and each coordinate."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.libraries import import_for
from mgreduce._files.writers.dataset import NamedArray, named_arrays
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put
from mgreduce._files.writers.signals import uninterrupted

CHUNK_BYTES = 2**22


@contextmanager
def write_zarr(path: Path, layouts: Sequence[OutputLayout]) -> Iterator[Put]:
    zarr = import_for(path.name, "zarr")
    # Zarr writes on threads of its own, which Ctrl-C would leave writing into a deleted folder.
    with uninterrupted():
        group = zarr.create_group(zarr.storage.LocalStore(path), zarr_format=3)
        arrays = {}
        for array in named_arrays(layouts):
            arrays[array.name] = group.create_array(
                array.name,
                shape=tuple(axis.length for axis in array.axes.values()),
                # Zarr 3 has no text of a fixed length.
                dtype=str if array.dtype.kind == "U" else array.dtype,
                chunks=_chunk_shape(array),
                dimension_names=list(array.axes),
                attributes=dict(array.attributes),
            )
            if array.values is not None:
                arrays[array.name][...] = array.values
        with warnings.catch_warnings():
            # xarray warns without it, and other readers skip it.
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(group.store)

    def put(box: Box, blocks: Blocks) -> None:
        for name, block in blocks.items():
            with uninterrupted():
                arrays[name][box] = block

    yield put


def _chunk_shape(array: NamedArray) -> tuple[int, ...]:
    """Chunks are shaped like the boxes, since a chunk is rewritten for each box that touches it."""
    shape = tuple(max(axis.length, 1) for axis in array.axes.values())
    box, itemsize = tuple(max(n, 1) for n in array.box_shape or shape), array.dtype.itemsize
    if math.prod(box) * itemsize > CHUNK_BYTES:
        return join_stored_chunks(box, (1,) * len(box), itemsize, CHUNK_BYTES)
    return join_stored_chunks(shape, box, itemsize, CHUNK_BYTES)
