"""Statistics of one variable along axes, on which the other analyses build."""

import argparse
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._api.streaming import Results
from mgreduce._api.table import look_up
from mgreduce._cli.analyses.meanings import result_attributes
from mgreduce._cli.analyses.weights import open_weights
from mgreduce._cli.errors import CommandError, reducing
from mgreduce._cli.region import Region, attributes_of
from mgreduce._cli.rolling import RollingWindow, ddof_for
from mgreduce._files.writers.layout import OutputAxis, OutputLayout, OutputVariable

# The result that counts the values whose weight is missing. It is checked, and not written.
UNWEIGHTED = "unweighted"


class Analysis:
    """The statistics of one variable. All lists of axes hold the file's numbers for them."""

    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        self.arguments, self.region, self.prefix = arguments, region, prefix
        if region.array.dtype.names:  # The library's advice is for Python.
            raise CommandError(
                f"{region.title} cannot be reduced: '{region.volume.name}' holds records, "
                "not numbers"
            )
        self.weights, weight_files = open_weights(arguments, region)
        self.files = region.volume.files | weight_files
        self.reduced = region.choose_axes(arguments.axis) if arguments.axis else region.numbers
        # By axis, how many neighbours make one result, where that axis stays.
        self.windows: dict[int, int] = {}
        self.remarks: list[str] = []
        self._lacks_weights = False
        # The draft has the shape and dtype of what is reduced. The real graph needs the cluster.
        self.draft, self.attributes = stand_in(region.array), attributes_of(region.volume)
        if name := arguments.rolling_stat:
            self._rolling = RollingWindow(arguments, region)
            with reducing(region.title):
                self.draft = stand_in(self._rolling.statistic(name, self.draft))
            self.attributes = self._rolling.attributes(name)

    @cached_property
    def values(self) -> da.Array:
        """What is reduced: the region, or the statistic of its rolling windows."""
        if name := self.arguments.rolling_stat:
            return self._rolling.statistic(name, self.region.array, self.arguments.device)
        return self.region.array

    def unknowns(self) -> dict[str, da.Array]:
        """What a first pass must find before the results can be built. No array has an axis."""
        if self.weights is None or self.weights.dtype.kind != "f":
            return {}
        return {"lacks_weights": mgreduce.any(da.isnan(self.weights), device=self.arguments.device)}

    def learn(self, values: Mapping[str, np.ndarray]) -> None:
        """Takes the values of `unknowns`. Until then, an axis that needs them is a stand-in."""
        self._lacks_weights = bool(values.get("lacks_weights"))

    def results(self) -> Results:
        """Arrays with the layout's shape, except that axes of length 1 may be extra or missing."""
        results = self.reduce(self.arguments.stat, **self.keywords())
        if not self._lacks_weights:
            return results
        # Weights are often missing just where the data is. Counting along the same axes lets the
        # check share the statistics' read.
        keywords = {key: self.keywords()[key] for key in ("axis", "reproducible", "device")}
        [count] = self.reduce(["count"], where=da.isnan(self.weights), **keywords).values()
        return {**results, UNWEIGHTED: count}

    def reduce(self, names: Sequence[str], **keywords: Any) -> Results:
        return mgreduce.stats(self.values, names, **keywords)

    def axes(self) -> list[OutputAxis]:
        return list(self.kept.values())

    def layout(self) -> OutputLayout:
        region = self.region
        fixed = [region.axis(n) for n in range(len(region.index)) if n not in region.numbers]
        volume = region.volume
        return OutputLayout(volume.name, self.axes(), self.variables, fixed, volume.place.affine)

    @cached_property
    def kept(self) -> dict[int, OutputAxis]:
        return {n: self.region.axis(n) for n in self.region.numbers if n not in self.reduced}

    @cached_property
    def variables(self) -> list[OutputVariable]:
        """The results' names, dtypes and attributes, from the draft, so no cluster is needed."""
        region, weights = self.region, self.weights
        drafts = mgreduce.stats(self.draft, self.arguments.stat, **self.draft_keywords())
        over = [region.name(number) for number in sorted({*self.reduced, *self.windows})]
        given, variables = self.attributes, []
        for name, draft in drafts.items():
            is_weighted = weights is not None and "weights" in look_up(name).keywords
            remarks = self.remarks + [f"weighted by {self.arguments.weights}"] * is_weighted
            attributes = result_attributes(name, region.volume.name, given, over, remarks)
            dtype = self.dtype(name, draft.dtype)
            variables.append(OutputVariable(name, dtype, attributes, self.prefix))
        return variables

    def dtype(self, statistic: str, computed: np.dtype) -> np.dtype:
        # A difference can pass the largest signed value. It wraps, so its bits are right.
        is_difference = statistic == "ptp" and computed.kind == "i"
        return np.dtype(f"u{computed.itemsize}") if is_difference else computed

    def keywords(self) -> dict[str, Any]:
        names = ("fill_value", "reproducible", "device")
        is_all = self.reduced == self.region.numbers
        axis = None if is_all else tuple(map(self.region.numbers.index, self.reduced))
        given = {name: getattr(self.arguments, name) for name in names}
        ddof = ddof_for(self.arguments, self.arguments.stat)
        return given | {"axis": axis, "weights": self.weights, "ddof": ddof}

    def draft_keywords(self) -> dict[str, Any]:
        """The keywords for a call on a stand-in, which only tells the results' dtypes."""
        weights = None if self.weights is None else stand_in(self.weights)
        return self.keywords() | {"weights": weights, "device": "auto"}


def stand_in(array: da.Array) -> da.Array:
    return da.empty(array.shape, dtype=array.dtype, chunks=-1)
