"""Cuts a stage's chunks into parts in which every input is a strided view of a single chunk.

A *seam* is where a view passes into another chunk of its array, or jumps, as a roll does where it
wraps around. The thin parts beside a stencil's seams are its halos, and are folded with the chunk
that they lie in.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate

import numpy as np

from mgreduce._core.views import Along, View
from mgreduce._plan.cohorts import AxisParts, Chunks
from mgreduce._plan.sources import Input

Seams = tuple[tuple[int, ...], ...]  # for each of the stage's axes


def seams_in(chunks: Chunks, inputs: Sequence[Input]) -> Seams:
    """The seams that lie inside these chunks. Empty if there are none on any axis."""
    views = tuple([(input_.cut.view, input_.array.chunks) for input_ in inputs if input_.cut])
    return _seams_in(chunks, views) if views else ()


@lru_cache(maxsize=256)
def _seams_in(chunks: Chunks, views: tuple[tuple[View, Chunks], ...]) -> Seams:
    by_axis: list[set[int]] = [set() for _ in chunks]
    for along, lengths in {pair for view in views for pair in zip(*view, strict=True)}:
        if along.axis is not None:
            by_axis[along.axis].update(_seams_of(along, lengths, sum(chunks[along.axis])))
    pairs = zip(by_axis, chunks, strict=True)
    inside = [seams.difference(accumulate(lengths, initial=0)) for seams, lengths in pairs]
    return tuple([tuple(sorted(seams)) for seams in inside]) if any(inside) else ()


def _seams_of(along: Along, chunks: tuple[int, ...], length: int) -> list[int]:
    """The result's indices at which one axis of a view enters a ramp, or one of these chunks."""
    edges, seams = np.cumsum(chunks), []
    for (first, start, step), stop in along.ramps(length):
        seams.append(first)
        if step:
            beyond = -((start - edges) // step) if step > 0 else (start - edges) // -step + 1
            seams += beyond[(first < beyond) & (beyond < stop)].tolist()
    return seams


@lru_cache(maxsize=256)
def cut_at(
    seams: Seams, chunks: Chunks, cohorts: tuple[AxisParts, ...]
) -> tuple[tuple[AxisParts, ...], tuple[AxisParts, ...]]:
    """Cuts the cohorts' parts at the seams. Also returns cohorts for other axes with seams."""
    taken, others = {cut.axis for cut in cohorts}, []
    for axis, lengths in enumerate(chunks):
        if seams[axis] and axis not in taken:
            homes = tuple(range(len(lengths)))
            others.append(_finer(AxisParts((1,), axis, lengths, (), homes, homes), seams))
    return tuple([_finer(cut, seams) for cut in cohorts]), tuple(others)


def _finer(cut: AxisParts, seams: Seams) -> AxisParts:
    if cut.axis is None:
        return cut
    edges = np.cumsum((0, *cut.parts))
    added = np.setdiff1d(seams[cut.axis], edges).astype(np.int64)
    counts = 1 + np.bincount(edges.searchsorted(added) - 1, minlength=len(cut.parts))
    parts = np.diff(np.sort(np.append(edges, added)))  # empty chunks stay

    def repeated(values: tuple[int, ...]) -> tuple[int, ...]:
        return values and tuple(np.repeat(values, counts).tolist())

    per_part = map(repeated, (cut.numbers, cut.homes, cut.leaders))
    return AxisParts(cut.lengths, cut.axis, tuple(parts.tolist()), *per_part)
