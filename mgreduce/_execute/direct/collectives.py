"""How several workers combine and pass on arrays, with O(log n) messages each.

A group is cut in two, each half again, and so on. At each halving a member swaps one message, a
*parcel*, with its partner in the other half. So the order of merges depends only on the group's
size.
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


class _Halving(NamedTuple):
    near: range  # the half that a rank is in
    far: range
    # Where the halves differ in size, the last of the first half has a second partner.
    partners: list[int]

    def to_first(self, parcel: Parcel) -> dict[int, Parcel]:
        """Addresses a parcel to the first partner. A second gets an empty one, to stay in step."""
        return dict.fromkeys(self.partners, Parcel()) | {self.partners[0]: parcel}


def _halvings(rank: int, count: int) -> Iterator[_Halving]:
    """Yields the halvings that a rank takes part in, from the whole group's down to a pair's."""
    ranks = range(count)
    while half := len(ranks) // 2:
        first, second = ranks[:half], ranks[half:]
        if rank in first:
            extra = second[half:] if rank == first[-1] else ()
            yield _Halving(ranks := first, second, [rank + half, *extra])
        else:
            yield _Halving(ranks := second, first, [min(rank - half, first[-1])])


def share_of(size: int, ranks: range, count: int) -> slice:
    """The part of a flattened output chunk that some of its `count` workers finish."""
    return slice(size * ranks.start // count, size * ranks.stop // count)


def reduce_scatter(
    group: Group, partials: Sequence[Array], merges: Sequence[Merge]
) -> list[list[Array]]:
    """Shares out flat partials. For each, returns the parts that merge to this rank's share."""
    sizes, parts = [len(partial) for partial in partials], [[partial] for partial in partials]
    for halving in _halvings(group.rank, group.size):
        kept, given = [], []
        for size, unmerged, merge in zip(sizes, parts, merges, strict=True):
            merged = merge(unmerged)
            near, far = (share_of(size, ranks, group.size) for ranks in (halving.near, halving.far))
            start = min(near.start, far.start)
            kept.append(merged[near.start - start : near.stop - start])
            given.append(merged[far.start - start : far.stop - start])
        parcels = group.swap(halving.to_first(Parcel(given)))
        received = [parcel.arrays for parcel in parcels if parcel.arrays]
        parts = [list(unmerged) for unmerged in zip(kept, *received, strict=True)]
    return parts


def merges_in_reduce_scatter(size: int, count: int) -> int:
    """How many merges `count` workers run in all, for a partial of `size` rows.

    A worker merges after each halving, unless its half has no rows or nobody sends it any.
    """
    merges = 0
    for rank in range(count):
        for near, far, _ in _halvings(rank, count):
            rows = share_of(size, near, count)
            is_second_partner = len(near) > len(far) and rank == near[-1]
            merges += rows.stop > rows.start and not is_second_partner
    return merges


def all_reduce(group: Group, partials: Sequence[Array], merges: Sequence[Merge]) -> list[Array]:
    """Merges each partial with those of all other ranks. Every rank gets the same bits."""
    for halving in reversed(list(_halvings(group.rank, group.size))):
        received = group.swap(dict.fromkeys(halving.partners, Parcel(partials)))[0].arrays
        is_first = halving.near.start < halving.far.start
        halves = (partials, received) if is_first else (received, partials)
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

    for halving in _halvings(group.rank, group.size):
        leaving, carried = bound_for(halving.far), bound_for(halving.near)
        labels = [(key, ranks) for key, (_, ranks) in leaving.items()]
        parcel = Parcel([array for array, _ in leaving.values()], labels)
        for received in group.swap(halving.to_first(parcel)):
            carried |= {key: (a, ranks) for a, (key, ranks) in zip(*received, strict=True)}
    return {key: array for key, (array, _) in carried.items()}
