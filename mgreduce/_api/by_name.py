"""`stats`, which takes statistics by name."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from numpy.typing import DTypeLike

from mgreduce._api.axes import Axis, SplitEvery
from mgreduce._api.scalar_keywords import (
    Options,
    as_ddof,
    as_dtype,
    as_fill_value,
    as_min_count,
)
from mgreduce._api.submit import FIRST_INPUT, execute, further_operands, prepare
from mgreduce._api.table import check_takes_weights, look_up, selects
from mgreduce._backends.dispatch import Device
from mgreduce._compat.arrays import as_array
from mgreduce._core.groups import GroupAxis
from mgreduce._core.request import Array, Request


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
    """Several statistics from one read of the data, as a dict by name.

    Each keyword goes to those of the statistics that take it: `weights` changes a sum or a
    mean, and not a maximum or a count. Compute lazy results together, with `mgreduce.compute`.
    Medians and percentiles, such as "nanp99.9", share reads of their own.
    """
    options = options_of(ddof, correction, min_count, fill_value, bias, fisher, reproducible, dtype)
    further = further_operands(where, weights, beside=a)
    calls = prepare_named(a, chosen_names(names), axis, options, further)
    return calls.results(keepdims, split_every, device, options.fill_value)


def options_of(
    ddof: Any = 0,
    correction: Any = None,
    min_count: Any = None,
    fill_value: Any = None,
    bias: Any = True,
    fisher: Any = True,
    reproducible: Any = False,
    dtype: Any = None,
) -> Options:
    return Options(
        dtype=as_dtype(dtype),
        ddof=as_ddof(ddof, correction),
        min_count=as_min_count(min_count),
        fill_value=as_fill_value(fill_value),
        reproducible=bool(reproducible),
        bias=bool(bias),
        fisher=bool(fisher),
    )


def chosen_names(names: str | Iterable[str]) -> tuple[str, ...]:
    listed = [names] if isinstance(names, str) else names
    if not (chosen := tuple({look_up(name).name: None for name in listed})):
        raise ValueError('names is empty. Name at least one statistic, such as ["mean", "std"].')
    return chosen


class Calls(NamedTuple):
    """Quantiles are selected and not accumulated, so they have a request of their own."""

    names: tuple[str, ...]
    parts: list[tuple[tuple[str, ...], Request, list[Array]]]

    def results(
        self, keepdims: bool, split_every: SplitEvery, device: Device, fill_value: int | None = None
    ) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for names, request, arrays in self.parts:
            results = execute(request, arrays, keepdims, split_every, device, fill_value)
            found.update(zip(names, results, strict=True))
        return {name: found[name] for name in self.names}


def prepare_named(
    a: Any,
    names: tuple[str, ...],
    axis: Axis,
    options: Options,
    further: dict[str, Any],
    groups: tuple[GroupAxis, ...] = (),
) -> Calls:
    ordered = tuple(filter(selects, names))
    if "weights" in further:
        check_takes_weights(names)
    given = {
        "dtype": options.dtype is not None,
        "ddof": options.ddof != 0,
        "min_count": options.min_count != 0,
        "fill_value": options.fill_value is not None,
        "bias": not options.bias,
        "fisher": not options.fisher,
    }
    for keyword, is_given in given.items():
        if is_given and not any(keyword in look_up(name).keywords for name in names):
            raise ValueError(f"{keyword} was given, but none of {', '.join(names)} takes it")
    data, parts = [as_array(a)], []
    for batch in filter(None, [tuple([name for name in names if name not in ordered]), ordered]):
        label = batch[0].replace(".", "_") if len(batch) == 1 else "stats"
        request, arrays = prepare(label, batch, FIRST_INPUT, data, axis, options, further, groups)
        parts.append((batch, request, arrays))
    return Calls(names, parts)
