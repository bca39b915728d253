"""A fold: the part of a stage that one task, or one job of the direct route, runs on its chunks.

A *row* holds one chunk of each input, and a fold has a row for each chunk of its batch.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from distributed import Worker

from mgreduce._backends import dispatch, moving, reading
from mgreduce._backends.cuda import decoder
from mgreduce._backends.threads import elements_in, for_part_of_stage
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat.arrays import as_array, with_masks
from mgreduce._core.dtypes import native
from mgreduce._core.errors import UndeclaredChunkError
from mgreduce._core.groups import UNKNOWN, GroupAxis, Labels, Strided
from mgreduce._core.request import Array, Piece, Request, Shape, box_at
from mgreduce._core.trees import Script
from mgreduce._core.unread import Readable, Unread, Viewed
from mgreduce._core.views import Lookup, View, strided_at, viewed_boxes
from mgreduce._execute.lookups import LookedUp, in_ramps, looked_up
from mgreduce._plan.halos import hulls_of
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.schedule import Batch, OutputChunk
from mgreduce._plan.sources import InFile, Input, Resident

_STAND_INS = Unread, LookedUp  # for chunks whose values are fetched only when they are needed


class Unfused(NamedTuple):
    """A fused request as the user wrote it: the elementwise steps, and the request after them."""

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

    def evaluate(self, row: Sequence[Any]) -> list[Any]:
        """Makes the user's calls one at a time, on one chunk of each input."""
        row = [decoder.read(a) if isinstance(a, Unread) else a for a in row]
        return self.script.evaluate([a.read() if isinstance(a, LookedUp) else a for a in row])


def _is_number(chunk: Any) -> bool:
    """Whether a chunk is a Python number, which takes the dtype of the arrays that it meets."""
    return type(chunk) in (bool, int, float, complex)


def _is_plain(chunk: Any, declared: np.dtype) -> bool:
    if (type(chunk) is np.ndarray and chunk.dtype == declared) or isinstance(chunk, _STAND_INS):
        return True
    plain = type(chunk) in (np.ndarray, np.memmap) or isinstance(chunk, np.generic)
    return (plain or moving.is_on_gpu(chunk)) and native(chunk.dtype) == native(declared)


class ChunkViews(NamedTuple):
    """How a fold views the chunks of one input. Each array has a row for each chunk."""

    view: View
    corners: np.ndarray  # in the input's own indices
    shapes: np.ndarray  # as declared
    lookup: Lookup | None

    def apply(self, chunks: Sequence[Any], starts: np.ndarray, extents: np.ndarray) -> list[Any]:
        """Cuts each row's box of the view out of its chunk, in bulk, since stencils have many."""
        if not self.view:  # a Python number stays one, so that it takes the dtype of what it meets
            index = (*[None] * starts.shape[1], ...)
            return [c if _is_number(c) else _array_of_shape(c, ())[index] for c in chunks]
        arrays = [*map(_array_of_shape, chunks, map(tuple, self.shapes.tolist()))]
        if self.lookup is None:
            return viewed_boxes(arrays, self.view, starts, extents, self.corners)
        boxes = []
        rows = starts.tolist(), extents.tolist(), self.corners.tolist()
        for table, start, extent, corners in zip(arrays, *rows, strict=True):
            view = strided_at(self.view, start)
            box = [along.hull(start, extent, at) for along, at in zip(view, corners, strict=True)]
            boxes.append(looked_up(table, box, view, self.lookup, len(extent)))
        return boxes


def _array_of_shape(chunk: Any, declared: Shape) -> Array:
    array = chunk if type(chunk) is np.ndarray else as_array(chunk)
    if array.shape != declared:
        raise UndeclaredChunkError(_misshapen(array.shape, declared))
    return array


