"""The stages that kernels run over chunks: reductions, selections, scans and maps."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import isnan, prod
from typing import NamedTuple, TypeVar

import numpy as np
from distributed.system import MEMORY_LIMIT

from mgreduce._cluster.devices import DeviceChoice
from mgreduce._cluster.memory import require_room_for
from mgreduce._compat.graphs import Chunked, usual_chunk_bytes
from mgreduce._core.fusion import fused
from mgreduce._core.groups import Labels
from mgreduce._core.request import Request
from mgreduce._core.trees import Script
from mgreduce._core.views import Along, broadcasting, is_piecewise
from mgreduce._plan.cohorts import AxisParts, cohorts_of, parted
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.seams import cut_at, seams_in
from mgreduce._plan.sources import Absent, Cut, InFile, Input, Resident, Source, Uncomputed
from mgreduce._plan.stages import Depth, Produced, Stage
from mgreduce._plan.strips import strips_of, strips_of_files

# Limits on lazy data, in chunks of Dask's usual size: how much Dask may hold from one level of a
# plan to the next, and how much may wait in memory for the reduction of its own slices.
_MOST_HELD_CHUNKS, _MOST_SLAB_CHUNKS = 64, 2
_Value = TypeVar("_Value")


class Called(NamedTuple):
    """A call before fusion: its request, its arrays, and the sources that those are made from."""

    request: Request
    arrays: tuple[Chunked, ...]  # with the first one's chunks, except on axes that broadcast
    script: Script | None  # from the inputs to the arrays. None if they are the same
    inputs: tuple[Input, ...]  # the first has the whole shape
    presentation: Presentation
    device: DeviceChoice
    split_every: int | None = None
    awaited: Input | None = None  # an earlier pass's result, whose one chunk is the `Labels`
    is_persisted: bool = False  # whether it is a persisted map, which needs a task for each chunk

    @property
    def large(self) -> list[Input]:
        return _large(self.inputs)

    @property
    def decodes_on_gpu(self) -> bool:
        files = (input_.source.file for input_ in self.inputs if isinstance(input_.source, InFile))
        return any(file.decoder == "gpu" for file in files)


@dataclass(frozen=True, eq=False, repr=False)
class KernelStage(Stage):
    """A stage that runs a request over chunks, or over parts where those have to be cut."""

    called: Called
    request: Request  # over the inputs, with the script fused into it
    inputs: tuple[Input, ...]
    parted: Chunked  # the first of the called arrays, with its chunks cut at cohorts and seams
    cohorts: tuple[AxisParts, ...]  # for each of the request's groups, and then for any strips
    seamed: tuple[AxisParts, ...] = ()  # the cuts on any other axes that have seams

    @classmethod
    def of(
        cls, called: Called, results: tuple[str, ...] = (), may_cut_strips: bool = True
    ) -> KernelStage:
        """Plans a call. Without `may_cut_strips`, a reduction takes whole chunks of a file."""
        whole, inputs = called.arrays[0], called.inputs
        if called.decodes_on_gpu:
            called = called._replace(device=called.device.for_decoding_on_gpu())
        request = fused(called.request, called.script) if called.script else called.request
        itemsize, lead = whole.dtype.itemsize, inputs[0]
        cohorts = cohorts_of(request, whole.chunks, itemsize) if request.groups else ()
        strips: tuple[AxisParts, ...] = ()
        if isinstance(lead.source, InFile) and not any(map(_is_piecewise, inputs)):
            if request.selects:
                strips = strips_of(request, whole.chunks, itemsize)
            elif may_cut_strips and not any(isinstance(a.source, Uncomputed) for a in inputs):
                strips, is_held = strips_of_files(request, whole, inputs)
                inputs = tuple(map(read_by_dask, inputs)) if is_held else inputs
        cohorts += strips
        seams = seams_in(whole.chunks, inputs)
        cohorts, seamed = cut_at(seams, whole.chunks, cohorts) if seams else (cohorts, ())
        cuts = cohorts + seamed
        cut = whole._replace(chunks=parted(whole.chunks, cuts)) if cuts else whole
        is_cut = any(a.axis is not None and a.parts != whole.chunks[a.axis] for a in cuts)
        if request.scan and not request.scan.window:
            inputs = _read_once_for_totals(inputs, whole, request.scan.axis)
        if is_cut or any(_halo(request, cut)):
            inputs = tuple([input_ if input_.cut else _as_a_view(input_, cut) for input_ in inputs])
        if (called.script or inputs[0].cut) and not strips:  # strips decode twice, to hold less
            inputs = _read_once(inputs, cut)
        return cls(results, _depth(called), called, request, inputs, cut, cohorts, seamed)

    def with_labels(self, labels: Labels) -> KernelStage:
        """The stage once an earlier pass has found the labels that it waits for."""
        request = replace(self.called.request, groups=(labels,))
        called = self.called._replace(request=request, awaited=None)
        cohorts = (AxisParts((labels.size,)),)
        request = replace(self.request, groups=(labels,))
        stage = replace(self, called=called, request=request, cohorts=cohorts)
        stage.require_room()
        return stage

    def require_room(self) -> None:
        """Raises if the states of a chunk's groups can't fit in memory."""
        if self.request.groups:
            slices = prod(self.request.kept([*map(max, self.parted.chunks)]))
            groups = prod(max(cut.lengths) for cut in self.cohorts)
            require_room_for(slices * groups, self.request.state.itemsize)

    @property
    def kind(self) -> str:
        if self.request.scan:
            return "Scan"
        return "Map" if self.request.maps else "Select" if self.request.selects else "Reduce"

    @cached_property
    def needs(self) -> list[Produced]:
        return _results_in(self.called)

    @property
    def whole(self) -> Chunked:
        """The first of the called arrays, which has the shape and the chunks of the work."""
        return self.called.arrays[0]

    @property
    def lead(self) -> Source:
        """The source that decides where the work is done."""
        return self.inputs[0].source

    @cached_property
    def residents(self) -> list[Resident]:
        return [input_.source for input_ in self.inputs if isinstance(input_.source, Resident)]

    @property
    def large(self) -> list[Input]:
        """The inputs that aren't broadcast. The others are small, and may come from anywhere."""
        return _large(self.inputs)

    @property
    def halo(self) -> tuple[int, int]:
        """How far a rolling window's fold reads into the chunks behind and ahead of its own."""
        return _halo(self.request, self.parted)

    @property
    def carries(self) -> bool:
        """Whether it is a cumulative scan, whose totals pass from chunk to chunk."""
        return bool(self.request.scan and not self.request.scan.window)

    @property
    def has_strips(self) -> bool:
        return len(self.cohorts) > len(self.request.groups)

    @property
    def elements(self) -> int:
        """How many elements it reads of each large input, or 0 if Dask doesn't know."""
        return 0 if isnan(size := prod(self.whole.shape)) else int(size)

    @property
    def element_bytes(self) -> int:
        """How many bytes it reads for each element, from all the large inputs."""
        return sum(input_.array.dtype.itemsize for input_ in self.large)

    @property
    def places(self) -> np.ndarray:
        """For each chunk, a number that it shares with those that hold the same slices."""
        along = {cut.axis: cut.numbers for cut in self.cohorts}
        places, reduced = np.zeros((), np.int64), self.request.axes
        homes = {cut.axis: cut.homes for cut in self.seamed}
        for axis, count in enumerate(self.parted.numblocks):
            kept = homes.get(axis, range(count))
            numbers = along.get(axis, [0] * count) if axis in reduced else kept
            places = np.add.outer(places * count, numbers)
        return np.unique(places, return_inverse=True)[1].reshape(places.shape)

    @cached_property
    def from_dask(self) -> list[Input]:
        """The inputs whose chunks a fold is given, as opposed to those that it reads from files."""
        return [input_ for input_ in self.inputs if not self.is_read_by_folds(input_)]

    def is_read_by_folds(self, input_: Input) -> bool:
        return isinstance(self.lead, InFile) and isinstance(input_.source, InFile)

    def remembered(
        self, make: Callable[[], _Value], *settings: Hashable, beside: Resident | None = None
    ) -> _Value:
        """Returns `make()`, cached with a resident array until one of the chunks moves.

        That array is `beside`, or else the lead. The value must refer to no input, or the cache
        would keep that input's chunks on the workers. Stages that differ only in the numbers of
        their expressions share it.
        """
        if not isinstance(source := beside or self.lead, Resident):
            return make()
        versions = [resident.version for resident in self.residents]
        key = self._form, source.on_gpu, usual_chunk_bytes(), *versions, *settings
        return source.memory.found_or_made(key, make)

    @cached_property
    def _form(self) -> frozenset[Hashable]:
        """A key for stages that are placed alike. Unlike a tuple, a frozenset caches its hash."""
        called, whole = self.called, self.whole
        work = self.request.without_numbers, called.request, bool(called.script)
        layout = whole.chunks, whole.dtype, called.is_persisted
        return frozenset([(work, layout, *[input_.form for input_ in self.inputs])])


