"""`explain`, which says in words how a computation would run, without running it."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import Context
from functools import partial
from math import isnan, nan, prod
from string import ascii_lowercase
from typing import Any

from dask.base import unpack_collections
from dask.utils import format_bytes
from toolz import concat, groupby

from mgreduce._accumulators import narrowing
from mgreduce._accumulators.order import Selection
from mgreduce._api.axes import SplitEvery, fan_in
from mgreduce._api.by_name import chosen_names, prepare_named
from mgreduce._api.compute import arrays_in, planned
from mgreduce._api.routes import Eager, aligned, results_of
from mgreduce._api.scalar_keywords import Options
from mgreduce._api.submit import further_operands
from mgreduce._backends.compiled.describe import why_twins
from mgreduce._backends.cuda.describe import (
    count_launches,
    describe_launch,
    describe_selection,
    describe_whole,
)
from mgreduce._backends.cuda.splitting import subkernels_of
from mgreduce._backends.moving import is_on_gpu
from mgreduce._backends.threads import for_eager_call, useful_threads
from mgreduce._cluster.devices import DeviceChoice
from mgreduce._compat import workers
from mgreduce._compat.arrays import is_lazy, with_masks
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.files import files_under
from mgreduce._compat.graphs import Chunked
from mgreduce._compat.layers import operation_of
from mgreduce._core.groups import UNKNOWN
from mgreduce._core.request import Array, Piece, Request, Shape
from mgreduce._core.trees import Script
from mgreduce._core.views import broadcasting, compact, compact_shape
from mgreduce._execute.direct.collectives import merges_in_reduce_scatter
from mgreduce._execute.direct.run import rehearse
from mgreduce._execute.graph import Graph
from mgreduce._execute.stage_tasks import StageTasks
from mgreduce._frontends.dask import inputs_of
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.place import Obstacle, Placement
from mgreduce._plan.portions import Portion, carry_bytes, halo_bytes, traffic
from mgreduce._plan.schedule import Batch, OutputChunk
from mgreduce._plan.sources import (
    NOWHERE,
    Absent,
    InFile,
    InProcess,
    Input,
    MadeInFolds,
    Resident,
    Source,
    Uncomputed,
    holders_of,
    holds_results,
    source_of,
)
from mgreduce._plan.stages import Produced, Stage
from mgreduce._plan.strips import takes_passes

_Rows = dict[str, str]  # the text after each heading of `_ORDER`
_Describe = Callable[[], tuple[str, ...]]

_ON_THE_LOOP = ". It runs over the ordinary comm, on Dask's event loop, which is slower"
_ON_CPU = "the CPU"
_ON_GPU = "the GPU that holds the data"
_STAGED = "a GPU, which the host data streams to through pinned buffers"
_BY_DIGITS = "slices are few and long, so passes count their digits, of {} bits. Only counts travel"
_IN_ONE_PIECE = "each slice lies in one piece, and is selected from in one read"
_SCAN_KERNEL = "a scan, after a kernel that gathers its chunks, if there are several"
_PLACES = {
    Resident: "on the workers",
    InFile: "in a file",
    InProcess: "in this process",
    Uncomputed: "yet to be computed",
}
_CHUNKS = {
    InFile: "in a file that the reducing tasks read for themselves",
    InProcess: "in this process",
}
_DECODERS = {"cpu": "the CPU's", "gpu": "the GPU's, with nvCOMP"}
_ORDER = (
    *("Route", "Expression", "Sources", "Not fused", "Quantiles", "Scan", "Decoder", "Device"),
    *("Kernel", "Launch size", "Reads", "Launches", "Chunks", "Tasks", "Bytes read", "Bytes sent"),
)
_GPU_LAUNCHES, _CPU_FOLDS = "on the workers' GPUs", "reduction(s) on the CPU"
_GPU_FOLDS = "reduction(s) on a GPU, of at least one launch each"
_WIDTH = 13


@taking_dask_array
def explain(
    a: Any,
    axis: Any = None,
    *results: Any,
    names: str | Iterable[str] = "sum",
    split_every: SplitEvery = None,
    where: Any = True,
    weights: Any = None,
    device: Any = "auto",
    reproducible: bool = False,
) -> str:
    """Say how a computation would run, without running it. The wording may change.

    ``explain(result, ...)`` takes lazy results, or anything built on them, and gives the plan that
    `compute` would run: its stages, how often each source is read, and what is not fused.

    ``explain(a, axis, names=...)`` takes any array, and describes the statistics in `names` of it:
    the route, the device, the kernel, the launch size, the tasks, and the bytes read and sent.

    >>> print(mgreduce.explain(da.ones((4, 6), chunks=2), 0, names="max").splitlines()[0])
    max over axes (0,) of a (4, 6) float64 array
    """
    more = [axis, *results] if results or unpack_collections(axis)[0] else []
    keywords = names, split_every, where, weights, device, reproducible
    defaults = "sum", None, True, None, "auto", False
    is_bare = all(type(k) is type(d) and k == d for k, d in zip(keywords, defaults, strict=True))
    if is_bare and (more or axis is None):
        things = unpack_collections(a, *more)[0]
        if any(map(holds_results, arrays_in(things))):
            return _Explained(things).whole()
    if more:
        raise TypeError("explain takes lazy results of mgreduce, or one array with its keywords")
    options = Options(reproducible=bool(reproducible))
    further = further_operands(where, weights, beside=a)
    calls = prepare_named(a, chosen_names(names), axis, options, further)
    return "\n\n".join(
        _explain_call(request, arrays, fan_in(split_every, request.axes, request.ndim), device)
        for _, request, arrays in calls
    )


def _explain_call(
    request: Request, arrays: Sequence[Array], split_every: int | None, device: Any
) -> str:
    lazy, passes = is_lazy(arrays), []
    arrays = aligned(arrays) if lazy else arrays

    def explained(request: Request) -> _Explained:
        # In a context without the caller's annotations, which would hide the stages from the plan.
        return _Explained(Context().run(results_of, request, arrays, False, split_every, device))

    if any(map(holds_results, arrays)):
        return explained(request).whole()
    if request.selects and takes_passes(request, arrays):
        passes = narrowing.passes_of(Selection.of(request))
        request = narrowing.counting(request, passes[0])
    if lazy:
        plan = explained(request)
        if len(plan.kernel_stages) > 1:
            return plan.whole()
        [stage] = plan.kernel_stages
        title, lines = _title(stage), plan.stage(stage) | {"Route": plan.route(stage)}
    else:
        title, lines = _explain_eager(Eager.of(request, arrays, False, device))
    reads = "once"
    if passes:
        lines["Quantiles"] = _BY_DIGITS.format(", ".join(str(digits.width) for digits in passes))
        reads = f"in each of {len(passes)} passes"
    elif request.selects and lines["Device"] != _ON_CPU:
        reads = describe_selection(request, arrays[0].shape)[2]
    return _text(title, lines | {"Bytes read": f"{lines['Bytes read']}, {reads}"})


def _text(title: str, lines: _Rows) -> str:
    rows = [f"{name + ':':<{_WIDTH}}{lines[name]}" for name in _ORDER if lines.get(name)]
    return "\n".join([title, *(row.replace("\n", "\n" + " " * _WIDTH) for row in rows)])


def _explain_eager(call: Eager) -> tuple[str, _Rows]:
    request, arrays, _, choice, script, piecewise = call
    shape, pieces = (piecewise.shape, piecewise.pieces()) if piecewise else (arrays[0].shape, [])
    if pieces:
        arrays = max(pieces, key=lambda piece: piece.arrays[0].size).arrays
    first, worker = arrays[0], workers.this_worker()
    device = _device(choice, bool(worker and workers.is_cuda_worker(worker)), is_on_gpu(first))
    lines = {
        "Route": "eager, since no input is a Dask array",
        "Tasks": "none; the call runs at once",
        "Bytes read": _size(sum(compact(a).nbytes if script else a.nbytes for a in arrays)),
        "Bytes sent": "none between workers",
        "Quantiles": _IN_ONE_PIECE if request.selects else "",
    }
    if script:
        lines |= _expression(script, [f"{compact(a).shape} {a.dtype}" for a in arrays])
    if pieces:
        read = sum(compact(a).nbytes for piece in pieces for a in piece.arrays)
        lines["Bytes read"] = _size(read)
        lines["Chunks"] = f"{len(pieces):,} pieces, in each of which every source is a strided view"
    if device == _ON_CPU:
        threads = useful_threads(for_eager_call(first.size), [Piece(tuple(arrays), ())])
        lines |= _on_cpu(request, first.size, f"{threads} thread(s)")
    else:
        describe = partial(describe_whole, request, with_masks(request, arrays))
        lines |= _on_gpu(device, request, first.shape, [compact(a).shape for a in arrays], describe)
    dtype = script.dtype_of(script.roots[0]) if script else first.dtype
    return f"{request.label} over axes {request.axes} of a {shape} {dtype} array", lines


class _Explained:
    """A plan, placed and rewritten just as `compute` would, and the words for its parts."""

    def __init__(self, things: Sequence[Any]) -> None:
        plan, _, rest = planned(things)
        self._unplanned = [*filter(holds_results, rest)]
        self._launches: Counter[str] = Counter()  # of the stages that have been described
        self._placements: dict[Stage, Placement] = {}
        self._graph_routes: dict[Stage, str] = {}
        self._uses_sockets = True
        for stages in plan.chains():
            try:
                placement, uses_sockets = rehearse(plan, stages)
                self._placements |= dict.fromkeys(stages, placement)
                self._uses_sockets &= uses_sockets
            except Obstacle as obstacle:
                self._graph_routes |= dict.fromkeys(stages, f"graph, since {obstacle}")
        self._graph = Graph(plan.only(self._graph_routes), may_make_chunks=not rest)
        self._stages = plan.with_stages(self._graph.plan.stages).stages
        self.kernel_stages = [stage for stage in self._stages if isinstance(stage, KernelStage)]
        self._numbers = {r: n for n, stage in enumerate(self._stages, 1) for r in stage.results}

    def whole(self) -> str:
        stage_lines = {stage: self.stage(stage) for stage in self.kernel_stages}
        routes = dict.fromkeys(self.route(stage) for stage in self._stages)
        inputs = concat(inputs_of([Chunked.of(array)], False)[0] for array in self._unplanned)
        stops = [operand.stop for operand in inputs if isinstance(operand.source, Uncomputed)]
        summary = {
            "Route": "\n".join(routes),
            "Not fused": "\n".join(f"the last steps, which Dask takes, since {s}" for s in stops),
            "Reads": "\n".join(self._reads()),
            "Launches": ", and ".join(f"{n:,} {what}" for what, n in self._launches.items() if n),
        }
        levels = len({stage.depth.level for stage in self._stages})
        blocks = [_text(f"A plan of {len(self._stages)} stage(s), in {levels} level(s)", summary)]
        for number, stage in enumerate(self._stages, 1):
            if isinstance(stage, KernelStage):
                lines = stage_lines[stage] | {"Route": self.route(stage) if len(routes) > 1 else ""}
                blocks.append(_text(f"Stage {number}, {stage.kind}: {_title(stage)}", lines))
            else:
                after = " and ".join(f"stage {self._numbers[need.name]}" for need in stage.needs)
                blocks.append(f"Stage {number}, Decide: a small step on {after or 'given numbers'}")
        return "\n\n".join(blocks)

    def route(self, stage: Stage) -> str:
        direct = "direct, since every input is at hand on the workers"
        return self._graph_routes.get(
            stage, direct if self._uses_sockets else direct + _ON_THE_LOOP
        )

    def stage(self, stage: KernelStage) -> _Rows:
        request, shape, inputs = stage.request, stage.whole.shape, stage.called.inputs
        size = sum(_elements(operand, shape) * operand.array.dtype.itemsize for operand in inputs)
        lines = {"Chunks": _chunks(stage), "Bytes read": _size(size), "Decoder": _decoders(inputs)}
        stops = [
            f"what makes {_name(number)}, since {operand.stop}"
            for number, operand in enumerate(stage.inputs)
            if isinstance(operand.source, Uncomputed | MadeInFolds) and operand.stop
            if not (request.selects and _is_rechunked(operand))  # which the line on quantiles tells
        ]
        if stage.called.script or stops or stage.needs:
            lines |= _expression(stage.called.script, [self._source(a, shape) for a in inputs])
            lines["Not fused"] = "\n".join(stops)
        placement = self._placements.get(stage)
        portions = placement.portions.get(stage, []) if placement else []
        if placement and not portions and not stage.called.awaited:
            self._launches[_CPU_FOLDS] += 1
            lines |= _on_cpu(request, stage.elements, "in the client's process")
            return lines | {"Tasks": "none"}
        through_dask = _tasks(StageTasks(KernelStage.of(stage.called)))
        if placement and portions:
            outputs = [portion.output for portion in portions]
            is_held = not placement.held.keys().isdisjoint(stage.results)
            between, to_client = traffic(request, portions, is_held)
            lines["Tasks"] = f"none. Through dask.compute, {through_dask}"
            sent = f"{_size(between + carry_bytes(stage, portions))} of partial results"
            if halos := halo_bytes(stage, portions).total():
                sent += f" and {_size(halos)} of halos"
            end = f"{_size(to_client)} to the client"
            if stage in placement.deferred:
                end = "each chunk of the result is made as it is read, and dropped"
            elif placement.held.keys() >= set(stage.results):
                end = "the result stays on them"
            lines["Bytes sent"] = f"{sent} between workers, then {end}"
        else:
            tasks = self._graph.tasks_of(stage)
            outputs, lines["Tasks"] = tasks.schedule.outputs, _tasks(tasks)
            if made := [a.source for a in stage.inputs if isinstance(a.source, MadeInFolds)]:
                how = "Other tasks make its" if made[0].bundles else "A reducing task makes its own"
                lines["Tasks"] += f". {how} chunks.\nThrough dask.compute, {through_dask}"
            lines["Bytes sent"] = _graph_traffic(stage, outputs)
        if request.selects:
            lines["Quantiles"] = _where_slices_lie(stage)
        if request.scan:
            lines["Scan"] = _how_it_scans(stage, outputs)
        return lines | self._kernel(stage, outputs, portions)

    def _kernel(
        self, stage: KernelStage, outputs: Sequence[OutputChunk], portions: Sequence[Portion]
    ) -> _Rows:
        """The rows on the device and the kernel of the first fold. It also counts the launches."""
        request, choice, lead = stage.request, stage.called.device, stage.lead
        folds = [(output, batch) for output in outputs for batch in output.batches]
        installments = sum(len(part.installments) for portion in portions for part in portion.parts)
        is_resident = lead.on_gpu if isinstance(lead, Resident) else stage.whole.on_gpu
        device = _device(choice, _has_gpu_workers(), is_resident)
        kinds = [(operand.shape, operand.array.dtype) for operand in stage.inputs]

        def boxes(output: OutputChunk, batch: Batch) -> tuple[Any, ...]:
            rows = slice(None if is_resident else 1)
            origins = (batch.starts - output.corner)[rows].tolist()
            return request, kinds, batch.extents[rows].tolist(), origins, output.shape

        unknown = ""
        if stage.called.awaited:
            unknown = "chosen once the earlier pass has found the groups"
        elif device != _ON_CPU and any((batch.extents == UNKNOWN).any() for _, batch in folds):
            unknown = "chosen once the chunks' sizes are known"
        # Other launches depend on what the data holds, or on the buffers that it streams through.
        varies = request.scan or installments or any(operand.lookup for operand in stage.inputs)
        if portions and device == _ON_GPU and not (unknown or varies):
            self._launches[_GPU_LAUNCHES] += sum(
                count_launches(*boxes(output, batch), partial=len(output.batches) > 1)
                for output, batch in folds
            )
            for output, parts, finisher, *_ in portions:
                if finisher == "peers":  # Smaller partials are merged on the host.
                    merges = merges_in_reduce_scatter(prod(output.shape), len(parts))
                    self._launches[_GPU_LAUNCHES] += merges
        else:
            kind = _CPU_FOLDS if device == _ON_CPU else _GPU_FOLDS
            self._launches[kind] += installments or len(folds)
        if unknown:
            return {"Device": device, "Kernel": unknown, "Launch size": unknown}
        if device == _ON_CPU:
            return _on_cpu(request, stage.elements, "the tasks' own threads")
        if request.scan:
            return {"Device": device, "Kernel": _SCAN_KERNEL}
        describe = partial(describe_launch, *boxes(*folds[0]))
        return _on_gpu(device, request, stage.whole.shape, [shape for shape, _ in kinds], describe)

    def _array(self, array: Chunked, source: Source) -> str:
        form = f"{array.shape} {array.dtype}"
        if isinstance(source, Produced):
            return f"a result of stage {self._numbers[source.name]}, {form}"
        return f"{operation_of(array)}, {form}, {_PLACES[type(source)]}"

    def _source(self, operand: Input, shape: Shape) -> str:
        array, text = operand.array, self._array(operand.array, operand.source)
        is_whole = operand.cut is None or (
            operand.cut.view == broadcasting(array.shape, shape)
            and prod(array.shape) == _elements(operand, shape)
        )
        return (
            f"a lookup in {text}" if operand.lookup else text if is_whole else f"a view of {text}"
        )

    def _reads(self) -> Iterable[str]:
        """For each source, how often its chunks are read, or computed."""
        for reads in groupby(lambda read: read[0].token, self._each_read()).values():
            (array, source, _), count = reads[0], len({reader for _, _, reader in reads})
            times = {1: "once", 2: "twice"}.get(count, f"{count} times")
            yield f"{self._array(array, source)}: {times}"

    def _each_read(self) -> Iterable[tuple[Chunked, Source, Hashable]]:
        """Each use of a source, with a value that is equal for the uses that share one read."""
        for stage in self.kernel_stages:
            as_run = stage if stage in self._placements else self._graph.tasks_of(stage).stage
            first = stage.results[0]
            family = next((names for names in self._graph.plan.together if first in names), first)
            for called, operand in zip(stage.called.inputs, as_run.inputs, strict=True):
                reader: Hashable = family
                # Dask's own tasks serve all their readers at once, and so do a sweep's copies.
                if isinstance(operand.source, Absent) and not as_run.is_read_by_folds(operand):
                    reader = stage.depth.sweep if operand.array.name != called.array.name else 0
                if isinstance(operand.source, MadeInFolds) and operand.source.bundles:
                    reader = operand.source.bundles
                if isinstance(called.source, Uncomputed):
                    yield from ((f, source_of(f), reader) for f in files_under(called.array))
                if not called.result:
                    yield called.array, called.source, reader
        for array in self._unplanned:
            yield from ((file, source_of(file), 0) for file in files_under(Chunked.of(array)))


def _title(stage: KernelStage) -> str:
    request, whole = stage.request, stage.whole
    what = "the elements" if request.maps else f"{request.label} over axes {request.axes}"
    what = f"{request.label} along axis {request.scan.axis}" if request.scan else what
    return f"{what} of a {whole.shape} {whole.dtype} array"


def _how_it_scans(stage: KernelStage, outputs: Sequence[OutputChunk]) -> str:
    request = stage.request
    assert request.scan is not None
    axis, behind, ahead = request.scan
    text = "cumulative" if behind is None else f"windows of {request.scan.window:,}"
    if not (later := [output for output in outputs if output.place[axis]]):
        return f"{text}. Each task has whole lines"
    if behind is not None:
        return f"{text}. A task also reads halos: {behind:,} behind its chunks and {ahead:,} ahead"
    size = sum(prod(request.for_totals.kept(o.shape)) for o in later) * request.state.itemsize
    return f"{text}. {len(later):,} task(s) start from carries, of {_size(size)} in all"


def _expression(script: Script | None, sources: Sequence[str]) -> _Rows:
    names = [_name(number) for number in range(len(sources))]
    return {
        "Expression": "\n".join(script.printed(names) if script else names),
        "Sources": "\n".join(map("{}: {}".format, names, sources)),
    }


def _decoders(inputs: Sequence[Input]) -> str:
    """Names the decoders of the files that a stage reads, by itself or through Dask's tasks."""
    sources = [operand.source for operand in inputs]
    lazy = (operand.array for operand in inputs if isinstance(operand.source, Uncomputed))
    sources += map(source_of, concat(map(files_under, lazy)))
    files = [source.file for source in sources if isinstance(source, InFile)]
    used = dict.fromkeys(file.decoder for file in files if not file.is_streamable)
    return ", and ".join(_DECODERS[decoder] for decoder in used)


