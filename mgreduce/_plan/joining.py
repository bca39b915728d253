"""Joins chunks that are only cuts of their sources' chunks, so that a stage folds fewer pieces.

xarray leaves `groups - groups.mean()` in chunks of one time step, and `accelerate` matches that.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mgreduce._compat.graphs import Chunked
from mgreduce._plan.sources import Input

# Short chunks count as a long one's halo within this share of the longest chunk's length.
_HALO_SHARE = 1 / 4


def joined(
    arrays: Sequence[Chunked], inputs: Sequence[Input], axes: Iterable[int]
) -> tuple[Chunked, ...]:
    """The arrays, with chunks joined along `axes` wherever no input has a chunk boundary.

    The slivers that Dask cuts for a stencil join their neighbours too.
    """
    chunks, lead = arrays[0].chunks, inputs[0]
    if not lead.cut or lead.lookup or arrays[0].npartitions <= lead.array.npartitions:
        return tuple(arrays)
    lengths: list[Any] = [np.array(axis) for axis in chunks]
    numbers = [np.arange(a.array.npartitions).reshape(a.array.numblocks) for a in inputs]
    grids = [input_.spread(grid, lengths) for input_, grid in zip(inputs, numbers, strict=True)]
    is_stencil = len({input_.array.name for input_ in inputs}) < len(inputs)
    longer = {}
    # Where the lead is broadcast, the chunks are all that divides the work.
    for axis in {*axes} & {along.axis for along in lead.cut.view}:
        others = tuple(other for other in range(len(chunks)) if other != axis)
        is_edge = np.any([np.diff(grid, axis=axis).any(others) for grid in grids], 0)
        starts = np.flatnonzero(np.append(True, is_edge))
        fewer = np.add.reduceat(lengths[axis], starts)
        if is_stencil and all(input_.cut or input_.array.numblocks[axis] == 1 for input_ in inputs):
            fewer = _without_slivers(fewer)
        longer[axis, chunks[axis]] = tuple(fewer.tolist())
    return tuple(
        array._replace(
            chunks=tuple([longer.get(pair, pair[1]) for pair in enumerate(array.chunks)])
        )
        for array in arrays
    )


def _without_slivers(lengths: np.ndarray) -> np.ndarray:
    """Joins each short chunk to the nearest long one, if that is within reach."""
    stops, reach = np.cumsum(lengths), lengths.max() * _HALO_SHARE
    starts, is_long = stops - lengths, lengths > reach
    behind = stops - np.maximum.accumulate(np.where(is_long, stops, -np.inf))
    ahead = np.minimum.accumulate(np.where(is_long, starts, np.inf)[::-1])[::-1] - starts
    is_near = ~is_long & (np.minimum(behind, ahead) <= reach)
    joins_last, joins_next = is_near & (behind <= ahead), is_near & (behind > ahead)
    is_first = np.append(True, ~(joins_last[1:] | joins_next[:-1]))
    return np.add.reduceat(lengths, np.flatnonzero(is_first))
