"""What to reduce and how: the one description that the graph and both back ends share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np

Array = Any  # of NumPy or CuPy
Shape = tuple[int, ...]
Fields = tuple[np.ndarray, ...]  # an array of states, as one array for each field


class Slab(NamedTuple):
    """What a NumPy accumulator adds at once. Axis 0 is reduced and axis 1 is kept."""

    values: np.ndarray
    valid: np.ndarray | None = None
    indices: np.ndarray | None = None  # one for each row


class Accumulator(ABC):
    """The NumPy twin of a CUDA accumulator. A state of all zero bytes is the identity."""

    header: ClassVar[str]
    needs_index: ClassVar[bool] = False

    @property
    @abstractmethod
    def cuda_type(self) -> str: ...

    @property
    @abstractmethod
    def state(self) -> np.dtype:
        """The CUDA struct as a record type, a whole number of 8-byte words long."""

    @abstractmethod
    def reduce(self, slab: Slab) -> Fields: ...

    @abstractmethod
    def merge(self, left: Fields, right: Fields) -> Fields: ...

    @abstractmethod
    def value(self, state: Fields) -> np.ndarray: ...


class Formula(ABC):
    """The NumPy twin of a CUDA formula, which turns states into a result."""

    header: ClassVar[str]

    @property
    def cuda_type(self) -> str:
        return type(self).__name__

    @abstractmethod
    def apply(self, *states: Finished) -> np.ndarray: ...


class Finished(NamedTuple):
    """An accumulator's state once it has seen whole slices."""

    accumulator: Accumulator
    fields: Fields

    def value(self) -> np.ndarray:
        return self.accumulator.value(self.fields)


class Filter(NamedTuple):
    """Only elements count where this operand passes the test."""

    operand: int
    test: Literal["true", "false", "not_nan"]


class Term(NamedTuple):
    """One accumulator, fed with an operand's values cast to `dtype`."""

    accumulator: Accumulator
    source: int
    dtype: np.dtype
    filters: tuple[Filter, ...] = ()


class Output(NamedTuple):
    formula: Formula
    terms: tuple[int, ...]
    dtype: np.dtype


@dataclass(frozen=True)
class Request:
    label: str  # names the tasks
    ndim: int
    axes: tuple[int, ...]  # sorted
    operands: tuple[np.dtype, ...]  # as declared, in native byte order
    terms: tuple[Term, ...]
    outputs: tuple[Output, ...]
    index_strides: Shape | None = None  # on every axis, when a term needs the index

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        # Leaves the cached values behind: a hash means nothing in another process.
        return Request, tuple(getattr(self, name) for name in self.__dataclass_fields__)

    @cached_property
    def _hash(self) -> int:
        return hash(self.__reduce__()[1])

    @cached_property
    def kept_axes(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(self.ndim) if axis not in self.axes)

    @cached_property
    def state(self) -> np.dtype:
        return np.dtype([("", term.accumulator.state) for term in self.terms])

    @cached_property
    def state_words(self) -> int:
        return self.state.itemsize // 8

    def kept(self, per_axis: Any) -> tuple[Any, ...]:
        return tuple([per_axis[axis] for axis in self.kept_axes])

    def first_index(self, origin: Shape) -> int:
        if self.index_strides is None:
            return 0
        return sum(start * stride for start, stride in zip(origin, self.index_strides, strict=True))


class Piece(NamedTuple):
    """A chunk of each operand, all of one shape.

    `origin` counts from the start of the whole array on reduced axes, and from the start of the
    output being made on kept ones.
    """

    arrays: tuple[Array, ...]
    origin: Shape
