"""What the graph's tasks run on a worker."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from operator import sub
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker

from mgreduce._backends import dispatch, moving, reading, sparse
from mgreduce._backends.cuda.staging import Pace, paced
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._cluster.heap import reusing_freed_memory
from mgreduce._cluster.memory import explaining_exhaustion
from mgreduce._compat.arrays import as_array, with_masks
from mgreduce._compat.graphs import make_way
from mgreduce._compat.workers import cores_of, this_worker
from mgreduce._core.dtypes import native
from mgreduce._core.groups import UNKNOWN, GroupAxis, Labels
from mgreduce._core.request import Array, Consumer, Piece, Request, Shape
from mgreduce._core.trees import Script
from mgreduce._core.unread import Readable, Unread, narrowed
from mgreduce._core.views import View, from_hull
from mgreduce._plan.presentation import Presentation


class Unfused(NamedTuple):
    """What a fused request stands for."""

    script: Script
    request: Request

    def suits(self, rows: Sequence[Sequence[Any]]) -> bool:
        """Whether the chunks are what their arrays declare, so that fusing changes no value."""
        computed, dtypes = self.script.computed_leaves, self.script.dtypes
        return all(
            _is_plain(chunk, dtypes[leaf]) if leaf in computed else not _is_number(chunk)
            for row in rows
            for leaf, chunk in enumerate(row)
        )


def with_groups(
    request: Request, unfused: Unfused | None, groups: tuple[GroupAxis, ...]
) -> tuple[Request, Unfused | None]:
    called = unfused and unfused._replace(request=replace(unfused.request, groups=groups))
    return replace(request, groups=groups), called


def _is_number(chunk: Any) -> bool:
    """One of Python's own, which takes the dtype of what it meets."""
    return type(chunk) in (bool, int, float, complex)


def _is_plain(chunk: Any, declared: np.dtype) -> bool:
    if isinstance(chunk, Unread):
        return True
    plain = type(chunk) in (np.ndarray, np.memmap) or isinstance(chunk, np.generic)
    return (plain or moving.is_on_gpu(chunk)) and native(chunk.dtype) == native(declared)


class Cuts(NamedTuple):
    """How a fold views the chunks of one input. Each array has a row for each chunk."""

    view: View
    corners: np.ndarray  # in the input's own indices
    shapes: np.ndarray  # as declared

    def apply(self, chunk: Any, row: int, start: Sequence[int], extent: Sequence[int]) -> Any:
        if _is_number(chunk) and not self.view:
            return chunk
        array, declared = as_array(chunk), tuple(self.shapes[row].tolist())
        if array.shape != declared:
            raise ValueError(_misshapen(array.shape, declared))
        hulls = zip(self.view, self.corners[row].tolist(), strict=True)
        box = [along._replace(start=along.start - at).hull(start, extent) for along, at in hulls]
        return from_hull(array[(*box, ...)], self.view, len(extent))


