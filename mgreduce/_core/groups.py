"""The axes that groups add to an output, and which elements belong to each group."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from mgreduce._core.bins import NO_GROUP, Bins
from mgreduce._core.digits import Digits

UNKNOWN = -1  # a length that Dask doesn't know


@dataclass(frozen=True)
class Labels:
    """Each element has its own label, or with `bins`, a value that falls in one of them."""

    replaces: int | None  # the reduced axis whose place the groups take. None puts them last
    size: int  # UNKNOWN until an earlier pass has found it
    bins: Bins | None = None
    keeps_strays: bool = False  # whether the last group takes the elements that no other does
    digits: Digits | None = None  # in place of bins, for keys
    joint: tuple[Bins, ...] = ()  # in place of bins, for several values. The last varies fastest

    def locate(self, values: np.ndarray, prefixes: np.ndarray | None = None) -> np.ndarray:
        """The group of each value, or `NO_GROUP`, as bins.cuh and digits.cuh find it."""
        if self.digits:
            groups = self.digits.locate(values, prefixes)
        elif self.bins:
            groups = self.bins.locate(values)
        else:
            groups = values.astype(np.intp)
            np.copyto(groups, NO_GROUP, where=groups.view(np.uintp) >= self.size)
        if self.keeps_strays:
            np.copyto(groups, self.size - 1, where=groups == NO_GROUP)
        return groups


class Comb(NamedTuple):
    """Evenly spaced runs along one axis, like a comb's teeth, which one strided view can group."""

    start: int
    length: int  # of each group's run
    group: int  # the first
    groups: int = 1  # how many neighbouring groups lie side by side
    repeats: int = 1  # how many runs each group has
    spacing: int = 0  # from one of a group's runs to its next
    first_index: int = 0  # the index that argmax gives to the element at `start`


@dataclass(frozen=True)
class Windows:
    """Neighbouring runs of one length along an axis. The last may be short, or left out."""

    replaces: int
    size: int
    length: int
    first: int = 0  # the window that the output starts with

    @property
    def axis(self) -> int:
        return self.replaces

    def narrowed(self, first: int, size: int, start: int, stop: int) -> Windows:
        return replace(self, first=first, size=size)

    def combs(self, start: int, stop: int, may_repeat: bool) -> Iterator[Comb]:
        length = self.length
        start, stop = max(start, self.first * length), min(stop, (self.first + self.size) * length)
        while start < stop:
            window, index = divmod(start, length)
            whole = 0 if index else (stop - start) // length
            run_length = length if whole else min(length - index, stop - start)
            yield Comb(start, run_length, window - self.first, max(whole, 1), first_index=index)
            start += run_length * max(whole, 1)


@dataclass(frozen=True)
class Runs:
    """Labels that vary along one axis only, as runs of equal ones."""

    replaces: int
    size: int
    axis: int
    content: bytes  # the starts, then the stops, then the groups. As bytes, so that it hashes

    @classmethod
    def of(cls, groups: np.ndarray, replaces: int, size: int, axis: int) -> Runs:
        starts = np.flatnonzero(np.diff(groups, prepend=NO_GROUP - 1))
        table = np.stack([starts, np.append(starts, len(groups))[1:], groups[starts]])
        return cls(replaces, size, axis, table[:, table[2] != NO_GROUP].astype(np.int64).tobytes())

    @property
    def table(self) -> np.ndarray:
        return np.frombuffer(self.content, np.int64).reshape(3, -1)

    def within(self, start: int, stop: int) -> np.ndarray:
        starts, stops, _ = table = self.table
        return table[:, stops.searchsorted(start, "right") : starts.searchsorted(stop)]

    def narrowed(self, first: int, size: int, start: int, stop: int) -> Runs:
        """Keeps the runs between two elements that belong to `size` groups from `first` on."""
        table = self.within(start, stop) - [[0], [0], [first]]
        content = table[:, (table[2] >= 0) & (table[2] < size)].tobytes()
        return replace(self, size=size, content=content)

    def combs(self, start: int, stop: int, may_repeat: bool) -> Iterator[Comb]:
        """Yields a range's runs as combs. Runs that recur evenly, as months do, share a comb."""
        growing: dict[tuple[int, int], Comb] = {}
        for low, high, group in zip(*self.within(start, stop).tolist(), strict=True):
            low = max(low, start)
            if (length := min(high, stop) - low) <= 0:
                continue
            if before := growing.get((group, length)):
                spacing = before.spacing or low - before.start
                if may_repeat and low == before.start + before.repeats * spacing:
                    more = before._replace(repeats=before.repeats + 1, spacing=spacing)
                    growing[group, length] = more
                    continue
                yield before
            growing[group, length] = Comb(low, length, group, first_index=low)
        yield from growing.values()


Strided = Runs | Windows
GroupAxis = Labels | Strided
