"""What the tasks of a graph run on a worker."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from operator import sub
from typing import Any

import numpy as np
from dask.array.core import concatenate3
from distributed import Worker

from mgreduce._backends import dispatch, moving, reading, sparse
from mgreduce._backends.cuda import decoder
from mgreduce._backends.cuda.staging import Pace, paced
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._cluster.heap import reusing_freed_memory
from mgreduce._cluster.memory import explaining_exhaustion
from mgreduce._compat.workers import cores_of, make_way, this_worker
from mgreduce._core.errors import UndeclaredChunkError
from mgreduce._core.request import Array, Consumer, Request
from mgreduce._execute.folds import Fold
from mgreduce._plan.presentation import Presentation


def fold_chunks(fold: Fold, presentation: Presentation | None, *chunks: Any) -> Any:
    """Folds chunks into a partial, or into the finished results if given a presentation."""
    worker = this_worker()
    with _running(fold, worker, chunks):
        prepared = fold.prepare(chunks, worker)
        if presentation is None:
            return sparse.partial_of(fold.request, prepared)
        return _present(fold.request, presentation, fold.results(prepared))


def scan_chunks(fold: Fold, presentation: Presentation, carry: Array, *chunks: Any) -> Any:
    """Scans chunks cumulatively. `carry` is the partial of all the values before them."""
    worker = this_worker()
    with _running(fold, worker, chunks):
        outputs = fold.results(fold.prepare(chunks, worker), [carry])
        return _present(fold.request, presentation, outputs)


def map_chunk(fold: Fold, presentation: Presentation, *chunks: Any) -> Any:
    """Computes one chunk of a persisted expression.

    It can't be retried by another route, so chunks that aren't what their arrays declare go through
    the user's own calls, as in Dask.
    """
    assert fold.unfused is not None
    rows = fold.rows(chunks)
    if fold.unfused.suits(rows):
        with suppress(UndeclaredChunkError):
            return fold_chunks(fold, presentation, *chunks)
    parts = [fold.unfused.evaluate(row)[0] for row in rows]
    if len(parts) == 1:
        return parts[0]
    boxes = zip(parts, map(tuple, fold.extents.tolist()), strict=True)
    whole = (
        np.broadcast_to(part, shape, subok=True) if part.shape != shape else part
        for part, shape in boxes
    )
    grid = [len(set(starts)) for starts in fold.starts.T.tolist()]
    return concatenate3(np.fromiter(whole, object).reshape(grid).tolist())


def fold_together(*arguments: Any) -> tuple[Any, ...]:
    """Runs folds that share one read. The arguments are each fold followed by its presentation."""
    folds, presentations = arguments[::2], arguments[1::2]
    first, worker = folds[0], this_worker()
    pieces, consumers = first.pieces(first.rows(())), []
    for fold in folds:
        request, stored = reading.as_stored(fold.request, pieces)
        shift = tuple(map(sub, first.corner, fold.corner))
        consumers.append(Consumer(request, fold.shape, shift))
    with _running(first, worker, ()) as device:
        partials = dispatch.fold_together(consumers, stored, device, first.elements)
        return tuple(
            _present(fold.request, presentation, dispatch.finalize(fold.request, [states]))
            if presentation
            else states
            for fold, presentation, states in zip(folds, presentations, partials, strict=True)
        )


@contextmanager
def _running(fold: Fold, worker: Worker | None, chunks: Sequence[Any]) -> Iterator[dispatch.Device]:
    with ExitStack() as stack:
        device = stack.enter_context(fold.device.entered(worker))
        if any(file and file.decoder == "gpu" for file in fold.files):
            decoder.require_gpu()
        stack.enter_context(explaining_exhaustion(chunks or [row[0] for row in fold.rows(())]))
        if worker and any(fold.files):
            stack.enter_context(reusing_freed_memory(worker))
        if worker and device == "gpu" and fold.files[0]:
            # The next task's reads keep the cores busy while the last of these go to the GPU.
            stack.enter_context(paced(Pace(cores_of(worker), partial(make_way, worker))))
        yield device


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
    """The wanted results in a dict, since Dask would take a tuple for blocks to concatenate.

    `wanted` has each result's number and whether it may stay on a GPU. The keys count from 0.
    """
    return dict(
        enumerate(results[n] if stays else moving.to_host(results[n]) for n, stays in wanted)
    )


def _require_one_shape(request: Request, partials: Sequence[sparse.Partial]) -> None:
    if len(shapes := {sparse.shape_of(request, partial) for partial in partials}) > 1:
        raise UndeclaredChunkError(
            f"Chunks that must line up have the shapes {sorted(shapes)} on the axes that aren't "
            "reduced. Rechunk the array, or call compute_chunk_sizes()."
        )