class Fold(NamedTuple):
    """How to fold a group of chunks into one output chunk."""

    request: Request
    unfused: Unfused | None
    files: tuple[Readable | None, ...]  # for each input, the file that the task reads it from
    cuts: tuple[Cuts | None, ...]  # for each input
    stretched: tuple[tuple[bool, ...], ...]  # for each input, the axes that it broadcasts along
    starts: np.ndarray  # a row for each chunk
    extents: np.ndarray  # likewise, as declared, with UNKNOWN for a size that Dask doesn't know
    corner: Shape  # of the output chunk
    shape: Shape
    device: DeviceChoice
    threaded: bool  # whether this is all of a worker's share, so that it should use all threads
    elements: int  # of the whole reduction, or 0 if Dask doesn't know

    def prepare(self, chunks: Sequence[Any], worker: Worker | None) -> dispatch.Prepared:
        rows = self._rows(chunks)
        threads = worker.state.nthreads if worker and self.threaded else 1
        with self.device.entered(worker) as device:
            if self.unfused and not self.unfused.suits(rows):
                pieces = _stepwise(self, self.unfused, rows)
                return dispatch.PieceByPiece(self.unfused.request, pieces, self.shape, device)
            pieces = self._pieces(rows)
            shape = _output_shape(self, pieces)
            request, stored = reading.as_stored(self.request, pieces)
            prepared = dispatch.prepare(request, stored, shape, device, threads)
            if isinstance(prepared, dispatch.PreparedFold):
                prepared.expect(self.elements)
            return prepared

    def _rows(self, chunks: Sequence[Any]) -> list[list[Any]]:
        """`chunks` holds each input of the first chunk, then of the second, but not files."""
        given = iter(chunks)
        rows: list[list[Any]] = []
        boxes = zip(self.starts.tolist(), self.extents.tolist(), strict=True)
        for row, box in enumerate(boxes):
            rows.append([])
            for file, cuts in zip(self.files, self.cuts, strict=True):
                chunk = _unread(file, *box) if file else next(given)
                rows[-1].append(cuts.apply(chunk, row, *box) if cuts else chunk)
        return rows

    def _pieces(self, rows: Sequence[Sequence[Any]]) -> list[Piece]:
        request, pieces = self.request, []
        places = self.extents.tolist(), (self.starts - self.corner).tolist()
        for row, extent, origin in zip(rows, *places, strict=True):
            arrays = with_masks(request, [_checked(chunk, request) for chunk in row])
            if self.cuts[0]:
                arrays[0] = moving.broadcast(arrays[0], tuple(extent))
            if len(row) > 1:
                _require_lined_up(arrays, self.stretched)
            pieces.append(Piece(tuple(arrays), tuple(origin)))
        return pieces


