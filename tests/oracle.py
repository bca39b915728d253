"""Exact answers, and the design's accuracy table as checks. Shares no code with the package.

Values come from Python integers and fractions, rounded once. NumPy judges only dtypes, shapes
and non-finite values.
"""

import math
import warnings
from fractions import Fraction

import numpy as np

FLOAT64_BOUND = Fraction(1, 10**14)
FLOAT64_ROUNDING = Fraction(1, 2**53)


def ulp(number, dtype):
    """The gap between the floats of `dtype` around an exact number."""
    info, size = np.finfo(dtype), abs(Fraction(number))
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    return Fraction(2) ** (max(exponent if size else info.minexp, info.minexp) - info.nmant)


def round_once(number, dtype):
    """The nearest float of `dtype`, with ties to even, as a Python float."""
    gap = ulp(number, dtype)
    nearest = round(number / gap) * gap
    if abs(nearest) > float(np.finfo(dtype).max):
        return math.inf if nearest > 0 else -math.inf
    return float(nearest)


def wrap(number, dtype):
    info = np.iinfo(dtype)
    return (number - info.min) % 2**info.bits + info.min


def slices(values, axis):
    """A row for each output in C order, holding its slice in C order."""
    axes = range(values.ndim) if axis is None else np.atleast_1d(axis).astype(int)
    reduced = sorted(number % values.ndim for number in axes) if values.ndim else []
    kept = [number for number in range(values.ndim) if number not in reduced]
    sizes = [math.prod(values.shape[number] for number in group) for group in (kept, reduced)]
    return values.transpose(kept + reduced).reshape(sizes)


def as_integers(values):
    """Finite real values as Python integers, and the unit that those count."""
    if values.dtype.kind != "f":
        return values.astype(np.uint8 if values.dtype == bool else values.dtype).astype(object), 1
    mantissas, exponents = np.frexp(values.astype(np.float64))
    least = int(exponents.min(initial=0))
    integers = np.ldexp(mantissas, 53).astype(np.int64).astype(object)
    return integers << (exponents - least).astype(object), Fraction(2) ** (least - 53)


def exact_sums(rows):
    integers, unit = as_integers(rows)
    return [sum(row) * unit for row in integers.tolist()]


def sum_slack(total, magnitude, count, dtype):
    """How far a sum may lie from `total` before its final rounding."""
    if dtype == np.float64:
        return FLOAT64_BOUND * magnitude
    if abs(total) == magnitude:
        return ulp(total, dtype) / 2
    return count * FLOAT64_ROUNDING * magnitude


def assert_sum(result, values, axis=None, dtype=None, keepdims=False):
    """`result` has the dtype and shape of NumPy's sum, and the accuracy that we promise."""
    result, values = np.asarray(result), np.asarray(values)
    with warnings.catch_warnings(action="ignore"):
        model = np.zeros(values.shape, values.dtype).sum(axis, dtype, keepdims=keepdims)
    assert (result.dtype, result.shape) == (model.dtype, model.shape)

    found, rows = result.ravel(), slices(values, axis)
    if result.dtype.kind == "b":
        assert found.tolist() == [any(row) for row in rows.tolist()]
    elif result.dtype.kind in "iu":
        # NumPy truncates each value, not the total.
        totals = [sum(map(int, row)) for row in rows.real.tolist()]
        assert found.tolist() == [wrap(total, result.dtype) for total in totals]
    else:
        _assert_real_sums(found.real, rows.real)
        if result.dtype.kind == "c":
            _assert_real_sums(found.imag, rows.imag)


def assert_whole_sum(result, values, axis=None):
    """For large arrays of small whole numbers, where only the final rounding is allowed."""
    exact = values.sum(axis, np.int64).astype(np.zeros(0, values.dtype).sum().dtype)
    np.testing.assert_array_equal(result, exact, strict=True)


def _assert_real_sums(found, rows):
    finite = np.isfinite(rows)
    special = ~finite.all(axis=1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(found[special], np.where(finite, 0, rows)[special].sum(1))

    integers, unit = as_integers(rows[~special])
    for number, row in zip(np.flatnonzero(~special), integers.tolist(), strict=True):
        total, magnitude = sum(row) * unit, sum(map(abs, row)) * unit
        slack = sum_slack(total, magnitude, len(row), found.dtype)
        low, high = round_once(total - slack, found.dtype), round_once(total + slack, found.dtype)
        value = float(found[number])
        assert low <= value <= high, f"output {number} is {value}, not in [{low}, {high}]"


def masked_argmax(values, mask, axis):
    """For each slice, the first index in C order of its largest unmasked value, or -1."""
    rows, masks = slices(values, axis), slices(np.broadcast_to(mask, values.shape), axis)
    return [
        int(np.flatnonzero(valid)[row[valid].argmax()]) if valid.any() else -1
        for row, valid in zip(rows, masks, strict=True)
    ]
