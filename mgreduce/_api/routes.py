"""Runs a request at once, or makes it a stage of a plan where its arrays are lazy."""

from collections.abc import Callable, Sequence
from functools import partial
from math import isnan, prod
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple

import dask.array as da
from toolz import concat

from mgreduce._accumulators import narrowing
from mgreduce._accumulators.order import Selection, needs_sorting
from mgreduce._api.compute import compute_each, to_host
from mgreduce._api.repeats import results_for
from mgreduce._backends.piecewise import PiecewiseViews
from mgreduce._cluster.devices import DeviceChoice, choose_device
from mgreduce._cluster.memory import require_room_for, require_room_to_sort
from mgreduce._compat.arrays import as_array, is_lazy, without_expression
from mgreduce._compat.dask_array_calls import translated
from mgreduce._compat.dask_array_nodes import foreign_type, holds_ours
from mgreduce._compat.graphs import Chunked, intercept_compute
from mgreduce._compat.rebinding import wants_originals
from mgreduce._compat.workers import this_worker
from mgreduce._core.fusion import fused
from mgreduce._core.groups import Labels
from mgreduce._core.request import Array, Request
from mgreduce._core.trees import Script
from mgreduce._execute.graph import LazyResults
from mgreduce._execute.local import run_piecewise, run_request
from mgreduce._execute.stage_tasks import meta_for
from mgreduce._frontends.dask import in_chunks, inputs_of, movable_inputs_of, reduced_chunks
from mgreduce._frontends.decisions import decided, plain_values
from mgreduce._frontends.lazy import Expression, steps_and_sources, viewed_whole
from mgreduce._plan.batches import has_scattered_slices
from mgreduce._plan.joining import joined
from mgreduce._plan.kernel_stages import Called, KernelStage
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.sources import Input, Resident, Uncomputed, holds_results, result_in
from mgreduce._plan.strips import in_strips, strips_of, takes_passes


class Eager(NamedTuple):
    """A request on CuPy and NumPy arrays, ready to run."""

    request: Request
    arrays: Sequence[Array]  # for a `piecewise` call, the whole arrays behind its views
    presentation: Presentation
    device: DeviceChoice
    script: Script | None  # the steps of any expressions, whose sources are `arrays`
    piecewise: PiecewiseViews | None  # None unless a view, such as a roll, takes several pieces

    @classmethod
    def of(cls, request: Request, arrays: Sequence[Array], keepdims: bool, device: Any) -> "Eager":
        script, piecewise, shape = None, None, arrays[0].shape
        if any(isinstance(array, Expression) for array in arrays):
            script, sources = steps_and_sources(arrays, request.reproducible)
            request = fused(request, script)
            piecewise = None if request.masked else PiecewiseViews.of(sources, shape)
            arrays = [array for array, _ in sources] if piecewise else viewed_whole(sources, shape)
        choice = choose_device(device, arrays[0])
        if request.groups:
            # Runs and windows of an array that is at hand are finished without a partial.
            finished = sum(output.dtype.itemsize for output in request.outputs)
            item_bytes = finished if request.unfolds else request.state.itemsize
            require_room_for(prod(request.output_shape(shape)), item_bytes, arrays[0])
        presentation = Presentation(choice.results_on_gpu, keepdims)
        return cls(request, arrays, presentation, choice, script, piecewise)

    def run(self) -> list[Array]:
        request, arrays, presentation, device, _, piecewise = self
        if piecewise:
            return run_piecewise(request, piecewise, presentation, device)
        return run_request(request, arrays, presentation, device)


def results_of(
    request: Request,
    arrays: Sequence[Array],
    keepdims: bool,
    split_every: int | None,
    device: Any,
    awaited: da.Array | None = None,
) -> list[Array]:
    """A request's results, which are lazy if any array is.

    Every array has the first one's number of dimensions, and broadcasts to its shape. The one
    chunk of `awaited` is the request's `Labels`, if an earlier pass finds them.
    """
    if lazy := is_lazy([*arrays, awaited]):
        arrays = aligned(arrays)
    if request.selects and takes_passes(request, arrays):
        return _in_passes(request, arrays, keepdims, split_every, device)
    if not lazy:
        return Eager.of(request, arrays, keepdims, device).run()
    choice = choose_device(device, arrays[0])

    settings = Presentation(choice.results_on_gpu, keepdims), choice, split_every
    is_plain = not (request.groups or request.selects)

    def stage_for(arrays: Sequence[da.Array], read: Callable[..., Any] = inputs_of) -> KernelStage:
        called, labels = tuple(map(Chunked.of, arrays)), None
        inputs, script = read(called, request.reproducible)
        called = joined(called, inputs, range(request.ndim) if is_plain else request.axes)
        if awaited is not None:
            labels = Input(Chunked.of(awaited), result_in(awaited) or Uncomputed(), ())
        return KernelStage.of(Called(request, called, script, inputs, *settings, labels))

    def best_stage(*arrays: da.Array) -> KernelStage:
        stage = stage_for(arrays)
        if request.selects:
            if needs_sorting(request) and not stage.whole.on_gpu:
                length = prod(arrays[0].shape[axis] for axis in request.axes)
                require_room_to_sort(length, arrays[0].itemsize)
            needs_strips = strips_of(request, arrays[0].chunks, arrays[0].itemsize)
            if needs_strips and has_scattered_slices(stage):
                stage = stage_for(aligned([in_strips(request, arrays[0]), *arrays[1:]]))
            elif isinstance(stage.lead, Resident) and has_scattered_slices(stage):
                stage = stage_for(arrays, movable_inputs_of)
        stage.require_room()
        return stage

    if len(arrays) == 1 and awaited is None:
        built = results_for(arrays[0], (request, settings), best_stage)
    else:
        built = LazyResults(best_stage(*arrays))
    if not wants_originals():  # `accelerate` has a hook of its own, which it can take back
        intercept_compute(da.Array, holds_results, compute_each)
        if foreign_type():
            intercept_compute(foreign_type(), holds_ours, _compute_foreign)
    results, stage = built.arrays(), built.stage
    if request.scan:
        chunks = arrays[0].chunks
        return [in_chunks(result, chunks + result.chunks[len(chunks) :]) for result in results]
    if is_plain and request.kept(stage.whole.numblocks) != request.kept(arrays[0].numblocks):
        kept = reduced_chunks(arrays[0].chunks, request.axes, keepdims)
        chunked = [(*zip(r.leading), *kept, *zip(r.trailing)) for r in request.results]
        return [*map(in_chunks, results, chunked)]
    return results


