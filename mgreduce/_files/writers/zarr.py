"""A Zarr 3 group as xarray reads it: an array for each variable and each coordinate."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mgreduce._files.chunking import join_stored_chunks
from mgreduce._files.libraries import import_for
from mgreduce._files.writers.layout import Blocks, Box, OutputLayout, Put
from mgreduce._files.writers.names import dimension_names
from mgreduce._files.writers.signals import uninterrupted

CHUNK_BYTES = 2**22


@contextmanager
def write_zarr(path: Path, layout: OutputLayout) -> Iterator[Put]:
    zarr = import_for(Path(path.name), "zarr")
    dimensions = dimension_names(layout)
    # Zarr writes on threads of its own, which Ctrl-C would leave writing into a deleted folder.
    with uninterrupted():
        group = zarr.create_group(zarr.storage.LocalStore(path), zarr_format=3)
        for name, axis in zip(dimensions, layout.axes, strict=True):
            if axis.coordinates is not None and axis.length:
                group.create_array(
                    name, data=axis.coordinates, dimension_names=[name], attributes=axis.attributes
                )
        arrays = {
            variable.name: group.create_array(
                variable.name,
                shape=layout.shape,
                dtype=variable.dtype,
                chunks=_chunk_shape(layout, variable.dtype.itemsize),
                dimension_names=dimensions,
                attributes=variable.attributes,
            )
            for variable in layout.variables
        }
        with warnings.catch_warnings():
            # xarray warns without it, and other readers skip it.
            warnings.filterwarnings("ignore", "Consolidated metadata is currently not part")
            zarr.consolidate_metadata(group.store)

    def put(box: Box, blocks: Blocks) -> None:
        for name, array in arrays.items():
            with uninterrupted():
                array[box] = blocks[name]

    yield put


def _chunk_shape(layout: OutputLayout, itemsize: int) -> tuple[int, ...]:
    """Shaped like the boxes, since a chunk is rewritten for each box that touches it."""
    shape = tuple(max(axis.length, 1) for axis in layout.axes)
    box = tuple(max(axis.chunk, 1) for axis in layout.axes)
    if math.prod(box) * itemsize > CHUNK_BYTES:
        return join_stored_chunks(box, (1,) * len(box), itemsize, CHUNK_BYTES)
    return join_stored_chunks(shape, box, itemsize, CHUNK_BYTES)
