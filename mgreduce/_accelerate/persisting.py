"""Chooses which expressions a kernel writes out, and builds the graphs that persist them."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np
from distributed import Client

from mgreduce._api.compute import (
    Planned,
    arrays_in,
    asks_for_scheduler,
    compute_each,
    planned,
    to_host,
    with_values,
)
from mgreduce._compat.arrays import as_dask_array
from mgreduce._compat.graphs import Chunked, is_annotated, is_layered_array
from mgreduce._compat.workers import preferring, scheduling_client
from mgreduce._execute.graph import Graph
from mgreduce._frontends.dask import in_chunks, is_reproducible, mapped, result_behind
from mgreduce._plan.kernel_stages import KernelStage
from mgreduce._plan.sources import Resident, holds_results
from mgreduce._plan.stages import Produced
from mgreduce._plan.task_sizes import is_for_cluster, known_threads

# In smaller chunks NumPy's temporaries stay in the cache, and a kernel's set-up doesn't pay.
_LEAST_FUSED_BYTES = 1 << 20
# Results up to this size go into the graph as values. Larger ones stay on the workers.
_MOST_EMBEDDED_BYTES = 1 << 20


def worthwhile_stage(array: Any) -> Produced | None:
    """Returns the stage that gives an array. With no reduction behind it, only if that's faster."""
    if holds_results(array):
        return result_behind(array)
    if not is_layered_array(array):
        return None
    result = mapped(Chunked.of(array), exact_only=False)
    if not (result and isinstance(stage := result.stage, KernelStage) and _step_count(stage)):
        return None
    return result if stage.residents or _gains_from_a_kernel(stage) else None


def _step_count(stage: KernelStage) -> int:
    script = stage.called.script if stage.request.maps else None
    return sum(step.call is not None for step in script.steps) if script else 0


def _is_on_gpu(stage: KernelStage) -> bool:
    return any(
        operand.array.on_gpu or (isinstance(operand.source, Resident) and operand.source.on_gpu)
        for operand in stage.inputs
    )


def _gains_from_a_kernel(stage: KernelStage) -> bool:
    """Whether fusing pays. On a GPU even one step does, since CuPy refuses NumPy's operands."""
    is_large = stage.whole.nbytes >= _LEAST_FUSED_BYTES * stage.whole.npartitions
    return _is_on_gpu(stage) or (is_large and _step_count(stage) > 1)


def fused_for_persist(
    things: list[Any], keywords: dict[str, Any]
) -> tuple[list[Any], Planned, dict[str, Any]]:
    """Returns collections with equal values and chunks, their plan, and options for `persist`.

    The chunks come from ordinary tasks, so that Dask can compute them again if a worker dies.
    """
    how = planned(things, worthwhile_stage)
    known = _small_results(how, keywords)
    how = planned(things, partial(_persisted_stage, known, how))
    graph = Graph(how.plan, may_make_chunks=not (how.rest or asks_for_scheduler(keywords)))
    arrays = {
        key: in_chunks(graph.array_for(result, array), array.chunks)
        for key, (result, array) in how.wanted.items()
    }
    fused = [with_values(thing, arrays) for thing in things]
    # Left alone, the scheduler draws many tasks to the worker that holds a small input of theirs.
    return fused, how, preferring(graph.homes()) if _is_ours_to_place(fused, keywords) else {}


def _is_ours_to_place(collections: list[Any], keywords: dict[str, Any]) -> bool:
    """Whether a cluster will run the tasks, and the script has said nothing of where or how."""
    if asks_for_scheduler(keywords) or dask.get_annotations():
        return False
    return isinstance(scheduling_client(), Client) and all(
        is_layered_array(array) and not is_annotated(array.dask) for array in arrays_in(collections)
    )


def _small_results(how: Planned, keywords: dict[str, Any]) -> dict[str, np.ndarray]:
    """Computes the small results that the expressions read, unless that would read a file."""
    stages = [result.stage for result, _ in how.wanted.values()]
    small = {
        operand.result: to_host(as_dask_array(operand.array))
        for stage in stages
        if isinstance(stage, KernelStage) and _step_count(stage) and not stage.depth.absent
        if is_for_cluster() or _gains_from_a_kernel(stage)  # Or a second graph won't pay.
        for operand in stage.inputs
        if operand.result and not operand.lookup and operand.array.nbytes <= _MOST_EMBEDDED_BYTES
    }
    # A script may persist before it starts any worker, and must not wait for one.
    if not small or asks_for_scheduler(keywords) or not known_threads():
        return {}
    return dict(zip(small, map(np.asarray, compute_each([*small.values()], {})), strict=True))


def _persisted_stage(known: Mapping[str, np.ndarray], how: Planned, array: Any) -> Produced | None:
    if id(array) not in how.wanted:
        return None
    result = how.wanted[id(array)][0]
    if isinstance(result.stage, KernelStage) and result.stage.request.maps and known:
        result = mapped(chunked := Chunked.of(array), is_reproducible(chunked), known) or result
    if not (isinstance(stage := result.stage, KernelStage) and _step_count(stage)):
        return result
    if not (holds_results(array) or _gains_from_a_kernel(stage)):
        return None
    # Chunks stay in the kind of memory that their inputs are in, whatever the array declares.
    on_gpu, called = _is_on_gpu(stage), stage.called
    declared = any(operand.array.on_gpu for operand in stage.inputs)
    called = called._replace(
        presentation=called.presentation._replace(on_gpu=on_gpu),
        device=called.device._replace(asked="auto" if on_gpu else "cpu", results_on_gpu=declared),
        is_persisted=True,
    )
    return result._replace(stage=replace(stage, called=called), on_gpu=declared)
