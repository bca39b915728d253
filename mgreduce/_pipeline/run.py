"""Sends a request down the eager path or the lazy one."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
from distributed import LocalCluster, default_client

from mgreduce._backends.cuda import runtime
from mgreduce._core.request import Array, Request
from mgreduce._pipeline import eager, graph


def run(
    request: Request, arrays: Sequence[Array], keepdims: bool, split_every: int | None, device: Any
) -> list[Array]:
    """Every array has the first one's number of dimensions, and broadcasts to its shape."""
    if device not in ("auto", "gpu", "cpu"):
        raise ValueError(f"device must be 'auto', 'gpu' or 'cpu', not {device!r}")
    for array in arrays:
        if isinstance(array, da.Array):
            break
    else:
        return eager.reduce(request, arrays, keepdims, device)
    if device == "gpu" and _runs_on_this_machine():
        runtime.require_gpu()
    return graph.reduce(request, _aligned(arrays), keepdims, split_every, device)


def _runs_on_this_machine() -> bool:
    try:
        return isinstance(default_client().cluster, LocalCluster)
    except ValueError:  # no client
        return True


def _aligned(arrays: Sequence[Array]) -> list[da.Array]:
    """Dask arrays with the chunks of the first, on the axes where they don't broadcast."""
    model = next(array for array in arrays if isinstance(array, da.Array))
    aligned: list[da.Array] = []
    for array in arrays:
        chunks = tuple(
            own if length == total or total != total else (length,)
            for own, length, total in zip(model.chunks, array.shape, model.shape, strict=True)
        )
        if not isinstance(array, da.Array):
            array = da.from_array(array, chunks, asarray=False)
        elif array is not model:
            array = array.rechunk(chunks)
        aligned.append(array)
        model = aligned[0]
    return aligned
