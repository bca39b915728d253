"""Divides a stage into *portions*: each is an output chunk, and the workers that hold its input."""

import uuid
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import groupby, product
from math import prod
from typing import Literal, NamedTuple

import numpy as np
import toolz

from mgreduce._core.request import Request, Shape
from mgreduce._plan.cohorts import AxisParts, Chunks
from mgreduce._plan.halos import halos_of, partly_read_rows
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.scans import has_totals, inner_rows, line_of, output_bytes, scan_schedule
from mgreduce._plan.schedule import Batch, Batching, OutputChunk, make_schedule
from mgreduce._plan.sources import Resident, pick
from mgreduce._plan.stages import Produced

# Who merges and finalizes an output chunk: its only "worker", the "client", its workers as "peers"
# with a share each, or "all" its workers, each of which gets the whole.
Finisher = Literal["worker", "client", "peers", "all"]

# Up to this size, an output chunk's partials travel whole, to the client if there are few of them.
_CLIENT_MERGE_BYTES, MOST_CLIENT_PARTIALS = 1 << 20, 8
# A large result takes as long to send as to make, so one piece travels while the next is made.
_LEAST_PIECE_BYTES, _MOST_PIECES = 2 << 20, 8


class WorkerPart(NamedTuple):
    """What one worker holds of an output chunk's input."""

    worker: str
    token: str  # names the job, which is sent only if the worker doesn't have it
    batch: Batch
    # For the number of an input, flags the batch's rows that get a halo in place of a chunk.
    trimmed: Mapping[int, np.ndarray] = {}
    installments: Sequence["WorkerPart"] = ()  # smaller parts to fold in turn, instead of this one


class Portion(NamedTuple):
    """One output chunk, and the workers that make it."""

    output: OutputChunk
    parts: list[WorkerPart]
    finisher: Finisher
    partial_bytes: int  # a scan has no partials, and gives the bytes of its outputs
    totals: WorkerPart | None = None  # the fold for a cumulative scan's next carry


def output_box(maker: KernelStage, start: Shape, shape: Shape) -> tuple[Shape, Shape]:
    """The start and the shape of a box of a result, without the axes that `keepdims` puts back."""
    dropped = maker.request.dropped_axes if maker.called.presentation.keepdims else ()
    kept = [axis for axis in range(len(start)) if axis not in dropped]
    return tuple([start[axis] for axis in kept]), tuple([shape[axis] for axis in kept])


class OutputGrid:
    """Finds a stage's portions by position. Their output chunks form a grid, in C order."""

    def __init__(self, portions: Sequence[Portion]) -> None:
        corners = (portion.output.start for portion in portions)
        self._starts = [sorted(set(axis)) for axis in zip(*corners, strict=True)]
        self._numbers = {portion.output.start: number for number, portion in enumerate(portions)}

    def overlapping(self, start: Shape, shape: Shape) -> Iterator[int]:
        """The numbers of the portions that reach into a box."""
        met = [
            starts[bisect_right(starts, at) - 1 : bisect_right(starts, at + max(length - 1, 0))]
            for starts, at, length in zip(self._starts, start, shape, strict=True)
        ]
        return map(self._numbers.__getitem__, product(*met))


def carries_gpu_arrays(address: str) -> bool:
    return address.startswith("ucx")


def portions_of(
    request: Request,
    chunks: Chunks,
    holders: np.ndarray,
    cohorts: tuple[AxisParts, ...] = (),
    most_bytes: int | None = None,
) -> list[Portion]:
    portions, batching = [], Batching(_numbered(holders))
    schedule = make_schedule(request, chunks, batching, None, most_bytes, cohorts)
    for output in schedule.outputs:
        parts = [
            WorkerPart(str(holders[tuple(batch.indices[0])]), uuid.uuid4().hex, batch)
            for batch in output.batches
        ]
        size = prod(output.shape) * request.state.itemsize
        shared: Finisher = "client" if len(parts) <= MOST_CLIENT_PARTIALS else "all"
        shared = shared if size * len(parts) <= _CLIENT_MERGE_BYTES else "peers"
        portions.append(Portion(output, parts, shared if len(parts) > 1 else "worker", size))
    return portions