def _stepwise(fold: Fold, unfused: Unfused, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Functions that each make a piece as Dask would have."""

    def piece(row: Sequence[Any], extent: list[int], origin: list[int]) -> Piece:
        for chunk, axes in zip(row, fold.stretched, strict=True):
            needed = tuple([1 if flat else n for n, flat in zip(extent, axes, strict=True)])
            if getattr(chunk, "shape", needed) != needed:
                raise ValueError(_misshapen(chunk.shape, needed))
        values = unfused.script.evaluate([a.read() if isinstance(a, Unread) else a for a in row])
        arrays = with_masks(unfused.request, [as_array(value) for value in values])
        return Piece(tuple([moving.broadcast(a, tuple(extent)) for a in arrays]), tuple(origin))

    places = fold.extents.tolist(), (fold.starts - fold.corner).tolist()
    return [partial(piece, *each) for each in zip(rows, *places, strict=True)]


def fold_chunks(fold: Fold, presentation: Presentation | None, *chunks: Any) -> Any:
    """A partial, or with a presentation, the results."""
    worker = this_worker()
    with _running(fold, worker, chunks):
        prepared = fold.prepare(chunks, worker)
        if presentation is None:
            return sparse.partial_of(fold.request, prepared)
        return _present(fold.request, presentation, prepared.results())


def fold_together(folds: Sequence[tuple[Fold, Presentation | None]]) -> tuple[Any, ...]:
    """`fold_chunks` for each, from one read of the same chunks of the same files."""
    first, worker = folds[0][0], this_worker()
    pieces, consumers = first._pieces(first._rows(())), []
    for fold, _ in folds:
        request, stored = reading.as_stored(fold.request, pieces)
        shift = tuple(map(sub, first.corner, fold.corner))
        consumers.append(Consumer(request, fold.shape, shift))
    with _running(first, worker, ()) as device:
        partials = dispatch.fold_together(consumers, stored, device, first.elements)
        return tuple(
            _present(fold.request, how, dispatch.finalize(fold.request, [own])) if how else own
            for (fold, how), own in zip(folds, partials, strict=True)
        )


@contextmanager
def _running(fold: Fold, worker: Worker | None, chunks: Sequence[Any]) -> Iterator[dispatch.Device]:
    with ExitStack() as stack:
        device = stack.enter_context(fold.device.entered(worker))
        stack.enter_context(explaining_exhaustion(chunks or _unread_chunks(fold)))
        if worker and any(fold.files):
            stack.enter_context(reusing_freed_memory(worker))
        if worker and device == "gpu" and fold.files[0]:
            # The next task's reads keep the cores busy while the last of these go to the GPU.
            stack.enter_context(paced(Pace(cores_of(worker), partial(make_way, worker))))
        yield device


def fold_once_known(labels: Labels, fold: Fold, *arguments: Any) -> Any:
    """`fold_chunks`, for groups that an earlier pass has found."""
    return fold_chunks(with_labels(fold, labels), *arguments)


def with_labels(fold: Fold, labels: Labels) -> Fold:
    """Of digits, it takes the prefixes of its own slices."""
    if labels.digits:
        own = labels.digits.narrowed(fold.request.kept(fold.corner), fold.shape[:-1])
        labels = replace(labels, digits=own)
    request, unfused = with_groups(fold.request, fold.unfused, (labels,))
    shape = list(fold.shape)
    shape[request.group_axis] = labels.size
    return fold._replace(request=request, unfused=unfused, shape=tuple(shape))


def _unread_chunks(fold: Fold) -> list[Unread]:
    boxes = zip(fold.starts.tolist(), fold.extents.tolist(), strict=True)
    return [_unread(file, *box) for box in boxes for file in fold.files[:1] if file]


def merge_partials(request: Request, *partials: sparse.Partial) -> sparse.Partial:
    _require_one_shape(request, partials)
    with explaining_exhaustion(partials, "partial result"):
        return sparse.merge(request, partials)


def finalize_partials(
    request: Request, presentation: Presentation, device: DeviceChoice, *partials: sparse.Partial
) -> Any:
    _require_one_shape(request, partials)
    with device.entered(this_worker()), explaining_exhaustion(partials, "partial result"):
        return _present(request, presentation, sparse.finalize(request, partials))


def _present(request: Request, presentation: Presentation, outputs: list[Array]) -> Any:
    results = presentation.apply(request, outputs)
    return results[0] if len(results) == 1 else tuple(results)


def bundled(wanted: Sequence[tuple[int, bool]], results: Sequence[Array]) -> dict[int, Array]:
    """By place in `wanted`, which holds each result's number and whether it may stay on a GPU.

    Dask would take a tuple for blocks to concatenate.
    """
    return dict(
        enumerate(results[n] if stays else moving.to_host(results[n]) for n, stays in wanted)
    )


def part_of(source: Readable, starts: np.ndarray, extents: np.ndarray) -> Readable:
    """As much of a source as a fold of these chunks needs."""
    low, high = starts.min(axis=0), (starts + extents).max(axis=0)
    return narrowed(source, _unread(source, low.tolist(), (high - low).tolist()).box)


def _unread(source: Readable, start: Sequence[int], extent: Sequence[int]) -> Unread:
    axes = zip(start, extent, source.shape, strict=True)
    box = [slice(0, 1) if whole == 1 and n else slice(at, at + n) for at, n, whole in axes]
    return Unread(source, tuple(box))


def _checked(chunk: Any, request: Request) -> Array:
    if isinstance(chunk, Unread):
        return chunk
    array = as_array(chunk)
    if array.ndim != request.ndim:
        raise ValueError(
            f"A chunk has {array.ndim} dimensions, and its Dask array declares {request.ndim}."
        )
    return array


def _require_lined_up(arrays: Sequence[Any], stretched: Sequence[Sequence[bool]]) -> None:
    shape = arrays[0].shape
    for array, axes in zip(arrays[1:], stretched[1:], strict=False):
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
        raise ValueError(_misshapen(tuple(actual[row].tolist()), tuple(expected[row].tolist())))
    first = request.output_shape(pieces[0].arrays[0].shape)
    return tuple(real if n == UNKNOWN else n for n, real in zip(fold.shape, first, strict=True))


def _misshapen(actual: Shape, needed: Shape) -> str:
    return (
        f"A chunk has shape {actual}, where its Dask array needs {needed}. Declare the chunk "
        "sizes that it really has, or call compute_chunk_sizes()."
    )


def _require_one_shape(request: Request, partials: Sequence[sparse.Partial]) -> None:
    if len(shapes := {sparse.shape_of(request, partial) for partial in partials}) > 1:
        raise ValueError(f"Chunks that must line up have the kept shapes {sorted(shapes)}.")
