"""Statistics of one variable along axes, on which the other jobs build."""

import argparse
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._api.table import look_up
from mgreduce._cli.errors import CommandError
from mgreduce._cli.jobs.meanings import result_attributes
from mgreduce._cli.jobs.weights import open_weights
from mgreduce._cli.region import Region, attributes_of
from mgreduce._files.writers import OutputAxis, OutputLayout, OutputVariable, Put

Results = Mapping[str, da.Array]
# Computes arrays, and hands them over box by box.
Fetch = Callable[[Results, Put], None]


class Job:
    """All lists of axes hold the file's numbers for them."""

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

    def survey(self, fetch: Fetch) -> None:
        """Any first passes. An axis that needs one is a stand-in until then."""
        if self.weights is None or self.weights.dtype.kind != "f":
            return
        missing = da.isnan(self.weights)
        # Weights are often missing just where the data is. Only then is the data read to see.
        if self._count(fetch, missing) and (
            count := self._count(fetch, missing & ~da.isnan(self.region.array))
        ):
            raise CommandError(
                f"--weights {self.arguments.weights} is missing for {count:,} of the values of "
                f"{self.region.title}: give those a weight, such as 0, or --select others"
            )

    def _count(self, fetch: Fetch, marks: da.Array) -> int:
        found = dict[str, np.ndarray]()
        counted = mgreduce.stats(marks, ["sum"], device=self.arguments.device)
        fetch(counted, lambda box, blocks: found.update(blocks))
        return int(found["sum"])

    def results(self) -> Results:
        return mgreduce.stats(self.region.array, self.arguments.stat, **self.keywords())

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
        """From stand-ins, since the real graph depends on a cluster that hasn't started yet."""
        region, weights = self.region, self.weights
        keywords = self.keywords()
        keywords.update(weights=stand_in(weights), device="auto")
        drafts = mgreduce.stats(stand_in(region.array), self.arguments.stat, **keywords)
        over = [region.name(number) for number in sorted({*self.reduced, *self.windows})]
        given, variables = attributes_of(region.volume), []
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
        names = ("ddof", "fill_value", "reproducible", "device")
        is_all = self.reduced == self.region.numbers
        axis = None if is_all else tuple(map(self.region.numbers.index, self.reduced))
        given = {name: getattr(self.arguments, name) for name in names}
        return given | {"axis": axis, "weights": self.weights}


def stand_in(array: da.Array | None) -> da.Array | None:
    return None if array is None else da.empty(array.shape, dtype=array.dtype, chunks=-1)
