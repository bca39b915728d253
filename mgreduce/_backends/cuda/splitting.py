"""Splits an expression that is too large for one kernel. Parts pass through bounded buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mgreduce._backends.cuda import backend
from mgreduce._backends.cuda.backend import Placed, Span
from mgreduce._backends.cuda.relocation import Relocation
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.layout import memory_order
from mgreduce._backends.reading import dense_strides
from mgreduce._backends.slabs import boxes
from mgreduce._core.expression import Nodes
from mgreduce._core.request import Array, OperandRef, Request, Shape, map_request
from mgreduce._core.unread import box_shape

# Beyond these a kernel takes many seconds to compile, and a thread runs out of registers.
_MOST_NODES, _MOST_OPERANDS = 96, 16
# What is the same for all elements is loaded and computed once, so it counts only towards limits
# that are this much higher. Every operand has strides in the kernel's 4 KiB of arguments.
_WITH_CONSTANTS = 2
BOX_ELEMENTS = 1 << 23


class SubKernel(NamedTuple):
    request: Request
    arrays: tuple[int, ...]  # what it reads: n for a piece's array, and ~n for node n's buffer
    node: int | None  # the node that it writes to a buffer, or None for the last kernel


class _Cone(NamedTuple):
    """The nodes and the loads that one kernel would need to compute some nodes."""

    nodes: frozenset[int]
    loads: frozenset[int]


def subkernels_for(request: Request, pieces: Sequence[Placed]) -> list[SubKernel]:
    """The kernels to run in order on these pieces, or an empty list if one kernel will do."""
    if not subkernels_of(request):
        return []
    by_array = zip(*[spans for spans, _ in pieces], strict=True)
    constants = [number for number, spans in enumerate(by_array) if all(map(_is_constant, spans))]
    return subkernels_of(request, frozenset(constants) - {0})


def _is_constant(span: tuple[int, Shape, Shape, np.dtype]) -> bool:
    _, shape, strides, _ = span
    return all(length == 1 or not stride for length, stride in zip(shape, strides, strict=True))


@lru_cache(maxsize=1024)
def subkernels_of(
    request: Request, constant_arrays: frozenset[int] = frozenset()
) -> list[SubKernel]:
    """Like `subkernels_for`, given the numbers of the arrays that are one number in each piece."""
    # Each of several sums has its own data and mask, whatever else there is.
    most_loads = max(_MOST_OPERANDS, 2 * len(request.terms) + 2)
    cones: dict[int, _Cone] = {}
    written: dict[int, None] = {}
    constants: set[int] = set()

    def fits(cone: _Cone, most_loads: int) -> bool:
        return (
            len(cone.nodes - constants) < _MOST_NODES
            and len(cone.loads - constants) <= most_loads
            and len(cone.nodes) < _WITH_CONSTANTS * _MOST_NODES
            and len(cone.loads) <= max(_WITH_CONSTANTS * _MOST_OPERANDS, most_loads)
        )

    def fitted(wanted: Sequence[int], most_loads: int) -> _Cone:
        while True:
            cone = _Cone(*(frozenset().union(*(cones[n][k] for n in wanted)) for k in range(2)))
            largest = max(wanted, key=lambda node: len(cones[node].nodes))
            if fits(cone, most_loads) or len(cones[largest].nodes) == 1:
                return cone
            written[largest] = None
            constants.discard(largest)
            cones[largest] = _Cone(frozenset([largest]), frozenset([largest]))

    for number, node in enumerate(request.nodes):
        itself, is_load = frozenset([number]), node.operation == "load"
        if node.inputs:
            below = fitted(node.inputs, _MOST_OPERANDS)
            cones[number] = below._replace(nodes=below.nodes | itself)
        else:
            cones[number] = _Cone(itself, itself if is_load else frozenset())
        varies = is_load and request.parts[node.detail].array not in constant_arrays
        if not varies and constants.issuperset(node.inputs):
            constants.add(number)
    fitted(request.roots, most_loads)
    if not written:
        return []
    return [_subkernel(request, written, node) for node in (*sorted(written), None)]


def _subkernel(request: Request, written: dict[int, None], node: int | None) -> SubKernel:
    nodes, arrays = Nodes(), {0: 0}
    operands: dict[tuple[OperandRef, np.dtype], int] = {}
    moved: dict[int, int] = {}

    def load(part: OperandRef, dtype: np.dtype) -> int:
        part = part._replace(array=arrays.setdefault(part.array, len(arrays)))
        return nodes.load(operands.setdefault((part, dtype), len(operands)), dtype)

    def copied(number: int) -> int:
        source = request.nodes[number]
        if number in moved:
            return moved[number]
        if number in written and number != node:
            moved[number] = load(OperandRef(~number), source.dtype)
        elif source.operation == "load":
            moved[number] = load(request.parts[source.detail], source.dtype)
        else:
            moved[number] = nodes.add(source._replace(inputs=tuple(map(copied, source.inputs))))
        return moved[number]

    load(request.parts[0], request.operands[0])  # every kernel follows it through memory
    for root in request.roots if node is None else [node]:
        copied(root)
    if node is None:
        terms = tuple(term.renumbered(moved) for term in request.terms)
    else:
        request = map_request(request.nodes[node].dtype, request.ndim)
        terms = (request.terms[0]._replace(source=moved[node]),)
    parts, dtypes = zip(*operands, strict=True)
    request = replace(request, operands=dtypes, parts=parts, nodes=tuple(nodes.items), terms=terms)
    return SubKernel(request, tuple(arrays), node)


def add_to(gpu: Gpu, request: Request, pieces: Sequence[Placed], targets: Sequence[Array]) -> None:
    """Like `backend.add_to`, for an expression of any size."""
    if not (kernels := subkernels_for(request, pieces)):
        return backend.add_to(gpu, request, pieces, targets)
    last_use = {array: number for number, kernel in enumerate(kernels) for array in kernel.arrays}
    for spans, origin in pieces:
        _, shape, strides, _ = spans[0]
        order = memory_order(shape, strides)
        for box in boxes(shape, order, BOX_ELEMENTS):
            known, held = {n: Span(*span).within(box) for n, span in enumerate(spans)}, {}
            for number, (kernel, arrays, node) in enumerate(kernels):
                inputs = [known[array] for array in arrays]
                if node is None:
                    start = tuple([at + cut.start for at, cut in zip(origin, box, strict=True)])
                    backend.add_to(gpu, kernel, [(inputs, start)], targets)
                    continue
                held[~node], known[~node] = _written(gpu, kernel, inputs, order)
                for array in arrays:
                    if last_use[array] == number:
                        held.pop(array, None)


def inputs_of_last_kernel(request: Request, last: SubKernel, piece: Placed) -> Iterable[list[Span]]:
    """Yields the last kernel's inputs for each box that `add_to` would cut. It runs nothing."""
    _, shape, strides, _ = piece[0][0]
    order = memory_order(shape, strides)
    for box in boxes(shape, order, BOX_ELEMENTS):
        spans = [Span(*span).within(box) for span in piece[0]]
        yield [
            spans[n] if n >= 0 else _buffer(0, box_shape(box), request.nodes[~n].dtype, order)
            for n in last.arrays
        ]


