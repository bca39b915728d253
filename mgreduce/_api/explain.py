"""Says in words how a request would run, without running it."""

from math import isnan, prod
from string import ascii_lowercase

import dask
import numpy as np
from dask.utils import format_bytes, key_split

from mgreduce._api.routes import Eager, InPasses, Lazy, Route
from mgreduce._backends.compiled.describe import why_twins
from mgreduce._backends.cuda.describe import describe_launch, describe_selection, describe_whole
from mgreduce._backends.cuda.splitting import stages_of
from mgreduce._backends.moving import is_on_gpu
from mgreduce._backends.threads import for_eager_call, useful_threads
from mgreduce._compat import workers
from mgreduce._compat.arrays import with_masks
from mgreduce._core.groups import UNKNOWN
from mgreduce._core.request import Piece, Request, Shape
from mgreduce._core.views import broadcasting, compact, compact_shape
from mgreduce._execute.direct.run import rehearse
from mgreduce._execute.graph import Graph
from mgreduce._plan.batching import batched
from mgreduce._plan.place import Obstacle, traffic
from mgreduce._plan.schedule import Schedule
from mgreduce._plan.sources import NOWHERE, InFile, InProcess, Input, Resident, Uncomputed
from mgreduce._plan.stages import Reduction

_ON_CPU = "the CPU"
_ON_GPU = "the GPU that holds the data"
_STAGED = "a GPU, which the host data streams to through pinned buffers"
_BY_DIGITS = "slices are few and long, so passes count their digits, of {} bits. Only counts travel"
_NEXT_LINE = "\n" + " " * 13
_PLACES = {
    Resident: "on the workers",
    InFile: "in a file",
    InProcess: "in this process",
    Uncomputed: "yet to be computed",
}
_ORDER = (
    *(
        "Route",
        "Expression",
        "Sources",
        "Not fused",
        "Quantiles",
        "Device",
        "Kernel",
        "Launch size",
    ),
    *("Chunks", "Tasks", "Bytes read", "Bytes sent"),
)


def describe_route(route: Route) -> str:
    reads, passes = "once", route if isinstance(route, InPasses) else None
    if passes:
        route, reads = passes.route_of(passes.digits[0]), f"in each of {len(passes.digits)} passes"
    assert not isinstance(route, InPasses)
    if isinstance(route, Eager):
        request, script, first = route.request, route.script, route.arrays[0]
        lines, shape, dtype = _explain_call(route), first.shape, first.dtype
        sizes = [compact(array).nbytes if script else array.nbytes for array in route.arrays]
        sources = [f"{compact(array).shape} {array.dtype}" for array in route.arrays]
        if script:
            dtype = script.dtype_of(script.roots[0])
    else:
        reduction, inputs = route.reduction, route.reduction.inputs
        request, script = reduction.request, reduction.unfused and reduction.unfused.script
        lines, shape, dtype = _explain_lazy(reduction), reduction.first.shape, reduction.first.dtype
        sizes = [_elements(each, shape) * each.array.dtype.itemsize for each in inputs]
        sources = [_source(each, shape) for each in inputs]
        if stops := [
            f"what makes {_name(number)}, since {each.stop}"
            for number, each in enumerate(inputs)
            if isinstance(each.source, Uncomputed) and each.stop
        ]:
            lines["Not fused"] = _NEXT_LINE.join(stops)
    if script or "Not fused" in lines:
        names = [_name(number) for number in range(len(sources))]
        lines["Expression"] = _NEXT_LINE.join(script.printed(names) if script else names)
        lines["Sources"] = _NEXT_LINE.join(map("{}: {}".format, names, sources))
    if passes:
        lines["Quantiles"] = _BY_DIGITS.format(", ".join(str(own.width) for own in passes.digits))
    elif request.selects:
        lines |= _selection(route, request, shape, lines["Device"] == _ON_CPU)
    elif lines["Device"] != _ON_CPU and stages_of(request):
        lines["Kernel"] += f"; after {len(stages_of(request)) - 1} for parts of the expression"
    lines["Bytes read"] = f"{_size(sum(sizes))}, {lines.pop('reads', reads)}"
    title = f"{request.label} over axes {request.axes} of a {shape} {dtype} array"
    return "\n".join([title, *(f"{n + ':':<13}{lines[n]}" for n in _ORDER if n in lines)])


def _selection(route: Eager | Lazy, request: Request, shape: Shape, on_cpu: bool) -> dict[str, str]:
    method = "each slice lies in one piece, and is selected from in one read"
    if isinstance(route, Lazy):
        called = route.reduction.called[0]
        if route.is_rechunked or any(called.numblocks[axis] > 1 for axis in request.axes):
            how = "by a rechunk" if route.is_rechunked else "by the fold that selects from it"
            method = f"slices cross chunks, so a strip of them at a time is brought together {how}"
    if on_cpu:
        return {"Quantiles": method, "Kernel": "NumPy, on blocks of whole slices"}
    kernel, size, reads = describe_selection(request, prod(shape[axis] for axis in request.axes))
    return {"Quantiles": method, "Kernel": kernel, "Launch size": size, "reads": reads}


def _name(leaf: int) -> str:
    return ascii_lowercase[leaf] if leaf < len(ascii_lowercase) else f"x{leaf}"


def _elements(each: Input, shape: Shape) -> float:
    return prod(compact_shape(each.cut.view, shape) if each.cut else each.shape)


def _source(each: Input, shape: Shape) -> str:
    array, place = each.array, _PLACES[type(each.source)]
    text = f"{key_split(array.name)}, {array.shape} {array.dtype}, {place}"
    whole = each.cut is None or (
        each.cut.view == broadcasting(array.shape, shape)
        and prod(array.shape) == _elements(each, shape)
    )
    return text if whole else f"a view of {text}"


