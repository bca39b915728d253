"""How each kind of statistic is made from accumulators and a formula."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, ulp

import numpy as np

from mgreduce._accumulators import binned
from mgreduce._accumulators.binned_products import MOST_PRODUCTS, BinnedProducts
from mgreduce._accumulators.comoments import CoMoments
from mgreduce._accumulators.extremum import ArgExtremum, Extremum, Reach
from mgreduce._accumulators.higher_moments import HigherMoments
from mgreduce._accumulators.moments import Moments
from mgreduce._accumulators.order import Ordered, Quantile
from mgreduce._accumulators.product import IntegerProduct, ScaledProduct
from mgreduce._accumulators.sum import (
    CompensatedSum,
    Count,
    IntegerSum,
    LongSum,
    SumOfSquares,
    WideSum,
)
from mgreduce._api import formulas
from mgreduce._api.formulas import SCALE, Between, Filled, Ratio, Root, Seeded
from mgreduce._api.power_sums import power_sums
from mgreduce._api.recipe_types import Check, Data, Recipe, TypedNode, Value
from mgreduce._api.scalar_keywords import Options
from mgreduce._core.dtypes import is_narrow, widest
from mgreduce._core.expression import Nodes
from mgreduce._core.keys import key_dtype
from mgreduce._core.request import Term
from mgreduce._core.twins import Accumulator, Formula, ValueOf

BOOL, INDEX, DOUBLE = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
_ZERO = Between(0, 0)


def total(data: Data, multiplies: bool) -> Recipe:
    options = data.options
    source = np.result_type(data.dtype, data.weights.dtype) if data.weights else data.dtype
    result = data.result_dtype(np.zeros(0, source).sum().dtype if options.out is None else source)
    may_fall_short = options.min_count > (0 if data.filters else data.length or 0)
    if may_fall_short and result.kind in "biu":
        if options.dtype is not None or options.out is not None:
            raise ValueError(f"min_count gives NaN, which the dtype {result} can't hold")
        result = DOUBLE

    has_spare_bits = is_narrow(source) and is_narrow(result) and not options.reproducible
    summand, source = _times_weights(data, result)
    accumulator: Accumulator
    if exact := result.kind in "biu":
        accumulator = IntegerProduct() if multiplies else IntegerSum()
        cast = source if source.kind in "biu" and result.kind != "b" else result
    else:
        cast = _float_cast(source, result)
        added = WideSum(widest(cast)) if has_spare_bits else _sum(cast, result, options)
        accumulator = ScaledProduct(widest(cast)) if multiplies else added
    formula: Formula = ValueOf()
    terms: tuple[Term, ...] = (data.unweighted(accumulator, data.nodes.cast(summand, cast)),)
    if options.initial:
        seed = np.array(options.initial.value, result)
        formula = Seeded.by(accumulator, seed if exact else seed.astype(widest(cast)))
    if may_fall_short:
        formula = Filled.below(options.min_count, np.array(np.nan, widest(result)), formula)
        terms = (data.count(), *terms)
    return Recipe(
        (Value(formula, terms, result),),
        () if exact else _size_check(data),
        maskable=not options.initial,
        reproducible=exact,
        loses_imaginary=source.kind == "c" and result.kind not in "cb",
    )


def _times_weights(data: Data, result: np.dtype) -> TypedNode:
    """Each value times its weight, if any. Products take 64 bits, so that 200 * 2 is not 144."""
    if not data.weights:
        return data.source
    if {data.dtype.kind, data.weights.dtype.kind, result.kind} <= set("biu"):
        wide = np.dtype(np.uint64)  # which wraps as int64 does
    else:
        wide = widest(np.result_type(data.dtype, data.weights.dtype))
    factors = [data.nodes.cast(factor.number, wide) for factor in (data.source, data.weights)]
    if data.options.reproducible and data.dtype.kind == data.weights.dtype.kind == "c":
        return TypedNode(_complex_product(data.nodes, *factors), wide)
    return TypedNode(data.nodes.apply("multiply", wide, *factors), wide)


def _complex_product(nodes: Nodes, first: int, second: int) -> int:
    """Multiplies in real steps, since NumPy's own product fuses a multiplication on some CPUs."""
    (a, b), (c, d) = _parts(nodes, first), _parts(nodes, second)
    ac, ad, bc, bd = (nodes.apply("multiply", DOUBLE, x, y) for x in (a, b) for y in (c, d))
    real, imag = nodes.apply("subtract", DOUBLE, ac, bd), nodes.apply("add", DOUBLE, ad, bc)
    return nodes.apply("from_parts", nodes.dtype(first), real, imag)


