"""Turns runs and windows into further axes of a view, which any fold then reduces as usual.

The view has the output's axes first. Then come the reduced ones, and last the repeats of runs.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import product
from operator import mul
from typing import NamedTuple

from mgreduce._core.groups import Labels, Runs, Stretch, Strided
from mgreduce._core.request import Request, Shape


class Unfolding(NamedTuple):
    """One view of a piece."""

    skipped: Shape  # elements before its start, on each of the piece's axes
    sources: Shape  # for each of its own axes, the piece's that it runs along
    steps: Shape  # and how many elements at a time
    shape: Shape
    origin: Shape

    def of(self, shape: Shape, strides: Shape) -> tuple[int, Shape]:
        """Its offset and strides in an array that broadcasts to the piece."""
        own = [0 if n == 1 else stride for n, stride in zip(shape, strides, strict=True)]
        along = map(own.__getitem__, self.sources)
        return sum(map(mul, self.skipped, own)), tuple(map(mul, along, self.steps))


def _strided(request: Request) -> Sequence[Strided]:
    return [own for own in request.groups if not isinstance(own, Labels)]


@lru_cache(maxsize=256)
def unfolded(request: Request) -> Request:
    """The request for the views. Its partials and outputs are those of `request`."""
    kept, repeats = len(request.output_axes), sum(isinstance(own, Runs) for own in request.groups)
    ndim, strides = kept + len(request.axes) + repeats, request.index_strides
    if strides is not None:
        strides = (0,) * kept + tuple([strides[axis] for axis in request.axes]) + (0,) * repeats
    axes = tuple(range(kept, ndim))
    return replace(request, ndim=ndim, axes=axes, index_strides=strides, groups=())


def unfoldings(
    request: Request, shape: Shape, origin: Shape, may_overlap: bool = False
) -> Iterator[Unfolding]:
    """Of a piece. Any two, of whichever pieces, feed the same outputs or none in common.

    With `may_overlap` they need not, and are fewer.
    """
    if 0 in shape:
        return
    groups = _strided(request)
    # One stride can't count the index along repeats of any spacing.
    may_repeat = request.index_strides is None
    spans = [(origin[own.axis], origin[own.axis] + shape[own.axis]) for own in groups]
    each = [own.stretches(*span, may_repeat) for own, span in zip(groups, spans, strict=True)]
    for stretches in product(*(map(_side_by_side, each) if may_overlap and may_repeat else each)):
        skipped = [0] * len(shape)
        axes = [(axis, 1, n, at) for axis, (n, at) in enumerate(zip(shape, origin, strict=True))]
        added: dict[int | None, tuple[int, int, int, int]] = {}
        repeats = []
        for own, stretch in zip(groups, stretches, strict=True):
            axis = own.axis
            skipped[axis] = stretch.start - origin[axis]
            axes[axis] = axis, 1, stretch.length, stretch.first_index
            added[own.replaces] = axis, stretch.length, stretch.groups, stretch.group
            if isinstance(own, Runs):
                repeats.append((axis, stretch.spacing, stretch.repeats, 0))
        kept = [axes[a] if isinstance(a, int) else added[a.replaces] for a in request.output_axes]
        rows = (*kept, *[axes[axis] for axis in request.axes], *repeats)
        yield Unfolding(tuple(skipped), *zip(*rows, strict=True))


def _side_by_side(stretches: Iterable[Stretch]) -> list[Stretch]:
    """One in place of those for neighbouring groups that lie alike, as a month's days do."""
    joined: list[Stretch] = []
    for own in sorted(stretches):
        last = joined[-1] if joined else own
        follows = last.start + last.groups * last.length, last.length, last.group + last.groups
        if own[:3] == follows and (own.repeats, own.spacing) == (last.repeats, last.spacing):
            joined[-1] = last._replace(groups=last.groups + own.groups)
        else:
            joined.append(own)
    return joined
