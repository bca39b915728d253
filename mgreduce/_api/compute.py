"""`compute` and `to_host`: the values of lazy results, by the direct route where it is open."""

import copy
import logging
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import unpack_collections
from dask.delayed import Delayed
from toolz import concat, groupby

from mgreduce._backends import moving
from mgreduce._compat.arrays import Unevaluated, as_array, lazily_on_host
from mgreduce._compat.dask_array_calls import on_translated, taking_dask_array
from mgreduce._compat.dask_array_nodes import foreign_type
from mgreduce._compat.graphs import (
    Chunked,
    compute_in_process,
    graph_of_delayed,
    is_layered_array,
)
from mgreduce._compat.labelled_arrays import chunked_variables
from mgreduce._compat.rebinding import originals
from mgreduce._compat.workers import runs_in_this_process
from mgreduce._execute.direct.run import run_directly
from mgreduce._execute.graph import Graph
from mgreduce._execute.local import delivered, run_stage
from mgreduce._frontends.dask import result_behind
from mgreduce._plan.place import Obstacle, Placement
from mgreduce._plan.plan import Plan
from mgreduce._plan.rewrites import share_launches
from mgreduce._plan.sources import mark, result_in
from mgreduce._plan.stages import Decide, Produced, Stage
from mgreduce._plan.task_sizes import known_threads

_log = logging.getLogger("mgreduce")
# Any other keyword says something about the scheduler, and so asks for it.
_HARMLESS = {"traverse", "optimize_graph"}
_NO_PLAN = Plan((), ())


