"""The path that every public function takes, from its arguments to its results."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

import dask.array as da
import numpy as np

from mgreduce._api import positions
from mgreduce._api.array_keywords import along_axes, as_where, broadcastable
from mgreduce._api.axes import Axis, PlainAxis, SplitEvery, fan_in, hashable_axis
from mgreduce._api.compose import CallForm, Subject, compose
from mgreduce._api.out import checked_out, deliver
from mgreduce._api.routes import results_of
from mgreduce._api.scalar_keywords import Options, as_dtype, options_of
from mgreduce._backends import moving
from mgreduce._backends.dispatch import Device, reduce_whole
from mgreduce._compat.arrays import (
    Unevaluated,
    as_array,
    is_at_once_on_gpu,
    is_lazy,
    is_masked,
    known_shape,
)
from mgreduce._compat.dask_array_calls import taking_dask_array
from mgreduce._compat.labelled_arrays import all_lined_up
from mgreduce._compat.workers import runs_on_this_machine, this_worker
from mgreduce._core.errors import report
from mgreduce._core.groups import GroupAxis
from mgreduce._core.request import Array, Request, Scan, Shape, map_request
from mgreduce._plan.presentation import Presentation

FIRST_INPUT = (Subject(0),)
_WITHOUT_IDENTITY = ("min", "max", "nanmin", "nanmax")
_is_quiet = ContextVar("mgreduce_allows_empty_slices", default=False)


@contextmanager
def allowing_empty_slices() -> Iterator[None]:
    """Calls made in this context never warn of a slice with no values, even when computed later."""
    token = _is_quiet.set(True)
    try:
        yield
    finally:
        _is_quiet.reset(token)


def reduce_one(
    name: str,
    a: Any,
    axis: Axis,
    keepdims: bool,
    split_every: SplitEvery,
    out: Any,
    where: Any,
    device: Device,
    reproducible: bool,
    dtype: Any = None,
    initial: Any = None,
    min_count: int | None = None,
    weights: Any = None,
    returned: bool = False,
    ddof: float = 0,
    correction: float | None = None,
    mean: Any = None,
    fill_value: int | None = None,
    bias: bool = True,
    fisher: bool = True,
    partner: Array = None,
    is_reversed: bool = False,
) -> Any:
    """Computes one statistic. The keywords are written out, since a dict slows small calls 5%."""
    if where is not True and initial is None and name in _WITHOUT_IDENTITY:
        raise ValueError(
            f"reduction operation '{name}' does not have an identity, so to use a where mask "
            "one has to specify 'initial'"
        )
    options = options_of(
        ddof,
        dtype,
        initial,
        correction,
        min_count,
        fill_value,
        returned,
        reproducible,
        bias,
        fisher,
    )
    further = further_operands(where, weights, mean, beside=a)
    if partner is not None:
        further["partner"], options = partner, options._replace(is_reversed=is_reversed)
    # A shortcut for the usual calls, since on a small array every microsecond of Python shows.
    if not (further or keepdims or returned) and out is split_every is None and device == "auto":
        on_host = type(a) is np.ndarray and this_worker() is None  # a worker may use its GPU
        if on_host or moving.is_on_gpu(a):
            request = _plain_request(name, a.dtype, a.shape, hashable_axis(axis), options, on_host)
            if request is not None:
                outputs = reduce_whole(request, [a], device)
                Presentation.raise_alarms(request, outputs)
                return outputs[0][()] if on_host and not outputs[0].ndim else outputs[0]
    return reduce_any(name, a, axis, keepdims, split_every, out, device, options, **further)


@taking_dask_array
def reduce_any(
    name: str,
    a: Any,
    axis: Axis,
    keepdims: bool,
    split_every: SplitEvery,
    out: Any,
    device: Device,
    options: Options,
    **further: Any,
) -> Any:
    a = as_array(a)
    if out is not None:
        out = checked_out(out, is_lazy([a, *further.values()]))
        if not isinstance(out, da.Array):
            options = options._replace(out=as_dtype(out.dtype))
    request, arrays = prepare(name, (name,), FIRST_INPUT, [a], axis, options, further)
    results = execute(request, arrays, keepdims, split_every, device, options.fill_value)
    if out is not None:
        results[0] = deliver(results[0], out)
    return tuple(results) if options.returned else results[0]


@lru_cache(maxsize=1024)
def _plain_request(
    name: str, dtype: np.dtype, shape: Shape, axis: PlainAxis, options: Options, may_wait: bool
) -> Request | None:
    """The request for one array, or None if the result takes more than its first output."""
    inputs = ((dtype, False),)
    form = CallForm(name, (name,), FIRST_INPUT, inputs, (), shape, None, axis, options, may_wait)
    request, certain_alerts = compose(form)
    return None if certain_alerts or len(request.outputs) > 1 + len(request.alarms) else request


def prepare(
    label: str,
    names: tuple[str, ...],
    subjects: tuple[Subject, ...],
    data: Sequence[Array],
    axis: Axis,
    options: Options,
    further: Mapping[str, Any],
    groups: tuple[GroupAxis, ...] = (),
    scan: Scan | None = None,
) -> tuple[Request, list[Array]]:
    """The request and its inputs. `further` holds any where, weights, mean, partner and by."""
    first, axis = data[0], hashable_axis(axis)
    shape, arrays = known_shape(first), list(data)
    for role, value in further.items():
        if role == "weights":
            arrays.append(along_axes(role, value, shape, axis))
        elif role == "where":
            arrays.append(as_where(value, shape))
        else:
            arrays.append(broadcastable(role, as_array(value), shape))
    grid = first.numblocks if None in shape else None
    may_wait = not is_at_once_on_gpu(arrays)
    inputs = tuple([(array.dtype, is_masked(array)) for array in arrays])
    call = label, names, subjects, inputs, tuple(further), shape, grid, axis, options
    form = CallForm(*call, may_wait, groups, _is_quiet.get(), scan)
    request, certain_alerts = compose(form)
    if request.index_spacing and options.fill_value is not None:
        request = compose(form._replace(options=options._replace(fill_value=positions.UNFOUND)))[0]
    for category, message in certain_alerts:
        report(category, message)
    return request, arrays


def execute(
    request: Request,
    arrays: Sequence[Array],
    keepdims: bool,
    split_every: SplitEvery,
    device: Device,
    fill_value: int | None = None,
    awaited: da.Array | None = None,
) -> list[Array]:
    """Runs a request, or makes its lazy results.

    If an earlier pass finds the request's `Labels`, they are the one chunk of `awaited`.
    """
    merged = fan_in(split_every, request.axes, request.ndim)
    if device == "gpu" and is_lazy(arrays) and runs_on_this_machine():
        moving.require_gpu()  # now, and not only when the results are computed
    results = results_of(request, arrays, bool(keepdims), merged, device, awaited)
    if request.index_spacing:
        for number, result in enumerate(request.results):
            terms = request.outputs[result.outputs[0]].terms
            if any(request.terms[term].accumulator.needs_index for term in terms):
                results[number] = positions.translated(
                    results[number], arrays[0], request, fill_value
                )
    return results


def evaluated(expression: Any) -> Array:
    """The values of an expression that starts from `lazy`, from one pass with no temporary."""
    request = map_request(expression.dtype, expression.ndim)
    return results_of(request, [expression], False, None, "auto")[0]


def values_of(array: Array) -> Array:
    """Evaluates an expression. Any other array comes back as it is."""
    return evaluated(array) if isinstance(array, Unevaluated) else array


def further_operands(
    where: Any, weights: Any = None, mean: Any = None, by: Any = None, *, beside: Any = None
) -> dict[str, Any]:
    """The operands that were given, by role, and lined up by name with the data `beside`."""
    if where is True and weights is mean is by is None:
        return {}
    further = {} if where is True else {"where": where}
    for role, operand in ("weights", weights), ("mean", mean), ("by", by):
        if operand is not None:
            further[role] = operand
    return all_lined_up(beside, further)
