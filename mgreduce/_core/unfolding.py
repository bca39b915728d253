"""Turns runs and windows into further axes of a view, which any fold then reduces as usual.

The view has the output's axes first, then the reduced axes, and last one for the repeats of runs.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product
from operator import mul
from typing import NamedTuple

from mgreduce._core.groups import Comb, Labels, Runs
from mgreduce._core.request import Request, Shape


class Unfolding(NamedTuple):
    """One view of a piece."""

    skipped: Shape  # the elements before the view starts, on each of the piece's axes
    sources: Shape  # for each of the view's axes, the piece's axis that it runs along
    steps: Shape  # and how many elements at a time
    shape: Shape
    origin: Shape

    def of(self, shape: Shape, strides: Shape) -> tuple[int, Shape]:
        """The view's offset and strides in bytes, for an array that broadcasts to the piece."""
        steps = [0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)]
        along = map(steps.__getitem__, self.sources)
        return sum(map(mul, self.skipped, steps)), tuple(map(mul, along, self.steps))


@lru_cache(maxsize=256)
def unfolded(request: Request) -> Request:
    """The request that reduces the views. Its partials and outputs are those of `request`."""
    kept = len(request.output_axes)
    repeats = sum(isinstance(group, Runs) for group in request.groups)
    ndim, strides = kept + len(request.axes) + repeats, request.index_strides
    if strides is not None:
        strides = (0,) * kept + tuple([strides[axis] for axis in request.axes]) + (0,) * repeats
    axes = tuple(range(kept, ndim))
    return replace(request, ndim=ndim, axes=axes, index_strides=strides, groups=())


def unfoldings(
    request: Request, shape: Shape, origin: Shape, may_overlap: bool = False
) -> Iterator[Unfolding]:
    """Yields a piece's views. Two views, even of different pieces, share all outputs or none.

    With `may_overlap`, there are fewer views, and two of them may share only some outputs.
    """
    if 0 in shape:
        return
    groups = [group for group in request.groups if not isinstance(group, Labels)]
    # One stride can't count the index along repeats of any spacing.
    may_repeat = request.index_strides is None
    spans = [(origin[group.axis], origin[group.axis] + shape[group.axis]) for group in groups]
    by_axis = [group.combs(*span, may_repeat) for group, span in zip(groups, spans, strict=True)]
    for combs in product(*(map(_side_by_side, by_axis) if may_overlap and may_repeat else by_axis)):
        skipped = [0] * len(shape)
        axes = [(axis, 1, n, at) for axis, (n, at) in enumerate(zip(shape, origin, strict=True))]
        added: dict[int | None, tuple[int, int, int, int]] = {}
        repeats = []
        for group, comb in zip(groups, combs, strict=True):
            axis = group.axis
            skipped[axis] = comb.start - origin[axis]
            axes[axis] = axis, 1, comb.length, comb.first_index
            added[group.replaces] = axis, comb.length, comb.groups, comb.group
            if isinstance(group, Runs):
                repeats.append((axis, comb.spacing, comb.repeats, 0))
        kept = [axes[a] if isinstance(a, int) else added[a.replaces] for a in request.output_axes]
        rows = (*kept, *[axes[axis] for axis in request.axes], *repeats)
        yield Unfolding(tuple(skipped), *zip(*rows, strict=True))


def _side_by_side(combs: Iterable[Comb]) -> list[Comb]:
    """Joins the combs of neighbouring groups that have the same spacing, as a month's days do."""
    joined: list[Comb] = []
    for comb in sorted(combs):
        last = joined[-1] if joined else comb
        follows = last.start + last.groups * last.length, last.length, last.group + last.groups
        if comb[:3] == follows and (comb.repeats, comb.spacing) == (last.repeats, last.spacing):
            joined[-1] = last._replace(groups=last.groups + comb.groups)
        else:
            joined.append(comb)
    return joined
