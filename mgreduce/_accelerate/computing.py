"""Sends `compute`, `persist` and conversions to NumPy through the plan, under `accelerate`."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import dask
import dask.array as da
from distributed import Client

from mgreduce._accelerate.flattening import noting_reshape
from mgreduce._accelerate.persisting import fused_for_persist, worthwhile_stage
from mgreduce._accelerate.report import note_left
from mgreduce._accelerate.takeover import dask_alternatives, declined_layers, hooked
from mgreduce._api.compute import (
    Planned,
    arrays_in,
    asks_for_scheduler,
    compute_planned,
    planned,
    to_host,
    with_collections,
    with_values,
)
from mgreduce._compat.dask_array_calls import foreign_arrays_in
from mgreduce._compat.graphs import Chunked, has_layers, is_layered_array, with_alternatives
from mgreduce._compat.layers import UnreadableLayerError, is_step, operation_of, read_layer
from mgreduce._compat.rebinding import originals
from mgreduce._compat.workers import can_ask, has_unknown_scheduler, scheduling_client
from mgreduce._core.errors import UndeclaredChunkError
from mgreduce._frontends.dask import inputs_of
from mgreduce._plan.plan import left_to_dask
from mgreduce._plan.sources import Uncomputed


def stand_ins() -> list[tuple[Any, str, Callable[..., Any]]]:
    hooks: list[tuple[Any, str, Callable[..., Any]]] = [
        (dask.base, "compute", _compute),
        (dask.base, "persist", _persist),
        (Client, "persist", _persist_on_client),
        (da.Array, "__array__", _to_numpy),
        (da, "reshape", noting_reshape),
    ]
    return [(owner, name, hooked(getattr(owner, name), hook)) for owner, name, hook in hooks]


def _compute(original: Callable[..., Any], *things: Any, **keywords: Any) -> Any:
    def through_the_plan(collections: list[Any]) -> list[Any]:
        how = planned(collections, worthwhile_stage)
        _note_steps(how)
        return compute_planned(collections, how, keywords)

    return _with_fallback_to_dask(through_the_plan, original, things, keywords)


def _persist(original: Callable[..., Any], *things: Any, **keywords: Any) -> Any:
    def through_the_plan(collections: list[Any]) -> list[Any]:
        fused, how, placing = fused_for_persist(collections, keywords)
        _note_steps(how)
        return original(*fused, **keywords | placing | {"traverse": False})

    # An unknown scheduler may keep only dask-array's chunks on its workers, and fetch all others.
    if has_unknown_scheduler() and foreign_arrays_in(things):
        return original(*things, **keywords)
    return _with_fallback_to_dask(through_the_plan, original, things, keywords)


def _persist_on_client(
    original: Callable[..., Any], client: Client, collections: Any, *options: Any, **keywords: Any
) -> Any:
    def persist(*things: Any, scheduler: Any, traverse: bool = True, **placing: Any) -> Any:
        has_options = options or asks_for_scheduler(keywords)
        return original(client, things, *options, **keywords | ({} if has_options else placing))

    is_many = type(collections) in (list, tuple)
    things = collections if is_many else [collections]
    if not all(map(dask.is_dask_collection, things)):
        return original(client, collections, *options, **keywords)
    is_default = can_ask(client) and scheduling_client() is client
    persisted = _persist(persist, *things, scheduler=None if is_default else client)
    return list(persisted) if is_many else persisted[0]


def _to_numpy(
    original: Callable[..., Any], array: da.Array, *arguments: Any, **keywords: Any
) -> Any:
    """Lets `.values` and `np.asarray` take an array with GPU chunks, which CuPy would refuse."""
    is_on_gpu = has_layers(array) and Chunked.of(array).on_gpu
    return original(to_host(array) if is_on_gpu else array, *arguments, **keywords)


@originals()
def _with_fallback_to_dask(
    run: Callable[[list[Any]], list[Any]],
    original: Callable[..., Any],
    things: tuple[Any, ...],
    keywords: dict[str, Any],
) -> Any:
    """Calls `run`, or Dask's own reductions if a chunk's dtype, shape or mask isn't as declared.

    Dask accepts such chunks, and scripts rely on that.
    """

    def attempt(collections: list[Any]) -> Any:
        try:
            return run(collections)
        except UndeclaredChunkError as error:
            note_left(original.__name__, f"the chunks aren't as declared. {error}".rstrip("."))
        arrays = filter(is_layered_array, arrays_in(collections))
        plain = {id(array): with_alternatives(array, dask_alternatives) for array in arrays}
        rebuilt = map(partial(with_values, values=plain), collections)
        return original(*rebuilt, **keywords | {"traverse": False})

    return with_collections(attempt, things, keywords.get("traverse", True))


def _note_steps(how: Planned) -> None:
    """Reports the steps between the reductions that Dask's own tasks are to compute."""
    for array in _computed_by_dask(how):
        if is_step(array) and not declined_layers.get(array.layer):
            try:
                read_layer(array, exact_only=False)
            except UnreadableLayerError as error:
                note_left(operation_of(array), str(error), is_reduction=False)


def _computed_by_dask(how: Planned) -> Iterator[Chunked]:
    for stage in how.plan.stages:
        yield from left_to_dask(stage)
    for array in map(Chunked.of, filter(is_layered_array, how.rest)):
        inputs = inputs_of([array], exact_only=False)[0] if is_step(array) else ()
        yield from (operand.array for operand in inputs if isinstance(operand.source, Uncomputed))
