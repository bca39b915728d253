"""Labels for one pass of a quantile's radix selection, which counts keys by their next digit.

A *prefix* is the leading bits of a wanted key that earlier passes have found. Only the keys that
start with a prefix are still candidates.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from mgreduce._core.bins import NO_GROUP

# The bits of each digit, by the key's bytes. The first digit is wide enough to tell NaN from
# infinity, and later ones so narrow that shared memory holds the counts for a dozen quantiles.
WIDTHS = {1: (8,), 2: (8, 8), 4: (12, 10, 10), 8: (13, 11, 10, 10, 10, 10)}
# With more distinct prefixes, a binary search is quicker than comparing each key with each.
_MOST_COMPARED = 32


@dataclass(frozen=True)
class Digits:
    """One pass's groups: a key with the n-th distinct prefix goes to (n << width) + its digit."""

    dtype: np.dtype  # of the keys
    number: int  # of the pass
    targets: int = 1  # how many prefixes a slice has. The first pass has one, of no bits
    slices: tuple[int, ...] = ()  # the shape of the array of slices
    content: bytes = b""  # each slice's sorted uint64 prefixes, as bytes so that it hashes

    @property
    def width(self) -> int:
        return WIDTHS[self.dtype.itemsize][self.number]

    @property
    def shift(self) -> int:
        """How many bits are left for later passes."""
        return sum(WIDTHS[self.dtype.itemsize][self.number + 1 :])

    @property
    def size(self) -> int:
        return self.targets << self.width

    @property
    def prefixes(self) -> np.ndarray:
        return np.frombuffer(self.content, np.uint64).reshape(*self.slices, self.targets)

    def narrowed(self, start: tuple[int, ...], shape: tuple[int, ...]) -> Digits:
        if not self.content:
            return self
        box = tuple([slice(at, at + length) for at, length in zip(start, shape, strict=True)])
        return replace(self, slices=shape, content=self.prefixes[box].tobytes())

    def locate(self, keys: np.ndarray, prefixes: np.ndarray | None) -> np.ndarray:
        """The group of each key, as in digits.cuh. `prefixes` has a row for each column."""
        known = keys >> self.shift
        if prefixes is None:
            return known.astype(np.intp)
        groups, heads = np.full(keys.shape, NO_GROUP, np.intp), known >> self.width
        is_new = np.diff(prefixes, axis=1).any(axis=0)
        if is_new.sum() >= _MOST_COMPARED:
            for column, row in enumerate(prefixes.astype(keys.dtype)):
                targets = row[:-1].searchsorted(heads[:, column])
                digits = (known[:, column] & (1 << self.width) - 1).astype(np.intp)
                is_candidate = row[targets] == heads[:, column]
                groups[is_candidate, column] = (digits + (targets << self.width))[is_candidate]
            return groups
        for target in [*np.flatnonzero(is_new)[::-1] + 1, 0]:
            chosen = np.nonzero(heads == prefixes[:, target].astype(keys.dtype))
            digits = (known[chosen] & (1 << self.width) - 1).astype(np.intp)
            groups[chosen] = digits + (int(target) << self.width)
        return groups
