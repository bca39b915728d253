"""A small cache that threads can share."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Generic, TypeVar

_MOST_KEPT = 256
_Value = TypeVar("_Value")


class Recent(Generic[_Value]):
    """Keeps the most recently used values."""

    def __init__(self) -> None:
        self._most = _MOST_KEPT
        self._values: OrderedDict[Hashable, _Value] = OrderedDict()

    def find(self, key: Hashable) -> _Value | None:
        if (value := self._values.get(key)) is not None:
            with suppress(KeyError):  # another thread has dropped it
                self._values.move_to_end(key)
        return value

    def add(self, key: Hashable, value: _Value) -> _Value:
        self._values[key] = value
        if len(self._values) > self._most:
            self._values.popitem(last=False)
        return value

    def found_or_made(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        return self.add(key, make()) if (value := self.find(key)) is None else value

    def make_room(self, count: int) -> None:
        self._most = max(self._most, count)

    def drop(self, key: Hashable) -> None:
        self._values.pop(key, None)