def _name(leaf: int) -> str:
    return ascii_lowercase[leaf] if leaf < len(ascii_lowercase) else f"x{leaf}"


def _elements(operand: Input, shape: Shape) -> float:
    return prod(compact_shape(operand.cut.view, shape) if operand.cut else operand.shape)


def _device(choice: DeviceChoice, has_cuda_worker: bool, is_resident: bool) -> str:
    device = choice.on_worker(has_cuda_worker)
    if device == "cpu" or not (is_resident or device == "gpu"):
        return _ON_CPU
    return _ON_GPU if is_resident else _STAGED


def _on_cpu(request: Request, elements: int, threads: str) -> _Rows:
    kernel = "C++, compiled to vector instructions"
    if request.selects:
        kernel = "NumPy, on blocks of whole slices"
    elif request.scan:
        kernel = "a scan"
    elif request.maps:
        kernel = "NumPy, on slabs that fit the cache"
    elif reason := why_twins(request, elements):
        kernel = f"NumPy, since {reason}"
    return {"Device": _ON_CPU, "Kernel": kernel, "Launch size": f"no launch; {threads}"}


def _on_gpu(
    device: str, request: Request, whole: Shape, shapes: Sequence[Shape], describe: _Describe
) -> _Rows:
    """The rows for a GPU. `shapes` are the inputs', and `describe` words a fold or a map."""
    kernel, size, *_ = describe_selection(request, whole) if request.selects else describe()
    numbers = frozenset(n for n, shape in enumerate(shapes) if n and prod(shape) == 1)
    if not request.selects and (kernels := subkernels_of(request, numbers)):
        kernel += f"; after {len(kernels) - 1} for parts of the expression"
    return {"Device": device, "Kernel": kernel, "Launch size": size}


