"""Base classes for *twins*: the NumPy versions of the C++ accumulators and formulas."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np

from mgreduce._core.dtypes import cuda_type

Fields = tuple[np.ndarray, ...]  # an array of states, as one array for each field


@dataclass(frozen=True)
class IndexGrid:
    """The indices of a slab's rows, where those form a box. Listing them all takes long."""

    first: int
    extents: tuple[int, ...]
    strides: tuple[int, ...]

    @cached_property
    def rises(self) -> bool:
        span = 0
        for extent, stride in zip(self.extents[::-1], self.strides[::-1], strict=True):
            if extent > 1 and stride < span:
                return False
            span += (extent - 1) * stride
        return True

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        indices: Any = self.first
        for extent, stride in zip(self.extents[:0:-1], self.strides[:0:-1], strict=True):
            rows, steps = np.divmod(rows, extent)
            indices = steps * stride + indices
        return rows * sum(self.strides[:1]) + indices

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        indices = np.array([self.first], np.int64)
        for extent, stride in zip(self.extents, self.strides, strict=True):
            indices = np.add.outer(indices, np.arange(extent) * stride).ravel()
        return indices


class Slab(NamedTuple):
    """What a NumPy accumulator adds at once. Axis 0 is reduced and axis 1 is kept."""

    values: np.ndarray
    valid: np.ndarray | None = None
    # An argmax's index for each row, or for each value if they rise down every column.
    indices: np.ndarray | IndexGrid | None = None
    weights: np.ndarray | None = None  # float64 or complex128
    memo: dict[str, Any] | None = None  # lets the accumulators of one slab share their work
    partners: np.ndarray | None = None  # the second values of pairs


class Accumulator(ABC):
    """The NumPy twin of a CUDA accumulator. A state of all zero bytes is the identity."""

    header: ClassVar[str]
    needs_index: ClassVar[bool] = False
    leaves_memo: ClassVar[bool] = False  # whether it stores work in a slab's `memo`, for others
    is_idempotent: ClassVar[bool] = False  # whether adding an element twice changes nothing
    selects: ClassVar[bool] = False  # whether it needs whole slices, and so has no partials
    precise: bool = False  # whether it holds moments that are compensated, for a float64 result

    @property
    def cuda_type(self) -> str:
        """The C++ struct: it has this class's name, and takes its fields as template arguments."""
        arguments = ", ".join(map(_template_argument, vars(self).values()))
        return f"{type(self).__name__}<{arguments}>" if arguments else type(self).__name__

    @property
    @abstractmethod
    def state(self) -> np.dtype:
        """The CUDA struct as a flat record type, a whole number of 8-byte words long."""

    @abstractmethod
    def reduce(self, slab: Slab) -> Fields: ...

    def tally(self, slab: Slab, keys: np.ndarray, count: int) -> Fields | None:
        """The state for each key below `count`, if NumPy can make it without sorting the keys."""
        return None

    def running(self, states: Fields) -> Fields | None:
        """Each row of states merged with those before it, if NumPy has a quick way to do that."""
        return None

    @abstractmethod
    def merge(self, left: Fields, right: Fields) -> Fields: ...

    @abstractmethod
    def value(self, state: Fields) -> np.ndarray: ...


def _template_argument(field: Any) -> str:
    if isinstance(field, Accumulator):
        return field.cuda_type
    return cuda_type(field) if isinstance(field, np.dtype) else str(int(field))


def has_no_state(*_: Any) -> NoReturn:
    raise NotImplementedError("maps and quantiles have no states to merge")


@dataclass(frozen=True)
class Element(Accumulator):
    """Marks the term of a map, whose node is written out and never accumulated."""

    dtype: np.dtype
    header = "map.cuh"

    @property
    def state(self) -> np.dtype:
        """The record of one output. A map has no partials, so it needn't fill whole words."""
        return np.dtype([("value", self.dtype)])

    reduce = merge = value = has_no_state  # type: ignore[assignment]


class Formula(ABC):
    """The NumPy twin of a CUDA formula, which turns states into a result."""

    header: ClassVar[str] = "formulas.cuh"
    leading: tuple[int, ...] = ()  # its output's first axes, if it gives an array for each slice

    @property
    def cuda_type(self) -> str:
        return type(self).__name__

    @property
    def parameters(self) -> bytes:
        """The CUDA struct's bytes, in whole words. One with no members takes a word too."""
        return bytes(8)

    @abstractmethod
    def apply(self, *states: Finished) -> np.ndarray: ...


@dataclass(frozen=True)
class ValueOf(Formula):
    def apply(self, *states: Finished) -> np.ndarray:
        return states[0].value()


class Finished(NamedTuple):
    """An accumulator's state once it has seen whole slices."""

    accumulator: Accumulator
    fields: Fields

    def value(self) -> np.ndarray:
        return self.accumulator.value(self.fields)
