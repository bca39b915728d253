"""`--by`: statistics for each label that occurs."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import dask.array as da
import numpy as np
from dask.core import flatten

import mgreduce
from mgreduce._api.streaming import Results
from mgreduce._cli.analyses.along_axes import Analysis
from mgreduce._cli.analyses.labels import distinct, open_labels
from mgreduce._cli.errors import CommandError
from mgreduce._cli.inputs import redacted
from mgreduce._cli.region import Region
from mgreduce._files.writers.layout import OutputAxis

# Labels along one axis take a faster route if they are in memory.
MAX_LABELS_HELD = 2**22


class GroupAnalysis(Analysis):
    def __init__(self, arguments: argparse.Namespace, region: Region, prefix: str) -> None:
        super().__init__(arguments, region, prefix)
        self.title = redacted(arguments.by)
        self.labels = open_labels(arguments, region, self.reduced)
        self.files |= self.labels.files
        self.remarks = [f"for each {self.labels.name}"]
        values = self.labels.values
        along = [n for n, length in zip(region.numbers, values.shape, strict=True) if length > 1]
        if not set(self.labels.data_axes) & set(self.reduced):
            names = ", ".join(map(region.name, self.labels.data_axes)) or "no axis"
            raise CommandError(
                f"--by {self.title} lies along {names}, and must lie along a reduced axis: "
                "name it in --axis, and --select no single index of it"
            )
        # Labels that vary along a kept axis may leave a group out of some slices.
        self.has_gaps = not set(along) <= set(self.reduced)
        self.is_in_memory = len(along) <= 1 and values.size <= MAX_LABELS_HELD
        self.by: Any = values
        self.present = np.arange(2)  # The labels that occur. These stand in until they are known.
        if self.is_in_memory:
            self.by = values.compute(scheduler="synchronous")
            self._set_present(distinct(self.by, self.title))

    def unknowns(self) -> dict[str, da.Array]:
        if self.is_in_memory:
            return super().unknowns()
        # Its one chunk is the list of the labels that occur, whatever shape Dask expects.
        merge = partial(_distinct_in, self.title)
        meta = np.empty((), self.by.dtype)
        labels = da.reduction(self.by, merge, merge, dtype=meta.dtype, concatenate=False, meta=meta)
        return super().unknowns() | {"labels": labels}

    def learn(self, values: Mapping[str, np.ndarray]) -> None:
        super().learn(values)
        if not self.is_in_memory:
            self._set_present(values["labels"])

    def _set_present(self, labels: np.ndarray) -> None:
        if not labels.size:
            raise CommandError(f"--by {self.title} holds no label but missing ones")
        self.present = labels

    def reduce(self, names: Sequence[str], **keywords: Any) -> Results:
        if self.by.size == 1:  # All is in one group, so a median needn't sort whole slices.
            return super().reduce(names, **keywords)
        labels = self.present
        if labels.dtype.kind != "f" and np.array_equal(labels, np.arange(len(labels))):
            keywords["size"] = len(labels)
        else:
            # A bin from each label to the next numbers them in the kernel, however sparse they are.
            keywords["bins"] = np.append(labels, labels[-1])
        if self.has_gaps:
            keywords["empty"] = {name: np.nan for name in names if self._needs_nan(name)}
        return mgreduce.stats_by(self.values, self.by, names, **keywords)

    def axes(self) -> list[OutputAxis]:
        name, attributes, words = self.labels.name, self.labels.attributes, self.labels.words
        labels = self.present.astype(np.int64) if self.present.dtype.kind == "f" else self.present
        labels = np.array(words)[labels] if words else labels
        axes = super().axes()
        while name in [axis.name for axis in axes] + [variable.name for variable in self.variables]:
            name += "_"
        groups = OutputAxis(name, range(len(labels)), labels, attributes, holds_groups=True)
        axes.insert(self.region.numbers.index(self.reduced[0]), groups)
        return axes

    def dtype(self, statistic: str, computed: np.dtype) -> np.dtype:
        if self.has_gaps and self._needs_nan(statistic) and computed.kind in "biu":
            return np.promote_types(computed, np.float32)
        return super().dtype(statistic, computed)

    @staticmethod
    def _needs_nan(statistic: str) -> bool:
        """Whether the library would give an empty group the far end of an integer dtype."""
        return statistic.removeprefix("nan") in ("min", "max")


def _distinct_in(title: str, parts: Any, axis: object, keepdims: bool) -> np.ndarray:
    """The labels in a chunk, or in nested lists of what earlier calls have found."""
    return distinct(np.concatenate([*flatten(parts)]) if isinstance(parts, list) else parts, title)
