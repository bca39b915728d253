"""Says in words how a request would run, without running it."""

from collections.abc import Sequence
from math import isnan, prod

import dask.array as da
import numpy as np
from dask.utils import format_bytes

from mgreduce._backends.cuda import runtime
from mgreduce._backends.cuda.describe import describe_launch, describe_whole
from mgreduce._backends.dispatch import Device, check_device
from mgreduce._backends.slabs import SLAB_ELEMENTS
from mgreduce._core.request import Array, Request
from mgreduce._pipeline import stored, tasks, workers
from mgreduce._pipeline.arrays import with_masks
from mgreduce._pipeline.graph import Graph
from mgreduce._pipeline.grouping import survey
from mgreduce._pipeline.residence import NOWHERE
from mgreduce._pipeline.run import aligned

_ON_CPU = {
    "Device": "the CPU",
    "Kernel": "the accumulators' NumPy twins",
    "Launch size": f"no launch; slabs of at most {SLAB_ELEMENTS:,} elements",
}
_ON_GPU = "the GPU that holds the data"
_STAGED = "a GPU, which the host data streams to through pinned buffers"


def explain(
    request: Request, arrays: Sequence[Array], split_every: int | None, device: Device
) -> str:
    check_device(device)
    first = arrays[0]
    if any(isinstance(array, da.Array) for array in arrays):
        lines = _explain_graph(request, aligned(arrays), split_every, device)
    else:
        lines = _explain_call(request, arrays, device)
    lines["Bytes read"] = f"{_size(sum(array.nbytes for array in arrays))}, once"
    title = f"{request.label} over axes {request.axes} of a {first.shape} {first.dtype} array"
    order = ["Device", "Kernel", "Launch size", "Chunks", "Tasks", "Bytes read", "Bytes sent"]
    return "\n".join(
        [title, *(f"{name + ':':<13}{lines[name]}" for name in order if name in lines)]
    )


def _explain_call(request: Request, arrays: Sequence[Array], device: Device) -> dict[str, str]:
    lines = {"Tasks": "none; the call runs at once", "Bytes sent": "none between workers"}
    resident = runtime.is_device_array(arrays[0])
    if device == "cpu" or not (resident or workers.resolve_device(device) == "gpu"):
        return lines | _ON_CPU
    kernel, size = describe_whole(request, with_masks(request, arrays))
    return lines | {
        "Device": _ON_GPU if resident else _STAGED,
        "Kernel": kernel,
        "Launch size": size,
    }


def _explain_graph(
    request: Request, arrays: Sequence[da.Array], split_every: int | None, device: Device
) -> dict[str, str]:
    graph = Graph(request, arrays, False, split_every, device)
    if arrays[0].npartitions == 1:
        graph.grouping = survey(request, arrays)
    lines = {
        "Chunks": _chunks(graph, arrays[0]),
        "Tasks": _tasks(request, graph),
        "Bytes sent": _sent(request, graph, arrays[0]),
    }
    resident = graph.grouping.on_gpu or runtime.is_device_array(arrays[0]._meta)
    if device == "cpu" or not (resident or device == "gpu" or _has_gpu_workers()):
        return lines | _ON_CPU
    output = graph.schedule.outputs[0]
    group = output.groups[0]
    if (group.extents == tasks.UNKNOWN).any():
        kernel = size = "chosen once the chunks' sizes are known"
    else:
        rows = slice(None if resident else 1)
        origins = (group.starts - output.corner)[rows].tolist()
        extents = group.extents[rows].tolist()
        kernel, size = describe_launch(request, arrays, extents, origins, output.shape)
    return lines | {
        "Device": _ON_GPU if resident else _STAGED,
        "Kernel": kernel,
        "Launch size": size,
    }


def _has_gpu_workers() -> bool:
    client = workers.current_client()
    if client is None or not workers.can_ask(client):
        return False
    return any(worker.is_cuda for worker in workers.facts(client, client.nthreads()).values())


def _chunks(graph: Graph, array: da.Array) -> str:
    count, holders = f"{array.npartitions:,}", graph.grouping.holders
    if holders is not None:
        text = f"{count}, resident on {len(set(holders.ravel()) - {NOWHERE})} worker(s)"
        if pending := int((holders == NOWHERE).sum()):
            text += f"; {pending:,} are not there yet, and fold one by one unless you wait for them"
        return text
    if stored.source_of(array):
        return f"{count}, in a file that the fold tasks read for themselves"
    if graph.grouping.kind == "in memory":
        return f"{count}, in this process"
    return f"{count}, folded as they appear"


def _tasks(request: Request, graph: Graph) -> str:
    outputs = graph.schedule.outputs
    folds = sum(len(output.groups) for output in outputs)
    picks = len(outputs) * len(request.results) if len(request.results) > 1 else 0
    text = f"{len(graph.tasks) + picks:,} for {len(outputs):,} output chunk(s): {folds:,} to fold"
    if combining := len(graph.tasks) - folds:
        text += f", {combining:,} to combine up to {graph.schedule.fan_in} partials each"
    return text + (f", {picks:,} to pick the results apart" if picks else "")


def _sent(request: Request, graph: Graph, array: da.Array) -> str:
    holders, states = graph.grouping.holders, 0.0
    for output in graph.schedule.outputs:
        senders = len(output.groups)
        if holders is not None and NOWHERE not in holders:
            senders = len({holders[tuple(group.indices[0])] for group in output.groups})
        if senders > 1:
            states += (
                np.nan if tasks.UNKNOWN in output.shape else (senders - 1) * prod(output.shape)
            )
    result_bytes = prod(request.kept(array.shape)) * sum(
        request.outputs[number].dtype.itemsize for own in request.results for number in own.outputs
    )
    bound = "about" if holders is not None else "at most"
    return (
        f"{bound} {_size(states * request.state.itemsize)} of partials between workers, "
        f"then {_size(result_bytes)} of results to the client"
    )


def _size(count: float) -> str:
    return "an unknown amount" if isnan(count) else format_bytes(int(count))
