"""A lazy call, with all that it takes to run it by any route."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import dask.array as da

from mgreduce._core.request import Request
from mgreduce._pipeline import tasks
from mgreduce._pipeline.devices import DeviceChoice
from mgreduce._pipeline.grouping import usual_chunk_bytes
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.schedule import Group, OutputChunk
from mgreduce._pipeline.sources import InFile, Input, Resident

_MOST_REMEMBERED = 256
_Plan = TypeVar("_Plan")


class Reduction(NamedTuple):
    request: Request
    inputs: tuple[Input, ...]  # with the first one's chunks, except on axes that broadcast
    presentation: Presentation
    device: DeviceChoice
    split_every: int | None

    @property
    def first(self) -> da.Array:
        return self.inputs[0].array

    @property
    def residents(self) -> list[Resident]:
        return [source for _, source in self.inputs if isinstance(source, Resident)]

    def remembered(self, make: Callable[["Reduction"], _Plan], *settings: Hashable) -> _Plan:
        """`make(self)`, kept with a resident input while no chunk is known to have moved.

        It must hold no input, or the first one would keep the others on the workers.
        """
        if not isinstance(source := self.inputs[0].source, Resident):
            return make(self)
        inputs = tuple(
            [(a.name, repr(type(own)), getattr(own, "version", 0)) for a, own in self.inputs]
        )
        key = make, self.request, inputs, source.on_gpu, usual_chunk_bytes(), *settings
        memory = source.memory
        made = memory[key] = memory.pop(key, None) or make(self)
        if len(memory) > _MOST_REMEMBERED:
            memory.pop(next(iter(list(memory))), None)
        return made

    @property
    def from_dask(self) -> list[Input]:
        return [each for each in self.inputs if not self._is_read_by_folds(each)]

    def _is_read_by_folds(self, each: Input) -> bool:
        return isinstance(self.inputs[0].source, InFile) and isinstance(each.source, InFile)

    def fold(self, output: OutputChunk, group: Group) -> tasks.Fold:
        files = tuple(
            tasks.part_of(each.source.file, group.starts, group.extents)
            if isinstance(each.source, InFile) and self._is_read_by_folds(each)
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