def _is_rechunked(operand: Input) -> bool:
    return operand.array.name.startswith("rechunk") and isinstance(operand.source, Uncomputed)


def _where_slices_lie(stage: KernelStage) -> str:
    is_rechunked = any(map(_is_rechunked, stage.inputs))
    if is_rechunked or any(stage.whole.numblocks[axis] > 1 for axis in stage.request.axes):
        how = "by a rechunk" if is_rechunked else "by the task that selects from it"
        return f"slices cross chunks, so a strip of them at a time is brought together {how}"
    return _IN_ONE_PIECE


def _has_gpu_workers() -> bool:
    client = workers.current_client()
    if client is None or not workers.can_ask(client):
        return False
    return any(worker.is_cuda for worker in workers.facts(client, client.nthreads()).values())


def _chunks(stage: KernelStage) -> str:
    count = f"{stage.parted.npartitions:,}"
    if not isinstance(stage.lead, Resident):
        return f"{count}, {_CHUNKS.get(type(stage.lead), 'reduced as they appear')}"
    [holders] = holders_of(stage.inputs[:1], stage.parted.chunks)
    text = f"{count}, resident on {len(set(holders.ravel()) - {NOWHERE})} worker(s)"
    if pending := int((holders == NOWHERE).sum()):
        text += f"; {pending:,} are not there yet. The direct route will wait for them"
    return text