class Fold(NamedTuple):
    """How to fold a batch of chunks into one output chunk."""

    request: Request
    unfused: Unfused | None
    files: tuple[Readable | None, ...]  # for each input, the file that the task reads it from
    views: tuple[ChunkViews | None, ...]  # for each input
    # For each input, the axes that it broadcasts along. None if its `views` check its shape.
    broadcast_axes: tuple[tuple[bool, ...] | None, ...]
    starts: np.ndarray  # a row for each chunk
    extents: np.ndarray  # likewise, as declared, with UNKNOWN for a size that Dask doesn't know
    corner: Shape  # of the output chunk
    shape: Shape
    device: DeviceChoice
    threaded: bool  # whether this is all of a worker's share, so that it should use all threads
    elements: int  # of the whole stage, or 0 if Dask doesn't know

    def prepare(self, chunks: Sequence[Any], worker: Worker | None) -> dispatch.Prepared:
        rows = self.rows(chunks)
        with self.device.entered(worker) as device:
            if (fused := self._fused_pieces(rows)) is None:
                assert self.unfused is not None
                pieces = _unfused_pieces(self, self.unfused, rows)
                if self.request.scan:
                    made = [make() for make in pieces]
                    return dispatch.prepare(self.unfused.request, made, self.shape, device)
                return dispatch.PieceByPiece(self.unfused.request, pieces, self.shape, device)
            request, stored = reading.as_stored(self.request, fused[0])
            if worker:
                threads = worker.state.nthreads if self.threaded else 1
            else:
                threads = for_part_of_stage(elements_in(stored), self.elements)
            prepared = dispatch.prepare(request, stored, fused[1], device, threads)
            if isinstance(prepared, dispatch.PreparedFold | dispatch.PreparedScan):
                prepared.expect(self.elements)
            return prepared

    def results(self, prepared: dispatch.Prepared, earlier: Sequence[Array] = ()) -> list[Array]:
        """Computes the outputs, given the partials of the output chunk's `earlier` folds.

        For a cumulative scan, `earlier` has the totals of all the values before the output chunk.
        """
        if isinstance(prepared, dispatch.PreparedScan):
            assert self.request.scan is not None
            carry = dispatch.merge(self.request.for_totals, earlier) if earlier else None
            return prepared.results(self.corner[self.request.scan.axis], carry)
        if earlier:
            return dispatch.finalize(self.request, [*earlier, prepared.partial()])
        return prepared.results()

    def for_totals(self) -> "Fold":
        """The fold that reduces a cumulative scan's chunks along the axis."""
        request, unfused = self.request.for_totals, self.unfused
        return self._replace(
            request=request,
            unfused=unfused and unfused._replace(request=unfused.request.for_totals),
            corner=tuple([0 if a in request.axes else at for a, at in enumerate(self.corner)]),
            shape=request.kept(self.shape),
        )

    def with_groups(self, groups: tuple[GroupAxis, ...]) -> "Fold":
        unfused = self.unfused
        unfused = unfused and unfused._replace(request=replace(unfused.request, groups=groups))
        return self._replace(request=replace(self.request, groups=groups), unfused=unfused)

    def with_labels(self, labels: Labels) -> "Fold":
        """The fold for these labels. A quantile pass keeps only its own slices' leading bits."""
        if labels.digits:
            digits = labels.digits.narrowed(self.request.kept(self.corner), self.shape[:-1])
            labels = replace(labels, digits=digits)
        fold, shape = self.with_groups((labels,)), list(self.shape)
        shape[fold.request.group_axis] = labels.size
        return fold._replace(shape=tuple(shape))

    def _fused_pieces(self, rows: Sequence[Sequence[Any]]) -> tuple[list[Piece], Shape] | None:
        """The pieces and the output's shape, or None if the steps must be taken one by one."""
        if self.unfused and not self.unfused.suits(rows):
            return None
        if any(isinstance(row[0], LookedUp) for row in rows):
            return None
        shape = _output_shape(self, pieces := self.pieces(rows))
        if not any(views and views.lookup for views in self.views):
            return pieces, shape
        ramps = in_ramps(pieces)
        return None if ramps is None else (ramps, shape)

    def rows(self, chunks: Sequence[Any]) -> list[list[Any]]:
        """Arranges a flat list of chunks, given row by row, into rows. It adds those in files."""
        count = sum(not file for file in self.files)
        given = (chunks[number::count] for number in range(count))
        boxes, columns = list(zip(self.starts.tolist(), self.extents.tolist(), strict=True)), []
        for file, views in zip(self.files, self.views, strict=True):
            column = [_unread(file, *box) for box in boxes] if file else next(given)
            columns.append(views.apply(column, self.starts, self.extents) if views else column)
        return [*map(list, zip(*columns, strict=True))]

    def pieces(self, rows: Sequence[Sequence[Any]]) -> list[Piece]:
        request, pieces = self.request, []
        places = self.extents.tolist(), (self.starts - self.corner).tolist()
        for row, extent, origin in zip(rows, *places, strict=True):
            arrays = with_masks(request, [_checked(chunk, request) for chunk in row])
            if self.views[0]:
                arrays[0] = moving.broadcast(arrays[0], tuple(extent))
            if len(row) > 1:
                _require_lined_up(arrays, self.broadcast_axes)
            pieces.append(Piece(tuple(arrays), tuple(origin)))
        return pieces


