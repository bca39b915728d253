"""What the graph's tasks run on a worker."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker

from mgreduce._backends import dispatch
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.unread import Readable, Unread, narrowed
from mgreduce._pipeline.arrays import as_array, with_masks
from mgreduce._pipeline.devices import DeviceChoice
from mgreduce._pipeline.memory import explaining_exhaustion
from mgreduce._pipeline.presentation import Presentation
from mgreduce._pipeline.workers import this_worker

UNKNOWN = -1


class Fold(NamedTuple):
    """How to fold a group of chunks into one output chunk."""

    request: Request
    files: tuple[Readable | None, ...]  # for each input, the file that the task reads it from
    stretched: tuple[tuple[bool, ...], ...]  # for each input, the axes that it broadcasts along
    starts: np.ndarray  # a row for each chunk
    extents: np.ndarray  # likewise, as declared, with UNKNOWN for a size that Dask doesn't know
    corner: Shape  # of the output chunk
    shape: Shape
    device: DeviceChoice
    threaded: bool  # whether this is all of a worker's share, so that it should use all threads

    def pieces(self, chunks: Sequence[Any]) -> list[Piece]:
        """`chunks` holds each input of the first chunk, then of the second, but not files."""
        request, given = self.request, iter(chunks)
        pieces = []
        rows = self.starts.tolist(), self.extents.tolist(), (self.starts - self.corner).tolist()
        for start, extent, origin in zip(*rows, strict=True):
            arrays = [
                _unread(file, start, extent) if file else _checked(next(given), request)
                for file in self.files
            ]
            if len(arrays) > 1:
                _require_lined_up(arrays, self.stretched)
            pieces.append(Piece(tuple(with_masks(request, arrays)), tuple(origin)))
        return pieces

    def prepare(self, pieces: Sequence[Piece], worker: Worker | None) -> dispatch.PreparedFold:
        shape = _output_shape(self, pieces)
        threads = worker.state.nthreads if worker and self.threaded else 1
        with self.device.entered(worker) as device:
            return dispatch.PreparedFold(self.request, pieces, shape, device, threads)


def fold_chunks(fold: Fold, presentation: Presentation | None, *chunks: Any) -> Any:
    """A partial, or with a presentation, the results."""
    worker, pieces = this_worker(), fold.pieces(chunks)
    with fold.device.entered(worker), explaining_exhaustion([own.arrays[0] for own in pieces]):
        prepared = fold.prepare(pieces, worker)
        if presentation is None:
            return prepared.partial()
        return _present(fold.request, presentation, prepared.results())


def merge_partials(request: Request, *partials: Array) -> Array:
    _require_one_shape(partials)
    with explaining_exhaustion(partials, "partial result"):
        return dispatch.merge(request, partials)


def finalize_partials(
    request: Request, presentation: Presentation, device: DeviceChoice, *partials: Array
) -> Any:
    _require_one_shape(partials)
    with device.entered(this_worker()), explaining_exhaustion(partials, "partial result"):
        return _present(request, presentation, dispatch.finalize(request, partials))


def _present(request: Request, presentation: Presentation, outputs: list[Array]) -> Any:
    results = presentation.apply(request, outputs)
    return results[0] if len(results) == 1 else tuple(results)


def part_of(source: Readable, starts: np.ndarray, extents: np.ndarray) -> Readable:
    """As much of a source as a fold of these chunks needs."""
    low, high = starts.min(axis=0), (starts + extents).max(axis=0)
    return narrowed(source, _unread(source, low.tolist(), (high - low).tolist()).box)


def _unread(source: Readable, start: Sequence[int], extent: Sequence[int]) -> Unread:
    axes = zip(start, extent, source.shape, strict=True)
    box = [slice(0, 1) if whole == 1 and n else slice(at, at + n) for at, n, whole in axes]
    return Unread(source, tuple(box))


def _checked(chunk: Any, request: Request) -> Array:
    array = as_array(chunk)
    if array.ndim != request.ndim:
        raise ValueError(
            f"A chunk has {array.ndim} dimensions, and its Dask array declares {request.ndim}."
        )
    return array


def _require_lined_up(arrays: Sequence[Any], stretched: Sequence[Sequence[bool]]) -> None:
    shape = arrays[0].shape
    for array, axes in zip(arrays[1:], stretched[1:], strict=True):
        if array.shape != tuple([1 if flat else n for n, flat in zip(shape, axes, strict=True)]):
            raise ValueError(f"Chunks that must line up have the shapes {shape} and {array.shape}.")


def _output_shape(fold: Fold, pieces: Sequence[Piece]) -> Shape:
    """Kernels write where chunks say they belong, so a chunk of the wrong shape is refused."""
    request, unknown = fold.request, fold.extents == UNKNOWN
    actual = np.array([piece.arrays[0].shape for piece in pieces], np.int64)
    expected = np.where(unknown, actual[0], fold.extents)
    for axis in request.axes:
        free = np.minimum(actual[:, axis], request.index_spacing or actual[:, axis])
        expected[:, axis] = np.where(unknown[:, axis], free, expected[:, axis])
    if (wrong := (actual != expected).any(axis=1)).any():
        row = wrong.argmax()
        raise ValueError(
            f"A chunk has shape {tuple(actual[row].tolist())}, where its Dask array needs "
            f"{tuple(expected[row].tolist())}. Declare the chunk sizes that it really has, or "
            "call compute_chunk_sizes()."
        )
    first = request.kept(pieces[0].arrays[0].shape)
    return tuple(real if n == UNKNOWN else n for n, real in zip(fold.shape, first, strict=True))


def _require_one_shape(partials: Sequence[Array]) -> None:
    if len(shapes := {partial.shape[:-1] for partial in partials}) > 1:
        raise ValueError(f"Chunks that must line up have the kept shapes {sorted(shapes)}.")
