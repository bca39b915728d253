"""How several workers combine and pass on arrays, with O(log n) messages each.

A group is cut in two, each half again, and so on. At each cut a member swaps one message with its
partner in the other half. The order of all merges thus depends only on the size of the group.
"""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from mgreduce._core.request import Array

Merge = Callable[[Sequence[Array]], Array]
_Key = TypeVar("_Key", bound=Hashable)


class Parcel(NamedTuple):
    arrays: Sequence[Array] = ()
    labels: Sequence[Any] = ()


class Group(NamedTuple):
    rank: int
    size: int
    # Sends each of some ranks its parcel, and returns the parcel that each of them sends back.
    swap: Callable[[Mapping[int, Parcel]], list[Parcel]]


class _Cut(NamedTuple):
    near: range  # the half that a rank is in
    far: range
    # Where the halves differ in size, the last of the first half has a second partner.
    partners: list[int]

    def to_first(self, parcel: Parcel) -> dict[int, Parcel]:
        """A second partner gets an empty parcel, since nobody may run ahead of a partner."""
        return dict.fromkeys(self.partners, Parcel()) | {self.partners[0]: parcel}


def _cuts(rank: int, count: int) -> Iterator[_Cut]:
    """From the whole group's cut down to that of a pair."""
    ranks = range(count)
    while half := len(ranks) // 2:
        first, second = ranks[:half], ranks[half:]
        if rank in first:
            extra = second[half:] if rank == first[-1] else ()
            yield _Cut(ranks := first, second, [rank + half, *extra])
        else:
            yield _Cut(ranks := second, first, [min(rank - half, first[-1])])


def share_of(size: int, ranks: range, count: int) -> slice:
    """The part of a flattened output chunk that some of its `count` workers finish."""
    return slice(size * ranks.start // count, size * ranks.stop // count)


def reduce_scatter(
    group: Group, partials: Sequence[Array], merges: Sequence[Merge]
) -> list[list[Array]]:
    """For each partial, which has a row for each output, those that merge to this rank's share."""
    sizes, parts = [len(partial) for partial in partials], [[partial] for partial in partials]
    for cut in _cuts(group.rank, group.size):
        kept, given = [], []
        for size, some, merge in zip(sizes, parts, merges, strict=True):
            merged = merge(some)
            near, far = (share_of(size, ranks, group.size) for ranks in (cut.near, cut.far))
            start = min(near.start, far.start)
            kept.append(merged[near.start - start : near.stop - start])
            given.append(merged[far.start - start : far.stop - start])
        received = [each.arrays for each in group.swap(cut.to_first(Parcel(given))) if each.arrays]
        parts = [list(some) for some in zip(kept, *received, strict=True)]
    return parts


def merges_in_reduce_scatter(size: int, count: int) -> int:
    """How many merges `count` workers run in all, for a partial of `size` rows.

    A worker merges after each cut, unless its half has no rows or nobody sends it any.
    """
    merges = 0
    for rank in range(count):
        for near, far, _ in _cuts(rank, count):
            rows = share_of(size, near, count)
            is_second_partner = len(near) > len(far) and rank == near[-1]
            merges += rows.stop > rows.start and not is_second_partner
    return merges


def all_reduce(group: Group, partials: Sequence[Array], merges: Sequence[Merge]) -> list[Array]:
    """Each partial, merged with those of all other ranks. Every rank gets the same bits."""
    for cut in reversed(list(_cuts(group.rank, group.size))):
        theirs = group.swap(dict.fromkeys(cut.partners, Parcel(partials)))[0].arrays
        halves = (partials, theirs) if cut.near.start < cut.far.start else (theirs, partials)
        partials = [merge(pair) for merge, *pair in zip(merges, *halves, strict=True)]
    return list(partials)


def relay(
    group: Group, arrays: Mapping[_Key, Array], readers: Mapping[_Key, Collection[int]]
) -> dict[_Key, Array]:
    """Passes each array on to the ranks that read it. Returns those that have come to this one."""
    carried = {key: (arrays[key], ranks) for key, ranks in readers.items()}

    def bound_for(half: range) -> dict[_Key, tuple[Array, Collection[int]]]:
        inside = ((key, a, [r for r in ranks if r in half]) for key, (a, ranks) in carried.items())
        return {key: (array, ranks) for key, array, ranks in inside if ranks}

    for cut in _cuts(group.rank, group.size):
        leaving, carried = bound_for(cut.far), bound_for(cut.near)
        labels = [(key, ranks) for key, (_, ranks) in leaving.items()]
        parcel = Parcel([array for array, _ in leaving.values()], labels)
        for each in group.swap(cut.to_first(parcel)):
            carried |= {key: (a, ranks) for a, (key, ranks) in zip(*each, strict=True)}
    return {key: array for key, (array, _) in carried.items()}
