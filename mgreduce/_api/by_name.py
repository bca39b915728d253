"""`stats`, which takes statistics by name."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Any

from numpy.typing import DTypeLike
from toolz import groupby

from mgreduce._accumulators.order import checked_method
from mgreduce._api.axes import Axis, SplitEvery
from mgreduce._api.scalar_keywords import Options, as_empty, options_of
from mgreduce._api.statistic import OF_TWO_ARRAYS, Statistic
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._api.table import check_takes_weights, look_up, selects
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import as_array
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._core.bins import NO_GROUP
from mgreduce._core.groups import GroupAxis
from mgreduce._core.request import Array, Request


@taking_dask_array
def stats(
    a: Any,
    names: str | Iterable[str],
    axis: Axis = None,
    *,
    dtype: DTypeLike | None = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    weights: Any = None,
    ddof: float = 0,
    correction: float | None = None,
    min_count: int | None = None,
    fill_value: int | None = None,
    bias: bool = True,
    fisher: bool = True,
    device: Device = "auto",
    reproducible: bool = False,
) -> dict[str, Any]:
    """Several statistics of one array from one read of it, as a dict by name.

    `names` are those of the statistics of one array, such as "mean" or "nanmax". They may also be
    "median", "nanmedian", or a percentile such as "p95" or "nanp99.9". Those interpolate linearly,
    give floats, refuse `weights`, and share reads apart from the other statistics. Compute lazy
    results together, with `mgreduce.compute`, so that they share their read.

    Each keyword goes to the statistics that take it. So `weights` change sums, means and moments,
    but not extremes, indices, counts, `any` or `all`: add ``where=weights > 0`` to leave out the
    values that weigh nothing. A product is refused beside `weights`.

    >>> mgreduce.stats(np.array([[1, 2, 6], [4, 4, 7]]), ["max", "mean", "median"], axis=1)
    {'max': array([6, 7]), 'mean': array([3., 5.]), 'median': array([2., 4.])}
    """
    return reduce_named(**locals())


def reduce_named(
    a: Any,
    names: str | Iterable[str],
    axis: Axis,
    *,
    groups: tuple[GroupAxis, ...] = (),
    by: Any = None,
    other: Any = None,
    method: str = "linear",
    empty: Any = None,
    keepdims: bool = False,
    split_every: SplitEvery = None,
    where: Any = True,
    weights: Any = None,
    device: Device = "auto",
    **scalars: Any,
) -> dict[str, Any]:
    """Computes `stats`, for any `groups`. With those, or `empty`, an empty slice is no error.

    `other` is the second array of `cov` and `corr`.
    """
    names, options = chosen_names(names, other is not None), options_of(**scalars)
    if method != "linear":
        options = options._replace(method=checked_method(method))
    fill_value = options.fill_value
    if groups or empty is not None:
        options = options._replace(empty=as_empty(empty, names))
        fill_value = NO_GROUP if fill_value is None else fill_value
    further, by_name = further_operands(where, weights, by=by, beside=a), dict.fromkeys(names)
    for batch, request, arrays in prepare_named(a, names, axis, options, further, groups, other):
        results = execute(request, arrays, keepdims, split_every, device, fill_value)
        by_name.update(zip(batch, results, strict=True))
    return by_name


def _statistic(name: str) -> Statistic:
    return OF_TWO_ARRAYS[name] if name in OF_TWO_ARRAYS else look_up(name)


def chosen_names(names: str | Iterable[str], has_other: bool = False) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    find = _statistic if has_other else look_up
    if not (chosen := tuple({find(name).name: None for name in listed})):
        raise ValueError('names is empty. Name at least one statistic, such as ["mean", "std"].')
    return chosen


def prepare_named(
    a: Any,
    names: tuple[str, ...],
    axis: Axis,
    options: Options,
    further: dict[str, Any],
    groups: tuple[GroupAxis, ...] = (),
    other: Any = None,
) -> list[tuple[tuple[str, ...], Request, list[Array]]]:
    """The requests that give these statistics, each with its names and its inputs.

    Quantiles need a request of their own, since they are selected and not accumulated. So do `cov`
    and `corr`, which leave out the elements where `other` is masked or NaN.
    """
    data, parts = [as_array(a)], []
    for batch in checked_batches(names, options, "weights" in further):
        label = batch[0].replace(".", "_") if len(batch) == 1 else "stats"
        operands = further | {"partner": other} if batch[0] in OF_TWO_ARRAYS else further
        request, arrays = prepare(label, batch, FIRST_INPUT, data, axis, options, operands, groups)
        parts.append((batch, request, arrays))
    return parts


@lru_cache(maxsize=256)
def checked_batches(names: tuple[str, ...], options: Options, weighted: bool) -> list[Any]:
    """Splits the names by request, and refuses a keyword that none of the statistics takes."""
    if weighted:
        # A statistic of two arrays takes weights as a mean does.
        check_takes_weights(["mean" if name in OF_TWO_ARRAYS else name for name in names])
    given = {
        "dtype": options.dtype is not None,
        "ddof": options.ddof != 0,
        "min_count": options.min_count != 0,
        "fill_value": options.fill_value is not None,
        "bias": not options.bias,
        "fisher": not options.fisher,
        "method": options.method != "linear",
    }
    for keyword, is_given in given.items():
        if is_given and not any(keyword in _statistic(name).keywords for name in names):
            raise ValueError(f"{keyword} was given, but none of {', '.join(names)} takes it")
    batches = groupby(lambda name: (selects(name), name in OF_TWO_ARRAYS), names)
    return [tuple(batch) for _, batch in sorted(batches.items())]
