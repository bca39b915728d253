"""`--histogram`: counts in equal bins, which are the last axis."""

import argparse
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np
from toolz import dissoc

import mgreduce
from mgreduce._api.streaming import Results
from mgreduce._cli.analyses.along_axes import Analysis
from mgreduce._cli.errors import CommandError
from mgreduce._cli.region import Region
from mgreduce._files.writers.layout import OutputAxis, OutputVariable


class HistogramAnalysis(Analysis):
    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        super().__init__(arguments, region, prefix)
        if self.draft.dtype.kind == "c":
            raise CommandError(f"{region.title} holds complex numbers, which have no --histogram")
        if not (arguments.range or region.array.size):
            raise CommandError(f"{region.title} holds no values to set the bins by: give --range")
        self.range = arguments.range

    def unknowns(self) -> dict[str, da.Array]:
        if self.range is not None:
            return super().unknowns()
        ends = mgreduce.stats(self.values, ["nanmin", "nanmax"], device=self.arguments.device)
        return super().unknowns() | ends

    def learn(self, values: Mapping[str, np.ndarray]) -> None:
        super().learn(values)
        if self.range is None:
            self.range = [values[name].astype(self._dtype())[()] for name in ("nanmin", "nanmax")]
        if not np.isfinite(self.range).all():
            low, high = self.range
            raise CommandError(f"{self.region.title} runs from {low} to {high}: give --range")

    def reduce(self, names: Sequence[str], **keywords: Any) -> Results:
        return {"counts": self._counts(self.values, **keywords)}

    def axes(self) -> list[OutputAxis]:
        edges, given = self._edges(), self.attributes
        attributes = {key: text for key, text in given.items() if key != "cell_methods"}
        centres = edges[:-1] / 2 + edges[1:] / 2
        bins = OutputAxis(
            f"{self.prefix}bin", range(len(centres)), centres, attributes, edges=edges
        )
        return [*super().axes(), bins]

    @cached_property
    def variables(self) -> list[OutputVariable]:
        draft = self._counts(self.draft, **self.draft_keywords())
        long_name = f"histogram of {self.attributes.get('long_name', self.region.volume.name)}"
        if self.weights is not None:
            long_name += f", weighted by {self.arguments.weights}"
        return [OutputVariable("counts", draft.dtype, {"long_name": long_name}, self.prefix)]

    def _counts(self, array: da.Array, **keywords: Any) -> da.Array:
        return mgreduce.histogram(array, self._edges(), **dissoc(keywords, "ddof", "fill_value"))[0]

    def _edges(self) -> np.ndarray:
        count = self.arguments.histogram
        if self.range is None:
            return np.arange(count + 1.0)
        return np.histogram_bin_edges(np.empty(0, self._dtype()), count, self.range)

    def _dtype(self) -> np.dtype:
        dtype = self.draft.dtype
        return np.dtype(np.uint8) if dtype.kind == "b" else dtype
