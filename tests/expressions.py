"""Draws elementwise programs, which run alike on NumPy, Dask and lazy arrays."""

import operator
import random
import warnings

import numpy as np

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
NUMBERS = [0, 1, 2, 3, -1, -7, 100, 300, 2**40, 0.0, -0.0, 0.1, -2.5, 1e30, np.inf, np.nan, True]
NUMBERS += [np.uint8(100), np.int16(-3), np.float32(0.1), np.float64(2.5), np.array(3, "i4")]
_BINARY = [
    *(getattr(operator, n) for n in ["add", "sub", "mul", "truediv", "floordiv", "mod"]),
    *(getattr(operator, n) for n in ["lt", "le", "gt", "ge", "eq", "ne"]),
    *(getattr(operator, n) for n in ["and_", "or_", "xor", "lshift", "rshift"]),
    *(np.add, np.subtract, np.minimum, np.maximum, np.fmod),
    *(np.logical_and, np.logical_or, np.logical_xor),
]
_UNARY = [
    *(operator.neg, operator.abs, operator.invert, np.sqrt, np.square, np.sign, np.floor, np.ceil),
    *(np.isnan, np.isfinite, np.isinf, np.logical_not, np.real, np.imag, np.conj, np.rint),
    lambda a: a**2,
]
# The back ends may differ in the last bits of these for complex numbers.
_REAL_ONLY = {operator.mul, operator.truediv, operator.abs, np.sqrt, np.square, _UNARY[-1]}
_REAL_ONLY |= {operator.lt, operator.le, operator.gt, operator.ge, np.minimum, np.maximum}
_REAL_ONLY |= {np.sign, np.rint}


def awkward(dtype, shape, rng):
    """Values that include the dtype's ends, and for floats NaN, zeros and subnormals."""
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        values = np.empty(shape, dtype)
        values.real, values.imag = (awkward(values.real.dtype, shape, rng) for _ in range(2))
        return values
    if dtype.kind == "f":
        info = np.finfo(dtype)
        ends = [0.0, -0.0, np.inf, -np.inf, np.nan, info.max, info.smallest_subnormal, 1, -1, 2]
        usual = rng.normal(0, 20, shape)
    else:
        info = np.iinfo("u1" if dtype.kind == "b" else dtype)
        ends = [0, 0, 1, 2, 7, info.max, info.min, -1 if info.min else 64]
        usual = rng.integers(-100, 100, shape)
    special = np.array(ends, dtype)[rng.integers(0, len(ends), shape)]
    return np.where(rng.random(shape) < 0.35, special, np.asarray(usual).astype(dtype))


class Program:
    """Steps whose bits NumPy and every back end agree on."""

    def __init__(self, seed, length=6):
        self._draw, rng = random.Random(seed), np.random.default_rng(seed)
        draw = self._draw
        shape = tuple(draw.choice([1, 2, 3, 4, 4, 6]) for _ in range(draw.randint(1, 3)))
        smaller = [draw.choice([n, n, 1]) for n in shape][draw.randint(0, len(shape)) :]
        self.sources = [awkward(draw.choice(DTYPES), own, rng) for own in (shape, shape, smaller)]
        self.chunks = [tuple(draw.randint(1, n) for n in own.shape) for own in self.sources]
        self._steps, self._values = [], list(self.sources)
        while len(self._steps) < length:
            function, inputs = self._step()
            try:
                value = _quietly(function, [self._values[own] for own in inputs])
            except (TypeError, ValueError, OverflowError, IndexError):
                continue
            if np.size(value) and np.ndim(value) <= 4:
                self._steps.append((function, inputs))
                self._values.append(np.asarray(value))
        self.value = self._values[-1]

    def __call__(self, sources):
        values = list(sources)
        for function, inputs in self._steps:
            values.append(_quietly(function, [values[own] for own in inputs]))
        return values[-1]

    def _step(self):
        draw, last = self._draw, len(self._values) - 1
        first = last if self._steps else 0
        others = [draw.randint(0, last) for _ in range(2)]
        number, value = draw.choice(NUMBERS), self._values[first]
        is_complex = any(self._values[own].dtype.kind == "c" for own in (first, others[0]))
        unary, binary = (
            draw.choice([f for f in functions if not (is_complex and f in _REAL_ONLY)])
            for functions in (_UNARY, _BINARY)
        )
        dtype = draw.choice(DTYPES[-2:] if is_complex else DTYPES)
        order = draw.sample(range(value.ndim), value.ndim)
        index = tuple(item for length in value.shape for item in self._index(length))
        return draw.choice(
            [
                (unary, [first]),
                *[(binary, draw.sample([first, others[0]], 2))] * 3,
                (lambda a: binary(a, number), [first]),
                (lambda a: binary(number, a), [first]),
                (np.where, [others[0], first, others[1]]),
                (lambda a, b: np.where(b, number, a), [first, others[0]]),
                (lambda a: a if is_complex else a.clip(1, 50.5), [first]),
                (lambda a: _converted(a, dtype), [first]),
                (lambda a: a.transpose(order), [first]),
                *[(lambda a: a[index], [first])] * 2,
                (lambda a: a[1:] - a[:-1], [first]),
                (lambda a: np.broadcast_to(a, (2, *a.shape)), [first]),
            ]
        )

    def _index(self, length):
        draw = self._draw
        start, stop = (draw.choice([None, None, draw.randint(-length, length)]) for _ in range(2))
        cut = slice(start, stop, draw.choice([1, 1, -1, 2, -2, 3]))
        return draw.choice([[slice(None)], [cut], [cut], [None, cut], [draw.randrange(length)]])


def _converted(a, dtype):
    """A float that an integer can't hold converts differently from one processor to the next."""
    if a.dtype.kind == "f" and np.dtype(dtype).kind in "iu":
        a = np.where(abs(a) < 100, abs(a), 0)
    return a.astype(dtype)


def _quietly(function, arguments):
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        return function(*arguments)


def assert_same_bits(found, expected):
    """But for which NaN it is."""
    found, expected = np.asarray(found), np.asarray(expected)
    np.testing.assert_array_equal(found, expected, strict=True)
    if expected.dtype.kind == "f":
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(found)[numbers], np.signbit(expected)[numbers])
