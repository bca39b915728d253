"""The public calls that a case can time, each with the check of its result."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import mgreduce
from mgreduce._bench import groups, oracle
from mgreduce._bench.groups import GROUPED, Grouped
from mgreduce._bench.machine import module_of
from mgreduce._bench.oracle import FOUR_STATISTICS, Axes, check_quantiles, check_statistic

REPRODUCIBLE_SUM, FIVE_QUANTILES = "reproducible sum", "five quantiles"
FIVE = (0.05, 0.25, 0.5, 0.75, 0.95)
RECORD_FIELDS, _SUMMED_FIELDS = ("x", "y", "z", "vx", "vy", "vz", "mass"), ("vx", "vy", "vz")
_MATRIX_SIDE = 8


class Operation(NamedTuple):
    bind: Callable[[Any, Axes], Callable[[], Any]]  # Does all that shouldn't be timed.
    check: Callable[[Any, Any, Axes], None]  # Takes the result, the array and the axes.


class Fused(NamedTuple):
    """A statistic of expressions over some arrays, which lie along a case's first axis."""

    statistic: str
    values: Callable[..., list[Any]]  # Takes an array library, then the arrays.
    arrays: int
    axes: Axes
    bar: float | None = None  # As a share of the floor's speed.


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


def operation_named(name: str) -> Operation:
    """A row of `GROUPED` or `FUSED`, a special form below, or else the statistic of that name."""
    if row := GROUPED.get(name):
        return Operation(partial(_bind_grouped, row), partial(_check_grouped, row))
    if fused := FUSED.get(name):
        return Operation(partial(_bind_fused, fused), partial(_check_fused, fused))
    return _FORMS.get(name) or Operation(partial(_bind, name), partial(check_statistic, name))


def arrays_in(result: Any) -> list[Any]:
    if isinstance(result, dict):
        return list(result.values())
    return list(result) if isinstance(result, tuple) else [result]


def _bind(name: str, array: Any, axes: Axes, **options: Any) -> Callable[[], Any]:
    return partial(getattr(mgreduce, name), array, axes, **options)


def _bind_fused(fused: Fused, array: Any, axes: Axes) -> Callable[[], Any]:
    statistic, arrays = getattr(mgreduce, fused.statistic), list(array)
    return lambda: statistic(*fused.values(np, *map(mgreduce.lazy, arrays)), axes)


def _check_fused(fused: Fused, result: Any, array: Any, axes: Axes) -> None:
    values = fused.values(module_of(array), *array)
    if fused.statistic == "corr":
        oracle.check_correlation(result, values, axes)
    else:
        check_statistic(fused.statistic, result, values[0], axes)


def _bind_grouped(row: Grouped, array: Any, _: Axes) -> Callable[[], Any]:
    return partial(groups.ours, row.names, *groups.inputs(row, array))


def _check_grouped(row: Grouped, result: Any, array: Any, _: Axes) -> None:
    oracle.check_groups(result, groups.expected(row.names, *groups.inputs(row, array)), array)


def _check_stats(result: Any, array: Any, axes: Axes) -> None:
    for name in FOUR_STATISTICS:
        check_statistic(name, result[name], array, axes)


def _check_many(result: Any, array: Any, axes: Axes) -> None:
    """The arrays lie along the first axis, which `axes` doesn't count."""
    for total, summed in zip(result, array, strict=True):
        check_statistic("sum", total, summed, axes)


def _bind_fields(array: Any, axes: Axes) -> Callable[[], Any]:
    """The fields lie along the last axis."""
    record = np.dtype([(name, array.dtype) for name in RECORD_FIELDS])
    records = array.view(record).reshape(array.shape[:-1])
    return partial(mgreduce.sum_fields, records, _SUMMED_FIELDS, axis=axes)


def _check_fields(result: Any, array: Any, axes: Axes) -> None:
    for name in _SUMMED_FIELDS:
        check_statistic("sum", result[name], array[..., RECORD_FIELDS.index(name)], axes)


def symmetric_mapping() -> np.ndarray:
    """For each entry of a symmetric matrix, its place in the upper triangle packed by rows."""
    rows, columns = np.triu_indices(_MATRIX_SIDE)
    places = np.empty((_MATRIX_SIDE, _MATRIX_SIDE), np.intp)
    places[rows, columns] = places[columns, rows] = np.arange(rows.size)
    return places.reshape(-1)


def _check_packed(result: Any, array: Any, axes: Axes) -> None:
    unpacked = array.take(module_of(array).asarray(symmetric_mapping()), axis=array.ndim - 1)
    check_statistic("sum", result, unpacked, axes)


_FORMS = {
    REPRODUCIBLE_SUM: Operation(
        partial(_bind, "sum", reproducible=True), partial(check_statistic, "sum")
    ),
    "stats": Operation(
        lambda array, axes: partial(mgreduce.stats, array, FOUR_STATISTICS, axis=axes), _check_stats
    ),
    "sum_many": Operation(
        lambda array, axes: partial(mgreduce.sum_many, list(array), axis=axes), _check_many
    ),
    "sum_fields": Operation(_bind_fields, _check_fields),
    "sum_packed": Operation(
        lambda array, axes: partial(mgreduce.sum_packed, array, symmetric_mapping(), axis=axes),
        _check_packed,
    ),
    "median": Operation(partial(_bind, "median"), partial(check_quantiles, 0.5)),
    "nanmedian": Operation(partial(_bind, "nanmedian"), partial(check_quantiles, 0.5)),
    FIVE_QUANTILES: Operation(
        lambda array, axes: partial(mgreduce.quantile, array, FIVE, axes),
        partial(check_quantiles, FIVE),
    ),
}
