"""Runs each step on the back end that holds its data, or on the one asked for."""

from collections import defaultdict
from collections.abc import Sequence
from math import prod
from typing import Any, Literal

import numpy as np

from mgreduce._backends import cpu
from mgreduce._backends.cuda import backend as cuda
from mgreduce._backends.cuda import runtime, staging
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.unread import Unread

Device = Literal["auto", "gpu", "cpu"]  # here, "auto" reduces data where it lies

_Route = tuple[runtime.Gpu | None, bool]  # a GPU, and whether the data has yet to travel there


def check_device(device: Any) -> None:
    if device not in ("auto", "gpu", "cpu"):
        raise ValueError(f"device must be 'auto', 'gpu' or 'cpu', not {device!r}")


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
        return staging.upload(gpu, host)


def reduce_whole(request: Request, arrays: Sequence[Array], device: Device) -> list[Array]:
    """The outputs for arrays that broadcast to the first one's shape."""
    first = arrays[0]
    if device == "cpu" or not runtime.is_device_array(first):
        whole = Piece(tuple(arrays), (0,) * first.ndim)
        return reduce(request, [whole], request.kept(first.shape), device)
    gpu = runtime.gpu_of(first)
    with gpu.current():
        if len(arrays) > 1:
            arrays = [to_gpu(array, gpu) for array in arrays]
        return cuda.reduce_whole(gpu, request, arrays)


def reduce(
    request: Request, pieces: Sequence[Piece], shape: Shape, device: Device, threads: int = 1
) -> list[Array]:
    """The outputs for pieces that hold whole slices between them."""
    routes = _route(pieces, device)
    [((gpu, staged), placed), *others] = routes.items()
    if others or staged or (gpu and prod(shape) == 1):
        return finalize(request, _fold_routes(request, routes, shape, threads))
    if gpu is None:
        return cpu.reduce(request, placed, shape, threads)
    with gpu.current():
        return cuda.reduce(gpu, request, placed, shape)


def fold(
    request: Request, pieces: Sequence[Piece], shape: Shape, device: Device, threads: int = 1
) -> Array:
    return merge(request, _fold_routes(request, _route(pieces, device), shape, threads))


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


def _route(pieces: Sequence[Piece], device: Device) -> dict[_Route, list[Piece]]:
    """Each piece follows its first array."""
    routes: dict[_Route, list[Piece]] = defaultdict(list)
    for piece in pieces:
        arrays, origin = piece
        if device != "cpu" and runtime.is_device_array(arrays[0]):
            gpu = runtime.gpu_of(arrays[0])
            if len(arrays) > 1:
                piece = Piece(tuple([to_gpu(array, gpu) for array in arrays]), origin)
            routes[gpu, False].append(piece)
        else:
            route = (runtime.current_gpu(), True) if device == "gpu" else (None, False)
            routes[route].append(Piece(tuple(map(_off_gpu, arrays)), origin))
    return routes


def _off_gpu(array: Any) -> Any:
    return array if isinstance(array, Unread) else np.asarray(to_host(array))


def _fold_routes(
    request: Request, routes: dict[_Route, list[Piece]], shape: Shape, threads: int
) -> list[Array]:
    partials = []
    for (gpu, staged), pieces in routes.items():
        if gpu is None:
            partials.append(cpu.fold(request, pieces, shape, threads))
            continue
        with gpu.current():
            if staged:
                partial = staging.fold(gpu, request, pieces, shape)
                partials.append(gpu.download(partial) if prod(shape) == 1 else partial)
            elif prod(shape) == 1:
                partials.append(cpu.merge_stack(request, cuda.fold_to_host(gpu, request, pieces)))
            else:
                partials.append(cuda.fold(gpu, request, pieces, shape))
    return partials


def _together(partials: Sequence[Array]) -> tuple[runtime.Gpu | None, list[Array]]:
    gpu = next((runtime.gpu_of(p) for p in partials if runtime.is_device_array(p)), None)
    return gpu, [to_gpu(partial, gpu) if gpu else partial for partial in partials]
