"""Chooses how a request runs, and on which device. `explain` describes the same choice."""

from collections.abc import Sequence
from functools import partial
from math import isnan, prod
from operator import methodcaller
from typing import Any, NamedTuple

import dask.array as da
from distributed import LocalCluster

from mgreduce._accumulators import narrowing
from mgreduce._accumulators.order import Selection
from mgreduce._api.compute import compute_each
from mgreduce._backends import dispatch, moving
from mgreduce._cluster.devices import DeviceChoice, choose_device
from mgreduce._cluster.memory import require_room_for
from mgreduce._compat.arrays import is_lazy, to_host, with_masks, without_expression
from mgreduce._compat.graphs import Chunked, intercept_compute
from mgreduce._compat.workers import current_client, this_worker
from mgreduce._core.digits import Digits
from mgreduce._core.fusion import fused
from mgreduce._core.request import Array, Request, Shape
from mgreduce._core.trees import Script
from mgreduce._execute.graph import marked_results, meta_for
from mgreduce._frontends import passes
from mgreduce._frontends.dask import reduction_of
from mgreduce._frontends.lazy import Expression, flattened
from mgreduce._plan.batches import has_scattered_strips
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.shortcuts import Passes, is_marked
from mgreduce._plan.stages import Reduction
from mgreduce._plan.strips import in_strips, takes_passes


class Eager(NamedTuple):
    """Reduces CuPy and NumPy arrays at once."""

    request: Request
    arrays: Sequence[Array]
    presentation: Presentation
    device: DeviceChoice
    script: Script | None = None  # of the expressions that the arrays are the leaves of

    def results(self) -> list[Array]:
        request, arrays = self.request, self.arrays
        plain = with_masks(request, arrays) if request.masked else arrays
        with self.device.entered(this_worker()) as device:
            outputs = dispatch.reduce_whole(request, plain, device)
        return self.presentation.apply(request, outputs, arrays[0])


class Lazy(NamedTuple):
    """Gives Dask arrays with a whole graph. Those of resident chunks try the direct route first."""

    reduction: Reduction
    is_rechunked: bool = False  # into strips of whole slices

    def results(self) -> list[Array]:
        if self.reduction.device.asked == "gpu" and _runs_on_this_machine():
            moving.require_gpu()
        intercept_compute(is_marked, compute_each)
        return marked_results(self.reduction)


class InPasses(NamedTuple):
    """Selects quantiles by counting digits. Each pass takes a route of its own."""

    request: Request
    arrays: Sequence[Array]
    presentation: Presentation
    device: DeviceChoice
    split_every: int | None

    def results(self) -> list[Array]:
        return passes.run(self._pass(0, None))

    @property
    def digits(self) -> list[Digits]:
        return narrowing.passes_of(Selection.of(self.request))

    def route_of(self, digits: Digits, awaited: da.Array | None = None) -> "Route":
        request = narrowing.counting(self.request, digits)
        return choose_route(
            request, self.arrays, False, self.split_every, self.device.asked, awaited
        )

    def _pass(self, number: int, found: passes.Findings) -> Any:
        """Or after the last, the results."""
        if number == len(self.digits):
            present = partial(_presented, self.request, self.presentation, self.device)
            return passes.arrays_in(passes.part_of(found, present), self._forms())
        digits, decide = self.digits[number], partial(narrowing.narrowed, self.request)
        if isinstance(found, da.Array):
            labels = passes.part_of(found, methodcaller("labels", self.request))
            survey = [*to_host(self.route_of(digits, labels).results()), found]
        else:
            digits = found.labels(self.request).digits if found else digits
            survey, decide = to_host(self.route_of(digits).results()), partial(decide, before=found)
        return Passes(survey, decide, partial(self._pass, number + 1))

    def _forms(self) -> list[tuple[Shape, Array]]:
        request, whole = self.request, self.arrays[0].shape
        shape = request.kept(whole)
        if self.presentation.keepdims:
            shape = tuple([1 if axis in request.axes else n for axis, n in enumerate(whole)])
        return [
            (own.leading + shape, meta_for(request, own, len(own.leading + shape), self.device))
            for own in request.results
        ]


def _presented(
    request: Request, presentation: Presentation, device: DeviceChoice, found: narrowing.Progress
) -> list[Array]:
    with device.entered(this_worker()):
        return presentation.apply(request, found.outputs(request))


Route = Eager | Lazy | InPasses


def choose_route(
    request: Request,
    arrays: Sequence[Array],
    keepdims: bool,
    split_every: int | None,
    device: Any,
    awaited: da.Array | None = None,
) -> Route:
    """Every array has the first one's number of dimensions, and broadcasts to its shape."""
    lazy, script = is_lazy([*arrays, awaited]), None
    if lazy:
        arrays = aligned(arrays)
    if request.selects and takes_passes(request, arrays):
        choice = choose_device(device, arrays[0])
        kept = [*map(passes.as_it_is_now, arrays)]
        return InPasses(
            request, kept, Presentation(choice.results_on_gpu, keepdims), choice, split_every
        )
    if not lazy and any(isinstance(array, Expression) for array in arrays):
        script, arrays = flattened(arrays, request.reproducible)
        request = fused(request, script)
    choice = choose_device(device, arrays[0])
    presentation = Presentation(choice.results_on_gpu, keepdims)
    if not lazy:
        if request.groups:
            _require_room(request, request.output_shape(arrays[0].shape), arrays[0])
        return Eager(request, arrays, presentation, choice, script)
    called, later = tuple(map(Chunked.of, arrays)), None if awaited is None else Chunked.of(awaited)
    reduction = reduction_of(request, called, presentation, choice, split_every, later)
    if is_rechunked := request.selects and has_scattered_strips(reduction):
        called = tuple(map(Chunked.of, aligned([in_strips(request, arrays[0]), *arrays[1:]])))
        reduction = reduction_of(request, called, presentation, choice, split_every)
    if request.groups:
        largest = [*request.kept([*map(max, reduction.first.chunks)])]
        _require_room(request, largest + [max(own.lengths) for own in reduction.cohorts], None)
    return Lazy(reduction, is_rechunked)


def _require_room(request: Request, shape: Sequence[float], data: Array) -> None:
    """Runs and windows of an array that is at hand are finished without a partial."""
    finished = sum(output.dtype.itemsize for output in request.outputs)
    each = finished if request.unfolds and data is not None else request.state.itemsize
    require_room_for(prod(shape), each, data)


def _runs_on_this_machine() -> bool:
    client = current_client()
    return client is None or isinstance(client.cluster, LocalCluster)


def aligned(arrays: Sequence[Array]) -> list[da.Array]:
    """Dask arrays with the chunks of the first, on the axes where they don't broadcast."""
    model = next((array for array in arrays if isinstance(array, da.Array)), None)
    if model is None:
        model = da.empty(arrays[0].shape, chunks=-1)
    results: list[da.Array] = []
    for array in map(without_expression, arrays):
        chunks = tuple(
            own if length == total or isnan(length) else (length,)
            for own, length, total in zip(model.chunks, array.shape, model.shape, strict=True)
        )
        if not isinstance(array, da.Array):
            array = da.from_array(array, chunks, asarray=False)
        elif array.chunks != chunks and repr(array.chunks) != repr(chunks):  # unknown ones are NaN
            array = array.rechunk(chunks)
        results.append(array)
        model = results[0]
    return results