def _large(inputs: Sequence[Input]) -> list[Input]:
    lead, *others = inputs
    shape = repr(lead.shape)  # since unknown lengths are NaN
    return [lead, *[other for other in others if repr(other.shape) == shape and not other.lookup]]


def _halo(request: Request, cut: Chunked) -> tuple[int, int]:
    scan = request.scan
    if scan and scan.behind is not None and cut.numblocks[scan.axis] > 1 and prod(cut.shape):
        return scan.behind, scan.ahead
    return 0, 0


def _results_in(called: Called) -> list[Produced]:
    inputs = filter(None, (*called.inputs, called.awaited))
    return [input_.source for input_ in inputs if isinstance(input_.source, Produced)]


def _is_piecewise(input_: Input) -> bool:
    return is_piecewise(input_.view or ())


def _as_a_view(input_: Input, cut: Chunked) -> Input:
    return input_._replace(cut=Cut.of(input_.array, broadcasting(input_.shape, cut.shape)))


def read_by_dask(input_: Input, why: str = "") -> Input:
    """Has Dask's own tasks read any file of the input, so that folds can share its chunks."""
    is_in_file = isinstance(input_.source, InFile)
    return input_._replace(source=Uncomputed(), stop=why) if is_in_file else input_


def _read_once(inputs: Sequence[Input], cut: Chunked) -> tuple[Input, ...]:
    """Has Dask read the files of which folds would otherwise read or decode a part twice."""
    views, why = Counter(a.array.name for a in inputs), "several folds share each of its chunks"

    def is_read_twice(input_: Input) -> bool:
        if not isinstance(input_.source, InFile):
            return False
        if views[input_.array.name] > 1 or _is_piecewise(input_):
            return True
        if not input_.cut or input_.source.file.is_streamable or input_.shape != cut.shape:
            return False
        return len(input_.blocks_met(cut.chunks)) < cut.npartitions

    return tuple([read_by_dask(a, why) if is_read_twice(a) else a for a in inputs])


