"""A lazy call, with all that it takes to run it by any route."""

from collections.abc import Callable, Hashable, Sequence
from math import isnan, prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.graphs import Chunked
from mgreduce._core.groups import Strided
from mgreduce._core.request import Request
from mgreduce._core.unread import Readable, Viewed
from mgreduce._execute import folds as tasks
from mgreduce._plan.cohorts import Cohorts
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.schedule import Group, OutputChunk, usual_chunk_bytes
from mgreduce._plan.sources import InFile, Input, Resident, Source

_MOST_REMEMBERED = 256
_Plan = TypeVar("_Plan")


class Reduction(NamedTuple):
    """It is over the sources that the called arrays are made of."""

    request: Request
    inputs: tuple[Input, ...]  # the first has the whole shape
    called: tuple[Chunked, ...]  # with the first one's chunks, except on axes that broadcast
    unfused: tasks.Unfused | None  # None if the inputs are the called arrays themselves
    presentation: Presentation
    device: DeviceChoice
    split_every: int | None
    first: Chunked  # the first of `called`, with its chunks cut where cohorts part
    cohorts: tuple[Cohorts, ...]  # for each of the request's groups, and then any strips
    awaited: Chunked | None = None  # its one chunk is the `Labels` that an earlier pass finds

    @property
    def called_request(self) -> Request:
        return self.unfused.request if self.unfused else self.request

    @property
    def sources(self) -> list[Source]:
        return [each.source for each in self.inputs]

    @property
    def is_resident(self) -> bool:
        return isinstance(self.inputs[0].source, Resident)

    @property
    def residents(self) -> list[Resident]:
        return [source for source in self.sources if isinstance(source, Resident)]

    @property
    def large(self) -> list[Input]:
        """Those that aren't broadcast. The others are small, and may come from anywhere."""
        return [each for each in self.inputs if repr(each.shape) == repr(self.inputs[0].shape)]

    def holders(self, inputs: Sequence[Input]) -> list[np.ndarray]:
        """For each that is resident, who holds its part of each of our chunks."""
        return [
            each.spread(each.source.holders, self.first.chunks)
            for each in inputs
            if isinstance(each.source, Resident)
        ]

    def remembered(self, make: Callable[["Reduction"], _Plan], *settings: Hashable) -> _Plan:
        """`make(self)`, kept with a resident input while no chunk is known to have moved.

        It must hold no input, or the first one would keep the others on the workers.
        """
        if not isinstance(source := self.inputs[0].source, Resident):
            return make(self)
        inputs: Any = [(a.array.key, type(a.source), a.shape, a.view) for a in self.inputs]
        called = [array.key for array in self.called]
        placement = *[resident.version for resident in self.residents], source.on_gpu
        key = make, self.request, *inputs, *called, placement, usual_chunk_bytes(), *settings
        memory = source.memory
        made = memory.pop(key, None)
        made = memory[key] = make(self) if made is None else made
        if len(memory) > _MOST_REMEMBERED:
            memory.pop(next(iter(list(memory))), None)
        return made

    @property
    def elements(self) -> int:
        """Or 0 if Dask doesn't know."""
        return 0 if isnan(size := prod(self.first.shape)) else int(size)

    @property
    def from_dask(self) -> list[Input]:
        return [each for each in self.inputs if not self._is_read_by_folds(each)]

    def _is_read_by_folds(self, each: Input) -> bool:
        return isinstance(self.inputs[0].source, InFile) and isinstance(each.source, InFile)

    def fold(self, output: OutputChunk, group: Group) -> tasks.Fold:
        files = tuple(self._file(each, group) for each in self.inputs)
        cuts = tuple(
            None if file else _cuts(each, group)
            for each, file in zip(self.inputs, files, strict=True)
        )
        stretched = tuple(map(self._stretched, self.inputs))
        where = group.starts, group.extents, output.corner, output.shape
        request, unfused = self.request, self.unfused
        if request.unfolds:
            groups = _narrowed(request, output, group)
            request, unfused = tasks.with_groups(request, unfused, groups)
        how = request, unfused, files, cuts, stretched
        fold = tasks.Fold(*how, *where, self.device, self.is_resident, self.elements)
        labels = request.labels
        return tasks.with_labels(fold, labels) if labels and labels.digits else fold

    def _file(self, each: Input, group: Group) -> Readable | None:
        if not (isinstance(each.source, InFile) and self._is_read_by_folds(each)):
            return None
        file = each.source.file
        file = Viewed(file, each.cut.view, each.shape) if each.cut else file
        return tasks.part_of(file, group.starts, group.extents)

    def _stretched(self, each: Input) -> tuple[bool, ...]:
        if self._is_read_by_folds(each):
            lengths = zip(each.shape, self.first.shape, strict=True)
            return tuple(own == 1 != whole for own, whole in lengths)
        if each.cut:
            used = {along.axis for along in each.cut.view}
            return tuple(axis not in used for axis in range(self.request.ndim))
        # By chunks, since an axis of length 1 can have empty ones too.
        chunks = zip(each.array.chunks, self.first.chunks, strict=True)
        return tuple(own == (1,) != whole for own, whole in chunks)


def _narrowed(request: Request, output: OutputChunk, group: Group) -> tuple[Strided, ...]:
    """As much of the runs and windows as one fold needs, numbered for its output."""
    starts, stops = group.starts.min(0).tolist(), (group.starts + group.extents).max(0).tolist()
    return tuple(
        own.narrowed(first, size, starts[own.axis], stops[own.axis])
        for own, first, size in zip(request.output_axes, output.start, output.shape, strict=True)
        if isinstance(own, Strided)
    )


def _cuts(each: Input, group: Group) -> tasks.Cuts | None:
    if each.cut is None:
        return None
    places = each.places(group.indices, group.starts)
    corners, ends = np.empty_like(places), np.empty_like(places)
    for axis, edges in enumerate(each.cut.edges):
        corners[:, axis], ends[:, axis] = edges[places[:, axis]], edges[places[:, axis] + 1]
    return tasks.Cuts(each.cut.view, corners, ends - corners)
