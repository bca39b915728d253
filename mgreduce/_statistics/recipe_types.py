"""What a statistic's recipe is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators.sum import CompensatedSum, Count, WideSum
from mgreduce._core.dtypes import is_narrow, widest
from mgreduce._core.request import Filter, Term
from mgreduce._core.twins import Accumulator, Formula
from mgreduce._statistics.formulas import Between
from mgreduce._statistics.scalar_keywords import Options


class Operand(NamedTuple):
    number: int
    dtype: np.dtype


class Value(NamedTuple):
    formula: Formula
    terms: tuple[Term, ...]
    dtype: np.dtype


class Check(NamedTuple):
    """Trouble, in any slice where a term's value lies in a range."""

    term: Term
    range: Between
    category: type[Exception]
    message: str
    undefined: bool = False  # whether a masked array's result is masked there instead


class Recipe(NamedTuple):
    values: tuple[Value, ...]
    checks: tuple[Check, ...] = ()
    maskable: bool = True
    reproducible: bool = False  # whether its bits are the same in any order
    loses_imaginary: bool = False


@dataclass(frozen=True)
class Data:
    """What a recipe works on. It sees no array, axis or device."""

    source: Operand
    options: Options
    length: int | None  # of a slice, if known
    selected: tuple[Filter, ...]  # by `where`
    unmasked: tuple[Filter, ...]
    nan_form: bool
    weights: Operand | None
    centre: Operand | None

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def skips_nan(self) -> bool:
        return self.nan_form and self.dtype.kind in "fc"

    @property
    def filters(self) -> tuple[Filter, ...]:
        numbers = (Filter(self.source.number, "not_nan"),) * self.skips_nan
        return self.selected + self.unmasked + numbers

    def term(self, accumulator: Accumulator, cast: np.dtype | None = None) -> Term:
        cast = self.dtype if cast is None else cast
        weight = self.weights.number if self.weights else None
        return Term(accumulator, self.source.number, cast, self.filters, None, weight)

    def count(self, filters: tuple[Filter, ...] | None = None) -> Term:
        filters = self.filters if filters is None else filters
        return Term(Count(), self.source.number, self.dtype, filters)

    def total(self, result: np.dtype) -> Term:
        """What a mean divides by."""
        if not self.weights:
            return self.count()
        number, dtype = self.weights
        return Term(float_sum(widest(dtype), result), number, dtype, self.filters)

    def result_dtype(self, natural: np.dtype) -> np.dtype:
        if self.options.dtype is not None:
            return self.options.dtype
        return natural if self.options.out is None else np.result_type(natural, self.options.out)


def float_sum(wide: np.dtype, result: np.dtype) -> Accumulator:
    return WideSum(wide) if is_narrow(result) else CompensatedSum(wide)
