"""Chooses how a request runs, and on which device. `explain` describes the same choice."""

from collections.abc import Sequence
from math import isnan
from typing import Any, NamedTuple

import dask
import dask.array as da
from distributed import LocalCluster

from mgreduce._backends import dispatch, moving
from mgreduce._core.request import Array, Request
from mgreduce._pipeline.arrays import is_lazy, with_masks
from mgreduce._pipeline.compute import compute_each
from mgreduce._pipeline.dask_internals import intercept_compute, meta_of
from mgreduce._pipeline.devices import DeviceChoice, choose_device
from mgreduce._pipeline.graph import Graph
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.reduction import Reduction
from mgreduce._pipeline.shortcuts import Shortcut, mark, shortcut_to
from mgreduce._pipeline.sources import Resident, as_input
from mgreduce._pipeline.workers import current_client, this_worker


class Eager(NamedTuple):
    """Reduces CuPy and NumPy arrays at once."""

    request: Request
    arrays: Sequence[Array]
    presentation: Presentation
    device: DeviceChoice

    def results(self) -> list[Array]:
        request, arrays = self.request, self.arrays
        plain = with_masks(request, arrays) if request.masked else arrays
        with self.device.entered(this_worker()) as device:
            outputs = dispatch.reduce_whole(request, plain, device)
        return self.presentation.apply(request, outputs, arrays[0])


class Lazy(NamedTuple):
    """Gives Dask arrays with a whole graph. Those of resident chunks try the direct route first."""

    reduction: Reduction

    def results(self) -> list[Array]:
        if self.reduction.device.asked == "gpu" and _runs_on_this_machine():
            moving.require_gpu()
        results = Graph(self.reduction).results()
        if isinstance(self.reduction.inputs[0].source, Resident) and not dask.get_annotations():
            intercept_compute(shortcut_to, compute_each)
            for number, result in enumerate(results):
                mark(result, Shortcut(self.reduction, number, moving.is_on_gpu(meta_of(result))))
        return results


Route = Eager | Lazy


def choose_route(
    request: Request, arrays: Sequence[Array], keepdims: bool, split_every: int | None, device: Any
) -> Route:
    """Every array has the first one's number of dimensions, and broadcasts to its shape."""
    lazy = is_lazy(arrays)
    arrays = aligned(arrays) if lazy else arrays
    choice = choose_device(device, meta_of(arrays[0]))
    presentation = Presentation(choice.results_on_gpu, keepdims)
    if not lazy:
        return Eager(request, arrays, presentation, choice)
    return Lazy(Reduction(request, tuple(map(as_input, arrays)), presentation, choice, split_every))


def _runs_on_this_machine() -> bool:
    client = current_client()
    return client is None or isinstance(client.cluster, LocalCluster)


def aligned(arrays: Sequence[Array]) -> list[da.Array]:
    """Dask arrays with the chunks of the first, on the axes where they don't broadcast."""
    model = next(array for array in arrays if isinstance(array, da.Array))
    results: list[da.Array] = []
    for array in arrays:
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