def _unfused_pieces(fold: Fold, unfused: Unfused, rows: Sequence[Sequence[Any]]) -> list[Any]:
    """Returns functions that each make a piece, step by step, as Dask would have."""

    def piece(row: Sequence[Any], extent: list[int], origin: list[int]) -> Piece:
        for chunk, axes in zip(row, fold.broadcast_axes, strict=True):
            if axes is None:
                continue
            needed = tuple([1 if flat else n for n, flat in zip(extent, axes, strict=True)])
            if getattr(chunk, "shape", needed) != needed:
                raise UndeclaredChunkError(_misshapen(chunk.shape, needed))
        arrays = with_masks(unfused.request, [*map(as_array, unfused.evaluate(row))])
        return Piece(tuple([moving.broadcast(a, tuple(extent)) for a in arrays]), tuple(origin))

    places = fold.extents.tolist(), (fold.starts - fold.corner).tolist()
    return [partial(piece, *arguments) for arguments in zip(rows, *places, strict=True)]


def cut_out(chunk: Any, declared: Shape, start: Shape, shape: Shape) -> Array:
    """A dense copy of a box of a chunk, which doesn't keep the chunk alive."""
    return moving.dense_copy(_array_of_shape(chunk, declared)[box_at(start, shape)])


def fold_for(
    stage: KernelStage, output: OutputChunk, batch: Batch, trimmed: Mapping[int, np.ndarray] = {}
) -> Fold:
    """Builds a batch's fold. `trimmed` flags each input's rows that get a halo for a chunk."""
    files = tuple(_file_to_read(stage, input_, batch) for input_ in stage.inputs)
    views = tuple(
        None if files[number] else _views_of(input_, batch, trimmed.get(number))
        for number, input_ in enumerate(stage.inputs)
    )
    broadcast_axes = tuple(_broadcast_axes(stage, input_) for input_ in stage.inputs)
    request, called = stage.request, stage.called
    unfused = called.script and Unfused(called.script, called.request)
    how = request, unfused, files, views, broadcast_axes
    where = batch.starts, batch.extents, output.corner, output.shape
    fold = Fold(*how, *where, called.device, isinstance(stage.lead, Resident), stage.elements)
    if request.unfolds:
        return fold.with_groups(_groups_for_fold(request, output, batch))
    return fold.with_labels(request.labels) if request.labels and request.labels.digits else fold


def _file_to_read(stage: KernelStage, input_: Input, batch: Batch) -> Readable | None:
    """The part of an input's file that a batch needs, or None if the fold doesn't read it."""
    if not (isinstance(input_.source, InFile) and stage.is_read_by_folds(input_)):
        return None
    file = input_.source.file
    file = Viewed(file, input_.cut.view, input_.shape) if input_.cut else file
    low, high = batch.starts.min(axis=0), (batch.starts + batch.extents).max(axis=0)
    return file.narrowed(_unread(file, low.tolist(), (high - low).tolist()).box)


