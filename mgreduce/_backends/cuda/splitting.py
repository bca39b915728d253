"""Splits an expression that is too large for one kernel. Parts pass through bounded buffers."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mgreduce._backends.cuda import backend
from mgreduce._backends.cuda.backend import Placed, Span
from mgreduce._backends.cuda.layout import memory_order
from mgreduce._backends.cuda.runtime import Gpu
from mgreduce._backends.slabs import boxes
from mgreduce._core.dtypes import cuda_type
from mgreduce._core.expression import Node, Nodes
from mgreduce._core.request import Array, Output, Part, Piece, Request, Shape, Term
from mgreduce._core.unread import Box, box_shape

# Beyond these a kernel takes many seconds to compile, and a thread runs out of registers.
_MOST_NODES, _MOST_OPERANDS = 96, 16
BOX_ELEMENTS = 1 << 23


class _Sole(NamedTuple):
    """As much of an accumulator, and of a formula, as a launch asks for."""

    cuda_type: str
    state: np.dtype | None = None
    header: str = "copy.cuh"
    parameters: bytes = bytes(8)


class Stage(NamedTuple):
    request: Request
    arrays: tuple[int, ...]  # the piece's by their numbers, and an earlier node n's values as ~n
    node: int | None  # whose values it gives. The last stage is the reduction itself


class _Cone(NamedTuple):
    """What one kernel would need for some nodes."""

    nodes: frozenset[int]
    loads: frozenset[int]


@lru_cache(maxsize=1024)
def stages_of(request: Request) -> list[Stage]:
    """Empty if one kernel will do."""
    # Each of several sums has its own data and mask, whatever else there is.
    most_loads = max(_MOST_OPERANDS, 2 * len(request.terms) + 2)
    cones: dict[int, _Cone] = {}
    written: dict[int, None] = {}

    def fitted(wanted: Sequence[int], most_loads: int) -> _Cone:
        while True:
            cone = _Cone(*(frozenset().union(*(cones[n][k] for n in wanted)) for k in range(2)))
            largest = max(wanted, key=lambda own: len(cones[own].nodes))
            fits = len(cone.nodes) < _MOST_NODES and len(cone.loads) <= most_loads
            if fits or len(cones[largest].nodes) == 1:
                return cone
            written[largest] = None
            cones[largest] = _Cone(frozenset([largest]), frozenset([largest]))

    for number, node in enumerate(request.nodes):
        own = frozenset([number])
        if node.inputs:
            below = fitted(node.inputs, _MOST_OPERANDS)
            cones[number] = below._replace(nodes=below.nodes | own)
        else:
            cones[number] = _Cone(own, own if node.operation == "load" else frozenset())
    fitted(request.roots, most_loads)
    if not written:
        return []
    return [_stage(request, written, node) for node in (*sorted(written), None)]


def _stage(request: Request, written: dict[int, None], node: int | None) -> Stage:
    nodes, arrays = Nodes(), {0: 0}
    operands: dict[tuple[Part, np.dtype], int] = {}
    moved: dict[int, int] = {}

    def load(part: Part, dtype: np.dtype) -> int:
        part = part._replace(array=arrays.setdefault(part.array, len(arrays)))
        return nodes.load(operands.setdefault((part, dtype), len(operands)), dtype)

    def copied(number: int) -> int:
        own: Node = request.nodes[number]
        if number in moved:
            return moved[number]
        if number in written and number != node:
            moved[number] = load(Part(~number), own.dtype)
        elif own.operation == "load":
            moved[number] = load(request.parts[own.detail], own.dtype)
        else:
            moved[number] = nodes.add(own._replace(inputs=tuple(map(copied, own.inputs))))
        return moved[number]

    load(request.parts[0], request.operands[0])  # every stage follows it through memory
    for root in request.roots if node is None else [node]:
        copied(root)
    own: dict[str, Any] = {
        "nodes": tuple(nodes.items),
        "parts": tuple(part for part, _ in operands),
        "operands": tuple(dtype for _, dtype in operands),
    }
    if node is None:
        terms = tuple(term.renumbered(moved) for term in request.terms)
        return Stage(replace(request, terms=terms, **own), tuple(arrays), None)
    dtype = request.nodes[node].dtype
    state = np.dtype([("words", "u8", (-(-dtype.itemsize // 8),))])
    sole: Any = _Sole(f"Sole<{cuda_type(dtype)}>", state), _Sole("SoleValue")
    own |= {"terms": (Term(sole[0], moved[node]),), "outputs": (Output(sole[1], (0,), dtype),)}
    return Stage(Request("copy", request.ndim, (), **own), tuple(arrays), node)


def add_to_partial(gpu: Gpu, request: Request, pieces: Sequence[Placed], partial: Array) -> None:
    if not (stages := stages_of(request)):
        return backend.add_to_partial(gpu, request, pieces, partial)
    last_use = {array: number for number, own in enumerate(stages) for array in own.arrays}
    for spans, origin in pieces:
        _, shape, strides, _ = spans[0]
        for box in boxes(shape, memory_order(shape, strides), BOX_ELEMENTS):
            known, held = dict(enumerate(_within(box, spans))), {}
            for number, (own, arrays, node) in enumerate(stages):
                inputs = [known[array] for array in arrays]
                if node is None:
                    start = tuple([at + cut.start for at, cut in zip(origin, box, strict=True)])
                    backend.add_to_partial(gpu, own, [(inputs, start)], partial)
                    continue
                [values] = backend.reduce_spans(gpu, own, inputs)
                held[~node] = values
                known[~node] = Span(gpu.address(values), values.shape, values.strides, values.dtype)
                for array in arrays:
                    if last_use[array] == number:
                        held.pop(array, None)


def _within(box: Box, spans: Iterable[Any]) -> Iterable[Span]:
    for address, shape, strides, dtype in spans:
        own = [cut if n > 1 else slice(0, 1) for cut, n in zip(box, shape, strict=True)]
        offset = sum(cut.start * stride for cut, stride in zip(own, strides, strict=True))
        yield Span(address + offset, box_shape(tuple(own)), strides, dtype)


class Launches:
    """Like the back end's own, for a request that is split."""

    def __init__(self, gpu: Gpu, request: Request, pieces: Sequence[Piece], shape: Shape) -> None:
        self._gpu, self._request, self._shape = gpu, request, shape
        self._pieces = backend.placed(gpu, pieces)

    def partial(self) -> Array:
        partial = self._gpu.zeros((*self._shape, self._request.state_words), np.uint64)
        if prod(self._shape):
            add_to_partial(self._gpu, self._request, self._pieces, partial)
        return partial

    def block_partials(self) -> np.ndarray:
        return self._gpu.download(self.partial())[None]

    def results(self) -> list[Array]:
        return backend.finalize(self._gpu, self._request, [self.partial()])
