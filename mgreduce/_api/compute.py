"""Computes results by the direct route where it is open, and by their graphs elsewhere."""

import logging
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import dask
from dask.base import unpack_collections
from toolz import concat, groupby

from mgreduce._execute.direct.run import Gathering, run_directly
from mgreduce._frontends.passes import after
from mgreduce._plan.batching import with_fewer_tasks
from mgreduce._plan.one_read import sharing_reads
from mgreduce._plan.place import Obstacle, client_of
from mgreduce._plan.rewrites import sharing_launches
from mgreduce._plan.shortcuts import Passes, Shortcut, direct_shortcut_to, is_marked, pending_of

_log = logging.getLogger("mgreduce")
# Any other keyword says something about the scheduler, and so asks for it.
_HARMLESS = {"traverse", "optimize_graph"}


def compute(*things: Any, **kwargs: Any) -> tuple[Any, ...]:
    """Compute several lazy things at once, as ``dask.compute`` does.

    Reductions of the same sources along the same axes share one read, and those of one file do
    along any axes. Those of chunks that are on the workers skip the scheduler, and share one round
    trip. They may be inside lists, dicts or xarray objects. All else goes to ``dask.compute``.

    >>> x = da.arange(6.0, chunks=2)
    >>> mgreduce.compute(mgreduce.sum(x), mgreduce.stats(x, ["min", "max"]))
    (np.float64(15.0), {'min': np.float64(0.0), 'max': np.float64(5.0)})
    """
    traverse = kwargs.get("traverse", True)
    # Dask's own traversal takes a seventh of a call, so plain containers of results skip it.
    items: list[Any] = []
    _mapped(things, items.append)
    if traverse and all(map(is_marked, items)):
        values = iter(compute_each(items, kwargs))
        return _mapped(things, lambda _: next(values))
    collections, repack = unpack_collections(*things, traverse=traverse)
    return repack(compute_each(collections, kwargs)) if collections else things


def _mapped(thing: Any, function: Callable[[Any], Any]) -> Any:
    if type(thing) in (list, tuple):
        return type(thing)([_mapped(item, function) for item in thing])
    if type(thing) is dict and all(type(key) is str for key in thing):
        return {key: _mapped(item, function) for key, item in thing.items()}
    return function(thing)


def compute_each(things: list[Any], kwargs: dict[str, Any]) -> list[Any]:
    asks_for_scheduler = any(v is not None for k, v in kwargs.items() if k not in _HARMLESS)
    if later := _after_earlier_passes(_arrays_in(things), kwargs):
        things = [_with_values(each, later) for each in things]
    for sharing in sharing_launches, sharing_reads:
        if shared := sharing(_arrays_in(things)):
            things = [_with_values(each, shared) for each in things]
    values = {} if asks_for_scheduler else _compute_directly(_arrays_in(things))
    done = [_with_values(each, values) for each in things] if values else list(things)
    # dask.compute returns its results out of order if it is given two kinds in turn.
    lazy = [number for number, each in enumerate(done) if dask.is_dask_collection(each)]
    by_kind = groupby(lambda number: getattr(done[number], "__dask_optimize__", None), lazy)
    if left := [*concat(by_kind.values())]:
        wanted = [done[number] for number in left]
        by_graph = partial(dask.compute, **kwargs | {"traverse": False})
        if kwargs.get("optimize_graph", True):
            computed = with_fewer_tasks(wanted, by_graph, may_batch=not asks_for_scheduler)
        else:
            computed = by_graph(*wanted)
        for number, value in zip(left, computed, strict=True):
            done[number] = value
    return done


def _after_earlier_passes(arrays: list[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, what is left to compute of those that wait for an earlier pass."""
    waiting = {array.name: own for array in arrays if (own := pending_of(array))}
    steps: dict[int, Any] = {id(own.passes): own.passes for own in waiting.values()}
    while due := {job: own for job, own in steps.items() if isinstance(own, Passes)}:
        values = iter(compute_each([*concat(own.survey for own in due.values())], kwargs))
        steps |= {job: after(own, islice(values, len(own.survey))) for job, own in due.items()}
    left = {name: own.result(steps[id(own.passes)]) for name, own in waiting.items()}
    # What a conclusion gives may itself be marked, as a histogram's edges are.
    further = _after_earlier_passes([*left.values()], kwargs) if left else {}
    return {name: _with_values(own, further) for name, own in left.items()}


def _compute_directly(arrays: list[Any]) -> dict[str, Any]:
    """By name, the values of those that could be."""
    wanted: dict[int, dict[str, Shortcut]] = defaultdict(dict)
    for array in arrays:
        if shortcut := direct_shortcut_to(array):
            wanted[id(shortcut.reduction)][array.name] = shortcut
    by_client = defaultdict(list)
    values: dict[str, Any] = {}
    for shortcuts in wanted.values():
        with _or_the_graph():
            own = Gathering(next(iter(shortcuts.values())).reduction, shortcuts)
            by_client[client_of(own.reduction)].append(own)
    for client, gatherings in by_client.items():
        with _or_the_graph():
            values.update(run_directly(client, gatherings))
    return values


@contextmanager
def _or_the_graph() -> Iterator[None]:
    try:
        yield
    except Obstacle as obstacle:
        _log.debug("The graph runs, since %s", str(obstacle))
        traceback.clear_frames(obstacle.__traceback__)  # or a cycle could keep chunks alive
        # From Python 3.12 on, this frame keeps contextlib's, which holds the obstacle in turn.
        obstacle.__traceback__ = None


def _variables(thing: Any) -> list[Any] | None:
    """Those of an xarray object that hold Dask arrays."""
    xarray = sys.modules.get("xarray")
    if xarray is None or not isinstance(thing, xarray.Variable | xarray.DataArray | xarray.Dataset):
        return None
    if isinstance(thing, xarray.DataArray):
        variables = [thing.variable, *thing.coords.variables.values()]
    else:
        variables = list(thing.variables.values()) if isinstance(thing, xarray.Dataset) else [thing]
    return [variable for variable in variables if variable.chunks is not None]


def _arrays_in(things: list[Any]) -> list[Any]:
    arrays = []
    for thing in things:
        variables = _variables(thing)
        arrays += [thing] if variables is None else [variable.data for variable in variables]
    return arrays


def _with_values(thing: Any, values: dict[str, Any]) -> Any:
    if _variables(thing) is None:
        return values.get(thing.name, thing) if is_marked(thing) else thing
    thing = thing.copy(deep=False)
    for variable in _variables(thing) or ():
        if is_marked(variable.data) and variable.data.name in values:
            variable.data = values[variable.data.name]
    return thing
