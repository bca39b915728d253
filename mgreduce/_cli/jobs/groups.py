"""`--by`: statistics for each label that occurs."""

import argparse
from collections.abc import Mapping
from typing import Any

import dask.array as da
import numpy as np

import mgreduce
from mgreduce._api.table import selects
from mgreduce._cli.errors import CommandError
from mgreduce._cli.inputs import shown
from mgreduce._cli.jobs.along_axes import Fetch, Job, Results
from mgreduce._cli.jobs.labels import distinct, open_labels
from mgreduce._cli.region import Region
from mgreduce._files.writers import OutputAxis

# Labels along one axis take a faster route if they are in memory, and allow medians.
MAX_LABELS_HELD = 2**22


class GroupJob(Job):
    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        super().__init__(arguments, region, prefix)
        self.title = shown(arguments.by)
        self.labels = open_labels(arguments, region, self.reduced)
        self.files |= self.labels.files
        self.remarks = [f"for each {self.labels.name}"]
        values = self.labels.values
        along = [n for n, length in zip(region.numbers, values.shape, strict=True) if length > 1]
        if not set(self.labels.places) & set(self.reduced):
            names = ", ".join(map(region.name, self.labels.places)) or "no axis"
            raise CommandError(
                f"--by {self.title} lies along {names}, and must lie along a reduced axis: "
                "name it in --axis, and --select no single index of it"
            )
        # Then a group may be absent from some of the slices.
        self.has_gaps = not set(along) <= set(self.reduced)
        self.is_held = len(along) <= 1 and values.size <= MAX_LABELS_HELD
        name = next(filter(selects, arguments.stat), None)
        if name and (self.has_gaps or not self.is_held):
            raise CommandError(
                f"{name} by group needs labels along one reduced axis, such as time.month, "
                f"and --by {self.title} has shape {values.shape}"
            )
        self.by: Any = values
        self.found = np.arange(2)
        if self.is_held:
            self.by = values.compute(scheduler="synchronous")
            self._found(distinct(self.by, self.title))

    def survey(self, fetch: Fetch) -> None:
        super().survey(fetch)
        if self.is_held:
            return
        found = [np.empty(0, self.by.dtype)]

        def put(box: object, blocks: Mapping[str, np.ndarray]) -> None:
            found.extend(blocks.values())
            if sum(map(len, found[1:])) > len(found[0]):
                found[:] = [np.unique(np.concatenate(found))]

        # Each chunk arrives by itself, so it needn't have the shape that Dask expects.
        chunks = self.by.map_blocks(distinct, self.title, meta=found[0])
        fetch({"labels": chunks}, put)
        self._found(np.unique(np.concatenate(found)))

    def _found(self, labels: np.ndarray) -> None:
        if not labels.size:
            raise CommandError(f"--by {self.title} holds no label but missing ones")
        self.found = labels

    def results(self) -> Results:
        array, names, found = self.region.array, self.arguments.stat, self.found
        keywords = self.keywords()
        if self.by.size == 1:  # All in one group, which a median takes only so.
            plain = mgreduce.stats(array, names, **keywords)
            return {name: da.expand_dims(own, self._place()) for name, own in plain.items()}
        if found.dtype.kind != "f" and np.array_equal(found, np.arange(len(found))):
            keywords["size"] = len(found)
        else:
            # A bin from each label to the next numbers them in the kernel, however sparse they are.
            keywords["bins"] = np.append(found, found[-1])
        if self.has_gaps:
            keywords["empty"] = {name: np.nan for name in names if self._needs_nan(name)}
        return mgreduce.stats_by(array, self.by, names, **keywords)

    def axes(self) -> list[OutputAxis]:
        name, attributes, words = self.labels.name, self.labels.attributes, self.labels.words
        labels = self.found.astype(np.int64) if self.found.dtype.kind == "f" else self.found
        labels = np.array(words)[labels] if words else labels
        axes = super().axes()
        while name in [axis.name for axis in axes] + [own.name for own in self.variables]:
            name += "_"
        groups = OutputAxis(name, range(len(labels)), labels, attributes, holds_groups=True)
        axes.insert(self._place(), groups)
        return axes

    def dtype(self, statistic: str, computed: np.dtype) -> np.dtype:
        if self.has_gaps and self._needs_nan(statistic) and computed.kind in "biu":
            return np.promote_types(computed, np.float32)
        return super().dtype(statistic, computed)

    def _place(self) -> int:
        return self.region.numbers.index(self.reduced[0])

    @staticmethod
    def _needs_nan(statistic: str) -> bool:
        """For an empty group, where the library gives the far end of an integer dtype."""
        return statistic.removeprefix("nan") in ("min", "max")