def _broadcast_axes(stage: KernelStage, input_: Input) -> tuple[bool, ...] | None:
    if stage.is_read_by_folds(input_):
        lengths = zip(input_.shape, stage.whole.shape, strict=True)
        return tuple(length == 1 != whole for length, whole in lengths)
    if input_.cut:
        return None
    # Chunks are compared, and not lengths, since an axis of length 1 can have empty chunks too.
    pairs = zip(input_.array.chunks, stage.parted.chunks, strict=True)
    return tuple(chunks == (1,) != whole for chunks, whole in pairs)


def _groups_for_fold(request: Request, output: OutputChunk, batch: Batch) -> tuple[Strided, ...]:
    """The runs and windows that a batch touches, numbered from the start of its output chunk."""
    starts, stops = batch.starts.min(0).tolist(), (batch.starts + batch.extents).max(0).tolist()
    axes = zip(request.output_axes, output.start, output.shape, strict=True)
    return tuple(
        groups.narrowed(first, size, starts[groups.axis], stops[groups.axis])
        for groups, first, size in axes
        if isinstance(groups, Strided)
    )


def _views_of(input_: Input, batch: Batch, trimmed: np.ndarray | None) -> ChunkViews | None:
    if input_.cut is None:
        return None
    places = input_.places(batch.indices, batch.starts)
    corners, ends = np.empty_like(places), np.empty_like(places)
    for axis, edges in enumerate(input_.cut.edges):
        blocks = places[:, axis]
        corners[:, axis] = edges[blocks]
        ends[:, axis] = edges[1:][blocks]
    shapes = ends - corners
    if trimmed is not None:
        corners[trimmed], shapes[trimmed] = (hulls[trimmed] for hulls in hulls_of(input_, batch))
    return ChunkViews(input_.cut.view, corners, shapes, input_.lookup)


def _unread(source: Readable, start: Sequence[int], extent: Sequence[int]) -> Unread:
    axes = zip(start, extent, source.shape, strict=True)
    box = [slice(0, 1) if whole == 1 and n else slice(at, at + n) for at, n, whole in axes]
    return Unread(source, tuple(box))


def _checked(chunk: Any, request: Request) -> Array:
    if isinstance(chunk, _STAND_INS):
        return chunk
    array = chunk if type(chunk) is np.ndarray else as_array(chunk)
    if array.ndim != request.ndim:
        raise UndeclaredChunkError(
            f"A chunk has {array.ndim} dimensions, and its Dask array declares {request.ndim}."
        )
    return array


def _require_lined_up(
    arrays: Sequence[Any], broadcast_axes: Sequence[Sequence[bool] | None]
) -> None:
    shape = arrays[0].shape
    for array, axes in zip(arrays[1:], broadcast_axes[1:], strict=False):
        if axes is None:
            continue
        if array.shape != tuple([1 if flat else n for n, flat in zip(shape, axes, strict=True)]):
            raise UndeclaredChunkError(
                f"Chunks that must line up have the shapes {shape} and {array.shape}."
            )


def _output_shape(fold: Fold, pieces: Sequence[Piece]) -> Shape:
    """The output's shape. Raises for a misshapen chunk, since kernels trust declared shapes."""
    request, unknown = fold.request, fold.extents == UNKNOWN
    actual = np.array([piece.arrays[0].shape for piece in pieces], np.int64)
    expected = np.where(unknown, actual[0], fold.extents)
    for axis in request.axes:
        free = np.minimum(actual[:, axis], request.index_spacing or actual[:, axis])
        expected[:, axis] = np.where(unknown[:, axis], free, expected[:, axis])
    if (wrong := (actual != expected).any(axis=1)).any():
        row = wrong.argmax()
        raise UndeclaredChunkError(
            _misshapen(tuple(actual[row].tolist()), tuple(expected[row].tolist()))
        )
    first = request.output_shape(pieces[0].arrays[0].shape)
    return tuple(real if n == UNKNOWN else n for n, real in zip(fold.shape, first, strict=True))


def _misshapen(actual: Shape, needed: Shape) -> str:
    return (
        f"A chunk has shape {actual}, where its Dask array needs {needed}. Declare the chunk "
        "sizes that it really has, or call compute_chunk_sizes()."
    )
