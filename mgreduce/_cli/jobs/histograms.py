"""`--histogram`: counts in equal bins, which are the last axis."""

import argparse
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._cli.errors import CommandError
from mgreduce._cli.jobs.along_axes import Fetch, Job, Results, stand_in
from mgreduce._cli.region import Region, attributes_of
from mgreduce._files.writers import OutputAxis, OutputVariable


class HistogramJob(Job):
    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        super().__init__(arguments, region, prefix)
        if region.array.dtype.kind == "c":
            raise CommandError(f"{region.title} holds complex numbers, which have no --histogram")
        if not (arguments.range or region.array.size):
            raise CommandError(f"{region.title} holds no values to set the bins by: give --range")
        self.range = arguments.range

    def survey(self, fetch: Fetch) -> None:
        super().survey(fetch)
        if self.range is not None:
            return
        array, ends = self.region.array, dict[str, np.ndarray]()
        extremes = mgreduce.stats(array, ["nanmin", "nanmax"], device=self.arguments.device)
        fetch(extremes, lambda box, blocks: ends.update(blocks))
        self.range = tuple(ends[name].astype(self._dtype())[()] for name in extremes)
        if not np.isfinite(self.range).all():
            low, high = self.range
            raise CommandError(f"{self.region.title} runs from {low} to {high}: give --range")

    def results(self) -> Results:
        return {"counts": self._counts(self.region.array, self.weights, self.arguments.device)}

    def axes(self) -> list[OutputAxis]:
        edges, given = self._edges(), attributes_of(self.region.volume)
        attributes = {key: text for key, text in given.items() if key != "cell_methods"}
        centres = edges[:-1] / 2 + edges[1:] / 2
        bins = OutputAxis(
            f"{self.prefix}bin", range(len(centres)), centres, attributes, edges=edges
        )
        return [*super().axes(), bins]

    @cached_property
    def variables(self) -> list[OutputVariable]:
        draft = self._counts(stand_in(self.region.array), stand_in(self.weights), "auto")
        volume = self.region.volume
        long_name = f"histogram of {volume.long_name or volume.name}"
        if self.weights is not None:
            long_name += f", weighted by {self.arguments.weights}"
        return [OutputVariable("counts", draft.dtype, {"long_name": long_name}, self.prefix)]

    def _counts(self, array: da.Array | None, weights: da.Array | None, device: Any) -> da.Array:
        keywords = {name: self.keywords()[name] for name in ("axis", "reproducible")}
        edges = self._edges()
        return mgreduce.histogram(array, edges, weights=weights, device=device, **keywords)[0]

    def _edges(self) -> np.ndarray:
        count = self.arguments.histogram
        if self.range is None:
            return np.arange(count + 1.0)
        return np.histogram_bin_edges(np.empty(0, self._dtype()), count, self.range)

    def _dtype(self) -> np.dtype:
        dtype = self.region.array.dtype
        return np.dtype(np.uint8) if dtype.kind == "b" else dtype