def _explain_call(route: Eager) -> dict[str, str]:
    lines = {
        "Route": "eager, since no input is a Dask array",
        "Tasks": "none; the call runs at once",
        "Bytes sent": "none between workers",
    }
    resident, worker = is_on_gpu(route.arrays[0]), workers.this_worker()
    device = route.device.on_worker(worker is not None and workers.is_cuda_worker(worker))
    if device == "cpu" or not (resident or device == "gpu"):
        size = route.arrays[0].size
        threads = useful_threads(for_eager_call(size), [Piece(tuple(route.arrays), ())])
        return lines | _on_cpu(route.request, size, f"{threads} thread(s)")
    return lines | _on_gpu(
        resident, *describe_whole(route.request, with_masks(route.request, route.arrays))
    )


def _on_cpu(request: Request, elements: int, threads: str) -> dict[str, str]:
    kernel = "the accumulators, compiled to vector instructions"
    if reason := why_twins(request, elements):
        kernel = f"the accumulators' NumPy twins, since {reason}"
    return {"Device": _ON_CPU, "Kernel": kernel, "Launch size": f"no launch; {threads}"}


def _on_gpu(resident: bool, kernel: str, size: str) -> dict[str, str]:
    return {"Device": _ON_GPU if resident else _STAGED, "Kernel": kernel, "Launch size": size}


def _explain_lazy(reduction: Reduction) -> dict[str, str]:
    for each in reduction.residents:
        each.locate()
    request, source, graph = reduction.request, reduction.inputs[0].source, Graph(reduction)
    lines = {"Chunks": _chunks(reduction), "Tasks": _tasks(request, graph)}
    try:
        if isinstance(source, Resident) and dask.get_annotations():
            raise Obstacle("annotations are for the scheduler")
        portions = rehearse(reduction)
    except Obstacle as obstacle:
        lines["Route"] = f"graph, since {obstacle}"
        if alone := batched(reduction):
            graph = Graph(alone)
            own = f"{_tasks(request, graph)}. A fold makes its own chunks."
            lines["Tasks"] = f"{own}{_NEXT_LINE}Through dask.compute, {lines['Tasks']}"
        lines["Bytes sent"] = _sent(reduction, graph.schedule)
    else:
        lines["Route"] = "direct, since every input is at hand on the workers"
        lines["Tasks"] = f"none. Through dask.compute, {lines['Tasks']}"
        lines["Bytes sent"] = "{} of partials between workers, then {} to the client".format(
            *map(_size, traffic(request, portions))
        )
    resident = source.on_gpu if isinstance(source, Resident) else reduction.first.on_gpu
    device = reduction.device.on_worker(_has_gpu_workers())
    if device == "cpu" or not (resident or device == "gpu"):
        return lines | _on_cpu(request, reduction.elements, "the tasks' own threads")
    arrays, output = [(a.shape, a.array.dtype) for a in reduction.inputs], graph.schedule.outputs[0]
    group = output.groups[0]
    if (group.extents == UNKNOWN).any():
        kernel = size = "chosen once the chunks' sizes are known"
    else:
        rows = slice(None if resident else 1)
        origins = (group.starts - output.corner)[rows].tolist()
        extents = group.extents[rows].tolist()
        kernel, size = describe_launch(request, arrays, extents, origins, output.shape)
    return lines | _on_gpu(resident, kernel, size)


def _has_gpu_workers() -> bool:
    client = workers.current_client()
    if client is None or not workers.can_ask(client):
        return False
    return any(worker.is_cuda for worker in workers.facts(client, client.nthreads()).values())


def _chunks(reduction: Reduction) -> str:
    count, source = f"{reduction.first.npartitions:,}", reduction.inputs[0].source
    if isinstance(source, Resident):
        [holders] = reduction.holders(reduction.inputs[:1])
        text = f"{count}, resident on {len(set(holders.ravel()) - {NOWHERE})} worker(s)"
        if pending := int((holders == NOWHERE).sum()):
            text += f"; {pending:,} are not there yet, and fold one by one unless you wait for them"
        return text
    if isinstance(source, InFile):
        return f"{count}, in a file that the fold tasks read for themselves"
    if isinstance(source, InProcess):
        return f"{count}, in this process"
    return f"{count}, folded as they appear"


def _tasks(request: Request, graph: Graph) -> str:
    outputs, total = graph.schedule.outputs, graph.task_count
    folds = sum(len(output.groups) for output in outputs)
    picks = len(outputs) * len(request.results) if len(request.results) > 1 else 0
    text = f"{total + picks:,} for {len(outputs):,} output chunk(s): {folds:,} to fold"
    if combining := total - folds:
        text += f", {combining:,} to combine up to {graph.schedule.fan_in} partials each"
    return text + (f", {picks:,} to pick the results apart" if picks else "")


def _sent(reduction: Reduction, schedule: Schedule) -> str:
    request, array, states = reduction.request, reduction.first, 0.0
    holders = next(iter(reduction.holders(reduction.inputs[:1])), None)
    for output in schedule.outputs:
        senders = len(output.groups)
        if holders is not None and NOWHERE not in holders:
            senders = len({holders[tuple(group.indices[0])] for group in output.groups})
        if senders > 1:
            states += np.nan if UNKNOWN in output.shape else (senders - 1) * prod(output.shape)
    result_bytes = prod(request.kept(array.shape)) * sum(
        request.outputs[n].dtype.itemsize for own in request.results for n in own.outputs
    )
    bound = "about" if holders is not None else "at most"
    return (
        f"{bound} {_size(states * request.state.itemsize)} of partials between workers, "
        f"then {_size(result_bytes)} of results to the client"
    )


def _size(count: float) -> str:
    return "an unknown amount" if isnan(count) else format_bytes(int(count))
