"""Finds order statistics a digit at a time, from counts alone. The twin is in narrow.cuh."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from mgreduce._accumulators.order import Selection, in_order_of_outputs
from mgreduce._accumulators.sum import Count
from mgreduce._core.digits import WIDTHS, Digits
from mgreduce._core.groups import Labels
from mgreduce._core.keys import key_dtype
from mgreduce._core.request import Output, Request, Shape
from mgreduce._core.twins import ValueOf


def passes_of(selection: Selection) -> list[Digits]:
    """The digits of each pass, without prefixes. Each q has two targets: a rank and the next."""
    keys, targets = key_dtype(selection.dtype), 2 * len(selection.q)
    return [Digits(keys, n, targets if n else 1) for n in range(len(WIDTHS[keys.itemsize]))]


@lru_cache(maxsize=256)
def counting(request: Request, digits: Digits) -> Request:
    """The request that counts the keys by their digit, for one pass of a quantile."""
    term = request.terms[0]._replace(accumulator=Count(), label=request.terms[0].source)
    outputs = (Output(ValueOf(), (0,), np.dtype(np.int64)),)
    groups = (Labels(None, digits.size, digits=digits),)
    return replace(request, terms=(term,), outputs=outputs, results=(), alarms=(), groups=groups)


@dataclass(frozen=True, eq=False)
class Progress:
    """What the passes so far have found. Arrays have a row for each slice."""

    passes: int
    shape: Shape  # of the slices
    values: np.ndarray  # how many aren't NaN
    nans: np.ndarray
    # For each target: the digits of its key, how many keys have them, and its rank among those.
    prefixes: np.ndarray
    candidates: np.ndarray
    ranks: np.ndarray

    def labels(self, request: Request) -> Labels:
        digits = passes_of(Selection.of(request))[self.passes]
        content = np.sort(self.prefixes, axis=1).tobytes()
        return Labels(None, digits.size, digits=replace(digits, slices=self.shape, content=content))

    def outputs(self, request: Request) -> list[np.ndarray]:
        """The request's outputs. It must be called after the last pass."""
        keys = self.prefixes[:, 0::2], self.prefixes[:, 1::2]
        quantiles = Selection.of(request).values(*keys, self.values, self.nans)
        empties = np.array([self.values + self.nans, self.values]) == 0
        parts = np.ascontiguousarray(quantiles.T), empties
        return in_order_of_outputs(request, *(rows.reshape(-1, *self.shape) for rows in parts))


def narrowed(request: Request, counts: np.ndarray, before: Progress | None = None) -> Progress:
    """Takes in one pass's counts, which settle the next digit of each target's key."""
    selection = Selection.of(request)
    digits = passes_of(selection)[before.passes if before else 0]
    tables = counts.reshape(-1, digits.targets, 1 << digits.width)
    before = before or _at_the_start(selection, tables[:, 0], counts.shape[:-1])
    prefixes, candidates, ranks = (np.empty(before.ranks.shape, np.int64) for _ in range(3))
    slices = np.arange(len(tables))
    for target, (prefix, rank) in enumerate(zip(before.prefixes.T, before.ranks.T, strict=True)):
        table = tables[slices, (before.prefixes < prefix[:, None]).sum(axis=1)]
        up_to = table.cumsum(axis=1)
        if (up_to[:, -1] != before.candidates[:, target]).any():
            raise RuntimeError(
                "The data changed between two of the passes that a quantile takes. Persist it, "
                "or make its chunks the same every time."
            )
        digit = (up_to[:, :-1] <= rank[:, None]).sum(axis=1)
        prefixes[:, target] = prefix.view(np.int64) << digits.width | digit
        candidates[:, target] = table[slices, digit]
        ranks[:, target] = rank - up_to[slices, digit] + table[slices, digit]
    targets = prefixes.view(np.uint64), candidates, ranks
    return Progress(before.passes + 1, before.shape, before.values, before.nans, *targets)


def _at_the_start(selection: Selection, counts: np.ndarray, shape: Shape) -> Progress:
    everything, nans = counts.sum(axis=1), counts[:, -1] * (selection.dtype.kind == "f")
    first, share = selection.ranks(everything - nans)
    ranks = np.stack([first, first + (share > 0)], axis=-1).reshape(len(first), 2 * first.shape[1])
    ranks = np.broadcast_to(ranks, (len(counts), ranks.shape[1]))
    candidates = np.broadcast_to(everything[:, None], ranks.shape)
    prefixes = np.zeros(ranks.shape, np.uint64)
    return Progress(0, shape, everything - nans, nans, prefixes, candidates, ranks)
