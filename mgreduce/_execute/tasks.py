"""What the tasks of a graph run on a worker."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import sub
from typing import Any

from distributed import Worker

from mgreduce._backends import dispatch, moving, reading, sparse
from mgreduce._backends.cuda.staging import Pace, paced
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._cluster.heap import reusing_freed_memory
from mgreduce._cluster.memory import explaining_exhaustion
from mgreduce._compat.workers import cores_of, make_way, this_worker
from mgreduce._core.groups import Labels
from mgreduce._core.request import Array, Consumer, Request
from mgreduce._execute.folds import Fold
from mgreduce._plan.presentation import Presentation


def fold_chunks(fold: Fold, presentation: Presentation | None, *chunks: Any) -> Any:
    """Returns a partial, or the results if there is a presentation to give them."""
    worker = this_worker()
    with _running(fold, worker, chunks):
        prepared = fold.prepare(chunks, worker)
        if presentation is None:
            return sparse.partial_of(fold.request, prepared)
        return _present(fold.request, presentation, prepared.results())


def fold_once_known(labels: Labels, fold: Fold, *arguments: Any) -> Any:
    """`fold_chunks`, for groups that an earlier pass has found."""
    return fold_chunks(fold.with_labels(labels), *arguments)


def fold_together(
    folds: Sequence[tuple[Fold, Presentation | None]], *found: Labels | None
) -> tuple[Any, ...]:
    """`fold_chunks` for each fold, from one read of the same chunks of the same files.

    `found` has for each the labels that an earlier pass has found, if it waits for any.
    """
    pairs = zip(folds, found, strict=True)
    folds = [(fold.with_labels(labels) if labels else fold, how) for (fold, how), labels in pairs]
    first, worker = folds[0][0], this_worker()
    pieces, consumers = first.pieces(first.rows(())), []
    for fold, _ in folds:
        request, stored = reading.as_stored(fold.request, pieces)
        shift = tuple(map(sub, first.corner, fold.corner))
        consumers.append(Consumer(request, fold.shape, shift))
    with _running(first, worker, ()) as device:
        partials = dispatch.fold_together(consumers, stored, device, first.elements)
        return tuple(
            _present(fold.request, how, dispatch.finalize(fold.request, [states]))
            if how
            else states
            for (fold, how), states in zip(folds, partials, strict=True)
        )


@contextmanager
def _running(fold: Fold, worker: Worker | None, chunks: Sequence[Any]) -> Iterator[dispatch.Device]:
    with ExitStack() as stack:
        device = stack.enter_context(fold.device.entered(worker))
        stack.enter_context(explaining_exhaustion(chunks or fold.unread_chunks()))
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
    """By place in `wanted`, which holds each result's number and whether it may stay on a GPU.

    Dask would take a tuple for blocks to concatenate.
    """
    return dict(
        enumerate(results[n] if stays else moving.to_host(results[n]) for n, stays in wanted)
    )


def _require_one_shape(request: Request, partials: Sequence[sparse.Partial]) -> None:
    if len(shapes := {sparse.shape_of(request, partial) for partial in partials}) > 1:
        raise ValueError(f"Chunks that must line up have the kept shapes {sorted(shapes)}.")
