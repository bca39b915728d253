"""What the graph's tasks run on a worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker, get_worker

from mgreduce._backends import dispatch
from mgreduce._backends.cuda import runtime
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._pipeline.arrays import as_array

UNKNOWN = -1


def is_cuda_worker(worker: Worker) -> bool:
    # LocalCUDACluster and `dask cuda worker` both start their workers with this preload.
    return any(preload.name == "dask_cuda.initialize" for preload in worker.preloads)


def resolve_device(device: dispatch.Device) -> dispatch.Device:
    if device != "auto":
        return device
    try:
        return "gpu" if is_cuda_worker(get_worker()) else "auto"
    except ValueError:  # not on a worker
        return "auto"


class Presentation(NamedTuple):
    """The form in which the caller expects results."""

    on_gpu: bool
    keepdims: bool

    def apply(
        self, request: Request, results: list[Array], gpu: runtime.Gpu | None = None
    ) -> list[Array]:
        results = [dispatch.to_gpu(r, gpu) if self.on_gpu else dispatch.to_host(r) for r in results]
        if self.keepdims:
            index = tuple(None if a in request.axes else slice(None) for a in range(request.ndim))
            results = [result[(*index, ...)] for result in results]
        return results if self.on_gpu else [r if r.ndim else r[()] for r in results]


class Fold(NamedTuple):
    """Folds a group of chunks into a partial, or with a presentation, into results."""

    request: Request
    origins: np.ndarray  # a row for each chunk
    extents: np.ndarray  # likewise, as declared, with UNKNOWN for a size that Dask doesn't know
    shape: Shape  # of the output chunk
    device: dispatch.Device
    presentation: Presentation | None


def fold_chunks(fold: Fold, *chunks: Any) -> Any:
    """`chunks` holds every operand of the first chunk, then of the second, and so on."""
    request, count = fold.request, len(fold.request.operands)
    arrays = [_checked(chunk, request, i % count) for i, chunk in enumerate(chunks)]
    pieces = [
        Piece(tuple(arrays[row * count : (row + 1) * count]), tuple(origin))
        for row, origin in enumerate(fold.origins.tolist())
    ]
    shape = _output_shape(fold, pieces)
    device = resolve_device(fold.device)
    if fold.presentation is None:
        return dispatch.fold(request, pieces, shape, device)
    return _present(request, fold.presentation, dispatch.reduce(request, pieces, shape, device))


def merge_partials(request: Request, *partials: Array) -> Array:
    _require_one_shape(partials)
    return dispatch.merge(request, partials)


def finalize_partials(request: Request, presentation: Presentation, *partials: Array) -> Any:
    _require_one_shape(partials)
    return _present(request, presentation, dispatch.finalize(request, partials))


def _present(request: Request, presentation: Presentation, results: list[Array]) -> Any:
    results = presentation.apply(request, results)
    return results[0] if len(results) == 1 else tuple(results)


def _checked(chunk: Any, request: Request, operand: int) -> Array:
    array, declared = as_array(chunk), request.operands[operand]
    if array.dtype != declared and not np.can_cast(array.dtype, declared, "safe"):
        raise TypeError(
            f"A chunk has dtype {array.dtype}, which doesn't fit the {declared} that its Dask "
            "array declares. Declare the dtype that the chunks really have."
        )
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError("A chunk is a masked array. Fill it first, with dask.array.ma.filled.")
    if array.ndim != request.ndim:
        raise ValueError(
            f"A chunk has {array.ndim} dimensions, and its Dask array declares {request.ndim}."
        )
    return array


def _output_shape(fold: Fold, pieces: Sequence[Piece]) -> Shape:
    """Kernels write where chunks say they belong, so a chunk of the wrong shape is refused."""
    actual = np.array([piece.arrays[0].shape for piece in pieces], np.int64)
    expected = np.where(fold.extents == UNKNOWN, actual[0], fold.extents)
    wrong = actual != expected
    if fold.request.index_strides is None:
        wrong = wrong[:, fold.request.kept_axes]
    if wrong.any():
        row = wrong.any(axis=1).argmax()
        raise ValueError(
            f"A chunk has shape {tuple(actual[row].tolist())}, where its Dask array needs "
            f"{tuple(expected[row].tolist())}. Declare the chunk sizes that it really has."
        )
    first = fold.request.kept(pieces[0].arrays[0].shape)
    return tuple(real if n == UNKNOWN else n for n, real in zip(fold.shape, first, strict=True))


def _require_one_shape(partials: Sequence[Array]) -> None:
    if len(shapes := {partial.shape[:-1] for partial in partials}) > 1:
        raise ValueError(f"Chunks that must line up have the kept shapes {sorted(shapes)}.")