def _parts(nodes: Nodes, number: int) -> list[int]:
    """A complex node's real and imaginary part, or a real node alone."""
    if (dtype := nodes.dtype(number)).kind != "c":
        return [number]
    return [nodes.apply(part, np.finfo(dtype).dtype, number) for part in ("real", "imag")]


def _squared_magnitude(nodes: Nodes, parts: Sequence[int]) -> int:
    """The sum of the squares of a number's one or two float64 parts."""
    squares = [nodes.apply("square", DOUBLE, part) for part in parts]
    return nodes.apply("add", DOUBLE, *squares) if len(squares) == 2 else squares[0]


def dot_product(data: Data) -> Recipe:
    first, second = data.pair
    if first.dtype.kind == "c":
        first = first._replace(number=data.nodes.apply("conjugate", first.dtype, first.number))
    return total(replace(data, source=first, weights=second, partner=None), multiplies=False)


def norm(data: Data) -> Recipe:
    """A norm. For an order but 0, 1, 2 or ±inf, `data.centre` is the slice's extreme magnitude."""
    nodes, order = data.nodes, data.options.ord
    result = data.result_dtype(np.finfo(_mean_dtype(data)).dtype)
    if result.kind != "f":
        raise TypeError(f"A norm is a float, and its dtype can't be {result}")
    wide = nodes.cast(data.source.number, widest(data.dtype))
    magnitude = nodes.apply("absolute", DOUBLE, wide)
    extreme = data.unweighted(Extremum(DOUBLE, largest=order > 0), magnitude)
    summed = data.float_sum(DOUBLE, result)
    formula: Formula = ValueOf()
    if order == 0:
        terms = [data.count((*data.filters, nodes.is_true(data.source.number)))]
    elif order == 1:
        terms = [data.unweighted(summed, magnitude)]
    elif order == 2:
        terms = [data.unweighted(summed, squares) for squares in _scaled_squares(data, wide)]
        formula = Root(ValueOf()) if len(terms) == 1 else formulas.ScaledRoot()
    elif data.centre:
        ratio = nodes.apply("divide", DOUBLE, magnitude, data.centre.number)
        power = nodes.apply("power", DOUBLE, ratio, nodes.number(np.array(order)))
        terms = [data.unweighted(CompensatedSum(DOUBLE), power), extreme]
        formula = formulas.PowerNorm(order)
    else:
        terms = [extreme]
        formula = Seeded.by(extreme.accumulator, np.array(0.0 if order > 0 else inf))
    # The CPU and a GPU round powers, and the magnitudes of complex numbers, differently.
    rounds_alike = order in (0, 2) or not (data.centre or data.dtype.kind == "c")
    value = Value(formula, tuple(terms), result)
    return Recipe((value,), _size_check(data), reproducible=rounds_alike)


def _scaled_squares(data: Data, wide: int) -> list[int]:
    """The squared magnitudes. Those of float64 may leave its range, so they come scaled as well."""
    nodes, parts = data.nodes, _parts(data.nodes, wide)

    def step(operation: str, *inputs: int) -> int:
        return nodes.apply(operation, DOUBLE, *inputs)

    def number(value: float) -> int:
        return nodes.number(np.array(value))

    def shrunk(part: int) -> int:
        """Ordinary values count as 0, since arithmetic that underflows is slow on some CPUs."""
        is_huge = nodes.apply("greater", BOOL, step("absolute", part), number(formulas.HUGE))
        return step("multiply", step("where", is_huge, part, number(0.0)), number(1 / SCALE))

    forms = [parts]
    if data.dtype == widest(data.dtype):
        forms += [*map(shrunk, parts)], [step("multiply", part, number(SCALE)) for part in parts]
    return [_squared_magnitude(nodes, form) for form in forms]


