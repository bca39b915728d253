"""The cases that reduce by bin, label or window, for the benchmarks of kernels and of Dask."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

import mgreduce
from mgreduce._bench.arrays import FLOAT_AMPLITUDE
from mgreduce._bench.machine import module_of
from mgreduce._bench.oracle import PEER_TOLERANCE, Axes, WrongValueError
from mgreduce._bench.report import noting
from mgreduce._bench.timing import Call, median_seconds

Shape = tuple[int, ...]
Keywords = dict[str, Any]  # Of `histogram`, `stats_by` or `coarsen`.

FLOX = "flox"
_FLOX_ENGINES = ("numpy", "flox", "numba", "numbagg")
_MONTHS, _MILLION = 12, 10**6
_MEAN, _COUNT, _FOUR = ("mean",), ("count",), ("count", "mean", "std", "max")


class Grouped(NamedTuple):
    groups: Callable[[Shape, ModuleType], Keywords]
    names: tuple[str, ...] = ("sum",)
    bar: float | None = None  # As a share of the floor's speed. The peers must be slower too.
    axes: Axes = None
    dtype: str = "float32"
    constant: bool = False
    with_peers: bool = True


def even_bins(low: float, high: float, *_: object) -> Keywords:
    return {"bins": 256, "range": (low, high)}


def _uneven_bins(*_: object) -> Keywords:
    return {"bins": (FLOAT_AMPLITUDE * np.linspace(-1, 1, 4097) ** 3).astype(np.float32)}


def _cubes(shape: Shape, xp: ModuleType, side: int = 16) -> Keywords:
    counts = [math.ceil(length / side) for length in shape]
    z, y, x = (xp.arange(length, dtype=np.int32) // side for length in shape)
    labels = (z[:, None, None] * counts[1] + y[:, None]) * counts[2] + x
    return {"by": labels, "size": math.prod(counts)}


def _cells(shape: Shape, xp: ModuleType) -> Keywords:
    cubes = _cubes(shape, xp)
    return cubes | {"by": cubes["by"] * (cubes["by"] % 2)}


def _random(size: int, shape: Shape, xp: ModuleType) -> Keywords:
    return {"by": xp.random.default_rng(0).integers(0, size, shape, np.int32), "size": size}


def _one(size: int, shape: Shape, xp: ModuleType) -> Keywords:
    return {"by": xp.zeros(shape, np.int32), "size": size}


def _days(shape: Shape, _: ModuleType) -> Keywords:
    months = np.arange(shape[0]).astype("datetime64[D]").astype("datetime64[M]")
    return {"by": months.astype(np.int32) % _MONTHS, "size": _MONTHS, "axis": 0}


def _months(shape: Shape, xp: ModuleType) -> Keywords:
    return {"by": xp.arange(shape[0], dtype=np.int32) % _MONTHS, "size": _MONTHS, "axis": 0}


_EVEN, _THOUSAND = partial(even_bins, -FLOAT_AMPLITUDE, FLOAT_AMPLITUDE), partial(_random, 1000)
GROUPED = {
    "histogram (256 bins)": Grouped(_EVEN, _COUNT, 0.8),
    "histogram (256 bins, constant data)": Grouped(_EVEN, _COUNT, 0.8, constant=True),
    "sum (cubes of 16³)": Grouped(_cubes, bar=0.7),
    "sum (1,000 at random)": Grouped(_THOUSAND, bar=0.5),
    "sum (days by month, host labels)": Grouped(_days, bar=0.8, axes=(0,)),
    "mean (days by month, host labels)": Grouped(_days, _MEAN, 0.8, (0,)),
    "sum (months by month)": Grouped(_months, bar=0.8, axes=(0,)),
    "mean (months by month)": Grouped(_months, _MEAN, 0.8, (0,)),
    "mean (2×2×2 windows)": Grouped(lambda *_: {"factors": {0: 2, 1: 2, 2: 2}}, _MEAN, 0.75),
    "count, mean, std, max (cubes of 16³)": Grouped(_cubes, _FOUR),
    "count, mean, std, max (1,000 at random)": Grouped(_THOUSAND, _FOUR),
    "histogram (4,096 uneven bins)": Grouped(_uneven_bins, _COUNT),
    "sum (a million at random)": Grouped(partial(_random, _MILLION)),
    "sum (4 at random)": Grouped(partial(_random, 4)),
    "sum (half background, half cells)": Grouped(_cells),
    "sum (all in one of 1,000)": Grouped(partial(_one, 1000)),
    "sum (all in one of a million)": Grouped(partial(_one, _MILLION), with_peers=False),
    "count, mean, std, max (all in one of 1,000)": Grouped(
        partial(_one, 1000), _FOUR, with_peers=False
    ),
    "count, mean, std, max (all in one of a million)": Grouped(
        partial(_one, _MILLION), _FOUR, with_peers=False
    ),
    "histogram (256 bins, integers)": Grouped(partial(even_bins, 0, 2**16), _COUNT, dtype="uint16"),
    "sum (cubes of 16³, integers)": Grouped(_cubes, dtype="uint16"),
}


def inputs(row: Grouped, array: Any) -> tuple[Any, Keywords]:
    """The values that `row` reduces, and the keywords that give their groups."""
    xp = module_of(array)
    values = xp.full_like(array, FLOAT_AMPLITUDE / 3) if row.constant else array
    return values, _keywords(row, array.shape, xp)


@lru_cache(maxsize=1)  # The call, its check and each peer share the labels.
def _keywords(row: Grouped, shape: Shape, xp: ModuleType) -> Keywords:
    return row.groups(shape, xp)


def ours(names: tuple[str, ...], values: Any, keywords: Keywords, **options: Any) -> dict[str, Any]:
    if "bins" in keywords:
        return {"count": mgreduce.histogram(values, **keywords, **options)[0]}
    if "factors" in keywords:
        return {names[0]: mgreduce.coarsen(values, name=names[0], **keywords, **options)}
    return mgreduce.stats_by(values, names=names, **keywords, **options)


def expected(names: tuple[str, ...], values: Any, keywords: Keywords) -> dict[str, Any]:
    """What `ours` should give, in wide arithmetic. Every value must have a bin or a group."""
    xp = module_of(values)
    shape: Shape
    if "bins" in keywords:
        edges = np.histogram_bin_edges(np.empty(0, values.dtype), **keywords)
        inner, shape = xp.asarray(edges[1:-1].astype(np.float64)), (len(edges) - 1,)
        places = xp.searchsorted(inner, values.astype(np.float64), side="right")
    elif "factors" in keywords:
        side = keywords["factors"][0]
        places, shape = _cubes(values.shape, xp, side)["by"], tuple(n // side for n in values.shape)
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


def expected_on_host(name: str, values: Any, keywords: Keywords) -> np.ndarray:
    return mgreduce.to_host(expected((name,), values, keywords)[name])


def mean_of_windows(array: Any, side: int, mean: Any = None) -> Any:
    """The peers' idiom for cubic windows. `mean` is a function to use instead of the method."""
    windows = array.reshape([part for length in array.shape for part in (length // side, side)])
    return mean(windows, axis=(1, 3, 5)) if mean else windows.mean((1, 3, 5))


def by_flox(name: str, values: Any, keywords: Keywords, engine: str) -> Any:
    import flox
    import pandas

    # flox takes labels of the last axes, and a RangeIndex spares it a search for each label.
    turns, groups = "axis" in keywords, pandas.RangeIndex(keywords["size"])
    values = values.transpose(1, 2, 0) if turns else values
    result, _ = flox.groupby_reduce(
        values, keywords["by"], func=name, expected_groups=groups, engine=engine
    )
    return result.transpose(2, 0, 1) if turns else result


def try_flox(name: str, values: Any, keywords: Keywords) -> tuple[str | None, dict[str, str]]:
    """flox's fastest engine that is right on arrays in memory, and the error of each that fails."""
    exact = expected_on_host(name, values, keywords)
    # flox gives NaN for the sum of an empty group. A fill value would cost it a count of each.
    tolerance, filled = PEER_TOLERANCE * np.nanmax(abs(exact)), abs(exact) > 0
    seconds, errors = {}, dict[str, str]()
    for engine in _FLOX_ENGINES:
        with noting(errors, engine):
            start = partial(by_flox, name, values, keywords, engine)
            if not np.all(abs(mgreduce.to_host(start()) - exact)[filled] <= tolerance):
                raise WrongValueError("the values are wrong")
            seconds[engine] = median_seconds(Call(start, mgreduce.to_host), calls=1, rounds=1)
    return min(seconds, key=seconds.__getitem__, default=None), errors