def portions_in_pieces(
    request: Request, chunks: Chunks, holders: np.ndarray, cohorts: tuple[AxisParts, ...] = ()
) -> list[Portion]:
    """As `portions_of`, with smaller output chunks if each has one worker and they are large."""
    portions = portions_of(request, chunks, holders, cohorts)
    whole = max(portion.partial_bytes for portion in portions)
    piece = max(_LEAST_PIECE_BYTES, whole // _MOST_PIECES)
    if whole > piece and all(portion.finisher == "worker" for portion in portions):
        return portions_of(request, chunks, holders, cohorts, piece)
    return portions


def portions_of_scan(stage: KernelStage, holders: np.ndarray, on_gpu: bool) -> list[Portion]:
    """Each output chunk goes to the worker that holds the largest of its parts, halos aside."""
    request, portions = stage.request, []
    for output in scan_schedule(stage, _numbered(holders), on_gpu).outputs:
        [batch] = output.batches
        sizes = np.where(inner_rows(request, output, batch), batch.extents.prod(axis=1), -1)
        worker = str(holders[tuple(batch.indices[sizes.argmax()])])
        part = WorkerPart(worker, uuid.uuid4().hex, batch)
        size = prod(output.shape) * output_bytes(request)
        portions.append(Portion(output, [part], "worker", size))
    return portions


def _numbered(holders: np.ndarray) -> np.ndarray:
    return np.unique(holders, return_inverse=True)[1].reshape(holders.shape)


def with_all_folds(stage: KernelStage, portion: Portion, deferred: Collection[str]) -> Portion:
    """Adds a portion's halos, its totals, and an installment for each `deferred` chunk."""
    streamed = next((input_ for input_ in stage.inputs if input_.result in deferred), None)
    parts = []
    for worker, _, batch, *_ in portion.parts:
        part = _part_for(stage, worker, batch)
        if streamed and stage.request.merges:
            blocks = streamed.places(batch.indices, batch.starts)
            numbers = np.unique(blocks, return_inverse=True, axis=0)[1].ravel()
            rows = np.split(numbers.argsort(kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
            batches = (Batch(*[column[some] for column in batch]) for some in rows)
            part = part._replace(installments=[_part_for(stage, worker, b) for b in batches])
        parts.append(part)
    needs_totals = has_totals(stage, portion.output)
    totals = parts[0]._replace(token=uuid.uuid4().hex) if needs_totals else None
    return portion._replace(parts=parts, totals=totals)


def _part_for(stage: KernelStage, worker: str, batch: Batch) -> WorkerPart:
    trimmed = {}
    for number, input_ in enumerate(stage.inputs):
        if isinstance(input_.source, Resident):
            holders = pick(input_.source.holders, input_.places(batch.indices, batch.starts))
            trimmed[number] = np.array(holders) != worker
        elif isinstance(input_.source, Produced) and input_.source.stage.kind == "Scan":
            trimmed[number] = partly_read_rows(input_, batch)
    return WorkerPart(worker, uuid.uuid4().hex, batch, toolz.valfilter(np.any, trimmed))


def runs_of(portions: Sequence[Portion], axis: int) -> Iterator[list[tuple[str, list[int]]]]:
    """For each line along a scan's axis, the runs of portion numbers that share a worker."""
    lines = toolz.groupby(lambda n: line_of(portions[n].output, axis), range(len(portions)))
    for line in lines.values():
        runs = groupby(line, lambda number: portions[number].parts[0].worker)
        yield [(worker, [*numbers]) for worker, numbers in runs]


def halo_bytes(stage: KernelStage, portions: Sequence[Portion]) -> Counter[str]:
    """How much of each resident array goes from worker to worker, by its name."""
    boxes = {
        (part.worker, input_.array.name, halo): input_.array.dtype.itemsize
        for portion in portions
        for part in portion.parts
        for number, rows in part.trimmed.items()
        if isinstance((input_ := stage.inputs[number]).source, Resident)
        for halo in halos_of(input_, part.batch, rows)
    }
    sizes: Counter[str] = Counter()
    for (_, name, halo), itemsize in boxes.items():
        sizes[name] += prod(halo.shape) * itemsize
    return sizes


def carry_bytes(stage: KernelStage, portions: Sequence[Portion]) -> int:
    """How many bytes a cumulative scan sends: each run's total, to the later runs' workers."""
    if not stage.carries:
        return 0
    request, states = stage.request.for_totals, 0
    for runs in runs_of(portions, *request.axes):
        later = set[str]()
        for worker, [number, *_] in reversed(runs):
            states += len(later - {worker}) * prod(request.kept(portions[number].output.shape))
            later.add(worker)
    return states * request.state.itemsize


def finisher_of(portion: Portion, is_held: bool) -> Finisher:
    """Who finishes a portion. A result that workers hold never goes by way of the client."""
    return "all" if is_held and portion.finisher == "client" else portion.finisher


def traffic(request: Request, portions: list[Portion], is_held: bool = False) -> tuple[int, int]:
    """About how many bytes go between workers, and how many go to the client."""
    between_workers = to_client = 0
    for portion in portions:
        count, size = len(portion.parts), portion.partial_bytes
        if (finisher := finisher_of(portion, is_held)) == "client":
            to_client += count * size
            continue
        copies = count * (count - 1).bit_length() if finisher == "all" else count - 1
        between_workers += size * copies
        to_client += prod(portion.output.shape) * sum(o.slice_bytes for o in request.outputs)
    return between_workers, to_client
