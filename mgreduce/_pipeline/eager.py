"""Reduces CuPy and NumPy arrays at once, with no graph."""

from collections.abc import Sequence

from mgreduce._backends import dispatch
from mgreduce._backends.cuda import runtime
from mgreduce._core.request import Array, Request
from mgreduce._pipeline.arrays import with_masks
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.workers import resolve_device


def reduce(
    request: Request, arrays: Sequence[Array], keepdims: bool, device: dispatch.Device
) -> list[Array]:
    on_gpu = runtime.is_device_array(arrays[0])
    if request.masked:
        arrays = with_masks(request, arrays)
    outputs = dispatch.reduce_whole(request, arrays, device if on_gpu else resolve_device(device))
    if on_gpu and request.outputs_are_results and not keepdims and device != "cpu":
        return outputs
    home = runtime.gpu_of(arrays[0]) if on_gpu else None
    return Presentation(on_gpu, keepdims).apply(request, outputs, home)
