"""Calls of dask.array's reductions and routines, common and random, with NumPy's answers."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import dask.array as da
import numpy as np

DTYPES = ["?", "i1", "u1", "i4", ">i2", "i8", "u8", "f2", "f4", "f4", "f8", ">f4", "c8", "c16"]
WIDE = {"f": np.float64, "c": np.complex128, "i": np.int64, "u": np.uint64, "b": bool}
WITH_NAN_FORMS = ["sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax"]
REDUCTIONS = [*WITH_NAN_FORMS, *(f"nan{name}" for name in WITH_NAN_FORMS), "any", "all"]
METHODS = ["linear", "linear", "lower", "nearest", "midpoint", "hazen", "inverted_cdf", "best"]


class Operand(NamedTuple):
    values: np.ndarray
    chunks: tuple | None  # None for one that stays a NumPy array

    def lazy(self):
        return self.values if self.chunks is None else da.from_array(self.values, self.chunks)

    def wide(self):
        return self.values.astype(WIDE[self.values.dtype.kind])


class Call(NamedTuple):
    text: str
    operands: list[Operand]
    lazily: Callable  # of the Dask arrays
    exactly: Callable  # of NumPy arrays with the same values, in 64 bits


def operand(random, shape=None, dtypes=DTYPES, finite=False, may_be_numpy=False):
    if shape is None:
        shape = [
            random.choice([1, 2, 3, 5, 6]) for _ in range(random.choice([0, 1, 1, 2, 2, 3, 3]))
        ]
        shape = [0, *shape[1:]] if random.random() < 0.03 else shape
    dtype, generator = (
        np.dtype(random.choice(dtypes)),
        np.random.default_rng(random.getrandbits(32)),
    )
    if dtype.kind in "fc":
        parts = generator.integers(-24, 40, (2, *shape)) / 8
        values = np.array(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0], dtype)
        if dtype.kind == "f" and not finite and random.random() < 0.4:
            odd = random.choice([[np.nan], [np.nan], [np.inf], [np.nan, np.inf, -np.inf]])
            np.copyto(
                values, generator.choice(odd, shape), "unsafe", generator.random(shape) < 0.25
            )
    else:
        most = {"b": 2}.get(dtype.kind) or min(np.iinfo(dtype).max, random.choice([9, 2**40]))
        values = np.array(generator.integers(-most * (dtype.kind == "i"), most, shape), dtype)
    if may_be_numpy and random.random() < 0.4:
        return Operand(values, None)
    return Operand(values, tuple(_sizes(random, length) for length in shape))


def _sizes(random, length):
    cuts = random.sample(range(1, length), random.randrange(min(length, 3))) if length else []
    cuts += [random.randint(0, length)] * (random.random() < 0.08)  # may make an empty chunk
    return tuple(np.diff([0, *sorted(cuts), length]).tolist())


def axis_for(random, ndim):
    if random.random() < 0.08:
        return random.choice([ndim, -ndim - 1, (0, 0), "0", 1.0, True, np.int8(0), range(1)])
    axes = [n - ndim * random.randint(0, 1) for n in range(ndim)]
    some = random.sample(axes, random.randint(0, ndim))
    return random.choice([None, tuple(some), some, *axes[-1:], *axes[:1], *some[:1]])


def _for_numpy(keywords):
    kept = {k: v for k, v in keywords.items() if k not in ("split_every", "dtype")}
    return {k: tuple(v) if k == "axis" and type(v) is list else v for k, v in kept.items()}


def _some(random, chance, **choices):
    return {k: random.choice(v) for k, v in choices.items() if random.random() < chance}


def _by_name(random, name, operands, *arguments, **keywords):
    """The function of that name, in dask.array or through NumPy."""
    module = da if "split_every" in keywords else random.choice([da, np])
    return Call(
        f"{module.__name__}.{name} {arguments} {keywords}",
        operands,
        lambda *arrays: getattr(module, name)(*arrays, *arguments, **keywords),
        lambda *arrays: getattr(np, name)(*arrays, *arguments, **_for_numpy(keywords)),
    )


def reduction(random):
    a, name = operand(random), random.choice(REDUCTIONS)
    keywords = {"axis": axis_for(random, a.values.ndim)} | _some(random, 0.4, keepdims=[True])
    keywords |= _some(random, 0.1, split_every=[2, 9, {0: 2}, "2"])
    if name.removeprefix("nan") in WITH_NAN_FORMS[:5]:
        keywords |= _some(random, 0.3, dtype=["f8", "f4", "c16", "i8", "i2", "?", ">f8", "none"])
    if name.endswith(("var", "std")):
        keywords |= _some(random, 0.4, ddof=[1, 1, 0.5, 4])
    call = _by_name(random, name, [a], **keywords)
    if a.values.dtype.kind in "iu" and keywords.get("dtype") in ("f8", "f4", "c16"):
        in_integers = call.exactly  # whose products wrap
        call = call._replace(exactly=lambda x: in_integers(x.astype(float)))
    if hasattr(da.Array, name) and random.random() < 0.4:
        return call._replace(lazily=lambda x: getattr(x, name)(**keywords))
    return call


def running(random):
    a, name = operand(random), random.choice(["cumsum", "cumprod", "nancumsum", "nancumprod"])
    axes = range(-a.values.ndim, a.values.ndim)
    keywords = {"axis": random.choice([*axes, *axes, axis_for(random, a.values.ndim)])}
    if a.values.dtype.kind in "fc" or name.endswith("sum"):  # products of integers wrap
        keywords |= _some(random, 0.3, dtype=["f8", "f4", "c16", "i8", "i2", "?", "none"])
    call = _by_name(random, name, [a], **keywords)
    if hasattr(da.Array, name) and random.random() < 0.4:
        keywords = keywords | _some(random, 0.4, method=["blelloch", "best"])
        return call._replace(lazily=lambda x: getattr(x, name)(**keywords))
    return call


def _central_moment(x, order, axis):
    return ((x - x.mean(axis, keepdims=True)) ** order).mean(axis)


def composed(random):
    a, name = operand(random), random.choice(["ptp", "count_nonzero", "norm", "moment"])
    axis = axis_for(random, a.values.ndim)
    plain = _for_numpy({"axis": axis})
    if name == "moment":
        order = random.choice([1, 2, 3, 4, 5])
        return Call(
            f"moment {order} {axis}",
            [a],
            lambda x: x.moment(order, axis),
            lambda x: x.var(**plain) if order == 2 else _central_moment(x, order, **plain),
        )
    if name == "norm":
        a, order = (
            operand(random, a.values.shape, ["f4", "f8", "c8"]),
            random.choice([None, 1, np.inf]),
        )
        return Call(
            f"norm {order} {axis}",
            [a],
            lambda x: da.linalg.norm(x, order, axis),
            lambda x: np.linalg.norm(x, order, **plain),
        )
    # A difference wraps in the array's own dtype.
    call = _by_name(random, name, [a], axis=axis)
    return call._replace(exactly=lambda _: call.exactly(a.values))


def quantile(random):
    a, prefix = operand(random), random.choice(["", "nan"])
    name = prefix + random.choice(["median", "quantile", "percentile"])
    keywords = {"axis": axis_for(random, a.values.ndim)} | _some(random, 0.4, keepdims=[True])
    if name.endswith("median"):
        return _by_name(random, name, [a], **keywords)
    # NumPy's interpolation makes NaN of a finite quantile that has an infinite neighbour.
    np.copyto(a.values, 99, "unsafe", np.isinf(a.values))
    q = random.choice([0.3, 1, [0.25, 0.9], (0.5,), np.array([0, 0.6]), np.float32(0.75), 1.5, []])
    q = np.multiply(q, 100).tolist() if name.endswith("percentile") else q
    return _by_name(random, name, [a], q, **keywords | _some(random, 0.5, method=METHODS))


def average(random):
    a = operand(random)
    shape, axis = a.values.shape, axis_for(random, a.values.ndim)
    along = (shape[axis],) if type(axis) is int and -len(shape) <= axis < len(shape) else (2,)
    weights = operand(random, random.choice([shape, along]), finite=True, may_be_numpy=True)
    keywords = {"axis": axis} | _some(random, 0.4, keepdims=[True], returned=[True])
    return Call(
        f"average {keywords}",
        [a, weights],
        lambda x, w: np.average(x, weights=w, **keywords),
        lambda x, w: np.average(x, weights=w, **_for_numpy(keywords)),
    )


def histogram(random):
    a = operand(random, finite=(is_lazy := random.random() < 0.3))
    bins = random.choice(
        [1, 4, np.int32(7), [-2, 0, 0.5, 3], np.arange(5), range(3), 0, [3, 1], None]
    )
    ends = random.choice([(-2, 4), [0.1, 2.3], np.array([0, 3]), None, (4, 1), (0, np.inf), (1,)])
    operands, keywords = [a], _some(random, 0.3, density=[True, False])
    if random.random() < 0.4:
        weights = operand(random, a.values.shape, ["i4", "f4", "f8", "c16", "u1"], finite=True)
        operands.append(weights._replace(chunks=a.chunks) if random.random() < 0.9 else weights)
    form = random.randrange(3) if is_lazy and a.values.dtype.char in "fdl" else None

    def call(x, w=None):
        given = {"bins": bins, "range": ends}
        if form == 2:
            given = {"bins": np.arange(-2.0, 4) + x.min() * 0}
        elif form is not None:
            given["range"] = (x.min() if form else -5, x.max() + 1)
        return np.histogram(x, weights=w, **given, **keywords)

    def exactly(_, *weights):
        """The bins depend on the values' own dtype, but Dask's even edges don't."""
        counts, edges = call(a.values, *weights)
        return counts, edges if form is not None or np.ndim(bins) else np.linspace(*ends, bins + 1)

    text = f"histogram {bins} {ends} {form} {keywords}"
    return Call(text, operands, call, exactly)


