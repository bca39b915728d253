"""The public calls that a case can time, each with the check of its result."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, partial, reduce
from operator import add
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import mgreduce
from mgreduce._bench import oracle
from mgreduce._bench.analyses import ANALYSES, AnalysisCall, Updated
from mgreduce._bench.machine import Call, median_seconds, module_of
from mgreduce._bench.oracle import FIVE_QUANTILES, FLOAT_AMPLITUDE, FOUR_STATISTICS, QUANTILES, Axes
from mgreduce._bench.report import noting

Keywords = dict[str, Any]  # Of `histogram`, `stats_by` or `coarsen`.

FLOX = "flox"
_FLOX_ENGINES = ("numpy", "flox", "numba", "numbagg")
_MONTHS, _MILLION = 12, 10**6
_MEAN, _COUNT, _FOUR = ("mean",), ("count",), ("count", "mean", "std", "max")

REPRODUCIBLE_SUM = "reproducible sum"
_FIELDS, _SUMMED_FIELDS = ("x", "y", "z", "vx", "vy", "vz", "mass"), ("vx", "vy", "vz")
_MATRIX_SIDE = 8


class ByGroup(NamedTuple):
    """Statistics by group. `kind` and `size` choose the groups, as `keywords_of` reads them."""

    kind: str
    size: Any = _MONTHS
    names: tuple[str, ...] = ("sum",)
    bar: float | None = None  # As a share of the floor's speed. The peers must be slower too.
    axes: Axes = None
    dtype: str = "float32"
    constant: bool = False
    with_peers: bool = True

    def inputs(self, array: Any) -> tuple[Any, Keywords]:
        """The values that this case reduces, and the keywords that give their groups."""
        xp = module_of(array)
        values = xp.full_like(array, FLOAT_AMPLITUDE / 3) if self.constant else array
        return values, _shared_keywords(self.kind, self.size, array.shape, xp)

    def bind(self, array: Any, _axes: Axes) -> Callable[[], Any]:
        return partial(reduce_groups, self.names, *self.inputs(array))

    def check(self, result: Any, array: Any, _axes: Axes) -> None:
        for name, wide in exact_groups(self.names, *self.inputs(array)).items():
            terms = array.size / wide.size if name == "sum" else 1
            error = oracle.ACCUMULATION_ERROR * FLOAT_AMPLITUDE * terms
            dtype = oracle.result_dtype(name, array.dtype)
            rounding = oracle.ONE_ULP if name == "sum" else 0  # The check adds it for the others.
            oracle.check_rounded(name, result[name], wide, dtype, rounding, error)


_RANGE = (-FLOAT_AMPLITUDE, FLOAT_AMPLITUDE)
GROUPED = {
    "histogram (256 bins)": ByGroup("even bins", _RANGE, _COUNT, 0.8),
    "histogram (256 bins, constant data)": ByGroup("even bins", _RANGE, _COUNT, 0.8, constant=True),
    "sum (cubes of 16³)": ByGroup("cubes", 16, bar=0.7),
    "sum (1,000 at random)": ByGroup("random", 1000, bar=0.5),
    "sum (days by month, host labels)": ByGroup("days", bar=0.8, axes=(0,)),
    "mean (days by month, host labels)": ByGroup("days", names=_MEAN, bar=0.8, axes=(0,)),
    "sum (months by month)": ByGroup("months", bar=0.8, axes=(0,)),
    "mean (months by month)": ByGroup("months", names=_MEAN, bar=0.8, axes=(0,)),
    "mean (2×2×2 windows)": ByGroup("windows", 2, _MEAN, 0.75),
    "count, mean, std, max (cubes of 16³)": ByGroup("cubes", 16, _FOUR),
    "count, mean, std, max (1,000 at random)": ByGroup("random", 1000, _FOUR, 0.25),
    "histogram (4,096 uneven bins)": ByGroup("uneven bins", 4096, _COUNT),
    "sum (a million at random)": ByGroup("random", _MILLION),
    "sum (4 at random)": ByGroup("random", 4),
    "sum (half background, half cells)": ByGroup("cells", 16),
    "sum (all in one of 1,000)": ByGroup("one", 1000),
    "sum (all in one of a million)": ByGroup("one", _MILLION, with_peers=False),
    "count, mean, std, max (all in one of 1,000)": ByGroup("one", 1000, _FOUR, with_peers=False),
    "count, mean, std, max (all in one of a million)": ByGroup(
        "one", _MILLION, _FOUR, with_peers=False
    ),
    "histogram (256 bins, integers)": ByGroup("even bins", (0, 2**16), _COUNT, 0.7, dtype="uint16"),
    "sum (cubes of 16³, integers)": ByGroup("cubes", 16, dtype="uint16"),
}


def keywords_of(kind: str, size: Any, shape: tuple[int, ...], xp: ModuleType) -> Keywords:
    """The keywords that cut an array of `shape` into groups of one kind.

    `size` is the range of even bins, the side of windows, cubes or cells, or else their number.
    """
    if kind == "even bins":
        return {"bins": 256, "range": size}
    if kind == "uneven bins":
        return {"bins": (FLOAT_AMPLITUDE * np.linspace(-1, 1, size + 1) ** 3).astype(np.float32)}
    if kind == "windows":
        return {"factors": dict.fromkeys(range(3), size)}
    if kind == "random":
        return {"by": xp.random.default_rng(0).integers(0, size, shape, np.int32), "size": size}
    if kind == "one":
        return {"by": xp.zeros(shape, np.int32), "size": size}
    if kind == "months":
        return {"by": xp.arange(shape[0], dtype=np.int32) % size, "size": size, "axis": 0}
    if kind == "days":
        months = np.arange(shape[0]).astype("datetime64[D]").astype("datetime64[M]")
        return {"by": months.astype(np.int32) % size, "size": size, "axis": 0}
    counts = [math.ceil(length / size) for length in shape]
    z, y, x = (xp.arange(length, dtype=np.int32) // size for length in shape)
    cubes = (z[:, None, None] * counts[1] + y[:, None]) * counts[2] + x
    return {"by": cubes * (cubes % 2) if kind == "cells" else cubes, "size": math.prod(counts)}


_shared_keywords = lru_cache(maxsize=1)(keywords_of)  # For the call, its check and each peer.


def reduce_groups(names: tuple[str, ...], values: Any, keywords: Keywords) -> dict[str, Any]:
    if "bins" in keywords:
        return {"count": mgreduce.histogram(values, **keywords)[0]}
    if "factors" in keywords:
        return {names[0]: mgreduce.coarsen(values, name=names[0], **keywords)}
    return mgreduce.stats_by(values, names=names, **keywords)


def exact_groups(names: Sequence[str], values: Any, keywords: Keywords) -> dict[str, Any]:
    """What `reduce_groups` should give, in float64. Every value must have a bin or a group."""
    xp = module_of(values)
    shape: tuple[int, ...]
    if "bins" in keywords:
        edges = np.histogram_bin_edges(np.empty(0, values.dtype), **keywords)
        inner, shape = xp.asarray(edges[1:-1].astype(np.float64)), (len(edges) - 1,)
        places = xp.searchsorted(inner, values.astype(np.float64), side="right")
    elif "factors" in keywords:
        side = keywords["factors"][0]
        places = keywords_of("cubes", side, values.shape, xp)["by"]
        shape = tuple(length // side for length in values.shape)
    else:
        places = xp.asarray(keywords["by"])
        shape = (keywords["size"], *values.shape[places.ndim :])
        if (columns := math.prod(shape[1:])) > 1:
            places = places[:, None] * columns + xp.arange(columns, dtype=np.int32)
    wide, places = values.astype(np.float64).reshape(-1), places.reshape(-1)

    def scatter(terms: Any, ufunc: Any = xp.add, start: float = 0.0) -> Any:
        totals = xp.full(math.prod(shape), start, np.float64)
        ufunc.at(totals, places, terms)
        return totals

    count, total = cache(lambda: scatter(1.0)), cache(lambda: scatter(wide))
    forms: dict[str, Callable[[], Any]] = {
        "count": lambda: count().astype(np.int64),
        "sum": total,
        "mean": lambda: total() / count(),
        "std": lambda: xp.sqrt(scatter(xp.square(wide - (total() / count())[places])) / count()),
        "max": lambda: xp.where(count() > 0, scatter(wide, xp.maximum, -np.inf), np.nan),
    }
    with np.errstate(invalid="ignore"):  # An empty group has no mean.
        return {name: forms[name]().reshape(shape) for name in names}


def mean_of_windows(array: Any, side: int, mean: Any = None) -> Any:
    """The peers' idiom for cubic windows. `mean` is a function to use instead of the method."""
    windows = array.reshape([part for length in array.shape for part in (length // side, side)])
    return mean(windows, axis=(1, 3, 5)) if mean else windows.mean((1, 3, 5))


def by_flox(name: str, values: Any, keywords: Keywords, engine: str) -> Any:
    import flox
    import pandas

    # flox takes labels of the last axes, and a RangeIndex spares it a search for each label.
    moves_axis, groups = "axis" in keywords, pandas.RangeIndex(keywords["size"])
    values = values.transpose(1, 2, 0) if moves_axis else values
    result, _ = flox.groupby_reduce(
        values, keywords["by"], func=name, expected_groups=groups, engine=engine
    )
    return result.transpose(2, 0, 1) if moves_axis else result


def try_flox(name: str, values: Any, keywords: Keywords) -> tuple[str | None, dict[str, str]]:
    """flox's fastest engine that is right on arrays in memory, and the error of each that fails."""
    exact = mgreduce.to_host(exact_groups((name,), values, keywords)[name])
    # flox gives NaN for the sum of an empty group. A fill value would cost it a count of each.
    tolerance, filled = oracle.PEER_TOLERANCE * np.nanmax(abs(exact)), abs(exact) > 0
    seconds, errors = {}, dict[str, str]()
    for engine in _FLOX_ENGINES:
        with noting(errors, engine):
            start = partial(by_flox, name, values, keywords, engine)
            if not np.all(abs(mgreduce.to_host(start()) - exact)[filled] <= tolerance):
                raise oracle.WrongValueError("the values are wrong")
            seconds[engine] = median_seconds(Call(start, mgreduce.to_host), calls=1, rounds=1)
    return min(seconds, key=seconds.__getitem__, default=None), errors


class PlainCall(NamedTuple):
    """A call of the library on a case's array, and the statistics that its result should hold."""

    call: Callable[[Any, Axes], Any]
    # Maps each key of the result, or ... for the whole result, to a statistic and its input.
    parts: Callable[[Any], dict[Any, tuple[str, Any]]]
    prepare: Callable[[Any], Any] = lambda array: array  # Makes what `call` takes, and isn't timed.

    def bind(self, array: Any, axes: Axes) -> Callable[[], Any]:
        return partial(self.call, self.prepare(array), axes)

    def check(self, result: Any, array: Any, axes: Axes) -> None:
        for key, (name, values) in self.parts(array).items():
            oracle.check_statistic(name, result[key], values, axes)


class Fused(NamedTuple):
    """A statistic of expressions over some arrays, which lie along a case's first axis."""

    statistic: str
    values: Callable[..., list[Any]]  # Takes an array library, then the arrays.
    arrays: int
    axes: Axes
    bar: float | None = None  # As a share of the floor's speed.

    def bind(self, array: Any, axes: Axes) -> Callable[[], Any]:
        statistic, arrays = getattr(mgreduce, self.statistic), list(array)
        return lambda: statistic(*self.values(np, *map(mgreduce.lazy, arrays)), axes)

    def check(self, result: Any, array: Any, axes: Axes) -> None:
        values = self.values(module_of(array), *array)
        reduced = values if self.statistic == "corr" else values[0]
        oracle.check_statistic(self.statistic, result, reduced, axes)


FUSED = {
    "sum((a - b)²)": Fused("sum", lambda _, a, b: [(a - b) ** 2], 2, None, 0.85),
    "sum(a b)": Fused("sum", lambda _, a, b: [a * b], 2, (0,)),
    "mean(where(a > b, a, 0))": Fused("mean", lambda xp, a, b: [xp.where(a > b, a, 0)], 2, (2,)),
    "corr(a, b)": Fused("corr", lambda _, a, b: [a, b], 2, (0,), 0.8),
    "mean(sqrt(a² + b² + c²))": Fused(
        "mean", lambda xp, a, b, c: [xp.sqrt(a**2 + b**2 + c**2)], 3, (0, 2), 0.85
    ),
    "kurtosis(a)": Fused("kurtosis", lambda _, a: [a], 1, None, 0.7),
    "max(abs(a - 0.5))": Fused("max", lambda _, a: [abs(a - 0.5)], 1, (1,)),
    "sum(a cos(latitude))": Fused("sum", lambda xp, a: [a * xp.cos(a[0, :, :1])], 1, (1, 2)),
    "sum(exp(-a²))": Fused("sum", lambda xp, a: [xp.exp(-(a**2))], 1, None),
}


def _laplacian(a: Any) -> Any:
    inner = slice(1, -1)
    views = [(*[inner] * axis, side, *[inner] * (2 - axis)) for axis in range(3) for side in _SIDES]
    return reduce(add, [a[view] for view in views]) - 6 * a[inner, inner, inner]


_SIDES = slice(2, None), slice(None, -2)
STENCILS = {
    "sum(laplacian(a)²)": Fused("sum", lambda _, a: [_laplacian(a) ** 2], 1, None, 0.5),
    **{
        f"mean((roll(a, 1, {axis}) - a)²)": Fused(
            "mean", lambda xp, a, axis=axis: [(xp.roll(a, 1, axis) - a) ** 2], 1, None, 0.7
        )
        for axis in range(3)
    },
}


class Scanned(NamedTuple):
    """A running total, or with a window, a rolling mean or maximum."""

    name: str
    window: int = 0

    def bind(self, array: Any, axes: Axes) -> Callable[[], Any]:
        if axes and self.window:
            return partial(mgreduce.rolling, array, self.window, self.name, *axes)
        return partial(mgreduce.cumsum, array, axes[0] if axes else None)

    def by_shifts(self, xp: Any, axes: Axes, array: Any) -> Any:
        """Only the full windows, in few passes of any library. A mean subtracts running totals."""
        if axes is None or not self.window:
            return xp.cumsum(array, *axes) if axes else xp.cumsum(array.reshape(-1), 0)

        def cut(values: Any, start: int | None, stop: int | None) -> Any:
            return values[(*[slice(None)] * axes[0], slice(start, stop))]

        if self.name != "max":
            totals = xp.cumsum(array, *axes)
            before = cut(totals, None, 1 - self.window) - cut(array, None, 1 - self.window)
            return (cut(totals, self.window - 1, None) - before) / self.window
        covered = 1
        while step := min(covered, self.window - covered):
            array = xp.maximum(cut(array, step, None), cut(array, None, -step))
            covered += step
        return array

    def check(self, result: Any, array: Any, axes: Axes) -> None:
        xp = module_of(array)
        wide = self.by_shifts(xp, axes, array.astype(np.float64))
        if axes and self.window:
            gaps = [(self.window - 1 if n in axes else 0, 0) for n in range(array.ndim)]
            wide = xp.pad(wide, gaps, constant_values=np.nan)
        length = array.shape[axes[0]] if axes else array.size
        error = oracle.ACCUMULATION_ERROR * FLOAT_AMPLITUDE * length
        oracle.check_rounded(self.name, result, wide, array.dtype, 0, error)


SCANNED = {"cumsum": Scanned("sum")} | {
    f"rolling {name} ({window})": Scanned(name, window)
    for name in ("mean", "nanmean", "max")
    for window in (5, 30, 32, 200, 2000)
}

# For each entry of a symmetric matrix, its place in the upper triangle packed by rows.
_ROW, _COLUMN = np.sort(np.indices((_MATRIX_SIDE, _MATRIX_SIDE)).reshape(2, -1), axis=0)
MAPPING = _ROW * (2 * _MATRIX_SIDE - _ROW - 1) // 2 + _COLUMN
_OTHERS = {
    REPRODUCIBLE_SUM: PlainCall(
        partial(mgreduce.sum, reproducible=True), lambda a: {...: ("sum", a)}
    ),
    FIVE_QUANTILES: PlainCall(
        lambda a, axes: mgreduce.quantile(a, QUANTILES[FIVE_QUANTILES], axes),
        lambda a: {...: (FIVE_QUANTILES, a)},
    ),
    "stats": PlainCall(
        lambda a, axes: mgreduce.stats(a, FOUR_STATISTICS, axis=axes),
        lambda a: {name: (name, a) for name in FOUR_STATISTICS},
    ),
    # The arrays lie along the first axis, which the case's axes don't count.
    "sum_many": PlainCall(
        lambda arrays, axes: mgreduce.sum_many(arrays, axis=axes),
        lambda a: {index: ("sum", summed) for index, summed in enumerate(a)},
        list,
    ),
    # The fields lie along the last axis.
    "sum_fields": PlainCall(
        lambda records, axes: mgreduce.sum_fields(records, _SUMMED_FIELDS, axis=axes),
        lambda a: {name: ("sum", a[..., _FIELDS.index(name)]) for name in _SUMMED_FIELDS},
        lambda a: a.view(np.dtype([(name, a.dtype) for name in _FIELDS])).reshape(a.shape[:-1]),
    ),
    "sum_packed": PlainCall(
        lambda a, axes: mgreduce.sum_packed(a, MAPPING, axis=axes),
        lambda a: {...: ("sum", a.take(module_of(a).asarray(MAPPING), axis=a.ndim - 1))},
    ),
}


def operation_named(name: str) -> PlainCall | Fused | ByGroup | Scanned | AnalysisCall | Updated:
    """A row of one of the tables above, or else the statistic of that name."""
    special: dict[str, Any] = {**GROUPED, **FUSED, **STENCILS, **SCANNED, **ANALYSES, **_OTHERS}
    return special.get(name) or PlainCall(getattr(mgreduce, name), lambda a: {...: (name, a)})


def arrays_in(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return list(result) if isinstance(result, tuple) else [result]
