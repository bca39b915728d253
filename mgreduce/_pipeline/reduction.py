"""A lazy call, with all that it takes to run it by any route."""

from typing import NamedTuple

import dask.array as da

from mgreduce._core.request import Request
from mgreduce._pipeline import tasks
from mgreduce._pipeline.devices import DeviceChoice
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.schedule import Group, OutputChunk
from mgreduce._pipeline.sources import InFile, Input, Resident


class Reduction(NamedTuple):
    request: Request
    inputs: tuple[Input, ...]  # with the first one's chunks, except on axes that broadcast
    presentation: Presentation
    device: DeviceChoice
    split_every: int | None

    @property
    def first(self) -> da.Array:
        return self.inputs[0].array

    def reads_for_itself(self, each: Input) -> bool:
        """Whether folds read that input from its file, and don't get its chunks from Dask."""
        return isinstance(self.inputs[0].source, InFile) and isinstance(each.source, InFile)

    def fold(self, output: OutputChunk, group: Group) -> tasks.Fold:
        files = tuple(
            tasks.part_of(each.source.file, group.starts, group.extents)
            if isinstance(each.source, InFile) and self.reads_for_itself(each)
            else None
            for each in self.inputs
        )
        stretched = tuple(
            tuple(own == 1 != whole for own, whole in zip(a.shape, self.first.shape, strict=True))
            for a, _ in self.inputs
        )
        threaded = isinstance(self.inputs[0].source, Resident)
        where = group.starts, group.extents, output.corner, output.shape
        return tasks.Fold(self.request, files, stretched, *where, self.device, threaded)
