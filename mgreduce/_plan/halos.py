"""Finds *halos*: the thin boxes that a fold reads of neighbouring chunks. Only those travel."""

from typing import NamedTuple

import numpy as np

from mgreduce._core.request import Shape
from mgreduce._plan.schedule import Batch
from mgreduce._plan.sources import Input


class Halo(NamedTuple):
    """A box of one of an input's chunks."""

    block: Shape
    start: Shape  # in the input's own indices
    shape: Shape


def hulls_of(input_: Input, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """For each row of a batch, the start and shape of the box that spans what it reads."""
    assert input_.cut is not None
    places = input_.places(batch.indices, batch.starts)
    starts, shapes = np.empty_like(places), np.ones_like(places)
    for axis, (along, edges) in enumerate(zip(input_.cut.view, input_.cut.edges, strict=True)):
        if along.axis is None:
            starts[:, axis] = along.start
            continue
        firsts, extents = batch.starts[:, along.axis], batch.extents[:, along.axis]
        first, last = along.located(firsts)[0], along.located(firsts + extents - 1)[0]
        # As one expression, these three lines take mypy minutes to check.
        lowest: np.ndarray = np.minimum(first, last)
        edge: np.ndarray = edges[places[:, axis]]
        starts[:, axis] = np.where(extents, lowest, edge)
        shapes[:, axis] = np.where(extents, abs(last - first) + 1, 0)
    return starts, shapes


def halos_of(input_: Input, batch: Batch, rows: np.ndarray) -> list[Halo]:
    """The box of an input that each row of the batch reads, for the rows that `rows` flags."""
    batch = Batch(*[column[rows] for column in batch])
    blocks = [*map(tuple, input_.places(batch.indices, batch.starts).tolist())]
    if input_.cut is None:
        return [Halo(block, *input_.array.box_of(block)) for block in blocks]
    starts, shapes = (map(tuple, column.tolist()) for column in hulls_of(input_, batch))
    return [*map(Halo, blocks, starts, shapes)]


def partly_read_rows(input_: Input, batch: Batch) -> np.ndarray:
    """Flags the rows whose chunk of this input the batch reads only in part."""
    if input_.cut is None or input_.lookup or input_.array.npartitions == 1:
        return np.zeros(len(batch.starts), bool)
    places = input_.places(batch.indices, batch.starts)
    _, firsts, numbers = np.unique(places, return_index=True, return_inverse=True, axis=0)
    numbers, whole = numbers.ravel(), np.ones(len(firsts))
    for edges, blocks in zip(input_.cut.edges, places[firsts].T, strict=True):
        whole *= edges[blocks + 1] - edges[blocks]
    return (np.bincount(numbers, hulls_of(input_, batch)[1].prod(axis=1)) < whole)[numbers]


def within_chunk(input_: Input, halo: Halo) -> tuple[Shape, Shape, Shape]:
    """The declared shape of the halo's chunk, the halo's start within it, and the halo's shape."""
    corner, declared = input_.array.box_of(halo.block)
    start = tuple([at - first for at, first in zip(halo.start, corner, strict=True)])
    return declared, start, halo.shape
