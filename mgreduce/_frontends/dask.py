"""Turns a request on Dask arrays into one on the sources that those are made of."""

from collections import Counter
from collections.abc import Sequence
from functools import cache
from math import prod

import numpy as np

from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.graphs import Chunked, made_again
from mgreduce._compat.layers import Reader
from mgreduce._core.fusion import fused
from mgreduce._core.request import Request
from mgreduce._core.trees import Leaf, Script, Tree, flatten
from mgreduce._core.unread import Streamable
from mgreduce._core.views import View, broadcasting, compact_shape
from mgreduce._execute.folds import Unfused
from mgreduce._plan.cohorts import Cohorts, cohorts_of, parted
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.sources import (
    Absent,
    Cut,
    InFile,
    Input,
    Resident,
    Source,
    Uncomputed,
    source_of,
)
from mgreduce._plan.stages import Reduction
from mgreduce._plan.strips import strips_of

# Reading and compiling more would take longer than the temporaries that it saves.
_MOST_STEPS = 512


def reduction_of(
    request: Request,
    called: tuple[Chunked, ...],
    presentation: Presentation,
    device: DeviceChoice,
    split_every: int | None,
    awaited: Chunked | None = None,
) -> Reduction:
    whole, unfused = called[0], None
    strips: tuple[Cohorts, ...] = ()
    inputs, script = _inputs(request, called)
    if script:
        request, unfused = fused(request, script), Unfused(script, request)
    cohorts = cohorts_of(request, whole.chunks, whole.dtype.itemsize) if request.groups else ()
    if request.selects and isinstance(inputs[0].source, InFile):
        cohorts += (strips := strips_of(request, whole.chunks, whole.dtype.itemsize))
    first = whole._replace(chunks=parted(whole.chunks, cohorts)) if cohorts else whole
    if any(own.axis is not None and own.parts != whole.chunks[own.axis] for own in cohorts):
        inputs = [
            each._replace(cut=each.cut or _cut(each.array, broadcasting(each.shape, first.shape)))
            for each in inputs
        ]
    if (script or inputs[0].cut) and not strips:  # which would rather decode again than hold
        inputs = _read_once(inputs, first)
    settings = presentation, device, split_every, first, cohorts
    reduction = Reduction(request, tuple(inputs), called, unfused, *settings)
    return _after(reduction, awaited) if awaited else reduction


def _inputs(request: Request, called: tuple[Chunked, ...]) -> tuple[list[Input], Script | None]:
    first = called[0]
    source = cache(lambda tree: source_of(tree.holder.array))
    reader = Reader(request.reproducible, source)
    is_sized = prod(first.shape) > 0  # and so not NaN
    trees = [reader.tree(array, _MOST_STEPS * is_sized) for array in called]
    if not (is_sized and (len(set(trees)) < len(trees) or any(tree.branches for tree in trees))):
        inputs = [
            Input(array, source(tree), array.shape, stop=tree.holder.stop)
            for array, tree in zip(called, trees, strict=True)
        ]
        return inputs, None

    def rank(leaf: Leaf) -> tuple[bool, ...]:
        whole, own = compact_shape(leaf.view, first.shape) == first.shape, source(leaf.tree)
        on_gpu = leaf.tree.holder.array.on_gpu
        return whole, on_gpu, isinstance(own, Resident), isinstance(own, InFile)

    script, leaves = flatten(trees, rank, _is_too_far)
    return [_input(leaf, source(leaf.tree), first, leaf is leaves[0]) for leaf in leaves], script


def _after(reduction: Reduction, awaited: Chunked) -> Reduction:
    """A later pass makes its lazy chunks again. Sharing the first's would hold them all."""
    again = [each for each in reduction.from_dask if isinstance(each.source, Absent)]
    made = dict(zip(map(id, again), made_again([a.array for a in again], awaited), strict=True))
    inputs = [
        each._replace(array=made[id(each)], source=Uncomputed()) if id(each) in made else each
        for each in reduction.inputs
    ]
    return reduction._replace(inputs=tuple(inputs), awaited=awaited)


def _is_too_far(tree: Tree, followed: int) -> bool:
    return followed >= _MOST_STEPS


def _input(leaf: Leaf, source: Source, first: Chunked, leads: bool) -> Input:
    array, stop = leaf.tree.holder
    stop = stop or "its views would take too many steps"
    shape = first.shape if leads else compact_shape(leaf.view, first.shape)
    if (array.shape, leaf.view) == (shape, broadcasting(shape, shape)) and all(
        own == whole or (own == (1,) and not leads)
        for own, whole in zip(array.chunks, first.chunks, strict=True)
    ):
        return Input(array, source, shape, stop=stop)
    return Input(array, source, shape, _cut(array, leaf.view), stop)


def _cut(array: Chunked, view: View) -> Cut:
    return Cut(view, tuple([np.cumsum((0, *axis)) for axis in array.chunks]))


def _read_once(inputs: Sequence[Input], first: Chunked) -> list[Input]:
    """Where folds would read or decode a part of a file twice, Dask reads each chunk for them."""
    views = Counter(each.array.name for each in inputs)

    def is_read_twice(each: Input) -> bool:
        if not (isinstance(each.source, InFile) and each.cut):
            return False
        if isinstance(each.source.file, Streamable) or each.shape != first.shape:
            return False
        numbers = np.arange(each.array.npartitions).reshape(each.array.numblocks)
        return len(np.unique(each.spread(numbers, first.chunks))) < first.npartitions

    return [
        each._replace(source=Uncomputed(), stop="several folds share each of its chunks")
        if is_read_twice(each) or (isinstance(each.source, InFile) and views[each.array.name] > 1)
        else each
        for each in inputs
    ]
