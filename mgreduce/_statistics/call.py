"""The path that every public function takes, from its arguments to its results."""

from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da

from mgreduce._backends.cuda import runtime
from mgreduce._backends.dispatch import Device
from mgreduce._core.errors import report
from mgreduce._core.request import Array, Request
from mgreduce._pipeline.arrays import is_masked
from mgreduce._pipeline.run import run
from mgreduce._statistics import operands, positions
from mgreduce._statistics.arguments import Axis, SplitEvery, fan_in, hashable_axis
from mgreduce._statistics.compose import Job, Subject, compose
from mgreduce._statistics.options import Options

FIRST_INPUT = (Subject(0),)


def prepare(
    label: str,
    names: tuple[str, ...],
    subjects: tuple[Subject, ...],
    data: Sequence[Array],
    axis: Axis,
    options: Options,
    further: Mapping[str, Any],
) -> tuple[Request, list[Array]]:
    """The request and its inputs. `further` holds those of where, weights and mean that are set."""
    first, axis = data[0], hashable_axis(axis)
    shape, arrays = operands.known_shape(first), list(data)
    for role, value in further.items():
        if role == "weights":
            arrays.append(operands.as_weights(value, shape, axis))
        else:
            arrays.append(
                (operands.as_where if role == "where" else operands.as_centre)(value, shape)
            )
    grid = first.numblocks if None in shape else None
    may_wait = not runtime.is_device_array(first) or any(isinstance(a, da.Array) for a in arrays)
    inputs = tuple([(array.dtype, is_masked(array)) for array in arrays])
    job = Job(label, names, subjects, inputs, tuple(further), shape, grid, axis, options, may_wait)
    request, troubles = compose(job)
    if request.index_spacing and options.fill_value is not None:
        request = compose(job._replace(options=options._replace(fill_value=positions.UNFOUND)))[0]
    for category, message in troubles:
        report(category, message)
    return request, arrays


def execute(
    request: Request,
    arrays: Sequence[Array],
    keepdims: bool,
    split_every: SplitEvery,
    device: Device,
    fill_value: int | None = None,
) -> list[Array]:
    merged = fan_in(split_every, request.axes, request.ndim)
    results = run(request, arrays, bool(keepdims), merged, device)
    if request.index_spacing:
        for number, result in enumerate(request.results):
            terms = request.outputs[result.outputs[0]].terms
            if any(request.terms[term].accumulator.needs_index for term in terms):
                results[number] = positions.translated(
                    results[number], arrays[0], request, fill_value
                )
    return results


def further_operands(where: Any, weights: Any = None, mean: Any = None) -> dict[str, Any]:
    further = {}
    if where is not True:
        further["where"] = where
    if weights is not None:
        further["weights"] = weights
    if mean is not None:
        further["mean"] = mean
    return further
