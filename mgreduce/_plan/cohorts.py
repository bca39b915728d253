"""Cuts an axis of groups into *cohorts*: ranges of groups that can be finished independently.

The data's chunks are cut into *parts* to match. Memory then follows the groups that a few chunks
touch, and not the number of all groups.
"""

from collections import Counter
from functools import lru_cache
from itertools import pairwise
from math import isnan, nan, prod
from typing import Any, NamedTuple

import numpy as np

from mgreduce._core.groups import UNKNOWN, GroupAxis, Runs, Windows
from mgreduce._core.request import Request

Chunks = tuple[tuple[Any, ...], ...]

# A cohort whose states are smaller than this isn't worth an output chunk and its tasks.
_LEAST_COHORT_BYTES = 1 << 20
# Windows need no cohorts if all their states together are at most this share of one chunk.
_TRIFLING_SHARE = 1 / 16
# Labels that jump about would cut chunks into slivers, each with a task and a partial.
_MOST_PARTS_A_CHUNK = 3


class AxisParts(NamedTuple):
    """How one axis is cut into parts, each of which lies in one chunk and one cohort.

    Cuts at strips or seams have just one cohort.
    """

    lengths: tuple[Any, ...]  # how many groups each cohort has
    axis: int | None = None  # of the data. None if there is one cohort, and nothing is cut
    parts: tuple[int, ...] = ()  # their lengths
    numbers: tuple[int, ...] = ()  # each part's cohort
    homes: tuple[int, ...] = ()  # each part's chunk
    leaders: tuple[int, ...] = ()  # the chunk that each part is best folded with


@lru_cache(maxsize=256)
def cohorts_of(request: Request, chunks: Chunks, itemsize: int) -> tuple[AxisParts, ...]:
    """The cohorts for each of the request's `groups`."""
    elements = prod(map(max, chunks))
    if request.labels or not elements or isnan(sum(map(sum, chunks))):
        return tuple(map(_one_cohort, request.groups))
    group_bytes = prod(request.kept([*map(max, chunks)])) * request.state.itemsize
    if isinstance(runs := request.groups[0], Runs):
        if request.selects:
            return (_one_cohort(runs),)
        return (_of_runs(runs, chunks[runs.axis], _LEAST_COHORT_BYTES // group_bytes),)
    windows: Any = request.groups
    count = prod(window.size for window in windows)
    is_trifling = group_bytes * count <= elements * itemsize * _TRIFLING_SHARE
    if not count or (is_trifling and not request.selects):
        return tuple(map(_one_cohort, windows))
    # A small window that straddles chunks is folded whole: its values weigh less than its partials.
    window_bytes = prod(window.length for window in windows) * itemsize
    joins = window_bytes <= request.state.itemsize << len(windows)
    return tuple(_of_windows(window, chunks[window.axis], joins) for window in windows)


def parted(chunks: Chunks, cohorts: tuple[AxisParts, ...]) -> Chunks:
    parts = {cut.axis: cut.parts for cut in cohorts}
    return tuple([parts.get(axis, lengths) for axis, lengths in enumerate(chunks)])


def _one_cohort(groups: GroupAxis) -> AxisParts:
    return AxisParts((nan if groups.size == UNKNOWN else groups.size,))


def _of_windows(windows: Windows, chunks: tuple[int, ...], joins: bool) -> AxisParts:
    """Makes a cohort of the windows that start in each chunk."""
    firsts = np.unique(-(-np.cumsum((0, *chunks)) // windows.length))
    cuts = firsts[firsts < windows.size]
    cohorts = _cut(windows, chunks, cuts, cuts * windows.length, np.arange(len(cuts)))
    if not joins:
        return cohorts
    homes = np.array(cohorts.homes)
    is_head = np.append(homes[:-1] == homes[1:], False)
    return cohorts._replace(leaders=tuple(np.where(is_head, np.roll(homes, 1), homes).tolist()))


def _of_runs(runs: Runs, chunks: tuple[int, ...], least: int) -> AxisParts:
    """Makes cohorts about as wide as one chunk's groups, cut where most chunks' groups begin."""
    edges = np.cumsum((0, *chunks)).tolist()
    met = [set(runs.within(*span)[2].tolist()) for span in pairwise(edges)]
    if not (met := [groups for groups in met if groups]):
        return _one_cohort(runs)
    starts, _, groups = runs.table
    used, beginnings = np.sort(groups), Counter(map(min, met))
    used = used[np.diff(used, prepend=-1) != 0]
    width = max(least, int(np.median([*map(len, met)])))
    while len(cuts := _cuts_among(used, beginnings, width)) > 1:
        numbers = np.digitize(groups, cuts) - 1
        changes = np.flatnonzero(np.diff(numbers, prepend=-1))
        if len(changes) <= _MOST_PARTS_A_CHUNK * len(chunks):
            return _cut(runs, chunks, np.array([0, *cuts[1:]]), starts[changes], numbers[changes])
        width *= 4
    return _one_cohort(runs)


def _cuts_among(used: np.ndarray, beginnings: Counter[int], width: int) -> list[int]:
    cuts = [int(used[0])]
    while used[-1] - cuts[-1] >= width + width // 4:
        low, high = used.searchsorted([cuts[-1] + (width + 1) // 2, cuts[-1] + width + width // 4])
        near = used[low : max(high, low + 1)].tolist()
        cuts.append(max(near, key=lambda at: (beginnings[at], -abs(at - cuts[-1] - width))))
    return cuts


def _cut(
    groups: Runs | Windows,
    chunks: tuple[int, ...],
    cuts: np.ndarray,
    starts: np.ndarray,
    numbers: np.ndarray,
) -> AxisParts:
    """Builds cohorts that begin at the groups `cuts`. Data from `starts[i]` feeds `numbers[i]`."""
    edges = np.cumsum((0, *chunks))
    parts = np.union1d(edges, starts[1:])
    homes = tuple((edges.searchsorted(parts[:-1], "right") - 1).tolist())
    return AxisParts(
        tuple(np.diff(cuts, append=groups.size).tolist()),
        groups.axis,
        tuple(np.diff(parts).tolist()),
        tuple(numbers[starts[1:].searchsorted(parts[:-1], "right")].tolist()),
        homes,
        homes,
    )