def mean(data: Data, strict: bool = False) -> Recipe:
    """A mean. With `strict`, weights that sum to zero are an error, as in np.average."""
    source, options = data.dtype, data.options
    result = data.result_dtype(_mean_dtype(data))
    formula: Formula = Ratio()
    checks: tuple[Check, ...] = ()
    if data.weights:
        cast = _float_cast(source, result)
        summed = data.term(
            data.float_sum(widest(np.result_type(cast, data.weights.dtype)), result), cast
        )
        if options.reproducible:
            summed, checks = _with_weighted_source(data, summed), _size_check(data)
    elif source.kind in "biu" or result.kind in "biu":
        summed = data.term(LongSum(), source if source.kind in "biu" else result)
    else:
        cast = _float_cast(source, result)
        summed = data.term(_sum(cast, result, options), cast)
        if options.reproducible:
            formula, checks = formulas.BinnedMean(), _size_check(data)

    divisor = data.total(result)
    empty = Check(divisor, _ZERO, RuntimeWarning, "Mean of empty slice", undefined=True)
    if strict and data.weights:
        message = "Weights sum to zero, can't be normalized"
        empty = empty._replace(category=ZeroDivisionError, message=message)
    values = Value(formula, (summed, divisor), result), Value(ValueOf(), (divisor,), result)
    return Recipe(
        values[: 1 + options.returned],
        (empty, *checks),
        loses_imaginary=source.kind == "c" and result.kind not in "cb",
    )


def _with_weighted_source(data: Data, term: Term) -> Term:
    """Moves any weight into the term's source, since a binned sum takes none."""
    source = TypedNode(term.source, data.nodes.dtype(term.source))
    product = _times_weights(replace(data, source=source), DOUBLE)
    return term._replace(source=product.number, weight=None)


def _sum_of_squares(data: Data, source: int, result: np.dtype) -> Term:
    """The weighted sum of a node's squared magnitudes."""
    nodes, summed = data.nodes, data.float_sum(DOUBLE, result)
    if not data.options.reproducible:
        return data.term(SumOfSquares(summed))._replace(source=source)
    parts = _parts(nodes, nodes.cast(source, widest(nodes.dtype(source))))
    return _with_weighted_source(data, data.unweighted(summed, _squared_magnitude(nodes, parts)))


def root_mean_square(data: Data) -> Recipe:
    result = data.result_dtype(np.finfo(_mean_dtype(data)).dtype)
    squares, divisor = _sum_of_squares(data, data.source.number, result), data.total(result)
    empty = Check(divisor, _ZERO, RuntimeWarning, "Mean of empty slice", undefined=True)
    value = Value(Root(Ratio()), (squares, divisor), result)
    return Recipe((value,), (*_weight_check(data), empty, *_size_check(data)))


def variance(data: Data, root: bool) -> Recipe:
    result = data.result_dtype(np.finfo(_mean_dtype(data)).dtype)
    divisor, ddof = data.total(result), data.options.ddof
    terms: tuple[Term, ...]
    formula = formulas.Variance(ddof, data.skips_nan)
    if data.centre:
        cast = widest(np.result_type(data.dtype, data.centre.dtype))
        wide = [data.nodes.cast(array.number, cast) for array in (data.source, data.centre)]
        terms = _sum_of_squares(data, data.nodes.apply("subtract", cast, *wide), result), divisor
    elif data.options.reproducible:
        parts = [TypedNode(n, data.nodes.dtype(n)) for n in _parts(data.nodes, data.source.number)]
        terms = power_sums(data, result, [factors for x in parts for factors in ([x], [x], [x, x])])
        formula, divisor = formulas.BinnedVariance(ddof, data.skips_nan), terms[0]
    else:
        terms = (data.term(Moments(widest(data.dtype), not is_narrow(result))),)
    value = Value(Root(formula) if root else formula, terms, result)
    checks = *_weight_check(data), _freedom_check(divisor, ddof), *_size_check(data, terms)
    return Recipe((value,), checks)


def covariance(data: Data) -> Recipe:
    return _from_moments(data, CoMoments, formulas.Variance(data.options.ddof, data.skips_nan))


def correlation(data: Data) -> Recipe:
    return _from_moments(data, CoMoments, formulas.Correlation())


def regression(data: Data) -> Recipe:
    x, y = data.pair
    data = replace(data, source=x, partner=y, options=data.options._replace(is_reversed=False))
    return _from_moments(data, CoMoments, *map(formulas.Line, range(len(formulas.LINE_PARTS))))


def skewness(data: Data) -> Recipe:
    return _from_moments(data, HigherMoments, formulas.Skewness(data.options.bias))


def kurtosis(data: Data) -> Recipe:
    formula = formulas.Kurtosis(data.options.bias, data.options.fisher)
    return _from_moments(data, HigherMoments, formula)