def joint_histogram(random):
    count, is_table = random.choice([1, 2, 2, 3]), random.random() < 0.3
    first = operand(random, (6, count) if is_table else random.choice([(6,), (6,), (6,), (2, 3)]))
    rows, chunks = first.values.shape[: 2 - is_table], first.chunks[: 2 - is_table]
    others = [operand(random, rows) for _ in range(0 if is_table else count - 1)]
    if is_weighted := random.random() < 0.4:
        others.append(operand(random, rows, ["?", "i4", "f4", "f8", "u1"], finite=True))
    others = [each._replace(chunks=chunks) if random.random() < 0.9 else each for each in others]
    edges = [[-2, 0, 0.5, 3], np.arange(5), range(3)]
    bins = random.choice([3, 3, [2, 4, 1][:count], edges[:count], [3, *edges][:count], 0])
    ends = random.choice([(-2, 4), (-2, 4), [0.1, 2.3], np.array([0, 3]), (1, 1), None])
    keywords = {"bins": bins, "range": ends if ends is None else [ends] * count}
    keywords |= _some(random, 0.3, density=[True, False])

    def call(*arrays):
        points, weights = (arrays[:-1], arrays[-1]) if is_weighted else (arrays, None)
        library = da if isinstance(arrays[0], da.Array) else np
        if len(points) == 2:
            return library.histogram2d(*points, weights=weights, **keywords)
        sample = points[0] if is_table else points
        counts, found = library.histogramdd(sample, weights=weights, **keywords)
        return counts, *found

    return Call(f"histogramdd {keywords}", [first, *others], call, call)


