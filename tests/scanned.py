"""Scans of Dask arrays with their right values, for each executor's tests."""

import dask.array as da
import numpy as np
from numpy import inf, nan
from numpy.testing import assert_allclose

import mgreduce as mg

# Each is the values, their chunks, a call, and its right result.
CASES = {
    "a running total stays wide": (
        np.float32([2**24] + [1] * 8),
        2,
        lambda a: mg.cumsum(a)[-1] - np.float32(2**24),
        8,
    ),
    "small integers widen": (np.full(3, 200, "u1"), 2, mg.cumsum, [200, 400, 600]),
    "no axis means C order": (
        np.arange(6).reshape(2, 3),
        2,
        lambda a: mg.cumsum(a.T),
        [0, 3, 4, 8, 10, 15],
    ),
    "empty chunks": ([2, 3, 4], ((1, 0, 2),), mg.cumprod, [2, 6, 24]),
    "NaN is skipped": ([nan, 1, nan, 2], 1, mg.nancumsum, [0, 1, 1, 3]),
    "any statistic": ([1.0, 5, 3], 2, lambda a: mg.cumulative(a, "mean", 0), [1, 3, 3]),
    "a spike": ([1e30, 1, 2, 3], 1, lambda a: mg.rolling(a, 2, "sum"), [nan, 1e30, 3, 5]),
    "an infinity": ([1, inf, 2, 4], 3, lambda a: mg.rolling(a, 2), [nan, inf, inf, 3]),
    "a constant stretch": ([1e8, 0.1, 0.1, 0.1], 2, lambda a: mg.rolling(a, 3, "std")[-1], 0),
    "a window longer than a chunk": (
        np.arange(6.0),
        1,
        lambda a: mg.rolling(a, 5, "max"),
        [nan, nan, nan, nan, 4, 5],
    ),
    "a window longer than the axis": ([1.0, 3], 1, lambda a: mg.rolling(a, 9, min_count=1), [1, 2]),
    "an even centred window": (
        np.arange(5.0),
        2,
        lambda a: mg.rolling(a, 4, "sum", center=True),
        [nan, nan, 6, 10, nan],
    ),
    "gaps": (
        [1, nan, 3, 5],
        2,
        lambda a: mg.rolling(a, 3, "nanmean", min_count=2),
        [nan, nan, 2, 4],
    ),
    "runs cross chunks": (
        [1, 1, 1, 0, 1, 1],
        2,
        lambda a: mg.run_lengths(a > 0),
        [1, 2, 3, 0, 1, 2],
    ),
}


def check_case(name, make):
    """`make(values, chunks)` gives the Dask array."""
    values, chunks, call, right = CASES[name]
    result = call(make(np.asarray(values), chunks))
    assert isinstance(result, da.Array)
    assert_allclose(mg.to_host(result).compute(), right, rtol=1e-15)


def windowed(values, reduce, axis, behind=None, ahead=0, least=0):
    """`reduce` of the values around each element, by NumPy. NaN where there are too few."""
    lines = np.moveaxis(values, axis, 0)
    results = np.full(lines.shape, nan)
    for at in range(len(lines)):
        window = lines[0 if behind is None else max(at - behind, 0) : at + ahead + 1]
        if len(window) >= least:
            results[at] = reduce(window, 0)
    return np.moveaxis(results, 0, axis)


def rolled(values, window, reduce=np.sum, axis=0):
    return windowed(values, reduce, axis, window - 1, least=window)


def spells(flags, axis=0):
    return windowed(flags, lambda window, _: np.cumprod(window[::-1], 0).sum(0), axis)


def random_chunks(random, shape):
    """Some are empty, but not on an axis of length 1, where Dask's own steps go wrong."""
    edges = [np.sort(random.integers(0, n + 1, random.integers(0, 5) * (n > 1))) for n in shape]
    pairs = zip(edges, shape, strict=True)
    return tuple(tuple(np.diff([0, *inner, n]).tolist()) for inner, n in pairs)


class RandomScan:
    """A scan of an expression, maybe a second scan, and maybe a reduction of that."""

    def __init__(self, seed, make):
        self._random = random = np.random.default_rng(seed)
        shape = tuple(random.integers(1, 20 if n else 6) for n in random.permutation(1 + seed % 3))
        shape = tuple(map(int, shape)) if seed % 3 else (int(random.integers(1, 40)),)
        host, chunks = random.integers(-3, 4, shape).astype("f8"), random_chunks(random, shape)
        source = make(host, chunks)
        a, values = self._expression(source, host)
        self.result, self.right = self._scan(a, values)
        assert self.result.chunks == a.chunks
        if random.random() < 0.3:
            self.result, self.right = self._scan(*self._expression(self.result, self.right))
        if self.right.shape == shape and random.random() < 0.3:
            self.result, self.right = self.result - source, self.right - host
        if random.random() < 0.6:
            axis = [None, *range(len(shape))][random.integers(len(shape) + 1)]
            self.result, self.right = mg.sum(self.result, axis), self.right.sum(axis)

    def check(self, compute):
        [found] = compute(mg.to_host(self.result))
        assert_allclose(found, self.right, rtol=1e-12, atol=1e-10)

    def _expression(self, a, values):
        forms = [lambda a: a, lambda a: a, lambda a: 2 * a + 1, lambda a: a.T]
        forms += [lambda a: a[::-1]] * (0 not in a.chunks[0])  # or Dask loses elements
        forms += [lambda a: a[1:] - a[:-1]] * (len(values) > 1)
        form = forms[self._random.integers(len(forms))]
        return form(a), form(values)

    def _scan(self, a, values):
        random = self._random
        axis, kind = int(random.integers(a.ndim)), random.integers(6)
        if kind == 0:
            return mg.cumsum(a, axis), values.cumsum(axis)
        if kind == 1:
            return mg.run_lengths(a > -2.5, axis), spells(values > -2.5, axis)
        if kind == 2:
            where = random.random(a.shape[-1]) < 0.7
            return mg.cumsum(a, axis, where=where), (values * where).cumsum(axis)
        name = str(random.choice(["sum", "max"]))
        window, center = int(random.choice([1, 2, 2, 3, 3, 4, 7, 50])), bool(random.integers(2))
        ahead = (window - 1) // 2 * center
        right = windowed(values, getattr(np, name), axis, window - 1 - ahead, ahead)
        return mg.rolling(a, window, name, axis, center=center, min_count=1), right
