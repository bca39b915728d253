"""Sums of one array times each of several others, as a matrix product in float64 on the CPU.

BLAS keeps a block of both factors in registers, where a fold would load every mask again for each
frame. It only adds short runs of products. The request's own accumulator then adds up those runs.
Long, dense rows go to compiled/matrix_product.h instead, which widens them within the cache, and so
takes half the time.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from mgreduce._accumulators.sum import CompensatedSum, IntegerSum, WideSum
from mgreduce._backends.compiled.kernel import address_of
from mgreduce._backends.compiled.libraries import LIBRARIES
from mgreduce._backends.layout import memory_order
from mgreduce._backends.slabs import boxes
from mgreduce._backends.templates import packed
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.request import Request
from mgreduce._core.scratch import scratch_bytes
from mgreduce._core.twins import Accumulator, Fields, Slab
from mgreduce._core.unread import Box, box_shape

# With fewer factors or slices than these, a compiled fold is as fast.
_LEAST_FACTORS, _LEAST_SLICES = 3, 4
# A plain sum of so many products errs by under 1e-14 of their magnitudes, as promised.
_RUN = 64
_SLAB_ELEMENTS, _SLAB_DEPTH = 1 << 18, 64 * _RUN
# Shorter rows spend their time adding up lanes. Longer rows' integer sums may exceed 63 bits.
_COMPILED_LENGTHS = range(256, 1 << 30)
_DOUBLE = np.dtype(np.float64)


@lru_cache(maxsize=256)
def factors_of(request: Request) -> list[int]:
    """For each term, the operand that multiplies the first one. Empty for any other request."""

    def operand(number: int) -> int | None:
        node = request.nodes[number]
        is_widened = node.operation == "cast" and node.dtype == product.dtype
        node = request.nodes[node.inputs[0]] if is_widened else node
        # Products of short integers are exact in float64, and so are runs of them.
        kinds = "biuf" if product.dtype == _DOUBLE else "biu" * (node.dtype.itemsize <= 2)
        return node.detail if node.operation == "load" and node.dtype.kind in kinds else None

    factors, first = [], request.terms[0]
    sums = {WideSum(_DOUBLE): _DOUBLE, CompensatedSum(_DOUBLE): _DOUBLE, IntegerSum(): np.uint64}
    if request.groups or request.scan or len(request.terms) < _LEAST_FACTORS:
        return []
    for term in request.terms:
        product = request.nodes[term.source]
        is_plain = term.accumulator == first.accumulator and term.nodes == [term.source]
        if not is_plain or product.operation != "multiply" or first.accumulator not in sums:
            return []
        data, factor = map(operand, product.inputs)
        if product.dtype != sums[first.accumulator] or data != 0 or factor is None:
            return []
        factors.append(factor)
    return factors


def suits(request: Request, arrays: Sequence[Any]) -> bool:
    """Whether the request is such a product, and all slices of these arrays share the factors."""
    factors = [arrays[request.parts[number].array] for number in factors_of(request)]
    if not factors or prod(request.kept(arrays[0].shape)) < _LEAST_SLICES:
        return False
    return 0 not in arrays[0].shape and all(prod(request.kept(a.shape)) == 1 for a in factors)


def states_by_box(
    request: Request, operands: Sequence[np.ndarray]
) -> Iterator[tuple[Box, list[Fields]]]:
    """For each box of the kept axes, every term's flat states. The operands have one shape."""
    kept, accumulator = request.kept_axes, request.terms[0].accumulator
    order = memory_order(operands[0].shape, operands[0].strides)
    reduced = [axis for axis in order[::-1] if axis in request.axes]
    data, *factors = (operands[n].transpose(*kept, *reduced) for n in (0, *factors_of(request)))
    first_slice: Any = (*[0] * len(kept), ...)
    factors = [factor[first_slice] for factor in factors]
    slices, depth = data.shape[: len(kept)], data.shape[len(kept) :]
    if (totals := _compiled_totals(data, factors, accumulator)) is not None:
        whole = tuple([slice(0, length) for length in slices])
        yield whole, _by_factor(_added_up(totals, accumulator), whole)
        return
    room = _SLAB_ELEMENTS // min(prod(depth), _SLAB_DEPTH)
    states: dict[int, Fields] = {}
    kept_boxes = [*boxes(slices, range(len(slices))[::-1], room)]
    for box in boxes(depth, range(len(depth))[::-1], _SLAB_DEPTH):
        right = _in_runs(np.stack([factor[box] for factor in factors]), 1, "second").mT
        for number, kept_box in enumerate(kept_boxes):
            runs = _in_runs(data[(*kept_box, *box)], len(kept), "first") @ right
            added = _added_up(runs, accumulator)
            states[number] = accumulator.merge(states[number], added) if number in states else added
    for number, kept_box in enumerate(kept_boxes):
        yield kept_box, _by_factor(states.pop(number), kept_box)