def compute(*things: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Compute several lazy things at once, as ``dask.compute`` does.

    All the reductions behind them, and the steps between and after those, form one plan.
    Reductions of the same sources along the same axes share one read, and those of one file do
    along any axes. Those of chunks that are on the workers skip the scheduler. The results may be
    inside lists, dicts or xarray objects. All else goes to ``dask.compute``.

    >>> x = da.arange(6.0, chunks=2)
    >>> mgreduce.compute(mgreduce.sum(x), mgreduce.stats(x, ["min", "max"]))
    (np.float64(15.0), {'min': np.float64(0.0), 'max': np.float64(5.0)})
    """
    return with_collections(
        partial(compute_each, kwargs=kwargs), things, kwargs.get("traverse", True)
    )


def with_collections(
    function: Callable[[list[Any]], Sequence[Any]], things: tuple[Any, ...], traverse: bool
) -> tuple[Any, ...]:
    """Replaces the Dask collections in `things` by the values that `function` gives for them."""
    # Dask's own traversal takes a seventh of a call, so plain containers of arrays skip it.
    items: list[Any] = []
    _mapped(things, items.append)
    if all(isinstance(item, da.Array) for item in (items if traverse else things)):
        values = iter(function(items) if items else ())
        return _mapped(things, lambda _: next(values))
    collections, repack = unpack_collections(*things, traverse=traverse)
    return repack(on_translated(function, collections)) if collections else things


def to_host(result: Any) -> Any:
    """Turn a result into NumPy, lazily for a Dask array, so that a client needs no GPU.

    A dict, tuple or list of results is converted item by item.

    >>> mgreduce.to_host({"total": mgreduce.sum(np.ones((2, 3)), axis=0)})
    {'total': array([2., 2., 2.])}
    """
    if isinstance(result, dict):
        return {name: to_host(item) for name, item in result.items()}
    if type(result) in (tuple, list):
        return type(result)(map(to_host, result))
    if isinstance(result, np.generic):
        return result
    if isinstance(result, Unevaluated):
        raise TypeError("to_host takes results, and an expression has no values. Reduce it first.")
    if isinstance(result, foreign_type()):
        return taking_dask_array(to_host)(result)
    if not isinstance(result, da.Array):
        return moving.to_host(as_array(result))
    moved = lazily_on_host(result)
    if produced := result_in(result):
        is_fetched = produced.is_fetched or produced.on_gpu
        mark(moved, produced._replace(on_gpu=False, is_fetched=is_fetched))
    return moved


class Planned(NamedTuple):
    plan: Plan
    wanted: dict[int, tuple[Produced, da.Array]]  # the arrays that the plan gives, by `id`
    rest: list[Any]  # the collections that Dask computes


def planned(
    things: Sequence[Any], read: Callable[[Any], Produced | None] = result_behind
) -> Planned:
    """The plan for some Dask collections. `read` finds the stage that gives an array, if any."""
    wanted, rest, graphs = {}, [], []
    for array in arrays_in(things):
        if result := read(array):
            wanted[id(array)] = result, array
            continue
        rest.append(array)
        if is_layered_array(array):
            graphs.append(Chunked.of(array))
        elif isinstance(array, Delayed):
            graphs += graph_of_delayed(array)
    plan = Plan.of([result for result, _ in wanted.values()], graphs)
    return Planned(share_launches(plan), wanted, rest)


def asks_for_scheduler(kwargs: dict[str, Any]) -> bool:
    return any(value is not None for name, value in kwargs.items() if name not in _HARMLESS)


def compute_each(things: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    return compute_planned(things, planned(things), kwargs)


@originals()  # under `accelerate`, `dask.compute` would come back here
def compute_planned(things: list[Any], arranged: Planned, kwargs: dict[str, Any]) -> list[Any]:
    plan, wanted, rest = arranged
    values: dict[int, Any] = {}
    if not asks_for_scheduler(kwargs):
        plan, direct = _compute_directly(plan)
        handed_out: set[str] = set()
        for key, (result, _) in wanted.items():
            if result.name in direct:
                # Results may be changed in place, so no two share memory.
                value = delivered(result, direct)
                values[key] = copy.copy(value) if result.name in handed_out else value
                handed_out.add(result.name)
    left = {key: pair for key, pair in wanted.items() if key not in values}
    by_dask = partial(dask.compute, **kwargs | {"traverse": False})
    if left:
        is_alone = not rest and kwargs.get("optimize_graph", True)
        graph = Graph(plan, may_make_chunks=is_alone and not asks_for_scheduler(kwargs))
        if is_alone:
            is_plain = kwargs.keys() <= _HARMLESS and runs_in_this_process()
            run = partial(compute_in_process, known_threads()) if is_plain else by_dask
            values.update(zip(left, graph.compute([*left.values()], run), strict=True))
        else:
            values |= {key: graph.array_for(*pair) for key, pair in left.items()}
    done = [with_values(thing, values) for thing in things]
    # dask.compute returns its results out of order if it is given two kinds in turn.
    lazy = [number for number, thing in enumerate(done) if dask.is_dask_collection(thing)]
    by_kind = groupby(lambda number: getattr(done[number], "__dask_optimize__", None), lazy)
    if numbers := [*concat(by_kind.values())]:
        for number, value in zip(numbers, by_dask(*[done[n] for n in numbers]), strict=True):
            done[number] = value
    return done


def _compute_directly(plan: Plan) -> tuple[Plan, dict[str, Any]]:
    """The part of the plan that is left to the graph, and the values of the other results."""
    placements, left, values = [], list[Stage](), dict[str, Any]()
    for stages in plan.chains():
        if all(isinstance(stage, Decide) and all(stage.sources) for stage in stages):
            for stage in stages:  # These read no array: they check a caller's edges, for one.
                values.update(zip(stage.results, run_stage(stage, values), strict=True))
            continue
        if placement := _unless_obstructed(Placement, plan, stages):
            placements.append(placement)
        else:
            left += stages
    direct = _unless_obstructed(run_directly, plan, placements) if placements else None
    if direct is None:
        return plan, values
    return plan.only(left) if left else _NO_PLAN, values | direct


def _unless_obstructed(function: Callable[..., Any], *arguments: Any) -> Any:
    """`function(*arguments)`, or None if it finds that the graph has to run."""
    try:
        return function(*arguments)
    except Obstacle as obstacle:
        _log.debug("The graph runs, since %s", str(obstacle))
        # Otherwise a cycle through the traceback's frames could keep chunks alive.
        traceback.clear_frames(obstacle.__traceback__)
        obstacle.__traceback__ = None
        return None


def _mapped(thing: Any, function: Callable[[Any], Any]) -> Any:
    if type(thing) in (list, tuple):
        return type(thing)([_mapped(item, function) for item in thing])
    if type(thing) is dict and all(type(key) is str for key in thing):
        return {key: _mapped(item, function) for key, item in thing.items()}
    return function(thing)


def arrays_in(things: Sequence[Any]) -> list[Any]:
    """Lists `things`, with each xarray object replaced by its Dask arrays."""
    arrays = []
    for thing in things:
        variables = chunked_variables(thing)
        arrays += [thing] if variables is None else [variable.data for variable in variables]
    return arrays


def with_values(thing: Any, values: dict[int, Any]) -> Any:
    """Replaces an array, or an xarray object's arrays, by their `values`, which go by `id`."""
    if chunked_variables(thing) is None:
        return values.get(id(thing), thing)
    thing = thing.copy(deep=False)
    for variable in chunked_variables(thing) or ():
        if id(variable.data) in values:
            variable.data = values[id(variable.data)]
    return thing
