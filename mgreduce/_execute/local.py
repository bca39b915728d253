"""The local executor: runs a stage at once, on arrays that this process holds."""

from collections.abc import Mapping, Sequence
from typing import Any

import dask
import numpy as np
from dask.array.core import concatenate3

from mgreduce._backends import dispatch, moving
from mgreduce._backends.piecewise import PiecewiseViews
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.arrays import as_array, with_masks
from mgreduce._compat.workers import this_worker
from mgreduce._core.request import Array, Request
from mgreduce._core.views import viewed
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.presentation import Presentation
from mgreduce._plan.sources import InProcess, Input
from mgreduce._plan.stages import Decide, Produced, Stage


def run_request(
    request: Request, arrays: Sequence[Array], presentation: Presentation, device: DeviceChoice
) -> list[Array]:
    """Runs a request on NumPy or CuPy arrays, which broadcast to the first one's shape."""
    plain = with_masks(request, arrays) if request.masked else arrays
    with device.entered(this_worker()) as chosen:
        outputs = dispatch.reduce_whole(request, plain, chosen)
    return presentation.apply(request, outputs, arrays[0])


def run_piecewise(
    request: Request, views: PiecewiseViews, presentation: Presentation, device: DeviceChoice
) -> list[Array]:
    """Runs a request on piecewise views, such as rolls, which one strided array can't give."""
    with device.entered(this_worker()) as chosen:
        outputs = views.outputs(request, chosen)
    return presentation.apply(request, outputs, views.sources[0][0])


def run_stage(stage: Stage, values: Mapping[str, Any]) -> list[Any]:
    """Runs a stage that reads only this process's arrays and the earlier results in `values`."""
    if isinstance(stage, Decide):
        pairs = list(zip(stage.sources, stage.arguments, strict=True))
        lazy = [array for source, array in pairs if source is None]
        by_dask = iter(dask.compute(*lazy) if lazy else ())
        arguments = [delivered(source, values) if source else next(by_dask) for source, _ in pairs]
        return [stage.function(*arguments)]
    assert isinstance(stage, KernelStage)
    shape, called = stage.whole.shape, stage.called
    first, *others = (_whole(input_, values, shape) for input_ in called.inputs)
    # The results are small or came by the host, and this process may have no GPU.
    presentation = called.presentation._replace(on_gpu=False)
    device = called.device._replace(asked="cpu")
    return run_request(
        stage.request, [moving.broadcast(first, shape), *others], presentation, device
    )


def delivered(result: Produced, values: Mapping[str, Any]) -> Any:
    """A result's value, on the host or on the GPU, as its reader expects it."""
    value = values[result.name]
    if result.on_gpu:
        return moving.to_gpu(value)
    return np.asarray(moving.to_host(value)) if result.is_fetched else moving.to_host(value)


def _whole(input_: Input, values: Mapping[str, Any], shape: tuple[int, ...]) -> Array:
    if isinstance(input_.source, InProcess):
        grid = input_.source.chunks
        array = grid.item() if grid.size == 1 else concatenate3(grid.tolist())
    else:
        array = as_array(values[input_.result])
    if input_.lookup:
        array = moving.take(array, input_.lookup.indices, input_.lookup.axis)
    return viewed(array, input_.cut.view, shape) if input_.cut else array