def _compute_foreign(arrays: list[Any], keywords: dict[str, Any]) -> list[Any]:
    return compute_each(translated(arrays), keywords)


def selected_later(
    request: Request,
    real_request: da.Array,
    arrays: Sequence[Array],
    keepdims: bool,
    split_every: int | None,
    device: Any,
) -> da.Array:
    """Quantiles whose `q` is lazy. The one chunk of `real_request` has the real `q`."""
    if takes_passes(request, arrays := aligned(arrays)):
        return _in_passes(request, arrays, keepdims, split_every, device, real_request)[0]
    if isnan(arrays[0].size):
        raise ValueError("A lazy q needs known chunk sizes. Call compute_chunk_sizes() on a.")
    choice, [result] = choose_device(device, arrays[0]), request.results
    arrays = aligned([in_strips(request, arrays[0]), *arrays[1:]])
    axes, leading = tuple(range(request.ndim)), dict(enumerate(result.leading, request.ndim))
    index = (*leading, *(axes if keepdims else request.kept_axes))
    return da.blockwise(
        partial(_from_strip, Presentation(choice.results_on_gpu, keepdims), choice),
        index,
        *(real_request, ()),
        *concat((array, axes) for array in arrays),
        new_axes=leading,
        adjust_chunks=dict.fromkeys(request.axes, 1),
        concatenate=True,
        token=request.label,
        meta=meta_for(request, result, len(index), choice),
    )


def _from_strip(
    presentation: Presentation, device: DeviceChoice, request: Request, *chunks: Array
) -> Array:
    return run_request(request, [*map(as_array, chunks)], presentation, device)[0]


def _in_passes(
    request: Request,
    arrays: Sequence[Array],
    keepdims: bool,
    split_every: int | None,
    device: Any,
    real_request: da.Array | None = None,
) -> list[Array]:
    """Selects quantiles by counting digits. Each pass counts the keys that the last has left."""

    def step(function: Callable[..., Any], *values: Any) -> Any:
        """`function(request, *values)`, where the request has the real `q`."""
        if real_request is None:
            return decided(partial(plain_values, partial(function, request)), *values)
        return decided(partial(plain_values, function), real_request, *values)

    progress: list[Any] = []  # what the passes so far have found, once there is one
    for digits in narrowing.passes_of(Selection.of(request)):
        labels = decided(methodcaller("labels", request), *progress) if progress else None
        awaited = labels if isinstance(labels, da.Array) else None
        if isinstance(labels, Labels) and labels.digits:
            digits = labels.digits
        counting = narrowing.counting(request, digits)
        [counts] = to_host(results_of(counting, arrays, False, split_every, device, awaited))
        progress = [step(narrowing.narrowed, counts, *progress)]

    choice, whole = choose_device(device, arrays[0]), arrays[0].shape
    presentation, shape = Presentation(choice.results_on_gpu, keepdims), request.kept(whole)
    if keepdims:
        shape = tuple([1 if axis in request.axes else n for axis, n in enumerate(whole)])
    presented = step(partial(_presented, presentation, choice), *progress)
    if not isinstance(presented, da.Array):
        return presented
    return [
        decided(
            itemgetter(number),
            presented,
            shape=result.leading + shape,
            meta=meta_for(request, result, len(result.leading + shape), choice),
        )
        for number, result in enumerate(request.results)
    ]


def _presented(
    presentation: Presentation, device: DeviceChoice, request: Request, progress: narrowing.Progress
) -> list[Array]:
    with device.entered(this_worker()):
        return presentation.apply(request, progress.outputs(request))


def aligned(arrays: Sequence[Array]) -> list[da.Array]:
    """Dask arrays with the chunks of the first, on the axes where they don't broadcast."""
    model = next((array for array in arrays if isinstance(array, da.Array)), None)
    if model is None:
        model = da.empty(arrays[0].shape, chunks=-1)
    results: list[da.Array] = []
    for array in map(without_expression, arrays):
        chunks = tuple(
            lengths if length == total or isnan(length) else (length,)
            for lengths, length, total in zip(model.chunks, array.shape, model.shape, strict=True)
        )
        if not isinstance(array, da.Array):
            array = da.from_array(array, chunks, asarray=False)
        elif array.chunks != chunks and repr(array.chunks) != repr(chunks):  # unknown ones are NaN
            array = array.rechunk(chunks)
        results.append(array)
        model = results[0]
    return results
