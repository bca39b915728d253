"""Writes the structs of bins.cuh and digits.cuh, which find the group that a label stands for."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from math import ceil, floor
from typing import NamedTuple

import numpy as np

from mgreduce._core.bins import Bins
from mgreduce._core.digits import Digits
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.groups import Labels

_MOST_EDGE_BYTES = 20 << 10  # in shared memory
_MOST_HELD_PREFIXES = 14  # comparing with each then costs as much as searching them
_MOST_BINS_AN_INTEGER = 1 << 13  # beyond which stretched values would overflow


class Finder(NamedTuple):
    cuda_type: str
    table: np.ndarray | None  # the struct starts with its address
    parameters: bytes
    shared_bytes: int = 0
    nodes: tuple[int, ...] = ()  # the nodes that it reads, unless it reads the terms' label


@lru_cache(maxsize=64)
def finder_of(labels: Labels) -> Finder:
    if labels.digits:
        return _of_digits(labels.digits)
    if labels.joint:
        return _of_joint(labels.joint)
    if labels.bins:
        return _of_bins(labels.bins, _MOST_EDGE_BYTES)
    return Finder("IntegerLabels", None, struct.pack("=q", labels.size - labels.keeps_strays))


@lru_cache(maxsize=64)
def finder_of_short_integers(bins: Bins) -> Finder | None:
    """A finder that computes the bin of an integer of up to 16 bits, or None if no line fits."""
    if bins.scale is None or bins.scale >= _MOST_BINS_AN_INTEGER:
        return None
    limits = bins.limits.astype(float)
    scale, limits = bins.count / (limits[-1] - limits[0]), limits.clip(-(1 << 16), 1 << 16)
    # A slope has 32 bits behind the point and none before it, so a steep line stretches the values.
    low, high, stretch = ceil(limits[0]), floor(limits[-1]), floor(scale) + 1
    slope = min(round(scale / stretch * 2**32), 2**32 - 1)
    # Neither the line nor the bins ever fall, so they agree if they do on both sides of each edge.
    values = (np.ceil(limits) - [[1], [0]]).clip(low, high).ravel()
    wanted = bins.locate(values.astype(bins.dtype))
    line = (values.astype(np.int64) - low) * stretch * slope
    offset = ((wanted << 32) - line).max()
    if wanted.min() < 0 or ((line + offset >> 32).clip(max=bins.count - 1) != wanted).any():
        return None
    numbers = stretch, low * stretch, (high - low) * stretch, slope, bins.count - 1, offset
    return Finder("WholeBins", None, struct.pack("=Ii3I4xq", *numbers))


def _of_bins(bins: Bins, room: int) -> Finder:
    """The finder for bins. Its table goes to shared memory if it fits in `room` bytes."""
    limits, dtype = bins.limits, bins.dtype
    if bins.scale is not None:
        kind, table = "EvenBins", np.append(bins.beginnings, dtype.type(-np.inf))
        numbers: tuple[np.generic, ...] = limits[0], bins.scale
    else:
        kind, table = "SearchedBins", _as_tree(limits[:-1])
        numbers = limits[0], limits[-1], np.int64(bins.count - 1)
    in_shared = table.nbytes <= room
    return Finder(
        f"{kind}<{cuda_type(dtype)}, {+in_shared}>",
        table,
        _words(np.int64(len(table)), *numbers),
        (table.nbytes + -table.nbytes % 8) * in_shared,
    )


def _of_joint(joint: Sequence[Bins]) -> Finder:
    """The finder for joint bins. The first tables that fit go to shared memory, in order."""
    tables, parameters, kinds, shared_bytes = b"", b"", [], 0
    for bins in joint:
        part = _of_bins(bins, _MOST_EDGE_BYTES - len(tables))
        assert part.table is not None
        parameters += struct.pack("=q", len(tables) // 8) + part.parameters
        tables += part.table.tobytes() + bytes(-part.table.nbytes % 8)
        shared_bytes += part.shared_bytes
        kinds.append(part.cuda_type)
    words = np.frombuffer(tables, np.uint64)
    return Finder(f"JointBins<{', '.join(kinds)}>", words, parameters, shared_bytes)


def _of_digits(digits: Digits) -> Finder:
    if not digits.number:
        return Finder("FirstDigit", None, struct.pack("=q", digits.shift))
    key = "u64" if digits.dtype.itemsize == 8 else "u32"
    parameters = struct.pack("=3q", digits.targets, digits.shift, digits.width)
    held = digits.targets if digits.targets <= _MOST_HELD_PREFIXES else 0
    # Without prefixes, each run is given their address.
    prefixes = np.frombuffer(digits.content or bytes(8), np.uint64)
    return Finder(f"LaterDigit<{key}, {held}>", prefixes, parameters)


def _as_tree(edges: np.ndarray) -> np.ndarray:
    levels, dtype = (len(edges) - 1).bit_length(), edges.dtype
    ordered = np.full(1 << levels, np.inf if dtype.kind == "f" else np.iinfo(dtype).max, dtype)
    ordered[: len(edges)] = edges
    rows = [ordered[1 << level :: 2 << level] for level in reversed(range(levels))]
    return np.concatenate([ordered[:1], *rows])


def _words(*numbers: np.generic) -> bytes:
    return b"".join(number.tobytes().ljust(8, b"\0") for number in numbers)