def bincount(random):
    shape = random.choice([(9,), (9,), (9,), (1,), (2, 3)])
    values, chunks = operand(random, shape, ["?", "u1", "i4", ">i2", "u8", "f4"], finite=True)
    if values.dtype.kind in "iu":
        values = (values % 7 - (random.random() < 0.1 and values.dtype.kind == "i")).astype(
            values.dtype
        )
    operands = [Operand(values, chunks)]
    operands += [operand(random, shape)._replace(chunks=chunks)] * (random.random() < 0.4)
    return _by_name(random, "bincount", operands, **_some(random, 0.6, minlength=[3, 12, 12, -1]))


def coarsen(random):
    a = operand(random, [random.choice([4, 6, 7]) for _ in range(random.randint(1, 3))])
    name = random.choice(
        [name for name in (*REDUCTIONS, "median", "nanmedian") if "arg" not in name]
    )
    module, shape, trims = random.choice([np, da]), a.values.shape, random.random() < 0.6
    some = random.sample(range(len(shape)), random.randint(1, len(shape)))
    factors = {axis: random.choice([1, 2, 2, 3, 3, 8]) for axis in some}

    def exactly(x):
        lengths = [factors.get(axis, 1) for axis in range(x.ndim)]
        pairs = [(whole // length, length) for whole, length in zip(shape, lengths, strict=True)]
        windows = x[tuple(slice(count * length) for count, length in pairs)].reshape(
            np.ravel(pairs)
        )
        return getattr(np, name)(windows, axis=tuple(range(1, 2 * x.ndim, 2)))

    text = f"coarsen {name} {factors} {trims}"
    return Call(
        text, [a], lambda x: da.coarsen(getattr(module, name), x, {**factors}, trims), exactly
    )


PRODUCTS = {
    "ij,j": ["dot", "matmul", "ij,j", "ij,j->", "...j,j->...", "ij,j->ij"],
    "i,ij": ["dot", "matmul", "i,ij->j", 1],
    "i,i": ["dot", "matmul", "vdot", "i,i", 0, 1],
    "ij,ij": ["vdot", "ij,ij->i", "...,...->", 2, ([1, 0], [-1, 0]), ([0], [0])],
    "ijk,kj": ["ijk,kj->i", "ijk,kj->ji", "ijk,kj", ((1, 2), (1, 0)), (2, 5)],
    "k,ikj": ["dot", "matmul", "k,ikj->ji", (0, 1)],
    "ijk,k1": ["dot", "matmul", "ijk,kl->lij"],
    "i1k,ikj": ["matmul", "ilk,ikj->ilj"],
    "ij,1j": ["ij,ij->i", "ij,ij->j", "ij,ij->jj", "ij,ij->k"],
    "ijk,j,k": ["ijk,j,k", "ijk,j,k->kj", "ij,j,k"],
    "ij,jk": ["dot", "matmul", "ij,jk", "vdot"],
    "ij,i": ["dot", "matmul", "ij,j"],
    "ijk": ["ijk->ki", "ijk->", "ijk->kji"],
    "ii": ["ii", "ii->i"],
}


def product(random):
    lengths = {letter: random.choice([1, 2, 3, 5]) for letter in "ijk"} | {"1": 1}
    form, dtypes = random.choice([*PRODUCTS]), random.choice([DTYPES, ["f4"], ["i1", "u1", "i4"]])
    shapes = [[lengths[letter] for letter in letters] for letters in form.split(",")]
    eager = random.randrange(len(shapes) + 1) if len(shapes) > 1 else None
    operands = [operand(random, s, dtypes, may_be_numpy=n == eager) for n, s in enumerate(shapes)]
    how, keywords = random.choice(PRODUCTS[form]), {}
    if how in ("dot", "matmul", "vdot"):
        call = _by_name(random, how, operands)
    elif not isinstance(how, str):
        call = _by_name(random, "tensordot", operands, axes=how)
    else:
        keywords = _some(random, 0.2, dtype=["f8", "f4", "c16", "i8"], optimize=[True, "greedy"])
        lazily, exactly = partial(np.einsum, how, **keywords), partial(np.einsum, how)
        call = Call(f"einsum {how} {keywords}", operands, lazily, exactly)
    kind = np.result_type(*[each.values for each in operands], keywords.get("dtype", "?")).kind
    return call._replace(exactly=lambda *xs: call.exactly(*[x.astype(WIDE[kind]) for x in xs]))


def flattened(random):
    """Each operand is flattened first. The two have one size, but may differ in shape."""
    dtypes = ["u1", "i4", "f4", "f8"]
    a = operand(random, random.choice([(3, 4), (2, 3, 2), (1, 12)]), dtypes, finite=True)
    shape = random.choice([a.values.shape, a.values.shape, (4, 3), (12,)])
    b, keepdims = operand(random, shape, dtypes, finite=True), random.random() < 0.3
    text, function = random.choice(
        [
            ("std", lambda x, _: x.std(0, keepdims=keepdims)),
            ("argmax", lambda x, _: x.argmax(-1)),
            ("no axes", lambda x, _: x.max(())),
            ("median", lambda x, _: np.median(x, 0, keepdims=keepdims)),
            ("quantile", lambda x, _: np.quantile(x, [0.25, 0.5], 0)),
            ("average", lambda x, y: np.average(x, weights=(y > 0) + 1.0)),
            ("dot", lambda x, y: x.dot(y)),
            ("outer", lambda x, y: np.einsum("i,j->", x, y)),
            ("histogram", lambda x, y: np.histogram(x, [-2, 0, 1, 3], weights=y)[0]),
            ("bincount", lambda x, y: np.bincount(x, y)),
        ]
    )
    if text == "bincount":
        a = a._replace(values=abs(a.values).astype("i8") % 7)
    if shape == a.values.shape and random.random() < 0.7:
        b = b._replace(chunks=a.chunks)

    def call(x, y):
        return function(x.ravel(), y.reshape(-1))

    return Call(text, [a, b], call, call)


def drawn(kind, seed):
    return kind(Random(f"{kind.__name__} {seed}"))


_WEIGHTS = np.arange(1, 17, dtype="f4")
# For `clusters.VOLUME`, whether it is a NumPy or a Dask array. Their other operands are NumPy's.
COMMON_CALLS = {
    "list of axes": lambda x: x.sum([0, 2] if isinstance(x, da.Array) else (0, 2)),
    "cumsum": lambda x: x.cumsum(0).max(1),
    "nancumsum": lambda x: np.nancumsum(x, axis=2),
    "cumprod": lambda x: np.cumprod(x > -90, axis=1).sum(1),
    "ptp": lambda x: np.ptp(x, axis=0),
    "count_nonzero": lambda x: np.count_nonzero(x > 3, axis=1),
    "norm": lambda x: np.linalg.norm(x, axis=1),
    "median": lambda x: np.median(x, axis=0),
    "percentiles": lambda x: np.nanpercentile(x, [25, 75], axis=1),
    "median of all": lambda x: np.median(x.ravel(), axis=0),
    "average": lambda x: np.average(x, 2, _WEIGHTS),
    "matmul": lambda x: x @ _WEIGHTS,
    "vdot": lambda x: np.vdot(x, x),
    "einsum": lambda x: np.einsum("ijk,ijk,k->i", x, x, _WEIGHTS),
    "histogram": lambda x: np.histogram(x.ravel(), np.arange(-99, 99, 9), weights=x.ravel())[0],
    "lazy range": lambda x: np.histogram(x, 4, (-100, x.max() + 2))[0],
    "bincount": lambda x: np.bincount(abs(x).astype(int).ravel(), minlength=100),
    "coarsen": lambda x: (
        da.coarsen(np.mean, x, {0: 2, 1: 4})
        if isinstance(x, da.Array)
        else x.reshape(4, 2, 3, 4, 16).mean((1, 3))
    ),
}