def _read_once_for_totals(inputs: Sequence[Input], whole: Chunked, axis: int) -> tuple[Input, ...]:
    """Has Dask read a cumulative scan's files, which it folds twice, unless it takes a view."""
    if whole.numblocks[axis] == 1 or any(a.cut and isinstance(a.source, InFile) for a in inputs):
        return tuple(inputs)
    return tuple([read_by_dask(a, "its totals and its scan share a read") for a in inputs])


def is_better_read_again(input_: Input) -> bool:
    """Whether to read it again, and not hold it. Small lazy arrays may be costly, or random."""
    most_held = min(_MOST_HELD_CHUNKS * usual_chunk_bytes(), MEMORY_LIMIT / 4)
    return isinstance(input_.source, InFile) or input_.array.nbytes > most_held


def _depth(called: Called) -> Depth:
    absent = {a.array.token: a for a in called.large if isinstance(a.source, Absent)}
    producers = [need.stage for need in _results_in(called)]
    before = Depth.after(producers)
    has_passes = before.has_passes or called.awaited is not None
    again = frozenset(
        token
        for token, input_ in absent.items()
        if (called.awaited or token in before.absent)
        and (has_passes or is_better_read_again(input_))
    )
    feeders, slab_axes = _feeders(called) if again else (set(), frozenset[int]())
    readers = [p for p in producers if called.awaited or not again.isdisjoint(p.depth.absent)]
    sweeps = [p.depth.sweep + 1 for p in readers if p not in feeders] if again else []
    sweep, all_absent = max([before.sweep, *sweeps]), before.absent.union(absent)
    return Depth(before.level, sweep, all_absent, has_passes, again, slab_axes)


def _feeders(called: Called) -> tuple[set[Stage], frozenset[int]]:
    """The earlier stages that can feed this one in the same read, and the axes that they reduce.

    Such a stage's slices lie within a chunk, or a small slab of chunks, and its result is broadcast
    back to the same slices.
    """
    whole, reads = called.arrays[0], _absent_views(called)
    lined_up: dict[KernelStage, bool] = {}
    for input_ in called.inputs:
        stage = input_.source.stage if isinstance(input_.source, Produced) else None
        if isinstance(stage, KernelStage):
            earlier = _absent_views(stage.called)
            is_alike = stage.parted.chunks == whole.chunks and bool(earlier) and earlier <= reads
            fits = is_alike and not stage.request.groups and _goes_back_to_its_slices(input_, stage)
            lined_up[stage] = fits and lined_up.get(stage, True)
    feeders = [stage for stage, fits in lined_up.items() if fits]
    axes = frozenset().union(*({*stage.request.axes, *stage.depth.slab_axes} for stage in feeders))
    blocks = prod(whole.numblocks[axis] for axis in axes)
    lengths = [sum(chunks) if a in axes else max(chunks) for a, chunks in enumerate(whole.chunks)]
    is_small = prod(lengths) * whole.dtype.itemsize <= _MOST_SLAB_CHUNKS * usual_chunk_bytes()
    if blocks == 1 or (is_small and blocks < whole.npartitions):
        return set(feeders), axes
    return set(), frozenset()


def _absent_views(called: Called) -> set[Hashable]:
    return {(a.array.key, a.view) for a in called.large if isinstance(a.source, Absent)}


def _goes_back_to_its_slices(result: Input, stage: KernelStage) -> bool:
    request, shape = stage.request, result.array.shape
    axes = range(request.ndim) if stage.called.presentation.keepdims else request.kept_axes
    if result.lookup or len(axes) != len(shape):
        return False
    view = result.view or broadcasting(shape, result.shape)
    return all(n == 1 or along == Along(a) for n, along, a in zip(shape, view, axes, strict=True))
