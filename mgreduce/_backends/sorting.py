"""Selects quantiles by label or with weights, by sorting whole slices with NumPy or CuPy.

A map first writes out each element's key, and its label or its weight.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from mgreduce._accumulators.order import Selection
from mgreduce._accumulators.weighted_order import weighted_quantiles
from mgreduce._core.expression import Nodes
from mgreduce._core.groups import Labels
from mgreduce._core.request import Array, Output, Request, Term
from mgreduce._core.twins import Element, ValueOf


class Selected(NamedTuple):
    """Host arrays with a row for each slice, or for each group of each slice."""

    quantiles: np.ndarray
    values: np.ndarray  # how many aren't NaN
    nans: np.ndarray


@lru_cache(maxsize=256)
def as_map(request: Request) -> Request:
    """The map that writes the keys, then the labels or weights, then any flags of validity."""
    term, nodes = request.terms[0], Nodes()
    term = term.renumbered(nodes.include(request.nodes, term.nodes))
    second = term.weight if term.label is None else term.label_nodes[0]
    assert second is not None
    wide = nodes.dtype(second)
    if request.labels and not request.labels.bins:
        wide = np.dtype(np.int64)
    elif wide.kind == "f":  # CuPy would compare float32 subnormals as if they were zero.
        wide = np.dtype(np.float64)
    flags = [] if term.valid is None else [term.valid]
    written = [term.source, nodes.cast(second, wide), *flags]
    dtypes = [nodes.dtype(number) for number in written]
    return replace(
        request,
        axes=(),
        nodes=tuple(nodes.items),
        terms=tuple(map(Term, map(Element, dtypes), written)),
        outputs=tuple([Output(ValueOf(), (n,), dtype) for n, dtype in enumerate(dtypes)]),
        results=(),
        alarms=(),
        groups=(),
    )


def select(
    request: Request,
    slices: int,
    library: Any,
    to_host: Callable[[Array], np.ndarray],
    written: Iterable[Sequence[Array]],
) -> Selected:
    """Selects from the map's outputs for each piece, `written`. `library` is NumPy or CuPy."""

    def as_rows(array: Array) -> Array:
        return array.transpose((*request.kept_axes, *request.axes)).reshape(slices, -1)

    pieces = ([*map(as_rows, outputs)] for outputs in written)
    sorter = _Sorter(Selection.of(request), library, to_host)
    if request.labels:
        return sorter.by_label(request.labels, slices, pieces)
    return sorter.with_weights(request.reproducible, *sorter.joined(pieces))


class _Sorter(NamedTuple):
    selection: Selection
    library: Any
    to_host: Callable[[Array], np.ndarray]

    def joined(self, pieces: Iterable[Sequence[Array]]) -> list[Array]:
        return [self.library.concatenate(parts, axis=-1) for parts in zip(*pieces, strict=True)]

    def by_label(self, labels: Labels, slices: int, pieces: Iterable[Sequence[Array]]) -> Selected:
        """Sorts all groups of all rows at once, as numbers with a group's bits above a key's."""
        selection, library, to_host = self
        count = slices * labels.size
        keys, groups = self.joined(self._members(labels, *piece) for piece in pieces)
        if not len(keys):
            none, blank = np.zeros(count, np.int64), np.zeros((count, len(selection.q)), np.uint64)
            return Selected(selection.values(blank, blank, none, none), none, none)
        bits, nan, in_order = 8 * keys.dtype.itemsize, np.iinfo(keys.dtype).max, None
        if bits + count.bit_length() > 63:
            # The keys leave no room for the group, so their ranks stand in for them.
            order = keys.argsort()
            in_order, groups, keys = keys[order], groups[order], library.arange(len(keys))
            bits, [nan] = len(keys).bit_length(), self._places(in_order, np.full(1, nan, "u8"))
        groups <<= bits
        groups |= keys
        groups.sort()
        lowest = np.arange(count + 1) << bits
        starts = self._places(groups, lowest)
        has_nan = selection.dtype.kind == "f"
        ends = self._places(groups, lowest[:-1] | nan) if has_nan else starts[1:]
        values, nans = ends - starts[:-1], starts[1:] - ends
        ranks, shares = selection.ranks(values)
        places = np.minimum(starts[:-1, None] + [ranks, ranks + (shares > 0)], len(groups) - 1)
        chosen = groups[library.asarray(places)] & (1 << bits) - 1
        low, high = to_host(chosen if in_order is None else in_order[chosen])
        return Selected(selection.values(low, high, values, nans), values, nans)

    def _members(
        self, labels: Labels, keys: Array, by: Array, valid: Array | None = None
    ) -> tuple[Array, Array]:
        """The keys that are in a group, and their groups. Each row has groups of its own."""
        if labels.bins:
            limits = self.library.asarray(labels.bins.limits.astype(by.dtype))
            is_member = (by >= limits[:1]) & (by <= limits[-1:])
            by = self.library.searchsorted(limits[:-1], by, side="right") - 1
        else:
            is_member = (by >= 0) & (by < labels.size)
        is_member = is_member if valid is None else is_member & valid
        by += self.library.arange(len(keys))[:, None] * labels.size
        return keys[is_member], by[is_member]

    def with_weights(
        self, reproducible: bool, keys: Array, weights: Array, valid: Array | None = None
    ) -> Selected:
        selection, library, to_host = self
        highest = keys.dtype.type(np.iinfo(keys.dtype).max)
        members, nans = np.full(len(keys), keys.shape[1]), np.zeros(len(keys), np.int64)
        if selection.dtype.kind == "f":
            is_nan = keys == highest
            nans = to_host((is_nan if valid is None else is_nan & valid).sum(axis=1))
        if valid is not None:
            members = to_host(valid.sum(axis=1))
            keys, weights = library.where(valid, keys, highest), library.where(valid, weights, 0.0)

        def ordered_by(leader: Array, kind: str | None) -> list[Array]:
            order = library.argsort(leader, axis=1, kind=kind)
            return [library.take_along_axis(rows, order, 1) for rows in (keys, weights)]

        if reproducible:  # The order of equal values changes how the sum of their weights rounds.
            keys, weights = ordered_by(weights, None)
        keys, weights = map(to_host, ordered_by(keys, "stable" if reproducible else None))
        values = members - nans
        return Selected(weighted_quantiles(selection, keys, weights, values, nans), values, nans)

    def _places(self, rising: Array, wanted: np.ndarray) -> np.ndarray:
        wanted = self.library.asarray(wanted.astype(rising.dtype))
        return self.to_host(self.library.searchsorted(rising, wanted))
