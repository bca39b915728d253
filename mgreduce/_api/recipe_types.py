"""What a statistic's recipe is given, and what it gives back."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mgreduce._accumulators import binned
from mgreduce._accumulators.sum import CompensatedSum, Count, WideSum
from mgreduce._api.formulas import Between
from mgreduce._api.scalar_keywords import Options
from mgreduce._core.dtypes import is_narrow, widest
from mgreduce._core.expression import BOOL, Nodes
from mgreduce._core.request import Term
from mgreduce._core.twins import Accumulator, Formula

Filters = tuple[int, ...]  # boolean nodes, all true where an element counts


class TypedNode(NamedTuple):
    number: int  # of its node
    dtype: np.dtype


class Value(NamedTuple):
    formula: Formula
    terms: tuple[Term, ...]
    dtype: np.dtype


class Check(NamedTuple):
    """A warning or an error to raise if, in any slice, a term's value lies in a range."""

    term: Term
    range: Between
    category: type[Exception]
    message: str
    undefined: bool = False  # whether a masked array's result is masked there instead


class Recipe(NamedTuple):
    values: tuple[Value, ...]
    checks: tuple[Check, ...] = ()
    maskable: bool = True
    reproducible: bool = False  # true for an exception to the statistic's `irreproducible`
    loses_imaginary: bool = False
    empty: int | None = None  # for an empty group, where the formula's value means nothing


@dataclass(frozen=True)
class Data:
    """What a recipe works on. It sees no array, axis or device."""

    nodes: Nodes
    source: TypedNode
    options: Options
    length: int | None  # of a slice, if known
    selected: Filters  # by `where`
    unmasked: Filters
    nan_form: bool
    weights: TypedNode | None
    centre: TypedNode | None  # the keyword `mean`
    partner: TypedNode | None  # the second array of a pair

    @property
    def dtype(self) -> np.dtype:
        return self.source.dtype

    @property
    def measured(self) -> tuple[TypedNode, ...]:
        return (self.source, self.partner) if self.partner else (self.source,)

    @property
    def pair(self) -> tuple[TypedNode, ...]:
        """Both arrays, in the order in which the caller gave them."""
        return self.measured[::-1] if self.options.is_reversed else self.measured

    @property
    def skips_nan(self) -> bool:
        return self.nan_form and any(array.dtype.kind in "fc" for array in self.measured)

    @property
    def filters(self) -> Filters:
        tested = [array for array in self.measured if self.nan_form and array.dtype.kind in "fc"]
        numbers = tuple(self.nodes.apply("not_nan", BOOL, array.number) for array in tested)
        return self.selected + self.unmasked + numbers

    def term(self, accumulator: Accumulator, cast: np.dtype | None = None) -> Term:
        source = self.nodes.cast(self.source.number, self.dtype if cast is None else cast)
        weight = self.weights.number if self.weights else None
        partner = self.partner.number if self.partner else None
        return self.unweighted(accumulator, source)._replace(partner=partner, weight=weight)

    def unweighted(self, accumulator: Accumulator, source: int) -> Term:
        return Term(accumulator, source, valid=self.nodes.all_of(self.filters))

    def count(self, filters: Filters | None = None) -> Term:
        valid = self.nodes.all_of(self.filters if filters is None else filters)
        return Term(Count(), self.source.number, valid=valid)

    def total(self, result: np.dtype) -> Term:
        """The count or the total weight, which a mean divides by."""
        if not self.weights:
            return self.count()
        summed = self.float_sum(widest(self.weights.dtype), result)
        return self.unweighted(summed, self.weights.number)

    def float_sum(self, wide: np.dtype, result: np.dtype) -> Accumulator:
        """The sum of float64 or complex128 values that is accurate enough for `result`."""
        if self.options.reproducible:
            return binned.ComplexBinnedSum(binned.DOUBLE) if wide.kind == "c" else binned.DOUBLE
        return WideSum(wide) if is_narrow(result) else CompensatedSum(wide)

    def result_dtype(self, natural: np.dtype) -> np.dtype:
        if self.options.dtype is not None:
            return self.options.dtype
        return natural if self.options.out is None else np.result_type(natural, self.options.out)
