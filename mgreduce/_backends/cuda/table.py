"""Writes the structs of table.cuh as 64-bit words."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda.config import Config, ceil_div
from mgreduce._backends.layout import Dimension, Layout


class Table(NamedTuple):
    """Chunks sorted by place. `places` has the columns of the struct Place."""

    chunks: np.ndarray
    places: np.ndarray
    blocks: int
    steps: int  # the most patches that a thread takes if nothing is split

    def split(self, splits: int, lanes: int) -> np.ndarray:
        """Returns `places`, with each one's positions shared out among splits in whole steps."""
        places = self.places.copy()
        places[:, 3] = -(-places[:, 3] // (splits * lanes)) * lanes
        return places


def build_table(
    config: Config, layouts: Sequence[Layout], kinds: np.ndarray, origins: np.ndarray
) -> Table:
    """`kinds` picks each chunk's layout, and `origins` holds the start of each of its streams."""
    streams = origins.shape[1]
    # Chunks feed the same outputs exactly when they start at the same one.
    order = np.argsort(origins[:, -1], kind="stable")
    chunks = np.array([_chunk_words(config, layout) for layout in layouts], np.int64)[kinds[order]]
    chunks[:, :streams] += origins[order]

    firsts = np.unique(origins[order, -1], return_index=True)[1]
    ends = np.append(firsts[1:], len(chunks))
    positions = -(-chunks[:, streams + 1] // config.lanes) * config.lanes
    before = np.cumsum(positions) - positions
    chunks[:, streams] = before - np.repeat(before[firsts], ends - firsts)

    blocks = -(-chunks[firsts, streams + 2] // config.teams)
    totals = np.add.reduceat(positions, firsts)
    places = np.stack([np.cumsum(blocks) - blocks, firsts, ends, totals], axis=1)
    return Table(chunks, places, int(blocks.sum()), ceil_div(int(totals.max()), config.lanes))


def _chunk_words(config: Config, layout: Layout) -> list[int]:
    kept, reduced = config.kept_patches(layout), config.reduced_patches(layout)
    words = [*layout.shifts, 0, prod(reduced), prod(kept)]
    words += layout.bundle.strides if layout.bundle else [0] * len(layout.shifts)
    for axis, patches in zip(layout.kept + layout.reduced, kept + reduced, strict=True):
        words += _axis_words(axis, patches)
    return words


def _axis_words(axis: Dimension, patches: int) -> list[int]:
    # With this rounded-up reciprocal, a multiply and a shift divide any 63-bit number exactly.
    divisor = max(patches, 1)
    shift = (divisor - 1).bit_length()
    reciprocal = ceil_div(1 << 63 + shift, divisor)
    return [axis.extent, patches, reciprocal - (1 << 64), shift, *axis.strides]
