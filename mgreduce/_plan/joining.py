"""Joins chunks that are only cuts of their sources' chunks, so that a stage folds fewer pieces.

xarray leaves `groups - groups.mean()` in chunks of one step, and `accelerate` declares the same.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mgreduce._compat.graphs import Chunked
from mgreduce._plan.sources import Input


def joined(
    arrays: Sequence[Chunked], inputs: Sequence[Input], axes: Iterable[int]
) -> tuple[Chunked, ...]:
    """The arrays, without those edges of chunks along `axes` that none of their inputs has."""
    chunks, lead = arrays[0].chunks, inputs[0]
    if not lead.cut or lead.lookup or arrays[0].npartitions <= lead.array.npartitions:
        return tuple(arrays)
    lengths: list[Any] = [np.array(axis) for axis in chunks]
    numbers = [np.arange(a.array.npartitions).reshape(a.array.numblocks) for a in inputs]
    grids = [each.spread(grid, lengths) for each, grid in zip(inputs, numbers, strict=True)]
    longer = {}
    # Where the lead is broadcast, the chunks are all that divides the work.
    for axis in {*axes} & {along.axis for along in lead.cut.view}:
        others = tuple(other for other in range(len(chunks)) if other != axis)
        is_edge = np.any([np.diff(grid, axis=axis).any(others) for grid in grids], 0)
        starts = np.flatnonzero(np.append(True, is_edge))
        longer[axis, chunks[axis]] = tuple(np.add.reduceat(lengths[axis], starts).tolist())
    return tuple(
        array._replace(
            chunks=tuple([longer.get(pair, pair[1]) for pair in enumerate(array.chunks)])
        )
        for array in arrays
    )