def _from_moments(data: Data, moments: type[CoMoments | HigherMoments], *wanted: Formula) -> Recipe:
    if any(array.dtype.kind == "c" for array in data.measured):
        names = "linregress, cov and corr" if data.partner else "skew and kurtosis"
        raise TypeError(f"{names} take real numbers, not complex ones. Pass .real, .imag or abs().")
    result = data.result_dtype(np.finfo(_mean_dtype(data)).dtype)
    terms: tuple[Term, ...] = (data.term(moments(precise=not is_narrow(result))),)
    divisor = data.total(result)
    if data.options.reproducible and data.partner:
        terms, wanted = _binned_pair(data, result, wanted)
        divisor = terms[0]
    values = tuple([Value(formula, terms, result) for formula in wanted])
    freedom = _freedom_check(divisor, data.options.ddof)
    return Recipe(values, (*_weight_check(data), freedom, *_size_check(data, terms)))


def _binned_pair(
    data: Data, result: np.dtype, wanted: tuple[Formula, ...]
) -> tuple[tuple[Term, ...], tuple[Formula, ...]]:
    """The reproducible terms and formulas that stand in for `CoMoments` and those `wanted`."""
    x, y = data.pair  # The caller's order, since `source` depends on where the arrays are.
    if isinstance(first := wanted[0], formulas.Variance):  # A covariance needs no squares.
        formula = formulas.BinnedVariance(first.ddof, first.nan_without_freedom)
        return power_sums(data, result, [[x], [y], [x, y]]), (formula,)
    terms = power_sums(data, result, [[x], [y], [x, x], [y, y], [x, y]])
    return terms, tuple(map(formulas.BinnedCoMoments, wanted))


def extremum(data: Data, largest: bool) -> Recipe:
    accumulator, initial = Extremum(data.dtype, largest), data.options.initial
    terms = (data.term(accumulator),)
    if initial and not (data.skips_nan and initial.value != initial.value):
        seeded = Seeded.by(accumulator, np.array(initial.value, data.dtype))
        return Recipe((Value(seeded, terms, data.dtype),), maskable=False)
    checks = [] if initial else [_empty_check(data, largest)]
    if data.skips_nan:
        checks.append(Check(data.count(), _ZERO, RuntimeWarning, "All-NaN slice encountered", True))
    return Recipe((Value(ValueOf(), terms, data.dtype),), tuple(checks))


def peak_to_peak(data: Data) -> Recipe:
    if data.dtype.kind == "b":
        raise TypeError("ptp subtracts, which booleans don't support. Convert them to integers.")
    result = data.result_dtype(data.dtype)
    terms = tuple(data.term(Extremum(result, largest), result) for largest in (True, False))
    value = Value(formulas.Difference(), terms, result)
    checks, empty = (_empty_check(data, largest=True),), 0 if result.kind in "iu" else None
    return Recipe((value,), checks, empty=empty)


def position(data: Data, largest: bool) -> Recipe:
    index, fill = data.term(ArgExtremum(data.dtype, largest)), data.options.fill_value
    checks = []
    if fill is None:
        message = f"attempt to get arg{'max' if largest else 'min'} of an empty sequence"
        checks.append(Check(data.count(data.selected), _ZERO, ValueError, message))
        if data.skips_nan and data.options.empty is None:
            message = "All-NaN slice encountered. Pass fill_value to get an index for it."
            checks.append(Check(index, Between(-1, -1), ValueError, message))
    value = Value(ValueOf(), (index,), INDEX)
    # np.ma.argmax gives 0 where all is masked. An empty group's index is -1 by itself.
    if fill is not None or (data.unmasked and data.options.empty is None):
        filled = Filled.below(1, np.array(fill or 0, INDEX), ValueOf())
        value = Value(filled, (data.count(), index), INDEX)
    return Recipe((value,), tuple(checks), maskable=False)


def truth(data: Data, of_all: bool) -> Recipe:
    test = data.nodes.is_false if of_all else data.nodes.is_true
    witnesses = data.count((*data.filters, test(data.source.number)))
    return Recipe((Value(_ZERO if of_all else ValueOf(), (witnesses,), BOOL),))


def count(data: Data, nonzero: bool) -> Recipe:
    counted = data.count(data.filters + (data.nodes.is_true(data.source.number),) * nonzero)
    return Recipe((Value(ValueOf(), (counted,), INDEX),), maskable=False)