def _added_up(runs: np.ndarray, accumulator: Accumulator) -> Fields:
    """The states for sums on the axes (run, slice, factor)."""
    runs = runs.astype(np.int64) if isinstance(accumulator, IntegerSum) else runs
    return accumulator.reduce(Slab(runs.reshape(len(runs), -1)))


def _by_factor(states: Fields, box: Box) -> list[Fields]:
    fields = [field.reshape(prod(box_shape(box)), -1).T for field in states]
    return [*zip(*fields, strict=True)]


def _compiled_totals(
    data: np.ndarray, factors: Sequence[np.ndarray], accumulator: Accumulator
) -> np.ndarray | None:
    """The totals and their rounding errors, as two runs, or None if no compiled code suits."""
    length, factor_type = factors[0].size, factors[0].dtype
    are_alike = all(factor.dtype == factor_type for factor in factors)
    if not (are_alike and length in _COMPILED_LENGTHS and all(map(_is_plain, [data, *factors]))):
        return None
    run = _RUN if isinstance(accumulator, CompensatedSum) else _SLAB_DEPTH
    arguments = f"{cuda_type(data.dtype)}, {cuda_type(factor_type)}, {len(factors)}, {run}"
    source = (
        '#include "matrix_product.h"\nusing namespace mgreduce;\n'
        'extern "C" __attribute__((visibility("default")))\n'
        f"void multiply(const MatrixProduct<{arguments}>* product) {{ product->run(); }}\n"
    )
    if not (library := LIBRARIES.get(source, data.size)):
        return None
    sums = np.zeros((data.size // length, len(factors), 2))
    fields = address_of(data), len(sums), length, address_of(sums), *map(address_of, factors)
    library.multiply(packed(fields))
    sums[..., 1][~np.isfinite(sums[..., 1])] = 0  # An infinite total leaves NaN there.
    return sums.transpose(2, 0, 1)


def _is_plain(array: np.ndarray) -> bool:
    """Whether C++ can read the array as a plain C array of a built-in type."""
    is_dense = array.flags.c_contiguous and array.flags.aligned
    return is_dense and array.dtype.isnative and array.dtype != np.float16


def _in_runs(box: np.ndarray, kept_rank: int, slot: str) -> np.ndarray:
    """The values as float64, on the axes (run, slice, place in run). Zeros fill the last run."""
    slices, depth = prod(box.shape[:kept_rank]), prod(box.shape[kept_rank:])
    run = min(depth, _RUN)
    padded = -(-depth // run) * run
    order: Any = "F" if memory_order(box.shape, box.strides)[0] < kept_rank else "C"
    room = scratch_bytes(slices * padded * _DOUBLE.itemsize, slot)
    wide = np.ndarray((slices, padded), _DOUBLE, room, order=order)
    wide[:, :depth].reshape(box.shape)[...], wide[:, depth:] = box, 0
    return wide.reshape(slices, -1, run).swapaxes(0, 1)
