"""Reduces a slab by label with the NumPy accumulators, by making each group a column."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.sum import Count
from mgreduce._backends.evaluation import States, slabs_of_terms
from mgreduce._backends.slabs import SLAB_ELEMENTS, as_slab
from mgreduce._core.bins import NO_GROUP, locate_jointly
from mgreduce._core.request import Request

# A group of this many values is worth calls of its own, and needs no padding.
_LARGE_GROUP = 1 << 13
_ROW_BITS = SLAB_ELEMENTS.bit_length()


class GroupStates(NamedTuple):
    groups: np.ndarray
    columns: np.ndarray | None  # of the slab. None if each group has a state for every column
    states: States


def by_label(
    request: Request,
    nodes: dict[int, np.ndarray],
    indices: np.ndarray | None,
    prefixes: np.ndarray | None,
) -> Iterator[GroupStates]:
    """Yields the states of a slab's groups, with each pair of a group and a column at most once.

    In a quantile pass, `prefixes` has the known leading bits for each column.
    """
    labels, (node, *others) = request.labels, request.terms[0].label_nodes
    assert labels is not None
    if labels.joint:
        cells = locate_jointly(labels.joint, [nodes[number] for number in (node, *others)])
        node = len(request.nodes)
        nodes = nodes | {node: cells}
    if indices is not None and (indices[1:] < indices[:-1]).any():
        order = indices.argsort()
        nodes, indices = {number: slab[order] for number, slab in nodes.items()}, indices[order]
    model = nodes[request.terms[0].source]
    breadth = model.shape[1]
    if breadth == 1 and (counts := _counted_by_sorting(request, nodes)) is not None:
        yield GroupStates(met := np.flatnonzero(counts), None, [(counts[met],)])
        return
    if breadth == 1 or not (nodes[node].strides[1] or labels.digits):
        keys = labels.locate(nodes[node][:, :1], prefixes)[:, 0]
        for groups, states in _by_key(request, keys, nodes, indices):
            yield GroupStates(groups, None, states)
        return

    def flat(slab: np.ndarray) -> np.ndarray:
        return slab.ravel("F" if abs(model.strides[0]) < abs(model.strides[1]) else "C")

    groups = labels.locate(nodes[node], prefixes)
    keys = flat(np.where(groups == NO_GROUP, NO_GROUP, groups * breadth + np.arange(breadth)))
    nodes = {number: flat(slab)[:, None] for number, slab in nodes.items()}
    indices = None if indices is None else flat(np.broadcast_to(indices[:, None], model.shape))
    for cell_numbers, states in _by_key(request, keys, nodes, indices):
        groups, columns = np.divmod(cell_numbers, breadth)
        yield GroupStates(groups, columns, states)


def _counted_by_sorting(request: Request, nodes: dict[int, np.ndarray]) -> np.ndarray | None:
    """The counts of a plain histogram with uneven bins, or None for any other request."""
    labels, (term, *others) = request.labels, request.terms
    if others or not isinstance(term.accumulator, Count) or not isinstance(term.label, int):
        return None
    values = nodes[term.label][:, 0]
    if not (labels and labels.bins and labels.bins.scale is None and not labels.keeps_strays):
        return None
    return labels.bins.tally(values if term.valid is None else values[nodes[term.valid][:, 0]])


def _by_key(
    request: Request, keys: np.ndarray, nodes: dict[int, np.ndarray], indices: np.ndarray | None
) -> Iterator[tuple[np.ndarray, States]]:
    """Yields some keys and their states at a time. `keys` has one for each row of the slab."""
    if nodes[request.terms[0].source].shape[1] == 1 and (tallied := _tallied(request, keys, nodes)):
        yield tallied
        return
    # Sorting numbers that hold both is several times as fast as a stable argsort.
    packed = keys << _ROW_BITS | np.arange(len(keys))
    packed.sort()
    packed = packed[packed.searchsorted(0) :]
    keys, order = packed >> _ROW_BITS, packed & (1 << _ROW_BITS) - 1
    starts = np.flatnonzero(np.diff(keys, prepend=NO_GROUP))
    lengths, breadth = np.diff(starts, append=len(keys)), nodes[request.terms[0].source].shape[1]
    # Groups within a factor of two of each other share a slab.
    kinds = np.where(lengths * breadth < _LARGE_GROUP, np.frexp(lengths - 1)[1], ~starts)
    fed = {node for term in request.terms for node in term._replace(label=None).nodes}
    for kind in np.unique(kinds):
        alike = np.flatnonzero(kinds == kind)
        steps = np.arange(lengths[alike].max())[:, None]
        rows, present = order[starts[alike] + np.minimum(steps, lengths[alike] - 1)], None
        if lengths[alike].min() < len(steps):
            present = np.repeat(steps < lengths[alike], breadth, axis=1)
        gathered = {number: _gathered(nodes[number], rows) for number in fed}
        places = None if indices is None else np.repeat(indices[rows], breadth, axis=1)
        slabs = slabs_of_terms(request, gathered, places, present)
        pairs = zip(request.terms, slabs, strict=True)
        yield keys[starts[alike]], [term.accumulator.reduce(slab) for term, slab in pairs]


def _gathered(slab: np.ndarray, rows: np.ndarray) -> np.ndarray:
    if rows.shape[1] == 1 and slab.flags.f_contiguous:
        return slab.T.take(rows[:, 0], axis=1).T
    return as_slab(slab[rows], 1)


def _tallied(
    request: Request, keys: np.ndarray, nodes: dict[int, np.ndarray]
) -> tuple[np.ndarray, States] | None:
    low, high = int(keys.min()), int(keys.max())
    if high - low > len(keys):
        return None
    shifted, states = keys - low if low else keys, []
    slabs = slabs_of_terms(request, {number: node[:, 0] for number, node in nodes.items()}, None)
    for term, slab in zip(request.terms, slabs, strict=True):
        if (fields := term.accumulator.tally(slab, shifted, high - low + 1)) is None:
            return None
        states.append(fields)
    met = np.flatnonzero(np.logical_or.reduce([field != 0 for term in states for field in term]))
    met = met[met + low != NO_GROUP]
    return met + low, [tuple([field[met] for field in term]) for term in states]
