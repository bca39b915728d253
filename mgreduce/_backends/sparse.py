"""Partials that hold only the groups that their tasks met."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mgreduce._backends import dispatch, moving
from mgreduce._core.groups import Runs
from mgreduce._core.request import Array, Request, Shape

# Below this, leaving groups out saves less than it costs.
_LEAST_BYTES = 64 << 10


class Sparse(NamedTuple):
    groups: np.ndarray  # sorted
    states: Array  # a partial of only those groups
    size: int


Partial = Sparse | Array


def partial_of(request: Request, prepared: dispatch.Prepared) -> Partial:
    if len(request.groups) != 1:
        return prepared.partial()
    axis = request.group_axis
    met = np.zeros(prepared.shape[axis], bool)
    partial = prepared.partial(met)
    if partial.nbytes < _LEAST_BYTES:
        return partial
    if isinstance(runs := request.groups[0], Runs):
        met[runs.table[2]] = True
    elif not (request.labels and met.any()):
        met = moving.any_along(partial, axis)
    groups = np.flatnonzero(met)
    if 2 * len(groups) > len(met):
        return partial
    return Sparse(groups, moving.take(partial, groups, axis), len(met))


def shape_of(request: Request, partial: Partial) -> Shape:
    if not isinstance(partial, Sparse):
        return partial.shape[:-1]
    return _resized(partial.states.shape[:-1], request.group_axis, partial.size)


def merge(request: Request, partials: Sequence[Partial]) -> Partial:
    """Merges sparse and dense partials, at a cost that follows the groups that were met."""
    sparse = [part for part in partials if isinstance(part, Sparse)]
    if not sparse:
        return dispatch.merge(request, partials)
    size, dense = sparse[0].size, [part for part in partials if not isinstance(part, Sparse)]
    # A stable sort merges sorted runs, several times as fast as np.unique hashes them.
    groups = np.sort(np.concatenate([part.groups for part in sparse]), kind="stable")
    groups = groups[np.diff(groups, prepend=-1) != 0]
    if dense or 2 * len(groups) > size:
        return dispatch.merge(request, [*dense, _spread(request, sparse, np.arange(size))])
    return Sparse(groups, _spread(request, sparse, groups), size)


def finalize(request: Request, partials: Sequence[Partial]) -> list[Array]:
    dense = [part for part in partials if not isinstance(part, Sparse)]
    if sparse := [part for part in partials if isinstance(part, Sparse)]:
        dense.append(_spread(request, sparse, np.arange(sparse[0].size)))
    return dispatch.finalize(request, dense)


def _spread(request: Request, partials: Sequence[Sparse], groups: np.ndarray) -> Array:
    """Merges sparse partials into one dense partial of `groups`, a superset of their groups."""
    axis, model = request.group_axis, partials[0].states
    total = moving.zeros_beside(model, _resized(model.shape, axis, len(groups)))
    seen = np.zeros(len(groups), bool)
    for partial in partials:
        places, states = groups.searchsorted(partial.groups), partial.states
        if seen[places].any():
            states = dispatch.merge(request, [moving.take(total, places, axis), states])
        moving.put(total, places, axis, states)
        seen[places] = True
    return total


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]
