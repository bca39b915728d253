"""For each statistic, its exact value and how far a result may lie from it.

Like the oracle, this shares no code with the package. NumPy judges only dtypes, shapes and
non-finite values.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from oracle import FLOAT64_BOUND, FLOAT64_ROUNDING, as_integers, round_once, slices, wrap

FLOAT64_VARIANCE_BOUND = Fraction(1, 10**13)
# Two doubles hold the mean of integers beyond 2**53 only to within 2**-43.
LONG_INTEGER_VARIANCE_BOUND = Fraction(1, 10**11)
NARROW_MOMENT_BOUND = Fraction(1, 10**8)
MASKED = "masked"
# Multiplying or dividing a complex infinity gives NaN in parts that depend on the order.
NOT_FINITE = "not finite"


class Near(NamedTuple):
    """A real number, and the error that is allowed before the final rounding."""

    exact: Fraction
    slack: Fraction


@dataclass
class Slice:
    """The elements that count towards one output."""

    values: np.ndarray
    indices: np.ndarray
    weights: np.ndarray | None
    centre: np.ndarray | None
    selected: int  # how many elements `where` chose, with NaN and masked ones
    partners: np.ndarray | None = None

    @cached_property
    def exact_weights(self):
        if self.weights is None:
            return [1] * len(self.values), 1
        integers, unit = as_integers(self.weights)
        return integers.tolist(), unit

    @cached_property
    def total(self):
        integers, unit = self.exact_weights
        return Fraction(sum(integers) * unit)

    def weighted_sum(self, integers):
        weights, unit = self.exact_weights
        return Fraction(sum(map(int.__mul__, integers, weights)) * unit)

    def unbounded(self, values):
        """The weighted sum of those of `values` that aren't finite, which is 0 for none."""
        weights = 1 if self.weights is None else self.weights.astype("f8")
        return float(np.where(np.isfinite(values), 0, values.astype("f8") * weights).sum())


def _parts(values):
    return [values.real, values.imag] if values.dtype.kind == "c" else [values]


def _with_initial(piece, initial, dtype):
    if initial is None:
        return piece.values
    return np.append(piece.values, np.array(initial, dtype))


def _real_sum(piece, part, dtype, divisor=1):
    if special := piece.unbounded(part):
        return special if divisor > 0 else -special
    integers, unit = as_integers(part)
    weights, weight_unit = piece.exact_weights
    terms = list(map(int.__mul__, integers.tolist(), weights))
    total, magnitude = (sum(each) * unit * weight_unit for each in (terms, map(abs, terms)))
    # Narrower results get the error of float64 accumulation, and of a product and a quotient.
    bound = FLOAT64_BOUND if np.finfo(dtype).bits == 64 else (len(part) + 2) * FLOAT64_ROUNDING
    return Near(Fraction(total) / divisor, bound * magnitude / abs(divisor))


def total(piece, dtype, initial=None, min_count=0):
    if len(piece.values) < min_count:
        return [math.nan, 0]
    values, weights = _with_initial(piece, initial, dtype), piece.weights
    if weights is not None and initial is not None:
        weights = np.append(weights, weights.dtype.type(1))
    if weights is not None and dtype.kind == "c" and not np.isfinite(values).all():
        return NOT_FINITE
    whole = Slice(values, None, weights, None, 0)
    if dtype.kind in "iu":
        return wrap(int(whole.weighted_sum(list(map(int, values.tolist())))), dtype)
    return [_real_sum(whole, part, dtype) for part in _parts(values)]