def run_length(data: Data) -> Recipe:
    """A run's length: the distance back to the last value that is false or doesn't count."""
    nodes = data.nodes
    continues = nodes.all_of((nodes.is_true(data.source.number), *data.filters))
    assert continues is not None
    breaks = nodes.is_false(continues)
    terms = Term(Count(), breaks), Term(Reach(), breaks, valid=breaks)
    return Recipe((Value(formulas.Difference(), terms, INDEX),), maskable=False)


def tally(data: Data) -> Recipe:
    if not data.weights:
        return count(data, nonzero=False)
    weights = replace(data, source=data.weights, weights=None)
    return total(weights, multiplies=False)._replace(maskable=False)


def quantiles(data: Data, q: float = 0.0) -> Recipe:
    if data.dtype.kind == "c":
        raise TypeError("Complex numbers have no median or quantiles. Pass .real, .imag or abs().")
    nodes, dtype = data.nodes, np.dtype(np.uint8) if data.dtype.kind == "b" else data.dtype
    keys = nodes.apply("key", key_dtype(dtype), nodes.cast(data.source.number, dtype))
    members = data.selected + data.unmasked
    term = Term(Ordered(dtype, data.skips_nan), keys, valid=nodes.all_of(members))
    result = data.result_dtype(_mean_dtype(data))
    values = (Value(Quantile((q,), data.options.method), (term,), result),)
    message = "All-NaN slice encountered" if data.skips_nan else "Quantile of an empty slice"
    empty = Check(term, _ZERO, RuntimeWarning, message, undefined=True)
    if result.kind != "f":
        message = (
            f"A slice is empty, and its quantile's dtype {result} has no NaN. Convert the data "
            "with .astype(float), or pass a masked array."
        )
        empty = empty._replace(category=ValueError, message=message)
    may_be_empty = members or data.skips_nan or not data.length
    return Recipe(values, (empty,) if may_be_empty else ())


def _float_cast(source: np.dtype, result: np.dtype) -> np.dtype:
    """The dtype to add values in: that of the source, unless only one of the two is complex."""
    return source if (source.kind == "c") == (result.kind == "c") else widest(result)


def _sum(cast: np.dtype, result: np.dtype, options: Options) -> Accumulator:
    narrow = is_narrow(cast) and is_narrow(result)
    if not options.reproducible:
        return WideSum(widest(cast)) if narrow else CompensatedSum(widest(cast))
    real = binned.SINGLE if narrow else binned.DOUBLE
    return binned.ComplexBinnedSum(real) if cast.kind == "c" else real


def _mean_dtype(data: Data) -> np.dtype:
    means = [DOUBLE if array.dtype.kind in "biu" else array.dtype for array in data.measured]
    return np.result_type(*means, data.weights.dtype) if data.weights else np.result_type(*means)


def _freedom_check(divisor: Term, ddof: float) -> Check:
    message = "Degrees of freedom <= 0 for slice."
    return Check(divisor, Between(-inf, ddof), RuntimeWarning, message, undefined=True)


def _empty_check(data: Data, largest: bool) -> Check:
    end = "max" if largest else "min"
    operation = f"f{end}" if data.nan_form else f"{end}imum"
    message = f"zero-size array to reduction operation {operation} which has no identity"
    return Check(data.count(data.selected), _ZERO, ValueError, message)


def _weight_check(data: Data) -> tuple[Check, ...]:
    """Refuses negative weights, since Chan's merge divides by sums of them, which could cancel."""
    if not data.weights or data.weights.dtype.kind in "bu":
        return ()
    number, dtype = data.weights
    if dtype.kind == "c":
        raise TypeError("weights must be real for a variance, another moment or a root mean square")
    least = data.unweighted(Extremum(dtype, largest=False), number)
    message = "weights must not be negative for a variance, another moment or a root mean square"
    return (Check(least, Between(-inf, -ulp(0)), ValueError, message),)


def _size_check(data: Data, terms: Sequence[Term] = ()) -> tuple[Check, ...]:
    """Refuses a slice so long that the limbs of a reproducible sum could overflow."""
    if not data.options.reproducible:
        return ()
    has_parts = any(isinstance(term.accumulator, BinnedProducts) for term in terms)
    most, shown = (MOST_PRODUCTS, "2**37") if has_parts else (binned.MOST_ELEMENTS, "2**41")
    message = f"reproducible=True takes at most {shown} elements in a slice. Reduce in two steps."
    return (Check(data.count(()), Between(most + 1, inf), ValueError, message),)