def _tasks(tasks: StageTasks) -> str:
    outputs, total, results = tasks.schedule.outputs, tasks.task_count, tasks.stage.request.results
    folds = sum(len(output.batches) for output in outputs)
    picks = len(outputs) * len(results) if len(results) > 1 else 0
    text = f"{total + picks:,} for {len(outputs):,} output chunk(s): {folds:,} to reduce"
    if (others := total - folds) and tasks.stage.request.scan:
        text += f", {others:,} to " + ("make carries" if tasks.stage.carries else "cut out halos")
    elif others:
        text += f", {others:,} to combine up to {tasks.schedule.fan_in} partial results each"
    return text + (f", {picks:,} to pick the results apart" if picks else "")


def _graph_traffic(stage: KernelStage, outputs: Sequence[OutputChunk]) -> str:
    """The traffic of a graph, in which each worker sends one partial of an output chunk."""
    request, states, elements = stage.request, 0.0, 0.0
    holders = next(iter(holders_of(stage.inputs[:1], stage.parted.chunks)), None)
    for output in outputs:
        senders, size = len(output.batches), nan if UNKNOWN in output.shape else prod(output.shape)
        if holders is not None and NOWHERE not in holders:
            senders = len({holders[tuple(batch.indices[0])] for batch in output.batches})
        states += (senders - 1) * size if senders > 1 else 0
        elements += size
    numbers = concat(result.outputs for result in request.results)
    itemsize = sum(request.outputs[number].slice_bytes for number in numbers)
    if request.scan:
        return f"any halos or carries, then {_size(elements * itemsize)} of results to the client"
    bound = "about" if holders is not None else "at most"
    return (
        f"{bound} {_size(states * request.state.itemsize)} of partial results between workers, "
        f"then {_size(elements * itemsize)} of results to the client"
    )


def _size(count: float) -> str:
    return "an unknown amount" if isnan(count) else format_bytes(int(count))