def product(piece, dtype, initial=None, min_count=0):
    if len(piece.values) < min_count:
        return [math.nan, 0]
    values = _with_initial(piece, initial, dtype)
    if dtype.kind in "iu":
        return wrap(math.prod(map(int, values.tolist())), dtype)
    if not (finite := np.isfinite(values)).all():
        if dtype.kind == "c":
            return NOT_FINITE
        return [float(np.where(finite, np.sign(values), values).prod())]
    real, imag, scale = 1, 0, 1
    for z in values.tolist():
        (a, below_a), (b, below_b) = z.real.as_integer_ratio(), z.imag.as_integer_ratio()
        below = max(below_a, below_b)
        a, b = a * (below // below_a), b * (below // below_b)
        real, imag, scale = real * a - imag * b, real * b + imag * a, scale * below
    # Each multiplication rounds once, and a complex one errs by at most √5 of that.
    slack = 3 * len(values) * FLOAT64_ROUNDING * Fraction(abs(real) + abs(imag), scale)
    return [Near(Fraction(part, scale), slack) for part in (real, imag)]


def mean(piece, dtype):
    if not piece.total:
        return [math.nan] * 2
    if dtype.kind == "c" and not np.isfinite(piece.values).all():
        return NOT_FINITE
    return [_real_sum(piece, part, dtype, piece.total) for part in _parts(piece.values)]


def average(piece, dtype):
    return (
        ZeroDivisionError if piece.weights is not None and not piece.total else mean(piece, dtype)
    )


def _squares(piece, centre):
    """The weighted sum of squared distances from `centre`, or for None, from the mean."""
    if not np.isfinite(piece.values).all():
        special = sum(np.where(np.isfinite(part), 0, abs(part)) for part in _parts(piece.values))
        return math.nan if centre is None else piece.unbounded(special)
    squares = Fraction(0)
    for number, part in enumerate(_parts(piece.values)):
        middle = np.zeros(len(part)) if centre is None else (centre.real, centre.imag)[number]
        if middle.any():
            integers, unit = as_integers(np.stack([part, middle]).astype("f8"))
            integers = integers[0] - integers[1]
        else:
            integers, unit = as_integers(part)
        own = piece.weighted_sum((integers * integers).tolist())
        if centre is None and piece.total:
            own -= piece.weighted_sum(integers.tolist()) ** 2 / piece.total
        squares += own * unit**2
    return squares


def _root(number):
    above, below = number.as_integer_ratio()
    return Fraction(math.isqrt(above * below << 256), below << 128)


def _relative(exact, dtype, root, float64_bound=FLOAT64_VARIANCE_BOUND):
    if isinstance(exact, float):
        return [math.sqrt(exact) if root else exact]
    if root:
        exact = _root(exact)
    # Half an epsilon here and half in the final rounding make the one that is promised.
    info = np.finfo(dtype)
    bound = float64_bound if info.bits == 64 else Fraction(1, 2 ** (info.nmant + 1))
    return [Near(exact, bound * exact)]


def variance(piece, dtype, ddof=0, *, root, nan_without_freedom=False):
    squares, freedom = _squares(piece, piece.centre), piece.total - Fraction(ddof)
    if freedom > 0 and piece.values.dtype.kind in "iu" and (abs(piece.values * 1.0) > 2**53).any():
        return _relative(squares / freedom, dtype, root, LONG_INTEGER_VARIANCE_BOUND)
    if freedom > 0:
        return _relative(squares / freedom, dtype, root)
    gives_nan = nan_without_freedom and piece.values.dtype.kind in "fc"
    return [math.inf if squares > 0 and not gives_nan else math.nan]


def root_mean_square(piece, dtype):
    if not piece.total:
        return [math.nan]
    return _relative(_squares(piece, np.zeros(len(piece.values))) / piece.total, dtype, root=True)


def _deviations(piece, values):
    """Each value's deviation from the mean as an integer, and the unit that those count."""
    integers, unit = as_integers(values)
    weights, _ = piece.exact_weights
    moment = sum(map(int.__mul__, integers.tolist(), weights))
    return integers * sum(weights) - moment, Fraction(unit) / sum(weights)


def _moment(piece, *factors):
    """The weighted mean of the product of the factors' deviations."""
    integers, units = zip(*(_deviations(piece, values) for values in factors), strict=True)
    return piece.weighted_sum(math.prod(integers).tolist()) * math.prod(units) / piece.total


def _moment_bound(piece, dtype):
    """The error that is allowed before the final rounding, as a share of the result's scale."""
    if np.finfo(dtype).bits < 64:
        return NARROW_MOMENT_BOUND
    arrays = [own for own in (piece.values, piece.partners) if own is not None]
    long = any(own.dtype.kind in "iu" and (abs(own * 1.0) > 2**53).any() for own in arrays)
    return LONG_INTEGER_VARIANCE_BOUND if long else FLOAT64_VARIANCE_BOUND


def _has_moments(piece, *arrays):
    return piece.total and all(np.isfinite(values).all() for values in arrays)


def _shape_moments(piece):
    """The skewness and Pearson's kurtosis, or None where there are none."""
    x = piece.values
    if not _has_moments(piece, x) or not (second := _moment(piece, x, x)):
        return None
    return _moment(piece, x, x, x) / _root(second**3), _moment(piece, x, x, x, x) / second**2


def skewness(piece, dtype, bias=True):
    if not (moments := _shape_moments(piece)):
        return [math.nan]
    (skew, pearson), n = moments, piece.total
    factor = 1 if bias or n <= 2 else _root(n * (n - 1)) / (n - 2)
    return [Near(skew * factor, _moment_bound(piece, dtype) * _root(pearson) * factor)]


def kurtosis(piece, dtype, fisher=True, bias=True):
    if not (moments := _shape_moments(piece)):
        return [math.nan]
    pearson, n = moments[1], piece.total
    factor, normal = 1, 3
    if not bias and n > 3:
        factor, normal = (own / ((n - 2) * (n - 3)) for own in (n**2 - 1, 3 * (n - 1) ** 2))
    exact = pearson * factor - normal + (0 if fisher else 3)
    return [Near(exact, _moment_bound(piece, dtype) * pearson * factor)]


def _pair_moments(piece):
    """The covariance, and the product of the standard deviations, which bounds it."""
    x, y = piece.values, piece.partners
    return _moment(piece, x, y), _root(_moment(piece, x, x) * _moment(piece, y, y))


def covariance(piece, dtype, ddof=1, *, nan_without_freedom=False):
    if not piece.total and ddof < 0 and np.isfinite([piece.values, piece.partners]).all():
        return [_exactly(0)]
    if not _has_moments(piece, piece.values, piece.partners):
        return [math.nan]
    (moment, scale), freedom = _pair_moments(piece), piece.total - Fraction(ddof)
    slack = _moment_bound(piece, dtype) * scale
    if freedom > 0:
        return [Near(moment * piece.total / freedom, slack * piece.total / freedom)]
    if not scale or (
        nan_without_freedom and "f" in piece.values.dtype.kind + piece.partners.dtype.kind
    ):
        return [math.nan]
    return NOT_FINITE if abs(moment) <= slack else [math.inf if moment > 0 else -math.inf]


def correlation(piece, dtype):
    if not _has_moments(piece, piece.values, piece.partners):
        return [math.nan]
    moment, scale = _pair_moments(piece)
    return [Near(moment / scale, _moment_bound(piece, dtype)) if scale else math.nan]


def _first_extreme(values, largest, zeros_differ):
    numbers = values.tolist()
    if nans := [number for number, x in enumerate(numbers) if x != x]:
        return nans[0]
    keys = [(x.real, x.imag, math.copysign(zeros_differ, x.real)) for x in numbers]
    return keys.index(max(keys) if largest else min(keys))


def extremum(piece, dtype, initial=None, *, largest):
    values = _with_initial(piece, initial, dtype)
    if not len(values):
        return [math.nan] * 2 if piece.selected else ValueError
    best = values[_first_extreme(values, largest, dtype.kind == "f")].item()
    if dtype.kind in "biu":
        return best
    if best != best:
        return [math.nan] * 2
    return [best] if dtype.kind == "f" else [_exactly(best.real), _exactly(best.imag)]


def _exactly(number):
    return Near(Fraction(number), Fraction(0)) if math.isfinite(number) else number


def peak_to_peak(piece, dtype):
    if dtype.kind == "b":
        return TypeError
    if not len(piece.values):
        return MASKED if piece.selected else ValueError
    high, low = (piece.values[_first_extreme(piece.values, end, 0)].item() for end in (True, False))
    if dtype.kind in "iu":
        return wrap(high - low, dtype)
    if high != high:
        return [math.nan] * 2
    return [
        Near(Fraction(a) - Fraction(b), Fraction(0)) if math.isfinite(a - b) else a - b
        for a, b in [(high.real, low.real), (high.imag, low.imag)]
    ]


def position(piece, dtype, fill_value=None, *, largest, skips_nan=False):
    if len(piece.values):
        return int(piece.indices[_first_extreme(piece.values, largest, 0)])
    if fill_value is not None:
        return fill_value
    can_be_nan = skips_nan and piece.values.dtype.kind in "fc"
    return 0 if piece.selected and not can_be_nan else ValueError


def _tally(function):
    return lambda piece, dtype: function(piece.values.tolist())


def _like(function):
    return lambda dtype, weights: np.asarray(function(np.ones(1, dtype))).dtype


def _like_sum(dtype, weights):
    return (np.ones(1, dtype) * np.ones(1, dtype if weights is None else weights.dtype)).sum().dtype


def _like_average(dtype, weights):
    weights = None if weights is None else np.ones(1, weights.dtype)
    return np.average(np.ones(1, dtype), weights=weights).dtype


def _real_like_average(dtype, weights):
    return np.finfo(_like_average(dtype, weights)).dtype


def _unchanged(dtype, weights):
    return dtype.newbyteorder("=")


class Reference(NamedTuple):
    answer: Callable  # for one slice: a number, a list of real parts, or an exception's class
    dtype: Callable
    keywords: tuple = ()
    skips_nan: bool = False
    maskable: bool = True
    takes_complex: bool = True
    reproducible_for: str = "biufc"  # the kinds of dtype


_TOTAL = ("initial", "min_count")
_VARIANCE = ("weights", "ddof", "mean")
_INDEX = _like(np.argmax)


def _nan_variance(root):
    answer = partial(variance, root=root, nan_without_freedom=True)
    return Reference(answer, _real_like_average, _VARIANCE, skips_nan=True)


def _of_real(answer, *keywords):
    return Reference(answer, _real_like_average, ("weights", *keywords), takes_complex=False)


def _nan_position(largest):
    answer = partial(position, largest=largest, skips_nan=True)
    return Reference(answer, _INDEX, ("fill_value",), skips_nan=True, maskable=False)


REFERENCES = {
    "sum": Reference(total, _like_sum, (*_TOTAL, "weights")),
    "prod": Reference(product, _like(np.prod), _TOTAL, reproducible_for="biu"),
    "mean": Reference(mean, _like_average, ("weights",)),
    "average": Reference(average, _like_average, ("weights",)),
    "var": Reference(partial(variance, root=False), _real_like_average, _VARIANCE),
    "std": Reference(partial(variance, root=True), _real_like_average, _VARIANCE),
    "rms": Reference(root_mean_square, _real_like_average, ("weights",)),
    "skew": _of_real(skewness, "bias")._replace(reproducible_for=""),
    "kurtosis": _of_real(kurtosis, "fisher", "bias")._replace(reproducible_for=""),
    "min": Reference(partial(extremum, largest=False), _unchanged, ("initial",)),
    "max": Reference(partial(extremum, largest=True), _unchanged, ("initial",)),
    "ptp": Reference(peak_to_peak, _unchanged),
    "argmin": Reference(partial(position, largest=False), _INDEX, maskable=False),
    "argmax": Reference(partial(position, largest=True), _INDEX, maskable=False),
    "any": Reference(_tally(any), _like(np.any)),
    "all": Reference(_tally(all), _like(np.all)),
    "count": Reference(_tally(len), _INDEX, skips_nan=True, maskable=False),
    "count_nonzero": Reference(_tally(lambda xs: sum(map(bool, xs))), _INDEX, maskable=False),
    "nanvar": _nan_variance(root=False),
    "nanstd": _nan_variance(root=True),
    "nanargmin": _nan_position(largest=False),
    "nanargmax": _nan_position(largest=True),
}
REFERENCES |= {
    f"nan{name}": REFERENCES[name]._replace(skips_nan=True)
    for name in ["sum", "prod", "mean", "rms", "skew", "kurtosis", "min", "max"]
}
_nan_covariance = partial(covariance, nan_without_freedom=True)
PAIR_REFERENCES = {
    "cov": _of_real(covariance, "ddof"),
    "corr": _of_real(correlation),
    "nancov": _of_real(_nan_covariance, "ddof")._replace(skips_nan=True),
    "nancorr": _of_real(correlation)._replace(skips_nan=True),
}


class Expected(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple
    answers: list

    @property
    def error(self):
        return next((answer for answer in self.answers if isinstance(answer, type)), None)

    def check(self, result):
        assert self.error is None, f"{self.name} should raise {self.error.__name__}"
        assert np.shape(result) == self.shape, self.name
        assert result is np.ma.masked or result.dtype == self.dtype, self.name
        found = np.ma.asarray(result).ravel().tolist()
        for number, (value, answer) in enumerate(zip(found, self.answers, strict=True)):
            assert _fits(value, answer, self.dtype), (
                f"output {number} of {self.name} is {value!r}, not {_shown(answer)}"
            )


def _fits(value, answer, dtype):
    if value is None or answer is MASKED:
        return value is None and answer is MASKED
    if answer is NOT_FINITE:
        return not np.isfinite(value)
    if not isinstance(answer, list):
        return value == answer
    parts = [value.real, value.imag] if dtype.kind == "c" else [value]
    return all(map(partial(_part_fits, dtype=dtype), parts, [*answer, 0]))


def _part_fits(value, answer, dtype):
    if isinstance(answer, Near):
        exact, slack = answer
        return round_once(exact - slack, dtype) <= value <= round_once(exact + slack, dtype)
    return repr(value) == repr(float(answer))


def _shown(answer):
    if not isinstance(answer, list):
        return answer
    return [round_once(part.exact, "f8") if isinstance(part, Near) else part for part in answer]


@np.errstate(all="ignore")
def expect(name, values, axis=None, *, keepdims=False, where=True, dtype=None, **keywords):
    """What `name` should give. Keywords that it doesn't take are left out, as `stats` does."""
    reference = REFERENCES[name]
    keywords = {key: keywords[key] for key in reference.keywords if keywords.get(key) is not None}
    weights, centre = keywords.pop("weights", None), keywords.pop("mean", None)
    dtype = np.dtype(dtype or reference.dtype(values.dtype, weights))
    if values.dtype.kind == "c" and not reference.takes_complex:
        return Expected(name, dtype, (), [TypeError])

    def rows(operand):
        return slices(np.broadcast_to(np.ma.getdata(operand), values.shape), axis)

    masked = [array for array in (values, weights) if np.ma.isMaskedArray(array)]
    data, selected = rows(values), rows(where)
    unmasked = selected & ~sum((rows(np.ma.getmaskarray(array)) for array in masked), np.False_)
    counted = unmasked & (data == data) if reference.skips_nan else unmasked
    may_fall_short = where is not True or masked or keywords.get("min_count", 0) > data.shape[1]
    if keywords.get("min_count") and may_fall_short and dtype.kind in "iu":
        dtype = np.dtype("f8")

    answers, further = [], [None if each is None else rows(each) for each in (weights, centre)]
    for number, keep in enumerate(counted):
        own = [None if each is None else each[number][keep] for each in further]
        piece = Slice(data[number][keep], np.flatnonzero(keep), *own, selected[number].sum())
        answer = reference.answer(piece, dtype, **keywords)
        if masked and answer not in (ValueError, TypeError):
            hidden = _is_hidden(reference, piece, unmasked[number], keywords)
            answer = MASKED if hidden else answer
        answers.append(answer)
    shape = np.zeros(values.shape, bool).any(axis, keepdims=keepdims).shape
    return Expected(name, dtype, shape, answers)


@np.errstate(all="ignore")
def expect_pair(name, a, b, axis=None, *, keepdims=False, where=True, weights=None, ddof=1):
    """As `expect`, for two real arrays that broadcast."""
    reference, shape = PAIR_REFERENCES[name], np.broadcast_shapes(a.shape, b.shape)
    keywords = {"ddof": ddof} if "ddof" in reference.keywords else {}
    dtype = np.result_type(*(reference.dtype(own.dtype, weights) for own in (a, b)))

    def rows(operand):
        return slices(np.broadcast_to(np.ma.getdata(operand), shape), axis)

    masks = [rows(np.ma.getmaskarray(own)) for own in (a, b, weights) if np.ma.isMaskedArray(own)]
    x, y, counted = rows(a), rows(b), rows(where) & ~sum(masks, np.False_)
    if reference.skips_nan:
        counted = counted & (x == x) & (y == y)
    answers = []
    for number, keep in enumerate(counted):
        own = None if weights is None else rows(weights)[number][keep]
        piece = Slice(x[number][keep], None, own, None, 0, y[number][keep])
        hidden = masks and piece.total <= keywords.get("ddof", 0)
        answers.append(MASKED if hidden else reference.answer(piece, dtype, **keywords))
    return Expected(name, dtype, np.zeros(shape, bool).any(axis, keepdims=keepdims).shape, answers)


def _is_hidden(reference, piece, unmasked, keywords):
    """A masked array's result is masked where nothing was left to make it from."""
    if not reference.maskable or "initial" in keywords:
        return False
    if "ddof" in reference.keywords:
        return piece.total <= keywords.get("ddof", 0)
    if "min_count" not in reference.keywords and {"weights", "initial"} & {*reference.keywords}:
        return not piece.total
    return not unmasked.any()


def assert_statistics(results, values, axis=None, **keywords):
    """Each of a dict of results has the right dtype and shape, and the accuracy that we promise."""
    assert results
    for name, result in results.items():
        expect(name, values, axis, **keywords).check(result)
