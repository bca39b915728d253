"""`--coarsen`: statistics of neighbours."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from toolz import dissoc

import mgreduce
from mgreduce._api.by_group import Boundary, stats_of_windows
from mgreduce._api.streaming import Results
from mgreduce._cli.analyses.along_axes import Analysis
from mgreduce._cli.errors import CommandError
from mgreduce._cli.region import Region
from mgreduce._files.writers.layout import OutputAxis
from mgreduce._files.writers.rulers import LONGITUDE, has_name


class WindowAnalysis(Analysis):
    """Treats each axis that `--axis` names as one window of its whole length."""

    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        super().__init__(arguments, region, prefix)
        self.reduced = self.reduced if arguments.axis else []
        for number, window in region.window_lengths("--coarsen", arguments.coarsen, "2"):
            name, length = region.name(number), len(region.indices(number))
            flag = f"--coarsen {name}={window}"
            if number in self.reduced:
                raise CommandError(f"{flag} names an axis that --axis takes away")
            if window > length and (arguments.boundary != "pad" or not length):
                raise CommandError(f"{flag} is longer than that axis, of length {length:,}")
            if length % window and not arguments.boundary:
                raise CommandError(
                    f"{flag} doesn't divide the length {length:,}: add --boundary trim to leave "
                    "the rest out, or --boundary pad for a short last window"
                )
            self.windows[number] = min(window, length)

    def reduce(self, names: Sequence[str], **keywords: Any) -> Results:
        region = self.region
        lengths = self.windows | {number: len(region.indices(number)) for number in self.reduced}
        # `coarsen` itself takes one statistic, and would read the file for each.
        return stats_of_windows(
            self.values,
            {region.numbers.index(number): length for number, length in lengths.items()},
            names,
            self.arguments.boundary or "exact",
            **dissoc(keywords, "axis"),
        )

    def axes(self) -> list[OutputAxis]:
        return [self._coarse(axis, self.windows.get(n, 1)) for n, axis in self.kept.items()]

    def _coarse(self, axis: OutputAxis, window: int) -> OutputAxis:
        boundary: Boundary = self.arguments.boundary or "exact"
        stop = axis.length if boundary == "pad" else axis.length - axis.length % window
        centres = given = axis.coordinates
        if given is not None and window > 1:
            mean = partial(mgreduce.coarsen, factors={0: window}, boundary=boundary, device="cpu")
            centres, angles = mean(given), given.astype(np.float64)
            if has_name(axis, LONGITUDE) and (abs(np.diff(angles)) > 180).any():
                west = -180 if angles.min() < 0 else 0
                centres[:] = (mean(np.unwrap(angles, period=360)) - west) % 360 + west
        indices, middle = axis.indices[:stop:window], axis.indices.step * (window - 1) / 2
        return replace(axis, indices=indices, coordinates=centres, middle=middle)