def _buffer(address: int, shape: Shape, dtype: np.dtype, inner_first: Sequence[int]) -> Span:
    return Span(address, shape, dense_strides(shape, dtype.itemsize, inner_first), dtype)


def _written(
    gpu: Gpu, kernel: Request, inputs: Sequence[Span], inner_first: Sequence[int]
) -> tuple[Array, Span]:
    """A buffer with the values of a map, and their span, whose axes lie in the given order."""

    def turned(per_axis: Shape) -> Shape:
        return tuple([per_axis[axis] for axis in reversed(inner_first)])

    spans = [
        Span(at, turned(shape), turned(strides), dtype) for at, shape, strides, dtype in inputs
    ]
    [values] = backend.new_targets(gpu, kernel, spans[0].shape)
    backend.add_to(gpu, kernel, [(spans, (0,) * kernel.ndim)], [values])
    return values, _buffer(gpu.address(values), inputs[0].shape, values.dtype, inner_first)


class SplitLaunches(NamedTuple):
    """Like `backend.Launches`, for a request that is split."""

    gpu: Gpu
    request: Request
    pieces: Sequence[Placed]
    shape: Shape

    def moved(self, relocation: Relocation) -> "SplitLaunches":
        return self._replace(pieces=relocation.of_pieces(self.pieces))

    def renumbered(self, request: Request) -> "SplitLaunches":
        return self._replace(request=request)

    def _filled(self) -> list[Array]:
        targets = backend.new_targets(self.gpu, self.request, self.shape)
        if prod(self.shape):
            add_to(self.gpu, self.request, self.pieces, targets)
        return targets

    def partial(self) -> Array:
        return self._filled()[0]

    def results(self) -> list[Array]:
        if self.request.maps:
            return self._filled()
        return backend.finalize(self.gpu, self.request, self._filled())
