"""Puts other functions in the place of Dask's and xarray's, and puts theirs back."""

import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

import dask.array as da

Namespace = dict[Any, Any]

_is_bypassed: ContextVar[bool] = ContextVar("mgreduce_bypasses_rebinding", default=False)
_in_place: set["Rebinding"] = set()


@contextmanager
def originals() -> Iterator[None]:
    """Makes every stand-in that this thread calls pass the call on to the original function."""
    token = _is_bypassed.set(True)
    try:
        yield
    finally:
        _is_bypassed.reset(token)


def wants_originals() -> bool:
    return _is_bypassed.get()


def is_rebound() -> bool:
    """Whether stand-ins are in place, and this thread isn't bypassing them."""
    return bool(_in_place) and not wants_originals()


class Rebinding:
    """Stand-ins for some functions and methods, which can be put in place any number of times.

    A function is replaced under all its names, so that `from dask import compute` counts too.
    """

    def __init__(self, stand_ins: Sequence[tuple[Any, str, Callable[..., Any]]]) -> None:
        """Each row has a module or a class, the name of an attribute, and a wrapper of it."""
        self._methods = [row for row in stand_ins if isinstance(row[0], type)]
        self._displaced: list[Any] = []
        functions: list[Any] = [new for owner, _, new in stand_ins if not isinstance(owner, type)]
        self._forward = {id(function.__wrapped__): function for function in functions}
        self._back = {id(function): function.__wrapped__ for function in functions}
        # NumPy's aliases, such as np.amax, reach Dask's functions through this table.
        self._holders: dict[str, Namespace] = {"": da.core._HANDLED_FUNCTIONS}
        self._searched: set[str] = set()

    def apply(self, caller: Namespace) -> None:
        self._displaced = [vars(owner).get(name) for owner, name, _ in self._methods]
        for owner, name, method in self._methods:
            setattr(owner, name, method)
        self.apply_in(caller)
        _in_place.add(self)

    def apply_in(self, caller: Namespace) -> None:
        """Replaces the functions in all modules, and in the caller's globals."""
        self._swap(self._forward, caller)

    def undo(self, callers: Sequence[Namespace]) -> None:
        _in_place.discard(self)
        for (owner, name, method), displaced in zip(self._methods, self._displaced, strict=True):
            if vars(owner).get(name) is not method:  # another library has wrapped ours since
                continue
            if displaced is None:  # it was inherited
                delattr(owner, name)
            else:
                setattr(owner, name, displaced)
        self._swap(self._back, *callers)

    def _swap(self, replacements: dict[int, Any], *callers: Namespace) -> None:
        # Searching all modules takes 20 ms, so each is searched once.
        for name in sys.modules.keys() - self._searched:
            self._searched.add(name)
            if issubclass(type(module := sys.modules.get(name)), ModuleType):
                # `vars` would load a module that is imported lazily.
                names = object.__getattribute__(module, "__dict__")
                held = set(map(id, list(names.values())))
                if not (held.isdisjoint(self._forward) and held.isdisjoint(self._back)):
                    self._holders[name] = names
        for names in *self._holders.values(), *callers:
            for key, value in list(names.items()):
                if id(value) in replacements:
                    names[key] = replacements[id(value)]


class ImportWatcher:
    """A finder for `sys.meta_path` that calls `then(name)` once one of `names` is imported.

    Importing xarray just in case would cost a script that doesn't use it half a second.
    """

    def __init__(self, names: Collection[str], then: Callable[[str], None]) -> None:
        self._names, self._then = names, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in self._names else None
        if spec is None or spec.loader is None:
            return None

        def exec_module(module: ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self._then(name)

        spec.loader.exec_module = exec_module
        return spec
