"""Runs each step on the back end that holds its data, or on the one asked for."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Literal

import numpy as np

from mgreduce._backends import cpu
from mgreduce._backends.cuda import backend as cuda
from mgreduce._backends.cuda import runtime
from mgreduce._core.request import Array, Piece, Request, Shape

Device = Literal["auto", "gpu", "cpu"]  # here, "auto" reduces data where it lies


def to_host(array: Array) -> Array:
    if not runtime.is_device_array(array):
        return array
    gpu = runtime.gpu_of(array)
    with gpu.current():
        return gpu.download(array)


def to_gpu(array: Array, gpu: runtime.Gpu | None = None) -> Array:
    """`array` on `gpu`. By default it stays on the GPU it is on, or goes to the current one."""
    if runtime.is_device_array(array) and gpu in (None, runtime.gpu_of(array)):
        return array
    gpu = gpu or runtime.current_gpu()
    host = np.asarray(to_host(array))
    with gpu.current():
        return gpu.upload(host.astype(host.dtype.newbyteorder("="), copy=False))


def reduce_whole(request: Request, arrays: Sequence[Array], device: Device) -> list[Array]:
    """The results for arrays that broadcast to the first one's shape."""
    first = arrays[0]
    gpu = _gpu_for(first, device)
    if gpu is None or not runtime.is_device_array(first):
        whole = Piece(tuple(arrays), (0,) * first.ndim)
        return reduce(request, [whole], request.kept(first.shape), device)
    with gpu.current():
        return cuda.reduce_whole(gpu, request, _beside(arrays, gpu))


def reduce(request: Request, pieces: Sequence[Piece], shape: Shape, device: Device) -> list[Array]:
    """The results for pieces that hold whole slices between them."""
    groups = _by_device(pieces, device)
    [(gpu, placed), *others] = groups.items()
    if others or (gpu and prod(shape) == 1):
        return finalize(request, _fold_groups(request, groups, shape))
    if gpu is None:
        return cpu.reduce(request, placed, shape)
    with gpu.current():
        return cuda.reduce(gpu, request, placed, shape)


def fold(request: Request, pieces: Sequence[Piece], shape: Shape, device: Device) -> Array:
    return merge(request, _fold_groups(request, _by_device(pieces, device), shape))


def merge(request: Request, partials: Sequence[Array]) -> Array:
    if len(partials) == 1:
        return partials[0]
    gpu, partials = _together(partials)
    if gpu is None:
        return cpu.merge(request, partials)
    with gpu.current():
        return cuda.merge(gpu, request, partials)


def finalize(request: Request, partials: Sequence[Array]) -> list[Array]:
    gpu, partials = _together(partials)
    if gpu is None:
        return cpu.finalize(request, partials)
    with gpu.current():
        return cuda.finalize(gpu, request, partials)


Groups = dict[runtime.Gpu | None, list[Piece]]


def _fold_groups(request: Request, groups: Groups, shape: Shape) -> list[Array]:
    partials = []
    for gpu, pieces in groups.items():
        if gpu is None:
            partials.append(cpu.fold(request, pieces, shape))
            continue
        with gpu.current():
            if prod(shape) == 1:
                partials.append(cpu.merge_stack(request, cuda.fold_to_host(gpu, request, pieces)))
            else:
                partials.append(cuda.fold(gpu, request, pieces, shape))
    return partials


def _gpu_for(array: Array, device: Device) -> runtime.Gpu | None:
    if device == "cpu":
        return None
    if runtime.is_device_array(array):
        return runtime.gpu_of(array)
    return runtime.current_gpu() if device == "gpu" else None


def _by_device(pieces: Sequence[Piece], device: Device) -> Groups:
    groups = defaultdict(list)
    for arrays, origin in pieces:
        gpu = _gpu_for(arrays[0], device)
        groups[gpu].append(Piece(_beside(arrays, gpu), origin))
    return groups


def _beside(arrays: Sequence[Array], gpu: runtime.Gpu | None) -> tuple[Array, ...]:
    """The arrays on one device, broadcast to the first one's shape."""
    shape = arrays[0].shape
    moved = [to_gpu(array, gpu) if gpu else np.asarray(to_host(array)) for array in arrays]
    broadcast = gpu.broadcast if gpu else np.broadcast_to
    return tuple([array if array.shape == shape else broadcast(array, shape) for array in moved])


def _together(partials: Sequence[Array]) -> tuple[runtime.Gpu | None, list[Array]]:
    gpu = next((runtime.gpu_of(p) for p in partials if runtime.is_device_array(p)), None)
    return gpu, [to_gpu(partial, gpu) if gpu else partial for partial in partials]
