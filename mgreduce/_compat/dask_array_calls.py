"""Lets functions that know only Dask's arrays take the *foreign* ones of the package dask-array."""

import sys
from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import dask.array as da

from mgreduce._compat.dask_array_nodes import PACKAGE, as_dask, as_foreign, foreign_type, holds_ours
from mgreduce._compat.labelled_arrays import chunked_variables

_Function = TypeVar("_Function", bound=Callable[..., Any])
_CONTAINERS = (list, tuple, deque, dict)
# Types that can hold no foreign array. Remembering them keeps small calls on NumPy arrays quick.
_plain_types: set[type] = set()


def taking_dask_array(function: _Function) -> _Function:
    """Decorates a function, so that it takes foreign arrays, and then returns foreign ones."""

    @wraps(function)
    def translating(*arguments: Any, **keywords: Any) -> Any:
        if PACKAGE in sys.modules and foreign_arrays_in((*arguments, *keywords.values())):
            return _call_translated(function, arguments, keywords)
        return function(*arguments, **keywords)

    return cast(_Function, translating)


def _call_translated(function: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
    given: dict[int, tuple[Any, str, da.Array]] = {}

    def entering(foreign: Any) -> da.Array:
        array = as_dask(foreign)
        given[id(array)] = foreign, array.name, array
        return array

    def leaving(array: da.Array) -> Any:
        """Converts a result back. An argument whose name has changed was the call's `out`."""
        foreign, name, _ = given.get(id(array), (None, None, None))
        return foreign if name == array.name else as_foreign(array, into=foreign)

    arguments, keywords = _replaced((arguments, keywords), foreign_type(), entering)
    return _replaced(function(*arguments, **keywords), da.Array, leaving)


def translated(thing: Any) -> Any:
    """Replaces foreign arrays by Dask's, also inside containers and xarray objects."""
    return _replaced(thing, foreign_type(), as_dask) if PACKAGE in sys.modules else thing


def on_translated(function: Callable[[list[Any]], Sequence[Any]], things: list[Any]) -> list[Any]:
    """Calls `function` on translated collections, and converts its result for each one back.

    Foreign arrays are left to dask-array, unless one of them is made from a result of ours.
    """
    opened = translated(things) if any(map(holds_ours, foreign_arrays_in(things))) else things
    return [
        result if new is old else _replaced(result, da.Array, as_foreign)
        for old, new, result in zip(things, opened, function(opened), strict=True)
    ]


def foreign_arrays_in(items: Collection[Any]) -> list[Any]:
    """dask-array's arrays among the items, and in their containers and xarray objects."""
    found: list[Any] = []
    for item in () if _plain_types.issuperset(map(type, items)) else items:
        if (kind := type(item)) in _plain_types:
            continue
        if kind in _CONTAINERS:
            found += foreign_arrays_in(item.values() if kind is dict else item)
        elif isinstance(item, foreign_type()):
            found.append(item)
        elif (variables := chunked_variables(item)) is not None:
            found += foreign_arrays_in([variable.data for variable in variables])
        else:
            _plain_types.add(kind)
    return found


def _replaced(thing: Any, kind: Any, replace: Callable[[Any], Any]) -> Any:
    """Applies `replace` to each array of that kind, wherever `foreign_arrays_in` would look."""
    if isinstance(thing, kind):
        return replace(thing)
    if type(thing) is dict:
        return {key: _replaced(item, kind, replace) for key, item in thing.items()}
    if type(thing) in _CONTAINERS:
        return type(thing)([_replaced(item, kind, replace) for item in thing])
    if any(isinstance(variable.data, kind) for variable in chunked_variables(thing) or ()):
        thing = thing.copy(deep=False)
        for variable in chunked_variables(thing) or ():
            variable.data = _replaced(variable.data, kind, replace)
    return thing
