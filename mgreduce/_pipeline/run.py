"""Sends a request down the eager path or the lazy one."""

from collections.abc import Sequence
from math import isnan
from typing import Any

import dask.array as da
from distributed import LocalCluster

from mgreduce._backends.cuda import runtime
from mgreduce._backends.dispatch import check_device
from mgreduce._core.request import Array, Request
from mgreduce._pipeline import eager
from mgreduce._pipeline.graph import Graph
from mgreduce._pipeline.workers import current_client


def run(
    request: Request, arrays: Sequence[Array], keepdims: bool, split_every: int | None, device: Any
) -> list[Array]:
    """Every array has the first one's number of dimensions, and broadcasts to its shape."""
    check_device(device)
    for array in arrays:
        if isinstance(array, da.Array):
            break
    else:
        return eager.reduce(request, arrays, keepdims, device)
    if device == "gpu" and _runs_on_this_machine():
        runtime.require_gpu()
    return Graph(request, aligned(arrays), keepdims, split_every, device).results()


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
        elif repr(array.chunks) != repr(chunks):  # by repr, since unknown lengths are NaN
            array = array.rechunk(chunks)
        results.append(array)
        model = results[0]
    return results
